//! The same events as each tool saves them give the same table.

use serde_json::{Value, json};

use crate::support::*;

const WANT: [&str; 2] = ["1,\"é \"\"new\"\"\"", "3,c"];

/// The key and the value of each message, tombstones included.
fn messages() -> Vec<(Value, Value)> {
    let events = [
        (1, create("t", 1, json!({"id": 1, "v": "a"}))),
        (2, create("t", 2, json!({"id": 2, "v": "b"}))),
        (3, create("t", 3, json!({"id": 3, "v": "c"}))),
        (1, update("t", 4, json!({"id": 1, "v": "é \"new\""}))),
        (2, delete("t", 5, json!({"id": 2, "v": null}))),
        (2, "null".to_owned()),
    ];
    events.into_iter().map(|(id, event)| (json!({"id": id}), serde_json::from_str(&event).unwrap())).collect()
}

fn each(line: impl Fn(usize, &Value, &Value) -> String) -> String {
    messages().iter().enumerate().map(|(offset, (key, value))| line(offset, key, value)).collect()
}

#[track_caller]
fn gives_the_table(flags: &str, dump: impl AsRef<[u8]>) {
    let copy = Copy::new("sqlite");
    copy.load(flags, dump).succeeds();
    assert_eq!((copy.tables(), copy.table("t")), (vec!["t".to_owned()], WANT.map(str::to_owned).to_vec()));
}

fn text_or_null(value: &Value) -> Value {
    if value.is_null() { Value::Null } else { value.to_string().into() }
}

