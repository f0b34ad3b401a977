//! One database of a server: the queue in front of it, and how what waits there becomes durable.
//!
//! Changes become durable in the order of their submission, a group at a time. A submitter writes a group to the
//! journal itself, which spares it two changes of thread. What may fail is left to the writer's thread, which also
//! merges the journal: soon, before any query, and ahead of whatever it commits itself.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError, RwLock, RwLockReadGuard, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use arrow::array::UInt64Array;

use super::http::Refusal;
use super::writing;
use crate::apply::{Journal, Outline, RUN_BITS, Settings, Weight, Writer};
use crate::change::{Changes, Detail};
use crate::config::Tuning;
use crate::engine::{EngineKind, Location, Reader, Readers};
use crate::{fault, limits, lock, report};

/// The most that may wait for a commit, and the most that may wait in the journal.
const QUEUE_BYTES: usize = 256 * limits::MIB;
const JOURNAL_BYTES: usize = 128 * limits::MIB;

/// Beside this much, the cost of a commit does not show, and writing it twice would.
const DIRECT_BYTES: usize = 8 * limits::MIB;

/// Leaves a merge time to end within a second of its first event.
const MERGE_AFTER: Duration = Duration::from_millis(600);

#[derive(Default)]
pub struct Submission {
    pub changes: Changes,
    /// Which of the server's inputs they come from. Each numbers its own runs.
    pub input: u16,
    /// A bookkeeping value to store with them, unless they go by the journal.
    pub note: Option<(String, String)>,
    /// Their sender has started again since the last server heard from it.
    pub is_new_sender: bool,
}

/// Where the answer to a submission will be.
#[derive(Clone, Default)]
pub struct Ticket(Arc<OnceLock<Result<(), Refusal>>>);

pub(super) struct Job {
    pub submission: Submission,
    weight: Weight,
    ticket: Ticket,
    /// It is for the writer's thread, and not for the journal.
    is_direct: bool,
}

impl Job {
    pub fn answer(&self, outcome: Result<(), Refusal>) {
        let _ = self.ticket.0.set(outcome);
    }
}

/// Changes that have been acknowledged and are yet to be merged.
#[derive(Clone, Default)]
pub(super) struct Backlog {
    pub changes: Changes,
    /// The journal's id of the last of them.
    pub last_id: Option<i64>,
    bytes: usize,
    /// How many groups have been acknowledged since the start, up to the last of these.
    groups: u64,
}

/// What the writer's thread is to do next. Both parts may be empty.
pub(super) struct Work {
    pub backlog: Backlog,
    pub jobs: Vec<Job>,
}

#[derive(Default)]
struct State {
    queue: VecDeque<Job>,
    queued_bytes: usize,
    next_sequence: u64,
    /// A group has been taken from the queue, and is not durable yet.
    is_busy: bool,
    last_start: Option<Instant>,
    backlog: Backlog,
    merge_due: Option<Instant>,
    merged_groups: u64,
    merged_id: i64,
    /// How many merges have failed, and why the last one did if none has passed since.
    failed_merges: u64,
    failure: Option<String>,
    is_closing: bool,
}

pub struct Store {
    pub location: Location,
    tuning: Tuning,
    /// What is due then is due at once.
    opened_at: Instant,
    state: Mutex<State>,
    /// Wakes submitters and queries.
    answered: Condvar,
    /// Wakes the writer's thread.
    has_work: Condvar,
    pub(super) outline: RwLock<Outline>,
    journal: Mutex<Option<Journal>>,
    readers: Mutex<Option<Readers>>,
    writer: Mutex<Option<JoinHandle<Result<()>>>>,
}

fn wait_until<'a>(signal: &Condvar, state: MutexGuard<'a, State>, until: Option<Instant>) -> MutexGuard<'a, State> {
    let left = until.map_or(Duration::from_secs(3600), |until| until.saturating_duration_since(Instant::now()));
    signal.wait_timeout(state, left).unwrap_or_else(PoisonError::into_inner).0
}

