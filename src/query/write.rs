//! `cdc query --write`, which may change the tables of views behind their backs.

use anyhow::Result;

use super::Database;
use super::status::select;
use crate::apply::{META_TABLE, OUTDATED_KEY, Settings, Writer};
use crate::engine::{Access, Location, Query, Reader, Sink, literal};

/// Runs SQL that may write, and then fills the views anew. They are marked first, so that the next writer does it if
/// this process dies in between.
pub fn write(location: Location, query: &Query, sink: &mut dyn Sink) -> Result<()> {
    let mut database = Database::open(location.clone(), Access::Write)?;
    let mark = format!("key = {}", literal(OUTDATED_KEY));
    let has_views = !select(&mut database, &format!("SELECT 1 FROM sqlite_master WHERE name = '{META_TABLE}'"))?
        .is_empty()
        && !select(&mut database, &format!("SELECT 1 FROM {META_TABLE} WHERE {mark}"))?.is_empty();
    if !has_views {
        return database.query(query, sink);
    }
    select(&mut database, &format!("UPDATE {META_TABLE} SET value = 'true' WHERE {mark}"))?;
    // Statements before one that fails have taken effect.
    let ran = database.query(query, sink);
    drop(database);
    ran.and(Writer::open(&location, Settings::default()).and_then(Writer::close).map(drop))
}
