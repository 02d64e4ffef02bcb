//! What the programs know of the node: its devices, addresses and IPsec peers.

mod closing;
mod describe;

use std::collections::BTreeMap;

use anyhow::{Context, Result};
pub use closing::ensure_node_ports_stay_open;
pub use describe::{leads_to_one_pod, settings};

use crate::{
    bpf::{
        map::{self, Layout},
        mirror::{mirror_map, mirror_table},
        pins::Pins,
        programs::Programs,
        table::Table,
    },
    host::{Inventory, ipsec},
    options::NodePolicy,
};

pub struct NodeMaps {
    pins: Pins,
    devices: Table,
    addresses: Table,
    macs: Table,
}

impl NodeMaps {
    pub fn open(pins: &Pins, programs: &Programs) -> Result<Self> {
        Ok(Self {
            devices: Table::open(&map::DEVICES, 1024, pins, programs)?,
            addresses: Table::open(&map::ADDRESSES, 1024, pins, programs)?,
            macs: Table::open(&map::MACS, 64, pins, programs)?,
            pins: pins.clone(),
        })
    }

    /// Returns whether the node's addresses have changed.
    pub fn write(&mut self, policy: &NodePolicy, inventory: &Inventory) -> Result<bool> {
        let subnets = describe::subnets(policy, inventory);
        mirror_map(&self.pins.open(&map::SUBNETS)?, &subnets)
            .context("cannot write the subnets")?;
        self.write_devices(&describe::devices(policy, inventory), inventory)?;
        let (ranges, trie) =
            (describe::local_ranges(policy, inventory), self.pins.open(&map::LOCAL_RANGES)?);
        mirror_table(&mut self.addresses, &describe::addresses(policy, inventory))
            .and_then(|moved| Ok(moved | mirror_map(&trie, &ranges)?))
            .context("cannot write the node's addresses")
    }

    /// Adds new devices, and keeps what an earlier agent wrote of the others.
    pub fn add_devices(&mut self, policy: &NodePolicy, inventory: &Inventory) -> Result<()> {
        let mut devices = describe::devices(policy, inventory);
        self.pins.map(&map::DEVICES)?.scan(|index, known| {
            devices.entry(index).and_modify(|device| *device = known);
        })?;
        self.write_devices(&devices, inventory)
    }

    fn write_devices(
        &mut self,
        devices: &BTreeMap<impl Layout, impl Layout>,
        inventory: &Inventory,
    ) -> Result<()> {
        mirror_table(&mut self.macs, &describe::macs(inventory))
            .and_then(|_| mirror_table(&mut self.devices, devices))
            .context("cannot write the devices")?;
        Ok(())
    }

    /// Returns whether there are any IPsec peers.
    pub fn write_ipsec_peers(&self) -> Result<bool> {
        let peers = ipsec::peers().context("cannot read the IPsec policies")?;
        let rows = peers.iter().map(|(range, &protects)| (describe::range_key(range), protects));
        mirror_map(&self.pins.open(&map::IPSEC_PEERS)?, &rows.collect())
            .context("cannot write the IPsec peers")?;
        Ok(!peers.is_empty())
    }
}
