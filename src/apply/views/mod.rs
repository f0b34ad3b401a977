//! Views that are stored as tables, and brought up to date in the transaction that changes their inputs.
//!
//! The engine does all the work. A query is read as a [`shape`], and [`plan`]ned as stages. Each write to an input is
//! [`watched`]: its old and new rows are joined with the other inputs ([`source`]), and at the end of the transaction
//! each stage takes in what that found ([`upkeep`]). Whatever else happens to an input, such as a truncate or a new
//! column, outdates the views on it, and they are filled anew ([`build`]).

mod build;
mod definition;
mod functions;
mod plan;
mod shape;
mod source;
mod sql;
mod terms;
mod upkeep;
mod watched;

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result};

pub use definition::{Form, OUTDATED_KEY, ViewState, views_in_order};

use super::catalog::Catalog;
use crate::config::{Declarations, DeclaredView};
use crate::engine::Engine;
use crate::fault;
use build::Builder;
use definition::{Parsed, VIEWS_KEY};
use plan::Stage;
use source::Moment;
use watched::Watched;

/// The delta of a stage's own rows.
const SETTLED: &str = "_cdc_settled";

/// Cheap to clone, so that a transaction that fails can put it back.
#[derive(Clone, Default)]
pub struct Views {
    /// Each comes after those that it reads.
    all: Arc<Vec<View>>,
    /// The views have yet to be planned and compared with the database.
    is_unchecked: bool,
    /// The views that are to be filled anew, by their place in `all`.
    outdated: BTreeSet<usize>,
    /// The pending tables that there are.
    pending: BTreeSet<String>,
}

#[derive(Clone)]
struct View {
    state: ViewState,
    parsed: Parsed,
    stages: Vec<Stage>,
}

impl View {
    fn name(&self) -> &str {
        &self.state.declared.name
    }

    fn is(&self, name: &str) -> bool {
        self.name().eq_ignore_ascii_case(name)
    }

    fn reads(&self, table: &str) -> bool {
        self.parsed.reads.iter().any(|read| read.eq_ignore_ascii_case(table))
    }

    fn about(&self) -> String {
        self.state.declared.about()
    }
}

impl Views {
    /// Whether there are views to [`Views::open`]. Call it outside a transaction.
    pub fn prepare(engine: &mut dyn Engine, catalog: &Catalog, declared: &Declarations) -> bool {
        let any = catalog.value(VIEWS_KEY).is_some_and(|views| views != "[]") || !declared.views.is_empty();
        if any && !sql::is_sqlite(engine) {
            // What is stored must not depend on the writer's zone. This fails only once a reader has set and locked it.
            let _ = engine.execute("SET GLOBAL TimeZone = 'UTC'");
        }
        any
    }

    /// The stored views, as the declarations change them. [`Views::settle`] makes them so in the database.
    pub fn open(engine: &mut dyn Engine, catalog: &mut Catalog, declared: &Declarations) -> Result<Views> {
        let mut states = Vec::new();
        let is_same =
            |a: &DeclaredView, b: &DeclaredView| (&a.name, &a.columns, &a.query) == (&b.name, &b.columns, &b.query);
        for mut state in catalog.committed().views()? {
            let name = state.declared.name.clone();
            let is_gone = match engine.describe(&name)? {
                _ if matches!(state.form, Form::Waiting { .. }) => false,
                existing => {
                    existing.is_none_or(|existing| existing.is_view != matches!(state.form, Form::Ordinary { .. }))
                }
            };
            let again = declared.views.iter().find(|view| view.name.eq_ignore_ascii_case(&name));
            let is_dropped = declared.dropped_views.iter().any(|dropped| dropped.eq_ignore_ascii_case(&name));
            if !is_gone && again.map_or(!is_dropped, |again| is_same(again, &state.declared)) {
                state.declared = again.cloned().unwrap_or(state.declared);
                states.push(state);
                continue;
            }
            // Whatever has the name now is somebody else's.
            match &mut state.form {
                Form::Incremental { tables, .. } if is_gone => drop(tables.pop()),
                form if is_gone => *form = Form::New,
                _ => {}
            }
            build::remove(engine, &name, &state.form)?;
            catalog.notice(match again {
                Some(_) => format!("view {name:?} is made anew from its declaration"),
                None => format!("view {name:?} was dropped, and is no longer kept"),
            });
        }
        let is_new = |view: &&DeclaredView| !states.iter().any(|state| state.declared.name == view.name);
        let new: Vec<_> = declared.views.iter().filter(is_new).cloned().collect();
        states.extend(new.into_iter().map(|declared| ViewState { declared, form: Form::New }));
        let parse =
            |state: ViewState| Parsed::new(&state.declared, sql::is_sqlite(engine)).map(|parsed| (state, parsed));
        let all = definition::in_order(states.into_iter().map(parse).collect::<Result<_>>()?)?;
        let outdated = (0..all.len()).filter(|_| catalog.value(OUTDATED_KEY) == Some("true")).collect();
        let all = all.into_iter().map(|(state, parsed)| View { state, parsed, stages: Vec::new() }).collect();
        Ok(Views { all: Arc::new(all), is_unchecked: true, outdated, pending: BTreeSet::new() })
    }

