//! Posted events: from a request's body to its answer.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::json;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128, xxh3_128_with_seed};

use super::Server;
use super::auth::{Pass, TOLERANCE_SECONDS};
use super::http::{Refusal, Reply, Request};
use super::route::{Route, Visit};
use super::store::{Store, Submission, Ticket};
use crate::change::{Changes, REJECTS_TABLE};
use crate::{lock, stop};

/// Debezium gives each start of its own a new value here.
const SENDER_HEADER: &str = "X-DEBEZIUM-__DEBEZIUM.CONTEXT.RUNID";

/// The signed requests that have been applied, for as long as their signatures would pass again.
#[derive(Default)]
pub struct Receipts {
    hashes: HashSet<u128>,
    by_age: VecDeque<(Instant, u128)>,
}

impl Receipts {
    fn add(&mut self, hash: u128) {
        const MOST: usize = 2_000_000;
        let is_stale = |(at, _): &(Instant, u128)| at.elapsed() > Duration::from_secs(2 * TOLERANCE_SECONDS);
        while self.by_age.len() >= MOST || self.by_age.front().is_some_and(is_stale) {
            self.by_age.pop_front().map(|(_, old)| self.hashes.remove(&old));
        }
        self.hashes.insert(hash);
        self.by_age.push_back((Instant::now(), hash));
    }
}

/// One table's part of a request.
struct Part {
    table: String,
    events: usize,
    last_change: Option<i64>,
}

fn parts_of(changes: &Changes) -> Vec<Part> {
    let mut parts: Vec<Part> = Vec::new();
    for batch in changes.batches.iter().filter(|batch| !batch.is_empty() && batch.table.name != REJECTS_TABLE) {
        let (events, last_change) = (batch.len(), batch.time(batch.len() - 1));
        match parts.iter_mut().rfind(|part| part.table == batch.table.name) {
            Some(part) => (part.events, part.last_change) = (part.events + events, last_change),
            None => parts.push(Part { table: batch.table.name.clone(), events, last_change }),
        }
    }
    parts
}

impl Server {
    /// `dataset` is the name in the URL, if it has one.
    pub(super) fn ingest(&self, request: &mut Request, dataset: Option<&str>) -> Result<Reply, Refusal> {
        let mut parts = Vec::new();
        let applied = self.apply(request, dataset, &mut parts);
        if let Err(refusal) = &applied {
            let named =
                dataset.into_iter().chain(parts.iter().map(|part| part.table.as_str()).filter(|_| dataset.is_none()));
            let known: Vec<_> = named.filter_map(|name| self.known_dataset(name)).collect();
            known.iter().for_each(|dataset| dataset.count_error(refusal.status));
            if known.is_empty() {
                *lock(&self.stray_errors).entry(refusal.status).or_default() += 1;
            }
        }
        let (route, events) = (applied?, parts.iter().map(|part| part.events).sum::<usize>());
        let names: Vec<_> = parts.iter().map(|part| part.table.as_str()).collect();
        let name = if route.name.is_empty() { names.join(",") } else { route.name.clone() };
        Ok(Reply::json(&json!({"applied": events, "dataset": name})))
    }

    fn apply(
        &self,
        request: &mut Request,
        dataset: Option<&str>,
        parts: &mut Vec<Part>,
    ) -> Result<Arc<Route>, Refusal> {
        let pass = self.auth.check_write(request)?;
        if stop::requested() {
            return Err(Refusal::stopping());
        }
        let mut share = self.budget.share();
        let (route, body, receipt) = match pass {
            Pass::Granted => (self.route(dataset)?, request.body(&mut share)?, None),
            Pass::IfSigned => {
                let body = request.body(&mut share)?;
                let id = self.auth.check_signature(request, &body)?;
                let receipt = xxh3_128_with_seed(&body, xxh3_64(id.as_bytes()));
                (self.route(dataset)?, body, Some(receipt))
            }
        };
        if receipt.is_some_and(|receipt| lock(&self.receipts).hashes.contains(&receipt)) {
            return Ok(route);
        }
        let (decoding, body) = (route.decoding(request)?, share.unpack(request, body)?);
        let (mut decoder, mut visit) = (decoding.take(), route.visit(request.header(SENDER_HEADER)));
        let decoded = decoding.decode(&mut decoder, &body, &mut visit, &mut share).map_err(Refusal::from);
        let started = Instant::now();
        let committed = decoded.and_then(|changes| {
            *parts = parts_of(&changes);
            self.commit(&route, &mut visit, changes, xxh3_128(&body))
        });
        match committed {
            Ok(true) => decoding.give_back(decoder, body.len()),
            Ok(false) => return Err(Refusal::new(504, "the commit has not ended in time; send the request again")),
            Err(refusal) => {
                visit.undo(self.announced());
                return Err(refusal);
            }
        }
        receipt.inspect(|receipt| lock(&self.receipts).add(*receipt));
        let (took, all) = (started.elapsed(), parts.iter().map(|part| part.events).sum::<usize>());
        for Part { table, events, last_change } in parts.iter() {
            let bytes = (body.len() * events / all) as u64;
            self.dataset(table).inspect(|dataset| dataset.count_commit(*events, bytes, *last_change, took));
        }
        crate::failpoint("before-answer")?;
        Ok(route.clone())
    }

