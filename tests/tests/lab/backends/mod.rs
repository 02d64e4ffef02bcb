//! Backends' health: handshakes, ejection, active checks and weights.

mod checks;
mod counting;
mod ejection;
mod weights;

use std::net::SocketAddr;

use serde_json::Value;
use tests::{Host, Node, Service, eventually};

use crate::commands::items;

/// The row of `backends` for one backend of a Service's TCP port.
#[track_caller]
fn row(node: &Node, service: &Service, backend: SocketAddr) -> Value {
    items(node, &format!("backends default/{}:tcp -a {backend}", service.name)).remove(0)
}

#[track_caller]
fn wait_for_state(node: &Node, service: &Service, backend: SocketAddr, state: &str) {
    eventually(&format!("{backend} of {} to be {state}", service.name), || {
        let row = row(node, service, backend);
        (row["state"] == state).then_some(()).ok_or(row)
    });
}

/// Drops a host's SYNs while it lasts. Open connections go on.
pub struct BlackHole<'a>(&'a Host);

impl<'a> BlackHole<'a> {
    pub fn new(host: &'a Host) -> Self {
        Self::barring(host, "")
    }

    /// Only the SYNs that an nftables match selects.
    fn barring(host: &'a Host, clients: &str) -> Self {
        host.sh(&format!(
            "nft 'add table inet hole
             add chain inet hole in {{ type filter hook input priority 0; }}
             add rule inet hole in {clients} tcp flags syn drop'"
        ));
        Self(host)
    }
}

impl Drop for BlackHole<'_> {
    fn drop(&mut self) {
        let _ = self.0.command("nft").arg("delete table inet hole").status();
    }
}
