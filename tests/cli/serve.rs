//! `cdc serve`: posting events, SQL, and what the server says of itself.

use std::io::Write;
use std::net::Shutdown;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::serve_support::{Answer, JSON, Server};
use crate::support::{Copy, create, delete, event, eventually, on_each_engine, update};

const KEYED: &[&str] = &["--key", "*=id"];
const JAVA: [&str; 3] = [JSON, "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c"];

fn order(id: u64) -> String {
    create("orders", id, json!({"id": id, "note": format!("n{id}")}))
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packed.write_all(bytes).unwrap();
    packed.finish().unwrap()
}

#[test]
fn a_body_is_one_event_an_array_or_lines_and_may_be_compressed() {
    on_each_engine(|copy| {
        let server = copy.serve(KEYED);
        assert_eq!(server.post_to("orders", order(1)).ok().json(), json!({"applied": 1, "dataset": "orders"}));
        server.post_to("orders", format!("[{},{}]", order(2), order(3))).applied(2);
        let lines =
            order(4) + &update("orders", 5, json!({"id": 1, "note": "new"})) + &delete("orders", 6, json!({"id": 2}));
        server
            .send("POST /v1/datasets/orders/cdc", &["Content-Type: Application/X-NDJSON; charset=utf-8"], lines)
            .applied(3);
        server.send("POST /v1/cdc", &[JSON, "Content-Encoding: gzip"], gzip(order(7).as_bytes())).applied(1);
        let rows = ["1,new", "3,n3", "4,n4", "7,n7"];
        assert_eq!(server.rows("select * from orders order by id"), rows);
        assert_eq!(copy.table("orders"), rows);
        server.stop();
        assert_eq!(copy.table("orders"), rows);
    });
}

#[test]
fn events_are_routed_by_their_source_and_those_that_are_not_rows_pass() {
    on_each_engine(|copy| {
        let server = copy.serve(KEYED);
        let both = order(1) + &create("people", 2, json!({"id": 1, "name": "Ada"}));
        assert_eq!(server.post(both).ok().json(), json!({"applied": 2, "dataset": "orders,people"}));
        let marker =
            json!({"status": "BEGIN", "id": "571:1", "event_count": null, "data_collections": null, "ts_ms": 1});
        let message =
            json!({"op": "m", "source": {"connector": "postgresql"}, "message": {"prefix": "p", "content": ""}});
        for other in [json!({"ts_ms": 1}), marker, message, Value::Null] {
            server.post(other.to_string()).applied(0);
        }
        assert_eq!(copy.tables(), ["orders", "people"]);
    });
}

#[test]
fn a_bad_request_is_refused_whole_and_leaves_no_trace() {
    on_each_engine(|copy| {
        let server = copy.serve(&["--key", "orders=id", "--max-request-size", "64KiB"]);
        server.post(order(1)).applied(1);
        server.post(order(2) + "{\"op\": ").refused(400, "body:2");
        server.post(order(2) + &create("orders", 3, json!({"id": null, "extra": "private"}))).refused(400, "NULL");
        server.post(order(2) + &update("log", 3, json!({"line": "private"}))).refused(400, "no key");
        for empty in ["", " \n", "[ ]"] {
            server.post(empty).refused(400, "no event");
        }
        server.send("POST /v1/cdc", &["Content-Type: text/xml"], order(2)).refused(400, "Content-Type");
        server.send("POST /v1/cdc", &[JSON, "Content-Encoding: gzip"], order(2)).refused(400, "decompressed");
        server.post(order(2).repeat(1000)).refused(413, "--max-request-size");
        let packed = gzip(order(2).repeat(1000).as_bytes());
        server.send("POST /v1/cdc", &[JSON, "Content-Encoding: gzip"], packed).refused(413, "64.00 KiB");
        Answer::read(&server.begin("POST /v1/cdc", &[JSON], 1 << 40)).unwrap().refused(413, "limit");
        server.post_to("oders", order(2)).refused(404, "oders");
        server.get("/v1/cdc").refused(405, "POST");
        server.get("/v2").refused(404, "/v1/cdc");
        server.post(order(3)).applied(1);
        assert_eq!(server.rows("select * from orders order by id"), ["1,n1", "3,n3"]);
        assert_eq!(copy.tables(), ["orders"]);
        assert!(!server.stop().contains("private"));
    });
}

#[test]
fn a_dataset_refuses_a_second_source_table_even_after_a_restart() {
    on_each_engine(|copy| {
        let other = create("people", 2, json!({"id": 2, "note": "x"}));
        let server = copy.serve(KEYED);
        server.post_to("sales", other.clone() + &order(1)).refused(400, "second table");
        server.post_to("sales", order(1)).applied(1);
        server.post_to("sales", &other).refused(400, "second table");
        server.stop();
        let server = copy.serve(KEYED);
        server.post_to("sales", &other).refused(400, "second table");
        server.post_to("sales", order(3)).applied(1);
        assert_eq!(copy.table("sales"), ["1,n1", "3,n3"]);
    });
}

