//! `_cdc_moves`: the rows that key changes take their unchanged values from. Records expire.

use anyhow::Result;

use super::catalog::{cells_of, columns_of, own_table};
use super::landing::Landing;
use crate::engine::{Columns, Table, literal, row_count};
use crate::json;
use crate::value::{Builder, Type, Value};

/// What a create took, for when it is delivered again.
pub const CREATED: &str = "created";
/// What the last event of a transaction deleted, in case a create follows.
pub const DELETED: &str = "deleted";

pub const NAME: &str = "_cdc_moves";

/// Longer than Kafka keeps events, and than any redelivery is likely to reach back.
const KEPT_MILLIS: i64 = 30 * 24 * 3600 * 1000;

/// Nearly all deletes are just deletes, so far fewer of those are kept.
const KEPT_DELETES: i64 = 1000;

fn moves_table() -> Table {
    let columns = [
        ("table_name", Type::Text),
        ("id", Type::Text),
        ("number", Type::Int64),
        ("saved_at", Type::Int64),
        ("row", Type::Text),
    ];
    own_table(NAME, &columns, 2)
}

/// The ids that have records, and their rows as the table's columns now are.
pub fn recall(landing: &mut Landing, table: &Table, mut ids: Vec<&str>) -> Result<(Vec<String>, Columns)> {
    let (moves, mut found) = (moves_table(), Vec::new());
    let mut builders: Vec<_> =
        table.columns.iter().map(|column| Builder::new(crate::value::Kind::typed(column.kind.ty.clone()))).collect();
    ids.sort_unstable();
    ids.dedup();
    if landing.catalog.has(NAME) && !ids.is_empty() {
        let keys = columns_of(&moves, ids.into_iter().map(|id| [Value::text(&table.name), Value::text(id)]));
        let records = landing.engine.fetch(&moves, &keys)?;
        let cells = cells_of(&moves, &records);
        for record in 0..row_count(&records) {
            found.push(cells[1].get(record).to_text());
            let text = cells[4].get(record).to_text();
            let row = json::parse(text.as_bytes()).unwrap_or(Value::Null);
            for (column, builder) in table.columns.iter().zip(&mut builders) {
                // Each value has the type that its column had then.
                let restore = |cell: &[Value]| {
                    let ty: Type = serde_json::from_str(cell.first()?.as_str()?).ok()?;
                    Value::from_json(cell.get(1)?.as_str()?, &ty).map(Value::into_owned)
                };
                let cell = row.member(&column.name).items();
                let value = if cell.is_empty() { Some(Value::Null) } else { restore(cell) };
                value
                    .and_then(|value| builder.push_exact(&value))
                    .ok_or_else(|| anyhow::anyhow!("{NAME} is damaged at column {:?}", column.name))?;
            }
        }
    }
    Ok((found, builders.iter_mut().map(|builder| builder.finish().1).collect()))
}

pub fn record(landing: &mut Landing, table: &Table, ids: &[&str], rows: &Columns) -> Result<()> {
    if ids.is_empty() {
        return Ok(());
    }
    let (moves, cells, now) = (moves_table(), cells_of(table, rows), chrono::Utc::now().timestamp_millis());
    landing.catalog.ensure(landing.engine, &moves)?;
    let types: Vec<String> =
        table.columns.iter().map(|column| serde_json::to_string(&column.kind.ty)).collect::<Result<_, _>>()?;
    let number = landing.state.moves;
    landing.state.moves += 1;
    let record = |(row, id): (usize, &&str)| {
        let cell = |index: usize| {
            Some(cells[index].get(row)).filter(|value| !value.is_null()).map(|value| {
                (
                    table.columns[index].name.as_str().into(),
                    Value::List(vec![Value::text(&types[index]), Value::text(value.to_json())]),
                )
            })
        };
        let values = Value::Struct((0..cells.len()).filter_map(cell).collect()).to_json();
        [
            Value::text(&table.name),
            Value::text((*id).to_owned()),
            Value::Int(number),
            Value::Int(now),
            Value::text(values),
        ]
    };
    landing.engine.replace(
        &moves,
        &columns_of::<2>(&moves, []),
        &[columns_of(&moves, ids.iter().enumerate().map(record))],
    )?;
    // Looking for what has expired costs a scan, so it is done now and then.
    if number % 100 == 0 || landing.state.applied_at.is_none_or(|last| now - last > KEPT_MILLIS / 30) {
        let (name, oldest, first_kept) = (literal(&table.name), now - KEPT_MILLIS, number - KEPT_DELETES);
        landing.engine.execute(&format!(
            "DELETE FROM {NAME} WHERE saved_at < {oldest} OR (table_name = {name} AND id LIKE '{DELETED}%' AND number < {first_kept})"
        ))?;
    }
    Ok(())
}
