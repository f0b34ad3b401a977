//! `cdc query` and `cdc status`.

use serde_json::json;

use crate::support::*;

fn filled(copy: &Copy) {
    let rows = [
        json!({"id": 1, "v": "a,\"b\"\n"}),
        json!({"id": 20, "v": ""}),
        json!({"id": 3, "v": null}),
        json!({"id": 4, "v": "日本\u{1b}[2J"}),
    ];
    copy.load("--key id", rows.into_iter().map(|row| create("t", 7, row)).collect::<String>()).succeeds();
}

#[test]
fn each_format_is_exact() {
    on_each_engine(|copy| {
        filled(copy);
        let text = |format, sql| copy.run(&["query", "--format", format, sql], "").succeeds().text().to_owned();
        let all = "select * from t order by id";
        assert_eq!(text("csv", all), "id,v\n1,\"a,\"\"b\"\"\n\"\n3,\n4,日本\u{1b}[2J\n20,\"\"\n");
        assert_eq!(
            text("table", all),
            "id | v\n---+--------------\n 1 | a,\"b\"\\n\n 3 | NULL\n 4 | 日本\\u{1b}[2J\n20 | \n(4 rows)\n"
        );
        assert_eq!(text("ndjson", "select id, id from t where id = 1"), "{\"id\":1,\"id_1\":1}\n");
        assert_eq!(text("json", "select * from t where id = 0"), "[]\n");
        assert_eq!(text("csv", "select * from t where id = 0"), "id,v\n");
    });
}

#[test]
fn duckdbs_own_types_come_out_exactly() {
    let copy = Copy::new("duckdb");
    filled(&copy);
    let sql = "select sum(id) a, -170141183460469231731687303715884105727::hugeint b, (-5)::bignum c, '101'::bit d, \
               '01:02:03+05:30'::timetz e, 'nan'::double f, '\\xAB'::blob g, 1.10::decimal(3,2) h, [true] i, 'x'::enum('x') j, \
               '2024-01-01 12:00:00+02'::timestamptz k, 'infinity'::timestamp_ms l from t";
    let want = r#"{"a":28,"b":-170141183460469231731687303715884105727,"c":-5,"d":"101","e":"01:02:03+05:30","f":"NaN","g":"ab","h":1.10,"i":[true],"j":"x","k":"2024-01-01T10:00:00Z","l":"infinity"}"#;
    assert_eq!(copy.run(&["query", "--format", "ndjson", sql], "").succeeds().text().trim(), want);
}

#[test]
fn sql_comes_from_an_argument_a_file_or_stdin() {
    on_each_engine(|copy| {
        filled(copy);
        let sql = "\u{feff}-- how many\r\nselect count(*) as n from t;\r\n";
        copy.write("q.sql", sql);
        assert_eq!(copy.run(&["query", "-f", "q.sql"], "").succeeds().text(), "n\n4\n");
        assert_eq!(copy.run(&["query"], sql).succeeds().text(), "n\n4\n");
        copy.run(&["query", "select nothing_such from t"], "").fails(&["nothing_such"]);
    });
}

#[test]
fn a_query_neither_makes_nor_changes_a_database_unasked() {
    on_each_engine(|copy| {
        for args in [&["query", "select 1"][..], &["query", "--write", "select 1"], &["status"]] {
            copy.run(args, "").fails(&["does not exist"]);
        }
        assert!(!copy.db().exists());
        filled(copy);
        copy.run(&["query", "delete from t"], "").fails(&["--write"]);
        copy.run(&["query", "--write", "delete from t where id > 1"], "").succeeds();
        assert_eq!(copy.rows("select id from t"), ["1"]);
        assert_eq!(std::fs::read_dir(copy.path("")).unwrap().count(), 1);
    });
}

#[test]
fn arrow_output_copies_a_table_to_either_engine_and_to_its_own_file() {
    on_each_engine(|copy| {
        let dump = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/captured/pg-types/events.ndjson.gz");
        copy.load(&format!("--key '*=id' {dump}"), "").succeeds();
        let export = "cdc query --format arrow 'select * from all_types' | cdc apply --table again --key id";
        let there_and_back =
            "cdc query --db other --format arrow 'select * from again' | cdc apply --table back --key id";
        copy.shell(&format!("{export} && {export} --db other --engine sqlite && {there_and_back}"), "").succeeds();
        assert_eq!(copy.table("again"), copy.table("all_types"));
        assert_eq!(
            copy.rows("select c_numeric_wide, c_tstz from back order by id"),
            copy.rows("select c_numeric_wide, c_tstz from all_types order by id")
        );
    });
}

#[test]
fn a_closed_pipe_ends_quietly() {
    on_each_engine(|copy| {
        filled(copy);
        let endless =
            "with recursive n(i) as (select 1 union all select i + 1 from n where i < 200000) select i from n";
        assert_eq!(copy.shell(&format!("cdc query '{endless}' | head -2"), "").succeeds().stderr, "");
    });
    let events: String = (0..50_000).map(|n| create("t", n, json!({"id": n}))).collect();
    assert_eq!(Copy::new("sqlite").shell("cdc decode | head -c 10", events).succeeds().stderr, "");
}

#[test]
fn status_shows_each_table() {
    on_each_engine(|copy| {
        filled(copy);
        let status: serde_json::Value =
            serde_json::from_slice(&copy.run(&["status", "--format", "json"], "").succeeds().stdout).unwrap();
        let want = json!({"table": "t", "key": "id", "rows": 4, "last_change": "2023-11-14T22:13:20.007Z", "position": "7", "rejects": 0});
        want.as_object().unwrap().iter().for_each(|(name, value)| assert_eq!(&status[0][name], value));
        assert!(status[0]["lag_ms"].as_i64().unwrap() > 0);
    });
}

#[test]
fn completions_name_the_commands() {
    assert!(Copy::new("sqlite").run(&["completions", "bash"], "").succeeds().text().contains("--on-error"));
}