    /// Returns false if the time runs out before it is known whether the changes are durable.
    fn commit(&self, route: &Route, visit: &mut Visit, changes: Changes, hash: u128) -> Result<bool, Refusal> {
        if changes.is_empty() {
            visit.leave();
            return Ok(true);
        }
        let deadline = Instant::now() + self.tuning.timeout;
        let memory = visit.memory();
        let (store, ticket): (Arc<Store>, Ticket) = match memory.unanswered.take() {
            Some((earlier, store, ticket)) if earlier == hash => (store, ticket),
            _ => {
                let store = self.store_for(&changes)?;
                let submission = self.submission(&store, route, memory.sender.as_deref(), changes, hash);
                (store.clone(), store.submit(submission)?)
            }
        };
        visit.leave();
        let Some(outcome) = store.wait(&ticket, Some(deadline)) else {
            lock(&route.memory).unanswered = Some((hash, store, ticket));
            return Ok(false);
        };
        outcome.map(|()| true)
    }

    /// A keyless table cannot tell a second equal row from a request that comes again because the last server died
    /// before answering it, or from the start of a restarted sender's redelivery. So each commit notes its sender and
    /// its body's hash, for the first request to the next server.
    fn submission(
        &self,
        store: &Store,
        route: &Route,
        sender: Option<&str>,
        mut changes: Changes,
        hash: u128,
    ) -> Submission {
        let (key, sender) = (
            format!("last_request:{}", route.name),
            format!("{:016x}", xxh3_64(sender.unwrap_or_default().as_bytes())),
        );
        let (note, mut is_new_sender) = (format!("{sender} {hash:032x}"), false);
        let is_first = lock(&self.heard).insert((route.input, store.location.path.clone()));
        let outline = store.outline();
        if let Some(last) = outline.stored.values.get(&key).filter(|_| is_first) {
            is_new_sender = !last.starts_with(&sender);
            let is_keyless = |name: &str| outline.table(name).is_some_and(|state| !state.lanes.is_empty());
            changes.batches.retain(|batch| *last != note || !is_keyless(&batch.table.name));
        }
        Submission { changes, input: route.input, note: Some((key, note)), is_new_sender }
    }

    /// The one database that the changes are for.
    fn store_for(&self, changes: &Changes) -> Result<Arc<Store>, Refusal> {
        let mut chosen: Option<Arc<Store>> = None;
        let tables = changes.batches.iter().map(|batch| &batch.table).filter(|table| table.name != REJECTS_TABLE);
        for table in tables.filter(|_| !self.takes_any_table) {
            let Some(dataset) = self.known_dataset(&table.name).filter(|dataset| dataset.source.is_none()) else {
                let source = if table.source.is_unnamed() { "no table".to_owned() } else { table.source.to_string() };
                return Err(Refusal::new(
                    404,
                    format!(
                        "no dataset takes events that name {source}; add one with from: cdc:TABLE, or leave the table out with Debezium's table.include.list"
                    ),
                ));
            };
            if !Arc::ptr_eq(chosen.get_or_insert_with(|| dataset.store.clone()), &dataset.store) {
                return Err(Refusal::new(
                    400,
                    "the events are for datasets in two databases, which cannot commit as one; keep them in one, or send them apart",
                ));
            }
        }
        Ok(chosen.unwrap_or_else(|| self.stores[0].clone()))
    }
}
