//! DuckDB.
//!
//! Tables have no key constraint: it would make upserts ten times slower and freeze the key's type. Rows are found by
//! joining a staging table of keys.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use arrow::array::{ArrayRef, RecordBatch, new_empty_array};
use arrow::datatypes::{DataType, Schema, TimeUnit};
use duckdb::{AccessMode, Config, Connection};

use super::duckdb_reader::{DuckReader, seal};
use super::{Access, Columns, Engine, Existing, Location, Readers, Table, all_of, list, literal, misfit, row_count};
use crate::change::{ColumnDef, concat};
use crate::value::{self, Builder, Cells, Interval, Kind, Type, Value};
use crate::{fault, quote};

/// The oldest DuckDB that is to open the files.
const STORAGE_VERSION: &str = "v1.4.0";

/// How long a writer waits for a reader in another process.
const PATIENCE: Duration = Duration::from_secs(5);

/// The rows that DuckDB takes at once.
const VECTOR_ROWS: usize = 2048;

const STAGE: &str = "_cdc_stage";

pub struct DuckDb {
    db: Connection,
    location: Location,
}

/// `None` says that another process holds the file. A `confined` instance reaches no other file.
pub fn connect(location: &Location, access: Access, confined: bool) -> Result<Option<Connection>> {
    let mode = if access == Access::Write { AccessMode::ReadWrite } else { AccessMode::ReadOnly };
    let config =
        (Config::default().access_mode(mode)?.enable_autoload_extension(false)?.enable_external_access(!confined)?)
            .with("allow_community_extensions", "false")?
            .with("storage_compatibility_version", STORAGE_VERSION)?
            .with("arrow_lossless_conversion", "true")?;
    match Connection::open_with_flags(&location.path, config) {
        Err(error) if error.to_string().contains("Could not set lock") => Ok(None),
        Err(error) => Err(fault!(Surroundings, "cannot open {}: {error}", location.shown)),
        Ok(db) => Ok(Some(db)),
    }
}

/// The type with some of its parts changed.
fn replaced(ty: &Type, becomes_text: fn(&Type) -> bool) -> Type {
    let inner = |ty: &Type| Box::new(replaced(ty, becomes_text));
    match ty {
        Type::List(item) => Type::List(inner(item)),
        Type::Map(keys, values) => Type::Map(inner(keys), inner(values)),
        Type::Struct(members) => Type::Struct(members.iter().map(|(name, ty)| (name.clone(), *inner(ty))).collect()),
        _ if becomes_text(ty) => Type::Text,
        _ => ty.clone(),
    }
}

/// The appender refuses the Null type, cuts a time's nanoseconds off, and turns a NULL interval into zero. It reads
/// their text exactly.
fn fed_type(ty: &Type) -> Type {
    replaced(ty, |ty| matches!(ty, Type::Null | Type::Numeric | Type::Json | Type::TimeNs | Type::Interval))
}

fn fed_values(values: &ArrayRef, rows: Range<usize>, own: &Type, fed: &Type) -> Result<ArrayRef> {
    // A slice of a nested column would bring all of the column's items along.
    if !own.is_nested() && *own != Type::Interval {
        return value::cast(&values.slice(rows.start, rows.len()), own, fed).context("a value has no text");
    }
    let (cells, mut builder) = (Cells::of(own, values), Builder::new(Kind::typed(fed.clone())));
    rows.into_iter()
        .try_for_each(|row| builder.push_exact(&spell_intervals(cells.get(row))))
        .context("a value has no text")?;
    Ok(builder.finish().1)
}

