//! Dumps, from files or stdin, decoded on every core.
//!
//! Each worker reads the next chunk itself, so that it decodes bytes that are still in its own cache, and hands its
//! result on when all earlier chunks have been.

use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};

use super::input::{Input, open_file};
use crate::change::Changes;
use crate::decode::{Chunk, Decoder, History, Settings, Splitter, Turn};
use crate::progress::Progress;
use crate::{fault, limits, lock, stop};

/// Small enough to stay in the cache, large enough that a batch's fixed costs do not show.
const CHUNK_BYTES: usize = 2 * limits::MIB;

/// One writer cannot keep up with more.
const MAX_WORKERS: usize = 16;

/// Chunks are gathered up to these bounds, so that interleaved tables still make batches of some size.
const FLUSH_EVENTS: usize = 32_768;
const FLUSH_BYTES: usize = 16 * limits::MIB;

/// How long a pause in the input sends what has gathered on its way.
const PAUSE: Duration = Duration::from_millis(25);

pub struct FileOptions {
    /// `-` is stdin.
    pub paths: Vec<PathBuf>,
    pub allow_empty: bool,
    pub batch_size: Option<usize>,
    pub batch_time: Duration,
}

struct Reading {
    settings: Arc<Settings>,
    paths: Vec<PathBuf>,
    progress: Arc<Progress>,
    next_input: usize,
    current: Option<(Input, Splitter, bool)>,
    /// The start of an event that the last chunk did not reach the end of.
    carried: Vec<u8>,
    /// The last call took something, so more may be whole already.
    may_have_more: bool,
    next_ticket: u64,
    saw_content: bool,
}

#[derive(Default)]
struct Order {
    next_ticket: u64,
    history: History,
}

struct Shared {
    reading: Mutex<Reading>,
    order: Mutex<Order>,
    advanced: Condvar,
}

struct Ticket<'a> {
    shared: &'a Shared,
    number: u64,
    held: Option<MutexGuard<'a, Order>>,
}

impl Turn for Ticket<'_> {
    fn history(&mut self) -> &mut History {
        let wait =
            || self.shared.advanced.wait_while(lock(&self.shared.order), |order| order.next_ticket != self.number);
        &mut self.held.get_or_insert_with(|| wait().unwrap_or_else(PoisonError::into_inner)).history
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.history();
        self.held.iter_mut().for_each(|order| order.next_ticket += 1);
        self.held = None;
        self.shared.advanced.notify_all();
    }
}

impl Reading {
    /// Reads until there is something to split. Returns the number of bytes in `buffer`, or `None` at the very end.
    fn fill(&mut self, buffer: &mut Vec<u8>) -> Result<Option<usize>> {
        if self.current.is_none() {
            let Some(path) = self.paths.get(self.next_input) else { return Ok(None) };
            let input = Input::new(open_file(path)?, Some(self.progress.clone()))?;
            self.current = Some((input, Splitter::new(self.settings.clone(), self.next_input as u16), false));
            self.next_input += 1;
        }
        let (input, _, ended) = self.current.as_mut().expect("an input is open");
        let mut length = self.carried.len();
        // An event longer than a chunk is read in doubling steps, and is not copied for each.
        let wanted = length + CHUNK_BYTES.max(length.min(self.settings.max_event_bytes.saturating_sub(length)));
        if length > CHUNK_BYTES {
            std::mem::swap(buffer, &mut self.carried);
        } else {
            buffer.resize(buffer.len().max(length), 0);
            buffer[..length].copy_from_slice(&self.carried);
        }
        self.carried.clear();
        if !*ended && !self.may_have_more {
            buffer.resize(buffer.len().max(wanted), 0);
            let (count, at_end) = input.fill(&mut buffer[length..wanted])?;
            self.saw_content = self.saw_content || !buffer[length..length + count].trim_ascii().is_empty();
            (length, *ended) = (length + count, at_end);
        }
        Ok(Some(length))
    }

    fn next_chunk<'a>(&mut self, buffer: &'a mut Vec<u8>, scratch: &'a mut Vec<u8>) -> Result<Option<Chunk<'a>>> {
        let name = |reading: &Reading| {
            let index = reading.next_input - usize::from(reading.current.is_some());
            format!("cannot read {}", reading.settings.inputs.names[index])
        };
        let filled = self.fill(buffer).with_context(|| name(self));
        let Some(length) = filled.or_else(|error| if stop::requested() { Ok(None) } else { Err(error) })? else {
            return Ok(None);
        };
        let (_, splitter, ended) = self.current.as_mut().expect("an input is open");
        let (chunk, used) = splitter.split(&buffer[..length], *ended, scratch)?;
        self.may_have_more = used > 0 && used < length && splitter.stops_early();
        self.carried.extend_from_slice(&buffer[used..length]);
        if *ended && used == length {
            self.current = None;
        }
        Ok(Some(chunk))
    }
}

