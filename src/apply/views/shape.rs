//! Reads a query as joins, a filter, groups and a select list, or says why it is more than that.

use std::ops::ControlFlow;

use sqlparser::ast::{
    BinaryOperator, Distinct, Expr, GroupByExpr, Ident, JoinConstraint, JoinOperator, ObjectName, Query, Select,
    SelectItem, SelectItemQualifiedWildcardKind, SetExpr, TableFactor, WildcardAdditionalOptions, visit_expressions,
    visit_expressions_mut,
};

use super::functions::{aggregate, obstacle};
use super::source::{Input, Source};
use super::terms::{Exact, Term, Terms, alias, bare, verbatim};
use crate::quote;
use crate::value::Type;

/// Positions are bits of a `u64`, and SQLite joins no more than 64 tables either.
const MOST_TABLES: usize = 60;

/// Why a query is not stored as a table.
pub enum Obstacle {
    Unsupported(String),
    NoColumn(String),
}

pub type Read<T> = Result<T, Obstacle>;

pub fn unsupported<T>(why: impl Into<String>) -> Read<T> {
    Err(Obstacle::Unsupported(why.into()))
}

/// A table that a query reads.
#[derive(Clone, Debug)]
pub struct Relation {
    pub name: String,
    pub key: Vec<String>,
    /// Each column's name, its SQL type, and the type that this stands for.
    pub columns: Vec<(String, String, Option<Type>)>,
}

pub struct Shape {
    pub terms: Terms,
    pub source: Source,
    pub outputs: Vec<(String, Expr)>,
    /// `None` where nothing is aggregated.
    pub keys: Option<Vec<Expr>>,
    pub having: Option<Expr>,
    pub is_distinct: bool,
    /// It reads a column that has held only NULLs, whose type in DuckDB is text for now.
    pub reads_untyped: bool,
}

struct Named<'a> {
    name: String,
    relation: &'a Relation,
    /// The columns that USING has merged into those of a table further left.
    merged: Vec<String>,
}

struct Scope<'a> {
    relations: &'a [Relation],
    tables: Vec<Named<'a>>,
    shape: Shape,
}

pub fn read(query: &Query, relations: &[Relation], is_sqlite: bool) -> Read<Shape> {
    let select = only_select(query)?;
    let shape = Shape {
        terms: Terms::new(is_sqlite),
        source: Source::default(),
        outputs: Vec::new(),
        keys: None,
        having: None,
        is_distinct: select.distinct == Some(Distinct::Distinct),
        reads_untyped: false,
    };
    let mut scope = Scope { relations, tables: Vec::new(), shape };
    for from in &select.from {
        scope.join(&from.relation, false, &JoinConstraint::None)?;
        for join in &from.joins {
            use JoinOperator::*;
            match &join.join_operator {
                Join(on) | Inner(on) | CrossJoin(on) => scope.join(&join.relation, false, on)?,
                Left(on) | LeftOuter(on) => scope.join(&join.relation, true, on)?,
                _ => return unsupported("it has a join that is neither inner nor left"),
            }
        }
    }
    select.projection.iter().try_for_each(|item| scope.select(item))?;
    if let Some(filter) = &select.selection {
        let filter = scope.resolve(filter)?;
        scope.shape.source.equalities.extend(equalities(&scope.shape.terms, &filter));
        scope.shape.source.filter = Some(scope.shape.terms.plain(&filter));
    }
    scope.shape.having = select.having.as_ref().map(|having| scope.resolve(having)).transpose()?;
    scope.shape.keys = scope.keys(&select.group_by)?;
    Ok(scope.shape)
}

fn only_select(query: &Query) -> Read<&Select> {
    let select = match &*query.body {
        _ if query.with.as_ref().is_some_and(|with| with.recursive) => return unsupported("it is recursive"),
        _ if query.with.is_some() => return unsupported("it has a WITH clause"),
        _ if query.limit_clause.is_some() || query.fetch.is_some() => return unsupported("it has a LIMIT"),
        _ if query.order_by.is_some() => return unsupported("it has an ORDER BY, and a table keeps no order"),
        SetExpr::Query(inner) => return only_select(inner),
        SetExpr::Select(select) => select,
        SetExpr::SetOperation { op, .. } => return unsupported(format!("it has {op}")),
        _ => return unsupported("it is not a SELECT"),
    };
    // The parser knows the clauses of many dialects. Whatever is left when ours are taken out is one of those.
    let mut rest = select.clone();
    (rest.projection, rest.from, rest.selection, rest.having) = Default::default();
    (rest.group_by, rest.distinct) = (GroupByExpr::Expressions(Vec::new(), Vec::new()), None);
    match () {
        () if select.from.is_empty() => unsupported("it reads no table"),
        () if matches!(select.distinct, Some(Distinct::On(_))) => unsupported("it has DISTINCT ON"),
        () if select.qualify.is_some() || !select.named_window.is_empty() => unsupported("it has a window function"),
        () if rest.to_string().trim() != "SELECT" => unsupported(format!("it has the clause {rest}")),
        () => Ok(select),
    }
}

