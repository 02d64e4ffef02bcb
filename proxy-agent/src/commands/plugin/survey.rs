//! One question to all agents, and one table of their answers. A silent node hides no other.

use std::{
    array,
    collections::BTreeMap,
    io::{self, Write},
    sync::mpsc,
};

use anyhow::{Context, Result, anyhow, ensure};
use jiff::Timestamp;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{access::Access, call::Call, kubectl::Agent};
use crate::{
    commands::inspect::{
        backends::Item,
        output::{age, or_none, seconds_since},
    },
    remote::Frame,
    util::printable::Printable,
};

const AT_ONCE: usize = 16;

#[derive(Serialize)]
struct OnNode<'a, T> {
    node: &'a str,
    #[serde(flatten)]
    item: T,
}

#[derive(Serialize)]
struct Report<'a> {
    /// `None` for a node without an agent, or with an `error`.
    status: Option<&'a Value>,
    error: Option<String>,
}

pub fn status(
    access: &Access,
    nodes: &[String],
    agents: &[Agent],
    call: &Call,
    out: &mut impl Write,
) -> Result<()> {
    let answers = ask_all::<Value>(access, agents, call)?;
    let items = Vec::from_iter(nodes.iter().map(|node| {
        let answer = answers.get(&**node).map(Result::as_ref);
        let error = answer.and_then(Result::err).map(|error| format!("{error:#}"));
        OnNode { node, item: Report { status: answer.and_then(Result::ok), error } }
    }));
    let headings =
        ["NODE", "AGENT", "LAST-SYNC", "WAITING", "ENGINE", "FAILING", "EJECTED", "DROPS"];
    call.output.list(out, &items, headings, status_row)?;
    all_answered(&answers)
}

fn status_row(OnNode { node, item }: &OnNode<Report>) -> [String; 8] {
    let status = item.status.unwrap_or(&Value::Null);
    let agent = match status["agent"]["running"].as_bool() {
        Some(true) => Some("running"),
        Some(false) => Some("not running"),
        None => item.error.as_ref().map(|_| "no answer"),
    };
    let synced = status["lastSync"].as_str().and_then(|time| time.parse().ok());
    let seconds = synced.map(|at| seconds_since(at, Timestamp::now()));
    let drops = status["drops"]
        .as_object()
        .map(|it| it.values().filter_map(Value::as_u64).fold(0, u64::saturating_add));
    [
        node.to_string(),
        or_none(agent),
        or_none(seconds.map(|seconds| format!("{} ago", age(seconds)))),
        or_none(status["servicesWaiting"].as_u64()),
        or_none(status["engine"].as_str()),
        or_none(status["backends"]["failing"].as_u64()),
        or_none(status["backends"]["ejected"].as_u64()),
        or_none(drops),
    ]
}

pub fn backends(
    access: &Access,
    agents: &[Agent],
    call: &Call,
    out: &mut impl Write,
) -> Result<()> {
    #[derive(Deserialize)]
    struct List {
        items: Vec<Item>,
    }
    let (answers, mut items) = (ask_all::<List>(access, agents, call)?, Vec::new());
    for (node, answer) in &answers {
        items.extend(answer.iter().flat_map(|list| &list.items).map(|item| OnNode { node, item }));
    }
    items.sort_by_key(|it| it.item.rank());
    fn after<T: Clone>(first: T, rest: [T; 9]) -> [T; 10] {
        array::from_fn(|column| column.checked_sub(1).map_or(&first, |at| &rest[at]).clone())
    }
    call.output.list(out, &items, after("NODE", Item::HEADINGS), |it| {
        after(it.node.into(), it.item.row())
    })?;
    all_answered(&answers)
}

type Answers<'a, T> = BTreeMap<&'a str, Result<T>>;

/// Asks every agent, and prints each one's standard error and failure.
fn ask_all<'a, T: DeserializeOwned>(
    access: &Access,
    agents: &'a [Agent],
    call: &Call,
) -> Result<Answers<'a, T>> {
    let (words, mut answers) = (call.words_for(true), BTreeMap::new());
    for batch in agents.chunks(AT_ONCE) {
        let (sender, frames) = mpsc::sync_channel(AT_ONCE);
        let start = |(place, it)| {
            access.start(it, (&["--request-timeout=30s"], &words), (place, sender.clone()))
        };
        let _sessions: Vec<_> = batch.iter().enumerate().map(start).collect::<Result<_>>()?;
        drop(sender);
        let mut printed = vec![(String::new(), String::new()); batch.len()];
        for (place, frame) in frames {
            let (node, (json, last_remark)) = (&*batch[place].node, &mut printed[place]);
            match frame {
                Frame::Out(line) => json.push_str(&line),
                Frame::Err(line) => {
                    *last_remark = Printable(&line).to_string();
                    writeln!(io::stderr(), "{}: {last_remark}", Printable(node))?;
                }
                Frame::KeepAlive => {}
                Frame::End { succeeded: false } => {
                    _ = answers.insert(node, Err(anyhow!("{last_remark}")))
                }
                Frame::End { succeeded: true } => {
                    let remedy = "its answer is unreadable; use the plugin of its release";
                    let answer = serde_json::from_str(json).context(remedy);
                    if answer.is_err() {
                        writeln!(io::stderr(), "{}: {remedy}", Printable(node))?;
                    }
                    answers.insert(node, answer);
                }
            }
        }
    }
    Ok(answers)
}

fn all_answered<T>(answers: &Answers<T>) -> Result<()> {
    let failed = answers.values().filter(|answer| answer.is_err()).count();
    ensure!(
        failed == 0,
        "{failed} of {} agents gave no answer; the causes are above",
        answers.len()
    );
    Ok(())
}
