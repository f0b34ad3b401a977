//! `--schema FILE.sql`: declared tables and views.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use sqlparser::ast::{
    AlterTableOperation, ColumnOption, CreateTable, Expr, Ident, IndexColumn, ObjectName, ObjectType, Statement,
    TableConstraint,
};
use sqlparser::dialect::GenericDialect;
use sqlparser::parser::Parser;

use super::SqlType;
use crate::change::{Key, KeyOrigin, Source};
use crate::fault;

#[derive(Clone, Debug, Default)]
pub struct Declarations {
    pub tables: Vec<Arc<DeclaredTable>>,
    pub views: Vec<DeclaredView>,
    pub dropped_views: Vec<String>,
    /// The file's name and its SQL, if it has to do with views. A stream carries these to `apply`.
    pub carried: Option<(String, String)>,
}

#[derive(Clone, Debug, Default)]
pub struct DeclaredTable {
    pub name: String,
    pub columns: Vec<DeclaredColumn>,
    pub key: Option<Key>,
}

#[derive(Clone, Debug)]
pub struct DeclaredColumn {
    pub name: String,
    pub ty: SqlType,
    pub required: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct DeclaredView {
    pub name: String,
    /// The names that the declaration gives the query's columns, if any.
    pub columns: Vec<String>,
    pub query: String,
    /// The file and line of the declaration.
    pub place: String,
    /// Its tables are not declared with it, so one that is missing may be yet to come.
    pub may_wait: bool,
}

impl DeclaredView {
    /// How an error starts.
    pub fn about(&self) -> String {
        format!("{}: view {:?}", self.place, self.name)
    }
}

impl DeclaredTable {
    pub fn column(&self, name: &str) -> Option<&DeclaredColumn> {
        self.columns.iter().find(|column| column.name.eq_ignore_ascii_case(name))
    }
}

impl Declarations {
    pub fn read(path: &Path) -> Result<Declarations> {
        Declarations::parse(&super::read_text(path)?, &path.display().to_string())
    }

    pub fn parse(sql: &str, file: &str) -> Result<Declarations> {
        let statements = Parser::parse_sql(&GenericDialect {}, sql).map_err(
            |error| fault!(Input, "{file}: {error}"; "the file is to hold CREATE TABLE and CREATE VIEW statements"),
        )?;
        let place =
            |name: &ObjectName| format!("{file}:{}", idents(name).last().map_or(1, |ident| ident.span.start.line));
        let mut all = Declarations::default();
        for statement in statements {
            match statement {
                Statement::CreateTable(create) => {
                    all.check_new(&copy_name(&create.name)).with_context(|| place(&create.name))?;
                    all.tables.push(Arc::new(table(&create, file)?));
                }
                Statement::CreateView(create) => {
                    let (name, place) = (copy_name(&create.name), place(&create.name));
                    all.check_new(&name).with_context(|| place.clone())?;
                    let columns = create.columns.iter().map(|column| column.name.value.clone()).collect();
                    all.views.push(DeclaredView {
                        name,
                        columns,
                        query: create.query.to_string(),
                        place,
                        may_wait: false,
                    });
                }
                Statement::Drop { object_type: ObjectType::View | ObjectType::MaterializedView, names, .. } => {
                    for name in names.iter().map(copy_name) {
                        all.views.retain(|view| !view.name.eq_ignore_ascii_case(&name));
                        all.dropped_views.push(name);
                    }
                }
                // This is how pg_dump declares a key.
                Statement::AlterTable(alter) => {
                    let name = copy_name(&alter.name);
                    for operation in &alter.operations {
                        let table = all.tables.iter_mut().find(|table| table.name.eq_ignore_ascii_case(&name));
                        match (operation, table) {
                            (AlterTableOperation::AddConstraint { constraint, .. }, Some(table)) => {
                                let table = Arc::make_mut(table);
                                table.key = primary_key(constraint).or(table.key.take());
                            }
                            (AlterTableOperation::OwnerTo { .. } | AlterTableOperation::ReplicaIdentity { .. }, _) => {}
                            _ => {
                                let error = fault!(Input, "this ALTER TABLE is not understood"; "declare {name:?} as it now is");
                                return Err(error.context(place(&alter.name)));
                            }
                        }
                    }
                }
                // Indexes, grants and settings say nothing of rows.
                _ => {}
            }
        }
        all.views.iter_mut().for_each(|view| view.may_wait = all.tables.is_empty());
        let has_views = !all.views.is_empty() || !all.dropped_views.is_empty();
        all.carried = has_views.then(|| (file.to_owned(), sql.to_owned()));
        if all.tables.is_empty() && !has_views {
            return Err(
                fault!(Input, "{file} declares nothing"; "the file is to hold CREATE TABLE and CREATE VIEW statements"),
            );
        }
        Ok(all)
    }