#[test]
fn values_alone_in_any_layout() {
    let values: Vec<_> = messages().into_iter().map(|(_, value)| value).collect();
    let lines = each(|_, _, value| format!("{value}\n"));
    let utf16: Vec<u8> = format!("\u{feff}{lines}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    gives_the_table("--key id", utf16);
    for dump in [
        lines.trim_end().to_owned(),
        format!("\u{feff}\r\n{}", lines.replace('\n', "\r\n\r\n")),
        format!("{}", json!(values)),
        format!("{:#}", json!(values)),
        format!("{}\n{}\n", json!(values[..2]), json!(values[2..])),
        each(|_, _, value| format!("{value:#}\n")),
        each(|_, _, value| format!("{value}")),
        each(|_, _, value| format!("{}\n", json!({"schema": null, "payload": value}))),
    ] {
        gives_the_table("--key id", dump);
    }
}

#[test]
fn the_console_consumer_with_any_of_its_fields() {
    let closing = "Processed a total of 6 messages\n";
    gives_the_table("", each(|_, key, value| format!("{key}\t{value}\n")) + closing);
    gives_the_table("", each(|_, key, value| format!("{key}-{value}\r\n")));
    gives_the_table(
        "",
        each(|n, key, value| format!("CreateTime:17\tPartition:0\tOffset:{n}\tNO_HEADERS\t{key}\t{value}\n")),
    );
    gives_the_table(
        "",
        each(|n, key, value| format!("NO_TIMESTAMP | Offset:{n} | Epoch:NOT_PRESENT | {key} | {value}\n")),
    );
    gives_the_table("", each(|_, key, value| format!("__debezium.newkey:{{\"id\":9}},h:v\t{key}\t{value}\n")));
    gives_the_table("--key id", each(|n, _, value| format!("Partition:0\tOffset:{n}\t{value}\n")));
    gives_the_table("--key id", each(|_, key, value| format!("Struct{{id={}}}\t{value}\n", key["id"])));
}

#[test]
fn kcat_and_rpk() {
    let shown = |value: &Value| if value.is_null() { String::new() } else { value.to_string() };
    gives_the_table(
        "",
        each(|_, key, value| format!("{key}:{}\n", shown(value)))
            + "% Reached end of topic t [0] at offset 6: exiting\n",
    );
    gives_the_table(
        "--key id",
        each(|_, _, value| format!(":{}\n", if value.is_null() { "NULL".into() } else { shown(value) })),
    );
    gives_the_table(
        "",
        each(|n, key, value| {
            format!(
                "{}\n",
                json!({"topic": "s.public.t", "partition": 0, "offset": n, "tstype": "create", "ts": 1, "broker": 1, "key": key.to_string(), "payload": text_or_null(value)})
            )
        }),
    );
    gives_the_table(
        "",
        each(|n, key, value| {
            let mut record = json!({"topic": "s.public.t", "key": key.to_string(), "value": text_or_null(value), "timestamp": 1, "partition": 0, "offset": n});
            record.as_object_mut().unwrap().retain(|_, member| !member.is_null());
            format!("{record:#}\n")
        }),
    );
}

#[test]
fn avros_json_encoding() {
    let image = |row: &Value| match row {
        Value::Null => Value::Null,
        _ => {
            json!({"s.public.t.Value": {"id": row["id"], "v": if row["v"].is_null() { Value::Null } else { json!({"string": row["v"]}) }}})
        }
    };
    gives_the_table(
        "",
        each(|_, key, value| {
            let source =
                json!({"table": "t", "lsn": {"long": value["source"]["lsn"]}, "snapshot": {"string": "false"}});
            let event = json!({"before": image(&value["before"]), "after": image(&value["after"]), "source": source, "op": value["op"], "ts_ms": {"long": 1}});
            format!("{key}\t1\t{}\t2\n", if value.is_null() { value } else { &event })
        }),
    );
}

#[test]
fn cloud_events() {
    gives_the_table(
        "--key id",
        each(|_, _, value| match value {
            Value::Null => String::new(),
            _ => format!(
                "{}\n",
                json!({
                    "id": "x", "source": "/debezium/postgresql/s", "specversion": "1.0", "iodebeziumop": value["op"], "iodebeziumtable": "t",
                    "iodebeziumlsn": value["source"]["lsn"].to_string(), "data": {"schema": null, "payload": {"before": value["before"], "after": value["after"]}},
                })
            ),
        }),
    );
}

#[test]
fn flattened_rows_with_rewritten_deletes_or_tombstones() {
    gives_the_table(
        "--key id",
        each(|_, _, value| {
            let mut row = if value["op"] == "d" { value["before"].clone() } else { value["after"].clone() };
            if !row.is_null() {
                (row["__op"], row["__table"], row["__deleted"]) =
                    (value["op"].clone(), "t".into(), (value["op"] == "d").to_string().into());
            }
            format!("{row}\n")
        }),
    );
    gives_the_table("--envelope flattened --table t", each(|_, key, value| format!("{key}\t{}\n", value["after"])));
}

#[test]
fn a_tombstone_whose_delete_was_compacted_away_is_the_delete() {
    let compacted =
        |_, key: &Value, value: &Value| if value["op"] == "d" { String::new() } else { format!("{key}\t{value}\n") };
    gives_the_table("", format!("{{\"id\":7}}\tnull\n{}", each(compacted)));

    let copy = Copy::new("sqlite");
    copy.load("", each(compacted)).succeeds();
    copy.load("", "{\"id\":3}\tnull\n").succeeds();
    assert_eq!(copy.table("t"), WANT[..1]);
    let other = format!("{{\"id\":1}}\t{}", create("other", 9, json!({"id": 1})));
    copy.load("", other + &each(compacted)).fails(&["stdin:6", "tombstone", "kcat -J"]);
}

#[test]
fn compressed_files_are_read_in_the_order_given() {
    let (copy, lines) = (Copy::new("sqlite"), each(|_, _, value| format!("{value}\n")));
    let (first, second) = lines.split_at(lines.find("\"lsn\":4").and_then(|at| lines[..at].rfind('\n')).unwrap());
    copy.write("z.ndjson", first);
    copy.write("a.zst", zstd::encode_all(second.as_bytes(), 0).unwrap());
    copy.shell("gzip z.ndjson && cdc decode --key id z.ndjson.gz a.zst | cdc apply", "").succeeds();
    assert_eq!(copy.table("t"), WANT);
    copy.shell("head -c 60 z.ndjson.gz > cut.gz; cdc decode --key id a.zst cut.gz | cdc apply", "").fails(&["cut.gz"]);
}

#[test]
fn rows_that_look_like_envelopes_are_never_misread() {
    let copy = Copy::new("sqlite");
    let row = r#"{"id":1,"op":"d","before":{"id":1},"payload":{"op":"c"},"__v":2}"#;
    copy.load("--table t", row).fails(&["not a Debezium change event", "--envelope"]);
    copy.load("--table t --envelope none", format!("{row}\n{row}\n")).succeeds();
    assert_eq!(copy.rows("select id, op, before, __v from t"), [r#"1,d,"{""id"":1}",2"#; 2]);
    copy.load("--table p --envelope none --key payload", r#"{"payload":"x"} {"payload":"x"}"#).succeeds();
    let marker_and_row = r#"{"status":"END","id":"9:1","ts_ms":1} {"id":1,"status":"paid","ts_ms":1}"#;
    copy.load("--table o --envelope flattened --key id", marker_and_row).succeeds();
    assert_eq!(copy.table("o"), ["1,paid,1"]);
    copy.load("--table f --key id", r#"{"id":1,"op":"d","after":null,"__deleted":"false"}"#).succeeds();
    assert_eq!((copy.table("p"), copy.table("f")), (vec!["x".to_owned()], vec!["1,d,".to_owned()]));
}

#[test]
fn a_mongodb_update_with_no_document_is_made_to_the_stored_one() {
    let line = |op: &str, after: Value, change: Value| {
        let event = json!({"before": null, "after": text_or_null(&after), "updateDescription": change, "source": {"collection": "c"}, "op": op});
        format!("{}\t{event}\n", json!({"id": "7"}))
    };
    let document = json!({"_id": {"$numberLong": "7"}, "tags": ["a", "b", "c"], "old": 1, "at": {"city": "Oslo"}});
    let updated = json!({"at.city": "Bergen", "tags.1": "z", "new": true}).to_string();
    let change =
        json!({"removedFields": ["old"], "updatedFields": updated, "truncatedArrays": [{"field": "tags", "size": 1}]});
    on_each_engine(|copy| {
        copy.load("", line("c", document.clone(), Value::Null)).succeeds();
        copy.load("", line("u", Value::Null, change.clone())).succeeds();
        let want = json!({"_id": {"$numberLong": "7"}, "tags": ["a", "z"], "at": {"city": "Bergen"}, "new": true});
        assert_eq!(copy.json("select * from c"), json!([{"_id": "7", "document": want.to_string()}]));
    });
}

/// Large enough to be cut into chunks, with a tombstone at nearly every possible seam.
#[test]
fn a_large_dump_is_alike_in_every_layout() {
    let padding = "x\\\"}\n{".repeat(30);
    let event = |n: u64| match n % 3 {
        2 => delete("t", n, json!({"id": n - 1})),
        _ => create("t", n, json!({"id": n, "v": padding})),
    };
    let values: Vec<Value> = (0..15_000).map(|n| serde_json::from_str(&event(n)).unwrap()).collect();
    let keyed = |value: &Value| match value["op"].as_str() {
        Some("d") => format!("{0}\t{value}\n{0}\tnull\n", value["before"]),
        _ => format!("{}\t{value}\n", json!({"id": value["after"]["id"]})),
    };
    let pretty = values.iter().map(|value| format!("{value:#}\n")).collect();
    for dump in [json!(values).to_string(), format!("{:#}", json!(values)), pretty, values.iter().map(keyed).collect()]
    {
        let copy = Copy::new("sqlite");
        copy.load("--key id", &dump).ends(0, &["applied 15,000 events"]);
        assert_eq!(copy.rows("select count(*), max(id % 3), count(distinct v) from t"), ["5000,0,1"]);
        let line = dump.matches('\n').count() + 2;
        copy.load("--key id", dump + "\noops").fails(&[&format!("stdin:{line}:")]);
    }
}
