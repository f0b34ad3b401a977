//! A pipe that is still running: what others can do meanwhile, and how it ends.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, ChildStdin};

use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

struct Pipe {
    decode: Child,
    apply: Child,
    events: ChildStdin,
}

impl Pipe {
    fn start(copy: &Copy, apply_args: &[&str]) -> Pipe {
        let mut decode = copy.command(&["decode", "--key", "id"]).spawn().unwrap();
        let apply =
            copy.command(&[&["apply"], apply_args].concat()).stdin(decode.stdout.take().unwrap()).spawn().unwrap();
        Pipe { events: decode.stdin.take().unwrap(), decode, apply }
    }

    fn send(&mut self, id: u64) {
        self.events.write_all(create("t", id, json!({"id": id})).as_bytes()).unwrap();
    }

    /// Ends the input, and returns how `apply` ended.
    fn end(self) -> Outcome {
        drop(self.events);
        finish(self.decode, b"");
        finish(self.apply, b"")
    }
}

fn wait_for_rows(copy: &Copy, db_args: &[&str], rows: usize) {
    let query = [&["query", "select count(*) as n from t"], db_args].concat();
    eventually("the rows", || copy.run(&query, "").text() == format!("n\n{rows}\n"));
}

#[test]
fn rows_show_while_input_still_comes_and_a_second_writer_is_told() {
    on_each_engine(|copy| {
        let mut pipe = Pipe::start(copy, &[]);
        for id in 1..=2 {
            pipe.send(id);
            wait_for_rows(copy, &[], id as usize);
        }
        assert!(copy.run(&["status"], "").succeeds().text().contains("t,id,2,"));
        copy.load("", create("t", 9, json!({"id": 9}))).fails(&["already writing", &pipe.apply.id().to_string()]);
        copy.run(&["query", "--write", "delete from t"], "").fails(&["already writing"]);
        pipe.end().succeeds();
        assert_eq!(std::fs::read_dir(copy.path("")).unwrap().count(), 1);
    });
}

#[test]
fn a_query_beside_the_writer_can_only_read_its_tables() {
    on_each_engine(|copy| {
        let mut pipe = Pipe::start(copy, &[]);
        pipe.send(1);
        wait_for_rows(copy, &[], 1);
        let db = copy.db().display().to_string();
        for sql in [
            "delete from t".to_owned(),
            "commit; delete from t".to_owned(),
            "with d as (delete from t returning id) select * from d".to_owned(),
            "copy t to 'leak.csv'".to_owned(),
            "vacuum into 'leak.csv'".to_owned(),
            format!("select * from read_blob('{db}')"),
            format!("select * from '{db}'"),
            "select * from checkpoint()".to_owned(),
        ] {
            copy.run(&["query", &sql], "").fails(&[]);
        }
        assert!(!copy.path("leak.csv").exists());
        assert_eq!(copy.rows("select count(*) from t, json_each('[1, 2]')"), ["2"]);
        if copy.engine == "duckdb" {
            assert_eq!(copy.path("copy.duckdb.sock").metadata().unwrap().permissions().mode() & 0o777, 0o600);
            assert_eq!(copy.rows("select '2024-01-01 23:00:00-02'::timestamptz::date"), ["2024-01-02"]);
        }
        pipe.send(2);
        pipe.end().succeeds();
        assert_eq!(copy.table("t"), ["1", "2"]);
    });
}

#[test]
fn a_signal_commits_what_has_been_read_and_exits_cleanly() {
    for stop in [Signal::INT, Signal::TERM] {
        on_each_engine(|copy| {
            let mut decode = copy.command(&["decode", "--key", "id"]).spawn().unwrap();
            let mut events = decode.stdin.take().unwrap();
            events.write_all((create("t", 1, json!({"id": 1})) + "{\"op\":\"c\",\"af").as_bytes()).unwrap();
            eventually("output", || rustix::io::ioctl_fionread(decode.stdout.as_ref().unwrap()).unwrap() > 0);
            signal(&decode, stop);
            let stream = finish(decode, b"").succeeds().stdout;

            // The stream stays open, and the commit is an hour away.
            let mut apply = copy.command(&["apply", "--batch-time", "1h"]).spawn().unwrap();
            let mut input = apply.stdin.take().unwrap();
            input.write_all(&stream[..stream.len() - 8]).unwrap();
            eventually("the database", || copy.db().exists() && rustix::io::ioctl_fionread(&input).unwrap() == 0);
            signal(&apply, stop);
            finish(apply, b"").ends(0, &["applied 1 event"]);
            assert_eq!(copy.table("t"), ["1"]);
        });
    }
}

#[test]
fn a_killed_producer_fails_the_pipe() {
    let copy = Copy::new("sqlite");
    let mut pipe = Pipe::start(&copy, &[]);
    pipe.send(1);
    wait_for_rows(&copy, &[], 1);
    pipe.decode.kill().unwrap();
    pipe.end().fails(&["cut off"]);
}

#[test]
fn a_stale_socket_and_a_path_too_long_for_one_stop_nothing() {
    let copy = Copy::new("duckdb");
    std::fs::create_dir(copy.path(&"deep".repeat(50))).unwrap();
    let db = format!("{}/{}.duckdb", "deep".repeat(50), "long".repeat(30));
    for id in 1..=2 {
        let mut pipe = Pipe::start(&copy, &["--db", &db]);
        pipe.send(id);
        wait_for_rows(&copy, &["--db", &db], id as usize);
        pipe.apply.kill().unwrap();
        pipe.end();
        wait_for_rows(&copy, &["--db", &db], id as usize);
    }
}

#[test]
fn a_database_that_is_deleted_meanwhile_is_an_error() {
    on_each_engine(|copy| {
        let mut pipe = Pipe::start(copy, &[]);
        pipe.send(1);
        wait_for_rows(copy, &[], 1);
        std::fs::remove_file(copy.db()).unwrap();
        pipe.send(2);
        pipe.end().fails(&["deleted or replaced"]);
    });
}
