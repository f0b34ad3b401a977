//! Kafka Connect schemas, and the one mapping from Debezium's logical types to `cdc`'s. An Avro schema is put into
//! the same form first.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;

use super::reading::Reading;
use crate::config::{BinaryMode, DecimalMode, Modes, SqlType, TimeMode};
use crate::value::temporal::Unit;
use crate::value::{Kind, Type};

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Connect {
    #[serde(rename = "type")]
    pub carrier: String,
    pub name: Option<String>,
    pub field: String,
    pub optional: bool,
    pub default: Option<serde::de::IgnoredAny>,
    pub parameters: Option<BTreeMap<String, serde_json::Value>>,
    pub fields: Vec<Connect>,
    pub items: Option<Box<Connect>>,
    pub keys: Option<Box<Connect>>,
    pub values: Option<Box<Connect>>,
}

/// What a message's schema says of the rows in it.
pub struct Schema {
    name: String,
    /// The message's own fields: a key's or a flattened row's.
    pub whole: Arc<RowSchema>,
    /// The fields of an envelope's images.
    pub image: Option<Arc<RowSchema>>,
}

#[derive(Debug, PartialEq)]
pub struct RowSchema(pub Vec<Field>);

#[derive(Clone, Debug, PartialEq)]
pub struct Field {
    pub name: String,
    pub reading: Reading,
    pub kind: Kind,
    /// Debezium sends the default in place of NULL, unless it is told not to.
    pub nullable_with_default: bool,
}

impl Schema {
    pub fn new(connect: &Connect) -> Schema {
        let row = |row: &Connect| Arc::new(RowSchema(row.fields.iter().map(Field::new).collect()));
        let image = |name: &str| connect.fields.iter().find(|field| field.field == name && field.carrier == "struct");
        let name = connect.name.clone().unwrap_or_default();
        Schema { name, whole: row(connect), image: image("after").or(image("before")).map(row) }
    }

    /// Whether Debezium named this as a table's row.
    pub fn is_row(&self) -> bool {
        self.name.ends_with(".Value")
    }

    /// The topic after which Debezium named a row's or a key's schema.
    pub fn topic(&self) -> Option<&str> {
        self.name.strip_suffix(".Value").or(self.name.strip_suffix(".Key"))
    }
}

impl Field {
    fn new(connect: &Connect) -> Field {
        let (reading, ty) = logical(connect).or_else(|| plain(connect)).unwrap_or((Reading::AsSent, Type::Null));
        let kind = if reading == Reading::AsSent { Kind::unknown() } else { Kind::typed(ty) };
        let nullable_with_default = connect.optional && connect.default.is_some();
        Field { name: connect.field.clone(), reading, kind, nullable_with_default }
    }

    /// A field that no schema describes.
    pub fn as_sent(name: &str) -> Field {
        Field { name: name.to_owned(), reading: Reading::AsSent, kind: Kind::unknown(), nullable_with_default: false }
    }

    /// The field stored as `declared`. Where its schema gives it a meaning, that still says how it is read.
    pub fn declared(self, declared: &SqlType, mut modes: Modes) -> Field {
        match (&self.reading, &declared.ty) {
            (Reading::AsSent | Reading::Int, _) => {}
            (Reading::Text, _) => modes.decimal = Some(DecimalMode::String),
            (Reading::Bytes(_), Type::Decimal(..) | Type::Numeric) => modes.decimal = Some(DecimalMode::Precise),
            _ => return Field { kind: Kind::typed(declared.ty.clone()), ..self },
        }
        Field { reading: by_declaration(&declared.ty, declared, modes), kind: Kind::typed(declared.ty.clone()), ..self }
    }
}

impl Connect {
    fn parameter(&self, name: &str) -> Option<i32> {
        match self.parameters.as_ref()?.get(name)? {
            serde_json::Value::String(text) => text.parse().ok(),
            other => other.as_i64()?.try_into().ok(),
        }
    }
}

