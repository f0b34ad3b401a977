//! The `cdc` command. Each subcommand turns its flags into one call of the library.

mod apply;
mod completions;
mod decode;
mod flags;
#[cfg(feature = "kafka")]
mod kafka_consume;
#[cfg(test)]
mod man;
mod query;
mod serve;
mod status;

use std::process::ExitCode;

use cdc::report::{self, Blame};
use clap::Parser;

/// Decoding allocates on many threads at once, which the system's allocator is slow at. Huge pages are off (see
/// Cargo.toml): in a virtual machine, clearing them can take longer than all the rest.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const EXAMPLES: &str = "\
Examples:
  curl -fsS $DUMP | cdc decode | cdc apply
  cdc decode --key id orders.ndjson.gz | cdc apply --db shop.sqlite
  cdc query --db shop.sqlite 'select count(*) from orders'";

/// Keep a queryable copy of a database in a DuckDB or SQLite file, fed by change events
#[derive(Parser)]
#[command(name = "cdc", version, max_term_width = 110, after_help = EXAMPLES)]
enum Command {
    Decode(decode::Args),
    Apply(apply::Args),
    Query(query::Args),
    Status(status::Args),
    Serve(Box<serve::Args>),
    #[cfg(feature = "kafka")]
    KafkaConsume(Box<kafka_consume::Args>),
    Completions(completions::Args),
}

fn main() -> ExitCode {
    cdc::exit_on_panic();
    let ran = match Command::parse() {
        Command::Decode(args) => decode::run(args),
        Command::Apply(args) => apply::run(args),
        Command::Query(args) => query::run(args),
        Command::Status(args) => status::run(args),
        Command::Serve(args) => serve::run(*args),
        #[cfg(feature = "kafka")]
        Command::KafkaConsume(args) => kafka_consume::run(*args),
        Command::Completions(args) => completions::run(args),
    };
    match ran {
        Err(error) if !report::is_closed_pipe(&error) => {
            report::print_error(&error);
            ExitCode::from(if report::blame(&error) == Blame::Usage { 2 } else { 1 })
        }
        _ => ExitCode::SUCCESS,
    }
}
