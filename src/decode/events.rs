//! What a message is, and which table its event goes to. From here on JSON and Avro are alike.

use std::borrow::Cow;
use std::sync::Arc;

use anyhow::Result;
use hashbrown::HashMap;

use super::envelope::{About, Event, cloud_event, enveloped, flattened, read_row, source_of};
use super::history::{History, Keyed, Run, Turn};
use super::placeholder::Placeholder;
use super::record::{Part, Record};
use super::schema::{RowSchema, Schema};
use super::shape::{Looks, Name};
use super::table::{Image, Row, Table, Timing};
use super::{Envelope, Settings, mongodb};
use crate::change::{Changes, Feed, Place, Reject, Source, TableInfo, op, rejects_batch};
use crate::config::{Modes, OnError, TimeMode};
use crate::report::{self, Blame};
use crate::{fault, limits};

/// Where a message was read, and its bytes.
#[derive(Clone, Copy, Default)]
pub struct Stamp<'a> {
    pub input: u16,
    pub line: u64,
    pub topic: Option<&'a str>,
    pub partition: Option<i32>,
    pub offset: Option<i64>,
    /// The key, where it is apart from the rest, and the rest.
    pub raw: [&'a [u8]; 2],
}

impl<'a> Stamp<'a> {
    /// The message as a dump would have it.
    pub fn raw(&self) -> Cow<'a, [u8]> {
        if self.raw[0].is_empty() { self.raw[1].into() } else { self.raw.join(&b'\t').into() }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Previous {
    /// The message before is in another chunk.
    Unknown,
    Delete(u64),
    Other,
}

pub struct Events {
    settings: Arc<Settings>,
    feed: Option<Arc<Feed>>,
    placeholder: Option<Placeholder>,
    tables: Vec<Table>,
    table_by_name: HashMap<Box<[u8]>, usize>,
    /// The name of the table at hand, and its index.
    name: Vec<u8>,
    current: Option<(Box<[u8]>, usize)>,
    position: Vec<u8>,
    // The rest is of the chunk at hand.
    touched: Vec<usize>,
    done: Changes,
    rejects: Vec<Reject>,
    refused_table: Option<usize>,
    count: u64,
    first_position: Option<Vec<u8>>,
    run: Option<Run>,
    previous: Previous,
    deletes: Vec<(u64, Arc<TableInfo>)>,
    newly_keyed: Vec<Keyed>,
}

impl Events {
    pub fn new(settings: Arc<Settings>) -> Events {
        Events {
            placeholder: (settings.envelope != Envelope::None).then(|| Placeholder::new(&settings.placeholder)),
            settings,
            feed: None,
            tables: Vec::new(),
            table_by_name: HashMap::new(),
            name: Vec::new(),
            current: None,
            position: Vec::new(),
            touched: Vec::new(),
            done: Changes::default(),
            rejects: Vec::new(),
            refused_table: None,
            count: 0,
            first_position: None,
            run: None,
            previous: Previous::Unknown,
            deletes: Vec::new(),
            newly_keyed: Vec::new(),
        }
    }

    pub fn set_feed(&mut self, feed: &Arc<Feed>) {
        if self.feed.as_ref() != Some(feed) {
            *self = Events { feed: Some(feed.clone()), ..Events::new(self.settings.clone()) };
        }
    }

    #[inline]
    pub fn message(
        &mut self,
        key: Option<Part>,
        value: Option<Part>,
        stamp: &Stamp,
        turn: &mut dyn Turn,
    ) -> Result<()> {
        self.refused_table = None;
        let is_plain = self.settings.envelope == Envelope::None;
        let key = key.filter(|key| !is_plain && !key.record.tokens.is_empty());
        let previous = std::mem::replace(&mut self.previous, Previous::Other);
        let Some(Part { record, schema }) = value else {
            return key.map_or(Ok(()), |key| self.tombstone(key, previous, stamp, turn));
        };
        let event = match (record.shape.looks, self.settings.envelope) {
            (_, Envelope::None) => {
                Some(Event { op: op::CREATE, about: About(None), body: record, flattened: true, schema })
            }
            (Looks::Marker, _)
                if matches!(&*record.word(record.shape.own.of(Name::Status)), b"BEGIN" | b"END")
                    && !schema.is_some_and(Schema::is_row) =>
            {
                None
            }
            (Looks::Signal, _) if !schema.is_some_and(Schema::is_row) => None,
            (Looks::SchemaChange, _) if let Some(source) = source_of(&record) => {
                return self.schema_change(&record, source, turn);
            }
            (Looks::Flattened, _) | (_, Envelope::Flattened) => flattened(record, schema)?,
            _ if schema.is_some_and(Schema::is_row) => flattened(record, schema)?,
            (Looks::CloudEvent, _) => cloud_event(record, schema)?,
            _ => enveloped(record, schema)?,
        };
        event.map_or(Ok(()), |event| self.row_event(event, key, stamp))
    }

