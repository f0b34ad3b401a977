//! Change batches into transactions. Every rule about changes is here, once, for all engines and all ways in.

mod catalog;
mod deferral;
mod evolve;
mod fingerprint;
mod inbox;
mod journal;
mod journal_entry;
mod keyed;
mod keyless;
mod landing;
mod moves;
mod naming;
mod offsets;
mod patch;
mod pipe;
mod seen;
mod unchanged;
mod views;
mod writer;

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result};
use arrow::array::new_empty_array;

pub use catalog::{META_TABLE, RUN_BITS, Stored, TableState};
pub use deferral::Outline;
pub use inbox::{Batching, Inbox, Weight};
pub use journal::Journal;
pub use offsets::TopicState;
pub use pipe::apply_stream;
pub use views::{Form, OUTDATED_KEY, ViewState, views_in_order};
pub use writer::Writer;

use crate::change::{ChangeBatch, Changes, ColumnDef, REJECTS_TABLE, Source, TableInfo, rejects_batch};
use crate::config::{Bindings, Declarations, Rules};
use crate::engine::{Engine, Location};
use crate::report::{self, count};
use crate::value::Kind;
use catalog::Catalog;
use landing::Landing;
use views::Views;

#[derive(Clone, Default)]
pub struct Settings {
    pub rules: Arc<Rules>,
    /// Tables that `cdc` did not create, and may now treat as its own.
    pub adopt: Vec<String>,
}

/// What has been committed.
#[derive(Clone, Debug, Default)]
pub struct Summary {
    pub events: u64,
    pub tables: BTreeSet<String>,
    pub rejects: u64,
    /// Events that had been applied before.
    pub repeats: u64,
    /// Unchanged values for which there was no row to take them from.
    pub unavailable: u64,
    pub commits: u64,
}

impl Summary {
    fn add(&mut self, later: Summary) {
        self.events += later.events;
        self.tables.extend(later.tables);
        self.rejects += later.rejects;
        self.repeats += later.repeats;
        self.unavailable += later.unavailable;
        self.commits += later.commits;
    }

    pub fn report(&self, database: &str) {
        let mut line = format!(
            "applied {} to {} in {database}",
            count(self.events, "event"),
            count(self.tables.len() as u64, "table")
        );
        if self.repeats > 0 {
            line += &format!("; passed over {} applied before", count(self.repeats, "event"));
        }
        if self.rejects > 0 {
            line += &format!("; rejected {} (see {REJECTS_TABLE})", count(self.rejects, "event"));
        }
        report::say(&line);
    }
}

pub struct Applier {
    engine: Box<dyn Engine>,
    catalog: Catalog,
    views: Views,
    settings: Settings,
    bindings: Bindings,
    summary: Summary,
    /// The database's file and its inode.
    file: Option<(Location, u64)>,
}

impl Applier {
    pub fn new(mut engine: Box<dyn Engine>, settings: Settings) -> Result<Applier> {
        let catalog = Catalog::load(&mut *engine)?;
        let mut applier = Applier {
            engine,
            catalog,
            views: Views::default(),
            settings,
            bindings: Bindings::default(),
            summary: Summary::default(),
            file: None,
        };
        applier.forget_dropped_topics()?;
        applier.create_declared()?;
        Ok(applier)
    }

    /// Takes the declarations that came with a stream, where this run has none of the same name.
    pub fn declare(&mut self, carried: Declarations) -> Result<()> {
        Arc::make_mut(&mut self.settings.rules).declared.add_missing(carried);
        self.create_declared()
    }

    fn create_declared(&mut self) -> Result<()> {
        let (declared, summary) = (self.settings.rules.declared.clone(), self.summary.clone());
        let empty_batch = |table: &Arc<crate::config::DeclaredTable>| {
            let column = |column: &crate::config::DeclaredColumn| {
                let def = ColumnDef { name: column.name.clone(), kind: Kind::typed(column.ty.ty.clone()) };
                (def, new_empty_array(&column.ty.ty.data_type()))
            };
            let info = TableInfo { name: table.name.clone(), ..TableInfo::default() };
            (
                table.name.clone(),
                vec![ChangeBatch::of_rows(Arc::new(info), table.columns.iter().map(column).collect(), 0, 0)],
            )
        };
        let has_views = Views::prepare(&mut *self.engine, &self.catalog, &declared);
        if declared.tables.is_empty() && !has_views {
            return Ok(());
        }
        self.transaction(|applier, summary| {
            if has_views {
                applier.views = Views::open(&mut *applier.engine, &mut applier.catalog, &declared)?;
            }
            applier.land(declared.tables.iter().map(empty_batch).collect(), summary)
        })?;
        self.summary = summary;
        Ok(())
    }

    pub fn summary(&self) -> &Summary {
        &self.summary
    }

    pub fn stored(&self) -> &Stored {
        self.catalog.committed()
    }

