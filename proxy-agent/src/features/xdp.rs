//! The XDP program, on the devices that the operator names.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use proxy_common::{base::net::IfIndex, catalog::Role, node::XdpDevice};
use tracing::{info, warn};

use super::interface::{self, Feature, Trigger};
use crate::{
    bpf::{attach::drivers, map, mirror::mirror_map, sys::Program},
    dataplane::Dataplane,
    host::{Device, Framing, Inventory},
};
use crate::{metrics::SyncKind, options::Options, problems::Work};

const TAKEN: &str =
    "it has another XDP program; remove that, or leave the device out of --xdp-devices";

#[derive(Default)]
pub struct Xdp {
    /// The devices whose drivers refused XDP, and for which a warning was logged.
    unable: BTreeSet<IfIndex>,
    /// Whether no device is named, and what an earlier agent attached has gone.
    is_idle: bool,
}

impl Feature for Xdp {
    fn update(&mut self, trigger: Trigger, context: &mut interface::Context) {
        // XDP waits for the takeover, since an earlier release's TC programs may not know the flows
        // that it would find.
        if matches!(trigger, Trigger::Devices | Trigger::Synced(SyncKind::Full))
            && context.dataplane.has_taken_over()
            && !self.is_idle
        {
            let outcome = self.attach(&context.shared.config.dataplane, context.dataplane);
            context.shared.problems.report(Work::Xdp, outcome);
        }
    }
}

impl Xdp {
    /// A device to which XDP cannot be attached is left to the TC programs.
    fn attach(&mut self, options: &Options, dataplane: &mut Dataplane) -> Result<()> {
        let (pins, inventory) =
            (&dataplane.pins().clone(), &dataplane.inventory().cloned().unwrap_or_default());
        let (devices, mut served, mut faults) =
            (pins.map(&map::DEVICES)?, BTreeMap::new(), Vec::new());
        for name in options.xdp_devices() {
            let mut attach = || {
                let (index, _) = find(name, inventory)?;
                let known = devices.get(&index)?.context("it is not in the maps yet")?;
                match drivers::attach(pins, index, dataplane.programs().get(Role::Xdp)?) {
                    Ok(is_new) => {
                        if is_new {
                            info!("XDP serves {name:?}; what it forwards bypasses netfilter");
                        }
                        self.unable.remove(&index);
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
                    Err(error) if self.unable.insert(index) => warn!(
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
        drivers::detach_others(pins, inventory, &served.into_keys().collect())?;
        dataplane.programs().publish(pins)?;
        self.is_idle = !options.has_xdp();
        ensure!(faults.is_empty(), "{}", faults.join("; "));
        Ok(())
    }
}

/// Checks a device as far as is possible without attaching to it.
pub fn check(name: &str, inventory: &Inventory) -> Result<()> {
    let program = find(name, inventory)?.1.xdp_program.map(Program::with_id).transpose()?;
    ensure!(program.is_none_or(|it| it.is_ours()), TAKEN);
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
