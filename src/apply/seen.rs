//! `_cdc_seen`: the events that each keyless table has had, so that it knows them when they come again.
//!
//! An event is known by its position, operation and images. Equal events in an unbroken run at one position are
//! separate rows, so what is kept is how many of them one run has held.

use anyhow::Result;
use hashbrown::HashMap;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::catalog::{Lane, cells_of, columns_of, own_table};
use super::landing::Landing;
use crate::change::{ChangeBatch, op};
use crate::engine::{Table, row_count};
use crate::value::{Type, Value};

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
    count: i64,
    run: i64,
    count_in_run: i64,
    stored_count: i64,
}

/// Tells each event's novelty, and records the new ones. `after` and `before` are the hashes of their images.
pub fn judge(landing: &mut Landing, batch: &ChangeBatch, after: &[u128], before: &[u128]) -> Result<Vec<Novelty>> {
    let (table, name) = (seen_table(), landing.state.name.clone());
    let seeds: Vec<u64> = landing.sources.iter().map(|source| xxh3_64(source.as_bytes())).collect();
    let mut index_of: HashMap<(&str, i64), u32> = HashMap::with_capacity(batch.len());
    let mut ids: Vec<(&str, i64)> = Vec::with_capacity(batch.len());
    let mut intern = |id| {
        *index_of.entry(id).or_insert_with(|| {
            ids.push(id);
            ids.len() as u32 - 1
        })
    };
    // For each event with a position: its own tally, and that of its snapshot.
    let identify = |row: usize| {
        let (position, op, seed) = (batch.position(row)?, batch.ops()[row], seeds[batch.source(row)]);
        // A snapshot spreads equal rows over partitions, and is never sent again at the same position.
        let partition =
            batch.partition(row).filter(|_| op == op::READ).map_or(0, |partition| partition as u32 as u128 + 1);
        let parts = [after[row], before[row], partition << 8 | u128::from(op)].map(u128::to_le_bytes);
        Some((
            intern((position, xxh3_64_with_seed(parts.as_flattened(), seed) as i64)),
            (op == op::READ).then(|| intern((position, seed as i64))),
        ))
    };
    let events: Vec<Option<(u32, Option<u32>)>> = (0..batch.len()).map(identify).collect();
    let mut tallies = vec![Tally::default(); ids.len()];
    let key = |at: usize| [Value::text(&name), Value::text(ids[at].0), Value::Int(ids[at].1)];
    if landing.state.runs > 0 && !ids.is_empty() && landing.catalog.has(NAME) {
        let stored = landing.engine.fetch(&table, &columns_of(&table, (0..ids.len()).map(key)))?;
        let cells = cells_of(&table, &stored);
        for row in 0..row_count(&stored) {
            let [event, count, run, count_in_run] =
                [2, 3, 4, 5].map(|column| cells[column].get(row).as_int().unwrap_or(0));
            if let Some(index) = index_of.get(&(cells[1].get(row).as_str().unwrap_or_default(), event)) {
                tallies[*index as usize] = Tally { count, run, count_in_run, stored_count: count };
            }
        }
    }

    let mut novelties = Vec::with_capacity(batch.len());
    for (row, event) in events.into_iter().enumerate() {
        let Some((own, snapshot)) = event else {
            novelties.push(Novelty::New);
            continue;
        };
        let (run, tally) = (run_of(landing, batch, row), &mut tallies[own as usize]);
        tally.count_in_run = if std::mem::replace(&mut tally.run, run) == run { tally.count_in_run + 1 } else { 1 };
        let is_new = tally.count_in_run > tally.count;
        tally.count = tally.count.max(tally.count_in_run);
        let starts_snapshot =
            snapshot.is_some_and(|snapshot| std::mem::replace(&mut tallies[snapshot as usize].count, 1) == 0);
        novelties.push(if starts_snapshot {
            Novelty::NewSnapshot
        } else if is_new {
            Novelty::New
        } else {
            Novelty::Repeat
        });
    }

    // How far a run has got matters only while it is open.
    let has_changed = |tally: &Tally| {
        tally.count > tally.stored_count || landing.state.lanes.iter().any(|lane| lane.run == tally.run)
    };
    let rows = |known: bool| {
        let changed =
            (0..ids.len()).filter(|at| (tallies[*at].stored_count > 0) == known && has_changed(&tallies[*at]));
        let row = |at: usize| {
            let ((position, event), tally) = (ids[at], tallies[at]);
            let [a, b, c, d] = [event, tally.count, tally.run, tally.count_in_run].map(Value::Int);
            [Value::text(name.as_str()), Value::text(position), a, b, c, d]
        };
        [columns_of(&table, changed.map(row))]
    };
    let (new, known) = (rows(false), rows(true));
    if !ids.is_empty() {
        landing.catalog.ensure(landing.engine, &table)?;
        if row_count(&known[0]) > 0 {
            landing.engine.replace(&table, &columns_of::<3>(&table, []), &known)?;
        }
        landing.engine.append(&table, &new)?;
    }
    Ok(novelties)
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
