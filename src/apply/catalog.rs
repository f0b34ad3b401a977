//! Bookkeeping: what is known of each table and source, kept as JSON in `_cdc_meta`. It changes with the rows, in
//! their transaction, and what is in memory changes only once that has committed.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::offsets::TopicState;
use crate::change::{ColumnDef, Key, Source, position_of};
use crate::engine::{Columns, Engine, Table, literal, row_count};
use crate::value::{Builder, Cells, Kind, Type, Value};
use crate::{fault, report};

pub const META_TABLE: &str = "_cdc_meta";

/// The bits of a run's number above these say which of several inputs it is in. No input ends another's runs.
pub const RUN_BITS: u32 = 48;

/// A file with a higher number is refused. A change to anything stored raises it, and migrates the files before it.
const FORMAT_VERSION: u32 = 1;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TableState {
    pub name: String,
    /// Empty until the table is created.
    pub columns: Vec<ColumnDef>,
    pub key: Option<Key>,
    /// The key is the one that the source itself goes by, so no update changes it.
    pub key_is_sources: bool,
    /// Somebody else created the table, so it is never altered or emptied.
    pub foreign: bool,
    pub sources: Vec<Source>,
    pub topics: Vec<String>,
    pub partitions: BTreeSet<i32>,
    /// Some event has been applied whose result would depend on the order among partitions.
    pub relied_on_order: bool,
    /// The source's times of the earliest and the latest change, and when that was applied, in milliseconds.
    pub first_change: Option<i64>,
    pub last_change: Option<i64>,
    pub applied_at: Option<i64>,
    pub position: Option<String>,
    /// The position and the record of the row that the last event deleted, if it was a delete.
    pub last_deleted: Option<(Option<String>, String)>,
    pub moves: i64,
    pub lanes: Vec<Lane>,
    pub runs: i64,
    /// The sources that have sent a snapshot.
    pub snapshots: BTreeSet<String>,
    /// The table has been compared with the database in this run.
    #[serde(skip)]
    pub checked: bool,
}

/// Where one source and partition of a keyless table stands.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Lane {
    pub source: String,
    pub partition: Option<i32>,
    /// The position of the open run.
    pub position: Option<String>,
    pub run: i64,
    /// The input's own number for that run.
    #[serde(skip)]
    pub input_run: Option<u64>,
    /// The events come straight from Kafka, where a restart goes on with the same stream.
    pub resumable: bool,
}

impl Lane {
    /// Whether an event of this run shows that the lane's open run is over.
    pub fn ends_at(&self, run: u64) -> bool {
        self.position.is_some() && self.input_run.is_some_and(|own| own < run && own >> RUN_BITS == run >> RUN_BITS)
    }
}

impl TableState {
    pub fn key_columns(&self) -> &[String] {
        self.key.as_ref().map_or(&[], |key| &key.columns)
    }

    /// How long after the source made the last change it was applied.
    pub fn lag_millis(&self) -> Option<i64> {
        Some(self.applied_at?.saturating_sub(self.last_change?).max(0))
    }

    /// The table for the engine, once it has every column of its key.
    pub fn table(&self) -> Table {
        let key: Vec<_> = self.key_columns().iter().filter_map(|name| position_of(&self.columns, name)).collect();
        let (unique, all) = (!key.is_empty(), (0..self.columns.len()).collect());
        Table { name: self.name.clone(), columns: self.columns.clone(), by: if unique { key } else { all }, unique }
    }
}

/// All of the bookkeeping, or the part that a transaction has changed.
#[derive(Clone, Default)]
pub struct Stored {
    /// By the name in lower case.
    pub tables: BTreeMap<String, TableState>,
    pub topics: BTreeMap<String, TopicState>,
    pub announced: Vec<(Source, Vec<String>)>,
    /// Single values, such as the names of the bookkeeping tables that exist.
    pub values: BTreeMap<String, String>,
}

