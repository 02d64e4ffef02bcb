//! The packet programs, on the devices at the node's edge.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt, io,
};

use anyhow::{Result, ensure};
use proxy_common::{
    base::net::IfIndex,
    catalog::{Link, Role},
    flow::Hook,
};

use super::{clsact, link, method::Method};
use crate::{
    bpf::{
        map::Folder,
        pins::Pins,
        programs::{Loaded, Programs},
        sys::{AttachType, Target},
    },
    host::{Device, Framing, Inventory},
    util::kill_point,
};

/// Egress first, so that no request is translated whose reply could not be.
const HOOKS: [Hook; 2] = [Hook::Egress, Hook::Ingress];

const LINK_PREFIX: &str = "device-";

/// Which programs a device gets.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Edge(Link),
    Gateway,
}

impl Place {
    fn of(device: &Device, inventory: &Inventory) -> Option<Self> {
        let link = if device.framing == Framing::Ip { Link::Ip } else { Link::Ethernet };
        let gateway = || inventory.is_veth_gateway(device).then_some(Self::Gateway);
        inventory.is_edge(device).then_some(Self::Edge(link)).or_else(gateway)
    }
}

pub(super) fn tcx(hook: Hook) -> AttachType {
    match hook {
        Hook::Ingress => AttachType::BPF_TCX_INGRESS,
        Hook::Egress => AttachType::BPF_TCX_EGRESS,
    }
}

fn link_name(device: IfIndex, hook: Hook) -> String {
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
    /// `None` on a kernel without TCX, where the programs are `clsact` filters.
    method: Option<Method>,
    /// How each device was when its hooks were last compared.
    seen: BTreeMap<IfIndex, Seen>,
    /// The devices that refused the programs at the last attempt, each with its name and the cause.
    refusals: BTreeMap<IfIndex, String>,
}

/// All that a device's hooks depend on.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Seen {
    generation: u64,
    /// `None` if the device needs no programs.
    place: Option<Place>,
}

impl Seen {
    fn of(device: &Device, inventory: &Inventory) -> Self {
        Self { generation: device.generation, place: Place::of(device, inventory) }
    }
}

impl Devices {
    /// Finds out how the kernel attaches programs, but attaches nothing.
    pub fn prepare(pins: &Pins, programs: &mut Programs) -> Result<Self> {
        let method = Method::for_devices(pins, programs.for_device(Hook::Ingress, Link::Ethernet)?);
        Ok(Self { method, seen: BTreeMap::new(), refusals: BTreeMap::new() })
    }

    pub fn refused(&self) -> impl Iterator<Item = IfIndex> {
        self.refusals.keys().copied()
    }

    /// Compares the hooks of every device, and removes the links of devices that are gone.
    pub fn attach_all(
        &mut self,
        inventory: &Inventory,
        pins: &Pins,
        programs: &mut Programs,
    ) -> Result<()> {
        self.seen.clear();
        self.refusals.clear();
        let attached = self.attach_changed(inventory, pins, programs);
        let known =
            inventory.devices.keys().flat_map(|&index| HOOKS.map(|it| link_name(index, it)));
        let known: BTreeSet<_> = known.collect();
        for name in pins.names(Folder::Links)? {
            if name.starts_with(LINK_PREFIX) && !known.contains(&name) {
                link::remove(pins, &name)?;
            }
        }
        clsact::forget_missing(pins, inventory)?;
        attached
    }

    /// Looks only at the devices that are new, changed or gone since the last call. A device that
    /// fails does not keep the others from being served.
    pub fn attach_changed(
        &mut self,
        inventory: &Inventory,
        pins: &Pins,
        programs: &mut Programs,
    ) -> Result<()> {
        // New devices go first, since they are the least likely to have an earlier agent's programs.
        let devices = inventory.devices.iter().rev().map(|(&index, device)| (index, device));
        let changed =
            devices.filter(|(index, it)| self.seen.get(index) != Some(&Seen::of(it, inventory)));
        let changed: Vec<_> = changed.collect();
        let (wanted, unwanted): (Vec<_>, Vec<_>) =
            changed.iter().partition(|(_, it)| Place::of(it, inventory).is_some());
        changed.iter().for_each(|(index, _)| _ = self.refusals.remove(index));
        self.attach(&wanted, inventory, pins, programs)?;
        for (index, _) in unwanted {
            detach(pins, index, self.method)?;
        }
        self.seen
            .extend(changed.iter().map(|&(index, device)| (index, Seen::of(device, inventory))));
        for (index, _) in self.seen.extract_if(.., |it, _| !inventory.devices.contains_key(it)) {
            self.refusals.remove(&index);
            remove_links(pins, index)?;
            clsact::forget(pins, index)?;
        }
        if !changed.is_empty() {
            tracing::debug!("compared the hooks of {} devices", changed.len());
        }
        self.verdict()
    }

