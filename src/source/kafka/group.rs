//! The consumer group, which is told what is durable so that lag monitors work. Nothing is ever read from it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use crossbeam_channel::{Receiver, Sender, bounded};
use rdkafka::consumer::{CommitMode, Consumer};
use rdkafka::error::KafkaResult;
use rdkafka::{Offset, TopicPartitionList};

use super::native::Fetcher;
use crate::apply::TopicState;
use crate::{fault, report};

/// The longest that the end of a run waits for the group. The next run tells it again.
const LAST_WAIT: Duration = Duration::from_secs(3);

type Offsets = Vec<(String, i32, i64)>;

/// The id that is stored with these topics' offsets, else the given one, else a new one.
pub fn choose_id(given: Option<&str>, topics: &BTreeMap<String, TopicState>) -> Result<String> {
    let mut stored = topics.iter().filter_map(|(topic, state)| Some((topic, state.group.as_deref()?)));
    let Some(given) = given else {
        return Ok(stored.next().map_or_else(|| format!("cdc-{}", uuid::Uuid::new_v4()), |(_, id)| id.to_owned()));
    };
    match stored.find(|(_, id)| *id != given) {
        Some((topic, id)) => Err(fault!(
            Input, "topic {topic} has been read into this database as consumer group {id:?}, not {given:?}";
            "name that group or none, or start a new database"
        )),
        None => Ok(given.to_owned()),
    }
}

/// Commits on a thread of its own, as a coordinator that is away must not hold up the rows.
pub struct Group {
    /// It holds only the newest offsets.
    waiting: (Sender<Offsets>, Receiver<Offsets>),
    ended: Receiver<()>,
}

impl Group {
    pub fn start(id: String, fetcher: Arc<Fetcher>) -> Result<Group> {
        let (waiting, (running, ended)) = (bounded(1), bounded::<()>(0));
        let offsets = waiting.1.clone();
        crate::spawn("kafka-group", move || {
            let mut is_failing = false;
            for offsets in offsets {
                let committed = commit(&fetcher, offsets);
                if let (Err(error), false) = (&committed, is_failing) {
                    report::warning(&format!(
                        "consumer group {id:?} could not be told the offsets, so its lag is out of date: {error}"
                    ));
                }
                is_failing = committed.is_err();
            }
            drop(running);
        })?;
        Ok(Group { waiting, ended })
    }

    pub fn tell(&self, topics: &BTreeMap<String, TopicState>) {
        let offsets = topics
            .iter()
            .flat_map(|(topic, state)| state.next.iter().map(|(partition, next)| (topic.clone(), *partition, *next)));
        let _ = self.waiting.1.try_recv();
        let _ = self.waiting.0.send(offsets.collect());
    }

    pub fn finish(self) {
        drop(self.waiting);
        let _ = self.ended.recv_timeout(LAST_WAIT);
    }
}

fn commit(fetcher: &Fetcher, offsets: Offsets) -> KafkaResult<()> {
    let mut list = TopicPartitionList::new();
    for (topic, partition, next) in offsets {
        list.add_partition_offset(&topic, partition, Offset::Offset(next))?;
    }
    fetcher.client.commit(&list, CommitMode::Sync)
}
