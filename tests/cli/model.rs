//! Random histories against a trivial model: in any form, in any batches, with redeliveries and crashes.

use std::collections::BTreeMap;

use fastrand::Rng;
use serde_json::{Value, json};

use crate::support::*;

const UNCHANGED: &str = "__debezium_unavailable_value";

/// A source database, and the messages that Debezium would have sent for it.
#[derive(Default)]
pub struct Source {
    /// Two keyed tables.
    keyed: [BTreeMap<i64, Value>; 2],
    keyless: Vec<Value>,
    /// Each message's key, and its event. A change may take several.
    pub changes: Vec<Vec<(Value, String)>>,
    has_extra: bool,
}

const KEYED: [&str; 2] = ["users", "orders"];
pub const KEY_FLAGS: &str = "--key users=id --key orders=id";

impl Source {
    pub fn random(rng: &mut Rng, changes: usize) -> Source {
        let mut source = Source::default();
        for n in 0..changes as u64 {
            source.has_extra |= rng.usize(..changes) < 2;
            // Positions are unique, and in no order.
            let lsn = n * 7919 % 100_003;
            let messages = match rng.usize(..3) {
                2 => source.change_keyless(rng, lsn),
                table => source.change_keyed(rng, lsn, table),
            };
            source.changes.push(messages);
        }
        source
    }

    fn change_keyed(&mut self, rng: &mut Rng, lsn: u64, table: usize) -> Vec<(Value, String)> {
        let (name, rows, id, other) = (KEYED[table], &mut self.keyed[table], rng.i64(0..8), rng.i64(0..8));
        let mut row = json!({"id": id, "n": rng.i64(..), "body": if rng.u8(..5) == 0 { Value::Null } else { format!("é{lsn}").into() }});
        if self.has_extra {
            row["extra"] = rng.u8(..).into();
        }
        let key = |id: i64| json!({"id": id});
        let unsent = |row: &mut Value, old: &Value, rng: &mut Rng| {
            let mut sent = row.clone();
            if !old["body"].is_null() && rng.bool() {
                (sent["body"], row["body"]) = (UNCHANGED.into(), old["body"].clone());
            }
            sent
        };
        let gone =
            [(key(id), delete(name, lsn, json!({"id": id, "n": 0, "body": null}))), (key(id), "null\n".to_owned())];
        match (rows.remove(&id), rng.u8(..30)) {
            (_, 0) => {
                rows.clear();
                vec![(Value::Null, event(name, lsn, "t", Value::Null, Value::Null))]
            }
            (None, _) => {
                rows.insert(id, row.clone());
                vec![(key(id), create(name, lsn, row))]
            }
            (Some(_), 1..=5) => gone.into(),
            (Some(old), 6..=15) if other != id && !rows.contains_key(&other) => {
                row["id"] = other.into();
                let sent = unsent(&mut row, &old, rng);
                rows.insert(other, row);
                [gone.into(), vec![(key(other), create(name, lsn, sent))]].concat()
            }
            (Some(old), _) => {
                let sent = unsent(&mut row, &old, rng);
                rows.insert(id, row);
                vec![(key(id), update(name, lsn, sent))]
            }
        }
    }

    fn change_keyless(&mut self, rng: &mut Rng, lsn: u64) -> Vec<(Value, String)> {
        let row = json!({"page": rng.choice(["a", "b"]), "hits": rng.choice([Value::Null, json!(1), json!(2)])});
        let old =
            (!self.keyless.is_empty() && rng.bool()).then(|| self.keyless.swap_remove(rng.usize(..self.keyless.len())));
        let events = match (old, rng.u8(..20)) {
            (_, 0) => {
                self.keyless.clear();
                vec![event("visits", lsn, "t", Value::Null, Value::Null)]
            }
            (Some(old), 1..10) => vec![delete("visits", lsn, old)],
            (Some(old), _) => {
                self.keyless.push(row.clone());
                vec![event("visits", lsn, "u", old, row)]
            }
            // One statement may write equal rows at one position.
            (None, copies) => {
                self.keyless.extend(vec![row.clone(); 1 + usize::from(copies / 15)]);
                vec![create("visits", lsn, row); 1 + usize::from(copies / 15)]
            }
        };
        events.into_iter().map(|event| (Value::Null, event)).collect()
    }

    #[track_caller]
    pub fn check(&self, copy: &Copy, seed: u64) {
        let plain = |row: &Value| {
            let cells: BTreeMap<_, _> = row.as_object().unwrap().iter().filter(|(_, value)| !value.is_null()).collect();
            json!(cells).to_string()
        };
        let keyed = KEYED.into_iter().zip(&self.keyed).map(|(name, rows)| (name, rows.values().collect::<Vec<_>>()));
        for (name, rows) in keyed.chain([("visits", self.keyless.iter().collect())]) {
            let mut want: Vec<_> = rows.into_iter().map(plain).collect();
            let mut got: Vec<_> =
                copy.json(&format!("select * from {name}")).as_array().unwrap().iter().map(plain).collect();
            want.sort();
            got.sort();
            assert_eq!(got, want, "{name} on {} with seed {seed}", copy.engine);
        }
    }
}

