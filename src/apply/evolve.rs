//! The schema follows the source: columns are added and widened in the transaction that brings their rows.

use anyhow::{Context, Result};
use arrow::array::{ArrayRef, AsArray};

use super::catalog::TableState;
use super::landing::{Landing, first_place};
use crate::change::{ChangeBatch, Column, ColumnDef, Key, KeyOrigin, REJECTS_TABLE, check_new_column, position_of};
use crate::config::OnSchemaChange;
use crate::engine::Table;
use crate::fault;
use crate::value::number::Digits;
use crate::value::{self, Kind, Type};

/// Makes the table hold every column of the batches, and returns them with exactly its columns.
pub fn evolve(landing: &mut Landing, mut batches: Vec<ChangeBatch>) -> Result<Vec<ChangeBatch>> {
    let old = landing.state.table();
    for batch in &mut batches {
        let policy = landing.schema_policy();
        let notices = admit(&mut landing.state, policy, batch).with_context(|| first_place(batch))?;
        notices.into_iter().for_each(|text| landing.catalog.notice(text));
    }
    if let Some(lacking) = landing.state.key_columns().iter().find(|name| !landing.has_column(name)) {
        // The key's columns come with the first row.
        if batches.iter().all(|batch| batch.is_empty() || batch.columns.is_empty())
            && old.columns.is_empty()
            && landing.state.columns.is_empty()
        {
            return Ok(batches);
        }
        let name = lacking.clone();
        landing.state.columns.push(ColumnDef { name, kind: Kind::unknown() });
        return alter(landing, &old).and_then(|()| evolve(landing, batches));
    }
    alter(landing, &old)?;
    let (name, columns) = (&landing.state.name, &landing.state.columns);
    let conform = |batch: ChangeBatch| {
        let place = first_place(&batch);
        batch.conform(columns).map_err(|at| {
            let ColumnDef { name: column, kind } = &columns[at];
            let error = fault!(Input, "column {column:?} of {name:?} is {}, which cannot hold a value in this batch exactly", kind.ty; "widen the column");
            error.context(place)
        })
    };
    batches.into_iter().map(conform).collect()
}

/// Makes room in `state` for the batch's columns. Returns what to say of those that are left out.
pub fn admit(state: &mut TableState, policy: OnSchemaChange, batch: &mut ChangeBatch) -> Result<Vec<String>> {
    let mut ignored = Vec::new();
    for index in 0..batch.columns.len() {
        let (earlier, rest) = batch.columns.split_at_mut(index);
        let column = &mut rest[0];
        if state.columns.get(index) == Some(&column.def) {
            continue;
        }
        let name = column.def.name.clone();
        if earlier.iter().any(|other| other.def.name.eq_ignore_ascii_case(&name)) {
            return Err(fault!(Input, "two columns are named {name:?}, letter case aside"; "rename one"));
        }
        let at = position_of(&state.columns, &name);
        if at.is_none_or(|at| state.columns[at].kind.ty != Type::Numeric) {
            narrow(column);
        }
        let sent = &column.def.kind;
        let frozen = |change: String| match state.foreign {
            true => {
                fault!(Input, "the events would {change} of {:?}, which cdc did not create", state.name; "allow that with --adopt {}", state.name)
            }
            false => {
                fault!(Input, "the events would {change} of {:?}", state.name; "allow that with on_schema_change: sync_all_columns")
            }
        };
        let Some(at) = at else {
            match policy {
                OnSchemaChange::Block => ignored.push(name),
                OnSchemaChange::Fail => return Err(frozen(format!("add {name:?} to the columns"))),
                _ => {
                    check_new_column(&state.name, &name, state.columns.len())?;
                    state.columns.push(column.def.clone());
                }
            }
            continue;
        };
        let stored = &mut state.columns[at].kind;
        let is_raw = sent.inferred && !stored.inferred;
        let may_widen = policy == OnSchemaChange::Sync || stored.ty == Type::Null;
        let tries_as_is =
            if is_raw { means_the_same(sent, &stored.ty) } else { !may_widen && stored.join(sent).is_some() };
        if tries_as_is && stored.ty != sent.ty && convert(column, &stored.ty).is_some() {
            stored.rigid |= column.def.kind.rigid;
            continue;
        }
        match stored.join(&column.def.kind) {
            Some(joined) if may_widen || joined.ty == stored.ty => *stored = joined,
            Some(joined) => return Err(frozen(format!("make {} the type of column {name:?}", joined.ty))),
            None => return Err(conflict(&state.name, &name, stored, &column.def.kind)),
        }
    }
    let notice = |name| {
        format!("column {name:?} is not one of {:?}, and on_schema_change is block, so it is left out", state.name)
    };
    Ok(ignored.into_iter().map(notice).collect())
}

