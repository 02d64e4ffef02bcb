//! The other nodes: their keys, and whether they answer keepalives.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::IpAddr,
    time::Duration,
};

use anyhow::{Context, Result};
use proxy_common::{
    base::net::Addr,
    features::dsr::{EncapKey, MessageType, PORT, PeerNode, PeerState},
};
use tracing::{info, warn};

use super::{
    keepalives::{Message, Sockets},
    maps::DsrMaps,
};

/// After so many unanswered keepalives a node gets no new flows, and then loses its UDP flows too.
const UNTIL_NO_AGENT: u32 = 2;
const UNTIL_DOWN: u32 = 5;

/// Keepalives leave in bursts of this many, since thousands at once would overflow the queues on
/// their way.
const BURST: usize = 16;
pub const BURST_INTERVAL: Duration = Duration::from_millis(10);

pub struct Peers {
    pub sockets: Sockets,
    known: BTreeMap<Addr, PeerNode>,
    /// The nodes that have left the cluster. Open connections still go to them, but nothing is
    /// accepted from them.
    departed: BTreeMap<Addr, PeerNode>,
    /// How many keepalives in a row each node has left unanswered.
    unanswered: BTreeMap<Addr, u32>,
    /// The nodes that are to get a keepalive. Their keys give each agent an order of its own.
    due: BTreeSet<([u32; 2], Addr)>,
    /// Whether a node has gone down since this flag was last cleared.
    pub has_lost_one: bool,
}

impl Peers {
    /// An earlier agent's keys stay valid.
    pub fn adopt(maps: &DsrMaps) -> Result<Self> {
        Ok(Self {
            sockets: Sockets::default(),
            known: maps.peers()?,
            departed: BTreeMap::new(),
            unanswered: BTreeMap::new(),
            due: BTreeSet::new(),
            has_lost_one: false,
        })
    }

    pub fn set_nodes(&mut self, addresses: &BTreeSet<Addr>, maps: &mut DsrMaps) -> Result<()> {
        let gone = Vec::from_iter(self.known.keys().filter(|it| !addresses.contains(it)).copied());
        for address in gone {
            let (inbound_key, peer_state) = (new_key()?, PeerState::Down);
            let peer = self.known.remove(&address).unwrap_or_default();
            self.departed.insert(address, PeerNode { inbound_key, peer_state, ..peer });
            self.has_lost_one = true;
        }
        for address in addresses {
            if !self.known.contains_key(address) {
                let inbound_key = new_key()?;
                let earlier = self.departed.remove(address).unwrap_or_default();
                self.known.insert(*address, PeerNode { inbound_key, ..earlier });
            }
        }
        Ok(self.write(maps)?)
    }

    /// The nodes that are kept, or get keepalives, only because flows may still go to them.
    pub fn without_backends(&self, backend_nodes: &BTreeSet<Addr>) -> BTreeSet<Addr> {
        let nodes = self.departed.keys().chain(self.unanswered.keys());
        nodes.filter(|it| !backend_nodes.contains(it)).copied().collect()
    }

