use anyhow::Result;
use cdc::engine::Access;
use cdc::query::{Database, status};

use crate::flags::{DbFlags, OutputFlags};

const EXAMPLES: &str = "\
Examples:
  cdc status --db shop.duckdb
  cdc status --format json | jq -e 'all(.rejects == 0)'";

/// Show each table's key, rows, last change, lag, position and rejects
///
/// The lag is how long after the source made the last change it was applied here. Where there are views, `kind`
/// says which are kept incrementally, and `reason` why the others are not.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    output: OutputFlags,

    #[command(flatten)]
    db: DbFlags,
}

pub fn run(args: Args) -> Result<()> {
    let mut output = args.output.output()?;
    status(&mut Database::open(args.db.location()?, Access::Read)?, &mut *output)?;
    output.finish()
}
