//! A table's columns while they are being filled: which member goes where, and how it is read.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use anyhow::{Context, Result};
use arrow::array::{ArrayRef, BooleanArray, BooleanBufferBuilder};
use hashbrown::HashMap;

use super::reading::{Carrier, Misread, Reading};
use super::record::Cell;
use super::schema::{Field, RowSchema};
use super::shape::{Shape, added_name};
use crate::change::{ChangeBatch, Column, ColumnDef, check_new_column, op};
use crate::config::{DeclaredTable, Modes};
use crate::value::{self, Builder, Cells, Kind, Type, Value};
use crate::{fault, json, limits, report};

/// Rows that leave out their NULLs may each have a shape of their own.
const MAX_BINDINGS: usize = 1024;

/// In a binding, a member that is no column.
pub const SKIP: u16 = u16::MAX;

pub struct Plan {
    pub field: Field,
    /// The type was declared, so a value that it cannot hold is an error and not a reason to widen.
    declared: bool,
    pub required: bool,
    pub is_key: bool,
}

struct Filling {
    values: Builder,
    before: Option<Builder>,
    unchanged: Option<BooleanBufferBuilder>,
    /// A schema or an accepted event has the column. One that only a rejected event had is left out.
    in_use: bool,
}

pub struct Columns {
    table: String,
    declared: Option<Arc<DeclaredTable>>,
    modes: Modes,
    pub schema: Option<Arc<RowSchema>>,
    pub key: Vec<String>,
    pub plans: Vec<Plan>,
    filling: Vec<Filling>,
    by_name: HashMap<String, u16>,
    /// For each shape, the column of each member.
    bindings: Vec<Box<[u16]>>,
    binding_by_shape: HashMap<u64, usize>,
    last_binding: (u64, usize),
}

impl Plan {
    fn new(field: Field, declared: Option<&DeclaredTable>, modes: Modes) -> Plan {
        match declared.and_then(|table| table.column(&field.name)) {
            Some(own) => {
                Plan { field: field.declared(&own.ty, modes), declared: true, required: own.required, is_key: false }
            }
            None => Plan { field, declared: false, required: false, is_key: false },
        }
    }

    /// Whether the cell is the value to store, as it stands.
    #[inline(always)]
    pub fn keeps(&self, cell: Cell) -> bool {
        let (reading, ty) = (&self.field.reading, &self.field.kind.ty);
        match cell {
            Cell::Null => true,
            Cell::Int(n) => {
                matches!(reading, Reading::AsSent | Reading::Int)
                    && (!self.declared
                        || matches!(ty, Type::Int64)
                        || (matches!(ty, Type::Int32) && i32::try_from(n).is_ok()))
            }
            Cell::Text(_) => {
                matches!(reading, Reading::AsSent | Reading::Text) && (!self.declared || matches!(ty, Type::Text))
            }
            Cell::Float(_) => {
                matches!(reading, Reading::AsSent | Reading::Float64) && (!self.declared || matches!(ty, Type::Float64))
            }
            Cell::Bool(_) => {
                matches!(reading, Reading::AsSent | Reading::Bool) && (!self.declared || matches!(ty, Type::Bool))
            }
            Cell::Other(_) => false,
        }
    }

    /// Turns a value as it was sent into the value to store.
    pub fn read<'a>(&self, sent: Value<'a>, carrier: Carrier, in_before: bool) -> Result<Value<'a>> {
        let ty = &self.field.kind.ty;
        // PostgreSQL leaves all but the key out of a before image, and Debezium fills NOT NULL columns with "".
        if in_before
            && sent.as_str() == Some("")
            && !self.field.kind.inferred
            && !matches!(ty, Type::Text | Type::Bytes)
        {
            return Ok(Value::Null);
        }
        let sort = sent.sort();
        let read = (self.field.reading.read(sent, carrier)).map_err(
            |Misread((expected, remedy))| fault!(Event, "expected {expected}, but found {sort}"; "{remedy}"),
        )?;
        // MySQL's TIME is an elapsed time, which widens its column.
        let may_widen = !self.declared || matches!(read, Value::Time(_));
        let stored = if may_widen { Some(read) } else { read.coerce(ty) };
        stored.ok_or_else(|| {
            fault!(Event, "found {sort} that the declared type {ty} cannot hold exactly"; "mend the event, or declare a type that holds it")
        })
    }
}

impl Columns {
    pub fn new(
        table: &str,
        declared: Option<Arc<DeclaredTable>>,
        modes: Modes,
        schema: Option<Arc<RowSchema>>,
        flattened: bool,
    ) -> Result<Columns> {
        let mut columns = Columns {
            table: table.to_owned(),
            declared: declared.clone(),
            modes,
            schema: schema.clone(),
            key: Vec::new(),
            plans: Vec::new(),
            filling: Vec::new(),
            by_name: HashMap::new(),
            bindings: Vec::new(),
            binding_by_shape: HashMap::new(),
            last_binding: (0, 0),
        };
        let fields =
            schema.iter().flat_map(|schema| &schema.0).filter(|field| !flattened || added_name(&field.name).is_none());
        for field in fields {
            if field.nullable_with_default {
                report::notice(
                    "a nullable column has a default, which Debezium sends in place of NULL unless its converter has \
                     replace.null.with.default=false (Avro: ignore.default.for.nullables=true)",
                );
            }
            columns.index_of(&field.name, || field.clone())?;
        }
        for column in declared.iter().flat_map(|table| &table.columns) {
            columns.index_of(&column.name, || Field::as_sent(&column.name))?;
        }
        columns.filling.iter_mut().for_each(|filling| filling.in_use = true);
        Ok(columns)
    }

