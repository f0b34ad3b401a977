//! The change batch: one table's events as Arrow columns, the one type that all stages share.

mod read;
mod reject;
mod table;
mod write;

use std::sync::Arc;

use anyhow::Result;
use arrow::array::*;
use arrow::datatypes::{ArrowPrimitiveType, Int32Type, Int64Type, UInt8Type, UInt16Type, UInt64Type};
use serde::{Deserialize, Serialize};

pub use read::{Arrival, StreamReader};
pub use reject::{REJECTS_TABLE, Reject, rejects_batch};
pub use table::{Feed, Inputs, Key, KeyOrigin, Place, Source, TableInfo, check_new_column, missing_key};
pub use write::StreamWriter;

use crate::value::{self, Kind};

/// Names that start so are `cdc`'s own, in the stream and in the database.
pub const RESERVED_PREFIX: &str = "_cdc_";

/// The operations, by the letter that each has in the stream.
pub mod op {
    pub const CREATE: u8 = b'c';
    pub const UPDATE: u8 = b'u';
    /// The columns hold the row as it was, or only its key.
    pub const DELETE: u8 = b'd';
    /// A row of a whole snapshot.
    pub const READ: u8 = b'r';
    /// A row of an incremental snapshot, which may or may not be there already.
    pub const REREAD: u8 = b'i';
    /// A MongoDB update whose `document` describes the change.
    pub const PATCH: u8 = b'p';
    pub const TRUNCATE: u8 = b't';
    pub const ALL: [u8; 7] = [CREATE, UPDATE, DELETE, READ, REREAD, PATCH, TRUNCATE];
}

/// Consecutive events of a source, which may be committed apart from those around them.
#[derive(Clone, Default)]
pub struct Changes {
    pub batches: Vec<ChangeBatch>,
    /// How far these events take each Kafka partition.
    pub progress: Vec<Progress>,
    /// The keys that schema-change events have named.
    pub announced: Vec<(Source, Vec<String>)>,
}

impl Changes {
    pub fn events(&self) -> usize {
        self.batches.iter().map(ChangeBatch::len).sum()
    }

    pub fn bytes(&self) -> usize {
        self.batches.iter().map(ChangeBatch::bytes).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.batches.is_empty() && self.progress.is_empty() && self.announced.is_empty()
    }

    pub fn append(&mut self, mut later: Changes) {
        self.batches.append(&mut later.batches);
        self.progress.append(&mut later.progress);
        self.announced.append(&mut later.announced);
    }

