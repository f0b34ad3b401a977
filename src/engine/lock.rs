//! One `cdc` at a time writes a database, as each keeps its bookkeeping in memory.

use std::fs::{File, TryLockError};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::Location;
use crate::fault;

/// Long enough for a writer that was just killed or has just finished to be gone.
const PATIENCE: Duration = Duration::from_millis(500);

pub struct WriterLock {
    path: PathBuf,
    _held: File,
}

impl WriterLock {
    pub fn take(location: &Location) -> Result<WriterLock> {
        let (path, started) = (location.beside(".lock"), Instant::now());
        let failed = |error| fault!(Surroundings, "cannot write {}: {error}", location.shown; "check that its folder can be written to, and has room");
        loop {
            let mut file = File::options().create(true).append(true).open(&path).map_err(failed)?;
            match file.try_lock() {
                // The last holder removes the file, perhaps after it was opened here.
                Ok(()) if path.metadata().ok().map(|named| named.ino()) != Some(file.metadata()?.ino()) => {}
                Ok(()) => {
                    // The number is only for the message below, so a full disk is no reason to stop here.
                    let _ = file.set_len(0).and_then(|()| write!(file, "{}", std::process::id()));
                    return Ok(WriterLock { path, _held: file });
                }
                Err(TryLockError::WouldBlock) if started.elapsed() < PATIENCE => std::thread::sleep(PATIENCE / 20),
                Err(TryLockError::WouldBlock) => {
                    let holder = std::fs::read_to_string(&path).unwrap_or_default();
                    return Err(fault!(
                        Surroundings, "another cdc (process {holder}) is already writing {}", location.shown;
                        "a database has one writer at a time: stop that one, or wait for it; `cdc query` can read meanwhile"
                    ));
                }
                Err(TryLockError::Error(error)) => return Err(failed(error)),
            }
        }
    }
}

impl Drop for WriterLock {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
    }
}
