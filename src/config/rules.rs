//! What the user says of tables: their names, keys and declared columns.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::{Declarations, DeclaredTable, Modes, OnError, OnSchemaChange};
use crate::change::{ChangeBatch, Key, KeyOrigin, REJECTS_TABLE, TableInfo, op};
use crate::{fault, report};

/// `--key [TABLE=]COL[,COL]`
#[derive(Clone, Debug)]
pub struct KeyFlag {
    pub table: Option<String>,
    pub columns: Vec<String>,
}

impl FromStr for KeyFlag {
    type Err = String;

    fn from_str(text: &str) -> Result<KeyFlag, String> {
        let (table, list) = text.split_once('=').map_or((None, text), |(table, list)| (Some(table.trim()), list));
        let says_keyless = table.is_some() && list.is_empty();
        let columns: Vec<_> = list.split(',').filter(|_| !says_keyless).map(|name| name.trim().to_owned()).collect();
        let repeats = (1..columns.len()).any(|n| columns[..n].iter().any(|c| c.eq_ignore_ascii_case(&columns[n])));
        if table == Some("") || columns.iter().any(String::is_empty) || repeats {
            return Err("expected [TABLE=]COLUMN[,COLUMN], with each column once".to_owned());
        }
        Ok(KeyFlag { table: table.map(str::to_owned), columns })
    }
}

/// `--table [FROM=]NAME`
#[derive(Clone, Debug)]
pub struct TableFlag {
    pub from: Option<String>,
    pub name: String,
}

impl FromStr for TableFlag {
    type Err = String;

    fn from_str(text: &str) -> Result<TableFlag, String> {
        let (from, name) = text.split_once('=').map_or((None, text), |(from, name)| (Some(from), name));
        if from == Some("") || name.is_empty() {
            return Err("expected NAME or FROM=NAME".to_owned());
        }
        Ok(TableFlag { from: from.map(str::to_owned), name: name.to_owned() })
    }
}

#[derive(Clone, Debug, Default)]
pub struct Rules {
    pub keys: Vec<KeyFlag>,
    pub tables: Vec<TableFlag>,
    pub declared: Declarations,
    pub modes: Modes,
    pub on_error: OnError,
    /// By the table's name in lower case.
    pub schema_policies: BTreeMap<String, OnSchemaChange>,
}

impl Rules {
    /// Refuses flags that contradict each other.
    pub fn checked(self) -> Result<Rules> {
        let lower = |name: &Option<String>| name.as_deref().map(str::to_ascii_lowercase);
        for (index, flag) in self.keys.iter().enumerate() {
            if self.keys[..index]
                .iter()
                .any(|other| lower(&other.table) == lower(&flag.table) && other.columns != flag.columns)
            {
                let table = flag.table.as_ref().map_or("one table".to_owned(), |table| format!("{table:?}"));
                return Err(
                    fault!(Usage, "--key names two keys for {table}"; "write a key of several columns as --key a,b"),
                );
            }
        }
        for (index, flag) in self.tables.iter().enumerate() {
            if let Some(other) =
                self.tables[..index].iter().find(|other| other.from == flag.from && other.name != flag.name)
            {
                return Err(fault!(
                    Usage, "--table names one table both {:?} and {:?}", other.name, flag.name;
                    "rename each source table with --table FROM=NAME"
                ));
            }
        }
        Ok(self)
    }

    pub fn declared_table(&self, name: &str) -> Option<&Arc<DeclaredTable>> {
        self.declared.tables.iter().find(|table| table.name.eq_ignore_ascii_case(name))
    }

    fn rename_of(&self, table: &TableInfo) -> Option<&TableFlag> {
        let is =
            |from: &str| table.source.answers_to(from) || from == table.name || Some(from) == table.topic.as_deref();
        // The longest is the most exact.
        self.tables
            .iter()
            .filter(|flag| flag.from.as_deref().is_some_and(is))
            .max_by_key(|flag| flag.from.as_ref().map(String::len))
    }

    fn sole_name(&self) -> Option<&TableFlag> {
        self.tables.iter().find(|flag| flag.from.is_none())
    }

    fn key_flag(&self, table: Option<&str>) -> Option<&KeyFlag> {
        self.keys.iter().find(|flag| match (&flag.table, table) {
            (Some(own), Some(table)) => own.eq_ignore_ascii_case(table),
            (own, table) => own.is_none() && table.is_none(),
        })
    }