impl Store {
    pub fn open(location: Location, settings: Settings, tuning: Tuning) -> Result<Arc<Store>> {
        let opened = Arc::new(OnceLock::<Weak<Store>>::new());
        let own = opened.clone();
        let catch_up = move || own.get().and_then(Weak::upgrade).map_or(Ok(()), |store| store.catch_up());
        let mut writer = Writer::open_deferring(&location, settings, catch_up)?;
        let is_duckdb = location.kind == EngineKind::Duckdb;
        let outline = Outline::of(&mut writer.applier, is_duckdb)?;
        let journal = (is_duckdb && !location.is_in_memory()).then(|| Journal::create(&location, &mut writer.applier));
        let store = Arc::new(Store {
            location,
            tuning,
            opened_at: Instant::now(),
            state: Mutex::default(),
            answered: Condvar::new(),
            has_work: Condvar::new(),
            outline: RwLock::new(outline),
            journal: Mutex::new(journal.transpose()?),
            readers: Mutex::new(Some(writer.readers())),
            writer: Mutex::default(),
        });
        opened.get_or_init(|| Arc::downgrade(&store));
        let own = store.clone();
        *lock(&store.writer) = Some(crate::spawn("write", move || writing::run(&own, writer))?);
        Ok(store)
    }

    /// The bookkeeping as of the last commit.
    pub fn outline(&self) -> RwLockReadGuard<'_, Outline> {
        self.outline.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// A reader that sees all that has been acknowledged.
    pub fn reader(&self) -> Result<Box<dyn Reader>> {
        let readers = lock(&self.readers).clone();
        readers.ok_or_else(|| fault!(Surroundings, "the server is stopping"))?()
    }

    /// Why the database cannot be written, if it cannot.
    pub fn failure(&self) -> Option<String> {
        lock(&self.state).failure.clone()
    }

    /// The bytes that wait for a commit, and those that wait for a merge.
    pub fn waiting_bytes(&self) -> (usize, usize) {
        let state = lock(&self.state);
        (state.queued_bytes, state.backlog.bytes)
    }

    /// For a background source: waits for room, and returns once the changes are durable.
    pub fn commit(&self, submission: Submission) -> Result<(), Refusal> {
        let full = |state: &mut State| self.is_full(state) && !state.is_closing;
        let state = self.answered.wait_while(lock(&self.state), full).unwrap_or_else(PoisonError::into_inner);
        let ticket = self.enqueue(state, submission)?;
        self.wait(&ticket, None).expect("only a deadline leaves no answer")
    }

    /// Gives the changes their place in the queue, unless it is full. The caller must go on to [`Store::wait`].
    pub fn submit(&self, submission: Submission) -> Result<Ticket, Refusal> {
        let state = lock(&self.state);
        if self.is_full(&state) {
            return Err(Refusal::new(503, "too many requests are waiting for the database; send this one again"));
        }
        self.enqueue(state, submission)
    }

    fn is_full(&self, state: &State) -> bool {
        state.queue.len() >= self.tuning.waiting || state.queued_bytes >= QUEUE_BYTES
    }

    fn enqueue(&self, mut state: MutexGuard<State>, mut submission: Submission) -> Result<Ticket, Refusal> {
        if state.is_closing {
            return Err(Refusal::stopping());
        }
        state.next_sequence = renumber(&mut submission, state.next_sequence);
        let (weight, ticket) = (Weight::of(&submission.changes), Ticket::default());
        // The journal keeps no offsets.
        let is_direct = self.location.kind != EngineKind::Duckdb
            || !submission.changes.progress.is_empty()
            || weight.bytes > DIRECT_BYTES
            || submission.is_new_sender;
        state.queued_bytes += weight.bytes;
        state.queue.push_back(Job { submission, weight, ticket: ticket.clone(), is_direct });
        Ok(ticket)
    }

