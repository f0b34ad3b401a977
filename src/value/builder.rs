//! Values into an Arrow column.

use std::mem::take;
use std::sync::Arc;

use anyhow::Result;
use arrow::array::*;
use arrow::buffer::{Buffer, NullBuffer, OffsetBuffer};
use arrow::datatypes::{ArrowNativeType, DataType, Field, IntervalMonthDayNano};

use super::number::POWERS_OF_TEN;
use super::temporal::NANOS_PER_DAY;
use super::{Cells, Kind, Type, Value};

pub struct Builder {
    kind: Kind,
    store: Store,
    rows: usize,
    /// Which of the rows up to the last NULL are valid. All after it are.
    valid: BooleanBufferBuilder,
}

enum Store {
    Nothing,
    Bits(BooleanBufferBuilder),
    I16(Vec<i16>),
    I32(Vec<i32>),
    I64(Vec<i64>),
    I128(Vec<i128>),
    F32(Vec<f32>),
    F64(Vec<f64>),
    Uuids(Vec<u8>),
    Intervals(Vec<IntervalMonthDayNano>),
    Bytes { ends: Vec<i32>, data: Vec<u8> },
    Nested(Vec<Value<'static>>),
}

impl Store {
    fn new(ty: &Type, rows: usize, bytes: usize) -> Store {
        match ty {
            Type::Null => Store::Nothing,
            Type::Bool => Store::Bits(BooleanBufferBuilder::new(rows)),
            Type::Int16 => Store::I16(Vec::with_capacity(rows)),
            Type::Int32 | Type::Date => Store::I32(Vec::with_capacity(rows)),
            Type::Int64 | Type::Time | Type::TimeNs | Type::Timestamp | Type::TimestampNs | Type::TimestampTz => {
                Store::I64(Vec::with_capacity(rows))
            }
            Type::Decimal(..) => Store::I128(Vec::with_capacity(rows)),
            Type::Float32 => Store::F32(Vec::with_capacity(rows)),
            Type::Float64 => Store::F64(Vec::with_capacity(rows)),
            Type::Uuid => Store::Uuids(Vec::with_capacity(rows * 16)),
            Type::Interval => Store::Intervals(Vec::with_capacity(rows)),
            Type::Numeric | Type::Text | Type::Json | Type::Bytes => {
                let mut ends = Vec::with_capacity(rows + 1);
                ends.push(0);
                Store::Bytes { ends, data: Vec::with_capacity(bytes) }
            }
            Type::List(_) | Type::Struct(_) | Type::Map(..) => Store::Nested(Vec::new()),
        }
    }
}

impl Builder {
    pub fn new(kind: Kind) -> Builder {
        Builder { store: Store::new(&kind.ty, 0, 0), kind, rows: 0, valid: BooleanBufferBuilder::new(0) }
    }

    pub fn kind(&self) -> &Kind {
        &self.kind
    }

    /// Adds NULLs until the column has `rows` values.
    #[inline]
    pub fn pad_to(&mut self, rows: usize) {
        if self.rows < rows {
            self.pad(rows);
        }
    }

    fn pad(&mut self, rows: usize) {
        let missing = rows - self.rows;
        self.valid.append_n(self.rows - self.valid.len(), true);
        self.valid.append_n(missing, false);
        self.rows = rows;
        match &mut self.store {
            Store::Nothing => {}
            Store::Bits(bits) => bits.append_n(missing, false),
            Store::I16(values) => values.resize(rows, 0),
            Store::I32(values) => values.resize(rows, 0),
            Store::I64(values) => values.resize(rows, 0),
            Store::I128(values) => values.resize(rows, 0),
            Store::F32(values) => values.resize(rows, 0.0),
            Store::F64(values) => values.resize(rows, 0.0),
            Store::Uuids(bytes) => bytes.resize(rows * 16, 0),
            Store::Intervals(values) => values.resize(rows, IntervalMonthDayNano::ZERO),
            Store::Bytes { ends, data } => ends.resize(rows + 1, data.len() as i32),
            Store::Nested(values) => values.resize(rows, Value::Null),
        }
    }