fn logical(connect: &Connect) -> Option<(Reading, Type)> {
    use Unit::{Micros, Millis, Nanos};
    /// A longer length is PostgreSQL's way to say that a bit string has no bound.
    const MAX_BITS: i32 = 1 << 16;
    // A structured type's name may go on to say which column it is for.
    let name = connect.name.as_deref()?.split("SourceColumn").next()?.trim_end_matches(['.', '_']);
    let prefixes = ["io.debezium.time.", "io.debezium.data.", "org.apache.kafka.connect.data.", "avro."];
    Some(match prefixes.iter().find_map(|prefix| name.strip_prefix(prefix))? {
        "Date" | "IsoDate" | "StructuredDate" | "date" => (Reading::Date, Type::Date),
        "Time" | "IsoTime" | "StructuredTime" | "time-millis" => (Reading::Time(Millis), Type::Time),
        "MicroTime" | "time-micros" => (Reading::Time(Micros), Type::Time),
        "NanoTime" => (Reading::Time(Nanos), Type::TimeNs),
        "Timestamp" | "local-timestamp-millis" => (Reading::Timestamp(Millis), Type::Timestamp),
        "MicroTimestamp" | "IsoTimestamp" | "StructuredTimestamp" | "local-timestamp-micros" => {
            (Reading::Timestamp(Micros), Type::Timestamp)
        }
        "NanoTimestamp" | "local-timestamp-nanos" => (Reading::Timestamp(Nanos), Type::TimestampNs),
        "timestamp-millis" => (Reading::Instant(Millis), Type::TimestampTz),
        "ZonedTimestamp" | "StructuredZonedTimestamp" | "timestamp-micros" => {
            (Reading::Instant(Micros), Type::TimestampTz)
        }
        "timestamp-nanos" => (Reading::Instant(Nanos), Type::TimestampTz),
        "StructuredZonedTime" => (Reading::ZonedTime, Type::Text),
        "MicroDuration" | "Interval" | "StructuredDuration" => (Reading::Duration(Micros), Type::Interval),
        "NanoDuration" => (Reading::Duration(Nanos), Type::Interval),
        "Decimal" | "decimal" => {
            let scale = connect.parameter("scale");
            let precision = connect.parameter("connect.decimal.precision").filter(|precision| *precision > 0);
            let ty = scale.map_or(Type::Numeric, |scale| {
                let whole = precision.map_or(38 - i64::from(scale.max(0)), |p| i64::from(p) - i64::from(scale));
                Type::decimal(whole, scale.into())
            });
            (Reading::Decimal { scale, mode: Some(DecimalMode::Precise) }, ty)
        }
        "VariableScaleDecimal" => (Reading::Decimal { scale: None, mode: Some(DecimalMode::Precise) }, Type::Numeric),
        "Bits" => {
            let length = connect.parameter("length").filter(|length| (1..=MAX_BITS).contains(length));
            (Reading::Bits(length.unwrap_or(0) as usize), Type::Text)
        }
        "Json" => (Reading::Json, Type::Json),
        "Uuid" | "uuid" => (Reading::Uuid, Type::Uuid),
        // Enums, years, geometry and vectors are what their carriers are.
        _ => return None,
    })
}

fn plain(connect: &Connect) -> Option<(Reading, Type)> {
    let inner = |inner: &Connect| logical(inner).or_else(|| plain(inner));
    let boxed =
        |part: &Option<Box<Connect>>| inner(part.as_ref()?).map(|(reading, ty)| (Box::new(reading), Box::new(ty)));
    Some(match connect.carrier.as_str() {
        "boolean" => (Reading::Bool, Type::Bool),
        "int8" | "int16" => (Reading::Int, Type::Int16),
        "int32" => (Reading::Int, Type::Int32),
        "int64" => (Reading::Int, Type::Int64),
        "float" | "float32" => (Reading::Float32, Type::Float32),
        "double" | "float64" => (Reading::Float64, Type::Float64),
        "string" => (Reading::Text, Type::Text),
        "bytes" => (Reading::Bytes(BinaryMode::Bytes), Type::Bytes),
        "array" => boxed(&connect.items).map(|(reading, ty)| (Reading::List(reading), Type::List(ty)))?,
        "map" => {
            let (keys, values) = (boxed(&connect.keys)?, boxed(&connect.values)?);
            (Reading::Map(keys.0, values.0), Type::Map(keys.1, values.1))
        }
        "struct" if !connect.fields.is_empty() => {
            let member =
                |field: &Connect| inner(field).map(|(r, ty)| ((field.field.clone(), r), (field.field.clone(), ty)));
            let (readings, types) = connect.fields.iter().map(member).collect::<Option<_>>()?;
            (Reading::Struct(readings), Type::Struct(types))
        }
        _ => return None,
    })
}

/// How Debezium sends a column of this type under `modes`.
fn by_declaration(ty: &Type, declared: &SqlType, modes: Modes) -> Reading {
    let adaptive = match declared.digits {
        0..=3 => Unit::Millis,
        4..=6 => Unit::Micros,
        _ => Unit::Nanos,
    };
    let (time, timestamp) = match modes.time.unwrap_or(TimeMode::Adaptive) {
        TimeMode::Adaptive | TimeMode::Isostring => (adaptive, adaptive),
        TimeMode::AdaptiveTimeMicroseconds => (Unit::Micros, adaptive),
        TimeMode::Connect => (Unit::Millis, Unit::Millis),
        TimeMode::Microseconds => (Unit::Micros, Unit::Micros),
        TimeMode::Nanoseconds => (Unit::Nanos, Unit::Nanos),
        TimeMode::Feldera => (Unit::Micros, Unit::Millis),
    };
    let inner = |ty: &Type| by_declaration(ty, declared, modes);
    let member = |ty: &Type| by_declaration(ty, &SqlType::of(ty), modes);
    match ty {
        Type::Null | Type::Text => Reading::AsSent,
        Type::Bool => Reading::Bool,
        Type::Int16 | Type::Int32 | Type::Int64 => Reading::Int,
        Type::Float32 | Type::Float64 => Reading::AsSent,
        Type::Decimal(..) | Type::Numeric => {
            Reading::Decimal { scale: declared.scale().map(i32::from), mode: modes.decimal }
        }
        Type::Json => Reading::Json,
        Type::Uuid => Reading::Uuid,
        Type::Bytes => Reading::Bytes(modes.binary),
        Type::Date => Reading::Date,
        Type::Time | Type::TimeNs => Reading::Time(time),
        Type::Timestamp | Type::TimestampNs => Reading::Timestamp(timestamp),
        Type::TimestampTz => Reading::Instant(timestamp),
        Type::Interval => Reading::Duration(Unit::Micros),
        Type::List(item) => Reading::List(Box::new(inner(item))),
        Type::Map(keys, values) => Reading::Map(Box::new(member(keys)), Box::new(member(values))),
        Type::Struct(members) => Reading::Struct(members.iter().map(|(name, ty)| (name.clone(), member(ty))).collect()),
    }
}
