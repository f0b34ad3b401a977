//! One URL's stream of events: how its bodies are decoded, and what it remembers from one request to the next.

use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Context, Result};

use super::http::{Request, Share};
use super::store::{Store, Ticket};
use crate::change::{Changes, Inputs, Source};
use crate::decode::{AvroSchema, Bookmark, Decoder, Format, History, Settings, Splitter, Turn};
use crate::{fault, limits, lock};

const JSON_TYPES: [&str; 6] = [
    "application/json",
    "application/x-ndjson",
    "application/jsonl",
    "application/cloudevents+json",
    "application/vnd.debezium+json",
    "application/vnd.apache.debezium.v1+json",
];

const AVRO_TYPES: [&str; 6] = [
    "application/avro",
    "application/octet-stream",
    "avro/bytes",
    "application/vnd.debezium+avro",
    "application/vnd.apache.avro+binary",
    "application/vnd.apache.debezium.v1+avro",
];

/// Decoders are kept because they know their tables' shapes and schemas, but not once they have grown large.
const KEPT_DECODERS: usize = 64;
const KEPT_AFTER_BYTES: usize = 4 * limits::MIB;
const KEPT_HEADER_SCHEMAS: usize = 16;

/// One way to decode, with the decoders that are idle.
pub struct Decoding {
    settings: Arc<Settings>,
    idle: Mutex<Vec<Decoder>>,
}

impl Decoding {
    fn new(settings: Settings) -> Arc<Decoding> {
        let unit = (settings.format == Format::Avro).then_some("event");
        let settings = Arc::new(Settings { inputs: Inputs::one("body", unit), ..settings });
        Arc::new(Decoding { settings, idle: Mutex::default() })
    }

    pub fn take(&self) -> Decoder {
        lock(&self.idle).pop().unwrap_or_else(|| Decoder::new(self.settings.clone()))
    }

    /// Only for a decoder whose events were applied: another may have learned a shape that no table has.
    pub fn give_back(&self, decoder: Decoder, decoded_bytes: usize) {
        let mut idle = lock(&self.idle);
        if idle.len() < KEPT_DECODERS && decoded_bytes < KEPT_AFTER_BYTES {
            idle.push(decoder);
        }
    }

    pub fn decode(
        &self,
        decoder: &mut Decoder,
        mut body: &[u8],
        turn: &mut Visit,
        share: &mut Share,
    ) -> Result<Changes> {
        if self.settings.format != Format::Avro {
            body = body.strip_prefix(b"\xef\xbb\xbf").unwrap_or(body);
            let inside = body.trim_ascii().strip_prefix(b"[").and_then(|rest| rest.strip_suffix(b"]"));
            body = if inside.unwrap_or(body).trim_ascii().is_empty() { &[] } else { body };
        }
        anyhow::ensure!(!body.is_empty(), fault!(Input, "the body holds no event"));
        let (mut splitter, mut changes) = (Splitter::new(self.settings.clone(), 0), Changes::default());
        let (mut scratch, mut unpacked) = (Vec::new(), 0);
        while !body.is_empty() {
            let (chunk, used) = splitter.split(body, true, &mut scratch)?;
            anyhow::ensure!(used > 0, fault!(Input, "the body ends in the middle of an event"));
            changes.append(decoder.decode(&chunk, turn)?);
            share.grow("the request", unpacked, scratch.len())?;
            (body, unpacked) = (&body[used..], unpacked + scratch.len());
        }
        Ok(changes)
    }
}

/// What a route remembers.
#[derive(Default)]
pub struct Memory {
    pub history: History,
    /// How many requests have visited.
    visits: u64,
    /// The run id of the last sender that gave one.
    pub sender: Option<String>,
    /// A request that got a 504 in the midst of its commit, by the hash of its body.
    pub unanswered: Option<(u128, Arc<Store>, Ticket)>,
}

