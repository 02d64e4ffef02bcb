//! Where a packet goes next.

use core::ptr;

use aya_ebpf::{
    bindings::{BPF_F_INGRESS, bpf_tunnel_key},
    helpers::generated as helpers,
};
use proxy_common::{
    event::DropReason,
    flow::FlowKey,
    net::{Addr, Family, IfIndex, Protocol},
    node::Mac,
};

use super::{Skb, Verdict, written};
use crate::kernel::socket::{CURRENT_NETNS, with_tuple};

impl Skb {
    /// Makes the stack route the packet again when it next receives it. No helper does just that,
    /// but setting tunnel metadata takes the route's place, and routing discards it.
    #[inline(never)]
    pub fn forget_route(self) -> Result<(), DropReason> {
        let mut key = [0u32; size_of::<bpf_tunnel_key>() / 4];
        let (len, key) = (size_of_val(&key) as u32, key.as_mut_ptr().cast());
        // SAFETY: the helper reads `len` bytes at `key`.
        written(unsafe { helpers::bpf_skb_set_tunnel_key(self.0, key, len, 0) })
    }

    /// Whether a socket of the node would take a packet with this key.
    #[inline(never)]
    pub fn has_socket_for(self, key: &FlowKey) -> bool {
        with_tuple(&key.source(), &key.destination(), |tuple, len| {
            let ctx = self.0.cast();
            // SAFETY: `tuple` has `len` bytes.
            unsafe {
                match key.protocol {
                    Protocol::Tcp => helpers::bpf_skc_lookup_tcp(ctx, tuple, len, CURRENT_NETNS, 0),
                    Protocol::Udp => helpers::bpf_sk_lookup_udp(ctx, tuple, len, CURRENT_NETNS, 0),
                    Protocol::Sctp => ptr::null_mut(),
                }
            }
        })
    }

    /// Asks the routing table where a packet with this key and size, come by `from`, would go.
    #[inline(never)]
    pub fn route(self, query: &mut RouteQuery, key: &FlowKey, from: IfIndex, size: u16) -> Routing {
        let family = key.dst.family();
        let words = |addr: Addr| match family {
            Family::V4 => [addr.words()[3], 0, 0, 0],
            Family::V6 => addr.words(),
        };
        *query = RouteQuery {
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
        let (params, len) = (ptr::from_mut(query).cast(), size_of::<RouteQuery>() as i32);
        // SAFETY: `RouteQuery` has the layout of `struct bpf_fib_lookup`.
        match unsafe { helpers::bpf_fib_lookup(self.0.cast(), params, len, 0) } {
            0 => Routing::Resolved,
            5 => Routing::ForwardingOff,
            7 => Routing::NeighbourUnknown,
            _ => Routing::Other,
        }
    }

    #[inline(always)]
    pub fn send_out_of(self, device: IfIndex) -> Verdict {
        // SAFETY: the helper takes no pointers.
        redirected(unsafe { helpers::bpf_redirect(device.index, 0) })
    }

    /// Makes the packet arrive on `device`.
    #[inline(always)]
    pub fn receive_on(self, device: IfIndex) -> Verdict {
        // SAFETY: the helper takes no pointers.
        redirected(unsafe { helpers::bpf_redirect(device.index, BPF_F_INGRESS.into()) })
    }

    /// Makes the packet arrive on the other end of a veth, without a queue. For ingress only.
    #[inline(always)]
    pub fn receive_on_peer_of(self, device: IfIndex) -> Verdict {
        // SAFETY: the helper takes no pointers.
        redirected(unsafe { helpers::bpf_redirect_peer(device.index, 0) })
    }

    /// Sends an Ethernet frame's packet along a route. The kernel resolves the neighbour.
    #[inline(always)]
    pub fn send_to_next_hop(self, route: &RouteQuery) -> Verdict {
        let [a, b, c, d] = route.dst;
        let mut hop = [route.family.into(), a, b, c, d];
        let (hop, len) = (hop.as_mut_ptr().cast(), size_of_val(&hop) as i32);
        // SAFETY: `hop` has the layout of `struct bpf_redir_neigh`.
        redirected(unsafe { helpers::bpf_redirect_neigh(route.device.index, hop, len, 0) })
    }

    /// As [`Self::send_to_next_hop`], but the kernel also finds the next hop on `device`.
    #[inline(always)]
    pub fn route_out_of(self, device: IfIndex) -> Verdict {
        // SAFETY: the helper takes a null pointer for "no next hop".
        redirected(unsafe { helpers::bpf_redirect_neigh(device.index, ptr::null_mut(), 0, 0) })
    }
}

#[inline(always)]
fn redirected(result: i64) -> Verdict {
    if result == Verdict::Redirect as i64 { Verdict::Redirect } else { Verdict::Drop }
}

const AF_INET: u8 = 2;
const AF_INET6: u8 = 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Routing {
    /// The query holds the device, the next hop and the link addresses.
    Resolved,
    /// The query holds the device and the next hop.
    NeighbourUnknown,
    ForwardingOff,
    /// Local, unreachable, too big or encapsulated: a case for the stack.
    Other,
}

impl Routing {
    #[inline(always)]
    pub fn found_next_hop(self) -> bool {
        self == Self::Resolved || self == Self::NeighbourUnknown
    }
}

/// `struct bpf_fib_lookup`: the question, and after [`Skb::route`] the answer.
#[repr(C, align(8))]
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

const _: () = assert!(size_of::<RouteQuery>() == 64);