#[test]
fn a_bad_request_never_fails_those_that_share_its_commit() {
    on_each_engine(|copy| {
        let server = &copy.serve(&["--key", "orders=id", "--batch-time", "20ms"]);
        std::thread::scope(|scope| {
            for sender in 0..8 {
                scope.spawn(move || {
                    for id in sender * 100..sender * 100 + 10 {
                        match sender % 2 {
                            0 => server.post(order(id)).applied(1),
                            _ => server.post(order(id) + &update("log", id, json!({"a": 1}))).refused(400, "no key"),
                        }
                    }
                });
            }
        });
        assert_eq!(server.rows("select count(*), count(*) filter (where id % 200 < 100) from orders"), ["40,40"]);
    });
}

#[test]
fn java_s_offer_to_upgrade_is_passed_over_and_the_answer_says_close() {
    let copy = Copy::new("duckdb");
    let server = copy.serve(KEYED);
    let answer = server.send("POST /v1/cdc", &JAVA, order(1)).ok();
    assert!(answer.head.contains("Connection: close"), "{}", answer.head);
    let chunked = |body: String| format!("{:x}\r\n{body}\r\n0\r\n\r\n", body.len());
    server.send("POST /v1/cdc", &[&JAVA[..], &["Transfer-Encoding: chunked"]].concat(), chunked(order(2))).applied(1);
    server.send("POST /v1/cdc", &[JSON, "Transfer-Encoding: chunked"], chunked(order(3))).applied(1);
    assert_eq!(server.rows("select count(*) from orders"), ["3"]);
}

#[test]
fn a_cut_off_body_is_not_applied_and_stalled_senders_block_nobody() {
    let copy = Copy::new("duckdb");
    let (server, body) = (copy.serve(KEYED), (10..30).map(order).collect::<String>());
    let half_sent = |headers: &[&str]| {
        let mut stream = server.begin("POST /v1/cdc", headers, body.len() * 2);
        stream.write_all(body.as_bytes()).unwrap();
        stream
    };
    let stalled: Vec<_> = (0..40).map(|n| half_sent(&JAVA[..1 + n % 2 * 2])).collect();
    server.post(order(1)).applied(1);
    for stream in stalled {
        stream.shutdown(Shutdown::Write).unwrap();
        Answer::read(&stream).unwrap().refused(400, "cut off");
    }
    assert_eq!(server.rows("select id from orders"), ["1"]);
}

#[test]
fn sigterm_lets_a_request_that_has_begun_finish() {
    on_each_engine(|copy| {
        let (server, body) = (copy.serve(KEYED), order(1));
        let mut stream = server.begin("POST /v1/cdc", &[JSON, "Expect: 100-continue"], body.len());
        let mut interim = Vec::new();
        while !interim.ends_with(b"\r\n\r\n") {
            interim.push(0);
            std::io::Read::read_exact(&mut stream, interim.last_chunk_mut::<1>().unwrap()).unwrap();
        }
        server.signal(Signal::TERM);
        eventually("the stop", || server.get("/v1/ready").status == 503);
        server.post(order(2)).refused(503, "stopping");
        stream.write_all(body.as_bytes()).unwrap();
        Answer::read(&stream).unwrap().applied(1);
        assert_eq!(server.ended().0, Some(0));
        assert_eq!(copy.table("orders"), ["1,n1"]);
    });
}

#[test]
fn a_full_queue_answers_503_and_a_long_wait_504() {
    let copy = Copy::new("sqlite");
    let mut command = copy.serve_command(KEYED);
    let server =
        &Server::start(command.env("SPICE_CDC_PREFETCH_BUFFER", "1").env("SPICE_CDC_COMMIT_TIMEOUT_MS", "400"));
    eventually("the first commit", || server.post(order(1)).status == 200);
    let other_program = rusqlite::Connection::open(copy.db()).unwrap();
    other_program.execute_batch("BEGIN IMMEDIATE").unwrap();
    server.post(order(2)).refused(504, "send the request again");
    eventually("a request to be turned away while another waits", || {
        let mut statuses = std::thread::scope(|scope| {
            [3, 4].map(|id| scope.spawn(move || server.post(order(id)).status)).map(|sender| sender.join().unwrap())
        });
        statuses.sort_unstable();
        statuses == [503, 504]
    });
    other_program.execute_batch("ROLLBACK").unwrap();
    eventually("the retry", || server.post(order(2)).status == 200);
    assert_eq!(server.rows("select id from orders where id < 3 order by id"), ["1", "2"]);
}

