//! Declaring views, and what they hold.

use serde_json::{Value, json};

use crate::serve_support::Server;
use crate::support::*;

const SHOP: &str = "
CREATE TABLE users (id INTEGER NOT NULL PRIMARY KEY, name VARCHAR(100) NOT NULL, email VARCHAR(100) NOT NULL,
  created_at TIMESTAMP);
CREATE TABLE orders (order_id INTEGER NOT NULL PRIMARY KEY, user_id INTEGER NOT NULL, amount DECIMAL(10, 2) NOT NULL,
  created_at TIMESTAMP);
CREATE VIEW user_orders AS SELECT u.name, u.email, o.order_id, o.amount, o.created_at
  FROM users u JOIN orders o ON u.id = o.user_id;
CREATE VIEW user_totals AS SELECT u.name, COUNT(*) as order_count, SUM(o.amount) as total_amount
  FROM users u JOIN orders o ON u.id = o.user_id GROUP BY u.name;
CREATE VIEW user_order_summary AS SELECT u.id, u.name, COUNT(*) as order_count, SUM(o.amount) as total_spent,
  MAX(o.created_at) as last_order_date FROM users u LEFT JOIN orders o ON u.id = o.user_id GROUP BY u.id, u.name;";

const T: &str = "CREATE TABLE t (id INT PRIMARY KEY, v INT);\n";

fn user(id: u64, name: &str) -> String {
    create("users", id, json!({"id": id, "name": name, "email": "e", "created_at": null}))
}

fn order(id: u64, user: u64, amount: f64) -> String {
    create("orders", id, json!({"order_id": id, "user_id": user, "amount": amount, "created_at": null}))
}

fn t(id: u64, v: impl Into<Value>) -> String {
    create("t", id, json!({"id": id, "v": v.into()}))
}

/// Gives the schema to `decode` alone.
fn load(copy: &Copy, schema: &str, events: impl AsRef<[u8]>) -> Outcome {
    copy.write("s.sql", schema);
    copy.load("--schema s.sql --allow-empty", events)
}

fn kinds(copy: &Copy) -> Vec<String> {
    let status: Vec<Value> = serde_json::from_slice(&copy.run(&["status", "--format", "json"], "").stdout).unwrap();
    status
        .iter()
        .map(|row| format!("{}: {}", row["table"].as_str().unwrap(), row["kind"].as_str().unwrap_or("table")))
        .collect()
}

#[test]
fn feldera_s_views_are_tables_that_a_writer_with_no_schema_keeps_current() {
    on_each_engine(|copy| {
        load(copy, SHOP, user(1, "ann") + &user(2, "bob") + &order(1, 1, 0.1) + &order(2, 1, 0.2)).succeeds();
        assert_eq!(copy.tables(), ["orders", "user_order_summary", "user_orders", "user_totals", "users"]);
        assert_eq!(copy.table("user_order_summary"), ["1,ann,2,0.30,", "2,bob,1,,"]);
        copy.load("", order(2, 2, 0.7) + &user(1, "amy")).succeeds();
        assert_eq!(copy.table("user_orders"), ["amy,e,1,0.10,", "bob,e,2,0.70,"]);
        assert_eq!(copy.table("user_totals"), ["amy,1,0.10", "bob,1,0.70"]);
        assert_eq!(copy.table("user_order_summary"), ["1,amy,1,0.10,", "2,bob,1,0.70,"]);
    });
}

#[test]
fn decimal_sums_keep_every_digit_and_float_sums_do_not_drift() {
    let schema = "CREATE TABLE t (id INT PRIMARY KEY, d DECIMAL(24,2), f DOUBLE);
        CREATE VIEW exact AS SELECT sum(d), sum(d * 3) - 0.01 FROM t HAVING sum(d) < 99999999999999999999;
        CREATE VIEW floats AS SELECT sum(f) FROM t;";
    let row = |id: u64, d: &str, f: f64| create("t", id, json!({"id": id, "d": d, "f": f}));
    on_each_engine(|copy| {
        load(copy, schema, row(1, "0.10", 0.5)).succeeds();
        load(copy, schema, row(2, "12345678901234567890.01", 1e30) + &row(3, "0.20", 0.25)).succeeds();
        assert_eq!(copy.table("exact"), ["12345678901234567890.31,37037036703703703670.92"]);
        load(copy, schema, delete("t", 4, json!({"id": 2}))).succeeds();
        assert_eq!((copy.table("exact"), copy.table("floats")), (vec!["0.30,0.89".into()], vec!["0.75".into()]));
    });
}

