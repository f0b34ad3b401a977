//! Results as CSV, JSON, NDJSON or raw values, written on every core.

use std::collections::VecDeque;
use std::io::Write;
use std::thread::JoinHandle;

use anyhow::Result;
use arrow::datatypes::Field;

use super::{Format, Output};
use crate::engine::{Rows, Sink};
use crate::parallel;
use crate::report::drives_terminal;
use crate::value::{Cells, Value, write_json_string};

/// Enough to be worth a thread, which makes their text while the next are fetched.
const GATHERED_ROWS: usize = 16_384;

impl Rows {
    pub fn count(&self) -> usize {
        match self {
            Rows::Arrow(batch) => batch.num_rows(),
            Rows::Values(rows) => rows.len(),
        }
    }

    /// Calls `visit` with each value and the index of its column, row by row.
    #[inline]
    pub fn for_each(&self, mut visit: impl FnMut(usize, &Value)) -> Result<()> {
        match self {
            Rows::Values(rows) => {
                rows.iter().for_each(|row| row.iter().enumerate().for_each(|(column, value)| visit(column, value)))
            }
            Rows::Arrow(batch) => {
                let cells = batch
                    .schema_ref()
                    .fields()
                    .iter()
                    .zip(batch.columns())
                    .map(|(field, values)| Cells::new(field, values));
                let cells: Vec<_> = cells.collect::<Result<_>>()?;
                (0..batch.num_rows()).for_each(|row| {
                    cells.iter().enumerate().for_each(|(column, cells)| visit(column, &cells.get(row)))
                });
            }
        }
        Ok(())
    }
}

pub struct TextSink<W> {
    out: W,
    terminal: bool,
    layout: Layout,
    gathered: Vec<Rows>,
    running: VecDeque<JoinHandle<Result<Vec<u8>>>>,
    /// How long the last text was.
    usual_bytes: usize,
    has_rows: bool,
}

#[derive(Clone)]
struct Layout {
    format: Format,
    /// What stands before each value of a row, and then what ends the row.
    texts: Vec<Vec<u8>>,
}

impl Layout {
    fn write(&self, rows: &[Rows], room: usize) -> Result<Vec<u8>> {
        let mut out = Vec::with_capacity(room);
        let Some((end, starts)) = self.texts.split_last() else { return Ok(out) };
        let mut cell = |column: usize, value: &Value| {
            out.extend_from_slice(&starts[column]);
            match (self.format, value) {
                (Format::Csv, _) => write_csv(&mut out, value),
                (Format::Raw, Value::Bytes(bytes)) => out.extend_from_slice(bytes),
                (Format::Raw, _) => value.write_text(&mut out),
                _ => value.write_json(&mut out),
            }
            if column + 1 == starts.len() {
                out.extend_from_slice(end);
            }
        };
        rows.iter().try_for_each(|rows| rows.for_each(&mut cell))?;
        Ok(out)
    }
}

/// NULL is nothing, and empty text is `""`.
#[inline]
fn write_csv(out: &mut Vec<u8>, value: &Value) {
    let start = out.len();
    value.write_text(out);
    let may_need_quotes = matches!(
        value,
        Value::Text(_) | Value::Json(_) | Value::Bytes(_) | Value::List(_) | Value::Struct(_) | Value::Map(_)
    );
    if may_need_quotes
        && (out.len() == start
            || out[start..].iter().fold(false, |any, byte| any | matches!(byte, b',' | b'"' | b'\n' | b'\r')))
    {
        let text = out.split_off(start);
        out.push(b'"');
        text.split_inclusive(|byte| *byte == b'"').for_each(|part| {
            out.extend_from_slice(part);
            out.extend(part.last().filter(|byte| **byte == b'"'));
        });
        out.push(b'"');
    }
}

