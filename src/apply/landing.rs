//! One table's part of a transaction: its key, its bad rows and its schema, and then its rows.

use anyhow::{Context, Result};
use arrow::array::{Array, Int64Array};

use super::catalog::{Catalog, TableState};
use super::{Summary, evolve, keyed, keyless, seen};
use crate::change::{ChangeBatch, Detail, Key, KeyOrigin, REJECTS_TABLE, Reject, missing_key, op, position_of};
use crate::config::{OnError, OnSchemaChange, Rules};
use crate::engine::{Engine, Table, list};
use crate::report::{self, Blame};
use crate::value::{Cells, Value};
use crate::{decode, fault, quote};

pub struct Landing<'a> {
    pub engine: &'a mut dyn Engine,
    pub catalog: &'a mut Catalog,
    rules: &'a Rules,
    pub state: TableState,
    /// The table is known to have no rows.
    pub is_empty: bool,
    /// The table is made in this transaction.
    is_new: bool,
    /// The events come from several source tables.
    pub is_merged: bool,
    /// The events come from several partitions, among which their order is unknown.
    pub is_partitioned: bool,
    /// The source tables of the events, which [`Detail::Source`] numbers.
    pub sources: Vec<String>,
    rejects: &'a mut Vec<Reject>,
    pub summary: &'a mut Summary,
}

pub fn first_place(batch: &ChangeBatch) -> String {
    if batch.is_empty() { format!("table {:?}", batch.table.name) } else { batch.place(0).to_string() }
}

pub const ONE_PARTITION: &str = "keep the table's topic to one partition, or start a new database from a new snapshot";

impl<'a> Landing<'a> {
    pub fn run(
        engine: &'a mut dyn Engine,
        catalog: &'a mut Catalog,
        rules: &'a Rules,
        name: &str,
        batches: Vec<ChangeBatch>,
        rejects: &'a mut Vec<Reject>,
        summary: &'a mut Summary,
    ) -> Result<()> {
        let state = std::mem::take(catalog.table_mut(name));
        let is_merged = state.sources.len() > 1 || batches.iter().any(|batch| batch.table.merged);
        let is_empty = state.columns.is_empty();
        let mut landing = Landing {
            engine,
            catalog,
            rules,
            state,
            is_empty,
            is_new: is_empty,
            is_merged,
            is_partitioned: false,
            sources: Vec::new(),
            rejects,
            summary,
        };
        landing.land(batches)?;
        *landing.catalog.table_mut(name) = landing.state;
        Ok(())
    }

    fn land(&mut self, batches: Vec<ChangeBatch>) -> Result<()> {
        let had_key = !self.state.key_columns().is_empty();
        for batch in &batches {
            self.take_key(batch).and_then(|()| self.note_partitions(batch)).with_context(|| first_place(batch))?;
        }
        let batches = batches.into_iter().map(|batch| self.screen(batch)).collect::<Result<Vec<_>>>()?;
        let batches = evolve::evolve(self, batches)?;
        let table = self.state.table();
        if table.unique && !self.is_new && !had_key {
            self.adopt_key(&table)?;
        }
        let batches = self.in_order(batches)?;
        let Some(last) = batches.last().cloned() else { return Ok(()) };
        let events: u64 = batches.iter().map(|batch| batch.len() as u64).sum();
        let (repeats, rejects) = (self.summary.repeats, self.rejects.len());
        match table.columns.is_empty() {
            // A truncate of a table that has not come yet.
            true => {}
            false if table.unique => keyed::land(self, &table, batches)?,
            false => keyless::land(self, &table, ChangeBatch::concat(&batches)?)?,
        }
        if self.state.name == REJECTS_TABLE {
            self.summary.rejects += events;
            return Ok(());
        }
        self.summary.events += events - (self.summary.repeats - repeats) - (self.rejects.len() - rejects) as u64;
        self.summary.tables.insert(self.state.name.clone());
        let row = last.len() - 1;
        self.state.last_change = last.time(row).or(self.state.last_change);
        self.state.position = last.position(row).map(str::to_owned).or(self.state.position.take());
        self.state.applied_at = Some(chrono::Utc::now().timestamp_millis());
        Ok(())
    }

    fn take_key(&mut self, batch: &ChangeBatch) -> Result<()> {
        let (name, stored) = (&self.state.name, self.state.key.as_ref());
        let flagged = if name == REJECTS_TABLE { None } else { self.rules.key(name)? };
        let given = Key::agree(name, batch.table.key.as_ref(), flagged.as_ref())?;
        let is_sources =
            given.as_ref().is_some_and(|key| matches!(key.origin, KeyOrigin::Message | KeyOrigin::SchemaChange));
        // A table that was said to have no key may be given one later.
        let stored = stored.filter(|key| {
            !key.columns.is_empty() || given.as_ref().is_none_or(|key| key.origin == KeyOrigin::Fallback)
        });
        let key = Key::agree(name, stored, given.as_ref())?;
        self.state.key_is_sources |= is_sources;
        if let (Some(key), Some(sent)) = (&key, &batch.table.before_key) {
            let has_before = (0..batch.len()).any(|row| batch.has_before(row));
            if !key.has_columns(sent) && !self.state.key_is_sources && has_before {
                return Err(fault!(
                    Input, "the key of {name:?} is {key}, but its before images were cut down to ({})", sent.join(", ");
                    "give `cdc decode` the table's own key: --key {name}={}", key.columns.join(",")
                ));
            }
        }
        // Until the table is made, a key of the source's own may yet replace the fallback.
        let settled = |key: Key| {
            if key.origin == KeyOrigin::Fallback && self.state.columns.is_empty() {
                key
            } else {
                Key { origin: KeyOrigin::Table, ..key }
            }
        };
        self.state.key = key.map(settled);
        Ok(())
    }

