//! The XDP program, on the devices that the operator names.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use proxy_common::{base::net::IfIndex, catalog::Role, node::XdpDevice};
use tracing::{info, warn};

use super::Dataplane;
use crate::{
    bpf::{attach::drivers, map, mirror::mirror_map, sys::Program},
    host::{Device, Framing, Inventory},
};

const TAKEN: &str =
    "it has another XDP program; remove that, or leave the device out of --xdp-devices";

#[derive(Default)]
pub struct Drivers {
    /// Those that have been warned of.
    unable: BTreeSet<IfIndex>,
    /// Whether no device is named, and what an earlier agent attached has gone.
    is_idle: bool,
}

impl Dataplane {
    /// Call it when devices change, and now and then. One that it fails for is left to TC.
    pub fn tend_xdp(&mut self) -> Result<()> {
        let Self { options, pins, hooks, xdp, node, .. } = self;
        // An earlier release's TC programs may not know the flows that ours would find.
        let Some((_, inventory)) = node.as_ref().filter(|_| hooks.are_ours() && !xdp.is_idle)
        else {
            return Ok(());
        };
        let (devices, mut served, mut faults) =
            (pins.map(&map::DEVICES)?, BTreeMap::new(), Vec::new());
        for name in options.xdp_devices() {
            let mut attach = || {
                let (index, _) = find(name, inventory)?;
                let known = devices.get(&index)?.context("it is not in the maps yet")?;
                match drivers::attach(pins, index, hooks.programs().get(Role::Xdp)?) {
                    Ok(is_new) => {
                        if is_new {
                            info!("XDP serves {name:?}; what it forwards bypasses netfilter");
                        }
                        xdp.unable.remove(&index);
                        served.insert(
                            index,
                            XdpDevice { routed: known.routed, mac: known.mac, _pad: 0 },
                        );
                    }
                    Err(error)
                        if matches!(error.raw_os_error(), Some(libc::EBUSY | libc::EEXIST)) =>
                    {
                        bail!(TAKEN)
                    }
                    Err(error) if xdp.unable.insert(index) => warn!(
                        "the driver of {name:?} cannot run XDP, or not with this MTU and these offloads \
                         ({error}); the TC programs serve it"
                    ),
                    Err(_) => {}
                }
                Ok(())
            };
            faults.extend(attach().err().map(|error| format!("{name:?}: {error:#}")));
        }
        mirror_map(&pins.open(&map::XDP_DEVICES)?, &served)
            .context("cannot list the devices for the programs; name at most 64")?;
        drivers::detach_others(pins, served.into_keys())?;
        hooks.programs().publish(pins)?;
        xdp.is_idle = !options.has_xdp();
        ensure!(faults.is_empty(), "{}", faults.join("; "));
        Ok(())
    }
}

/// What can be told of a device without attaching to it.
pub fn check(name: &str, inventory: &Inventory) -> Result<()> {
    let program = find(name, inventory)?.1.xdp_program.map(Program::with_id).transpose()?;
    ensure!(program.is_none_or(|it| it.name.starts_with("kep_")), TAKEN);
    Ok(())
}

fn find<'a>(name: &str, inventory: &'a Inventory) -> Result<(IfIndex, &'a Device)> {
    let found = inventory.devices.iter().find(|(_, device)| device.name == name);
    let (&index, device) = found.context("there is no such device; `ip link` lists them")?;
    ensure!(
        inventory.is_edge(device) && device.framing == Framing::Ethernet,
        "name an Ethernet device at the node's edge: a bond and not its slaves, a port and not its bridge"
    );
    Ok((index, device))
}