pub fn has_aggregate(expr: &Expr) -> bool {
    visit_expressions(expr, |part| aggregate(part).map_or(ControlFlow::Continue(()), |_| ControlFlow::Break(())))
        .is_break()
}

/// The pairs that a condition needs to be equal, each of which reads two different tables.
fn equalities(terms: &Terms, condition: &Expr) -> Vec<[Term; 2]> {
    match bare(condition) {
        Expr::BinaryOp { left, op: BinaryOperator::And, right } => {
            [equalities(terms, left), equalities(terms, right)].concat()
        }
        Expr::BinaryOp { left, op: BinaryOperator::Eq, right } => {
            let pair = [left, right].map(|side| terms.plain(side));
            let is_join = pair.iter().all(|side| side.reads.is_power_of_two()) && pair[0].reads != pair[1].reads;
            is_join.then_some(pair).into_iter().collect()
        }
        _ => Vec::new(),
    }
}

fn last_name(name: &ObjectName) -> String {
    name.0.last().and_then(|part| part.as_ident()).map_or_else(String::new, |ident| ident.value.clone())
}

impl Scope<'_> {
    fn join(&mut self, factor: &TableFactor, is_outer: bool, constraint: &JoinConstraint) -> Read<()> {
        let TableFactor::Table { name, alias: given, args: None, sample: None, version: None, .. } = factor else {
            return unsupported("it reads from a subquery or a function, not from a table");
        };
        let relation = self.relations.iter().find(|relation| relation.name.eq_ignore_ascii_case(&last_name(name)));
        let Some(relation) = relation.filter(|_| given.as_ref().is_none_or(|given| given.columns.is_empty())) else {
            return unsupported(format!("it renames the columns of {name}"));
        };
        let position = self.tables.len();
        if position == MOST_TABLES {
            return unsupported(format!("it joins more than {MOST_TABLES} tables"));
        }
        let name = given.as_ref().map_or_else(|| last_name(name), |given| given.name.value.clone());
        self.tables.push(Named { name, relation, merged: Vec::new() });
        self.shape.source.inputs.push(Input {
            table: relation.name.clone(),
            key: relation.key.clone(),
            is_outer,
            ..Input::default()
        });
        let on = match constraint {
            JoinConstraint::None => return Ok(()),
            JoinConstraint::On(on) => self.resolve(on)?,
            JoinConstraint::Using(names) => self.using(names)?,
            _ => return unsupported("it has a NATURAL join"),
        };
        let Shape { terms, source, .. } = &mut self.shape;
        let pairs = equalities(terms, &on);
        source.inputs[position].on = Some(terms.plain(&on));
        source.inputs[position].equalities = pairs.clone();
        source.equalities.extend(pairs);
        Ok(())
    }

    fn using(&mut self, names: &[ObjectName]) -> Read<Expr> {
        let position = self.tables.len() - 1;
        let both = |left, op, right| Expr::BinaryOp { left: Box::new(left), op, right: Box::new(right) };
        let mut all = verbatim("TRUE".to_owned());
        for name in names.iter().map(last_name) {
            self.tables[position].merged.push(name.clone());
            let sides = self.unqualified(&name).zip(self.column(position, &name));
            let (left, right) = sides.ok_or(Obstacle::NoColumn(name))?;
            all = both(all, BinaryOperator::And, both(left, BinaryOperator::Eq, right));
        }
        Ok(all)
    }

    fn column(&mut self, position: usize, name: &str) -> Option<Expr> {
        let columns = &self.tables[position].relation.columns;
        let (name, declared, ty) = columns.iter().find(|column| column.0.eq_ignore_ascii_case(name))?;
        self.shape.source.inputs[position].columns.insert(name.clone());
        let column = Term {
            sql: format!("{}.{}", alias(position), quote(name)),
            reads: 1 << position,
            declared: declared.clone(),
            exact: ty.as_ref().and_then(Exact::of),
            is_indexable: true,
        };
        // DuckDB would refuse to add up or compare the text that such a column is for now.
        let is_untyped = *ty == Some(Type::Null) && !self.shape.terms.is_sqlite;
        self.shape.reads_untyped |= is_untyped;
        let operand = if is_untyped {
            format!("NULL /* {position}.{} */", columns.iter().position(|c| c.0 == *name)?)
        } else {
            column.sql.clone()
        };
        Some(self.shape.terms.admit(operand, column))
    }

    fn is_merged(&self, position: usize, name: &str) -> bool {
        self.tables[position].merged.iter().any(|merged| merged.eq_ignore_ascii_case(name))
    }

    /// The engine refuses a name that two tables have.
    fn unqualified(&mut self, name: &str) -> Option<Expr> {
        (0..self.tables.len()).find_map(|at| if self.is_merged(at, name) { None } else { self.column(at, name) })
    }

    fn position_of(&self, table: &str) -> Option<usize> {
        self.tables.iter().position(|named| named.name.eq_ignore_ascii_case(table))
    }

    fn name(&mut self, parts: &[Ident]) -> Option<Expr> {
        let qualified = parts.get(1).and_then(|column| self.column(self.position_of(&parts[0].value)?, &column.value));
        let (column, members) = match qualified {
            Some(column) => (column, &parts[2..]),
            None => {
                let output = self.shape.outputs.iter().find(|(name, _)| name.eq_ignore_ascii_case(&parts[0].value));
                let output = output.map(|(_, expr)| Expr::Nested(Box::new(expr.clone())));
                let is_struct = parts.len() == 1 || !self.shape.terms.is_sqlite;
                (self.unqualified(&parts[0].value).or(output).filter(|_| is_struct)?, &parts[1..])
            }
        };
        if members.is_empty() {
            return Some(column);
        }
        let sql = members.iter().fold(format!("({column})"), |sql, member| format!("{sql}.{}", quote(&member.value)));
        let member = Term { sql: sql.clone(), ..self.shape.terms.plain(&column) };
        Some(self.shape.terms.admit(sql, member))
    }

    fn resolve(&mut self, expr: &Expr) -> Read<Expr> {
        if let Some(why) = obstacle(expr, self.shape.terms.is_sqlite) {
            return unsupported(why);
        }
        let mut resolved = expr.clone();
        let lacking = visit_expressions_mut(&mut resolved, |part| {
            let found = match part {
                Expr::Identifier(name) => self.name(std::slice::from_ref(name)),
                Expr::CompoundIdentifier(names) => self.name(names),
                Expr::Function(function) => {
                    function.name = vec![Ident::new(super::functions::name_of(function))].into();
                    return ControlFlow::Continue(());
                }
                _ => return ControlFlow::Continue(()),
            };
            let Some(found) = found else { return ControlFlow::Break(part.to_string()) };
            *part = found;
            ControlFlow::Continue(())
        });
        lacking.break_value().map_or(Ok(resolved), |name| Err(Obstacle::NoColumn(name)))
    }

    fn select(&mut self, item: &SelectItem) -> Read<()> {
        let is_plain = |options: &WildcardAdditionalOptions| options.to_string().is_empty();
        let (name, expr) = match item {
            SelectItem::ExprWithAlias { expr, alias } => (alias.value.clone(), expr),
            SelectItem::UnnamedExpr(expr) => match bare(expr) {
                Expr::Identifier(name) => (name.value.clone(), expr),
                Expr::CompoundIdentifier(names) => (names[names.len() - 1].value.clone(), expr),
                _ => (expr.to_string(), expr),
            },
            SelectItem::Wildcard(options) if is_plain(options) => {
                (0..self.tables.len()).for_each(|position| self.select_all(position, false));
                return Ok(());
            }
            SelectItem::QualifiedWildcard(SelectItemQualifiedWildcardKind::ObjectName(table), options)
                if is_plain(options)
                    && let Some(position) = self.position_of(&last_name(table)) =>
            {
                self.select_all(position, true);
                return Ok(());
            }
            _ => return unsupported(format!("it selects {item}")),
        };
        let expr = self.resolve(expr)?;
        self.shape.outputs.push((name, expr));
        Ok(())
    }

    fn select_all(&mut self, position: usize, with_merged: bool) {
        for (name, ..) in &self.tables[position].relation.columns {
            if with_merged || !self.is_merged(position, name) {
                let column = self.column(position, name).expect("it is one of the table's");
                self.shape.outputs.push((name.clone(), column));
            }
        }
    }

    fn keys(&mut self, group_by: &GroupByExpr) -> Read<Option<Vec<Expr>>> {
        let outputs: Vec<_> = self.shape.outputs.iter().map(|(_, expr)| expr.clone()).collect();
        let keys: Vec<_> = match group_by {
            GroupByExpr::All(more) if more.is_empty() => outputs
                .iter()
                .filter(|expr| !has_aggregate(expr) && self.shape.terms.plain(expr).reads != 0)
                .cloned()
                .collect(),
            GroupByExpr::Expressions(keys, more) if more.is_empty() => {
                let numbered = |key: &Expr| outputs.get(bare(key).to_string().parse::<usize>().ok()?.checked_sub(1)?);
                let mut key = |key: &Expr| match key {
                    Expr::Tuple(_) => unsupported("it has grouping sets"),
                    _ => numbered(key).cloned().map_or_else(|| self.resolve(key), Ok),
                };
                keys.iter().map(&mut key).collect::<Read<_>>()?
            }
            _ => return unsupported("it has grouping sets"),
        };
        Ok((!keys.is_empty() || self.shape.having.is_some() || outputs.iter().any(has_aggregate)).then_some(keys))
    }
}
