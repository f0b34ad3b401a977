//! Change batches into Arrow IPC. `docs/stream.md` describes the format.

use std::collections::HashMap;
use std::io::Write;
use std::sync::Arc;

use anyhow::Result;
use arrow::array::*;
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef, TimeUnit};

use super::{ChangeBatch, Changes, ColumnDef, Detail, TableInfo, position_of};
use crate::value::Type;

pub(super) const VERSION: &str = "1";
pub(super) const VERSION_KEY: &str = "cdc:version";
pub(super) const TABLE_KEY: &str = "cdc:table";
pub(super) const SCHEMA_KEY: &str = "cdc:schema";
pub(super) const INFERRED_KEY: &str = "cdc:inferred";
pub(super) const OP: &str = "_cdc_op";
pub(super) const BEFORE: &str = "_cdc_before";
pub(super) const UNCHANGED: &str = "_cdc_unchanged";

/// The details that are plain columns: each with its name, its type in the stream, and whether every stream has it.
pub(super) const PLAIN_DETAILS: [(Detail, &str, DataType, bool); 9] = [
    (Detail::Position, "_cdc_position", DataType::Utf8, true),
    (Detail::Time, "_cdc_time", DataType::Timestamp(TimeUnit::Millisecond, None), true),
    (Detail::Sequence, "_cdc_sequence", DataType::UInt64, true),
    (Detail::Run, "_cdc_run", DataType::UInt64, true),
    (Detail::Input, "_cdc_input", DataType::UInt16, true),
    (Detail::Line, "_cdc_line", DataType::UInt64, true),
    (Detail::Partition, "_cdc_partition", DataType::Int32, false),
    (Detail::Offset, "_cdc_offset", DataType::Int64, false),
    (Detail::Raw, "_cdc_event", DataType::Binary, false),
];

pub struct StreamWriter<W: Write> {
    /// Holds the output whenever no stream does.
    idle: Option<W>,
    open: Option<(arrow_ipc::writer::StreamWriter<W>, Layout, SchemaRef)>,
    /// The name and the SQL of a file that declares views.
    carried: Option<(String, String)>,
}

/// What one stream has room for.
#[derive(Clone, Default, PartialEq)]
struct Layout {
    table: Arc<TableInfo>,
    columns: Vec<ColumnDef>,
    optional_details: [bool; PLAIN_DETAILS.len()],
}

impl Layout {
    /// Makes room for `batch`, unless only another stream can hold it.
    fn admit(&mut self, batch: &ChangeBatch) -> Option<()> {
        let mut wider = Vec::new();
        for (index, column) in batch.columns.iter().enumerate() {
            let def = &column.def;
            if self.columns.get(index) == Some(def) {
                continue;
            }
            let at = position_of(&self.columns, &def.name);
            let kind = match at.map(|at| &self.columns[at].kind) {
                // Whether raw JSON may mix with typed values is for `apply` to say.
                Some(own) if own.inferred != def.kind.inferred && own.ty != Type::Null && def.kind.ty != Type::Null => {
                    return None;
                }
                Some(own) => own.join(&def.kind)?,
                None => def.kind.clone(),
            };
            wider.push((at, ColumnDef { name: def.name.clone(), kind }));
        }
        for (at, def) in wider {
            match at {
                Some(at) => self.columns[at].kind = def.kind,
                None => self.columns.push(def),
            }
        }
        for (present, (detail, ..)) in self.optional_details.iter_mut().zip(&PLAIN_DETAILS) {
            *present |= batch.detail(*detail).is_some();
        }
        Some(())
    }

    fn has_before(&self, column: &str) -> bool {
        self.table.before_key.as_ref().is_none_or(|key| key.iter().any(|own| own.eq_ignore_ascii_case(column)))
    }

    fn plain_details(&self) -> impl Iterator<Item = (Detail, &'static str, DataType, bool)> {
        PLAIN_DETAILS.into_iter().zip(self.optional_details).filter(|(d, present)| d.3 || *present).map(|(d, _)| d)
    }

