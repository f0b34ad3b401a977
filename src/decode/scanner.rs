//! The first pass over a JSON message.
//!
//! Successive events nearly always have the same members in the same order, so the text between one value and the
//! next is compared with what stood there before, and is parsed only when it is new. What has been seen forms a tree
//! of steps, each of whose leaves is a [`Shape`]. An embedded schema is recognised in the same way, by its bytes.

use std::cell::OnceCell;
use std::sync::Arc;

use anyhow::Result;
use hashbrown::HashMap;

use super::lookalike::Lookalikes;
use super::record::{Part, Record, Tape};
use super::schema::{Connect, Schema};
use super::shape::{Looks, Name, Shape};
use crate::json::{self, Expected, Scan, Sort, Token};
use crate::{fault, limits};

/// Bounds on what is remembered. Input that never repeats itself is only slower for them.
const MAX_STEPS: usize = 100_000;
const MAX_BRANCHES: usize = 48;
const MAX_REMEMBERED_BYTES: usize = 64 * limits::MIB;
const RECENT_SCHEMAS: usize = 48;

/// Room for the limit on columns to be the one that speaks.
const MAX_MEMBERS: usize = 4 * limits::COLUMNS;

/// The roots: an object that may hold an envelope's parts, a row, and a `source`.
const MESSAGE: u32 = 1;
const ROW: u32 = 2;
const SOURCE: u32 = 3;
const NONE: u32 = 0;

#[derive(Clone, Copy, Default, PartialEq)]
enum Then {
    #[default]
    Value,
    /// If the value is an object, it is scanned from this root.
    Object(u32),
    Schema,
}

#[derive(Default)]
struct Step {
    /// The first 16 bytes of `text`, and which of them count.
    head: u128,
    mask: u128,
    /// From the end of one value to the start of the next, or to the end of the object.
    text: Box<[u8]>,
    then: Then,
    first_next: u32,
    alternative: u32,
    previous: u32,
    /// This step or one before it has a line break.
    spans_lines: bool,
    /// Set if this step ends the object.
    shape: Option<Arc<Shape>>,
    name: String,
}

impl Step {
    #[inline(always)]
    fn matches(&self, input: &[u8], at: usize) -> bool {
        let rest = &input[at..];
        match rest.first_chunk() {
            Some(head) if (u128::from_le_bytes(*head) ^ self.head) & self.mask != 0 => false,
            Some(_) if self.text.len() <= 16 => true,
            _ => rest.starts_with(&self.text),
        }
    }
}

struct Embedded {
    text: Arc<[u8]>,
    spans_lines: bool,
    parsed: OnceCell<Result<Option<Schema>, String>>,
}

#[derive(Default)]
pub struct Scanner {
    steps: Vec<Step>,
    /// For what follows a source, and for sources.
    lookalikes: [Lookalikes; 2],
    schemas: Vec<Embedded>,
    schema_by_text: HashMap<Arc<[u8]>, u32>,
    recent_schemas: Vec<u32>,
    remembered_bytes: usize,
}

impl Scanner {
    /// Forgets everything if too much has gathered. No token from before may be used afterwards.
    #[inline]
    pub fn tidy(&mut self) {
        if !(1..MAX_STEPS).contains(&self.steps.len()) || self.remembered_bytes > MAX_REMEMBERED_BYTES {
            *self = Scanner { steps: (NONE..=SOURCE).map(|_| Step::default()).collect(), ..Scanner::default() };
        }
    }

    /// Scans the object at `at`, and returns its slot and its end.
    pub fn message(&mut self, tape: &mut Tape, input: &[u8], at: usize) -> Scan<(u32, usize)> {
        self.object(tape, input, at, MESSAGE, 0).map(|(token, end)| (token.link, end))
    }

