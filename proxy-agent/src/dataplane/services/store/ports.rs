//! The filter of the frontends' ports.

use std::io;

use anyhow::Result;
use bytemuck::{Zeroable, checked::try_pod_read_unaligned};
use proxy_common::service::{FrontendKey, PortSet};

use crate::bpf::{
    map::{self, Map},
    pins::Pins,
    sys::RawMap,
};

pub struct FrontendPorts {
    map: Map<u32, PortSet>,
    ports: Box<PortSet>,
}

impl FrontendPorts {
    /// Starts with the ports of the frontends that an earlier agent has left.
    pub fn open(pins: &Pins, frontends: &RawMap) -> Result<Self> {
        let map = pins.map(&map::FRONTEND_PORTS)?;
        // Until a new version of the frontends is filled, the earlier programs go by this filter too.
        let is_shared = pins.has_earlier_version(&map::FRONTENDS);
        let ports = map.get(&0)?.filter(|_| is_shared).unwrap_or_else(PortSet::zeroed);
        let mut this = Self { map, ports: ports.into() };
        frontends.scan(|key, _| Ok(_ = this.insert(key)))?;
        this.write()?;
        Ok(this)
    }

    /// Call it with the keys of frontends before they are written.
    pub fn add(&mut self, keys: &[u8]) -> io::Result<()> {
        if self.insert(keys) { self.write() } else { Ok(()) }
    }

    pub fn write(&self) -> io::Result<()> {
        self.map.put(&0, &self.ports)
    }

    /// Returns whether any port is new.
    fn insert(&mut self, keys: &[u8]) -> bool {
        let keys = keys.chunks(size_of::<FrontendKey>()).flat_map(try_pod_read_unaligned);
        keys.filter(|key: &FrontendKey| self.ports.insert(key.port)).count() != 0
    }
}
