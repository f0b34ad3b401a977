//! `cdc serve --config spicepod.yaml`

use serde_json::json;

use crate::serve_support::{JSON, Server};
use crate::support::{Copy, create};

const SPICE_EXAMPLE: &str = "\
datasets:
  - from: cdc:orders
    name: orders
    columns:
      - name: id
        type: int64
      - name: customer_id
        type: int64
      - name: amount
        type: float64
    acceleration:
      enabled: true
      engine: cayenne # or duckdb, sqlite, arrow, …
      mode: file
      refresh_mode: changes
      primary_key: id
      on_conflict:
        id: upsert
    params:
      # cdc_schema_registry_url: https://schema-registry:8081
";

const SPICE_EVENT: &str = r#"{
  "before": null,
  "after": { "id": 1, "customer_id": 9, "amount": 12.5 },
  "source": { "connector": "oracle", "ts_ms": 1710000000000 },
  "op": "c",
  "ts_ms": 1710000000000
}"#;

fn serve(copy: &Copy, config: &str) -> Server {
    copy.write("spicepod.yaml", config);
    Server::start(copy.serve_command(&["--config", "spicepod.yaml"]).env_remove("CDC_DB").env("FROM_ENV", "b"))
}

#[test]
fn spice_s_example_works_unchanged() {
    let copy = Copy::new("duckdb");
    let server = serve(&copy, SPICE_EXAMPLE);
    assert_eq!(server.rows("select count(*) from orders"), ["0"]);
    assert_eq!(server.post_to("orders", SPICE_EVENT).ok().json(), json!({"applied": 1, "dataset": "orders"}));
    server.post_to("people", SPICE_EVENT).refused(404, "people");
    assert_eq!(server.stop().matches("cayenne").count(), 1);
    assert!(copy.path(".spice/data/accelerated_duckdb.db").exists());
    assert_eq!(serve(&copy, SPICE_EXAMPLE).rows("from orders"), ["1,9,12.5"]);
    copy.serve(&["--config", "."]).post_to("orders", SPICE_EVENT).applied(1);
    assert_eq!(copy.table("orders"), ["1,9,12.5"]);
}

#[test]
fn datasets_live_in_their_own_databases_and_events_find_them() {
    let config = "\
datasets:
  - {from: 'cdc:public.orders', name: Sales, acceleration: {engine: sqlite, mode: file, primary_key: '(id, \"N\")', params: {sqlite_file: a/s.db}}}
  - {from: 'cdc:people', name: people, acceleration: {engine: duckdb, mode: file, primary_key: id, params: {duckdb_file: p.db}}}
  - {from: 'cdc:log', name: log, acceleration: {engine: arrow}}
";
    let copy = Copy::new("duckdb");
    let server = serve(&copy, config);
    let (order, person) = (create("orders", 1, json!({"id": 1, "N": 2})), create("people", 2, json!({"id": 7})));
    server.post(order.clone() + &person).refused(400, "two databases");
    server.post(create("other", 3, json!({"id": 1}))).refused(404, "shop.public.other");
    assert_eq!(server.post(&order).ok().json()["dataset"], "sales");
    server.post(&person).applied(1);
    (0..2).for_each(|_| server.post_to("log", SPICE_EVENT).applied(1));
    assert_eq!(server.rows("select * from sales"), ["1,2"]);
    assert_eq!(server.rows("select id as sales from people"), ["7"]);
    assert_eq!(server.rows("select count(*) from log"), ["2"]);
    assert!(server.stop().contains("\"log\" is kept in memory"));
    assert!(copy.path("a/s.db").exists() && copy.path("p.db").exists() && !copy.path(":memory:").exists());
    serve(&copy, config).send("POST /v1/sql", &[], "from log").refused(400, "log");
}

