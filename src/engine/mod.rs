//! What differs between the databases, and nothing else.

mod duckdb;
mod duckdb_reader;
mod duckdb_rows;
mod location;
mod lock;
mod sqlite;
mod sqlite_decimals;
mod sqlite_reader;
mod sqlite_values;

use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use anyhow::Result;
use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{Field, Int64Type};

pub use location::{Access, EngineKind, Location};
pub use lock::WriterLock;
pub use sqlite_decimals::sqlite_decimal_type;

use crate::change::ColumnDef;
use crate::value::{self, Type, Value};
use crate::{fault, quote};

/// Rows, as one array a column.
pub type Columns = Vec<ArrayRef>;

pub fn row_count(columns: &[ArrayRef]) -> usize {
    columns.first().map_or(0, |column| column.len())
}

#[derive(Clone, Debug)]
pub struct Table {
    pub name: String,
    pub columns: Vec<ColumnDef>,
    /// The columns that rows are found by: the key's, or all of them.
    pub by: Vec<usize>,
    /// No two rows share `by`, and none has a NULL there.
    pub unique: bool,
}

/// A table as the database has it.
pub struct Existing {
    pub name: String,
    pub is_view: bool,
    /// Each column's name and SQL type, and the type that holds just the same values if there is one.
    pub columns: Vec<(String, String, Option<Type>)>,
    pub primary_key: Vec<String>,
}

/// A database that is open for writing. SQL that both engines take goes through `execute` and `read`.
pub trait Engine: Send {
    fn kind(&self) -> EngineKind;

    fn execute(&mut self, sql: &str) -> Result<()>;

    /// The result of a query, as columns of these types.
    fn read(&mut self, sql: &str, types: &[Type]) -> Result<Columns>;

    fn begin(&mut self) -> Result<()>;

    /// Returns once the transaction is on disk.
    fn commit(&mut self) -> Result<()>;

    fn type_name(&self, ty: &Type) -> String;

    fn describe(&mut self, name: &str) -> Result<Option<Existing>>;

    /// Changes a column's type without touching its rows one by one, if that keeps every value. `table` has the new type.
    fn retype_in_place(&mut self, table: &Table, column: usize, from: &Type) -> Result<bool>;

    /// The statements that make a table's indexes and triggers again.
    fn dependents(&mut self, table: &str) -> Result<Vec<String>>;

    /// Makes finding rows by `table.by` quick, where that takes an index.
    fn index(&mut self, table: &Table) -> Result<()>;

    fn append(&mut self, table: &Table, rows: &[Columns]) -> Result<()>;

    /// Deletes the rows whose `table.by` columns equal one of `keys`.
    fn delete(&mut self, table: &Table, keys: &[Columns]) -> Result<()>;

    /// The rows that [`Engine::delete`] would delete. No key is given twice.
    fn fetch(&mut self, table: &Table, keys: &Columns) -> Result<Columns>;

    /// Deletes `gone`, and puts each of `rows` in the place of the row with its key.
    fn replace(&mut self, table: &Table, gone: &Columns, rows: &[Columns]) -> Result<()> {
        let keys: Vec<_> = rows.iter().map(|rows| table.keys_of(rows)).chain([gone.clone()]).collect();
        self.delete(table, &keys)?;
        self.append(table, rows)
    }

    /// Opens readers that can neither write nor reach a file or the network, and that never hold up the writer.
    fn readers(&self) -> Result<Readers>;

    /// Leaves everything in the one file.
    fn close(self: Box<Self>) -> Result<()>;
}

pub type Readers = Arc<dyn Fn() -> Result<Box<dyn Reader>> + Send + Sync>;

#[derive(Default)]
pub struct Query<'a> {
    pub sql: &'a str,
    /// Each has a name, or else a place.
    pub parameters: Vec<(Option<String>, Value<'a>)>,
    /// Asked now and then while the query runs.
    pub is_abandoned: Option<&'a (dyn Fn() -> bool + Sync)>,
}

pub trait Reader: Send {
    fn query(&mut self, query: &Query, sink: &mut dyn Sink) -> Result<()>;
}

/// Takes a query's result as it comes.
pub trait Sink {
    /// A field of the Null type may hold anything, if the rows come as values.
    fn columns(&mut self, fields: &[Field]) -> Result<()>;
    fn rows(&mut self, rows: Rows) -> Result<()>;
}

pub enum Rows {
    Arrow(RecordBatch),
    /// Row by row. SQLite's columns have no one type.
    Values(Vec<Vec<Value<'static>>>),
}

impl Table {
    pub fn types(&self) -> Vec<Type> {
        self.columns.iter().map(|column| column.kind.ty.clone()).collect()
    }

    pub fn keys_of(&self, rows: &[ArrayRef]) -> Columns {
        self.by.iter().map(|index| rows[*index].clone()).collect()
    }

    pub fn key_columns(&self) -> impl Iterator<Item = &ColumnDef> {
        self.by.iter().map(|index| &self.columns[*index])
    }

    /// The quoted names of the columns, with commas between them.
    pub fn column_list(&self) -> String {
        list(self.columns.iter().map(|column| quote(&column.name)))
    }

