//! Users' SQL on SQLite.

use std::path::Path;

use anyhow::Result;
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use rusqlite::fallible_iterator::FallibleIterator;
use rusqlite::hooks::{AuthAction, AuthContext, Authorization};
use rusqlite::{Batch, Connection, ErrorCode, OpenFlags, Statement};

use super::sqlite::connect;
use super::sqlite_values::{plain, restored, stored, type_of};
use super::{Access, Location, Query, Reader, Rows, Sink, read_only, watched};
use crate::fault;
use crate::value::{Type, Value};

const ROWS_AT_ONCE: usize = 2048;

/// The pragmas that only describe tables.
const HARMLESS_PRAGMAS: [&str; 8] = [
    "table_info",
    "table_xinfo",
    "table_list",
    "index_list",
    "index_info",
    "index_xinfo",
    "integrity_check",
    "quick_check",
];

pub struct SqliteReader(Connection);

impl SqliteReader {
    pub fn open(location: &Location, access: Access) -> Result<SqliteReader> {
        let folder_is_read_only = location
            .path
            .parent()
            .is_some_and(|folder| rustix::fs::access(folder, rustix::fs::Access::WRITE_OK).is_err());
        let mut db = if folder_is_read_only && !location.beside("-wal").exists() {
            // Reading a WAL database takes files beside it, unless SQLite is told that nobody writes it.
            let path = percent_encode(location.path.as_os_str().as_encoded_bytes(), NON_ALPHANUMERIC);
            connect(
                location,
                Path::new(&format!("file:{path}?immutable=1")),
                OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI,
            )?
        } else {
            // A connection that may write is the only kind that removes the -wal and -shm files when it closes.
            connect(location, &location.path, OpenFlags::SQLITE_OPEN_READ_WRITE)?
        };
        if access == Access::Read {
            // Neither this nor a read-only connection stops VACUUM INTO. The authorizer does.
            db.pragma_update(None, "query_only", true)?;
            db.authorizer(Some(|context: AuthContext| match context.action {
                AuthAction::Select | AuthAction::Read { .. } | AuthAction::Recursive | AuthAction::Function { .. } => {
                    Authorization::Allow
                }
                AuthAction::Pragma { pragma_name, .. } if HARMLESS_PRAGMAS.contains(&pragma_name) => {
                    Authorization::Allow
                }
                // SQLite asks this when it first sets up a table-valued function such as json_each.
                AuthAction::Update { table_name: "sqlite_master", .. } => Authorization::Allow,
                _ => Authorization::Deny,
            }))?;
        }
        Ok(SqliteReader(db))
    }

    /// Runs each statement, and gives the last one's result.
    fn run(&self, query: &Query, sink: &mut dyn Sink) -> Result<()> {
        let mut statements = Batch::new(&self.0, query.sql);
        let mut last = None;
        loop {
            // A statement may need what the one before it makes, so one that gives no rows runs at once.
            match statements.next().map_err(explained)? {
                Some(mut statement) if statement.column_count() == 0 => {
                    last = statement.raw_execute().map(|_| None).map_err(explained)?
                }
                Some(statement) => {
                    if let Some(mut earlier) = last.replace(statement) {
                        Statement::raw_query(&mut earlier)
                            .mapped(|_| Ok(()))
                            .collect::<Result<(), _>>()
                            .map_err(explained)?;
                    }
                }
                None => return last.map_or(Ok(()), |statement| stream(statement, query, sink)),
            }
        }
    }
}

fn explained(error: rusqlite::Error) -> anyhow::Error {
    match (error.sqlite_error_code(), error) {
        (Some(ErrorCode::AuthorizationForStatementDenied | ErrorCode::ReadOnly), _) => {
            read_only("this statement does more than read")
        }
        (_, rusqlite::Error::SqlInputError { msg, .. }) => fault!(Input, "{msg}"),
        (_, error) => fault!(Input, "{error}"),
    }
}

fn stream(mut statement: Statement, query: &Query, sink: &mut dyn Sink) -> Result<()> {
    for place in 1..=statement.parameter_count() {
        let name = statement.parameter_name(place).map(|name| name[1..].to_owned());
        let number = name.as_ref().map_or(Some(place), |name| name.parse().ok());
        let by_place = || query.parameters.get(number?.checked_sub(1)?).filter(|(name, _)| name.is_none());
        let named = query.parameters.iter().find(|(own, _)| own.is_some() && *own == name);
        let (_, value) = named.or_else(by_place).ok_or_else(|| fault!(Input, "parameter {place} has no value"))?;
        statement.raw_bind_parameter(place, stored(value, &mut Vec::new()))?;
    }
    let declared = |name: Option<&str>| match name.and_then(type_of) {
        // Other programs declare INTEGER and store 64 bits.
        Some(Type::Int16 | Type::Int32) => Type::Int64,
        other => other.unwrap_or_default(),
    };
    let types: Vec<Type> = statement.columns().map(|column| declared(column.decl_type())).collect();
    sink.columns(&statement.column_names().zip(&types).map(|(name, ty)| ty.field(name)).collect::<Vec<_>>())?;
    let (mut rows, mut gathered) = (statement.raw_query(), Vec::new());
    while let Some(row) = rows.next().map_err(explained)? {
        let cell = |(index, ty): (usize, &Type)| {
            let stored = row.get_ref_unwrap(index);
            let exact = |value: &Value| {
                !matches!((value, plain(stored)), (Value::Text(_) | Value::Json(_), Value::Int(_) | Value::Float(_)))
            };
            restored(stored, ty).filter(exact).unwrap_or_else(|| plain(stored)).into_owned()
        };
        gathered.push(types.iter().enumerate().map(cell).collect());
        if gathered.len() == ROWS_AT_ONCE {
            sink.rows(Rows::Values(std::mem::take(&mut gathered)))?;
        }
    }
    sink.rows(Rows::Values(gathered))
}

impl Reader for SqliteReader {
    fn query(&mut self, query: &Query, sink: &mut dyn Sink) -> Result<()> {
        let handle = self.0.get_interrupt_handle();
        watched(query, move || handle.interrupt(), || self.run(query, sink))
    }
}