#[test]
fn other_queries_become_ordinary_views_and_say_why() {
    let schema = format!(
        "{T}CREATE VIEW ranked AS SELECT id, rank() OVER (ORDER BY v) FROM t;
        CREATE VIEW timed AS SELECT id, now() IS NULL FROM t;
        CREATE VIEW counted(n) AS
          WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c WHERE n < 2) SELECT n FROM c;
        CREATE VIEW above AS SELECT count(*) FROM ranked;
        CREATE VIEW kept AS SELECT v FROM public.t;"
    );
    on_each_engine(|copy| {
        load(copy, &schema, t(1, 9))
            .ends(0, &["a window function", "the clock", "recursive", "\"ranked\", which is an ordinary"]);
        copy.load("", t(2, 3)).succeeds();
        assert_eq!(
            [copy.table("ranked"), copy.table("counted"), copy.table("kept")].concat(),
            ["1,2", "2,1", "1", "2", "3", "9"]
        );
        let ordinary = ["ranked", "timed", "counted", "above"].map(|name| format!("{name}: ordinary view"));
        assert_eq!(
            kinds(copy),
            [&["t: table".to_owned()], &ordinary[..], &["kept: incremental view".to_owned()]].concat()
        );
    });
}

#[test]
fn views_are_added_changed_and_dropped_over_stored_rows() {
    on_each_engine(|copy| {
        load(copy, T, t(1, 5) + &t(2, 7)).succeeds();
        load(copy, "CREATE VIEW a AS SELECT v FROM t; CREATE VIEW b AS SELECT sum(v) FROM a", "").succeeds();
        assert_eq!(copy.table("b"), ["12"]);
        load(copy, "CREATE VIEW a AS SELECT v * 2 AS v FROM t", t(3, 1)).ends(0, &["\"a\" is made anew"]);
        assert_eq!(copy.table("b"), ["26"]);
        load(copy, "DROP VIEW b", "").succeeds();
        copy.run(&["query", "--write", "DROP TABLE a"], "").ends(0, &["no longer kept"]);
        let left = copy.rows("SELECT name FROM sqlite_master WHERE name LIKE '_cdc_view%' OR name LIKE '_cdc_groups%'");
        assert_eq!((left, kinds(copy)), (vec![], vec!["t: table".to_owned()]));
    });
}

#[test]
fn wrong_sql_is_refused_with_its_line_before_anything_lands() {
    on_each_engine(|copy| {
        for (query, words) in [
            ("SELECT nope FROM t", "nope"),
            ("SELECT \"nope\" FROM t", "nope"),
            ("SELECT v FROM nope", "no table \"nope\""),
            ("SELECT nope(v) FROM t", "nope"),
            ("SELECT v FROM t a JOIN t b ON a.id = b.id", "mbiguous"),
            ("SELECT * FROM bad", "reads itself"),
        ] {
            load(copy, &format!("{T}\nCREATE VIEW bad AS {query};"), t(1, 1)).fails(&["s.sql:3: view \"bad\"", words]);
            assert_eq!(copy.tables(), [""; 0]);
        }
    });
}

#[test]
fn a_view_waits_for_its_table_and_follows_its_columns() {
    let schema = "CREATE VIEW whole AS SELECT * FROM t; CREATE VIEW total AS SELECT sum(v) FROM t WHERE id > 0;
        CREATE VIEW odd AS SELECT v, min(v), coalesce(max(v), NULL), count(*) FROM t GROUP BY v";
    on_each_engine(|copy| {
        load(copy, schema, "").ends(0, &["\"whole\" is waiting"]);
        copy.load("--key id", t(1, Value::Null)).succeeds();
        copy.load("", t(2, Value::Null)).succeeds();
        assert_eq!(copy.rows("SELECT count(*) FROM total"), ["1"]);
        assert_eq!(copy.rows("SELECT name FROM pragma_table_info('odd') WHERE type LIKE '%NULL%'"), [""; 0]);
        copy.load("", t(3, 2)).succeeds();
        copy.load("", create("t", 4, json!({"id": 4, "v": 0.5, "more": "x"}))).succeeds();
        copy.load("", delete("t", 5, json!({"id": 1}))).succeeds();
        assert_eq!((copy.table("whole"), copy.table("total")), (copy.table("t"), vec!["2.5".to_owned()]));
    });
}

#[test]
fn neither_events_nor_sql_leave_a_view_wrong() {
    on_each_engine(|copy| {
        load(copy, &format!("{T}CREATE VIEW total AS SELECT sum(v) FROM t"), t(1, 1) + &t(2, 2)).succeeds();
        copy.load("--table total", t(3, 3)).fails(&["\"total\" is a view"]);
        copy.run(&["query", "--write", "UPDATE t SET v = v * 10"], "").succeeds();
        assert_eq!(copy.table("total"), ["30"]);
        copy.run(&["query", "--write", "CREATE TABLE own (n INT)"], "").succeeds();
        load(copy, "CREATE VIEW own AS SELECT 1", "").fails(&["the name is taken"]);
        load(copy, "CREATE VIEW on_own AS SELECT n FROM own", "").ends(0, &["which cdc did not create"]);
    });
}