    #[inline]
    fn row_event(&mut self, mut event: Event, key: Option<Part>, stamp: &Stamp) -> Result<()> {
        let snapshot = event.about.word(Name::Snapshot);
        match (event.op, &*snapshot) {
            (_, b"" | b"false") => {}
            (op::READ, b"incremental") => event.op = op::REREAD,
            // Early MySQL connectors sent their snapshots as creates.
            (op::CREATE, _) => event.op = op::READ,
            _ => {}
        }
        let topic = stamp.topic.or(event.schema.filter(|_| event.flattened).and_then(Schema::topic));
        let index = self.table_for(event.about, topic, event.flattened)?;
        let (table, rules) = (&mut self.tables[index], &self.settings.rules);
        let is_mongodb = !event.flattened && event.about.is_mongodb();
        let schema =
            event.schema.and_then(|schema| if event.flattened { Some(&schema.whole) } else { schema.image.as_ref() });
        let schema_changed = table.columns.schema.as_ref().map(Arc::as_ptr) != schema.map(Arc::as_ptr);
        // A truncate has no row, and so no use for a schema that it may lack.
        if !is_mongodb && (schema.is_some() || event.op != op::TRUNCATE) {
            table.use_schema(rules, schema)?;
        }
        if let Some(key) = key.filter(|key| key.record.shape.id != table.key_shape || (schema_changed && !is_mongodb)) {
            table.use_key(if is_mongodb { mongodb::key() } else { &key.record.shape.names })?;
            table.key_shape = key.record.shape.id;
            let (schema, key_topic) =
                (table.columns.schema.clone(), key.schema.and_then(Schema::topic).map(str::to_owned));
            self.newly_keyed.push(Keyed {
                table: table.info.clone(),
                schema,
                key_topic,
                is_mongodb,
                flattened: event.flattened,
            });
        }
        let row = match is_mongodb {
            true => mongodb::read(table, event.op, Some(&event.body), key.as_ref().map(|key| &key.record))?,
            false => read_row(table, &event, key.as_ref(), self.placeholder.as_ref())?,
        };
        table.check(&row)?;

        self.position.clear();
        if let Some((record, index)) = event.about.0 {
            for at in index.position.iter().map(|at| usize::from(*at)).filter(|at| record.at(*at).is_some()) {
                if !self.position.is_empty() {
                    self.position.push(b':');
                }
                record.write_word(at, &mut self.position);
            }
        }
        let time = event.about.0.and_then(|(record, index)| record.integer(index.of(Name::TsMs)));
        self.add(index, &row, time, &snapshot, stamp);
        if let Some(key) = key.filter(|_| event.op == op::DELETE) {
            self.previous = Previous::Delete(hash_of(&key.record, stamp));
            self.deletes.push((hash_of(&key.record, stamp), self.tables[index].info.clone()));
        }
        Ok(())
    }

    /// Adds a row that is at `self.position`.
    #[inline]
    fn add(&mut self, index: usize, row: &Row, time: Option<i64>, snapshot: &[u8], stamp: &Stamp) {
        let starts = snapshot == b"first";
        if self.run.is_none() && !starts {
            self.first_position = Some(self.position.clone());
        }
        let run = self.run.get_or_insert_with(|| Run { position: self.position.clone(), ..Run::default() });
        if starts || run.closed || run.position != self.position {
            std::mem::swap(&mut run.position, &mut self.position);
            run.first = self.count;
        }
        run.closed = snapshot == b"last";
        if !self.tables[index].has_events() {
            self.touched.push(index);
        }
        self.tables[index].push(
            row,
            &Timing { position: &run.position, time, sequence: self.count, run: run.first },
            stamp,
        );
        self.count += 1;
    }

    #[inline]
    fn table_for(&mut self, about: About, topic: Option<&str>, flattened: bool) -> Result<usize> {
        let (database, table) = (about.either(Name::Db, Name::Keyspace), about.either(Name::Table, Name::Collection));
        self.name_table([&database, &about.word(Name::Schema), &table], topic, flattened);
        self.table_named(topic, flattened, || Ok((about.source()?, about.word(Name::Connector).into_owned())))
    }

