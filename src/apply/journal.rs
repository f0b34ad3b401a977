//! Changes that have been acknowledged and are not in their DuckDB file yet.
//!
//! They wait as Arrow streams in an SQLite file beside it, where a commit costs one sync. The DuckDB transaction that
//! merges entries also stores the last one's id, so after a crash each is merged exactly once.

use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::PathBuf;

use anyhow::{Context, Result};
use rusqlite::Connection;

use super::{Applier, Settings, Summary, Writer};
use crate::change::{Arrival, Changes, StreamReader, StreamWriter};
use crate::engine::{Engine, Location};
use crate::{fault, report};

const SUFFIX: &str = ".journal";

/// The bookkeeping value that holds the id of the last entry that was merged.
const MERGED: &str = "journal_merged";

pub struct Journal {
    db: Connection,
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
        let create = || -> Result<Connection> {
            std::fs::File::options().write(true).create_new(true).mode(mode).open(&path)?;
            connect(&path)
        };
        let db = create().with_context(|| format!("cannot create {}{SUFFIX}", location.shown))?;
        Ok(Journal { db, path, last_id, trimmed: last_id })
    }

    /// Returns the entry's id once it is on disk. Entries up to `merged` are dropped on the way.
    pub fn append(&mut self, changes: Changes, merged: i64) -> Result<i64> {
        let mut stream = StreamWriter::new(Vec::new());
        stream.write(changes)?;
        let (bytes, id) = (stream.finish()?, self.last_id + 1);
        crate::failpoint("before-journal")?;
        let transaction = self.db.transaction()?;
        if merged > self.trimmed {
            transaction.execute("DELETE FROM entries WHERE id <= ?", [merged])?;
        }
        // A commit that failed in its sync may have left an entry with this id.
        transaction.prepare_cached("REPLACE INTO entries VALUES (?, ?)")?.execute((id, bytes))?;
        transaction.commit().context("cannot write the journal")?;
        anyhow::ensure!(self.path.exists(), "the journal was deleted while it was being written");
        (self.last_id, self.trimmed) = (id, merged.max(self.trimmed));
        crate::failpoint("after-journal")?;
        Ok(id)
    }

    /// Deletes a journal whose entries have all been merged.
    pub fn remove(self) -> Result<()> {
        // Closing removes SQLite's own log, which must not outlive the file.
        self.db.close().map_err(|(_, error)| error)?;
        match std::fs::remove_file(&self.path) {
            Err(error) if error.kind() != std::io::ErrorKind::NotFound => Err(error.into()),
            _ => Ok(()),
        }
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
        let recover = || -> Result<()> {
            let journal = Journal { db: connect(&path)?, path, last_id: 0, trimmed: 0 };
            let (changes, last) = journal.read_after(applier.catalog.value(MERGED).and_then(|id| id.parse().ok()))?;
            if last.is_some() {
                let events = report::count(applier.merge(changes, last)?.events, "journalled event");
                report::notice(&format!("merged {events} that the last server left in {}", location.shown));
            }
            journal.remove()
        };
        recover().with_context(|| format!("cannot merge {}{SUFFIX}", location.shown))?;
        Ok(applier.engine)
    }

    /// The entries after `merged`, and the id of the last.
    fn read_after(&self, merged: Option<i64>) -> Result<(Changes, Option<i64>)> {
        let mut select = self.db.prepare("SELECT id, changes FROM entries WHERE id > ? ORDER BY id")?;
        let (mut entries, mut all, mut last) = (select.query([merged.unwrap_or(0)])?, Changes::default(), None);
        while let Some(entry) = entries.next()? {
            let id: i64 = entry.get(0)?;
            if last.replace(id).or(merged) != Some(id - 1) {
                return Err(fault!(
                    Input, "it does not go on from what the database holds";
                    "put back the database that it was written for, or delete it to give up the events in it"
                ));
            }
            StreamReader::new(entry.get_ref(1)?.as_blob()?).read(|arrival| {
                if let Arrival::Changes(changes) = arrival {
                    all.append(changes);
                }
                true
            })?;
        }
        Ok((all, last))
    }
}

fn connect(path: &std::path::Path) -> Result<Connection> {
    let db = Connection::open(path)?;
    db.execute_batch(
        "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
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