#[test]
fn a_key_from_a_schema_change_event_outlives_the_server() {
    on_each_engine(|copy| {
        let table = json!({"type": "CREATE", "id": "\"shop\".\"orders\"", "table": {"primaryKeyColumnNames": ["id"]}});
        let source = json!({"connector": "mysql", "db": "shop", "table": "orders"});
        let ddl = json!({"source": source, "databaseName": "shop", "ddl": "CREATE TABLE", "tableChanges": [table]});
        let server = copy.serve(&[]);
        server.post(format!("{ddl}\n{}", update("log", 1, json!({"a": 1})))).refused(400, "no key");
        server.post(ddl.to_string()).applied(0);
        drop(server);
        copy.serve(&[]).post(order(1) + &update("orders", 2, json!({"id": 1, "note": "new"}))).applied(2);
        assert_eq!(copy.table("orders"), ["1,new"]);
    });
}

#[test]
fn a_keyless_table_keeps_equal_rows_and_knows_a_redelivery() {
    on_each_engine(|copy| {
        let line = |lsn| event("log", lsn, "c", Value::Null, json!({"line": "same"}));
        let server = copy.serve(&["--key", "orders=id"]);
        let from = |run: &str, body: String| {
            let sender = format!("X-DEBEZIUM-__DEBEZIUM.CONTEXT.RUNID: {run}");
            server.send("POST /v1/cdc", &[JSON, &sender], body)
        };
        from("a", line(1)).applied(1);
        // Neither a refused request nor another URL's events break the run.
        from("a", update("log", 9, json!({"line": "bad"}))).refused(400, "no key");
        server.post_to("orders", order(5) + &order(6) + &order(7)).applied(3);
        from("a", line(1)).applied(1);
        assert_eq!(copy.table("log").len(), 2);
        // The sender starts again, from that same position.
        for lsn in [1, 1, 2] {
            from("b", line(lsn)).ok();
        }
        assert_eq!(copy.table("log").len(), 3);
    });
}

const AVRO_SCHEMA: &str = r#"{"type":"record","name":"Envelope","fields":[{"name":"before","type":["null",{"type":"record","name":"Value","fields":[{"name":"id","type":"long"}]}]},{"name":"after","type":["null","Value"]},{"name":"op","type":"string"}]}"#;

/// A create of the row with this id, which is under 64.
fn datum(id: u8) -> Vec<u8> {
    vec![0, 2, id * 2, 2, b'c']
}

/// A registry that answers one request.
fn registry() -> String {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let (mut stream, body) = (listener.accept().unwrap().0, json!({"schema": AVRO_SCHEMA}).to_string());
        let lines = std::io::BufRead::lines(std::io::BufReader::new(&stream));
        assert!(lines.map(Result::unwrap).take_while(|line| !line.is_empty()).count() > 0);
        write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
    });
    url
}

#[test]
fn avro_comes_raw_or_in_confluent_frames() {
    let copy = Copy::new("duckdb");
    let dataset = |name: &str, params: String| {
        format!("- {{from: 'cdc:{name}', name: {name}, params: {{{params}}}, acceleration: {{primary_key: id}}}}\n")
    };
    let datasets = dataset("raw", format!("cdc_avro_schema: '{AVRO_SCHEMA}'"))
        + &dataset("framed", format!("cdc_schema_registry_url: '{}'", registry()))
        + &dataset("plain", String::new());
    copy.write("spicepod.yaml", format!("datasets:\n{datasets}"));
    let server = copy.serve(&["--config", "spicepod.yaml"]);
    let post = |name: &str, headers: &[&str], body: Vec<u8>| {
        server.send(&format!("POST /v1/datasets/{name}/cdc"), headers, body)
    };
    let (avro, header) = ("Content-Type: application/avro", format!("X-Avro-Schema: {AVRO_SCHEMA}"));
    post("raw", &[avro], datum(1)).applied(1);
    post("raw", &["Content-Type: application/vnd.debezium+avro"], datum(2)).applied(1);
    post("raw", &[avro, &header.replace("\"id\"", "\"other\"")], datum(3)).refused(400, "lacks the key");
    post("raw", &[avro], [datum(4), vec![0, 2]].concat()).refused(400, "event 2");
    post("framed", &["Content-Type: application/octet-stream"], [vec![0, 0, 0, 0, 7], datum(5)].concat()).applied(1);
    post("plain", &[avro], datum(6)).refused(400, "no schema");
    post("plain", &[avro, &header], datum(6)).applied(1);
    assert_eq!(server.rows("from raw union all from framed union all from plain order by id"), ["1", "2", "5", "6"]);
}

