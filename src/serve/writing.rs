//! The thread that holds a database: it merges the journal, and commits what could not go by it.

use std::sync::PoisonError;

use anyhow::Result;

use super::http::Refusal;
use super::store::{Backlog, Job, Store, Work};
use crate::apply::{Applier, Writer};
use crate::change::{Changes, Source};
use crate::fault;

pub fn run(store: &Store, mut writer: Writer) -> Result<()> {
    while let Some(work) = store.next_work() {
        let merged = land(store, &mut writer.applier, &work);
        store.finish_work(work, merged);
    }
    let released = store.release();
    writer.close()?.report(&store.location.shown);
    released
}

/// Answers every job, and returns whether the backlog was merged. All share one commit unless that fails.
fn land(store: &Store, applier: &mut Applier, Work { backlog, jobs }: &Work) -> Result<(), Refusal> {
    let together = commit(store, applier, backlog, jobs);
    let has_backlog = !backlog.changes.is_empty();
    if together.is_ok() || jobs.len() + usize::from(has_backlog) == 1 {
        jobs.iter().for_each(|job| job.answer(together.clone()));
        return if has_backlog { together } else { Ok(()) };
    }
    let merged = if has_backlog { commit(store, applier, backlog, &[]) } else { Ok(()) };
    for job in jobs.chunks(1) {
        let in_the_way = merged.clone().map_err(|refusal| refusal.with_status(503));
        job[0].answer(in_the_way.and_then(|()| commit(store, applier, &Backlog::default(), job)));
    }
    merged
}

fn commit(store: &Store, applier: &mut Applier, backlog: &Backlog, jobs: &[Job]) -> Result<(), Refusal> {
    let mut changes = Changes::default();
    jobs.iter().for_each(|job| changes.append(job.submission.changes.clone()));
    check_sources(applier, &changes)?;
    changes.batches.splice(..0, backlog.changes.batches.iter().cloned());
    let is_merge = !backlog.changes.is_empty();
    if is_merge {
        crate::failpoint("before-merge")?;
    }
    if jobs.iter().any(|job| job.submission.is_new_sender) {
        applier.end_inherited_runs();
    }
    for (key, value) in jobs.iter().filter_map(|job| job.submission.note.clone()) {
        applier.note(&key, value);
    }
    let summary = applier.merge(changes, backlog.last_id)?;
    store.outline.write().unwrap_or_else(PoisonError::into_inner).follow(applier, &summary);
    if is_merge {
        crate::failpoint("after-merge")?;
    }
    Ok(())
}

/// A dataset takes one source table, however many requests and restarts lie between the first and a second.
fn check_sources(applier: &Applier, changes: &Changes) -> Result<()> {
    let mut new: hashbrown::HashMap<&str, &Source> = hashbrown::HashMap::new();
    for batch in &changes.batches {
        let table = &batch.table;
        if !table.renamed || table.merged || table.source.is_unnamed() {
            continue;
        }
        let stored =
            applier.stored().tables.get(&table.name.to_ascii_lowercase()).map_or(&[][..], |state| &state.sources);
        let first = stored.first().unwrap_or_else(|| *new.entry(&table.name).or_insert(&table.source));
        if !first.is(&table.source) && !stored.iter().any(|known| known.is(&table.source)) {
            return Err(fault!(
                Input, "{:?} takes the events of {first}, and this one is from a second table, {}", table.name, table.source;
                "post to /v1/cdc, which gives each source table its own"
            ));
        }
    }
    Ok(())
}
