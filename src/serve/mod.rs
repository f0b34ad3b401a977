//! `cdc serve`: change events and SQL over HTTP.
//!
//! A request is decoded on a thread of its own by its URL's `route`, and handed to the `store` of its database, which
//! answers once it is durable. A [`Source`] hands its changes to the same stores.

mod auth;
mod dataset;
pub mod http;
mod ingest;
#[cfg(feature = "kafka")]
pub mod kafka;
mod plan;
pub mod prometheus;
mod route;
mod sql;
mod store;
mod views;
mod watch;
mod writing;

use std::collections::{BTreeMap, HashSet};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU16, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;

pub use auth::{Auth, AuthOptions};
pub use dataset::{Dataset, Source, Status};
pub use http::Tls;
pub use plan::{DatabasePlan, DatasetPlan, Feed, Plan};
pub use store::Store;

use crate::change::{self, REJECTS_TABLE};
use crate::config::Tuning;
use crate::{apply, decode, limits, lock, report, stop};
use http::{Budget, Listener, Refusal, Reply, Request};
use route::Route;

pub struct Options {
    pub listen: SocketAddr,
    pub auth: Auth,
    pub tls: Option<Tls>,
    pub tuning: Tuning,
    pub adopt: Vec<String>,
    pub max_request_bytes: usize,
    pub query_timeout: Duration,
}

struct Server {
    auth: Auth,
    tuning: Tuning,
    budget: Budget,
    query_timeout: Duration,
    queries: AtomicUsize,
    stores: Vec<Arc<Store>>,
    routed: decode::Settings,
    takes_any_table: bool,
    /// Both by the name in lower case. The route of `/v1/cdc` has an empty one.
    datasets: Mutex<BTreeMap<String, Arc<Dataset>>>,
    routes: Mutex<BTreeMap<String, Arc<Route>>>,
    inputs: AtomicU16,
    /// The inputs that have had a request for each database.
    heard: Mutex<HashSet<(u16, PathBuf)>>,
    receipts: Mutex<ingest::Receipts>,
    /// Refused events that were for no known dataset, by status.
    stray_errors: Mutex<BTreeMap<u16, u64>>,
    /// The last refusal that was logged, and when.
    logged: Mutex<Option<(String, Instant)>>,
}

/// Serves until a stop is requested, and then finishes what it has begun.
pub fn run(plan: Plan, mut options: Options) -> Result<()> {
    let listener = Listener::bind(options.listen, options.tls.take())?;
    // Looking at a file that is already open would drop its lock, so all are looked at first.
    let locations: Vec<_> = plan.databases.iter().map(DatabasePlan::location).collect::<Result<_>>()?;
    let mut stores = Vec::new();
    let opened = plan.databases.iter().zip(locations).try_for_each(|(database, location)| {
        let settings = apply::Settings { rules: Arc::new(database.rules.clone()), adopt: options.adopt.clone() };
        Store::open(location, settings, options.tuning).map(|store| stores.push(store))
    });
    let served = opened.and_then(|()| serve(Server::new(plan, options, stores.clone()), listener));
    let closed: Vec<_> = stores.iter().map(|store| store.close()).collect();
    let workers = served?;
    // Closing has committed what was still waiting, and its answers are on their way.
    workers.drain(Some(Duration::from_millis(200)));
    closed.into_iter().collect::<Result<()>>().and(workers.outcome())
}

fn serve(server: Server, listener: Listener) -> Result<Arc<http::Workers>> {
    let fed = server.all_datasets().into_iter().filter_map(|dataset| Some((dataset.source.clone()?, dataset)));
    let feed = |(source, dataset): (Arc<dyn Source>, Arc<Dataset>)| {
        crate::spawn("source", move || {
            if let Err(error) = source.run(&dataset) {
                dataset.set_status(Status::Error(report::one_line(&error)));
                report::print_error(&error.context(format!("dataset {:?} has stopped", dataset.name)));
            }
        })
    };
    let sources: Vec<_> = fed.map(feed).collect::<Result<_>>()?;
    report::say(&format!("listening on {}", listener.url));
    let workers = listener.serve(move |request| server.answer(request).unwrap_or_else(Reply::from))?;
    while !stop::requested() {
        std::thread::sleep(stop::CHECK_INTERVAL);
    }
    workers.drain(None);
    sources.into_iter().for_each(|source| source.join().expect("a panic ends the process"));
    Ok(workers)
}

impl Server {
    fn new(plan: Plan, options: Options, stores: Vec<Arc<Store>>) -> Server {
        let server = Server {
            auth: options.auth,
            tuning: options.tuning,
            budget: Budget::new(options.max_request_bytes),
            query_timeout: options.query_timeout,
            queries: AtomicUsize::new(0),
            stores,
            routed: plan.routed.clone(),
            takes_any_table: plan.takes_any_table,
            datasets: Mutex::default(),
            routes: Mutex::default(),
            inputs: AtomicU16::new(0),
            heard: Mutex::default(),
            receipts: Mutex::default(),
            stray_errors: Mutex::default(),
            logged: Mutex::default(),
        };
        server.add_route("", plan.routed);
        for DatasetPlan { name, from, database, feed } in plan.datasets {
            let (input, source) = match feed {
                Feed::Posted(settings) => (server.add_route(&name, settings).input, None),
                Feed::Source(source) => (server.inputs.fetch_add(1, Ordering::Relaxed), Some(source)),
            };
            let dataset = Dataset::new(name, from, server.stores[database].clone(), input, source);
            lock(&server.datasets).insert(dataset.name.to_ascii_lowercase(), Arc::new(dataset));
        }
        let stored: Vec<_> =
            server.stores[0].outline().stored.tables.values().map(|state| state.name.clone()).collect();
        stored.iter().for_each(|name| drop(server.dataset(name)));
        server
    }

