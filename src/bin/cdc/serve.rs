use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use cdc::config::spicepod::Spicepod;
use cdc::config::{self, Declarations, Tuning};
use cdc::serve::{Auth, AuthOptions, Options, Plan, Tls};

use crate::flags::{self, BatchFlags, DbFlags, EventFlags, TableFlags};

const EXAMPLES: &str = "\
Examples:
  cdc serve --db shop.duckdb --key '*=id'
  cdc serve --config spicepod.yaml
  curl localhost:8090/v1/cdc -H 'Content-Type: application/json' --data-binary @event.json
  curl localhost:8090/v1/sql -d 'select count(*) from orders'";

/// Take change events over HTTP, as Debezium Server sends them, and answer SQL
///
/// Events go to POST /v1/cdc, or for one table to POST /v1/datasets/NAME/cdc. A 200 says that the whole request is on
/// disk and seen by every later query. SQL goes to POST /v1/sql.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A Spicepod that lists the datasets, or Feldera's inputs as YAML or SQL. Datasets in files that it does not name
    /// go to --db, if that is given
    #[arg(long, value_name = "FILE.yaml", conflicts_with_all = ["key", "table"])]
    config: Option<PathBuf>,

    /// Check the flags and the config, and exit
    #[arg(long)]
    check: bool,

    #[command(flatten)]
    db: DbFlags,

    /// Let cdc alter and empty a table that it did not create. Repeatable
    #[arg(long, value_name = "TABLE")]
    adopt: Vec<String>,

    #[command(flatten)]
    server: ServerFlags,

    #[command(flatten)]
    tables: TableFlags,

    #[command(flatten)]
    events: EventFlags,

    #[command(flatten)]
    batches: BatchFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Server")]
struct ServerFlags {
    /// Where to listen. An address that is not loopback needs --api-key, --webhook-secret or --no-auth
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:8090", value_parser = address)]
    listen: SocketAddr,

    /// A key for X-API-Key or a Bearer token. It can only read unless it ends in :rw. Repeatable
    #[arg(long, value_name = "KEY[:rw]", env = "CDC_API_KEYS", hide_env_values = true, value_delimiter = ',')]
    api_key: Vec<String>,

    /// Take events that are signed with this Standard Webhooks secret
    #[arg(long, value_name = "BASE64", env = "CDC_WEBHOOK_SECRET", hide_env_values = true)]
    webhook_secret: Option<String>,

    /// Take events from anyone who can connect. SQL and metrics still need a key
    #[arg(long, conflicts_with = "webhook_secret")]
    no_auth: bool,

    /// On loopback, answer to this Host too, as behind a proxy. Repeatable
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,

    /// Serve HTTPS with this certificate chain
    #[arg(long, value_name = "FILE.pem", requires = "tls_key")]
    tls_cert: Option<PathBuf>,

    /// The certificate's private key
    #[arg(long, value_name = "FILE.pem", requires = "tls_cert")]
    tls_key: Option<PathBuf>,

    /// The largest request, after decompression, and the largest result
    #[arg(long, value_name = "SIZE", default_value = "256MiB", value_parser = flags::size)]
    max_request_size: usize,

    /// How long a query may run
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = config::duration)]
    query_timeout: Duration,
}

pub fn address(text: &str) -> Result<SocketAddr, String> {
    let found = text.to_socket_addrs().ok().and_then(|all| all.min_by_key(SocketAddr::is_ipv6));
    found.ok_or("expected HOST:PORT, such as 127.0.0.1:8090".to_owned())
}

fn read_config(path: &Path, declared: &mut Declarations) -> Result<Spicepod> {
    #[cfg(feature = "kafka")]
    if let Some(pod) = config::feldera::read(path, declared)? {
        return Ok(pod);
    }
    if !(declared.tables.is_empty() && declared.views.is_empty()) {
        return Err(
            cdc::fault!(Usage, "--schema cannot be used with a Spicepod"; "declare the columns in the Spicepod"),
        );
    }
    Spicepod::read(path)
}

pub fn run(args: Args) -> Result<()> {
    let (server, batches) = (args.server, args.batches);
    let mut rules = args.tables.rules()?;
    let pod = args.config.as_deref().map(|path| read_config(path, &mut rules.declared)).transpose()?;
    let mut tuning = pod.as_ref().map_or_else(|| Tuning::resolve(|_| None), |pod| pod.tuning);
    tuning.events = batches.batch_size.map_or(tuning.events, usize::from);
    tuning.linger = batches.batch_time.unwrap_or(tuning.linger);

    let auth = Auth::new(AuthOptions {
        listen: server.listen,
        api_keys: server.api_key.iter().chain(pod.iter().flat_map(|pod| &pod.api_keys)).cloned().collect(),
        webhook_secret: server.webhook_secret.clone(),
        no_auth: server.no_auth,
        hosts: server.allow_host.clone(),
    })?;
    let tls = server.tls_cert.clone().zip(server.tls_key.clone()).or(pod.as_ref().and_then(|pod| pod.tls.clone()));
    let options = Options {
        listen: server.listen,
        auth,
        tls: tls.map(|(certificate, key)| Tls::read(&certificate, &key)).transpose()?,
        tuning,
        adopt: args.adopt,
        max_request_bytes: server.max_request_size,
        query_timeout: server.query_timeout,
    };

    let settings = args.events.settings(Arc::new(rules))?;
    let plan = match pod {
        Some(pod) => Plan::of_spicepod(pod, settings, args.db.is_given().then(|| args.db.location()).transpose()?)?,
        None => Plan::of_flags(settings, args.db.location()?),
    };
    if args.check {
        return plan.report();
    }
    cdc::stop::on_signals()?;
    cdc::serve::run(plan, options)
}