    /// Gives a table the name that the user chose for it.
    pub fn rename(&self, table: &mut TableInfo) {
        if let Some(flag) = self.rename_of(table).or(self.sole_name()) {
            table.name = flag.name.clone();
            table.renamed = true;
        } else if let ("", [only]) = (table.name.as_str(), &self.declared.tables[..]) {
            table.name = only.name.clone();
        }
        table.merged |= self.tables.iter().filter(|flag| flag.name.eq_ignore_ascii_case(&table.name)).count() > 1;
    }

    /// The key that the user gives the table of this name.
    pub fn key(&self, table: &str) -> Result<Option<Key>> {
        let key = |flag: &KeyFlag, origin| Key { columns: flag.columns.clone(), origin };
        let named = self.key_flag(Some(table)).or(self.key_flag(None)).map(|flag| key(flag, KeyOrigin::Flag));
        let flagged = named.or_else(|| self.key_flag(Some("*")).map(|flag| key(flag, KeyOrigin::Fallback)));
        Key::agree(table, flagged.as_ref(), self.declared_table(table).and_then(|declared| declared.key.as_ref()))
    }
}

/// Holds the flags that are meant for one table to one table.
#[derive(Clone, Default)]
pub struct Bindings {
    named: Option<Arc<TableInfo>>,
    keyed: Option<(String, Vec<String>)>,
    seen: hashbrown::HashSet<String>,
}

impl Bindings {
    /// Checks a batch that has been through [`Rules::rename`].
    pub fn check(&mut self, rules: &Rules, batch: &ChangeBatch) -> Result<()> {
        if batch.table.name == REJECTS_TABLE || batch.table.name.is_empty() {
            return Ok(());
        }
        self.seen.insert(batch.table.name.to_ascii_lowercase());
        let checked = self.check_name(rules, &batch.table).and_then(|()| self.check_key(rules, batch));
        checked.with_context(|| if batch.is_empty() { "stdin".to_owned() } else { batch.place(0).to_string() })
    }

    fn check_name(&mut self, rules: &Rules, table: &Arc<TableInfo>) -> Result<()> {
        let by_sole_name = rules.sole_name().is_some_and(|flag| flag.name == table.name) && !table.merged;
        if !by_sole_name || table.source.is_unnamed() {
            return Ok(());
        }
        let first = &self.named.get_or_insert_with(|| table.clone()).source;
        if first.is(&table.source) {
            return Ok(());
        }
        Err(fault!(
            Input, "{:?} takes the events of {first}, and this one is from a second table, {}", table.name, table.source;
            "rename each source table with --table FROM=NAME"
        ))
    }

    fn check_key(&mut self, rules: &Rules, batch: &ChangeBatch) -> Result<()> {
        let name = &batch.table.name;
        let Some(flag) = rules.key_flag(None).filter(|_| rules.key_flag(Some(name)).is_none()) else { return Ok(()) };
        let columns: Vec<_> = batch.columns.iter().map(|column| column.def.name.clone()).collect();
        let (first, first_columns) = self.keyed.get_or_insert_with(|| (name.clone(), columns.clone()));
        // Debezium sends a partitioned table under the names of its partitions, such as readings_2024.
        let extends = |a: &str, b: &str| b.strip_prefix(a).is_some_and(|rest| rest.starts_with('_'));
        let alike = *first_columns == columns || batch.ops().iter().all(|op| *op == op::DELETE);
        if first.eq_ignore_ascii_case(name) || (alike && extends(first, name)) {
            return Ok(());
        }
        let key = flag.columns.join(",");
        Err(fault!(
            Input, "--key {key} is for one table, {first:?}, and this event is for a second, {name:?}";
            "name the table in each key, as in --key {name}={key}, or give all the same key with --key '*={key}'"
        ))
    }

    /// Points out a key or a declaration for a table that never came, which is most often a slip in its name.
    pub fn report_unused(&self, rules: &Rules) {
        let keyed = rules.keys.iter().filter_map(|flag| Some(("--key", flag.table.as_deref()?)));
        for (flag, table) in keyed.chain(rules.declared.tables.iter().map(|table| ("--schema", table.name.as_str()))) {
            let table = table.to_ascii_lowercase();
            let similar = self.seen.iter().find(|seen| seen.ends_with(&table) || table.ends_with(*seen));
            let meant = similar.map(String::as_str).or(super::closest(&table, self.seen.iter().map(String::as_str)));
            if let Some(meant) = meant.filter(|meant| {
                !self.seen.contains(&table)
                    && rules.key_flag(Some(meant)).is_none()
                    && rules.declared_table(meant).is_none()
            }) {
                report::warning(&format!("{flag} names {table:?}, but the events were for {meant:?}"));
            }
        }
    }
}
