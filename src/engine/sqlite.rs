//! SQLite, in WAL mode with a sync at every commit. A key is a unique index, which leaves the table itself plain.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use hashbrown::HashSet;
use rusqlite::{Connection, OpenFlags, OptionalExtension, Statement};

use super::sqlite_reader::SqliteReader;
use super::sqlite_values::{restored, safe_type_of, stored, type_name};
use super::{Access, Columns, Engine, Existing, Location, Readers, Table, all_of, list, misfit, row_count};
use crate::change::ColumnDef;
use crate::value::{Builder, Cells, Kind, Type};
use crate::{fault, quote};

/// Inserting many rows in one statement saves most of what each costs.
const VALUES_PER_STATEMENT: usize = 500;

pub struct Sqlite {
    db: Connection,
    location: Location,
    /// The indexes that are known to be there.
    indexed: HashSet<String>,
}

pub fn connect(location: &Location, path: &Path, flags: OpenFlags) -> Result<Connection> {
    let db = Connection::open_with_flags(path, flags | OpenFlags::SQLITE_OPEN_NO_MUTEX)
        .map_err(|error| fault!(Surroundings, "cannot open {}: {error}", location.shown))?;
    db.busy_timeout(Duration::from_secs(5))?;
    db.set_prepared_statement_cache_capacity(256);
    Ok(db)
}

fn explained(location: &Location, error: rusqlite::Error) -> anyhow::Error {
    if error.sqlite_error_code() == Some(rusqlite::ErrorCode::DatabaseBusy) { location.in_use() } else { error.into() }
}

/// Binds the rows of a batch to statements.
struct Binder {
    cells: Vec<Cells>,
    scratch: Vec<u8>,
}

impl Binder {
    fn new<'a>(columns: impl Iterator<Item = &'a ColumnDef>, rows: &Columns) -> Binder {
        Binder {
            cells: columns.zip(rows).map(|(column, values)| Cells::of(&column.kind.ty, values)).collect(),
            scratch: Vec::new(),
        }
    }

    fn bind(&mut self, statement: &mut Statement, rows: std::ops::Range<usize>) -> Result<()> {
        let mut place = 0;
        for row in rows {
            for cells in &self.cells {
                place += 1;
                statement.raw_bind_parameter(place, stored(&cells.get(row), &mut self.scratch))?;
            }
        }
        Ok(())
    }
}

/// Gathers query results into columns.
struct Gatherer<'a>(&'a str, Vec<Builder>);

impl<'a> Gatherer<'a> {
    fn new(what: &'a str, types: &[Type]) -> Gatherer<'a> {
        Gatherer(what, types.iter().map(|ty| Builder::new(Kind::typed(ty.clone()))).collect())
    }

    fn take(&mut self, statement: &mut Statement) -> Result<()> {
        let mut rows = statement.raw_query();
        while let Some(row) = rows.next()? {
            for (index, builder) in self.1.iter_mut().enumerate() {
                if restored(row.get_ref(index)?, &builder.kind().ty)
                    .and_then(|value| builder.push_exact(&value))
                    .is_none()
                {
                    let name = row.as_ref().column_name(index)?.to_owned();
                    return Err(misfit(self.0, &ColumnDef { name, kind: builder.kind().clone() }));
                }
            }
        }
        Ok(())
    }

    fn finish(mut self) -> Columns {
        self.1.iter_mut().map(|builder| builder.finish().1).collect()
    }
}

impl Sqlite {
    pub fn open(location: &Location) -> Result<Sqlite> {
        let db = connect(location, &location.path, OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_CREATE)?;
        super::sqlite_decimals::register(&db)?;
        let mut engine = Sqlite { db, location: location.clone(), indexed: HashSet::new() };
        // Foreign keys are the source's business: a batch's changes are not applied in their order.
        engine.execute(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA foreign_keys = OFF;
             PRAGMA cache_size = -131072; PRAGMA journal_size_limit = 67108864",
        )?;
        Ok(engine)
    }

