//! Randomly damaged input, fed to the library for speed. Nothing may panic, and where the input is cut into chunks may
//! not matter.

use std::io::Read;
use std::sync::Arc;

use cdc::apply::Applier;
use cdc::change::{Arrival, Changes, StreamReader, StreamWriter};
use cdc::config::{Declarations, OnError, Rules};
use cdc::decode::{AvroSchema, Decoder, Format, History, Registry, Settings, Splitter};
use cdc::engine::Location;
use fastrand::Rng;

use crate::captured::FOLDER;
use crate::model::seeds;
use crate::support::Copy;

const SPLINTERS: [&[u8]; 22] = [
    b"null",
    b"-",
    b"0",
    b"9223372036854775807",
    b"-2147483648",
    b"1e999999999",
    b"\"\"",
    b"\\",
    b"\"",
    b"{",
    b"}",
    b"[",
    b"]",
    b",",
    b"\t",
    b"\n",
    b"\xff",
    b"\0",
    b"\xfe\xff\xff\xff\x0f",
    b"\\ud800",
    b"true",
    "é".as_bytes(),
];

fn damage(rng: &mut Rng, original: &[u8]) -> Vec<u8> {
    let mut bytes = original.to_vec();
    for _ in 0..rng.usize(1..4) {
        let start = rng.usize(..bytes.len());
        // Replacing a whole value keeps the syntax, and so gets further in.
        let (start, end) = match bytes[start..].iter().position(|byte| *byte == b':').filter(|_| rng.bool()) {
            Some(colon) => (
                start + colon + 1,
                start + colon + 1 + bytes[start + colon + 1..].iter().take_while(|byte| !b",}".contains(byte)).count(),
            ),
            None => (start, bytes.len().min(start + rng.usize(..4))),
        };
        let other = rng.usize(..original.len());
        let new = if rng.u8(..4) == 0 {
            &original[other..original.len().min(other + rng.usize(1..9))]
        } else {
            rng.choice(SPLINTERS).unwrap()
        };
        bytes.splice(start..end, new.iter().copied());
    }
    bytes
}

/// A few lines of a captured dump.
fn sample(rng: &mut Rng) -> Vec<u8> {
    let files = [
        "pg-types/events.ndjson",
        "mysql-types/events.ndjson",
        "mongodb-keyed/events.keyed.txt",
        "pg-keys/events.ndjson",
    ];
    let (file, mut text) =
        (std::fs::File::open(format!("{FOLDER}/{}.gz", rng.choice(files).unwrap())).unwrap(), String::new());
    flate2::read::GzDecoder::new(file).read_to_string(&mut text).unwrap();
    let lines: Vec<_> = text.split_inclusive('\n').skip(rng.usize(..14)).take(3).collect();
    let without_schema = |line: &&str| {
        line.rsplit_once(",\"payload\":").and_then(|(_, rest)| Some(rest.strip_suffix("}\n")?.to_owned() + "\n"))
    };
    if rng.bool() {
        lines.concat().into()
    } else {
        lines.iter().map(|line| without_schema(line).unwrap_or(line.to_string())).collect::<String>().into()
    }
}

/// Decodes `bytes` as if they arrived so many at a time.
fn decode(settings: &Settings, bytes: &[u8], step: usize) -> anyhow::Result<Changes> {
    let settings = Arc::new(settings.clone());
    let (mut splitter, mut decoder, mut history) =
        (Splitter::new(settings.clone(), 0), Decoder::new(settings), History::default());
    let (mut all, mut start, mut end, mut scratch) = (Changes::default(), 0, 0_usize, Vec::new());
    loop {
        end = bytes.len().min(end + step);
        let (chunk, used) = splitter.split(&bytes[start..end], end == bytes.len(), &mut scratch)?;
        all.append(decoder.decode(&chunk, &mut history)?);
        start += used;
        if start == bytes.len() {
            return Ok(all);
        }
    }
}

fn rejecting() -> Settings {
    Settings { rules: Arc::new(Rules { on_error: OnError::Reject, ..Rules::default() }), ..Settings::default() }
}

