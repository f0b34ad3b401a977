//! Hashes of rows that stay the same when a column is added or widened. They are stored, so they must never change.

use arrow::array::ArrayRef;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

use crate::change::ColumnDef;
use crate::value::number::Digits;
use crate::value::{Cells, Value};

/// One hash for each row. At 128 bits, equal hashes are equal rows.
pub fn of_rows<'a>(columns: impl IntoIterator<Item = (&'a ColumnDef, &'a ArrayRef)>, rows: usize) -> Vec<u128> {
    let (mut hashes, mut text) = (vec![0_u128; rows], Vec::new());
    for (def, values) in columns.into_iter().filter(|(_, values)| values.logical_null_count() < values.len()) {
        let (cells, seed) = (Cells::of(&def.kind.ty, values), xxh3_64(def.name.to_ascii_lowercase().as_bytes()));
        for (row, hash) in hashes.iter_mut().enumerate() {
            let cell = match cells.get(row) {
                Value::Null => continue,
                Value::Text(own) | Value::Json(own) | Value::Number(own) => xxh3_128_with_seed(own.as_bytes(), seed),
                other => {
                    text.clear();
                    write_plainly(&other, &mut text);
                    xxh3_128_with_seed(&text, seed)
                }
            };
            *hash = hash.wrapping_add(cell);
        }
    }
    hashes
}

/// Writes equal values of different types alike.
fn write_plainly(value: &Value, out: &mut Vec<u8>) {
    match value {
        Value::Float32(n) => write_plainly(&Value::Float((*n).into()), out),
        Value::Float(n) if *n == 0.0 => out.push(b'0'),
        Value::Float(n)
            if !(1e-5..1e15).contains(&n.abs())
                && let Some(digits) = Digits::of(value) =>
        {
            out.extend_from_slice(digits.to_string().as_bytes())
        }
        Value::Float(_) | Value::Decimal(_, 1..) => {
            value.write_text(out);
            while out.pop_if(|last| *last == b'0').is_some() {}
            out.pop_if(|last| *last == b'.');
        }
        Value::Timestamp(moment) if let Some(days) = moment.to_date() => Value::Date(days).write_text(out),
        _ => value.write_text(out),
    }
}
