//! What is stored of each view, and the order in which views depend on each other.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use sqlparser::ast::{Expr, Ident, Query, Statement, TableAlias, TableFactor, VisitMut, VisitorMut};
use sqlparser::dialect::GenericDialect;
use sqlparser::parser::Parser;

use super::functions::{arguments, name_of};
use super::terms::verbatim;
use crate::apply::{META_TABLE, Stored};
use crate::config::{DeclaredView, copy_name};
use crate::fault;

/// The keys in the bookkeeping of the views, and of the mark that their tables were changed behind their backs.
pub const VIEWS_KEY: &str = "views";
pub const OUTDATED_KEY: &str = "views_outdated";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ViewState {
    #[serde(flatten)]
    pub declared: DeclaredView,
    pub form: Form,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Form {
    /// Only just declared.
    New,
    /// A table or column that it reads has not come.
    Waiting { reason: String },
    /// A view of the engine's own.
    Ordinary { reason: String },
    /// The signature is a hash of how the tables were filled, and from columns of what types.
    Incremental { tables: Vec<String>, signature: String },
}

impl Stored {
    pub fn views(&self) -> Result<Vec<ViewState>> {
        let Some(views) = self.values.get(VIEWS_KEY) else { return Ok(Vec::new()) };
        serde_json::from_str(views).with_context(|| format!("{META_TABLE} is damaged at {VIEWS_KEY:?}"))
    }
}

/// A view's query in the names of the copy.
#[derive(Clone)]
pub struct Parsed {
    pub query: Query,
    /// The tables and views that it reads, in lower case.
    pub reads: BTreeSet<String>,
}

impl Parsed {
    pub fn new(view: &DeclaredView, is_sqlite: bool) -> Result<Parsed> {
        let parsed = Parser::parse_sql(&GenericDialect {}, &view.query);
        let mut query = match &parsed.map_err(|error| fault!(Input, "{}: {error}", view.about()))?[..] {
            [Statement::Query(query)] => Query::clone(query),
            _ => return Err(fault!(Input, "{} is to be one query", view.about())),
        };
        let mut namer = Namer { is_sqlite, own: BTreeSet::new(), reads: BTreeSet::new() };
        let _ = query.visit(&mut namer);
        Ok(Parsed { query, reads: &namer.reads - &namer.own })
    }
}

struct Namer {
    is_sqlite: bool,
    /// The names that WITH clauses give.
    own: BTreeSet<String>,
    reads: BTreeSet<String>,
}

impl VisitorMut for Namer {
    type Break = ();

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<()> {
        let named = query.with.iter().flat_map(|with| &with.cte_tables);
        self.own.extend(named.map(|table| table.alias.name.value.to_ascii_lowercase()));
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<()> {
        if let TableFactor::Table { name, alias, args: None, .. } = factor {
            let parts: Vec<_> = name.0.iter().filter_map(|part| part.as_ident().cloned()).collect();
            let table = match &parts[..] {
                [schema, table] if schema.value.eq_ignore_ascii_case("main") => table.value.clone(),
                _ => copy_name(name),
            };
            self.reads.insert(table.to_ascii_lowercase());
            if let [_, .., last] = &parts[..] {
                alias.get_or_insert(TableAlias { explicit: true, name: last.clone(), columns: Vec::new(), at: None });
                *name = vec![Ident::with_quote('"', table)].into();
            }
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<()> {
        if matches!(expr, Expr::Function(call) if self.is_sqlite && name_of(call) == "now" && arguments(call).is_empty())
        {
            *expr = verbatim("CURRENT_TIMESTAMP".to_owned());
        }
        ControlFlow::Continue(())
    }
}

/// The views, each after those that it reads.
pub fn in_order(mut left: Vec<(ViewState, Parsed)>) -> Result<Vec<(ViewState, Parsed)>> {
    let mut ordered = Vec::new();
    while let Some((first, _)) = left.first() {
        let names: BTreeSet<_> = left.iter().map(|(state, _)| state.declared.name.to_ascii_lowercase()).collect();
        let Some(ready) = left.iter().position(|(_, parsed)| parsed.reads.is_disjoint(&names)) else {
            return Err(fault!(
                Input, "{} reads itself, or views that read each other", first.declared.about();
                "write a recursive query with WITH RECURSIVE"
            ));
        };
        ordered.push(left.remove(ready));
    }
    Ok(ordered)
}

/// Declared views in such an order, each with the names that it reads, in lower case.
pub fn views_in_order(views: Vec<DeclaredView>) -> Result<Vec<(DeclaredView, BTreeSet<String>)>> {
    let parse =
        |declared| Parsed::new(&declared, false).map(|parsed| (ViewState { declared, form: Form::New }, parsed));
    let ordered = in_order(views.into_iter().map(parse).collect::<Result<_>>()?)?;
    Ok(ordered.into_iter().map(|(state, parsed)| (state.declared, parsed.reads)).collect())
}
