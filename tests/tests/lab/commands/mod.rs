//! The commands that inspect a node.

mod check;
mod completions;
mod explain;
mod listings;
mod trace;

use std::{collections::BTreeSet, process::Command};

use serde_json::Value;
use tests::Node;

#[track_caller]
pub fn json(node: &Node, arguments: &str) -> Value {
    serde_json::from_str(&node.inspect(&format!("{arguments} -o json"))).unwrap()
}

#[track_caller]
pub fn items(node: &Node, arguments: &str) -> Vec<Value> {
    json(node, arguments)["items"].as_array().unwrap().clone()
}

/// Scripts depend on these names: a field may be added, but never renamed or removed.
#[track_caller]
pub fn assert_fields(object: &Value, names: &str) {
    let found: BTreeSet<_> = object.as_object().unwrap().keys().map(String::as_str).collect();
    assert_eq!(found, names.split(' ').collect());
}

/// All that a command prints as it fails with status 1.
#[track_caller]
pub fn failure(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_eq!(output.status.code(), Some(1), "{text}");
    text
}

/// Asserts that some line has these words, however they are aligned.
#[track_caller]
pub fn assert_row(text: &str, words: &str) {
    let squeezed = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(text.lines().any(|line| squeezed(line).contains(words)), "no `{words}` in:\n{text}");
}
