//! librdkafka's mock cluster, which runs inside the test.

use std::process::Child;
use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::mocking::MockCluster;
use rdkafka::producer::{BaseProducer, BaseRecord, DefaultProducerContext, Producer};
use rdkafka::{ClientConfig, TopicPartitionList};
use serde_json::json;

use crate::support::*;

const LONG: Duration = Duration::from_secs(60);

pub struct Kafka {
    producer: BaseProducer,
    pub mock: MockCluster<'static, DefaultProducerContext>,
    pub brokers: String,
}

impl Kafka {
    /// With these topics, and so many partitions in each.
    pub fn new(topics: &[(&str, i32)]) -> Kafka {
        let mock = MockCluster::new(1).unwrap();
        topics.iter().for_each(|(name, partitions)| mock.create_topic(name, *partitions, 1).unwrap());
        let brokers = mock.bootstrap_servers();
        let producer = ClientConfig::new().set("bootstrap.servers", &brokers).set("linger.ms", "1").create().unwrap();
        Kafka { producer, mock, brokers }
    }

    pub fn send_bytes(&self, topic: &str, partition: i32, key: Option<&[u8]>, value: Option<&[u8]>) {
        let record = BaseRecord { key, payload: value, ..BaseRecord::to(topic).partition(partition) };
        self.producer.send(record).map_err(|(error, _)| error).unwrap();
    }

    /// An empty key or value is sent as none.
    pub fn send(&self, topic: &str, partition: i32, key: &str, value: &str) {
        let [key, value] = [key, value].map(|text| Some(text.as_bytes()).filter(|bytes| !bytes.is_empty()));
        self.send_bytes(topic, partition, key, value);
    }

    /// Sends the row `id, v` of the table that the topic is named for, keyed by its id.
    pub fn upsert(&self, topic: &str, partition: i32, id: u64, v: &str) {
        let table = topic.rsplit('.').next().unwrap();
        self.send(topic, partition, &key(id), &update(table, id, json!({"id": id, "v": v})));
    }

    pub fn flush(&self) {
        eventually("the messages to be sent", || {
            self.producer.poll(Duration::ZERO);
            self.producer.flush(Duration::from_millis(5)).is_ok()
        });
    }

    /// `cdc kafka-consume FLAGS` to the end of the topics, through bash.
    pub fn read(&self, copy: &Copy, flags: &str) -> Outcome {
        self.flush();
        copy.shell(&format!("cdc kafka-consume -b {} --exit-at-end {flags}", self.brokers), "")
    }

    /// The same, straight into the database.
    pub fn consume(&self, copy: &Copy, flags: &str) -> Outcome {
        self.read(copy, &format!("--db $CDC_DB {flags}"))
    }

    /// Starts a consumer that does not stop at the end.
    pub fn follow(&self, copy: &Copy, flags: &[&str]) -> Running {
        self.flush();
        let mut command = copy.command(&["kafka-consume", "-b", &self.brokers]);
        command.args(["-X", "topic.metadata.refresh.interval.ms=200", "--db"]).arg(copy.db()).args(flags);
        Running(Some(command.spawn().unwrap()))
    }

    pub fn committed(&self, group: &str, topic: &str, partition: i32) -> Option<i64> {
        let consumer: BaseConsumer =
            ClientConfig::new().set("bootstrap.servers", &self.brokers).set("group.id", group).create().unwrap();
        let mut asked = TopicPartitionList::new();
        asked.add_partition(topic, partition);
        consumer.committed_offsets(asked, LONG).unwrap().elements()[0].offset().to_raw().filter(|offset| *offset >= 0)
    }
}

/// A process that a failed test does not leave behind.
pub struct Running(pub Option<Child>);

impl Running {
    pub fn stop(self) -> Outcome {
        signal(self.0.as_ref().unwrap(), rustix::process::Signal::TERM);
        self.end()
    }

    pub fn end(mut self) -> Outcome {
        finish(self.0.take().unwrap(), b"")
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(mut child) = self.0.take() {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

pub fn key(id: u64) -> String {
    json!({"id": id}).to_string()
}

/// Waits until a consumer that is running has made a table hold these rows.
#[track_caller]
pub fn await_rows(copy: &Copy, table: &str, rows: &[&str]) {
    eventually(&format!("{table} to hold {rows:?}"), || {
        let found = copy.run(&["query", &format!("select * from {table} order by 1")], "");
        found.status == Some(0) && found.text().lines().skip(1).eq(rows.iter().copied())
    });
}
