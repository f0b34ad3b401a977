//! Avro in each framing, written by Apache's own library, and the schema registry.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use apache_avro::types::Value as Avro;
use apache_avro::{Codec, Schema, Writer};
use serde_json::{Value, json};

use crate::support::*;

/// A registry on loopback, which `answer` plays given the path and the Authorization header.
pub fn registry(answer: impl Fn(&str, &str) -> (u16, Value) + Send + 'static) -> String {
    let server = tiny_http::Server::http("127.0.0.1:0").unwrap();
    let url = format!("http://{}", server.server_addr());
    std::thread::spawn(move || {
        for request in server.incoming_requests() {
            let authorization = request.headers().iter().find(|header| header.field.equiv("Authorization"));
            let (status, body) = answer(request.url(), authorization.map_or("", |header| header.value.as_str()));
            request.respond(tiny_http::Response::from_string(body.to_string()).with_status_code(status)).unwrap();
        }
    });
    url
}

fn row_schema(with_note: bool) -> Value {
    let at = json!({"type": "long", "connect.name": "io.debezium.time.MicroTimestamp"});
    let mut fields = vec![json!({"name": "id", "type": "int"}), json!({"name": "at", "type": [at, "null"]})];
    fields.extend(with_note.then(|| json!({"name": "note", "type": ["null", "string"]})));
    json!({"type": "record", "name": "Value", "namespace": "s.t", "fields": fields})
}

fn envelope(row: Value) -> Value {
    let fields = json!([{"name": "before", "type": ["null", row]}, {"name": "after", "type": ["null", "s.t.Value"]}, {"name": "op", "type": "string"}]);
    json!({"type": "record", "name": "Envelope", "namespace": "s.t", "fields": fields})
}

fn insert(id: i32, note: Option<&str>) -> Avro {
    let branch = |index, value| Avro::Union(index, Box::new(value));
    let mut row = vec![("id".to_owned(), Avro::Int(id)), ("at".to_owned(), branch(0, Avro::Long(id.into())))];
    row.extend(note.map(|note| ("note".to_owned(), branch(1, note.into()))));
    Avro::Record(vec![
        ("before".into(), branch(0, Avro::Null)),
        ("after".into(), branch(1, Avro::Record(row))),
        ("op".into(), "c".into()),
    ])
}

fn datum(id: i32, note: Option<&str>) -> Vec<u8> {
    let schema = Schema::parse(envelope(row_schema(note.is_some()))).unwrap();
    apache_avro::writer::datum::GenericDatumWriter::builder(&schema)
        .build()
        .unwrap()
        .write_value_to_vec(insert(id, note))
        .unwrap()
}

fn frame(schema: u8, datum: Vec<u8>) -> Vec<u8> {
    [vec![0, 0, 0, 0, schema], datum].concat()
}

fn registered(schema: Value) -> (u16, Value) {
    (200, json!({"schema": schema.to_string()}))
}

#[test]
fn containers_in_every_codec_and_bare_datums() {
    let schema = Schema::parse(envelope(row_schema(false))).unwrap();
    for codec in [Codec::Null, Codec::Deflate(Default::default()), Codec::Snappy, Codec::Zstandard(Default::default())]
    {
        let mut writer = Writer::with_codec(&schema, Vec::new(), codec).unwrap();
        writer.extend((0..100_000).map(|id| insert(id, None))).unwrap();
        let (copy, file) = (Copy::new("sqlite"), writer.into_inner().unwrap());
        copy.load("--table t", [&file[..], &file].concat()).succeeds();
        assert_eq!(copy.rows("select count(*), count(distinct id) from t"), ["200000,100000"]);
        copy.load("--table t", &file[..file.len() - 1]).fails(&["cut short"]);
    }
    let copy = Copy::new("duckdb");
    copy.write("t.avsc", envelope(row_schema(false)).to_string());
    copy.load("--table t --avro-schema t.avsc", [datum(1, None), datum(2, None)].concat()).succeeds();
    assert_eq!(copy.table("t"), ["1,1970-01-01 00:00:00.000001", "2,1970-01-01 00:00:00.000002"]);
}

