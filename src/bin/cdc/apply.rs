use std::fs::File;
use std::io::IsTerminal;
use std::os::fd::AsFd;
use std::sync::Arc;

use anyhow::Result;
use cdc::apply::{Batching, Settings, Writer, apply_stream};
use cdc::fault;

use crate::flags::{BatchFlags, DbFlags, TableFlags};

const EXAMPLES: &str = "\
Examples:
  cdc decode dump.ndjson | cdc apply --db shop.duckdb --key orders=id
  cdc query --format arrow 'select * from orders' | cdc apply --db copy.sqlite --table orders --key id";

/// Land an Arrow IPC stream from stdin in the database
///
/// Takes what `cdc decode` writes, or plain Arrow as rows to upsert. Applying the same events again changes nothing.
/// Exits with 1 if the stream's producer did not finish.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    db: DbFlags,

    /// Succeed even if the input is empty
    #[arg(long)]
    allow_empty: bool,

    /// Let cdc alter and empty a table that it did not create. Repeatable
    #[arg(long, value_name = "TABLE")]
    adopt: Vec<String>,

    #[command(flatten)]
    tables: TableFlags,

    #[command(flatten)]
    batches: BatchFlags,
}

pub fn run(args: Args) -> Result<()> {
    if std::io::stdin().is_terminal() {
        return Err(
            fault!(Usage, "there is nothing to apply"; "pipe a stream in, as in: cdc decode dump.ndjson | cdc apply"),
        );
    }
    let (location, rules) = (args.db.location()?, Arc::new(args.tables.rules()?));
    let input = File::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    cdc::stop::on_signals()?;
    let open = || Writer::open(&location, Settings { rules, adopt: args.adopt });
    apply_stream(open, input, args.batches.batching(Batching::default()), args.allow_empty)?.report(&location.shown);
    Ok(())
}
