//! Values out of an Arrow column. The column's type is looked at once, not for each value.

use anyhow::Result;
use arrow::array::*;
use arrow::buffer::{NullBuffer, OffsetBuffer, ScalarBuffer};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::*;
use num_bigint::BigUint;

use super::number::Digits;
use super::temporal::{self, Unit};
use super::types::extension;
use super::{Interval, Moment, Type, Value};

pub struct Cells {
    nulls: Option<NullBuffer>,
    form: Form,
}

enum Form {
    Null,
    Bool(BooleanArray),
    Int16(ScalarBuffer<i16>),
    Int32(ScalarBuffer<i32>),
    Int64(ScalarBuffer<i64>),
    Float32(ScalarBuffer<f32>),
    Float64(ScalarBuffer<f64>),
    Decimal(ScalarBuffer<i128>, u8),
    Text(StringArray),
    Json(StringArray),
    Number(StringArray),
    Uuid(FixedSizeBinaryArray),
    Bytes(BinaryArray),
    /// One of DuckDB's own types, in its binary form.
    Packed(BinaryArray, fn(&[u8]) -> Option<Value<'static>>),
    Date(ScalarBuffer<i32>),
    Time(ScalarBuffer<i64>, Unit),
    Timestamp(ScalarBuffer<i64>, Unit, fn(Moment) -> Value<'static>),
    Duration(ScalarBuffer<i64>, Unit),
    Interval(ScalarBuffer<IntervalMonthDayNano>),
    List(OffsetBuffer<i32>, Box<Cells>),
    Struct(Vec<(String, Cells)>),
    Map(OffsetBuffer<i32>, Box<Cells>, Box<Cells>),
    Union(UnionArray, Vec<(i8, Cells)>),
}

impl Cells {
    /// The cells of a column that has the Arrow form of `ty`.
    pub fn of(ty: &Type, values: &ArrayRef) -> Cells {
        Cells::new(&ty.field(""), values).expect("the column has the form of its type")
    }

    pub fn new(field: &Field, values: &ArrayRef) -> Result<Cells> {
        let strict = CastOptions { safe: false, ..CastOptions::default() };
        let to = |data_type: DataType| cast_with_options(values, &data_type, &strict);
        fn buffer<T: ArrowPrimitiveType>(array: ArrayRef) -> ScalarBuffer<T::Native> {
            array.as_primitive::<T>().values().clone()
        }
        let longs = || to(DataType::Int64).map(buffer::<Int64Type>);
        let strings = || to(DataType::Utf8).map(|array| array.as_string().clone());
        let binary = || to(DataType::Binary).map(|array| array.as_binary().clone());
        let unit = |unit: &TimeUnit| match unit {
            TimeUnit::Second => Unit::Seconds,
            TimeUnit::Millisecond => Unit::Millis,
            TimeUnit::Microsecond => Unit::Micros,
            TimeUnit::Nanosecond => Unit::Nanos,
        };
        let unpack = extension(field).and_then(|name| unpacker(&name));
        let form = match (Type::of_field(field)?, values.data_type()) {
            (_, DataType::Dictionary(_, plain)) => {
                return Cells::new(&field.clone().with_data_type((**plain).clone()), &to((**plain).clone())?);
            }
            (_, DataType::Union(members, _)) => {
                let union = values.as_union();
                let members = members.iter().map(|(id, member)| Ok((id, Cells::new(member, union.child(id))?)));
                Form::Union(union.clone(), members.collect::<Result<_>>()?)
            }
            _ if let Some(unpack) = unpack => Form::Packed(binary()?, unpack),
            (Type::Null, _) => Form::Null,
            (Type::Bool, _) => Form::Bool(to(DataType::Boolean)?.as_boolean().clone()),
            (Type::Int16, _) => Form::Int16(buffer::<Int16Type>(to(DataType::Int16)?)),
            (Type::Int32, _) => Form::Int32(buffer::<Int32Type>(to(DataType::Int32)?)),
            (Type::Int64, _) => Form::Int64(longs()?),
            (Type::Float32, _) => Form::Float32(buffer::<Float32Type>(to(DataType::Float32)?)),
            (Type::Float64, _) => Form::Float64(buffer::<Float64Type>(values.clone())),
            (ty @ Type::Decimal(_, scale), _) => Form::Decimal(buffer::<Decimal128Type>(to(ty.data_type())?), scale),
            (Type::Numeric, DataType::Utf8) => Form::Number(strings()?),
            (Type::Numeric, _) => {
                let plain = |text: &str| Digits::parse(text).map(|digits| digits.to_string());
                Form::Number(strings()?.iter().map(|text| text.and_then(plain)).collect())
            }
            (Type::Text, _) => Form::Text(strings()?),
            (Type::Json, _) => Form::Json(strings()?),
            (Type::Uuid, _) => Form::Uuid(values.as_fixed_size_binary().clone()),
            (Type::Bytes, _) => Form::Bytes(binary()?),
            (Type::Date, _) => Form::Date(buffer::<Date32Type>(to(DataType::Date32)?)),
            (_, DataType::Time32(own) | DataType::Time64(own)) => Form::Time(longs()?, unit(own)),
            (_, DataType::Timestamp(own, None)) => Form::Timestamp(longs()?, unit(own), Value::Timestamp),
            (_, DataType::Timestamp(own, Some(_))) => Form::Timestamp(longs()?, unit(own), Value::Instant),
            (_, DataType::Duration(own)) => Form::Duration(longs()?, unit(own)),
            (Type::Interval, _) => Form::Interval(buffer::<IntervalMonthDayNanoType>(to(Type::Interval.data_type())?)),
            (_, DataType::Map(..)) => {
                let map = values.as_map();
                let (keys, items) = map.entries_fields();
                let (keys, items) = (Cells::new(keys, map.keys())?, Cells::new(items, map.values())?);
                Form::Map(map.offsets().clone(), Box::new(keys), Box::new(items))
            }
            (_, DataType::Struct(fields)) => {
                let members = fields.iter().zip(values.as_struct().columns());
                Form::Struct(members.map(|(f, a)| Ok((f.name().clone(), Cells::new(f, a)?))).collect::<Result<_>>()?)
            }
            (
                _,
                DataType::List(item)
                | DataType::LargeList(item)
                | DataType::FixedSizeList(item, _)
                | DataType::ListView(item),
            ) => {
                let list = to(DataType::List(item.clone()))?.as_list::<i32>().clone();
                Form::List(list.offsets().clone(), Box::new(Cells::new(item, list.values())?))
            }
            (ty, other) => unreachable!("{other} was taken for {ty}"),
        };
        Ok(Cells { nulls: values.nulls().cloned(), form })
    }

    #[inline]
    pub fn get(&self, row: usize) -> Value<'_> {
        if self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
            return Value::Null;
        }
        match &self.form {
            Form::Null => Value::Null,
            Form::Bool(all) => Value::Bool(all.value(row)),
            Form::Int16(all) => Value::Int(all[row].into()),
            Form::Int32(all) => Value::Int(all[row].into()),
            Form::Int64(all) => Value::Int(all[row]),
            Form::Float32(all) => Value::Float32(all[row]),
            Form::Float64(all) => Value::Float(all[row]),
            Form::Decimal(all, scale) => Value::Decimal(all[row], *scale),
            Form::Text(all) => Value::text(all.value(row)),
            Form::Json(all) => Value::Json(all.value(row).into()),
            Form::Number(all) => Value::Number(all.value(row).into()),
            Form::Bytes(all) => Value::Bytes(all.value(row).into()),
            Form::Date(all) => Value::Date(all[row]),
            _ => self.get_composite(row),
        }
    }