    /// Takes the first `count` events off the front.
    pub fn take_front(&mut self, count: usize) -> Changes {
        if count >= self.events() {
            return std::mem::take(self);
        }
        let mut all: Vec<u64> =
            self.batches.iter().flat_map(|batch| batch.sequence().iter().take(count + 1)).copied().collect();
        let first_left = *all.select_nth_unstable(count).1;
        let mut front = Changes::default();
        self.batches.retain_mut(|batch| {
            let taken = batch.sequence().partition_point(|n| *n < first_left);
            if taken > 0 {
                front.batches.push(batch.slice(0, taken));
                *batch = batch.slice(taken, batch.len() - taken);
            }
            !batch.is_empty()
        });
        front.progress = front.batches.iter().flat_map(read::progress_of).collect();
        front
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub topic: String,
    pub topic_id: Option<String>,
    /// The consumer group that is told of it.
    pub group: Option<String>,
    pub partition: i32,
    /// The offset at which this reading began.
    pub start: i64,
    /// The first offset that has not been read.
    pub next: i64,
    /// The partition's end, where the reader knows it.
    pub end: Option<i64>,
    /// How many messages this adds, and their size.
    pub records: u64,
    pub bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ColumnDef {
    pub name: String,
    #[serde(flatten)]
    pub kind: Kind,
}

/// Both engines ignore ASCII case in names, so all of `cdc` does.
pub fn position_of(columns: &[ColumnDef], name: &str) -> Option<usize> {
    columns.iter().position(|column| column.name.eq_ignore_ascii_case(name))
}

#[derive(Clone)]
pub struct Column {
    pub def: ColumnDef,
    pub values: ArrayRef,
    /// The values before an update, where they were sent and can matter.
    pub before: Option<ArrayRef>,
    /// True where the source did not send the value because it had not changed.
    pub unchanged: Option<ArrayRef>,
}

/// What a batch knows of each event besides its row.
#[derive(Clone, Copy)]
pub enum Detail {
    /// `u8`: one of [`op`].
    Op,
    /// `bool`: an update came with a before image.
    HasBefore,
    /// Text: where the source's log has the event. It identifies events, and never ranks them.
    Position,
    /// `u64`: the event's place in the whole input.
    Sequence,
    /// `u64`: the same for all events in an unbroken run at one position, across tables.
    Run,
    /// `i64`: when the source made the change, in milliseconds.
    Time,
    /// `u16`: which of the [`Inputs`] it came from.
    Input,
    /// `u64`
    Line,
    /// `i32`
    Partition,
    /// `i64`
    Offset,
    /// `i64`: which of a merged table's sources it came from. Only `apply` has this.
    Source,
    /// Bytes: the event as it arrived, where `apply` may have to reject it.
    Raw,
}

pub type Details = [Option<ArrayRef>; Detail::Raw as usize + 1];

#[derive(Clone)]
pub struct ChangeBatch {
    pub table: Arc<TableInfo>,
    pub columns: Vec<Column>,
    /// By [`Detail`]. The operation, sequence and run are always there.
    pub details: Details,
}

impl ChangeBatch {
    /// Rows to append or upsert, numbered from `first`.
    pub fn of_rows(table: Arc<TableInfo>, columns: Vec<(ColumnDef, ArrayRef)>, rows: usize, first: u64) -> ChangeBatch {
        let column = |(def, values)| Column { def, values, before: None, unchanged: None };
        let mut batch =
            ChangeBatch { table, columns: columns.into_iter().map(column).collect(), details: Default::default() };
        let numbers = |from: u64| UInt64Array::from_iter_values(from..from + rows as u64);
        batch.set(Detail::Op, UInt8Array::from(vec![op::CREATE; rows]));
        batch.set(Detail::Sequence, numbers(first));
        batch.set(Detail::Run, numbers(first));
        batch.set(Detail::Line, numbers(first + 1));
        batch
    }

    pub fn len(&self) -> usize {
        self.ops().len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn set(&mut self, detail: Detail, values: impl Array + 'static) {
        self.details[detail as usize] = Some(Arc::new(values));
    }

    pub fn detail(&self, detail: Detail) -> Option<&ArrayRef> {
        self.details[detail as usize].as_ref()
    }

    fn always<T: ArrowPrimitiveType>(&self, detail: Detail) -> &[T::Native] {
        self.detail(detail).expect("every batch has this detail").as_primitive::<T>().values()
    }

    fn number<T: ArrowPrimitiveType>(&self, detail: Detail, row: usize) -> Option<T::Native> {
        self.detail(detail).filter(|all| all.is_valid(row)).map(|all| all.as_primitive::<T>().value(row))
    }

    pub fn ops(&self) -> &[u8] {
        self.always::<UInt8Type>(Detail::Op)
    }

    pub fn sequence(&self) -> &[u64] {
        self.always::<UInt64Type>(Detail::Sequence)
    }

    pub fn runs(&self) -> &[u64] {
        self.always::<UInt64Type>(Detail::Run)
    }

    pub fn has_before(&self, row: usize) -> bool {
        self.detail(Detail::HasBefore).is_some_and(|all| is_set(all, row))
    }

    pub fn position(&self, row: usize) -> Option<&str> {
        self.detail(Detail::Position).filter(|all| all.is_valid(row)).map(|all| all.as_string::<i32>().value(row))
    }

    pub fn time(&self, row: usize) -> Option<i64> {
        self.number::<Int64Type>(Detail::Time, row)
    }

    pub fn source(&self, row: usize) -> usize {
        self.number::<Int64Type>(Detail::Source, row).unwrap_or(0) as usize
    }

    pub fn partition(&self, row: usize) -> Option<i32> {
        self.number::<Int32Type>(Detail::Partition, row)
    }

    pub fn offset(&self, row: usize) -> Option<i64> {
        self.number::<Int64Type>(Detail::Offset, row)
    }

    pub fn raw(&self, row: usize) -> Option<&[u8]> {
        self.detail(Detail::Raw).filter(|all| all.is_valid(row)).map(|all| all.as_binary::<i32>().value(row))
    }

    pub fn place(&self, row: usize) -> Place<'_> {
        Place {
            inputs: &self.table.inputs,
            input: self.number::<UInt16Type>(Detail::Input, row).unwrap_or(0),
            line: self.number::<UInt64Type>(Detail::Line, row).unwrap_or(0),
            topic: self.table.topic.as_deref(),
            partition: self.partition(row),
            offset: self.offset(row),
        }
    }

    pub fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.def.name.eq_ignore_ascii_case(name))
    }

    /// About how much memory the events take.
    pub fn bytes(&self) -> usize {
        let columns = self.columns.iter().flat_map(|column| [Some(&column.values), column.before.as_ref()]);
        columns.flatten().chain(self.details.iter().flatten()).map(|array| slice_bytes(array)).sum()
    }

