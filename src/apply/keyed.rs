//! Tables with a key: of all the changes to a key in a transaction, only the last is written.

use anyhow::Result;
use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, UInt8Array, make_comparator};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{FilterBuilder, SortOptions, interleave, kernels::zip::zip};
use arrow::datatypes::{Int32Type, Int64Type};
use hashbrown::HashMap;

use super::fingerprint::link;
use super::landing::Landing;
use super::unchanged;
use super::{fingerprint, patch};
use crate::change::{ChangeBatch, Column, Detail, op};
use crate::engine::{Columns, Table};
use crate::parallel;
use crate::value::Type;

/// A table's events in one transaction, numbered from 0 across its batches.
pub struct Events {
    pub batches: Vec<ChangeBatch>,
    starts: Vec<u32>,
    pub ops: Vec<u8>,
    /// For each event, the one before it that has the same key.
    pub previous: Vec<u32>,
}

impl Events {
    fn new(table: &Table, batches: Vec<ChangeBatch>) -> Events {
        let ops: Vec<u8> = batches.iter().map(ChangeBatch::ops).collect::<Vec<_>>().concat();
        let starts =
            batches.iter().scan(0, |next, batch| Some(std::mem::replace(next, *next + batch.len() as u32))).collect();
        let previous = link_keys(table, &batches, ops.len());
        Events { batches, starts, ops, previous }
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

    /// Whether each event is its key's last and leaves a row, and the last events that delete theirs.
    fn last_of_each_key(&self) -> (BooleanBuffer, Vec<u32>) {
        // One place more takes the mark of `NONE`, which saves a branch that cannot be predicted.
        let (count, mut is_last) = (self.ops.len(), vec![true; self.ops.len() + 1]);
        self.previous.iter().for_each(|event| is_last[count.min(*event as usize)] = false);
        let deletes = memchr::memchr_iter(op::DELETE, &self.ops).filter(|event| is_last[*event]);
        let leaves_row = BooleanBuffer::collect_bool(count, |event| is_last[event] & (self.ops[event] != op::DELETE));
        (leaves_row, deletes.map(|event| event as u32).collect())
    }

    /// The rows of the chosen events. Each batch is let go as its rows are taken, so that they reuse its memory.
    fn into_rows(self, chosen: &BooleanBuffer, mut resolved: HashMap<usize, ArrayRef>) -> Result<Vec<Columns>> {
        let part = |(batch, start): (ChangeBatch, u32)| {
            let filter = FilterBuilder::new(&chosen.slice(start as usize, batch.len()).into()).optimize().build();
            let column = |(index, column): (usize, &Column)| match resolved.get_mut(&index) {
                Some(rest) => {
                    let own = rest.slice(0, filter.count());
                    *rest = rest.slice(own.len(), rest.len() - own.len());
                    Ok(own)
                }
                None => Ok(filter.filter(&column.values)?),
            };
            batch.columns.iter().enumerate().map(column).collect()
        };
        self.batches.into_iter().zip(self.starts).map(part).collect()
    }

    pub fn number(&self, (batch, row): (usize, usize)) -> u32 {
        self.starts[batch] + row as u32
    }
}

fn link_keys(table: &Table, batches: &[ChangeBatch], count: usize) -> Vec<u32> {
    let first = || batches.iter().map(|batch| &batch.columns[table.by[0]].values);
    match table.key_columns().map(|column| &column.kind.ty).collect::<Vec<_>>()[..] {
        [Type::Int64] => {
            link_integers(first().flat_map(|all| all.as_primitive::<Int64Type>().values().iter().copied()), count)
        }
        [Type::Int32] => link_integers(
            first().flat_map(|all| all.as_primitive::<Int32Type>().values().iter().map(|key| i64::from(*key))),
            count,
        ),
        _ => {
            let of_batch = |batch: &ChangeBatch| {
                fingerprint::of_rows(
                    table.by.iter().map(|at| (&table.columns[*at], &batch.columns[*at].values)),
                    batch.len(),
                )
            };
            link(&parallel::map(batches, count, of_batch).concat())
        }
    }
}

/// Serial keys lie close together, and then each can have a place of its own, with no hashing.
fn link_integers(keys: impl Iterator<Item = i64> + Clone, count: usize) -> Vec<u32> {
    let (least, most) = keys.clone().fold((i64::MAX, i64::MIN), |(least, most), key| (least.min(key), most.max(key)));
    if most.abs_diff(least) > 16 * count as u64 {
        return link(&keys.map(|key| xxhash_rust::xxh3::xxh3_128(&key.to_le_bytes())).collect::<Vec<_>>());
    }
    // Numbers are counted from 1 here, so that the parts that no key touches are never mapped.
    let (mut latest, mut previous) = (vec![0_u32; most.abs_diff(least) as usize + 1], Vec::with_capacity(count));
    keys.for_each(|key| {
        previous.push(std::mem::replace(&mut latest[(key - least) as usize], previous.len() as u32 + 1).wrapping_sub(1))
    });
    previous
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
    let mut events = Events::new(table, batches);
    patch::resolve(landing, table, &mut events)?;
    let origins = unchanged::resolve(landing, table, &events)?;

    let (leaves_row, deletes) = events.last_of_each_key();
    let gone = events.keys(table, if landing.is_empty { &[] } else { &deletes })?;
    let resolved = origins.resolved_columns(&events, &leaves_row, &mut landing.summary.unavailable)?;
    let parts = events.into_rows(&leaves_row, resolved)?;
    if landing.is_empty {
        landing.engine.append(table, &parts)?;
        // An index is far quicker to make after its rows than with them.
        return landing.engine.index(table);
    }
    landing.engine.replace(table, &gone, &parts)
}