#[test]
fn sql_answers_in_each_format_and_takes_parameters() {
    on_each_engine(|copy| {
        let server = copy.serve(KEYED);
        server.post(order(1) + &order(2)).applied(2);
        let ask = |accept: &str| {
            server.send("POST /v1/sql", &[&format!("Accept: {accept}")], "select * from orders where id = 1").ok()
        };
        let rows = json!([{"id": 1, "note": "n1"}]);
        assert_eq!(ask("*/*").json(), rows);
        assert_eq!(ask("text/csv").text(), "id,note\n1,n1\n");
        assert!(ask("text/html, text/plain;q=0.9").text().contains(" 1 | n1"));
        let described = ask("application/vnd.spiceai.sql.v1+json").json();
        assert_eq!((&described["row_count"], &described["data"]), (&json!(1), &rows));
        assert_eq!(described["schema"]["fields"][0], json!({"name": "id", "data_type": "Int64", "nullable": true}));
        let arrow = ask("application/vnd.apache.arrow.stream").body;
        let batches = arrow_ipc::reader::StreamReader::try_new(&arrow[..], None).unwrap();
        assert_eq!(batches.map(|batch| batch.unwrap().num_rows()).sum::<usize>(), 1);

        let with = |sql: &str, parameters: Value| {
            server.send("POST /v1/sql", &[JSON], json!({"sql": sql, "parameters": parameters}).to_string())
        };
        assert_eq!(with("select * from orders where id = $1 and note = $2", json!([1, "n1"])).ok().json(), rows);
        let named = with("select ':id' as é,\n :id as b from orders where id=:id", json!({"id": 2}));
        assert_eq!(named.ok().json(), json!([{"é": ":id", "b": 2}]));
        assert_eq!(with("select * from orders where note = $1", json!(["' or 1=1 --"])).ok().json(), json!([]));
        with("select $1", json!([])).refused(400, "no value");
        with("select nothing", Value::Null).refused(400, "nothing");
    });
}

#[test]
fn sql_can_neither_write_nor_reach_a_file_and_is_limited() {
    on_each_engine(|copy| {
        copy.write("private.csv", "a\n1\n");
        let server = copy.serve(&["--key", "*=id", "--query-timeout", "2s", "--max-request-size", "64KiB"]);
        server.post(order(1)).applied(1);
        for sql in [
            "delete from orders",
            "select 1; drop table orders",
            "copy orders to 'out.csv'",
            "vacuum into 'out.csv'",
            "attach 'out.csv' as other",
            "select * from 'private.csv'",
            "select * from read_text('private.csv')",
        ] {
            server.send("POST /v1/sql", &[], sql).refused(400, "");
        }
        assert!(!copy.path("out.csv").exists());
        let counting = |step: &str| format!("with recursive n(i) as (select 1 union all select i + 1 from n {step})");
        let large = counting("where i < 200") + " select printf('%1000d', i) from n";
        server.send("POST /v1/sql", &[], large).refused(413, "the result");
        std::thread::scope(|scope| {
            scope.spawn(|| {
                server.send("POST /v1/sql", &[], counting("") + " select max(i) from n").refused(504, "time limit")
            });
            server.post(order(2)).applied(1);
        });
        assert_eq!(server.rows("select count(*) from orders"), ["2"]);
    });
}

#[test]
fn the_server_tells_its_health_datasets_and_metrics() {
    let copy = Copy::new("duckdb");
    let server = copy.serve(KEYED);
    assert_eq!((server.get("/health").ok().text(), server.get("/v1/ready").ok().text()), ("ok\n", "ready"));
    let body = order(1) + &order(2);
    server.post(&body).applied(2);
    server.post(create("a\"b", 3, json!({"id": 1}))).applied(1);
    server.post_to("orders", "{").refused(400, "");
    let listed = server.get("/v1/datasets?status=true").ok().json();
    assert_eq!((&listed[1]["name"], &listed[1]["status"]), (&json!("orders"), &json!("Ready")));
    assert!(server.get("/v1/datasets?format=csv").ok().text().ends_with("\ncdc:orders,orders,false,true\n"));
    let metrics = server.get("/metrics").ok();
    for line in [
        "cdc_events_total{dataset=\"orders\"} 2\n",
        "cdc_events_total{dataset=\"a\\\"b\"} 1\n",
        &format!("cdc_bytes_total{{dataset=\"orders\"}} {}\n", body.len()),
        "cdc_errors_total{dataset=\"orders\",status=\"400\"} 1\n",
        "cdc_commit_seconds_bucket{dataset=\"orders\",le=\"+Inf\"} 1\n",
        "dataset_acceleration_cdc_applied_commit_unix_time_ms{dataset=\"orders\"} 1700000000002\n",
        "dataset_acceleration_cdc_replication_lag_ms{dataset=\"orders\"} ",
    ] {
        assert!(metrics.text().contains(line), "{line} is not in {}", metrics.text());
    }
}
