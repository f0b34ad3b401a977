//! What to read, and from where.

use std::collections::BTreeSet;
use std::str::FromStr;

use anyhow::Result;
use regex_lite::Regex;

use super::Properties;
use crate::fault;

#[derive(Clone, Default)]
pub struct Options {
    pub properties: Properties,
    pub topics: Topics,
    /// Empty is all of them.
    pub partitions: BTreeSet<i32>,
    /// Where to start in a topic that has no stored offsets.
    pub start: Start,
    pub exit_at_end: bool,
    /// Go on at the earliest offset where the stored one has been deleted.
    pub skip_lost: bool,
    /// Make columns of the members of nested objects.
    pub flatten: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Start {
    #[default]
    Earliest,
    Latest,
    /// The first message at or after this time, in milliseconds.
    Time(i64),
    /// One for each partition that is read, in order.
    Offsets(Vec<i64>),
}

impl FromStr for Start {
    type Err = String;

    fn from_str(text: &str) -> Result<Start, String> {
        /// A smaller number is far more likely to be seconds or an offset than a time before March 1973.
        const LEAST_MILLIS: i64 = 100_000_000_000;
        let time = || {
            let midnight = text.parse::<chrono::NaiveDate>().ok().map(|day| day.and_time(chrono::NaiveTime::MIN));
            let instant = text.parse::<chrono::DateTime<chrono::Utc>>().ok().or(midnight.map(|time| time.and_utc()));
            let millis = text.parse().ok().filter(|millis| *millis >= LEAST_MILLIS);
            instant.map(|instant| instant.timestamp_millis().max(0)).or(millis)
        };
        match text {
            "earliest" | "beginning" | "smallest" => Ok(Start::Earliest),
            "latest" | "end" | "largest" => Ok(Start::Latest),
            _ => time().map(Start::Time).ok_or_else(|| {
                "expected earliest, latest, a date, a time with its zone such as 2026-05-01T12:00:00Z, or milliseconds \
                 since 1970"
                    .to_owned()
            }),
        }
    }
}

/// Topics by name, and by regular expressions.
#[derive(Clone, Default)]
pub struct Topics {
    pub names: BTreeSet<String>,
    pub(super) patterns: Vec<Regex>,
}

impl Topics {
    /// Each word is a list of names, or a pattern if it starts with `^`, as librdkafka has it.
    pub fn parse(words: &[impl AsRef<str>]) -> Result<Topics> {
        let mut topics = Topics::default();
        for word in words.iter().map(AsRef::as_ref) {
            if word.starts_with('^') {
                let invalid = |error| fault!(Usage, "the topic pattern {word} is no regular expression: {error}");
                topics.patterns.push(Regex::new(word).map_err(invalid)?);
                continue;
            }
            for name in word.split(',').map(str::trim) {
                if name.is_empty() || !name.bytes().all(|c| c.is_ascii_alphanumeric() || b"._-".contains(&c)) {
                    return Err(fault!(
                        Usage, "no topic can be named {name:?}";
                        "a pattern is a regular expression that starts with ^, such as '^shop\\.public\\.'"
                    ));
                }
                topics.names.insert(name.to_owned());
            }
        }
        anyhow::ensure!(!words.is_empty(), fault!(Usage, "no topic is named"));
        Ok(topics)
    }

    pub fn has(&self, topic: &str) -> bool {
        self.names.contains(topic) || self.matches(topic)
    }

    /// Two patterns are taken to, as it cannot be told.
    pub fn may_share(&self, other: &Topics) -> bool {
        let names_one_of = |a: &Topics, b: &Topics| a.names.iter().any(|name| b.has(name));
        names_one_of(self, other)
            || names_one_of(other, self)
            || !(self.patterns.is_empty() || other.patterns.is_empty())
    }

    /// Kafka's own topics, and Debezium's heartbeats, start with two underscores.
    pub(super) fn matches(&self, topic: &str) -> bool {
        !topic.starts_with("__") && self.patterns.iter().any(|pattern| pattern.is_match(topic))
    }
}