#[test]
fn on_schema_change_says_how_far_a_table_follows() {
    let dataset = |policy: &str| {
        format!(
            "- {{from: 'cdc:{policy}', name: {policy}, on_schema_change: {policy}, columns: [{{name: id, type: bigint}}], acceleration: {{primary_key: id}}}}\n"
        )
    };
    let copy = Copy::new("duckdb");
    let server = serve(&copy, &format!("datasets:\n{}", ["block", "fail", "append_new_columns"].map(dataset).concat()));
    for id in 1..3 {
        let wider = create("t", id, json!({"id": id, "extra": "x"}));
        server.post_to("block", &wider).applied(1);
        server.post_to("fail", &wider).refused(400, "extra");
        server.post_to("append_new_columns", &wider).applied(1);
    }
    assert_eq!(server.rows("from block order by id"), ["1", "2"]);
    assert_eq!(server.rows("from append_new_columns order by id"), ["1,x", "2,x"]);
}

#[test]
fn keys_come_from_secrets_and_stay_as_they_were_written() {
    let copy = Copy::new("duckdb");
    copy.write(".env", "SPICE_WRITER=overridden\nFROM_ENV=overridden\n");
    copy.write(".env.local", "SPICE_WRITER=a\n");
    let keys = "['${ secrets:writer }:rw', 'k-${env:FROM_ENV}', 0012, 1e3, 123456789012345678901234567890]";
    let runtime = format!(
        "runtime:\n  params: {{cdc_prefetch_buffer: 0}}\n  auth:\n    api-key: {{enabled: true, keys: {keys}}}\n"
    );
    let server = serve(&copy, &(SPICE_EXAMPLE.to_owned() + &runtime));
    let post = |key: &str| {
        server.send("POST /v1/datasets/orders/cdc", &[JSON, &format!("X-API-Key: {key}")], SPICE_EVENT).status
    };
    let statuses = ["a", "k-b", "0012", "1e3", "123456789012345678901234567890", "12", "overridden"].map(post);
    assert_eq!(statuses, [200, 403, 403, 403, 403, 401, 401]);
    assert!(
        server.stop().contains("spicepod.yaml:22: cdc_prefetch_buffer takes a number from 1 to 16384, so it is 128")
    );
}

#[test]
fn check_names_the_line_of_what_is_wrong_and_makes_nothing() {
    let copy = Copy::new("duckdb");
    let check = |config: String| {
        copy.write("pod.yaml", config);
        copy.run(&["serve", "--config", "pod.yaml", "--check"], "")
    };
    check(SPICE_EXAMPLE.to_owned()).ends(0, &["orders: from cdc:orders", "valid"]);
    for (right, wrong, words) in [
        ("on_conflict:", "on_conflit:", &["pod.yaml:17", "did you mean on_conflict?"][..]),
        ("    name: orders", "    nme: orders", &["pod.yaml:3", "did you mean name?"]),
        ("enabled: true", "retention_period: 1d", &["pod.yaml:12", "retention_period is not supported"]),
        ("enabled: true", "enabled: false", &["pod.yaml:12"]),
        ("id: upsert", "id: drop", &["pod.yaml:18", "drop is not supported"]),
        ("id: upsert", "amount: upsert", &["pod.yaml:18", "not the primary_key"]),
        ("primary_key: id", "primary_key: key", &["pod.yaml:16", "not among the columns"]),
        ("engine: cayenne", "engine: duckbd", &["pod.yaml:13", "did you mean duckdb?"]),
        ("engine: cayenne", "engine: arrow", &["pod.yaml:14", "mode: file"]),
        ("float64", "flaot64", &["pod.yaml:10", "flaot64"]),
        ("changes", "full", &["pod.yaml:15", "changes"]),
        ("cdc:orders", "s3://bucket/orders", &["pod.yaml:2", "\"s3\""]),
        ("cdc:orders", "cdc:${secrets:cdc_test_unset}", &["pod.yaml:2", "$CDC_TEST_UNSET"]),
        ("mode: file", "mode: [file", &["pod.yaml:1", "not valid YAML"]),
    ] {
        check(SPICE_EXAMPLE.replace(right, wrong)).fails(words);
    }
    assert!(!copy.db().exists() && !copy.path(".spice").exists());
}