    /// Adds a value that is already in the form of the column's type.
    #[inline(always)]
    fn push_native(&mut self, value: &Value) -> Option<()> {
        let append = |ends: &mut Vec<i32>, data: &mut Vec<u8>, bytes: &[u8]| {
            data.extend_from_slice(bytes);
            ends.push(data.len().try_into().expect("batches are far smaller than 2 GiB"));
        };
        match (value, &mut self.store, &self.kind.ty) {
            (Value::Int(n), Store::I64(all), Type::Int64) => all.push(*n),
            (Value::Int(n), Store::I32(all), Type::Int32) => all.push((*n).try_into().ok()?),
            (Value::Int(n), Store::I16(all), _) => all.push((*n).try_into().ok()?),
            (Value::Text(text), Store::Bytes { ends, data }, Type::Text)
            | (Value::Json(text), Store::Bytes { ends, data }, Type::Json)
            | (Value::Number(text), Store::Bytes { ends, data }, Type::Numeric) => append(ends, data, text.as_bytes()),
            (Value::Bytes(bytes), Store::Bytes { ends, data }, Type::Bytes) => append(ends, data, bytes),
            (Value::Float(n), Store::F64(all), _) => all.push(*n),
            (Value::Float32(n), Store::F32(all), _) => all.push(*n),
            (Value::Bool(b), Store::Bits(all), _) => all.append(*b),
            (Value::Decimal(n, own), Store::I128(all), Type::Decimal(precision, scale))
                if own == scale && n.unsigned_abs() < POWERS_OF_TEN[usize::from(*precision)] as u128 =>
            {
                all.push(*n)
            }
            (Value::Uuid(bytes), Store::Uuids(all), _) => all.extend_from_slice(bytes),
            (Value::Date(days), Store::I32(all), Type::Date) => all.push(*days),
            (Value::Time(n @ 0..=NANOS_PER_DAY), Store::I64(all), Type::TimeNs) => all.push(*n),
            (Value::Time(n @ 0..=NANOS_PER_DAY), Store::I64(all), Type::Time) if n % 1000 == 0 => all.push(n / 1000),
            (Value::Timestamp(moment), Store::I64(all), Type::Timestamp)
            | (Value::Instant(moment), Store::I64(all), Type::TimestampTz) => all.push(moment.to_micros()?),
            (Value::Timestamp(moment), Store::I64(all), Type::TimestampNs) => all.push(moment.to_nanos()?),
            (Value::Interval(i), Store::Intervals(all), _) if i.nanos % 1000 == 0 => {
                all.push(IntervalMonthDayNano::new(i.months, i.days, i.nanos))
            }
            (Value::Null, ..) => {
                self.pad(self.rows + 1);
                return Some(());
            }
            _ => return None,
        }
        self.rows += 1;
        Some(())
    }

    /// Adds the value if the column's type holds it exactly.
    #[inline]
    pub fn push_exact(&mut self, value: &Value) -> Option<()> {
        self.push_native(value).or_else(|| self.push_coerced(value))
    }

    fn push_coerced(&mut self, value: &Value) -> Option<()> {
        let value = value.clone().coerce(&self.kind.ty)?;
        let Store::Nested(all) = &mut self.store else { return self.push_native(&value) };
        all.push(value.into_owned());
        self.rows += 1;
        Some(())
    }

    /// Adds any value, widening the column's type if it must.
    #[inline(always)]
    pub fn push(&mut self, value: &Value) {
        if self.push_native(value).is_none() {
            self.push_foreign(value);
        }
    }

    #[inline(never)]
    fn push_foreign(&mut self, value: &Value) {
        let inferred = self.kind.inferred;
        if !inferred && self.push_coerced(value).is_some() {
            return;
        }
        // Where the join turns on the values so far, they are looked at first.
        let turns_on_values = matches!(self.kind.ty, Type::Int64 | Type::Text | Type::Timestamp) && !self.kind.rigid;
        let own = Kind::of(value, inferred);
        if !turns_on_values && self.kind.join(&own).as_ref() == Some(&self.kind) && self.push_coerced(value).is_some() {
            return;
        }
        let (old, values) = self.finish();
        let text = Kind { ty: Type::Text, inferred, rigid: true };
        let refill = |kind: Kind| {
            let mut wider = Builder::new(kind);
            wider.extend(&Cells::of(&old.ty, &values), values.len())?;
            wider.push_exact(value).and(Some(wider))
        };
        *self = old.join(&own).and_then(refill).or_else(|| refill(text.clone())).unwrap_or_else(|| {
            // Only bytes have no text of their own, and only SQLite mixes them with other values.
            let (mut mixed, cells) = (Builder::new(text), Cells::of(&old.ty, &values));
            for value in (0..values.len()).map(|row| cells.get(row)).chain([value.clone()]) {
                mixed.push(&if value.is_null() { value } else { Value::text(value.to_text()) });
            }
            mixed
        });
    }

    fn extend(&mut self, cells: &Cells, rows: usize) -> Option<()> {
        (0..rows).try_for_each(|row| self.push_exact(&cells.get(row)))
    }

