//! A view as a chain of stages, each a stored table that is kept equal to a simple query. The last is the view itself.

use std::ops::ControlFlow;

use sqlparser::ast::{DuplicateTreatment, Expr, Function, FunctionArguments, VisitMut, VisitorMut, visit_expressions};

use super::functions::{aggregate, arguments, name_of};
use super::shape::{Read, Shape, unsupported};
use super::source::Source;
use super::sql::group_by;
use super::terms::{Exact, Term, Terms, alias, bare};
use crate::engine::{list, sqlite_decimal_type};
use crate::quote;

/// The column of a table of running totals that counts each group's rows.
pub const ROW_COUNT: &str = "_cdc_a0";

#[derive(Clone, Debug)]
pub struct Stage {
    pub table: String,
    /// Each column's name and SQL type.
    pub columns: Vec<(String, String)>,
    pub source: Source,
    pub work: Work,
}

#[derive(Clone, Debug)]
pub enum Work {
    /// One row of these values for each joined row.
    Rows(Vec<String>),
    Groups(Groups),
}

#[derive(Clone, Debug, Default)]
pub struct Groups {
    pub keys: Vec<Term>,
    /// How many of the keys, from the first, a touched group is found by. The rest follow from those.
    pub sought: usize,
    /// The stored column that holds each key.
    pub key_columns: Vec<String>,
    pub totals: Vec<Total>,
    /// Changes are added to the stored totals. Otherwise each group that changes is worked out again.
    pub is_running: bool,
    /// The select list and the condition that make the stored rows, where those are not just the keys and totals.
    pub finish: Option<(Vec<String>, String)>,
}

#[derive(Clone, Debug)]
pub struct Total {
    pub sql: String,
    pub declared: String,
    pub merge: Merge,
}

/// How the total of some rows follows from the totals of its parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Merge {
    Add,
    /// With the functions that `cdc` gives SQLite.
    AddExactly,
    Least,
    Greatest,
    /// It does not: a float sum would drift, and distinct values may be in several parts.
    Never,
}

pub fn key_name(index: usize) -> String {
    format!("_cdc_k{index}")
}

pub fn total_name(index: usize) -> String {
    format!("_cdc_a{index}")
}

impl Groups {
    /// The positions in the FROM clause that the sought keys read.
    pub fn reads(&self) -> u64 {
        self.keys[..self.sought].iter().fold(0, |reads, key| reads | key.reads)
    }

    /// The keys and the totals under their names.
    pub fn select_list(&self) -> Vec<String> {
        let keys = self.keys.iter().enumerate().map(|(n, key)| format!("{} AS {}", key.sql, key_name(n)));
        keys.chain(self.totals.iter().enumerate().map(|(n, total)| format!("{} AS {}", total.sql, total_name(n))))
            .collect()
    }

    fn columns(&self) -> Vec<(String, String)> {
        let keys = self.keys.iter().enumerate().map(|(n, key)| (key_name(n), key.declared.clone()));
        keys.chain(self.totals.iter().enumerate().map(|(n, total)| (total_name(n), total.declared.clone()))).collect()
    }
}

impl Stage {
    /// The stage's rows for some of the joined rows, which are given as a FROM and a WHERE clause.
    pub fn query(&self, rows: &str) -> String {
        let named = |values: &[String]| {
            list(values.iter().zip(&self.columns).map(|(value, (name, _))| format!("{value} AS {}", quote(name))))
        };
        match &self.work {
            Work::Rows(values) => format!("SELECT {} {rows}", named(values)),
            Work::Groups(groups) => {
                let totals = format!("SELECT {} {rows} {}", list(groups.select_list()), group_by(groups.keys.len()));
                let Some((values, having)) = &groups.finish else { return totals };
                format!("SELECT {} FROM ({totals}) AS {} WHERE {having}", named(values), alias(0))
            }
        }
    }

    pub fn names(&self) -> Vec<String> {
        self.columns.iter().map(|(name, _)| quote(name)).collect()
    }

    /// What SQLite is to find rows by: each a table, and the expressions of an index on it.
    pub fn indexes(&self) -> Vec<(String, Vec<String>)> {
        /// Enough columns to tell nearly all rows apart, without copying a wide table whole.
        const LEADING_COLUMNS: usize = 8;
        let index = |position: usize, terms: Vec<&Term>| {
            let own = terms.into_iter().filter(|term| term.reads == 1 << position && term.is_indexable);
            let unqualified = |term: &Term| term.sql.replace(&format!("{}.", alias(position)), "");
            (self.source.inputs[position].table.clone(), own.map(unqualified).collect::<Vec<_>>())
        };
        let (mut indexes, positions) = (Vec::new(), 0..self.source.inputs.len());
        for (own, other) in positions.clone().flat_map(|own| positions.clone().map(move |other| (own, other))) {
            let joining =
                self.source.equalities.iter().filter(|pair| pair[0].reads | pair[1].reads == 1 << own | 1 << other);
            indexes.push(index(own, joining.flatten().collect()));
        }
        match &self.work {
            Work::Rows(_) => {
                indexes.push((self.table.clone(), self.names().into_iter().take(LEADING_COLUMNS).collect()))
            }
            Work::Groups(groups) => {
                indexes.push((self.table.clone(), groups.key_columns.iter().map(|name| quote(name)).collect()));
                if groups.totals.iter().any(|total| !matches!(total.merge, Merge::Add | Merge::AddExactly)) {
                    indexes.extend(
                        positions.map(|position| index(position, groups.keys[..groups.sought].iter().collect())),
                    );
                }
            }
        }
        indexes.retain(|(_, expressions)| !expressions.is_empty());
        indexes
    }
}

