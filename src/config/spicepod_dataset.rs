//! One of a Spicepod's datasets: where its events come from, its table, and where that is kept.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};

use super::yaml::{Node, Section};
use super::{DeclaredColumn, DeclaredTable, OnSchemaChange, SqlType};
use crate::change::{Key, KeyOrigin};
use crate::decode::AvroSchema;
use crate::engine::EngineKind;
use crate::{fault, report};

pub struct Dataset {
    pub name: String,
    /// As it was written.
    pub from: String,
    /// The file and line of the dataset.
    pub place: String,
    pub connector: Connector,
    /// Its columns and key, of which either may be left to the events.
    pub table: DeclaredTable,
    pub on_schema_change: OnSchemaChange,
    pub storage: Storage,
}

pub enum Connector {
    /// `cdc:TABLE`: events are posted.
    Push { table: String, registry: Option<String>, avro_schema: Option<Arc<AvroSchema>> },
    /// `debezium:TOPIC` or `kafka:TOPIC`
    #[cfg(feature = "kafka")]
    Kafka(Box<super::spicepod_kafka::KafkaInput>),
}

#[derive(Clone, PartialEq)]
pub enum Storage {
    Memory,
    File { engine: EngineKind, path: PathBuf, is_default: bool },
}

#[derive(Clone, Copy, PartialEq)]
enum Accelerator {
    Arrow,
    Cayenne,
    Duckdb,
    Sqlite,
}

const ACCELERATORS: [(&str, Accelerator); 4] = [
    ("arrow", Accelerator::Arrow),
    ("cayenne", Accelerator::Cayenne),
    ("duckdb", Accelerator::Duckdb),
    ("sqlite", Accelerator::Sqlite),
];

const SCHEMA_POLICIES: [(&str, OnSchemaChange); 5] = [
    ("block", OnSchemaChange::Block),
    ("fail", OnSchemaChange::Fail),
    ("append_new_columns", OnSchemaChange::AppendNewColumns),
    ("sync_all_columns", OnSchemaChange::Sync),
    ("drop_and_recreate", OnSchemaChange::Sync),
];

const UNSUPPORTED_ACCELERATION: [&str; 6] = [
    "refresh_sql",
    "refresh_data_window",
    "retention_period",
    "retention_sql",
    "partition_by",
    "refresh_append_overlap",
];

const IDLE_ACCELERATION: [&str; 12] = [
    "refresh_check_interval",
    "refresh_cron",
    "refresh_retry_enabled",
    "refresh_retry_max_attempts",
    "refresh_on_startup",
    "refresh_jitter_enabled",
    "refresh_jitter_max",
    "retention_check_interval",
    "snapshots_*",
    "on_zero_results",
    "storage_profile",
    "ready_state",
];

const IDLE_ENGINE_PARAMS: [&str; 10] = [
    "duckdb_memory_limit",
    "duckdb_threads",
    "duckdb_preserve_insertion_order",
    "duckdb_index_scan_*",
    "connection_pool_size",
    "on_refresh_*",
    "on_full_refresh",
    "optimizer_*",
    "busy_timeout",
    "cayenne_*",
];