    fn note_partitions(&mut self, batch: &ChangeBatch) -> Result<()> {
        if batch.detail(Detail::Partition).is_some() {
            let mut partitions: Vec<_> = (0..batch.len()).filter_map(|row| batch.partition(row)).collect();
            partitions.dedup();
            self.state.partitions.extend(partitions);
        }
        let known_to_be = batch.table.feed.as_ref().map(|feed| feed.partition_count > 1);
        self.is_partitioned |= known_to_be == Some(true) || self.state.partitions.len() > 1;
        if known_to_be.is_none() && self.is_partitioned && self.state.relied_on_order {
            return Err(fault!(
                Input, "{:?} was emptied by an event from one partition, and now has events from another, which may be older", self.state.name;
                "{ONE_PARTITION}"
            ));
        }
        Ok(())
    }

    /// The batch without the rows that break a declaration or have no key.
    fn screen(&mut self, mut batch: ChangeBatch) -> Result<ChangeBatch> {
        let declared = self.rules.declared_table(&self.state.name).filter(|_| !batch.is_empty());
        let mut broken =
            declared.map_or_else(Vec::new, |declared| decode::declare(&mut batch, declared, self.rules.modes));
        let names: Vec<_> = batch.columns.iter().map(|column| column.def.name.as_str()).collect();
        for name in self.state.key_columns() {
            let nulls = batch.column(name).map(|column| column.values.logical_nulls());
            if nulls.as_ref().is_none_or(|nulls| nulls.as_ref().is_some_and(|nulls| nulls.null_count() > 0)) {
                let is_null = |row: &usize| {
                    batch.ops()[*row] != op::TRUNCATE && !matches!(&nulls, Some(Some(nulls)) if nulls.is_valid(*row))
                };
                let most = if self.rejects_for(&batch) { usize::MAX } else { 1 };
                broken.extend(
                    (0..batch.len())
                        .filter(is_null)
                        .take(most)
                        .map(|row| (row, missing_key(&self.state.name, name, &names))),
                );
            }
        }
        if broken.is_empty() {
            return Ok(batch);
        }
        broken.sort_by_key(|(row, _)| *row);
        broken.dedup_by_key(|(row, _)| *row);
        let kept: Vec<u32> = (0..batch.len() as u32)
            .filter(|row| broken.binary_search_by_key(&(*row as usize), |(row, _)| *row).is_err())
            .collect();
        broken.into_iter().try_for_each(|(row, error)| self.refuse(&batch, row, error))?;
        batch.take(&kept)
    }

    fn rejects_for(&self, batch: &ChangeBatch) -> bool {
        batch.table.rejects || self.rules.on_error == OnError::Reject
    }

    /// Sets an event aside where that is allowed, and otherwise says where it is.
    pub fn refuse(&mut self, batch: &ChangeBatch, row: usize, error: anyhow::Error) -> Result<()> {
        if !self.rejects_for(batch) || report::blame(&error) != Blame::Event {
            return Err(error.context(batch.place(row).to_string()));
        }
        let raw = batch.raw(row).map_or_else(|| rebuilt(batch, row).into_bytes(), <[u8]>::to_vec);
        self.rejects.push(Reject::new(
            batch.place(row),
            Some(&self.state.name),
            &error,
            &raw,
            self.rejects.len() as u64,
        ));
        Ok(())
    }

    /// Checks that the stored rows can have the key that their table has just been given.
    fn adopt_key(&mut self, table: &Table) -> Result<()> {
        let (name, key) = (quote(&table.name), list(table.key_columns().map(|column| quote(&column.name))));
        let nulls: Vec<_> = table.key_columns().map(|column| format!("{} IS NULL", quote(&column.name))).collect();
        let repeated = |rows: &str| format!("SELECT 1 FROM {rows} GROUP BY {key} HAVING count(*) > 1");
        let has_repeats = self.engine.any(&repeated(&name))?;
        if self.engine.any(&format!("SELECT 1 FROM {name} WHERE {}", nulls.join(" OR ")))?
            || (has_repeats
                && (self.state.foreign
                    || self.engine.any(&repeated(&format!("(SELECT DISTINCT * FROM {name}) AS once")))?))
        {
            return Err(fault!(
                Input, "({key}) cannot be the key of {:?}: among its stored rows it is NULL or not unique", table.name;
                "name its real key, or land the events in a new table with --table"
            ));
        }
        // A dump with no positions that was run twice leaves equal rows.
        if has_repeats {
            self.engine.rewrite(table, table, true)?;
        }
        self.state.lanes.clear();
        self.catalog.notice(format!("{:?} now has the key ({key})", table.name));
        self.catalog.forget_rows(self.engine, seen::NAME, &table.name)
    }

