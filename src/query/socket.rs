//! The Unix socket on which a DuckDB file's writer answers queries, since no other process can open the file.
//!
//! The client sends its SQL as one line of JSON. The answer is a zero and an Arrow stream, if the query gets that
//! far, and then one line of JSON: null, or an error with its hint.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use arrow::datatypes::{Field, Schema};
use arrow_ipc::reader::StreamReader;
use arrow_ipc::writer::StreamWriter;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketType};

use crate::engine::{Location, Query, Readers, Rows, Sink};
use crate::report::{self, Blame, Fault};
use crate::{fault, limits};

/// A socket's path has room for little more than this.
const MAX_PATH_BYTES: usize = 100;

/// How long a closing writer lets running queries go on.
const PATIENCE: Duration = Duration::from_secs(2);

fn socket_path(location: &Location) -> PathBuf {
    let name = location.path.file_name().unwrap_or_default().as_encoded_bytes();
    let short = || location.path.with_file_name(format!(".cdc-{:016x}.sock", xxhash_rust::xxh3::xxh3_64(name)));
    if name.len() > MAX_PATH_BYTES / 2 { short() } else { location.beside(".sock") }
}

/// Calls `reach` with a path to the socket that is short enough, however deep its folder lies.
fn by_short_path<T>(path: &Path, reach: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let (Some(folder), Some(name), true) = (path.parent(), path.file_name(), path.as_os_str().len() > MAX_PATH_BYTES)
    else {
        return reach(path);
    };
    let folder = File::open(folder)?;
    reach(&Path::new("/proc/self/fd").join(folder.as_raw_fd().to_string()).join(name))
}

fn listen(path: &Path) -> io::Result<UnixListener> {
    // The caller holds the writer's lock, so a socket that is there has been left by a crash.
    if path.symlink_metadata().is_ok_and(|found| found.file_type().is_socket()) {
        std::fs::remove_file(path)?;
    }
    let socket: OwnedFd = rustix::net::socket(AddressFamily::UNIX, SocketType::STREAM, None)?;
    by_short_path(path, |path| Ok(rustix::net::bind(&socket, &SocketAddrUnix::new(path)?)?))?;
    // Nobody can connect before the socket listens.
    std::fs::set_permissions(path, PermissionsExt::from_mode(0o600))?;
    rustix::net::listen(&socket, 128)?;
    Ok(socket.into())
}

pub struct QueryServer {
    path: PathBuf,
    closing: Arc<AtomicBool>,
    accepting: Option<JoinHandle<()>>,
}

impl QueryServer {
    pub fn start(location: &Location, readers: Readers) -> Result<QueryServer> {
        let (path, closing) = (socket_path(location), Arc::new(AtomicBool::new(false)));
        let accepting = match listen(&path) {
            Ok(listener) => {
                let closing = closing.clone();
                Some(crate::spawn("queries", move || accept(&listener, &readers, &closing))?)
            }
            // Some file systems have no sockets, which is no reason not to write to them.
            Err(error) => {
                report::notice(&format!(
                    "queries must wait until this ends, as {} cannot be made: {error}",
                    path.display()
                ));
                None
            }
        };
        Ok(QueryServer { path, closing, accepting })
    }
}

impl Drop for QueryServer {
    fn drop(&mut self) {
        let Some(accepting) = self.accepting.take() else { return };
        self.closing.store(true, Ordering::Relaxed);
        let woken = by_short_path(&self.path, |path| UnixStream::connect(path)).is_ok();
        let _ = std::fs::remove_file(&self.path);
        if woken {
            let _ = accepting.join();
        }
    }
}

fn accept(listener: &UnixListener, readers: &Readers, closing: &AtomicBool) {
    let mut running: Vec<JoinHandle<()>> = Vec::new();
    for client in listener.incoming() {
        if closing.load(Ordering::Relaxed) {
            break;
        }
        running.retain(|answer| !answer.is_finished());
        let readers = readers.clone();
        // A client that has gone needs no answer, and one that gets none tries again.
        match client
            .map_err(Into::into)
            .and_then(|client| crate::spawn("query", move || drop(answer(&client, &readers))))
        {
            Ok(answer) => running.push(answer),
            Err(_) => std::thread::sleep(Duration::from_millis(50)),
        }
    }
    let started = Instant::now();
    while running.iter().any(|answer| !answer.is_finished()) && started.elapsed() < PATIENCE {
        std::thread::sleep(Duration::from_millis(2));
    }
}

struct Forwarding<'a> {
    client: &'a UnixStream,
    stream: Option<StreamWriter<BufWriter<&'a UnixStream>>>,
}

impl Sink for Forwarding<'_> {
    fn columns(&mut self, fields: &[Field]) -> Result<()> {
        self.client.write_all(&[0])?;
        self.stream = Some(StreamWriter::try_new_buffered(self.client, &Schema::new(fields.to_vec()))?);
        Ok(())
    }

    fn rows(&mut self, rows: Rows) -> Result<()> {
        let (Some(stream), Rows::Arrow(batch)) = (&mut self.stream, rows) else {
            unreachable!("DuckDB gives columns and then Arrow")
        };
        Ok(stream.write(&batch)?)
    }
}

fn answer(mut client: &UnixStream, readers: &Readers) -> Result<()> {
    let mut line = String::new();
    BufReader::new(client).take(limits::REQUEST_BYTES as u64).read_line(&mut line)?;
    let sql: String = serde_json::from_str(&line)?;
    let has_gone = move || {
        poll(&mut [PollFd::new(client, PollFlags::IN)], Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    };
    let mut sink = Forwarding { client, stream: None };
    let ran = readers().and_then(|mut reader| {
        reader.query(&Query { sql: &sql, is_abandoned: Some(&has_gone), ..Query::default() }, &mut sink)
    });
    if let Some(stream) = sink.stream {
        stream.into_inner()?.flush()?;
    }
    let failure = ran.err().map(|error| (format!("{error:#}"), report::hint(&error).map(str::to_owned)));
    Ok(writeln!(client, "{}", serde_json::to_string(&failure)?)?)
}

/// Has the database's writer run the query. Returns false if there is none, or it closed before answering.
pub fn ask(location: &Location, sql: &str, sink: &mut dyn Sink) -> Result<bool> {
    let writer = match by_short_path(&socket_path(location), |path| UnixStream::connect(path)) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied && location.beside(".lock").exists() => {
            return Err(
                fault!(Surroundings, "{} is being written by another user's cdc", location.shown; "run this as that user"),
            );
        }
        Err(_) => return Ok(false),
        Ok(writer) => writer,
    };
    let mut answer = BufReader::with_capacity(limits::MIB / 4, &writer);
    let asked = writeln!(&writer, "{}", serde_json::to_string(sql)?);
    let Ok(Some(first)) = asked.and_then(|()| answer.fill_buf()).map(|bytes| bytes.first().copied()) else {
        return Ok(false);
    };
    let cut_off = || format!("the cdc that was writing {} ended before the query did; run it again", location.shown);
    if first == 0 {
        answer.consume(1);
        let mut stream = StreamReader::try_new(&mut answer, None).with_context(cut_off)?;
        sink.columns(&stream.schema().fields().iter().map(|field| (**field).clone()).collect::<Vec<_>>())?;
        stream.try_for_each(|batch| sink.rows(Rows::Arrow(batch.with_context(cut_off)?)))?;
    }
    let mut line = String::new();
    answer.read_line(&mut line).with_context(cut_off)?;
    match serde_json::from_str(&line).with_context(cut_off)? {
        Some((message, hint)) => Err(Fault::error(Blame::Input, message, hint)),
        None => Ok(true),
    }
}
