//! Running `cdc serve`, and talking HTTP to it byte by byte.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use rustix::process::Signal;
use serde_json::Value;

use crate::support::{Copy, signal};

pub const JSON: &str = "Content-Type: application/json";

pub struct Server {
    child: Child,
    pub port: u16,
    log: Arc<Mutex<String>>,
    logging: Option<JoinHandle<()>>,
}

pub struct Answer {
    pub status: u16,
    pub head: String,
    pub body: Vec<u8>,
}

impl Copy {
    pub fn serve(&self, flags: &[&str]) -> Server {
        Server::start(&mut self.serve_command(flags))
    }

    pub fn serve_command(&self, flags: &[&str]) -> Command {
        let listen: &[&str] = if flags.contains(&"--listen") { &[] } else { &["--listen", "127.0.0.1:0"] };
        self.command(&[&["serve"], listen, flags].concat())
    }
}

impl Server {
    pub fn start(command: &mut Command) -> Server {
        let mut child = command.spawn().unwrap();
        let (mut lines, mut said) = (BufReader::new(child.stderr.take().unwrap()).lines(), String::new());
        let port = loop {
            let line = lines.next().unwrap_or_else(|| panic!("the server ended: {said}")).unwrap();
            said += &format!("{line}\n");
            if line.starts_with("listening on ") {
                break line.rsplit(':').next().unwrap().parse().unwrap();
            }
        };
        let log = Arc::new(Mutex::new(said));
        let own = log.clone();
        let logging =
            std::thread::spawn(move || lines.for_each(|line| *own.lock().unwrap() += &(line.unwrap() + "\n")));
        Server { child, port, log, logging: Some(logging) }
    }

    pub fn log(&self) -> String {
        self.log.lock().unwrap().clone()
    }

    pub fn connect(&self) -> TcpStream {
        TcpStream::connect(("127.0.0.1", self.port)).unwrap()
    }

    /// Sends a request's head, which declares a body of `length` bytes.
    pub fn begin(&self, target: &str, headers: &[&str], length: usize) -> TcpStream {
        let has = |name: &str| headers.iter().any(|header| header.starts_with(name));
        let mut head = format!("{target} HTTP/1.1\r\n");
        head += if has("Host:") { "" } else { "Host: localhost\r\n" };
        head += &if has("Transfer-Encoding:") { String::new() } else { format!("Content-Length: {length}\r\n") };
        head.extend(headers.iter().flat_map(|header| [header, "\r\n"]));
        let mut stream = self.connect();
        stream.write_all((head + "\r\n").as_bytes()).unwrap();
        stream
    }

    /// `None` says that the server died before it answered.
    pub fn try_send(&self, target: &str, headers: &[&str], body: impl AsRef<[u8]>) -> Option<Answer> {
        let mut stream = self.begin(target, headers, body.as_ref().len());
        stream.write_all(body.as_ref()).ok()?;
        Answer::read(&stream)
    }

    pub fn send(&self, target: &str, headers: &[&str], body: impl AsRef<[u8]>) -> Answer {
        self.try_send(target, headers, body).unwrap_or_else(|| panic!("no answer: {}", self.log()))
    }

    pub fn get(&self, path: &str) -> Answer {
        self.send(&format!("GET {path}"), &[], "")
    }

    /// Posts JSON to `/v1/cdc`.
    pub fn post(&self, body: impl AsRef<[u8]>) -> Answer {
        self.send("POST /v1/cdc", &[JSON], body)
    }

    pub fn post_to(&self, dataset: &str, body: impl AsRef<[u8]>) -> Answer {
        self.send(&format!("POST /v1/datasets/{dataset}/cdc"), &[JSON], body)
    }

    /// The rows of a query, as lines of CSV.
    #[track_caller]
    pub fn rows(&self, sql: &str) -> Vec<String> {
        self.send("POST /v1/sql", &["Accept: text/csv"], sql).ok().text().lines().skip(1).map(str::to_owned).collect()
    }

    pub fn signal(&self, which: Signal) {
        signal(&self.child, which);
    }

    /// Waits for the server's end, and returns its exit code and all that it said.
    pub fn ended(mut self) -> (Option<i32>, String) {
        let code = self.child.wait().unwrap().code();
        self.logging.take().unwrap().join().unwrap();
        assert!(!self.log().contains("panicked"), "{}", self.log());
        (code, self.log())
    }

    #[track_caller]
    pub fn stop(self) -> String {
        self.signal(Signal::TERM);
        let (code, log) = self.ended();
        assert_eq!(code, Some(0), "{log}");
        log
    }
}

/// Dropping a server is `kill -9`.
impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

impl Answer {
    pub fn read(stream: &TcpStream) -> Option<Answer> {
        let (mut reader, mut head) = (BufReader::new(stream), String::new());
        while !head.ends_with("\r\n\r\n") {
            reader.read_line(&mut head).ok().filter(|count| *count > 0)?;
        }
        let length = head.lines().find_map(|line| line.strip_prefix("Content-Length: ")).unwrap();
        let mut body = vec![0; length.parse().unwrap()];
        reader.read_exact(&mut body).ok()?;
        Some(Answer { status: head[9..12].parse().unwrap(), head, body })
    }

    pub fn text(&self) -> &str {
        std::str::from_utf8(&self.body).unwrap()
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap()
    }

    #[track_caller]
    pub fn ok(self) -> Answer {
        assert_eq!(self.status, 200, "{}", String::from_utf8_lossy(&self.body));
        self
    }

    #[track_caller]
    pub fn applied(self, events: u64) {
        assert_eq!(self.ok().json()["applied"], events);
    }

    #[track_caller]
    pub fn refused(self, status: u16, words: &str) {
        assert_eq!(self.status, status, "{}", self.text());
        assert!(self.json()["message"].as_str().unwrap().contains(words), "{words:?} is not in {}", self.text());
    }
}
