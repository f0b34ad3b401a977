//! The types that a column can have, and their Arrow form.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use anyhow::Result;
use arrow::datatypes::{DataType, Field, Fields, IntervalUnit, TimeUnit};
use serde::{Deserialize, Serialize};

use super::number::MAX_PRECISION;
use crate::fault;

const EXTENSION: &str = "ARROW:extension:name";
const NUMERIC_MARK: &str = "cdc:numeric";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Type {
    /// Only NULLs have been seen.
    #[default]
    Null,
    Bool,
    Int16,
    Int32,
    Int64,
    Float32,
    Float64,
    /// Precision, at most 38, and scale.
    Decimal(u8, u8),
    /// Exact numbers of any size, kept as digits.
    Numeric,
    Text,
    Json,
    Uuid,
    Bytes,
    Date,
    Time,
    TimeNs,
    Timestamp,
    TimestampNs,
    TimestampTz,
    Interval,
    List(Box<Type>),
    Struct(Vec<(String, Type)>),
    Map(Box<Type>, Box<Type>),
}

impl Type {
    /// The type for so many digits before and after the point.
    pub fn decimal(whole: i64, scale: i64) -> Type {
        let (whole, scale) = (whole.max(0), scale.max(0));
        match u8::try_from(whole + scale) {
            Ok(precision) if precision <= MAX_PRECISION => Type::Decimal(precision.max(1), scale as u8),
            _ => Type::Numeric,
        }
    }

    pub fn is_number(&self) -> bool {
        use Type::*;
        matches!(self, Int16 | Int32 | Int64 | Float32 | Float64 | Decimal(..) | Numeric)
    }

    pub fn is_nested(&self) -> bool {
        matches!(self, Type::List(_) | Type::Struct(_) | Type::Map(..))
    }

    pub fn data_type(&self) -> DataType {
        match self {
            Type::Null => DataType::Null,
            Type::Bool => DataType::Boolean,
            Type::Int16 => DataType::Int16,
            Type::Int32 => DataType::Int32,
            Type::Int64 => DataType::Int64,
            Type::Float32 => DataType::Float32,
            Type::Float64 => DataType::Float64,
            Type::Decimal(precision, scale) => DataType::Decimal128(*precision, *scale as i8),
            Type::Numeric | Type::Text | Type::Json => DataType::Utf8,
            Type::Uuid => DataType::FixedSizeBinary(16),
            Type::Bytes => DataType::Binary,
            Type::Date => DataType::Date32,
            Type::Time => DataType::Time64(TimeUnit::Microsecond),
            Type::TimeNs => DataType::Time64(TimeUnit::Nanosecond),
            Type::Timestamp => DataType::Timestamp(TimeUnit::Microsecond, None),
            Type::TimestampNs => DataType::Timestamp(TimeUnit::Nanosecond, None),
            Type::TimestampTz => DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())),
            Type::Interval => DataType::Interval(IntervalUnit::MonthDayNano),
            Type::List(item) => DataType::List(Arc::new(item.field("item"))),
            Type::Struct(members) => DataType::Struct(members.iter().map(|(name, ty)| ty.field(name)).collect()),
            Type::Map(key, value) => {
                let pair = Fields::from(vec![key.field("key").with_nullable(false), value.field("value")]);
                DataType::Map(Arc::new(Field::new("entries", DataType::Struct(pair), false)), false)
            }
        }
    }

    pub fn field(&self, name: &str) -> Field {
        let field = Field::new(name, self.data_type(), true);
        let (key, value) = match self {
            Type::Json => (EXTENSION, "arrow.json"),
            Type::Uuid => (EXTENSION, "arrow.uuid"),
            Type::Numeric => (NUMERIC_MARK, "true"),
            _ => return field,
        };
        field.with_metadata(HashMap::from([(key.to_owned(), value.to_owned())]))
    }

    /// The type that holds the values of any Arrow field.
    pub fn of_field(field: &Field) -> Result<Type> {
        use DataType as A;
        Ok(match (extension(field).as_deref(), field.data_type()) {
            (Some("arrow.json"), A::Utf8 | A::LargeUtf8 | A::Utf8View) => Type::Json,
            (Some("arrow.uuid"), A::FixedSizeBinary(16)) => Type::Uuid,
            (Some("arrow.bool8"), A::Int8) => Type::Bool,
            (Some("hugeint"), A::FixedSizeBinary(16)) => Type::Decimal(MAX_PRECISION, 0),
            (Some("uhugeint"), A::FixedSizeBinary(16)) | (Some("bignum"), A::Binary) => Type::Numeric,
            (Some("time_tz"), A::FixedSizeBinary(8)) | (Some("bit"), A::Binary) => Type::Text,
            (Some("arrow.parquet.variant"), _) => return Err(unsupported(field, "VARIANT")),
            (_, A::Utf8) if field.metadata().contains_key(NUMERIC_MARK) => Type::Numeric,
            (_, A::Null) => Type::Null,
            (_, A::Boolean) => Type::Bool,
            (_, A::Int8 | A::UInt8 | A::Int16) => Type::Int16,
            (_, A::UInt16 | A::Int32) => Type::Int32,
            (_, A::UInt32 | A::Int64) => Type::Int64,
            (_, A::UInt64) => Type::Decimal(20, 0),
            (_, A::Float16 | A::Float32) => Type::Float32,
            (_, A::Float64) => Type::Float64,
            (_, A::Decimal32(p, s) | A::Decimal64(p, s) | A::Decimal128(p, s) | A::Decimal256(p, s)) => {
                Type::decimal(i64::from(*p) - i64::from(*s), i64::from(*s))
            }
            (_, A::Utf8 | A::LargeUtf8 | A::Utf8View) => Type::Text,
            (_, A::Binary | A::LargeBinary | A::BinaryView | A::FixedSizeBinary(_)) => Type::Bytes,
            (_, A::Date32 | A::Date64) => Type::Date,
            (_, A::Time64(TimeUnit::Nanosecond)) => Type::TimeNs,
            (_, A::Time32(_) | A::Time64(_)) => Type::Time,
            (_, A::Timestamp(_, Some(_))) => Type::TimestampTz,
            (_, A::Timestamp(TimeUnit::Nanosecond, None)) => Type::TimestampNs,
            (_, A::Timestamp(_, None)) => Type::Timestamp,
            (_, A::Duration(_) | A::Interval(_)) => Type::Interval,
            (_, A::List(item) | A::LargeList(item) | A::FixedSizeList(item, _) | A::ListView(item)) => {
                Type::List(Box::new(Type::of_field(item)?))
            }
            (_, A::Struct(members)) if !members.is_empty() => {
                Type::Struct(members.iter().map(|m| Ok((m.name().clone(), Type::of_field(m)?))).collect::<Result<_>>()?)
            }
            (_, A::Map(entries, _)) => match entries.data_type() {
                A::Struct(pair) if pair.len() == 2 => {
                    Type::Map(Box::new(Type::of_field(&pair[0])?), Box::new(Type::of_field(&pair[1])?))
                }
                other => return Err(unsupported(field, other)),
            },
            (_, A::Dictionary(_, values)) => Type::of_field(&field.clone().with_data_type((**values).clone()))?,
            (_, A::Union(..)) => Type::Text,
            (_, other) => return Err(unsupported(field, other)),
        })
    }
}

