//! Opening a file or stdin as the bytes that were meant: unpacked, and in UTF-8 if it says that it is not.

use std::fs::File;
use std::io::{self, BufReader, Cursor, Read};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::progress::Progress;
use crate::stop;

/// A pipe holds 64 KiB unless asked, which would put both its ends to sleep ten thousand times a second.
pub fn enlarge_pipe(pipe: impl AsFd) {
    #[cfg(target_os = "linux")]
    let _ = rustix::pipe::fcntl_setpipe_size(pipe, crate::limits::MIB);
}

fn readable(file: &File, wait: Duration) -> bool {
    let wait = Timespec::try_from(wait).expect("the wait is short");
    // An error here is one that the read will report.
    poll(&mut [PollFd::new(file, PollFlags::IN)], Some(&wait))
        .map_or_else(|error| error != rustix::io::Errno::INTR, |ready| ready > 0)
}

/// A file whose reads fail once a stop has been asked for, however long they have been waiting.
pub struct Stoppable {
    file: Arc<File>,
    progress: Option<Arc<Progress>>,
}

impl Read for Stoppable {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while !stop::requested() {
            if readable(&self.file, stop::CHECK_INTERVAL) {
                let count = (&*self.file).read(buffer)?;
                self.progress.iter().for_each(|progress| progress.advance(count as u64));
                return Ok(count);
            }
        }
        Err(io::Error::other("stopped"))
    }
}

pub struct Input {
    file: Arc<File>,
    bytes: Box<dyn Read + Send>,
}

pub fn open_file(path: &Path) -> io::Result<File> {
    if path == Path::new("-") { io::stdin().as_fd().try_clone_to_owned().map(File::from) } else { File::open(path) }
}

impl Input {
    pub fn new(file: File, progress: Option<Arc<Progress>>) -> Result<Input> {
        enlarge_pipe(&file);
        let file = Arc::new(file);
        let mut raw = Stoppable { file: file.clone(), progress };
        let mut magic = Vec::new();
        raw.by_ref().take(4).read_to_end(&mut magic)?;
        let whole = Cursor::new(magic.clone()).chain(raw);
        let unpacked: Box<dyn Read + Send> = match magic[..] {
            [0x1f, 0x8b, ..] => {
                Box::new(flate2::bufread::MultiGzDecoder::new(BufReader::with_capacity(1 << 18, whole)))
            }
            [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => Box::new(zstd::Decoder::new(whole)?),
            _ => Box::new(whole),
        };
        Ok(Input { file, bytes: Box::new(crate::as_utf8(unpacked)) })
    }

    /// Fills `buffer`, or as much of it as comes without a pause. Returns the count, and whether the input has ended.
    pub fn fill(&mut self, buffer: &mut [u8]) -> io::Result<(usize, bool)> {
        const PAUSE: Duration = Duration::from_millis(1);
        let mut filled = 0;
        while filled < buffer.len() {
            let count = match self.bytes.read(&mut buffer[filled..]) {
                Ok(0) => return Ok((filled, true)),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(_) if filled > 0 && stop::requested() => break,
                other => other?,
            };
            filled += count;
            // The first few bytes come back by themselves from the look at their encoding.
            if filled > 8 && filled < buffer.len() && !readable(&self.file, PAUSE) {
                break;
            }
        }
        Ok((filled, false))
    }
}