    /// The answer, or `None` if the deadline passes in the midst of the commit.
    pub fn wait(&self, ticket: &Ticket, deadline: Option<Instant>) -> Option<Result<(), Refusal>> {
        let mut state = lock(&self.state);
        loop {
            if let Some(outcome) = ticket.0.get() {
                return Some(outcome.clone());
            }
            let due = self.group_due(&state);
            match due.filter(|due| *due <= Instant::now()).map(|_| self.is_for_writer(&state)) {
                Some(false) => {
                    state = self.write_journal(state);
                    continue;
                }
                Some(true) => self.has_work.notify_one(),
                None => {}
            }
            if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                let at = state.queue.iter().position(|job| Arc::ptr_eq(&job.ticket.0, &ticket.0))?;
                state.queued_bytes -= state.queue.remove(at)?.weight.bytes;
                self.answered.notify_all();
                let refusal = Refusal::new(504, "the request waited too long for the database, and was not applied");
                return Some(ticket.0.get_or_init(|| Err(refusal)).clone());
            }
            let lingering = due.filter(|due| *due > Instant::now());
            state = wait_until(&self.answered, state, [deadline, lingering].into_iter().flatten().min());
        }
    }

    /// When the front of the queue is to be taken, if nothing is in its way.
    fn group_due(&self, state: &State) -> Option<Instant> {
        state.queue.front().filter(|_| !state.is_busy)?;
        let Tuning { linger, requests, .. } = self.tuning;
        let is_whole = || state.queue.len() >= requests || self.group_length(state) < state.queue.len();
        let lingers = !linger.is_zero() && !state.is_closing && !is_whole() && !self.is_full(state);
        Some(state.last_start.filter(|_| lingers).map_or(self.opened_at, |start| start + linger))
    }

    fn is_for_writer(&self, state: &State) -> bool {
        state.queue[0].is_direct || state.backlog.bytes >= JOURNAL_BYTES || state.failure.is_some() || state.is_closing
    }

    fn group_length(&self, state: &State) -> usize {
        let mut sum = Weight::default();
        let fits = |job: &&Job| {
            sum = Weight { events: sum.events + job.weight.events, bytes: sum.bytes + job.weight.bytes };
            sum.events <= self.tuning.events && sum.bytes <= self.tuning.bytes
        };
        state.queue.iter().take(self.tuning.requests).take_while(fits).count().max(1)
    }

    fn take_group(&self, state: &mut State) -> Vec<Job> {
        let jobs: Vec<Job> = state.queue.drain(..self.group_length(state)).collect();
        state.queued_bytes -= jobs.iter().map(|job| job.weight.bytes).sum::<usize>();
        state.is_busy = true;
        jobs
    }

    /// Journals the next group as far as it cannot fail, and leaves the rest of it to the writer's thread.
    fn write_journal<'a>(&'a self, mut state: MutexGuard<'a, State>) -> MutexGuard<'a, State> {
        let (mut jobs, merged_id, started) = (self.take_group(&mut state), state.merged_id, Instant::now());
        drop(state);
        let (outline, mut deferred, mut count) = (self.outline(), Changes::default(), 0);
        for changes in jobs.iter().map_while(|job| outline.defer(&job.submission.changes).filter(|_| !job.is_direct)) {
            deferred.append(changes);
            count += 1;
        }
        drop(outline);
        let append = |journal: &mut Journal| journal.append(&deferred, merged_id);
        let written = lock(&self.journal).as_mut().filter(|_| count > 0).map(append).transpose();
        let (written, bytes) = (written.map_err(Refusal::from), Weight::of(&deferred).bytes);

        let mut state = lock(&self.state);
        for job in jobs.split_off(count).into_iter().rev() {
            state.queued_bytes += job.weight.bytes;
            state.queue.push_front(Job { is_direct: true, ..job });
        }
        if let (Ok(id), 1..) = (&written, count) {
            let backlog = &mut state.backlog;
            backlog.changes.append(deferred);
            (backlog.last_id, backlog.bytes, backlog.groups) = (*id, backlog.bytes + bytes, backlog.groups + 1);
            state.last_start = Some(started);
            let due = if state.backlog.bytes > JOURNAL_BYTES / 2 { self.opened_at } else { started + MERGE_AFTER };
            self.merge_by(&mut state, due);
        }
        jobs.iter().for_each(|job| job.answer(written.clone().map(drop)));
        state.is_busy = false;
        self.answered.notify_all();
        if state.is_closing || state.queue.front().is_some_and(|job| job.is_direct) {
            self.has_work.notify_one();
        }
        state
    }

    fn merge_by(&self, state: &mut State, due: Instant) {
        if state.merge_due.is_none_or(|later| due < later) {
            state.merge_due = Some(due);
            self.has_work.notify_one();
        }
    }

    /// Waits until all that has been acknowledged is in the database.
    fn catch_up(&self) -> Result<()> {
        let mut state = lock(&self.state);
        let (wanted, failed_merges) = (state.backlog.groups, state.failed_merges);
        while state.merged_groups < wanted {
            if let Some(failure) =
                state.failure.as_ref().filter(|_| state.failed_merges > failed_merges || state.is_closing)
            {
                return Err(fault!(Surroundings, "{failure}"));
            }
            if !state.backlog.changes.is_empty() {
                self.merge_by(&mut state, self.opened_at);
            }
            state = wait_until(&self.answered, state, None);
        }
        Ok(())
    }

    /// For the writer's thread. `None` says that the store is closed, and that nothing more can be done.
    pub(super) fn next_work(&self) -> Option<Work> {
        let mut state = lock(&self.state);
        loop {
            let now = Instant::now();
            let has_group = self.group_due(&state).is_some_and(|due| due <= now) && self.is_for_writer(&state);
            let has_backlog = !state.backlog.changes.is_empty();
            let is_last_chance = state.is_closing && state.failure.is_none();
            if has_group || (has_backlog && (is_last_chance || state.merge_due.is_some_and(|due| due <= now))) {
                let jobs = if has_group { self.take_group(&mut state) } else { Vec::new() };
                state.last_start = if has_group { Some(now) } else { state.last_start };
                let next = Backlog { groups: state.backlog.groups, ..Backlog::default() };
                state.merge_due = None;
                return Some(Work { backlog: std::mem::replace(&mut state.backlog, next), jobs });
            }
            if state.is_closing && !state.is_busy && state.queue.is_empty() {
                return None;
            }
            let until = state.merge_due.filter(|_| has_backlog);
            state = wait_until(&self.has_work, state, until);
        }
    }

    /// For the writer's thread, once it has answered the jobs. A backlog that was not merged is kept for another try.
    pub(super) fn finish_work(&self, Work { mut backlog, jobs }: Work, merged: Result<(), Refusal>) {
        let mut state = lock(&self.state);
        match merged {
            Ok(()) => {
                (state.merged_groups, state.failure) = (backlog.groups, None);
                state.merged_id = backlog.last_id.unwrap_or(state.merged_id);
            }
            Err(refusal) => {
                let later = &mut state.backlog;
                backlog.changes.append(std::mem::take(&mut later.changes));
                (later.changes, later.bytes) = (backlog.changes, later.bytes + backlog.bytes);
                later.last_id = later.last_id.or(backlog.last_id);
                let failure = format!("cannot merge the journal into {}: {}", self.location.shown, refusal.for_log());
                if state.failure.replace(failure.clone()).is_none() {
                    report::warning(&failure);
                }
                (state.failed_merges, state.merge_due) = (state.failed_merges + 1, Some(Instant::now() + MERGE_AFTER));
            }
        }
        state.is_busy &= jobs.is_empty();
        drop(state);
        self.answered.notify_all();
    }

    /// For the writer's thread, at its end. A journal that could not be merged stays.
    pub(super) fn release(&self) -> Result<()> {
        lock(&self.readers).take();
        let journal = lock(&self.journal).take();
        match self.failure() {
            Some(failure) => {
                Err(fault!(Surroundings, "{failure}"; "mend that; the next cdc to open it merges the journal"))
            }
            None => journal.map_or(Ok(()), Journal::remove).context("cannot remove the journal"),
        }
    }

    /// Commits what is waiting, and leaves everything in the database's one file.
    pub fn close(&self) -> Result<()> {
        lock(&self.state).is_closing = true;
        self.has_work.notify_one();
        self.answered.notify_all();
        lock(&self.writer).take().map_or(Ok(()), |writer| writer.join().expect("a panic ends the process"))
    }
}

/// Numbers the events on from `first`, and puts their runs among their input's. Returns the next number.
fn renumber(submission: &mut Submission, first: u64) -> u64 {
    let (batches, input) = (&mut submission.changes.batches, u64::from(submission.input) << RUN_BITS);
    let least = batches.iter().flat_map(|batch| batch.sequence()).min().copied().unwrap_or(0);
    let most = batches.iter().flat_map(|batch| batch.sequence()).max().copied().unwrap_or(0);
    for batch in batches {
        batch.set(Detail::Sequence, UInt64Array::from_iter_values(batch.sequence().iter().map(|n| n - least + first)));
        if input > 0 {
            batch.set(Detail::Run, UInt64Array::from_iter_values(batch.runs().iter().map(|run| run | input)));
        }
    }
    first + (most - least) + 1
}
