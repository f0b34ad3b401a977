//! Deciding what form a view takes, and making it in the database.

use std::collections::BTreeMap;

use anyhow::Result;
use arrow::array::AsArray;
use xxhash_rust::xxh3::xxh3_64;

use super::View;
use super::definition::Form;
use super::plan::{self, Stage};
use super::shape::{self, Obstacle, Relation};
use super::sql::is_sqlite;
use crate::apply::catalog::Catalog;
use crate::change::{RESERVED_PREFIX, position_of};
use crate::engine::{Engine, list};
use crate::value::Type;
use crate::{fault, quote};

const INDEX_PREFIX: &str = "_cdc_view_index_";

pub struct Builder<'a> {
    pub engine: &'a mut dyn Engine,
    pub catalog: &'a mut Catalog,
    /// The views that come earlier in the order.
    pub earlier: &'a [View],
}

impl Builder<'_> {
    /// Plans the view. It is made anew if it `is_outdated`, or is not what the plan would make. Returns whether it was.
    pub fn review(&mut self, view: &mut View, is_outdated: bool) -> Result<bool> {
        let name = view.name().to_owned();
        let (form, mut stages) = self.decide(view)?;
        let mut is_whole = form == view.state.form && !is_outdated;
        for stage in &stages {
            is_whole &= self.engine.describe(&stage.table)?.is_some();
        }
        if !is_whole {
            remove(self.engine, &name, &view.state.form)?;
            self.make(view, &form, &stages)?;
        }
        for stage in &mut stages {
            let stored = self.engine.describe(&stage.table)?.into_iter().flat_map(|table| table.columns);
            stage.columns = stored.map(|(name, declared, _)| (name, declared)).collect();
        }
        match &form {
            Form::Waiting { reason } => self.catalog.notice(format!("view {name:?} is waiting: {reason}")),
            Form::Ordinary { reason } if !is_whole => self
                .catalog
                .notice(format!("view {name:?} is an ordinary view, worked out at each read, because {reason}")),
            _ => {}
        }
        (view.state.form, view.stages) = (form, stages);
        Ok(!is_whole)
    }

    fn decide(&mut self, view: &View) -> Result<(Form, Vec<Stage>)> {
        let (declared, is_new) = (&view.state.declared, view.state.form == Form::New);
        let waiting = |reason: String| Ok((Form::Waiting { reason }, Vec::new()));
        let (mut relations, mut hindrance) = (Vec::new(), None);
        for table in &view.parsed.reads {
            match self.relation(table)? {
                Some((relation, why_not)) => {
                    relations.push(relation);
                    hindrance = hindrance.or(why_not);
                }
                None if declared.may_wait || !is_new => return waiting(format!("there is no table {table:?} yet")),
                None => return Err(self.no_table(table)),
            }
        }
        let shape = match hindrance {
            Some(why) => Err(Obstacle::Unsupported(why)),
            None => shape::read(&view.parsed.query, &relations, is_sqlite(self.engine)),
        };
        let has_had_events = |table: &String| self.catalog.table(table).is_none_or(|state| state.applied_at.is_some());
        let may_wait = !is_new || (declared.may_wait && !view.parsed.reads.iter().all(has_had_events));
        match &shape {
            // One that is an ordinary view for such a name has been found good by the engine.
            Err(Obstacle::NoColumn(name)) if may_wait && !matches!(view.state.form, Form::Ordinary { .. }) => {
                return waiting(format!("there is no column {name} yet"));
            }
            // SQLite would take a name in double quotes for text.
            Err(Obstacle::NoColumn(name)) if name.starts_with('"') => {
                return Err(fault!(Input, "there is no column {name}"));
            }
            Ok(shape) if shape.reads_untyped => {}
            _ => self.engine.execute(&format!("SELECT * FROM ({}) AS checked LIMIT 0", view.parsed.query))?,
        }
        let names = shape.as_ref().ok().map(|shape| column_names(&declared.columns, &shape.outputs)).transpose()?;
        Ok(match shape.and_then(|shape| plan::stages(&declared.name, &names.unwrap_or_default(), shape)) {
            Ok(stages) => (incremental(&stages, &relations), stages),
            Err(Obstacle::Unsupported(reason)) => (Form::Ordinary { reason }, Vec::new()),
            Err(Obstacle::NoColumn(name)) => (Form::Ordinary { reason: format!("{name} is not a column") }, Vec::new()),
        })
    }

    /// A table or view to read, and why its changes cannot be followed if they cannot.
    fn relation(&mut self, name: &str) -> Result<Option<(Relation, Option<String>)>> {
        let Some(mut existing) = self.engine.describe(name)? else { return Ok(None) };
        let state = self.catalog.table(name).filter(|state| !state.foreign && !state.columns.is_empty());
        for (column, _, ty) in &mut existing.columns {
            let kind = state.and_then(|state| Some(&state.columns[position_of(&state.columns, column)?].kind));
            if kind.is_some_and(|kind| kind.ty == Type::Null) {
                *ty = Some(Type::Null);
            }
        }
        let why_not = match () {
            () if existing.is_view => Some(format!("it reads {name:?}, which is an ordinary view")),
            () if state.is_some() || self.earlier.iter().any(|view| view.is(name)) => None,
            () => Some(format!("it reads {name:?}, which cdc did not create, so that others may change it")),
        };
        Ok(Some((
            Relation {
                name: existing.name,
                key: state.map_or_else(Vec::new, |state| state.key_columns().to_vec()),
                columns: existing.columns,
            },
            why_not,
        )))
    }

    fn no_table(&self, table: &str) -> anyhow::Error {
        let known = self.catalog.tables().map(|state| state.name.as_str()).chain(self.earlier.iter().map(View::name));
        match crate::config::closest(table, known) {
            Some(meant) => fault!(Input, "there is no table {table:?}"; "did you mean {meant:?}? If not, declare it"),
            None => fault!(Input, "there is no table {table:?}"; "declare it, with the columns that the view reads"),
        }
    }

    fn make(&mut self, view: &View, form: &Form, stages: &[Stage]) -> Result<()> {
        let (name, columns) = (view.name(), &view.state.declared.columns);
        if name.to_ascii_lowercase().starts_with(RESERVED_PREFIX) || self.engine.describe(name)?.is_some() {
            return Err(fault!(Input, "the name is taken"; "give the view another"));
        }
        if let Form::Ordinary { .. } = form {
            let columns = if columns.is_empty() {
                String::new()
            } else {
                format!("({})", list(columns.iter().map(|name| quote(name))))
            };
            let (name, query) = (quote(name), &view.parsed.query);
            self.engine.execute(&format!("CREATE VIEW {name} {columns} AS {query}; SELECT * FROM {name} LIMIT 0"))?;
        }
        for stage in stages {
            // The inputs' indexes help to fill the table, whose own is quicker to make after its rows.
            let (own, inputs): (Vec<_>, Vec<_>) =
                indexes(self.engine, self.catalog, stage).into_values().partition(|(table, _)| *table == stage.table);
            inputs.iter().try_for_each(|(_, sql)| self.engine.execute(sql))?;
            stage.create(self.engine)?;
            own.iter().try_for_each(|(_, sql)| self.engine.execute(sql))?;
        }
        Ok(())
    }
}

