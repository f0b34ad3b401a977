//! Random changes under views of many shapes. The engine's own answer to each view's query is the model.

use fastrand::Rng;
use serde_json::{Value, json};

use crate::support::*;

const TABLES: &str = "
    CREATE TABLE users (id INT PRIMARY KEY, name TEXT, region INT, boss INT);
    CREATE TABLE orders (id INT PRIMARY KEY, user_id INT, amount DECIMAL(10,2), weight DOUBLE, status TEXT);
    CREATE TABLE tags (region INT, tag TEXT);";

/// Each view's name, its number of columns, and its query.
const VIEWS: [(&str, usize, &str); 28] = [
    ("filtered", 3, "SELECT status, amount * 2 AS twice, user_id + 1 FROM orders WHERE amount > 3 OR status IS NULL"),
    ("joined", 3, "SELECT u.name, o.id, o.amount FROM users u JOIN orders o ON u.id = o.user_id"),
    ("padded", 3, "SELECT name, status, weight FROM users u LEFT JOIN orders o ON u.id = user_id AND amount > 2"),
    ("lonely", 1, "SELECT u.id FROM users u LEFT JOIN orders o ON u.id = o.user_id WHERE o.id IS NULL"),
    (
        "chained",
        3,
        "SELECT o.id, u.name, t.tag FROM orders o LEFT JOIN users u ON u.id = o.user_id
         LEFT JOIN tags t USING (region)",
    ),
    ("ranged", 2, "SELECT u.id, tag FROM users u, tags t WHERE u.region < t.region"),
    ("bosses", 2, "SELECT a.name, b.name AS boss FROM users a LEFT JOIN users b ON a.boss = b.id"),
    ("pairs", 2, "SELECT a.tag, count(*) FROM tags a JOIN tags b ON a.region = b.region GROUP BY 1"),
    ("teams", 2, "SELECT b.name, count(DISTINCT a.region) FROM users b JOIN users a ON a.boss = b.id GROUP BY b.name"),
    ("overall", 5, "SELECT count(*), count(status), sum(amount), min(weight), max(amount) FROM orders"),
    ("spread", 2, "SELECT count(DISTINCT user_id), sum(weight) FROM orders WHERE status <> 'a'"),
    (
        "by_status",
        5,
        "SELECT status, sum(amount) AS total, min(amount), max(user_id), count(*) FILTER (WHERE weight > 1)
         FROM orders GROUP BY status",
    ),
    ("means", 4, "SELECT status, user_id % 2, avg(amount), avg(user_id) FROM orders GROUP BY status, user_id % 2"),
    ("keys_hidden", 2, "SELECT sum(weight), count(DISTINCT status) FROM orders GROUP BY user_id"),
    (
        "summary",
        5,
        "SELECT u.id, u.name, COUNT(*) AS n, SUM(o.amount) AS spent, MAX(o.weight)
         FROM users u LEFT JOIN orders o ON u.id = o.user_id GROUP BY u.id, u.name",
    ),
    (
        "big",
        2,
        "SELECT name, sum(amount * region) FROM users u JOIN orders o ON u.id = user_id GROUP BY name
         HAVING sum(amount) > 5",
    ),
    (
        "by_owner",
        3,
        "SELECT name, status, sum(weight) FROM orders o LEFT JOIN users u ON u.id = user_id
         GROUP BY name, status HAVING count(*) > 1",
    ),
    (
        "by_tag",
        3,
        "SELECT tag, count(o.id), min(o.amount) FROM tags t JOIN users u USING (region)
         LEFT JOIN orders o ON o.user_id = u.id GROUP BY tag",
    ),
    ("kinds", 2, "SELECT DISTINCT status, region FROM orders o JOIN users u ON u.id = o.user_id"),
    (
        "by_name_and_id",
        3,
        "SELECT u.name, u.id, count(DISTINCT status) FROM orders o LEFT JOIN users u ON u.id = user_id GROUP BY 1, 2",
    ),
    ("one_each", 3, "SELECT status, id, avg(weight) FROM orders GROUP BY status, id"),
    ("sizes", 1, "SELECT DISTINCT count(*) FROM orders GROUP BY user_id"),
    ("tag_copy", 2, "SELECT * FROM tags"),
    ("upper_names", 2, "SELECT upper(name) AS shout, count(*) FROM users GROUP BY shout"),
    ("on_summary", 3, "SELECT n, count(*) AS people, sum(spent) FROM summary GROUP BY n"),
    (
        "on_joined",
        3,
        "SELECT j.name, o.status, max(j.amount) FROM joined j JOIN orders o ON o.id = j.id + 1 GROUP BY 1, 2",
    ),
    ("on_two", 2, "SELECT s.id, v.people FROM summary s LEFT JOIN on_summary v ON v.n = s.n AND v.people > 1"),
    ("on_copy", 1, "SELECT count(*) FROM tag_copy HAVING count(*) > 3"),
];

type Views<'a> = &'a [(&'a str, usize, &'a str)];

/// A query for the names of the views that differ from their queries, as multisets.
fn differing(views: Views) -> String {
    let check = |(name, width, query): &(&str, usize, &str)| {
        let columns: Vec<_> = (1..=*width).map(|n| n.to_string()).collect();
        let [stored, own] = [name.to_string(), format!("({query})")]
            .map(|rows| format!("SELECT *, count(*) FROM {rows} AS r GROUP BY {}", columns.join(", ")));
        format!("SELECT '{name}' WHERE EXISTS ({stored} EXCEPT {own}) OR EXISTS ({own} EXCEPT {stored})")
    };
    views.iter().map(check).collect::<Vec<_>>().join(" UNION ALL ")
}

