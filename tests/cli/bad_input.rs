//! Bad and hostile input gets a clear error or a place among the rejects, and harms nothing.

use serde_json::{Value, json};

use crate::support::*;

fn good(id: u64) -> String {
    create("t", id, json!({"id": id, "v": "ok"}))
}

#[test]
fn a_bad_event_stops_the_run_at_its_line_and_the_mended_input_lands() {
    on_each_engine(|copy| {
        for (bad, words) in [
            ("{\"op\":\"c\",\"after\":{\"id\":\n".to_owned(), &["not valid JSON"][..]),
            (good(2).replace("\"op\":\"c\"", "\"op\":\"x\""), &["op \"x\""]),
            (good(2).replace("\"ok\"", "NaN"), &["lacks its quotes"]),
            (create("t", 2, json!({"id": null})), &["key column \"id\" of \"t\" is NULL"]),
            (create("t", 2, json!({"idd": 2})), &["lacks the key column \"id\""]),
            (event("t", 2, "d", Value::Null, Value::Null), &["no before image"]),
            (good(2).replace("ok", "\\ud800"), &["column \"v\"", "escapes"]),
        ] {
            copy.load("--key id", good(1) + &bad + &good(3)).fails(words).fails(&["stdin:2", "hint:"]);
        }
        copy.load("--key id", good(1) + &good(2) + &good(3)).succeeds();
        assert_eq!(copy.table("t"), ["1,ok", "2,ok", "3,ok"]);
    });
}

#[test]
fn an_error_names_the_partition_and_offset() {
    let record = json!({"topic": "a", "partition": 3, "offset": 41, "key": null, "payload": "{oops"});
    Copy::new("sqlite").load("", record.to_string()).fails(&["stdin:1", "partition 3, offset 41"]);
}

#[test]
fn empty_or_cut_off_input_fails() {
    let copy = Copy::new("duckdb");
    copy.load("", " \n").fails(&["empty", "--allow-empty"]);
    copy.load("--allow-empty", "").succeeds();
    copy.run(&["apply"], "").fails(&["empty"]);
    copy.run(&["apply"], good(1)).fails(&["not an Arrow IPC stream", "cdc decode"]);
    copy.load("", format!("[{},", good(1))).fails(&["inside a JSON array"]);
    copy.load("nowhere.ndjson", "").fails(&["nowhere.ndjson"]);
}

#[test]
fn a_stream_that_is_cut_anywhere_is_known_to_be_unfinished() {
    let copy = Copy::new("sqlite");
    let stream = copy.run(&["decode"], good(1) + &create("other", 2, json!({"id": 1}))).succeeds().stdout;
    let seams = stream
        .windows(8)
        .enumerate()
        .filter(|(_, bytes)| bytes[..4] == [0xff; 4])
        .flat_map(|(at, _)| [at, at + 3, at + 8]);
    for length in seams.chain((1..stream.len()).step_by(173)).filter(|length| (1..stream.len()).contains(length)) {
        copy.run(&["apply"], &stream[..length]).fails(&["cut off"]);
    }
    assert_eq!(copy.tables(), [""; 0]);
    copy.run(&["apply"], [&stream[..], &stream].concat()).succeeds();
    assert_eq!(copy.table("t"), ["1,ok"]);
}

#[test]
fn a_file_that_is_no_database_is_left_alone() {
    on_each_engine(|copy| {
        std::fs::write(copy.db(), "precious notes").unwrap();
        copy.load("", good(1)).fails(&["not a DuckDB or SQLite database"]);
        assert_eq!(std::fs::read(copy.db()).unwrap(), b"precious notes");
        std::fs::write(copy.db(), "").unwrap();
        copy.load("", good(1)).succeeds();
    });
}

#[test]
fn wrong_usage_exits_with_two() {
    let copy = Copy::new("duckdb");
    copy.run(&["decode", "--key", "a,,b"], "").ends(2, &["COLUMN"]);
    copy.run(&["decode", "--key", "t=a", "--key", "t=b"], "").ends(2, &["two keys"]);
    copy.run(&["apply", "--batch-size", "0"], "").ends(2, &[]);
    copy.run(&["query"], "").ends(2, &["no SQL"]);
}

