//! The node: its settings, addresses, devices and attachments.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use proxy_common::{
    base::net::IfIndex,
    node::{Device, NodeSettings, nat::NatSettings},
};

use super::Reader;
use crate::{
    bpf::{
        attach::{self, Attachment},
        map, sys,
    },
    host::Inventory,
};

impl Reader {
    pub(crate) fn settings(&self) -> Result<NodeSettings> {
        Ok(self.pins.map(&map::SETTINGS)?.read()?.node)
    }

    pub(crate) fn nat(&self) -> Result<NatSettings> {
        Ok(self.pins.map(&map::SETTINGS)?.read()?.nat)
    }

    /// The maps name devices by index, which means nothing in another network namespace.
    pub(crate) fn ensure_on_node(&self) -> Result<()> {
        let node = self.settings()?.node_netns;
        ensure!(
            node.cookie == 0 || node == sys::netns_cookie()?,
            "these maps serve another network namespace; run this on the node, or in the agent's pod"
        );
        Ok(())
    }

    pub(crate) fn devices(&self) -> Result<BTreeMap<IfIndex, Device>> {
        let mut devices = BTreeMap::new();
        self.pins.map(&map::DEVICES)?.scan(|index, device| _ = devices.insert(index, device))?;
        Ok(devices)
    }

    pub(crate) fn attachments(&self) -> Result<Vec<Attachment>> {
        self.ensure_on_node()?;
        let inventory = Inventory::read().context("cannot list the devices")?;
        attach::list(&self.pins, &inventory).context("cannot list the attached programs")
    }
}
