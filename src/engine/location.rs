//! Which database a path names, and opening it.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::{Engine, Reader, duckdb, duckdb_reader, sqlite, sqlite_reader};
use crate::fault;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum EngineKind {
    Duckdb,
    Sqlite,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Location {
    /// As the user gave it.
    pub shown: String,
    /// Absolute and free of links, so that every process finds the same lock, and no engine takes it for a URL.
    pub path: PathBuf,
    pub kind: EngineKind,
    pub exists: bool,
}

impl Location {
    /// This must come before the file is opened as a database: closing it again would drop the engine's lock.
    pub fn new(path: &Path, engine: Option<EngineKind>) -> Result<Location> {
        let shown = path.display().to_string();
        if let Some((scheme, _)) = shown.split_once("://") {
            return Err(
                fault!(Usage, "--db takes a file, and this version cannot write to a {scheme}:// URL"; "name a .duckdb or .sqlite file"),
            );
        }
        let mut header = Vec::new();
        let exists = match std::fs::File::open(path).and_then(|file| file.take(16).read_to_end(&mut header)) {
            Ok(_) => true,
            Err(error) if error.kind() == io::ErrorKind::NotFound => false,
            Err(error) => return Err(fault!(Surroundings, "cannot open {shown}: {error}"; "check --db")),
        };
        let found = match &header[..] {
            [] => None,
            b"SQLite format 3\0" => Some(EngineKind::Sqlite),
            [_, _, _, _, _, _, _, _, b'D', b'U', b'C', b'K', ..] => Some(EngineKind::Duckdb),
            _ => {
                return Err(
                    fault!(Input, "{shown} is not a DuckDB or SQLite database"; "name a database with --db, or a file that does not exist yet"),
                );
            }
        };
        if let Some((found, asked)) = found.zip(engine).filter(|(found, asked)| found != asked) {
            return Err(
                fault!(Input, "{shown} is a {found} database, not {asked}"; "leave --engine out, or name another file"),
            );
        }
        let extension = path.extension().and_then(|extension| extension.to_str()).map(str::to_ascii_lowercase);
        let by_name = if matches!(extension.as_deref(), Some("sqlite" | "sqlite3" | "db")) {
            EngineKind::Sqlite
        } else {
            EngineKind::Duckdb
        };
        let resolve = || -> io::Result<PathBuf> {
            let absolute = std::path::absolute(path)?;
            match (absolute.parent(), absolute.file_name()) {
                (Some(folder), Some(name)) if !exists => Ok(folder.canonicalize()?.join(name)),
                _ => absolute.canonicalize(),
            }
        };
        let path = resolve()
            .map_err(|error| fault!(Input, "cannot open {shown}: {error}"; "make its folder first, or check --db"))?;
        Ok(Location { shown, path, kind: found.or(engine).unwrap_or(by_name), exists })
    }

    /// A DuckDB database that has no file.
    pub fn in_memory() -> Location {
        Location { shown: "memory".to_owned(), path: ":memory:".into(), kind: EngineKind::Duckdb, exists: false }
    }

    pub fn is_in_memory(&self) -> bool {
        self.path.is_relative()
    }

    /// A file that belongs to this database, such as `shop.duckdb.lock`.
    pub fn beside(&self, suffix: &str) -> PathBuf {
        let mut path = self.path.clone().into_os_string();
        path.push(suffix);
        path.into()
    }

    /// Opens the database to land changes, making it if need be.
    pub fn open(&self) -> Result<Box<dyn Engine>> {
        Ok(match self.kind {
            EngineKind::Duckdb => Box::new(duckdb::DuckDb::open(self)?),
            EngineKind::Sqlite => Box::new(sqlite::Sqlite::open(self)?),
        })
    }

    /// Opens the database for the user's own SQL. `None` says that another process has it for now.
    pub fn open_for_sql(&self, access: Access) -> Result<Option<Box<dyn Reader>>> {
        if !self.exists {
            return Err(
                fault!(Input, "{} does not exist", self.shown; "check --db or $CDC_DB; `cdc apply` makes a database"),
            );
        }
        Ok(match self.kind {
            EngineKind::Duckdb => {
                duckdb::connect(self, access, false)?.map(|db| Box::new(duckdb_reader::DuckReader::own(db)) as _)
            }
            EngineKind::Sqlite => Some(Box::new(sqlite_reader::SqliteReader::open(self, access)?)),
        })
    }

    pub fn in_use(&self) -> anyhow::Error {
        fault!(Surroundings, "{} is in use by another program", self.shown; "close it there, and run this again")
    }
}

impl std::fmt::Display for EngineKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(if *self == EngineKind::Duckdb { "DuckDB" } else { "SQLite" })
    }
}
