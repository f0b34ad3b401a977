//! Events that were set aside. They travel and land as rows of an ordinary keyed table.

use std::sync::Arc;

use arrow::array::UInt64Array;

use super::{ChangeBatch, ColumnDef, Detail, Key, KeyOrigin, Place, TableInfo};
use crate::report;
use crate::value::{Builder, Kind, Type, Value};

pub const REJECTS_TABLE: &str = "_cdc_rejects";

const COLUMNS: [(&str, Type); 7] = [
    ("id", Type::Text),
    ("table_name", Type::Text),
    ("place", Type::Text),
    ("line", Type::Int64),
    ("reason", Type::Text),
    ("event", Type::Text),
    ("event_bytes", Type::Bytes),
];

pub struct Reject {
    cells: [Value<'static>; COLUMNS.len()],
    sequence: u64,
}

impl Reject {
    pub fn new(place: Place, table: Option<&str>, reason: &anyhow::Error, raw: &[u8], sequence: u64) -> Reject {
        let place_text = place.to_string();
        // The same event at the same place is one reject, however often it is delivered.
        let id = xxhash_rust::xxh3::xxh3_128(&[place_text.as_bytes(), raw].concat());
        let text = std::str::from_utf8(raw).ok().filter(|text| !text.contains('\0'));
        let cells = [
            Value::text(format!("{id:032x}")),
            table.filter(|name| !name.is_empty()).map_or(Value::Null, Value::text),
            Value::text(place_text),
            Value::Int(place.offset.filter(|_| place.inputs.names.is_empty()).unwrap_or(place.line as i64)),
            Value::text(report::one_line(reason)),
            text.map_or(Value::Null, Value::text),
            if text.is_some() { Value::Null } else { Value::Bytes(raw.into()) },
        ];
        Reject { cells: cells.map(Value::into_owned), sequence }
    }
}

pub fn rejects_batch(rejects: &[Reject]) -> Option<ChangeBatch> {
    rejects.first()?;
    let key = Some(Key { columns: vec![COLUMNS[0].0.to_owned()], origin: KeyOrigin::Declaration });
    let table = TableInfo { name: REJECTS_TABLE.to_owned(), renamed: true, key, ..TableInfo::default() };
    let column = |(index, (name, ty)): (usize, (&str, Type))| {
        let mut builder = Builder::new(Kind::typed(ty));
        rejects.iter().for_each(|reject| builder.push(&reject.cells[index]));
        let (kind, values) = builder.finish();
        (ColumnDef { name: name.to_owned(), kind }, values)
    };
    let columns = COLUMNS.into_iter().enumerate().map(column).collect();
    let mut batch = ChangeBatch::of_rows(Arc::new(table), columns, rejects.len(), 0);
    batch.set(Detail::Sequence, UInt64Array::from_iter_values(rejects.iter().map(|reject| reject.sequence)));
    Some(batch)
}
