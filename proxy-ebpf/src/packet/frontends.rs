//! Looks for frontends, and remembers where there was none.
//!
//! Any datagram could open a flow. Without this, each of a stream that is not for a Service would
//! cost the same lookups again.

use proxy_common::{
    hash::mix,
    net::{Addr, Port, Protocol},
    node::Settings,
};

use super::Work;

const PLACES: usize = 256;

#[repr(C)]
pub struct Misses([Miss; PLACES]);

#[repr(C)]
struct Miss {
    addr: Addr,
    /// The port, the protocol and the epoch, so that any change to the maps voids the miss.
    rest: u64,
}

#[derive(Clone, Copy)]
pub enum End {
    Source,
    Destination,
}

/// Whether one end of the packet is a frontend, which `work.selection` then holds.
#[inline(always)]
pub fn find(work: &mut Work, end: End, settings: &Settings) -> bool {
    let key = &work.packet.key;
    let (addr, port) = match end {
        End::Source => (&key.src, key.src_port),
        End::Destination => (&key.dst, key.dst_port),
    };
    let service = service_word(port, key.protocol);
    let rest = u64::from(settings.epoch.number) << 32 | service;
    let miss = &mut work.misses.0[mix(addr.fold() ^ service) as usize % PLACES];
    if miss.rest == rest && miss.addr == *addr {
        return false;
    }
    let found = work.selection.find(addr, port, key.protocol);
    if !found {
        *miss = Miss { addr: *addr, rest };
    }
    found
}

#[inline(always)]
fn service_word(port: Port, protocol: Protocol) -> u64 {
    u64::from(port.number) << 8 | protocol as u64
}
