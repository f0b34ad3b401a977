//! Results as CSV, JSON, NDJSON or raw values, written on every core.

use std::io::Write;

use anyhow::Result;
use arrow::datatypes::Field;

use super::{Format, Output};
use crate::engine::{Rows, Sink};
use crate::parallel;
use crate::report::drives_terminal;
use crate::value::{Cells, Value, write_json_string};

/// Enough to be worth starting threads for.
const GATHERED_ROWS: usize = 32_768;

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
    has_rows: bool,
}

struct Layout {
    format: Format,
    /// What stands before each value of a row, and then what ends the row.
    texts: Vec<Vec<u8>>,
}

impl Layout {
    fn write(&self, rows: &Rows) -> Result<Vec<u8>> {
        let mut out = Vec::new();
        let Some((end, starts)) = self.texts.split_last() else { return Ok(out) };
        let cell = |column: usize, value: &Value| {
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
        rows.for_each(cell)?;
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
        TextSink { out, terminal, layout: Layout { format, texts: Vec::new() }, gathered: Vec::new(), has_rows: false }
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

    fn flush(&mut self) -> Result<()> {
        let (gathered, layout) = (std::mem::take(&mut self.gathered), &self.layout);
        for text in parallel::map(&gathered, gathered.iter().map(Rows::count).sum(), |rows| layout.write(rows)) {
            let mut text = text?;
            if self.layout.format == Format::Json && !text.is_empty() && !std::mem::replace(&mut self.has_rows, true) {
                text[0] = b'[';
            }
            self.emit(&text)?;
        }
        Ok(())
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
        if self.gathered.iter().map(Rows::count).sum::<usize>() >= GATHERED_ROWS { self.flush() } else { Ok(()) }
    }
}

impl<W: Write> Output for TextSink<W> {
    fn finish(mut self: Box<Self>) -> Result<()> {
        self.flush()?;
        if self.layout.format == Format::Json {
            self.emit(if self.has_rows { b"\n]\n" } else { b"[]\n" })?;
        }
        Ok(self.out.flush()?)
    }
}
