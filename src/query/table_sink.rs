//! Results as aligned columns. The first rows set the widths, so that a long result still streams.

use std::io::Write;

use anyhow::Result;
use arrow::datatypes::Field;
use unicode_width::UnicodeWidthStr;

use super::Output;
use crate::engine::{Rows, Sink};
use crate::report::{count, printable};
use crate::value::{Kind, Value};

const MEASURED_ROWS: usize = 10_000;

/// One long value is written whole, but does not pad its whole column.
const MAX_WIDTH: usize = 80;

pub struct TableSink<W> {
    out: W,
    names: Vec<String>,
    is_number: Vec<bool>,
    widths: Option<Vec<usize>>,
    cells: Vec<String>,
    rows: u64,
}

impl<W: Write> TableSink<W> {
    pub fn new(out: W) -> TableSink<W> {
        TableSink { out, names: Vec::new(), is_number: Vec::new(), widths: None, cells: Vec::new(), rows: 0 }
    }

    fn line(&self, widths: &[usize], cells: &[String], text: &mut String) {
        for (column, cell) in cells.iter().enumerate() {
            let padding = " ".repeat(widths[column].saturating_sub(cell.width()));
            text.push_str(if column == 0 { "" } else { " | " });
            let is_last = column + 1 == cells.len();
            text.extend(
                if self.is_number[column] { [&padding, cell] } else { [cell, &padding] }
                    .iter()
                    .take(if is_last && !self.is_number[column] { 1 } else { 2 })
                    .map(|part| part.as_str()),
            );
        }
        text.push('\n');
    }

    fn flush(&mut self) -> Result<()> {
        let (cells, width, mut text) = (std::mem::take(&mut self.cells), self.names.len(), String::new());
        let widths = self.widths.take().unwrap_or_else(|| {
            let widest =
                |column: usize| cells.iter().skip(column).step_by(width).map(|cell| cell.width().min(MAX_WIDTH)).max();
            let widths: Vec<_> =
                (0..width).map(|column| widest(column).unwrap_or(0).max(self.names[column].width())).collect();
            self.line(&widths, &self.names, &mut text);
            text += &(widths.iter().map(|width| "-".repeat(*width)).collect::<Vec<_>>().join("-+-") + "\n");
            widths
        });
        cells.chunks(width).for_each(|row| self.line(&widths, row, &mut text));
        self.widths = Some(widths);
        Ok(self.out.write_all(text.as_bytes())?)
    }
}

impl<W: Write> Sink for TableSink<W> {
    fn columns(&mut self, fields: &[Field]) -> Result<()> {
        self.names = fields.iter().map(|field| printable(field.name()).into_owned()).collect();
        self.is_number = vec![false; fields.len()];
        Ok(())
    }

    fn rows(&mut self, rows: Rows) -> Result<()> {
        self.rows += rows.count() as u64;
        rows.for_each(|column, value| {
            self.is_number[column] |= self.widths.is_none() && Kind::of(value, true).ty.is_number();
            self.cells.push(if *value == Value::Null {
                "NULL".to_owned()
            } else {
                printable(&value.to_text()).into_owned()
            });
        })?;
        if self.cells.len() >= MEASURED_ROWS * self.names.len().max(1) { self.flush() } else { Ok(()) }
    }
}

impl<W: Write> Output for TableSink<W> {
    fn finish(mut self: Box<Self>) -> Result<()> {
        if !self.names.is_empty() {
            self.flush()?;
            writeln!(self.out, "({})", count(self.rows, "row"))?;
        }
        Ok(self.out.flush()?)
    }
}