    /// A count that overflows, which no database would hold, comes out as that count.
    fn get_composite(&self, row: usize) -> Value<'_> {
        let span = |ends: &OffsetBuffer<i32>| ends[row] as usize..ends[row + 1] as usize;
        match &self.form {
            Form::Uuid(all) => Value::Uuid(all.value(row).try_into().expect("the column is 16 bytes wide")),
            Form::Packed(all, unpack) => unpack(all.value(row)).unwrap_or(Value::Bytes(all.value(row).into())),
            Form::Time(all, unit) => all[row].checked_mul(unit.nanos()).map_or(Value::Int(all[row]), Value::Time),
            Form::Timestamp(all, unit, wrap) => Moment::new(all[row], *unit).map_or(Value::Int(all[row]), wrap),
            Form::Duration(all, unit) => Interval::of_nanos(i128::from(all[row]) * i128::from(unit.nanos()))
                .map_or(Value::Int(all[row]), Value::Interval),
            Form::Interval(all) => {
                let IntervalMonthDayNano { months, days, nanoseconds: nanos } = all[row];
                Value::Interval(Interval { months, days, nanos })
            }
            Form::List(ends, items) => Value::List(span(ends).map(|at| items.get(at)).collect()),
            Form::Struct(all) => Value::Struct(all.iter().map(|(name, cells)| (name.into(), cells.get(row))).collect()),
            Form::Map(ends, keys, items) => Value::Map(span(ends).map(|at| (keys.get(at), items.get(at))).collect()),
            Form::Union(union, members) => (members.iter().find(|(id, _)| *id == union.type_id(row)))
                .map_or(Value::Null, |(_, cells)| cells.get(union.value_offset(row))),
            _ => unreachable!("`get` reads the plain forms"),
        }
    }
}

type Unpack = fn(&[u8]) -> Option<Value<'static>>;

fn unpacker(duckdb_type: &str) -> Option<Unpack> {
    Some(match duckdb_type {
        "hugeint" => |bytes| Some(Value::Decimal(i128::from_le_bytes(bytes.try_into().ok()?), 0)),
        "uhugeint" => |bytes| Some(Value::Number(BigUint::from_bytes_le(bytes).to_string().into())),
        // Three bytes of header, whose first bit is clear for a negative number, and then every bit is inverted.
        "bignum" => |bytes| {
            let (sign, flip) = if bytes.first()? & 0x80 == 0 { ("-", 0xff) } else { ("", 0) };
            let magnitude: Vec<u8> = bytes.get(3..)?.iter().map(|byte| byte ^ flip).collect();
            Some(Value::Number(format!("{sign}{}", BigUint::from_bytes_be(&magnitude)).into()))
        },
        // The first byte counts the bits of padding that follow.
        "bit" => |bytes| {
            let (padding, bits) = bytes.split_first()?;
            let digits: String = bits.iter().map(|byte| format!("{byte:08b}")).collect();
            Some(Value::text(digits.get(usize::from(*padding)..)?.to_owned()))
        },
        // 40 bits of microseconds, then 24 that count down from the largest offset.
        "time_tz" => |bytes| {
            let bits = u64::from_le_bytes(bytes.try_into().ok()?);
            let offset = 16 * 3600 - 1 - (bits & 0xff_ffff) as i64;
            let clock = |nanos| Value::Time(nanos).to_text();
            let zone = clock(offset.abs() * temporal::NANOS_PER_SECOND);
            let (sign, zone) = (if offset < 0 { '-' } else { '+' }, zone.strip_suffix(":00").unwrap_or(&zone));
            Some(Value::text(format!("{}{sign}{zone}", clock((bits >> 24) as i64 * 1000))))
        },
        _ => return None,
    })
}
