//! The text between and around JSON events: arrays, and what Kafka's tools print beside a message.

use anyhow::Result;
use memchr::{memchr, memchr_iter, memmem};

use super::events::Stamp;
use super::history::Turn;
use super::record::{Encoding, syntax_error};
use super::shape::{Looks, Name};
use super::split::{Chunk, starts_record, too_large};
use super::{Decoder, Envelope};
use crate::fault;
use crate::json::{self, Expected, Sort};
use crate::value::Value;

const BOM: &[u8] = "\u{feff}".as_bytes();

/// What `kafka-console-consumer` and kcat say on stderr, which `2>&1` or a terminal mixes in.
const CHATTER: [&[u8]; 4] = [b"Processed a total of ", b"% Reached end of topic ", b"% Auto-selecting ", b"% Group "];

/// Separators that people choose, none of which JSON starts or ends with.
fn is_separator(byte: u8) -> bool {
    byte == b'\t' || (byte.is_ascii_punctuation() && !b"{}[]\"".contains(&byte))
}

fn skip(bytes: &[u8], at: usize, wanted: impl Fn(u8) -> bool) -> usize {
    at + bytes[at..].iter().take_while(|byte| wanted(**byte)).count()
}

fn line_end(bytes: &[u8], at: usize) -> usize {
    memchr(b'\n', &bytes[at..]).map_or(bytes.len(), |length| at + length)
}

fn null_at(bytes: &[u8], at: usize) -> bool {
    (bytes[at..].starts_with(b"null") || bytes[at..].starts_with(b"NULL"))
        && !bytes.get(at + 4).is_some_and(u8::is_ascii_alphanumeric)
}

pub(super) fn is_chatter(line: &[u8]) -> bool {
    CHATTER.iter().any(|start| line.starts_with(start))
}

/// Reads the console consumer's `print.*` fields at the start of `line`. Returns their length and their separator.
pub(super) fn read_prefixes<'a>(line: &'a [u8], stamp: &mut Stamp) -> (usize, &'a [u8]) {
    const FIELDS: [&str; 9] = [
        "CreateTime:",
        "LogAppendTime:",
        "NO_TIMESTAMP",
        "Partition:",
        "Offset:",
        "Delivery:",
        "Epoch:",
        "NO_HEADERS",
        "NOT_PRESENT",
    ];
    let (mut at, mut separator): (usize, &[u8]) = (0, b"\t");
    while let Some(field) = FIELDS.iter().find(|field| line[at..].starts_with(field.as_bytes())) {
        let end = skip(line, at + field.len(), |byte| byte.is_ascii_digit());
        let number = json::integer(&line[at + field.len()..end]);
        match *field {
            "Partition:" => stamp.partition = number.and_then(|n| n.try_into().ok()),
            "Offset:" => stamp.offset = number,
            _ => {}
        }
        at = skip(line, end, |byte| is_separator(byte) || byte == b' ');
        separator = if at > end { &line[end..at] } else { separator };
    }
    (at, separator)
}

/// A message as it lies in a chunk: the slots of its key and its value.
struct Found {
    key: Option<u32>,
    value: Option<u32>,
    /// It has a key that is not JSON.
    opaque_key: bool,
    end: usize,
}

impl Decoder {
    pub(super) fn decode_text(
        &mut self,
        chunk: &Chunk,
        mut in_array: bool,
        last: bool,
        turn: &mut dyn Turn,
    ) -> Result<()> {
        let bytes = chunk.bytes;
        let (mut at, mut counted, mut line) = (0, 0, chunk.first_line);
        loop {
            at = json::skip_space(bytes, at);
            line += match &bytes[counted..at] {
                b"\n" => 1,
                passed => memchr_iter(b'\n', passed).count() as u64,
            };
            counted = at;
            let mut stamp = Stamp { input: chunk.input, line, ..Stamp::default() };
            at += match (&bytes[at..], in_array) {
                ([b'{', ..], _) => 0,
                ([], true) if last => {
                    let error = fault!(Input, "the input ends inside a JSON array"; "the dump was cut short: fetch or save it again");
                    return self.events.refuse(error, &stamp);
                }
                ([], _) => return Ok(()),
                ([b'[', ..], false) | ([b']', ..], true) => {
                    in_array = !in_array;
                    1
                }
                ([b',', ..], true) | ([0x1e, ..], _) | ([b',', b'\n' | b'\r', ..] | [b','], false) => 1,
                (rest, _) if rest.starts_with(BOM) => BOM.len(),
                (rest, false) if is_chatter(rest) => line_end(rest, 0),
                _ => 0,
            };
            if at > counted {
                continue;
            }
            self.tape.clear();
            self.scanner.tidy();
            let found = self.find_message(bytes, at, in_array, &mut stamp);
            let end = found.as_ref().map_or_else(|_| resume_point(bytes, at), |found| found.end);
            stamp.raw[1] = bytes[at..end].trim_ascii_end();
            if found.is_ok() && !self.tape.may_span_lines {
                counted = end;
            }
            let decoded = match found {
                _ if end - at > self.settings.max_event_bytes => Err(too_large(self.settings.max_event_bytes)),
                Ok(found) => self.found_message(&found, bytes, &mut stamp, turn),
                Err(expected) => Err(located(expected, bytes, at, line, in_array)),
            };
            decoded.or_else(|error| self.events.refuse(error, &stamp))?;
            at = end;
        }
    }