    /// The keys that schema-change events have named, in earlier runs too.
    pub fn announced(&self) -> &[(Source, Vec<String>)] {
        &self.stored().announced
    }

    /// Says that a new input starts, whose first events may be repeats of the last one's.
    pub fn start_input(&mut self) {
        self.catalog.end_runs();
    }

    /// Lands the changes, all or nothing. Once this returns they are on disk.
    pub fn commit(&mut self, changes: Changes) -> Result<Summary> {
        self.transaction(|applier, summary| {
            let Changes { batches, progress, announced } = changes;
            let batches = offsets::skip_stored(&applier.catalog, &applier.settings.rules, batches, &progress, summary)?;
            let own = batches.iter().filter(|batch| batch.table.name != REJECTS_TABLE);
            let mut last_runs: Vec<u64> = own.filter_map(|batch| batch.runs().last()).copied().collect();
            last_runs.sort_unstable_by(|a, b| b.cmp(a));
            last_runs.dedup_by_key(|run| *run >> RUN_BITS);
            let tables = applier.group(batches)?;
            applier.land(tables, summary)?;
            last_runs.into_iter().for_each(|run| applier.catalog.end_runs_before(run));
            offsets::advance(&mut applier.catalog, &progress);
            announced.into_iter().for_each(|(source, key)| applier.catalog.announce(source, key));
            Ok(())
        })
    }

    fn transaction(&mut self, work: impl FnOnce(&mut Applier, &mut Summary) -> Result<()>) -> Result<Summary> {
        let mut summary = Summary { commits: 1, ..Summary::default() };
        let (bindings, views) = (self.bindings.clone(), self.views.clone());
        let done = self.engine.begin().and_then(|()| {
            work(self, &mut summary).and_then(|()| self.views.settle(&mut *self.engine, &mut self.catalog))
        });
        let done = done.and_then(|()| self.catalog.save(&mut *self.engine)).and_then(|()| {
            crate::failpoint("before-commit")?;
            self.check_file()?;
            self.engine.commit().context("cannot commit")
        });
        if let Err(error) = done {
            // A failed statement or commit may have ended the transaction already.
            let _ = self.engine.execute("ROLLBACK");
            self.catalog.discard();
            self.views = views;
            self.bindings = bindings;
            return Err(error);
        }
        self.catalog.keep();
        crate::failpoint("after-commit")?;
        if summary.unavailable > 0 {
            report::warning(&format!(
                "{} not sent because unchanged, with no stored row to take from: stored as NULL; a snapshot of the table mends that",
                count(summary.unavailable, "value")
            ));
        }
        self.summary.add(summary.clone());
        Ok(summary)
    }

    /// The batches for each table of the copy, in the order in which the tables first came.
    fn group(&mut self, batches: Vec<ChangeBatch>) -> Result<Vec<(String, Vec<ChangeBatch>)>> {
        let mut tables: Vec<(String, Vec<ChangeBatch>)> = Vec::new();
        let mut index_by_name = hashbrown::HashMap::new();
        let mut last: Option<(Arc<TableInfo>, Arc<TableInfo>)> = None;
        for mut batch in batches {
            match &last {
                Some((sent, resolved)) if Arc::ptr_eq(sent, &batch.table) => batch.table = resolved.clone(),
                _ => {
                    let sent = batch.table.clone();
                    let resolved = naming::resolve(&mut self.catalog, &mut *self.engine, &self.settings, &mut batch);
                    if !resolved.with_context(|| landing::first_place(&batch))? {
                        continue;
                    }
                    self.bindings.check(&self.settings.rules, &batch)?;
                    last = Some((sent, batch.table.clone()));
                }
            }
            let index = *index_by_name.entry(batch.table.name.to_ascii_lowercase()).or_insert_with(|| {
                tables.push((batch.table.name.clone(), Vec::new()));
                tables.len() - 1
            });
            tables[index].1.push(batch);
        }
        Ok(tables)
    }

    fn land(&mut self, mut tables: Vec<(String, Vec<ChangeBatch>)>, summary: &mut Summary) -> Result<()> {
        let mut rejects = Vec::new();
        while !tables.is_empty() {
            for (name, batches) in tables.drain(..) {
                naming::open(&mut self.catalog, &mut *self.engine, &self.settings, &name)?;
                let (catalog, rules) = (&mut self.catalog, &*self.settings.rules);
                self.views.watch(&mut *self.engine, &name, |engine| {
                    Landing::run(engine, catalog, rules, &name, batches, &mut rejects, summary)
                })?;
            }
            tables.extend(
                rejects_batch(&std::mem::take(&mut rejects)).map(|batch| (REJECTS_TABLE.to_owned(), vec![batch])),
            );
        }
        Ok(())
    }

    pub fn close(self) -> Result<Summary> {
        self.bindings.report_unused(&self.settings.rules);
        self.engine.close().map(|()| self.summary)
    }
}
