//! Feldera's Kafka connectors, as `inputs:` in YAML or as `WITH ('connectors' = ...)` in SQL, read as a Spicepod.

use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Context, Result};
use sqlparser::ast::{CreateTableOptions, Expr, SqlOption, Statement};
use sqlparser::dialect::GenericDialect;
use sqlparser::parser::Parser;

use super::spicepod::{Connector, Dataset, Spicepod, Storage};
use super::spicepod_kafka::{KafkaInput, at, count, set};
use super::yaml::{Document, Node, Section};
use super::{DecimalMode, Declarations, DeclaredTable, Modes, OnSchemaChange, Secrets, TimeMode, Tuning};
use crate::decode::{AvroSchema, Envelope};
use crate::engine::EngineKind;
use crate::fault;
use crate::source::RegistryOptions;
use crate::source::kafka::{Options, Start, Topics};

/// `None` if the file is not Feldera's. `declared` are the tables of `--schema`, or of the file itself if it is SQL.
pub fn read(path: &Path, declared: &mut Declarations) -> Result<Option<Spicepod>> {
    if path.is_dir() {
        return Ok(None);
    }
    let (secrets, mut datasets) = (Secrets::beside(path.parent().unwrap_or(Path::new("")))?, Vec::new());
    if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("sql")) {
        if !declared.tables.is_empty() {
            return Err(fault!(Usage, "{} declares its own tables", path.display(); "leave out --schema"));
        }
        *declared = Declarations::read(path)?;
        for (table, document) in connectors_in_sql(path, declared)? {
            for node in document.root(&secrets).list()? {
                datasets.push(dataset(&table, node.section()?, declared)?);
            }
        }
    } else {
        let document = Document::read(path)?;
        let mut root = document.root(&secrets).section()?;
        let Some(inputs) = root.take("inputs") else { return Ok(None) };
        root.ignore(&[
            "name",
            "workers",
            "storage",
            "resources",
            "max_buffering_delay_usecs",
            "min_batch_size_records",
        ]);
        root.refuse(&["outputs"])?;
        root.finish()?;
        for node in inputs.section()?.rest() {
            let mut input = node.section()?;
            let stream = input.require("stream")?.text()?;
            let Some(nested) = input.take("connector_config") else {
                datasets.push(dataset(&stream, input, declared)?);
                continue;
            };
            input.finish()?;
            datasets.push(dataset(&stream, nested.section()?, declared)?);
        }
    }
    check(path, &datasets)?;
    Ok(Some(Spicepod {
        datasets,
        views: Vec::new(),
        api_keys: Vec::new(),
        tls: None,
        tuning: Tuning::resolve(|_| None),
    }))
}

fn check(path: &Path, datasets: &[Dataset]) -> Result<()> {
    anyhow::ensure!(!datasets.is_empty(), fault!(Input, "{} has no input connectors", path.display()));
    let is_second = |index: &usize| datasets[..*index].iter().any(|other| other.name == datasets[*index].name);
    match (0..datasets.len()).find(is_second).map(|index| &datasets[index]) {
        Some(Dataset { place, name, .. }) => {
            Err(fault!(Input, "{place}: {name:?} has a second connector"; "list all its topics in one"))
        }
        None => Ok(()),
    }
}

/// Each table that has connectors, and their JSON.
fn connectors_in_sql(path: &Path, declared: &Declarations) -> Result<Vec<(String, Document)>> {
    let statements = Parser::parse_sql(&GenericDialect {}, &super::read_text(path)?)?;
    let creates = statements.iter().filter_map(|statement| match statement {
        Statement::CreateTable(create) => Some(create),
        _ => None,
    });
    let mut found = Vec::new();
    for (create, table) in creates.zip(&declared.tables) {
        let CreateTableOptions::With(options) = &create.table_options else { continue };
        for option in options {
            if let SqlOption::KeyValue { key, value: Expr::Value(json) } = option
                && key.to_string().trim_matches(['\'', '"']) == "connectors"
            {
                // The blank lines make a place in the JSON a line of the file.
                let padding = "\n".repeat(json.span.start.line.saturating_sub(1) as usize);
                let text = padding + &json.value.clone().into_string().unwrap_or_default();
                found.push((table.name.clone(), Document::parse(path.display().to_string(), text)?));
            }
        }
    }
    Ok(found)
}

fn dataset(stream: &str, mut connector: Section, declared: &Declarations) -> Result<Dataset> {
    let place = connector.place();
    let table = declared.tables.iter().find(|table| table.name.eq_ignore_ascii_case(stream));
    if table.is_none() && !declared.tables.is_empty() {
        return Err(fault!(Input, "{place}: the stream {stream:?} is no table of the schema"; "declare it there"));
    }
    let (options, topics) = transport(connector.require("transport")?.section()?)?;
    let mut input = KafkaInput::new(options, Envelope::Auto);
    format(connector.require("format")?.section()?, &mut input)?;
    input.batching.events = connector.take("max_batch_size").map(count).transpose()?;
    connector.choice("paused", &[("false", ())])?;
    connector.refuse(&["start_after"])?;
    connector.ignore(&["name", "labels", "max_queued_*", "max_worker_batch_size"]);
    connector.finish()?;
    let name = table.map_or(stream, |table| &table.name).to_owned();
    Ok(Dataset {
        from: format!("{}:{topics}", if input.envelope == Envelope::None { "kafka" } else { "debezium" }),
        place,
        connector: Connector::Kafka(Box::new(input)),
        // Its declaration is among the flags' rules already.
        table: DeclaredTable { name: name.clone(), ..DeclaredTable::default() },
        name,
        on_schema_change: if table.is_some() { OnSchemaChange::Block } else { OnSchemaChange::Sync },
        storage: Storage::File { engine: EngineKind::Duckdb, path: "cdc.duckdb".into(), is_default: true },
    })
}

