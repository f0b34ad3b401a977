//! Flags and config files, resolved to one set of settings.

mod declared;
#[cfg(feature = "kafka")]
pub mod feldera;
mod rules;
mod secrets;
pub mod spicepod;
mod spicepod_dataset;
#[cfg(feature = "kafka")]
pub mod spicepod_kafka;
mod sql_type;
mod tuning;
pub mod yaml;

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};

pub use declared::{Declarations, DeclaredColumn, DeclaredTable, DeclaredView, copy_name};
pub use rules::{Bindings, KeyFlag, Rules, TableFlag};
pub use secrets::Secrets;
pub use sql_type::SqlType;
pub use tuning::Tuning;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum OnError {
    /// Exit with an error
    #[default]
    Stop,
    /// Keep the event, its place and the reason in the table _cdc_rejects, and go on
    Reject,
}

/// How far a table follows the columns of its events.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnSchemaChange {
    /// New columns are left out.
    Block,
    Fail,
    AppendNewColumns,
    /// Columns are added and widened.
    #[default]
    #[serde(rename = "sync_all_columns", alias = "drop_and_recreate")]
    Sync,
}

/// Debezium's settings that say how a declared column is sent when no schema comes with it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Modes {
    pub decimal: Option<DecimalMode>,
    /// `None` is the connector's own default.
    pub time: Option<TimeMode>,
    pub binary: BinaryMode,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum DecimalMode {
    Precise,
    Double,
    String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum TimeMode {
    Adaptive,
    AdaptiveTimeMicroseconds,
    Connect,
    Isostring,
    Microseconds,
    Nanoseconds,
    /// Times in microseconds and timestamps in milliseconds, which Feldera's configs assume.
    #[value(skip)]
    Feldera,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum BinaryMode {
    #[default]
    Bytes,
    Base64,
    Base64UrlSafe,
    Hex,
}

/// A text file or stdin, in UTF-8 or in what its byte-order mark says.
pub fn read_text(path: &Path) -> Result<String> {
    let mut text = String::new();
    crate::source::open_file(path)
        .and_then(|file| crate::as_utf8(file).read_to_string(&mut text))
        .with_context(|| format!("cannot read {}", path.display()))?;
    Ok(text)
}

/// `500ms`, `2s`, `1h`, or `0`.
pub fn duration(text: &str) -> Result<std::time::Duration, String> {
    const LONGEST: std::time::Duration = std::time::Duration::from_secs(3650 * 86_400);
    humantime::parse_duration(text)
        .ok()
        .filter(|time| *time <= LONGEST)
        .ok_or("expected a duration with its unit, such as 250ms or 2s".to_owned())
}

/// The one among `known` that `word` may be a slip for.
pub fn closest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let scored = known.into_iter().map(|candidate| (strsim::jaro_winkler(word, candidate), candidate));
    scored.filter(|(score, _)| *score > 0.85).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, candidate)| candidate)
}
