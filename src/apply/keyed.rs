//! Tables with a key: of all the changes to a key in a transaction, only the last is written.

use std::hash::Hash;

use anyhow::Result;
use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, UInt8Array, make_comparator};
use arrow::compute::{SortOptions, interleave, kernels::zip::zip};
use arrow::datatypes::{Int32Type, Int64Type};
use arrow::row::{RowConverter, SortField};
use hashbrown::HashMap;

use super::landing::Landing;
use super::unchanged::{self, Origins};
use super::{fingerprint, patch};
use crate::change::{ChangeBatch, Detail, op};
use crate::engine::{Columns, Table};
use crate::value::Type;

/// No earlier event.
pub const NONE: u32 = u32::MAX;

/// How many rows are gathered at once for the engine.
const PART_ROWS: usize = 32_768;

/// A table's events in one transaction, numbered from 0 across its batches.
pub struct Events {
    pub batches: Vec<ChangeBatch>,
    starts: Vec<u32>,
    pub ops: Vec<u8>,
    /// For each event, the one before it that has the same key.
    pub previous: Vec<u32>,
}

impl Events {
    fn new(table: &Table, batches: Vec<ChangeBatch>) -> Result<Events> {
        let ops: Vec<u8> = batches.iter().map(ChangeBatch::ops).collect::<Vec<_>>().concat();
        let starts =
            batches.iter().scan(0, |next, batch| Some(std::mem::replace(next, *next + batch.len() as u32))).collect();
        let previous = link_keys(table, &batches, ops.len())?;
        Ok(Events { batches, starts, ops, previous })
    }

    /// The event's batch and row.
    pub fn locate(&self, event: u32) -> (usize, usize) {
        let batch = self.starts.partition_point(|start| *start <= event) - 1;
        (batch, (event - self.starts[batch]) as usize)
    }

    pub fn at(&self, event: u32) -> (&ChangeBatch, usize) {
        let (batch, row) = self.locate(event);
        (&self.batches[batch], row)
    }

    pub fn column(&self, column: usize) -> Vec<&dyn Array> {
        self.batches.iter().map(|batch| batch.columns[column].values.as_ref()).collect()
    }

    pub fn keys(&self, table: &Table, events: &[u32]) -> Result<Columns> {
        let places: Vec<_> = events.iter().map(|event| self.locate(*event)).collect();
        table.by.iter().map(|column| Ok(interleave(&self.column(*column), &places)?)).collect()
    }

    /// The places of the last event of each key: those that leave a row, and those that delete it.
    fn last_of_each_key(&self) -> (Vec<(usize, usize)>, Vec<u32>) {
        let mut superseded = vec![false; self.ops.len()];
        self.previous.iter().filter(|event| **event != NONE).for_each(|event| superseded[*event as usize] = true);
        let (mut rows, mut deletes) = (Vec::new(), Vec::new());
        for (index, (batch, start)) in self.batches.iter().zip(&self.starts).enumerate() {
            for (row, event) in
                (*start as usize..).take(batch.len()).enumerate().filter(|(_, event)| !superseded[*event])
            {
                if self.ops[event] == op::DELETE { deletes.push(event as u32) } else { rows.push((index, row)) }
            }
        }
        (rows, deletes)
    }

    pub fn number(&self, (batch, row): (usize, usize)) -> u32 {
        self.starts[batch] + row as u32
    }
}

fn link<K: Hash + Eq>(keys: impl Iterator<Item = K>, count: usize) -> Vec<u32> {
    let mut latest = HashMap::with_capacity(count / 2);
    keys.zip(0..).map(|(key, event)| latest.insert(key, event).unwrap_or(NONE)).collect()
}

