//! Values that the source did not send because they had not changed, and where each is taken from.
//!
//! An update takes them from the row that it replaces. A key change is a delete and then a create at one position,
//! and the create takes them from the row just deleted. What it took is recorded, because by the time it is
//! delivered again another row may have that key.

use anyhow::Result;
use arrow::array::{Array, ArrayRef, new_null_array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::interleave;
use hashbrown::HashMap;

use super::fingerprint::NONE;
use super::keyed::Events;
use super::landing::Landing;
use super::{fingerprint, moves};
use crate::change::op;
use crate::engine::{Columns, Table, row_count};
use crate::fault;
use crate::value::Type;

/// A row that a value can come from.
#[derive(Clone, Copy, PartialEq)]
pub enum Donor {
    Event(u32),
    /// The stored row with the key of this event.
    Stored(u32),
    /// A row of the records that were looked up.
    Recorded(u32),
    Nobody,
}

/// The row that the event's key has just before the event.
pub fn row_before(landing: &Landing, events: &Events, event: u32) -> Donor {
    match events.previous[event as usize] {
        NONE if landing.is_empty => Donor::Nobody,
        NONE => Donor::Stored(event),
        previous if events.ops[previous as usize] == op::DELETE => Donor::Nobody,
        previous => Donor::Event(previous),
    }
}

/// Stored rows, by the event that has their key.
#[derive(Default)]
pub struct StoredRows {
    pub columns: Columns,
    pub row_of: HashMap<u32, usize>,
}

impl StoredRows {
    pub fn fetch(
        landing: &mut Landing,
        table: &Table,
        events: &Events,
        donors: impl Iterator<Item = Donor>,
    ) -> Result<StoredRows> {
        let mut wanted: Vec<u32> =
            donors.filter_map(|donor| if let Donor::Stored(event) = donor { Some(event) } else { None }).collect();
        wanted.sort_unstable();
        wanted.dedup();
        if wanted.is_empty() {
            return Ok(StoredRows { columns: null_rows(table, 0), row_of: HashMap::new() });
        }
        let keys = events.keys(table, &wanted)?;
        let columns = landing.engine.fetch(table, &keys)?;
        let found: HashMap<u128, usize> = key_hashes(table, &table.keys_of(&columns)).into_iter().zip(0..).collect();
        let row_of = wanted
            .into_iter()
            .zip(key_hashes(table, &keys))
            .filter_map(|(event, key)| Some((event, *found.get(&key)?)))
            .collect();
        Ok(StoredRows { columns, row_of })
    }
}

fn key_hashes(table: &Table, keys: &Columns) -> Vec<u128> {
    fingerprint::of_rows(table.key_columns().zip(keys), row_count(keys))
}

fn null_rows(table: &Table, rows: usize) -> Columns {
    table.columns.iter().map(|column| new_null_array(&column.kind.ty.data_type(), rows)).collect()
}

/// Where the values of the events really are.
#[derive(Default)]
pub struct Origins {
    /// For a column that has unchanged values, the donor that holds each event's value itself.
    by_column: HashMap<usize, Vec<Donor>>,
    stored: StoredRows,
    recorded: Columns,
    nulls: Columns,
}

impl Origins {
    fn origin(&self, column: usize, donor: Donor) -> Donor {
        match (donor, self.by_column.get(&column)) {
            (Donor::Event(event), Some(origins)) => origins[event as usize],
            (Donor::Stored(event), _) if !self.stored.row_of.contains_key(&event) => Donor::Nobody,
            _ => donor,
        }
    }

    fn values(&self, events: &Events, column: usize, donors: impl Iterator<Item = Donor>) -> Result<ArrayRef> {
        let (mut arrays, others) = (events.column(column), events.batches.len());
        arrays.extend(
            [&self.stored.columns, &self.recorded, &self.nulls].map(|rows| rows[column].as_ref() as &dyn Array),
        );
        let place = |donor| match self.origin(column, donor) {
            Donor::Event(event) => events.locate(event),
            Donor::Stored(event) => (others, self.stored.row_of[&event]),
            Donor::Recorded(row) => (others + 1, row as usize),
            Donor::Nobody => (others + 2, 0),
        };
        Ok(interleave(&arrays, &donors.map(place).collect::<Vec<_>>())?)
    }

    /// The chosen events' values in the columns that have unchanged ones. Counts those with nowhere to come from.
    pub fn resolved_columns(
        &self,
        events: &Events,
        chosen: &BooleanBuffer,
        unavailable: &mut u64,
    ) -> Result<HashMap<usize, ArrayRef>> {
        let resolve = |(column, origins): (&usize, &Vec<Donor>)| {
            *unavailable += chosen.set_indices().filter(|event| origins[*event] == Donor::Nobody).count() as u64;
            Ok((*column, self.values(events, *column, chosen.set_indices().map(|event| Donor::Event(event as u32)))?))
        };
        self.by_column.iter().map(resolve).collect()
    }
}

/// Only values of these types are ever too large to send again.
fn may_be_large(ty: &Type) -> bool {
    ty.is_nested() || matches!(ty, Type::Text | Type::Json | Type::Bytes | Type::Numeric | Type::Null)
}

/// The names under which the events of key changes are recorded.
fn record_ids(table: &Table, events: &Events, which: &[u32], sort: &str) -> Result<Vec<String>> {
    let keys = key_hashes(table, &events.keys(table, which)?);
    let id = |(event, key): (&u32, u128)| {
        let (batch, row) = events.at(*event);
        format!("{sort} {} {key:032x}", batch.position(row).unwrap_or_default())
    };
    Ok(which.iter().zip(keys).map(id).collect())
}

pub fn resolve(landing: &mut Landing, table: &Table, events: &Events) -> Result<Origins> {
    let is_marked = |column: &usize| events.batches.iter().any(|batch| batch.columns[*column].unchanged.is_some());
    let marked: Vec<usize> = (0..table.columns.len()).filter(is_marked).collect();
    let last = events.ops.len() as u32 - 1;
    // The create that goes with it may be the first event of the next transaction.
    let keeps_last = events.ops[last as usize] == op::DELETE
        && table
            .columns
            .iter()
            .enumerate()
            .any(|(index, column)| !table.by.contains(&index) && may_be_large(&column.kind.ty));
    let carried = landing.state.last_deleted.take();
    if marked.is_empty() && !keeps_last {
        return Ok(Origins::default());
    }
    let position = |event: u32| {
        let (batch, row) = events.at(event);
        batch.position(row)
    };
    let mut lacking: Vec<u32> = Vec::new();
    for (index, batch) in events.batches.iter().enumerate().filter(|_| !marked.is_empty()) {
        let lacks = |row: &usize| {
            batch.ops()[*row] != op::DELETE && marked.iter().any(|column| batch.columns[*column].is_unchanged(*row))
        };
        lacking.extend((0..batch.len()).filter(lacks).map(|row| events.number((index, row))));
    }
    let creates: Vec<u32> = lacking.iter().copied().filter(|event| events.ops[*event as usize] == op::CREATE).collect();
    let at_creates: hashbrown::HashSet<_> = creates.iter().map(|event| position(*event)).collect();
    let matters = |event: &u32| {
        events.ops[*event as usize] == op::DELETE
            && ((keeps_last && *event == last) || at_creates.contains(&position(*event)))
    };
    let deletes: Vec<u32> = (if creates.is_empty() { last } else { 0 }..=last).filter(matters).collect();
    let (create_ids, delete_ids) =
        (record_ids(table, events, &creates, moves::CREATED)?, record_ids(table, events, &deletes, moves::DELETED)?);

    let carried = carried.filter(|(at, _)| creates.first() == Some(&0) && at.as_deref() == position(0));
    let positioned = creates
        .iter()
        .zip(&create_ids)
        .chain(deletes.iter().zip(&delete_ids))
        .filter(|(event, _)| position(**event).is_some());
    let wanted = positioned.map(|(_, id)| id.as_str()).chain(carried.as_ref().map(|(_, id)| id.as_str()));
    let (recorded_ids, recorded) = moves::recall(landing, table, wanted.collect())?;
    let mut known: HashMap<&str, Donor> =
        recorded_ids.iter().map(String::as_str).zip((0..).map(Donor::Recorded)).collect();
    let carried = carried.map(|(_, id)| known.get(id.as_str()).copied().unwrap_or(Donor::Nobody));

    // With no position, nothing says that an event is one that came before.
    let mut to_record: Vec<(&str, Donor)> = Vec::new();
    let mut deleted: HashMap<u32, Donor> = HashMap::new();
    for (event, id) in deletes.iter().zip(&delete_ids) {
        let donor = row_before(landing, events, *event);
        let donor = if position(*event).is_some() { *known.entry(id).or_insert(donor) } else { donor };
        deleted.insert(*event, donor);
        if keeps_last && *event == last {
            landing.state.last_deleted = Some((position(last).map(str::to_owned), id.clone()));
            to_record.extend((!matches!(donor, Donor::Recorded(_))).then_some((id.as_str(), donor)));
        }
    }
    let mut donors: HashMap<u32, Donor> =
        lacking.iter().map(|event| (*event, row_before(landing, events, *event))).collect();
    for (event, id) in creates.iter().zip(&create_ids) {
        let just_deleted = match event.checked_sub(1) {
            Some(before) => deleted.get(&before).copied().filter(|_| position(before) == position(*event)),
            None => carried,
        };
        match (known.get(id.as_str()).copied(), just_deleted) {
            (Some(donor), _) => drop(donors.insert(*event, donor)),
            (None, Some(donor)) => {
                donors.insert(*event, donor);
                if position(*event).is_some() {
                    known.insert(id, donor);
                    to_record.push((id, donor));
                }
            }
            (None, None) if landing.is_partitioned => return Err(apart(landing, events, *event)),
            (None, None) => {}
        }
    }

    let stored = StoredRows::fetch(
        landing,
        table,
        events,
        donors.values().copied().chain(to_record.iter().map(|(_, donor)| *donor)),
    )?;
    let mut origins = Origins { by_column: HashMap::new(), stored, recorded, nulls: null_rows(table, 1) };
    for column in marked {
        let mut own: Vec<Donor> = (0..=last).map(Donor::Event).collect();
        for event in &lacking {
            let (batch, row) = events.at(*event);
            if batch.columns[column].is_unchanged(row) {
                own[*event as usize] = match donors[event] {
                    Donor::Event(earlier) => own[earlier as usize],
                    other => origins.origin(column, other),
                };
            }
        }
        origins.by_column.insert(column, own);
    }
    // A delete that found no row has nothing to hand on, and must not replace the record of one that did.
    let found_row = |donor: Donor| origins.origin(table.by[0], donor) != Donor::Nobody;
    to_record.retain(|(id, donor)| id.starts_with(moves::CREATED) || found_row(*donor) || position(last).is_none());
    let rows = (0..table.columns.len())
        .map(|column| origins.values(events, column, to_record.iter().map(|(_, donor)| *donor)));
    moves::record(
        landing,
        table,
        &to_record.iter().map(|(id, _)| *id).collect::<Vec<_>>(),
        &rows.collect::<Result<_>>()?,
    )?;
    Ok(origins)
}

fn apart(landing: &Landing, events: &Events, event: u32) -> anyhow::Error {
    let (batch, row) = events.at(event);
    let error = fault!(
        Input, "a key change in {:?} leaves values unsent, and the row that has them may be on another partition", landing.state.name;
        "set REPLICA IDENTITY FULL on the source table, so that they are always sent; then {}", super::landing::ONE_PARTITION
    );
    error.context(batch.place(row).to_string())
}
