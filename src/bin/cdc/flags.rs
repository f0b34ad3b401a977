//! The flags that several commands share, and the settings that they resolve to.

use std::fs::File;
use std::io::{BufWriter, IsTerminal};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use cdc::apply::Batching;
use cdc::config::{self, BinaryMode, DecimalMode, Declarations, KeyFlag, Modes, OnError, Rules, TableFlag, TimeMode};
use cdc::decode::{self, AvroSchema, Envelope, Format, Registry};
use cdc::engine::{EngineKind, Location};
use cdc::source::{HttpRegistry, RegistryOptions};
use cdc::{fault, limits, query};

#[derive(clap::Args)]
pub struct DbFlags {
    /// The database. An existing file is known by its header; a new .sqlite, .sqlite3 or .db is SQLite, and any
    /// other name DuckDB
    #[arg(long, value_name = "PATH", env = "CDC_DB", hide_env_values = true, default_value = DEFAULT_DB)]
    db: PathBuf,

    /// The engine of a new database, whatever its name
    #[arg(long)]
    engine: Option<EngineKind>,
}

pub const DEFAULT_DB: &str = "cdc.duckdb";

impl DbFlags {
    /// Whether `--db` or `$CDC_DB` names something other than the default.
    pub fn is_given(&self) -> bool {
        self.db != std::path::Path::new(DEFAULT_DB)
    }