fn spell_intervals(value: Value<'_>) -> Value<'_> {
    match value {
        Value::Interval(Interval { months, days, nanos }) => {
            Value::text(format!("{months} months {days} days {} microseconds", nanos / 1000))
        }
        Value::List(items) => Value::List(items.into_iter().map(spell_intervals).collect()),
        Value::Struct(members) => Value::Struct(members.into_iter().map(|(k, v)| (k, spell_intervals(v))).collect()),
        Value::Map(entries) => {
            Value::Map(entries.into_iter().map(|(k, v)| (spell_intervals(k), spell_intervals(v))).collect())
        }
        other => other,
    }
}

impl DuckDb {
    pub fn open(location: &Location) -> Result<DuckDb> {
        // DuckDB refuses a file of no bytes, such as mktemp leaves.
        if location.path.metadata().is_ok_and(|file| file.is_file() && file.len() == 0) {
            std::fs::remove_file(&location.path)?;
        }
        let started = Instant::now();
        loop {
            match connect(location, Access::Write, true)? {
                Some(db) => return Ok(DuckDb { db, location: location.clone() }),
                None if started.elapsed() > PATIENCE => return Err(location.in_use()),
                None => std::thread::sleep(Duration::from_millis(20)),
            }
        }
    }

    fn feed(&self, mut appender: duckdb::Appender, columns: &[&ColumnDef], parts: &[Columns]) -> Result<()> {
        let types: Vec<_> = columns.iter().map(|column| (&column.kind.ty, fed_type(&column.kind.ty))).collect();
        let schema = Arc::new(Schema::new(types.iter().map(|(_, ty)| ty.field("c")).collect::<Vec<_>>()));
        for part in parts {
            for start in (0..row_count(part)).step_by(VECTOR_ROWS) {
                let rows = start..row_count(part).min(start + VECTOR_ROWS);
                let arrays =
                    part.iter().zip(&types).map(|(values, (own, fed))| fed_values(values, rows.clone(), own, fed));
                appender.append_record_batch(RecordBatch::try_new(schema.clone(), arrays.collect::<Result<_>>()?)?)?;
            }
        }
        // Dropping the appender would lose this error.
        Ok(appender.flush()?)
    }

    /// Stages the keys, and returns the condition that a row of `table` has the staged one.
    fn stage(&mut self, table: &Table, keys: &[Columns]) -> Result<String> {
        let columns: Vec<_> = table.key_columns().collect();
        let definitions =
            list(columns.iter().enumerate().map(|(n, column)| format!("c{n} {}", self.type_name(&column.kind.ty))));
        self.execute(&format!("CREATE OR REPLACE TEMP TABLE {STAGE} ({definitions})"))?;
        self.feed(self.db.appender_to_catalog_and_db(STAGE, "temp", "main")?, &columns, keys)?;
        let equals = if table.unique { "=" } else { "IS NOT DISTINCT FROM" };
        let compare =
            |(n, column): (usize, &&ColumnDef)| format!("stored.{} {equals} {STAGE}.c{n}", quote(&column.name));
        Ok(all_of(&columns.iter().enumerate().map(compare).collect::<Vec<_>>()))
    }

    fn texts(&mut self, sql: &str, width: usize) -> Result<Vec<Vec<String>>> {
        let columns = self.read(sql, &vec![Type::Text; width])?;
        let cells: Vec<_> = columns.iter().map(|column| Cells::of(&Type::Text, column)).collect();
        Ok((0..row_count(&columns)).map(|row| cells.iter().map(|cells| cells.get(row).to_text()).collect()).collect())
    }
}

impl Engine for DuckDb {
    fn execute(&mut self, sql: &str) -> Result<()> {
        Ok(self.db.execute_batch(sql)?)
    }

    fn read(&mut self, sql: &str, types: &[Type]) -> Result<Columns> {
        let mut parts: Vec<Vec<ArrayRef>> = types.iter().map(|ty| vec![new_empty_array(&ty.data_type())]).collect();
        for batch in self.db.prepare(sql)?.stream_arrow([])? {
            let batch = batch?;
            for (((field, values), ty), parts) in
                batch.schema().fields().iter().zip(batch.columns()).zip(types).zip(&mut parts)
            {
                let (own, values) = value::import(field, values)?;
                let column = || ColumnDef { name: field.name().clone(), kind: Kind::typed(ty.clone()) };
                parts.push(value::cast(&values, &own, ty).ok_or_else(|| misfit(&self.location.shown, &column()))?);
            }
        }
        parts.iter().map(|parts| concat(parts)).collect()
    }

    fn begin(&mut self) -> Result<()> {
        self.execute("BEGIN")
    }

    fn commit(&mut self) -> Result<()> {
        self.execute("COMMIT")
    }

    fn type_name(&self, ty: &Type) -> String {
        replaced(ty, |ty| matches!(ty, Type::Null | Type::Numeric)).to_string()
    }

    fn describe(&mut self, name: &str) -> Result<Option<Existing>> {
        // Asking after a table that is not there would abort the transaction.
        let found = "SELECT table_name, 'table' FROM duckdb_tables() WHERE schema_name = 'main' AND NOT temporary \
                     UNION ALL SELECT view_name, 'view' FROM duckdb_views() WHERE schema_name = 'main' AND NOT internal";
        let found = self.texts(
            &format!("SELECT * FROM ({found}) AS found(name, sort) WHERE lower(name) = lower({})", literal(name)),
            2,
        )?;
        let Some(found) = found.into_iter().find(|found| found[0].eq_ignore_ascii_case(name)) else { return Ok(None) };
        let mut existing = Existing {
            name: found[0].clone(),
            is_view: found[1] == "view",
            columns: Vec::new(),
            primary_key: Vec::new(),
        };
        if existing.is_view {
            return Ok(Some(existing));
        }
        let described = self
            .texts(&format!("SELECT name, type, pk::VARCHAR FROM pragma_table_info({})", literal(&quote(name))), 3)?;
        let mut nothing = self.db.prepare(&format!("SELECT * FROM {} LIMIT 0", quote(name)))?;
        for (column, field) in described.into_iter().zip(nothing.stream_arrow([])?.get_schema().fields()) {
            let rounds = matches!(field.data_type(), DataType::Timestamp(TimeUnit::Second | TimeUnit::Millisecond, _));
            existing.primary_key.extend((column[2] == "true").then(|| column[0].clone()));
            existing.columns.push((
                column[0].clone(),
                column[1].clone(),
                Type::of_field(field).ok().filter(|_| !rounds),
            ));
        }
        Ok(Some(existing))
    }

    fn retype_in_place(&mut self, table: &Table, column: usize, from: &Type) -> Result<bool> {
        use Type::*;
        let (name, to) = (quote(&table.columns[column].name), &table.columns[column].kind.ty);
        let using = match (from, to) {
            _ if self.type_name(from) == self.type_name(to) => return Ok(true),
            (Null, _) => "NULL",
            (Bool | Int16 | Int32 | Int64, _)
            | (Float32, Float64)
            | (Decimal(..), Decimal(..))
            | (Timestamp, TimestampNs)
            | (Json | Uuid, Text) => &name,
            _ => return Ok(false),
        };
        self.execute(&format!(
            "ALTER TABLE {} ALTER {name} TYPE {} USING {using}",
            quote(&table.name),
            self.type_name(to)
        ))?;
        Ok(true)
    }

    fn dependents(&mut self, table: &str) -> Result<Vec<String>> {
        let sql =
            format!("SELECT sql FROM duckdb_indexes() WHERE schema_name = 'main' AND table_name = {}", literal(table));
        Ok(self.texts(&sql, 1)?.into_iter().flatten().collect())
    }

    fn index(&mut self, _: &Table) -> Result<()> {
        Ok(())
    }

    fn append(&mut self, table: &Table, rows: &[Columns]) -> Result<()> {
        self.feed(self.db.appender(&table.name)?, &table.columns.iter().collect::<Vec<_>>(), rows)
    }

    fn delete(&mut self, table: &Table, keys: &[Columns]) -> Result<()> {
        if keys.iter().all(|keys| row_count(keys) == 0) {
            return Ok(());
        }
        let matches = self.stage(table, keys)?;
        self.execute(&format!(
            "DELETE FROM {} AS stored WHERE EXISTS (FROM {STAGE} WHERE {matches}); DROP TABLE {STAGE}",
            quote(&table.name)
        ))
    }

    fn fetch(&mut self, table: &Table, keys: &Columns) -> Result<Columns> {
        let matches = self.stage(table, std::slice::from_ref(keys))?;
        self.read(
            &format!("SELECT stored.* FROM {} AS stored SEMI JOIN {STAGE} ON {matches}", quote(&table.name)),
            &table.types(),
        )
    }

    fn readers(&self) -> Result<Readers> {
        let (shared, location) = (Mutex::new((self.db.try_clone()?, false)), self.location.clone());
        Ok(Arc::new(move || {
            let (db, sealed) = &mut *crate::lock(&shared);
            // Sealing loads the time zones, which a run that nobody queries need not wait for.
            if !*sealed {
                seal(db)?;
                *sealed = true;
            }
            Ok(Box::new(DuckReader::guest(db.try_clone()?, &location)))
        }))
    }

    fn close(mut self: Box<Self>) -> Result<()> {
        // A query that is still running may stand in the way. The rows are then safe in the write-ahead log.
        let _ = self.execute("CHECKPOINT");
        Ok(())
    }
}
