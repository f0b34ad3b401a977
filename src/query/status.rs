//! `cdc status`: one row for each table of the copy.

use anyhow::Result;
use arrow::datatypes::Field;

use crate::apply::{Form, META_TABLE, Stored, TableState};
use crate::change::REJECTS_TABLE;
use crate::engine::{Query, Reader, Rows, Sink};
use crate::quote;
use crate::value::temporal::Unit;
use crate::value::{Moment, Type, Value};

const COLUMNS: [(&str, Type); 7] = [
    ("table", Type::Text),
    ("key", Type::Text),
    ("rows", Type::Int64),
    ("last_change", Type::TimestampTz),
    ("lag_ms", Type::Int64),
    ("position", Type::Text),
    ("rejects", Type::Int64),
];

/// These are shown where some table is fed from Kafka.
const KAFKA_COLUMNS: [(&str, Type); 4] = [
    ("offsets", Type::Text),
    ("records_lag", Type::Int64),
    ("records_consumed_total", Type::Int64),
    ("bytes_consumed_total", Type::Int64),
];

/// These are shown where there are views.
const VIEW_COLUMNS: [(&str, Type); 2] = [("kind", Type::Text), ("reason", Type::Text)];

#[derive(Default)]
struct Collected(Vec<Vec<Value<'static>>>);

impl Sink for Collected {
    fn columns(&mut self, _: &[Field]) -> Result<()> {
        Ok(())
    }

    fn rows(&mut self, rows: Rows) -> Result<()> {
        rows.for_each(|column, value| {
            self.0.extend((column == 0).then(Vec::new));
            self.0.last_mut().expect("a row was started").push(value.clone().into_owned());
        })
    }
}

pub(super) fn select(reader: &mut dyn Reader, sql: &str) -> Result<Vec<Vec<Value<'static>>>> {
    let mut rows = Collected::default();
    reader.query(&Query { sql, ..Query::default() }, &mut rows).map(|()| rows.0)
}

pub fn status(reader: &mut dyn Reader, sink: &mut dyn Sink) -> Result<()> {
    let existing = select(reader, "SELECT name FROM sqlite_master WHERE type IN ('table', 'view')")?;
    let exists = |name: &str| existing.iter().any(|row| row[0].as_str() == Some(name));
    let mut select_from = |table: &str, sql: String| if exists(table) { select(reader, &sql) } else { Ok(Vec::new()) };
    let meta = select_from(META_TABLE, format!("SELECT key, value FROM {META_TABLE}"))?;
    let stored = Stored::parse(meta.iter().map(|row| (row[0].to_text(), row[1].to_text())))?;
    let mut rejects =
        select_from(REJECTS_TABLE, format!("SELECT table_name, count(*) FROM {REJECTS_TABLE} GROUP BY 1 ORDER BY 1"))?;

    let mut columns: Vec<_> =
        COLUMNS.iter().chain(KAFKA_COLUMNS.iter().filter(|_| !stored.topics.is_empty())).collect();
    let mut rows = Vec::new();
    for state in stored.tables.values().filter(|state| exists(&state.name) && state.name != REJECTS_TABLE) {
        let count =
            select_from(&state.name, format!("SELECT count(*) FROM {}", quote(&state.name)))?.remove(0).remove(0);
        let own =
            rejects.extract_if(.., |row| row[0].as_str().is_some_and(|name| name.eq_ignore_ascii_case(&state.name)));
        let rejected = own.filter_map(|row| row[1].as_int()).sum();
        rows.push(table_row(&stored, state, count, rejected));
    }
    // Some rejects name no table, or one that has no rows.
    rows.extend(
        rejects.into_iter().map(|row| [vec![row[0].clone()], vec![Value::Null; 5], vec![row[1].clone()]].concat()),
    );
    rows.iter_mut().for_each(|row| row.resize(columns.len(), Value::Null));
    let views = stored.views()?;
    if !views.is_empty() {
        rows.iter_mut().for_each(|row| row.extend([Value::text("table"), Value::Null]));
        for view in views {
            let name = view.declared.name;
            let (kind, reason, count) = match view.form {
                Form::Ordinary { reason } => ("ordinary view", Value::text(reason), None),
                Form::Waiting { reason } => ("waiting view", Value::text(reason), None),
                _ => (
                    "incremental view",
                    Value::Null,
                    select_from(&name, format!("SELECT count(*) FROM {}", quote(&name)))?.pop(),
                ),
            };
            let mut row = [vec![Value::text(name), Value::Null], count.unwrap_or_default()].concat();
            row.resize(columns.len(), Value::Null);
            rows.push([row, vec![Value::text(kind), reason]].concat());
        }
        columns.extend(&VIEW_COLUMNS);
    }
    sink.columns(&columns.iter().map(|(name, ty)| ty.field(name)).collect::<Vec<_>>())?;
    sink.rows(Rows::Values(rows))
}

fn table_row(stored: &Stored, state: &TableState, count: Value<'static>, rejected: i64) -> Vec<Value<'static>> {
    let text = |text: String| if text.is_empty() { Value::Null } else { Value::text(text) };
    let number = |number: Option<i64>| number.map_or(Value::Null, Value::Int);
    let topics: Vec<_> = state.topics.iter().filter_map(|name| Some((name, stored.topics.get(name)?))).collect();
    let offsets = topics
        .iter()
        .flat_map(|(name, topic)| topic.next.iter().map(move |(partition, next)| format!("{name}/{partition}@{next}")));
    let sum = |of: fn(&crate::apply::TopicState) -> Option<i64>| {
        number(topics.iter().filter_map(|(_, topic)| of(topic)).reduce(|a, b| a + b))
    };
    vec![
        text(state.name.clone()),
        text(state.key_columns().join(",")),
        count,
        state
            .last_change
            .or(state.applied_at)
            .and_then(|millis| Moment::new(millis, Unit::Millis))
            .map_or(Value::Null, Value::Instant),
        number(state.lag_millis()),
        text(state.position.clone().unwrap_or_default()),
        Value::Int(rejected),
        text(offsets.collect::<Vec<_>>().join(" ")),
        sum(|topic| topic.lag()),
        sum(|topic| topic.records.try_into().ok()),
        sum(|topic| topic.bytes.try_into().ok()),
    ]
}