    #[inline]
    fn name_table(&mut self, source: [&[u8]; 3], topic: Option<&str>, flattened: bool) {
        self.name.clear();
        for part in source.into_iter().chain(topic.map(str::as_bytes)) {
            self.name.extend_from_slice(part);
            // No UTF-8 text has this byte.
            self.name.push(0xff);
        }
        self.name.push(flattened.into());
    }

    /// The table that `self.name` stands for. For a new one, `describe` gives its source and its connector.
    #[inline]
    fn table_named(
        &mut self,
        topic: Option<&str>,
        flattened: bool,
        describe: impl FnOnce() -> Result<(Source, Vec<u8>)>,
    ) -> Result<usize> {
        let index = match &self.current {
            Some((name, index)) if **name == self.name => *index,
            _ => {
                let known = self.table_by_name.get(&self.name[..]).copied();
                let index = known.map_or_else(|| self.new_table(describe()?, topic, flattened), Ok)?;
                self.current = Some((self.name[..].into(), index));
                index
            }
        };
        self.refused_table = Some(index);
        Ok(index)
    }

    #[cold]
    fn new_table(
        &mut self,
        (source, connector): (Source, Vec<u8>),
        topic: Option<&str>,
        flattened: bool,
    ) -> Result<usize> {
        if self.tables.len() >= limits::TABLES {
            return Err(
                fault!(Input, "the events are for more than the limit of 10,000 tables"; "split them among several databases"),
            );
        }
        let Settings { rules, inputs, envelope, .. } = &*self.settings;
        let name = match topic.and_then(|topic| topic.rsplit('.').next()) {
            Some(last_part) if source.is_unnamed() => last_part.to_owned(),
            _ => source.default_name(),
        };
        let (topic, rejects) = (topic.map(str::to_owned), rules.on_error == OnError::Reject);
        let mut info = TableInfo {
            name,
            source,
            topic,
            rejects,
            inputs: inputs.clone(),
            feed: self.feed.clone(),
            ..TableInfo::default()
        };
        rules.rename(&mut info);
        let own_time = matches!(&connector[..], b"mysql" | b"mariadb").then_some(TimeMode::AdaptiveTimeMicroseconds);
        let modes = Modes { time: rules.modes.time.or(own_time), ..rules.modes };
        self.tables.push(Table::new(rules, info, modes, flattened && *envelope != Envelope::None)?);
        self.table_by_name.insert(self.name[..].into(), self.tables.len() - 1);
        Ok(self.tables.len() - 1)
    }

    /// A key with a null value. After its own delete it says nothing new; otherwise it is the delete.
    fn tombstone(&mut self, key: Part, previous: Previous, stamp: &Stamp, turn: &mut dyn Turn) -> Result<()> {
        let hash = hash_of(&key.record, stamp);
        if previous == Previous::Delete(hash) {
            self.deletes.pop();
            return Ok(());
        }
        let history = self.catch_up(turn)?;
        if previous == Previous::Unknown && history.last_delete == Some(hash) {
            history.deletes.remove(&hash);
            return Ok(());
        }
        let topic = stamp.topic.or(key.schema.and_then(Schema::topic));
        let known = history.table_of(topic, hash, &key.record.shape.names)?;
        let (source, topic) =
            known.as_ref().map_or((Source::default(), topic), |k| (k.table.source.clone(), k.table.topic.as_deref()));
        let flattened = known.as_ref().is_some_and(|known| known.flattened);
        self.name_table(
            [source.database.as_bytes(), source.schema.as_bytes(), source.table.as_bytes()],
            topic,
            flattened,
        );
        let index = self.table_named(topic, flattened, || Ok((source, Vec::new())))?;
        let table = &mut self.tables[index];
        let row = if known.as_ref().is_some_and(|known| known.is_mongodb) {
            mongodb::read(table, op::DELETE, None, Some(&key.record))?
        } else {
            let schema: Option<&Arc<RowSchema>> =
                known.as_ref().map_or(key.schema.map(|own| &own.whole), |known| known.schema.as_ref());
            table.use_schema(&self.settings.rules, schema)?;
            table.use_key(&key.record.shape.names)?;
            let mut row = Row::new(op::DELETE, key.record.tokens.len());
            table.read(&mut row, Image::Key, &key.record, None)?;
            row
        };
        table.check(&row)?;
        self.position.clear();
        self.add(index, &row, None, b"", stamp);
        Ok(())
    }