#[test]
fn rejects_are_kept_once_counted_and_can_be_mended_and_replayed() {
    on_each_engine(|copy| {
        let unknown_op =
            create("t", 2, json!({"id": 2, "v": "late", "stray": 1})).replace("\"op\":\"c\"", "\"op\":\"x\"");
        let no_match = delete("log", 5, json!({"line": "absent"}));
        let events =
            good(1) + &unknown_op + "{\"broken\n" + &create("t", 3, json!({"id": null, "w": 1})) + &no_match + &good(4);
        for _ in 0..2 {
            copy.load("--key t=id --on-error reject", &events).succeeds();
        }
        assert_eq!(copy.table("t"), ["1,ok", "4,ok"]);
        assert_eq!(
            copy.rows("select place, table_name from _cdc_rejects order by line"),
            ["stdin:2,", "stdin:3,", "stdin:4,t", "stdin:5,log"]
        );
        assert_eq!(copy.json("select event from _cdc_rejects where line = 5")[0]["event"], no_match.trim());
        let status: Value = serde_json::from_slice(&copy.run(&["status", "--format", "json"], "").stdout).unwrap();
        assert_eq!(status.as_array().unwrap().iter().map(|row| row["rejects"].as_u64().unwrap()).sum::<u64>(), 4);

        copy.write("mend.sql", r#"select replace(event, '"op":"x"', '"op":"c"') from _cdc_rejects where line = 2"#);
        copy.shell("cdc query --format raw -f mend.sql | cdc decode | cdc apply", "").succeeds();
        assert_eq!(copy.rows("select v from t where id = 2"), ["late"]);
    });
}

#[test]
fn input_past_a_limit_is_refused_in_bounded_memory() {
    let copy = Copy::new("sqlite");
    let limited = |input: &str| {
        copy.shell(&format!("{input} | (ulimit -v 2000000; timeout 100 cdc decode --on-error reject > out)"), "")
    };
    limited("(echo -n '{\"op\":\"'; tr '\\0' x < /dev/zero)").fails(&["stdin:1", "64.00 MiB", "--max-event-size"]);
    limited("gzip -1 < /dev/zero").fails(&["64.00 MiB"]);
    let deep =
        create("t", 1, json!({"v": 0})).replace("0}", &format!("{}{}}}", "[".repeat(100_000), "]".repeat(100_000)));
    copy.load("", deep).fails(&["128 levels"]);
    let wide = |columns: u32| create("t", 1, (0..columns).map(|n| (format!("c{n}"), json!(n))).collect());
    copy.load("", wide(2001)).fails(&["\"c2000\"", "2,000 columns"]);
    on_each_engine(|copy| {
        copy.load("", wide(2000)).succeeds();
        copy.load("", wide(2000).replace("\"before\":null,\"after\"", "\"before\"").replace("\"c\"}", "\"d\"}"))
            .succeeds();
        assert_eq!(copy.rows("select count(*) from t"), ["0"]);
    });
}

#[test]
fn hostile_names_and_values_stay_text() {
    on_each_engine(|copy| {
        let (table, column, value) = ("a\"; drop table t; --'\u{1b}[2J", "b'\"), (rowid", "'); --\u{1b}]0;x\u{7}\0");
        let row = |id: i32, v: Value| json!({"rowid": id, column: v, "c0": null, "offered": 1});
        let events = [
            create(table, 1, row(1, 5.into())),
            create(table, 2, row(2, 0.5.into())),
            create(table, 3, row(3, value.into())),
            delete(table, 4, row(1, 5.into())),
        ];
        for event in events {
            assert!(!copy.load("", event).succeeds().stderr.contains('\u{1b}'));
        }
        let stored = copy.json(&format!("select * from \"{}\" order by 1", table.replace('"', "\"\"")));
        assert_eq!(stored, json!([row(2, "0.5".into()), row(3, value.into())]));
        assert!(!copy.run(&["status", "--format", "table"], "").succeeds().text().contains('\u{1b}'));
    });
}

#[test]
fn names_that_no_engine_can_hold_are_refused_by_name() {
    let copy = Copy::new("sqlite");
    copy.load("", create("_CDC_meta", 1, json!({"v": 1}))).fails(&["\"_CDC_meta\""]);
    copy.load("", create("_cdc_rejects", 1, json!({"id": 1}))).fails(&["\"_cdc_rejects\""]);
    copy.load("", create("a\0b", 1, json!({"v": 1}))).fails(&["NUL"]);
    copy.load("", create("t", 1, json!({"_cdc_op": 1}))).fails(&["\"_cdc_op\""]);
    copy.load("", create("t", 1, json!({"": 1}))).fails(&["empty"]);
    copy.load("", create("t", 1, json!({"id": 1, "ID": 2}))).fails(&["\"ID\"", "letter case"]);
}
