//! Arrow rows into DuckDB, through a table function.
//!
//! The Arrow appender does the same on one thread, and copies and checks each string twice. A table function is read
//! on every core, and can be joined with no staging table.

use std::error::Error;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use arrow::array::{ArrayRef, AsArray, StringArray};
use duckdb::core::DataChunkHandle;
use duckdb::vtab::arrow::write_arrow_array_to_vector;
use duckdb::vtab::{BindInfo, InitInfo, TableFunctionInfo, VTab, to_duckdb_logical_type_for_field};
use duckdb::{Connection, ffi};

use super::{Columns, row_count};
use crate::change::ColumnDef;
use crate::lock;
use crate::value::{self, Builder, Cells, Interval, Kind, Type, Value};

/// Returns the rows on offer, as columns `c0`, `c1` and so on.
pub const ROWS_FUNCTION: &str = "_cdc_rows";

/// The rows that DuckDB takes at once.
const VECTOR_ROWS: usize = 2048;

pub struct Offered {
    /// Each column's own type, and the one that it is handed over in.
    types: Vec<(Type, Type)>,
    parts: Vec<Columns>,
    /// The part and the rows of each vector.
    vectors: Vec<(usize, Range<usize>)>,
}

/// Where the function finds its rows.
#[derive(Clone, Default)]
pub struct Offering(Arc<Mutex<Option<Arc<Offered>>>>);

/// The rows stay on offer, and in memory, for as long as this lives.
pub struct Offer(Offering);

impl Offering {
    pub fn register(db: &Connection) -> Result<Offering> {
        let offering = Offering::default();
        db.register_table_function_with_extra_info::<Offering, _>(ROWS_FUNCTION, &offering)?;
        Ok(offering)
    }

    pub fn offer<'a>(&self, columns: impl Iterator<Item = &'a ColumnDef>, parts: &[Columns]) -> Offer {
        let types = columns.map(|column| (column.kind.ty.clone(), fed_type(&column.kind.ty))).collect();
        let vectors = parts.iter().map(|part| row_count(part)).enumerate().flat_map(|(part, rows)| {
            (0..rows).step_by(VECTOR_ROWS).map(move |start| (part, start..rows.min(start + VECTOR_ROWS)))
        });
        *lock(&self.0) = Some(Arc::new(Offered { types, parts: parts.to_vec(), vectors: vectors.collect() }));
        Offer(self.clone())
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        lock(&self.0.0).take();
    }
}

impl VTab for Offering {
    type BindData = Arc<Offered>;
    /// The next vector.
    type InitData = AtomicUsize;

    fn bind(bind: &BindInfo) -> Result<Arc<Offered>, Box<dyn Error>> {
        // SAFETY: `register` gave the function an `Offering`, which DuckDB keeps for as long as the function.
        let offering = unsafe { &*bind.get_extra_info::<Offering>() };
        let offered = lock(&offering.0).clone().ok_or("no rows are on offer")?;
        for (index, (_, fed)) in offered.types.iter().enumerate() {
            bind.add_result_column(&format!("c{index}"), to_duckdb_logical_type_for_field(&fed.field(""))?);
        }
        bind.set_cardinality(offered.vectors.iter().map(|(_, rows)| rows.len() as u64).sum(), true);
        Ok(offered)
    }

    fn init(init: &InitInfo) -> Result<AtomicUsize, Box<dyn Error>> {
        /// Fewer are not worth waking a thread for.
        const VECTORS_PER_THREAD: usize = 16;
        // SAFETY: this is what `bind` returned.
        let offered = unsafe { &*init.get_bind_data::<Arc<Offered>>() };
        init.set_max_threads(1 + (offered.vectors.len() / VECTORS_PER_THREAD) as u64);
        Ok(AtomicUsize::new(0))
    }

    fn func(call: &TableFunctionInfo<Self>, output: &mut DataChunkHandle) -> Result<(), Box<dyn Error>> {
        let offered = call.get_bind_data();
        let Some((part, rows)) = offered.vectors.get(call.get_init_data().fetch_add(1, Ordering::Relaxed)) else {
            output.set_len(0);
            return Ok(());
        };
        for (index, (values, (own, fed))) in offered.parts[*part].iter().zip(&offered.types).enumerate() {
            match values.as_string_opt() {
                Some(texts) => lend_texts(texts, rows.clone(), output, index),
                None => {
                    // SAFETY: the chunk has a vector for each column that `bind` named.
                    let mut vector = unsafe { ffi::duckdb_data_chunk_get_vector(output.get_ptr(), index as u64) };
                    write_arrow_array_to_vector(&fed_values(values, rows.clone(), own, fed)?, &mut vector)?;
                }
            }
        }
        output.set_len(rows.len());
        Ok(())
    }
}