    /// A tombstone whose key is not JSON. That is no loss among envelopes, where a delete has come before it.
    pub fn opaque_tombstone(&self) -> Result<()> {
        let has_no_deletes =
            |table: &Table| table.flattened && self.previous == Previous::Other && !table.ends_with_delete();
        if self.current.as_ref().is_some_and(|(_, index)| has_no_deletes(&self.tables[*index])) {
            return Err(
                fault!(Event, "a tombstone's key is not a JSON object, so its row cannot be found"; "have the connector write keys with JsonConverter"),
            );
        }
        Ok(())
    }

    /// Takes the keys that a schema-change event names. They hold for the events after it.
    fn schema_change(&mut self, record: &Record, source: About, turn: &mut dyn Turn) -> Result<()> {
        let Some(changes) = record.get(Name::TableChanges).map(|token| record.value(token)).transpose()? else {
            return Ok(());
        };
        let source = source.source()?;
        for change in changes.items() {
            let names = change.member("table").member("primaryKeyColumnNames").items();
            let columns: Vec<_> = names.iter().filter_map(|name| name.as_str().map(str::to_owned)).collect();
            // The id reads "db"."table". A rename lists the new id and then the old one.
            let id = change.member("id").as_str().unwrap_or_default().split("\",\"").next().unwrap_or_default();
            let table = id.rsplit("\".\"").next().unwrap_or_default().trim_matches('"');
            if !columns.is_empty() {
                let source = Source {
                    table: if table.is_empty() { source.table.clone() } else { table.to_owned() },
                    ..source.clone()
                };
                if self.close_batches(turn)?.announce(source.clone(), columns.clone()) {
                    self.done.announced.push((source, columns));
                }
            }
        }
        Ok(())
    }

    /// Sets the message aside where that is allowed, and otherwise says where it is.
    #[cold]
    pub fn refuse(&mut self, error: anyhow::Error, stamp: &Stamp) -> Result<()> {
        let Stamp { input, line, topic, partition, offset, .. } = *stamp;
        let place = Place { inputs: &self.settings.inputs, input, line, topic, partition, offset };
        if self.settings.rules.on_error == OnError::Stop || report::blame(&error) != Blame::Event {
            return Err(error.context(place.to_string()));
        }
        let table = self.refused_table.take().map(|index| self.tables[index].info.name.as_str());
        self.rejects.push(Reject::new(place, table, &error, &stamp.raw(), self.count));
        self.count += 1;
        Ok(())
    }

    /// Waits for this chunk's turn, and tells the history what the chunk has seen so far.
    fn catch_up<'t>(&mut self, turn: &'t mut dyn Turn) -> Result<&'t mut History> {
        let history = turn.history();
        history.await_tombstones(self.deletes.drain(..));
        self.newly_keyed.drain(..).try_for_each(|keyed| history.remember(keyed))?;
        Ok(history)
    }

    fn close_batches<'t>(&mut self, turn: &'t mut dyn Turn) -> Result<&'t mut History> {
        let first = self.done.batches.len();
        for index in self.touched.drain(..) {
            self.tables[index].close()?;
            self.done.batches.append(&mut self.tables[index].closed);
        }
        let history = self.catch_up(turn)?;
        self.done.batches[first..].iter_mut().try_for_each(|batch| history.add_announced_key(batch))?;
        Ok(history)
    }

    /// Ends the chunk.
    pub fn finish(&mut self, turn: &mut dyn Turn) -> Result<Changes> {
        let history = self.close_batches(turn)?;
        let mut changes = std::mem::take(&mut self.done);
        history.check(&self.settings.rules, &changes.batches)?;
        changes.batches.extend(rejects_batch(&std::mem::take(&mut self.rejects)));
        history.number(
            &mut changes.batches,
            std::mem::take(&mut self.count),
            self.first_position.take().as_deref(),
            self.run.take(),
        );
        match std::mem::replace(&mut self.previous, Previous::Unknown) {
            Previous::Unknown => {}
            Previous::Delete(hash) => history.last_delete = Some(hash),
            Previous::Other => history.last_delete = None,
        }
        Ok(changes)
    }
}

/// Equal keys in two topics are of different rows.
fn hash_of(key: &Record, stamp: &Stamp) -> u64 {
    let seed = stamp.topic.map_or(0, |topic| xxhash_rust::xxh3::xxh3_64(topic.as_bytes()));
    key.tokens.iter().fold(seed, |hash, token| xxhash_rust::xxh3::xxh3_64_with_seed(token.bytes(key.bytes), hash))
}