fn unsupported(field: &Field, ty: impl fmt::Display) -> anyhow::Error {
    fault!(Input, "column {:?} has the type {ty}, which cdc cannot read", field.name(); "cast it to text or JSON")
}

/// The name of a field's Arrow extension type. DuckDB sends its own types as `arrow.opaque`, with the name inside.
pub(super) fn extension(field: &Field) -> Option<String> {
    let name = field.metadata().get(EXTENSION)?;
    if name != "arrow.opaque" {
        return Some(name.clone());
    }
    let details: serde_json::Value = serde_json::from_str(field.metadata().get("ARROW:extension:metadata")?).ok()?;
    Some(details["type_name"].as_str()?.to_owned())
}

/// The type as DuckDB spells it, which is also how messages name it.
impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Type::Null => "NULL",
            Type::Bool => "BOOLEAN",
            Type::Int16 => "SMALLINT",
            Type::Int32 => "INTEGER",
            Type::Int64 => "BIGINT",
            Type::Float32 => "FLOAT",
            Type::Float64 => "DOUBLE",
            Type::Numeric => "NUMERIC",
            Type::Text => "VARCHAR",
            Type::Json => "JSON",
            Type::Uuid => "UUID",
            Type::Bytes => "BLOB",
            Type::Date => "DATE",
            Type::Time => "TIME",
            Type::TimeNs => "TIME_NS",
            Type::Timestamp => "TIMESTAMP",
            Type::TimestampNs => "TIMESTAMP_NS",
            Type::TimestampTz => "TIMESTAMP WITH TIME ZONE",
            Type::Interval => "INTERVAL",
            Type::Decimal(precision, scale) => return write!(f, "DECIMAL({precision},{scale})"),
            Type::List(item) => return write!(f, "{item}[]"),
            Type::Map(key, value) => return write!(f, "MAP({key}, {value})"),
            Type::Struct(members) => {
                let members: Vec<_> = members.iter().map(|(name, ty)| format!("{} {ty}", crate::quote(name))).collect();
                return write!(f, "STRUCT({})", members.join(", "));
            }
        })
    }
}