fn stream_of(changes: Changes) -> Vec<u8> {
    let mut stream = StreamWriter::new(Vec::new());
    stream.write(changes).unwrap();
    stream.finish().unwrap()
}

/// Lands the changes in a new database. They may be refused, but only as bad input.
fn land(rng: &mut Rng, changes: Changes) {
    let copy = Copy::new(if rng.u8(..10) == 0 { "duckdb" } else { "sqlite" });
    let mut applier =
        Applier::new(Location::new(&copy.db(), None).unwrap().open().unwrap(), Default::default()).unwrap();
    if let Err(error) = applier.commit(changes) {
        assert_ne!(cdc::report::blame(&error), cdc::report::Blame::Surroundings, "{error:#}");
    }
}

#[test]
fn damaged_json_is_decoded_alike_however_it_arrives() {
    for seed in seeds(10) {
        let rng = &mut Rng::with_seed(seed);
        let original = sample(rng);
        for round in 0..100 {
            let (bytes, step) = (damage(rng, &original), rng.usize(1..3000));
            let events = |step| decode(&Settings::default(), &bytes, step).ok().map(|changes| changes.events());
            assert_eq!(
                events(bytes.len()),
                events(step),
                "seed {seed}, by {step}: {}",
                String::from_utf8_lossy(&bytes)
            );
            if let Ok(changes) = decode(&rejecting(), &bytes, step) {
                stream_of(changes.clone());
                (round % 4 == 0).then(|| land(rng, changes));
            }
        }
    }
}

struct Schemas(Vec<u8>);

impl Registry for Schemas {
    fn schema(&self, _: u32) -> anyhow::Result<Arc<AvroSchema>> {
        AvroSchema::parse(&String::from_utf8_lossy(&self.0), &[]).map(Arc::new)
    }
}

#[test]
fn damaged_avro_and_avro_schemas_are_decoded_or_refused() {
    let read = |name| std::fs::read(format!("{FOLDER}/pg-types-avro/{name}")).unwrap();
    let (schema, frames) = (read("schemas/2.avsc"), read("events.bin"));
    let with =
        |schema: Vec<u8>| Settings { format: Format::Avro, registry: Some(Arc::new(Schemas(schema))), ..rejecting() };
    let whole = (800..)
        .map(|length| &frames[..length])
        .find(|frames| decode(&with(schema.clone()), frames, 9999).is_ok())
        .unwrap();
    let mut decoded = 0;
    for seed in seeds(10) {
        let rng = &mut Rng::with_seed(seed);
        for _ in 0..60 {
            let (schema, frames) = if rng.u8(..4) == 0 {
                (damage(rng, &schema), whole.to_vec())
            } else {
                (schema.clone(), damage(rng, whole))
            };
            if let Ok(changes) = decode(&with(schema), &frames, rng.usize(1..900)) {
                decoded += 1;
                land(rng, changes);
            }
        }
    }
    assert!(decoded > 0);
}

#[test]
fn damaged_arrow_is_read_or_refused() {
    let mut read = 0;
    for seed in seeds(10) {
        let rng = &mut Rng::with_seed(seed);
        let original = stream_of(decode(&rejecting(), &sample(rng), usize::MAX / 2).unwrap());
        for _ in 0..60 {
            let (mut bytes, mut all) = (original.clone(), Changes::default());
            bytes[rng.usize(..original.len())] = rng.choice([0, 1, 0x7f, 0x80, 0xff]).unwrap();
            let arrived = StreamReader::new(&bytes[..]).read(|arrival| {
                if let Arrival::Changes(changes) = arrival {
                    all.append(changes);
                }
                true
            });
            if arrived.is_ok() {
                read += 1;
                land(rng, all);
            }
        }
    }
    assert!(read > 0);
}

#[test]
fn damaged_declarations_are_parsed_or_refused() {
    let original = b"create table a.t (id int primary key, d decimal(10,2)[], m map(text, date), s struct<x int>);";
    let rng = &mut Rng::with_seed(1);
    let parsed = seeds(10)
        .flat_map(|_| 0..200)
        .filter(|_| Declarations::parse(&String::from_utf8_lossy(&damage(rng, original)), "f").is_ok());
    assert!(parsed.count() > 0);
}
