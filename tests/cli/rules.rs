//! The rules for changes, each on every engine.

use serde_json::Value::Null;
use serde_json::json;

use crate::support::*;

#[test]
fn the_last_change_to_a_key_wins_whatever_its_position() {
    on_each_engine(|copy| {
        let events = [
            create("t", 50, json!({"id": 1, "v": "a"})),
            create("t", 51, json!({"id": 2, "v": "b"})),
            update("t", 40, json!({"id": 1, "v": "c"})),
            delete("t", 30, json!({"id": 2, "v": ""})),
        ];
        copy.load("--key id", events.concat()).ends(0, &["applied 4 events to 1 table"]);
        assert_eq!(copy.table("t"), ["1,c"]);
    });
}

const UNCHANGED: &str = "__debezium_unavailable_value";

/// Loads the events in one commit and, in another database, one at a time. Then does both again.
fn lands_alike(flags: &str, events: &[String], table: &str, want: &[&str]) {
    for size in [1000, 1] {
        on_each_engine(|copy| {
            for _ in 0..2 {
                copy.shell(&format!("cdc decode {flags} | cdc apply --batch-size {size}"), events.concat()).succeeds();
                assert_eq!(copy.table(table), want, "in batches of {size}");
            }
        });
    }
}

#[test]
fn a_truncate_spares_what_follows_it() {
    let events = [create("t", 1, json!({"id": 1})), event("t", 2, "t", Null, Null), create("t", 3, json!({"id": 2}))];
    lands_alike("--key id", &events, "t", &["2"]);
    lands_alike("", &events, "t", &["2"]);
}

#[test]
fn an_update_that_changes_the_chosen_key_moves_the_row() {
    let events = [
        create("t", 1, json!({"id": 1, "email": "a", "bio": "long"})),
        event("t", 2, "u", json!({"id": 1, "email": "a"}), json!({"id": 1, "email": "b", "bio": UNCHANGED})),
    ];
    lands_alike("--key email", &events, "t", &["1,b,long"]);
}

#[test]
fn swapped_keys_keep_their_unsent_values_when_only_the_swap_comes_again() {
    let mv = |lsn, from: i32, to: i32| {
        delete("t", lsn, json!({"id": from})) + &create("t", lsn, json!({"id": to, "v": UNCHANGED}))
    };
    let rows = create("t", 1, json!({"id": 1, "v": "a"})) + &create("t", 2, json!({"id": 2, "v": "b"}));
    let swap = mv(3, 1, 9) + &mv(4, 2, 1) + &mv(5, 9, 2);
    on_each_engine(|copy| {
        for events in [&rows, &swap, &swap] {
            copy.load("--key id", events).succeeds();
        }
        assert_eq!(copy.table("t"), ["1,b", "2,a"]);
    });
}

#[test]
fn a_key_change_whose_halves_come_in_two_runs_keeps_its_unsent_value() {
    let first = create("t", 1, json!({"id": 1, "v": "a"}));
    let (touch, gone) = (update("t", 2, json!({"id": 1, "v": UNCHANGED})), delete("t", 3, json!({"id": 1})));
    let back = create("t", 3, json!({"id": 2, "v": UNCHANGED}));
    for second_run in [back.clone(), touch.clone() + &gone + &back] {
        on_each_engine(|copy| {
            copy.load("--key id", first.clone() + &touch + &gone).succeeds();
            copy.load("--key id", &second_run).succeeds();
            assert_eq!(copy.table("t"), ["2,a"]);
        });
    }
}

#[test]
fn an_unsent_value_with_no_stored_row_is_null_and_counted() {
    on_each_engine(|copy| {
        copy.load("--key id", update("t", 1, json!({"id": 1, "v": UNCHANGED}))).ends(0, &["warning: 1 value"]);
        assert_eq!(copy.json("select v from t"), json!([{"v": null}]));
    });
}