fn link_keys(table: &Table, batches: &[ChangeBatch], count: usize) -> Result<Vec<u32>> {
    let first = || batches.iter().map(|batch| &batch.columns[table.by[0]].values);
    let keys =
        |batch: &ChangeBatch| table.by.iter().map(|column| batch.columns[*column].values.clone()).collect::<Vec<_>>();
    let types: Vec<_> = table.key_columns().map(|column| &column.kind.ty).collect();
    Ok(match types[..] {
        [Type::Int64] => link(first().flat_map(|all| all.as_primitive::<Int64Type>().values().iter().copied()), count),
        [Type::Int32] => link(first().flat_map(|all| all.as_primitive::<Int32Type>().values().iter().copied()), count),
        [Type::Text] => link(first().flat_map(|all| all.as_string::<i32>().iter()), count),
        // Arrow's row format tells 0.0 from -0.0, which the engines do not.
        _ if types.iter().any(|ty| ty.is_nested() || matches!(ty, Type::Float32 | Type::Float64)) => link(
            batches.iter().flat_map(|batch| fingerprint::of_rows(table.key_columns().zip(&keys(batch)), batch.len())),
            count,
        ),
        _ => {
            let converter = RowConverter::new(types.iter().map(|ty| SortField::new(ty.data_type())).collect())?;
            let rows: Vec<_> =
                batches.iter().map(|batch| converter.convert_columns(&keys(batch))).collect::<Result<_, _>>()?;
            link(rows.iter().flat_map(|rows| rows.iter().map(|row| row.data())), count)
        }
    })
}

/// Turns each update that changes the key into a delete and a create, which is how Debezium sends its own key's changes.
fn split_key_changes(table: &Table, batch: ChangeBatch) -> Result<ChangeBatch> {
    let keys = table.by.iter().map(|index| &batch.columns[*index]);
    let Some(keys) = keys.map(|column| Some((column.before.as_ref()?, &column.values))).collect::<Option<Vec<_>>>()
    else {
        return Ok(batch);
    };
    let comparators: Vec<_> = keys
        .iter()
        .map(|(before, after)| make_comparator(before, after, SortOptions::default()))
        .collect::<Result<_, _>>()?;
    let changes_key = |row: usize| {
        batch.ops()[row] == op::UPDATE
            && comparators.iter().any(|compare| compare(row, row).is_ne())
            && keys.iter().all(|(before, _)| before.is_valid(row))
    };
    if !(0..batch.len()).any(changes_key) {
        return Ok(batch);
    }
    let (mut rows, mut ops, mut is_old) = (Vec::new(), Vec::new(), Vec::new());
    for row in 0..batch.len() {
        let parts: &[u8] = if changes_key(row) { &[op::DELETE, op::CREATE] } else { &batch.ops()[row..=row] };
        rows.extend(parts.iter().map(|_| row as u32));
        is_old.extend(parts.iter().map(|op| parts.len() == 2 && *op == op::DELETE));
        ops.extend(parts);
    }
    let (mut split, is_old) = (batch.take(&rows)?, BooleanArray::from(is_old));
    split.set(Detail::Op, UInt8Array::from_iter_values(ops));
    for index in &table.by {
        let column = &mut split.columns[*index];
        column.values = zip(&is_old, column.before.as_ref().expect("every key column has one"), &column.values)?;
    }
    Ok(split)
}

pub fn land(landing: &mut Landing, table: &Table, mut batches: Vec<ChangeBatch>) -> Result<()> {
    let last_truncate =
        |(index, batch): (usize, &ChangeBatch)| Some((index, memchr::memrchr(op::TRUNCATE, batch.ops())?));
    if let Some((index, row)) = batches.iter().enumerate().rev().find_map(last_truncate) {
        landing.clear(&batches[index], row)?;
        landing.state.last_deleted = None;
        batches.drain(..index);
        batches[0] = batches[0].slice(row + 1, batches[0].len() - row - 1);
        batches.retain(|batch| !batch.is_empty());
    }
    if batches.is_empty() {
        return Ok(());
    }
    let batches = batches.into_iter().map(|batch| split_key_changes(table, batch)).collect::<Result<_>>()?;
    let mut events = Events::new(table, batches)?;
    patch::resolve(landing, table, &mut events)?;
    let origins: Origins = unchanged::resolve(landing, table, &events)?;

    let (rows, deletes) = events.last_of_each_key();
    let gather = |places: &[(usize, usize)]| -> Result<Vec<ArrayRef>> {
        (0..table.columns.len()).map(|column| origins.gather(&events, column, places)).collect()
    };
    let parts: Vec<Columns> = rows.chunks(PART_ROWS).map(gather).collect::<Result<_>>()?;
    landing.summary.unavailable += origins.unavailable(&events, &rows);
    if landing.is_empty {
        landing.engine.append(table, &parts)?;
        // An index is far quicker to make after its rows than with them.
        return landing.engine.index(table);
    }
    landing.engine.replace(table, &events.keys(table, &deletes)?, &parts)
}
