//! What an earlier version stored opens whole, and carries on. `tests/stored/N` holds the files of format version N, as
//! a killed server left them, and is never changed once that version is released.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::support::*;

const UNCHANGED: &str = "__debezium_unavailable_value";

fn folder(version: u32, engine: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/stored/{version}/{engine}"))
}

/// Events that only the stored bookkeeping can tell for repeats: a swap of two keys, and a keyless row of each type.
fn repeats() -> String {
    let mv = |lsn, from: i32, to: i32| {
        delete("users", lsn, json!({"id": from})) + &create("users", lsn, json!({"id": to, "bio": UNCHANGED}))
    };
    let visit = json!({"page": "é", "hits": 2, "share": 0.5, "bot": false, "tags": [1], "day": 19_782, "paid": "BOI=", "note": null});
    mv(3, 1, 9) + &mv(4, 2, 1) + &mv(5, 9, 2) + &create("visits", 6, visit)
}

const SCHEMA: &str =
    "create table users (id int primary key, bio text); create table visits (day date, paid decimal(6,2));
                      create view bios as select bio, count(*) as n from users group by bio;";

/// Makes the files of the current version. `UPDATE_STORED=N scripts/test stored` keeps them as version N.
fn store(copy: &Copy) {
    let users = create("users", 1, json!({"id": 1, "bio": "a"})) + &create("users", 2, json!({"id": 2, "bio": "b"}));
    let order = |id: u64| create("orders", 10 + id, json!({"id": id, "note": "n"}));
    copy.load("--schema s.sql --key orders=id --on-error reject", users + &repeats() + &order(1) + "oops\n").succeeds();
    let server = copy.serve(&[]);
    (2..=4).for_each(|id| server.post(order(id)).applied(1));
    server.signal(rustix::process::Signal::KILL);
    server.ended();
}

fn carries_on(copy: &Copy) {
    assert_eq!(copy.table("orders"), ["1,n", "2,n", "3,n", "4,n"]);
    copy.load("--schema s.sql", repeats() + &update("users", 7, json!({"id": 3, "bio": "a"}))).succeeds();
    assert_eq!(copy.table("users"), ["1,b", "2,a", "3,a"]);
    assert_eq!(copy.table("bios"), ["a,2", "b,1"]);
    assert_eq!(copy.rows("select day, paid, page, share from visits"), ["2024-02-29,12.50,é,0.5"]);
    assert_eq!(copy.json("select event from _cdc_rejects")[0]["event"], Value::from("oops"));
}

fn database_files(folder: &Path) -> impl Iterator<Item = (String, PathBuf)> {
    let entries = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_file());
    entries
        .map(|path| (path.file_name().unwrap().to_str().unwrap().to_owned(), path))
        .filter(|(name, _)| name.starts_with("copy."))
}

#[test]
fn what_this_version_and_each_released_one_stored_opens_whole() {
    on_each_engine(|copy| {
        copy.write("s.sql", SCHEMA);
        store(copy);
        if let Ok(version) = std::env::var("UPDATE_STORED") {
            let folder = folder(version.parse().unwrap(), copy.engine);
            std::fs::create_dir_all(&folder).unwrap();
            for (name, path) in
                database_files(&copy.path("")).filter(|(name, _)| !name.ends_with(".lock") && !name.ends_with("-shm"))
            {
                std::fs::write(
                    folder.join(name + ".zst"),
                    zstd::encode_all(std::fs::File::open(path).unwrap(), 19).unwrap(),
                )
                .unwrap();
            }
        }
        carries_on(copy);
        let current: u32 = copy.rows("select value from _cdc_meta where key = 'format_version'")[0].parse().unwrap();

        for version in 1..=current {
            let old = Copy::new(copy.engine);
            old.write("s.sql", SCHEMA);
            for (name, path) in database_files(&folder(version, copy.engine)) {
                old.write(name.trim_end_matches(".zst"), zstd::decode_all(std::fs::File::open(path).unwrap()).unwrap());
            }
            carries_on(&old);
        }
    });
}
