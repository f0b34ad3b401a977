//! Values in SQLite, which has five storage classes and rewrites values to suit a column's declared type.
//!
//! Each type is declared under a name whose affinity leaves its values alone. A decimal is stored as an integer or a
//! double where that is exactly the number, so that it compares and sorts as one, and as digits otherwise.

use rusqlite::types::ValueRef;

use crate::config::SqlType;
use crate::value::number::{Digits, POWERS_OF_TEN};
use crate::value::{Type, Value};

/// Up to here every decimal is exactly an integer or a double.
fn is_narrow(precision: u8, scale: u8) -> bool {
    precision <= 15 || (scale == 0 && precision <= 18)
}

pub fn type_name(ty: &Type) -> String {
    match ty {
        Type::Null => String::new(),
        // BLOB in a type's name turns affinity off.
        Type::Decimal(precision, scale) if !is_narrow(*precision, *scale) => {
            format!("DECIMAL_BLOB({precision},{scale})")
        }
        Type::Numeric => "DECIMAL_BLOB".to_owned(),
        Type::Text => "TEXT".to_owned(),
        Type::Uuid => "UUID_TEXT".to_owned(),
        Type::Json | Type::List(_) | Type::Struct(_) | Type::Map(..) => "JSON_TEXT".to_owned(),
        Type::TimestampTz => "TIMESTAMPTZ".to_owned(),
        _ => ty.to_string(),
    }
}

/// The type that a declared name stands for.
pub fn type_of(name: &str) -> Option<Type> {
    let name = name.to_ascii_uppercase();
    match name.as_str() {
        "FLOAT" => Some(Type::Float32),
        "REAL" => Some(Type::Float64),
        _ => SqlType::parse(&name.replace("_BLOB", "").replace("_TEXT", "")).map(|declared| declared.ty),
    }
}

/// The type whose every value a column that somebody else declared keeps as it is.
pub fn safe_type_of(name: &str) -> Option<Type> {
    let has = |words: &[&str]| words.iter().any(|word| name.to_ascii_uppercase().contains(word));
    let keeps_text = !has(&["INT"]) && has(&["CHAR", "CLOB", "TEXT", "BLOB"]);
    match type_of(name)? {
        Type::Int16 | Type::Int32 => Some(Type::Int64),
        Type::Float32 => Some(Type::Float64),
        Type::Decimal(precision, scale) if !is_narrow(precision, scale) && !keeps_text => {
            Some(Type::Decimal(15, scale.min(15)))
        }
        Type::Numeric | Type::Text | Type::Json if !keeps_text => None,
        ty => Some(ty),
    }
}

/// What to store for a value. Text that has to be made is made in `scratch`.
#[inline]
pub fn stored<'a>(value: &'a Value, scratch: &'a mut Vec<u8>) -> ValueRef<'a> {
    match value {
        Value::Null => return ValueRef::Null,
        Value::Int(n) => return ValueRef::Integer(*n),
        Value::Bool(b) => return ValueRef::Integer((*b).into()),
        Value::Text(text) | Value::Json(text) => return ValueRef::Text(text.as_bytes()),
        Value::Bytes(bytes) => return ValueRef::Blob(bytes),
        // SQLite would store a NaN as NULL.
        Value::Float(n) if !n.is_nan() => return ValueRef::Real(*n),
        Value::Float32(n)
            if let Ok(short) = ryu::Buffer::new().format(*n).parse::<f64>()
                && !n.is_nan() =>
        {
            return ValueRef::Real(short);
        }
        Value::Decimal(n, scale @ ..=18) if n.abs() < POWERS_OF_TEN[15] => {
            let (n, unit) = (*n as i64, POWERS_OF_TEN[usize::from(*scale)] as i64);
            return if n % unit == 0 { ValueRef::Integer(n / unit) } else { ValueRef::Real(n as f64 / unit as f64) };
        }
        _ => {}
    }
    scratch.clear();
    match Digits::of(value) {
        Some(digits) if let Some(Ok(n)) = digits.unscaled(0).map(i64::try_from) => return ValueRef::Integer(n),
        Some(digits) if let Some(n) = digits.to_float() => return ValueRef::Real(n),
        Some(digits) => scratch.extend_from_slice(digits.to_string().as_bytes()),
        None => value.write_text(scratch),
    }
    ValueRef::Text(scratch)
}

/// A stored value as it is, whatever its column.
pub fn plain(stored: ValueRef<'_>) -> Value<'_> {
    match stored {
        ValueRef::Null => Value::Null,
        ValueRef::Integer(n) => Value::Int(n),
        ValueRef::Real(n) => Value::Float(n),
        ValueRef::Text(text) => std::str::from_utf8(text).map_or(Value::Bytes(text.into()), Value::text),
        ValueRef::Blob(bytes) => Value::Bytes(bytes.into()),
    }
}

/// A stored value as the type that it was stored from.
pub fn restored<'a>(stored: ValueRef<'a>, ty: &Type) -> Option<Value<'a>> {
    match (plain(stored), ty) {
        (Value::Text(std::borrow::Cow::Borrowed(text)), _) if ty.is_nested() => Value::from_json(text, ty),
        (Value::Text(text), Type::Json) => Some(Value::Json(text)),
        (Value::Text(text), Type::Decimal(..)) => Value::Number(text).coerce(ty),
        (value, _) => value.coerce(ty),
    }
}