/// A source with few distinct values, so that rows keep meeting. Its quarters add up exactly even as floats.
struct Shop {
    rng: Rng,
    lsn: u64,
    tags: Vec<Value>,
}

impl Shop {
    fn new(seed: u64) -> Shop {
        println!("seed {seed}");
        Shop { rng: Rng::with_seed(seed), lsn: 0, tags: Vec::new() }
    }

    fn sometimes(&mut self, value: impl FnOnce(&mut Rng) -> Value) -> Value {
        if self.rng.u8(..5) == 0 { Value::Null } else { value(&mut self.rng) }
    }

    fn number(&mut self, below: u32) -> Value {
        self.sometimes(|rng| json!(rng.u32(..below)))
    }

    fn quarters(&mut self) -> Value {
        self.sometimes(|rng| json!(f64::from(rng.i32(-8..32)) / 4.0))
    }

    fn word(&mut self) -> Value {
        self.sometimes(|rng| json!(["a", "b", "B"][rng.usize(..3)]))
    }

    fn row(&mut self, table: &str) -> Value {
        match table {
            "users" => {
                json!({"id": self.rng.u32(..8), "name": self.word(), "region": self.number(3), "boss": self.number(8)})
            }
            "orders" => json!({
                "id": self.rng.u32(..24), "user_id": self.number(9), "amount": self.quarters(),
                "weight": self.quarters(), "status": self.word(),
            }),
            _ => json!({"region": self.number(3), "tag": self.word()}),
        }
    }

    fn change(&mut self) -> String {
        self.lsn += 1;
        let table = ["users", "orders", "orders", "tags"][self.rng.usize(..4)];
        let (row, roll) = (self.row(table), self.rng.u8(..100));
        let (op, before, after) = match (table, roll) {
            (_, 0) => ("t", Value::Null, Value::Null),
            ("tags", ..45) if !self.tags.is_empty() => {
                let old = self.tags.swap_remove(self.rng.usize(..self.tags.len()));
                if roll < 30 { ("d", old, Value::Null) } else { ("u", old, row) }
            }
            ("tags", _) => ("c", Value::Null, row),
            (_, ..20) => ("d", row, Value::Null),
            // Most of these change the key.
            (_, ..30) => ("u", self.row(table), row),
            _ => ("u", Value::Null, row),
        };
        match (table, op) {
            ("tags", "t") => self.tags.clear(),
            ("tags", "c" | "u") => self.tags.push(after.clone()),
            _ => {}
        }
        event(table, self.lsn, op, before, after)
    }

    fn batch(&mut self) -> String {
        (0..[1, 3, 8, 25][self.rng.usize(..4)]).map(|_| self.change()).collect()
    }
}

fn start(copy: &Copy, views: Views) {
    let declare = |sql, (name, _, query): &(&str, usize, &str)| format!("{sql}\nCREATE VIEW {name} AS {query};");
    copy.write("tables.sql", TABLES);
    copy.write("all.sql", views.iter().fold(TABLES.to_owned(), declare));
    copy.shell("cdc apply --schema all.sql --allow-empty", "").succeeds();
    let status = copy.run(&["status"], "").succeeds();
    assert_eq!(status.text().matches("incremental view").count(), views.len(), "{}", status.text());
}

/// `CDC_TEST_SEED=7` tries other changes.
fn seed() -> u64 {
    std::env::var("CDC_TEST_SEED").map_or(1, |seed| seed.parse().unwrap())
}

fn check_each_commit(copy: &Copy, views: Views, rounds: usize) {
    start(copy, views);
    let (server, mut shop) = (copy.serve(&["--schema", "tables.sql"]), Shop::new(seed()));
    for round in 0..rounds {
        let events = shop.batch();
        server.post(&events).ok();
        assert_eq!(server.rows(&differing(views)), [""; 0], "in round {round}, after:\n{events}");
    }
    assert_eq!(server.rows(&differing(&[("tag_copy", 2, "SELECT 9, 'none'")])), ["tag_copy"]);
    server.stop();
}

#[test]
fn every_view_equals_its_query_after_every_commit() {
    on_each_engine(|copy| check_each_commit(copy, &VIEWS, if copy.engine == "sqlite" { 150 } else { 25 }));
}

/// DuckDB then finds and deletes the old rows in one statement.
#[test]
fn views_that_need_only_the_changed_rows_equal_their_queries() {
    let names = ["filtered", "joined", "by_status", "summary", "big", "kinds", "tag_copy", "on_summary"];
    let views: Vec<_> = VIEWS.into_iter().filter(|view| names.contains(&view.0)).collect();
    check_each_commit(&Copy::new("duckdb"), &views, 40);
}

#[cfg(feature = "failpoints")]
#[test]
fn every_view_equals_its_query_after_crashes() {
    on_each_engine(|copy| {
        start(copy, &VIEWS);
        let mut shop = Shop::new(seed() + 1000);
        for point in ["views:1", "before-commit:2", "after-commit:2", "views:1:error"] {
            let events: String = (0..12).map(|_| shop.change()).collect();
            copy.shell("cdc decode --schema tables.sql > changes.arrow", events).succeeds();
            let crashed = copy.shell(&format!("CDC_FAILPOINT={point} cdc apply < changes.arrow"), "");
            assert_ne!(crashed.status, Some(0), "{point} was not reached");
            assert_eq!(copy.rows(&differing(&VIEWS)), [""; 0], "after a crash at {point}");
            copy.shell("cdc apply < changes.arrow", "").succeeds();
            assert_eq!(copy.rows(&differing(&VIEWS)), [""; 0], "after recovering from {point}");
        }
    });
}
