//! The XDP program, in devices' drivers. Its links may end with the agent's container, since the
//! TC programs carry the same flows.

use std::{collections::BTreeSet, io};

use proxy_common::base::net::IfIndex;

use super::link;
use crate::bpf::{
    map::Folder,
    pins::Pins,
    programs::Loaded,
    sys::{AttachType, Target},
};

const LINK_PREFIX: &str = "xdp-";

pub(super) fn link_name(device: IfIndex) -> String {
    format!("{LINK_PREFIX}{}", device.index)
}

/// Returns whether the device's program changed.
pub fn attach(pins: &Pins, device: IfIndex, program: &Loaded) -> io::Result<bool> {
    let target = (Target::Device(device.index), device.index.into());
    link::ensure(pins, &link_name(device), program, target, AttachType::BPF_XDP)
}

pub fn detach_others(pins: &Pins, kept: impl Iterator<Item = IfIndex>) -> io::Result<()> {
    let (kept, names) = (BTreeSet::from_iter(kept.map(link_name)), pins.names(Folder::Links)?);
    let mut others =
        names.iter().filter(|name| name.starts_with(LINK_PREFIX) && !kept.contains(*name));
    others.try_for_each(|name| link::remove(pins, name))
}
