//! Every type, from the wire to `cdc query`, exactly.

use serde_json::{Value, json};

use crate::support::*;

/// An event whose embedded schema has an integer `id` and this `v`.
fn typed(id: usize, mut field: Value, value: &str) -> String {
    field["field"] = "v".into();
    let after = json!({"type": "struct", "field": "after", "fields": [{"type": "int32", "field": "id"}, field]});
    let schema = json!({"type": "struct", "fields": [after]});
    format!(r#"{{"schema":{schema},"payload":{{"op":"u","after":{{"id":{id},"v":{value}}}}}}}"#) + "\n"
}

fn named(carrier: &str, name: &str) -> Value {
    json!({"type": carrier, "name": format!("io.debezium.{name}")})
}

fn decimal(precision: i32, scale: i32) -> Value {
    let parameters = json!({"scale": scale.to_string(), "connect.decimal.precision": precision.to_string()});
    json!({"type": "bytes", "name": "org.apache.kafka.connect.data.Decimal", "parameters": parameters})
}

fn column(copy: &Copy, table: &str) -> Vec<String> {
    let sql = format!("select v from {table} order by id");
    copy.run(&["query", "--format", "raw", &sql], "").succeeds().text().lines().map(str::to_owned).collect()
}

/// Each value is stored and read back, and then read back by an update that leaves it unsent. A NULL stays NULL.
fn round_trips(cases: Vec<(Value, Vec<(&str, &str)>)>) {
    on_each_engine(|copy| {
        for (index, (field, values)) in cases.iter().enumerate() {
            let sent = values.iter().map(|(sent, _)| *sent).chain(["null"]);
            let events: String = sent.enumerate().map(|(id, sent)| typed(id, field.clone(), sent)).collect();
            let unsent = (0..=values.len()).map(|id| typed(id, field.clone(), "\"__debezium_unavailable_value\""));
            let want: Vec<_> = values.iter().map(|(_, want)| *want).chain([""]).collect();
            for events in [events, unsent.collect()] {
                copy.load(&format!("--table t{index} --key id"), events).succeeds();
                assert_eq!(column(copy, &format!("t{index}")), want, "{field}");
            }
        }
    });
}

#[test]
fn dates_and_times_keep_every_digit_and_their_infinities() {
    round_trips(vec![
        (
            named("int32", "time.Date"),
            vec![("-719162", "0001-01-01"), ("-2147472692", "infinity"), ("-625821272", "-infinity")],
        ),
        (named("int32", "time.Time"), vec![("86400000", "24:00:00"), ("1", "00:00:00.001")]),
        (named("int64", "time.MicroTime"), vec![("1", "00:00:00.000001"), ("-3020399000000", "-838:59:59")]),
        (named("int64", "time.NanoTime"), vec![("86399999999999", "23:59:59.999999999")]),
        (named("int64", "time.Timestamp"), vec![("-1", "1969-12-31 23:59:59.999"), ("9223372036825200", "infinity")]),
        (
            named("int64", "time.NanoTimestamp"),
            vec![("-1", "1969-12-31 23:59:59.999999999"), ("-9223372036854775808", "-infinity")],
        ),
        (
            named("string", "time.IsoTimestamp"),
            vec![
                (r#""9999-01-01T00:00:00Z""#, "9999-01-01 00:00:00"),
                (r#""2000-01-01T00:00:00.000000001Z""#, "2000-01-01 00:00:00.000000001"),
            ],
        ),
        (
            named("string", "time.ZonedTimestamp"),
            vec![
                (r#""-4713-11-24T05:30:00+05:30""#, "-4713-11-24 00:00:00+00:00"),
                (r#""2024-01-01T00:00:00.0000001Z""#, "2024-01-01 00:00:00.0000001+00:00"),
            ],
        ),
        (named("string", "time.Interval"), vec![(r#""P1Y2M-3DT4H5M6.78S""#, "P1Y2M-3DT4H5M6.78S")]),
        (named("int64", "time.NanoDuration"), vec![("1000", "00:00:00.000001"), ("1", "00:00:00.000000001")]),
        (
            named("struct", "time.StructuredDate"),
            vec![
                (r#"{"year":2024,"month":2,"day":29}"#, "2024-02-29"),
                (r#"{"specialValue":"NEGATIVE_INFINITY"}"#, "-infinity"),
            ],
        ),
        (
            named("struct", "time.StructuredZonedTimestamp"),
            vec![(
                r#"{"year":2024,"month":1,"day":1,"hour":1,"picoseconds":5000000,"offsetSeconds":3600}"#,
                "2024-01-01 00:00:00.000005+00:00",
            )],
        ),
    ]);
}

#[test]
fn numbers_keep_every_digit() {
    round_trips(vec![
        (decimal(4, 2), vec![(r#""/2o=""#, "-1.50"), ("12.5", "12.50")]),
        (decimal(3, -2), vec![(r#""BQ==""#, "500")]),
        (
            decimal(38, 18),
            vec![
                (r#""SztMqFqGxHoJiiI//////w==""#, "99999999999999999999.999999999999999999"),
                (r#""/w==""#, "-0.000000000000000001"),
            ],
        ),
        (
            decimal(65, 0),
            vec![
                ("123456789012345678901234567890123456789012345", "123456789012345678901234567890123456789012345"),
                ("7", "7"),
            ],
        ),
        (
            named("struct", "data.VariableScaleDecimal"),
            vec![
                (r#"{"scale":3,"value":"MDk="}"#, "12.345"),
                (r#"{"scale":42,"value":"/w=="}"#, "-0.000000000000000000000000000000000000000001"),
            ],
        ),
        (json!({"type": "float"}), vec![("1.1", "1.1"), (r#""NaN""#, "NaN"), (r#""-Infinity""#, "-Infinity")]),
        (json!({"type": "double"}), vec![("4", "4.0"), ("4.9E-324", "5e-324")]),
    ]);
}

#[test]
fn other_and_nested_types_are_whole() {
    let list = |items: Value| json!({"type": "array", "items": items});
    let geometry = json!({"type": "struct", "name": "io.debezium.data.geometry.Geometry", "fields": [{"type": "bytes", "field": "wkb"}, {"type": "int32", "field": "srid"}]});
    let uuid = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11";
    round_trips(vec![
        (named("string", "data.Uuid"), vec![(&format!("{uuid:?}"), uuid)]),
        (named("string", "data.Json"), vec![(r#""{\"a\":  1.50}""#, r#"{"a":  1.50}"#), (r#""not json""#, "not json")]),
        (
            json!({"type": "bytes", "name": "io.debezium.data.Bits", "parameters": {"length": "10"}}),
            vec![(r#""AwI=""#, "1000000011"), (r#""""#, "0000000000")],
        ),
        (json!({"type": "string"}), vec![(r#""00123""#, "00123"), (r#""a\u0000b""#, "a\0b")]),
        (geometry, vec![(r#"{"wkb":"AQI=","srid":null}"#, r#"{"wkb":"0102","srid":null}"#)]),
        (list(json!({"type": "float"})), vec![(r#"[1.1,null,"NaN"]"#, r#"[1.1,null,"NaN"]"#), ("[]", "[]")]),
        (list(json!({"type": "boolean"})), vec![("[true,null]", "[true,null]")]),
        (list(named("int64", "time.MicroDuration")), vec![("[1000000,null]", r#"["00:00:01",null]"#)]),
        (list(named("int64", "time.NanoTime")), vec![("[1]", r#"["00:00:00.000000001"]"#)]),
        (list(decimal(4, 2)), vec![(r#"["AJY="]"#, "[1.50]")]),
        (
            json!({"type": "map", "keys": {"type": "int16"}, "values": {"type": "double"}}),
            vec![("[[1,0.5],[7,null]]", r#"{"1":0.5,"7":null}"#)],
        ),
        (
            json!({"type": "map", "keys": {"type": "string"}, "values": {"type": "string"}}),
            vec![(r#"{"a":"1"}"#, r#"{"a":"1"}"#)],
        ),
    ]);
}

#[test]
fn decimals_compare_and_add_as_numbers() {
    on_each_engine(|copy| {
        let variable = |(id, value)| typed(id, named("struct", "data.VariableScaleDecimal"), value);
        let values =
            [r#"{"scale":1,"value":"aQ=="}"#, r#"{"scale":0,"value":"CQ=="}"#, r#"{"scale":2,"value":"5w=="}"#];
        copy.shell(
            "cdc decode --table t --key id | cdc apply --batch-size 1",
            values.into_iter().enumerate().map(variable).collect::<String>(),
        )
        .succeeds();
        assert_eq!(copy.rows("select id from t where v > -1 order by v"), ["2", "1", "0"]);
        assert_eq!(copy.rows("select sum(v) from t"), ["19.25"]);
    });
}

#[test]
fn values_with_no_schema_widen_alike_in_any_batches_and_lose_no_digit() {
    let cases: [(&[&str], &[&str]); 6] = [
        (&["null", "1", "0.5", r#""NaN""#], &["", "1.0", "0.5", "NaN"]),
        (&["9007199254740993", "0.5"], &["9007199254740993", "0.5"]),
        (&["1", "18446744073709551615"], &["1", "18446744073709551615"]),
        (&["0.1", "0.10000000000000001", "1e400"], &["0.1", "0.10000000000000001", "1e400"]),
        (&["4", "1.50", "true", r#"{"a": [1]}"#, r#""x""#], &["4", "1.5", "true", r#"{"a":[1]}"#, "x"]),
        (&[r#""NaN""#, "2.5"], &["NaN", "2.5"]),
    ];
    on_each_engine(|copy| {
        for ((index, (sent, want)), size) in cases.iter().enumerate().flat_map(|case| [(case, 1), (case, 100)]) {
            let events: String = sent
                .iter()
                .enumerate()
                .map(|(id, v)| format!(r#"{{"op":"c","after":{{"id":{id},"v":{v}}}}}"#) + "\n")
                .collect();
            let (table, one_by_one) =
                (format!("t{index}_{size}"), events.lines().map(|line| line.to_owned()).collect());
            for part in if size == 1 { one_by_one } else { vec![events] } {
                copy.load(&format!("--table {table} --key id"), part).succeeds();
            }
            assert_eq!(column(copy, &table), *want);
        }
    });
}

#[test]
fn a_change_that_would_lose_stored_values_names_the_column() {
    on_each_engine(|copy| {
        copy.load("--table t --key id", typed(1, named("int32", "time.Date"), "1")).succeeds();
        copy.load("--table t", typed(2, json!({"type": "boolean"}), "true")).fails(&[
            "column \"v\"",
            "DATE",
            "BOOLEAN",
        ]);
        copy.load("--table t", r#"{"op":"c","after":{"id":2,"v":19000}}"#).fails(&["column \"v\"", "--schema"]);
        copy.load("--table t", typed(2, named("int64", "time.Timestamp"), "1")).ends(0, &["widened column \"v\""]);
        copy.load("--table t", typed(3, named("int32", "time.Date"), "2")).succeeds();
        assert_eq!(column(copy, "t"), ["1970-01-02 00:00:00", "1970-01-01 00:00:00.001", "1970-01-03 00:00:00"]);
    });
}

#[test]
fn declared_columns_are_read_by_debeziums_modes() {
    let copy = Copy::new("duckdb");
    let load = |ty: &str, flags: &str, connector: &str, v: &str| {
        let _ = std::fs::remove_file(copy.db());
        copy.write("s.sql", format!("\u{feff}-- a comment\r\nCREATE TABLE t (id INT PRIMARY KEY, v {ty});"));
        copy.load(
            &format!("--schema s.sql {flags}"),
            format!(r#"{{"op":"c","after":{{"id":1,"v":{v}}},"source":{{"connector":"{connector}"}}}}"#),
        )
    };
    for (ty, flags, connector, sent, want) in [
        ("DECIMAL(10,2)", "", "", r#""BOI=""#, "12.50"),
        ("DECIMAL(10,2)", "", "", r#""12.5""#, "12.50"),
        ("DECIMAL(10,2)", "--decimal-handling-mode string", "", r#""1234""#, "1234.00"),
        ("DECIMAL(10,2)", "--decimal-handling-mode precise", "", r#""1234""#, "-26588.24"),
        ("TIMESTAMP(3)", "", "", "1000", "1970-01-01 00:00:01"),
        ("TIMESTAMP", "", "", "1000", "1970-01-01 00:00:00.001"),
        ("TIMESTAMP", "--time-precision-mode connect", "", "1000", "1970-01-01 00:00:01"),
        ("TIME(0)", "", "postgresql", "1000", "00:00:01"),
        ("TIME(0)", "", "mysql", "1000", "00:00:00.001"),
        ("BYTEA", "--binary-handling-mode hex", "", r#""6869""#, "hi"),
        ("DATE[]", "", "", "[1]", r#"["1970-01-02"]"#),
    ] {
        load(ty, flags, connector, sent).succeeds();
        assert_eq!(column(&copy, "t"), [want], "{ty} {flags}");
    }
    load("DECIMAL(10,2)", "", "", r#""1234""#).fails(&["column \"v\"", "--decimal-handling-mode"]);
    load("DECIMAL(10,2)", "", "", "1.239").fails(&["stdin:1", "DECIMAL(10,2)"]);
    load("INTEGER", "", "", "1.5").fails(&["expected an integer"]);
    load("SMALLINT", "", "", "40000").fails(&["SMALLINT"]);
    load("TEXT NOT NULL", "", "", "null").fails(&["NOT NULL"]);
    load("INTGER", "", "", "1").fails(&["s.sql:2", "INTGER"]);
}
