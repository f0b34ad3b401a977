//! The thread that fetches and decodes messages, and looks for new partitions and topics.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use rdkafka::error::RDKafkaErrorCode as Code;

use super::cluster::{self, Cluster};
use super::native::{Fetched, Fetcher};
use super::topic::Topic;
use super::{Options, Start};
use crate::apply::{Inbox, TopicState, Weight};
use crate::change::{Changes, Progress};
use crate::decode::{History, Settings};
use crate::{fault, limits, report, stop};

/// The most that is decoded at once.
const CHUNK_MESSAGES: usize = 4096;
const CHUNK_BYTES: usize = 8 * limits::MIB;

/// A consumer that keeps up commits this many events without waiting for more.
const STEADY_EVENTS: usize = 10_000;

pub enum Reading {
    Changes(Changes),
    CaughtUp,
    Failed(anyhow::Error),
}

impl Reading {
    pub fn progress(&self) -> &[Progress] {
        if let Reading::Changes(changes) = self { &changes.progress } else { &[] }
    }
}

pub struct Reader {
    options: Options,
    settings: Arc<Settings>,
    cluster: Arc<Cluster>,
    fetcher: Arc<Fetcher>,
    stored: BTreeMap<String, TopicState>,
    group_id: String,
    pub history: History,
    topics: BTreeMap<String, Topic>,
    surveyed_at: Option<Instant>,
}

impl Reader {
    pub fn new(
        options: Options,
        settings: Settings,
        cluster: Arc<Cluster>,
        fetcher: Arc<Fetcher>,
        stored: BTreeMap<String, TopicState>,
        group_id: String,
    ) -> Reader {
        let (settings, history, topics) = (Arc::new(settings), History::default(), BTreeMap::new());
        Reader { options, settings, cluster, fetcher, stored, group_id, history, topics, surveyed_at: None }
    }

    /// Finds the topics and partitions that are not being read yet.
    pub fn survey(&mut self) -> Result<()> {
        let wanted = &self.options.topics;
        let mut matching = if wanted.patterns.is_empty() { Vec::new() } else { self.cluster.topic_names()? };
        matching.retain(|name| wanted.matches(name));
        let stored_id = |name: &str| self.stored.get(name).and_then(|state| state.id.as_deref());
        let named = wanted.names.iter().chain(&matching).map(|name| (&**name, stored_id(name)));
        let known = self.topics.iter().map(|(name, topic)| (&**name, topic.feed.topic_id.as_deref()));
        for found in self.cluster.describe_again(named.chain(known))? {
            // All that a pattern finds after its first reading is newer than that.
            let is_news = self.surveyed_at.is_some() || !(self.stored.is_empty() || wanted.names.contains(&found.name));
            let start = if is_news { &Start::Earliest } else { &self.options.start };
            let topic = self.topics.entry(found.name.clone());
            let topic = topic.or_insert_with(|| Topic::new(&found, self.settings.clone()));
            if found.partition_count > topic.feed.partition_count {
                topic.grow(found.partition_count, &self.cluster, &self.options, start, self.stored.get(&found.name))?;
            }
        }
        if self.topics.is_empty() {
            let patterns: Vec<_> = wanted.patterns.iter().map(|pattern| pattern.as_str()).collect();
            let problem = format!("no topic matches {}", patterns.join(" or "));
            if self.options.exit_at_end {
                return Err(fault!(Input, "{problem}"; "check the pattern against the list that `kcat -L` prints"));
            }
            report::notice(&format!("{problem} yet"));
        }
        self.surveyed_at = Some(Instant::now());
        Ok(())
    }

    /// No reading has more than `most` events, as each is committed whole with its offsets and counts.
    pub fn run(mut self, inbox: &Inbox<Reading>, most: usize) {
        if let Err(error) = self.read(inbox, most.min(CHUNK_MESSAGES)) {
            inbox.put(Reading::Failed(error), Weight::default());
        }
        self.history.bindings.report_unused(&self.settings.rules);
        inbox.close();
    }

