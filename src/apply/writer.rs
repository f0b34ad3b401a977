//! A database as its one writer holds it: locked, and answering other processes' queries.

use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::{Applier, Journal, Settings, Summary};
use crate::engine::{EngineKind, Location, Readers, WriterLock};
use crate::query::QueryServer;

pub struct Writer {
    // The order is that in which they must end.
    server: Option<QueryServer>,
    pub applier: Applier,
    _lock: Option<WriterLock>,
    readers: Readers,
}

impl Writer {
    pub fn open(location: &Location, settings: Settings) -> Result<Writer> {
        Writer::open_deferring(location, settings, || Ok(()))
    }

    /// For a writer that acknowledges changes before it lands them. Each query waits for `catch_up`.
    pub fn open_deferring(
        location: &Location,
        settings: Settings,
        catch_up: impl Fn() -> Result<()> + Send + Sync + 'static,
    ) -> Result<Writer> {
        let lock = (!location.is_in_memory()).then(|| WriterLock::take(location)).transpose()?;
        let engine = Journal::recover(location, location.open()?)?;
        let readers = engine.readers()?;
        let readers: Readers = Arc::new(move || catch_up().and_then(|()| readers()));
        if location.is_in_memory() {
            return Ok(Writer { server: None, applier: Applier::new(engine, settings)?, _lock: lock, readers });
        }
        // SQLite lets other processes read by itself.
        let server =
            (location.kind == EngineKind::Duckdb).then(|| QueryServer::start(location, readers.clone())).transpose()?;
        let mut applier = Applier::new(engine, settings).with_context(|| location.shown.clone())?;
        applier.file = Some((location.clone(), location.path.metadata()?.ino()));
        Ok(Writer { server, applier, _lock: lock, readers })
    }

    pub fn readers(&self) -> Readers {
        self.readers.clone()
    }

    pub fn close(self) -> Result<Summary> {
        let Writer { server, applier, _lock, readers } = self;
        drop((server, readers));
        applier.close()
    }
}

impl Applier {
    /// A commit to a file that has been deleted would succeed, and be lost.
    pub(super) fn check_file(&self) -> Result<()> {
        match &self.file {
            Some((location, inode)) if location.path.metadata().ok().map(|file| file.ino()) != Some(*inode) => {
                Err(crate::fault!(
                    Surroundings, "{} was deleted or replaced while it was being written", location.shown;
                    "put it back, or start again with a new file"
                ))
            }
            _ => Ok(()),
        }
    }
}
