//! Backends: their health, their weights and their open connections.

mod checks;
mod counting;
mod edge;
mod ejection;
mod least_connections;
mod resets;
mod udp;
mod weights;

use std::net::SocketAddr;

use serde_json::Value;
use tests::{Family, Host, Lab, Node, Proxy, Service, concurrently, eventually};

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

/// One field of each backend of a Service's TCP port, as `services --backends` shows it.
#[track_caller]
fn column(node: &Node, service: &Service, family: Family, field: &str) -> Vec<f64> {
    let address = service.cluster_ip(family);
    let frontends = items(node, &format!("services --backends {}:tcp -a {address}", service.name));
    let backends = frontends[0]["backends"].as_array().unwrap();
    backends.iter().map(|backend| backend[field].as_f64().unwrap()).collect()
}

/// The default paths, our own table, and the sockets that only a flag translates.
fn each_path(case: impl Fn(&Lab, &Proxy) + Sync) {
    concurrently(2, [Proxy::agent(), Proxy::own_table().flag("--socket-lb=all")], |proxy| {
        case(&Lab::builder().proxy(proxy.clone()).start(), &proxy);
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
        Self::dropping(host, &format!("{clients} tcp flags syn"))
    }

    /// All TCP, in both directions. A repeated last answer would be a sign of life.
    fn silencing(host: &'a Host) -> Self {
        let hole = Self::dropping(host, "meta l4proto tcp");
        host.sh("nft 'add chain inet hole out { type filter hook output priority 0; }
                 add rule inet hole out meta l4proto tcp drop'");
        hole
    }

    /// Any packet that an nftables match selects.
    fn dropping(host: &'a Host, packets: &str) -> Self {
        host.sh(&format!(
            "nft 'add table inet hole
             add chain inet hole in {{ type filter hook input priority 0; }}
             add rule inet hole in {packets} drop'"
        ));
        Self(host)
    }
}

impl Drop for BlackHole<'_> {
    fn drop(&mut self) {
        let _ = self.0.command("nft").arg("delete table inet hole").status();
    }
}
