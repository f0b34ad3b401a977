//! librdkafka's settings: the user's, over defaults, and under those that reading exactly once depends on.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use rdkafka::ClientConfig;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::KafkaError;
use regex_lite::Regex;

use super::Start;
use crate::{config, fault};

const FIXED: [(&str, &str); 6] = [
    ("enable.auto.commit", "false"),
    ("enable.auto.offset.store", "false"),
    ("isolation.level", "read_committed"),
    // Transaction markers take offsets, so only this tells where a partition ends.
    ("enable.partition.eof", "true"),
    ("allow.auto.create.topics", "false"),
    // Any other value hides offsets that have been deleted.
    ("auto.offset.reset", "error"),
];

const REFRESH: &str = "topic.metadata.refresh.interval.ms";

const DEFAULTS: [(&str, &str); 7] = [
    ("client.id", "cdc"),
    ("check.crcs", "true"),
    // librdkafka would rest for a second whenever its queue fills.
    ("fetch.queue.backoff.ms", "5"),
    ("fetch.wait.max.ms", "100"),
    ("reconnect.backoff.max.ms", "2000"),
    ("socket.keepalive.enable", "true"),
    (REFRESH, "5000"),
];

/// Other names for one property, by librdkafka or by Kafka's Java client.
const ALIASES: [(&str, &str); 6] = [
    ("metadata.broker.list", "bootstrap.servers"),
    ("sasl.mechanisms", "sasl.mechanism"),
    ("auto.commit.enable", "enable.auto.commit"),
    ("max.partition.fetch.bytes", "fetch.message.max.bytes"),
    ("fetch.max.wait.ms", "fetch.wait.max.ms"),
    ("topic.auto.offset.reset", "auto.offset.reset"),
];

/// It holds passwords, and so has no `Debug`.
#[derive(Clone, Default)]
pub struct Properties {
    given: BTreeMap<String, String>,
    /// What `auto.offset.reset` asked for.
    pub start: Option<Start>,
}

impl Properties {
    /// Takes one property, or says what is wrong with it. No message holds a value that could be secret.
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let name = ALIASES.iter().find(|(alias, _)| *alias == name).map_or(name, |(_, own)| own);
        match (name, FIXED.iter().find(|(fixed, _)| *fixed == name)) {
            (_, Some((_, fixed))) if value.eq_ignore_ascii_case(fixed) => {}
            ("auto.offset.reset", _) => {
                self.start = Some(value.parse().map_err(|_| fault!(Usage, "{name} is neither earliest nor latest"))?)
            }
            (_, Some((_, fixed))) => {
                return Err(fault!(Usage, "{name} must be {fixed} for events to be read exactly once"; "leave it out"));
            }
            ("sasl.jaas.config", _) => self.set_jaas(value)?,
            ("ssl.endpoint.identification.algorithm", _) if value.is_empty() => self.set(name, "none")?,
            _ => {
                ClientConfig::new().set(name, value).create_native_config().map_err(unusable)?;
                let value = if name == "sasl.mechanism" { value.to_ascii_uppercase() } else { value.to_owned() };
                self.given.insert(name.to_owned(), value);
            }
        }
        Ok(())
    }

    /// Takes `name=value`.
    pub fn assign(&mut self, assignment: &str) -> Result<()> {
        let (name, value) = assignment.split_once('=').ok_or_else(|| fault!(Usage, "expected name=value"))?;
        self.set(name.trim(), value.trim())
    }

    /// Takes a file of `name=value` lines and `#` comments.
    pub fn read(&mut self, path: &Path) -> Result<()> {
        let text = config::read_text(path)?;
        let mut lines = (1..).zip(text.lines().map(str::trim));
        while let Some((number, line)) = lines.find(|(_, line)| !line.is_empty() && !line.starts_with('#')) {
            let mut line = line.to_owned();
            // Java's files most often spread this one over several lines.
            while line.starts_with("sasl.jaas.config") && line.ends_with('\\') {
                line.pop();
                line.extend(lines.next().map(|(_, more)| more));
            }
            self.assign(&line).with_context(|| format!("{}:{number}", path.display()))?;
        }
        Ok(())
    }

    fn set_jaas(&mut self, login: &str) -> Result<()> {
        for name in ["username", "password"] {
            let found = Regex::new(&format!(r#"\b{name}\s*=\s*(?:"([^"]*)"|'([^']*)')"#))?.captures(login);
            let value = found.and_then(|found| found.get(1).or(found.get(2)));
            let value = value.ok_or_else(|| fault!(Usage, "sasl.jaas.config has no {name}=\"...\""))?;
            self.set(&format!("sasl.{name}"), value.as_str())?;
        }
        Ok(())
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.given.get(name).map(String::as_str)
    }

    pub(super) fn group_id(&self) -> Option<&str> {
        self.get("group.id").filter(|id| !id.is_empty())
    }

    /// How often to look for new partitions and topics.
    pub(super) fn refresh_interval(&self) -> Duration {
        let millis = self.get(REFRESH).and_then(|text| text.parse().ok()).filter(|millis| *millis > 0);
        Duration::from_millis(millis.unwrap_or(5000))
    }

    /// Refuses properties that do not go together.
    pub fn check(&self) -> Result<()> {
        self.client().map(drop)
    }

    /// The settings of a client that is in no group.
    pub(super) fn client(&self) -> Result<ClientConfig> {
        let has = |prefix: &str| self.given.keys().any(|name| name.starts_with(prefix));
        // Credentials are never sent in the clear, or left unused, for want of a protocol.
        let protocol = match self.get("security.protocol") {
            Some(protocol) => protocol.to_ascii_lowercase(),
            None if has("sasl.") => "sasl_ssl".to_owned(),
            None if has("ssl.") => "ssl".to_owned(),
            None => "plaintext".to_owned(),
        };
        let mut client = ClientConfig::new();
        for (name, value) in DEFAULTS.into_iter().chain(FIXED).chain([("security.protocol", &*protocol)]) {
            client.set(name, value);
        }
        if protocol.starts_with("sasl") {
            client.set("sasl.mechanism", "SCRAM-SHA-512");
            if self.get("sasl.username").is_none() || self.get("sasl.password").is_none() {
                return Err(fault!(
                    Usage, "the security protocol {} needs a user name and a password", protocol.to_ascii_uppercase();
                    "give both, or name the protocol PLAINTEXT or SSL"
                ));
            }
        }
        // The OpenSSL that is compiled in does not know where this system keeps its certificates.
        if !has("ssl.ca.") && std::env::var_os("SSL_CERT_FILE").is_none() {
            client.set("ssl.ca.location", "probe");
        }
        client.extend(self.given.clone());
        client.remove("group.id");
        client.set_log_level(if has("debug") { RDKafkaLogLevel::Debug } else { RDKafkaLogLevel::Emerg });
        Ok(client)
    }
}

/// rdkafka's own message for a bad property has its value.
pub(super) fn unusable(error: KafkaError) -> anyhow::Error {
    match error {
        KafkaError::ClientConfig(_, problem, ..) | KafkaError::ClientCreation(problem) => {
            fault!(Usage, "the Kafka settings cannot be used: {}", problem.trim())
        }
        other => fault!(Usage, "the Kafka settings cannot be used: {other}"),
    }
}