    fn definition(&self, engine: &(impl Engine + ?Sized)) -> String {
        let column = |column: &ColumnDef| format!("{} {}", quote(&column.name), engine.type_name(&column.kind.ty));
        format!("CREATE TABLE {} ({})", quote(&self.name), list(self.columns.iter().map(column)))
    }
}

pub fn list(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().collect::<Vec<_>>().join(", ")
}

/// Text as SQL that can only be that text. No name that gets here holds a NUL.
pub fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

/// Conditions joined so that 2,000 of them stay within the engines' limits on the depth of an expression.
pub fn all_of(conditions: &[String]) -> String {
    match conditions {
        [] => "TRUE".to_owned(),
        [only] => only.clone(),
        _ => format!(
            "({} AND {})",
            all_of(&conditions[..conditions.len() / 2]),
            all_of(&conditions[conditions.len() / 2..])
        ),
    }
}

impl dyn Engine + '_ {
    pub fn create(&mut self, table: &Table) -> Result<()> {
        self.execute(&table.definition(self))
    }

    pub fn add_column(&mut self, table: &str, column: &ColumnDef) -> Result<()> {
        self.execute(&format!(
            "ALTER TABLE {} ADD COLUMN {} {}",
            quote(table),
            quote(&column.name),
            self.type_name(&column.kind.ty)
        ))
    }

    /// Whether a query has a row.
    pub fn any(&mut self, sql: &str) -> Result<bool> {
        Ok(row_count(&self.read(&format!("SELECT 1 FROM ({sql}) AS found LIMIT 1"), &[Type::Int64])?) > 0)
    }

    /// Makes the table anew, passing each value through `cdc`'s own conversions: the engines' would round, or write
    /// text that differs from one to the other.
    pub fn rewrite(&mut self, old: &Table, new: &Table, distinct: bool) -> Result<()> {
        const PAGE_ROWS: usize = 100_000;
        let name = quote(&old.name);
        let renamed =
            list(old.columns.iter().enumerate().map(|(index, column)| format!("{} AS c{index}", quote(&column.name))));
        let dependents = self.dependents(&old.name)?;
        let select = if distinct { "SELECT DISTINCT" } else { "SELECT" };
        self.execute(&format!("CREATE TEMP TABLE _cdc_old AS {select} {renamed} FROM {name}; DROP TABLE {name}"))?;
        self.create(new)?;
        let mut after = -1;
        loop {
            let page = format!("FROM _cdc_old WHERE rowid > {after}");
            let ids = self.read(&format!("SELECT rowid {page} ORDER BY rowid LIMIT {PAGE_ROWS}"), &[Type::Int64])?;
            let Some(last) = ids[0].as_primitive::<Int64Type>().values().last() else { break };
            after = *last;
            let rows = self.read(&format!("SELECT * {page} AND rowid <= {after}"), &old.types())?;
            let convert = |((values, from), to): ((&ArrayRef, &ColumnDef), &ColumnDef)| {
                value::cast(values, &from.kind.ty, &to.kind.ty).ok_or_else(|| misfit(&old.name, to))
            };
            self.append(new, &[rows.iter().zip(&old.columns).zip(&new.columns).map(convert).collect::<Result<_>>()?])?;
        }
        self.execute("DROP TABLE _cdc_old")?;
        dependents.iter().try_for_each(|sql| self.execute(sql))
    }
}

/// Whether an engine's error is about a statement or the values that it met, and not about the disk or the memory.
pub fn is_about_sql(error: &anyhow::Error) -> bool {
    use rusqlite::ErrorCode::{TooBig, Unknown};
    const DUCKDB_SURROUNDINGS: [&str; 6] = ["IO", "Out of Memory", "FATAL", "INTERNAL", "INTERRUPT", "Transaction"];
    match (error.downcast_ref::<rusqlite::Error>(), error.downcast_ref::<::duckdb::Error>()) {
        (Some(error), _) => matches!(error.sqlite_error_code(), None | Some(Unknown | TooBig)),
        (_, Some(error)) => !DUCKDB_SURROUNDINGS.iter().any(|kind| error.to_string().starts_with(kind)),
        _ => false,
    }
}

fn misfit(table: &str, column: &ColumnDef) -> anyhow::Error {
    fault!(
        Input, "column {:?} of {table:?} holds a value that {} cannot hold exactly", column.name, column.kind.ty;
        "mend the stored value, or land the events in a new table with --table"
    )
}

/// Runs a query, and interrupts it for as long as it is abandoned. One interrupt may come too early to be noticed.
fn watched<T>(query: &Query, interrupt: impl Fn() + Send, run: impl FnOnce() -> T) -> T {
    let Some(is_abandoned) = query.is_abandoned else { return run() };
    let (running, ended) = channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            while ended.recv_timeout(Duration::from_millis(20)) == Err(RecvTimeoutError::Timeout) {
                is_abandoned().then(&interrupt);
            }
        });
        let _running = running;
        run()
    })
}

fn read_only(why: &str) -> anyhow::Error {
    fault!(Input, "{why}"; "to change the database, use `cdc query --write` while no other cdc is writing it")
}