    fn object(&mut self, tape: &mut Tape, input: &[u8], start: usize, root: u32, depth: usize) -> Scan<(Token, usize)> {
        if depth >= limits::NESTING {
            return Expected::at(start, Expected::SHALLOWER);
        }
        let (link, mut tokens) = tape.open();
        let (mut here, mut at) = (root, start);
        // The step, the offset and the member from which the rest of the object may be like an earlier one's.
        let mut rest = (root == SOURCE).then_some((here, at, 0));
        let mut rest_starts_here = rest.is_some();
        loop {
            if std::mem::take(&mut rest_starts_here)
                && let Some(model) = self.lookalikes[usize::from(root == SOURCE)].find(here, &input[at..])
            {
                let shifted =
                    |token: &Token| Token { start: token.start + at as u32, end: token.end + at as u32, ..*token };
                tokens.extend(model.tokens.iter().map(shifted));
                tape.close(link, &model.shape, tokens);
                at += model.length;
                break;
            }
            let (mut next, steps) = (self.steps[here as usize].first_next, &self.steps[..]);
            let step = loop {
                match &steps[next as usize] {
                    _ if next == NONE => {
                        next = self.learn(input, at, root, here, tokens.len())?;
                        break &self.steps[next as usize];
                    }
                    step if step.matches(input, at) => break step,
                    step => next = step.alternative,
                }
            };
            (here, at) = (next, at + step.text.len());
            if let Some(shape) = &step.shape {
                tape.may_span_lines |= step.spans_lines;
                if let Some((after, from, member)) = rest {
                    self.lookalikes[usize::from(root == SOURCE)].learn(
                        after,
                        input,
                        from..at,
                        shape,
                        &tokens[member..],
                    );
                }
                tape.close(link, shape, tokens);
                break;
            }
            if let Some((token, end)) = json::scalar(input, at) {
                tokens.push(token);
                at = end;
                continue;
            }
            let then = step.then;
            let (token, end) = self.other_value(tape, input, at, then, depth + 1)?;
            tokens.push(token);
            at = end;
            if then == Then::Object(SOURCE) {
                (rest, rest_starts_here) = (Some((here, at, tokens.len())), true);
            }
        }
        Ok((Token { link, ..Token::new(Sort::Object, start, at) }, at))
    }

    /// Anything but a valid scalar right at `at`.
    #[inline(never)]
    fn other_value(
        &mut self,
        tape: &mut Tape,
        input: &[u8],
        at: usize,
        then: Then,
        depth: usize,
    ) -> Scan<(Token, usize)> {
        let start = json::skip_space(input, at);
        tape.may_span_lines |= start > at;
        match (then, input.get(start)) {
            (Then::Object(root), Some(b'{')) => self.object(tape, input, start, root, depth),
            (Then::Schema, Some(b'{')) => {
                let (token, end) = self.embedded(input, start, depth)?;
                tape.may_span_lines |= self.schemas[token.link as usize].spans_lines;
                Ok((token, end))
            }
            _ => {
                tape.may_span_lines = true;
                json::value(input, start, depth)
            }
        }
    }

    /// Parses the text that follows a value, and remembers it as a step after `previous`.
    #[inline(never)]
    fn learn(&mut self, input: &[u8], at: usize, root: u32, previous: u32, members: usize) -> Scan<u32> {
        let mut next = json::skip_space(input, at + usize::from(members == 0));
        let mut step = Step { previous, ..Step::default() };
        if input.get(next) == Some(&b'}') {
            let chain = std::iter::successors(Some(previous), |step| Some(self.steps[*step as usize].previous));
            let mut names: Vec<_> = chain.take(members).map(|step| self.steps[step as usize].name.clone()).collect();
            names.reverse();
            self.remembered_bytes += names.iter().map(|name| name.len() + size_of::<String>()).sum::<usize>();
            (step.shape, next) = (Some(Shape::new(names)), next + 1);
        } else {
            if members > 0 && input.get(next) != Some(&b',') {
                return Expected::at(next, &"a comma or a closing brace");
            }
            if members == MAX_MEMBERS {
                return Expected::at(next, &"no more members than the limit of 2,000 columns");
            }
            let (name, value) = Token::name(input, json::skip_space(input, next + usize::from(members > 0)))?;
            (step.name, next) = (json::text(input, name)?.into_owned(), value);
            step.then = match (root, step.name.as_str()) {
                (MESSAGE, "before" | "after") => Then::Object(ROW),
                (MESSAGE, "source") => Then::Object(SOURCE),
                (MESSAGE, "payload" | "data") => Then::Object(MESSAGE),
                (MESSAGE, "schema") => Then::Schema,
                (ROW | SOURCE, name) if members == 0 && name.ends_with(".Value") => Then::Object(ROW),
                _ => Then::Value,
            };
        }
        step.text = input[at..next].into();
        step.spans_lines = self.steps[previous as usize].spans_lines || step.text.contains(&b'\n');
        step.head = u128::from_le_bytes(std::array::from_fn(|index| step.text.get(index).copied().unwrap_or(0)));
        step.mask = u128::MAX >> (8 * 16_usize.saturating_sub(step.text.len()));
        self.remembered_bytes += step.text.len();

        let id = self.steps.len() as u32;
        step.alternative = std::mem::replace(&mut self.steps[previous as usize].first_next, id);
        self.steps.push(step);
        let last = (1..MAX_BRANCHES).fold(id, |step, _| self.steps[step as usize].alternative);
        self.steps[last as usize].alternative = NONE;
        Ok(id)
    }

