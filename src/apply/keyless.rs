//! Tables with no key, which are multisets: an update or a delete removes exactly one row equal to its before image.

use anyhow::Result;
use arrow::array::{ArrayRef, AsArray, BooleanArray, new_null_array};
use arrow::compute::{FilterBuilder, interleave, kernels::zip::zip};

use super::fingerprint::{self, NONE};
use super::landing::Landing;
use super::seen::{self, Novelty};
use crate::change::{ChangeBatch, Column, op};
use crate::engine::{Columns, Table, row_count};
use crate::fault;

/// The events' two images. A delete's own is the row that it removes.
struct Images {
    own: Columns,
    before: Columns,
}

impl Images {
    fn new(batch: &ChangeBatch) -> Result<Images> {
        let or_nulls = |column: &Column| {
            column.before.clone().unwrap_or_else(|| new_null_array(column.values.data_type(), batch.len()))
        };
        let before: Columns = batch.columns.iter().map(or_nulls).collect();
        let own = |(column, before): (&Column, &ArrayRef)| match &column.unchanged {
            Some(flags) => Ok(zip(flags.as_boolean(), before, &column.values)?),
            None => Ok(column.values.clone()),
        };
        Ok(Images { own: batch.columns.iter().zip(&before).map(own).collect::<Result<_>>()?, before })
    }

    /// These images, where the before images are numbered on from the events' own.
    fn pick(&self, images: &[u32]) -> Result<Columns> {
        let rows = row_count(&self.own);
        let places: Vec<_> = images.iter().map(|image| (*image as usize / rows, *image as usize % rows)).collect();
        self.own.iter().zip(&self.before).map(|(own, before)| Ok(interleave(&[own, before], &places)?)).collect()
    }
}

/// The rows that there are, as a stack for each set of equal rows. A row is an image, or a stored row numbered on
/// from the images.
struct Multiset {
    /// For each row, the first that is equal to it.
    class: Vec<u32>,
    top: Vec<u32>,
    below: Vec<u32>,
    present: Vec<bool>,
}

impl Multiset {
    fn new(class: Vec<u32>) -> Multiset {
        let rows = class.len();
        Multiset { class, top: vec![NONE; rows], below: vec![NONE; rows], present: vec![false; rows] }
    }

    fn add(&mut self, row: usize) {
        self.below[row] = std::mem::replace(&mut self.top[self.class[row] as usize], row as u32);
        self.present[row] = true;
    }

    /// Removes one row equal to this one. Returns false if there is none.
    fn remove_equal(&mut self, row: usize) -> bool {
        let top = &mut self.top[self.class[row] as usize];
        let Some(present) = self.present.get_mut(*top as usize) else { return false };
        *top = self.below[*top as usize];
        std::mem::take(present)
    }
}

pub fn land(landing: &mut Landing, table: &Table, batch: ChangeBatch) -> Result<()> {
    let (rows, ops, images) = (batch.len(), batch.ops(), Images::new(&batch)?);
    let hashes_of = |columns: &Columns| fingerprint::of_rows(table.columns.iter().zip(columns), row_count(columns));
    let mut hashes = [hashes_of(&images.own), hashes_of(&images.before)].concat();
    let novelties = seen::judge(landing, &batch, &hashes[..rows], &hashes[rows..])?;

    // The image that an event removes.
    let removes = |row: usize| match ops[row] {
        op::DELETE => Some(row),
        op::UPDATE if batch.has_before(row) => Some(rows + row),
        _ => None,
    };
    let mut wanted: Vec<u32> =
        (0..rows).filter(|row| novelties[*row] != Novelty::Repeat).filter_map(removes).map(|at| at as u32).collect();
    let (only_adds, mut found) = (wanted.is_empty(), None);
    if !landing.is_empty && !only_adds {
        let mut distinct = hashbrown::HashSet::new();
        wanted.retain(|image| distinct.insert(hashes[*image as usize]));
        let wanted = images.pick(&wanted)?;
        let stored = landing.engine.fetch(table, &wanted)?;
        hashes.extend(hashes_of(&stored));
        found = Some((wanted, stored));
    }
    let mut multiset = Multiset::new(if only_adds { vec![0; hashes.len()] } else { fingerprint::first_equal(&hashes) });
    (2 * rows..hashes.len()).for_each(|stored| multiset.add(stored));

    let mut cleared_to = 0;
    for (row, novelty) in novelties.into_iter().enumerate() {
        if novelty == Novelty::Repeat {
            landing.summary.repeats += 1;
            continue;
        }
        if ops[row] == op::TRUNCATE || (novelty == Novelty::NewSnapshot && replaces_rows(landing, &batch, row)) {
            landing.clear(&batch, row)?;
            multiset.present[std::mem::replace(&mut cleared_to, row)..row].fill(false);
            found.take().inspect(|_| multiset.present[2 * rows..].fill(false));
        }
        landing.state.first_change = [landing.state.first_change, batch.time(row)].into_iter().flatten().min();
        let is_unsent = |(column, before): (&Column, &ArrayRef)| {
            column.is_unchanged(row) && before.logical_nulls().is_some_and(|nulls| nulls.is_null(row))
        };
        let problem = match (ops[row], removes(row)) {
            (op::TRUNCATE, _) => continue,
            (op::UPDATE, None) => "an update to {} has no before image",
            (op::REREAD | op::PATCH, _) => "a row of an incremental snapshot of {} may or may not be stored already",
            _ if batch.columns.iter().zip(&images.before).any(is_unsent) => {
                "an event for {} leaves out a value that has not changed"
            }
            (op::DELETE, Some(image)) if multiset.remove_equal(image) => continue,
            (op::DELETE, _) => "a delete from {} matches no row",
            (_, Some(image)) if !multiset.remove_equal(image) => "an update to {} matches no row",
            _ => {
                multiset.add(row);
                continue;
            }
        };
        landing.refuse(&batch, row, needs_key(table, problem))?;
    }

    let present = |columns: &Columns, flags: &[bool]| {
        let filter = FilterBuilder::new(&BooleanArray::from(flags.to_vec())).optimize().build();
        columns.iter().map(|values| filter.filter(values)).collect::<Result<Columns, _>>()
    };
    let mut parts = Vec::new();
    // Equal rows cannot be told apart, so all of them go, and those that should stay come back.
    if let Some((wanted, stored)) = found.filter(|_| multiset.present[2 * rows..].contains(&false)) {
        landing.engine.delete(table, &[wanted])?;
        parts.push(present(&stored, &multiset.present[2 * rows..])?);
    }
    parts.push(present(&images.own, &multiset.present[..rows])?);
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