    fn attach(
        &mut self,
        devices: &[(IfIndex, &Device)],
        inventory: &Inventory,
        pins: &Pins,
        programs: &mut Programs,
    ) -> Result<()> {
        let mut attached = BTreeSet::new();
        for hook in HOOKS {
            for &(index, device) in devices {
                let program = match (Place::of(device, inventory), hook) {
                    (Some(Place::Edge(link)), _) => programs.for_device(hook, link)?,
                    (_, Hook::Ingress) => programs.get(Role::Gateway)?,
                    // A gateway veth may have been at the edge before its other end joined the bridge.
                    (_, Hook::Egress) => {
                        self.leave_edge(pins, index)?;
                        continue;
                    }
                };
                match self.attach_one(pins, index, hook, program) {
                    Ok(true) => _ = attached.insert(index),
                    Ok(false) => {}
                    Err(error) => self.note_refusal(index, device, error),
                }
            }
            if hook == Hook::Egress && !attached.is_empty() {
                kill_point::reached("attach-egress-done");
            }
        }
        // An earlier release may have left filters beside the links, where packets would meet both.
        for &(index, device) in devices.iter().filter(|(index, _)| attached.contains(index)) {
            if self.method.is_some()
                && !self.refusals.contains_key(&index)
                && let Err(error) = clsact::detach(pins, index)
            {
                self.note_refusal(index, device, error);
            }
        }
        Ok(())
    }

    fn leave_edge(&self, pins: &Pins, device: IfIndex) -> io::Result<()> {
        let was_edge =
            self.seen.get(&device).is_some_and(|it| matches!(it.place, Some(Place::Edge(_))));
        if was_edge { detach(pins, device, self.method) } else { Ok(()) }
    }

    /// Returns whether the hook changed.
    fn attach_one(
        &self,
        pins: &Pins,
        device: IfIndex,
        hook: Hook,
        program: &Loaded,
    ) -> io::Result<bool> {
        let Some(method) = self.method else { return clsact::attach(pins, device, hook, program) };
        let target = (Target::Device(device.index), device.index.into());
        method.attach((pins, &link_name(device, hook)), program, target, tcx(hook))
    }

    fn note_refusal(&mut self, index: IfIndex, device: &Device, error: io::Error) {
        if error.raw_os_error() != Some(libc::ENODEV) {
            self.refusals.insert(index, format!("{:?} ({error})", device.name));
        }
    }

    fn verdict(&self) -> Result<()> {
        let Some(first) = self.refusals.values().next() else { return Ok(()) };
        ensure!(
            self.refusals.len() < self.seen.values().filter(|it| it.place.is_some()).count(),
            "cannot attach to any device, such as {first}; the kernel needs CONFIG_NET_CLS_BPF and \
             CONFIG_NET_SCH_INGRESS"
        );
        Err(UnservedDevices(self.refusals.values().cloned().collect()).into())
    }
}

pub(super) fn detach(pins: &Pins, device: IfIndex, method: Option<Method>) -> io::Result<()> {
    if let Some(method) = method {
        for hook in HOOKS.into_iter().rev() {
            method.detach(
                (pins, &link_name(device, hook)),
                Target::Device(device.index),
                tcx(hook),
            )?;
        }
    }
    clsact::detach(pins, device)
}

fn remove_links(pins: &Pins, device: IfIndex) -> io::Result<()> {
    HOOKS.into_iter().try_for_each(|hook| link::remove(pins, &link_name(device, hook)))
}