    /// An object named `schema`.
    #[inline(never)]
    fn embedded(&mut self, input: &[u8], at: usize, depth: usize) -> Scan<(Token, usize)> {
        // Schemas of different tables often start alike, but end with their names.
        let stands_here = |id: &u32| {
            let known = &self.schemas[*id as usize].text;
            let tail = known.len().saturating_sub(48);
            input.get(at..at + known.len()).is_some_and(|found| found[tail..] == known[tail..] && *found == **known)
        };
        let id = match self.recent_schemas.iter().rev().copied().find(stands_here) {
            Some(id) => id,
            None => {
                let text = &input[at..json::value(input, at, depth)?.1];
                let id = self.schema_by_text.get(text).copied().unwrap_or_else(|| {
                    self.remembered_bytes += 4 * text.len() + size_of::<Embedded>();
                    self.schemas.push(Embedded {
                        text: text.into(),
                        spans_lines: text.contains(&b'\n'),
                        parsed: OnceCell::new(),
                    });
                    let id = self.schemas.len() - 1;
                    self.schema_by_text.insert(self.schemas[id].text.clone(), id as u32);
                    id as u32
                });
                if self.recent_schemas.len() == RECENT_SCHEMAS {
                    self.recent_schemas.remove(0);
                }
                self.recent_schemas.push(id);
                id
            }
        };
        let end = at + self.schemas[id as usize].text.len();
        Ok((Token { link: id, ..Token::new(Sort::Remembered, at, end) }, end))
    }

    /// Takes off Kafka Connect's `{schema, payload}`, where `trusting` or where the schema plainly is one. `None` is a
    /// wrapped null.
    #[inline]
    pub fn unwrap<'a>(&'a self, record: Record<'a>, trusting: bool) -> Result<Option<Part<'a>>> {
        let bare = Some(Part { record, schema: None });
        match record.shape.looks {
            Looks::Wrapper => {}
            // A CloudEvent stays whole, with the schema of its data.
            Looks::CloudEvent if let Some(data) = record.get(Name::Data).and_then(|token| record.object(token)) => {
                return Ok(Some(Part { record, schema: self.unwrap(data, true)?.and_then(|data| data.schema) }));
            }
            _ => return Ok(bare),
        }
        let schema = match record.get(Name::Schema) {
            Some(token) if token.sort == Sort::Remembered => self.schema(token.link)?,
            Some(_) => return Ok(bare),
            None => None,
        };
        Ok(match record.get(Name::Payload).map(|token| record.object(token)) {
            _ if schema.is_none() && (!trusting || record.get(Name::Schema).is_some()) => bare,
            Some(Some(record)) => Some(Part { record, schema }),
            Some(None) => bare,
            None => None,
        })
    }

    fn schema(&self, id: u32) -> Result<Option<&Schema>> {
        let Embedded { text, parsed, .. } = &self.schemas[id as usize];
        let parse = || {
            let is_struct = json::parse(text).is_ok_and(|schema| schema.member("type").as_str() == Some("struct"));
            let connect = is_struct.then(|| serde_json::from_slice::<Connect>(text)).transpose();
            connect.map(|connect| connect.as_ref().map(Schema::new)).map_err(|error| error.to_string())
        };
        let parsed = parsed.get_or_init(parse).as_ref().map(Option::as_ref);
        parsed.map_err(|error| fault!(Event, "the embedded schema is not one of Kafka Connect's: {error}"))
    }
}