    pub fn set_key(&mut self, key: Vec<String>) {
        for plan in &mut self.plans {
            plan.is_key = key.iter().any(|own| own.eq_ignore_ascii_case(&plan.field.name));
        }
        self.key = key;
    }

    pub fn index_of(&mut self, name: &str, field: impl FnOnce() -> Field) -> Result<u16> {
        let folded = name.to_ascii_lowercase();
        if let Some(index) = self.by_name.get(&folded) {
            return Ok(*index);
        }
        check_new_column(&self.table, name, self.plans.len())?;
        let mut plan = Plan::new(field(), self.declared.as_deref(), self.modes);
        plan.is_key = self.key.iter().any(|own| own.eq_ignore_ascii_case(name));
        self.filling.push(Filling {
            values: Builder::new(plan.field.kind.clone()),
            before: None,
            unchanged: None,
            in_use: false,
        });
        self.plans.push(plan);
        self.by_name.insert(folded, self.plans.len() as u16 - 1);
        Ok(self.plans.len() as u16 - 1)
    }

    /// Finds the column of each member of a shape. [`Columns::binding`] takes the result.
    #[inline]
    pub fn bind(&mut self, shape: &Shape, flattened: bool) -> Result<usize> {
        if self.last_binding.0 != shape.id {
            let known = self.binding_by_shape.get(&shape.id).copied();
            self.last_binding = (shape.id, known.map_or_else(|| self.bind_anew(shape, flattened), Ok)?);
        }
        Ok(self.last_binding.1)
    }

    fn bind_anew(&mut self, shape: &Shape, flattened: bool) -> Result<usize> {
        let known = self.plans.len();
        let bound = self.indexes_of(&shape.names, flattened).inspect_err(|_| {
            self.plans.truncate(known);
            self.filling.truncate(known);
            self.by_name.retain(|_, index| usize::from(*index) < known);
        })?;
        if self.bindings.len() == MAX_BINDINGS {
            self.bindings.clear();
            self.binding_by_shape.clear();
        }
        self.bindings.push(bound.into());
        self.binding_by_shape.insert(shape.id, self.bindings.len() - 1);
        Ok(self.bindings.len() - 1)
    }

    fn indexes_of(&mut self, names: &[String], flattened: bool) -> Result<Vec<u16>> {
        let (mut bound, mut taken) = (Vec::new(), [false; limits::COLUMNS]);
        for name in names {
            let index = if flattened && added_name(name).is_some() {
                SKIP
            } else {
                self.index_of(name, || Field::as_sent(name))?
            };
            if index != SKIP && std::mem::replace(&mut taken[usize::from(index)], true) {
                return Err(fault!(
                    Event, "{:?} has two columns named {name:?}, letter case aside", self.table;
                    "rename one, or leave it out with Debezium's column.exclude.list"
                ));
            }
            bound.push(index);
        }
        Ok(bound)
    }

    #[inline]
    pub fn binding(&self, handle: usize) -> &[u16] {
        &self.bindings[handle]
    }

    pub fn describe(&self, column: u16) -> String {
        describe(&self.table, &self.plans[usize::from(column)].field.name)
    }

    /// Adds a cell of a row, or of its before image. `others` are the values that the cell may refer to.
    #[inline(always)]
    pub fn push(&mut self, column: u16, row: usize, in_before: bool, cell: &Cell, others: &[Value]) {
        let filling = &mut self.filling[usize::from(column)];
        filling.in_use = true;
        let builder = match cell {
            Cell::Null => return,
            _ if in_before => {
                filling.before.get_or_insert_with(|| Builder::new(self.plans[usize::from(column)].field.kind.clone()))
            }
            _ => &mut filling.values,
        };
        builder.pad_to(row);
        // Nothing in these values needs dropping.
        match *cell {
            Cell::Int(n) => builder.push(&ManuallyDrop::new(Value::Int(n))),
            Cell::Text(text) => builder.push(&ManuallyDrop::new(Value::text(text))),
            Cell::Float(n) => builder.push(&ManuallyDrop::new(Value::Float(n))),
            Cell::Bool(b) => builder.push(&ManuallyDrop::new(Value::Bool(b))),
            Cell::Other(index) => builder.push(&others[index]),
            Cell::Null => {}
        }
    }

    pub fn mark_unchanged(&mut self, column: u16, row: usize) {
        let flags =
            self.filling[usize::from(column)].unchanged.get_or_insert_with(|| BooleanBufferBuilder::new(row + 1));
        flags.resize(row + 1);
        flags.set_bit(row, true);
    }