    /// The batches in the order of their events, each event with the number of its source.
    fn in_order(&mut self, mut batches: Vec<ChangeBatch>) -> Result<Vec<ChangeBatch>> {
        batches.retain(|batch| !batch.is_empty());
        for batch in batches.iter_mut().filter(|_| self.state.key_columns().is_empty()) {
            let source = self
                .state
                .sources
                .iter()
                .find(|known| known.is(&batch.table.source))
                .map_or_else(String::new, ToString::to_string);
            let number = self.sources.iter().position(|known| *known == source).unwrap_or_else(|| {
                self.sources.push(source);
                self.sources.len() - 1
            });
            batch.set(Detail::Source, Int64Array::from_value(number as i64, batch.len()));
        }
        // Merged source tables come as batches of their own, one after the other.
        let follows = |pair: &[ChangeBatch]| {
            pair[0].sequence().last() < pair[1].sequence().first() || pair[0].table.inputs != pair[1].table.inputs
        };
        if self.state.name == REJECTS_TABLE || batches.windows(2).all(follows) {
            return Ok(batches);
        }
        let whole = ChangeBatch::concat(&batches)?;
        let mut rows: Vec<u32> = (0..whole.len() as u32).collect();
        rows.sort_by_key(|row| whole.sequence()[*row as usize]);
        Ok(vec![whole.take(&rows)?])
    }

    /// Empties the table for the event at `row`, unless that could take rows that should stay.
    pub fn clear(&mut self, batch: &ChangeBatch, row: usize) -> Result<()> {
        let (name, what) =
            (&self.state.name, if batch.ops()[row] == op::TRUNCATE { "a truncate" } else { "a new snapshot" });
        let refusal = match () {
            () if self.state.foreign && self.engine.any(&format!("SELECT 1 FROM {}", quote(name)))? => {
                fault!(Input, "{what} would empty {name:?}, which cdc did not create"; "allow that with --adopt {name}")
            }
            () if self.is_merged => fault!(
                Input, "{what} of one source table would empty all of {name:?}, which is merged from several";
                "land each in a table of its own, and join them in a view"
            ),
            () if self.is_partitioned => fault!(
                Input, "{what} of {name:?} is on one of several partitions, so which events came before it is unknown";
                "{ONE_PARTITION}"
            ),
            () => {
                self.state.relied_on_order |= batch.partition(row).is_some() && batch.ops()[row] == op::TRUNCATE;
                let was_empty = std::mem::replace(&mut self.is_empty, true);
                return if was_empty { Ok(()) } else { self.engine.execute(&format!("DELETE FROM {}", quote(name))) };
            }
        };
        Err(refusal.context(batch.place(row).to_string()))
    }

    /// How far the table may follow its events.
    pub fn schema_policy(&self) -> OnSchemaChange {
        let chosen = self.rules.schema_policies.get(&self.state.name.to_ascii_lowercase()).filter(|_| !self.is_new);
        if self.state.foreign { OnSchemaChange::Fail } else { chosen.copied().unwrap_or_default() }
    }

    pub fn has_column(&self, name: &str) -> bool {
        position_of(&self.state.columns, name).is_some()
    }
}

/// An event made from its row, where `cdc decode` was not asked to keep the event itself.
fn rebuilt(batch: &ChangeBatch, row: usize) -> String {
    let image = |before: bool| {
        let cell = |column: &crate::change::Column| {
            let values = if before { column.before.as_ref()? } else { &column.values };
            let value = if column.is_unchanged(row) {
                Value::text(decode::DEFAULT_PLACEHOLDER)
            } else {
                Cells::of(&column.def.kind.ty, values).get(row).into_owned()
            };
            Some((column.def.name.clone().into(), value))
        };
        Value::Struct(batch.columns.iter().filter_map(cell).collect())
    };
    let (before, after) = match batch.ops()[row] {
        op::DELETE => (image(false), Value::Null),
        _ => (if batch.has_before(row) { image(true) } else { Value::Null }, image(false)),
    };
    let letter = if batch.ops()[row] == op::REREAD { op::UPDATE } else { batch.ops()[row] };
    let table = if batch.table.source.is_unnamed() { &batch.table.name } else { &batch.table.source.table };
    let source = [("db", &batch.table.source.database), ("schema", &batch.table.source.schema), ("table", table)];
    let source = Value::Struct(source.into_iter().map(|(name, value)| (name.into(), Value::text(value))).collect());
    let members =
        [("op", Value::text(char::from(letter).to_string())), ("before", before), ("after", after), ("source", source)];
    Value::Struct(members.into_iter().map(|(name, value)| (name.into(), value)).collect()).to_json()
}
