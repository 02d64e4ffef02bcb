//! What the commands say about a node's flows. They need no running agent.

use std::net::SocketAddr;

use serde::Deserialize;
use serde_json::Value;

use crate::{Node, Protocol};

#[derive(Debug, Deserialize)]
pub struct Flow {
    protocol: String,
    pub client: SocketAddr,
    pub state: String,
    pub engine: String,
}

pub fn of(node: &Node, protocol: Protocol) -> Vec<Flow> {
    #[derive(Deserialize)]
    struct List {
        items: Vec<Flow>,
    }
    let List { items: mut flows } =
        serde_json::from_str(&node.inspect("flows -o json")).expect("reading the flows");
    flows.retain(|flow| flow.protocol == protocol.to_string());
    flows
}

/// How many packets were dropped for a reason.
#[track_caller]
pub fn drops(node: &Node, reason: &str) -> u64 {
    let status: Value =
        serde_json::from_str(&node.inspect("status -o json")).expect("reading the status");
    let drops = &status["drops"];
    drops[reason].as_u64().unwrap_or_else(|| panic!("no drops count as {reason}: {drops}"))
}
