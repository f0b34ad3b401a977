//! What a server is to hold: its databases, and the datasets in them.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::Source;
use crate::config::spicepod::{self, Connector, Spicepod, Storage};
use crate::config::{KeyFlag, Rules, TableFlag};
use crate::decode::Settings;
use crate::engine::{EngineKind, Location};
use crate::report;
use crate::source::{HttpRegistry, RegistryOptions};

pub struct Plan {
    pub databases: Vec<DatabasePlan>,
    pub datasets: Vec<DatasetPlan>,
    /// How to decode what is posted to `/v1/cdc`.
    pub routed: Settings,
    /// Tables that are not among the datasets are taken too, and go to the first database.
    pub takes_any_table: bool,
}

pub struct DatabasePlan {
    /// `None` is memory. Nothing is made before the server starts, not even the file's folder.
    pub file: Option<(PathBuf, EngineKind)>,
    /// The keys and declarations of its tables. Events are given their tables' names before they get here.
    pub rules: Rules,
}

pub struct DatasetPlan {
    pub name: String,
    pub from: String,
    /// An index into the databases.
    pub database: usize,
    pub feed: Feed,
}

pub enum Feed {
    /// Events are posted, and decoded so.
    Posted(Settings),
    Source(Arc<dyn Source>),
}

/// The settings with every event sent to the table of this name.
pub fn for_table(settings: &Settings, name: &str) -> Settings {
    let tables = vec![TableFlag { from: None, name: name.to_owned() }];
    Settings { rules: Arc::new(Rules { tables, ..Rules::clone(&settings.rules) }), ..settings.clone() }
}

impl DatabasePlan {
    pub fn location(&self) -> Result<Location> {
        let Some((path, engine)) = &self.file else { return Ok(Location::in_memory()) };
        if let Some(folder) = path.parent() {
            std::fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
        }
        Location::new(path, Some(*engine))
    }

    fn add(&mut self, dataset: &spicepod::Dataset) {
        let (name, table) = (&dataset.name, &dataset.table);
        self.rules.schema_policies.insert(name.to_ascii_lowercase(), dataset.on_schema_change);
        match &table.key {
            _ if !table.columns.is_empty() => self.rules.declared.tables.push(Arc::new(table.clone())),
            Some(key) => self.rules.keys.push(KeyFlag { table: Some(name.clone()), columns: key.columns.clone() }),
            None => {}
        }
    }
}

impl Plan {
    pub fn of_flags(settings: Settings, db: Location) -> Plan {
        let rules = Rules { tables: Vec::new(), ..Rules::clone(&settings.rules) };
        let databases = vec![DatabasePlan { file: Some((db.shown.into(), db.kind)), rules }];
        Plan { databases, datasets: Vec::new(), routed: settings, takes_any_table: true }
    }

    /// `flags` say how to decode, as far as the Spicepod does not. `db` stands in for its default files.
    pub fn of_spicepod(pod: Spicepod, flags: Settings, db: Option<Location>) -> Result<Plan> {
        let empty = |file| DatabasePlan { file, rules: Rules::clone(&flags.rules) };
        let (mut databases, mut datasets, mut posted) = (Vec::<DatabasePlan>::new(), Vec::new(), empty(None));
        let mut routed = flags.clone();
        for dataset in pod.datasets {
            let file = match (&dataset.storage, &db) {
                (Storage::Memory, _) => None,
                (Storage::File { is_default: true, .. }, Some(db)) => Some((db.path.clone(), db.kind)),
                (Storage::File { path, engine, .. }, _) => Some((std::path::absolute(path)?, *engine)),
            };
            let database = databases.iter().position(|known| known.file == file).unwrap_or_else(|| {
                databases.push(empty(file));
                databases.len() - 1
            });
            databases[database].add(&dataset);
            let mut own = empty(None);
            own.add(&dataset);
            let mut settings = for_table(&Settings { rules: Arc::new(own.rules), ..flags.clone() }, &dataset.name);
            let feed = match &dataset.connector {
                Connector::Push { table, registry, avro_schema } => {
                    posted.add(&dataset);
                    posted.rules.tables.push(TableFlag { from: Some(table.clone()), name: dataset.name.clone() });
                    if let Some(url) = registry {
                        let registry = HttpRegistry::new(&RegistryOptions::new(url));
                        settings.registry = Some(Arc::new(registry.with_context(|| dataset.place.clone())?));
                    }
                    settings.avro_schema = avro_schema.clone().or(settings.avro_schema);
                    routed.registry = routed.registry.or(settings.registry.clone());
                    Feed::Posted(settings)
                }
                #[cfg(feature = "kafka")]
                Connector::Kafka(input) => {
                    super::kafka::check_unread(&dataset, &input.options.topics, database, &datasets)?;
                    Feed::Source(Arc::new(super::kafka::KafkaSource::new(
                        input,
                        settings,
                        &dataset.name,
                        &dataset.place,
                    )?))
                }
            };
            datasets.push(DatasetPlan { name: dataset.name, from: dataset.from, database, feed });
        }
        super::views::place(pod.views, &datasets, &mut databases)?;
        routed.rules = Arc::new(posted.rules);
        Ok(Plan { databases, datasets, routed, takes_any_table: false })
    }

    /// For `--check`: looks at the files that exist, and says where each dataset would go.
    pub fn report(&self) -> Result<()> {
        for (path, engine) in self.databases.iter().filter_map(|database| database.file.as_ref()) {
            path.exists().then(|| Location::new(path, Some(*engine))).transpose()?;
        }
        for DatasetPlan { name, from, database, .. } in &self.datasets {
            let file = self.databases[*database].file.as_ref();
            let kept = file.map_or("memory".to_owned(), |(path, engine)| format!("{} ({engine})", path.display()));
            report::say(&format!("{name}: from {from}, kept in {kept}"));
        }
        report::say("the configuration is valid");
        Ok(())
    }
}
