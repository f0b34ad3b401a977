//! Datasets that are fed from Kafka, and a consumer's metrics.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::http::{Listener, Reply};
use super::prometheus::{CONTENT_TYPE, Labels, Page};
use super::{Dataset, DatasetPlan, Feed, Source, Status};
use crate::apply::{Batching, Stored, TopicState};
use crate::config::spicepod_kafka::{KafkaInput, at};
use crate::config::{Rules, TableFlag, spicepod};
use crate::decode::{Envelope, Format, Settings};
use crate::report::{self, Blame};
use crate::source::HttpRegistry;
use crate::source::kafka::{self, Consumer, Delivery, Options, Tally, Topics};
use crate::{fault, lock, stop};

/// Brokers and topics may come up after the server does.
const RETRY_AFTER: Duration = Duration::from_secs(2);

pub(super) struct KafkaSource {
    options: Options,
    settings: Settings,
    batching: Batching,
}

impl KafkaSource {
    /// `settings` send every event to the table `name`.
    pub fn new(input: &KafkaInput, mut settings: Settings, name: &str, place: &str) -> Result<KafkaSource> {
        input.options.properties.check().map_err(|error| at(place.to_owned(), error))?;
        let mut rules = Rules::clone(&settings.rules);
        rules.modes.decimal = rules.modes.decimal.or(input.modes.decimal);
        rules.modes.time = rules.modes.time.or(input.modes.time);
        if input.options.topics.names.len() > 1 {
            let shard = |topic: &String| TableFlag { from: Some(topic.clone()), name: name.to_owned() };
            rules.tables.extend(input.options.topics.names.iter().map(shard));
        }
        (settings.rules, settings.envelope) = (Arc::new(rules), input.envelope);
        if let Some(registry) = &input.registry {
            settings.registry = Some(Arc::new(HttpRegistry::new(registry).with_context(|| place.to_owned())?));
            settings.format = Format::Avro;
        } else if input.avro_schema.is_some() {
            (settings.avro_schema, settings.registry, settings.format) =
                (input.avro_schema.clone(), None, Format::Avro);
        }
        Ok(KafkaSource { options: input.options.clone(), settings, batching: input.batching })
    }

    /// Refuses a table that holds the events of a topic that is no longer read.
    fn check_topics(&self, name: &str, stored: &Stored) -> Result<()> {
        let topics = stored.tables.get(&name.to_ascii_lowercase()).into_iter().flat_map(|table| &table.topics);
        match topics.filter(|topic| stored.topics.contains_key(*topic)).find(|topic| !self.options.topics.has(topic)) {
            Some(topic) => Err(fault!(
                Input, "{name:?} holds the events of topic {topic}, which its config no longer names";
                "name that topic again, or drop the table"
            )),
            None => Ok(()),
        }
    }

    fn consume(&self, dataset: &Dataset) -> Result<()> {
        let stored = dataset.store.outline().stored.clone();
        self.check_topics(&dataset.name, &stored)?;
        let consumer = Consumer::connect(self.options.clone(), self.settings.clone(), Some(&stored))?;
        dataset.set_status(Status::Initializing);
        consumer.run(self.batching, |delivery| match delivery {
            Delivery::Changes(changes) => {
                let bytes = changes.progress.iter().map(|progress| progress.bytes).sum();
                dataset.commit(changes, bytes).map_err(|error| fault!(Input, "{error:#}"))
            }
            Delivery::CaughtUp => {
                dataset.set_status(Status::Ready);
                Ok(())
            }
        })
    }
}

impl Source for KafkaSource {
    fn run(&self, dataset: &Dataset) -> Result<()> {
        while !stop::requested() {
            let error = match self.consume(dataset) {
                Err(error) if report::blame(&error) != Blame::Surroundings => return Err(error),
                Err(error) if !kafka::was_interrupted(&error) => report::one_line(&error),
                _ => break,
            };
            if !matches!(dataset.status(), Status::Error(_)) {
                report::warning(&format!("dataset {:?} will be tried again: {error}", dataset.name));
            }
            dataset.set_status(Status::Error(error));
            let failed_at = Instant::now();
            while failed_at.elapsed() < RETRY_AFTER && !stop::requested() {
                std::thread::sleep(stop::CHECK_INTERVAL);
            }
        }
        Ok(())
    }

    fn metrics(&self, dataset: &Dataset, page: &mut Page) {
        let outline = dataset.store.outline();
        for (topic, state) in outline.stored.topics.iter().filter(|(topic, _)| self.options.topics.has(topic)) {
            add_metrics(page, self.settings.envelope, &[("dataset", &dataset.name), ("topic", topic)], state);
        }
    }
}

/// Refuses a topic that an earlier dataset reads into the same database, which holds one set of offsets for it.
pub(super) fn check_unread(
    own: &spicepod::Dataset,
    topics: &Topics,
    database: usize,
    earlier: &[DatasetPlan],
) -> Result<()> {
    for other in earlier.iter().filter(|other| other.database == database && matches!(other.feed, Feed::Source(_))) {
        let Some(("debezium" | "kafka", written)) = other.from.split_once([':', '/']) else { continue };
        if Topics::parse(&[written.trim_start_matches('/')])?.may_share(topics) {
            return Err(fault!(
                Input, "{}: {:?} and {:?} may read the same topic into one database", own.place, other.name, own.name;
                "name each topic once, or keep the datasets in different files"
            ));
        }
    }
    Ok(())
}

/// Spice names each metric for its connector.
fn add_metrics(page: &mut Page, envelope: Envelope, labels: &Labels, state: &TopicState) {
    let name = |metric| format!("dataset_{}_{metric}", if envelope == Envelope::None { "kafka" } else { "debezium" });
    page.counter(&name("bytes_consumed_total"), "Bytes of the keys and values that were read.", labels, state.bytes);
    page.counter(&name("records_consumed_total"), "Messages that were read.", labels, state.records);
    if let Some(lag) = state.lag() {
        page.gauge(&name("records_lag"), "Offsets between what is stored and the topic's end.", labels, lag);
    }
}

/// Answers `GET /metrics` for a consumer that has no server, until the process ends.
pub fn serve_metrics(address: SocketAddr, envelope: Envelope, tally: Tally) -> Result<()> {
    let listener = Listener::bind(address, None)?;
    report::say(&format!("listening on {}", listener.url));
    let workers = listener.serve(move |request| {
        if request.path() != "/metrics" {
            return Reply::text(404, "there is only /metrics\n");
        }
        let mut page = Page::default();
        lock(&tally).iter().for_each(|(topic, state)| add_metrics(&mut page, envelope, &[("topic", topic)], state));
        Reply { status: 200, content_type: CONTENT_TYPE, body: page.to_string().into() }
    });
    workers.map(drop)
}
