//! Results as one Arrow IPC stream, in types that any Arrow reader knows.

use std::io::Write;
use std::sync::Arc;

use anyhow::Result;
use arrow::array::{ArrayRef, RecordBatch, new_empty_array};
use arrow::datatypes::{Field, Schema, SchemaRef};
use arrow_ipc::writer::StreamWriter;

use super::Output;
use crate::engine::{Rows, Sink};
use crate::fault;
use crate::value::{self, Builder, Kind, Type};

/// A stream's types are fixed at its start, and a SQLite expression has none, so this many rows are looked at first.
const LOOKAHEAD_ROWS: usize = 200_000;

pub struct ArrowSink<W: Write> {
    out: Option<W>,
    stream: Option<(StreamWriter<W>, SchemaRef, Vec<Type>)>,
    names: Vec<String>,
    builders: Vec<Builder>,
    built_rows: usize,
}

impl<W: Write> ArrowSink<W> {
    pub fn new(out: W) -> ArrowSink<W> {
        ArrowSink { out: Some(out), stream: None, names: Vec::new(), builders: Vec::new(), built_rows: 0 }
    }

    fn write(&mut self, columns: Vec<(Type, ArrayRef)>) -> Result<()> {
        if let Some(out) = self.out.take() {
            let schema = Arc::new(Schema::new(
                self.names.iter().zip(&columns).map(|(name, (ty, _))| ty.field(name)).collect::<Vec<_>>(),
            ));
            self.stream = Some((
                StreamWriter::try_new(out, &schema)?,
                schema,
                columns.iter().map(|(ty, _)| ty.clone()).collect(),
            ));
        }
        let (stream, schema, types) = self.stream.as_mut().expect("the stream has started");
        if columns.first().is_none_or(|(_, values)| values.is_empty()) {
            return Ok(());
        }
        let fit = |((from, values), (to, name)): (&(Type, ArrayRef), (&Type, &String))| {
            value::cast(values, from, to).ok_or_else(
                || fault!(Input, "column {name:?} started as {to} and goes on as {from}"; "CAST it to one type"),
            )
        };
        let arrays = columns.iter().zip(types.iter().zip(&self.names)).map(fit).collect::<Result<_>>()?;
        Ok(stream.write(&RecordBatch::try_new(schema.clone(), arrays)?)?)
    }

    fn write_built(&mut self) -> Result<()> {
        self.built_rows = 0;
        let columns = self.builders.iter_mut().map(Builder::finish).map(|(kind, values)| (kind.ty, values)).collect();
        self.write(columns)
    }
}

impl<W: Write> Sink for ArrowSink<W> {
    fn columns(&mut self, fields: &[Field]) -> Result<()> {
        for field in fields {
            let (ty, _) = value::import(field, &new_empty_array(field.data_type()))?;
            self.builders.push(Builder::new(if ty == Type::Null { Kind::unknown() } else { Kind::typed(ty) }));
            self.names.push(field.name().clone());
        }
        Ok(())
    }

    fn rows(&mut self, rows: Rows) -> Result<()> {
        if let Rows::Arrow(batch) = &rows {
            let columns = batch
                .schema_ref()
                .fields()
                .iter()
                .zip(batch.columns())
                .map(|(field, values)| value::import(field, values));
            return self.write(columns.collect::<Result<_>>()?);
        }
        rows.for_each(|column, value| self.builders[column].push(value))?;
        self.built_rows += rows.count();
        if self.built_rows >= LOOKAHEAD_ROWS { self.write_built() } else { Ok(()) }
    }
}

impl<W: Write> Output for ArrowSink<W> {
    fn finish(mut self: Box<Self>) -> Result<()> {
        self.write_built()?;
        let (stream, ..) = self.stream.expect("the stream has started");
        Ok(stream.into_inner()?.flush()?)
    }
}
