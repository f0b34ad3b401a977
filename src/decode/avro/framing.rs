//! Where Avro messages start and end: frames as Kafka's tools dump them, bare datums, and container blocks.

use std::str::FromStr;
use std::sync::Arc;

use anyhow::Result;
use apache_avro::Codec;

use super::datum::{Broken, Cursor, Step};
use super::{AvroSchema, Scanned, Schemas, no_schema};
use crate::decode::Settings;
use crate::decode::events::Stamp;
use crate::decode::lines::{is_chatter, read_prefixes};
use crate::decode::record::Tape;
use crate::decode::split::too_large;
use crate::{fault, limits};

pub const CONTAINER_MAGIC: &[u8] = b"Obj\x01";
const SYNC_BYTES: usize = 16;

/// Blocks are gathered until they hold this much. A datum is several times denser than its JSON.
const CHUNK_BYTES: usize = limits::MIB / 2;

pub(super) struct Found {
    pub key: Option<Scanned>,
    pub value: Option<Scanned>,
    /// It is a message, and not a line break or a tool's remark.
    pub is_message: bool,
    pub end: usize,
}

/// Scans what stands at `at`. The outer error is the registry's.
#[inline]
pub(super) fn next_message(
    schemas: &mut Schemas,
    tape: &mut Tape,
    bare: Option<&AvroSchema>,
    bytes: &[u8],
    mut at: usize,
    ended: bool,
    stamp: &mut Stamp,
) -> Result<Step<Found>> {
    let found = |key, value, end| Found { key, value, is_message: true, end };
    if let Some(schema) = bare {
        return Ok(schema
            .scan(tape, bytes, at)
            .map(|(link, end)| found(None, Some(Scanned { schema: None, link }), end)));
    }
    if bytes[at] != 0 {
        let text = &bytes[at..];
        let text = &text[..text.iter().position(|byte| matches!(byte, 0 | b'\n')).unwrap_or(text.len())];
        if at + text.len() == bytes.len() && !ended && text.is_ascii() {
            return Ok(Err(Broken::Short(0)));
        }
        if text.trim_ascii().is_empty() || is_chatter(text) {
            return Ok(Ok(Found { is_message: false, ..found(None, None, at + text.len().max(1)) }));
        }
        at += read_prefixes(text, stamp).0;
    }
    let mut part = |at: usize| match &bytes[at..] {
        [b'n', b'u', b'l', b'l', ..] => Ok(Ok((None, at + 4))),
        [b'\n', ..] => Ok(Ok((None, at))),
        rest if b"null".starts_with(rest) => Ok(Err(Broken::Short(0))),
        _ => schemas.frame(tape, bytes, at).map(|scanned| scanned.map(|(scanned, end)| (Some(scanned), end))),
    };
    let (first, end) = match part(at)? {
        Ok(first) => first,
        Err(broken) => return Ok(Err(broken)),
    };
    if bytes.get(end) == Some(&b'\t') {
        return Ok(part(end + 1)?.map(|(value, end)| found(first, value, end)));
    }
    let may_be_key = first.is_none_or(|first| first.schema.is_some_and(|index| schemas.known[index].is_key));
    Ok(if may_be_key && end == bytes.len() && !ended { Err(Broken::Short(0)) } else { Ok(found(None, first, end)) })
}

struct Container {
    schema: Arc<AvroSchema>,
    codec: Codec,
    sync: [u8; SYNC_BYTES],
}

pub struct AvroSplitter {
    schemas: Schemas,
    tape: Tape,
    max_event_bytes: usize,
    container: Option<Container>,
    /// Whether the messages are bare datums, once the first has told.
    bare: Option<bool>,
}

type Split<'a> = (&'a [u8], Option<Arc<AvroSchema>>, usize);

impl AvroSplitter {
    pub fn new(settings: &Settings) -> AvroSplitter {
        AvroSplitter {
            schemas: Schemas::new(settings),
            tape: Tape::default(),
            max_event_bytes: settings.max_event_bytes,
            container: None,
            bare: None,
        }
    }