pub struct Route {
    /// The dataset's name, or nothing where events are routed by their source.
    pub name: String,
    pub input: u16,
    json: Arc<Decoding>,
    avro: Arc<Decoding>,
    by_header: Mutex<Vec<(String, Arc<Decoding>)>>,
    pub memory: Mutex<Memory>,
}

impl Route {
    pub fn new(name: &str, input: u16, settings: Settings, announced: Vec<(Source, Vec<String>)>) -> Route {
        let json = match settings.format {
            Format::AvroJson => settings.clone(),
            _ => Settings { format: Format::Json, avro_schema: None, ..settings.clone() },
        };
        Route {
            name: name.to_owned(),
            input,
            json: Decoding::new(json),
            avro: Decoding::new(Settings { format: Format::Avro, ..settings }),
            by_header: Mutex::default(),
            memory: Mutex::new(Memory { history: History::knowing(announced), ..Memory::default() }),
        }
    }

    pub fn decoding(&self, request: &Request) -> Result<Arc<Decoding>> {
        match (request.content_type().as_deref(), request.header("X-Avro-Schema")) {
            (None, _) => Ok(self.json.clone()),
            (Some(sent), _) if JSON_TYPES.contains(&sent) => Ok(self.json.clone()),
            (Some(sent), None) if AVRO_TYPES.contains(&sent) => Ok(self.avro.clone()),
            (Some(sent), Some(schema)) if AVRO_TYPES.contains(&sent) => self.with_schema(schema),
            (Some(sent), _) => Err(fault!(
                Input, "the Content-Type {sent:?} is not supported"; "send application/json or application/avro"
            )),
        }
    }

    fn with_schema(&self, text: &str) -> Result<Arc<Decoding>> {
        let mut known = lock(&self.by_header);
        if let Some((_, decoding)) = known.iter().find(|(own, _)| own == text) {
            return Ok(decoding.clone());
        }
        let avro_schema = Some(Arc::new(AvroSchema::parse(text, &[]).context("X-Avro-Schema")?));
        let decoding = Decoding::new(Settings { avro_schema, ..Settings::clone(&self.avro.settings) });
        known.insert(0, (text.to_owned(), decoding.clone()));
        known.truncate(KEPT_HEADER_SCHEMAS);
        Ok(decoding)
    }

    pub fn visit<'a>(&'a self, sender: Option<&'a str>) -> Visit<'a> {
        Visit { route: self, sender, held: None, before: None }
    }
}

/// A request's turn at the memory. It starts when decoding first needs it, and ends once the changes have their place
/// in the queue, so that events are committed in the order of their numbers.
pub struct Visit<'a> {
    route: &'a Route,
    sender: Option<&'a str>,
    held: Option<MutexGuard<'a, Memory>>,
    /// The visit's number, and where the history stood.
    before: Option<(u64, Bookmark)>,
}

impl Turn for Visit<'_> {
    fn history(&mut self) -> &mut History {
        &mut self.memory().history
    }
}

impl Visit<'_> {
    pub fn memory(&mut self) -> &mut Memory {
        let memory = self.held.get_or_insert_with(|| lock(&self.route.memory));
        if self.before.is_none() {
            if self.sender.is_some() && self.sender != memory.sender.as_deref() {
                memory.sender = self.sender.map(str::to_owned);
                memory.history.end_run();
            }
            memory.visits += 1;
            self.before = Some((memory.visits, memory.history.bookmark()));
        }
        memory
    }

    pub fn leave(&mut self) {
        self.held = None;
    }

    /// Takes back what a refused request has told the history.
    pub fn undo(mut self, announced: Vec<(Source, Vec<String>)>) {
        if let Some((number, bookmark)) = self.before.take() {
            let mut memory = self.held.take().unwrap_or_else(|| lock(&self.route.memory));
            let bookmark = (memory.visits == number).then_some(bookmark);
            memory.history.rewind(bookmark, announced);
        }
    }
}
