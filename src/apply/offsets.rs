//! Kafka offsets, the one kind of position that can say an event has been applied.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::catalog::{Catalog, TableState};
use super::{Applier, Summary};
use crate::change::{ChangeBatch, Progress, TableInfo};
use crate::config::Rules;
use crate::{fault, report};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TopicState {
    pub id: Option<String>,
    /// The consumer group that is told the offsets.
    pub group: Option<String>,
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

    /// Refuses a topic that has only its name in common with the one that was read before.
    pub fn check_id(topic: &str, earlier: Option<&str>, now: Option<&str>) -> Result<()> {
        if earlier.zip(now).is_some_and(|(earlier, now)| earlier != now) {
            return Err(fault!(
                Input, "topic {topic} is not the one that was read before: it has been deleted and created again";
                "check that this is the same cluster; if so, {}", Self::REMEDY
            ));
        }
        Ok(())
    }

    pub fn advance(&mut self, progress: &Progress) {
        self.id = progress.topic_id.clone().or(self.id.take());
        self.group = progress.group.clone().or(self.group.take());
        let next = self.next.entry(progress.partition).or_insert(progress.next);
        *next = progress.next.max(*next);
        self.end.extend(progress.end.map(|end| (progress.partition, end)));
        self.records += progress.records;
        self.bytes += progress.bytes;
    }

    /// Refuses a reading that cannot go on from what is stored.
    fn check(&self, topic: &str, id: Option<&str>, partition: i32, start: i64) -> Result<()> {
        Self::check_id(topic, self.id.as_deref(), id)?;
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
    rules: &Rules,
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
        let topic = batch.table.feed.as_ref().and(batch.table.topic.as_ref());
        let Some((topic, state)) = topic.and_then(|topic| topics.get_key_value(topic)) else {
            fresh.push(batch);
            continue;
        };
        check_table(catalog, rules, topic, &batch.table)?;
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
    progress.iter().for_each(|progress| catalog.topic_mut(&progress.topic).advance(progress));
}

/// The tables that hold what has been read of a topic.
fn fed_by<'a>(catalog: &'a Catalog, topic: &'a String) -> impl Iterator<Item = &'a TableState> {
    catalog.tables().filter(|table| table.topics.contains(topic) && !table.columns.is_empty())
}

/// Refuses to send the rest of a topic to another table than its start went to, as that would lack rows.
fn check_table(catalog: &Catalog, rules: &Rules, topic: &String, table: &TableInfo) -> Result<()> {
    let mut table = table.clone();
    rules.rename(&mut table);
    let is_its_source =
        |state: &&TableState| table.source.is_unnamed() || state.sources.iter().any(|source| source.is(&table.source));
    let earlier: Vec<_> = fed_by(catalog, topic).filter(is_its_source).map(|state| &state.name).collect();
    if table.renamed && !earlier.is_empty() && !earlier.iter().any(|name| name.eq_ignore_ascii_case(&table.name)) {
        return Err(fault!(
            Input, "the earlier events of topic {topic} are in {:?}, so {:?} would lack them", earlier[0], table.name;
            "keep the name, use another database, or drop {:?} to have the topic read again", earlier[0]
        ));
    }
    Ok(())
}

impl Applier {
    /// Forgets the offsets of each topic whose tables have been dropped, so that it is read from its start again.
    pub(super) fn forget_dropped_topics(&mut self) -> Result<()> {
        for topic in self.stored().topics.keys().cloned().collect::<Vec<_>>() {
            let (mut dropped, mut kept) = (Vec::new(), Vec::new());
            for name in fed_by(&self.catalog, &topic).map(|table| table.name.clone()) {
                if self.engine.describe(&name)?.is_some() { kept.push(name) } else { dropped.push(name) }
            }
            match (dropped.first(), kept.first()) {
                (None, _) => {}
                (Some(dropped), Some(kept)) => report::warning(&format!(
                    "{dropped:?} has been dropped, and gets only the later events of topic {topic}; to have the topic \
                     read again, drop all its tables, such as {kept:?}"
                )),
                (Some(_), None) => drop(self.transaction(|applier, _| {
                    // A table may have had several topics, and each must find it dropped.
                    for name in &dropped {
                        applier.catalog.table_mut(name).topics.retain(|own| *own != topic);
                    }
                    *applier.catalog.topic_mut(&topic) = TopicState::default();
                    applier.catalog.notice(format!("{:?} has been dropped, so topic {topic} starts over", dropped[0]));
                    Ok(())
                })?),
            }
        }
        Ok(())
    }
}
