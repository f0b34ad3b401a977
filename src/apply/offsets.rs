//! Kafka offsets, the one kind of position that can say an event has been applied.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Summary;
use super::catalog::Catalog;
use crate::change::{ChangeBatch, Progress};
use crate::fault;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TopicState {
    pub id: Option<String>,
    /// The first offset of each partition that has not been applied.
    pub next: BTreeMap<i32, i64>,
    /// The end of each partition, when it was last looked at.
    pub end: BTreeMap<i32, i64>,
    pub records: u64,
    pub bytes: u64,
}

impl TopicState {
    pub const REMEDY: &str = "start a new database, from a new snapshot of the source";

    pub fn lag(&self) -> Option<i64> {
        let behind = |(partition, end): (&i32, &i64)| (end - self.next.get(partition).unwrap_or(end)).max(0);
        (!self.end.is_empty()).then(|| self.end.iter().map(behind).sum())
    }

    /// Refuses a reading that cannot go on from what is stored.
    pub fn check(&self, topic: &str, id: Option<&str>, partition: i32, start: i64) -> Result<()> {
        if self.id.as_deref().zip(id).is_some_and(|(stored, read)| stored != read) {
            return Err(
                fault!(Input, "topic {topic} has been deleted and created again since its offsets were stored"; "{}", Self::REMEDY),
            );
        }
        match self.next.get(&partition) {
            Some(next) if start > *next => Err(fault!(
                Input, "topic {topic}, partition {partition}: the events start at offset {start}, but the database needs them from {next}";
                "read from the earliest offset; if retention has deleted them, {}", Self::REMEDY
            )),
            _ => Ok(()),
        }
    }
}

/// The batches without the events whose offsets are stored.
pub fn skip_stored(
    catalog: &Catalog,
    batches: Vec<ChangeBatch>,
    progress: &[Progress],
    summary: &mut Summary,
) -> Result<Vec<ChangeBatch>> {
    let topics = &catalog.committed().topics;
    for Progress { topic, topic_id, partition, start, .. } in progress {
        topics.get(topic).map_or(Ok(()), |state| state.check(topic, topic_id.as_deref(), *partition, *start))?;
    }
    let mut fresh = Vec::new();
    for batch in batches {
        let Some(state) = batch.table.feed.as_ref().and(batch.table.topic.as_ref()).and_then(|topic| topics.get(topic))
        else {
            fresh.push(batch);
            continue;
        };
        let next = |row| batch.partition(row).and_then(|partition| state.next.get(&partition).copied());
        let rows: Vec<u32> =
            (0..batch.len()).filter(|row| batch.offset(*row) >= next(*row)).map(|row| row as u32).collect();
        summary.repeats += (batch.len() - rows.len()) as u64;
        match rows.len() {
            0 => {}
            all if all == batch.len() => fresh.push(batch),
            _ => fresh.push(batch.take(&rows)?),
        }
    }
    Ok(fresh)
}

pub fn advance(catalog: &mut Catalog, progress: &[Progress]) {
    for progress in progress {
        let state = catalog.topic_mut(&progress.topic);
        state.id = progress.topic_id.clone().or(state.id.take());
        let next = state.next.entry(progress.partition).or_insert(progress.next);
        *next = progress.next.max(*next);
        state.end.extend(progress.end.map(|end| (progress.partition, end)));
        state.records += progress.records;
        state.bytes += progress.bytes;
    }
}
