//! `cdc kafka-consume` on the mock cluster. What only a real broker can do is in `tests/live/test_kafka.py`.

use serde_json::{Value, json};

use crate::kafka_support::*;
use crate::support::*;

const T: &str = "shop.public.t";
const U: &str = "shop.public.u";

fn status(copy: &Copy) -> Value {
    serde_json::from_slice::<Value>(&copy.run(&["status", "--format", "json"], "").succeeds().stdout).unwrap()[0].take()
}

fn send_log(kafka: &Kafka, numbers: std::ops::Range<i32>) {
    // Equal rows with no position, so that only offsets can tell a repeat.
    numbers.for_each(|n| kafka.send("log", n % 3, "", &json!({"n": n / 2}).to_string()));
}

#[test]
fn the_key_comes_from_the_message_and_a_restart_goes_on_from_the_stored_offsets() {
    on_each_engine(|copy| {
        let kafka = Kafka::new(&[(T, 2)]);
        (1..=4).for_each(|id| kafka.upsert(T, id as i32 % 2, id, "a"));
        kafka.send(T, 0, &key(2), &delete("t", 9, json!({"id": 2, "v": ""})));
        kafka.send(T, 0, &key(2), "");
        kafka.consume(copy, "-t shop.public.t").ends(0, &["applied 5 events to 1 table"]);
        assert_eq!(copy.table("t"), ["1,a", "3,a", "4,a"]);

        kafka.send(T, 1, &key(3), "");
        kafka.upsert(T, 1, 1, "b");
        kafka.consume(copy, "-t shop.public.t").ends(0, &["applied 2 events"]);
        assert_eq!(copy.table("t"), ["1,b", "4,a"]);
        kafka.consume(copy, "-t shop.public.t").ends(0, &["applied 0 events"]);

        let status = status(copy);
        assert_eq!(status["key"], "id");
        assert_eq!(status["offsets"], "shop.public.t/0@4 shop.public.t/1@4");
        assert_eq!([&status["records_lag"], &status["records_consumed_total"]], [0, 8]);
    });
}

#[test]
fn a_tombstone_that_opens_a_run_is_read_as_the_events_before_it_were() {
    let (copy, kafka) = (&Copy::new("duckdb"), Kafka::new(&[("shop.app.docs", 1)]));
    let source = json!({"connector": "mongodb", "db": "app", "collection": "docs"});
    let key = |id: u64| json!({"id": id.to_string()}).to_string();
    for id in 1..=3 {
        let after = json!({"_id": id}).to_string();
        kafka.send("shop.app.docs", 0, &key(id), &json!({"after": after, "source": source, "op": "c"}).to_string());
    }
    kafka.send("shop.app.docs", 0, &key(1), &json!({"after": null, "source": source, "op": "d"}).to_string());
    kafka.consume(copy, "-t shop.app.docs").succeeds();
    [1, 2].into_iter().for_each(|id| kafka.send("shop.app.docs", 0, &key(id), ""));
    kafka.consume(copy, "-t shop.app.docs").ends(0, &["applied 1 event "]);
    assert_eq!(copy.rows("select _id from docs"), ["3"]);
}

