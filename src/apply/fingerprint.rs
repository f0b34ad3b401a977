//! Hashes of rows that stay the same when a column is added or widened. They are stored, so they must never change.

use arrow::array::ArrayRef;
use hashbrown::HashMap;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

use crate::change::ColumnDef;
use crate::parallel;
use crate::value::number::Digits;
use crate::value::{Cells, Value};

/// In a list of links, no earlier row.
pub const NONE: u32 = u32::MAX;

/// One hash for each row. At 128 bits, equal hashes are equal rows.
pub fn of_rows<'a>(columns: impl IntoIterator<Item = (&'a ColumnDef, &'a ArrayRef)>, rows: usize) -> Vec<u128> {
    /// Few enough that their hashes stay in the cache from one column to the next.
    const ROWS_AT_ONCE: usize = 4096;
    let filled = columns.into_iter().filter(|(_, values)| values.logical_null_count() < values.len());
    let seed = |def: &ColumnDef| xxh3_64(def.name.to_ascii_lowercase().as_bytes());
    let columns: Vec<_> = filled.map(|(def, values)| (Cells::of(&def.kind.ty, values), seed(def))).collect();
    let starts: Vec<_> = (0..rows).step_by(ROWS_AT_ONCE).collect();
    let hash = |start: &usize| {
        let (mut hashes, mut text) = (vec![0_u128; ROWS_AT_ONCE.min(rows - start)], Vec::new());
        for (cells, seed) in &columns {
            for (row, hash) in (*start..).zip(&mut hashes) {
                let cell = match &cells.get(row) {
                    Value::Null => continue,
                    Value::Text(own) | Value::Json(own) | Value::Number(own) => {
                        xxh3_128_with_seed(own.as_bytes(), *seed)
                    }
                    Value::Int(n) => xxh3_128_with_seed(itoa::Buffer::new().format(*n).as_bytes(), *seed),
                    other => {
                        text.clear();
                        write_plainly(other, &mut text);
                        xxh3_128_with_seed(&text, *seed)
                    }
                };
                *hash = hash.wrapping_add(cell);
            }
        }
        hashes
    };
    parallel::map(&starts, rows, hash).concat()
}

/// For each hash, the index of the last one before it that is equal, or [`NONE`].
pub fn link(hashes: &[u128]) -> Vec<u32> {
    /// A table of this many stays in the cache, so the hashes are first dealt into piles of about this size.
    const PILE: usize = 16_384;
    let mut piles = vec![Vec::new(); hashes.len().div_ceil(PILE).next_power_of_two()];
    let mask = piles.len() - 1;
    hashes.iter().zip(0_u32..).for_each(|(hash, index)| piles[(hash >> 64) as usize & mask].push(index));
    let link_pile = |pile: &Vec<u32>| {
        let own: Vec<u128> = pile.iter().map(|index| hashes[*index as usize]).collect();
        let mut latest = HashMap::with_capacity(pile.len());
        own.into_iter().zip(pile).map(|(hash, index)| latest.insert(hash, *index).unwrap_or(NONE)).collect::<Vec<_>>()
    };
    let mut previous = vec![NONE; hashes.len()];
    for (pile, links) in piles.iter().zip(parallel::map(&piles, hashes.len(), link_pile)) {
        pile.iter().zip(links).for_each(|(index, link)| previous[*index as usize] = link);
    }
    previous
}

/// For each hash, the index of the first one that is equal, which may be itself.
pub fn first_equal(hashes: &[u128]) -> Vec<u32> {
    let mut first = link(hashes);
    (0..first.len()).for_each(|index| first[index] = first.get(first[index] as usize).copied().unwrap_or(index as u32));
    first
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
