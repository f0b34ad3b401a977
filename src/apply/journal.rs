//! Changes that have been acknowledged and are not in their DuckDB file yet.
//!
//! They wait in an SQLite file beside it, where a commit costs one sync. The DuckDB transaction that
//! merges entries also stores the last one's id, so after a crash each is merged exactly once.

use std::fs::File;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rusqlite::Connection;

use super::{Applier, Settings, Stored, Summary, Writer, journal_entry};
use crate::change::Changes;
use crate::engine::{Engine, Location};
use crate::{fault, report};

const SUFFIX: &str = ".journal";

/// The bookkeeping value that holds the id of the last entry that was merged.
const MERGED: &str = "journal_merged";

pub struct Journal {
    db: Connection,
    /// SQLite's write-ahead log. SQLite would sync its times too, which is a second write to the disk.
    log: File,
    path: PathBuf,
    last_id: i64,
    /// Entries up to this one have been deleted.
    trimmed: i64,
}

impl Journal {
    /// Starts an empty journal for the database that `applier` writes.
    pub fn create(location: &Location, applier: &mut Applier) -> Result<Journal> {
        // Ids go on from the clock, so that no journal fits a database but its own.
        let last_id = chrono::Utc::now().timestamp_micros();
        applier.merge(Changes::default(), Some(last_id))?;
        let (path, mode) = (location.beside(SUFFIX), location.path.metadata()?.permissions().mode());
        let create = || -> Result<(Connection, File)> {
            File::options().write(true).create_new(true).mode(mode).open(&path)?;
            let db = connect(&path)?;
            File::open(path.parent().context("it has no folder")?)?.sync_all()?;
            Ok((db, File::open(location.beside(&format!("{SUFFIX}-wal")))?))
        };
        let (db, log) = create().with_context(|| format!("cannot create {}{SUFFIX}", location.shown))?;
        Ok(Journal { db, log, path, last_id, trimmed: last_id })
    }

    /// Returns the entry's id once it is on disk. Entries up to `merged` are dropped on the way.
    pub fn append(&mut self, changes: &Changes, merged: i64) -> Result<i64> {
        let (bytes, id) = (journal_entry::encode(changes)?, self.last_id + 1);
        crate::failpoint("before-journal")?;
        let write = || -> Result<()> {
            if merged > self.trimmed {
                self.db.execute("DELETE FROM entries WHERE id <= ?", [merged])?;
            }
            // A sync that failed has left an entry with this id.
            self.db.prepare_cached("REPLACE INTO entries VALUES (?, ?)")?.execute((id, bytes))?;
            self.log.sync_data()?;
            anyhow::ensure!(self.path.exists(), "it has been deleted");
            Ok(())
        };
        write().context("cannot write the journal")?;
        (self.last_id, self.trimmed) = (id, merged.max(self.trimmed));
        crate::failpoint("after-journal")?;
        Ok(id)
    }

    /// Deletes a journal whose entries have all been merged.
    pub fn remove(self) -> Result<()> {
        remove(self.db, &self.path)
    }

    /// Merges the journal that a crash has left, if there is one, for a command that does not hold the database.
    pub fn merge_leftover(location: &Location) -> Result<()> {
        if location.exists && location.beside(SUFFIX).exists() {
            Writer::open(location, Settings::default())?.close()?;
        }
        Ok(())
    }

    /// Merges the journal that a crash has left, if there is one. The caller holds the writer's lock.
    pub(super) fn recover(location: &Location, engine: Box<dyn Engine>) -> Result<Box<dyn Engine>> {
        let path = location.beside(SUFFIX);
        if location.is_in_memory() || !path.exists() {
            return Ok(engine);
        }
        // The entries fit their tables as they are, whatever this run's flags say.
        let mut applier = Applier::new(engine, Settings::default())?;
        let mut recover = || -> Result<()> {
            let db = connect(&path)?;
            let (changes, last) = unmerged(&db, applier.stored())?;
            if last.is_some() {
                let events = report::count(applier.merge(changes, last)?.events, "journalled event");
                report::notice(&format!("merged {events} that the last server left in {}", location.shown));
            }
            remove(db, &path)
        };
        recover().with_context(|| format!("cannot merge {}{SUFFIX}", location.shown))?;
        Ok(applier.engine)
    }
}

/// The entries that the database lacks, and the id of the last.
fn unmerged(db: &Connection, stored: &Stored) -> Result<(Changes, Option<i64>)> {
    let merged: Option<i64> = stored.values.get(MERGED).and_then(|id| id.parse().ok());
    let mut select = db.prepare("SELECT id, changes FROM entries WHERE id > ? ORDER BY id")?;
    let (mut entries, mut all, mut last) = (select.query([merged.unwrap_or(0)])?, Changes::default(), None);
    while let Some(entry) = entries.next()? {
        let id: i64 = entry.get(0)?;
        if last.replace(id).or(merged) != Some(id - 1) {
            return Err(fault!(
                Input, "it does not go on from what the database holds";
                "put back the database that it was written for, or delete it to give up the events in it"
            ));
        }
        all.batches.extend(journal_entry::decode(entry.get_ref(1)?.as_blob()?, stored)?);
    }
    Ok((all, last))
}

fn remove(db: Connection, path: &Path) -> Result<()> {
    // Closing removes SQLite's own log, which must not outlive the file.
    db.close().map_err(|(_, error)| error)?;
    match std::fs::remove_file(path) {
        Err(error) if error.kind() != std::io::ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    }
}

/// The log is kept short, because writing over it is quicker than making it longer.
fn connect(path: &Path) -> Result<Connection> {
    let db = Connection::open(path)?;
    db.execute_batch(
        "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
         PRAGMA wal_autocheckpoint = 256;
         CREATE TABLE IF NOT EXISTS entries (id INTEGER PRIMARY KEY, changes BLOB NOT NULL)",
    )?;
    Ok(db)
}

impl Applier {
    /// Commits changes that include the journal's entries up to `last`.
    pub fn merge(&mut self, changes: Changes, last: Option<i64>) -> Result<Summary> {
        last.inspect(|id| self.note(MERGED, id.to_string()));
        self.commit(changes)
    }

    /// Sets a bookkeeping value in the next transaction, if that commits.
    pub fn note(&mut self, key: &str, value: String) {
        self.catalog.set_value(key, value);
    }

    /// Says that the sender is not the one that an earlier process last heard from.
    pub fn end_inherited_runs(&mut self) {
        self.catalog.end_inherited_runs();
    }
}
