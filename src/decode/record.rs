//! One message after its first pass: where each member's value lies, for JSON and Avro alike.

use std::borrow::Cow;
use std::sync::Arc;

use anyhow::Result;

use super::avro::AvroSchema;
use super::reading::{Carrier, latin1_bytes};
use super::schema::Schema;
use super::shape::{Looks, Name, Shape};
use crate::fault;
use crate::json::{self, Expected, Sort, Token};
use crate::value::{Value, number};

/// The objects of the message at hand. An object's token links to its slot, counted from 1.
#[derive(Default)]
pub struct Tape {
    slots: Vec<Slot>,
    used: usize,
    /// False if the objects are known to hold no line break.
    pub may_span_lines: bool,
}

#[derive(Default)]
struct Slot {
    shape: Option<Arc<Shape>>,
    tokens: Vec<Token>,
}

impl Tape {
    pub fn clear(&mut self) {
        (self.used, self.may_span_lines) = (0, false);
    }

    /// A slot for the next object, and an empty list to hand back to [`Tape::close`].
    #[inline]
    pub fn open(&mut self) -> (u32, Vec<Token>) {
        if self.used == self.slots.len() {
            self.slots.push(Slot::default());
        }
        let mut tokens = std::mem::take(&mut self.slots[self.used].tokens);
        tokens.clear();
        self.used += 1;
        (self.used as u32, tokens)
    }

    #[inline]
    pub fn close(&mut self, link: u32, shape: &Arc<Shape>, tokens: Vec<Token>) {
        let slot = &mut self.slots[link as usize - 1];
        slot.tokens = tokens;
        if !slot.shape.as_ref().is_some_and(|own| Arc::ptr_eq(own, shape)) {
            slot.shape = Some(shape.clone());
        }
    }

    #[inline]
    pub fn record<'a>(&'a self, link: u32, bytes: &'a [u8], encoding: Encoding<'a>) -> Record<'a> {
        let (shape, tokens) = self.slot(link);
        Record { tape: self, bytes, encoding, shape, tokens }
    }

    #[inline(always)]
    fn slot(&self, link: u32) -> (&Arc<Shape>, &[Token]) {
        let slot = &self.slots[link as usize - 1];
        (slot.shape.as_ref().expect("the slot was closed"), &slot.tokens)
    }
}

#[derive(Clone, Copy)]
pub enum Encoding<'a> {
    Json,
    /// Avro's JSON encoding, which wraps each optional value in an object that names its type.
    AvroJson,
    Avro(&'a AvroSchema),
}

#[derive(Clone, Copy)]
pub struct Record<'a> {
    tape: &'a Tape,
    pub bytes: &'a [u8],
    pub encoding: Encoding<'a>,
    pub shape: &'a Shape,
    pub tokens: &'a [Token],
}

/// A value that is cheap to pass around, as nearly all are. Moving a whole [`Value`] stalls the processor.
#[derive(Clone, Copy)]
pub enum Cell<'a> {
    Null,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(&'a str),
    /// Any other, by its index among the event's own.
    Other(usize),
}

/// A key or a value with the schema that came with it.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    pub record: Record<'a>,
    pub schema: Option<&'a Schema>,
}

#[cold]
pub fn syntax_error(expected: Expected) -> anyhow::Error {
    if expected.what == Expected::SHALLOWER {
        return fault!(Event, "the event nests deeper than the limit of {} levels", crate::limits::NESTING);
    }
    fault!(Event, "this is not valid JSON: expected {}", expected.what; "mend the event, or set such events aside with --on-error reject")
}

impl<'a> Record<'a> {
    /// The member at `index`, unless it is missing or null.
    #[inline(always)]
    pub fn at(&self, index: usize) -> Option<Token> {
        self.tokens.get(index).copied().filter(|token| token.sort != Sort::Null)
    }

    #[inline(always)]
    pub fn get(&self, name: Name) -> Option<Token> {
        self.at(self.shape.own.of(name))
    }

