//! `completions`, which needs no node.

use std::process::Command;

use tests::{agent_binary, succeed};

use super::{assert_row, failure};

fn script(shell: &str) -> Command {
    let mut agent = Command::new(agent_binary());
    agent.args(["completions", shell]);
    agent
}

/// What bash offers for the last word of a line.
fn offers(line: &str) -> String {
    let complete = r#"source <("$0" completions bash)
        COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
        [[ $(complete -p proxy-agent) =~ -F\ ([^ ]+) ]]
        "${BASH_REMATCH[1]}" proxy-agent "${@: -1}" "${@: -2:1}"
        echo -n "${COMPREPLY[*]}""#;
    let mut bash = Command::new("bash");
    succeed(bash.args(["-c", complete]).arg(agent_binary()).args(line.split(' '))).unwrap()
}

#[test]
fn bash_completes_commands_flags_and_values() {
    for (line, expected) in [
        ("proxy-agent ex", "explain"),
        ("proxy-agent --socket", "--socket-lb"),
        ("proxy-agent --algorithm r", "random round-robin"),
        ("proxy-agent explain --un", "--unconnected"),
        ("proxy-agent services -o j", "json"),
    ] {
        assert_eq!(offers(line), expected, "{line}");
    }
}

#[test]
fn other_shells_get_a_script_or_the_list_of_shells() {
    for shell in ["zsh", "fish"] {
        assert!(succeed(&mut script(shell)).unwrap().contains("unconnected"), "{shell}");
    }
    assert_row(&failure(&mut script("csh")), "possible values: bash");
}