impl Stored {
    /// From the rows of [`META_TABLE`].
    pub fn parse(rows: impl Iterator<Item = (String, String)>) -> Result<Stored> {
        let (rows, mut stored): (BTreeMap<_, _>, _) = (rows.collect(), Stored::default());
        if let Some(version) =
            rows.get("format_version").filter(|version| version.parse().map_or(true, |n: u32| n > FORMAT_VERSION))
        {
            return Err(fault!(
                Input, "the database has format version {version:?}, which is newer than the {FORMAT_VERSION} of this cdc";
                "upgrade cdc"
            ));
        }
        for (key, value) in rows {
            let damaged = || format!("{META_TABLE} is damaged at {key:?}");
            match key.split_once(':') {
                Some(("table", name)) => {
                    drop(stored.tables.insert(name.to_owned(), serde_json::from_str(&value).with_context(damaged)?))
                }
                Some(("topic", name)) => {
                    drop(stored.topics.insert(name.to_owned(), serde_json::from_str(&value).with_context(damaged)?))
                }
                Some(("announced", _)) => stored.announced.push(serde_json::from_str(&value).with_context(damaged)?),
                _ => drop(stored.values.insert(key, value)),
            }
        }
        Ok(stored)
    }

    fn rows(&self) -> Result<Vec<[Value<'static>; 2]>> {
        fn row(key: String, value: &impl Serialize) -> Result<[Value<'static>; 2]> {
            Ok([Value::text(key), Value::text(serde_json::to_string(value)?)])
        }
        let tables = self.tables.iter().map(|(name, state)| row(format!("table:{name}"), state));
        let topics = self.topics.iter().map(|(name, state)| row(format!("topic:{name}"), state));
        let announced = self.announced.iter().map(|entry| row(format!("announced:{}", entry.0), entry));
        let values = self.values.iter().map(|(key, value)| Ok([Value::text(key.clone()), Value::text(value.clone())]));
        tables.chain(topics).chain(announced).chain(values).collect()
    }
}

#[derive(Default)]
pub struct Catalog {
    committed: Stored,
    changed: Stored,
    /// What to say once the transaction has committed.
    notices: Vec<String>,
}

/// A bookkeeping table, whose first `key` columns are its key.
pub fn own_table(name: &str, columns: &[(&str, Type)], key: usize) -> Table {
    let column = |(name, ty): &(&str, Type)| ColumnDef { name: (*name).to_owned(), kind: Kind::typed(ty.clone()) };
    Table { name: name.to_owned(), columns: columns.iter().map(column).collect(), by: (0..key).collect(), unique: true }
}

/// Rows of values as the first `N` columns of `table`.
pub fn columns_of<'a, const N: usize>(table: &Table, rows: impl IntoIterator<Item = [Value<'a>; N]>) -> Columns {
    let mut builders: Vec<_> = table.columns[..N].iter().map(|column| Builder::new(column.kind.clone())).collect();
    for row in rows {
        builders.iter_mut().zip(&row).for_each(|(builder, value)| builder.push(value));
    }
    builders.iter_mut().map(|builder| builder.finish().1).collect()
}

pub fn cells_of(table: &Table, columns: &Columns) -> Vec<Cells> {
    table.columns.iter().zip(columns).map(|(column, values)| Cells::of(&column.kind.ty, values)).collect()
}

fn meta_table() -> Table {
    own_table(META_TABLE, &[("key", Type::Text), ("value", Type::Text)], 1)
}

impl Catalog {
    pub fn load(engine: &mut dyn Engine) -> Result<Catalog> {
        if engine.describe(META_TABLE)?.is_none() {
            return Ok(Catalog::default());
        }
        let table = meta_table();
        let columns = engine.read(&format!("SELECT {} FROM {META_TABLE}", table.column_list()), &table.types())?;
        let cells = cells_of(&table, &columns);
        let committed = Stored::parse(
            (0..row_count(&columns)).map(|row| (cells[0].get(row).to_text(), cells[1].get(row).to_text())),
        )?;
        Ok(Catalog { committed, ..Catalog::default() })
    }

    pub fn committed(&self) -> &Stored {
        &self.committed
    }

    pub fn table(&self, name: &str) -> Option<&TableState> {
        let name = name.to_ascii_lowercase();
        self.changed.tables.get(&name).or(self.committed.tables.get(&name))
    }

    pub fn tables(&self) -> impl Iterator<Item = &TableState> {
        let unchanged = self.committed.tables.iter().filter(|(name, _)| !self.changed.tables.contains_key(*name));
        unchanged.map(|(_, state)| state).chain(self.changed.tables.values())
    }

