//! Prints what commands print on their nodes, as it comes.

use std::{
    io::{self, Write},
    sync::mpsc,
};

use anyhow::{Result, ensure};
use serde_json::{Map, Value};

use super::{access::Access, call::Call, kubectl::Agent};
use crate::{commands::inspect::output::harmless, remote::Frame};

/// Each node takes a kubectl process.
const MOST_NODES: usize = 100;
const QUEUE: usize = 1024;

pub fn one(access: &Access, agent: &Agent, call: &Call) -> Result<()> {
    writeln!(io::stderr(), "On node {}:", agent.node.escape_debug())?;
    let (sender, frames) = mpsc::sync_channel(QUEUE);
    let _session = access.start(agent, (&[], &call.words()), (0, sender))?;
    for (_, frame) in frames {
        match frame {
            Frame::Out(line) => writeln!(io::stdout(), "{}", harmless(&line))?,
            Frame::Err(line) => writeln!(io::stderr(), "{}", harmless(&line))?,
            Frame::KeepAlive => {}
            Frame::End { succeeded } => ensure!(succeeded, "the command has failed on the node"),
        }
    }
    Ok(())
}

/// Merges the traces of several nodes. A node that fails ends no other.
pub fn traces(access: &Access, agents: &[Agent], call: &Call) -> Result<()> {
    ensure!(
        agents.len() <= MOST_NODES,
        "a trace follows at most {MOST_NODES} nodes; choose some with --selector or --node"
    );
    let (sender, frames) = mpsc::sync_channel(QUEUE);
    let start = |(place, agent)| access.start(agent, (&[], &call.words()), (place, sender.clone()));
    let _sessions: Vec<_> = agents.iter().enumerate().map(start).collect::<Result<_>>()?;
    drop(sender);
    let width = agents.iter().map(|it| it.node.len()).max().unwrap_or(0).max("NODE".len());
    let (mut left, mut failed, mut has_headings) = (call.count.unwrap_or(u64::MAX), 0, false);
    for (place, frame) in frames {
        let node = &agents[place].node;
        let line = match frame {
            Frame::Out(line) if call.output.is_json() => {
                let mut event: Map<String, Value> = serde_json::from_str(&line)?;
                event.insert("node".into(), node.clone().into());
                Value::Object(event).to_string()
            }
            Frame::Out(line) if line.starts_with("TIME") => {
                if !std::mem::replace(&mut has_headings, true) {
                    writeln!(io::stdout(), "{:width$}   {}", "NODE", harmless(&line))?;
                }
                continue;
            }
            Frame::Out(line) => format!("{node:width$}   {line}"),
            Frame::Err(line) => {
                writeln!(io::stderr(), "{}", harmless(&format!("{node}: {line}")))?;
                continue;
            }
            other => {
                failed += usize::from(matches!(other, Frame::End { succeeded: false }));
                continue;
            }
        };
        writeln!(io::stdout(), "{}", harmless(&line))?;
        left = left.saturating_sub(1);
        if left == 0 {
            break;
        }
    }
    ensure!(failed == 0, "{failed} of {} traces failed; the causes are above", agents.len());
    Ok(())
}