#[test]
fn frames_follow_their_schema_ids_and_references_and_each_is_asked_for_once() {
    let asked = Arc::new(AtomicUsize::new(0));
    let counter = asked.clone();
    let url = registry(move |path, _| {
        counter.fetch_add(1, Ordering::Relaxed);
        let references = json!([{"name": "s.t.Value", "subject": "a row", "version": 3}]);
        match path.strip_prefix("/apis/ccompat/v7").unwrap() {
            "/schemas/ids/1" => registered(envelope(row_schema(false))),
            "/schemas/ids/2" => {
                (200, json!({"schema": envelope("s.t.Value".into()).to_string(), "references": references}))
            }
            "/subjects/a%20row/versions/3" => registered(row_schema(true)),
            "/schemas/ids/3" => {
                registered(json!({"type": "record", "name": "Key", "fields": [{"name": "id", "type": "int"}]}))
            }
            _ => (404, json!({})),
        }
    });
    let line = |id: u8, value: Vec<u8>| [frame(3, vec![id * 2]), b"\t".to_vec(), value, b"\n".to_vec()].concat();
    let dump = [
        line(5, frame(1, datum(5, None))),
        line(2, frame(2, datum(2, Some("\n")))),
        line(3, frame(1, datum(3, None))),
        line(3, b"null".to_vec()),
    ];
    let (copy, flags) = (Copy::new("duckdb"), format!("--table t --registry {url}/apis/ccompat/v7/"));
    copy.load(&flags, dump.concat()).succeeds();
    assert_eq!(
        copy.json("select id, note from t order by id"),
        json!([{"id": 2, "note": "\n"}, {"id": 5, "note": null}])
    );
    assert_eq!(asked.load(Ordering::Relaxed), 4);
    copy.load(&format!("{flags} --on-error reject"), frame(9, datum(1, None))).fails(&["event 1", "/schemas/ids/9"]);
}

#[test]
fn credentials_are_sent_and_never_printed() {
    let url = registry(|_, authorization| match authorization {
        "Basic bWU6czNjcmV0" | "Bearer t0ken" => registered(envelope(row_schema(false))),
        _ => (401, json!({})),
    });
    let run = |environment: &str, url: &str| {
        Copy::new("sqlite").shell(
            &format!("{environment} cdc decode --table t --registry {url} | cdc apply"),
            frame(1, datum(1, None)),
        )
    };
    run("CDC_REGISTRY_AUTH=me:s3cret", &url).succeeds();
    run("CDC_REGISTRY_TOKEN=t0ken", &url).succeeds();
    run("", &url.replace("//", "//me:s3cret@")).succeeds();
    assert!(!run("", &url.replace("//", "//me:wr0ng@")).fails(&["401", "CDC_REGISTRY_AUTH"]).stderr.contains("wr0ng"));
}

#[test]
fn a_registry_is_tried_again_but_one_that_stays_down_is_never_a_reject() {
    for (failures, status) in [(2, 0), (99, 1)] {
        let asked = AtomicUsize::new(0);
        let url = registry(move |_, _| {
            if asked.fetch_add(1, Ordering::Relaxed) < failures {
                (503, json!({}))
            } else {
                registered(envelope(row_schema(false)))
            }
        });
        let copy = Copy::new("sqlite");
        let outcome = copy
            .load(&format!("--table t --on-error reject --registry {url}"), frame(1, datum(1, None)))
            .ends(status, &[]);
        assert_eq!(outcome.stderr.contains("503"), status == 1);
        assert!(!outcome.stderr.contains("rejected"));
    }
}

#[test]
fn a_length_of_two_to_the_sixtieth_is_refused_at_once() {
    let copy = Copy::new("sqlite");
    copy.write("t.avsc", envelope(row_schema(true)).to_string());
    let huge = [0, 2, 2, 2, 2, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 0x20];
    copy.shell("cat - /dev/zero | (ulimit -v 2000000; cdc decode --table t --avro-schema t.avsc > out)", huge)
        .fails(&["event 1", "64.00 MiB"]);
}
