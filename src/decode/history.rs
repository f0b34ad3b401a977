//! What decoding knows from earlier events, which chunks that are decoded at once must consult in order.

use std::sync::Arc;

use anyhow::Result;
use arrow::array::UInt64Array;
use hashbrown::HashMap;

use super::schema::RowSchema;
use crate::change::{ChangeBatch, Detail, Key, KeyOrigin, Source, TableInfo};
use crate::config::{Bindings, Rules};
use crate::fault;

/// Where tombstones are turned off, none ever comes to claim its delete.
const MAX_WAITING_DELETES: usize = 100_000;

/// Access to the history, which waits until all earlier chunks are done.
pub trait Turn {
    fn history(&mut self) -> &mut History;
}

impl Turn for History {
    fn history(&mut self) -> &mut History {
        self
    }
}

/// A table that has had events with message keys, and how its rows were read.
#[derive(Clone)]
pub(super) struct Keyed {
    pub table: Arc<TableInfo>,
    pub schema: Option<Arc<RowSchema>>,
    /// The topic that its keys' schema is named for.
    pub key_topic: Option<String>,
    pub is_mongodb: bool,
    pub flattened: bool,
}

/// An unbroken run of events at one position.
#[derive(Clone, Default)]
pub(super) struct Run {
    pub position: Vec<u8>,
    /// The sequence number of its first event.
    pub first: u64,
    /// Nothing more belongs to it, as after a snapshot's last row.
    pub closed: bool,
}

#[derive(Default)]
pub struct History {
    pub bindings: Bindings,
    announced: Vec<(Source, Vec<String>)>,
    keyed: Vec<Keyed>,
    /// Deletes whose tombstones have not come yet, by the hash of their message key.
    pub(super) deletes: HashMap<u64, Arc<TableInfo>>,
    /// The key's hash, if the last message was a delete.
    pub(super) last_delete: Option<u64>,
    /// Tables that took a tombstone for being the only ones with such a key.
    presumed: Vec<Arc<TableInfo>>,
    events: u64,
    run: Option<Run>,
}

/// Where a history stood before events that may yet be refused.
pub struct Bookmark(Option<Run>);

impl History {
    /// A history that knows the keys that earlier runs were told.
    pub fn knowing(announced: Vec<(Source, Vec<String>)>) -> History {
        History { announced, ..History::default() }
    }

    pub fn bookmark(&self) -> Bookmark {
        Bookmark(self.run.clone())
    }

    /// Forgets what refused events said. `announced` is what has been stored, and `to` is given if none came since.
    pub fn rewind(&mut self, to: Option<Bookmark>, announced: Vec<(Source, Vec<String>)>) {
        (self.announced, self.bindings) = (announced, Bindings::default());
        to.into_iter().for_each(|Bookmark(run)| self.run = run);
    }

    /// Says that the sender has started again, so that what comes next may have come before.
    pub fn end_run(&mut self) {
        self.run = None;
    }

    /// Takes note of a key that a schema-change event named. Returns whether that is news.
    pub fn announce(&mut self, source: Source, columns: Vec<String>) -> bool {
        let entry = (source, columns);
        let known = self.announced.contains(&entry);
        self.announced.retain(|(source, _)| *source != entry.0);
        self.announced.push(entry);
        !known
    }

    /// The number of the run that the last event is in.
    pub fn last_run(&self) -> Option<u64> {
        self.run.as_ref().map(|run| run.first)
    }

    pub(super) fn add_announced_key(&self, batch: &mut ChangeBatch) -> Result<()> {
        let table = &batch.table;
        if let Some((_, columns)) = self.announced.iter().rfind(|(source, _)| source.is(&table.source)) {
            let announced = Key { columns: columns.clone(), origin: KeyOrigin::SchemaChange };
            let key = Key::agree(&table.name, table.key.as_ref(), Some(&announced));
            let key = key.map_err(|error| error.context(batch.place(0).to_string()))?;
            Arc::make_mut(&mut batch.table).key = key;
        }
        Ok(())
    }

    pub(super) fn remember(&mut self, keyed: Keyed) -> Result<()> {
        let is_other = |table: &TableInfo| table.source != keyed.table.source || table.topic != keyed.table.topic;
        let columns = |table: &TableInfo| table.key.as_ref().map(|key| key.columns.clone());
        if let Some(presumed) =
            self.presumed.iter().find(|table| is_other(table) && columns(table) == columns(&keyed.table))
        {
            return Err(ambiguous(presumed, &keyed.table));
        }
        self.keyed.retain(|known| is_other(&known.table));
        self.keyed.push(keyed);
        Ok(())
    }

    pub(super) fn await_tombstones(&mut self, deletes: impl Iterator<Item = (u64, Arc<TableInfo>)>) {
        if self.deletes.len() > MAX_WAITING_DELETES {
            self.deletes.clear();
        }
        self.deletes.extend(deletes);
    }

    /// The table that a tombstone is for, which the tombstone itself does not say.
    pub(super) fn table_of(&mut self, topic: Option<&str>, hash: u64, key_names: &[String]) -> Result<Option<Keyed>> {
        let deleted = self.deletes.remove(&hash);
        let fits = |known: &&Keyed| match (topic, &deleted) {
            (Some(_), _) => known.table.topic.as_deref() == topic || known.key_topic.as_deref() == topic,
            (None, Some(table)) => known.table.source == table.source,
            (None, None) if known.is_mongodb => key_names == ["id"],
            (None, None) => known.table.key.as_ref().is_some_and(|key| key.has_columns(key_names)),
        };
        let mut fitting = self.keyed.iter().filter(fits);
        let Some(first) = fitting.next() else { return Ok(None) };
        if let Some(second) = fitting.find(|other| other.table.name != first.table.name) {
            return Err(ambiguous(&first.table, &second.table));
        }
        if topic.is_none() && deleted.is_none() && !self.presumed.contains(&first.table) {
            self.presumed.push(first.table.clone());
        }
        Ok(Some(first.clone()))
    }

    /// Turns a chunk's own numbers for its `count` events into numbers for the whole input. `first` is the position
    /// of its first event, unless that starts a run whatever came before.
    pub(super) fn number(&mut self, batches: &mut [ChangeBatch], count: u64, first: Option<&[u8]>, last: Option<Run>) {
        let base = self.events;
        let continued =
            self.run.as_ref().filter(|run| !run.closed && Some(&run.position[..]) == first).map(|run| run.first);
        let run_number = |run: u64| continued.filter(|_| run == 0).unwrap_or(base + run);
        for batch in batches {
            batch.set(Detail::Sequence, UInt64Array::from_iter_values(batch.sequence().iter().map(|n| base + n)));
            batch.set(Detail::Run, UInt64Array::from_iter_values(batch.runs().iter().map(|run| run_number(*run))));
        }
        self.events += count;
        if let Some(last) = last {
            self.run = Some(Run { first: run_number(last.first), ..last });
        }
    }

    pub(super) fn check(&mut self, rules: &Rules, batches: &[ChangeBatch]) -> Result<()> {
        batches.iter().try_for_each(|batch| self.bindings.check(rules, batch))
    }
}

fn ambiguous(first: &TableInfo, second: &TableInfo) -> anyhow::Error {
    fault!(
        Input, "a tombstone with no delete before it names no table, and its key fits both {:?} and {:?}", first.name, second.name;
        "dump one topic at a time, or with a tool that prints the topic, such as kcat -J"
    )
}