    pub fn table_mut(&mut self, name: &str) -> &mut TableState {
        let new = || TableState { name: name.to_owned(), ..TableState::default() };
        let entry = self.changed.tables.entry(name.to_ascii_lowercase());
        entry.or_insert_with_key(|key| self.committed.tables.get(key).cloned().unwrap_or_else(new))
    }

    pub fn topic_mut(&mut self, name: &str) -> &mut TopicState {
        self.changed
            .topics
            .entry(name.to_owned())
            .or_insert_with(|| self.committed.topics.get(name).cloned().unwrap_or_default())
    }

    pub fn announce(&mut self, source: Source, key: Vec<String>) {
        self.changed.announced.retain(|(known, _)| *known != source);
        self.changed.announced.push((source, key));
    }

    pub fn value(&self, key: &str) -> Option<&str> {
        self.changed.values.get(key).or(self.committed.values.get(key)).map(String::as_str)
    }

    pub fn set_value(&mut self, key: &str, value: String) {
        self.changed.values.insert(key.to_owned(), value);
    }

    pub fn has(&self, table: &str) -> bool {
        self.value(&format!("has:{table}")).is_some()
    }

    /// Creates a bookkeeping table the first time that it is needed.
    pub fn ensure(&mut self, engine: &mut dyn Engine, table: &Table) -> Result<()> {
        if !self.has(&table.name) {
            engine.create(table)?;
            self.set_value(&format!("has:{}", table.name), String::new());
        }
        Ok(())
    }

    /// Deletes what a bookkeeping table holds for one table of the copy.
    pub fn forget_rows(&self, engine: &mut dyn Engine, own: &str, table: &str) -> Result<()> {
        if self.has(own) {
            engine.execute(&format!("DELETE FROM {own} WHERE table_name = {}", literal(table)))
        } else {
            Ok(())
        }
    }

    pub fn notice(&mut self, text: String) {
        self.notices.push(text);
    }

    /// Ends the runs that an earlier process left open.
    pub fn end_inherited_runs(&mut self) {
        let lanes = self.committed.tables.values_mut().flat_map(|state| &mut state.lanes);
        lanes.filter(|lane| !lane.resumable && lane.input_run.is_none()).for_each(|lane| lane.position = None);
    }

    /// Ends every run that a new input cannot go on with.
    pub fn end_runs(&mut self) {
        let lanes = self.committed.tables.values_mut().flat_map(|state| &mut state.lanes);
        lanes.filter(|lane| !lane.resumable).for_each(|lane| lane.position = None);
    }

    /// Ends the runs that the input has moved on from, so that this still holds after a restart.
    pub fn end_runs_before(&mut self, run: u64) {
        let is_over = |lane: &Lane| lane.ends_at(run);
        let over: Vec<_> =
            self.tables().filter(|state| state.lanes.iter().any(is_over)).map(|state| state.name.clone()).collect();
        for name in over {
            self.table_mut(&name).lanes.iter_mut().filter(|lane| is_over(lane)).for_each(|lane| lane.position = None);
        }
    }

    pub fn save(&mut self, engine: &mut dyn Engine) -> Result<()> {
        let (table, is_new) = (meta_table(), self.value("format_version").is_none());
        if is_new {
            engine.create(&table)?;
            self.set_value("format_version", FORMAT_VERSION.to_string());
        }
        let rows = [columns_of(&table, self.changed.rows()?)];
        if is_new { engine.append(&table, &rows) } else { engine.replace(&table, &columns_of::<1>(&table, []), &rows) }
    }

    pub fn keep(&mut self) {
        let Stored { tables, topics, announced, values } = std::mem::take(&mut self.changed);
        self.committed.tables.extend(tables);
        self.committed.topics.extend(topics);
        self.committed.announced.retain(|(known, _)| !announced.iter().any(|(source, _)| source == known));
        self.committed.announced.extend(announced);
        self.committed.values.extend(values);
        self.notices.drain(..).for_each(|text| report::notice(&text));
    }

    pub fn discard(&mut self) {
        (self.changed, self.notices) = Default::default();
    }
}
