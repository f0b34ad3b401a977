//! One source table's events into batches.
//!
//! An event is first read whole and only then added, so one that is refused leaves no trace.

use std::sync::Arc;

use anyhow::{Context, Result};
use arrow::array::*;

use super::columns::{Columns, SKIP, missing};
use super::events::Stamp;
use super::placeholder::Placeholder;
use super::reading::Carrier;
use super::record::{Cell, Record};
use super::schema::{Field, RowSchema};
use crate::change::{ChangeBatch, Detail, Key, KeyOrigin, TableInfo, op};
use crate::config::{Modes, Rules};
use crate::fault;
use crate::value::Value;

/// An event that has been read and is ready to add.
pub struct Row<'a> {
    pub op: u8,
    /// The row's values, and from `before_from` on those of its before image.
    cells: Vec<(u16, Cell<'a>)>,
    others: Vec<Value<'a>>,
    before_from: Option<usize>,
    unchanged: Vec<u16>,
}

/// What an event says of its place in the source's log and in the input.
pub struct Timing<'a> {
    pub position: &'a [u8],
    pub time: Option<i64>,
    pub sequence: u64,
    pub run: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Image {
    After,
    Deleted,
    Before,
    /// The message key, which supplies what the images lack.
    Key,
}

#[derive(Default)]
struct Details {
    ops: Vec<u8>,
    has_before: Vec<bool>,
    positions: BinaryBuilder,
    times: Int64Builder,
    sequence: Vec<u64>,
    runs: Vec<u64>,
    input: u16,
    lines: Vec<u64>,
    kafka: Option<(Int32Builder, Int64Builder)>,
    raw: Option<BinaryBuilder>,
}

pub struct Table {
    pub info: Arc<TableInfo>,
    pub columns: Columns,
    /// The shape of the last message key, which agreed with the table's key.
    pub key_shape: u64,
    modes: Modes,
    pub flattened: bool,
    /// The key's columns, where no later stage can choose another key.
    key: Vec<u16>,
    required: Vec<u16>,
    details: Details,
    pub closed: Vec<ChangeBatch>,
}

impl<'a> Row<'a> {
    pub fn new(op: u8, width: usize) -> Row<'a> {
        Row { op, cells: Vec::with_capacity(width), others: Vec::new(), before_from: None, unchanged: Vec::new() }
    }

    fn add(&mut self, column: u16, value: Value<'a>) {
        self.cells.push((column, if value.is_null() { Cell::Null } else { Cell::Other(self.others.len()) }));
        self.others.push(value);
    }

    fn add_unchanged(&mut self, column: u16) {
        self.cells.push((column, Cell::Null));
        self.unchanged.extend(self.before_from.is_none().then_some(column));
    }

    fn own(&self) -> &[(u16, Cell<'a>)] {
        &self.cells[..self.before_from.unwrap_or(self.cells.len())]
    }

    #[inline]
    fn has(&self, column: u16) -> bool {
        self.own().iter().any(|(own, cell)| *own == column && !matches!(cell, Cell::Null))
    }
}

impl Table {
    pub fn new(rules: &Rules, mut info: TableInfo, modes: Modes, flattened: bool) -> Result<Table> {
        info.key = rules.key(&info.name)?;
        let columns = Columns::new(&info.name, None, modes, None, flattened)?;
        let (key, required, details, closed) = Default::default();
        let mut table =
            Table { info: Arc::new(info), columns, key_shape: 0, modes, flattened, key, required, details, closed };
        table.start_over(rules, None)?;
        Ok(table)
    }

    /// Reads rows by `schema` from here on.
    #[inline]
    pub fn use_schema(&mut self, rules: &Rules, schema: Option<&Arc<RowSchema>>) -> Result<()> {
        match (&self.columns.schema, schema) {
            (None, None) => Ok(()),
            (Some(own), Some(schema)) if Arc::ptr_eq(own, schema) => Ok(()),
            (Some(own), Some(schema)) if own == schema => {
                self.columns.schema = Some(schema.clone());
                Ok(())
            }
            _ => self.start_over(rules, schema.cloned()),
        }
    }

    /// Takes the key from a message key's columns.
    pub fn use_key(&mut self, columns: &[String]) -> Result<()> {
        let sent = Key { columns: columns.to_vec(), origin: KeyOrigin::Message };
        let key = Key::agree(&self.info.name, self.info.key.as_ref(), Some(&sent))?;
        if key != self.info.key {
            self.close()?;
            Arc::make_mut(&mut self.info).key = key;
            self.find_key_columns();
        }
        Ok(())
    }

