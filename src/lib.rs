//! Keeps a queryable copy of a database, fed by change events.
//!
//! Everything takes one path: a [`source`] reads bytes, [`decode`] makes [`change`] batches of them, and [`apply`]
//! lands those in an [`engine`]. [`query`] reads the copy.

pub mod apply;
pub mod change;
pub mod config;
pub mod decode;
pub mod engine;
mod json;
pub mod limits;
mod parallel;
mod progress;
pub mod query;
pub mod report;
pub mod serve;
pub mod source;
pub mod stop;
pub mod value;

use std::cell::Cell;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Context;

/// A name as SQL that can only be that name.
pub(crate) fn quote(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

pub(crate) fn unhex(text: &str) -> Option<Vec<u8>> {
    let mut bytes = vec![0; text.len() / 2];
    faster_hex::hex_decode(text.as_bytes(), &mut bytes).ok().map(|_| bytes)
}

/// Reads UTF-16 as UTF-8 where a byte-order mark says so, and drops the mark. Other bytes pass untouched.
pub(crate) fn as_utf8<R: std::io::Read>(bytes: R) -> impl std::io::Read {
    encoding_rs_io::DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes)
}

/// The dependencies bring two, and rustls panics rather than pick one.
pub(crate) fn choose_tls_provider() {
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
}

/// A panic ends the process (see [`exit_on_panic`]), so nobody meets a poisoned lock for long.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> anyhow::Result<std::thread::JoinHandle<T>> {
    std::thread::Builder::new().name(name.to_owned()).spawn(work).context("cannot start a thread")
}

/// A place where a test may have the process crash or fail. It is nothing in a build without `failpoints`.
#[cfg(not(feature = "failpoints"))]
#[inline(always)]
pub(crate) fn failpoint(_name: &str) -> anyhow::Result<()> {
    Ok(())
}

/// `CDC_FAILPOINT=name:3` kills the process the third time that it comes here, and `name:3:error` fails there instead.
#[cfg(feature = "failpoints")]
pub(crate) fn failpoint(name: &str) -> anyhow::Result<()> {
    use std::sync::atomic::{AtomicU32, Ordering};
    static PASSES: AtomicU32 = AtomicU32::new(0);
    let setting = std::env::var("CDC_FAILPOINT").unwrap_or_default();
    let mut parts = setting.split(':');
    if parts.next() == Some(name) && parts.next() == Some(&(PASSES.fetch_add(1, Ordering::Relaxed) + 1).to_string()) {
        anyhow::ensure!(parts.next() != Some("error"), "failure point {name}");
        rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL)?;
    }
    Ok(())
}

thread_local! {
    static EXPECTS_PANIC: Cell<bool> = const { Cell::new(false) };
}

/// Runs code that catches a library's panics itself.
pub(crate) fn quietly<T>(work: impl FnOnce() -> T) -> T {
    EXPECTS_PANIC.set(true);
    let result = work();
    EXPECTS_PANIC.set(false);
    result
}

/// Makes a panic on any thread end the process, so that none goes on looking healthy with a part of it dead.
pub fn exit_on_panic() {
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if !EXPECTS_PANIC.get() {
            print(panic);
            std::process::exit(1);
        }
    }));
}