    /// The object or the null at `at`, and its end.
    #[inline]
    fn part(&mut self, bytes: &[u8], at: usize) -> json::Scan<(Option<u32>, usize)> {
        match bytes.get(at) {
            Some(b'{') => self.scanner.message(&mut self.tape, bytes, at).map(|(link, end)| (Some(link), end)),
            _ if null_at(bytes, at) => Ok((None, at + 4)),
            _ => Expected::at(at, &"an event, which starts with a brace"),
        }
    }

    #[inline]
    fn find_message(&mut self, bytes: &[u8], start: usize, in_array: bool, stamp: &mut Stamp) -> json::Scan<Found> {
        let (at, opaque_key) =
            if bytes[start] == b'{' || in_array { (start, false) } else { after_prefixes(bytes, start, stamp) };
        let (first, end) = self.part(bytes, at)?;
        let alone = Found { key: None, value: first, opaque_key, end };
        if in_array || matches!(bytes.get(end), None | Some(b'\n' | b'\r' | b'{')) {
            return Ok(alone);
        }
        let in_separator = |byte| is_separator(byte) || byte == b' ';
        let past_schema_id = |from: usize| {
            let next = skip(bytes, from, in_separator);
            if next > from && bytes.get(next).is_some_and(u8::is_ascii_digit) {
                skip(bytes, next, |b| b.is_ascii_digit())
            } else {
                from
            }
        };
        let end = past_schema_id(end);
        let next = skip(bytes, end, in_separator);
        let (separator, line_ends) = (&bytes[end..next], matches!(bytes.get(next), None | Some(b'\n' | b'\r')));
        let is_plain = self.settings.envelope == Envelope::None;
        let is_key = match separator.trim_ascii() {
            _ if first.is_some_and(|link| self.is_event(link, bytes)) => false,
            b"" if !separator.contains(&b'\t') => {
                !line_ends && self.settings.envelope == Envelope::Auto && first.is_some()
            }
            // With plain rows, losing one to a stray tab or comma would be worse than refusing a key.
            b"" => !(is_plain && line_ends),
            b"," => !is_plain && !line_ends,
            _ => true,
        };
        match (is_key, line_ends) {
            (false, _) => Ok(Found { end: if separator.trim_ascii() == b"," { next } else { end }, ..alone }),
            (true, true) => Ok(Found { key: first, value: None, opaque_key: false, end: next }),
            (true, false) => {
                let (value, end) = self.part(bytes, next)?;
                Ok(Found { key: first, value, opaque_key: false, end: past_schema_id(end) })
            }
        }
    }

    fn is_event(&self, link: u32, bytes: &[u8]) -> bool {
        let record = self.tape.record(link, bytes, Encoding::Json);
        let payload = record.get(Name::Payload).filter(|_| record.shape.looks == Looks::Wrapper);
        let inner = payload.and_then(|token| record.object(token)).unwrap_or(record);
        let is_object = |name| inner.get(name).is_some_and(|token| token.sort == Sort::Object);
        match inner.shape.looks {
            Looks::Envelope | Looks::Other => {
                is_object(Name::Source) || is_object(Name::After) || is_object(Name::Before)
            }
            Looks::Wrapper | Looks::AvroBranch | Looks::Signal | Looks::Marker => false,
            Looks::Printed(_) | Looks::CloudEvent | Looks::Flattened | Looks::SchemaChange => true,
        }
    }

