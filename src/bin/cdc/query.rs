use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use anyhow::Result;
use cdc::config::read_text;
use cdc::engine::{Access, Query, Reader};
use cdc::fault;
use cdc::query::{Database, write};

use crate::flags::{DbFlags, OutputFlags};

const EXAMPLES: &str = "\
Examples:
  cdc query --db shop.duckdb 'select status, count(*) from orders group by 1'
  cdc query --format json -f report.sql > report.json
  cdc query --write 'delete from _cdc_rejects'";

/// Run SQL on the database
///
/// The SQL is the engine's own. It works while another cdc is writing the same file.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The SQL [default: stdin]
    sql: Option<String>,

    /// Read the SQL from a file
    #[arg(short, long, conflicts_with = "sql")]
    file: Option<PathBuf>,

    /// Let the SQL change the database, which no other cdc may be writing. Views are then filled anew
    #[arg(long)]
    write: bool,

    #[command(flatten)]
    output: OutputFlags,

    #[command(flatten)]
    db: DbFlags,
}

pub fn run(args: Args) -> Result<()> {
    let sql = match (args.sql.filter(|sql| sql != "-"), args.file.filter(|path| path.as_os_str() != "-")) {
        (Some(sql), _) => sql,
        (_, Some(path)) => read_text(&path)?,
        _ if std::io::stdin().is_terminal() => String::new(),
        _ => read_text(Path::new("-"))?,
    };
    if sql.trim().is_empty() {
        return Err(fault!(Usage, "there is no SQL to run"; "give it as an argument, with -f FILE, or on stdin"));
    }
    let mut output = args.output.output()?;
    let (location, query) = (args.db.location()?, Query { sql: &sql, ..Query::default() });
    match args.write {
        true => write(location, &query, &mut *output)?,
        false => Database::open(location, Access::Read)?.query(&query, &mut *output)?,
    }
    output.finish()
}
