//! MongoDB events, whose documents are strings of extended JSON. A collection lands as `_id` and `document`.

use std::sync::LazyLock;

use anyhow::Result;

use super::reading::Reading;
use super::record::Record;
use super::schema::Field;
use super::shape::Name;
use super::table::{Row, Table};
use crate::change::op;
use crate::value::number::Digits;
use crate::value::{Kind, Type, Value, temporal};
use crate::{fault, json};

static FIELDS: LazyLock<[Field; 2]> = LazyLock::new(|| {
    let field = |name, reading, ty| Field { reading, kind: Kind::typed(ty), ..Field::as_sent(name) };
    [field("_id", Reading::Text, Type::Text), field("document", Reading::Json, Type::Json)]
});

pub fn key() -> &'static [String] {
    std::slice::from_ref(&FIELDS[0].name)
}

pub fn read<'a>(table: &mut Table, mut op: u8, body: Option<&Record<'a>>, key: Option<&Record<'a>>) -> Result<Row<'a>> {
    table.use_key(self::key())?;
    let member = |record: Option<&Record<'a>>, name| match record.and_then(|record| Some((record, record.get(name)?))) {
        Some((record, token)) => record.as_avro_json().value(token),
        None => Ok(Value::Null),
    };
    let id_in = |text: &Value, is_document: bool| -> Result<Option<String>> {
        let Some(text) = text.as_str() else { return Ok(None) };
        let parsed = json::parse_extended(text.as_bytes()).map_err(|expected| {
            fault!(Event, "a MongoDB document or id is not extended JSON: expected {}", expected.what)
        })?;
        let id = if is_document { parsed.member("_id").clone() } else { parsed };
        Ok((!id.is_null()).then(|| plain_id(id).to_json()))
    };
    let mut document = member(body, if op == op::DELETE { Name::Before } else { Name::After })?;
    let id = match (id_in(&document, true)?, op) {
        (Some(id), _) => id,
        (None, op::TRUNCATE) => return Ok(Row::new(op, 0)),
        (None, _) => match id_in(&member(key, Name::Id)?, false)? {
            Some(id) => id,
            None => return Err(lacks_id(table, op)),
        },
    };
    if op == op::DELETE {
        document = Value::Null;
    } else if document.is_null() {
        let change = member(body, Name::UpdateDescription)?;
        if change.is_null() {
            return Err(lacks_id(table, op));
        }
        (op, document) = (op::PATCH, Value::text(change.to_json()));
    }
    let mut row = Row::new(op, 2);
    table.read_value(&mut row, &FIELDS[0], Value::text(id))?;
    table.read_value(&mut row, &FIELDS[1], document)?;
    Ok(row)
}

fn lacks_id(table: &Table, op: u8) -> anyhow::Error {
    let what = if op == op::DELETE { "a delete from" } else { "an event for" };
    fault!(
        Event, "{what} the collection {:?} has no document, and only its message key could say which it is", table.info.name;
        "capture the message keys too, or set capture.mode=change_streams_update_full_with_pre_image"
    )
}

/// One spelling for an id that the key and the document write in different dialects. MongoDB holds equal numbers
/// of different types to be one id.
fn plain_id(id: Value<'_>) -> Value<'_> {
    let object = |name: &'static str, value| Value::Struct(vec![(name.into(), value)]);
    let binary = |data: &Value, kind: &Value| {
        let kind = format!("{:0>2}", kind.to_text().to_ascii_lowercase());
        Value::Struct(vec![("$binary".into(), Value::text(data.to_text())), ("$type".into(), Value::text(kind))])
    };
    let number = |text: &str| Digits::parse(text).map(|digits| Value::Number(digits.to_string().into()));
    match id {
        Value::Number(text) => number(&text).unwrap_or(Value::Number(text)),
        Value::List(items) => Value::List(items.into_iter().map(plain_id).collect()),
        Value::Struct(members) => match &members[..] {
            [(name, Value::Text(text))]
                if name.starts_with("$number")
                    && let Some(number) = number(text) =>
            {
                number
            }
            [(name, Value::Text(text))]
                if name == "$date"
                    && let Some(moment) = temporal::parse_moment(text) =>
            {
                object("$date", Value::Int(moment.micros.div_euclid(1000)))
            }
            [(name, Value::Text(text))]
                if name == "$uuid"
                    && let Ok(uuid) = uuid::Uuid::try_parse(text) =>
            {
                binary(&Value::text(base64_simd::STANDARD.encode_to_string(uuid.as_bytes())), &Value::text("04"))
            }
            [(name, parts @ Value::Struct(_))] if name == "$binary" => {
                binary(parts.member("base64"), parts.member("subType"))
            }
            [(name, data), (other, kind)] if name == "$binary" && other == "$type" => binary(data, kind),
            _ => Value::Struct(members.into_iter().map(|(name, value)| (name, plain_id(value))).collect()),
        },
        other => other,
    }
}