    /// Returns whole messages, the schema if they are bare, and the bytes used. Adds their number to `count`.
    pub fn split<'a>(
        &mut self,
        pending: &'a [u8],
        ended: bool,
        scratch: &'a mut Vec<u8>,
        count: &mut u64,
    ) -> Result<Split<'a>> {
        if self.container.is_some() || (self.bare.is_none() && pending.starts_with(CONTAINER_MAGIC)) {
            scratch.clear();
            let used = self.unpack(pending, ended, scratch, count)?;
            return Ok((scratch, self.container.as_ref().map(|container| container.schema.clone()), used));
        }
        let Schemas { registry, given, .. } = &self.schemas;
        if registry.is_none() && given.is_none() && !pending.is_empty() {
            return Err(no_schema());
        }
        let is_bare =
            *self.bare.get_or_insert_with(|| given.is_some() && (registry.is_none() || !looks_framed(pending)));
        let bare = given.clone().filter(|_| is_bare);
        let mut used = 0;
        while used < pending.len() {
            self.tape.clear();
            match next_message(
                &mut self.schemas,
                &mut self.tape,
                bare.as_deref(),
                pending,
                used,
                ended,
                &mut Stamp::default(),
            )? {
                Ok(found) => (used, *count) = (found.end, *count + u64::from(found.is_message)),
                // What came before a fault is still handed on.
                Err(_) if used > 0 => break,
                Err(broken) => {
                    return self
                        .wait_for(broken, pending.len(), ended, self.max_event_bytes)
                        .map(|()| (&pending[..0], bare, 0));
                }
            }
        }
        Ok((&pending[..used], bare, used))
    }

    /// Succeeds if more bytes may yet mend what is broken.
    fn wait_for(&self, broken: Broken, have: usize, ended: bool, limit: usize) -> Result<()> {
        match broken {
            Broken::Short(claimed) if claimed.max(have as u64) > limit as u64 => Err(too_large(limit)),
            Broken::Short(_) if !ended => Ok(()),
            _ => Err(broken.error(false)),
        }
    }

    /// Unpacks a container's whole blocks.
    fn unpack(&mut self, pending: &[u8], ended: bool, out: &mut Vec<u8>, count: &mut u64) -> Result<usize> {
        let limit = self.max_event_bytes.max(limits::REQUEST_BYTES);
        apache_avro::util::max_allocation_bytes(limit);
        let mut cursor = Cursor { bytes: pending, at: 0 };
        while cursor.at < pending.len() && out.len() < CHUNK_BYTES {
            let start = cursor.at;
            // No block starts with this byte, so containers that were joined with `cat` can be read.
            let step = match &self.container {
                Some(container) if pending[start] != CONTAINER_MAGIC[0] => match block(&mut cursor, container) {
                    Ok((events, packed)) => {
                        let mut bytes = packed.to_vec();
                        container
                            .codec
                            .decompress(&mut bytes)
                            .map_err(|error| fault!(Input, "an Avro block cannot be unpacked: {error}"))?;
                        out.append(&mut bytes);
                        *count += events;
                        Ok(())
                    }
                    Err(broken) => Err(broken),
                },
                _ if !out.is_empty() => return Ok(start),
                _ => match header(&mut cursor) {
                    Ok(header) => {
                        self.container = Some(header.container()?);
                        Ok(())
                    }
                    Err(broken) => Err(broken),
                },
            };
            if let Err(broken) = step {
                return if start > 0 {
                    Ok(start)
                } else {
                    self.wait_for(broken, pending.len(), ended, limit).map(|()| 0)
                };
            }
        }
        Ok(cursor.at)
    }
}

/// A bare envelope with no before image also starts with a zero, but goes on to say that it has an after image.
fn looks_framed(bytes: &[u8]) -> bool {
    bytes.starts_with(&[0, 0])
}

fn block<'a>(cursor: &mut Cursor<'a>, container: &Container) -> Step<(u64, &'a [u8])> {
    let events = u32::try_from(cursor.long()?).map_err(|_| Broken::Invalid("a block's count is out of range"))?;
    let packed = cursor.sized()?;
    if cursor.take(SYNC_BYTES)? == container.sync {
        Ok((events.into(), packed))
    } else {
        Err(Broken::Invalid("a block ends with the wrong marker"))
    }
}

#[derive(Default)]
struct Header<'a> {
    schema: &'a [u8],
    codec: Option<&'a [u8]>,
    sync: [u8; SYNC_BYTES],
}

fn header<'a>(cursor: &mut Cursor<'a>) -> Step<Header<'a>> {
    if cursor.take(CONTAINER_MAGIC.len())? != CONTAINER_MAGIC {
        return Err(Broken::Invalid("a container does not start as it should"));
    }
    let mut header = Header::default();
    cursor.blocks(|cursor| {
        match (cursor.sized()?, cursor.sized()?) {
            (b"avro.schema", schema) => header.schema = schema,
            (b"avro.codec", codec) => header.codec = Some(codec),
            _ => {}
        }
        Ok(())
    })?;
    header.sync.copy_from_slice(cursor.take(SYNC_BYTES)?);
    Ok(header)
}

impl Header<'_> {
    fn container(&self) -> Result<Container> {
        let name = String::from_utf8_lossy(self.codec.unwrap_or(b"null"));
        let codec = Codec::from_str(&name)
            .map_err(|_| fault!(Input, "the container's codec {name:?} is not supported"; "write it with deflate, snappy or zstandard"))?;
        Ok(Container {
            schema: Arc::new(AvroSchema::parse(&String::from_utf8_lossy(self.schema), &[])?),
            codec,
            sync: self.sync,
        })
    }
}
