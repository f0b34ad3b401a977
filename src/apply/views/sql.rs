//! Pieces of SQL that the upkeep of every kind of view needs.

use anyhow::Result;
use arrow::array::AsArray;

use crate::engine::{Engine, EngineKind, all_of, list};
use crate::value::Type;

/// The last column of a delta: 1 for a row that comes, -1 for one that goes.
pub const SIGN: &str = "_cdc_sign";

/// With more ways to be NULL than this, one scan is quicker than a search for each.
const MOST_NULL_PATTERNS: usize = 16;

pub fn is_sqlite(engine: &dyn Engine) -> bool {
    engine.kind() == EngineKind::Sqlite
}

pub fn every<'a>(conditions: impl IntoIterator<Item = &'a String>) -> String {
    all_of(&conditions.into_iter().cloned().collect::<Vec<_>>())
}

pub fn any_of(conditions: &[String]) -> String {
    if conditions.is_empty() { "(1 = 0)".to_owned() } else { format!("({})", conditions.join(" OR ")) }
}

/// The clause that groups by the first columns of a select list.
pub fn group_by(columns: usize) -> String {
    if columns == 0 { String::new() } else { format!("GROUP BY {}", list((1..=columns).map(|n| n.to_string()))) }
}

/// Makes an empty temporary table with some columns of another, and a sign.
pub fn create_delta(engine: &mut dyn Engine, delta: &str, columns: &[String], table: &str) -> Result<()> {
    let columns = list(columns.iter().cloned().chain([format!("CAST(1 AS INTEGER) AS {SIGN}")]));
    engine.execute(&format!("CREATE TEMP TABLE {delta} AS SELECT {columns} FROM {} LIMIT 0", crate::quote(table)))
}

/// Tells SQLite's planner how few rows a temporary table has. It would take it for a million.
pub fn weigh(engine: &mut dyn Engine, temporary: &str) -> Result<()> {
    if is_sqlite(engine) { engine.execute(&format!("ANALYZE temp.{temporary}")) } else { Ok(()) }
}

/// Conditions, of which a row meets exactly one if its expressions equal their columns in some row of `table`, and
/// otherwise none. NULL equals NULL.
pub fn among(engine: &mut dyn Engine, pairs: &[(String, String)], table: &str) -> Result<Vec<String>> {
    let equal: Vec<_> =
        pairs.iter().map(|(own, column)| format!("({own} IS NOT DISTINCT FROM _cdc_among.{column})")).collect();
    let exists = format!("EXISTS (SELECT 1 FROM {table} AS _cdc_among WHERE {})", all_of(&equal));
    if !is_sqlite(engine) || pairs.is_empty() {
        return Ok(vec![exists]);
    }
    // SQLite searches an index for the rows of an IN, but to IN no NULL equals another.
    let flags = list(pairs.iter().map(|(_, column)| format!("{column} IS NULL")));
    let patterns = engine.read(&format!("SELECT DISTINCT json_array({flags}) FROM {table}"), &[Type::Text])?;
    let patterns: Vec<Vec<u8>> =
        patterns[0].as_string::<i32>().iter().flatten().map(serde_json::from_str).collect::<Result<_, _>>()?;
    if patterns.len() > MOST_NULL_PATTERNS {
        let quoted = |side: fn(&(String, String)) -> &String| {
            format!("json_array({})", list(pairs.iter().map(|pair| format!("quote(_cdc_plain({}))", side(pair)))))
        };
        return Ok(vec![format!("{} IN (SELECT {} FROM {table})", quoted(|pair| &pair.0), quoted(|pair| &pair.1))]);
    }
    Ok(patterns.iter().map(|nulls| with_nulls(pairs, nulls, table)).collect())
}

fn with_nulls(pairs: &[(String, String)], nulls: &[u8], table: &str) -> String {
    let test = |sql: &str, null: &u8| format!("{sql} IS {}NULL", if *null == 1 { "" } else { "NOT " });
    let (mut own, theirs): (Vec<_>, Vec<_>) =
        pairs.iter().zip(nulls).map(|((own, column), null)| (test(own, null), test(column, null))).unzip();
    let (values, columns): (Vec<_>, Vec<_>) =
        pairs.iter().zip(nulls).filter(|(_, null)| **null == 0).map(|(pair, _)| pair.clone()).unzip();
    if !values.is_empty() {
        own.push(format!("({}) IN (SELECT {} FROM {table} WHERE {})", list(values), list(columns), all_of(&theirs)));
    }
    all_of(&own)
}
