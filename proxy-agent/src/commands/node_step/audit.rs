//! What `check` holds against a node, as the pod's termination message. Unlike a log, that needs no
//! connection from the API server to the kubelet.

use std::fs;

use anyhow::{Context, Result};

use crate::{
    commands::inspect::check::{Grade, Item, examine},
    options::Options,
};

const FILE: &str = "/dev/termination-log";
/// The kubelet's limit.
const MAX_BYTES: usize = 4096;

pub fn run(options: &Options) -> Result<()> {
    fs::write(FILE, report(examine(options)?)?).with_context(|| format!("cannot write {FILE}"))
}

/// Shortens the messages until all fit, since the verdict needs each kind of finding.
fn report(mut items: Vec<Item>) -> Result<String> {
    items.retain(|item| matches!(item.result, Grade::Warn | Grade::Fail));
    let mut room = MAX_BYTES;
    loop {
        let text = serde_json::to_string(&items)?;
        if text.len() <= MAX_BYTES || room == 0 {
            return Ok(text);
        }
        room = room * 3 / 4;
        if room < 200 {
            items.dedup_by(|a, b| (&a.check, a.result, a.code) == (&b.check, b.result, b.code));
        }
        for Item { message, .. } in items.iter_mut().filter(|item| item.message.len() > room) {
            *message = format!("{}…", &message[..message.floor_char_boundary(room)]);
        }
    }
}

#[cfg(test)]
#[test]
fn a_long_report_fits_and_keeps_its_failure() {
    let item =
        |result| Item { check: "firewall".into(), result, code: None, message: "é\"".repeat(900) };
    let text = report([vec![item(Grade::Warn); 300], vec![item(Grade::Fail)]].concat()).unwrap();
    let items: Vec<Item> = serde_json::from_str(&text).unwrap();
    assert!(text.len() <= MAX_BYTES && items.iter().any(|it| it.result == Grade::Fail));
}