/// The changes as one tool or another saves them.
fn dump(rng: &mut Rng, changes: &[Vec<(Value, String)>]) -> String {
    let messages = changes.iter().flatten().map(|(key, event)| (key, serde_json::from_str::<Value>(event).unwrap()));
    match rng.u8(..5) {
        0 => messages.map(|(key, value)| format!("{key}\t{value}\r\n")).collect(),
        1 => messages.map(|(_, value)| format!("{value:#}\n")).collect(),
        2 => json!(messages.map(|(_, value)| value).collect::<Vec<_>>()).to_string(),
        3 => messages
            .map(|(key, value)| {
                format!("{}\n", json!({"topic": "all", "partition": 0, "offset": 0, "key": key, "payload": value}))
            })
            .collect(),
        _ => messages.map(|(_, value)| format!("{value}\n")).collect(),
    }
}

/// `CDC_SEEDS=1000` runs many more than the usual few.
pub fn seeds(usual: u64) -> std::ops::Range<u64> {
    0..std::env::var("CDC_SEEDS").map_or(usual, |count| count.parse().unwrap())
}

fn pipe(rng: &mut Rng, environment: &str) -> String {
    let mut size = || rng.choice([2, 7, 40, 1000]).unwrap();
    format!("cdc decode {KEY_FLAGS} --batch-size {} | {environment} cdc apply --batch-size {}", size(), size())
}

#[test]
fn any_batches_forms_and_redeliveries_give_the_models_tables() {
    for seed in seeds(12) {
        on_each_engine(|copy| {
            let rng = &mut Rng::with_seed(seed);
            let (source, mut sent) = (Source::random(rng, 150), 0_usize);
            while sent < source.changes.len() {
                // Each run starts where an earlier one had been, and may go back once more in the middle.
                let (from, to) =
                    (sent.saturating_sub(rng.usize(..40)), source.changes.len().min(sent + rng.usize(20..90)));
                // One change sent twice in a row would be equal rows, by the rule for keyless tables.
                let again = Some(rng.usize(from..to)).filter(|again| to - again > 1 && rng.bool()).unwrap_or(to);
                let changes = [&source.changes[from..to], &source.changes[again..to]].concat();
                copy.shell(&pipe(rng, ""), dump(rng, &changes)).succeeds();
                sent = to;
            }
            source.check(copy, seed);
        });
    }
}

#[cfg(feature = "failpoints")]
#[test]
fn a_crash_at_any_failure_point_loses_nothing() {
    for seed in seeds(6) {
        on_each_engine(|copy| {
            let rng = &mut Rng::with_seed(seed);
            let source = Source::random(rng, 100);
            for point in ["schema-change", "before-commit", "after-commit"] {
                let how = rng.choice(["", ":error"]).unwrap();
                let environment =
                    format!("CDC_FAILPOINT={point}:{}{how}", if point == "schema-change" { 1 } else { rng.u8(1..3) });
                let script = format!("cdc decode {KEY_FLAGS} | {environment} cdc apply --batch-size {}", rng.u8(3..40));
                let outcome = copy.shell(&script, dump(rng, &source.changes));
                assert_eq!(outcome.status, Some(if how.is_empty() { 137 } else { 1 }), "{script}: {}", outcome.stderr);
            }
            copy.shell(&pipe(rng, ""), dump(rng, &source.changes)).succeeds();
            source.check(copy, seed);
        });
    }
}

#[test]
fn a_kill_at_a_random_moment_loses_nothing() {
    for seed in seeds(4) {
        on_each_engine(|copy| {
            let rng = &mut Rng::with_seed(seed);
            let source = Source::random(rng, 300);
            copy.shell(&format!("cdc decode {KEY_FLAGS} > stream"), dump(rng, &source.changes)).succeeds();
            for _ in 0..2 {
                let stream = std::fs::File::open(copy.path("stream")).unwrap();
                let mut apply = copy.command(&["apply", "--batch-size", "3"]).stdin(stream).spawn().unwrap();
                std::thread::sleep(std::time::Duration::from_micros(rng.u64(..150_000)));
                apply.kill().unwrap();
                apply.wait().unwrap();
            }
            copy.shell("cdc apply < stream", "").succeeds();
            source.check(copy, seed);
        });
    }
}

#[test]
fn requests_kills_and_redeliveries_through_serve_give_the_models_tables() {
    for seed in seeds(3) {
        on_each_engine(|copy| {
            let rng = &mut Rng::with_seed(seed);
            let (source, flags) = (Source::random(rng, 120), KEY_FLAGS.split(' ').collect::<Vec<_>>());
            let (mut server, mut sent) = (copy.serve(&flags), 0);
            while sent < source.changes.len() {
                let until = source.changes.len().min(sent + rng.usize(1..5));
                server
                    .post(
                        source.changes[sent..until]
                            .iter()
                            .flatten()
                            .map(|(_, event)| event.as_str())
                            .collect::<String>(),
                    )
                    .ok();
                sent = until;
                if rng.u8(..12) == 0 {
                    server.signal(rustix::process::Signal::KILL);
                    server.ended();
                    server = copy.serve(&flags);
                    // Debezium goes back to the offset that it last saved.
                    sent = sent.checked_sub(rng.usize(2..12)).filter(|_| rng.bool()).unwrap_or(sent);
                }
            }
            source.check(copy, seed);
        });
    }
}