    /// The batch with the same done to each of its arrays.
    fn map(&self, change: impl Fn(&ArrayRef) -> Result<ArrayRef>) -> Result<ChangeBatch> {
        let optional = |array: &Option<ArrayRef>| array.as_ref().map(&change).transpose();
        let mut batch = ChangeBatch { table: self.table.clone(), columns: Vec::new(), details: Default::default() };
        for Column { def, values, before, unchanged } in &self.columns {
            let (values, before, unchanged) = (change(values)?, optional(before)?, optional(unchanged)?);
            batch.columns.push(Column { def: def.clone(), values, before, unchanged });
        }
        for (new, old) in batch.details.iter_mut().zip(&self.details) {
            *new = optional(old)?;
        }
        Ok(batch)
    }

    pub fn slice(&self, start: usize, len: usize) -> ChangeBatch {
        self.map(|array| Ok(array.slice(start, len))).expect("slicing cannot fail")
    }

    pub fn take(&self, rows: &[u32]) -> Result<ChangeBatch> {
        let rows = UInt32Array::from(rows.to_vec());
        self.map(|array| Ok(arrow::compute::take(array, &rows, None)?))
    }

    /// The batch with exactly these columns, in this order and of these types, or else the index of one that does
    /// not fit.
    pub fn conform(mut self, defs: &[ColumnDef]) -> Result<ChangeBatch, usize> {
        let rows = self.len();
        let mut own: Vec<_> = std::mem::take(&mut self.columns).into_iter().map(Some).collect();
        for (index, def) in defs.iter().enumerate() {
            let named =
                |slot: &Option<Column>| slot.as_ref().is_some_and(|c| c.def.name.eq_ignore_ascii_case(&def.name));
            let found = if own.get(index).is_some_and(named) { Some(index) } else { own.iter().position(named) };
            self.columns.push(match found.and_then(|at| own[at].take()) {
                Some(Column { def: from, values, before, unchanged }) => {
                    let cast = |array: ArrayRef| value::cast(&array, &from.kind.ty, &def.kind.ty).ok_or(index);
                    let (values, before) = (cast(values)?, before.map(cast).transpose()?);
                    Column { def: ColumnDef { kind: def.kind.clone(), ..from }, values, before, unchanged }
                }
                None => {
                    let values = new_null_array(&def.kind.ty.data_type(), rows);
                    Column { def: def.clone(), values, before: None, unchanged: None }
                }
            });
        }
        Ok(self)
    }

    /// One batch out of several that conform to the same columns. It has the first one's table.
    pub fn concat(batches: &[ChangeBatch]) -> Result<ChangeBatch> {
        let join = |pick: &dyn Fn(&ChangeBatch) -> Option<&ArrayRef>| -> Result<Option<ArrayRef>> {
            let Some(model) = batches.iter().find_map(pick) else { return Ok(None) };
            let part = |batch| pick(batch).cloned().unwrap_or_else(|| new_null_array(model.data_type(), batch.len()));
            concat(&batches.iter().map(part).collect::<Vec<_>>()).map(Some)
        };
        let mut whole = batches[0].clone();
        for (index, column) in whole.columns.iter_mut().enumerate() {
            column.values = join(&|batch| Some(&batch.columns[index].values))?.expect("every batch has values");
            column.before = join(&|batch| batch.columns[index].before.as_ref())?;
            column.unchanged = join(&|batch| batch.columns[index].unchanged.as_ref())?;
        }
        for (index, detail) in whole.details.iter_mut().enumerate() {
            *detail = join(&|batch| batch.details[index].as_ref())?;
        }
        Ok(whole)
    }
}

impl Column {
    pub fn is_unchanged(&self, row: usize) -> bool {
        self.unchanged.as_ref().is_some_and(|all| is_set(all, row))
    }
}

/// Arrow leaves the bits of a NULL that it filled in clear.
fn is_set(flags: &ArrayRef, row: usize) -> bool {
    flags.as_boolean().value(row)
}

/// What a slice takes, where Arrow would count the whole buffer that it is cut from.
fn slice_bytes(array: &dyn Array) -> usize {
    match (array.data_type().primitive_width(), array.as_string_opt::<i32>()) {
        (Some(width), _) => width * array.len(),
        (_, Some(text)) => (text.value_offsets()[text.len()] - text.value_offsets()[0]) as usize + 4 * text.len(),
        _ => array.to_data().get_slice_memory_size().unwrap_or(0),
    }
}

pub fn concat(parts: &[ArrayRef]) -> Result<ArrayRef> {
    Ok(arrow::compute::concat(&parts.iter().map(AsRef::as_ref).collect::<Vec<_>>())?)
}