fn incremental(stages: &[Stage], relations: &[Relation]) -> Form {
    let queries = stages.iter().map(|stage| stage.query(&stage.source.rows(&[], &[])));
    let types = relations.iter().flat_map(|relation| &relation.columns).map(|(name, ty, _)| format!("{name} {ty}"));
    let signature = format!("{:016x}", xxh3_64(list(queries.chain(types)).as_bytes()));
    Form::Incremental { tables: stages.iter().map(|stage| stage.table.clone()).collect(), signature }
}

/// The declared names and then the query's own, of which a second `id` becomes `id_1`.
fn column_names<T>(declared: &[String], outputs: &[(String, T)]) -> Result<Vec<String>> {
    if declared.len() > outputs.len() {
        return Err(fault!(Input, "it names {} columns, and its query has {}", declared.len(), outputs.len()));
    }
    let mut names: Vec<String> = Vec::new();
    for name in declared.iter().chain(outputs.iter().skip(declared.len()).map(|(name, _)| name)) {
        if name.to_ascii_lowercase().starts_with(RESERVED_PREFIX) {
            return Err(fault!(Input, "no column's name may start with {RESERVED_PREFIX}"; "rename {name:?}"));
        }
        let mut choices = [name.clone()].into_iter().chain((1..).map(|n| format!("{name}_{n}")));
        names.extend(choices.find(|choice| !names.iter().any(|taken| taken.eq_ignore_ascii_case(choice))));
    }
    Ok(names)
}

/// Drops what was made for a view.
pub fn remove(engine: &mut dyn Engine, name: &str, form: &Form) -> Result<()> {
    match form {
        Form::New | Form::Waiting { .. } => Ok(()),
        Form::Ordinary { .. } => engine.execute(&format!("DROP VIEW IF EXISTS {}", quote(name))),
        Form::Incremental { tables, .. } => {
            tables.iter().try_for_each(|table| engine.execute(&format!("DROP TABLE IF EXISTS {}", quote(table))))
        }
    }
}

/// By its name, the table and the statement of each index that a stage needs. Stages that need the same one share it.
fn indexes(engine: &dyn Engine, catalog: &Catalog, stage: &Stage) -> BTreeMap<String, (String, String)> {
    let mut all = BTreeMap::new();
    for (table, expressions) in stage.indexes().into_iter().filter(|_| is_sqlite(engine)) {
        let expressions: Vec<_> = expressions
            .iter()
            .map(|sql| {
                sql.strip_prefix("(\"")
                    .and_then(|rest| rest.strip_suffix("\")"))
                    .filter(|name| !name.contains('"'))
                    .map_or(sql.clone(), quote)
            })
            .collect();
        let key = catalog.table(&table).map_or(&[][..], |state| state.key_columns());
        let is_sought = |column: &String| expressions.iter().any(|sql| sql.eq_ignore_ascii_case(&quote(column)));
        if key.is_empty() || !key.iter().all(is_sought) {
            let target = format!("{} ({})", quote(&table), list(expressions));
            let name = format!("{INDEX_PREFIX}{:016x}", xxh3_64(target.as_bytes()));
            all.insert(name.clone(), (table, format!("CREATE INDEX IF NOT EXISTS {name} ON {target}")));
        }
    }
    all
}

/// Drops the indexes that no view needs any more, since each slows every write.
pub fn drop_spare_indexes(engine: &mut dyn Engine, catalog: &Catalog, views: &[View]) -> Result<()> {
    if !is_sqlite(engine) {
        return Ok(());
    }
    let stages = views.iter().flat_map(|view| &view.stages);
    let needed: BTreeMap<_, _> = stages.flat_map(|stage| indexes(engine, catalog, stage)).collect();
    let made =
        engine.read(&format!("SELECT name FROM sqlite_master WHERE name GLOB '{INDEX_PREFIX}*'"), &[Type::Text])?;
    let mut spare = made[0].as_string::<i32>().iter().flatten().filter(|name| !needed.contains_key(*name));
    spare.try_for_each(|name| engine.execute(&format!("DROP INDEX {}", quote(name))))
}
