//! What is attached at this moment.

use std::{io, os::fd::AsFd};

use proxy_common::flow::Hook;

use super::{cgroup, clsact, devices};
use crate::{
    dataplane::{
        pins::{Folder, Pins},
        sys::{self, LinkInfo},
    },
    host::Inventory,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mechanism {
    Cgroup,
    Tcx,
    Clsact,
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
    let named = |(mechanism, id)| (mechanism, sys::program_name(id).unwrap_or_default(), id);
    let mut attachments = Vec::new();
    for (_, name, _) in cgroup::hooks() {
        attachments.extend(live_link(pins, name)?.map(|link| Attachment {
            target: link.target.to_string(),
            hook: name.trim_start_matches("kep_"),
            program: Some(named((Mechanism::Cgroup, link.program_id))),
        }));
    }
    for (&index, device) in inventory.devices.iter().filter(|(_, it)| inventory.is_edge(it)) {
        for (hook, name) in [(Hook::Ingress, "ingress"), (Hook::Egress, "egress")] {
            let program = match live_link(pins, &devices::link_name(index, hook))? {
                Some(link) => Some((Mechanism::Tcx, link.program_id)),
                None => clsact::program(index, hook)?.map(|id| (Mechanism::Clsact, id)),
            };
            let target = device.name.clone();
            attachments.push(Attachment { target, hook: name, program: program.map(named) });
        }
    }
    Ok(attachments)
}

fn live_link(pins: &Pins, name: &str) -> io::Result<Option<LinkInfo>> {
    match sys::open_pin(&pins.path(Folder::Links, name)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        link => Ok(Some(sys::link_info(link?.as_fd())?).filter(|info| info.target != 0)),
    }
}
