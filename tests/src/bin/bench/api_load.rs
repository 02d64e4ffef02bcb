//! What a node's proxy asks of the API server, by the server's audit log and its host's counters.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde_json::Value;
use tests::{Family, Lab, Node};

const HOUR: Duration = Duration::from_secs(3600);

/// Counts from its start on.
pub struct Meter<'a> {
    lab: &'a Lab,
    node: &'a Node,
    began: Instant,
    earlier_requests: usize,
}

impl<'a> Meter<'a> {
    pub fn start(lab: &'a Lab, node: &'a Node) -> Self {
        let (table, ip) = (node.name(), node.ip(Family::V4));
        lab.router().sh(&format!(
            "nft 'add table ip {table}; delete table ip {table}; table ip {table} {{
                 counter sent {{}};
                 chain api {{ type filter hook output priority 0;
                     ip daddr {ip} ip protocol tcp counter name sent; }}; }}'"
        ));
        let earlier_requests = lab.api_server().proxy_requests().len();
        Self { lab, node, began: Instant::now(), earlier_requests }
    }

    /// With the headers of TLS, TCP and IP.
    pub fn bytes(&self) -> Result<f64> {
        let list = format!("nft --json list counter ip {} sent", self.node.name());
        let list: Value = serde_json::from_str(&self.lab.router().sh(&list))?;
        list["nftables"][1]["counter"]["bytes"].as_f64().context("nft lists no counter")
    }

    /// If each watch that was opened is renewed after as long as it asked for.
    pub fn renewals_an_hour(&self) -> f64 {
        self.watches().flatten().map(|length| HOUR.div_duration_f64(length)).sum()
    }

    pub fn others_an_hour(&self) -> f64 {
        let others = self.watches().filter(Option::is_none).count();
        others as f64 * HOUR.div_duration_f64(self.began.elapsed())
    }

    /// Each request's length, if it is a watch.
    fn watches(&self) -> impl Iterator<Item = Option<Duration>> {
        let requests = self.lab.api_server().proxy_requests().into_iter();
        let own = requests.skip(self.earlier_requests).filter(|it| self.node.owns(it.source));
        own.map(|request| request.watch)
    }
}

impl Drop for Meter<'_> {
    /// The router forwards the measured traffic, which must meet no hook there.
    fn drop(&mut self) {
        self.lab.router().sh(&format!("nft delete table ip {}", self.node.name()));
    }
}
