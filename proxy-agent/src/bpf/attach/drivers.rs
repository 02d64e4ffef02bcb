//! The XDP program, in devices' drivers. It is replaced in place, since many drivers reset their
//! link when the first program comes or the last goes.

use std::{
    collections::BTreeSet,
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd},
};

use bytemuck::bytes_of;
use libc::{IFLA_XDP, NETLINK_ROUTE};
use proxy_common::base::net::IfIndex;

use super::{link, method::Method};
use crate::{
    bpf::{
        map::Folder,
        pins::Pins,
        programs::Loaded,
        sys::{AttachType, Program, Target},
    },
    host::{
        Inventory,
        netlink::{self, Attributes, attribute, nested},
    },
};

const LINK_PREFIX: &str = "xdp-";

// The attributes and flags of the kernel's `if_link.h`.
const FD: u16 = 1;
const FLAGS: u16 = 3;
const DRIVER_PROGRAM_ID: u16 = 5;
const EXPECTED_FD: u16 = 8;
const DRIVER_MODE_AND_REPLACE: u32 = 1 << 2 | 1 << 4;

fn link_name(device: IfIndex) -> String {
    format!("{LINK_PREFIX}{}", device.index)
}

/// Returns whether the device's program changed.
pub fn attach(pins: &Pins, device: IfIndex, program: &Loaded) -> io::Result<bool> {
    if Method::of(pins) == Method::Link {
        let target = (Target::Device(device.index), device.index.into());
        return link::ensure(pins, &link_name(device), program, target, AttachType::BPF_XDP);
    }
    let old = ours(device)?;
    let is_outdated = old.as_ref().is_none_or(|old| old.id != program.id);
    if is_outdated {
        replace(device, old.as_ref(), Some(program.fd()))?;
    }
    Ok(is_outdated)
}

pub fn detach_others(
    pins: &Pins,
    inventory: &Inventory,
    kept: &BTreeSet<IfIndex>,
) -> io::Result<()> {
    let kept_links = BTreeSet::from_iter(kept.iter().copied().map(link_name));
    for name in pins.names(Folder::Links)? {
        if name.starts_with(LINK_PREFIX) && !kept_links.contains(&name) {
            link::remove(pins, &name)?;
        }
    }
    let others = inventory.devices.keys().filter(|it| !kept.contains(it));
    for &device in others.filter(|_| Method::of(pins) == Method::Unlinked) {
        ours(device)?.map(|old| replace(device, Some(&old), None)).transpose()?;
    }
    Ok(())
}

/// Any agent's program in a device's driver.
pub(super) fn ours(device: IfIndex) -> io::Result<Option<Program>> {
    let body = match netlink::get(NETLINK_ROUTE, libc::RTM_GETLINK, bytes_of(&header(device))) {
        Err(error) if error.raw_os_error() == Some(libc::ENODEV) => return Ok(None),
        body => body?,
    };
    let id = netlink::split::<Header>(&body)
        .and_then(|(_, rest)| Attributes(rest).nested(IFLA_XDP).get(DRIVER_PROGRAM_ID));
    // Another process's program may have been unloaded since.
    let program = id.and_then(|id| Program::with_id(id).ok());
    Ok(program.filter(|it| it.is_ours()))
}

/// Without a link. It fails unless the device has `old`.
fn replace(device: IfIndex, old: Option<&Program>, new: Option<BorrowedFd>) -> io::Result<()> {
    let number = |kind, fd: Option<BorrowedFd>| {
        attribute(kind, bytes_of(&fd.map_or(-1, |fd| fd.as_raw_fd())))
    };
    let options = [
        number(FD, new),
        number(EXPECTED_FD, old.map(|it| it.fd.as_fd())),
        attribute(FLAGS, bytes_of(&DRIVER_MODE_AND_REPLACE)),
    ];
    let body = [bytes_of(&header(device)), &nested(IFLA_XDP, &options)].concat();
    netlink::request(NETLINK_ROUTE, libc::RTM_SETLINK, 0, &body)
}

/// `struct ifinfomsg`, whose second word is the device.
type Header = [u32; 4];

fn header(device: IfIndex) -> Header {
    [0, device.index, 0, 0]
}
