//! Avro's binary encoding.

use anyhow::Result;

use super::schema::{AvroSchema, Node, NodeId};
use crate::decode::record::{Cell, Record, Tape};
use crate::json::{Sort, Token};
use crate::value::Value;
use crate::{fault, limits};

#[derive(Clone, Copy, Debug)]
pub enum Broken {
    /// The bytes end too soon. So many more are claimed, where a length says.
    Short(u64),
    Invalid(&'static str),
}

impl Broken {
    /// `delimited` says that the next message can be found without this one.
    pub fn error(self, delimited: bool) -> anyhow::Error {
        let why = if let Broken::Invalid(why) = self { why } else { "it is cut short" };
        let hint = "check that the schema is the writer's, and that frames go with --registry and bare datums with --avro-schema";
        match delimited {
            true => fault!(Event, "this is not valid Avro: {why}"; "{hint}"),
            false => fault!(Input, "this is not valid Avro: {why}"; "{hint}"),
        }
    }
}

pub type Step<T> = Result<T, Broken>;

#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    pub bytes: &'a [u8],
    pub at: usize,
}

impl<'a> Cursor<'a> {
    #[inline(always)]
    pub fn long(&mut self) -> Step<i64> {
        // Nearly every length and every choice of a branch is one byte.
        if let Some(byte @ ..0x80) = self.bytes.get(self.at) {
            self.at += 1;
            return Ok(i64::from(byte >> 1) ^ -i64::from(byte & 1));
        }
        let mut bits = 0;
        for shift in (0..64).step_by(7) {
            let byte = *self.bytes.get(self.at).ok_or(Broken::Short(0))?;
            self.at += 1;
            bits |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok((bits >> 1) as i64 ^ -((bits & 1) as i64));
            }
        }
        Err(Broken::Invalid("a number is too long"))
    }

    #[inline(always)]
    fn skip_long(&mut self) -> Step<()> {
        // The first byte with its top bit clear is the last.
        match self.bytes[self.at..].first_chunk().map(|bytes| !u128::from_le_bytes(*bytes) & 0x8080_8080_8080_8080_8080)
        {
            Some(ends @ 1..) => self.at += ends.trailing_zeros() as usize / 8 + 1,
            _ => drop(self.long()?),
        }
        Ok(())
    }

    #[inline(always)]
    pub fn take(&mut self, length: usize) -> Step<&'a [u8]> {
        let taken = self.bytes[self.at..].get(..length).ok_or(Broken::Short(length as u64))?;
        self.at += length;
        Ok(taken)
    }

    #[inline(always)]
    pub fn sized(&mut self) -> Step<&'a [u8]> {
        let length = self.long()?.try_into().map_err(|_| Broken::Invalid("a length is negative"))?;
        self.take(length)
    }

    /// Has a function that is not inlined move a copy, so that this one's address is never taken.
    #[inline(always)]
    fn lend<T>(&mut self, advance: impl FnOnce(&mut Cursor<'a>) -> T) -> T {
        let mut copy = *self;
        let result = advance(&mut copy);
        *self = copy;
        result
    }

    fn text(&mut self) -> Step<&'a str> {
        simdutf8::basic::from_utf8(self.sized()?).map_err(|_| Broken::Invalid("a string is not UTF-8"))
    }

    #[inline(always)]
    fn choice<'s, T>(&mut self, among: &'s [T]) -> Step<&'s T> {
        let index = usize::try_from(self.long()?).ok();
        index.and_then(|index| among.get(index)).ok_or(Broken::Invalid("a union or an enum has no such branch"))
    }

    /// Calls `each` for every entry of an array or a map.
    pub fn blocks(&mut self, mut each: impl FnMut(&mut Self) -> Step<()>) -> Step<()> {
        loop {
            let count = self.long()?;
            if count == 0 {
                return Ok(());
            }
            if count < 0 {
                self.long()?;
            }
            let (count, start) = (count.unsigned_abs(), self.at);
            if count > (self.bytes.len() - start) as u64 {
                return Err(Broken::Short(count));
            }
            (0..count).try_for_each(|_| each(self))?;
            // Entries of no bytes would let a few bytes stand for any amount of work.
            if self.at == start && count > 1 {
                return Err(Broken::Invalid("an array holds items of no size"));
            }
        }
    }
}

const TOO_DEEP: Broken = Broken::Invalid("it nests deeper than the limit of 128 levels");

impl AvroSchema {
    /// The first pass over the datum at `at`. Returns its slot and its end.
    #[inline]
    pub(super) fn scan(&self, tape: &mut Tape, bytes: &[u8], at: usize) -> Step<(u32, usize)> {
        let mut cursor = Cursor { bytes, at };
        match self.token(tape, &mut cursor, self.root, 0)? {
            Token { sort: Sort::Object, link, .. } if cursor.at > at => Ok((link, cursor.at)),
            _ => Err(Broken::Invalid("the datum is not a record with fields")),
        }
    }

    #[inline(always)]
    fn token(&self, tape: &mut Tape, cursor: &mut Cursor, mut id: NodeId, depth: usize) -> Step<Token> {
        if let Node::Union(branches) = &self.nodes[id as usize] {
            id = *cursor.choice(branches)?;
        }
        let start = cursor.at;
        match &self.nodes[id as usize] {
            Node::Null => return Ok(Token::new(Sort::Null, start, start)),
            Node::String => {
                let text = cursor.sized()?;
                return Ok(Token::new(Sort::Unicode, cursor.at - text.len(), cursor.at));
            }
            // An envelope and its parts go on the tape. What lies deeper is a value.
            Node::Record(..) if depth < 2 => return cursor.lend(|cursor| self.record(tape, cursor, id, depth)),
            Node::Long => cursor.skip_long()?,
            _ => cursor.lend(|cursor| self.skip(cursor, id, depth))?,
        }
        Ok(Token { link: id, ..Token::new(Sort::Foreign, start, cursor.at) })
    }

