//! The member names of an object, in order. Nearly all events share a few shapes, so whatever follows from the names
//! is worked out once a shape.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

macro_rules! names {
    ($($variant:ident = $text:literal),+ $(,)?) => {
        /// The members that mean something in an envelope, its source, or a tool's wrapping.
        #[derive(Clone, Copy, PartialEq, Eq)]
        pub enum Name { $($variant),+ }
        const TEXTS: &[&str] = &[$($text),+];
    };
}

names! {
    Op = "op", Before = "before", After = "after", Source = "source", Schema = "schema", Payload = "payload",
    Data = "data", Db = "db", Table = "table", Collection = "collection", Keyspace = "keyspace",
    Connector = "connector", Snapshot = "snapshot", TsMs = "ts_ms", Deleted = "deleted", Id = "id", Status = "status",
    Topic = "topic", Partition = "partition", Offset = "offset", Key = "key", Value = "value",
    TableChanges = "tableChanges", UpdateDescription = "updateDescription",
}

/// What identifies an event in each connector's log, in the order in which it is written down.
const POSITION: [&str; 12] = [
    "lsn",
    "file",
    "pos",
    "row",
    "commit_lsn",
    "change_lsn",
    "scn",
    "rs_id",
    "ssn",
    "lcr_position",
    "vgtid",
    "position",
];

/// The other members of envelopes and sources that the flattening transform may add to a row.
const ADDED: [&str; 22] = [
    "version",
    "name",
    "ts_us",
    "ts_ns",
    "sequence",
    "txId",
    "xmin",
    "server_id",
    "gtid",
    "thread",
    "query",
    "event_serial_no",
    "commit_scn",
    "ord",
    "rs",
    "origin",
    "origin_lsn",
    "user_name",
    "transaction_id",
    "transaction_total_order",
    "transaction_data_collection_order",
    "dbz__physicalTableIdentifier",
];

const ENVELOPE: [&str; 12] = [
    "op",
    "before",
    "after",
    "source",
    "transaction",
    "ts_ms",
    "ts_us",
    "ts_ns",
    "message",
    "updateDescription",
    "patch",
    "filter",
];

/// What an object is, as far as its names tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Looks {
    /// `{schema, payload}`
    Wrapper,
    /// A Kafka record as kcat or rpk prints it, with its value under this name.
    Printed(bool),
    CloudEvent,
    /// A row with `__op` or `__deleted`.
    Flattened,
    /// An envelope's members, and no others.
    Envelope,
    SchemaChange,
    /// A heartbeat or a notification.
    Signal,
    /// A transaction marker, if its status says so too.
    Marker,
    /// One member named for a record type, as Avro's JSON encoding wraps a row.
    AvroBranch,
    Other,
}

pub struct Index {
    at: [u16; TEXTS.len()],
    pub position: Vec<u16>,
}

impl Index {
    fn new<'a>(names: impl Iterator<Item = Option<&'a str>>) -> Index {
        let (mut at, mut position) = ([u16::MAX; TEXTS.len()], Vec::new());
        for (index, name) in names.enumerate().filter_map(|(index, name)| Some((index as u16, name?))) {
            if let Some(known) = TEXTS.iter().position(|text| *text == name) {
                at[known] = index;
            }
            position.extend(POSITION.iter().position(|text| *text == name).map(|rank| (rank, index)));
        }
        position.sort_unstable();
        Index { at, position: position.into_iter().map(|(_, index)| index).collect() }
    }

    /// The member's index, or one past any object's end.
    #[inline(always)]
    pub fn of(&self, name: Name) -> usize {
        self.at[name as usize].into()
    }
}

pub struct Shape {
    pub id: u64,
    pub names: Vec<String>,
    pub looks: Looks,
    pub own: Index,
    /// The envelope's members as a flattened row or a CloudEvent has them, behind a prefix.
    pub added: Index,
}

impl Shape {
    pub fn new(names: Vec<String>) -> Arc<Shape> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let added = Index::new(names.iter().map(|name| added_name(name).or(name.strip_prefix("iodebezium"))));
        let (own, looks) = (Index::new(names.iter().map(|name| Some(name.as_str()))), looks(&names));
        Arc::new(Shape { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), names, looks, own, added })
    }
}

/// `lsn` for `__lsn` or `__source_lsn`. Other names that start with `__` are the table's own.
pub fn added_name(name: &str) -> Option<&str> {
    let bare = name.strip_prefix("__")?;
    let known = |name: &&str| {
        TEXTS[Name::Db as usize..=Name::Deleted as usize].iter().chain(&POSITION).chain(&ADDED).any(|text| text == name)
    };
    bare.strip_prefix("source_").or(Some(bare).filter(|name| known(name) || ["op", "schema"].contains(name)))
}

fn looks(names: &[String]) -> Looks {
    let has = |name: &str| names.iter().any(|own| own == name);
    let has_all = |wanted: &[&str]| wanted.iter().all(|name| has(name));
    let within = |allowed: &[&str]| names.iter().all(|own| allowed.contains(&own.as_str()));
    const KCAT: [&str; 11] = [
        "topic",
        "partition",
        "offset",
        "tstype",
        "ts",
        "broker",
        "headers",
        "key",
        "payload",
        "key_schema_id",
        "value_schema_id",
    ];
    match names {
        _ if has("__op") || has("__deleted") => Looks::Flattened,
        _ if has("payload") && within(&["schema", "schemaId", "payload"]) => Looks::Wrapper,
        _ if has("op") && within(&ENVELOPE) => Looks::Envelope,
        _ if has_all(&["topic", "partition", "offset", "payload"]) && within(&KCAT) => Looks::Printed(true),
        _ if has_all(&["topic", "partition", "offset", "timestamp"])
            && within(&["topic", "partition", "offset", "timestamp", "key", "value", "headers"]) =>
        {
            Looks::Printed(false)
        }
        _ if has_all(&["specversion", "data"]) && names.iter().any(|name| name.starts_with("iodebezium")) => {
            Looks::CloudEvent
        }
        _ if has("source") && (has("tableChanges") || has_all(&["ddl", "databaseName"])) => Looks::SchemaChange,
        _ if has("ts_ms") && within(&["ts_ms", "ts_us", "ts_ns"]) => Looks::Signal,
        _ if has_all(&["status", "id"]) && within(&["status", "id", "event_count", "data_collections", "ts_ms"]) => {
            Looks::Marker
        }
        _ if has_all(&["aggregate_type", "additional_data"])
            && within(&["id", "type", "aggregate_type", "additional_data", "timestamp"]) =>
        {
            Looks::Signal
        }
        [only] if only.ends_with(".Value") => Looks::AvroBranch,
        _ => Looks::Other,
    }
}