    /// The tables that views read, in lower case. A sound event for one of them may yet fail in a view's SQL.
    pub fn inputs(&self) -> impl Iterator<Item = String> {
        self.all.iter().flat_map(|view| view.parsed.reads.iter().cloned())
    }

    pub fn has(&self, name: &str) -> bool {
        self.all.iter().any(|view| view.is(name))
    }

    /// Runs work that writes the table, on an engine that keeps track of what the views need to know.
    pub fn watch(
        &mut self,
        engine: &mut dyn Engine,
        table: &str,
        work: impl FnOnce(&mut dyn Engine) -> Result<()>,
    ) -> Result<()> {
        match self.all.iter().find(|view| view.is(table)) {
            Some(view) => Err(
                fault!(Input, "{:?} is a view", view.name(); "land the events in a table of another name with --table"),
            ),
            None if self.all.iter().any(|view| view.reads(table)) => work(&mut Watched { engine, views: self, table }),
            None => work(engine),
        }
    }

    /// Has the views on a table filled anew, and the views on those.
    fn outdate(&mut self, table: &str) {
        for (index, view) in self.all.iter().enumerate() {
            if view.reads(table) || self.outdated.iter().any(|other| view.reads(self.all[*other].name())) {
                self.outdated.insert(index);
            }
        }
    }

    /// The stages that follow the changes to a table.
    fn readers(&self, table: &str) -> impl Iterator<Item = (&View, &Stage)> {
        let current = self.all.iter().enumerate().filter(|(index, _)| !self.outdated.contains(index));
        let stages = current.flat_map(|(_, view)| view.stages.iter().map(move |stage| (view, stage)));
        stages.filter(move |(_, stage)| !stage.source.positions(table).is_empty())
    }

    /// The columns that those stages read, if there are such stages.
    fn columns_read(&self, table: &str) -> Option<BTreeSet<String>> {
        let inputs = self.readers(table).flat_map(|(_, stage)| &stage.source.inputs);
        let own = inputs.filter(|input| input.table.eq_ignore_ascii_case(table));
        own.map(|input| input.columns.clone()).reduce(|all, more| &all | &more)
    }

    /// Runs a write whose old and new rows are in `delta`, which is dropped afterwards.
    fn around(
        &mut self,
        engine: &mut dyn Engine,
        table: &str,
        delta: &str,
        write: impl FnOnce(&mut dyn Engine) -> Result<()>,
    ) -> Result<()> {
        sql::weigh(engine, delta)?;
        self.observe(engine, table, delta, Moment::Before)?;
        write(engine)?;
        self.observe(engine, table, delta, Moment::After)?;
        engine.execute(&format!("DROP TABLE {delta}"))
    }

