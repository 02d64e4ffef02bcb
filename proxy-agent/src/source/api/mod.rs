//! Follows Services, EndpointSlices and this Node on the API server.

mod backoff;
mod client;
#[cfg(test)]
mod fuzz;
mod request;
mod split;
#[cfg(test)]
mod tests;
mod transport;
mod watcher;

use std::sync::Arc;

pub use client::client;
use futures::future::join_all;
use tokio::sync::mpsc;

use self::{request::Resource, watcher::Watcher};
use super::{Event, while_heard};
use crate::model::Kind;

/// Sends the cluster's objects and then their changes, until `events` is closed.
pub async fn run(client: kube::Client, node_name: Arc<str>, events: mpsc::Sender<Event>) {
    let watchers = Kind::ALL.map(|kind| {
        Watcher::new(Resource::new(client.clone(), kind, &node_name), events.clone()).run()
    });
    while_heard(&events, join_all(watchers)).await;
}

/// Sends every node's Node and then their changes, until `events` is closed.
pub async fn run_peers(client: kube::Client, events: mpsc::Sender<Event>) {
    let watcher = Watcher::new(Resource::new(client, Kind::Peer, ""), events.clone());
    while_heard(&events, watcher.run()).await;
}
