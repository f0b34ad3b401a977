//! A table that a server keeps, and how it is doing.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

use super::prometheus::{Histogram, Page};
use super::store::{Store, Submission};
use crate::change::Changes;
use crate::lock;

/// What feeds a dataset from a thread of its own.
pub trait Source: Send + Sync {
    /// Reads until [`crate::stop::requested`], passing what it reads to [`Dataset::commit`]. The dataset is
    /// initializing until this sets another status. An error is its last status, and leaves the others running.
    fn run(&self, dataset: &Dataset) -> Result<()>;

    /// Adds the metrics that only this kind of source has.
    fn metrics(&self, dataset: &Dataset, page: &mut Page);
}

#[derive(Clone, Default, PartialEq)]
pub enum Status {
    Initializing,
    #[default]
    Ready,
    Error(String),
}

#[derive(Clone, Default)]
pub(super) struct Tally {
    pub status: Status,
    pub events: u64,
    pub bytes: u64,
    /// By the status of the answer.
    pub errors: BTreeMap<u16, u64>,
    pub commits: Histogram,
    /// When the source made the last change, and when that became durable, in milliseconds.
    pub last_change: Option<i64>,
    pub applied_at: Option<i64>,
}

pub struct Dataset {
    pub name: String,
    pub from: String,
    pub store: Arc<Store>,
    pub(super) source: Option<Arc<dyn Source>>,
    /// Keeps its runs apart from those of other datasets in the database.
    pub(super) input: u16,
    pub(super) tally: Mutex<Tally>,
}

impl Dataset {
    pub(super) fn new(
        name: String,
        from: String,
        store: Arc<Store>,
        input: u16,
        source: Option<Arc<dyn Source>>,
    ) -> Dataset {
        let (last_change, applied_at) =
            store.outline().table(&name).map_or((None, None), |state| (state.last_change, state.applied_at));
        let status = if source.is_some() { Status::Initializing } else { Status::Ready };
        let tally = Mutex::new(Tally { status, last_change, applied_at, ..Tally::default() });
        Dataset { name, from, store, source, input, tally }
    }

    pub fn status(&self) -> Status {
        self.store.failure().map_or_else(|| lock(&self.tally).status.clone(), Status::Error)
    }

    pub fn set_status(&self, status: Status) {
        lock(&self.tally).status = status;
    }

    /// For a [`Source`]: lands changes that took `bytes` on the wire, all or nothing. On return they are on disk.
    pub fn commit(&self, changes: Changes, bytes: u64) -> Result<()> {
        let (started, events) = (Instant::now(), changes.events());
        let last_change = changes.batches.last().and_then(|batch| batch.time(batch.len().checked_sub(1)?));
        let committed = self.store.commit(Submission { changes, input: self.input, ..Submission::default() });
        committed.map_err(|refusal| {
            self.count_error(refusal.status);
            anyhow!("{refusal}")
        })?;
        self.count_commit(events, bytes, last_change, started.elapsed());
        Ok(())
    }

    pub(super) fn count_commit(&self, events: usize, bytes: u64, last_change: Option<i64>, took: Duration) {
        let mut tally = lock(&self.tally);
        (tally.events, tally.bytes) = (tally.events + events as u64, tally.bytes + bytes);
        tally.commits.observe(took);
        if events > 0 {
            (tally.last_change, tally.applied_at) = (last_change, Some(chrono::Utc::now().timestamp_millis()));
        }
    }

    pub(super) fn count_error(&self, status: u16) {
        *lock(&self.tally).errors.entry(status).or_default() += 1;
    }
}
