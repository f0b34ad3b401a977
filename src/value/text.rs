//! Values as text and as JSON.

use super::number::{self, non_finite_text};
use super::{Value, temporal};

impl Value<'_> {
    /// Appends the plain text form. Timestamps are written as SQLite's date functions write them, and sort as text.
    pub fn write_text(&self, out: &mut Vec<u8>) {
        match self {
            Value::Null => {}
            Value::Bool(b) => out.extend_from_slice(if *b { b"true" } else { b"false" }),
            Value::Int(n) => out.extend_from_slice(itoa::Buffer::new().format(*n).as_bytes()),
            Value::Float32(n) => write_float(out, *n),
            Value::Float(n) => write_float(out, *n),
            Value::Decimal(unscaled, scale) => number::write_decimal(out, *unscaled, *scale),
            Value::Number(text) | Value::Text(text) | Value::Json(text) => out.extend_from_slice(text.as_bytes()),
            Value::Uuid(bytes) => {
                let mut buffer = uuid::Uuid::encode_buffer();
                out.extend_from_slice(uuid::Uuid::from_bytes(*bytes).hyphenated().encode_lower(&mut buffer).as_bytes());
            }
            Value::Bytes(bytes) => out.extend_from_slice(faster_hex::hex_string(bytes).as_bytes()),
            Value::Date(days) => temporal::write_date(out, *days),
            Value::Time(nanos) => temporal::write_clock(out, *nanos),
            Value::Timestamp(moment) => temporal::write_moment(out, *moment, b' ', ""),
            Value::Instant(moment) => temporal::write_moment(out, *moment, b' ', "+00:00"),
            Value::Interval(interval) => temporal::write_interval(out, *interval),
            Value::List(_) | Value::Struct(_) | Value::Map(_) => self.write_json(out),
        }
    }

    /// Appends valid, exact JSON. A document is written as a string, since it may hold a bare NaN.
    pub fn write_json(&self, out: &mut Vec<u8>) {
        let quoted = |out: &mut Vec<u8>, write: &dyn Fn(&mut Vec<u8>)| {
            out.push(b'"');
            write(out);
            out.push(b'"');
        };
        match self {
            Value::Null => out.extend_from_slice(b"null"),
            Value::Bool(_) | Value::Int(_) | Value::Decimal(..) => self.write_text(out),
            Value::Float32(n) if n.is_finite() => self.write_text(out),
            Value::Float(n) if n.is_finite() => self.write_text(out),
            Value::Number(text) if number::non_finite(text).is_none() => self.write_text(out),
            Value::Text(text) | Value::Json(text) => write_json_string(out, text),
            Value::Timestamp(moment) => quoted(out, &|out| temporal::write_moment(out, *moment, b'T', "")),
            Value::Instant(moment) => quoted(out, &|out| temporal::write_moment(out, *moment, b'T', "Z")),
            Value::List(items) => write_joined(out, *b"[]", items, |out, item| item.write_json(out)),
            Value::Struct(members) => write_joined(out, *b"{}", members, |out, (name, value)| {
                write_json_string(out, name);
                out.push(b':');
                value.write_json(out);
            }),
            Value::Map(entries) => write_joined(out, *b"{}", entries, |out, (key, value)| {
                write_json_string(out, &key.to_text());
                out.push(b':');
                value.write_json(out);
            }),
            _ => quoted(out, &|out| self.write_text(out)),
        }
    }

    pub fn to_text(&self) -> String {
        collect(|out| self.write_text(out))
    }

    pub fn to_json(&self) -> String {
        collect(|out| self.write_json(out))
    }
}

fn collect(write: impl FnOnce(&mut Vec<u8>)) -> String {
    let mut out = Vec::new();
    write(&mut out);
    String::from_utf8(out).expect("only text was written")
}

fn write_float<F: ryu::Float + Into<f64>>(out: &mut Vec<u8>, float: F) {
    let mut buffer = ryu::Buffer::new();
    out.extend_from_slice(non_finite_text(float.into()).unwrap_or_else(|| buffer.format_finite(float)).as_bytes());
}

fn write_joined<T>(out: &mut Vec<u8>, brackets: [u8; 2], items: &[T], write: impl Fn(&mut Vec<u8>, &T)) {
    out.push(brackets[0]);
    for (index, item) in items.iter().enumerate() {
        if index > 0 {
            out.push(b',');
        }
        write(out, item);
    }
    out.push(brackets[1]);
}

pub fn write_json_string(out: &mut Vec<u8>, text: &str) {
    serde_json::to_writer(out, text).expect("writing to memory cannot fail");
}
