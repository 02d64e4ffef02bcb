//! The maps of direct return.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::IpAddr,
};

use anyhow::Result;
use bytemuck::bytes_of;
use proxy_common::{
    base::net::{Addr, Family},
    features::dsr::{DsrSettings, PeerNode},
    flow::FlowKind,
    service::EndpointKey,
};

use crate::{
    bpf::{
        map,
        mirror::{mirror_change, mirror_table},
        pins::Pins,
        table::Table,
    },
    dataplane::Dataplane,
};

pub struct DsrMaps {
    pins: Pins,
    backend_nodes: Table,
    peers: Table,
}

impl DsrMaps {
    pub fn open(dataplane: &mut Dataplane) -> Result<Self> {
        let (pins, programs) = (dataplane.pins().clone(), dataplane.programs());
        Ok(Self {
            backend_nodes: Table::open(&map::BACKEND_NODES, 64, &pins, programs)?,
            peers: Table::open(&map::PEERS, 64, &pins, programs)?,
            pins,
        })
    }

    pub fn switch_on(dataplane: &mut Dataplane, node_ips: &[IpAddr]) -> io::Result<()> {
        let [source_v4, source_v6] = Family::ALL.map(|family| {
            node_ips
                .iter()
                .copied()
                .find(|&ip| Family::of(ip) == family)
                .unwrap_or(family.unspecified())
                .into()
        });
        dataplane
            .settings
            .update(|it| it.dsr = DsrSettings { source_v4, source_v6, is_on: true, ..it.dsr })
    }

    /// Forgets the backends' nodes. Unless flows still need direct return, also forgets the peers
    /// and switches it off, and then returns true.
    pub fn switch_off(&mut self, dataplane: &mut Dataplane) -> Result<bool> {
        self.set_backend_nodes(&BTreeMap::new())?;
        let mut has_flows = false;
        self.pins.map(&map::FLOWS)?.scan(|_, flow| {
            has_flows |= matches!(flow.kind, FlowKind::Encapsulated | FlowKind::Direct)
        })?;
        if !has_flows {
            self.set_peers(&BTreeMap::new())?;
            dataplane.settings.update(|it| it.dsr.is_on = false)?;
        }
        Ok(!has_flows)
    }

    /// Returns work for another thread, which leaves those of `nodes` to which no flow goes.
    pub fn without_flows(
        &self,
        mut nodes: BTreeSet<Addr>,
    ) -> impl FnOnce() -> Result<BTreeSet<Addr>> + use<> {
        let pins = self.pins.clone();
        move || {
            pins.map(&map::FLOWS)?.scan(|_, flow| {
                if flow.kind == FlowKind::Encapsulated {
                    nodes.remove(&flow.snat.addr);
                }
            })?;
            Ok(nodes)
        }
    }

    pub fn peers(&self) -> Result<BTreeMap<Addr, PeerNode>> {
        let mut peers = BTreeMap::new();
        self.pins.map(&map::PEERS)?.scan(|address, peer| _ = peers.insert(address, peer))?;
        Ok(peers)
    }

    pub fn set_peers(&mut self, peers: &BTreeMap<Addr, PeerNode>) -> io::Result<()> {
        mirror_table(&mut self.peers, peers).map(drop)
    }

    pub fn put_peer(&mut self, address: &Addr, peer: &PeerNode) -> io::Result<()> {
        self.peers.put(bytes_of(address), bytes_of(peer), u32::MAX)
    }

    pub fn set_backend_nodes(
        &mut self,
        backend_nodes: &BTreeMap<EndpointKey, Addr>,
    ) -> io::Result<()> {
        mirror_table(&mut self.backend_nodes, backend_nodes).map(drop)
    }

    /// Writes how one Service's rows differ.
    pub fn replace_backend_nodes(
        &mut self,
        old: &BTreeMap<EndpointKey, Addr>,
        new: &BTreeMap<EndpointKey, Addr>,
    ) -> io::Result<()> {
        mirror_change(&mut self.backend_nodes, old, new)
    }
}
