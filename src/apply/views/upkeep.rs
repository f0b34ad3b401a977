//! Keeping one stage current. While its inputs are written, what that does to it gathers in a pending table. At the
//! end of the transaction this becomes a delta of its own rows, which is written and passed on to the stages after it.

use anyhow::Result;
use arrow::array::AsArray;

use super::plan::{Groups, Merge, ROW_COUNT, Stage, Total, Work, key_name, total_name};
use super::source::Moment;
use super::sql::{SIGN, among, create_delta, group_by, is_sqlite, weigh};
use super::terms::alias;
use crate::engine::{Engine, all_of, list};
use crate::quote;
use crate::value::Type;

/// The keys of the groups that are to be worked out again.
const DIRTY: &str = "_cdc_dirty";

impl Stage {
    pub fn create(&self, engine: &mut dyn Engine) -> Result<()> {
        let (table, query) = (quote(&self.table), self.query(&self.source.rows(&[], &[])));
        let mut types: Vec<_> = self.columns.iter().map(|(_, declared)| declared.clone()).collect();
        if !is_sqlite(engine) {
            let own = engine.read(&format!("SELECT column_type FROM (DESCRIBE {query})"), &[Type::Text])?;
            // Older clients have no column type for a bare NULL.
            types = own[0].as_string::<i32>().iter().flatten().map(|ty| ty.replace("\"NULL\"", "INTEGER")).collect();
        }
        let columns = list(self.names().iter().zip(types).map(|(name, ty)| format!("{name} {ty}")));
        engine.execute(&format!("CREATE TABLE {table} ({columns}); INSERT INTO {table} {query}"))
    }

    pub fn pending(&self) -> String {
        quote(&format!("_cdc_pending_{}", self.table))
    }

    /// Whether [`Stage::observe`] needs to see `table` as it was before a write.
    pub fn looks_back_at(&self, table: &str) -> bool {
        match &self.work {
            Work::Groups(groups) if !groups.is_running => self.source.probes_read(table, groups.reads()),
            _ => self.source.probes_read(table, u64::MAX),
        }
    }

    /// The queries for what a write to `table` adds to the pending table.
    pub fn observe(&self, engine: &mut dyn Engine, table: &str, delta: &str, moment: Moment) -> Result<Vec<String>> {
        if let Work::Groups(groups @ Groups { is_running: false, .. }) = &self.work {
            let keys = list(groups.select_list().into_iter().take(groups.sought).chain([format!("1 AS {SIGN}")]));
            let probes = self.source.probes_for(groups.reads(), engine, table, delta, moment)?;
            return Ok(probes.iter().map(|probe| format!("SELECT DISTINCT {keys} {}", probe.rows)).collect());
        }
        let query = |probe: &super::source::Probe| match &self.work {
            Work::Rows(values) => {
                let values = list(values.iter().zip(self.names()).map(|(value, name)| format!("{value} AS {name}")));
                format!("SELECT {} AS {SIGN}, {values} {}", probe.sign, probe.rows)
            }
            Work::Groups(groups) => {
                let (totals, grouping) = (list(groups.select_list()), group_by(groups.keys.len() + 1));
                format!("SELECT {} AS {SIGN}, {totals} {} {grouping}", probe.sign, probe.rows)
            }
        };
        Ok(self.source.probes(engine, table, delta, moment)?.iter().map(query).collect())
    }

    /// Makes `delta` of what is pending. Unless it is `passed_on`, it may lack the rows that go.
    pub fn prepare(&self, engine: &mut dyn Engine, delta: &str, passed_on: bool) -> Result<()> {
        create_delta(engine, delta, &self.names(), &self.table)?;
        let Work::Groups(groups) = &self.work else { return self.net(engine, delta) };
        if passed_on || groups.is_running {
            for stored in self.pending_groups(engine, groups)? {
                let table = quote(&self.table);
                engine.execute(&format!("INSERT INTO {delta} SELECT *, -1 FROM {table} WHERE {stored}"))?;
            }
        }
        if groups.is_running {
            self.add_up(engine, groups, delta)
        } else {
            self.regroup(engine, groups, &self.pending(), delta)
        }
    }

