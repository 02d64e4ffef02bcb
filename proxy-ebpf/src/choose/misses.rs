//! A negative cache: the destinations at which there was no frontend.
//!
//! Any packet could open a flow. Without this, each packet of a stream that is not for a Service
//! would cost the same lookups again.

use proxy_common::{
    base::{
        hash::mix,
        net::{Addr, Port, Protocol},
    },
    choose::Target,
    node::{Epoch, nat::Engine},
};

use crate::kernel::Kernel;

const SLOTS: usize = 256;

#[repr(C)]
pub struct Misses([Miss; SLOTS]);

#[repr(C)]
struct Miss {
    addr: Addr,
    /// The port, the protocol and the epoch, so that any change to the maps voids the miss.
    rest: u64,
}

impl Misses {
    /// As [`Target::find`]. Returns whether there is a frontend.
    pub fn find(
        &mut self,
        target: &mut Target,
        (addr, port): (&Addr, Port),
        protocol: Protocol,
        (epoch, engine): (Epoch, Engine),
    ) -> bool {
        let service = u64::from(port.number) << 8 | protocol as u64;
        let rest = u64::from(epoch.number) << 32 | service;
        let miss = &mut self.0[mix(addr.fold() ^ service) as usize % SLOTS];
        if miss.rest == rest && miss.addr == *addr {
            return false;
        }
        let found = target.find(Kernel, addr, port, protocol, engine).is_ok();
        if !found {
            *miss = Miss { addr: *addr, rest };
        }
        found
    }
}
