//! An engine that tells the views of each write to one table.

use std::sync::Arc;

use anyhow::Result;
use arrow::array::{ArrayRef, Int32Array};

use super::Views;
use super::sql::{SIGN, among, create_delta, is_sqlite};
use crate::change::ColumnDef;
use crate::engine::{Columns, Engine, EngineKind, Existing, Readers, Table, list, row_count};
use crate::quote;
use crate::value::{Kind, Type};

const DELTA: &str = "_cdc_delta";
const KEYS: &str = "_cdc_keys";

/// A write of at least so many rows, and of a quarter of its table, is followed more quickly by filling the views anew.
const MANY_ROWS: usize = 10_000;

pub struct Watched<'a> {
    pub engine: &'a mut dyn Engine,
    pub views: &'a mut Views,
    pub table: &'a str,
}

fn count(parts: &[Columns]) -> usize {
    parts.iter().map(|part| row_count(part)).sum()
}

impl Watched<'_> {
    /// Runs a write that removes the rows with the `keys`, and adds the `rows`.
    fn follow(
        &mut self,
        table: &Table,
        keys: &[Columns],
        rows: &[Columns],
        write: impl FnOnce(&mut dyn Engine) -> Result<()>,
    ) -> Result<()> {
        let size = count(keys).max(count(rows));
        if size == 0 || !table.name.eq_ignore_ascii_case(self.table) {
            return write(self.engine);
        }
        let rest = format!("SELECT 1 FROM {} LIMIT 1 OFFSET {}", quote(&table.name), size * 4);
        if size >= MANY_ROWS && !self.engine.any(&rest)? {
            self.views.outdate(self.table);
        }
        let Some(read) = self.views.columns_read(self.table) else { return write(self.engine) };
        let read: Vec<_> = (0..table.columns.len()).filter(|at| read.contains(&table.columns[*at].name)).collect();
        let names = self.stage(
            DELTA,
            table,
            &read,
            rows.iter().map(|part| (read.iter().map(|at| part[*at].clone()).collect(), row_count(part))),
        )?;
        if count(keys) == 0 {
            return self.views.around(self.engine, self.table, DELTA, write);
        }
        let key = self.stage(KEYS, table, &table.by, keys.iter().map(|part| (part.clone(), row_count(part))))?;
        let pairs: Vec<_> = key.into_iter().map(|name| (format!("stored.{name}"), name)).collect();
        let (name, old) = (quote(&table.name), list(names.into_iter().chain(["-1".to_owned()])));
        // DuckDB would scan the table once to find the old rows, and again to delete them.
        let at_once = !is_sqlite(self.engine)
            && !self.views.readers(self.table).any(|(_, stage)| stage.looks_back_at(self.table));
        for found in among(self.engine, &pairs, KEYS)? {
            self.engine.execute(&match at_once {
                true => format!(
                    "WITH _cdc_gone AS (DELETE FROM {name} AS stored WHERE {found} RETURNING {old})
                     INSERT INTO {DELTA} FROM _cdc_gone"
                ),
                false => format!("INSERT INTO {DELTA} SELECT {old} FROM {name} AS stored WHERE {found}"),
            })?;
        }
        self.engine.execute(&format!("DROP TABLE {KEYS}"))?;
        self.views.around(self.engine, self.table, DELTA, |engine| {
            if at_once { engine.append(table, rows) } else { write(engine) }
        })
    }

    /// Puts some columns of a table's rows in a temporary table, as rows that come. Returns the columns' names.
    fn stage(
        &mut self,
        name: &str,
        table: &Table,
        columns: &[usize],
        parts: impl Iterator<Item = (Columns, usize)>,
    ) -> Result<Vec<String>> {
        let mut columns: Vec<_> = columns.iter().map(|at| table.columns[*at].clone()).collect();
        let names: Vec<_> = columns.iter().map(|column| quote(&column.name)).collect();
        create_delta(self.engine, name, &names, &table.name)?;
        columns.push(ColumnDef { name: SIGN.to_owned(), kind: Kind::typed(Type::Int32) });
        let signed = |(part, rows)| [part, vec![Arc::new(Int32Array::from_value(1, rows)) as ArrayRef]].concat();
        let staged = Table { name: name.to_owned(), columns, by: Vec::new(), unique: false };
        self.engine.append(&staged, &parts.map(signed).collect::<Vec<_>>()).map(|()| names)
    }
}

impl Engine for Watched<'_> {
    /// A statement that names the table creates, alters or empties it.
    fn execute(&mut self, sql: &str) -> Result<()> {
        if sql.to_ascii_lowercase().contains(&quote(self.table).to_ascii_lowercase()) {
            self.views.outdate(self.table);
        }
        self.engine.execute(sql)
    }

    fn retype_in_place(&mut self, table: &Table, column: usize, from: &Type) -> Result<bool> {
        self.views.outdate(&table.name);
        self.engine.retype_in_place(table, column, from)
    }

    fn append(&mut self, table: &Table, rows: &[Columns]) -> Result<()> {
        self.follow(table, &[], rows, |engine| engine.append(table, rows))
    }

    fn delete(&mut self, table: &Table, keys: &[Columns]) -> Result<()> {
        self.follow(table, keys, &[], |engine| engine.delete(table, keys))
    }

    fn replace(&mut self, table: &Table, gone: &Columns, rows: &[Columns]) -> Result<()> {
        let keys: Vec<_> = rows.iter().map(|rows| table.keys_of(rows)).chain([gone.clone()]).collect();
        self.follow(table, &keys, rows, |engine| engine.replace(table, gone, rows))
    }

    fn kind(&self) -> EngineKind {
        self.engine.kind()
    }

    fn read(&mut self, sql: &str, types: &[Type]) -> Result<Columns> {
        self.engine.read(sql, types)
    }

    fn begin(&mut self) -> Result<()> {
        self.engine.begin()
    }

    fn commit(&mut self) -> Result<()> {
        self.engine.commit()
    }

    fn type_name(&self, ty: &Type) -> String {
        self.engine.type_name(ty)
    }

    fn describe(&mut self, name: &str) -> Result<Option<Existing>> {
        self.engine.describe(name)
    }

    fn dependents(&mut self, table: &str) -> Result<Vec<String>> {
        self.engine.dependents(table)
    }

    fn index(&mut self, table: &Table) -> Result<()> {
        self.engine.index(table)
    }

    fn fetch(&mut self, table: &Table, keys: &Columns) -> Result<Columns> {
        self.engine.fetch(table, keys)
    }

    fn readers(&self) -> Result<Readers> {
        self.engine.readers()
    }

    /// The engine is only borrowed.
    fn close(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}