    fn record(&self, tape: &mut Tape, cursor: &mut Cursor, id: NodeId, depth: usize) -> Step<Token> {
        let Node::Record(shape, fields) = &self.nodes[id as usize] else { unreachable!("the caller saw a record") };
        let (start, (link, mut tokens)) = (cursor.at, tape.open());
        // A copy can stay in registers.
        let mut own = *cursor;
        for field in fields {
            tokens.push(self.token(tape, &mut own, *field, depth + 1)?);
        }
        *cursor = own;
        tape.close(link, shape, tokens);
        Ok(Token { link, ..Token::new(Sort::Object, start, cursor.at) })
    }

    fn skip(&self, cursor: &mut Cursor, id: NodeId, depth: usize) -> Step<()> {
        match &self.nodes[id as usize] {
            Node::Null => Ok(()),
            Node::Bool => cursor.take(1).map(drop),
            Node::Long | Node::Enum(_) => cursor.long().map(drop),
            Node::Float => cursor.take(4).map(drop),
            Node::Double => cursor.take(8).map(drop),
            Node::Bytes | Node::String => cursor.sized().map(drop),
            Node::Fixed(size) => cursor.take(*size).map(drop),
            Node::Union(branches) => cursor.choice(branches).and_then(|branch| self.skip(cursor, *branch, depth)),
            _ if depth >= limits::NESTING => Err(TOO_DEEP),
            Node::Array(item) => cursor.blocks(|cursor| self.skip(cursor, *item, depth + 1)),
            Node::Map(item) => cursor.blocks(|cursor| cursor.sized().and_then(|_| self.skip(cursor, *item, depth + 1))),
            Node::Record(_, fields) => fields.iter().try_for_each(|field| self.skip(cursor, *field, depth + 1)),
        }
    }

    /// [`AvroSchema::value`] for the plainest values.
    #[inline(always)]
    pub(in crate::decode) fn cell(&self, bytes: &[u8], token: Token) -> Option<Cell<'static>> {
        match (&self.nodes[token.link as usize], token.bytes(bytes)) {
            (Node::Long, bytes) => Cursor { bytes, at: 0 }.long().ok().map(Cell::Int),
            (Node::Double, bytes) => Some(Cell::Float(f64::from_le_bytes(bytes.try_into().ok()?))),
            (Node::Bool, [byte @ (0 | 1)]) => Some(Cell::Bool(*byte == 1)),
            _ => None,
        }
    }

    /// The value of a token that the first pass left to this reader.
    #[inline]
    pub(in crate::decode) fn value<'a>(&'a self, record: &Record<'a>, token: Token) -> Result<Value<'a>> {
        if let Some(object) = record.object(token) {
            return self.members(&object);
        }
        let mut cursor = Cursor { bytes: record.bytes, at: token.start as usize };
        self.read(&mut cursor, token.link).map_err(|broken| broken.error(true))
    }

    fn members<'a>(&'a self, object: &Record<'a>) -> Result<Value<'a>> {
        let members = object.shape.names.iter().zip(object.tokens);
        members.map(|(name, token)| Ok((name.into(), object.value(*token)?))).collect::<Result<_>>().map(Value::Struct)
    }

    /// The first pass has bounded the depth.
    fn read<'a>(&'a self, cursor: &mut Cursor<'a>, id: NodeId) -> Step<Value<'a>> {
        Ok(match &self.nodes[id as usize] {
            Node::Null => Value::Null,
            Node::Bool => match cursor.take(1)? {
                [byte @ (0 | 1)] => Value::Bool(*byte == 1),
                _ => return Err(Broken::Invalid("a boolean is neither 0 nor 1")),
            },
            Node::Long => Value::Int(cursor.long()?),
            Node::Float => Value::Float32(f32::from_le_bytes(cursor.take(4)?.try_into().expect("four bytes"))),
            Node::Double => Value::Float(f64::from_le_bytes(cursor.take(8)?.try_into().expect("eight bytes"))),
            Node::Bytes => Value::Bytes(cursor.sized()?.into()),
            Node::Fixed(size) => Value::Bytes(cursor.take(*size)?.into()),
            Node::String => Value::text(cursor.text()?),
            Node::Enum(symbols) => Value::text(cursor.choice(symbols)?),
            Node::Union(branches) => return cursor.choice(branches).and_then(|branch| self.read(cursor, *branch)),
            Node::Array(item) => {
                let mut items = Vec::new();
                cursor.blocks(|cursor| self.read(cursor, *item).map(|item| items.push(item)))?;
                Value::List(items)
            }
            Node::Map(item) => {
                let mut entries = Vec::new();
                cursor.blocks(|cursor| {
                    entries.push((Value::text(cursor.text()?), self.read(cursor, *item)?));
                    Ok(())
                })?;
                Value::Map(entries)
            }
            Node::Record(shape, fields) => {
                let members =
                    shape.names.iter().zip(fields).map(|(name, field)| Ok((name.into(), self.read(cursor, *field)?)));
                Value::Struct(members.collect::<Step<_>>()?)
            }
        })
    }
}
