//! The other nodes: their passes, and whether they answer.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::IpAddr,
    time::Duration,
};

use anyhow::{Context, Result};
use proxy_common::{
    base::net::Addr,
    features::dsr::{Attendance, PORT, Pass, PeerNode, Purpose},
};
use tracing::{info, warn};

use super::{
    greetings::{Message, Sockets},
    maps::DsrMaps,
};

/// After so many unanswered greetings a node gets no new flows, and then loses its UDP flows too.
const UNTIL_UNATTENDED: u32 = 2;
const UNTIL_SILENT: u32 = 5;

pub struct Peers {
    pub sockets: Sockets,
    known: BTreeMap<Addr, PeerNode>,
    /// How many greetings each has left unanswered.
    greeted: BTreeMap<Addr, u32>,
    /// Whether one has fallen silent since this was last taken.
    pub has_lost_one: bool,
}

impl Peers {
    /// An earlier agent's passes stay valid.
    pub fn adopt(maps: &DsrMaps) -> Result<Self> {
        Ok(Self {
            sockets: Sockets::default(),
            known: maps.peers()?,
            greeted: BTreeMap::new(),
            has_lost_one: false,
        })
    }

    pub fn set_nodes(&mut self, addresses: &BTreeSet<Addr>, maps: &mut DsrMaps) -> Result<()> {
        self.known.retain(|address, _| addresses.contains(address));
        for address in addresses {
            if !self.known.contains_key(address) {
                let words = bytemuck::cast(getrandom::u64().context("cannot draw a pass")?);
                self.known
                    .insert(*address, PeerNode { granted: Pass { words }, ..PeerNode::default() });
            }
        }
        Ok(maps.set_peers(&self.known)?)
    }

    /// Two seconds, or longer where that would take over 100 greetings in one.
    pub fn interval(&self) -> Duration {
        Duration::from_secs(2).max(Duration::from_millis(10) * self.greeted.len() as u32)
    }

    pub fn greet_if_new(&mut self, address: Addr) {
        if !self.greeted.contains_key(&address) {
            self.greet(address);
        }
    }

    /// Judges the last round. Then greets the nodes that have backends, or may still have flows.
    pub fn greet_all(&mut self, homes: &BTreeSet<Addr>, maps: &mut DsrMaps) -> io::Result<()> {
        self.greeted.retain(|address, _| self.known.contains_key(address));
        for (address, peer) in self.known.clone() {
            let missed = self.greeted.get(&address).copied().unwrap_or(0);
            let attendance = peer.attendance.min(match missed {
                UNTIL_SILENT.. => Attendance::Silent,
                UNTIL_UNATTENDED.. => Attendance::Unattended,
                _ => Attendance::Attended,
            });
            self.update(address, PeerNode { attendance, ..peer }, maps)?;
            if missed == UNTIL_SILENT && homes.contains(&address) {
                warn!(
                    "the node {address:?} does not answer on UDP port {PORT}, so its backends are \
                     masqueraded; it needs this release, direct return turned on, and that port open"
                );
            }
            if homes.contains(&address) || attendance != Attendance::Silent {
                self.greet(address);
            } else {
                self.greeted.remove(&address);
            }
        }
        Ok(())
    }

    pub fn hear(
        &mut self,
        from: IpAddr,
        Message { label, voucher }: Message,
        maps: &mut DsrMaps,
    ) -> io::Result<()> {
        let Some(&peer) = self.known.get(&from.into()) else { return Ok(()) };
        let attendance = match label.purpose {
            Purpose::GREETING => {
                self.sockets.send(from, &Message::new(Purpose::WELCOME, peer.granted, voucher));
                return Ok(());
            }
            Purpose::WELCOME if voucher == peer.granted => Attendance::Attended,
            Purpose::ECHO if voucher == peer.granted => Attendance::Unattended,
            _ => return Ok(()),
        };
        self.greeted.entry(from.into()).and_modify(|missed| *missed = 0);
        if attendance == Attendance::Attended && peer.attendance != attendance {
            info!("the node {from} takes wrapped packets");
        }
        self.update(from.into(), PeerNode { presented: label.pass, attendance, ..peer }, maps)
    }

    fn greet(&mut self, address: Addr) {
        let Some(peer) = self.known.get(&address) else { return };
        self.sockets
            .send(address.into(), &Message::new(Purpose::GREETING, peer.presented, peer.granted));
        let missed = self.greeted.entry(address).or_default();
        *missed = missed.saturating_add(1);
    }

    fn update(&mut self, address: Addr, peer: PeerNode, maps: &mut DsrMaps) -> io::Result<()> {
        if self.known.get(&address) != Some(&peer) {
            maps.put_peer(&address, &peer)?;
            self.known.insert(address, peer);
            self.has_lost_one |= peer.attendance == Attendance::Silent;
        }
        Ok(())
    }
}