    fn schema(&self, carried: Option<&(String, String)>) -> Result<SchemaRef> {
        let mut fields: Vec<Field> = self.columns.iter().map(|def| def.kind.ty.field(&def.name)).collect();
        let before: Fields = fields.iter().filter(|field| self.has_before(field.name())).cloned().collect();
        for (field, _) in fields.iter_mut().zip(&self.columns).filter(|(_, def)| def.kind.inferred) {
            field.metadata_mut().insert(INFERRED_KEY.to_owned(), "true".to_owned());
        }
        fields.push(Field::new(OP, DataType::Utf8, false));
        fields.push(Field::new(BEFORE, DataType::Struct(before), true));
        fields.push(Type::List(Box::new(Type::Text)).field(UNCHANGED));
        fields.extend(self.plain_details().map(|(_, name, data_type, _)| Field::new(name, data_type, true)));
        let about = [(VERSION_KEY, VERSION.to_owned()), (TABLE_KEY, serde_json::to_string(&self.table)?)];
        let carried = carried.map(serde_json::to_string).transpose()?.map(|json| (SCHEMA_KEY, json));
        let about: HashMap<_, _> =
            about.into_iter().chain(carried).map(|(key, value)| (key.to_owned(), value)).collect();
        Ok(Arc::new(Schema::new_with_metadata(fields, about)))
    }

    fn record_batch(&self, batch: &ChangeBatch, schema: &SchemaRef) -> Result<RecordBatch> {
        let rows = batch.len();
        let or_nulls =
            |array: Option<&ArrayRef>, ty: &DataType| array.cloned().unwrap_or_else(|| new_null_array(ty, rows));
        let mut arrays: Vec<ArrayRef> = batch.columns.iter().map(|column| column.values.clone()).collect();
        let letters = StringArray::try_new(OffsetBuffer::from_repeated_length(1, rows), batch.ops().into(), None)?;
        arrays.push(Arc::new(letters));

        let DataType::Struct(fields) = schema.field(arrays.len()).data_type() else { unreachable!("{BEFORE} is next") };
        let before = batch.columns.iter().filter(|column| self.has_before(&column.def.name));
        let before = before.map(|column| or_nulls(column.before.as_ref(), column.values.data_type())).collect();
        let sent = batch.detail(Detail::HasBefore).map(|flags| NullBuffer::new(flags.as_boolean().values().clone()));
        let sent = sent.unwrap_or_else(|| NullBuffer::new_null(rows));
        arrays.push(Arc::new(StructArray::try_new_with_length(fields.clone(), before, Some(sent), rows)?));

        arrays.push(unchanged_names(batch));
        for (detail, _, data_type, _) in self.plain_details() {
            arrays.push(arrow::compute::cast(&or_nulls(batch.detail(detail), &data_type), &data_type)?);
        }
        Ok(RecordBatch::try_new(schema.clone(), arrays)?)
    }
}

fn unchanged_names(batch: &ChangeBatch) -> ArrayRef {
    let marked: Vec<_> = batch.columns.iter().filter(|column| column.unchanged.is_some()).collect();
    if marked.is_empty() {
        return new_null_array(&Type::List(Box::new(Type::Text)).data_type(), batch.len());
    }
    let mut lists = ListBuilder::new(StringBuilder::new());
    for row in 0..batch.len() {
        let count = (marked.iter().filter(|column| column.is_unchanged(row)))
            .inspect(|column| lists.values().append_value(&column.def.name))
            .count();
        lists.append(count > 0);
    }
    Arc::new(lists.finish())
}

impl<W: Write> StreamWriter<W> {
    pub fn new(out: W) -> StreamWriter<W> {
        StreamWriter { idle: Some(out), open: None, carried: None }
    }

