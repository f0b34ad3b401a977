//! DuckDB.
//!
//! Tables have no key constraint: it would make upserts ten times slower and freeze the key's type. Rows are found by
//! a join with their keys.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use arrow::array::{ArrayRef, new_empty_array};
use arrow::datatypes::{DataType, TimeUnit};
use duckdb::{AccessMode, Config, Connection};

use super::duckdb_reader::{DuckReader, seal};
use super::duckdb_rows::{Offering, ROWS_FUNCTION, replaced};
use super::{Access, Columns, Engine, Existing, Location, Readers, Table, all_of, literal, misfit, row_count};
use crate::change::{ColumnDef, concat};
use crate::value::{self, Cells, Kind, Type};
use crate::{fault, quote};

/// The oldest DuckDB that is to open the files.
const STORAGE_VERSION: &str = "v1.4.0";

/// How long a writer waits for a reader in another process.
const PATIENCE: Duration = Duration::from_secs(5);

/// The rows that one thread compresses together.
const ROW_GROUP_ROWS: usize = 122_880;

pub struct DuckDb {
    db: Connection,
    location: Location,
    offering: Offering,
}

/// `None` says that another process holds the file. A `confined` instance reaches no other file.
pub fn connect(location: &Location, access: Access, confined: bool) -> Result<Option<Connection>> {
    /// DuckDB aborts the process if it runs out of them at the wrong moment.
    const LEAST_OPEN_FILES: u64 = 32;
    if rustix::process::getrlimit(rustix::process::Resource::Nofile).current.is_some_and(|most| most < LEAST_OPEN_FILES)
    {
        return Err(fault!(Surroundings, "too few files may be open at once"; "raise the limit with ulimit -n"));
    }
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

impl DuckDb {
    pub fn open(location: &Location) -> Result<DuckDb> {
        // DuckDB refuses a file of no bytes, such as mktemp leaves.
        if location.path.metadata().is_ok_and(|file| file.is_file() && file.len() == 0) {
            std::fs::remove_file(&location.path)?;
        }
        let started = Instant::now();
        loop {
            match connect(location, Access::Write, true)? {
                Some(db) => return Ok(DuckDb { offering: Offering::register(&db)?, db, location: location.clone() }),
                None if started.elapsed() > PATIENCE => return Err(location.in_use()),
                None => std::thread::sleep(Duration::from_millis(20)),
            }
        }
    }

    /// Runs `statement` with the keys on offer, given the condition that a row of `table` has an offered one.
    fn with_keys<T>(
        &mut self,
        table: &Table,
        keys: &[Columns],
        statement: impl FnOnce(&mut Self, String) -> Result<T>,
    ) -> Result<T> {
        let equals = if table.unique { "=" } else { "IS NOT DISTINCT FROM" };
        let compare = |(n, column): (usize, &ColumnDef)| {
            format!("stored.{} {equals} offered.c{n}::{}", quote(&column.name), self.type_name(&column.kind.ty))
        };
        let matches = all_of(&table.key_columns().enumerate().map(compare).collect::<Vec<_>>());
        let _offer = self.offering.offer(table.key_columns(), keys);
        statement(self, matches)
    }

    fn texts(&mut self, sql: &str, width: usize) -> Result<Vec<Vec<String>>> {
        let columns = self.read(sql, &vec![Type::Text; width])?;
        let cells: Vec<_> = columns.iter().map(|column| Cells::of(&Type::Text, column)).collect();
        Ok((0..row_count(&columns)).map(|row| cells.iter().map(|cells| cells.get(row).to_text()).collect()).collect())
    }
}

impl Engine for DuckDb {
    fn kind(&self) -> super::EngineKind {
        super::EngineKind::Duckdb
    }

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
        let count: usize = rows.iter().map(|rows| row_count(rows)).sum();
        if count == 0 {
            return Ok(());
        }
        let _offer = self.offering.offer(table.columns.iter(), rows);
        // DuckDB keeps rows in order by inserting them on one thread, unless a join has lost their order anyway.
        let any_order = if count > ROW_GROUP_ROWS { "SEMI JOIN range(2) ON range = (c0 IS NULL)::INTEGER" } else { "" };
        let name = quote(&table.name);
        self.execute(&format!("INSERT INTO {name} SELECT offered.* FROM {ROWS_FUNCTION}() AS offered {any_order}"))
    }

    fn delete(&mut self, table: &Table, keys: &[Columns]) -> Result<()> {
        if keys.iter().all(|keys| row_count(keys) == 0) {
            return Ok(());
        }
        let name = quote(&table.name);
        self.with_keys(table, keys, |engine, matches| {
            engine.execute(&format!("DELETE FROM {name} AS stored USING {ROWS_FUNCTION}() AS offered WHERE {matches}"))
        })
    }

    fn fetch(&mut self, table: &Table, keys: &Columns) -> Result<Columns> {
        let select = |matches| {
            format!("FROM {} AS stored SEMI JOIN {ROWS_FUNCTION}() AS offered ON {matches}", quote(&table.name))
        };
        self.with_keys(table, std::slice::from_ref(keys), |engine, matches| {
            engine.read(&select(matches), &table.types())
        })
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