    pub fn location(&self) -> Result<Location> {
        Location::new(&self.db, self.engine)
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Tables")]
pub struct TableFlags {
    /// A table's key. Repeatable. TABLE is its name in the copy, or * for every table with no other key. Without
    /// TABLE the key is for one table, and TABLE= says that a table has none
    #[arg(long, value_name = "[TABLE=]COL[,COL]")]
    key: Vec<KeyFlag>,

    /// Name the one table, or rename the source table FROM. Two FROMs with one NAME are merged. Repeatable
    #[arg(long, value_name = "[FROM=]NAME")]
    table: Vec<TableFlag>,

    /// CREATE TABLE statements with the types of some or all columns, and keys; CREATE VIEW statements for views to
    /// keep current
    #[arg(long, value_name = "FILE.sql")]
    schema: Option<PathBuf>,

    /// What to do with a bad event
    #[arg(long, value_name = "ACTION", default_value = "stop")]
    on_error: OnError,

    /// Debezium's decimal.handling.mode, for declared columns of events with no schema
    #[arg(long, value_name = "MODE")]
    decimal_handling_mode: Option<DecimalMode>,

    /// Debezium's time.precision.mode, likewise [default: the connector's]
    #[arg(long, value_name = "MODE")]
    time_precision_mode: Option<TimeMode>,

    /// Debezium's binary.handling.mode, likewise
    #[arg(long, value_name = "MODE", default_value = "bytes")]
    binary_handling_mode: BinaryMode,
}

impl TableFlags {
    pub fn rules(self) -> Result<Rules> {
        let declared = self.schema.as_deref().map(Declarations::read).transpose()?.unwrap_or_default();
        let modes = Modes {
            decimal: self.decimal_handling_mode,
            time: self.time_precision_mode,
            binary: self.binary_handling_mode,
        };
        Rules { keys: self.key, tables: self.table, declared, modes, on_error: self.on_error, ..Rules::default() }
            .checked()
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Events")]
pub struct EventFlags {
    /// What the events are in [default: json, or avro with --registry or --avro-schema]
    #[arg(long)]
    format: Option<Format>,

    /// What each message holds
    #[arg(long, default_value = "auto")]
    envelope: Envelope,

    /// The schema registry of Confluent frames. Credentials go in $CDC_REGISTRY_AUTH (user:password) or
    /// $CDC_REGISTRY_TOKEN (a bearer token)
    #[arg(long, value_name = "URL")]
    registry: Option<String>,

    /// The certificates that the registry's is checked against [default: the system's]
    #[arg(long, value_name = "FILE.pem", requires = "registry")]
    registry_ca: Option<PathBuf>,

    /// The schema of bare Avro datums, or of Avro's JSON encoding
    #[arg(long, value_name = "FILE")]
    avro_schema: Option<PathBuf>,

    /// Debezium's unavailable.value.placeholder
    #[arg(long, value_name = "TEXT", default_value = decode::DEFAULT_PLACEHOLDER, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    unavailable_value_placeholder: String,

    /// The largest event that is read
    #[arg(long, value_name = "SIZE", default_value = "64MiB", value_parser = size)]
    max_event_size: usize,
}

impl EventFlags {
    pub fn settings(self, rules: Arc<Rules>) -> Result<decode::Settings> {
        let registry = |url: &String| {
            let (basic_auth, token) =
                (std::env::var("CDC_REGISTRY_AUTH").ok(), std::env::var("CDC_REGISTRY_TOKEN").ok());
            let options =
                RegistryOptions { basic_auth, token, ca_file: self.registry_ca.clone(), ..RegistryOptions::new(url) };
            HttpRegistry::new(&options).map(|registry| Arc::new(registry) as Arc<dyn Registry>)
        };
        let schema = |path: &PathBuf| {
            AvroSchema::parse(&config::read_text(path)?, &[]).map(Arc::new).with_context(|| path.display().to_string())
        };
        let (registry, avro_schema) =
            (self.registry.as_ref().map(registry).transpose()?, self.avro_schema.as_ref().map(schema).transpose()?);
        let format = match self.format {
            Some(Format::Json) if avro_schema.is_some() => Format::AvroJson,
            None if registry.is_some() || avro_schema.is_some() => Format::Avro,
            given => given.unwrap_or_default(),
        };
        let (placeholder, max_event_bytes) = (self.unavailable_value_placeholder, self.max_event_size);
        Ok(decode::Settings {
            rules,
            format,
            envelope: self.envelope,
            registry,
            avro_schema,
            placeholder,
            max_event_bytes,
            inputs: Arc::default(),
        })
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Batches")]
pub struct BatchFlags {
    /// The most events in one commit [default: as many as are waiting]
    #[arg(long, value_name = "N")]
    pub batch_size: Option<std::num::NonZeroUsize>,

    /// The longest that an event waits for others, such as 250ms or 2s
    #[arg(long, value_name = "DURATION", value_parser = config::duration)]
    pub batch_time: Option<Duration>,
}

impl BatchFlags {
    pub fn batching(&self, default: Batching) -> Batching {
        let (time, pause) = self.batch_time.map_or((default.time, default.pause), |time| (time, time));
        let backlog_time = self.batch_time.unwrap_or(default.backlog_time);
        Batching { events: self.batch_size.map(usize::from).or(default.events), time, backlog_time, pause, ..default }
    }
}

#[derive(clap::Args)]
pub struct OutputFlags {
    /// How to write the result [default: table on a terminal, else csv]
    #[arg(long)]
    format: Option<query::Format>,
}

impl OutputFlags {
    pub fn output(&self) -> Result<Box<dyn query::Output>> {
        let terminal = std::io::stdout().is_terminal();
        let format = self.format.unwrap_or(if terminal { query::Format::Table } else { query::Format::Csv });
        Ok(query::output(format, if format == query::Format::Arrow { arrow_stdout()? } else { stdout()? }, terminal))
    }
}

/// Rust's own stdout looks for line breaks in all that is written.
fn stdout() -> Result<BufWriter<File>> {
    cdc::source::enlarge_pipe(std::io::stdout());
    Ok(BufWriter::new(std::io::stdout().as_fd().try_clone_to_owned()?.into()))
}

pub fn arrow_stdout() -> Result<BufWriter<File>> {
    if std::io::stdout().is_terminal() {
        return Err(
            fault!(Usage, "Arrow is not written to a terminal"; "pipe it to `cdc apply`, or redirect it to a file"),
        );
    }
    stdout()
}

pub fn size(text: &str) -> Result<usize, String> {
    let (digits, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let shift = match unit.trim().to_ascii_lowercase().trim_end_matches('b').trim_end_matches('i') {
        "" => Some(0),
        "k" => Some(10),
        "m" => Some(20),
        "g" => Some(30),
        _ => None,
    };
    let bytes = digits.parse::<usize>().ok().zip(shift).and_then(|(count, shift)| count.checked_mul(1 << shift));
    bytes
        .filter(|bytes| (1..=limits::SIZE_FLAG_BYTES).contains(bytes))
        .ok_or("expected a size of up to 1GiB, such as 128MiB".to_owned())
}
