//! Arrow IPC into change batches: the streams that `cdc` writes, and plain Arrow from anywhere.

use std::collections::BTreeMap;
use std::io::{self, BufRead, Read};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, anyhow, ensure};
use arrow::array::*;
use arrow::datatypes::{DataType, Field, Int32Type, Int64Type, Schema};
use arrow::error::ArrowError;

use super::write::{BEFORE, INFERRED_KEY, OP, PLAIN_DETAILS, TABLE_KEY, UNCHANGED, VERSION, VERSION_KEY};
use super::{ChangeBatch, Changes, ColumnDef, Detail, Inputs, Progress, RESERVED_PREFIX, TableInfo, op};
use crate::config::Declarations;
use crate::fault;
use crate::value::{self, Kind};

pub enum Arrival {
    Changes(Changes),
    /// The producer was given a schema with views.
    Declared(Declarations),
    /// A producer finished. Another may follow, as after `cat a.arrow b.arrow`.
    Finished,
}

pub struct StreamReader<R> {
    input: Watched<R>,
    plain_rows: u64,
    /// What the last stream with a schema said of it.
    declared: String,
}

/// Arrow's reader ends alike at a stream's end marker and at a bare end of input. This tells them apart.
struct Watched<R> {
    inner: R,
    ran_out: Arc<AtomicBool>,
}

impl<R: BufRead> Read for Watched<R> {
    /// Even large reads go through the buffer. A pipe stays locked while it is read into memory that has yet to be mapped.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = if buffer.is_empty() { return Ok(0) } else { self.inner.fill_buf()?.read(buffer)? };
        self.inner.consume(count);
        self.ran_out.fetch_or(count == 0, Ordering::Relaxed);
        Ok(count)
    }
}

fn cut_off() -> anyhow::Error {
    fault!(
        Input, "stdin: the Arrow stream was cut off before its producer had finished";
        "mend what stopped the command before this one, and run it all again"
    )
}

/// Arrow panics on some damaged messages.
fn guarded<T>(ran_out: &AtomicBool, read: impl FnOnce() -> Result<T, ArrowError>) -> Result<T> {
    match crate::quietly(|| catch_unwind(AssertUnwindSafe(read))) {
        _ if ran_out.load(Ordering::Relaxed) => Err(cut_off()),
        Ok(Ok(read)) => Ok(read),
        Ok(Err(error)) => Err(damaged(error)),
        Err(_) => Err(damaged("a message contradicts itself")),
    }
}

fn damaged(cause: impl std::fmt::Display) -> anyhow::Error {
    fault!(Input, "stdin: the Arrow stream is damaged: {cause}"; "run the command that made it again")
}

impl<R: BufRead> StreamReader<R> {
    pub fn new(input: R) -> StreamReader<R> {
        StreamReader {
            input: Watched { inner: input, ran_out: Arc::default() },
            plain_rows: 0,
            declared: String::new(),
        }
    }

