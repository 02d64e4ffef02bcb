//! What the holder of the read-only role may run.

use anyhow::{Context, Result, ensure};
use clap::{FromArgMatches, Subcommand, parser::ValueSource};

use super::Command;

#[derive(Debug, clap::Args)]
pub struct ReadOnly {
    #[arg(last = true)]
    words: Vec<String>,
}

impl ReadOnly {
    pub fn run(self) -> Result<()> {
        parse(&self.words)?.run()
    }
}

/// The agent's own options, which are those with a variable, name paths and sizes. They are refused.
fn parse(words: &[String]) -> Result<Command> {
    let grammar =
        Command::augment_subcommands(clap::Command::new("proxy-agent").no_binary_name(true));
    let matches = grammar.clone().try_get_matches_from(words)?;
    let (name, given) = matches.subcommand().context("name a command")?;
    let arguments =
        grammar.find_subcommand(name).into_iter().flat_map(clap::Command::get_arguments);
    for option in arguments.filter(|it| it.get_env().is_some()) {
        ensure!(
            given.value_source(option.get_id().as_str()) != Some(ValueSource::CommandLine),
            "--{} takes the right to exec; leave it out",
            option.get_long().unwrap_or_default()
        );
    }
    Ok(Command::from_arg_matches(&matches)?)
}

#[cfg(test)]
#[test]
fn only_reading_commands_without_the_agents_options_pass() {
    let passes =
        |line: &str| parse(&Vec::from_iter(line.split_whitespace().map(Into::into))).is_ok();
    for line in ["status -o json", "check", "trace a/b --count 1", "explain a/b --probe"] {
        assert!(passes(line), "{line}");
    }
    for line in [
        "",
        "--cleanup",
        "errand finish",
        "uninstall",
        "read-only",
        "flows --pin-dir=/",
        "check --max-flows=9",
    ] {
        assert!(!passes(line), "{line}");
    }
}