    /// Adds those of the others whose names are not declared yet.
    pub fn add_missing(&mut self, mut others: Declarations) {
        others.tables.retain(|table| self.check_new(&table.name).is_ok());
        others.views.retain(|view| self.check_new(&view.name).is_ok());
        self.tables.extend(others.tables);
        self.views.extend(others.views);
        self.dropped_views.extend(others.dropped_views);
    }

    fn check_new(&self, name: &str) -> Result<()> {
        let mut names = self.tables.iter().map(|table| &table.name).chain(self.views.iter().map(|view| &view.name));
        match names.any(|known| known.eq_ignore_ascii_case(name)) {
            true => Err(fault!(Input, "{name:?} is declared twice"; "keep one of the two")),
            false => Ok(()),
        }
    }
}

fn idents(name: &ObjectName) -> Vec<&Ident> {
    name.0.iter().filter_map(|part| part.as_ident()).collect()
}

/// `archive.items` is named as events from that schema are.
pub fn copy_name(name: &ObjectName) -> String {
    let mut parts = idents(name).into_iter().rev().map(|ident| ident.value.clone());
    let (table, schema) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
    Source { table, schema, ..Source::default() }.default_name()
}

fn primary_key(constraint: &TableConstraint) -> Option<Key> {
    let TableConstraint::PrimaryKey(primary) = constraint else { return None };
    let name = |column: &IndexColumn| match &column.column.expr {
        Expr::Identifier(ident) => ident.value.clone(),
        other => other.to_string(),
    };
    Some(Key { columns: primary.columns.iter().map(name).collect(), origin: KeyOrigin::Declaration })
}

fn table(create: &CreateTable, file: &str) -> Result<DeclaredTable> {
    let mut table = DeclaredTable { name: copy_name(&create.name), ..DeclaredTable::default() };
    let mut key = Vec::new();
    for column in &create.columns {
        let (name, line) = (column.name.value.clone(), column.name.span.start.line);
        let Some(ty) = SqlType::parse(&column.data_type.to_string()) else {
            return Err(fault!(
                Input, "{file}:{line}: column {name:?} of {:?} has the type {}, which cdc does not know", table.name, column.data_type;
                "declare another type, or leave the column out to keep it as it is sent"
            ));
        };
        if table.column(&name).is_some() {
            return Err(fault!(Input, "{file}:{line}: column {name:?} is declared twice"; "keep one of the two"));
        }
        let has = |wanted: fn(&ColumnOption) -> bool| column.options.iter().any(|option| wanted(&option.option));
        if has(|option| matches!(option, ColumnOption::PrimaryKey(_))) {
            key.push(name.clone());
        }
        table.columns.push(DeclaredColumn {
            name,
            ty,
            required: has(|option| matches!(option, ColumnOption::NotNull)),
        });
    }
    let inline = (!key.is_empty()).then_some(Key { columns: key, origin: KeyOrigin::Declaration });
    table.key = create.constraints.iter().find_map(primary_key).or(inline);
    Ok(table)
}