    /// Forgets these nodes if they have departed, and else stops their keepalives.
    pub fn release<'a>(
        &mut self,
        nodes: impl Iterator<Item = &'a Addr>,
        maps: &mut DsrMaps,
    ) -> io::Result<()> {
        for address in nodes {
            self.departed.remove(address);
            self.unanswered.remove(address);
            self.known.entry(*address).and_modify(|it| it.peer_state = PeerState::Down);
        }
        self.write(maps)
    }

    /// The key that a node's datagrams must carry.
    pub fn inbound_key(&self, node: IpAddr) -> Option<EncapKey> {
        Some(self.known.get(&node.into())?.inbound_key)
    }

    fn write(&self, maps: &mut DsrMaps) -> io::Result<()> {
        maps.set_peers(&self.known.iter().chain(&self.departed).map(|(a, b)| (*a, *b)).collect())
    }

    /// The time between rounds: two seconds, or longer if that would mean over 100 keepalives a second.
    pub fn interval(&self) -> Duration {
        Duration::from_secs(2).max(Duration::from_millis(10) * self.unanswered.len() as u32)
    }

    pub fn add_if_new(&mut self, address: Addr) {
        if !self.unanswered.contains_key(&address) {
            self.enqueue(address);
        }
    }

    /// Updates each node's state from the last round. Then queues a keepalive for the nodes that
    /// have backends, or may still have flows.
    pub fn start_round(
        &mut self,
        backend_nodes: &BTreeSet<Addr>,
        maps: &mut DsrMaps,
    ) -> io::Result<()> {
        self.unanswered.retain(|address, _| self.known.contains_key(address));
        for (address, peer) in self.known.clone() {
            let missed = self.unanswered.get(&address).copied().unwrap_or(0);
            let peer_state = peer.peer_state.min(match missed {
                UNTIL_DOWN.. => PeerState::Down,
                UNTIL_NO_AGENT.. => PeerState::NoAgent,
                _ => PeerState::Up,
            });
            self.update(address, PeerNode { peer_state, ..peer }, maps)?;
            if missed == UNTIL_DOWN && backend_nodes.contains(&address) {
                warn!(
                    "the node {address:?} does not answer on UDP port {PORT}, so its backends are \
                     masqueraded; it needs this release, direct return turned on, and that port open"
                );
            }
            if backend_nodes.contains(&address) || peer_state != PeerState::Down {
                self.enqueue(address);
            } else {
                self.unanswered.remove(&address);
            }
        }
        Ok(())
    }

    pub fn receive(
        &mut self,
        from: IpAddr,
        Message { header, nonce }: Message,
        maps: &mut DsrMaps,
    ) -> io::Result<()> {
        let Some(&peer) = self.known.get(&from.into()) else { return Ok(()) };
        let peer_state = match header.message_type {
            MessageType::KEEPALIVE => {
                self.sockets.send(
                    from,
                    &Message::new(MessageType::KEEPALIVE_REPLY, peer.inbound_key, nonce),
                );
                return Ok(());
            }
            MessageType::KEEPALIVE_REPLY if nonce == peer.inbound_key => PeerState::Up,
            MessageType::ECHO if nonce == peer.inbound_key => PeerState::NoAgent,
            _ => return Ok(()),
        };
        self.unanswered.entry(from.into()).and_modify(|missed| *missed = 0);
        if peer_state == PeerState::Up && peer.peer_state != peer_state {
            info!("the node {from} takes encapsulated packets");
        }
        self.update(
            from.into(),
            PeerNode { outbound_key: header.encap_key, peer_state, ..peer },
            maps,
        )
    }

    fn enqueue(&mut self, address: Addr) {
        if let Some(peer) = self.known.get(&address) {
            self.due.insert((peer.inbound_key.words, address));
            self.unanswered.entry(address).or_default();
        }
    }

    pub fn has_queued(&self) -> bool {
        !self.due.is_empty()
    }

    pub fn send_burst(&mut self) {
        for (_, address) in std::iter::from_fn(|| self.due.pop_first()).take(BURST) {
            let Some(peer) = self.known.get(&address) else { continue };
            self.sockets.send(
                address.into(),
                &Message::new(MessageType::KEEPALIVE, peer.outbound_key, peer.inbound_key),
            );
            let missed = self.unanswered.entry(address).or_default();
            *missed = missed.saturating_add(1);
        }
    }

    fn update(&mut self, address: Addr, peer: PeerNode, maps: &mut DsrMaps) -> io::Result<()> {
        if self.known.get(&address) != Some(&peer) {
            maps.put_peer(&address, &peer)?;
            self.known.insert(address, peer);
            self.has_lost_one |= peer.peer_state == PeerState::Down;
        }
        Ok(())
    }
}

fn new_key() -> Result<EncapKey> {
    Ok(EncapKey { words: bytemuck::cast(getrandom::u64().context("cannot generate a key")?) })
}