    pub fn finish(&mut self, rows: usize) -> Result<Vec<Column>> {
        let in_use = self.plans.iter().zip(&mut self.filling).filter(|(_, filling)| filling.in_use);
        let finish = |(plan, filling): (&Plan, &mut Filling)| {
            let take = |builder: &mut Builder| {
                builder.pad_to(rows);
                builder.finish()
            };
            let ((own, values), before) = (take(&mut filling.values), filling.before.as_mut().map(take));
            let text = || Kind { ty: Type::Text, rigid: true, ..own };
            let kind = before.as_ref().map_or(Some(own.clone()), |(theirs, _)| own.join(theirs)).unwrap_or_else(text);
            let cast = |from: &Kind, values: &ArrayRef| {
                value::cast(values, &from.ty, &kind.ty).with_context(|| describe(&self.table, &plan.field.name))
            };
            let unchanged = filling.unchanged.take().map(|mut flags| {
                flags.resize(rows);
                Arc::new(BooleanArray::new(flags.finish(), None)) as ArrayRef
            });
            let (values, before) =
                (cast(&own, &values)?, before.map(|(theirs, values)| cast(&theirs, &values)).transpose()?);
            Ok(Column { def: ColumnDef { name: plan.field.name.clone(), kind }, values, before, unchanged })
        };
        in_use.map(finish).collect()
    }
}

fn describe(table: &str, column: &str) -> String {
    if table.is_empty() { format!("column {column:?}") } else { format!("column {column:?} of {table:?}") }
}

pub fn missing(column: String) -> anyhow::Error {
    fault!(Event, "{column} is declared NOT NULL, but has no value"; "mend the event, or take NOT NULL out of the declaration")
}

/// Holds a batch that was decoded with no declaration to `declared`. Returns the rows that break it, with the reasons.
pub fn declare(batch: &mut ChangeBatch, declared: &DeclaredTable, modes: Modes) -> Vec<(usize, anyhow::Error)> {
    let (ops, mut broken) = (batch.ops().to_vec(), Vec::new());
    let is_whole_row = |row: &usize| !matches!(ops[*row], op::DELETE | op::TRUNCATE);
    for own in &declared.columns {
        let name = describe(&batch.table.name, &own.name);
        let column = batch.columns.iter_mut().find(|column| column.def.name.eq_ignore_ascii_case(&own.name));
        if own.required {
            let nulls = column.as_ref().map(|column| (column.values.logical_nulls(), &**column));
            let is_missing = |row: &usize| {
                nulls.as_ref().is_none_or(|(nulls, column)| {
                    nulls.as_ref().is_some_and(|n| n.is_null(*row)) && !column.is_unchanged(*row)
                })
            };
            broken
                .extend((0..ops.len()).filter(is_whole_row).filter(is_missing).map(|row| (row, missing(name.clone()))));
        }
        let Some(column) = column.filter(|column| column.def.kind.inferred || column.def.kind.ty != own.ty.ty) else {
            continue;
        };
        let from = column.def.kind.clone();
        let reading = match &from.ty {
            _ if from.inferred => Some(Reading::AsSent),
            Type::Int16 | Type::Int32 | Type::Int64 => Some(Reading::Int),
            Type::Text => Some(Reading::Text),
            _ => None,
        };
        let field = Field { reading: reading.clone().unwrap_or(Reading::AsSent), ..Field::as_sent(&own.name) };
        let plan = Plan::new(field, Some(declared), modes);
        // One builder takes the values and then the before images, so that both end with one type.
        let mut builder = Builder::new(plan.field.kind.clone());
        for (values, in_before) in [(Some(&column.values), false), (column.before.as_ref(), true)] {
            let Some(cells) = values.map(|values| Cells::of(&from.ty, values)) else { continue };
            for row in 0..ops.len() {
                let cell = cells.get(row);
                let read = match (&reading, &cell) {
                    (None, Value::Time(_)) => Ok(cell.clone()),
                    (None, _) => cell.clone().coerce(&own.ty.ty).ok_or_else(|| {
                        fault!(Event, "the declared type {} cannot hold the value exactly", own.ty.ty; "declare a type that holds it")
                    }),
                    (_, Value::Json(text)) => plan.read(json::parse(text.as_bytes()).unwrap_or(Value::Null), Carrier::Base64, false),
                    (_, Value::Float(_) | Value::Decimal(..)) if !own.ty.ty.is_number() || matches!(plan.field.reading, Reading::Int) => {
                        plan.read(Value::Number(cell.to_text().into()), Carrier::Base64, false)
                    }
                    _ => plan.read(cell.clone(), Carrier::Base64, in_before || !is_whole_row(&row)),
                };
                builder.push(&read.unwrap_or_else(|error| {
                    broken.push((row, error.context(name.clone())));
                    Value::Null
                }));
            }
        }
        let (kind, both) = builder.finish();
        (column.def.kind, column.values) = (kind, both.slice(0, ops.len()));
        column.before = column.before.as_ref().map(|_| both.slice(ops.len(), ops.len()));
    }
    broken
}
