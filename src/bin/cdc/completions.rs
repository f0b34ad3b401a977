use std::io::Write;

use anyhow::Result;
use clap::CommandFactory;

const EXAMPLES: &str = "\
Examples:
  cdc completions bash > ~/.local/share/bash-completion/completions/cdc";

/// Print a shell's completion script
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    shell: clap_complete::Shell,
}

pub fn run(args: Args) -> Result<()> {
    // Writing straight to a closed pipe would panic.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut crate::Command::command(), "cdc", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}