    fn answer(&self, request: &mut Request) -> Result<Reply, Refusal> {
        self.auth.check_origin(request)?;
        let path = request.path().to_owned();
        let segments: Vec<_> = path.trim_matches('/').split('/').collect();
        let (is_get, is_post) = (matches!(request.method(), "GET" | "HEAD"), request.method() == "POST");
        let ingested = match segments[..] {
            ["v1", "cdc"] if is_post => self.ingest(request, None),
            ["v1", "datasets", name, "cdc"] if is_post && !name.is_empty() => {
                self.ingest(request, Some(&percent_encoding::percent_decode_str(name).decode_utf8_lossy()))
            }
            ["health"] if is_get => return Ok(Reply::text(200, "ok\n")),
            ["v1", "ready"] if is_get => return Ok(self.ready()),
            ["v1", "sql"] if is_post => return self.auth.check_read(request).and_then(|()| self.sql(request)),
            ["v1", "datasets"] if is_get => {
                return self.auth.check_read(request).and_then(|()| self.list_datasets(request));
            }
            ["metrics"] if is_get => return self.auth.check_read(request).map(|()| self.metrics()),
            ["v1", "cdc" | "sql"] | ["v1", "datasets", _, "cdc"] if !is_post => {
                Err(Refusal::new(405, "this takes POST"))
            }
            ["health" | "metrics"] | ["v1", "ready" | "datasets"] => Err(Refusal::new(405, "this takes GET")),
            _ => Err(Refusal::new(404, "there is no such route; events go to POST /v1/cdc, and SQL to POST /v1/sql")),
        };
        if let (Err(refusal), true) = (&ingested, is_post) {
            self.log(&path, refusal);
        }
        ingested
    }

    /// A sender that is refused tries again, so at most one refusal a second is logged, and the same one a minute.
    fn log(&self, path: &str, refusal: &Refusal) {
        let line = format!("POST {path:.200}: {} {:.1000}", refusal.status, refusal.for_log());
        let mut logged = lock(&self.logged);
        if logged.as_ref().is_none_or(|(last, at)| at.elapsed().as_secs() >= if *last == line { 60 } else { 1 }) {
            report::warning(&line);
            *logged = Some((line, Instant::now()));
        }
    }

    /// The keys that schema-change events have named.
    fn announced(&self) -> Vec<(change::Source, Vec<String>)> {
        self.stores.iter().flat_map(|store| store.outline().stored.announced.clone()).collect()
    }

    fn add_route(&self, name: &str, settings: decode::Settings) -> Arc<Route> {
        let announced = self.announced();
        let new = || Arc::new(Route::new(name, self.inputs.fetch_add(1, Ordering::Relaxed), settings, announced));
        lock(&self.routes).entry(name.to_ascii_lowercase()).or_insert_with(new).clone()
    }

    /// With no config, each table that exists or that the flags speak of has a route.
    fn route(&self, dataset: Option<&str>) -> Result<Arc<Route>, Refusal> {
        let (name, rules) = (dataset.unwrap_or_default(), &self.routed.rules);
        let routes = lock(&self.routes);
        if let Some(route) = routes.get(&name.to_ascii_lowercase()) {
            return Ok(route.clone());
        }
        let has_room = self.takes_any_table && routes.len() <= limits::TABLES;
        drop(routes);
        let is_named = rules.key(name).is_ok_and(|key| key.is_some())
            || rules.declared_table(name).is_some()
            || rules.tables.iter().any(|flag| flag.name.eq_ignore_ascii_case(name));
        if has_room && (is_named || self.known_dataset(name).is_some()) && !name.eq_ignore_ascii_case(REJECTS_TABLE) {
            return Ok(self.add_route(name, plan::for_table(&self.routed, name)));
        }
        let remedy = if self.takes_any_table {
            "give it a key with --key, or post to /v1/cdc"
        } else {
            "list it in the config, with from: cdc:"
        };
        Err(Refusal::new(404, format!("no dataset named {name:?} takes posted events; {remedy}")))
    }

    fn known_dataset(&self, name: &str) -> Option<Arc<Dataset>> {
        lock(&self.datasets).get(&name.to_ascii_lowercase()).cloned()
    }

    /// The dataset of a table that has been stored. With no config, every such table is one.
    fn dataset(&self, name: &str) -> Option<Arc<Dataset>> {
        self.known_dataset(name).or_else(|| {
            let store = self.stores.first().filter(|_| self.takes_any_table && name != REJECTS_TABLE)?;
            let new = Arc::new(Dataset::new(name.to_owned(), format!("cdc:{name}"), store.clone(), 0, None));
            Some(lock(&self.datasets).entry(name.to_ascii_lowercase()).or_insert(new).clone())
        })
    }

    fn all_datasets(&self) -> Vec<Arc<Dataset>> {
        lock(&self.datasets).values().cloned().collect()
    }
}
