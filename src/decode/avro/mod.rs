//! Avro: Confluent frames, bare datums and container files.
//!
//! A datum's first pass fills the same tape as JSON's, so everything after it is shared. General Avro readers would
//! not do here: they build a tree for each event, and drop the `connect.name` that Debezium's types are known by.

mod datum;
mod framing;
mod schema;

use std::sync::Arc;

use anyhow::Result;
use hashbrown::HashMap;

pub(super) use framing::{AvroSplitter, CONTAINER_MAGIC};
pub use schema::AvroSchema;

use super::events::Stamp;
use super::history::Turn;
use super::record::{Encoding, Part, Tape};
use super::split::Chunk;
use super::{Decoder, Settings};
use crate::fault;
use datum::Broken;

/// Where the schemas that frames name come from.
pub trait Registry: Send + Sync {
    fn schema(&self, id: u32) -> Result<Arc<AvroSchema>>;
}

/// The schemas that one reader has met.
pub(super) struct Schemas {
    registry: Option<Arc<dyn Registry>>,
    given: Option<Arc<AvroSchema>>,
    known: Vec<Arc<AvroSchema>>,
    index_by_id: HashMap<u32, usize>,
}

/// A datum after its first pass.
#[derive(Clone, Copy)]
struct Scanned {
    /// An index into the known schemas, or `None` for the schema of bare datums.
    schema: Option<usize>,
    link: u32,
}

const FRAME_HEADER: usize = 5;

impl Schemas {
    pub(super) fn new(settings: &Settings) -> Schemas {
        Schemas {
            registry: settings.registry.clone(),
            given: settings.avro_schema.clone(),
            known: Vec::new(),
            index_by_id: HashMap::new(),
        }
    }

    /// Scans the frame at `at`. The outer error is the registry's.
    #[inline]
    fn frame(&mut self, tape: &mut Tape, bytes: &[u8], at: usize) -> Result<Result<(Scanned, usize), Broken>> {
        let id = match bytes[at..] {
            [0, a, b, c, d, ..] => u32::from_be_bytes([a, b, c, d]),
            [] | [0, ..] => return Ok(Err(Broken::Short(0))),
            _ => return Ok(Err(Broken::Invalid("it does not start with the zero byte of a Confluent frame"))),
        };
        let index = self.index_by_id.get(&id).copied().map_or_else(|| self.fetch(id), Ok)?;
        let scanned = self.known[index].scan(tape, bytes, at + FRAME_HEADER);
        Ok(scanned.map(|(link, end)| (Scanned { schema: Some(index), link }, end)))
    }

    #[cold]
    fn fetch(&mut self, id: u32) -> Result<usize> {
        let Some(registry) = &self.registry else { return Err(no_schema()) };
        self.known.push(registry.schema(id)?);
        self.index_by_id.insert(id, self.known.len() - 1);
        Ok(self.known.len() - 1)
    }

    fn part<'a>(&'a self, tape: &'a Tape, bare: Option<&'a AvroSchema>, scanned: Scanned, bytes: &'a [u8]) -> Part<'a> {
        let schema =
            scanned.schema.map(|index| &*self.known[index]).or(bare).expect("the datum was scanned by a schema");
        Part { record: tape.record(scanned.link, bytes, Encoding::Avro(schema)), schema: Some(schema.connect()) }
    }
}

fn no_schema() -> anyhow::Error {
    fault!(Input, "this Avro has no schema with it"; "pass --registry URL for Confluent frames, or --avro-schema FILE for bare datums")
}

impl Decoder {
    pub(super) fn decode_avro(
        &mut self,
        chunk: &Chunk,
        bare: Option<Arc<AvroSchema>>,
        turn: &mut dyn Turn,
    ) -> Result<()> {
        let (bytes, bare) = (chunk.bytes, bare.as_deref());
        let (mut at, mut line) = (0, chunk.first_line);
        while at < bytes.len() {
            let mut stamp = Stamp { input: chunk.input, line, ..Stamp::default() };
            self.tape.clear();
            let found = framing::next_message(&mut self.avro, &mut self.tape, bare, bytes, at, true, &mut stamp);
            // With no way to find the next datum, a broken one cannot be set aside.
            let found = match found.and_then(|found| found.map_err(|broken| broken.error(false))) {
                Ok(found) => found,
                Err(error) => return self.events.refuse(error, &stamp),
            };
            if found.is_message {
                stamp.raw[1] = &bytes[at..found.end];
                let part = |scanned| self.avro.part(&self.tape, bare, scanned, bytes);
                let decoded = self.events.message(found.key.map(part), found.value.map(part), &stamp, turn);
                decoded.or_else(|error| self.events.refuse(error, &stamp))?;
                line += 1;
            }
            at = found.end;
        }
        Ok(())
    }

    /// A Kafka message in Avro. Its key may be in any format, and is of use only as a frame or as JSON.
    pub(super) fn avro_message(
        &mut self,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        stamp: &Stamp,
        turn: &mut dyn Turn,
    ) -> Result<()> {
        self.tape.clear();
        self.scanner.tidy();
        let bare = self.avro.given.clone().filter(|_| self.avro.registry.is_none());
        let mut scan = |bytes: &[u8], bare: Option<&AvroSchema>| {
            let scanned = match bare {
                Some(schema) => {
                    schema.scan(&mut self.tape, bytes, 0).map(|(link, end)| (Scanned { schema: None, link }, end))
                }
                None => self.avro.frame(&mut self.tape, bytes, 0)?,
            };
            match scanned {
                Ok((scanned, end)) if end == bytes.len() => Ok(scanned),
                Ok(_) => Err(Broken::Invalid("bytes are left over").error(true)),
                Err(broken) => Err(broken.error(true)),
            }
        };
        let framed_key = key.filter(|key| key.first() == Some(&0) && bare.is_none());
        let framed_key = framed_key.map(|bytes| scan(bytes, None).map(|scanned| (scanned, bytes))).transpose()?;
        let value = value.filter(|bytes| !bytes.is_empty());
        let value = value.map(|bytes| scan(bytes, bare.as_deref()).map(|scanned| (scanned, bytes))).transpose()?;
        let json_key = key.filter(|key| key.first() == Some(&b'{'));
        let json_key = json_key.and_then(|bytes| Some((self.scanner.message(&mut self.tape, bytes, 0).ok()?.0, bytes)));
        let json_key =
            json_key.map(|(link, bytes)| self.scanner.unwrap(self.tape.record(link, bytes, Encoding::Json), true));
        let part = |(scanned, bytes)| self.avro.part(&self.tape, bare.as_deref(), scanned, bytes);
        let usable_key = framed_key.map(part).or(json_key.transpose()?.flatten());
        if key.is_some() && usable_key.is_none() && value.is_none() {
            return self.events.opaque_tombstone();
        }
        self.events.message(usable_key, value.map(part), stamp, turn)
    }
}