pub fn read(mut section: Section, folder: &Path) -> Result<Dataset> {
    let (place, from) = (section.place(), section.require("from")?);
    let name = section.require("name")?.text()?;
    let name = unquoted(&name).map_or_else(|| name.to_lowercase(), str::to_owned);
    let (mut params, mut acceleration) = (section.section("params")?, section.section("acceleration")?);
    let connector = connector(from, &mut params, &mut acceleration, folder)?;
    params.finish()?;

    let columns = columns(section.list("columns")?)?;
    let on_schema_change = section.choice("on_schema_change", &SCHEMA_POLICIES)?.unwrap_or_default();
    section.choice("access", &[("read", ()), ("read_write", ())])?;
    section.choice("unsupported_type_action", &[("error", ())])?;
    section.section("replication")?.choice("enabled", &[("false", ())])?;
    section.refuse(&["embeddings", "vectors"])?;
    section.ignore(&["description", "metadata", "metrics", "time_column", "time_format", "time_partition_*"]);
    section.ignore(&["ready_state", "check_availability", "dependsOn"]);
    section.finish()?;

    acceleration.choice("enabled", &[("true", ())])?;
    let accelerator = acceleration.choice("engine", &ACCELERATORS)?.unwrap_or(Accelerator::Cayenne);
    let (key, storage) = (key(&mut acceleration, &columns)?, storage(&mut acceleration, accelerator, folder)?);
    acceleration.choice("retention_check_enabled", &[("false", ())])?;
    acceleration.choice("snapshots", &[("disabled", ())])?;
    acceleration.choice("write_mode", &[("write_through", ())])?;
    acceleration.refuse(&UNSUPPORTED_ACCELERATION)?;
    acceleration.ignore(&IDLE_ACCELERATION);
    acceleration.finish()?;
    if key.is_none() && accelerator != Accelerator::Arrow && matches!(connector, Connector::Push { .. }) {
        return Err(fault!(
            Input, "{place}: {name:?} has no primary_key, and posted events never say what it is";
            "add primary_key under acceleration; only engine: arrow does without"
        ));
    }
    if storage == Storage::Memory {
        report::notice(&format!("{name:?} is kept in memory, and is lost when the server stops; mode: file keeps it"));
    }
    let table = DeclaredTable { name: name.clone(), columns, key };
    Ok(Dataset { name, from: from.text()?, place, connector, table, on_schema_change, storage })
}

#[cfg_attr(not(feature = "kafka"), expect(unused_variables))]
fn connector(from: Node, params: &mut Section, acceleration: &mut Section, folder: &Path) -> Result<Connector> {
    let text = from.text()?;
    let (kind, path) = text.split_once([':', '/']).unwrap_or((&text, ""));
    let path = path.trim_start_matches('/').to_owned();
    match kind {
        "cdc" => {
            acceleration.choice("refresh_mode", &[("changes", ())])?;
            let schema = |node: Node| AvroSchema::parse(&node.text()?, &[]).map(Arc::new).with_context(|| node.place());
            let avro_schema = params.take("cdc_avro_schema").map(schema).transpose()?;
            Ok(Connector::Push { table: path, registry: params.text("cdc_schema_registry_url")?, avro_schema })
        }
        #[cfg(feature = "kafka")]
        "debezium" | "kafka" => super::spicepod_kafka::read(kind == "debezium", &path, params, acceleration, folder)
            .map(|input| Connector::Kafka(Box::new(input))),
        _ => Err(
            fault!(Input, "{}: the connector {kind:?} is not supported", from.place(); "use from: cdc:TABLE, debezium:TOPIC or kafka:TOPIC"),
        ),
    }
}

fn unquoted(name: &str) -> Option<&str> {
    name.strip_prefix('"')?.strip_suffix('"')
}

fn columns(listed: Vec<Node>) -> Result<Vec<DeclaredColumn>> {
    let mut columns: Vec<DeclaredColumn> = Vec::new();
    for node in listed {
        let mut section = node.section()?;
        let (name, ty) = (section.require("name")?.text()?, section.take("type"));
        let required = section.boolean("nullable")? == Some(false);
        section.ignore(&["description", "metadata"]);
        section.refuse(&["embeddings", "full_text_search"])?;
        section.finish()?;
        if columns.iter().any(|other| other.name.eq_ignore_ascii_case(&name)) {
            return Err(fault!(Input, "{}: column {name:?} is declared twice", node.place(); "keep one of the two"));
        }
        let Some(ty) = ty else {
            anyhow::ensure!(!required, fault!(Input, "{}: nullable needs a type", node.place(); "give {name:?} one"));
            continue;
        };
        let spelled = ty.text()?;
        let ty = SqlType::parse(&spelled).ok_or_else(|| {
            fault!(
                Input, "{}: column {name:?} has the type {spelled}, which cdc does not know", ty.place();
                "use an SQL or Arrow type such as bigint, Utf8 or numeric(12,2), or leave the column out to keep it as it is sent"
            )
        })?;
        columns.push(DeclaredColumn { name, ty, required });
    }
    Ok(columns)
}

