//! Questions to the brokers. At the start they fail soon and say why; later they wait for as long as it takes.
//!
//! They have a client of their own, as on the fetcher's connections each would wait behind a long poll.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Result;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::{ClientContext, Offset, TopicPartitionList};

use super::native::{self, Description};
use super::properties::{Properties, unusable};
use crate::apply::TopicState;
use crate::{config, fault, lock, report, stop};

/// How long the brokers get to answer a question at the start.
const START_PATIENCE: Duration = Duration::from_secs(10);

/// A question is asked again after this long, and after twice as long the next time.
const FIRST_WAIT: Duration = Duration::from_millis(500);
const LONGEST_WAIT: Duration = Duration::from_secs(4);

/// A broker may lack a topic for this long after another has created it.
const PROPAGATION: Duration = Duration::from_secs(2);

const PAUSE: Duration = Duration::from_millis(100);

/// A request to stop came while the brokers were away.
#[derive(Debug)]
pub struct Interrupted;

impl fmt::Display for Interrupted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("stopped while waiting for Kafka")
    }
}

impl std::error::Error for Interrupted {}

/// Keeps librdkafka's last word on why a connection failed.
#[derive(Default)]
struct Listener(Mutex<Option<(Code, String)>>);

impl ClientContext for Listener {
    fn error(&self, error: KafkaError, reason: &str) {
        if let Some(code) = error.rdkafka_error_code().filter(|code| *code != Code::AllBrokersDown) {
            *lock(&self.0) = Some((code, reason.to_owned()));
        }
    }

    fn log(&self, _: rdkafka::config::RDKafkaLogLevel, facility: &str, message: &str) {
        report::say(&format!("librdkafka: {facility}: {message}"));
    }
}

impl ConsumerContext for Listener {}

pub struct Cluster {
    client: BaseConsumer<Listener>,
    brokers: String,
    is_patient: AtomicBool,
    is_away: AtomicBool,
    has_given_up: AtomicBool,
}

impl Cluster {
    pub fn new(properties: &Properties) -> Result<Cluster> {
        native::keep_openssl_at_exit();
        let brokers = properties.get("bootstrap.servers").filter(|brokers| !brokers.trim().is_empty());
        let brokers = brokers.ok_or_else(|| fault!(Usage, "no broker is named"; "pass --brokers HOST:PORT"))?;
        Ok(Cluster {
            client: properties.client()?.create_with_context(Listener::default()).map_err(unusable)?,
            brokers: brokers.to_owned(),
            is_patient: false.into(),
            is_away: false.into(),
            has_given_up: false.into(),
        })
    }

    pub fn wait_from_now_on(&self) {
        self.is_patient.store(true, Relaxed);
    }

    /// Ends any wait.
    pub fn give_up(&self) {
        self.has_given_up.store(true, Relaxed);
    }

    fn ask<T>(&self, question: impl Fn(Duration) -> KafkaResult<T>) -> Result<T> {
        let (started, mut wait) = (Instant::now(), FIRST_WAIT);
        loop {
            let answer = question(wait);
            // Each call serves one event at most.
            while self.client.poll(Duration::from_millis(u64::from(answer.is_err()))).is_some() {}
            let error = match answer {
                Ok(answer) => {
                    lock(&self.client.context().0).take();
                    if self.is_away.swap(false, Relaxed) {
                        report::say(&format!("Kafka at {} answers again", self.brokers));
                    }
                    return Ok(answer);
                }
                Err(error) => error,
            };
            if stop::requested() || self.has_given_up.load(Relaxed) {
                return Err(Interrupted.into());
            }
            let heard = lock(&self.client.context().0).clone();
            let (code, reason) = heard.unwrap_or((error.rdkafka_error_code().unwrap_or(Code::Fail), error.to_string()));
            wait = LONGEST_WAIT.min(2 * wait);
            if !self.is_patient.load(Relaxed) {
                wait = wait.min(START_PATIENCE.saturating_sub(started.elapsed()));
                if wait < PAUSE || matches!(code, Code::Authentication | Code::SSL | Code::TopicAuthorizationFailed) {
                    return Err(self.refusal(code, &reason));
                }
            } else if started.elapsed() > FIRST_WAIT * 2 && !self.is_away.swap(true, Relaxed) {
                report::warning(&format!("waiting for Kafka at {}: {reason}", self.brokers));
            }
            std::thread::sleep(PAUSE);
        }
    }

