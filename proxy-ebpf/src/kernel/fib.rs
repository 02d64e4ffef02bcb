//! The kernel's routing table.

use core::{ffi::c_void, ptr};

use aya_ebpf::helpers::generated as helpers;
use proxy_common::{
    base::net::{Addr, Family, IfIndex},
    flow::FlowKey,
    node::Mac,
};

const AF_INET: u8 = 2;
const AF_INET6: u8 = 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Routing {
    /// The query holds the device, the next hop and the link addresses.
    Resolved,
    /// The query holds the device and the next hop.
    NeighbourUnknown,
    ForwardingOff,
    /// The query holds the MTU.
    TooBig,
    /// Local, unreachable or encapsulated: a case for the stack.
    Other,
}

impl Routing {
    pub fn found_next_hop(self) -> bool {
        self == Self::Resolved || self == Self::NeighbourUnknown
    }
}

/// `struct bpf_fib_lookup`: the question, and then the answer.
#[repr(C, align(8))]
#[derive(Default)]
pub struct RouteQuery {
    family: u8,
    protocol: u8,
    ports: [u16; 2],
    size: u16,
    pub device: IfIndex,
    tos: u32,
    src: [u32; 4],
    dst: [u32; 4],
    _vlan: u32,
    pub src_mac: Mac,
    pub dst_mac: Mac,
}

impl RouteQuery {
    /// # Safety
    /// `context` must be that of a TC or an XDP hook.
    pub(super) unsafe fn ask(
        &mut self,
        context: *mut c_void,
        key: &FlowKey,
        from: IfIndex,
        size: u16,
    ) -> Routing {
        let family = key.dst.family();
        let words = |addr: Addr| match family {
            Family::V4 => [addr.words()[3], 0, 0, 0],
            Family::V6 => addr.words(),
        };
        *self = Self {
            family: if family == Family::V4 { AF_INET } else { AF_INET6 },
            protocol: key.protocol as u8,
            ports: [key.src_port, key.dst_port].map(|port| port.number.to_be()),
            size,
            device: from,
            tos: 0,
            src: words(key.src),
            dst: words(key.dst),
            _vlan: 0,
            src_mac: Mac::default(),
            dst_mac: Mac::default(),
        };
        let (params, len) = (ptr::from_mut(self).cast(), size_of::<Self>() as i32);
        // SAFETY: `RouteQuery` has the layout of `struct bpf_fib_lookup`.
        match unsafe { helpers::bpf_fib_lookup(context, params, len, 0) } {
            0 => Routing::Resolved,
            5 => Routing::ForwardingOff,
            7 => Routing::NeighbourUnknown,
            8 => Routing::TooBig,
            _ => Routing::Other,
        }
    }

    pub fn mtu(&self) -> u32 {
        self.size.into()
    }

    pub fn next_hop(&self) -> Addr {
        if self.family == AF_INET {
            Addr::from_v4_word(self.dst[0])
        } else {
            Addr::from_words(self.dst)
        }
    }
}

const _: () = assert!(size_of::<RouteQuery>() == 64);
