//! What the programs know of the node: its devices, addresses and IPsec peers.

mod describe;

use std::{collections::BTreeMap, io};

use anyhow::{Context, Result};
use bytemuck::bytes_of;
pub use describe::{leads_to_one_pod, settings};

use super::{
    NodePolicy,
    map::{self, Layout},
    pins::Pins,
    programs::Programs,
    sys::RawMap,
    table::Table,
};
use crate::host::{Inventory, ipsec};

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

    /// Changes nothing that an earlier agent has said of a device.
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

    /// Returns whether there are any.
    pub fn write_ipsec_peers(&self) -> Result<bool> {
        let peers = ipsec::peers().context("cannot read the IPsec policies")?;
        let rows = peers.iter().map(|(range, &protects)| (describe::range_key(range), protects));
        mirror_map(&self.pins.open(&map::IPSEC_PEERS)?, &rows.collect())
            .context("cannot write the IPsec peers")?;
        Ok(!peers.is_empty())
    }
}

/// These two make a small map hold exactly `wanted`, and return whether it had to change.
pub fn mirror_table(
    table: &mut Table,
    wanted: &BTreeMap<impl Layout, impl Layout>,
) -> io::Result<bool> {
    table.repair()?;
    let difference = Difference::of(table.map(), wanted)?;
    table.put(&difference.keys, &difference.values, u32::MAX)?;
    difference.prune(table.map())
}

pub fn mirror_map(map: &RawMap, wanted: &BTreeMap<impl Layout, impl Layout>) -> io::Result<bool> {
    let difference = Difference::of(map, wanted)?;
    map.put(&difference.keys, &difference.values)?;
    difference.prune(map)
}

/// The entries that a map lacks, and the keys that it should not have.
struct Difference {
    keys: Vec<u8>,
    values: Vec<u8>,
    strays: Vec<u8>,
}

impl Difference {
    fn of(map: &RawMap, wanted: &BTreeMap<impl Layout, impl Layout>) -> io::Result<Self> {
        let mut missing: BTreeMap<_, _> =
            wanted.iter().map(|(key, value)| (bytes_of(key), bytes_of(value))).collect();
        let mut strays = Vec::new();
        map.scan(|key, value| {
            match missing.get(key) {
                Some(&wanted) if wanted == value => _ = missing.remove(key),
                Some(_) => {}
                None => strays.extend_from_slice(key),
            }
            Ok(())
        })?;
        let (keys, values): (Vec<_>, Vec<_>) = missing.into_iter().unzip();
        Ok(Self { keys: keys.concat(), values: values.concat(), strays })
    }

    fn prune(self, map: &RawMap) -> io::Result<bool> {
        map.delete(&self.strays)?;
        Ok(!self.keys.is_empty() || !self.strays.is_empty())
    }
}
