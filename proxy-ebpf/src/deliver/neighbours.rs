//! Keeps the kernel checking the neighbours that packets past the stack go to.
//!
//! It probes a stale neighbour only when it sends to it. So for each next hop, one packet a second
//! leaves through the kernel's neighbour table.

use proxy_common::base::{
    hash::mix,
    net::Addr,
    platform::{Platform, Shared},
};

use crate::{
    kernel::{Kernel, Lookup},
    maps::NEXT_HOPS,
};

const SLOTS: u32 = 1024;

/// Whether this packet is the one. XDP gets one too, which it must leave to TC.
#[inline(never)]
pub fn is_due(next_hop: &Addr, is_in_driver: bool) -> bool {
    let now = Kernel.now().seconds;
    // Two next hops that share a slot have different ones in the next second.
    let slot = mix(next_hop.fold() ^ u64::from(now)) as u32 % SLOTS;
    let turn = now << 1 | u32::from(!is_in_driver);
    let last = NEXT_HOPS.find(&slot).filter(|last| last.read(|last| *last < turn));
    last.map(|last| last.write(|last| *last = turn)).is_some()
}
