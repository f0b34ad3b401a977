//! The FROM and WHERE of a query, and the queries that find how its joined rows change when one table does.

use std::collections::BTreeSet;

use anyhow::Result;

use super::sql::{SIGN, among, any_of, every};
use super::terms::{Term, alias};
use crate::engine::Engine;
use crate::quote;

#[derive(Clone, Debug, Default)]
pub struct Source {
    pub inputs: Vec<Input>,
    pub filter: Option<Term>,
    /// What the joins and the filter need to be equal.
    pub equalities: Vec<[Term; 2]>,
}

#[derive(Clone, Debug, Default)]
pub struct Input {
    pub table: String,
    pub key: Vec<String>,
    /// It is on the right of a LEFT JOIN.
    pub is_outer: bool,
    pub on: Option<Term>,
    /// What `on` needs to be equal.
    pub equalities: Vec<[Term; 2]>,
    /// The columns that the query reads.
    pub columns: BTreeSet<String>,
}

/// When a probe runs, as against the write that it is about.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Moment {
    Before,
    After,
}

/// Joined rows that come or go.
pub struct Probe {
    /// A FROM and a WHERE clause.
    pub rows: String,
    /// The SQL of 1 for a row that comes, and of -1 for one that goes.
    pub sign: String,
}

impl Input {
    fn on(&self) -> &str {
        self.on.as_ref().map_or("TRUE", |on| &on.sql)
    }
}

impl Source {
    pub fn of_table(table: &str, columns: impl Iterator<Item = String>, filter: Option<Term>) -> Source {
        let input = Input { table: table.to_owned(), columns: columns.collect(), ..Input::default() };
        Source { inputs: vec![input], filter, equalities: Vec::new() }
    }

    pub fn positions(&self, table: &str) -> Vec<usize> {
        (0..self.inputs.len()).filter(|position| self.inputs[*position].table.eq_ignore_ascii_case(table)).collect()
    }

    /// The FROM and WHERE clauses, with the `relations` in the place of the tables at their positions.
    pub fn rows(&self, relations: &[(usize, String)], conditions: &[String]) -> String {
        let mut sql = String::new();
        for (position, input) in self.inputs.iter().enumerate() {
            let other = relations.iter().find(|(own, _)| *own == position);
            let relation = other.map_or_else(|| quote(&input.table), |(_, relation)| relation.clone());
            sql += &match (position, input.is_outer) {
                (0, _) => format!("FROM {relation} AS {}", alias(0)),
                (_, false) => format!(" JOIN {relation} AS {} ON {}", alias(position), input.on()),
                (_, true) => format!(" LEFT JOIN {relation} AS {} ON {}", alias(position), input.on()),
            };
        }
        format!("{sql} WHERE {}", every(self.filter.iter().map(|filter| &filter.sql).chain(conditions)))
    }

    /// The probes for a write to `table`, whose old and new rows are in `delta`. Those of both moments add up to the
    /// change in the joined rows.
    pub fn probes(&self, engine: &mut dyn Engine, table: &str, delta: &str, moment: Moment) -> Result<Vec<Probe>> {
        let sign = || if moment == Moment::Before { "-1" } else { "1" }.to_owned();
        let positions = self.positions(table);
        let [position] = positions[..] else {
            let slices = self.slices(engine, &positions, delta)?;
            return Ok(slices.into_iter().map(|rows| Probe { rows, sign: sign() }).collect());
        };
        let mut probes = Vec::from_iter((moment == Moment::Before).then(|| self.joined(position, delta)));
        // The rows on the left that are padded with NULLs, of those that may have gained or lost their last partner.
        if self.inputs[position].is_outer {
            let (name, on) = (alias(position), self.inputs[position].on());
            let alone = format!("NOT EXISTS (SELECT 1 FROM {} AS {name} WHERE {on})", quote(table));
            let nothing = format!("(SELECT * FROM {delta} LIMIT 0)");
            let rows = self.rows(&[(position, nothing)], &[self.meets(position, delta), alone]);
            probes.push(Probe { rows, sign: sign() });
        }
        Ok(probes)
    }

