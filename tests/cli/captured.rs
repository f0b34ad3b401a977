//! Dumps from real Debezium. The values are those that `source.sql` put in.

use serde_json::json;

use crate::avro::registry;
use crate::support::*;

pub const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/captured");

/// Loads a dump whole, and again an event at a time, which must change nothing.
fn replay(copy: &Copy, flags: &str, file: &str) {
    let dump = || copy.tables().iter().map(|table| copy.table(table)).collect::<Vec<_>>();
    copy.load(&format!("{flags} {FOLDER}/{file}"), "").succeeds();
    let first = dump();
    copy.shell(&format!("cdc decode {flags} {FOLDER}/{file} | cdc apply --batch-size 1"), "").succeeds();
    assert_eq!(dump(), first);
}

#[test]
fn postgres_types_in_json_and_in_avro() {
    on_each_engine(|copy| {
        replay(copy, "--key '*=id'", "pg-types/events.ndjson.gz");
        let first = copy.rows(
            "select c_numeric, c_numeric_wide, c_date, c_ts6, c_tstz, c_bytea, c_bit10 from all_types where id = 101",
        );
        assert_eq!(
            first,
            [
                "1234.56,12345678901234567890.123456789012345678,2024-02-29,2024-02-29 13:14:15.123456,2024-02-29 07:44:15.123456+00:00,deadbeef00ff,1000000011"
            ]
        );
        assert_eq!(copy.rows("select count(*), count(c_interval) from all_types"), ["15,6"]);

        let schema = |path: &str| {
            std::fs::read_to_string(format!("{FOLDER}/pg-types-avro/schemas/{}.avsc", path.rsplit('/').next().unwrap()))
        };
        let (avro, url) =
            (Copy::new(copy.engine), registry(move |path, _| (200, json!({"schema": schema(path).unwrap()}))));
        replay(&avro, &format!("--key '*=id' --registry {url}"), "pg-types-avro/events.bin");
        assert_eq!(avro.table("all_types"), copy.table("all_types"));
    });
}

#[test]
fn mysql_takes_its_keys_from_schema_change_events() {
    on_each_engine(|copy| {
        replay(copy, "", "mysql-types/events.ndjson.gz");
        assert_eq!(copy.rows("select id from notes order by id"), ["1", "3", "20"]);
        assert_eq!(
            copy.rows("select c_time from all_types where id in (102, 103) order by id"),
            ["-838:59:59", "838:59:59"]
        );
    });
}

#[test]
fn toasted_values_survive_updates_and_key_changes() {
    on_each_engine(|copy| {
        replay(copy, "", "pg-toast-keyed/events.keyed.txt.gz");
        let sql = "select id from docs where length(body) > 1000 and length(hex(blob)) > 1000 and refs is not null order by id";
        assert_eq!(copy.rows(sql), ["1", "4", "30", "51"]);
    });
}

#[test]
fn a_redelivery_after_a_crash_doubles_no_keyless_row() {
    on_each_engine(|copy| {
        replay(copy, "--key accounts=id", "pg-concurrent/events.ndjson.gz");
        assert_eq!(copy.table("ledger"), ["a,-10", "b,20", "b,20"]);
    });
}

#[test]
fn awkward_names_and_mongodb_ids() {
    on_each_engine(|copy| {
        let keys =
            "--key '*=id' --key archive_items=sku --key group=order --key order_lines=order_id,line_no --key visits=";
        replay(copy, keys, "pg-keys/events.ndjson.gz");
        assert_eq!(copy.table("Order Details"), ["1,z,2.5,groß,dot"]);
        assert_eq!(copy.table("visits"), [",3", "/faq,", "/faq,", "/home,1", "/home,9"]);
        replay(copy, "", "mongodb-keyed/events.keyed.txt.gz");
        assert_eq!(
            copy.json("select _id from things order by 1"),
            json!([{"_id": "\"1\""}, {"_id": "1"}, {"_id": "2"}, {"_id": r#"{"k":1,"r":"eu"}"#}])
        );
    });
}