    #[inline]
    fn found_message(&mut self, found: &Found, bytes: &[u8], stamp: &mut Stamp, turn: &mut dyn Turn) -> Result<()> {
        let record = found.value.map(|link| self.tape.record(link, bytes, Encoding::Json));
        let Some((record, Looks::Printed(by_kcat))) = record.map(|record| (record, record.shape.looks)) else {
            if found.opaque_key && found.value.is_none() {
                return self.events.opaque_tombstone();
            }
            return self.scanned_message(
                found.key.map(|link| (link, bytes)),
                found.value.map(|link| (link, bytes)),
                stamp,
                turn,
            );
        };
        // The tools print a message as a string, unless they have decoded it themselves.
        let text = |name| match record.get(name) {
            Some(token) if token.is_string() => {
                json::text(bytes, token).map(|text| Some(text.into_owned().into_bytes()))
            }
            token => Ok(token.map(|token| token.bytes(bytes).to_vec())),
        };
        let key = text(Name::Key).unwrap_or(None);
        let value = text(if by_kcat { Name::Payload } else { Name::Value }).map_err(syntax_error)?;
        let topic = record.get(Name::Topic).map_or(Ok(Value::Null), |token| record.value(token))?.into_owned();
        let number = |name| record.integer(record.shape.own.of(name));
        let (partition, offset) = (number(Name::Partition).and_then(|n| n.try_into().ok()), number(Name::Offset));
        (stamp.partition, stamp.offset) = (partition, offset);
        self.json_message(key.as_deref(), value.as_deref(), &Stamp { topic: topic.as_str(), ..*stamp }, turn)
    }
}

/// Where a line's key or value starts, and whether headers or a key that is not JSON stood before it.
fn after_prefixes(bytes: &[u8], start: usize, stamp: &mut Stamp) -> (usize, bool) {
    let line = &bytes[start..line_end(bytes, start)];
    let (length, separator) = read_prefixes(line, stamp);
    // kcat starts with the separator where a key is null.
    let at = skip(line, length, |byte| length == 0 && is_separator(byte));
    let starts_part = |at: &usize| line.get(*at) == Some(&b'{') || null_at(line, *at);
    if starts_part(&at) {
        return (start + at, false);
    }
    let later =
        memmem::find_iter(&line[length..], separator).map(|found| length + found + separator.len()).find(starts_part);
    (start + later.unwrap_or(length), later.is_some())
}

/// The start of the next line that may be a message of its own.
fn resume_point(bytes: &[u8], start: usize) -> usize {
    let mut line_starts = memchr_iter(b'\n', &bytes[start..]).map(|at| start + at + 1);
    line_starts.find(|at| starts_record(&bytes[*at..])).unwrap_or(bytes.len())
}

fn located(expected: Expected, bytes: &[u8], start: usize, line: u64, in_array: bool) -> anyhow::Error {
    let at = (expected.at as usize)
        .min(resume_point(bytes, start).max(start + 1) - usize::from(!in_array))
        .clamp(start, bytes.len());
    let line = line + memchr_iter(b'\n', &bytes[start..at]).count() as u64;
    let column = at - memchr::memrchr(b'\n', &bytes[..at]).map_or(0, |newline| newline + 1) + 1;
    let found = match &bytes[at..] {
        [b'N', b'a', b'N', ..] | [b'I', b'n', b'f', ..] => ", where NaN or Infinity lacks its quotes",
        [b'#' | b'/', ..] => ", where there is a comment",
        [b'`', ..] => ", where there is a Markdown fence",
        [b'}' | b']', ..] if bytes[..at].trim_ascii_end().ends_with(b",") => ", after a trailing comma",
        _ => "",
    };
    let what = format!("this is not valid JSON: expected {} at line {line}, column {column}{found}", expected.what);
    match &bytes[start..] {
        _ if expected.what == Expected::SHALLOWER => syntax_error(expected),
        [0, ..] => {
            fault!(Input, "this is not JSON, and may be Avro"; "pass --format avro with --registry URL or --avro-schema FILE")
        }
        rest if rest.starts_with(b"Struct{") => {
            fault!(Input, "this is Java's text for a Struct, which cannot be read back"; "have the sink write with JsonConverter")
        }
        // Nothing marks where the next element starts.
        _ if in_array => fault!(Input, "{what}"; "mend the array, or save one event a line"),
        _ => fault!(Event, "{what}"; "mend the event, or set such events aside with --on-error reject"),
    }
}
