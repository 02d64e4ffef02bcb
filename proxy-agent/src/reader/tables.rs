//! Gives `proxy_common`'s choice the pinned maps, as the kernel programs give it theirs.

use std::{cell::Cell, io};

use anyhow::{Context, Result};
use proxy_common::{
    catalog::*,
    choose::Tables,
    features::dsr::{PeerState, Peers},
    node::shortcuts::Shortcut,
};

use super::Reader;
use crate::bpf::map::{self, Layout, Map};

pub struct PinnedTables {
    addresses: Map<Addr, LocalAddress>,
    local_ranges: Map<RangeKey, LocalAddress>,
    subnets: Map<SubnetKey, Addr>,
    devices: Map<IfIndex, Device>,
    frontends: Map<FrontendKey, Frontend>,
    backends: Map<SlotKey, Peer>,
    shards: Map<SetId, ShardDirectory>,
    maglev: Map<SlotKey, MaglevChunk>,
    endpoints: Map<EndpointKey, EndpointState>,
    source_ranges: Map<SourceRangeKey, bool>,
    affinity: Map<AffinityKey, Affinity>,
    backend_nodes: Map<EndpointKey, Addr>,
    peers: Map<Addr, PeerNode>,
    ipsec_peers: Map<RangeKey, bool>,
    xdp_devices: Map<IfIndex, XdpDevice>,
    allowed: Vec<Shortcut>,
    /// A lookup cannot fail in the kernel, so the shared code takes a failure for a missing entry.
    failure: Cell<Option<io::Error>>,
}

impl Reader {
    pub(crate) fn tables(&self) -> Result<PinnedTables> {
        Ok(PinnedTables {
            addresses: self.pins.map(&map::ADDRESSES)?,
            local_ranges: self.pins.map(&map::LOCAL_RANGES)?,
            subnets: self.pins.map(&map::SUBNETS)?,
            devices: self.pins.map(&map::DEVICES)?,
            frontends: self.pins.map(&map::FRONTENDS)?,
            backends: self.pins.map(&map::BACKENDS)?,
            shards: self.pins.map(&map::SHARDS)?,
            maglev: self.pins.map(&map::MAGLEV)?,
            endpoints: self.pins.map(&map::ENDPOINTS)?,
            source_ranges: self.pins.map(&map::SOURCE_RANGES)?,
            affinity: self.pins.map(&map::AFFINITY)?,
            backend_nodes: self.pins.map(&map::BACKEND_NODES)?,
            peers: self.pins.map(&map::PEERS)?,
            ipsec_peers: self.pins.map(&map::IPSEC_PEERS)?,
            xdp_devices: self.pins.map(&map::XDP_DEVICES)?,
            allowed: Shortcut::ALL
                .into_iter()
                .filter(|&it| self.allows(it).unwrap_or(false))
                .collect(),
            failure: Cell::new(None),
        })
    }
}

impl PinnedTables {
    /// Fails if any lookup has failed, so that no answer rests on a failed one.
    pub fn check(&self) -> Result<()> {
        self.failure.take().map_or(Ok(()), Err).context("cannot read the maps")
    }

    pub fn has_xdp(&self, device: IfIndex) -> bool {
        self.get(&self.xdp_devices, &device).is_some()
    }

    fn get<K: Layout, V: Layout>(&self, map: &Map<K, V>, key: &K) -> Option<V> {
        map.get(key).map_err(|error| self.failure.set(Some(error))).ok()?
    }
}

impl Tables for &PinnedTables {
    fn address(self, key: &Addr) -> Option<LocalAddress> {
        self.get(&self.addresses, key)
    }

    fn local_range(self, addr: &Addr) -> Option<LocalAddress> {
        self.get(&self.local_ranges, &RangeKey::of(*addr))
    }

    fn device<R>(self, device: IfIndex, read: impl FnOnce(&Device) -> R) -> Option<R> {
        self.get(&self.devices, &device).as_ref().map(read)
    }

    fn address_beside(self, device: IfIndex, neighbour: &Addr) -> Option<Addr> {
        self.get(&self.subnets, &SubnetKey::new(device, RangeKey::of(*neighbour)))
    }

    fn frontend(self, key: &FrontendKey) -> Option<Frontend> {
        self.get(&self.frontends, key)
    }

    fn backend(self, key: &SlotKey) -> Option<Peer> {
        self.get(&self.backends, key)
    }

    fn shards<R>(self, set: &SetId, read: impl FnOnce(&ShardDirectory) -> R) -> Option<R> {
        self.get(&self.shards, set).as_ref().map(read)
    }

    fn maglev<R>(self, chunk: &SlotKey, read: impl FnOnce(&MaglevChunk) -> R) -> Option<R> {
        self.get(&self.maglev, chunk).as_ref().map(read)
    }

    fn endpoint(self, key: &EndpointKey) -> Option<EndpointState> {
        self.get(&self.endpoints, key)
    }

    fn is_in_source_ranges(self, source: &SourceRange) -> bool {
        let key = SourceRangeKey { prefix_len: SourceRange::BITS, range: *source };
        self.get(&self.source_ranges, &key).is_some()
    }

    fn affinity(self, key: &AffinityKey) -> Option<Affinity> {
        self.get(&self.affinity, key)
    }

    fn allows(self, shortcut: Shortcut) -> bool {
        self.allowed.contains(&shortcut)
    }
}

impl Peers for &PinnedTables {
    fn backend_node(self, backend: &EndpointKey) -> Option<Addr> {
        self.get(&self.backend_nodes, backend)
    }

    fn peer_state(self, node: &Addr) -> Option<PeerState> {
        self.get(&self.peers, node).map(|peer| peer.peer_state)
    }

    fn is_ipsec_peer(self, addr: &Addr) -> bool {
        self.get(&self.ipsec_peers, &RangeKey::of(*addr)) == Some(true)
    }
}
