//! What is said of a batch as a whole: which table it is for, its key, and where its events were read.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::RESERVED_PREFIX;
use crate::fault;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct TableInfo {
    /// The name in the copy. It is empty where nothing names the table.
    pub name: String,
    /// The user chose the name.
    pub renamed: bool,
    /// The user sends other source tables to this name too.
    pub merged: bool,
    pub source: Source,
    pub topic: Option<String>,
    pub key: Option<Key>,
    /// Before images hold the columns of this key alone.
    pub before_key: Option<Vec<String>>,
    /// An event that cannot be applied is to be set aside.
    pub rejects: bool,
    pub inputs: Arc<Inputs>,
    /// Set when the events come straight from Kafka, so that their offsets can be trusted.
    pub feed: Option<Arc<Feed>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Feed {
    pub topic_id: Option<String>,
    pub partition_count: usize,
    /// The offset at which the reading of each partition began.
    pub starts: BTreeMap<i32, i64>,
}

/// A table as the source database names it. A part that the events leave out is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Source {
    pub database: String,
    pub schema: String,
    pub table: String,
}

impl Source {
    pub fn is_unnamed(&self) -> bool {
        self.table.is_empty()
    }

    pub fn default_name(&self) -> String {
        match self.schema.as_str() {
            "" | "public" | "dbo" => self.table.clone(),
            schema => format!("{schema}_{}", self.table),
        }
    }

    /// Whether both name one table, as far as both say.
    pub fn is(&self, other: &Source) -> bool {
        let agree = |a: &str, b: &str| a == b || a.is_empty() || b.is_empty();
        self.table == other.table && agree(&self.schema, &other.schema) && agree(&self.database, &other.database)
    }

    /// Whether `name` is this table's name, with or without its schema and database.
    pub fn answers_to(&self, name: &str) -> bool {
        let Source { database, schema, table } = self;
        let qualified = |owner: &str| name.strip_prefix(owner).and_then(|rest| rest.strip_prefix('.')) == Some(table);
        !self.is_unnamed()
            && (name == self.default_name() || qualified(schema) || qualified(database) || name == self.to_string())
    }

    /// Whether Debezium would name this table's topic so.
    pub fn has_topic(&self, topic: &str) -> bool {
        let owner = if self.schema.is_empty() { &self.database } else { &self.schema };
        topic.ends_with(&format!(".{owner}.{}", self.table))
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [self.database.as_str(), &self.schema, &self.table];
        f.write_str(&parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("."))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Key {
    /// Empty where the user says that the table has no key.
    pub columns: Vec<String>,
    pub origin: KeyOrigin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KeyOrigin {
    Flag,
    /// `--key '*=…'`, which gives way to any other key.
    Fallback,
    Declaration,
    Table,
    Message,
    SchemaChange,
}

impl Key {
    pub fn has_columns(&self, columns: &[impl AsRef<str>]) -> bool {
        self.columns.len() == columns.len() && columns.iter().all(|name| self.contains(name.as_ref()))
    }

    pub fn contains(&self, column: &str) -> bool {
        self.columns.iter().any(|own| own.eq_ignore_ascii_case(column))
    }

    /// The key of a table for which two may be given.
    pub fn agree(table: &str, first: Option<&Key>, second: Option<&Key>) -> Result<Option<Key>> {
        Ok(match (first, second) {
            (Some(a), Some(b)) if a.origin == KeyOrigin::Fallback => Some(b.clone()),
            (Some(a), Some(b)) if b.origin != KeyOrigin::Fallback && !a.has_columns(&b.columns) => {
                return Err(fault!(
                    Input, "the key of {table:?} is {a}, but {b}";
                    "name one key for it, or land the events in another table with --table"
                ));
            }
            (a, b) => a.or(b).cloned(),
        })
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let origin = match self.origin {
            KeyOrigin::Flag | KeyOrigin::Fallback => "by --key",
            KeyOrigin::Declaration => "as declared",
            KeyOrigin::Table => "in the database",
            KeyOrigin::Message => "in the message key",
            KeyOrigin::SchemaChange => "in a schema-change event",
        };
        write!(f, "({}) {origin}", self.columns.join(", "))
    }
}

/// The error for an event that has no value in a column of its table's key. `sent` are the columns that it has.
pub fn missing_key(table: &str, column: &str, sent: &[&str]) -> anyhow::Error {
    if sent.iter().any(|name| name.eq_ignore_ascii_case(column)) {
        return fault!(
            Event, "the key column {column:?} of {table:?} is NULL";
            "mend the event, name a key that is never NULL, or set such events aside with --on-error reject"
        );
    }
    let others = crate::config::closest(column, sent.iter().copied())
        .map_or_else(|| sent[..sent.len().min(12)].join(", "), str::to_owned);
    fault!(Event, "an event for {table:?} lacks the key column {column:?}"; "check the key against the event's columns: {others}")
}

/// Refuses a column that no engine can add to a table that has `existing` columns.
pub fn check_new_column(table: &str, name: &str, existing: usize) -> Result<()> {
    if name.is_empty() || name.contains('\0') || name.to_ascii_lowercase().starts_with(RESERVED_PREFIX) {
        return Err(fault!(
            Event, "{table:?} has a column named {name:?}, and no name may be empty, hold a NUL or start with {RESERVED_PREFIX}";
            "rename the column, or leave it out with Debezium's column.exclude.list"
        ));
    }
    if existing >= crate::limits::COLUMNS {
        return Err(fault!(
            Event, "column {name:?} takes {table:?} past the limit of 2,000 columns";
            "leave columns out with Debezium's column.exclude.list"
        ));
    }
    Ok(())
}

/// What the events were read from.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inputs {
    pub names: Vec<String>,
    /// What is counted where there are no lines, such as `event`.
    pub unit: Option<String>,
}

impl Inputs {
    pub fn one(name: &str, unit: Option<&str>) -> Arc<Inputs> {
        Arc::new(Inputs { names: vec![name.to_owned()], unit: unit.map(str::to_owned) })
    }
}

/// Where an event was read.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub inputs: &'a Inputs,
    pub input: u16,
    pub line: u64,
    pub topic: Option<&'a str>,
    pub partition: Option<i32>,
    pub offset: Option<i64>,
}

impl fmt::Display for Place<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let in_kafka = [
            self.topic.filter(|_| self.offset.is_some()).map(|topic| format!("topic {topic}")),
            self.partition.map(|partition| format!("partition {partition}")),
            self.offset.map(|offset| format!("offset {offset}")),
        ];
        let in_kafka = in_kafka.into_iter().flatten().collect::<Vec<_>>().join(", ");
        match (self.inputs.names.get(usize::from(self.input)), &self.inputs.unit) {
            (None, _) if in_kafka.is_empty() => return write!(f, "event {}", self.line),
            (None, _) => return f.write_str(&in_kafka),
            (Some(name), None) => write!(f, "{name}:{}", self.line)?,
            (Some(name), Some(unit)) => write!(f, "{name}, {unit} {}", self.line)?,
        }
        if in_kafka.is_empty() { Ok(()) } else { write!(f, " ({in_kafka})") }
    }
}