    fn insert(&mut self, table: &Table, parts: &[Columns], on_conflict: &str) -> Result<()> {
        let one_row = format!("({})", vec!["?"; table.columns.len()].join(","));
        let start = format!("INSERT INTO {} ({}) VALUES", quote(&table.name), table.column_list());
        for part in parts {
            let (mut binder, mut done) = (Binder::new(table.columns.iter(), part), 0);
            for at_once in [(VALUES_PER_STATEMENT / table.columns.len()).max(1), 1] {
                if row_count(part) - done < at_once {
                    continue;
                }
                let mut statement =
                    self.db.prepare_cached(&format!("{start} {} {on_conflict}", vec![&*one_row; at_once].join(",")))?;
                while done + at_once <= row_count(part) {
                    binder.bind(&mut statement, done..done + at_once)?;
                    statement.raw_execute()?;
                    done += at_once;
                }
            }
        }
        Ok(())
    }

    /// Runs `verb` on the rows with each of the keys in turn.
    fn for_each_key(
        &mut self,
        verb: &str,
        table: &Table,
        keys: &Columns,
        mut run: impl FnMut(&mut Statement) -> Result<()>,
    ) -> Result<()> {
        if row_count(keys) == 0 {
            return Ok(());
        }
        self.index(table)?;
        let matches: Vec<_> = table.key_columns().map(|column| format!("{} IS ?", quote(&column.name))).collect();
        let mut statement =
            self.db.prepare_cached(&format!("{verb} FROM {} WHERE {}", quote(&table.name), all_of(&matches)))?;
        let mut binder = Binder::new(table.key_columns(), keys);
        (0..row_count(keys))
            .try_for_each(|row| binder.bind(&mut statement, row..row + 1).and_then(|()| run(&mut statement)))
    }
}

impl Engine for Sqlite {
    fn kind(&self) -> super::EngineKind {
        super::EngineKind::Sqlite
    }

    fn execute(&mut self, sql: &str) -> Result<()> {
        // This may be a rollback, or may drop a table.
        self.indexed.clear();
        self.db.execute_batch(sql).map_err(|error| explained(&self.location, error))
    }

    fn read(&mut self, sql: &str, types: &[Type]) -> Result<Columns> {
        let mut gatherer = Gatherer::new(&self.location.shown, types);
        gatherer.take(&mut self.db.prepare(sql)?)?;
        Ok(gatherer.finish())
    }

    fn begin(&mut self) -> Result<()> {
        self.db
            .prepare_cached("BEGIN IMMEDIATE")?
            .raw_execute()
            .map(drop)
            .map_err(|error| explained(&self.location, error))
    }

    fn commit(&mut self) -> Result<()> {
        Ok(self.db.prepare_cached("COMMIT")?.raw_execute().map(drop)?)
    }

    fn type_name(&self, ty: &Type) -> String {
        type_name(ty)
    }

    fn describe(&mut self, name: &str) -> Result<Option<Existing>> {
        let sql =
            "SELECT name, type = 'view' FROM sqlite_master WHERE type IN ('table', 'view') AND name = ? COLLATE NOCASE";
        let Some((name, is_view)) = self.db.query_row(sql, [name], |row| row.try_into()).optional()? else {
            return Ok(None);
        };
        let mut existing = Existing { name, is_view, columns: Vec::new(), primary_key: Vec::new() };
        if !is_view {
            let mut columns = self.db.prepare("SELECT name, type, pk > 0 FROM pragma_table_info(?)")?;
            for column in columns.query_map([&existing.name], |row| row.try_into())? {
                let (name, declared, is_key): (String, String, bool) = column?;
                existing.primary_key.extend(is_key.then(|| name.clone()));
                existing.columns.push((name, declared.clone(), safe_type_of(&declared)));
            }
        }
        Ok(Some(existing))
    }

