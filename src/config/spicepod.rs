//! `spicepod.yaml`, Spice's config, as far as it speaks of change events.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

pub use super::spicepod_dataset::{Connector, Dataset, Storage};
use super::yaml::{Document, Node, Section};
use super::{DeclaredView, Secrets, Tuning, closest, read_text, spicepod_dataset};
use crate::{fault, report};

pub struct Spicepod {
    pub datasets: Vec<Dataset>,
    pub views: Vec<DeclaredView>,
    /// Each with its `:rw` or `:ro`, if it has one.
    pub api_keys: Vec<String>,
    /// The certificate's file and the key's.
    pub tls: Option<(PathBuf, PathBuf)>,
    pub tuning: Tuning,
}

/// Parts of Spice that have nothing to do with change events.
const UNRELATED: [&str; 7] = ["models", "embeddings", "tools", "evals", "workers", "extensions", "management"];

const UNRELATED_RUNTIME: [&str; 14] = [
    "caching",
    "results_cache",
    "telemetry",
    "tracing",
    "task_history",
    "cors",
    "flight",
    "query",
    "metrics",
    "memory_limit",
    "temp_directory",
    "output_level",
    "shutdown_timeout",
    "dataset_load_parallelism",
];

impl Spicepod {
    /// `path` is the file, or a folder that holds `spicepod.yaml`.
    pub fn read(path: &Path) -> Result<Spicepod> {
        let path = if path.is_dir() { path.join("spicepod.yaml") } else { path.to_owned() };
        let (document, folder) = (Document::read(&path)?, path.parent().unwrap_or(Path::new("")));
        let secrets = secrets(&document, folder)?;
        let mut root = document.root(&secrets).section()?;
        root.ignore(&["name", "metadata", "secrets"]);
        root.choice("version", &[("v1", ()), ("v1beta1", ()), ("v2", ())])?;
        root.choice("kind", &[("Spicepod", ())])?;
        root.refuse(&["catalogs", "dependencies", "snapshots"])?;
        let views = root.list("views")?.into_iter().map(|node| view(node, folder)).collect::<Result<_>>()?;
        for node in UNRELATED.iter().filter_map(|key| root.take(key)) {
            report::notice(&format!("{}: {} has no effect in cdc", node.place(), node.key));
        }
        let (listed, mut runtime) = (root.list("datasets")?, root.section("runtime")?);
        root.finish()?;

        let mut datasets: Vec<Dataset> = Vec::new();
        for node in listed {
            let dataset = dataset(node, folder, &secrets)?;
            if datasets.iter().any(|other| other.name.eq_ignore_ascii_case(&dataset.name)) {
                return Err(
                    fault!(Input, "{}: two datasets are named {:?}", dataset.place, dataset.name; "rename one"),
                );
            }
            datasets.push(dataset);
        }
        if datasets.is_empty() {
            return Err(fault!(Input, "{} has no datasets", path.display(); "list them under datasets:"));
        }
        let (api_keys, tls) = (api_keys(runtime.section("auth")?)?, tls(runtime.take("tls"), folder)?);
        let tuning = tuning(runtime.section("params")?, &secrets)?;
        runtime.ignore(&UNRELATED_RUNTIME);
        runtime.finish()?;
        Ok(Spicepod { datasets, views, api_keys, tls, tuning })
    }
}

fn secrets(document: &Document, folder: &Path) -> Result<Secrets> {
    let (mut secrets, none) = (Secrets::beside(folder)?, Secrets::default());
    for node in document.root(&none).section()?.list("secrets")? {
        let mut store = node.section()?;
        store.require("from")?.choice(&[("env", ())])?;
        let (name, mut params) = (store.require("name")?.text()?, store.section("params")?);
        let file = params.text("file_path")?.map(|file| folder.join(file));
        store.ignore(&["description"]);
        params.finish().and_then(|()| store.finish())?;
        secrets.add_store(name, file.as_deref()).with_context(|| node.place())?;
    }
    Ok(secrets)
}

fn dataset(node: Node, folder: &Path, secrets: &Secrets) -> Result<Dataset> {
    let mut section = node.section()?;
    let Some(reference) = section.text("ref")? else { return spicepod_dataset::read(section, folder) };
    section.ignore(&["dependsOn"]);
    section.finish()?;
    let document = Document::read(&folder.join(reference).join("dataset.yaml")).with_context(|| node.place())?;
    spicepod_dataset::read(document.root(secrets).section()?, folder)
}

fn view(node: Node, folder: &Path) -> Result<DeclaredView> {
    let mut section = node.section()?;
    let (name, place) = (section.require("name")?.text()?, node.place());
    let query = match (section.text("sql")?, section.text("sql_ref")?) {
        (Some(sql), None) => sql,
        (None, Some(file)) => read_text(&folder.join(file)).with_context(|| place.clone())?,
        _ => return Err(fault!(Input, "{place}: view {name:?} needs one query"; "give it either sql or sql_ref")),
    };
    // A view is always kept with its datasets, and always current.
    section.ignore(&["description", "metadata", "columns", "dependsOn", "acceleration", "ready_state"]);
    section.finish()?;
    Ok(DeclaredView { name, columns: Vec::new(), query, place, may_wait: true })
}

fn api_keys(mut auth: Section) -> Result<Vec<String>> {
    let node = auth.take("api-key").or_else(|| auth.take("api_key"));
    auth.finish()?;
    let Some(node) = node else { return Ok(Vec::new()) };
    let mut section = node.section()?;
    let (enabled, keys) = (section.boolean("enabled")?.unwrap_or(true), section.list("keys")?);
    section.finish()?;
    match enabled {
        true if keys.is_empty() => {
            Err(fault!(Input, "{}: api-key is enabled and has no keys", node.place(); "list them under keys:"))
        }
        true => keys.iter().map(Node::text).collect(),
        false => Ok(Vec::new()),
    }
}

fn tls(node: Option<Node>, folder: &Path) -> Result<Option<(PathBuf, PathBuf)>> {
    let Some(mut section) = node.map(|node| node.section()).transpose()? else { return Ok(None) };
    if section.boolean("enabled")? == Some(false) {
        return Ok(None);
    }
    section.refuse(&["certificate", "key"])?;
    let mut file = |key| section.require(key)?.text().map(|file| folder.join(file));
    let files = (file("certificate_file")?, file("key_file")?);
    section.finish().map(|()| Some(files))
}

/// Spice has many other parameters, none of which changes what is stored.
fn tuning(params: Section, secrets: &Secrets) -> Result<Tuning> {
    let mut given = Vec::new();
    for node in params.rest() {
        match closest(node.key, Tuning::names()) {
            Some(name) if name == node.key => given.push((name, node.place(), node.text()?)),
            Some(meant) => {
                return Err(
                    fault!(Input, "{}: the key {:?} is unknown", node.place(), node.key; "did you mean {meant}?"),
                );
            }
            None => report::notice(&format!("{}: {} has no effect in cdc", node.place(), node.key)),
        }
    }
    Ok(Tuning::resolve(|name| {
        let variable = format!("SPICE_{}", name.to_ascii_uppercase());
        let own = given.iter().find(|(own, ..)| *own == name).map(|(_, place, text)| (place.clone(), text.clone()));
        own.or_else(|| Some((format!("${variable}"), secrets.variable(&variable)?)))
    }))
}
