//! Attaches the programs, replacing an earlier agent's atomically.
//!
//! Each hook is compared with what should be on it, so the same code attaches, adopts, upgrades and
//! repairs.

mod cgroup;
mod clsact;
mod devices;
pub mod drivers;
mod link;
mod listing;
mod method;
mod unlinked;

use std::{collections::BTreeSet, io, os::fd::AsFd};

pub use cgroup::Sockets;
pub use devices::{Devices, UnservedDevices};
pub use listing::{Attachment, Mechanism, list, on_loopback};

use super::{map::Folder, pins::Pins, sys::Target};
use crate::host::Inventory;

/// Detaches every program that any agent attached.
pub fn detach_all(pins: &Pins, inventory: &Inventory) -> io::Result<()> {
    pins.names(Folder::Links)?.iter().try_for_each(|name| link::remove(pins, name))?;
    drivers::detach_others(pins, inventory, &BTreeSet::new())?;
    if let Some(cgroup) = cgroup::anchored(pins)? {
        // The programs that translate a socket go before those that hide the backend from it.
        let mut hooks = cgroup::hooks().rev();
        hooks.try_for_each(|(.., hook)| unlinked::remove(Target::Cgroup(cgroup.as_fd()), hook))?;
    }
    // The loopback device comes last, so that a cleanup that fails can find the rest again.
    let method = Some(method::Method::of(pins));
    inventory.devices.keys().rev().try_for_each(|&it| devices::detach(pins, it, method))
}
