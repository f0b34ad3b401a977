//! The rules for changes, each on every engine.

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
