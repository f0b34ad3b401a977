//! `_cdc_seen`: the events that each keyless table has had, so that it knows them when they come again.
//!
//! An event is known by its position, operation and images. Equal events in an unbroken run at one position are
//! separate rows, so what is kept is how many of them one run has held.

use std::sync::Arc;

use anyhow::Result;
use arrow::array::{ArrayRef, Int64Array, StringArray};
use hashbrown::HashMap;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::catalog::{Lane, cells_of, own_table};
use super::fingerprint;
use super::landing::Landing;
use crate::change::{ChangeBatch, op};
use crate::engine::{Columns, Table, row_count};
use crate::value::Type;

pub const NAME: &str = "_cdc_seen";

fn seen_table() -> Table {
    let numbers = ["event", "count", "run", "count_in_run"].map(|name| (name, Type::Int64));
    own_table(NAME, &[&[("table_name", Type::Text), ("position", Type::Text)][..], &numbers].concat(), 3)
}

#[derive(Clone, Copy, PartialEq)]
pub enum Novelty {
    Repeat,
    New,
    /// The first row of a snapshot at a position that has not been seen.
    NewSnapshot,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    count: u32,
    run: i64,
    count_in_run: u32,
    stored_count: u32,
}

/// What the events are counted under: first each event, and then each snapshot that they are of.
struct Entries<'a> {
    batch: &'a ChangeBatch,
    /// The hash of the position, and the hash of the rest.
    ids: Vec<u128>,
    /// The row at which each snapshot's entry applies.
    snapshot_rows: Vec<usize>,
}

fn id_of(position: &str, event: u64) -> u128 {
    // Both halves must look random, as each is used alone to spread the entries.
    u128::from(xxh3_64_with_seed(position.as_bytes(), event)) << 64 | u128::from(event)
}

impl<'a> Entries<'a> {
    fn new(batch: &'a ChangeBatch, sources: &[String], after: &[u128], before: &[u128]) -> Entries<'a> {
        let (seeds, ops): (Vec<u64>, _) =
            (sources.iter().map(|source| xxh3_64(source.as_bytes())).collect(), batch.ops());
        let id = |row: usize, event| id_of(batch.position(row).unwrap_or_default(), event);
        let of_event = |row: usize| {
            // A snapshot spreads equal rows over partitions, and is never sent again at the same position.
            let partition =
                if ops[row] == op::READ { batch.partition(row).map_or(0, |n| n as u32 as u128 + 1) } else { 0 };
            let parts = [after[row], before[row], partition << 8 | u128::from(ops[row])].map(u128::to_le_bytes);
            id(row, xxh3_64_with_seed(parts.as_flattened(), seeds[batch.source(row)]))
        };
        let mut snapshot_rows: Vec<usize> = memchr::memchr_iter(op::READ, ops).collect();
        snapshot_rows.dedup_by_key(|row| (batch.position(*row), batch.source(*row)));
        let of_snapshots = snapshot_rows.iter().map(|row| id(*row, seeds[batch.source(*row)]));
        Entries { batch, ids: (0..batch.len()).map(of_event).chain(of_snapshots).collect(), snapshot_rows }
    }

    fn position(&self, entry: usize) -> Option<&'a str> {
        self.batch.position(entry.checked_sub(self.batch.len()).map_or(entry, |snapshot| self.snapshot_rows[snapshot]))
    }

    /// The key columns of these entries.
    fn keys(&self, table: &str, entries: &[usize]) -> Columns {
        let positions = StringArray::from_iter_values(entries.iter().filter_map(|entry| self.position(*entry)));
        let events = Int64Array::from_iter_values(entries.iter().map(|entry| self.ids[*entry] as i64));
        vec![Arc::new(StringArray::new_repeated(table, entries.len())), Arc::new(positions), Arc::new(events)]
    }
}

