//! Kafka topics as a source, read exactly once.
//!
//! Partitions are assigned at the offsets that the database holds, and every batch carries the offsets that it
//! reaches, for `apply` to store with its rows. The consumer group is told afterwards, and is never asked.

mod cluster;
mod flatten;
mod group;
mod native;
mod options;
mod properties;
mod reader;
mod topic;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;

pub use options::{Options, Start, Topics};
pub use properties::Properties;

use crate::apply::{Batching, Inbox, Stored, TopicState};
use crate::change::Changes;
use crate::progress::Progress;
use crate::{decode, limits, lock, stop};
use cluster::Cluster;
use group::Group;
use reader::{Reader, Reading};

/// How far each topic has been handed on.
pub type Tally = Arc<Mutex<BTreeMap<String, TopicState>>>;

/// For a database. With no number of events, a batch takes all that is waiting while the consumer catches up.
pub const COMMITS: Batching = Batching {
    events: None,
    bytes: 128 * limits::MIB,
    time: Duration::from_secs(1),
    backlog_time: Duration::from_secs(1),
    pause: Duration::from_millis(100),
};

/// For a pipe, whose reader does its own gathering.
pub const FLUSHES: Batching = Batching {
    events: None,
    bytes: 8 * limits::MIB,
    time: Duration::from_millis(100),
    backlog_time: Duration::from_millis(100),
    pause: Duration::from_millis(25),
};

/// What a consumer hands on, in order.
pub enum Delivery {
    /// These count as durable once the receiver has returned.
    Changes(Changes),
    /// All that the topics held at the start has been handed on.
    CaughtUp,
}

pub struct Consumer {
    cluster: Arc<Cluster>,
    reader: Reader,
    /// A consumer that has no database tells nobody how far it has got.
    group: Option<Group>,
    tally: Tally,
}

impl Consumer {
    /// Finds the topics and where to go on in each. `stored` is the bookkeeping of the database, if there is one.
    pub fn connect(options: Options, settings: decode::Settings, stored: Option<&Stored>) -> Result<Consumer> {
        let topics = stored
            .iter()
            .flat_map(|stored| &stored.topics)
            .filter(|(name, state)| options.topics.has(name) && !state.next.is_empty());
        let resumed: BTreeMap<_, _> = topics.map(|(name, state)| (name.clone(), state.clone())).collect();
        let group_id = group::choose_id(options.properties.group_id(), &resumed)?;
        let cluster = Arc::new(Cluster::new(&options.properties)?);
        let fetcher = Arc::new(native::Fetcher::new(&options.properties, &group_id)?);
        let group = stored.map(|_| Group::start(group_id.clone(), fetcher.clone())).transpose()?;
        let tally = Arc::new(Mutex::new(resumed.clone()));

        let mut reader = Reader::new(options, settings, cluster.clone(), fetcher, resumed, group_id);
        for (source, key) in stored.iter().flat_map(|stored| stored.announced.clone()) {
            reader.history.announce(source, key);
        }
        reader.survey()?;
        cluster.wait_from_now_on();
        Ok(Consumer { cluster, reader, group, tally })
    }

    pub fn tally(&self) -> Tally {
        self.tally.clone()
    }

    /// Reads on another thread, and delivers on this one, until the end that the options set or a request to stop.
    pub fn run(self, batching: Batching, mut deliver: impl FnMut(Delivery) -> Result<()>) -> Result<()> {
        let Consumer { cluster, reader, group, tally } = self;
        let (inbox, bar) = (Arc::new(Inbox::new(batching)), Progress::events());
        let (readers_inbox, most) = (inbox.clone(), batching.events.unwrap_or(usize::MAX));
        crate::spawn("kafka", move || reader.run(&readers_inbox, most))?;

        let mut hand_on = |reading| match reading {
            Reading::Changes(changes) => {
                let (reached, events) = (changes.progress.clone(), changes.events());
                deliver(Delivery::Changes(changes))?;
                bar.advance(events as u64);
                let mut tally = lock(&tally);
                reached.iter().for_each(|part| tally.entry(part.topic.clone()).or_default().advance(part));
                group.iter().for_each(|group| group.tell(&tally));
                Ok(())
            }
            Reading::CaughtUp => deliver(Delivery::CaughtUp),
            Reading::Failed(error) => Err(error),
        };
        let ran = std::iter::from_fn(|| inbox.take()).try_for_each(|readings| {
            if stop::requested() {
                inbox.close();
            }
            // librdkafka would read on in a topic that was created again, so what it read is vouched for afterwards.
            let reached = readings.iter().flat_map(Reading::progress);
            cluster.describe_again(reached.map(|part| (&*part.topic, part.topic_id.as_deref())))?;
            merged(readings, most).into_iter().try_for_each(&mut hand_on)
        });
        inbox.close();
        cluster.give_up();
        group.into_iter().for_each(Group::finish);
        // Closing a client waits for brokers that may be away.
        crate::spawn("kafka-close", move || drop(cluster))?;
        ran.or_else(|error| if was_interrupted(&error) { Ok(()) } else { Err(error) })
    }
}

/// The readings with their changes joined, up to `most` events at a time.
fn merged(readings: Vec<Reading>, most: usize) -> Vec<Reading> {
    let (mut merged, mut events) = (Vec::new(), 0);
    for reading in readings {
        let more = if let Reading::Changes(changes) = &reading { changes.events() } else { 0 };
        match (merged.last_mut(), reading) {
            (Some(Reading::Changes(earlier)), Reading::Changes(later)) if events + more <= most => {
                earlier.append(later);
                events += more;
            }
            (_, reading) => {
                merged.push(reading);
                events = more;
            }
        }
    }
    merged
}

/// Whether the error says only that a request to stop ended a wait for the brokers.
pub fn was_interrupted(error: &anyhow::Error) -> bool {
    error.is::<cluster::Interrupted>()
}
