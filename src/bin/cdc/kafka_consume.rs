use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use cdc::apply::{Settings, Writer};
use cdc::change::StreamWriter;
use cdc::engine::{EngineKind, Location};
use cdc::source::kafka::{self, Consumer, Delivery, Options, Properties, Start, Topics};
use cdc::{config, report};

use crate::flags::{BatchFlags, EventFlags, TableFlags, arrow_stdout};

const EXAMPLES: &str = "\
Examples:
  cdc kafka-consume --brokers localhost:9092 --topic shop.public.orders --db shop.duckdb
  cdc kafka-consume -b localhost:9092 -t '^shop\\.public\\.' --exit-at-end | cdc apply --db shop.sqlite
  CDC_KAFKA_PASSWORD=... cdc kafka-consume -b kafka:9093 -X sasl.username=cdc -t orders --db shop.duckdb";

/// Read Debezium events from Kafka into the database, exactly once
///
/// Offsets are stored in the transaction that stores the rows, and a restart goes on from them. A commit comes after
/// 10,000 events or a second, and takes more events while catching up. Without --db the changes go to stdout as an
/// Arrow IPC stream, and `cdc apply` passes over the offsets that it has.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The database to write. An existing file is known by its header; a new .sqlite, .sqlite3 or .db is SQLite, and
    /// any other name DuckDB [default: Arrow IPC on stdout]
    #[arg(long, value_name = "PATH")]
    db: Option<PathBuf>,

    /// The engine of a new database, whatever its name
    #[arg(long, requires = "db")]
    engine: Option<EngineKind>,

    /// Let cdc alter and empty a table that it did not create. Repeatable
    #[arg(long, value_name = "TABLE", requires = "db")]
    adopt: Vec<String>,

    /// Answer GET /metrics here, in Prometheus's format
    #[arg(long, value_name = "HOST:PORT", value_parser = crate::serve::address)]
    metrics: Option<std::net::SocketAddr>,

    #[command(flatten)]
    kafka: KafkaFlags,

    #[command(flatten)]
    tables: TableFlags,

    #[command(flatten)]
    events: EventFlags,

    #[command(flatten)]
    batches: BatchFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Kafka")]
struct KafkaFlags {
    /// The brokers to ask first
    #[arg(long, short, value_name = "HOST:PORT[,...]")]
    brokers: Option<String>,

    /// A topic, several with commas, or a regular expression that starts with ^. Repeatable
    #[arg(long, short, required = true)]
    topic: Vec<String>,

    /// Read only these partitions of each topic [default: all, new ones too]
    #[arg(long, short, value_name = "N[,N]", value_delimiter = ',', value_parser = clap::value_parser!(i32).range(0..))]
    partitions: Vec<i32>,

    /// Where to start in a topic that has no stored offsets: earliest, latest, a time such as 2026-05-01T12:00:00Z, or
    /// milliseconds since 1970 [default: earliest]
    #[arg(long, value_name = "START")]
    from: Option<Start>,

    /// Stop once all that the topics held at the start has been read
    #[arg(long, short)]
    exit_at_end: bool,

    /// Go on at the earliest offset where the stored one has been deleted. The copy then lacks the changes between
    #[arg(long, requires = "db")]
    skip_lost: bool,

    /// The consumer group that is told the stored offsets [default: the stored one, else a new one]
    #[arg(long, value_name = "ID", requires = "db")]
    group: Option<String>,

    /// Set a property of librdkafka. Repeatable
    #[arg(short = 'X', value_name = "NAME=VALUE")]
    property: Vec<String>,

    /// Read such properties from a file, one a line. Repeatable
    #[arg(short = 'F', value_name = "FILE")]
    property_file: Vec<PathBuf>,

    /// A file that holds the SASL password [default: $CDC_KAFKA_PASSWORD]. That of a TLS key goes in
    /// $CDC_KAFKA_KEY_PASSWORD
    #[arg(long, value_name = "FILE")]
    password_file: Option<PathBuf>,
}

impl KafkaFlags {
    fn options(self) -> Result<Options> {
        let mut properties = Properties::default();
        self.property_file.iter().try_for_each(|path| properties.read(path))?;
        for assignment in &self.property {
            properties.assign(assignment).context("-X")?;
            if assignment.to_ascii_lowercase().contains("password=") {
                report::warning("other users can see a password on the command line; see --password-file and -F");
            }
        }
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let in_file = self.password_file.as_deref().map(config::read_text).transpose()?;
        let in_file = in_file.map(|text| text.trim_end_matches(['\r', '\n']).to_owned());
        // A variable may be left over from another cluster, so it counts only where its secret is needed.
        let needed = |by: &str, name| properties.get(by).and_then(|_| variable(name));
        for (name, value) in [
            ("bootstrap.servers", self.brokers),
            ("group.id", self.group),
            ("sasl.password", in_file.or(needed("sasl.username", "CDC_KAFKA_PASSWORD"))),
            ("ssl.key.password", needed("ssl.key.location", "CDC_KAFKA_KEY_PASSWORD")),
        ] {
            value.map_or(Ok(()), |value| properties.set(name, &value))?;
        }
        Ok(Options {
            topics: Topics::parse(&self.topic)?,
            partitions: self.partitions.into_iter().collect(),
            start: self.from.or(properties.start.clone()).unwrap_or_default(),
            exit_at_end: self.exit_at_end,
            skip_lost: self.skip_lost,
            flatten: false,
            properties,
        })
    }
}

pub fn run(args: Args) -> Result<()> {
    let (options, rules) = (args.kafka.options()?, Arc::new(args.tables.rules()?));
    let settings = args.events.settings(rules.clone())?;
    cdc::stop::on_signals()?;
    let consume = |stored: Option<_>, batching, deliver: &mut dyn FnMut(_) -> Result<()>| {
        let envelope = settings.envelope;
        let consumer = match Consumer::connect(options, settings, stored.as_ref()) {
            Err(error) if kafka::was_interrupted(&error) => return Ok(()),
            connected => connected?,
        };
        args.metrics
            .map(|address| cdc::serve::kafka::serve_metrics(address, envelope, consumer.tally()))
            .transpose()?;
        consumer.run(args.batches.batching(batching), |delivery| match delivery {
            Delivery::Changes(changes) => deliver(changes),
            Delivery::CaughtUp => Ok(()),
        })
    };
    let Some(path) = args.db else {
        let mut stream = StreamWriter::new(arrow_stdout()?).declaring(&rules.declared);
        consume(None, kafka::FLUSHES, &mut |changes| stream.write(changes))?;
        return stream.finish().map(drop);
    };
    let location = Location::new(&path, args.engine)?;
    let mut writer = Writer::open(&location, Settings { rules, adopt: args.adopt })?;
    writer.applier.start_input();
    let stored = writer.applier.stored().clone();
    let consumed = consume(Some(stored), kafka::COMMITS, &mut |changes| writer.applier.commit(changes).map(drop));
    consumed.and(writer.close())?.report(&location.shown);
    Ok(())
}
