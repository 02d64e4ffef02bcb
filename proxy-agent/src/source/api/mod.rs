//! Follows Services, EndpointSlices and this Node on the API server.

mod backoff;
mod client;
#[cfg(test)]
mod fuzz;
mod request;
mod split;
mod table;
#[cfg(test)]
mod tests;
mod watcher;

use std::sync::Arc;

pub use client::client;
use futures::future::join_all;
use tokio::sync::{mpsc, watch};

use self::{request::Resource, watcher::Watcher};
use super::{Event, PeerAddresses, while_heard};
use crate::model::Kind;

/// Sends the cluster's objects and then their changes, until `events` is closed.
pub async fn run(client: kube::Client, node_name: Arc<str>, events: mpsc::Sender<Event>) {
    let watchers = Kind::ALL.map(|kind| {
        Watcher::new(Resource::new(client.clone(), kind, &node_name), events.clone()).run()
    });
    while_heard(&events, join_all(watchers)).await;
}

/// Sends every node's addresses and then their changes, from when they are `needed` until `events` is
/// closed.
pub async fn run_peers(
    client: kube::Client,
    events: mpsc::Sender<Event>,
    mut needed: watch::Receiver<Option<PeerAddresses>>,
) {
    let follow = async {
        let Ok(mut wanted) = needed.wait_for(Option::is_some).await.map(|it| *it) else { return };
        loop {
            let nodes = Resource::new(client.clone(), Kind::Peer, "");
            let nodes = if wanted == Some(PeerAddresses::First) { nodes.in_table() } else { nodes };
            let change = async { needed.wait_for(|it| *it != wanted).await.map(|it| *it) };
            tokio::select! {
                () = Watcher::new(nodes, events.clone()).run() => return,
                Ok(new) = change => wanted = new,
            }
        }
    };
    while_heard(&events, follow).await;
}
