//! `POST /v1/sql`.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use anyhow::Result;
use arrow::datatypes::Field;
use serde_json::json;
use sqlparser::dialect::DuckDbDialect;
use sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};

use super::Server;
use super::http::{Refusal, Reply, Request, Share};
use super::store::Store;
use crate::engine::{EngineKind, Query, Rows, Sink};
use crate::query::{self, Format, Output};
use crate::value::Value;
use crate::{fault, json};

/// More would only take the cores from ingest.
const MAX_QUERIES: usize = 64;

/// Rows as JSON, inside an object that also has their count and columns.
const SPICE_JSON: &str = "application/vnd.spiceai.sql.v1+json";

const FORMATS: [(&str, &str, Format); 6] = [
    ("application/json", "application/json", Format::Json),
    ("application/x-ndjson", "application/x-ndjson", Format::Ndjson),
    ("text/csv", "text/csv; charset=utf-8", Format::Csv),
    ("text/plain", "text/plain; charset=utf-8", Format::Table),
    ("application/vnd.apache.arrow.stream", "application/vnd.apache.arrow.stream", Format::Arrow),
    (SPICE_JSON, SPICE_JSON, Format::Json),
];

/// The first in `Accept` that can be had, or else JSON.
fn format_for(request: &Request) -> (&'static str, Format) {
    let mut wanted = request.header("Accept").unwrap_or_default().split(',').filter_map(|ty| ty.split(';').next());
    let found = wanted.find_map(|ty| FORMATS.into_iter().find(|(own, ..)| own.eq_ignore_ascii_case(ty.trim())));
    let (_, content_type, format) = found.unwrap_or(FORMATS[0]);
    (content_type, format)
}

/// A result is gathered whole, so that an error late in it still gets its status.
struct Gathered<'a, 'b> {
    bytes: Vec<u8>,
    share: &'a mut Share<'b>,
    overflow: Option<anyhow::Error>,
}

impl Write for Gathered<'_, '_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if let Err(error) = self.share.grow("the result", self.bytes.len(), bytes.len()) {
            self.overflow = Some(error);
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Described<'a> {
    output: Box<dyn Output + 'a>,
    fields: Vec<serde_json::Value>,
    rows: usize,
}

impl Sink for Described<'_> {
    fn columns(&mut self, fields: &[Field]) -> Result<()> {
        let describe = |field: &Field| json!({"name": field.name(), "data_type": field.data_type().to_string(), "nullable": field.is_nullable()});
        self.fields = fields.iter().map(describe).collect();
        self.output.columns(fields)
    }

    fn rows(&mut self, rows: Rows) -> Result<()> {
        self.rows += rows.count();
        self.output.rows(rows)
    }
}

type Parameters<'a> = Vec<(Option<String>, Value<'a>)>;

/// Plain SQL, or `{"sql": ..., "parameters": ...}`.
fn parse(body: &[u8], is_json: bool) -> Result<(String, Parameters<'_>)> {
    let text = std::str::from_utf8(body).map_err(|_| fault!(Input, "the body is not UTF-8"))?;
    anyhow::ensure!(!text.trim().is_empty(), fault!(Input, "the body holds no SQL"));
    if !is_json || !text.trim_start().starts_with('{') {
        return Ok((text.to_owned(), Vec::new()));
    }
    let wrong = || fault!(Input, "expected a JSON object with sql, and perhaps parameters as an array or an object");
    let object = json::parse(body).map_err(|_| wrong())?;
    let parameters = match object.member("parameters").clone() {
        Value::Null => Vec::new(),
        Value::List(values) => values.into_iter().map(|value| (None, value)).collect(),
        Value::Struct(members) => members.into_iter().map(|(name, value)| (Some(name.into_owned()), value)).collect(),
        _ => return Err(wrong()),
    };
    Ok((object.member("sql").as_str().ok_or_else(wrong)?.to_owned(), parameters))
}

/// The engine has the last word on SQL that this cannot read.
fn tokens(sql: &str) -> Vec<TokenWithSpan> {
    Tokenizer::new(&DuckDbDialect {}, sql).tokenize_with_location().unwrap_or_default()
}

