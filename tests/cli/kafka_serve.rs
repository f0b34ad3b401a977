//! Kafka under `cdc serve`, from Spicepods and from Feldera's configs, and a consumer's metrics.

use serde_json::{Value, json};

use crate::kafka_support::*;
use crate::serve_support::Server;
use crate::support::*;

fn dataset(kafka: &Kafka, engine: &str, from: &str, name: &str, params: &str) -> String {
    let (brokers, mode) = (&kafka.brokers, if from.starts_with("kafka:") { "append" } else { "changes" });
    format!(
        "  - from: {from}
    name: {name}
    params: {{kafka_bootstrap_servers: '{brokers}', kafka_security_protocol: PLAINTEXT, {params}}}
    acceleration: {{enabled: true, engine: {engine}, mode: file, refresh_mode: {mode}}}
"
    )
}

fn serve(copy: &Copy, kafka: &Kafka, config: &str, flags: &[&str]) -> Server {
    kafka.flush();
    copy.write("config.yaml", config);
    copy.serve(&[&["--config", "config.yaml"], flags].concat())
}

fn await_ready(server: &Server) {
    eventually("the datasets to catch up", || server.get("/v1/ready").status == 200);
}

fn await_status(server: &Server, name: &str, status: &str) -> String {
    let mut found = Value::Null;
    eventually(&format!("{name} to be {status}"), || {
        let all = server.get("/v1/datasets?status=true").json();
        found = all.as_array().unwrap().iter().find(|dataset| dataset["name"] == name).unwrap().clone();
        found["status"] == status
    });
    found.to_string()
}

