//! The bytes of a journal entry.
//!
//! An Arrow stream of one event takes several pages, and each page lengthens the sync. So an entry names its table,
//! whose columns cannot change before it is merged, and holds its events in Arrow's row format.

use std::sync::Arc;

use anyhow::{Context, Result};
use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use arrow::row::{RowConverter, SortField};
use serde::{Deserialize, Serialize};

use super::Stored;
use crate::change::{ChangeBatch, Changes, Detail, TableInfo};

/// All that landing needs of an event for a keyed table, beside its row.
const DETAILS: [(Detail, DataType); 5] = [
    (Detail::Op, DataType::UInt8),
    (Detail::Sequence, DataType::UInt64),
    (Detail::HasBefore, DataType::Boolean),
    (Detail::Position, DataType::Utf8),
    (Detail::Time, DataType::Int64),
];

/// Which arrays a batch has after its columns' values, by their index among the columns and in [`DETAILS`].
#[derive(Serialize, Deserialize)]
struct Head {
    table: String,
    rows: usize,
    before: Vec<usize>,
    unchanged: Vec<usize>,
    details: Vec<usize>,
}

fn converter(types: impl Iterator<Item = DataType>) -> Result<RowConverter> {
    Ok(RowConverter::new(types.map(SortField::new).collect())?)
}

fn put(entry: &mut Vec<u8>, part: &[u8]) {
    entry.extend((part.len() as u32).to_le_bytes());
    entry.extend(part);
}

fn take<'a>(entry: &mut &'a [u8]) -> Result<&'a [u8]> {
    let part = entry
        .split_first_chunk()
        .and_then(|(length, rest)| rest.split_at_checked(u32::from_le_bytes(*length) as usize));
    let (part, rest) = part.context("an entry is cut short")?;
    *entry = rest;
    Ok(part)
}

/// Adds the arrays that are there, and returns their indexes.
fn gather<'a>(arrays: &mut Vec<ArrayRef>, optional: impl Iterator<Item = Option<&'a ArrayRef>>) -> Vec<usize> {
    optional
        .enumerate()
        .filter_map(|(index, array)| array.map(|array| arrays.push(array.clone())).and(Some(index)))
        .collect()
}

/// Each batch has exactly its table's columns.
pub fn encode(changes: &Changes) -> Result<Vec<u8>> {
    let mut entry = Vec::with_capacity(1024);
    for batch in &changes.batches {
        let mut arrays: Vec<_> = batch.columns.iter().map(|column| column.values.clone()).collect();
        let head = Head {
            table: batch.table.name.clone(),
            rows: batch.len(),
            before: gather(&mut arrays, batch.columns.iter().map(|column| column.before.as_ref())),
            unchanged: gather(&mut arrays, batch.columns.iter().map(|column| column.unchanged.as_ref())),
            details: gather(&mut arrays, DETAILS.iter().map(|(detail, _)| batch.detail(*detail))),
        };
        put(&mut entry, &serde_json::to_vec(&head)?);
        let rows = converter(arrays.iter().map(|array| array.data_type().clone()))?.convert_columns(&arrays)?;
        rows.iter().for_each(|row| put(&mut entry, row.data()));
    }
    Ok(entry)
}

pub fn decode(mut entry: &[u8], stored: &Stored) -> Result<Vec<ChangeBatch>> {
    let mut batches = Vec::new();
    while !entry.is_empty() {
        let head: Head = serde_json::from_slice(take(&mut entry)?)?;
        let state = stored.tables.get(&head.table.to_ascii_lowercase()).context("an entry's table is gone")?;
        let type_of = |index: usize| state.columns[index].kind.ty.data_type();
        let types = (0..state.columns.len()).chain(head.before.iter().copied()).map(type_of);
        let types = types.chain(head.unchanged.iter().map(|_| DataType::Boolean));
        let converter = converter(types.chain(head.details.iter().map(|index| DETAILS[*index].1.clone())))?;
        let parser = converter.parser();
        let rows: Vec<_> =
            (0..head.rows).map(|_| take(&mut entry).map(|row| parser.parse(row))).collect::<Result<_>>()?;
        let mut arrays = converter.convert_rows(rows)?.into_iter();

        let table = Arc::new(TableInfo { name: state.name.clone(), renamed: true, ..TableInfo::default() });
        let mut batch =
            ChangeBatch::of_rows(table, state.columns.iter().cloned().zip(&mut arrays).collect(), head.rows, 0);
        head.before.iter().for_each(|index| batch.columns[*index].before = arrays.next());
        head.unchanged.iter().for_each(|index| batch.columns[*index].unchanged = arrays.next());
        head.details.iter().for_each(|index| batch.details[DETAILS[*index].0 as usize] = arrays.next());
        batches.push(batch);
    }
    Ok(batches)
}
