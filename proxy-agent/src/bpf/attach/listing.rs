//! What is attached at this moment.

use std::{
    io,
    os::{fd::AsFd, unix::fs::MetadataExt},
};

use proxy_common::{base::net::IfIndex, flow::Hook, node::LOOPBACK};

use super::{cgroup, clsact, devices, drivers, unlinked};
use crate::{
    bpf::{
        map::Folder,
        pins::Pins,
        sys::{self, LinkInfo, Program, Target},
    },
    host::Inventory,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mechanism {
    Cgroup,
    Tcx,
    Clsact,
    Xdp,
}

#[derive(Clone, Debug)]
pub struct Attachment {
    /// A device's name or a cgroup's id.
    pub target: String,
    pub hook: &'static str,
    /// The program's name and id. `None` on a device that should have one and does not.
    pub program: Option<(Mechanism, String, u32)>,
}

pub fn list(pins: &Pins, inventory: &Inventory) -> io::Result<Vec<Attachment>> {
    // A program may be replaced between reading its id and asking for its name.
    let named = |(mechanism, id)| {
        (mechanism, Program::with_id(id).map(|program| program.name).unwrap_or_default(), id)
    };
    let (mut attachments, anchored) = (Vec::new(), cgroup::anchored(pins)?);
    for (_, name, hook) in cgroup::hooks() {
        let found = match &anchored {
            Some(cgroup) => {
                let (target, id) = (Target::Cgroup(cgroup.as_fd()), cgroup.metadata()?.ino());
                unlinked::ours(target, hook)?.map(|it| LinkInfo { program_id: it.id, target: id })
            }
            None => live_link(pins, name)?,
        };
        attachments.extend(found.map(|link| Attachment {
            target: link.target.to_string(),
            hook: name.trim_start_matches("kep_"),
            program: Some(named((Mechanism::Cgroup, link.program_id))),
        }));
    }
    for (&index, device) in inventory.devices.iter().filter(|(_, it)| inventory.is_edge(it)) {
        for (hook, name) in [(Hook::Ingress, "ingress"), (Hook::Egress, "egress")] {
            let (target, program) = (device.name.clone(), on_device(index, hook)?.map(named));
            attachments.push(Attachment { target, hook: name, program });
        }
        attachments.extend(drivers::ours(index)?.map(|program| Attachment {
            target: device.name.clone(),
            hook: "driver",
            program: Some((Mechanism::Xdp, program.name, program.id)),
        }));
    }
    Ok(attachments)
}

/// Finds any agent's programs on the loopback device, which every node has.
pub fn on_loopback() -> io::Result<Vec<Program>> {
    let found = [Hook::Egress, Hook::Ingress].map(|hook| on_device(LOOPBACK, hook).transpose());
    found.into_iter().flatten().map(|found| Program::with_id(found?.1)).collect()
}

fn on_device(device: IfIndex, hook: Hook) -> io::Result<Option<(Mechanism, u32)>> {
    Ok(match unlinked::ours(Target::Device(device.index), devices::tcx(hook))? {
        Some(program) => Some((Mechanism::Tcx, program.id)),
        None => clsact::program(device, hook)?.map(|id| (Mechanism::Clsact, id)),
    })
}

fn live_link(pins: &Pins, name: &str) -> io::Result<Option<LinkInfo>> {
    match sys::open_pin(&pins.path(Folder::Links, name)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        link => Ok(Some(sys::link_info(link?.as_fd())?).filter(|info| info.target != 0)),
    }
}
