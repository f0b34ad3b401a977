//! `cdc apply`: one thread reads the stream while another writes what has come.

use std::fs::File;
use std::io::BufReader;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::{Applier, Batching, Inbox, Summary, Weight, Writer};
use crate::change::{Arrival, Changes, StreamReader};
use crate::progress::Progress;
use crate::{fault, stop};

/// Ctrl-C reaches the whole pipe, so the producer gets this long to hand over what it has read.
const GRACE: Duration = Duration::from_millis(300);

impl Applier {
    /// Commits the changes, at most `most` events at a time.
    pub fn commit_in_parts(&mut self, mut changes: Changes, most: Option<usize>) -> Result<()> {
        while !changes.is_empty() {
            self.commit(changes.take_front(most.unwrap_or(usize::MAX)))?;
        }
        Ok(())
    }
}

/// Lands an Arrow stream. If it turns out to be broken, what has not been committed by then never is.
pub fn apply_stream(
    open: impl FnOnce() -> Result<Writer>,
    input: File,
    batching: Batching,
    allow_empty: bool,
) -> Result<Summary> {
    // In a pipe the producer has the bar.
    let progress = input.metadata()?.is_file().then(Progress::events);
    let inbox = Arc::new(Inbox::<Result<Arrival>>::new(batching));
    let reader = inbox.clone();
    crate::spawn("read", move || {
        let deliver = |arrival: Arrival| {
            let weight = if let Arrival::Changes(changes) = &arrival { Weight::of(changes) } else { Weight::default() };
            reader.put(Ok(arrival), weight)
        };
        match StreamReader::new(BufReader::with_capacity(crate::limits::MIB / 4, input)).read(deliver) {
            Ok(false) if !allow_empty => {
                let error = fault!(Input, "the input is empty"; "see what the command before this one said, or pass --allow-empty");
                reader.put(Err(error), Weight::default())
            }
            Err(error) => reader.put(Err(error), Weight::default()),
            Ok(_) => true,
        };
        reader.close();
    })?;

    let mut writer = open()?;
    let landed = land(&mut writer.applier, &inbox, batching, progress);
    let closed = writer.close();
    landed.and(closed)
}

fn land(
    applier: &mut Applier,
    inbox: &Inbox<Result<Arrival>>,
    batching: Batching,
    progress: Option<Progress>,
) -> Result<()> {
    let mut stopping = None;
    applier.start_input();
    while let Some(arrivals) = inbox.take() {
        let mut pending = Changes::default();
        for arrival in arrivals {
            match arrival {
                Ok(Arrival::Changes(changes)) => pending.append(changes),
                Ok(Arrival::Declared(declared)) => applier.declare(declared)?,
                Ok(Arrival::Finished) => {
                    applier.commit_in_parts(std::mem::take(&mut pending), batching.events)?;
                    applier.start_input();
                }
                Err(_) if stop::requested() => {}
                Err(error) => return Err(error),
            }
        }
        let events = pending.events();
        applier.commit_in_parts(pending, batching.events)?;
        progress.iter().for_each(|progress| progress.advance(events as u64));
        if stop::requested() && stopping.get_or_insert_with(Instant::now).elapsed() > GRACE {
            inbox.close();
        }
    }
    Ok(())
}
