//! Where a packet goes next.

use core::ptr;

use aya_ebpf::{
    bindings::{BPF_F_INGRESS, bpf_tunnel_key},
    helpers::generated as helpers,
};
use proxy_common::{
    event::DropReason,
    flow::FlowKey,
    net::{Addr, Family, IfIndex, Peer, Port, Protocol},
    node::Mac,
};

use super::{Skb, Verdict, written};
use crate::kernel::socket::{CURRENT_NETNS, read_found, with_tuple};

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
    pub fn finds_socket(self, key: &FlowKey) -> bool {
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

    /// The `SO_PRIORITY` of the node's TCP listener at this address, if there is one.
    pub fn listener_priority(self, at: &Peer) -> Option<u32> {
        // SAFETY: `tuple` has `len` bytes.
        let lookup = |tuple, len| unsafe {
            helpers::bpf_sk_lookup_tcp(self.0.cast(), tuple, len, CURRENT_NETNS, 0)
        };
        read_found(&Peer::new(at.addr, Port::new(0)), at, lookup, |listener| {
            // SAFETY: that helper finds only full sockets, and holds them.
            unsafe { (&raw const (*listener).priority).read_volatile() }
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

    pub fn send_out_of(self, device: IfIndex) -> Result<Verdict, DropReason> {
        // SAFETY: the helper takes no pointers.
        redirected(unsafe { helpers::bpf_redirect(device.index, 0) })
    }

    /// Makes the packet arrive on `device`.
    pub fn receive_on(self, device: IfIndex) -> Result<Verdict, DropReason> {
        // SAFETY: the helper takes no pointers.
        redirected(unsafe { helpers::bpf_redirect(device.index, BPF_F_INGRESS.into()) })
    }

    /// Has the next device take a frame for its own, though this one did not.
    pub fn claim_for_device(self) -> Result<(), DropReason> {
        const PACKET_HOST: u32 = 0;
        if self.is_for_device() {
            return Ok(());
        }
        // SAFETY: the helper takes no pointers.
        written(unsafe { helpers::bpf_skb_change_type(self.0, PACKET_HOST) })
    }

    /// Makes the packet arrive on the other end of a veth, without a queue. For ingress only.
    pub fn receive_on_peer_of(self, device: IfIndex) -> Result<Verdict, DropReason> {
        // SAFETY: the helper takes no pointers.
        redirected(unsafe { helpers::bpf_redirect_peer(device.index, 0) })
    }

    /// Has the kernel route an Ethernet frame's packet out of `device`, and resolve the neighbour.
    /// The packet then carries that route, from which a tunnel takes its far end.
    pub fn route_out_of(self, device: IfIndex) -> Result<Verdict, DropReason> {
        // SAFETY: the helper takes a null pointer for "no next hop".
        redirected(unsafe { helpers::bpf_redirect_neigh(device.index, ptr::null_mut(), 0, 0) })
    }
}

fn redirected(result: i64) -> Result<Verdict, DropReason> {
    if result == Verdict::Redirect as i64 {
        Ok(Verdict::Redirect)
    } else {
        Err(DropReason::RewriteFailed)
    }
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

impl RouteQuery {
    pub fn next_hop(&self) -> Addr {
        if self.family == AF_INET {
            Addr::from_v4_word(self.dst[0])
        } else {
            Addr::from_words(self.dst)
        }
    }
}

const _: () = assert!(size_of::<RouteQuery>() == 64);