/// The stages of a view whose columns have these names.
pub fn stages(view: &str, names: &[String], mut shape: Shape) -> Read<Vec<Stage>> {
    if names.iter().any(|name| name.eq_ignore_ascii_case("rowid")) {
        return unsupported("it has a column named rowid, which is how its rows would be found");
    }
    let mut stages = Vec::new();
    let last = |source: Source, values: &[Term], work: Work| {
        let columns = names.iter().zip(values).map(|(name, value)| (name.clone(), value.declared.clone())).collect();
        Stage { table: view.to_owned(), columns, source, work }
    };
    let values = |shape: &Shape| shape.outputs.iter().map(|(_, expr)| shape.terms.value(expr)).collect::<Vec<_>>();
    let sql = |values: &[Term]| values.iter().map(|value| value.sql.clone()).collect::<Vec<_>>();
    while let Some(keys) = next_keys(&mut shape) {
        let mut groups = group(&mut shape, &keys)?;
        let (values, having) = (values(&shape), shape.having.take().map(|having| shape.terms.plain(&having)));
        let shown = |n: usize| values.iter().position(|value| value.sql == format!("{}.{}", alias(0), key_name(n)));
        let shown: Option<Vec<_>> = (0..keys.len()).map(|n| Some(names[shown(n)?].clone())).collect();
        // A view that shows all its keys needs no table behind it to find a group's row.
        if let Some(key_columns) = shown.filter(|_| !groups.is_running && !shape.is_distinct) {
            let having = having.map_or("TRUE".to_owned(), |having| having.sql);
            (groups.key_columns, groups.finish) = (key_columns, Some((sql(&values), having)));
            stages.push(last(shape.source, &values, Work::Groups(groups)));
            return Ok(stages);
        }
        let (table, columns) = (format!("_cdc_groups{}_{view}", stages.len() + 1), groups.columns());
        let next = Source::of_table(&table, columns.iter().map(|(name, _)| name.clone()), having);
        let source = std::mem::replace(&mut shape.source, next);
        stages.push(Stage { table, columns, source, work: Work::Groups(groups) });
    }
    let values = values(&shape);
    stages.push(last(shape.source, &values, Work::Rows(sql(&values))));
    Ok(stages)
}

/// The keys of GROUP BY, and then those of DISTINCT.
fn next_keys(shape: &mut Shape) -> Option<Vec<Expr>> {
    shape.keys.take().or_else(|| {
        std::mem::take(&mut shape.is_distinct).then(|| shape.outputs.iter().map(|(_, expr)| expr.clone()).collect())
    })
}

/// Takes the keys and aggregates out of the select list and HAVING, which then read the table of groups.
fn group(shape: &mut Shape, keys: &[Expr]) -> Read<Groups> {
    let terms: Vec<_> = keys.iter().map(|key| shape.terms.value(key)).collect();
    let (implied, sought): (Vec<_>, Vec<_>) =
        keys.iter().partition(|key| shape.source.follows_from(&shape.terms.value(key), &terms));
    let keys = [&sought[..], &implied].concat();
    let mut grouper = Grouper {
        inner: &shape.terms,
        outer: Terms::new(shape.terms.is_sqlite),
        key_texts: keys.iter().map(|key| bare(key).to_string()).collect(),
        groups: Groups {
            keys: keys.iter().map(|key| shape.terms.value(key)).collect(),
            key_columns: (0..keys.len()).map(key_name).collect(),
            ..Groups::default()
        },
    };
    let mut exprs: Vec<_> = shape.outputs.iter_mut().map(|(_, expr)| expr).chain(&mut shape.having).collect();
    let mut merges = Vec::new();
    for expr in &exprs {
        let _ = visit_expressions(&**expr, |part| {
            merges.extend(aggregate(part).map(|call| grouper.merge_of(call)));
            ControlFlow::<()>::Continue(())
        });
    }
    // DuckDB has no index to find a lost extreme by. Across a join, looking for one costs more scans than regrouping.
    let scans_anyway = !shape.terms.is_sqlite && shape.source.inputs.len() > 1;
    let regroups =
        |merge: &Merge| *merge == Merge::Never || (scans_anyway && matches!(merge, Merge::Least | Merge::Greatest));
    grouper.groups.is_running = !merges.iter().any(regroups);
    grouper.groups.sought = if grouper.groups.is_running { keys.len() } else { sought.len() };
    if grouper.groups.is_running {
        grouper.total("count(*)".to_owned(), "BIGINT", Merge::Add);
    }
    if exprs.iter_mut().any(|expr| VisitMut::visit(*expr, &mut grouper).is_break()) {
        return unsupported("it shows a column that is neither grouped nor aggregated");
    }
    let Grouper { outer, groups, .. } = grouper;
    shape.terms = outer;
    Ok(groups)
}

