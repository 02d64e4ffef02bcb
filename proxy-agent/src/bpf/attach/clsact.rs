//! Attaches as a filter of the `clsact` queueing discipline, on kernels without TCX.

use std::{io, os::fd::AsRawFd};

use bytemuck::{Pod, Zeroable, bytes_of};
use libc::{NETLINK_ROUTE, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE, TCA_KIND, TCA_OPTIONS};
use proxy_common::{base::net::IfIndex, flow::Hook};

use crate::{
    bpf::{map::Folder, pins::Pins, programs::Loaded},
    host::{
        FILTER_HANDLE as HANDLE, Inventory,
        netlink::{self, Attributes, attribute},
    },
};

/// `struct tcmsg`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Header {
    family: u32,
    device: u32,
    handle: u32,
    parent: u32,
    info: u32,
}

const NOTE_PREFIX: &str = "clsact-";

fn qdisc(device: IfIndex) -> Header {
    Header { family: 0, device: device.index, handle: 0xffff_0000, parent: 0xffff_fff1, info: 0 }
}

/// Our filter: at the first priority, for all protocols.
fn filter(device: IfIndex, hook: Hook) -> Header {
    let parent = if hook == Hook::Ingress { 0xffff_fff2 } else { 0xffff_fff3 };
    let info = 1 << 16 | u32::from((libc::ETH_P_ALL as u16).to_be());
    Header { family: 0, device: device.index, handle: HANDLE, parent, info }
}

fn request(kind: u16, flags: i32, header: Header, what: &[u8], options: &[u8]) -> io::Result<()> {
    let body = [bytes_of(&header), &attribute(TCA_KIND, what), options].concat();
    netlink::request(NETLINK_ROUTE, kind, flags, &body)
}

fn note(device: IfIndex) -> String {
    format!("{NOTE_PREFIX}{}", device.index)
}

/// Puts our filter first on the hook. Returns whether anything changed.
pub fn attach(pins: &Pins, device: IfIndex, hook: Hook, program: &Loaded) -> io::Result<bool> {
    const TCA_BPF_FD: u16 = 6;
    const TCA_BPF_NAME: u16 = 7;
    const TCA_BPF_FLAGS: u16 = 8;
    const DIRECT_ACTION: u32 = 1;
    let filters = filters(device, hook)?;
    match filters.iter().position(|&(handle, _)| handle == HANDLE) {
        Some(0) if filters[0].1 == Some(program.id) => return Ok(false),
        // The latest filter of a priority runs first, and it may end the chain.
        Some(1..) => {
            tracing::info!(
                "another TC filter came before ours on device {}; moving ours first",
                device.index
            );
            request(libc::RTM_DELTFILTER, 0, filter(device, hook), b"bpf\0", &[])?;
        }
        _ => {}
    }
    add_qdisc(pins, device)?;
    let options = [
        attribute(TCA_BPF_FD, bytes_of(&program.fd().as_raw_fd())),
        attribute(TCA_BPF_NAME, format!("{}\0", program.name).as_bytes()),
        attribute(TCA_BPF_FLAGS, bytes_of(&DIRECT_ACTION)),
    ];
    let options = attribute(TCA_OPTIONS, &options.concat());
    request(
        libc::RTM_NEWTFILTER,
        NLM_F_CREATE | NLM_F_REPLACE,
        filter(device, hook),
        b"bpf\0",
        &options,
    )?;
    Ok(true)
}

fn add_qdisc(pins: &Pins, device: IfIndex) -> io::Result<()> {
    let add = |flags| request(libc::RTM_NEWQDISC, flags, qdisc(device), b"clsact\0", &[]);
    match add(NLM_F_CREATE | NLM_F_EXCL) {
        Ok(()) => pins.note_undo(&note(device), "added"),
        // An empty change of the existing qdisc fails if that qdisc is not `clsact`.
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => add(0).map_err(|_| {
            io::Error::other(
                "its `ingress` qdisc has no egress hook; use `clsact`, or Linux 6.6 or later",
            )
        }),
        Err(error) => Err(error),
    }
}

/// The handle and BPF program of each filter at a hook, in the order in which they run.
fn filters(device: IfIndex, hook: Hook) -> io::Result<Vec<(u32, Option<u32>)>> {
    const TCA_BPF_ID: u16 = 11;
    const TCA_CHAIN: u16 = 11;
    let is_in_first_chain =
        |rest: &[u8]| Attributes(rest).get::<u32>(TCA_CHAIN).is_none_or(|it| it == 0);
    let query = Header { handle: 0, info: 0, ..filter(device, hook) };
    let bodies = netlink::dump(NETLINK_ROUTE, libc::RTM_GETTFILTER, bytes_of(&query))?;
    let filters = bodies.iter().filter_map(|body| netlink::split::<Header>(body));
    // The dump has a heading without a handle for each priority.
    Ok(filters
        .filter(|(header, rest)| header.handle != 0 && is_in_first_chain(rest))
        .map(|(header, rest)| (header.handle, Attributes(rest).nested(TCA_OPTIONS).get(TCA_BPF_ID)))
        .collect())
}

/// The id of the program that our filter runs.
pub fn program(device: IfIndex, hook: Hook) -> io::Result<Option<u32>> {
    Ok(filters(device, hook)?.into_iter().find_map(|(handle, id)| id.filter(|_| handle == HANDLE)))
}

/// Removes our filters, and the qdisc if we added it and nobody else uses it.
pub fn detach(pins: &Pins, device: IfIndex) -> io::Result<()> {
    let mut in_use = false;
    for hook in [Hook::Ingress, Hook::Egress] {
        if filters(device, hook)?.iter().any(|&(handle, _)| handle == HANDLE) {
            request(libc::RTM_DELTFILTER, 0, filter(device, hook), b"bpf\0", &[])?;
        }
        in_use |= !filters(device, hook)?.is_empty();
    }
    if pins.undo_note(&note(device)).is_some() && !in_use {
        // The request fails only if someone has removed or replaced the qdisc already.
        let _ = request(libc::RTM_DELQDISC, 0, qdisc(device), b"clsact\0", &[]);
    }
    forget(pins, device)
}

pub fn forget(pins: &Pins, device: IfIndex) -> io::Result<()> {
    pins.forget_undo(&note(device))
}

pub fn forget_missing(pins: &Pins, inventory: &Inventory) -> io::Result<()> {
    for name in pins.names(Folder::Undo)? {
        let index = name.strip_prefix(NOTE_PREFIX).and_then(|index| index.parse().ok());
        if index.is_some_and(|index| !inventory.devices.contains_key(&IfIndex { index })) {
            pins.forget_undo(&name)?;
        }
    }
    Ok(())
}
