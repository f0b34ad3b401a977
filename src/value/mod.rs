//! Values and their types, the same for every format and engine. Nothing here rounds: a value goes into a type
//! exactly or not at all.

mod builder;
mod cells;
mod coerce;
pub mod number;
pub mod temporal;
mod text;
mod types;
mod widen;

use std::borrow::Cow;

pub use builder::{Builder, cast, import};
pub use cells::Cells;
pub use temporal::{Interval, Moment};
pub use text::write_json_string;
pub use types::Type;
pub use widen::Kind;

#[derive(Clone, Debug, PartialEq)]
pub enum Value<'a> {
    Null,
    Bool(bool),
    Int(i64),
    Float32(f32),
    Float(f64),
    /// The unscaled integer and the scale.
    Decimal(i128, u8),
    /// A number of any size, as digits.
    Number(Cow<'a, str>),
    Text(Cow<'a, str>),
    /// The text of a valid JSON document.
    Json(Cow<'a, str>),
    Uuid([u8; 16]),
    Bytes(Cow<'a, [u8]>),
    /// Days since 1970.
    Date(i32),
    /// Nanoseconds since midnight. MySQL's may be negative, or past a day.
    Time(i64),
    /// Wall-clock time.
    Timestamp(Moment),
    /// A point in time, in UTC.
    Instant(Moment),
    Interval(Interval),
    List(Vec<Value<'a>>),
    Struct(Vec<(Cow<'a, str>, Value<'a>)>),
    Map(Vec<(Value<'a>, Value<'a>)>),
}

impl<'a> Value<'a> {
    pub fn text(text: impl Into<Cow<'a, str>>) -> Value<'a> {
        Value::Text(text.into())
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Value::Null)
    }

    pub fn as_str(&self) -> Option<&str> {
        if let Value::Text(text) = self { Some(text) } else { None }
    }

    pub fn as_int(&self) -> Option<i64> {
        if let Value::Int(n) = self { Some(*n) } else { None }
    }

    pub fn items(&self) -> &[Value<'a>] {
        if let Value::List(items) = self { items } else { &[] }
    }

    /// A member of a struct, or NULL.
    pub fn member(&self, name: &str) -> &Value<'a> {
        let Value::Struct(members) = self else { return &Value::Null };
        members.iter().find(|(own, _)| own == name).map_or(&Value::Null, |(_, value)| value)
    }

    pub fn into_owned(self) -> Value<'static> {
        let own = |text: Cow<str>| Cow::Owned(text.into_owned());
        match self {
            Value::Null => Value::Null,
            Value::Bool(v) => Value::Bool(v),
            Value::Int(v) => Value::Int(v),
            Value::Float32(v) => Value::Float32(v),
            Value::Float(v) => Value::Float(v),
            Value::Decimal(v, scale) => Value::Decimal(v, scale),
            Value::Number(v) => Value::Number(own(v)),
            Value::Text(v) => Value::Text(own(v)),
            Value::Json(v) => Value::Json(own(v)),
            Value::Uuid(v) => Value::Uuid(v),
            Value::Bytes(v) => Value::Bytes(v.into_owned().into()),
            Value::Date(v) => Value::Date(v),
            Value::Time(v) => Value::Time(v),
            Value::Timestamp(v) => Value::Timestamp(v),
            Value::Instant(v) => Value::Instant(v),
            Value::Interval(v) => Value::Interval(v),
            Value::List(v) => Value::List(v.into_iter().map(Value::into_owned).collect()),
            Value::Struct(v) => Value::Struct(v.into_iter().map(|(k, v)| (own(k), v.into_owned())).collect()),
            Value::Map(v) => Value::Map(v.into_iter().map(|(k, v)| (k.into_owned(), v.into_owned())).collect()),
        }
    }

    /// What sort of value this is. Errors say this and never the value, as they end up in logs.
    pub fn sort(&self) -> &'static str {
        match self {
            Value::Null => "null",
            Value::Bool(_) => "a boolean",
            Value::Int(_) => "an integer",
            Value::Float32(_) | Value::Float(_) | Value::Decimal(..) | Value::Number(_) => "a number",
            Value::Text(_) => "a string",
            Value::Json(_) => "a JSON document",
            Value::Uuid(_) => "a UUID",
            Value::Bytes(_) => "bytes",
            Value::Date(_) => "a date",
            Value::Time(_) => "a time",
            Value::Timestamp(_) | Value::Instant(_) => "a timestamp",
            Value::Interval(_) => "an interval",
            Value::List(_) => "an array",
            Value::Struct(_) | Value::Map(_) => "an object",
        }
    }
}
