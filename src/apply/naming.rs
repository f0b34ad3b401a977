//! Which table of the copy a batch is for, and whether that table is as it was left.

use std::sync::Arc;

use anyhow::Result;

use super::catalog::{Catalog, TableState};
use super::{Settings, moves, seen};
use crate::change::{
    ChangeBatch, ColumnDef, Key, KeyOrigin, REJECTS_TABLE, RESERVED_PREFIX, TableInfo, op, position_of,
};
use crate::engine::Engine;
use crate::value::Kind;
use crate::{fault, limits};

/// Gives the batch the name of its table. Returns false if it only deletes from a table that there is no trace of.
pub fn resolve(
    catalog: &mut Catalog,
    engine: &mut dyn Engine,
    settings: &Settings,
    batch: &mut ChangeBatch,
) -> Result<bool> {
    if batch.table.name == REJECTS_TABLE && batch.table.source.is_unnamed() && batch.table.inputs.names.is_empty() {
        return Ok(true);
    }
    let mut info = TableInfo::clone(&batch.table);
    settings.rules.rename(&mut info);
    let only_deletes = !batch.is_empty() && batch.ops().iter().all(|op| *op == op::DELETE);
    if !info.renamed {
        match stored_name(catalog, &info, only_deletes)? {
            Some(name) => info.name = name,
            None if only_deletes
                && info.source.is_unnamed()
                && is_tombstones(&info)
                && is_for_nobody(catalog, &info) =>
            {
                return Ok(false);
            }
            None => check_free(catalog, &info)?,
        }
    }
    check_name(&info.name)?;
    open(catalog, engine, settings, &info.name)?;
    let state = catalog.table_mut(&info.name);
    if !info.source.is_unnamed() && !state.sources.iter().any(|known| known.is(&info.source)) {
        state.sources.push(info.source.clone());
    }
    state.topics.extend(info.topic.clone().filter(|topic| !state.topics.contains(topic)));
    info.name = state.name.clone();
    batch.table = Arc::new(info);
    Ok(true)
}

fn is_tombstones(info: &TableInfo) -> bool {
    info.key.as_ref().is_some_and(|key| key.origin == KeyOrigin::Message) || info.topic.is_some()
}

/// Whether no table has the name, or the one that has it is fed from elsewhere.
fn is_for_nobody(catalog: &Catalog, info: &TableInfo) -> bool {
    catalog
        .table(&info.name)
        .is_none_or(|state| !state.topics.is_empty() || state.sources.iter().any(|source| !source.database.is_empty()))
}

/// The table that such events went to before.
fn stored_name(catalog: &Catalog, info: &TableInfo, only_deletes: bool) -> Result<Option<String>> {
    let took_them = |state: &&TableState| match (&info.topic, &info.key) {
        _ if !info.source.is_unnamed() => state.sources.iter().any(|source| source.is(&info.source)),
        (Some(topic), _) => state.topics.contains(topic) || state.sources.iter().any(|source| source.has_topic(topic)),
        // Tombstones at the very start of a dump say nothing but their key.
        (None, Some(key)) => info.name.is_empty() && only_deletes && key.has_columns(state.key_columns()),
        (None, None) => false,
    };
    if let Some(own) = catalog.table(&info.name).filter(took_them) {
        return Ok(Some(own.name.clone()));
    }
    let mut found = catalog.tables().filter(took_them);
    match (found.next(), found.next()) {
        (Some(first), Some(second)) => Err(
            fault!(Input, "these events could be for {:?} or for {:?}", first.name, second.name; "say which with --table"),
        ),
        (first, _) => Ok(first.map(|state| state.name.clone())),
    }
}

fn check_free(catalog: &Catalog, info: &TableInfo) -> Result<()> {
    let Some(state) = catalog.table(&info.name) else { return Ok(()) };
    let (own, theirs) = match (&info.topic, state.sources.first(), state.topics.first()) {
        (_, Some(source), _) if !info.source.is_unnamed() => (info.source.to_string(), source.to_string()),
        (Some(topic), _, Some(other)) if info.source.is_unnamed() => (topic.clone(), other.clone()),
        _ => return Ok(()),
    };
    Err(fault!(
        Input, "{own} and {theirs} would both be the table {:?}", state.name;
        "give it another name with --table {own}=NAME, or merge the two with --table {own}={}", state.name
    ))
}

fn check_name(name: &str) -> Result<()> {
    let folded = name.to_ascii_lowercase();
    if name.is_empty() {
        return Err(fault!(Input, "the events name no table"; "name it with --table NAME"));
    }
    if name.contains('\0') || folded.starts_with(RESERVED_PREFIX) || folded.starts_with("sqlite_") {
        return Err(fault!(
            Input, "a table cannot be named {name:?}: no name may hold a NUL, or start with {RESERVED_PREFIX} or sqlite_";
            "rename it with --table FROM=NAME"
        ));
    }
    Ok(())
}

/// Compares a table with the database, the first time that a run meets it. Anybody may have changed it meanwhile.
pub fn open(catalog: &mut Catalog, engine: &mut dyn Engine, settings: &Settings, name: &str) -> Result<()> {
    match catalog.table(name) {
        Some(state) if state.checked => return Ok(()),
        None if catalog.tables().count() >= limits::TABLES => {
            return Err(
                fault!(Input, "{name:?} is past the limit of 10,000 tables"; "split them among several databases"),
            );
        }
        _ if name == REJECTS_TABLE => {}
        _ => check_name(name)?,
    }
    let existing = engine.describe(name)?;
    let was_created = !catalog.table_mut(name).columns.is_empty();
    let Some(existing) = existing else {
        if was_created {
            let name = &catalog.table_mut(name).name.clone();
            [seen::NAME, moves::NAME].into_iter().try_for_each(|own| catalog.forget_rows(engine, own, name))?;
            *catalog.table_mut(name) = TableState { name: name.to_owned(), ..TableState::default() };
        }
        catalog.table_mut(name).checked = true;
        return Ok(());
    };
    if existing.is_view {
        return Err(
            fault!(Input, "{:?} is a view", existing.name; "land the events in a table of another name with --table"),
        );
    }
    let state = catalog.table_mut(name);
    let column = |(column, declared, ty): (String, String, Option<_>)| {
        let known = position_of(&state.columns, &column).map(|at| &state.columns[at].kind);
        let known = known.filter(|kind| {
            engine.type_name(&kind.ty) == declared || Some(&kind.ty) == ty.as_ref() || kind.ty.is_nested()
        });
        let kind = known.cloned().or(ty.map(|ty| Kind { rigid: true, ..Kind::typed(ty) })).ok_or_else(|| {
            fault!(
                Input, "column {column:?} of {name:?} has the type {declared:?}, in which values could change";
                "give it a plainer type, or land the events in a new table with --table"
            )
        })?;
        Ok(ColumnDef { name: column, kind })
    };
    state.columns = existing.columns.into_iter().map(column).collect::<Result<_>>()?;
    if !existing.primary_key.is_empty() {
        state.key = Some(Key { columns: existing.primary_key, origin: KeyOrigin::Table });
    }
    state.foreign =
        (state.foreign || !was_created) && !settings.adopt.iter().any(|adopted| adopted.eq_ignore_ascii_case(name));
    (state.name, state.checked) = (existing.name, true);
    Ok(())
}
