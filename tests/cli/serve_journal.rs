//! `cdc serve` on DuckDB: what is acknowledged from the journal is never lost, and never fails later.

use serde_json::{Value, json};

use crate::support::{Copy, create, delete, event, eventually, update};

const KEYED: &[&str] = &["--key", "orders=id"];

fn order(id: u64) -> String {
    create("orders", id, json!({"id": id, "note": "note"}))
}

fn files(copy: &Copy) -> Vec<String> {
    std::fs::read_dir(copy.path("")).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

#[test]
fn the_journal_is_merged_unasked_and_a_clean_stop_leaves_one_file() {
    let copy = Copy::new("duckdb");
    let server = copy.serve(KEYED);
    (1..=3).for_each(|id| server.post(order(id)).applied(1));
    eventually("a merge", || server.get("/metrics").text().contains("copy.duckdb\"} 0\n# HELP cdc_queue"));
    server.post(order(4)).applied(1);
    server.stop();
    assert_eq!(files(&copy), ["copy.duckdb"]);
    assert_eq!(copy.rows("select count(*) from orders"), ["4"]);
}

#[test]
fn a_row_that_a_user_s_index_refuses_is_not_acknowledged() {
    let copy = Copy::new("duckdb");
    copy.load("--key id", order(1)).succeeds();
    copy.run(&["query", "--write", "create unique index once on orders (note)"], "").succeeds();
    let server = copy.serve(KEYED);
    server.post(create("orders", 2, json!({"id": 2, "note": "private"}))).applied(1);
    server.post(create("orders", 3, json!({"id": 3, "note": "private"}))).refused(400, "Constraint");
    assert!(!server.stop().contains("private"));
}

fn random_event(random: &mut fastrand::Rng, lsn: u64) -> String {
    let mut row = json!({"id": random.u8(..12), "n": random.i8(..), "note": format!("t{}", random.u8(..))});
    match random.u8(..40) {
        0 => row["n"] = json!(0.5),
        1 => row[format!("extra{}", random.u8(..2))] = json!(true),
        2 => return event("orders", lsn, "t", Value::Null, Value::Null),
        3..6 => return create("log", lsn, json!({"line": random.u8(..2)})),
        6..12 => return delete("orders", lsn, json!({"id": row["id"]})),
        12..20 => row["note"] = json!("__debezium_unavailable_value"),
        20..24 => return event("orders", lsn, "u", json!({"id": random.u8(..12)}), row),
        _ => {}
    }
    update("orders", lsn, row)
}

#[test]
fn requests_and_kills_leave_what_the_pipe_does() {
    for seed in 0..3 {
        let mut random = fastrand::Rng::with_seed(seed);
        let events: Vec<_> = (1..200).map(|lsn| random_event(&mut random, lsn)).collect();
        let (served, piped) = (Copy::new("duckdb"), Copy::new("duckdb"));
        piped.load("--key orders=id", events.concat()).succeeds();
        for life in events.chunks(70) {
            let server = served.serve(KEYED);
            life.chunks(seed as usize + 1).for_each(|request| drop(server.post(request.concat()).ok()));
        }
        for table in ["orders", "log"] {
            assert_eq!(served.table(table), piped.table(table), "seed {seed}");
        }
    }
}

#[cfg(feature = "failpoints")]
mod crashes {
    use super::*;
    use crate::serve_support::{Answer, JSON, Server};

    fn failing_at(copy: &Copy, failpoint: &str) -> Server {
        Server::start(copy.serve_command(KEYED).env("CDC_FAILPOINT", failpoint))
    }

    /// A database with one row, and a second in the journal of a server that has died.
    fn crashed() -> Copy {
        let copy = Copy::new("duckdb");
        let server = failing_at(&copy, "after-journal:1");
        server.post(order(1)).applied(1);
        assert!(server.try_send("POST /v1/cdc", &[JSON], order(2)).is_none());
        assert_eq!(server.ended().0, None);
        copy
    }

    #[test]
    fn every_command_sees_what_a_crash_left_in_the_journal() {
        for script in [
            "cdc query 'select count(*) from orders' | grep -x 2",
            "cdc status | grep ^orders,id,2,",
            "cdc query --write 'delete from orders where id = 2' && cdc query 'select count(*) from orders' | grep -x 1",
            "cdc decode | cdc apply && cdc query 'select count(*) from orders' | grep -x 1",
        ] {
            let copy = crashed();
            copy.shell(script, delete("orders", 3, json!({"id": 2}))).ends(0, &["merged 1 journalled event"]);
            assert_eq!(files(&copy), ["copy.duckdb"]);
        }
    }

    #[test]
    fn values_of_every_kind_come_back_from_the_journal() {
        let schema = "create table t (id bigint primary key, price numeric(12,2), huge numeric(50,2), day date, \
                      at timestamptz, uid uuid, data bytea, doc json, list int[], pair struct<a int, b text>, \
                      ratio real, note text)";
        let row = |id: u64, note: &str| {
            json!({"id": id, "price": "-12.50", "huge": "123456789012345678901234567890123456789012.25", "day": -1,
                   "at": "2026-01-01T00:00:00.000001Z", "uid": "cfcd2084-95d5-45ef-a6e7-dff9f98764da", "data": "AP8=",
                   "doc": "{\"a\": 1.0}", "list": [1, null], "pair": {"a": null, "b": ""}, "ratio": "NaN",
                   "note": note, "never": null})
        };
        let first = create("t", 1, row(1, "日本語"));
        let second =
            event("t", 2, "u", row(1, ""), row(2, "__debezium_unavailable_value")) + &create("t", 3, json!({"id": 3}));
        let (served, piped) = (Copy::new("duckdb"), Copy::new("duckdb"));
        [&served, &piped].iter().for_each(|copy| copy.write("t.sql", schema));
        piped.load("--schema t.sql --decimal-handling-mode string", first.clone() + &second).succeeds();
        let mut command = served.serve_command(&["--schema", "t.sql", "--decimal-handling-mode", "string"]);
        let server = Server::start(command.env("CDC_FAILPOINT", "after-journal:1"));
        server.post(first).applied(1);
        assert!(server.try_send("POST /v1/cdc", &[JSON], second).is_none());
        server.ended();
        assert_eq!(served.json("from t order by id"), piped.json("from t order by id"));
        assert_eq!(served.rows("select id from t order by id"), ["2", "3"]);
    }

    #[test]
    fn a_journal_is_not_merged_into_another_database() {
        let copy = crashed();
        copy.shell("rm -f copy.duckdb copy.duckdb.wal", "").succeeds();
        copy.load("", order(5)).fails(&["copy.duckdb.journal", "delete it"]);
    }

    #[test]
    fn a_crash_at_any_step_loses_nothing_that_was_acknowledged_and_doubles_nothing() {
        let line = |n: u64| create("log", 4, json!({"line": "same"})).replacen('{', &format!("{{\"ts_ns\":{n},"), 1);
        let requests = [order(1), order(2), order(3), line(1), line(2), line(3), order(5), order(6), order(7)];
        for failpoint in [
            "before-journal:2",
            "after-journal:2",
            "before-merge:1",
            "after-merge:1",
            "before-commit:4",
            "after-commit:4",
            "before-answer:3",
            "before-answer:5",
        ] {
            let copy = Copy::new("duckdb");
            let server = failing_at(&copy, failpoint);
            let is_answered = |request: &&String| {
                let mut stream = std::net::TcpStream::connect(("127.0.0.1", server.port));
                let head = format!("POST /v1/cdc HTTP/1.1\r\nContent-Length: {}\r\n\r\n{request}", request.len());
                let sent =
                    stream.as_mut().is_ok_and(|stream| std::io::Write::write_all(stream, head.as_bytes()).is_ok());
                sent && Answer::read(&stream.unwrap()).map(Answer::ok).is_some()
            };
            let answered = requests.iter().take_while(is_answered).count();
            assert_eq!(server.ended().0, None, "{failpoint}");
            let server = copy.serve(KEYED);
            requests[answered..].iter().for_each(|request| drop(server.post(request).ok()));
            assert_eq!(server.rows("select (select sum(id) from orders), count(*) from log"), ["24,3"], "{failpoint}");
        }
    }

    #[test]
    fn a_merge_that_fails_is_tried_again_and_a_journal_that_fails_answers_503() {
        let copy = Copy::new("duckdb");
        let server = failing_at(&copy, "before-merge:1:error");
        server.post(order(1)).applied(1);
        server.post(order(2)).applied(1);
        eventually("the failure", || server.log().contains("cannot merge the journal"));
        assert_eq!(server.rows("select count(*) from orders"), ["2"]);
        server.get("/v1/ready").ok();
        server.stop();

        let server = failing_at(&copy, "before-journal:1:error");
        server.post(order(3)).applied(1);
        server.post(order(4)).refused(503, "failure point");
        server.post(order(5)).applied(1);
        assert_eq!(server.rows("select sum(id) from orders"), ["11"]);
    }
}
