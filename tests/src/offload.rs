//! What the commands say about a node's offload, and traffic that lasts until it is offloaded.

use std::{collections::HashSet, net::SocketAddr, thread, time::Instant};

use serde_json::Value;

use crate::{
    Node, eventually,
    held::Held,
    wait::{PATIENCE, join},
};

fn status(node: &Node) -> Value {
    let status: Value = serde_json::from_str(&node.inspect("status -o json")).expect("JSON");
    status["offload"].clone()
}

/// How many packets have skipped the stack.
pub fn packets(node: &Node) -> u64 {
    status(node)["packets"].as_u64().expect("a count")
}

/// How many leases were refused for a reason.
#[track_caller]
pub fn refusals(node: &Node, reason: &str) -> u64 {
    status(node)["refusals"][reason].as_u64().unwrap_or_else(|| panic!("no reason is {reason}"))
}

/// Checks that the node has offloaded some packets, if it runs the agent.
#[track_caller]
pub fn assert_used(node: &Node) {
    if node.proxy().is_some_and(|proxy| proxy.is_agent()) {
        assert!(packets(node) > 0, "{} has offloaded nothing: {}", node.name(), status(node));
    }
}

/// The offloaded flows, by their protocol and the source that their backend sees.
fn sources(node: &Node) -> HashSet<(String, SocketAddr)> {
    let list: Value = serde_json::from_str(&node.inspect("flows --offloaded -o json")).unwrap();
    let text = |flow: &Value, field| flow[field].as_str().unwrap().to_owned();
    let flows = list["items"].as_array().unwrap().iter();
    flows.map(|flow| (text(flow, "protocol"), text(flow, "source").parse().unwrap())).collect()
}

/// Uses the connections, which must not change, for as long as `work` takes.
#[track_caller]
pub fn use_during<T: Send>(held: &mut [&mut Held], work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| {
        let work = scope.spawn(work);
        loop {
            let was_finished = work.is_finished();
            held.iter_mut().for_each(|held| held.check().unwrap());
            if was_finished {
                return join(work);
            }
        }
    })
}

/// Uses each connection until the node lists it as offloaded. Two may want one place in the table,
/// so one that has been listed is left to idle. One whose ports never find room gets others, once.
#[track_caller]
pub fn use_until_offloaded<'a: 'b, 'b>(
    node: &Node,
    held: impl IntoIterator<Item = &'b mut Held<'a>>,
) {
    let mut waiting = Vec::from_iter(held);
    let (began, mut crowding, mut has_redialled) = (Instant::now(), None, false);
    eventually(&format!("{} to offload", node.name()), || {
        let listed = use_during(&mut waiting, || sources(node));
        waiting.retain(|held| {
            let source = held.answer().expect("a connection to an echo").source;
            !listed.contains(&(held.protocol().to_string(), source))
        });
        if waiting.is_empty() {
            return Ok(());
        }
        if began.elapsed() > PATIENCE / 8 && !has_redialled {
            let so_far = refusals(node, "no_room");
            has_redialled = so_far > *crowding.get_or_insert(so_far);
            waiting.iter_mut().filter(|_| has_redialled).for_each(|held| held.redial());
        }
        let names: Vec<_> = waiting.iter().map(ToString::to_string).collect();
        Err(format!("{}\n{}", status(node), names.join("\n")))
    });
}
