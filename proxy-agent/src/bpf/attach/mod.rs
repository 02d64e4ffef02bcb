//! Attaches the programs, replacing an earlier agent's atomically.
//!
//! Each hook is compared with what should be on it. So the same code
//! attaches, adopts, upgrades and repairs.

mod cgroup;
mod clsact;
mod devices;
pub mod drivers;
mod listing;
mod unlinked;

use std::{io, os::fd::AsFd};

pub use cgroup::Sockets;
pub use devices::{Devices, UnservedDevices};
pub use listing::{Attachment, Mechanism, list, on_loopback};

use super::{
    map::Folder,
    pins::Pins,
    programs::Loaded,
    sys::{self, AttachType, Target},
};
use crate::host::Inventory;

/// Makes the link pinned as `name` attach `program` to `target`, whose id is `target_id`. Returns
/// whether that changed anything.
fn ensure_link(
    pins: &Pins,
    name: &str,
    program: &Loaded,
    (target, target_id): (Target, u64),
    hook: AttachType,
) -> io::Result<bool> {
    if let Ok(link) = sys::open_pin(&pins.path(Folder::Links, name)) {
        let info = sys::link_info(link.as_fd())?;
        if info.target == target_id {
            let is_outdated = info.program_id != program.id;
            if is_outdated {
                sys::update_link(link.as_fd(), program.fd())?;
            }
            return Ok(is_outdated);
        }
    }
    // Pinned under its own name at once: a link left under another would stay attached.
    let link = sys::create_link(program.fd(), target, hook)?;
    remove_link(pins, name)?;
    sys::pin(link.as_fd(), &pins.path(Folder::Links, name))?;
    Ok(true)
}

fn remove_link(pins: &Pins, name: &str) -> io::Result<()> {
    if let Ok(link) = sys::open_pin(&pins.path(Folder::Links, name)) {
        sys::detach_link(link.as_fd())?;
    }
    pins.remove(Folder::Links, name)
}

/// Detaches every program that any agent attached.
pub fn detach_all(pins: &Pins, inventory: &Inventory) -> io::Result<()> {
    pins.names(Folder::Links)?.iter().try_for_each(|name| remove_link(pins, name))?;
    if let Some(cgroup) = cgroup::anchored(pins)? {
        // Those that make a translation go before those that hide it.
        let mut hooks = cgroup::hooks().rev();
        hooks.try_for_each(|(.., hook)| unlinked::remove(Target::Cgroup(cgroup.as_fd()), hook))?;
    }
    // The loopback device comes last, so that a cleanup that fails can find the rest again.
    let is_anchored = pins.is_anchored();
    inventory.devices.keys().rev().try_for_each(|&it| devices::detach(pins, it, is_anchored))
}
