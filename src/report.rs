//! What is said to the user: errors with a remedy, and notices. Both are safe to show in a terminal.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::fmt;
use std::io::{IsTerminal, Write};
use std::sync::Mutex;

/// Who can put an error right, which decides what happens to the event that met it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blame {
    /// This one event is bad, so `--on-error reject` may set it aside.
    Event,
    /// The input and the settings do not go together: every such event would fail alike.
    Input,
    /// The input is past a size limit.
    Size,
    /// The command line is wrong.
    Usage,
    /// Something outside the input failed, and the same input may pass later.
    Surroundings,
}

/// An error that knows who is to blame, and perhaps the remedy.
#[derive(Debug)]
pub struct Fault {
    blame: Blame,
    message: String,
    hint: Option<String>,
}

impl Fault {
    #[cold]
    pub fn error(blame: Blame, message: String, hint: Option<String>) -> anyhow::Error {
        anyhow::Error::new(Fault { blame, message, hint })
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Fault {}

/// `fault!(Event, "what is wrong"; "what to do")`, each part a format string and the remedy optional.
#[macro_export]
macro_rules! fault {
    ($blame:ident, $($message:expr),+ $(; $($hint:expr),+)?) => {
        $crate::report::Fault::error(
            $crate::report::Blame::$blame,
            format!($($message),+),
            None$(.or(Some(format!($($hint),+))))?,
        )
    };
}

pub fn blame(error: &anyhow::Error) -> Blame {
    error.downcast_ref::<Fault>().map_or(Blame::Surroundings, |fault| fault.blame)
}

pub fn hint(error: &anyhow::Error) -> Option<&str> {
    error.downcast_ref::<Fault>()?.hint.as_deref()
}

/// The error and its remedy on one line, for a reject or an HTTP reply.
pub fn one_line(error: &anyhow::Error) -> String {
    match hint(error) {
        Some(hint) => format!("{error:#}; {hint}"),
        None => format!("{error:#}"),
    }
}

pub fn print_error(error: &anyhow::Error) {
    let message = format!("{error:#}");
    // The engines' own messages run over several lines.
    let lines: Vec<_> = message.lines().filter(|line| !line.is_empty()).map(printable).collect();
    let hint = hint(error).map(|hint| format!("\n  hint: {}", printable(hint)));
    write_line(&format!("error: {}{}", lines.join("\n  "), hint.unwrap_or_default()));
}

/// Writes one line to stderr.
pub fn say(line: &str) {
    write_line(&printable(line));
}

/// Says something that needs no action, once in a run.
pub fn notice(text: &str) {
    /// A long run with ever new notices must not keep them all.
    const REMEMBERED: usize = 10_000;
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let mut said = crate::lock(&SAID);
    if said.len() == REMEMBERED {
        said.clear();
    }
    if said.insert(text.to_owned()) {
        say(&format!("notice: {text}"));
    }
}

pub fn warning(text: &str) {
    say(&format!("warning: {text}"));
}

fn write_line(text: &str) {
    // One write keeps the lines of the processes in a pipe apart. A closed stderr is no reason to stop.
    // Another process in the pipe may have its progress bar on the line.
    let erase = if std::io::stderr().is_terminal() { "\r\x1b[K" } else { "" };
    let _ = crate::progress::aside(|| std::io::stderr().write_all(format!("{erase}{text}\n").as_bytes()));
}

/// Whether a terminal would act on this character instead of showing it.
pub fn drives_terminal(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// The text with such characters spelled out.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(drives_terminal) {
        return text.into();
    }
    let mut shown = String::new();
    for c in text.chars() {
        if drives_terminal(c) { shown.extend(c.escape_default()) } else { shown.push(c) }
    }
    shown.into()
}

/// `1 table`, `2 tables`.
pub fn count(n: u64, noun: &str) -> String {
    format!("{} {noun}{}", indicatif::HumanCount(n), if n == 1 { "" } else { "s" })
}

/// Whether the error says only that the reader of our output has gone.
pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    let closed = |io: &std::io::Error| io.kind() == std::io::ErrorKind::BrokenPipe;
    error.chain().any(|cause| match cause.downcast_ref() {
        Some(arrow::error::ArrowError::IoError(_, io)) => closed(io),
        _ => cause.downcast_ref().is_some_and(closed),
    })
}
