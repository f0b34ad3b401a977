//! Users' SQL on DuckDB. Beside a writer it is a guest, and no one setting makes that safe, so all of these are used:
//! a sealed instance, a look at the parsed statement, and a read-only transaction.

use anyhow::Result;
use duckdb::Connection;
use duckdb::types::Value as Parameter;
use serde_json::Value as Json;

use super::{Location, Query, Reader, Rows, Sink, read_only, watched};
use crate::fault;
use crate::value::Value;

/// Any other table function may read the database's own file, which would drop its lock, or force a checkpoint.
const HARMLESS_TABLE_FUNCTIONS: [&str; 16] = [
    "range",
    "generate_series",
    "unnest",
    "repeat",
    "json_each",
    "json_tree",
    "duckdb_tables",
    "duckdb_columns",
    "duckdb_views",
    "duckdb_schemas",
    "duckdb_indexes",
    "duckdb_constraints",
    "duckdb_types",
    "duckdb_functions",
    "pragma_table_info",
    "pragma_version",
];

pub struct DuckReader {
    db: Connection,
    /// For a guest, the name of the database's file.
    guest_of: Option<String>,
}

pub fn seal(db: &Connection) -> Result<()> {
    Ok(db.execute_batch("SET GLOBAL TimeZone = 'UTC'; SET lock_configuration = true")?)
}

impl DuckReader {
    pub fn own(db: Connection) -> DuckReader {
        DuckReader { db, guest_of: None }
    }

    pub fn guest(db: Connection, location: &Location) -> DuckReader {
        DuckReader {
            db,
            guest_of: Some(location.path.file_name().unwrap_or_default().to_string_lossy().to_lowercase()),
        }
    }

    fn vet(&self, sql: &str, file: &str) -> Result<()> {
        let tree: String =
            self.db.query_row("SELECT json_serialize_sql(?::VARCHAR)::VARCHAR", [sql], |row| row.get(0))?;
        let tree: Json = serde_json::from_str(&tree)
            .map_err(|_| fault!(Input, "the query nests too deeply to be checked"; "simplify it"))?;
        match (tree["error_type"].as_str(), tree["statements"].as_array().map(Vec::as_slice)) {
            (Some("parser"), _) => {
                Err(fault!(Input, "Parser Error: {}", tree["error_message"].as_str().unwrap_or_default()))
            }
            (None, Some([statement])) => vet_node(statement, file),
            _ => Err(read_only("only one SELECT at a time can run beside a writer")),
        }
    }

    fn run(&self, query: &Query, sink: &mut dyn Sink) -> Result<()> {
        let mut statement = self.db.prepare(query.sql).map_err(explained)?;
        let parameter = |place: usize| {
            let name = statement.parameter_name(place)?;
            let by_place =
                || query.parameters.get(name.parse::<usize>().ok()?.checked_sub(1)?).filter(|(name, _)| name.is_none());
            let named = query
                .parameters
                .iter()
                .find(|(own, _)| own.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(&name)));
            Ok(match &named.or_else(by_place).ok_or_else(|| fault!(Input, "the parameter ${name} has no value"))?.1 {
                Value::Null => Parameter::Null,
                Value::Bool(b) => Parameter::Boolean(*b),
                Value::Int(n) => Parameter::BigInt(*n),
                Value::Float(n) => Parameter::Double(*n),
                other => Parameter::Text(other.to_text()),
            })
        };
        let parameters: Vec<_> = (1..=statement.parameter_count()).map(parameter).collect::<Result<_>>()?;
        let mut batches = statement.stream_arrow(duckdb::params_from_iter(parameters)).map_err(explained)?;
        sink.columns(&batches.get_schema().fields().iter().map(|field| (**field).clone()).collect::<Vec<_>>())?;
        batches.try_for_each(|batch| sink.rows(Rows::Arrow(batch.map_err(explained)?)))
    }
}

fn explained(error: duckdb::Error) -> anyhow::Error {
    let message = error.to_string();
    if message.contains("read-only mode") { read_only(&message) } else { fault!(Input, "{message}") }
}

fn vet_node(node: &Json, file: &str) -> Result<()> {
    let text = |member: &Json| member.as_str().unwrap_or_default().to_lowercase();
    let refuse =
        |what: String| Err(fault!(Input, "{what} cannot be used beside a writer"; "query the database's own tables"));
    match node["type"].as_str() {
        Some("TABLE_FUNCTION") => {
            let name = text(&node["function"]["function_name"]);
            if !HARMLESS_TABLE_FUNCTIONS.contains(&name.as_str()) {
                return refuse(format!("the table function {name:?}"));
            }
        }
        // DuckDB reads a table name that it does not know as a file.
        Some("BASE_TABLE") => {
            let name = ["catalog_name", "schema_name", "table_name"].map(|part| text(&node[part])).join(".");
            if file.contains('.') && (name.ends_with(file) || name.ends_with(&format!("{file}.wal"))) {
                return refuse("the database's own file".to_owned());
            }
        }
        _ => {}
    }
    match node {
        Json::Array(items) => items.iter().try_for_each(|item| vet_node(item, file)),
        Json::Object(members) => members.values().try_for_each(|member| vet_node(member, file)),
        _ => Ok(()),
    }
}

impl Reader for DuckReader {
    fn query(&mut self, query: &Query, sink: &mut dyn Sink) -> Result<()> {
        if query.sql.contains('\0') {
            return Err(fault!(Input, "the SQL holds a NUL"));
        }
        match &self.guest_of {
            Some(file) => {
                self.vet(query.sql, file).and_then(|()| Ok(self.db.execute_batch("BEGIN TRANSACTION READ ONLY")?))?
            }
            None => self.db.execute_batch("SET GLOBAL TimeZone = 'UTC'")?,
        }
        let handle = self.db.interrupt_handle();
        let ran = watched(query, move || handle.interrupt(), || self.run(query, sink));
        if self.guest_of.is_some() {
            // An interrupt may have ended the transaction already.
            let _ = self.db.execute_batch("ROLLBACK");
        }
        ran
    }
}