/// The names, with a number added to one that has come before, since a JSON object would lose it.
fn distinct_names(fields: &[Field]) -> Vec<String> {
    let mut taken: hashbrown::HashSet<String> = hashbrown::HashSet::new();
    let is_free = |taken: &hashbrown::HashSet<String>, name: &String| {
        !taken.contains(name) && !fields.iter().any(|field| field.name() == name)
    };
    let name = |field: &Field| {
        let numbered = || {
            (1..)
                .map(|n| format!("{}_{n}", field.name()))
                .find(|name| is_free(&taken, name))
                .expect("the numbers do not end")
        };
        let name = if taken.contains(field.name()) { numbered() } else { field.name().clone() };
        taken.insert(name.clone());
        name
    };
    fields.iter().map(name).collect()
}

impl<W: Write> TextSink<W> {
    pub fn new(format: Format, out: W, terminal: bool) -> TextSink<W> {
        TextSink {
            out,
            terminal,
            layout: Layout { format, texts: Vec::new() },
            gathered: Vec::new(),
            running: VecDeque::new(),
            usual_bytes: 0,
            has_rows: false,
        }
    }

    fn emit(&mut self, bytes: &[u8]) -> Result<()> {
        if !self.terminal {
            return Ok(self.out.write_all(bytes)?);
        }
        // This spelling is valid inside a JSON string too.
        let spell = |c: char| {
            if drives_terminal(c) && c != '\n' && c != '\t' { format!("\\u{:04x}", u32::from(c)) } else { c.into() }
        };
        Ok(self.out.write_all(String::from_utf8_lossy(bytes).chars().map(spell).collect::<String>().as_bytes())?)
    }

    /// Writes out all but the last `keep` of the texts that other threads are making.
    fn collect(&mut self, keep: usize) -> Result<()> {
        while self.running.len() > keep {
            let oldest = self.running.pop_front().expect("there are more than none");
            self.emit_rows(oldest.join().expect("a panic ends the process")?)?;
        }
        Ok(())
    }

    fn emit_rows(&mut self, mut text: Vec<u8>) -> Result<()> {
        if self.layout.format == Format::Json && !text.is_empty() && !std::mem::replace(&mut self.has_rows, true) {
            text[0] = b'[';
        }
        self.usual_bytes = text.len();
        self.emit(&text)
    }
}

impl<W: Write> Sink for TextSink<W> {
    fn columns(&mut self, fields: &[Field]) -> Result<()> {
        let (first, between, end) = match self.layout.format {
            Format::Json => (",\n{", ",", "}"),
            Format::Ndjson => ("{", ",", "}\n"),
            Format::Raw => ("", "\t", "\n"),
            _ => ("", ",", "\n"),
        };
        for (index, name) in distinct_names(fields).iter().enumerate() {
            let mut text = Vec::from(if index == 0 { first } else { between });
            if matches!(self.layout.format, Format::Json | Format::Ndjson) {
                write_json_string(&mut text, name);
                text.push(b':');
            }
            self.layout.texts.push(text);
        }
        self.layout.texts.push(end.into());
        if self.layout.format == Format::Csv {
            let header = Rows::Values(vec![fields.iter().map(|field| Value::text(field.name().clone())).collect()]);
            self.gathered.push(header);
        }
        Ok(())
    }

    fn rows(&mut self, rows: Rows) -> Result<()> {
        self.gathered.push(rows);
        if self.gathered.iter().map(Rows::count).sum::<usize>() < GATHERED_ROWS {
            return Ok(());
        }
        let (layout, rows, room) = (self.layout.clone(), std::mem::take(&mut self.gathered), self.usual_bytes * 9 / 8);
        self.running.push_back(crate::spawn("format", move || layout.write(&rows, room))?);
        self.collect(parallel::cores())
    }
}

impl<W: Write> Output for TextSink<W> {
    fn finish(mut self: Box<Self>) -> Result<()> {
        let last = self.layout.write(&self.gathered, 0)?;
        self.collect(0)?;
        self.emit_rows(last)?;
        if self.layout.format == Format::Json {
            self.emit(if self.has_rows { b"\n]\n" } else { b"[]\n" })?;
        }
        Ok(self.out.flush()?)
    }
}
