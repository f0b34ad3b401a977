//! What a server says of itself: whether it is ready, its datasets, and its metrics.

use serde_json::json;

use super::Server;
use super::dataset::{Dataset, Status};
use super::http::{Refusal, Reply, Request};
use super::prometheus::{self, Page};
use crate::{lock, stop};

const ERRORS: &str = "cdc_errors_total";
const ERRORS_HELP: &str = "Requests and commits that failed, by status. The dataset is empty where it is not known.";

/// The name that Spice gives a status, and its number.
fn load_state(status: &Status) -> (&'static str, u8) {
    match status {
        _ if stop::requested() => ("ShuttingDown", 5),
        Status::Initializing => ("Initializing", 0),
        Status::Ready => ("Ready", 1),
        Status::Error(_) => ("Error", 3),
    }
}

fn describe(dataset: &Dataset, with_status: bool) -> serde_json::Value {
    let mut item =
        json!({"from": dataset.from, "name": dataset.name, "replication_enabled": false, "acceleration_enabled": true});
    if with_status {
        let status = dataset.status();
        let applied_at = lock(&dataset.tally).applied_at.and_then(chrono::DateTime::from_timestamp_millis);
        item["status"] = json!(load_state(&status).0);
        item["error_message"] = if let Status::Error(message) = status { json!(message) } else { json!(null) };
        item["last_refresh"] = json!(applied_at.map(|time| time.to_rfc3339_opts(chrono::SecondsFormat::Millis, true)));
    }
    item
}

fn csv(items: &[serde_json::Value]) -> String {
    let cell = |value: &serde_json::Value| match value.as_str() {
        Some(text) if text.contains([',', '"', '\n', '\r']) => crate::quote(text),
        Some(text) => text.to_owned(),
        None if value.is_null() => String::new(),
        None => value.to_string(),
    };
    let rows = items.iter().filter_map(serde_json::Value::as_object);
    let header = rows.clone().take(1).map(|row| row.keys().cloned().collect::<Vec<_>>());
    header.chain(rows.map(|row| row.values().map(cell).collect())).map(|cells| cells.join(",") + "\n").collect()
}

fn add_metrics(dataset: &Dataset, page: &mut Page) {
    let (labels, tally) = ([("dataset", dataset.name.as_str())], lock(&dataset.tally).clone());
    page.counter("cdc_events_total", "Events that are durable.", &labels, tally.events);
    page.counter("cdc_bytes_total", "The size of those events as they were sent, uncompressed.", &labels, tally.bytes);
    let mut errors = tally.errors;
    errors.entry(400).or_default();
    for (status, count) in errors {
        page.counter(ERRORS, ERRORS_HELP, &[labels[0], ("status", &status.to_string())], count);
    }
    page.histogram("cdc_commit_seconds", "From decoded to durable, for each request.", &labels, &tally.commits);
    if let Some((changed, applied)) = tally.last_change.zip(tally.applied_at) {
        let (lag, help) =
            (applied.saturating_sub(changed).max(0), "How long after the source made it the last change was durable.");
        page.gauge("dataset_acceleration_cdc_replication_lag_ms", help, &labels, lag);
        let help = "When the source made the last change.";
        page.gauge("dataset_acceleration_cdc_applied_commit_unix_time_ms", help, &labels, changed);
    }
    let help = "0 initializing, 1 ready, 3 error, 5 shutting down.";
    page.gauge("dataset_load_state", help, &labels, load_state(&dataset.status()).1);
    dataset.source.iter().for_each(|source| source.metrics(dataset, page));
}

impl Server {
    pub(super) fn ready(&self) -> Reply {
        let is_ready = !stop::requested()
            && self.stores.iter().all(|store| store.failure().is_none())
            && self.all_datasets().iter().all(|dataset| dataset.status() == Status::Ready);
        if is_ready { Reply::text(200, "ready") } else { Reply::text(503, "not ready") }
    }

    pub(super) fn list_datasets(&self, request: &Request) -> Result<Reply, Refusal> {
        let is_wanted =
            |from: &str| request.parameter("source").is_none_or(|source| from.split([':', '/']).next() == Some(source));
        let with_status = request.parameter("status") == Some("true");
        let datasets = self.all_datasets();
        let wanted = datasets.iter().filter(|dataset| is_wanted(&dataset.from));
        let items: Vec<_> = wanted.map(|dataset| describe(dataset, with_status)).collect();
        match request.parameter("format") {
            None | Some("json") => Ok(Reply::json(&items.into())),
            Some("csv") => Ok(Reply { content_type: "text/csv; charset=utf-8", ..Reply::text(200, &csv(&items)) }),
            Some(_) => Err(Refusal::new(400, "format is json or csv")),
        }
    }

    pub(super) fn metrics(&self) -> Reply {
        let (mut page, datasets) = (Page::default(), self.all_datasets());
        datasets.iter().for_each(|dataset| add_metrics(dataset, &mut page));
        page.gauge("dataset_active_count", "Datasets.", &[], datasets.len());
        for (status, count) in lock(&self.stray_errors).iter() {
            page.counter(ERRORS, ERRORS_HELP, &[("dataset", ""), ("status", &status.to_string())], count);
        }
        for store in &self.stores {
            let (labels, (queued, journalled)) = ([("database", store.location.shown.as_str())], store.waiting_bytes());
            page.gauge("cdc_queue_bytes", "Changes that wait for a commit.", &labels, queued);
            page.gauge("cdc_journal_bytes", "Changes that are durable and wait for a merge.", &labels, journalled);
        }
        Reply { status: 200, content_type: prometheus::CONTENT_TYPE, body: page.to_string().into() }
    }
}
