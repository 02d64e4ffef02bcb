//! Where a packet goes next.

use core::ptr;

use aya_ebpf::{
    bindings::{BPF_F_INGRESS, bpf_tunnel_key},
    helpers::generated as helpers,
};
use proxy_common::base::symbol::Symbol;
use proxy_common::{
    base::{
        drop::DropReason,
        net::{IfIndex, Peer, Port, Protocol},
    },
    flow::FlowKey,
};

use super::{Skb, Verdict, written};
use crate::kernel::{
    memory::Address,
    socket::{CURRENT_NETNS, read_found, with_tuple},
    symbol::constant,
};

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

    /// The `SO_PRIORITY` of the node's TCP listener at this address, if there is one that root
    /// owns. Where the owner cannot be read, any counts.
    pub fn listener_priority(self, at: &Peer) -> Option<u32> {
        // SAFETY: `tuple` has `len` bytes.
        let lookup = |tuple, len| unsafe {
            helpers::bpf_sk_lookup_tcp(self.0.cast(), tuple, len, CURRENT_NETNS, 0)
        };
        read_found(&Peer::new(at.addr, Port::new(0)), at, lookup, |listener| {
            // SAFETY: that helper finds only full sockets, and holds them.
            let priority = unsafe { (&raw const (*listener).priority).read_volatile() };
            let is_readable = constant(Symbol::ReadsSockets) != 0;
            let is_unprivileged =
                is_readable && Address::of(listener).get(Symbol::SocketOwner).0 as u32 != 0;
            (!is_unprivileged).then_some(priority)
        })?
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

    /// Makes a copy of the packet arrive on its device again, once this program has ended.
    pub fn repeat_arrival(self) -> Result<(), DropReason> {
        let (device, flags) = (self.device().index, BPF_F_INGRESS.into());
        // SAFETY: the helper takes no pointer but the context.
        written(unsafe { helpers::bpf_clone_redirect(self.0, device, flags) })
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
