//! Tables with no key, which are multisets: an update or a delete removes exactly one row equal to its before image.

use anyhow::Result;
use arrow::array::{ArrayRef, AsArray, UInt32Array, new_null_array};
use arrow::compute::{interleave, kernels::zip::zip, take};
use hashbrown::HashMap;

use super::fingerprint;
use super::landing::Landing;
use super::seen::{self, Novelty};
use crate::change::{ChangeBatch, op};
use crate::engine::{Columns, Table, row_count};
use crate::fault;

/// The rows that equal one image.
#[derive(Default)]
struct Equal {
    /// Among the stored rows that were fetched.
    stored: Vec<u32>,
    /// Among the events.
    added: Vec<u32>,
}

pub fn land(landing: &mut Landing, table: &Table, batch: ChangeBatch) -> Result<()> {
    let (rows, ops) = (batch.len(), batch.ops());
    let or_nulls = |column: &crate::change::Column| {
        column.before.clone().unwrap_or_else(|| new_null_array(column.values.data_type(), rows))
    };
    let before: Columns = batch.columns.iter().map(or_nulls).collect();
    let own = |(column, before): (&crate::change::Column, &ArrayRef)| match &column.unchanged {
        Some(flags) => Ok(zip(flags.as_boolean(), before, &column.values)?),
        None => Ok(column.values.clone()),
    };
    let own: Columns = batch.columns.iter().zip(&before).map(own).collect::<Result<_>>()?;
    let hashes = |columns: &Columns| fingerprint::of_rows(table.columns.iter().zip(columns), row_count(columns));
    let (own_hashes, before_hashes) = (hashes(&own), hashes(&before));
    let novelties = seen::judge(landing, &batch, &own_hashes, &before_hashes)?;

    // The hash of the row that an event removes, and where that row is among `[own, before]`.
    let removes = |row: usize| match ops[row] {
        op::DELETE => Some((own_hashes[row], (0, row))),
        op::UPDATE if batch.has_before(row) => Some((before_hashes[row], (1, row))),
        _ => None,
    };
    let mut equals: HashMap<u128, Equal> = HashMap::new();
    let mut images = Vec::new();
    for (hash, place) in (0..rows).filter(|row| novelties[*row] != Novelty::Repeat).filter_map(removes) {
        images.extend(equals.insert(hash, Equal::default()).is_none().then_some(place));
    }
    let mut found: Option<(Columns, Columns)> = None;
    if !landing.is_empty && !images.is_empty() {
        let images: Columns = own
            .iter()
            .zip(&before)
            .map(|(own, before)| interleave(&[own, before], &images))
            .collect::<Result<_, _>>()?;
        let stored = landing.engine.fetch(table, &images)?;
        hashes(&stored).into_iter().zip(0..).for_each(|(hash, row)| equals.entry(hash).or_default().stored.push(row));
        found = Some((images, stored));
    }

    let (mut is_added, mut removed_stored, mut first_kept) = (vec![false; rows], false, 0);
    for row in 0..rows {
        if novelties[row] == Novelty::Repeat {
            landing.summary.repeats += 1;
            continue;
        }
        if ops[row] == op::TRUNCATE || (novelties[row] == Novelty::NewSnapshot && replaces_rows(landing, &batch, row)) {
            landing.clear(&batch, row)?;
            (found, first_kept) = (None, row);
        }
        landing.state.first_change = [landing.state.first_change, batch.time(row)].into_iter().flatten().min();
        let unsent = || {
            batch.columns.iter().zip(&before).any(|(column, before)| {
                column.is_unchanged(row) && before.logical_nulls().is_some_and(|n| n.is_null(row))
            })
        };
        let problem = match (ops[row], removes(row)) {
            (op::TRUNCATE, _) => continue,
            (op::UPDATE, None) => Some("an update to {} has no before image"),
            (op::REREAD | op::PATCH, _) => {
                Some("a row of an incremental snapshot of {} may or may not be stored already")
            }
            _ if unsent() => Some("an event for {} leaves out a value that has not changed"),
            (_, Some((hash, _))) => {
                let equal = equals.get_mut(&hash).expect("every image was entered");
                match equal.added.pop().filter(|added| *added as usize >= first_kept) {
                    Some(added) => is_added[added as usize] = false,
                    None if found.is_some() && equal.stored.pop().is_some() => removed_stored = true,
                    None => {
                        let problem = if ops[row] == op::DELETE {
                            "a delete from {} matches no row"
                        } else {
                            "an update to {} matches no row"
                        };
                        landing.refuse(&batch, row, needs_key(table, problem))?;
                        continue;
                    }
                }
                None
            }
            _ => None,
        };
        match problem {
            Some(problem) => landing.refuse(&batch, row, needs_key(table, problem))?,
            None if ops[row] == op::DELETE => {}
            None => {
                is_added[row] = true;
                if let Some(equal) = equals.get_mut(&own_hashes[row]) {
                    equal.added.push(row as u32);
                }
            }
        }
    }

    let pick = |columns: &Columns, rows: UInt32Array| {
        columns.iter().map(|values| take(values, &rows, None)).collect::<Result<Columns, _>>()
    };
    let mut parts = Vec::new();
    // Equal rows cannot be told apart, so all of them go, and those that should stay come back.
    if let Some((images, stored)) = found.filter(|_| removed_stored) {
        landing.engine.delete(table, &[images])?;
        parts.push(pick(&stored, equals.values().flat_map(|equal| equal.stored.iter().copied()).collect())?);
    }
    let added: Vec<u32> = (first_kept..rows).filter(|row| is_added[*row]).map(|row| row as u32).collect();
    parts.push(if added.len() == rows { own } else { pick(&own, added.into())? });
    landing.engine.append(table, &parts)
}

/// Whether a snapshot that starts at `row` takes the place of rows that came before it.
fn replaces_rows(landing: &mut Landing, batch: &ChangeBatch, row: usize) -> bool {
    let is_first = landing.state.snapshots.insert(landing.sources[batch.source(row)].clone());
    let nothing_came_before = landing.state.first_change.is_none() && landing.is_empty && row == 0;
    // Another shard's rows stay, and so do rows that another partition brought first but that the source wrote later.
    let came_later =
        landing.state.first_change.is_none_or(|first| batch.time(row).is_some_and(|snapshot| snapshot <= first));
    !(nothing_came_before || (is_first && (landing.is_merged || (landing.is_partitioned && came_later))))
}

fn needs_key(table: &Table, problem: &str) -> anyhow::Error {
    let names = || table.columns.iter().map(|column| column.name.as_str());
    let ends_with = |ending: &str| names().find(|name| name.to_ascii_lowercase().ends_with(ending));
    let likely = names()
        .find(|name| name.eq_ignore_ascii_case("id"))
        .or(ends_with("_id"))
        .or(ends_with("id"))
        .or(names().next());
    fault!(
        Event, "{}, and the table has no key", problem.replace("{}", &format!("{:?}", table.name));
        "name its primary key, such as --key {}={}", table.name, likely.unwrap_or("id")
    )
}
