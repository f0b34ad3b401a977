//! Running `cdc` in a scratch folder, on each engine.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

pub const CDC: &str = env!("CARGO_BIN_EXE_cdc");

/// A scratch folder, and the database in it that `$CDC_DB` names.
pub struct Copy {
    folder: tempfile::TempDir,
    pub engine: &'static str,
}

pub struct Outcome {
    /// Of the last command in a pipe that failed. `None` is death by a signal.
    pub status: Option<i32>,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

pub fn on_each_engine(test: impl Fn(&Copy)) {
    for engine in ["duckdb", "sqlite"] {
        println!("on {engine}");
        test(&Copy::new(engine));
    }
}

impl Copy {
    pub fn new(engine: &'static str) -> Copy {
        Copy { folder: tempfile::tempdir().unwrap(), engine }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn db(&self) -> PathBuf {
        self.path(&format!("copy.{}", self.engine))
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), content).unwrap();
    }

    fn prepared(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        let path = format!("{}:{}", Path::new(CDC).parent().unwrap().display(), std::env::var("PATH").unwrap());
        command
            .current_dir(&self.folder)
            .env("CDC_DB", self.db())
            .env("PATH", path)
            .env("NO_PROXY", "127.0.0.1,localhost");
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// `cdc` with all three of its streams piped.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = self.prepared(CDC);
        command.args(args);
        command
    }

    pub fn run(&self, args: &[&str], stdin: impl AsRef<[u8]>) -> Outcome {
        finish(self.command(args).spawn().unwrap(), stdin.as_ref())
    }

    /// A bash script, with `cdc` on its PATH.
    pub fn shell(&self, script: &str, stdin: impl AsRef<[u8]>) -> Outcome {
        finish(self.prepared("bash").args(["-o", "pipefail", "-c", script]).spawn().unwrap(), stdin.as_ref())
    }

    /// `cdc decode FLAGS | cdc apply`
    pub fn load(&self, flags: &str, events: impl AsRef<[u8]>) -> Outcome {
        self.shell(&format!("cdc decode {flags} | cdc apply"), events)
    }

    /// The rows of a query, as lines of CSV.
    pub fn rows(&self, sql: &str) -> Vec<String> {
        self.run(&["query", sql], "").succeeds().text().lines().skip(1).map(str::to_owned).collect()
    }

    pub fn json(&self, sql: &str) -> Value {
        serde_json::from_slice(&self.run(&["query", "--format", "json", sql], "").succeeds().stdout).unwrap()
    }

    /// A table's rows as sorted lines of CSV.
    pub fn table(&self, name: &str) -> Vec<String> {
        let mut rows = self.rows(&format!("select * from \"{}\"", name.replace('"', "\"\"")));
        rows.sort();
        rows
    }

    pub fn tables(&self) -> Vec<String> {
        self.rows("select name from sqlite_master where type = 'table' and substr(name, 1, 5) <> '_cdc_' order by 1")
    }
}

/// Feeds a child and waits for it.
pub fn finish(mut child: Child, stdin: &[u8]) -> Outcome {
    let input = child.stdin.take();
    let output = std::thread::scope(|scope| {
        // A command that fails early does not read it all.
        scope.spawn(move || input.map(|mut input| input.write_all(stdin)));
        child.wait_with_output().unwrap()
    });
    let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(!stderr.contains("panicked"), "{stderr}");
    Outcome { status: output.status.code(), stdout: output.stdout, stderr }
}

impl Outcome {
    #[track_caller]
    pub fn succeeds(self) -> Outcome {
        self.ends(0, &[])
    }

    /// Exit 1, with each of these on stderr.
    #[track_caller]
    pub fn fails(self, words: &[&str]) -> Outcome {
        self.ends(1, words)
    }

    #[track_caller]
    pub fn ends(self, status: i32, words: &[&str]) -> Outcome {
        assert_eq!(self.status, Some(status), "{}", self.stderr);
        for word in words {
            assert!(self.stderr.contains(word), "{word:?} is not in: {}", self.stderr);
        }
        self
    }

    pub fn text(&self) -> &str {
        std::str::from_utf8(&self.stdout).unwrap()
    }
}

pub fn signal(child: &Child, signal: rustix::process::Signal) {
    rustix::process::kill_process(rustix::process::Pid::from_child(child), signal).unwrap();
}

/// Waits for something that must come. The limit only keeps a broken test from hanging.
#[track_caller]
pub fn eventually(what: &str, mut has_come: impl FnMut() -> bool) {
    let started = Instant::now();
    while !has_come() {
        assert!(started.elapsed() < Duration::from_secs(120), "still waiting for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// A PostgreSQL event with no schema, as one line.
pub fn event(table: &str, lsn: u64, op: &str, before: Value, after: Value) -> String {
    let source = json!({"connector": "postgresql", "ts_ms": 1_700_000_000_000 + lsn, "db": "shop", "schema": "public", "table": table, "lsn": lsn});
    format!("{}\n", json!({"before": before, "after": after, "source": source, "op": op}))
}

pub fn create(table: &str, lsn: u64, row: Value) -> String {
    event(table, lsn, "c", Value::Null, row)
}

/// An update with no before image.
pub fn update(table: &str, lsn: u64, row: Value) -> String {
    event(table, lsn, "u", Value::Null, row)
}

pub fn delete(table: &str, lsn: u64, row: Value) -> String {
    event(table, lsn, "d", row, Value::Null)
}