    /// Has the stream tell `apply` of the declared views, and of the tables that are declared with them.
    pub fn declaring(self, declared: &crate::config::Declarations) -> StreamWriter<W> {
        StreamWriter { carried: declared.carried.clone(), ..self }
    }

    /// Writes the changes, table by table, and then the mark that lets `apply` commit them.
    pub fn write(&mut self, changes: Changes) -> Result<()> {
        if changes.batches.is_empty() {
            return Ok(());
        }
        // The open stream comes first, so that it goes on if it can.
        let mut groups: Vec<(Layout, Vec<ChangeBatch>)> = Vec::new();
        groups.extend(self.open.as_ref().map(|(_, layout, _)| (layout.clone(), Vec::new())));
        let mut latest: HashMap<String, usize> =
            groups.iter().map(|(layout, _)| (layout.table.name.clone(), 0)).collect();
        for batch in changes.batches {
            let going_on = latest.get(&batch.table.name).copied();
            let going_on =
                going_on.filter(|at| groups[*at].0.table == batch.table && groups[*at].0.admit(&batch).is_some());
            let at = going_on.unwrap_or_else(|| {
                let mut layout = Layout { table: batch.table.clone(), ..Layout::default() };
                layout.admit(&batch);
                groups.push((layout, Vec::new()));
                latest.insert(batch.table.name.clone(), groups.len() - 1);
                groups.len() - 1
            });
            groups[at].1.push(batch);
        }
        for (layout, batches) in groups.into_iter().filter(|(_, batches)| !batches.is_empty()) {
            self.start(layout)?;
            let (stream, layout, schema) = self.open.as_mut().expect("a stream was started");
            for batch in merge_small(batches, &layout.columns)? {
                stream.write(&layout.record_batch(&batch, schema)?)?;
            }
        }
        self.mark()
    }

    /// Says that the input was whole. Without this, `apply` takes its producer for dead.
    pub fn finish(mut self) -> Result<W> {
        if self.open.is_none() {
            self.start(Layout::default())?;
            self.mark()?;
        }
        self.mark()?;
        let mut out = self.close()?;
        out.flush()?;
        Ok(out)
    }

    /// A batch of no rows, which other readers pass over.
    fn mark(&mut self) -> Result<()> {
        let (stream, _, schema) = self.open.as_mut().expect("a stream was started");
        stream.write(&RecordBatch::new_empty(schema.clone()))?;
        Ok(stream.flush()?)
    }

    fn start(&mut self, layout: Layout) -> Result<()> {
        let schema = layout.schema(self.carried.as_ref())?;
        match &mut self.open {
            Some((_, open, open_schema)) if *open_schema == schema => *open = layout,
            _ => self.open = Some((arrow_ipc::writer::StreamWriter::try_new(self.close()?, &schema)?, layout, schema)),
        }
        Ok(())
    }

    fn close(&mut self) -> Result<W> {
        match self.open.take() {
            Some((stream, ..)) => Ok(stream.into_inner()?),
            None => self.idle.take().ok_or_else(|| anyhow::anyhow!("the output has failed")),
        }
    }
}

/// Every later stage pays for each batch, so the slivers that many interleaved tables leave are joined.
fn merge_small(batches: Vec<ChangeBatch>, columns: &[ColumnDef]) -> Result<Vec<ChangeBatch>> {
    const SMALL_ROWS: usize = 500;
    let conform = |batch: ChangeBatch| {
        batch
            .conform(columns)
            .map_err(|at| anyhow::anyhow!("column {:?} does not fit its wider type", columns[at].name))
    };
    let batches: Vec<_> = batches.into_iter().map(conform).collect::<Result<_>>()?;
    let rows: usize = batches.iter().map(ChangeBatch::len).sum();
    if batches.len() > 1 && rows < SMALL_ROWS * batches.len() {
        Ok(vec![ChangeBatch::concat(&batches)?])
    } else {
        Ok(batches)
    }
}
