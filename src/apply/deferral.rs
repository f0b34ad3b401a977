//! Which changes may be acknowledged before they are landed: only those that cannot fail, whatever the tables hold.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use arrow::array::{Array, AsArray};

use super::catalog::{Lane, Stored, TableState};
use super::{Applier, Summary, evolve};
use crate::change::{ChangeBatch, Changes, Detail, Key, REJECTS_TABLE, op, position_of};
use crate::config::Rules;
use crate::value::Type;
use crate::{decode, report};

/// A copy of the bookkeeping, for threads that cannot wait for the applier.
#[derive(Default)]
pub struct Outline {
    pub stored: Stored,
    rules: Arc<Rules>,
    /// Tables, in lower case, that a user has given a constraint, an index or a view, which may refuse a row.
    constrained: BTreeSet<String>,
    open_lanes: Vec<Lane>,
    views: super::Views,
}

impl Outline {
    /// Changes are deferred on DuckDB alone, so only there are constraints looked for.
    pub fn of(applier: &mut Applier, is_duckdb: bool) -> Result<Outline> {
        let mut constrained: BTreeSet<_> = applier.views.inputs().collect();
        if is_duckdb {
            let sql = "SELECT table_name FROM duckdb_constraints() UNION SELECT table_name FROM duckdb_indexes()";
            let names = applier.engine.read(sql, &[Type::Text])?;
            constrained.extend(names[0].as_string::<i32>().iter().flatten().map(str::to_ascii_lowercase));
        }
        let (stored, rules) = (applier.stored().clone(), applier.settings.rules.clone());
        Ok(Outline { stored, rules, constrained, open_lanes: Vec::new(), views: applier.views.clone() })
    }

    /// Takes in what a commit has changed.
    pub fn follow(&mut self, applier: &Applier, commit: &Summary) {
        let stored = applier.stored();
        let changed = commit.tables.iter().filter_map(|name| stored.tables.get_key_value(&name.to_ascii_lowercase()));
        self.stored.tables.extend(changed.map(|(name, state)| (name.clone(), state.clone())));
        self.stored.topics.clone_from(&stored.topics);
        if self.stored.announced != stored.announced {
            self.stored.announced.clone_from(&stored.announced);
        }
        let lanes = stored.tables.values().flat_map(|state| &state.lanes);
        self.open_lanes = lanes.filter(|lane| lane.position.is_some()).cloned().collect();
    }

    pub fn table(&self, name: &str) -> Option<&TableState> {
        self.stored.tables.get(&name.to_ascii_lowercase())
    }

    pub fn has(&self, name: &str) -> bool {
        self.table(name).is_some() || self.views.has(name)
    }

    /// The changes with exactly their tables' columns, if landing them cannot fail and needs no settings.
    pub fn defer(&self, changes: &Changes) -> Option<Changes> {
        if !changes.progress.is_empty() || !changes.announced.is_empty() {
            return None;
        }
        let batches = changes.batches.iter().map(|batch| self.fitted(batch.clone())).collect::<Option<_>>()?;
        Some(Changes { batches, ..Changes::default() })
    }

    fn fitted(&self, mut batch: ChangeBatch) -> Option<ChangeBatch> {
        let state = self.table(&batch.table.name).filter(|state| self.takes_any_row(state))?;
        // A run's end must be on disk before its table can know a redelivery.
        let ends_run = self.open_lanes.iter().any(|lane| batch.runs().last().is_some_and(|run| lane.ends_at(*run)));
        if ends_run || !is_plain(&batch) || !is_known(state, &batch) || !self.keys_agree(state, &batch) {
            return None;
        }
        if let Some(declared) = self.rules.declared_table(&state.name) {
            let is_as_declared = declared.columns.iter().all(|own| {
                let stored = position_of(&state.columns, &own.name).map(|at| &state.columns[at].kind);
                stored.is_some_and(|kind| kind.ty == own.ty.ty && !kind.inferred)
            });
            if !is_as_declared || !decode::declare(&mut batch, declared, self.rules.modes).is_empty() {
                return None;
            }
        }
        let policy = self.rules.schema_policies.get(&state.name.to_ascii_lowercase()).copied().unwrap_or_default();
        let mut after =
            TableState { name: state.name.clone(), columns: state.columns.clone(), ..TableState::default() };
        let notices = evolve::admit(&mut after, policy, &mut batch).ok().filter(|_| after.columns == state.columns)?;
        let batch = batch.conform(&state.columns).ok()?;
        let is_whole = |name: &String| batch.column(name).is_some_and(|key| key.values.logical_null_count() == 0);
        notices.iter().for_each(|text| report::notice(text));
        state.key_columns().iter().all(is_whole).then_some(batch)
    }

    fn takes_any_row(&self, state: &TableState) -> bool {
        (state.checked && !state.foreign && state.name != REJECTS_TABLE)
            && (!state.key_columns().is_empty() && state.partitions.len() <= 1)
            && !self.constrained.contains(&state.name.to_ascii_lowercase())
            && !state.columns.iter().any(|column| has_map(&column.kind.ty))
    }

    fn keys_agree(&self, state: &TableState, batch: &ChangeBatch) -> bool {
        let agrees = |key: Option<&Key>| Key::agree(&state.name, state.key.as_ref(), key).is_ok();
        let is_key = |sent: &Vec<String>| state.key.as_ref().is_some_and(|key| key.has_columns(sent));
        agrees(batch.table.key.as_ref())
            && self.rules.key(&state.name).is_ok_and(|key| agrees(key.as_ref()))
            && batch.table.before_key.as_ref().is_none_or(is_key)
    }
}

/// Upserts and deletes, with no place in Kafka to be checked.
fn is_plain(batch: &ChangeBatch) -> bool {
    (batch.table.feed.is_none() && batch.detail(Detail::Partition).is_none())
        && batch.ops().iter().all(|op| !matches!(*op, op::TRUNCATE | op::PATCH))
}

/// Whether such events have gone to this table before.
fn is_known(state: &TableState, batch: &ChangeBatch) -> bool {
    let table = &batch.table;
    table.topic.as_ref().is_none_or(|topic| state.topics.contains(topic))
        && match table.source.is_unnamed() {
            true => table.renamed || table.topic.is_some() || table.key.is_some(),
            false => state.sources.iter().any(|source| source.is(&table.source)),
        }
}

/// DuckDB refuses a map that has a key twice, and the journal has no form for one.
fn has_map(ty: &Type) -> bool {
    match ty {
        Type::Map(..) => true,
        Type::List(item) => has_map(item),
        Type::Struct(members) => members.iter().any(|(_, ty)| has_map(ty)),
        _ => false,
    }
}