    fn observe(&mut self, engine: &mut dyn Engine, table: &str, delta: &str, moment: Moment) -> Result<()> {
        let mut made = std::mem::take(&mut self.pending);
        for (view, stage) in self.readers(table) {
            for query in stage.observe(engine, table, delta, moment)? {
                let sql = match made.insert(stage.pending()) {
                    true => format!("CREATE TEMP TABLE {} AS {query}", stage.pending()),
                    false => format!("INSERT INTO {} {query}", stage.pending()),
                };
                engine.execute(&sql).map_err(|error| failed(view, error))?;
            }
        }
        self.pending = made;
        Ok(())
    }

    /// Brings every view up to date, as the last step of a transaction.
    pub fn settle(&mut self, engine: &mut dyn Engine, catalog: &mut Catalog) -> Result<()> {
        if !self.pending.is_empty() {
            let all = self.all.clone();
            for (index, view) in all.iter().enumerate() {
                for stage in &view.stages {
                    if self.pending.remove(&stage.pending()) {
                        self.settle_stage(engine, stage, index).map_err(|error| failed(view, error))?;
                    }
                }
            }
            crate::failpoint("views")?;
        }
        if self.is_unchecked || !self.outdated.is_empty() { self.review(engine, catalog) } else { Ok(()) }
    }

    fn settle_stage(&mut self, engine: &mut dyn Engine, stage: &Stage, view: usize) -> Result<()> {
        if !self.outdated.contains(&view) && engine.any(&format!("SELECT 1 FROM {}", stage.pending()))? {
            stage.prepare(engine, SETTLED, self.readers(&stage.table).next().is_some())?;
            self.around(engine, &stage.table, SETTLED, |engine| stage.write(engine, SETTLED))?;
        }
        engine.execute(&format!("DROP TABLE {}", stage.pending()))
    }

    fn review(&mut self, engine: &mut dyn Engine, catalog: &mut Catalog) -> Result<()> {
        for index in 0..self.all.len() {
            let is_outdated = self.outdated.contains(&index);
            if is_outdated || self.is_unchecked {
                let (earlier, rest) = Arc::make_mut(&mut self.all).split_at_mut(index);
                let view = &mut rest[0];
                if (Builder { engine, catalog, earlier })
                    .review(view, is_outdated)
                    .map_err(|error| failed(view, error))?
                {
                    let name = view.name().to_owned();
                    self.outdate(&name);
                }
            }
        }
        (self.is_unchecked, self.outdated) = Default::default();
        let states: Vec<_> = self.all.iter().map(|view| &view.state).collect();
        catalog.set_value(VIEWS_KEY, serde_json::to_string(&states)?);
        catalog.set_value(OUTDATED_KEY, false.to_string());
        build::drop_spare_indexes(engine, catalog, &self.all).context("cannot drop an index")
    }
}

/// An error of a view's SQL, with the view's place.
fn failed(view: &View, error: anyhow::Error) -> anyhow::Error {
    if !crate::engine::is_about_sql(&error) {
        return error.context(view.about());
    }
    // The rest quotes SQL that the user did not write.
    let message = error.to_string();
    let message = message.lines().next().unwrap_or_default();
    let message = message.split(" in SELECT ").next().unwrap_or_default();
    // What DuckDB says of a row that it fails on goes on with the row's value, which is not to be logged.
    let is_about_a_row =
        message.split_once(" Error: ").is_some_and(|(kind, _)| !["Binder", "Catalog", "Parser"].contains(&kind));
    let message = match message.split_once(": ").filter(|_| is_about_a_row) {
        Some((kind, rest)) => {
            let words = rest.split(' ').take_while(|word| word.chars().all(|c| c.is_ascii_alphabetic()));
            format!("{kind}: {}", words.take(4).collect::<Vec<_>>().join(" "))
        }
        None => message.to_owned(),
    };
    fault!(
        Input, "{}: {message}", view.about();
        "mend the view's SQL, or declare the columns that it reads; DROP VIEW in --schema removes a view"
    )
}