    /// The object that `token` stands for, if the first pass went into it.
    #[inline(always)]
    pub fn object(&self, token: Token) -> Option<Record<'a>> {
        let object = (token.sort == Sort::Object && token.link > 0)
            .then(|| self.tape.record(token.link, self.bytes, self.encoding))?;
        match (object.shape.looks, object.tokens) {
            (Looks::AvroBranch, [inner]) if inner.sort == Sort::Object && inner.link > 0 => {
                Some(self.tape.record(inner.link, self.bytes, Encoding::AvroJson))
            }
            _ => Some(object),
        }
    }

    /// The same JSON, now that it is known to be Avro's encoding.
    pub fn as_avro_json(&self) -> Record<'a> {
        if let Encoding::Json = self.encoding { Record { encoding: Encoding::AvroJson, ..*self } } else { *self }
    }

    pub fn carrier(&self) -> Carrier {
        if matches!(self.encoding, Encoding::AvroJson) { Carrier::Latin1 } else { Carrier::Base64 }
    }

    /// A member's value as it was sent.
    pub fn value(&self, token: Token) -> Result<Value<'a>> {
        match (token.sort, self.encoding) {
            (Sort::Foreign | Sort::Object, Encoding::Avro(schema)) => schema.value(self, token),
            (Sort::Object | Sort::Array, Encoding::AvroJson) => {
                json::token_value(self.bytes, token).map(|value| unwrap_branches(value, true)).map_err(syntax_error)
            }
            _ => json::token_value(self.bytes, token).map_err(syntax_error),
        }
    }

    /// The value, if it is of the plainest sorts.
    #[inline(always)]
    pub fn cell(&self, token: Token) -> Option<Cell<'a>> {
        Some(match (token.sort, self.encoding) {
            (Sort::Null, _) => Cell::Null,
            (Sort::Ascii, _) => Cell::Text(json::ascii(self.bytes, token)?),
            (Sort::Unicode, _) => Cell::Text(simdutf8::basic::from_utf8(token.bytes(self.bytes)).ok()?),
            (Sort::Integer, _) => Cell::Int(json::integer(token.bytes(self.bytes))?),
            (Sort::True | Sort::False, _) => Cell::Bool(token.sort == Sort::True),
            (Sort::Number, _) => Cell::Float(number::short_float(token.bytes(self.bytes))?),
            (Sort::Foreign, Encoding::Avro(schema)) => schema.cell(self.bytes, token)?,
            _ => return None,
        })
    }

    /// The text of a member that describes the event: a string's content or a number's digits. It is empty for NULL.
    #[inline(always)]
    pub fn word(&self, index: usize) -> Cow<'a, [u8]> {
        match self.tokens.get(index) {
            Some(token) if matches!(token.sort, Sort::Ascii | Sort::Unicode | Sort::Integer) => {
                token.bytes(self.bytes).into()
            }
            Some(token) if token.sort != Sort::Null => self.spelled(*token).into(),
            _ => Cow::Borrowed(&[]),
        }
    }

    /// Appends such a member's text.
    #[inline(always)]
    pub fn write_word(&self, index: usize, out: &mut Vec<u8>) {
        match self.at(index).filter(|token| token.sort == Sort::Foreign).and_then(|token| self.cell(token)) {
            Some(Cell::Int(n)) => out.extend_from_slice(itoa::Buffer::new().format(n).as_bytes()),
            _ => out.extend_from_slice(&self.word(index)),
        }
    }

    /// Such a member as a number.
    #[inline(always)]
    pub fn integer(&self, index: usize) -> Option<i64> {
        match self.cell(self.at(index)?) {
            Some(Cell::Int(n)) => Some(n),
            _ => json::integer(&self.word(index)),
        }
    }

    /// No such member is ever an object, so one that is must be a union's branch.
    #[inline(never)]
    fn spelled(&self, token: Token) -> Vec<u8> {
        self.value(token)
            .map_or_else(|_| token.bytes(self.bytes).to_vec(), |value| unwrap_branches(value, true).to_text().into())
    }
}

fn unwrap_branches(value: Value<'_>, outermost: bool) -> Value<'_> {
    const BRANCHES: [&str; 9] = ["string", "int", "long", "double", "float", "boolean", "bytes", "array", "map"];
    match value {
        Value::Struct(mut members) => match &members[..] {
            [(name, Value::Text(text))] if name == "bytes" && outermost => {
                latin1_bytes(text).unwrap_or_else(|| members.remove(0).1)
            }
            [(name, _)] if BRANCHES.contains(&&**name) || name.contains('.') => match members.remove(0) {
                // The entries of a map are its data, whatever they are called.
                (_, Value::Struct(inner)) => {
                    Value::Struct(inner.into_iter().map(|(k, v)| (k, unwrap_branches(v, false))).collect())
                }
                (_, inner) => unwrap_branches(inner, false),
            },
            _ => {
                Value::Struct(members.into_iter().map(|(name, value)| (name, unwrap_branches(value, false))).collect())
            }
        },
        Value::List(items) => Value::List(items.into_iter().map(|item| unwrap_branches(item, false)).collect()),
        other => other,
    }
}