#[test]
fn a_keyless_table_tells_equal_rows_from_repeats() {
    let (row, other) = (create("t", 1, json!({"v": "x"})), create("other", 2, json!({"v": 0})));
    lands_alike("", &[row.clone(), row.clone()], "t", &["x", "x"]);
    lands_alike("", &[row.clone(), other, row.clone()], "t", &["x"]);
    lands_alike("", &[row.clone(), row.clone(), row, delete("t", 3, json!({"v": "x"}))], "t", &["x", "x"]);
}

#[test]
fn a_keyless_table_knows_its_events_after_its_columns_have_widened() {
    let events = [
        create("t", 1, json!({"a": 4, "b": null})),
        create("t", 2, json!({"a": 0.5, "b": 1, "c": true})),
        create("t", 3, json!({"a": "text", "b": 2})),
        delete("t", 4, json!({"a": 0.5, "b": 1, "c": true})),
    ];
    lands_alike("", &events, "t", &["4,,", "text,2,"]);
}

#[test]
fn a_new_snapshot_replaces_a_keyless_table() {
    let read = |lsn, v: &str| event("t", lsn, "r", Null, json!({"v": v}));
    lands_alike("", &[read(1, "a"), create("t", 2, json!({"v": "b"})), read(3, "b"), read(3, "c")], "t", &["b", "c"]);
}

#[test]
fn a_keyless_update_asks_for_a_key_and_the_same_file_then_takes_one() {
    on_each_engine(|copy| {
        let first = create("t", 1, json!({"n": 0, "order_id": 1}));
        copy.load("", &first).succeeds();
        let both = first + &update("t", 2, json!({"n": 5, "order_id": 1}));
        copy.load("", &both).fails(&["stdin:2", "no before image", "--key t=order_id"]);
        copy.load("--key order_id", &both).succeeds();
        assert_eq!(copy.table("t"), ["5,1"]);
    });
}

#[test]
fn a_key_that_the_stored_rows_break_is_refused() {
    on_each_engine(|copy| {
        let events = create("t", 1, json!({"id": 1, "n": 0})) + &create("t", 2, json!({"id": 2, "n": 0}));
        copy.load("", &events).succeeds();
        copy.load("--key n", &events).fails(&["not unique"]);
        assert_eq!(copy.table("t"), ["1,0", "2,0"]);
    });
}

#[test]
fn two_keys_that_disagree_are_an_error() {
    on_each_engine(|copy| {
        let row = create("t", 1, json!({"id": 1, "n": 2}));
        copy.load("--key n", format!("{{\"id\":1}}\t{row}")).fails(&["(n) by --key", "(id) in the message key"]);
        copy.load("--key id", &row).succeeds();
        copy.load("--key n", &row).fails(&["(id) in the database", "(n) by --key"]);
        copy.load("--key '*=n'", update("t", 2, json!({"id": 1, "n": 3}))).succeeds();
        assert_eq!(copy.table("t"), ["1,3"]);
    });
}

#[test]
fn a_key_with_no_table_binds_one_table_and_its_partitions() {
    let copy = Copy::new("sqlite");
    let row = |table| create(table, 1, json!({"id": 1}));
    copy.load("--key id", row("orders") + &row("users")).fails(&["stdin:2", "--key users=id"]);
    copy.shell("cdc decode | cdc apply --key id", row("orders") + &row("users")).fails(&["--key users=id"]);
    copy.load("--key id", row("orders") + &row("orders_2024")).succeeds();
}