    pub fn write(&self, engine: &mut dyn Engine, delta: &str) -> Result<()> {
        let (table, names) = (quote(&self.table), list(self.names()));
        let gone = match &self.work {
            Work::Groups(groups) => self.pending_groups(engine, groups)?,
            Work::Rows(_) => self.copies_to_delete(engine, delta)?.into_iter().collect(),
        };
        gone.iter().try_for_each(|gone| engine.execute(&format!("DELETE FROM {table} WHERE {gone}")))?;
        engine.execute(&format!("INSERT INTO {table} SELECT {names} FROM {delta} WHERE {SIGN} > 0"))
    }

    /// What tells two rows apart. To the engines 1 equals 1.0, 0.0 equals -0.0, and a month equals 30 days.
    fn identity(&self, is_sqlite: bool, owner: &str) -> Vec<String> {
        let mut all = Vec::new();
        for (name, declared) in &self.columns {
            let column = format!("{owner}.{}", quote(name));
            if is_sqlite && declared.is_empty() {
                all.push(format!("typeof({column})"));
            } else if !is_sqlite && ["INTERVAL", "DOUBLE", "FLOAT"].iter().any(|ty| declared.contains(ty)) {
                all.push(format!("CAST({column} AS VARCHAR)"));
            }
            all.push(column);
        }
        all
    }

