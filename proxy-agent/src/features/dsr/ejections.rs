//! A first node sees no answers, so it learns of a dead backend from that backend's node.

use anyhow::Result;
use proxy_common::{
    base::net::Addr,
    features::{dsr::MessageType, handshake::Cause},
};

use super::{
    keepalives::{Datagram, MAX_REPORTS},
    peers::Peers,
};
use crate::{
    bpf::{map, pins::Pins},
    features::ejection::{Report, Reporter},
};

pub struct Ejections {
    pins: Pins,
    /// This node's own ejected backends, if they have been read since the last change.
    local: Option<Vec<Report>>,
    reporter: Reporter,
}

impl Ejections {
    pub fn new(pins: Pins, reporter: Reporter) -> Self {
        Self { pins, local: None, reporter }
    }

    /// Call it with each new plan, which every ejection and every return brings.
    pub fn note_change(&mut self) {
        self.local = None;
    }

    /// Answers a keepalive with this node's ejected backends, and passes on those of another node.
    pub fn receive(&mut self, datagram: &Datagram, peers: &Peers) -> Result<()> {
        let Datagram { from, message, reports } = datagram;
        let Some(key) = peers.inbound_key(*from) else { return Ok(()) };
        match message.header.message_type {
            MessageType::KEEPALIVE => {
                let local = self.local.take().map_or_else(|| self.read_local(), Ok)?;
                peers.sockets.send_reports(*from, message.nonce, self.local.insert(local));
            }
            MessageType::EJECTED if message.nonce == key => {
                for report in self.on_node((*from).into(), reports.clone())? {
                    // If the queue is full, the next keepalive brings the report again.
                    let _ = self.reporter.try_send(report);
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn read_local(&self) -> Result<Vec<Report>> {
        let mut all = Vec::new();
        self.pins.map(&map::EJECTIONS)?.scan(|key, it| all.push(Report::new(key, it.cause)))?;
        self.on_node(Addr::default(), all)
    }

    /// A node speaks only for its own backends. Each balancer runs its own active checks.
    fn on_node(&self, node: Addr, mut reports: Vec<Report>) -> Result<Vec<Report>> {
        let backend_nodes = self.pins.map(&map::BACKEND_NODES)?;
        reports.retain(|it| {
            it.cause != Cause::Check && backend_nodes.get(&it.key).is_ok_and(|it| it == Some(node))
        });
        reports.truncate(MAX_REPORTS);
        Ok(reports)
    }
}