#[test]
fn flags_on_apply_do_what_they_do_on_decode() {
    on_each_engine(|copy| {
        copy.write("s.sql", "create table t (price decimal(6,2), day date not null)");
        let events =
            r#"{"op":"c","after":{"id":1,"price":"BOI=","day":1}} {"op":"u","after":{"id":1,"price":"AQ==","day":2}}"#;
        copy.shell("cdc decode | cdc apply --table t --key id --schema s.sql", events).succeeds();
        assert_eq!(copy.rows("select id, price, day from t"), ["1,0.01,1970-01-03"]);
        copy.shell("cdc decode | cdc apply --schema s.sql", r#"{"op":"c","after":{"id":2}}"#)
            .fails(&["stdin:1", "NOT NULL"]);
    });
}

#[test]
fn source_tables_that_would_share_a_name_are_refused_until_one_is_renamed() {
    on_each_engine(|copy| {
        let events = create("Items", 1, json!({"id": 1})) + &create("items", 2, json!({"id": 2}));
        copy.load("", &events).fails(&["shop.public.items", "shop.public.Items", "--table"]);
        copy.load("--table Items=big_items", &events).succeeds();
        copy.load("", create("Items", 3, json!({"id": 3}))).succeeds();
        assert_eq!((copy.table("big_items"), copy.table("items")), (vec!["1".into(), "3".into()], vec!["2".into()]));
    });
}

#[test]
fn merged_shards_keep_their_order_and_refuse_a_truncate() {
    let row = |v: &str| json!({"id": 1, "v": v});
    let events = [
        create("a", 1, row("first")),
        delete("a", 2, row("")),
        create("b", 3, row("moved")),
        delete("b", 4, row("")),
        create("a", 5, row("back")),
    ];
    let flags = "--table a=t --table b=t --key t=id";
    lands_alike(flags, &events, "t", &["1,back"]);
    Copy::new("sqlite").load(flags, events.concat() + &event("b", 6, "t", Null, Null)).fails(&["stdin:6", "merged"]);
}

#[test]
fn a_truncate_among_partitions_stops_with_the_remedy() {
    let line = |partition, event: String| format!("Partition:{partition}\tOffset:0\t{event}");
    let events = line(0, create("t", 1, json!({"id": 1})))
        + &line(0, event("t", 3, "t", Null, Null))
        + &line(1, create("t", 2, json!({"id": 2})));
    for size in [1, 1000] {
        Copy::new("sqlite")
            .shell(&format!("cdc decode --key id | cdc apply --batch-size {size}"), &events)
            .fails(&["one partition"]);
    }
}

#[test]
fn a_table_that_cdc_did_not_create_takes_rows_but_is_not_altered_or_emptied() {
    on_each_engine(|copy| {
        copy.load("--allow-empty", "").succeeds();
        copy.run(
            &[
                "query",
                "--write",
                "create table t (id integer primary key, v text); insert into t values (1, 'own'), (2, 'own')",
            ],
            "",
        )
        .succeeds();
        copy.load("", update("t", 1, json!({"id": 1, "v": "new"}))).succeeds();
        let wider = create("t", 2, json!({"id": 3, "v": "x", "w": 1}));
        copy.load("", &wider).fails(&["\"w\"", "--adopt t"]);
        copy.load("", event("t", 3, "t", Null, Null)).fails(&["--adopt t"]);
        assert_eq!(copy.table("t"), ["1,new", "2,own"]);
        copy.shell("cdc decode | cdc apply --adopt t", &wider).succeeds();
        assert_eq!(copy.table("t"), ["1,new,", "2,own,", "3,x,1"]);
    });
}

#[test]
fn a_table_that_was_dropped_starts_afresh() {
    on_each_engine(|copy| {
        let row = create("t", 1, json!({"v": 1}));
        copy.load("", &row).succeeds();
        copy.run(&["query", "--write", "drop table t"], "").succeeds();
        copy.load("", &row).succeeds();
        assert_eq!(copy.table("t"), ["1"]);
    });
}

#[test]
fn a_newer_format_is_refused() {
    on_each_engine(|copy| {
        copy.load("", create("t", 1, json!({"v": 1}))).succeeds();
        copy.run(&["query", "--write", "update _cdc_meta set value = '99' where key = 'format_version'"], "")
            .succeeds();
        copy.load("", create("t", 2, json!({"v": 2}))).fails(&["newer", "upgrade cdc"]);
        copy.run(&["status"], "").fails(&["newer"]);
    });
}
