//! The pages in `man/`, which are made from the commands' definitions.

use std::path::Path;

use clap::CommandFactory;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};

const EXIT_STATUS: [(&str, &str); 3] = [
    ("0", "Success, a closed output pipe, or a clean stop on SIGINT or SIGTERM."),
    ("1", "A failure."),
    ("2", "Wrong usage."),
];

fn page(command: &clap::Command) -> Vec<u8> {
    let examples = command.get_after_help().expect("every command has examples").to_string();
    let man = Man::new(command.clone().after_help(None::<&str>)).source(concat!("cdc ", env!("CARGO_PKG_VERSION")));
    let (mut page, mut rest) = (Vec::new(), Roff::new());
    man.render(&mut page).unwrap();
    rest.control("SH", ["EXAMPLES"]).control("nf", []);
    for line in examples.lines().skip(1) {
        rest.text([roman(line.trim())]);
    }
    rest.control("fi", []).control("SH", ["EXIT STATUS"]);
    for (status, meaning) in EXIT_STATUS {
        rest.control("TP", []).text([bold(status)]).text([roman(meaning)]);
    }
    [page, rest.to_roff().into_bytes()].concat()
}

#[test]
fn man_pages_are_current() {
    let mut root = crate::Command::command().disable_help_subcommand(true);
    root.build();
    for command in root.get_subcommands().chain([&root]) {
        let path = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join(format!("man/{}.1", command.get_display_name().unwrap_or("cdc")));
        if std::env::var_os("UPDATE_MAN").is_some() {
            std::fs::write(&path, page(command)).unwrap();
        }
        assert!(
            std::fs::read(&path).ok() == Some(page(command)),
            "{} is stale: run UPDATE_MAN=1 scripts/test",
            path.display()
        );
    }
}