    /// SQLite documents this edit of the schema for changes that leave what is stored as it is.
    fn retype_in_place(&mut self, table: &Table, column: usize, from: &Type) -> Result<bool> {
        use Type::*;
        let is_exact = |ty: &Type| matches!(ty, Bool | Int16 | Int32 | Int64 | Decimal(..) | Numeric);
        let (name, to) = (quote(&table.columns[column].name), &table.columns[column].kind.ty);
        let stored_alike = (is_exact(from) && is_exact(to))
            || matches!(
                (from, to),
                (Null, _) | (Timestamp, TimestampNs) | (Time, TimeNs | Interval) | (Json | Uuid, Text)
            );
        let sql: String = self.db.query_row(
            "SELECT sql FROM sqlite_master WHERE type = 'table' AND name = ?",
            [&table.name],
            |row| row.get(0),
        )?;
        let before = |end: char| format!("{name} {}", type_name(from)).trim_end().to_owned() + &end.to_string();
        let spaceless = sql.replace(" ,", ",").replace(" )", ")");
        let old = [',', ')'].map(before).into_iter().find(|old| spaceless.matches(old).count() == 1);
        let plain_names = table.columns.iter().all(|column| !column.name.contains([',', ')', '"']))
            && !table.name.contains([',', ')', '"']);
        let Some(old) = old.filter(|_| stored_alike && plain_names && !sql.contains('\'')) else { return Ok(false) };
        let new = spaceless.replace(&old, &format!("{name} {}{}", type_name(to), &old[old.len() - 1..]));
        let version: i64 = self.db.query_row("PRAGMA schema_version", [], |row| row.get(0))?;
        self.execute("PRAGMA writable_schema = ON")?;
        let edited =
            self.db.execute("UPDATE sqlite_master SET sql = ? WHERE type = 'table' AND name = ?", [&new, &table.name]);
        self.execute(&format!("PRAGMA schema_version = {}; PRAGMA writable_schema = RESET", version + 1))?;
        Ok(edited? == 1)
    }

    fn dependents(&mut self, table: &str) -> Result<Vec<String>> {
        let mut found = self.db.prepare(
            "SELECT sql FROM sqlite_master WHERE type IN ('index', 'trigger') AND tbl_name = ? AND sql NOT NULL",
        )?;
        Ok(found.query_map([table], |row| row.get(0))?.collect::<Result<_, _>>()?)
    }

    fn index(&mut self, table: &Table) -> Result<()> {
        /// Enough columns to tell nearly all rows apart, without copying a wide table whole.
        const LEADING_COLUMNS: usize = 8;
        let (sort, unique, width) =
            if table.unique { ("key", "UNIQUE", usize::MAX) } else { ("rows", "", LEADING_COLUMNS) };
        let name = format!("_cdc_{sort}_{}", table.name);
        if self.indexed.contains(&name) {
            return Ok(());
        }
        let own_key = self.describe(&table.name)?.map(|existing| existing.primary_key).unwrap_or_default();
        if own_key.is_empty() {
            let columns = list(table.key_columns().take(width).map(|column| quote(&column.name)));
            self.db.execute_batch(&format!(
                "CREATE {unique} INDEX IF NOT EXISTS {} ON {} ({columns})",
                quote(&name),
                quote(&table.name)
            ))?;
        }
        self.indexed.insert(name);
        Ok(())
    }

    fn append(&mut self, table: &Table, rows: &[Columns]) -> Result<()> {
        self.insert(table, rows, "")
    }

    fn delete(&mut self, table: &Table, keys: &[Columns]) -> Result<()> {
        keys.iter().try_for_each(|keys| {
            self.for_each_key("DELETE", table, keys, |statement| Ok(statement.raw_execute().map(drop)?))
        })
    }

    fn fetch(&mut self, table: &Table, keys: &Columns) -> Result<Columns> {
        let mut gatherer = Gatherer::new(&table.name, &table.types());
        self.for_each_key(&format!("SELECT {}", table.column_list()), table, keys, |statement| {
            gatherer.take(statement)
        })?;
        Ok(gatherer.finish())
    }

    fn replace(&mut self, table: &Table, gone: &Columns, rows: &[Columns]) -> Result<()> {
        self.index(table)?;
        self.delete(table, std::slice::from_ref(gone))?;
        let others = table.columns.iter().enumerate().filter(|(index, _)| !table.by.contains(index));
        let set = list(others.map(|(_, column)| format!("{0} = excluded.{0}", quote(&column.name))));
        let key = list(table.key_columns().map(|column| quote(&column.name)));
        self.insert(
            table,
            rows,
            &format!(
                "ON CONFLICT ({key}) DO {}",
                if set.is_empty() { "NOTHING".to_owned() } else { format!("UPDATE SET {set}") }
            ),
        )
    }

    fn readers(&self) -> Result<Readers> {
        let location = self.location.clone();
        Ok(Arc::new(move || Ok(Box::new(SqliteReader::open(&location, Access::Read)?))))
    }

    fn close(self: Box<Self>) -> Result<()> {
        self.db.close().map_err(|(_, error)| error.into())
    }
}