    /// Hands on all that arrives, until the input ends or `deliver` returns false. Returns whether there was any input.
    pub fn read(mut self, mut deliver: impl FnMut(Arrival) -> bool) -> Result<bool> {
        let (mut pending, mut marks, mut any, mut finished) = (Changes::default(), 0, false, true);
        let ran_out = self.input.ran_out.clone();
        while let Some(first) = self.input.inner.fill_buf().context("cannot read stdin")?.first() {
            if *first != 0xff {
                return Err(fault!(
                    Input, "stdin is not an Arrow IPC stream";
                    "events go through `cdc decode` first, as in: cdc decode dump.ndjson | cdc apply"
                ));
            }
            any = true;
            let mut stream = guarded(&ran_out, || arrow_ipc::reader::StreamReader::try_new(&mut self.input, None))?;
            let table = table_of(&stream.schema())?;
            let plain = Arc::new(TableInfo { inputs: Inputs::one("stdin", Some("row")), ..TableInfo::default() });
            finished &= table.is_none();
            if let Some(json) = stream
                .schema()
                .metadata()
                .get(super::write::SCHEMA_KEY)
                .filter(|json| table.is_some() && **json != self.declared)
            {
                let (file, sql): (String, String) = serde_json::from_str(json).map_err(damaged)?;
                self.declared.clone_from(json);
                deliver(Arrival::Declared(Declarations::parse(&sql, &file)?));
            }
            while let Some(rows) = guarded(&ran_out, || stream.next().transpose())? {
                let arrival = match &table {
                    None => {
                        let batch = plain_batch(&plain, &rows, self.plain_rows)?;
                        self.plain_rows += rows.num_rows() as u64;
                        Arrival::Changes(Changes { batches: vec![batch], ..Changes::default() })
                    }
                    Some(table) if rows.num_rows() > 0 => {
                        pending.batches.push(change_batch(table, &rows).map_err(damaged)?);
                        (marks, finished) = (0, false);
                        continue;
                    }
                    Some(_) if marks == 0 => {
                        marks = 1;
                        pending.progress = pending.batches.iter().flat_map(progress_of).collect();
                        Arrival::Changes(std::mem::take(&mut pending))
                    }
                    Some(_) => {
                        (marks, finished) = (0, true);
                        continue;
                    }
                };
                if !deliver(arrival) {
                    return Ok(true);
                }
            }
            // A query with no rows still has its columns.
            if table.is_none() && self.plain_rows == 0 {
                let batch = plain_batch(&plain, &RecordBatch::new_empty(stream.schema()), 0)?;
                deliver(Arrival::Changes(Changes { batches: vec![batch], ..Changes::default() }));
            }
            if finished && !deliver(Arrival::Finished) {
                return Ok(true);
            }
        }
        if finished { Ok(any) } else { Err(cut_off()) }
    }
}

/// What a stream says of its table. Plain Arrow says nothing.
fn table_of(schema: &Schema) -> Result<Option<Arc<TableInfo>>> {
    match schema.metadata().get(VERSION_KEY) {
        // A table that was read with its own columns alone keeps the metadata.
        _ if !schema.fields().iter().any(|field| field.name().starts_with(RESERVED_PREFIX)) => Ok(None),
        Some(version) if version == VERSION => {
            let about = schema.metadata().get(TABLE_KEY).map_or("", |about| about.as_str());
            Ok(Some(serde_json::from_str(about).map_err(damaged)?))
        }
        Some(version) => Err(fault!(Input, "stdin: the stream has format {version:?}, not {VERSION}"; "upgrade cdc")),
        None => Err(fault!(
            Input, "stdin: the stream has {RESERVED_PREFIX} columns, but not the schema metadata that goes with them";
            "keep the metadata, or drop those columns to land the rows as upserts"
        )),
    }
}

fn column(field: &Field, values: &ArrayRef) -> Result<(ColumnDef, ArrayRef)> {
    let (ty, values) = value::import(field, values)?;
    let mut kind = Kind { ty, inferred: field.metadata().contains_key(INFERRED_KEY), rigid: false };
    kind.observe(&values);
    Ok((ColumnDef { name: field.name().clone(), kind }, values))
}

fn plain_batch(table: &Arc<TableInfo>, rows: &RecordBatch, first: u64) -> Result<ChangeBatch> {
    let own = rows.schema_ref().fields().iter().zip(rows.columns());
    let own = own.filter(|(field, _)| !field.name().starts_with(RESERVED_PREFIX));
    let columns = own.map(|(field, values)| column(field, values)).collect::<Result<_>>()?;
    Ok(ChangeBatch::of_rows(table.clone(), columns, rows.num_rows(), first))
}

