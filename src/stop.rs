//! SIGINT and SIGTERM: the first asks all work to wind up, and a second ends the process at once.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};

/// The longest that a waiting thread goes without looking at [`requested`].
pub const CHECK_INTERVAL: Duration = Duration::from_millis(50);

static REQUESTED: AtomicBool = AtomicBool::new(false);

pub fn requested() -> bool {
    REQUESTED.load(Ordering::Relaxed)
}

pub fn request() {
    REQUESTED.store(true, Ordering::Relaxed);
}

pub fn on_signals() -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let (mut interrupt, mut terminate) = {
        let _context = runtime.enter();
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?)
    };
    crate::spawn("signals", move || {
        runtime.block_on(async {
            loop {
                let status = tokio::select! { _ = interrupt.recv() => 130, _ = terminate.recv() => 143 };
                if REQUESTED.swap(true, Ordering::Relaxed) {
                    std::process::exit(status);
                }
            }
        })
    })?;
    Ok(())
}
