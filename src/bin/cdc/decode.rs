use std::io::IsTerminal;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use cdc::change::{Inputs, StreamWriter};
use cdc::decode::{Format, Settings};
use cdc::fault;
use cdc::source::{FileOptions, decode_files};

use crate::flags::{BatchFlags, EventFlags, TableFlags, arrow_stdout};

const EXAMPLES: &str = "\
Examples:
  cdc decode --key orders=id dump.ndjson.gz | cdc apply
  tail -n +1 -f dump.ndjson | cdc decode --key '*=id' | cdc apply
  kcat -b localhost -t shop.public.orders -eJ | cdc decode > orders.arrow
  cdc decode --registry http://localhost:8081 --key id frames.bin | cdc apply";

/// Turn Debezium events into an Arrow IPC stream on stdout
///
/// Reads JSON (one event a line, arrays, pretty-printed documents, or what Kafka's tools print) or Avro, plain or
/// compressed with gzip or zstd. Output flows while input still arrives.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The dumps, in order [default: stdin, which - also names]
    #[arg(value_name = "FILE", num_args = ..=usize::from(u16::MAX))]
    files: Vec<PathBuf>,

    /// Succeed even if the input is empty
    #[arg(long)]
    allow_empty: bool,

    #[command(flatten)]
    tables: TableFlags,

    #[command(flatten)]
    events: EventFlags,

    #[command(flatten)]
    batches: BatchFlags,
}

pub fn run(args: Args) -> Result<()> {
    let stream = StreamWriter::new(arrow_stdout()?);
    if args.files.is_empty() && std::io::stdin().is_terminal() {
        return Err(fault!(Usage, "there is nothing to decode"; "name a file, or pipe the events in"));
    }
    let paths = if args.files.is_empty() { vec![PathBuf::from("-")] } else { args.files };
    let names = paths
        .iter()
        .map(|path| if path.as_os_str() == "-" { "stdin".to_owned() } else { path.display().to_string() })
        .collect();
    let settings = args.events.settings(Arc::new(args.tables.rules()?))?;
    let mut stream = stream.declaring(&settings.rules.declared);
    let inputs = Arc::new(Inputs { names, unit: (settings.format == Format::Avro).then(|| "event".to_owned()) });
    let (batch_size, batch_time) =
        (args.batches.batch_size.map(usize::from), args.batches.batch_time.unwrap_or(Duration::from_millis(100)));
    cdc::stop::on_signals()?;
    let options = FileOptions { paths, allow_empty: args.allow_empty, batch_size, batch_time };
    decode_files(Settings { inputs, ..settings }, options, |changes| stream.write(changes))?;
    stream.finish().map(drop)
}