#[test]
fn keys_and_values_are_counted_as_the_bytes_consumed() {
    let (copy, kafka) = (&Copy::new("sqlite"), Kafka::new(&[("log", 1)]));
    kafka.send("log", 0, "abc", r#"{"n":1}"#);
    kafka.consume(copy, "-t log --envelope none").succeeds();
    assert_eq!(status(copy)["bytes_consumed_total"], 10);
}

#[test]
fn the_pipe_is_exactly_once_too_and_can_take_turns_with_the_direct_way() {
    on_each_engine(|copy| {
        let kafka = Kafka::new(&[("log", 3)]);
        let piped = || kafka.read(copy, "-t log --envelope none --batch-size 7 | cdc apply --batch-size 3");
        send_log(&kafka, 0..20);
        piped().ends(0, &["applied 20 events"]);
        send_log(&kafka, 20..30);
        piped().ends(0, &["applied 10 events", "passed over 20 events"]);
        send_log(&kafka, 30..40);
        kafka.consume(copy, "-t log --envelope none --batch-size 4").ends(0, &["applied 10 events"]);
        piped().ends(0, &["applied 0 events"]);
        assert_eq!(copy.rows("select count(*), count(distinct n) from log"), ["40,20"]);
    });
}

#[test]
fn a_pipe_that_starts_beyond_the_stored_offsets_is_refused() {
    let (copy, kafka) = (&Copy::new("sqlite"), Kafka::new(&[(T, 1)]));
    kafka.upsert(T, 0, 1, "a");
    kafka.consume(copy, "-t shop.public.t").succeeds();
    kafka.upsert(T, 0, 2, "missed");
    kafka.flush();
    let script = format!("cdc kafka-consume -b {} -t {T} --from latest | cdc apply", kafka.brokers);
    std::thread::scope(|scope| {
        let piped = scope.spawn(|| copy.shell(&script, ""));
        eventually("the pipe to end", || {
            kafka.upsert(T, 0, 3, "late");
            kafka.flush();
            piped.is_finished()
        });
        piped.join().unwrap().fails(&["the database needs them from 1"]);
    });
    assert_eq!(copy.table("t"), ["1,a"]);
}

#[cfg(feature = "failpoints")]
#[test]
fn a_crash_on_either_side_of_a_commit_neither_loses_nor_repeats_a_row() {
    on_each_engine(|copy| {
        let kafka = Kafka::new(&[("log", 3)]);
        send_log(&kafka, 0..60);
        kafka.flush();
        for point in ["before-commit:2", "after-commit:2", "before-commit:3:error", "after-commit:1"] {
            let mut command = copy.command(&["kafka-consume", "-b", &kafka.brokers, "-t", "log", "-e"]);
            command.args(["--envelope", "none", "--batch-size", "7", "--db"]).arg(copy.db());
            assert_ne!(finish(command.env("CDC_FAILPOINT", point).spawn().unwrap(), b"").status, Some(0));
        }
        kafka.consume(copy, "-t log --envelope none").succeeds();
        assert_eq!(copy.rows("select count(*), count(distinct n) from log"), ["60,30"]);
        assert_eq!(status(copy)["records_consumed_total"], 60);
    });
}

#[test]
fn the_group_is_told_what_is_stored_and_must_stay_the_same() {
    let (copy, kafka) = (&Copy::new("sqlite"), Kafka::new(&[(T, 1)]));
    kafka.upsert(T, 0, 1, "a");
    kafka.consume(copy, "-t shop.public.t --group mine").succeeds();
    assert_eq!(kafka.committed("mine", T, 0), Some(1));

    kafka.upsert(T, 0, 2, "a");
    kafka.consume(copy, "-t shop.public.t -X group.id=other").fails(&[r#"consumer group "mine", not "other""#]);
    kafka.consume(copy, "-t shop.public.t").succeeds();
    assert_eq!(kafka.committed("mine", T, 0), Some(2));

    kafka.send(T, 0, &key(3), "not json");
    kafka.consume(copy, "-t shop.public.t").fails(&["topic shop.public.t, partition 0, offset 2"]);
    assert_eq!(kafka.committed("mine", T, 0), Some(2));

    // A new database does not take the group's word for what it has.
    let second = &Copy::new("sqlite");
    kafka.consume(second, "-t shop.public.t --group mine --on-error reject").succeeds();
    assert_eq!(second.table("t"), ["1,a", "2,a"]);
}

#[test]
fn a_generated_group_is_kept() {
    let (copy, kafka) = (&Copy::new("sqlite"), Kafka::new(&[(T, 1)]));
    let group_after_run = |id| {
        kafka.upsert(T, 0, id, "a");
        kafka.consume(copy, "-t shop.public.t").succeeds();
        copy.rows("select value ->> 'group' from _cdc_meta where key like 'topic:%'").remove(0)
    };
    let group = group_after_run(1);
    assert_eq!(group_after_run(2), group);
    assert_eq!(kafka.committed(&group, T, 0), Some(2));
}

#[test]
fn latest_applies_to_the_first_run_alone() {
    let (copy, kafka) = (&Copy::new("duckdb"), Kafka::new(&[(T, 2)]));
    kafka.upsert(T, 0, 1, "old");
    kafka.consume(copy, "-t shop.public.t --from latest").ends(0, &["applied 0 events"]);
    kafka.upsert(T, 0, 2, "new");
    kafka.upsert(T, 1, 3, "new");
    kafka.consume(copy, "-t shop.public.t --from latest").succeeds();
    assert_eq!(copy.table("t"), ["2,new", "3,new"]);
}

#[test]
fn only_the_chosen_partitions_are_read() {
    let (copy, kafka) = (&Copy::new("sqlite"), Kafka::new(&[(T, 3)]));
    (0..3).for_each(|id| kafka.upsert(T, id as i32, id, "a"));
    kafka.consume(copy, "-t shop.public.t --partitions 0,3").fails(&["has no partition 3", "from 0 to 2"]);
    kafka.consume(copy, "-t shop.public.t --partitions 0,2").succeeds();
    assert_eq!(copy.table("t"), ["0,a", "2,a"]);
    kafka.consume(copy, "-t shop.public.t").succeeds();
    assert_eq!(copy.table("t"), ["0,a", "1,a", "2,a"]);
}

#[test]
fn a_pattern_takes_in_topics_that_come_later_from_their_start() {
    let (copy, kafka) = (&Copy::new("sqlite"), Kafka::new(&[(T, 1), ("other.public.x", 1)]));
    kafka.upsert(T, 0, 1, "a");
    kafka.upsert("other.public.x", 0, 1, "a");
    let running = kafka.follow(copy, &["-t", r"^shop\."]);
    await_rows(copy, "t", &["1,a"]);
    kafka.mock.create_topic(U, 2, 1).unwrap();
    kafka.upsert(U, 1, 7, "b");
    kafka.flush();
    await_rows(copy, "u", &["7,b"]);
    running.stop().ends(0, &["applied 2 events to 2 tables"]);

    kafka.mock.create_topic("shop.public.w", 1, 1).unwrap();
    kafka.upsert("shop.public.w", 0, 8, "c");
    kafka.consume(copy, "-t '^shop[.]' --from latest").succeeds();
    assert_eq!(copy.tables(), ["t", "u", "w"]);
    kafka.consume(copy, "-t ^nothing").fails(&["no topic matches ^nothing"]);
}

#[test]
fn a_tombstone_is_not_taken_for_that_of_an_equal_key_in_another_topic() {
    let (copy, kafka) = (&Copy::new("sqlite"), Kafka::new(&[(T, 1), (U, 1)]));
    [T, U].into_iter().for_each(|topic| kafka.upsert(topic, 0, 1, "a"));
    let running = kafka.follow(copy, &["-t", "shop.public.t,shop.public.u"]);
    ["t", "u"].into_iter().for_each(|table| await_rows(copy, table, &["1,a"]));
    kafka.send(T, 0, &key(1), &delete("t", 9, json!({"id": 1, "v": ""})));
    kafka.flush();
    await_rows(copy, "t", &[]);
    kafka.send(U, 0, &key(1), "");
    kafka.upsert(U, 0, 2, "b");
    kafka.flush();
    await_rows(copy, "u", &["2,b"]);
    running.stop().succeeds();
}

#[test]
fn a_schema_changes_in_mid_topic_and_bad_events_can_be_set_aside() {
    for way in ["--db $CDC_DB", "| cdc apply"] {
        on_each_engine(|copy| {
            let kafka = Kafka::new(&[(T, 1)]);
            kafka.upsert(T, 0, 1, "a");
            kafka.send(T, 0, &key(2), "{broken");
            kafka.send(T, 0, &key(3), &create("t", 3, json!({"id": 3, "v": "c", "added": 1.5})));
            for _ in 0..2 {
                kafka.read(copy, &format!("-t {T} --on-error reject {way}")).succeeds();
                assert_eq!(copy.table("t"), ["1,a,", "3,c,1.5"]);
                let places = copy.json("select place from _cdc_rejects");
                assert_eq!(places, json!([{"place": "topic shop.public.t, partition 0, offset 1"}]));
            }
        });
    }
}

#[test]
fn avro_datums_take_their_key_from_a_json_message_key() {
    let (copy, kafka) = (&Copy::new("duckdb"), Kafka::new(&[(T, 1)]));
    let fields = json!([{"name": "id", "type": "long"}, {"name": "v", "type": "string"}]);
    let row = json!({"type": "record", "name": "Value", "fields": fields});
    let fields = json!([{"name": "before", "type": ["null", row]}, {"name": "after", "type": ["null", "Value"]}, {"name": "op", "type": "string"}]);
    copy.write("t.avsc", json!({"type": "record", "name": "Envelope", "fields": fields}).to_string());
    for (id, datum) in [(1, b"\0\x02\x02\x02a\x02c"), (2, b"\0\x02\x04\x02b\x02c"), (1, b"\0\x02\x02\x02z\x02u")] {
        kafka.send_bytes(T, 0, Some(key(id).as_bytes()), Some(datum));
    }
    kafka.consume(copy, "-t shop.public.t --avro-schema t.avsc").succeeds();
    assert_eq!(copy.table("t"), ["1,z", "2,b"]);
}

#[test]
fn an_event_past_the_size_limit_stops_the_run() {
    let (copy, kafka) = (&Copy::new("sqlite"), Kafka::new(&[(T, 1)]));
    kafka.upsert(T, 0, 1, &"x".repeat(2000));
    kafka.consume(copy, "-t shop.public.t --max-event-size 1k").fails(&["offset 0", "--max-event-size"]);
}

#[test]
fn a_truncate_on_one_of_several_partitions_stops_the_run() {
    let (copy, kafka) = (&Copy::new("sqlite"), Kafka::new(&[(T, 2)]));
    kafka.upsert(T, 0, 1, "a");
    kafka.send(T, 0, "", &event("t", 5, "t", Value::Null, Value::Null));
    kafka.consume(copy, "-t shop.public.t").fails(&["one of several partitions"]);
}

#[test]
fn a_table_never_gets_only_the_rest_of_a_topic() {
    on_each_engine(|copy| {
        let kafka = Kafka::new(&[(T, 1)]);
        kafka.upsert(T, 0, 1, "a");
        kafka.consume(copy, "-t shop.public.t").succeeds();
        kafka.upsert(T, 0, 2, "b");
        kafka.consume(copy, "-t shop.public.t --table other").fails(&[r#"so "other" would lack them"#]);
        copy.run(&["query", "--write", "drop table t"], "").succeeds();
        kafka.consume(copy, "-t shop.public.t --table other").ends(0, &["starts over"]);
        assert_eq!(copy.table("other"), ["1,a", "2,b"]);
        kafka.consume(copy, "-t shop.public.t --table other").ends(0, &["applied 0 events"]);
    });
}

#[test]
fn a_topic_of_the_same_name_in_another_cluster_is_refused() {
    let copy = &Copy::new("sqlite");
    let (first, second) = (Kafka::new(&[(T, 1)]), Kafka::new(&[(T, 1)]));
    first.upsert(T, 0, 1, "a");
    (1..4).for_each(|id| second.upsert(T, 0, id, "b"));
    first.consume(copy, "-t shop.public.t").succeeds();
    second.consume(copy, "-t shop.public.t").fails(&["deleted and created again", "start a new database"]);
    second.read(copy, "-t shop.public.t | cdc apply").fails(&["deleted and created again"]);
    assert_eq!(copy.table("t"), ["1,a"]);
}

#[test]
fn a_broker_that_falls_silent_is_waited_for() {
    let (copy, kafka) = (&Copy::new("sqlite"), Kafka::new(&[(T, 1)]));
    kafka.upsert(T, 0, 1, "a");
    let mut running = kafka.follow(copy, &["-t", T]);
    let said = std::io::BufReader::new(running.0.as_mut().unwrap().stderr.take().unwrap());
    let mut said = std::io::BufRead::lines(said).map(Result::unwrap);
    let delay = |seconds| kafka.mock.broker_round_trip_time(1, std::time::Duration::from_secs(seconds)).unwrap();
    await_rows(copy, "t", &["1,a"]);
    delay(3600);
    assert!(said.any(|line| line.contains("waiting for Kafka")));
    delay(0);
    kafka.upsert(T, 0, 2, "b");
    kafka.flush();
    await_rows(copy, "t", &["1,a", "2,b"]);

    assert!(said.any(|line| line.contains("answers again")));
    delay(3600);
    assert!(said.any(|line| line.contains("waiting for Kafka")));
    running.stop().succeeds();
}

#[test]
fn a_broker_that_is_away_at_the_start_is_an_error() {
    let (copy, kafka) = (&Copy::new("sqlite"), Kafka::new(&[(T, 1)]));
    kafka.mock.broker_down(1).unwrap();
    kafka.consume(copy, "-t shop.public.t").fails(&[&format!("Kafka at {} does not answer", kafka.brokers)]);
}

#[test]
fn a_missing_topic_is_an_error_that_suggests_another() {
    let (copy, kafka) = (&Copy::new("sqlite"), Kafka::new(&[("shop.public.orders", 1)]));
    kafka
        .consume(copy, "-t shop.public.order")
        .fails(&["no topic shop.public.order", "did you mean shop.public.orders?"]);
}

#[test]
fn properties_come_from_flags_and_files_but_cannot_undo_the_guarantee() {
    let (copy, kafka) = (&Copy::new("sqlite"), Kafka::new(&[(T, 1)]));
    kafka.upsert(T, 0, 1, "a");
    kafka.flush();
    let file = format!("# comment\n\nmetadata.broker.list = {}\nauto.offset.reset=latest\n", kafka.brokers);
    copy.write("kcat.conf", file);
    let run = |flags: &str| copy.shell(&format!("cdc kafka-consume -e --db $CDC_DB -F kcat.conf -t {T} {flags}"), "");
    run("-X auto.offset.reset=earliest").ends(0, &["applied 1 event"]);

    for unsafe_setting in ["enable.auto.commit=true", "isolation.level=read_uncommitted", "enable.partition.eof=0"] {
        run(&format!("-X {unsafe_setting}")).ends(2, &["exactly once"]);
    }
    run("-t 'shop.*'").ends(2, &["starts with ^"]);
    run("--from 1700000000").ends(2, &["milliseconds"]);
    run("-X sasl.username=ada").ends(2, &["SASL_SSL needs a user name and a password"]);
    copy.write("slip.conf", "client.id=x\nsasl.pasword=hunter2\n");
    copy.write("bare.conf", "hunter2\n");
    for (flags, place) in [("-F slip.conf", "slip.conf:2"), ("-F bare.conf", "bare.conf:1"), ("-X hunter2", "-X")] {
        assert!(!run(flags).ends(2, &[place]).stderr.contains("hunter2"));
    }
}
