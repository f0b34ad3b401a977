//! The forms that a row event comes in: Debezium's envelope, a flattened row, or a CloudEvent.

use std::borrow::Cow;

use anyhow::Result;

use super::placeholder::Placeholder;
use super::record::{Encoding, Part, Record};
use super::schema::Schema;
use super::shape::{Index, Looks, Name};
use super::table::{Image, Row, Table};
use crate::change::{Source, op};
use crate::fault;
use crate::json::Sort;

/// The members that describe an event: an envelope's `source`, or those added to a row.
#[derive(Clone, Copy)]
pub struct About<'a>(pub Option<(Record<'a>, &'a Index)>);

impl<'a> About<'a> {
    #[inline(always)]
    pub fn word(&self, name: Name) -> Cow<'a, [u8]> {
        let Some((record, index)) = &self.0 else { return Cow::Borrowed(&[]) };
        record.word(index.of(name))
    }

    #[inline(always)]
    pub fn either(&self, first: Name, second: Name) -> Cow<'a, [u8]> {
        self.word(if self.0.as_ref().is_some_and(|(record, index)| record.at(index.of(first)).is_some()) {
            first
        } else {
            second
        })
    }

    pub fn source(&self) -> Result<Source> {
        let text = |word: Cow<[u8]>| {
            String::from_utf8(word.into_owned()).map_err(|_| fault!(Event, "a name in the source is not UTF-8"))
        };
        Ok(Source {
            database: text(self.either(Name::Db, Name::Keyspace))?,
            schema: text(self.word(Name::Schema))?,
            table: text(self.either(Name::Table, Name::Collection))?,
        })
    }

    pub fn is_mongodb(&self) -> bool {
        self.0.is_some_and(|(record, index)| record.at(index.of(Name::Collection)).is_some())
    }
}

/// A row event, in whatever form it came.
pub struct Event<'a> {
    pub op: u8,
    pub about: About<'a>,
    /// The object with `before` and `after`, or else the row itself.
    pub body: Record<'a>,
    pub flattened: bool,
    pub schema: Option<&'a Schema>,
}

#[inline]
pub fn read_row<'a>(
    table: &mut Table,
    event: &Event<'a>,
    key: Option<&Part<'a>>,
    placeholder: Option<&Placeholder>,
) -> Result<Row<'a>> {
    let image = |name: Name, what: &str| match event.body.get(name) {
        _ if event.flattened => Ok(Some(event.body).filter(|_| (name == Name::Before) == (event.op == op::DELETE))),
        Some(token) => event
            .body
            .object(token)
            .map(Some)
            .ok_or_else(|| fault!(Event, "the event's {what} is not an object"; "{UNKNOWN_FORM}")),
        None => Ok(None),
    };
    let (own, before) = match event.op {
        op::TRUNCATE => return Ok(Row::new(event.op, 0)),
        op::DELETE => (image(Name::Before, "before")?, None),
        op::UPDATE => (image(Name::After, "after")?, image(Name::Before, "before")?),
        _ => (image(Name::After, "after")?, None),
    };
    let mut row = Row::new(event.op, 2 * own.map_or(1, |own| own.tokens.len()));
    match (own, event.op, key) {
        (Some(own), op::DELETE, _) => table.read(&mut row, Image::Deleted, &own, placeholder)?,
        (Some(own), _, _) if !own.tokens.is_empty() => table.read(&mut row, Image::After, &own, placeholder)?,
        (None, op::DELETE, Some(_)) => {}
        (None, op::DELETE, None) => return Err(table.lacks_image("before image")),
        _ => {
            return Err(
                fault!(Event, "an event for {:?} has no row in its after image", table.info.name; "{UNKNOWN_FORM}"),
            );
        }
    }
    if let Some(key) = key.filter(|_| !table.has_key(&row)) {
        let record = if let Some(Record { encoding: Encoding::AvroJson, .. }) = own {
            key.record.as_avro_json()
        } else {
            key.record
        };
        table.read(&mut row, Image::Key, &record, None)?;
    }
    if let Some(before) = before {
        table.read(&mut row, Image::Before, &before, placeholder)?;
    }
    Ok(row)
}

const UNKNOWN_FORM: &str =
    "for rows with no envelope pass --envelope flattened or --envelope none; --on-error reject sets bad events aside";

#[inline]
pub fn source_of<'a>(record: &Record<'a>) -> Option<About<'a>> {
    let source = record.object(record.get(Name::Source)?)?;
    Some(About(Some((source, &source.shape.own))))
}

/// The operation, or `None` for a logical message.
#[inline]
fn operation(word: &[u8]) -> Result<Option<u8>> {
    match word {
        [letter @ (op::CREATE | op::UPDATE | op::DELETE | op::READ | op::TRUNCATE)] => Ok(Some(*letter)),
        b"m" => Ok(None),
        _ => Err(fault!(
            Event, "the op {:?} is unknown: expected c, u, d, r, t or m", String::from_utf8_lossy(&word[..word.len().min(16)]);
            "mend the event, or set such events aside with --on-error reject"
        )),
    }
}

#[inline]
pub fn enveloped<'a>(record: Record<'a>, schema: Option<&'a Schema>) -> Result<Option<Event<'a>>> {
    let about = source_of(&record);
    // With members of its own, only a source and an image tell an envelope from a row that has a column named op.
    let has = |name| record.shape.own.of(name) < record.tokens.len();
    let is_envelope = match record.shape.looks {
        Looks::Envelope => about.is_some() || record.get(Name::Source).is_none(),
        _ => about.is_some() && has(Name::Op) && (has(Name::Before) || has(Name::After)),
    };
    if !is_envelope {
        return Err(
            fault!(Event, "this is not a Debezium change event: expected an object with op, before and after"; "{UNKNOWN_FORM}"),
        );
    }
    let op = operation(&record.word(record.shape.own.of(Name::Op)))?;
    Ok(op.map(|op| Event { op, about: about.unwrap_or(About(None)), body: record, flattened: false, schema }))
}

pub fn flattened<'a>(mut record: Record<'a>, schema: Option<&'a Schema>) -> Result<Option<Event<'a>>> {
    let is_branch = |name| record.at(record.shape.added.of(name)).is_some_and(|token| token.sort == Sort::Object);
    if is_branch(Name::Op) || is_branch(Name::Deleted) {
        record = record.as_avro_json();
    }
    let about = About(Some((record, &record.shape.added)));
    let op = match (&*about.word(Name::Deleted), &*about.word(Name::Op)) {
        (b"true", _) => Some(op::DELETE),
        // It may be new or not, which only a key can tell.
        (b"false" | b"", b"") => Some(op::UPDATE),
        (b"false" | b"", word) => operation(word)?,
        _ => return Err(fault!(Event, "__deleted is neither true nor false"; "mend the event")),
    };
    Ok(op.map(|op| Event { op, about, body: record, flattened: true, schema }))
}

/// `schema` is that of the event's data, which the scanner has unwrapped.
pub fn cloud_event<'a>(record: Record<'a>, schema: Option<&'a Schema>) -> Result<Option<Event<'a>>> {
    let about = About(Some((record, &record.shape.added)));
    let data = record.get(Name::Data).and_then(|token| record.object(token));
    let data = data.ok_or_else(|| fault!(Event, "the CloudEvent's data is not a JSON object"; "set the converter's data.serializer.type to json"))?;
    let body = data.get(Name::Payload).and_then(|token| data.object(token)).unwrap_or(data);
    Ok(operation(&about.word(Name::Op))?.map(|op| Event { op, about, body, flattened: false, schema }))
}