#[test]
fn a_write_of_most_of_a_table_and_rows_with_many_patterns_of_nulls_are_followed() {
    let schema = "CREATE TABLE t (id INT PRIMARY KEY, a INT, b INT, c INT, d INT, e INT);
        CREATE VIEW kinds AS SELECT a, b, c, d, e, count(DISTINCT id) AS n FROM t GROUP BY a, b, c, d, e";
    let row = |id: u64| {
        let bit = |n: u64| (id >> n & 1 == 1).then_some(1);
        create("t", id, json!({"id": id, "a": bit(0), "b": bit(1), "c": bit(2), "d": bit(3), "e": bit(4)}))
    };
    on_each_engine(|copy| {
        for (ids, expected) in [(0..16_000, "32,500,500"), (16_000..16_064, "32,502,502")] {
            copy.write("s.sql", schema);
            copy.shell(
                "cdc decode --schema s.sql > all.arrow && cdc apply < all.arrow",
                ids.map(row).collect::<String>(),
            )
            .succeeds();
            assert_eq!(copy.rows("SELECT count(*), min(n), max(n) FROM kinds"), [expected]);
        }
    });
}

#[test]
fn serve_does_not_acknowledge_an_event_that_a_view_fails_on() {
    on_each_engine(|copy| {
        copy.write(
            "s.sql",
            "CREATE TABLE t (id INT PRIMARY KEY, v TEXT); CREATE VIEW picked AS SELECT json_extract(v, '$.a') FROM t",
        );
        let server = copy.serve(&["--schema", "s.sql"]);
        (1..4).for_each(|id| server.post(t(id, "{\"a\": 1}")).applied(1));
        let answer = server.post(t(4, "not JSON"));
        assert!((400..500).contains(&answer.status) && answer.text().contains("picked"), "{}", answer.text());
        assert!(!answer.text().contains("not JSON"), "{}", answer.text());
        server.post(t(1, "{\"a\": 2}")).applied(1);
        server.stop();
        assert_eq!(copy.table("picked"), ["1", "1", "2"]);
    });
}

#[test]
fn a_spicepod_s_views_are_kept_with_their_datasets() {
    on_each_engine(|copy| {
        let acceleration = format!("{{engine: {}, mode: file, refresh_mode: changes, primary_key: id}}", copy.engine);
        let views = "views:\n  - {name: total, sql: SELECT sum(v) AS v FROM t}\n  - {name: twice, sql_ref: twice.sql}";
        copy.write(
            "spicepod.yaml",
            format!("datasets:\n  - {{from: 'cdc:t', name: t, acceleration: {acceleration}}}\n{views}"),
        );
        copy.write("twice.sql", "SELECT v * 2 FROM total;\n");
        let server = Server::start(&mut copy.serve_command(&["--config", "spicepod.yaml"]));
        (1..4).for_each(|id| server.post_to("t", t(id, id)).applied(1));
        assert_eq!(server.rows("SELECT * FROM twice"), ["12"]);
        server.stop();
        copy.write("twice.sql", "SELECT v FROM nope");
        copy.run(&["serve", "--config", "spicepod.yaml", "--check"], "").fails(&["spicepod.yaml:5", "\"nope\""]);
    });
}

#[test]
fn an_aggregate_compares_in_sqlite_as_it_does_in_the_query() {
    let (copy, query) = (&Copy::new("sqlite"), "SELECT id FROM t GROUP BY id HAVING max(v) >= '2024'");
    let schema = format!("CREATE TABLE t (id INT PRIMARY KEY, v DATE); CREATE VIEW late AS {query}");
    load(copy, &schema, t(1, "2023-05-01") + &t(2, "2024-05-01")).succeeds();
    assert_eq!([copy.table("late"), copy.rows(query)], [["2"], ["2"]]);
}

#[cfg(feature = "kafka")]
#[test]
fn kafka_consume_keeps_views_current_by_itself_and_through_a_pipe() {
    use crate::kafka_support::{Kafka, key};
    on_each_engine(|copy| {
        let kafka = Kafka::new(&[("users", 1), ("orders", 2)]);
        let flags = "-t users -t orders";
        copy.write("s.sql", SHOP);
        kafka.send("users", 0, &key(1), &user(1, "ann"));
        kafka.send("orders", 0, r#"{"order_id": 1}"#, &order(1, 1, 0.1));
        let stream = kafka.read(copy, &format!("{flags} --schema s.sql")).succeeds().stdout;
        copy.run(&["apply"], stream).succeeds();
        assert_eq!(copy.table("user_totals"), ["ann,1,0.10"]);
        kafka.send("orders", 1, r#"{"order_id": 2}"#, &order(2, 1, 0.2));
        kafka.consume(copy, flags).succeeds();
        assert_eq!(copy.table("user_totals"), ["ann,2,0.30"]);
        assert_eq!(copy.table("user_order_summary"), ["1,ann,2,0.30,"]);
        assert_eq!(copy.table("user_orders"), ["ann,e,1,0.10,", "ann,e,2,0.20,"]);
    });
}