    fn refusal(&self, code: Code, reason: &str) -> anyhow::Error {
        let brokers = &self.brokers;
        match code {
            Code::Authentication => fault!(
                Surroundings, "Kafka at {brokers} refused the credentials: {reason}";
                "check the user name, the password and the SASL mechanism"
            ),
            Code::SSL => fault!(
                Surroundings, "no TLS connection to Kafka at {brokers} could be made: {reason}";
                "check the CA file, the client's certificate, and that the port is one for TLS"
            ),
            _ => fault!(
                Surroundings, "Kafka at {brokers} does not answer: {reason}";
                "check the address, the security protocol, and that the addresses the brokers advertise can be reached"
            ),
        }
    }

    pub fn topic_names(&self) -> Result<Vec<String>> {
        let metadata = self.ask(|wait| self.client.fetch_metadata(None, wait))?;
        Ok(metadata.topics().iter().map(|topic| topic.name().to_owned()).collect())
    }

    pub fn describe(&self, topics: &[&str]) -> Result<Vec<Description>> {
        let is_final = |code| matches!(code, Code::UnknownTopicOrPartition | Code::TopicAuthorizationFailed);
        let question = |wait| {
            let described = native::describe(&self.client, topics, wait)?;
            match described.iter().find(|topic| topic.error != Code::NoError && !is_final(topic.error)) {
                Some(topic) => Err(KafkaError::MetadataFetch(topic.error)),
                None => Ok(described),
            }
        };
        let mut missing_since = None;
        loop {
            let described = if topics.is_empty() { Vec::new() } else { self.ask(question)? };
            match described.iter().find(|topic| is_final(topic.error)) {
                None => return Ok(described),
                Some(topic) if topic.error == Code::TopicAuthorizationFailed => return Err(forbidden(&topic.name)),
                Some(topic) if missing_since.get_or_insert_with(Instant::now).elapsed() > PROPAGATION => {
                    return Err(self.missing(&topic.name));
                }
                Some(_) => std::thread::sleep(PAUSE),
            }
        }
    }

    /// Describes topics that are being read, and checks that each still has its id.
    pub fn describe_again<'a>(
        &self,
        ids: impl Iterator<Item = (&'a str, Option<&'a str>)>,
    ) -> Result<Vec<Description>> {
        let ids: BTreeMap<_, _> = ids.collect();
        let described = self.describe(&ids.keys().copied().collect::<Vec<_>>())?;
        for topic in &described {
            TopicState::check_id(&topic.name, ids.get(&*topic.name).copied().flatten(), topic.id.as_deref())?;
        }
        Ok(described)
    }

    fn missing(&self, topic: &str) -> anyhow::Error {
        if self.is_patient.load(Relaxed) {
            return fault!(Input, "topic {topic} has been deleted"; "run again without it, or {}", TopicState::REMEDY);
        }
        let names = self.topic_names().unwrap_or_default();
        let remedy = match config::closest(topic, names.iter().map(String::as_str)) {
            Some(meant) => format!("did you mean {meant}?"),
            None => "Debezium names a topic PREFIX.SCHEMA.TABLE, and creates it with its first event".to_owned(),
        };
        fault!(Surroundings, "Kafka at {} has no topic {topic}", self.brokers; "{remedy}")
    }

    /// For each partition, the offset of its start, of its end, or of its first message at a time if it has one.
    pub fn offsets(&self, topic: &str, partitions: &[i32], at: Offset) -> Result<Vec<Option<i64>>> {
        self.ask(|wait| {
            let mut asked = TopicPartitionList::new();
            partitions.iter().try_for_each(|partition| asked.add_partition_offset(topic, *partition, at))?;
            let offset = |found: &TopicPartitionList, partition: i32| {
                let found = found.find_partition(topic, partition);
                let found = found.ok_or(KafkaError::OffsetFetch(Code::UnknownPartition))?;
                match (found.error().map(|()| found.offset())?, at) {
                    (Offset::Offset(offset), _) => Ok(Some(offset)),
                    (_, Offset::Offset(_)) => Ok(None),
                    _ => Err(KafkaError::OffsetFetch(Code::OffsetNotAvailable)),
                }
            };
            let found = self.client.offsets_for_times(asked, wait);
            let offsets =
                found.and_then(|found| partitions.iter().map(|partition| offset(&found, *partition)).collect());
            // The client's idea of the partitions and their leaders may be old.
            offsets.inspect_err(|_| drop(self.client.fetch_metadata(Some(topic), FIRST_WAIT)))
        })
    }
}

pub fn forbidden(topic: &str) -> anyhow::Error {
    fault!(Surroundings, "this user may not read topic {topic}"; "grant it Read on the topic and on the consumer group")
}