/// Points a vector at text that is on offer, which is valid UTF-8 already and outlives the statement.
fn lend_texts(texts: &StringArray, rows: Range<usize>, output: &DataChunkHandle, column: usize) {
    /// The C API's `duckdb_string_t`: a length, and then the text if it fits, or else its start and its address.
    const INLINE_BYTES: usize = 12;
    let mut vector = output.flat_vector(column);
    // SAFETY: the vector is a VARCHAR one, with room for `VECTOR_ROWS` strings of 16 bytes.
    let slots = unsafe { vector.as_mut_slice_with_len::<[u8; 16]>(rows.len()) };
    for (slot, row) in slots.iter_mut().zip(rows.clone()) {
        let (text, start) = (texts.value(row).as_bytes(), texts.value_offsets()[row] as usize);
        let head = match texts.value_data()[start..].first_chunk() {
            Some(bytes) => u128::from_le_bytes(*bytes),
            None => u128::from_le_bytes(std::array::from_fn(|index| text.get(index).copied().unwrap_or(0))),
        };
        let body = match text.len() {
            length @ ..=INLINE_BYTES => head & ((1 << (8 * length)) - 1),
            _ => head & u128::from(u32::MAX) | (text.as_ptr() as u128) << 32,
        };
        *slot = (body << 32 | text.len() as u128).to_le_bytes();
    }
    if let Some(nulls) = arrow::array::Array::nulls(texts) {
        (!nulls.slice(rows.start, rows.len()).inner()).set_indices().for_each(|row| vector.set_null(row));
    }
}

const _: () = assert!(cfg!(all(target_endian = "little", target_pointer_width = "64")), "`lend_texts` assumes so");

/// The type with some of its parts changed.
pub fn replaced(ty: &Type, becomes_text: fn(&Type) -> bool) -> Type {
    let inner = |ty: &Type| Box::new(replaced(ty, becomes_text));
    match ty {
        Type::List(item) => Type::List(inner(item)),
        Type::Map(keys, values) => Type::Map(inner(keys), inner(values)),
        Type::Struct(members) => Type::Struct(members.iter().map(|(name, ty)| (name.clone(), *inner(ty))).collect()),
        _ if becomes_text(ty) => Type::Text,
        _ => ty.clone(),
    }
}

/// The crate's conversion refuses the Null type, cuts a time's nanoseconds off, and turns a NULL interval into zero. It reads
/// their text exactly.
fn fed_type(ty: &Type) -> Type {
    replaced(ty, |ty| matches!(ty, Type::Null | Type::Numeric | Type::Json | Type::TimeNs | Type::Interval))
}

fn fed_values(values: &ArrayRef, rows: Range<usize>, own: &Type, fed: &Type) -> Result<ArrayRef> {
    // A slice of a nested column would bring all of the column's items along.
    if !own.is_nested() && *own != Type::Interval {
        return value::cast(&values.slice(rows.start, rows.len()), own, fed).context("a value has no text");
    }
    let (cells, mut builder) = (Cells::of(own, values), Builder::new(Kind::typed(fed.clone())));
    rows.into_iter()
        .try_for_each(|row| builder.push_exact(&spell_intervals(cells.get(row))))
        .context("a value has no text")?;
    Ok(builder.finish().1)
}

fn spell_intervals(value: Value<'_>) -> Value<'_> {
    match value {
        Value::Interval(Interval { months, days, nanos }) => {
            Value::text(format!("{months} months {days} days {} microseconds", nanos / 1000))
        }
        Value::List(items) => Value::List(items.into_iter().map(spell_intervals).collect()),
        Value::Struct(members) => Value::Struct(members.into_iter().map(|(k, v)| (k, spell_intervals(v))).collect()),
        Value::Map(entries) => {
            Value::Map(entries.into_iter().map(|(k, v)| (spell_intervals(k), spell_intervals(v))).collect())
        }
        other => other,
    }
}