    fn read(&mut self, inbox: &Inbox<Reading>, most: usize) -> Result<()> {
        let (fetcher, interval) = (self.fetcher.clone(), self.options.properties.refresh_interval());
        let (mut changes, mut has_caught_up) = (Changes::default(), false);
        while !stop::requested() && !inbox.is_closed() {
            for topic in self.topics.values_mut() {
                topic.fetch_due(&fetcher)?;
                topic.report(&fetcher, &self.group_id, &mut changes.progress);
            }
            if !changes.is_empty() {
                let weight = Weight::of(&changes);
                inbox.put(Reading::Changes(std::mem::take(&mut changes)), weight);
            }
            if !has_caught_up && self.topics.values().all(Topic::has_caught_up) {
                has_caught_up = inbox.put(Reading::CaughtUp, Weight::default());
                if self.options.exit_at_end {
                    break;
                }
            }
            if !self.options.exit_at_end && self.surveyed_at.is_some_and(|time| time.elapsed() >= interval) {
                self.survey()?;
            }

            let mut fetched = fetcher.fetch(most, Duration::ZERO);
            if fetched.is_empty() {
                if self.topics.values().all(Topic::is_at_end) {
                    inbox.hurry(STEADY_EVENTS);
                }
                fetched = fetcher.fetch(1, stop::CHECK_INTERVAL);
                fetched.extend(fetcher.fetch(most - fetched.len(), Duration::ZERO));
            }
            changes = self.decode(&fetched)?;
        }
        Ok(())
    }

    fn decode(&mut self, fetched: &[Fetched]) -> Result<Changes> {
        let (mut changes, mut bytes) = (Changes::default(), 0);
        let go_together = |a: &Fetched, b: &Fetched| {
            let together = a.is_message() && b.is_message() && a.has_partition_of(b) && bytes + b.size() <= CHUNK_BYTES;
            bytes = if together { bytes + b.size() } else { 0 };
            together
        };
        for chunk in fetched.chunk_by(go_together) {
            // What has no topic is about the group, whose commits report their own failures.
            let Some(topic) = chunk[0].topic().and_then(|name| self.topics.get_mut(name)) else { continue };
            if !chunk[0].is_message() {
                heed(topic, &chunk[0])?;
                continue;
            }
            if let Some(large) = chunk.iter().find(|message| message.size() > self.settings.max_event_bytes) {
                return Err(fault!(
                    Size, "{}: the event is larger than the limit of {} bytes", place(large), self.settings.max_event_bytes;
                    "raise it with --max-event-size"
                ));
            }
            changes.append(topic.decode(chunk, self.options.flatten, &mut self.history)?);
        }
        Ok(changes)
    }
}

fn place(fetched: &Fetched) -> String {
    format!(
        "topic {}, partition {}, offset {}",
        fetched.topic().unwrap_or_default(),
        fetched.partition(),
        fetched.offset()
    )
}

/// Acts on what came in the place of a message. After some errors librdkafka goes on past the messages that it could
/// not read, so only those that are known to lose nothing are let pass.
fn heed(topic: &mut Topic, fetched: &Fetched) -> Result<()> {
    let ((code, reason), place) = (fetched.error(), place(fetched));
    match code {
        Code::PartitionEOF => topic.advance(fetched.partition(), fetched.offset(), 0, 0),
        // A survey tells a topic that is gone from a broker that has not heard of it yet.
        Code::UnknownPartition | Code::UnknownTopic | Code::UnknownTopicOrPartition | Code::UnknownTopicId => {}
        Code::BrokerTransportFailure | Code::OperationTimedOut | Code::RequestTimedOut | Code::NetworkException => {}
        Code::TopicAuthorizationFailed => return Err(cluster::forbidden(fetched.topic().unwrap_or_default())),
        Code::AutoOffsetReset | Code::LogTruncation => {
            return Err(fault!(
                Surroundings, "{place}: the brokers no longer have this offset ({reason})";
                "run again to see what is lost; then {}", TopicState::REMEDY
            ));
        }
        _ => return Err(fault!(Surroundings, "{place}: {reason}"; "run again: it goes on from the stored offsets")),
    }
    Ok(())
}
