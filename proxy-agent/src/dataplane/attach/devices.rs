//! The packet programs, on network devices.

use std::{collections::BTreeSet, fmt, io};

use anyhow::{Result, ensure};
use proxy_common::{flow::Hook, net::IfIndex};

use super::{clsact, ensure_link, remove_link};
use crate::{
    dataplane::{
        pins::{Folder, Pins},
        programs::{Loaded, Programs},
        sys::{AttachType, Target},
    },
    host::{Device, Framing, Inventory},
};

/// Egress first, so that no request is translated whose reply could not be.
const HOOKS: [Hook; 2] = [Hook::Egress, Hook::Ingress];

const LINK_PREFIX: &str = "device-";

/// Each packet must meet the programs once on its way in and once on its way out. So of stacked
/// devices only one layer gets them: a bridge's ports, because they see bridged replies too, but a
/// bond instead of its slaves. A VLAN device has its own, and its parent ignores tagged frames.
pub(super) fn needs_programs(device: &Device) -> bool {
    const SEEN_ELSEWHERE: [&str; 7] =
        ["bridge", "ifb", "vrf", "macvlan", "macvtap", "ipvlan", "ipvtap"];
    device.framing != Framing::Other
        && !device.is_slave
        && !SEEN_ELSEWHERE.contains(&device.kind.as_str())
}

fn program_name(framing: Framing, hook: Hook) -> &'static str {
    match (framing, hook) {
        (Framing::Ip, Hook::Ingress) => "kep_ingress_ip",
        (Framing::Ip, Hook::Egress) => "kep_egress_ip",
        (_, Hook::Ingress) => "kep_ingress",
        (_, Hook::Egress) => "kep_egress",
    }
}

pub(super) fn link_name(device: IfIndex, hook: Hook) -> String {
    format!(
        "{LINK_PREFIX}{}-{}",
        device.index,
        if hook == Hook::Ingress { "ingress" } else { "egress" }
    )
}

/// Some devices refused the programs. The others are served.
#[derive(Debug)]
pub struct UnservedDevices(Vec<String>);

impl fmt::Display for UnservedDevices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot attach to the devices {}", self.0.join(", "))
    }
}

impl std::error::Error for UnservedDevices {}

pub struct Devices {
    /// Cleared when the kernel turns out to lack TCX, as before Linux 6.6.
    has_tcx: bool,
}

impl Devices {
    /// Loads the programs that every node needs, but attaches nothing.
    pub fn prepare(programs: &mut Programs) -> Result<Self> {
        programs.load(&HOOKS.map(|hook| program_name(Framing::Ethernet, hook)))?;
        Ok(Self { has_tcx: true })
    }

    /// A device that fails does not keep the others from being served.
    pub fn attach(
        &mut self,
        inventory: &Inventory,
        pins: &Pins,
        programs: &mut Programs,
    ) -> Result<()> {
        let (mut wanted, mut failures) = (BTreeSet::new(), Vec::new());
        for hook in HOOKS {
            for (&index, device) in inventory.devices.iter().filter(|(_, it)| needs_programs(it)) {
                wanted.insert(link_name(index, hook));
                let program = programs.get(program_name(device.framing, hook))?;
                match self.attach_one(pins, index, hook, program) {
                    Err(error) if error.raw_os_error() != Some(libc::ENODEV) => {
                        failures.push(format!("{:?} ({error})", device.name));
                    }
                    _ => {}
                }
            }
        }
        for name in pins.names(Folder::Links)? {
            if name.starts_with(LINK_PREFIX) && !wanted.contains(&name) {
                remove_link(pins, &name)?;
            }
        }
        if !self.has_tcx {
            let unwanted = inventory.devices.iter().filter(|(_, device)| !needs_programs(device));
            unwanted.into_iter().try_for_each(|(&index, _)| clsact::detach(pins, index))?;
            clsact::forget_missing(pins, inventory)?;
        }
        let Some(first) = failures.first() else { return Ok(()) };
        ensure!(
            failures.len() < wanted.len(),
            "cannot attach to any device, such as {first}; the kernel needs CONFIG_NET_CLS_BPF and \
             CONFIG_NET_SCH_INGRESS"
        );
        failures.sort();
        failures.dedup();
        Err(UnservedDevices(failures).into())
    }

    fn attach_one(
        &mut self,
        pins: &Pins,
        device: IfIndex,
        hook: Hook,
        program: &Loaded,
    ) -> io::Result<()> {
        if self.has_tcx {
            let target = (Target::Device(device.index), device.index.into());
            let kind = match hook {
                Hook::Ingress => AttachType::BPF_TCX_INGRESS,
                Hook::Egress => AttachType::BPF_TCX_EGRESS,
            };
            match ensure_link(pins, &link_name(device, hook), program, target, kind) {
                Err(error) if error.raw_os_error() == Some(libc::EINVAL) => self.has_tcx = false,
                result => return result,
            }
        }
        clsact::attach(pins, device, hook, program)
    }
}
