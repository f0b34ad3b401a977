//! A Spicepod's `from: debezium:TOPIC` and `from: kafka:TOPIC`.

use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::Modes;
use super::yaml::{Node, Section};
use crate::apply::Batching;
use crate::decode::{AvroSchema, Envelope};
use crate::fault;
use crate::source::RegistryOptions;
use crate::source::kafka::{self, Options, Properties, Topics};

/// A dataset's topics, and how to read them.
pub struct KafkaInput {
    pub options: Options,
    pub batching: Batching,
    pub envelope: Envelope,
    /// With either of these the messages are Avro.
    pub registry: Option<RegistryOptions>,
    pub avro_schema: Option<Arc<AvroSchema>>,
    /// These hold where no flag names another.
    pub modes: Modes,
}

/// Each parameter, and librdkafka's name for it.
const PROPERTIES: [(&str, &str); 7] = [
    ("kafka_sasl_mechanism", "sasl.mechanism"),
    ("kafka_sasl_username", "sasl.username"),
    ("kafka_sasl_password", "sasl.password"),
    ("kafka_ssl_key_password", "ssl.key.password"),
    ("kafka_enable_ssl_certificate_verification", "enable.ssl.certificate.verification"),
    ("kafka_ssl_endpoint_identification_algorithm", "ssl.endpoint.identification.algorithm"),
    ("kafka_consumer_group_id", "group.id"),
];

const FILES: [(&str, &str); 3] = [
    ("kafka_ssl_ca_location", "ssl.ca.location"),
    ("kafka_ssl_certificate_location", "ssl.certificate.location"),
    ("kafka_ssl_key_location", "ssl.key.location"),
];

impl KafkaInput {
    pub fn new(options: Options, envelope: Envelope) -> KafkaInput {
        let (batching, modes) = (kafka::COMMITS, Modes::default());
        KafkaInput { options, batching, envelope, registry: None, avro_schema: None, modes }
    }
}

pub fn read(
    is_debezium: bool,
    topic: &str,
    params: &mut Section,
    acceleration: &mut Section,
    folder: &Path,
) -> Result<KafkaInput> {
    let topics = Topics::parse(&[topic]).map_err(|error| at(params.place(), error))?;
    let mut options = Options { topics, properties: properties(params, folder)?, ..Options::default() };
    if is_debezium {
        acceleration.choice("refresh_mode", &[("changes", ())])?;
        params.choice("debezium_transport", &[("kafka", ())])?;
        params.choice("debezium_message_format", &[("json", ())])?;
    } else {
        acceleration.choice("refresh_mode", &[("append", ())])?;
        options.flatten = params.boolean("flatten_json")?.unwrap_or(false);
    }
    // Columns come from every message, and not from a sample.
    params.boolean("schema_evolution")?;
    params.take("schema_infer_max_records").map(count).transpose()?;

    let mut input = KafkaInput::new(options, if is_debezium { Envelope::Auto } else { Envelope::None });
    input.batching.events = params.take("batch_max_size").map(count).transpose()?;
    if let Some(node) = params.take("batch_max_duration") {
        let time = super::duration(&node.text()?).map_err(|problem| fault!(Input, "{}: {problem}", node.place()))?;
        (input.batching.time, input.batching.pause) = (time, time);
    }
    Ok(input)
}

fn properties(params: &mut Section, folder: &Path) -> Result<Properties> {
    let mut properties = Properties::default();
    properties.set("bootstrap.servers", &params.require("kafka_bootstrap_servers")?.text()?)?;
    let protocols = ["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"].map(|name| (name, name));
    properties.set("security.protocol", params.choice("kafka_security_protocol", &protocols)?.unwrap_or("SASL_SSL"))?;
    for (key, name) in PROPERTIES {
        params.take(key).map_or(Ok(()), |node| set(&mut properties, name, node))?;
    }
    for (key, name) in FILES {
        params.text(key)?.map_or(Ok(()), |file| properties.set(name, &folder.join(file).to_string_lossy()))?;
    }
    Ok(properties)
}

pub(super) fn set(properties: &mut Properties, name: &str, node: Node) -> Result<()> {
    properties.set(name, &node.text()?).map_err(|error| at(node.place(), error))
}

/// What would be wrong usage on the command line is bad input in a file.
pub fn at(place: String, error: anyhow::Error) -> anyhow::Error {
    fault!(Input, "{place}: {}", crate::report::one_line(&error))
}

pub(super) fn count(node: Node) -> Result<usize> {
    let count = node.text()?.parse::<NonZeroUsize>();
    count.map(usize::from).with_context(|| format!("{}: {} takes a whole number above 0", node.place(), node.key))
}