/// DuckDB writes `:name` as `$name`.
fn with_dollars(sql: &str, parameters: &Parameters) -> String {
    let mut colons = BTreeSet::new();
    for three in tokens(sql).windows(3) {
        let follows_value = matches!(three[0].token, Token::Word(_) | Token::Number(..) | Token::SingleQuotedString(_));
        if let (false, Token::Colon, Token::Word(word)) = (follows_value, &three[1].token, &three[2].token)
            && parameters.iter().any(|(name, _)| name.as_ref() == Some(&word.value))
        {
            colons.insert((three[1].span.start.line, three[1].span.start.column));
        }
    }
    let colons = &colons;
    let lines = sql.split_inclusive('\n').zip(1..);
    lines
        .flat_map(|(text, line)| {
            text.chars().zip(1..).map(move |(c, column)| if colons.contains(&(line, column)) { '$' } else { c })
        })
        .collect()
}

impl Server {
    pub(super) fn sql(&self, request: &mut Request) -> Result<Reply, Refusal> {
        let running = self.queries.fetch_add(1, Ordering::Relaxed);
        let reply = match running < MAX_QUERIES {
            true => self.query(request),
            false => Err(Refusal::new(503, "too many queries are running; send this one again")),
        };
        self.queries.fetch_sub(1, Ordering::Relaxed);
        reply
    }

    fn query(&self, request: &mut Request) -> Result<Reply, Refusal> {
        let mut share = self.budget.share();
        let body = request.body(&mut share).and_then(|body| share.unpack(request, body))?;
        let (mut sql, parameters) = parse(&body, request.content_type().as_deref() == Some("application/json"))?;
        let (store, (content_type, format)) = (self.store_named_in(&sql), format_for(request));
        if store.location.kind == EngineKind::Duckdb && parameters.iter().any(|(name, _)| name.is_some()) {
            sql = with_dollars(&sql, &parameters);
        }
        let mut reader = store.reader()?;
        let deadline = Instant::now() + self.query_timeout;
        let is_late = || Instant::now() >= deadline;
        let is_abandoned = || is_late() || crate::stop::requested();
        let query = Query { sql: &sql, parameters, is_abandoned: Some(&is_abandoned) };

        let mut gathered = Gathered { bytes: Vec::new(), share: &mut share, overflow: None };
        let mut sink = Described { output: query::output(format, &mut gathered, false), fields: Vec::new(), rows: 0 };
        let ran = reader.query(&query, &mut sink);
        let Described { output, fields, rows } = { sink };
        if let Err(error) = ran.and_then(|()| output.finish()) {
            let limit = humantime::format_duration(self.query_timeout);
            return Err(match gathered.overflow {
                Some(overflow) => overflow.into(),
                None if is_late() => {
                    Refusal::new(504, format!("the query ran past the time limit of {limit}; raise --query-timeout"))
                }
                None if is_abandoned() => Refusal::stopping(),
                None => Refusal::from(error).with_status(400),
            });
        }
        let mut body = gathered.bytes;
        if content_type == SPICE_JSON {
            let head = format!(r#"{{"row_count":{rows},"schema":{},"data":"#, json!({"fields": fields}));
            body = [head.as_bytes(), body.trim_ascii_end(), b"}"].concat();
        }
        Ok(Reply { status: 200, content_type, body })
    }

    /// The database that has the most of the tables that the query may name.
    fn store_named_in(&self, sql: &str) -> &Arc<Store> {
        if let [only] = &self.stores[..] {
            return only;
        }
        let tokens: Vec<_> = tokens(sql)
            .into_iter()
            .map(|token| token.token)
            .filter(|token| !matches!(token, Token::Whitespace(_)))
            .collect();
        let score = |store: &&Arc<Store>| -> usize {
            let weigh = |pair: &[Token]| match pair {
                [before, Token::Word(word)] if self.store_has(store, &word.value) => {
                    // Anywhere else the name may be a column's.
                    let is_table =
                        ["from", "join"].iter().any(|keyword| before.to_string().eq_ignore_ascii_case(keyword));
                    if is_table { tokens.len() } else { 1 }
                }
                _ => 0,
            };
            tokens.windows(2).map(weigh).sum()
        };
        self.stores.iter().rev().max_by_key(score).expect("a server has a database")
    }

    fn store_has(&self, store: &Arc<Store>, name: &str) -> bool {
        self.known_dataset(name).map_or_else(|| store.outline().has(name), |dataset| Arc::ptr_eq(&dataset.store, store))
    }
}