/// The options, and the topics as they were written.
fn transport(mut transport: Section) -> Result<(Options, String)> {
    transport.require("name")?.choice(&[("kafka_input", ())])?;
    let mut config = transport.require("config")?.section()?;
    transport.finish()?;
    let topics = match config.take("topics") {
        Some(list) => list.list()?,
        None => vec![config.require("topic")?],
    };
    let topics: Vec<_> = topics.iter().map(Node::text).collect::<Result<_>>()?;
    let mut options =
        Options { topics: Topics::parse(&topics).map_err(|error| at(config.place(), error))?, ..Options::default() };
    set(&mut options.properties, "bootstrap.servers", config.require("bootstrap.servers")?)?;
    let partitions: Vec<u16> = numbers(config.list("partitions")?)?;
    options.partitions = partitions.iter().copied().map(i32::from).collect();
    options.skip_lost = config.boolean("resume_earliest_if_data_expires")?.unwrap_or(false);
    let start = config.take("start_from").map(|node| start(node, &partitions)).transpose()?;

    for key in ["include_headers", "include_topic", "include_partition", "include_offset", "include_timestamp"] {
        config.choice(key, &[("false", ())])?;
    }
    config.choice("synchronize_partitions", &[("false", ())])?;
    config.refuse(&["header_filter", "region"])?;
    config.ignore(&["poller_threads", "log_level", "group_join_timeout_secs"]);
    config.rest().into_iter().try_for_each(|node| set(&mut options.properties, node.key, node))?;
    options.start = start.or(options.properties.start.clone()).unwrap_or_default();
    Ok((options, topics.join(",")))
}

fn numbers<T: FromStr>(nodes: Vec<Node>) -> Result<Vec<T>> {
    let wrong = |node: &Node| fault!(Input, "{}: {} takes whole numbers from 0", node.place(), node.key);
    nodes.iter().map(|node| node.text()?.parse().map_err(|_| wrong(node))).collect()
}

fn start(node: Node, partitions: &[u16]) -> Result<Start> {
    let Ok(mut section) = node.section() else {
        return node.choice(&[("earliest", &Start::Earliest), ("latest", &Start::Latest)]).cloned();
    };
    let signed = |nodes| numbers(nodes).map(|all: Vec<u64>| all.into_iter().map(|n| n.min(i64::MAX as u64) as i64));
    let start = match section.take("timestamp") {
        Some(time) => Start::Time(signed(vec![time])?.sum()),
        None => {
            // They are in the order of `partitions`, which need not be that of their numbers.
            let mut offsets: Vec<_> = signed(section.require("offsets")?.list()?)?.enumerate().collect();
            offsets.sort_by_key(|(index, _)| partitions.get(*index));
            Start::Offsets(offsets.into_iter().map(|(_, offset)| offset).collect())
        }
    };
    section.finish().map(|()| start)
}

fn format(mut format: Section, input: &mut KafkaInput) -> Result<()> {
    let is_avro = format.require("name")?.choice(&[("json", false), ("avro", true)])?;
    let mut config = format.require("config")?.section()?;
    format.finish()?;
    input.envelope =
        config.require("update_format")?.choice(&[("debezium", Envelope::Auto), ("raw", Envelope::None)])?;
    if is_avro {
        avro(&mut config, input)?;
    } else {
        input.modes = Modes { decimal: Some(DecimalMode::String), time: Some(TimeMode::Feldera), ..Modes::default() };
        config.choice("json_flavor", &[("default", ()), ("debezium_postgres", ()), ("debezium_mysql", ())])?;
        config.choice("array", &[("false", ())])?;
        config.ignore(&["lines"]);
    }
    config.finish()
}

fn avro(config: &mut Section, input: &mut KafkaInput) -> Result<()> {
    let (user, password) = (config.text("registry_username")?, config.text("registry_password")?);
    let basic_auth = user.map(|user| format!("{user}:{}", password.unwrap_or_default()));
    let token = config.text("registry_authorization_token")?;
    let url = config.list("registry_urls")?.first().map(Node::text).transpose()?;
    input.registry = url.map(|url| RegistryOptions { basic_auth, token, ..RegistryOptions::new(&url) });
    let is_bare = config.boolean("skip_schema_id")? == Some(true);
    if input.registry.is_some() == is_bare {
        return Err(fault!(
            Input, "{}: Avro takes either registry_urls, or schema with skip_schema_id: true", config.place();
            "frames name their own schemas, which only a registry has"
        ));
    }
    if is_bare {
        let node = config.require("schema")?;
        input.avro_schema = Some(Arc::new(AvroSchema::parse(&node.text()?, &[]).with_context(|| node.place())?));
    }
    config.refuse(&["registry_proxy"])?;
    config.ignore(&["registry_timeout_secs"]);
    Ok(())
}