#[test]
fn a_spicepod_reads_change_events_and_plain_rows_exactly_once() {
    on_each_engine(|copy| {
        let kafka = Kafka::new(&[("shop.public.t", 2), ("log", 1)]);
        let changes = "debezium_transport: kafka, debezium_message_format: json, schema_evolution: true, \
                       batch_max_size: 1, batch_max_duration: 10ms, kafka_consumer_group_id: mine";
        let config = format!(
            "datasets:\n{}{}",
            dataset(&kafka, copy.engine, "debezium:shop.public.t", "things", changes),
            dataset(&kafka, copy.engine, "kafka:log", "lines", "flatten_json: true, schema_infer_max_records: 5"),
        );
        for round in 1..=2 {
            kafka.upsert("shop.public.t", 0, 0, &format!("round {round}"));
            kafka.upsert("shop.public.t", 1, round, "new");
            kafka.send("log", 0, "", r#"{"op": "x", "at": {"city": "Oslo", "geo": {"n": 12345678901234567}}}"#);
            let server = serve(copy, &kafka, &config, &[]);
            await_ready(&server);
            assert_eq!(server.rows("select v from things where id = 0"), [format!("round {round}")]);
            let lines = server.rows(r#"select op, "at.city", "at.geo.n" from lines"#);
            assert_eq!(lines, vec!["x,Oslo,12345678901234567"; round as usize]);
            let (metrics, labels) = (server.get("/metrics"), r#"{dataset="things",topic="shop.public.t"}"#);
            assert!(
                metrics.text().contains(&format!("dataset_debezium_records_consumed_total{labels} {}\n", 2 * round))
            );
            assert!(metrics.text().contains(&format!("dataset_debezium_records_lag{labels} 0\n")));
            assert!(metrics.text().contains("dataset_kafka_bytes_consumed_total"));
            server.stop();
        }
        assert_eq!(kafka.committed("mine", "shop.public.t", 1), Some(2));

        let server = serve(copy, &kafka, &config.replace("mine", "other").replace("kafka:log", "kafka:else"), &[]);
        assert!(await_status(&server, "things", "Error").contains("consumer group"));
        assert!(await_status(&server, "lines", "Error").contains("holds the events of topic log"));
    });
}

#[test]
fn a_failing_dataset_stops_no_other_and_a_late_topic_is_picked_up() {
    let (copy, kafka) = (&Copy::new("duckdb"), Kafka::new(&[("good", 1), ("bad", 1)]));
    kafka.send("bad", 0, &key(1), "not json");
    let datasets = ["good", "bad", "late"].map(|name| dataset(&kafka, "duckdb", &format!("debezium:{name}"), name, ""));
    let server = serve(copy, &kafka, &format!("datasets:\n{}", datasets.concat()), &[]);
    assert!(await_status(&server, "bad", "Error").contains("topic bad, partition 0, offset 0"));
    assert!(await_status(&server, "late", "Error").contains("no topic late"));

    kafka.mock.create_topic("late", 1, 1).unwrap();
    ["good", "late"].into_iter().for_each(|topic| kafka.upsert(topic, 0, 1, "a"));
    kafka.flush();
    let count = "select count(*) from sqlite_master where name in ('good', 'late')";
    eventually("both tables", || server.rows(count) == ["2"]);
    await_status(&server, "late", "Ready");
    server.stop();
}

#[test]
fn spices_secured_example_is_valid_and_mistakes_name_their_line() {
    let copy = &Copy::new("duckdb");
    let example = "datasets:
  - from: debezium:my_kafka_topic_with_debezium_changes
    name: orders
    params:
      kafka_bootstrap_servers: broker1:9092,broker2:9092,broker3:9092
      kafka_security_protocol: sasl_ssl
      kafka_sasl_mechanism: SCRAM-SHA-512
      kafka_sasl_username: kafka_user
      kafka_sasl_password: ${secrets:kafka_sasl_password}
      kafka_ssl_ca_location: ./certs/kafka_ca_cert.pem
    acceleration:
      enabled: true
      engine: duckdb
      mode: file
      refresh_mode: changes
";
    copy.write(".env", "KAFKA_SASL_PASSWORD=hunter2");
    let check = |config: &str| {
        copy.write("pod.yaml", config);
        copy.run(&["serve", "--check", "--config", "pod.yaml"], "")
    };
    check(example).succeeds();
    check(&example.replace("mechanism", "mechanisn")).fails(&["pod.yaml:7", "did you mean kafka_sasl_mechanism?"]);
    check(&example.replace("mode: changes", "mode: append")).fails(&["pod.yaml:15"]);
    check(&example.replace("kafka_sasl_username: kafka_user", "")).fails(&["needs a user name and a password"]);
    let twice = format!("{example}{}", example.replace("datasets:\n", "").replace("orders", "again"));
    check(&twice).fails(&["may read the same topic"]);
}

const ORDERS: &str = "CREATE TABLE orders (order_id INTEGER NOT NULL PRIMARY KEY, amount DECIMAL(10, 2) NOT NULL, \
                      created_at TIMESTAMP)";

fn send_orders(kafka: &Kafka) {
    let row = |id, amount| json!({"order_id": id, "amount": amount, "created_at": 1_678_901_234_567_i64, "extra": 1});
    for (before, after, op) in
        [(Value::Null, row(1, "10.50"), "r"), (Value::Null, row(2, "1234"), "c"), (row(1, "10.50"), Value::Null, "d")]
    {
        kafka.send("dbserver1.public.orders", 0, "", &json!({"before": before, "after": after, "op": op}).to_string());
    }
}

#[test]
fn felderas_inputs_fill_the_tables_of_the_schema() {
    on_each_engine(|copy| {
        let kafka = Kafka::new(&[("dbserver1.public.orders", 1)]);
        send_orders(&kafka);
        copy.write("schema.sql", format!("{ORDERS}; CREATE VIEW n AS SELECT COUNT(*) AS orders FROM orders"));
        let config = r#"inputs:
  orders:
    stream: orders
    connector_config:
      max_batch_size: 10000
      max_queued_records: 1000000
      transport:
        name: kafka_input
        config:
          bootstrap.servers: "BROKERS"
          topics:
            - "dbserver1.public.orders"
          auto.offset.reset: "earliest"
          fetch.max.wait.ms: "50"
      format:
        name: json
        config:
          update_format: "debezium"
"#;
        let server = serve(copy, &kafka, &config.replace("BROKERS", &kafka.brokers), &["--schema", "schema.sql"]);
        await_ready(&server);
        server.stop();
        assert_eq!(copy.rows("select * from n"), ["1"]);
        let rows = copy.json("select * from orders where amount = 1234 and created_at > '2023-03-15'");
        assert_eq!(rows[0].as_object().unwrap().keys().collect::<Vec<_>>(), ["order_id", "amount", "created_at"]);
        assert_eq!(
            copy.rows("select order_id, substr(cast(created_at as text), 12, 12) from orders"),
            ["2,17:27:14.567"]
        );
    });
}

#[test]
fn felderas_connectors_may_stand_in_the_sql() {
    let (copy, kafka) = (&Copy::new("duckdb"), Kafka::new(&[("dbserver1.public.orders", 1)]));
    send_orders(&kafka);
    kafka.flush();
    let config =
        json!({"bootstrap.servers": kafka.brokers, "topic": "dbserver1.public.orders", "start_from": {"offsets": [2]}});
    let format = json!({"name": "json", "config": {"update_format": "debezium", "json_flavor": "debezium_postgres"}});
    let connectors = json!([{"transport": {"name": "kafka_input", "config": config}, "format": format}]);
    let program = format!("{ORDERS}\nWITH ('connectors' = '{connectors}');");
    copy.write("program.sql", program.replace("start_from", "header_filter"));
    copy.run(&["serve", "--check", "--config", "program.sql"], "").fails(&["program.sql:2: header_filter is not"]);

    copy.write("program.sql", program.replace("[2]", "[1]"));
    let server = copy.serve(&["--config", "program.sql"]);
    await_ready(&server);
    assert_eq!(server.rows("select order_id, amount from orders"), ["2,1234.00"]);
    assert!(server.get("/metrics").text().contains(r#"topic="dbserver1.public.orders"} 2"#));
}

#[test]
fn a_consumer_serves_its_own_metrics() {
    let (copy, kafka) = (&Copy::new("sqlite"), Kafka::new(&[("t", 1)]));
    (0..3).for_each(|id| kafka.upsert("t", 0, id, "a"));
    kafka.flush();
    let flags = ["kafka-consume", "-b", &kafka.brokers, "-t", "t", "--db", "copy.sqlite", "--metrics", "127.0.0.1:0"];
    let server = Server::start(&mut copy.command(&flags));
    eventually("the count", || server.get("/metrics").text().contains("records_consumed_total{topic=\"t\"} 3\n"));
    assert!(server.get("/metrics").text().contains("dataset_debezium_records_lag{topic=\"t\"} 0\n"));
    server.stop();
}