    /// Like [`Source::probes`], where all that matters of a row is the value of terms that read the positions `reads`.
    pub fn probes_for(
        &self,
        reads: u64,
        engine: &mut dyn Engine,
        table: &str,
        delta: &str,
        moment: Moment,
    ) -> Result<Vec<Probe>> {
        let [position] = self.positions(table)[..] else { return self.probes(engine, table, delta, moment) };
        let needed = self.needed_for(reads);
        let front = Source { inputs: self.inputs[..needed.max(position + 1)].to_vec(), ..self.clone() };
        match moment {
            _ if needed > position => front.probes(engine, table, delta, moment),
            Moment::Before => Ok(vec![front.joined(position, delta)]),
            Moment::After => Ok(Vec::new()),
        }
    }

    /// How many tables, from the left, decide the values of terms that read the positions `reads`.
    fn needed_for(&self, reads: u64) -> usize {
        let reads = reads | self.filter.as_ref().map_or(0, |filter| filter.reads);
        // An inner join is a filter too, and a term may fail on the rows that it keeps out.
        let last_inner = self.inputs.iter().rposition(|input| !input.is_outer).unwrap_or(0);
        ((u64::BITS - reads.leading_zeros()) as usize).max(last_inner + 1)
    }

    /// Whether the probes for such terms read `table` itself, and not just its delta.
    pub fn probes_read(&self, table: &str, reads: u64) -> bool {
        let [position] = self.positions(table)[..] else { return true };
        self.inputs[position].is_outer && self.needed_for(reads) > position
    }

    /// Whether a term follows from others, because those hold the whole key of the one table that it reads.
    pub fn follows_from(&self, term: &Term, others: &[Term]) -> bool {
        let position = term.reads.trailing_zeros() as usize;
        let Some(input) = self.inputs.get(position).filter(|_| term.reads.is_power_of_two()) else { return false };
        let key: Vec<_> = input.key.iter().map(|name| format!("{}.{}", alias(position), quote(name))).collect();
        let is = |term: &Term, column: &String| term.sql.eq_ignore_ascii_case(column);
        (!key.is_empty() && !key.iter().any(|column| is(term, column)))
            && key.iter().all(|column| others.iter().any(|other| is(other, column)))
    }

    /// The joined rows that hold a row of `delta`.
    fn joined(&self, position: usize, delta: &str) -> Probe {
        let mut inner = self.clone();
        inner.inputs[position].is_outer = false;
        Probe { rows: inner.rows(&[(position, delta.to_owned())], &[]), sign: format!("{}.{SIGN}", alias(position)) }
    }

    /// The condition that the left side of the join at `position` has a partner in `delta`.
    fn meets(&self, position: usize, delta: &str) -> String {
        let (input, name) = (&self.inputs[position], alias(position));
        let mut conditions = vec![format!("EXISTS (SELECT 1 FROM {delta} AS {name} WHERE {})", input.on())];
        // This follows from that, but lets SQLite start from the few rows of the delta.
        for [a, b] in &input.equalities {
            let (left, own) = if a.reads == 1 << position { (b, a) } else { (a, b) };
            if own.reads == 1 << position {
                conditions.insert(0, format!("{} IN (SELECT {} FROM {delta} AS {name})", left.sql, own.sql));
            }
        }
        every(&conditions)
    }

    /// For a table that is joined to itself: sets of joined rows that do not overlap, outside of which nothing changes.
    fn slices(&self, engine: &mut dyn Engine, positions: &[usize], delta: &str) -> Result<Vec<String>> {
        let (mut slices, mut earlier) = (Vec::new(), Vec::new());
        for &position in positions {
            let input = &self.inputs[position];
            let pair = |column: &String| (format!("{}.{}", alias(position), quote(column)), quote(column));
            let touched = match input.is_outer {
                true => vec![self.meets(position, delta)],
                false => among(engine, &input.columns.iter().map(pair).collect::<Vec<_>>(), delta)?,
            };
            let is_new = format!("{} IS NOT TRUE", any_of(&earlier));
            slices.extend(touched.iter().map(|touched| self.rows(&[], &[touched.clone(), is_new.clone()])));
            earlier.extend(touched);
        }
        Ok(slices)
    }
}