    fn start_over(&mut self, rules: &Rules, schema: Option<Arc<RowSchema>>) -> Result<()> {
        let declared = rules.declared_table(&self.info.name).cloned();
        let columns = Columns::new(&self.info.name, declared, self.modes, schema, self.flattened)?;
        self.close()?;
        self.columns = columns;
        self.required =
            (0..).zip(&self.columns.plans).filter(|(_, plan)| plan.required).map(|(index, _)| index).collect();
        self.find_key_columns();
        Ok(())
    }

    /// Most of a before image is of no use once the key is known, so only the key's columns are read.
    fn find_key_columns(&mut self) {
        self.columns.set_key(self.info.key.iter().flat_map(|key| key.columns.clone()).collect());
        self.key.clear();
        let before_key = Some(self.columns.key.clone()).filter(|columns| !columns.is_empty());
        if self.info.before_key != before_key {
            Arc::make_mut(&mut self.info).before_key = before_key;
        }
    }

    fn key_is_final(&self) -> bool {
        self.info.key.as_ref().is_some_and(|key| key.origin != KeyOrigin::Fallback && !key.columns.is_empty())
    }

    /// Reads one image of the event. An update's before image comes last.
    #[inline]
    pub fn read<'a>(
        &mut self,
        row: &mut Row<'a>,
        image: Image,
        record: &Record<'a>,
        placeholder: Option<&Placeholder>,
    ) -> Result<()> {
        let handle = self.columns.bind(record.shape, self.flattened && image != Image::Key)?;
        if image == Image::Before {
            row.before_from = Some(row.cells.len());
            self.check_before_key()?;
        }
        let key_only = match image {
            Image::After | Image::Key => false,
            Image::Deleted => self.key_is_final(),
            Image::Before => self.info.before_key.is_some(),
        };
        let (carrier, in_before) = (record.carrier(), matches!(image, Image::Deleted | Image::Before));
        for (column, token) in self.columns.binding(handle).iter().copied().zip(record.tokens) {
            if column == SKIP || (image == Image::Key && row.has(column)) {
                continue;
            }
            let plan = &self.columns.plans[usize::from(column)];
            if key_only && !plan.is_key {
                if image == Image::Deleted {
                    row.cells.push((column, Cell::Null));
                }
                continue;
            }
            match record.cell(*token) {
                Some(Cell::Text(text)) if placeholder.is_some_and(|placeholder| placeholder.is_text(text)) => {
                    row.add_unchanged(column)
                }
                Some(cell) if plan.keeps(cell) => row.cells.push((column, cell)),
                _ => {
                    let mut read = || match record.value(*token)? {
                        value if placeholder.is_some_and(|placeholder| placeholder.matches(&value)) => {
                            row.add_unchanged(column);
                            Ok(())
                        }
                        value => {
                            plan.read(value, carrier, in_before && !plan.is_key).map(|value| row.add(column, value))
                        }
                    };
                    read().with_context(|| self.columns.describe(column))?;
                }
            }
        }
        Ok(())
    }

    /// `--key '*=id'` says nothing of a table that has no `id`, whose real key may be any of its columns.
    #[inline]
    fn check_before_key(&mut self) -> Result<()> {
        if self.info.before_key.is_some() && !self.key_is_final() && !self.columns.plans.iter().any(|plan| plan.is_key)
        {
            self.close()?;
            Arc::make_mut(&mut self.info).before_key = None;
        }
        Ok(())
    }

    /// Reads a value that the event does not hold as a member of its own.
    pub fn read_value<'a>(&mut self, row: &mut Row<'a>, field: &Field, value: Value<'a>) -> Result<()> {
        let column = self.columns.index_of(&field.name, || field.clone())?;
        let plan = &self.columns.plans[usize::from(column)];
        row.add(column, plan.read(value, Carrier::Base64, false).with_context(|| self.columns.describe(column))?);
        Ok(())
    }

    /// Whether the row has its whole key, as far as the key is known here.
    #[inline]
    pub fn has_key(&mut self, row: &Row) -> bool {
        if self.key.len() < self.columns.key.len() {
            self.key = (0..).zip(&self.columns.plans).filter(|(_, plan)| plan.is_key).map(|(index, _)| index).collect();
        }
        !self.key_is_final()
            || (self.key.len() == self.columns.key.len() && self.key.iter().all(|column| row.has(*column)))
    }

    #[inline]
    pub fn check(&mut self, row: &Row) -> Result<()> {
        if row.op != op::TRUNCATE && !self.has_key(row) {
            return Err(self.key_error(row));
        }
        let is_missing = |column: &&u16| !row.has(**column) && !row.unchanged.contains(column);
        match self.required.iter().find(is_missing) {
            Some(column) if !matches!(row.op, op::DELETE | op::TRUNCATE) => {
                Err(missing(self.columns.describe(*column)))
            }
            _ => Ok(()),
        }
    }

    #[cold]
    fn key_error(&self, row: &Row) -> anyhow::Error {
        let name_of = |column: u16| self.columns.plans[usize::from(column)].field.name.as_str();
        let names: Vec<_> = row.own().iter().map(|(column, _)| name_of(*column)).collect();
        let is_sent =
            |name: &&String| row.own().iter().any(|(c, _)| name_of(*c).eq_ignore_ascii_case(name) && row.has(*c));
        let lacking = self.columns.key.iter().find(|name| !is_sent(name)).map_or("", String::as_str);
        crate::change::missing_key(&self.info.name, lacking, &names)
    }

    #[inline]
    pub fn push(&mut self, row: &Row, timing: &Timing, stamp: &Stamp) {
        let index = self.details.ops.len();
        let own = row.own().len();
        for (at, (column, cell)) in row.cells.iter().enumerate() {
            self.columns.push(*column, index, at >= own, cell, &row.others);
        }
        for column in &row.unchanged {
            self.columns.mark_unchanged(*column, index);
        }
        // Only where the key is not known here can `apply` find fault with a single event.
        let keeps_raw = self.info.rejects && !self.key_is_final();
        let details = &mut self.details;
        details.ops.push(row.op);
        details.has_before.push(row.before_from.is_some());
        details.positions.append_option(Some(timing.position).filter(|position| !position.is_empty()));
        details.times.append_option(timing.time);
        details.sequence.push(timing.sequence);
        details.runs.push(timing.run);
        details.input = stamp.input;
        details.lines.push(stamp.line);
        if stamp.partition.is_some() || stamp.offset.is_some() {
            let (partitions, offsets) = details.kafka.get_or_insert_default();
            partitions.append_nulls(index - partitions.len());
            offsets.append_nulls(index - offsets.len());
            partitions.append_option(stamp.partition);
            offsets.append_option(stamp.offset);
        }
        if keeps_raw {
            details.raw.get_or_insert_default().append_value(stamp.raw());
        }
    }

    pub fn ends_with_delete(&self) -> bool {
        self.details.ops.last() == Some(&op::DELETE)
    }

    pub fn has_events(&self) -> bool {
        !self.details.ops.is_empty() || !self.closed.is_empty()
    }

    /// Ends the batch being filled.
    pub fn close(&mut self) -> Result<()> {
        let rows = self.details.ops.len();
        if rows == 0 {
            return Ok(());
        }
        let Details { ops, has_before, mut positions, mut times, sequence, runs, input, lines, kafka, raw } =
            std::mem::take(&mut self.details);
        let mut batch =
            ChangeBatch { table: self.info.clone(), columns: self.columns.finish(rows)?, details: Default::default() };
        batch.set(Detail::Op, UInt8Array::from(ops));
        batch.set(Detail::HasBefore, BooleanArray::from(has_before));
        let positions = positions.finish();
        let lossy = |_| positions.iter().map(|position| position.map(String::from_utf8_lossy)).collect();
        batch.set(Detail::Position, StringArray::try_from_binary(positions.clone()).unwrap_or_else(lossy));
        batch.set(Detail::Time, times.finish());
        batch.set(Detail::Sequence, UInt64Array::from(sequence));
        batch.set(Detail::Run, UInt64Array::from(runs));
        batch.set(Detail::Input, UInt16Array::from_value(input, rows));
        batch.set(Detail::Line, UInt64Array::from(lines));
        if let Some((mut partitions, mut offsets)) = kafka {
            partitions.append_nulls(rows - partitions.len());
            offsets.append_nulls(rows - offsets.len());
            batch.set(Detail::Partition, partitions.finish());
            batch.set(Detail::Offset, offsets.finish());
        }
        if let Some(mut raw) = raw {
            batch.set(Detail::Raw, raw.finish());
        }
        self.closed.push(batch);
        Ok(())
    }

    pub fn lacks_image(&self, what: &str) -> anyhow::Error {
        fault!(
            Event, "a delete from {:?} has no {what} and no message key, so its row cannot be found", self.info.name;
            "capture the message keys too, or have the source send before images (PostgreSQL: REPLICA IDENTITY)"
        )
    }
}
