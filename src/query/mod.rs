//! Reading the copy: running SQL wherever the database can be reached, and writing out the result.

mod arrow_sink;
mod socket;
mod status;
mod table_sink;
mod text_sink;
mod write;

use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::Result;

pub use socket::QueryServer;
pub use status::status;
pub use write::write;

use crate::apply::Journal;
use crate::engine::{Access, EngineKind, Location, Query, Reader, Sink, WriterLock};

/// How long to keep trying while a writer is starting or closing.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// Aligned columns; the default on a terminal
    Table,
    /// With a header; the default in a pipe
    Csv,
    /// One array of objects
    Json,
    /// One object a line
    Ndjson,
    /// An Arrow IPC stream
    Arrow,
    /// Values as they are, with tabs between them and no header
    Raw,
}

/// A sink that writes a result out.
pub trait Output: Sink {
    fn finish(self: Box<Self>) -> Result<()>;
}

/// On a `terminal`, characters that it would act on are spelled out in every format.
pub fn output<'a>(format: Format, out: impl Write + 'a, terminal: bool) -> Box<dyn Output + 'a> {
    match format {
        Format::Arrow => Box::new(arrow_sink::ArrowSink::new(out)),
        Format::Table => Box::new(table_sink::TableSink::new(out)),
        _ => Box::new(text_sink::TextSink::new(format, out, terminal)),
    }
}

/// A database as a process that is not its writer reaches it.
pub struct Database {
    location: Location,
    opened: Option<Box<dyn Reader>>,
    _lock: Option<WriterLock>,
}

impl Database {
    pub fn open(location: Location, access: Access) -> Result<Database> {
        if access == Access::Read || !location.exists {
            return Ok(Database { location, opened: None, _lock: None });
        }
        Journal::merge_leftover(&location)?;
        let lock = WriterLock::take(&location)?;
        let opened = location.open_for_sql(access)?.ok_or_else(|| location.in_use())?;
        Ok(Database { location, opened: Some(opened), _lock: Some(lock) })
    }
}

impl Reader for Database {
    fn query(&mut self, query: &Query, sink: &mut dyn Sink) -> Result<()> {
        let started = Instant::now();
        loop {
            if let Some(opened) = &mut self.opened {
                return opened.query(query, sink);
            }
            if self.location.kind == EngineKind::Duckdb && socket::ask(&self.location, query.sql, sink)? {
                return Ok(());
            }
            match Journal::merge_leftover(&self.location) {
                Ok(()) => self.opened = self.location.open_for_sql(Access::Read)?,
                // Another cdc has the lock, and is merging it.
                Err(_) if self.location.beside(".lock").exists() && started.elapsed() < PATIENCE => {}
                Err(error) => return Err(error),
            }
            if self.opened.is_none() {
                // Only a cdc that is starting or closing is worth waiting long for.
                if started.elapsed() > if self.location.beside(".lock").exists() { PATIENCE } else { PATIENCE / 10 } {
                    return Err(self.location.in_use());
                }
                std::thread::sleep(Duration::from_millis(20));
            }
        }
    }
}