/// `id`, `a, b` or `(a, "B")`.
fn column_list(text: &str) -> Vec<String> {
    let inner = text.trim().strip_prefix('(').and_then(|rest| rest.strip_suffix(')')).unwrap_or(text);
    let mut quoted = false;
    let names = inner.split(|c| {
        quoted ^= c == '"';
        c == ',' && !quoted
    });
    names.map(|name| unquoted(name.trim()).unwrap_or(name.trim()).to_owned()).collect()
}

fn key(acceleration: &mut Section, columns: &[DeclaredColumn]) -> Result<Option<Key>> {
    let mut key = None;
    if let Some(node) = acceleration.take("primary_key") {
        let names = match node.is_list() {
            true => node.list()?.iter().map(Node::text).collect::<Result<_>>()?,
            false => column_list(&node.text()?),
        };
        let is_declared = |name: &&String| columns.iter().any(|column| column.name.eq_ignore_ascii_case(name));
        if let Some(name) = names.iter().find(|name| name.is_empty() || !(columns.is_empty() || is_declared(name))) {
            return Err(
                fault!(Input, "{}: the key column {name:?} is not among the columns", node.place(); "declare it, with its type"),
            );
        }
        key = Some(Key { columns: names, origin: KeyOrigin::Declaration });
    }
    let is_key = |node: &Node| key.as_ref().is_some_and(|key| key.has_columns(&column_list(node.key)));
    let not_the_key = |node: &Node, what: &str| fault!(Input, "{}: {what} on {}, which is not the primary_key, is not supported", node.place(), node.key; "make it the primary_key, or remove it");
    for node in acceleration.section("on_conflict")?.rest() {
        node.choice(&[("upsert", ()), ("upsert_dedup", ()), ("upsert_dedup_by_row_id", ())])?;
        anyhow::ensure!(is_key(&node), not_the_key(&node, "on_conflict"));
    }
    for node in acceleration.section("indexes")?.rest() {
        let is_unique = node.choice(&[("enabled", false), ("unique", true)])?;
        anyhow::ensure!(!is_unique || is_key(&node), not_the_key(&node, "a unique index"));
    }
    Ok(key)
}

fn storage(acceleration: &mut Section, accelerator: Accelerator, folder: &Path) -> Result<Storage> {
    let modes = [("memory", false), ("file", true)];
    let is_file = acceleration.choice("mode", &modes[..if accelerator == Accelerator::Arrow { 1 } else { 2 }])?;
    let mut params = acceleration.section("params")?;
    let (engine, named, data, default) = match accelerator {
        Accelerator::Sqlite => (EngineKind::Sqlite, params.text("sqlite_file")?, None, "accelerated_sqlite.db"),
        _ => {
            let data = params.text("duckdb_data_dir")?.or(params.text("cayenne_file_path")?);
            (EngineKind::Duckdb, params.text("duckdb_file")?, data, "accelerated_duckdb.db")
        }
    };
    params.ignore(&IDLE_ENGINE_PARAMS);
    params.finish()?;
    if accelerator == Accelerator::Cayenne {
        report::notice("engine: cayenne is Spice's own, so its datasets are stored in DuckDB");
    }
    let is_default = named.is_none() && data.is_none();
    let path = named.map_or_else(|| Path::new(data.as_deref().unwrap_or(".spice/data")).join(default), PathBuf::from);
    Ok(if is_file == Some(true) {
        Storage::File { engine, path: folder.join(path), is_default }
    } else {
        Storage::Memory
    })
}
