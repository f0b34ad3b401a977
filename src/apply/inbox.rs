//! The queue in front of the writer. It is bounded in bytes, and what gathers in it during one commit is the next.

use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::change::Changes;
use crate::{limits, lock, stop};

/// So much within one wait is a backlog.
const BACKLOG_BYTES: usize = 16 * limits::MIB;

#[derive(Clone, Copy, Debug)]
pub struct Batching {
    /// The most events in one commit.
    pub events: Option<usize>,
    /// The most bytes of them. Half as many may gather during a commit.
    pub bytes: usize,
    /// The longest that an event waits for others.
    pub time: Duration,
    /// The same in a backlog, whose last event comes soonest if commits are few.
    pub backlog_time: Duration,
    /// A pause in the input that is this long ends the wait.
    pub pause: Duration,
}

impl Default for Batching {
    fn default() -> Batching {
        Batching {
            events: None,
            bytes: 224 * limits::MIB,
            time: Duration::from_millis(600),
            backlog_time: Duration::from_secs(3),
            pause: Duration::from_millis(100),
        }
    }
}

#[derive(Clone, Copy, Default)]
pub struct Weight {
    pub events: usize,
    pub bytes: usize,
}

impl Weight {
    pub fn of(changes: &Changes) -> Weight {
        /// What a batch takes for each column beside its values, which is most of what a small one takes.
        const COLUMN_BYTES: usize = 256;
        let columns: usize = changes.batches.iter().map(|batch| batch.columns.len() + batch.details.len()).sum();
        Weight { events: changes.events(), bytes: changes.bytes() + (columns + 1) * COLUMN_BYTES }
    }
}

struct Waiting<T> {
    items: Vec<T>,
    weight: Weight,
    first_at: Instant,
    last_at: Instant,
    closed: bool,
    /// The writer is waiting here, and so holds no events of its own.
    is_awaited: bool,
}

pub struct Inbox<T> {
    batching: Batching,
    waiting: Mutex<Waiting<T>>,
    changed: Condvar,
}

impl<T> Inbox<T> {
    pub fn new(batching: Batching) -> Inbox<T> {
        let now = Instant::now();
        let waiting = Waiting {
            items: Vec::new(),
            weight: Weight::default(),
            first_at: now,
            last_at: now,
            closed: false,
            is_awaited: false,
        };
        Inbox { batching, waiting: Mutex::new(waiting), changed: Condvar::new() }
    }

    fn is_full(&self, waiting: &Waiting<T>) -> bool {
        waiting.weight.bytes >= self.batching.bytes / if waiting.is_awaited { 1 } else { 2 }
            || self.batching.events.is_some_and(|most| waiting.weight.events >= most)
    }

    /// Waits for room. Returns false if the inbox has been closed.
    pub fn put(&self, item: T, weight: Weight) -> bool {
        let waiting = self.changed.wait_while(lock(&self.waiting), |waiting| self.is_full(waiting) && !waiting.closed);
        let mut waiting = waiting.unwrap_or_else(PoisonError::into_inner);
        if waiting.closed {
            return false;
        }
        waiting.last_at = Instant::now();
        if waiting.items.is_empty() {
            waiting.first_at = waiting.last_at;
        }
        waiting.items.push(item);
        waiting.weight =
            Weight { events: waiting.weight.events + weight.events, bytes: waiting.weight.bytes + weight.bytes };
        self.changed.notify_all();
        true
    }

    /// Ends the wait for more, if this many events are there already and no other number is set.
    pub fn hurry(&self, events: usize) {
        let mut waiting = lock(&self.waiting);
        if waiting.weight.events >= self.batching.events.unwrap_or(events) {
            waiting.first_at = waiting.last_at.checked_sub(self.batching.time).unwrap_or(waiting.first_at);
            self.changed.notify_all();
        }
    }

    pub fn is_closed(&self) -> bool {
        lock(&self.waiting).closed
    }

    /// Takes no more. What is waiting can still be taken out.
    pub fn close(&self) {
        lock(&self.waiting).closed = true;
        self.changed.notify_all();
    }

    /// The next commit's worth, which is empty after a short while with nothing. `None` is the end.
    pub fn take(&self) -> Option<Vec<T>> {
        let (mut waiting, started) = (lock(&self.waiting), Instant::now());
        waiting.is_awaited = true;
        self.changed.notify_all();
        loop {
            let due = match waiting.items.is_empty() {
                true if waiting.closed => return None,
                true => started + stop::CHECK_INTERVAL,
                false if stop::requested() => started,
                false if waiting.weight.bytes > BACKLOG_BYTES => {
                    (waiting.first_at + self.batching.backlog_time).min(waiting.last_at + self.batching.pause)
                }
                false => (waiting.first_at + self.batching.time).min(waiting.last_at + self.batching.pause),
            };
            let left = due.saturating_duration_since(Instant::now());
            if left.is_zero() || waiting.closed || self.is_full(&waiting) {
                (waiting.weight, waiting.is_awaited) = (Weight::default(), false);
                self.changed.notify_all();
                return Some(std::mem::take(&mut waiting.items));
            }
            waiting = self
                .changed
                .wait_timeout(waiting, left.min(stop::CHECK_INTERVAL))
                .unwrap_or_else(PoisonError::into_inner)
                .0;
        }
    }
}