/// Tells each event's novelty, and records the new ones. `after` and `before` are the hashes of their images.
pub fn judge(landing: &mut Landing, batch: &ChangeBatch, after: &[u128], before: &[u128]) -> Result<Vec<Novelty>> {
    if (0..batch.len()).all(|row| batch.position(row).is_none()) {
        return Ok(vec![Novelty::New; batch.len()]);
    }
    let (table, entries) = (seen_table(), Entries::new(batch, &landing.sources, after, before));
    let first = fingerprint::first_equal(&entries.ids);
    let distinct: Vec<usize> =
        (0..first.len()).filter(|at| first[*at] as usize == *at && entries.position(*at).is_some()).collect();
    let mut tallies = vec![Tally::default(); first.len()];
    if landing.state.runs > 0 && landing.catalog.has(NAME) {
        let stored = landing.engine.fetch(&table, &entries.keys(&landing.state.name, &distinct))?;
        let cells = cells_of(&table, &stored);
        let tally = |row: usize| {
            let [event, count, run, count_in_run] =
                [2, 3, 4, 5].map(|column| cells[column].get(row).as_int().unwrap_or(0));
            let (count, count_in_run) = (count as u32, count_in_run as u32);
            (
                id_of(cells[1].get(row).as_str().unwrap_or_default(), event as u64),
                Tally { count, run, count_in_run, stored_count: count },
            )
        };
        let stored: HashMap<u128, Tally> = (0..row_count(&stored)).map(tally).collect();
        distinct.iter().for_each(|at| tallies[*at] = stored.get(&entries.ids[*at]).copied().unwrap_or_default());
    }

    let mut novelties = vec![Novelty::New; batch.len()];
    for row in (0..batch.len()).filter(|row| batch.position(*row).is_some()) {
        let (run, tally) = (run_of(landing, batch, row), &mut tallies[first[row] as usize]);
        tally.count_in_run = if std::mem::replace(&mut tally.run, run) == run { tally.count_in_run + 1 } else { 1 };
        if tally.count_in_run <= tally.count {
            novelties[row] = Novelty::Repeat;
        }
        tally.count = tally.count.max(tally.count_in_run);
    }
    for (row, entry) in
        entries.snapshot_rows.iter().zip(&first[batch.len()..]).filter(|(row, _)| batch.position(**row).is_some())
    {
        if std::mem::replace(&mut tallies[*entry as usize].count, 1) == 0 {
            novelties[*row] = Novelty::NewSnapshot;
        }
    }

    // How far a run has got matters only while it is open.
    let has_changed = |tally: &Tally| {
        tally.count > tally.stored_count || landing.state.lanes.iter().any(|lane| lane.run == tally.run)
    };
    let (known, new): (Vec<usize>, _) =
        distinct.into_iter().filter(|at| has_changed(&tallies[*at])).partition(|at| tallies[*at].stored_count > 0);
    let rows = |chosen: &[usize]| {
        let numbers: [fn(&Tally) -> i64; 3] =
            [|tally| tally.count.into(), |tally| tally.run, |tally| tally.count_in_run.into()];
        let numbers = numbers
            .map(|of| Arc::new(Int64Array::from_iter_values(chosen.iter().map(|at| of(&tallies[*at])))) as ArrayRef);
        [[entries.keys(&landing.state.name, chosen), numbers.into()].concat()]
    };
    let (known, new) = (rows(&known), rows(&new));
    landing.catalog.ensure(landing.engine, &table)?;
    if row_count(&known[0]) > 0 {
        landing.engine.replace(&table, &entries.keys("", &[]), &known)?;
    }
    landing.engine.append(&table, &new).map(|()| novelties)
}

/// The number of the run that the event is in.
fn run_of(landing: &mut Landing, batch: &ChangeBatch, row: usize) -> i64 {
    let (state, source, partition) = (&mut landing.state, &landing.sources[batch.source(row)], batch.partition(row));
    let at = state.lanes.iter().position(|lane| lane.partition == partition && lane.source == *source).unwrap_or_else(
        || {
            state.lanes.push(Lane { source: source.clone(), partition, ..Lane::default() });
            state.lanes.len() - 1
        },
    );
    let lane = &mut state.lanes[at];
    // Partitions and merged shards interleave by chance, so there only the lane's own events can break its run.
    let input_run = (partition.is_none() && !landing.is_merged).then(|| batch.runs()[row]);
    if lane.position.as_deref() != batch.position(row) || lane.input_run.is_some_and(|own| Some(own) != input_run) {
        state.runs += 1;
        lane.run = state.runs;
        batch.position(row).unwrap_or_default().clone_into(lane.position.get_or_insert_default());
    }
    (lane.input_run, lane.resumable) = (input_run, batch.table.feed.is_some());
    lane.run
}
