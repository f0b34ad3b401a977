//! Cutting input into chunks of whole events, with as little reading of it as will do.

use std::sync::Arc;

use anyhow::{Context, Result};
use memchr::{memchr_iter, memrchr_iter};
use wide::u8x16;

use super::avro::{AvroSchema, AvroSplitter, CONTAINER_MAGIC};
use super::{Format, Settings};
use crate::change::Place;
use crate::fault;

pub struct Chunk<'a> {
    pub(super) bytes: &'a [u8],
    pub(super) framing: Framing,
    pub(super) input: u16,
    pub(super) first_line: u64,
}

#[derive(Clone)]
pub(super) enum Framing {
    Text {
        in_array: bool,
        last: bool,
    },
    /// Bare datums of this schema, or else frames that name theirs.
    Avro(Option<Arc<AvroSchema>>),
}

pub struct Splitter {
    settings: Arc<Settings>,
    input: u16,
    next_line: u64,
    mode: Option<Mode>,
}

enum Mode {
    Text(TextScan),
    Avro(Box<AvroSplitter>),
}

pub(super) fn too_large(limit: usize) -> anyhow::Error {
    fault!(
        Size, "an event is larger than the limit of {}", indicatif::HumanBytes(limit as u64);
        "check that the input is what it should be, or raise --max-event-size"
    )
}

impl Splitter {
    /// For the input of this index in the settings.
    pub fn new(settings: Arc<Settings>, input: u16) -> Splitter {
        Splitter { settings, input, next_line: 1, mode: None }
    }

    /// Whether a call may leave whole events behind, so that another is due before more input is waited for.
    pub fn stops_early(&self) -> bool {
        matches!(self.mode, Some(Mode::Avro(_)))
    }

    /// Takes whole events off the front of `pending`, and returns them with the number of bytes that they used. The
    /// next call gets the rest and whatever has come since. Compressed blocks are unpacked into `scratch`.
    pub fn split<'a>(
        &mut self,
        pending: &'a [u8],
        ended: bool,
        scratch: &'a mut Vec<u8>,
    ) -> Result<(Chunk<'a>, usize)> {
        let (input, first_line) = (self.input, self.next_line);
        let undecided = self.mode.is_none() && !ended && CONTAINER_MAGIC.starts_with(pending);
        if !undecided && self.mode.is_none() {
            let is_avro = self.settings.format == Format::Avro || pending.starts_with(CONTAINER_MAGIC);
            self.mode = Some(if is_avro {
                Mode::Avro(Box::new(AvroSplitter::new(&self.settings)))
            } else {
                Mode::Text(TextScan::default())
            });
        }
        let split = match &mut self.mode {
            None => Ok((&pending[..0], Framing::Text { in_array: false, last: false }, 0)),
            Some(Mode::Text(scan)) => {
                let framing = Framing::Text { in_array: scan.in_array_at_cut, last: ended };
                let used = if ended { pending.len() } else { scan.cut(pending) };
                self.next_line += memchr_iter(b'\n', &pending[..used]).count() as u64;
                let fits = used > 0 || pending.len() <= self.settings.max_event_bytes;
                fits.then_some((&pending[..used], framing, used))
                    .ok_or_else(|| too_large(self.settings.max_event_bytes))
            }
            Some(Mode::Avro(splitter)) => (splitter.split(pending, ended, scratch, &mut self.next_line))
                .map(|(bytes, schema, used)| (bytes, Framing::Avro(schema), used)),
        };
        let place = Place {
            inputs: &self.settings.inputs,
            input,
            line: self.next_line,
            topic: None,
            partition: None,
            offset: None,
        };
        let (bytes, framing, used) = split.with_context(|| place.to_string())?;
        Ok((Chunk { bytes, framing, input, first_line }, used))
    }
}

/// Whether a line that starts so can be a message of its own, and not the middle of an indented one.
pub(super) fn starts_record(line: &[u8]) -> bool {
    line.first().is_some_and(|byte| !b" \t\r\n}]\",:".contains(byte))
}

/// Follows JSON's brackets and strings through the bytes that are not cut off yet.
#[derive(Default)]
struct TextScan {
    scanned: usize,
    depth: usize,
    in_string: bool,
    in_array: bool,
    in_array_at_cut: bool,
    /// Some line has ended between two documents.
    has_lines: bool,
}

impl TextScan {
    fn cut(&mut self, pending: &[u8]) -> usize {
        let mut cut = 0;
        // In valid JSON, two lines can meet without a comma or a bracket only between documents. So nearly all of a
        // dump of lines is passed over unread.
        let from = self.scanned.min(pending.len()).saturating_sub(1);
        let is_boundary = |start: &usize| {
            let before = pending[..*start].trim_ascii_end().last();
            starts_record(&pending[*start..]) && before.is_some_and(|byte| !b"{[,:".contains(byte))
        };
        let mut line_starts = memrchr_iter(b'\n', &pending[from..]).map(|at| from + at + 1);
        if let Some(start) = line_starts.find(is_boundary) {
            (*self, cut) = (TextScan { scanned: start, has_lines: true, ..TextScan::default() }, start);
        }
        cut = self.follow(pending).unwrap_or(cut);
        self.scanned -= cut;
        cut
    }

    /// The last place between documents among the bytes not yet scanned.
    fn follow(&mut self, pending: &[u8]) -> Option<usize> {
        let mut cut = None;
        while self.scanned < pending.len() {
            let start = self.scanned;
            let mut block = [0; 16];
            let length = 16.min(pending.len() - start);
            block[..length].copy_from_slice(&pending[start..start + length]);
            let (bytes, folded) = (u8x16::from_array(block), u8x16::from_array(block) | u8x16::splat(0x20));
            let is = |bytes: u8x16, byte| bytes.simd_eq(u8x16::splat(byte));
            let mut marks =
                (is(bytes, b'"') | is(bytes, b'\\') | is(bytes, b'\n') | is(folded, b'{') | is(folded, b'}'))
                    .to_bitmask();
            self.scanned += length;
            while marks != 0 {
                let offset = marks.trailing_zeros() as usize;
                marks &= marks - 1;
                if self.in_string && block[offset] == b'\\' {
                    marks &= !(1 << (offset + 1));
                    self.scanned = self.scanned.max(start + offset + 2);
                } else if let Some(at) = self.step(pending, start + offset) {
                    (cut, self.in_array_at_cut) = (Some(at), self.in_array);
                }
            }
        }
        cut
    }

    #[inline]
    fn step(&mut self, pending: &[u8], at: usize) -> Option<usize> {
        match (pending[at], self.depth) {
            (b'\n', depth) => {
                self.in_string = false;
                self.has_lines |= depth == 0;
                return (depth == 0).then_some(at + 1);
            }
            (b'"', _) => self.in_string = !self.in_string,
            _ if self.in_string => {}
            (b'[', 0) if !self.in_array => self.in_array = true,
            (b']', 0) => self.in_array = false,
            (b'{', 0) => {
                self.depth = 1;
                // A key and its value may stand a space apart, but not in an input that is all one line.
                let is_one_line = !self.has_lines && at > crate::limits::MIB;
                return (pending[..at].ends_with(b"}") || (is_one_line && pending[..at].ends_with(b"} ")))
                    .then_some(at);
            }
            (b'{' | b'[', _) => self.depth += 1,
            (b'}' | b']', 1..) => {
                self.depth -= 1;
                return (self.depth == 0 && self.in_array).then_some(at + 1);
            }
            _ => {}
        }
        None
    }
}
