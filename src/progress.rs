//! The progress bar of long work. It is drawn on a terminal only, and only once the work has taken a while.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

const QUIET_START: Duration = Duration::from_millis(700);

static SHOWN: Mutex<Option<ProgressBar>> = Mutex::new(None);

pub struct Progress {
    bar: ProgressBar,
    started: Instant,
}

impl Progress {
    pub fn bytes(total: Option<u64>) -> Progress {
        match total {
            Some(_) => Progress::new(total, "{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}"),
            None => Progress::new(None, "{spinner} {bytes} {bytes_per_sec}"),
        }
    }

    pub fn events() -> Progress {
        Progress::new(None, "{spinner} {human_pos} events {elapsed}")
    }

    fn new(total: Option<u64>, template: &str) -> Progress {
        let style = ProgressStyle::with_template(template).expect("the templates are constants");
        let bar = ProgressBar::with_draw_target(total, ProgressDrawTarget::hidden()).with_style(style);
        Progress { bar, started: Instant::now() }
    }

    pub fn advance(&self, amount: u64) {
        self.bar.inc(amount);
        if self.started.elapsed() > QUIET_START {
            crate::lock(&SHOWN).get_or_insert_with(|| {
                self.bar.set_draw_target(ProgressDrawTarget::stderr());
                self.bar.clone()
            });
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
        crate::lock(&SHOWN).take();
    }
}

/// Takes the bar off the screen while `write` uses stderr.
pub(crate) fn aside<T>(write: impl FnOnce() -> T) -> T {
    match &*crate::lock(&SHOWN) {
        Some(bar) => bar.suspend(write),
        None => write(),
    }
}