struct Grouper<'a> {
    /// The columns of the joined rows, and those of the groups.
    inner: &'a Terms,
    outer: Terms,
    key_texts: Vec<String>,
    groups: Groups,
}

fn is_distinct(call: &Function) -> bool {
    matches!(&call.args, FunctionArguments::List(list) if list.duplicate_treatment == Some(DuplicateTreatment::Distinct))
}

impl Grouper<'_> {
    fn argument(&self, call: &Function) -> Term {
        match arguments(call).first() {
            Some(argument) if self.inner.is_sqlite => self.inner.value(argument),
            Some(argument) => Term { sql: argument.to_string(), ..self.inner.value(argument) },
            None => Term { sql: "*".to_owned(), ..Term::default() },
        }
    }

    fn merge_of(&self, call: &Function) -> Merge {
        match (name_of(call).as_str(), self.argument(call).exact) {
            ("min", _) => Merge::Least,
            ("max", _) => Merge::Greatest,
            _ if is_distinct(call) => Merge::Never,
            ("count", _) => Merge::Add,
            (_, Some(_)) if self.inner.is_sqlite => Merge::AddExactly,
            ("sum", Some(_)) => Merge::Add,
            // DuckDB divides for AVG in a precision that SQL cannot ask for.
            _ => Merge::Never,
        }
    }

    /// The SQL of the column that holds a total.
    fn total(&mut self, sql: String, declared: &str, merge: Merge) -> String {
        let totals = &mut self.groups.totals;
        let index = totals.iter().position(|total| total.sql == sql).unwrap_or_else(|| {
            totals.push(Total { sql, declared: declared.to_owned(), merge });
            totals.len() - 1
        });
        format!("{}.{}", alias(0), total_name(index))
    }

    fn aggregate(&mut self, call: &Function) -> Expr {
        let (name, argument, merge) = (name_of(call), self.argument(call), self.merge_of(call));
        let filter = call.filter.as_ref().map_or_else(String::new, |filter| format!(" FILTER (WHERE {filter})"));
        let distinct = if is_distinct(call) { "DISTINCT " } else { "" };
        let of = |function: &str| format!("{function}({distinct}{}){filter}", argument.sql);
        let column = |sql: String, declared: &str, exact| Term {
            sql,
            declared: declared.to_owned(),
            exact,
            reads: 1,
            is_indexable: false,
        };
        let term = match (name.as_str(), argument.exact) {
            ("count", _) => column(self.total(of("count"), "BIGINT", merge), "BIGINT", Some(Exact::Integer)),
            ("min" | "max", exact) => {
                column(self.total(of(&name), &argument.declared, merge), &argument.declared, exact)
            }
            (_, Some(exact)) if self.inner.is_sqlite || (name == "sum" && self.groups.is_running) => {
                let declared = sqlite_decimal_type(exact.scale());
                let sum = self.total(of(if self.inner.is_sqlite { "_cdc_sum" } else { "sum" }), &declared, merge);
                let count = self.total(of("count"), "BIGINT", if is_distinct(call) { merge } else { Merge::Add });
                match name.as_str() {
                    // A running sum whose last value has gone is 0, where SQL's is NULL.
                    "sum" => column(
                        format!("(CASE WHEN {count} > 0 THEN {sum} END)"),
                        &declared,
                        Some(Exact::Decimal(exact.scale())),
                    ),
                    _ => column(format!("(CAST({sum} AS REAL) / {count})"), "DOUBLE", None),
                }
            }
            _ => column(self.total(of(&name), "", merge), "", None),
        };
        let operand = match self.inner.is_sqlite {
            // A sum of many digits is held as text, which would compare as greater than any number.
            true if name == "sum" && term.exact.is_some() => format!("({} + 0)", term.sql),
            // A column converts what it is compared with to its own type, and an aggregate does not.
            true => format!("(+{})", term.sql),
            false => term.sql.clone(),
        };
        self.outer.admit(operand, term)
    }
}

impl VisitorMut for Grouper<'_> {
    type Break = ();

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<()> {
        let text = bare(expr).to_string();
        // A constant is itself, and may be the argument of a function that takes nothing else.
        let is_constant = self.inner.plain(expr).reads == 0;
        if let Some(index) = self.key_texts.iter().position(|key| *key == text && !is_constant) {
            let sql = format!("{}.{}", alias(0), key_name(index));
            let key = Term { sql: sql.clone(), reads: 1, ..self.groups.keys[index].clone() };
            *expr = self.outer.admit(if text.starts_with("NULL /*") { text } else { sql }, key);
        } else if let Some(call) = aggregate(expr) {
            *expr = self.aggregate(&call.clone());
        } else if self.inner.column(expr).is_some() {
            return ControlFlow::Break(());
        }
        ControlFlow::Continue(())
    }
}