fn work(shared: &Shared, settings: Arc<Settings>, results: &Sender<Result<Changes>>) {
    let (mut decoder, mut buffer, mut scratch) = (Decoder::new(settings), Vec::new(), Vec::new());
    loop {
        let mut reading = lock(&shared.reading);
        let Some(chunk) = reading.next_chunk(&mut buffer, &mut scratch).transpose() else { return };
        let mut ticket = Ticket { shared, number: reading.next_ticket, held: None };
        reading.next_ticket += 1;
        if chunk.is_err() {
            (reading.current, reading.next_input) = (None, reading.paths.len());
        }
        drop(reading);
        let decoded = chunk.and_then(|chunk| decoder.decode(&chunk, &mut ticket));
        ticket.history();
        if results.send(decoded).is_err() {
            return;
        }
    }
}

/// Decodes the inputs in order, and hands the changes to `deliver` as they flow.
pub fn decode_files(
    settings: Settings,
    options: FileOptions,
    deliver: impl FnMut(Changes) -> Result<()>,
) -> Result<()> {
    // A missing file is found before any other is applied.
    let mut total = Some(0);
    for (path, name) in options.paths.iter().zip(&settings.inputs.names) {
        let metadata =
            if path.as_os_str() == "-" { open_file(path).and_then(|file| file.metadata()) } else { path.metadata() };
        let metadata = metadata.map_err(|error| fault!(Input, "cannot read {name}: {error}"; "check the path"))?;
        total = total.filter(|_| metadata.is_file()).map(|total| total + metadata.len());
    }
    let settings = Arc::new(settings);
    let reading = Reading {
        settings: settings.clone(),
        paths: options.paths.clone(),
        progress: Arc::new(Progress::bytes(total)),
        next_input: 0,
        current: None,
        carried: Vec::new(),
        may_have_more: false,
        next_ticket: 0,
        saw_content: false,
    };
    let shared = Arc::new(Shared { reading: Mutex::new(reading), order: Mutex::default(), advanced: Condvar::new() });
    let cores = crate::parallel::cores().min(MAX_WORKERS);
    let (sender, results) = crossbeam_channel::bounded(2 * cores);
    // The workers are not waited for after an error, as one may be waiting for input that never comes.
    let start = |_| {
        let (shared, settings, sender) = (shared.clone(), settings.clone(), sender.clone());
        crate::spawn("decode", move || work(&shared, settings, &sender))
    };
    let workers: Vec<_> = (0..cores).map(start).collect::<Result<_>>()?;
    drop(sender);
    gather(&results, &options, deliver)?;
    workers
        .into_iter()
        .try_for_each(|worker| worker.join().map_err(|_| anyhow::anyhow!("a decoding thread failed")))?;

    lock(&shared.order).history.bindings.report_unused(&settings.rules);
    if !lock(&shared.reading).saw_content && !options.allow_empty && !stop::requested() {
        return Err(
            fault!(Input, "the input is empty"; "check the command or the file that it comes from, or pass --allow-empty"),
        );
    }
    Ok(())
}

fn gather(
    results: &Receiver<Result<Changes>>,
    options: &FileOptions,
    mut deliver: impl FnMut(Changes) -> Result<()>,
) -> Result<()> {
    let most = options.batch_size.unwrap_or(usize::MAX);
    let (mut pending, mut events, mut bytes, mut deadline) = (Changes::default(), 0, 0, None::<Instant>);
    loop {
        let received = match deadline {
            Some(deadline) => results.recv_deadline(deadline.min(Instant::now() + PAUSE)),
            None => results.recv().map_err(RecvTimeoutError::from),
        };
        let ended = matches!(received, Err(RecvTimeoutError::Disconnected));
        if let Ok(changes) = received {
            let changes = changes?;
            (events, bytes) = (events + changes.events(), bytes + changes.bytes());
            pending.append(changes);
            let due = *deadline.get_or_insert_with(|| Instant::now() + options.batch_time);
            if events < most.min(FLUSH_EVENTS) && bytes < FLUSH_BYTES && Instant::now() < due {
                continue;
            }
        }
        while !pending.batches.is_empty() {
            deliver(pending.take_front(most))?;
        }
        (pending, events, bytes, deadline) = (Changes::default(), 0, 0, None);
        if ended {
            return Ok(());
        }
    }
}