    /// Lets the pending rows that come and go cancel out.
    fn net(&self, engine: &mut dyn Engine, delta: &str) -> Result<()> {
        let (names, identity) = (list(self.names()), list(self.identity(is_sqlite(engine), "pending")));
        engine.execute(&format!(
            "INSERT INTO {delta} SELECT {names}, {SIGN} FROM (
               SELECT *, sum({SIGN}) OVER (PARTITION BY {identity}) AS _cdc_net,
                      row_number() OVER (PARTITION BY {identity}, {SIGN}) AS _cdc_nth FROM {} AS pending
             ) AS counted WHERE _cdc_nth <= _cdc_net * {SIGN}",
            self.pending()
        ))
    }

    /// The condition that picks one stored row for each that goes, however many equal it.
    fn copies_to_delete(&self, engine: &mut dyn Engine, delta: &str) -> Result<Option<String>> {
        if !engine.any(&format!("SELECT 1 FROM {delta} WHERE {SIGN} < 0"))? {
            return Ok(None);
        }
        let [stored, gone] = ["stored", "gone"].map(|owner| self.identity(is_sqlite(engine), owner));
        let equal: Vec<_> = stored.iter().zip(&gone).map(|(a, b)| format!("({a} IS NOT DISTINCT FROM {b})")).collect();
        let (names, table, identity, equal) = (list(self.names()), quote(&self.table), list(gone), all_of(&equal));
        // To SQLite a CROSS JOIN says which table to start from.
        Ok(Some(format!(
            "rowid IN (SELECT id FROM (
               SELECT stored.rowid AS id, _cdc_copies, row_number() OVER (PARTITION BY _cdc_first) AS nth
               FROM (SELECT {names}, count(*) AS _cdc_copies, min(rowid) AS _cdc_first FROM {delta} AS gone
                     WHERE {SIGN} < 0 GROUP BY {identity}) AS gone
               CROSS JOIN {table} AS stored WHERE {equal}
             ) AS found WHERE nth <= _cdc_copies)"
        )))
    }

    /// The conditions that a stored row is of a pending group.
    fn pending_groups(&self, engine: &mut dyn Engine, groups: &Groups) -> Result<Vec<String>> {
        let pair = |(n, column): (usize, &String)| (format!("{}.{}", quote(&self.table), quote(column)), key_name(n));
        among(
            engine,
            &groups.key_columns[..groups.sought].iter().enumerate().map(pair).collect::<Vec<_>>(),
            &self.pending(),
        )
    }

    /// Adds to `delta` the rows of the groups whose keys are in `touched`, worked out from the inputs.
    fn regroup(&self, engine: &mut dyn Engine, groups: &Groups, touched: &str, delta: &str) -> Result<()> {
        let pairs = |reads: u64| {
            let keys = groups.keys[..groups.sought].iter().enumerate().filter(|(_, key)| key.reads & !reads == 0);
            keys.map(|(n, key)| (key.sql.clone(), key_name(n))).collect::<Vec<_>>()
        };
        // A query with no keys has a row even where it reads none.
        if groups.keys.is_empty() && !engine.any(&format!("SELECT 1 FROM {touched}"))? {
            return Ok(());
        }
        // DuckDB would join the whole tables first. Only plain columns are safe to look at ahead of the filter.
        let (mut narrowed, mut is_enough) = (Vec::new(), groups.keys.is_empty());
        for (position, input) in self.source.inputs.iter().enumerate().filter(|_| self.source.inputs.len() > 1) {
            let mut own = pairs(1 << position);
            own.retain(|(sql, _)| !sql.starts_with('('));
            if !is_sqlite(engine) && !input.is_outer && !own.is_empty() {
                let (table, name, condition) =
                    (quote(&input.table), alias(position), among(engine, &own, touched)?.concat());
                narrowed.push((position, format!("(SELECT * FROM {table} AS {name} WHERE {condition})")));
                is_enough |= own.len() == groups.sought;
            }
        }
        let conditions = if is_enough { vec!["TRUE".to_owned()] } else { among(engine, &pairs(u64::MAX), touched)? };
        conditions.into_iter().try_for_each(|condition| {
            let query = self.query(&self.source.rows(&narrowed, &[condition]));
            engine.execute(&format!("INSERT INTO {delta} SELECT *, 1 FROM ({query}) AS regrouped"))
        })
    }

    /// Adds the pending totals to the stored ones, which `delta` holds. A group that may have lost its least or
    /// greatest value is worked out again.
    fn add_up(&self, engine: &mut dyn Engine, groups: &Groups, delta: &str) -> Result<()> {
        let (names, keys) = (list(self.names()), &groups.key_columns);
        let merged = |select: Vec<String>, having: String| {
            format!(
                "SELECT {} FROM (SELECT {names}, 1 AS {SIGN} FROM {delta} WHERE {SIGN} < 0
                   UNION ALL SELECT {names}, {SIGN} FROM {}) AS parts {} HAVING {having}",
                list(keys.iter().cloned().chain(select)),
                self.pending(),
                group_by(keys.len())
            )
        };
        let totals = || groups.totals.iter().enumerate().map(|(n, total)| (total_name(n), total));
        let holds: Vec<_> = totals().filter_map(|(name, total)| total.still_holds(&name)).collect();
        // With no keys there is one row, even for no rows of input.
        let lives = format!("sum({ROW_COUNT} * {SIGN}) >= {}", usize::from(!keys.is_empty()));
        let sums = totals().map(|(name, total)| total.merged(&name)).chain(["1".to_owned()]).collect();
        engine.execute(&format!("INSERT INTO {delta} {}", merged(sums, format!("{lives} AND {}", all_of(&holds)))))?;
        if holds.is_empty() {
            return Ok(());
        }
        let dirty = merged(vec!["count(*) AS parts".to_owned()], format!("{lives} AND NOT {}", all_of(&holds)));
        engine.execute(&format!("CREATE TEMP TABLE {DIRTY} AS {dirty}"))?;
        if engine.any(&format!("SELECT 1 FROM {DIRTY}"))? {
            weigh(engine, DIRTY)?;
            self.regroup(engine, groups, DIRTY, delta)?;
        }
        engine.execute(&format!("DROP TABLE {DIRTY}"))
    }
}

impl Total {
    fn merged(&self, name: &str) -> String {
        match self.merge {
            Merge::Add => format!("sum(CASE WHEN {SIGN} > 0 THEN {name} ELSE -{name} END)"),
            Merge::AddExactly => format!("_cdc_sum(_cdc_exact('*', {name}, {SIGN}))"),
            Merge::Least => format!("min({name}) FILTER (WHERE {SIGN} > 0)"),
            Merge::Greatest => format!("max({name}) FILTER (WHERE {SIGN} > 0)"),
            Merge::Never => unreachable!("such a total is never a running one"),
        }
    }

    /// For an extreme, the condition that every value that went lies short of it.
    fn still_holds(&self, name: &str) -> Option<String> {
        let (function, short_of) = match self.merge {
            Merge::Least => ("min", ">"),
            Merge::Greatest => ("max", "<"),
            _ => return None,
        };
        let gone = format!("{function}({name}) FILTER (WHERE {SIGN} < 0)");
        Some(format!("({gone} IS NULL OR coalesce({gone} {short_of} {}, FALSE))", self.merged(name)))
    }
}
