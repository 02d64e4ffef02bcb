//! From the words of a command line to its flags.

use std::ffi::OsString;

use clap::{Args, Command, FromArgMatches};

use super::flags::Flags;

/// Allows what kube-proxy allows and clap does not: `_` for `-` in a flag's name, and empty
/// arguments, which unit files leave behind for unset variables.
pub fn parse<T: FromArgMatches>(
    command: Command,
    arguments: impl IntoIterator<Item = OsString>,
) -> Result<T, clap::Error> {
    let mut command = command.args_override_self(true);
    command.build();
    let takes_next = |flag: &str| {
        let arg = command.get_arguments().find(|arg| arg.get_long() == flag.strip_prefix("--"));
        arg.is_some_and(|arg| arg.get_action().takes_values() && !arg.is_require_equals_set())
    };
    let mut normal: Vec<OsString> = Vec::new();
    for argument in arguments {
        let is_value = normal.last().and_then(|last| last.to_str()).is_some_and(takes_next);
        match argument.to_str() {
            Some("") if !is_value => {}
            Some(flag) if flag.starts_with("--") && !is_value => {
                let (name, value) = flag.split_at(flag.find('=').unwrap_or(flag.len()));
                normal.push((name.replace('_', "-") + value).into());
            }
            _ => normal.push(argument),
        }
    }
    let matches = command.try_get_matches_from_mut(normal)?;
    T::from_arg_matches(&matches).map_err(|error| error.format(&mut command))
}

/// The proxy's flags, from the arguments after the program's name.
pub fn flags(arguments: &[&str]) -> Result<Flags, clap::Error> {
    let command = Flags::augment_args(Command::new("proxy-agent")).no_binary_name(true);
    parse(command, arguments.iter().map(OsString::from))
}
