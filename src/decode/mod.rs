//! Bytes into change batches, with no I/O.
//!
//! A [`Splitter`] cuts the input into [`Chunk`]s of whole events. Any number of [`Decoder`]s take them at once, and
//! what little depends on earlier events is settled in a [`History`] that they visit in turn. Each message gets two
//! passes: one that finds its values, and one that reads those that are needed straight into columns.

mod avro;
mod columns;
mod envelope;
mod events;
mod history;
mod lines;
mod lookalike;
mod mongodb;
mod placeholder;
mod reading;
mod record;
mod scanner;
mod schema;
mod shape;
mod split;
mod table;

use std::sync::Arc;

use anyhow::{Context, Result};

pub use avro::{AvroSchema, Registry};
pub use columns::declare;
pub use history::{Bookmark, History, Turn};
pub use placeholder::DEFAULT_PLACEHOLDER;
pub use split::{Chunk, Splitter};

use crate::change::{Changes, Feed, Inputs};
use crate::config::Rules;
use crate::{json, limits};
use events::{Events, Stamp};
use record::{Encoding, Part, Tape, syntax_error};
use scanner::Scanner;
use split::Framing;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Json,
    /// Confluent frames with --registry, raw datums with --avro-schema, or a container file
    Avro,
    /// Avro's JSON encoding, as kafka-avro-console-consumer prints it
    AvroJson,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Envelope {
    /// Whatever each message plainly is
    #[default]
    Auto,
    /// Rows from the ExtractNewRecordState transform, even with no __op or __deleted
    Flattened,
    /// Plain rows: appended, or upserted where the table has a key
    None,
}

#[derive(Clone)]
pub struct Settings {
    pub rules: Arc<Rules>,
    pub format: Format,
    pub envelope: Envelope,
    pub registry: Option<Arc<dyn Registry>>,
    pub avro_schema: Option<Arc<AvroSchema>>,
    pub placeholder: String,
    pub max_event_bytes: usize,
    pub inputs: Arc<Inputs>,
}

impl Default for Settings {
    fn default() -> Settings {
        Settings {
            rules: Arc::default(),
            format: Format::default(),
            envelope: Envelope::default(),
            registry: None,
            avro_schema: None,
            placeholder: DEFAULT_PLACEHOLDER.to_owned(),
            max_event_bytes: limits::EVENT_BYTES,
            inputs: Arc::default(),
        }
    }
}

/// A Kafka message.
#[derive(Clone, Copy)]
pub struct Message<'a> {
    pub topic: &'a str,
    pub partition: i32,
    pub offset: i64,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
}

pub struct Decoder {
    settings: Arc<Settings>,
    scanner: Scanner,
    tape: Tape,
    avro: avro::Schemas,
    events: Events,
}

impl Decoder {
    pub fn new(settings: Arc<Settings>) -> Decoder {
        let (avro, events) = (avro::Schemas::new(&settings), Events::new(settings.clone()));
        Decoder { settings, scanner: Scanner::default(), tape: Tape::default(), avro, events }
    }

    /// The events of a chunk. After an error the decoder is fit for another input, and the history is not.
    pub fn decode(&mut self, chunk: &Chunk, turn: &mut dyn Turn) -> Result<Changes> {
        let decoded = match &chunk.framing {
            Framing::Text { in_array, last } => self.decode_text(chunk, *in_array, *last, turn),
            Framing::Avro(schema) => self.decode_avro(chunk, schema.clone(), turn),
        };
        self.finish_after(decoded, turn)
    }

    /// The events of Kafka messages, whose offsets `feed` vouches for.
    pub fn decode_messages<'a>(
        &mut self,
        feed: &Arc<Feed>,
        mut messages: impl Iterator<Item = Message<'a>>,
        turn: &mut dyn Turn,
    ) -> Result<Changes> {
        self.events.set_feed(feed);
        let decoded = messages.try_for_each(|Message { topic, partition, offset, key, value }| {
            let raw = [key.unwrap_or_default(), value.unwrap_or(b"null")];
            let stamp =
                Stamp { topic: Some(topic), partition: Some(partition), offset: Some(offset), raw, ..Stamp::default() };
            let decoded = match self.settings.format {
                Format::Avro => self.avro_message(key, value, &stamp, turn),
                Format::Json | Format::AvroJson => self.json_message(key, value, &stamp, turn),
            };
            decoded.or_else(|error| self.events.refuse(error, &stamp))
        });
        self.finish_after(decoded, turn)
    }

    fn finish_after(&mut self, decoded: Result<()>, turn: &mut dyn Turn) -> Result<Changes> {
        decoded
            .and_then(|()| self.events.finish(turn))
            .inspect_err(|_| self.events = Events::new(self.settings.clone()))
    }

    /// A message whose key and value are apart already. A key that is not a JSON object is of no use, and is left out.
    fn json_message(
        &mut self,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        stamp: &Stamp,
        turn: &mut dyn Turn,
    ) -> Result<()> {
        self.tape.clear();
        self.scanner.tidy();
        let mut scan = |bytes: &[u8]| {
            let start = json::skip_space(bytes, 0);
            if bytes.get(start) != Some(&b'{') {
                return json::Expected::at(start, &"an object");
            }
            match self.scanner.message(&mut self.tape, bytes, start)? {
                (link, end) if json::skip_space(bytes, end) == bytes.len() => Ok(link),
                (_, end) => json::Expected::at(end, &"one object in a message"),
            }
        };
        let has_key = key.is_some_and(|bytes| !matches!(bytes, b"" | b"null"));
        let key = key.and_then(|bytes| Some((scan(bytes).ok()?, bytes)));
        let value = value.filter(|bytes| !matches!(bytes.trim_ascii(), b"" | b"null"));
        let value = value.map(|bytes| scan(bytes).map(|link| (link, bytes))).transpose().map_err(syntax_error)?;
        if has_key && key.is_none() && value.is_none() {
            return self.events.opaque_tombstone();
        }
        self.scanned_message(key, value, stamp, turn)
    }

    /// A JSON message after its first pass: the slot and the text of its key and of its value.
    #[inline]
    fn scanned_message(
        &mut self,
        key: Option<(u32, &[u8])>,
        value: Option<(u32, &[u8])>,
        stamp: &Stamp,
        turn: &mut dyn Turn,
    ) -> Result<()> {
        let encoding = if self.settings.format == Format::AvroJson { Encoding::AvroJson } else { Encoding::Json };
        let unwrap = |scanned: Option<(u32, _)>, trusting| match scanned {
            Some((link, bytes)) => self.scanner.unwrap(self.tape.record(link, bytes, encoding), trusting),
            None => Ok(None),
        };
        let key = unwrap(key, true).context("in the message key")?;
        let given = self.settings.avro_schema.as_deref().map(AvroSchema::connect);
        let value = unwrap(value, self.settings.envelope == Envelope::Auto)?;
        let value = value.map(|part| Part { schema: part.schema.or(given), ..part });
        self.events.message(key, value, stamp, turn)
    }
}