/// Whether JSON of this kind, sent with no schema, is the value itself for a column of `ty`, and not an encoding of it.
fn means_the_same(raw: &Kind, ty: &Type) -> bool {
    match (&raw.ty, ty) {
        (Type::Text, _) if ty.is_number() => !raw.rigid,
        (Type::Text, _) => *ty != Type::Bytes && *ty != Type::Null && !ty.is_nested(),
        (Type::Int64, Type::Bool) | (Type::Json, Type::Text) => true,
        (raw, _) => raw.is_number() && ty.is_number(),
    }
}

/// Changes the column's type, if every value fits.
fn convert(column: &mut Column, to: &Type) -> Option<()> {
    let cast = |values: &ArrayRef| value::cast(values, &column.def.kind.ty, to);
    (column.values, column.before) =
        (cast(&column.values)?, column.before.as_ref().map_or(Some(None), |before| cast(before).map(Some))?);
    column.def.kind = Kind::typed(to.clone());
    column.def.kind.observe(&column.values);
    Some(())
}

/// Numbers whose schema sets no size are stored as the smallest decimal that holds them, so that SQL can add them up.
fn narrow(column: &mut Column) {
    if column.def.kind != Kind::typed(Type::Numeric) {
        return;
    }
    let mut texts = [Some(&column.values), column.before.as_ref()]
        .into_iter()
        .flatten()
        .flat_map(|all| all.as_string::<i32>().iter().flatten());
    let size = texts.try_fold((1, 0), |(whole, scale), text| {
        Digits::parse(text).map(|digits| (whole.max(digits.size().0), scale.max(digits.size().1)))
    });
    drop(texts);
    if let Some(ty @ Type::Decimal(..)) = size.map(|(whole, scale)| Type::decimal(whole, scale)) {
        convert(column, &ty);
    }
}

fn conflict(table: &str, column: &str, stored: &Kind, sent: &Kind) -> anyhow::Error {
    let (own, theirs) = (&stored.ty, &sent.ty);
    match (stored.inferred, sent.inferred) {
        (false, true) => fault!(
            Input, "column {column:?} of {table:?} is {own}, and these events have raw JSON ({theirs}) with no schema to read it by";
            "declare the column with --schema, or send the events with their schema"
        ),
        (true, false) => fault!(
            Input, "column {column:?} of {table:?} holds raw JSON ({own}) from events with no schema, which cannot be mixed with {theirs}";
            "replay all the events into a new table or database"
        ),
        _ => fault!(
            Input, "column {column:?} of {table:?} is {own}, and cannot become {theirs} without losing what it holds";
            "land the events in a new table with --table, or convert the column with `cdc query --write`"
        ),
    }
}

/// Brings the database from `old` to the table's state.
fn alter(landing: &mut Landing, old: &Table) -> Result<()> {
    let (new, name) = (landing.state.table(), &old.name);
    if new.columns == old.columns {
        return Ok(());
    }
    if name != REJECTS_TABLE && new.columns.iter().skip(old.columns.len()).any(|column| column.kind.inferred) {
        landing.catalog.notice(
            "the events have no schema, so values are kept as they were sent: decimals and dates may be raw base64 and \
             numbers; declare such columns with --schema"
                .to_owned(),
        );
    }
    if old.columns.is_empty() {
        landing.state.key = landing.state.key.take().map(|key| Key { origin: KeyOrigin::Table, ..key });
        landing.engine.create(&new)?;
        return crate::failpoint("schema-change");
    }
    let mut current = old.clone();
    for (index, column) in new.columns.iter().enumerate() {
        let Some(from) = old.columns.get(index).map(|column| &column.kind.ty) else {
            landing.engine.add_column(name, column)?;
            landing.catalog.notice(format!("added column {:?} to {name:?}", column.name));
            current.columns.push(column.clone());
            continue;
        };
        if *from == column.kind.ty {
            continue;
        }
        let mut wider = current.clone();
        wider.columns[index] = column.clone();
        if !landing.engine.retype_in_place(&wider, index, from)? {
            landing.engine.rewrite(&current, &wider, false)?;
        }
        current = wider;
        if *from != Type::Null {
            landing
                .catalog
                .notice(format!("widened column {:?} of {name:?} from {from} to {}", column.name, column.kind.ty));
        }
    }
    crate::failpoint("schema-change")
}
