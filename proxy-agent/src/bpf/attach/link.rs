//! Attaches by a pinned link.

use std::{io, os::fd::AsFd};

use crate::bpf::{
    map::Folder,
    pins::Pins,
    programs::Loaded,
    sys::{self, AttachType, Target},
};

/// Makes the link pinned as `name` attach `program` to `target`, whose id is `target_id`. Returns
/// whether anything changed.
pub fn ensure(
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
    // The link gets its final name at once: after a crash, one under a temporary name would stay
    // attached.
    let link = sys::create_link(program.fd(), target, hook)?;
    remove(pins, name)?;
    sys::pin(link.as_fd(), &pins.path(Folder::Links, name))?;
    Ok(true)
}

pub fn remove(pins: &Pins, name: &str) -> io::Result<()> {
    if let Ok(link) = sys::open_pin(&pins.path(Folder::Links, name)) {
        sys::detach_link(link.as_fd())?;
    }
    pins.remove(Folder::Links, name)
}