    /// Takes the column out. The builder goes on empty, with the kind that it has reached.
    pub fn finish(&mut self) -> (Kind, ArrayRef) {
        let (rows, ty) = (take(&mut self.rows), &self.kind.ty);
        let nulls = (!self.valid.is_empty()).then(|| {
            self.valid.append_n(rows - self.valid.len(), true);
            NullBuffer::new(self.valid.finish())
        });
        let bytes = if let Store::Bytes { data, .. } = &self.store { data.len() } else { 0 };
        fn fixed<T: ArrowNativeType>(ty: &Type, values: Vec<T>, rows: usize, nulls: Option<NullBuffer>) -> ArrayRef {
            let data = ArrayData::builder(ty.data_type()).len(rows).add_buffer(Buffer::from_vec(values)).nulls(nulls);
            make_array(data.build().expect("the store matches its type"))
        }
        // The next batch is likely to be much like this one.
        let array: ArrayRef =
            match std::mem::replace(&mut self.store, Store::new(ty, rows + rows / 8, bytes + bytes / 8)) {
                Store::Nothing => Arc::new(NullArray::new(rows)),
                Store::Bits(mut bits) => Arc::new(BooleanArray::new(bits.finish(), nulls)),
                Store::I16(values) => fixed(ty, values, rows, nulls),
                Store::I32(values) => fixed(ty, values, rows, nulls),
                Store::I64(values) => fixed(ty, values, rows, nulls),
                Store::I128(values) => fixed(ty, values, rows, nulls),
                Store::F32(values) => fixed(ty, values, rows, nulls),
                Store::F64(values) => fixed(ty, values, rows, nulls),
                Store::Uuids(bytes) => fixed(ty, bytes, rows, nulls),
                Store::Intervals(values) => fixed(ty, values, rows, nulls),
                Store::Bytes { ends, data } if *ty == Type::Bytes => {
                    Arc::new(BinaryArray::new(OffsetBuffer::new(ends.into()), data.into(), nulls))
                }
                Store::Bytes { ends, data } => {
                    // SAFETY: `push_native` appends only whole `str`s to a text column, each with its end.
                    Arc::new(unsafe { StringArray::new_unchecked(OffsetBuffer::new(ends.into()), data.into(), nulls) })
                }
                Store::Nested(values) => nested(ty, values, nulls),
            };
        self.kind.observe(&array);
        (self.kind.clone(), array)
    }
}

/// A column of values that have been coerced to the nested type `ty`.
fn nested(ty: &Type, mut values: Vec<Value>, nulls: Option<NullBuffer>) -> ArrayRef {
    fn child<'a>(ty: &Type, values: impl Iterator<Item = Value<'a>>) -> ArrayRef {
        let mut builder = Builder::new(Kind::typed(ty.clone()));
        values.for_each(|value| builder.push_exact(&value).expect("the parent was coerced"));
        builder.finish().1
    }
    match (ty, ty.data_type()) {
        (Type::List(item), DataType::List(field)) => {
            let ends = OffsetBuffer::from_lengths(values.iter().map(|list| list.items().len()));
            let items = values.into_iter().flat_map(|v| if let Value::List(items) = v { items } else { Vec::new() });
            Arc::new(ListArray::new(field, ends, child(item, items), nulls))
        }
        (Type::Struct(members), DataType::Struct(fields)) => {
            let column = |(index, (_, ty)): (usize, &(String, Type))| {
                child(
                    ty,
                    values.iter_mut().map(|value| match value {
                        Value::Struct(members) => std::mem::replace(&mut members[index].1, Value::Null),
                        _ => Value::Null,
                    }),
                )
            };
            Arc::new(StructArray::new(fields, members.iter().enumerate().map(column).collect(), nulls))
        }
        (Type::Map(keys, items), DataType::Map(field, _)) => {
            let maps: Vec<_> =
                values.iter_mut().map(|v| if let Value::Map(m) = v { take(m) } else { vec![] }).collect();
            let ends = OffsetBuffer::from_lengths(maps.iter().map(Vec::len));
            let (left, right): (Vec<_>, Vec<_>) = maps.into_iter().flatten().unzip();
            let DataType::Struct(pair) = field.data_type().clone() else { unreachable!("a map holds pairs") };
            let columns = vec![child(keys, left.into_iter()), child(items, right.into_iter())];
            Arc::new(MapArray::new(field, ends, StructArray::new(pair, columns, None), nulls, false))
        }
        _ => unreachable!("{ty} is not nested"),
    }
}

/// The column in another type, if that holds every value exactly.
pub fn cast(values: &ArrayRef, from: &Type, to: &Type) -> Option<ArrayRef> {
    if from == to || (*to == Type::Text && matches!(from, Type::Json | Type::Numeric)) {
        return Some(values.clone());
    }
    if values.logical_null_count() == values.len() {
        return Some(new_null_array(&to.data_type(), values.len()));
    }
    let mut builder = Builder::new(Kind::typed(to.clone()));
    builder.extend(&Cells::of(from, values), values.len())?;
    Some(builder.finish().1)
}

/// Any Arrow column in the form that its [`Type`] has, widened where a value calls for it.
pub fn import(field: &Field, values: &ArrayRef) -> Result<(Type, ArrayRef)> {
    let ty = Type::of_field(field)?;
    if ty.data_type() == *values.data_type() && ty != Type::Interval {
        return Ok((ty, values.clone()));
    }
    let (cells, mut builder) = (Cells::new(field, values)?, Builder::new(Kind::typed(ty)));
    (0..values.len()).for_each(|row| builder.push(&cells.get(row)));
    let (kind, values) = builder.finish();
    Ok((kind.ty, values))
}
