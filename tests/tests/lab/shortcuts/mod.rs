//! A shortcut is taken only where nothing on the node could tell.

pub mod entries;
mod ordinary;
mod pods;
mod rules;
mod unprivileged;

use tests::{Connection, Family, Node, Protocol, eventually, offload, wait_until};

use crate::{commands::json, netfilter::scene::Scene, offload::talk};

/// What `status` says keeps a shortcut off.
fn observer_of(node: &Node, shortcut: &str) -> Option<String> {
    let status = json(node, "status");
    let own = status["shortcuts"].as_array().unwrap().iter().find(|it| it["name"] == shortcut);
    own.unwrap()["observer"].as_str().map(String::from)
}

#[track_caller]
pub fn wait_until_on(node: &Node, shortcut: &str) {
    eventually(&format!("{shortcut} to be on"), || observer_of(node, shortcut).map_or(Ok(()), Err));
}

#[track_caller]
pub fn wait_until_off(node: &Node, shortcut: &str, cause: &str) {
    eventually(&format!("{shortcut} to be off because of {cause:?}"), || {
        let observer = observer_of(node, shortcut).unwrap_or("nothing".into());
        if observer.contains(cause) { Ok(()) } else { Err(observer) }
    });
}

/// Uses a connection until its packets skip the stack. No other may be in use.
#[track_caller]
fn use_until_offloaded(node: &Node, mut connection: Connection) -> Connection {
    let before = offload::packets(node);
    wait_until("a connection to be offloaded", || {
        talk(&mut connection, 50);
        offload::packets(node) > before + 50
    });
    talk(&mut connection, 2);
    connection
}

/// From the client pod to the ClusterIP of the pod beside it.
#[track_caller]
fn offloaded(scene: &Scene, protocol: Protocol) -> Connection {
    let to = scene.local().cluster_ip(Family::V4);
    use_until_offloaded(scene.node(), scene.pod().connect(protocol, to).unwrap())
}
