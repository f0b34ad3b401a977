//! How `cdc serve` gathers requests into commits: Spice's five `cdc_*` parameters.

use std::time::Duration;

use crate::{limits, report};

#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// The most requests that may wait for a commit.
    pub waiting: usize,
    /// The most requests, events and bytes in one commit. A request is never split.
    pub requests: usize,
    pub events: usize,
    pub bytes: usize,
    /// How long after the start of one commit the next waits for company.
    pub linger: Duration,
    /// How long a request waits for its commit.
    pub timeout: Duration,
}

/// Each parameter with its least, default and greatest value.
const PARAMETERS: [(&str, [u64; 3]); 5] = [
    ("cdc_prefetch_buffer", [1, 128, 16_384]),
    ("cdc_max_coalesced_envelopes", [1, 256, 16_384]),
    ("cdc_max_coalesced_bytes", [1, 128 * limits::MIB as u64, 1 << 30]),
    ("cdc_max_coalesce_age_ms", [0, 0, 3_600_000]),
    ("cdc_commit_timeout_ms", [1, 30_000, 3_600_000]),
];

impl Tuning {
    pub fn names() -> [&'static str; 5] {
        PARAMETERS.map(|(name, _)| name)
    }

    /// `given` returns a parameter's place in the config and its value. The rest come from `SPICE_` variables.
    pub fn resolve(given: impl Fn(&str) -> Option<(String, String)>) -> Tuning {
        let [waiting, requests, bytes, linger, timeout] = PARAMETERS.map(|(name, [least, default, most])| {
            let variable = format!("SPICE_{}", name.to_ascii_uppercase());
            let from_environment = || Some((format!("${variable}"), std::env::var(&variable).ok()?));
            let Some((place, text)) = given(name).or_else(from_environment) else { return default };
            text.trim().parse().ok().filter(|value| (least..=most).contains(value)).unwrap_or_else(|| {
                report::warning(&format!("{place}: {name} takes a number from {least} to {most}, so it is {default}"));
                default
            })
        });
        Tuning {
            waiting: waiting as usize,
            requests: requests as usize,
            events: usize::MAX,
            bytes: bytes as usize,
            linger: Duration::from_millis(linger),
            timeout: Duration::from_millis(timeout),
        }
    }
}