fn change_batch(table: &Arc<TableInfo>, rows: &RecordBatch) -> Result<ChangeBatch> {
    let mut batch = plain_batch(table, rows, 0)?;
    let wrong = |name: &str| anyhow!("column {name} is missing or has another type");
    let letters = rows.column_by_name(OP).and_then(|ops| ops.as_string_opt::<i32>()).ok_or_else(|| wrong(OP))?;
    let letter = |text: Option<&str>| text.and_then(|text| op::ALL.into_iter().find(|op| text.as_bytes() == [*op]));
    let ops: Option<Vec<u8>> = letters.iter().map(letter).collect();
    batch.set(Detail::Op, UInt8Array::from(ops.context("an operation is unknown")?));

    for (detail, name, data_type, _) in PLAIN_DETAILS {
        let Some(values) = rows.column_by_name(name) else { continue };
        ensure!(*values.data_type() == data_type, wrong(name));
        let in_memory = if matches!(detail, Detail::Time) { DataType::Int64 } else { data_type };
        batch.details[detail as usize] = Some(arrow::compute::cast(values, &in_memory)?);
    }
    if let Some(before) = rows.column_by_name(BEFORE).filter(|before| before.null_count() < before.len()) {
        let before = before.as_struct_opt().ok_or_else(|| wrong(BEFORE))?;
        batch.set(Detail::HasBefore, arrow::compute::is_not_null(before)?);
        for (field, values) in before.fields().iter().zip(before.columns()) {
            let (def, values) = column(field, values)?;
            let own = batch.columns.iter_mut().find(|own| own.def.name == def.name && own.def.kind.ty == def.kind.ty);
            let own = own.ok_or_else(|| wrong(BEFORE))?;
            own.def.kind.rigid |= def.kind.rigid;
            own.before = Some(values);
        }
    }
    if let Some(lists) = rows.column_by_name(UNCHANGED).filter(|lists| lists.null_count() < lists.len()) {
        mark_unchanged(&mut batch, lists).ok_or_else(|| wrong(UNCHANGED))?;
    }
    Ok(batch)
}

fn mark_unchanged(batch: &mut ChangeBatch, lists: &ArrayRef) -> Option<()> {
    let lists = lists.as_list_opt::<i32>()?;
    let names = lists.values().as_string_opt::<i32>()?;
    let mut marked: Vec<(&str, Vec<bool>)> = Vec::new();
    for (row, ends) in lists.offsets().windows(2).enumerate() {
        for name in (ends[0]..ends[1]).map(|at| names.value(at as usize)) {
            let at = marked.iter().position(|(known, _)| *known == name).unwrap_or_else(|| {
                marked.push((name, vec![false; lists.len()]));
                marked.len() - 1
            });
            marked[at].1[row] = true;
        }
    }
    for (name, flags) in marked {
        let column = batch.columns.iter_mut().find(|column| column.def.name.eq_ignore_ascii_case(name))?;
        column.unchanged = Some(Arc::new(BooleanArray::from(flags)));
    }
    Some(())
}

/// How far a batch that came straight from Kafka takes its partitions.
pub(super) fn progress_of(batch: &ChangeBatch) -> Vec<Progress> {
    let details = batch.detail(Detail::Partition).zip(batch.detail(Detail::Offset));
    let (Some(feed), Some(topic), Some((partitions, offsets))) = (&batch.table.feed, &batch.table.topic, details)
    else {
        return Vec::new();
    };
    let (partitions, offsets) = (partitions.as_primitive::<Int32Type>(), offsets.as_primitive::<Int64Type>());
    let mut next: BTreeMap<i32, i64> = feed.starts.clone();
    next.extend(partitions.values().iter().zip(offsets.values()).map(|(at, offset)| (*at, offset.saturating_add(1))));
    let progress = |(partition, next)| {
        let start = feed.starts.get(&partition).copied().unwrap_or(0);
        Progress {
            topic: topic.clone(),
            topic_id: feed.topic_id.clone(),
            group: None,
            partition,
            start,
            next,
            end: None,
            records: 0,
            bytes: 0,
        }
    };
    next.into_iter().map(progress).collect()
}
