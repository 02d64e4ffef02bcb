//! A packet at a TC hook. Every access to its bytes is checked here.

use core::{mem::MaybeUninit, ptr};

use aya_ebpf::{
    bindings::{
        __sk_buff, BPF_F_INGRESS, BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR, BPF_F_RECOMPUTE_CSUM,
        bpf_adj_room_mode::BPF_ADJ_ROOM_MAC, bpf_tunnel_key,
    },
    helpers::generated as helpers,
    programs::TcContext,
};
use bytemuck::{CheckedBitPattern, NoUninit, Pod};
use proxy_common::{
    checksum::Sum,
    event::DropReason,
    flow::FlowKey,
    net::{Addr, Family, IfIndex, Protocol},
    node::Mac,
};

use super::socket::{CURRENT_NETNS, with_tuple};

#[repr(i32)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// On to the next TC program, and then the stack.
    Pass = -1,
    Drop = 2,
    Redirect = 7,
}

/// Which checksum field a change concerns.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Checksum {
    Plain,
    /// UDP's, in which zero means none.
    Optional,
}

#[derive(Clone, Copy)]
pub struct Skb(*mut __sk_buff);

/// Reads a field of the context. Volatile, because the verifier refuses the pointer arithmetic
/// that the compiler would otherwise share between fields.
macro_rules! field {
    ($skb:expr, $field:ident) => {
        // SAFETY: the context is valid while the program runs.
        unsafe { (&raw const (*$skb.0).$field).read_volatile() }
    };
}

/// A bit of `tc_index`, which nothing uses outside the queueing layer.
const TRANSLATED: u32 = 1 << 15;

#[inline(always)]
fn written(result: i64) -> Result<(), DropReason> {
    if result == 0 { Ok(()) } else { Err(DropReason::RewriteFailed) }
}

impl Skb {
    #[inline(always)]
    pub fn new(ctx: &TcContext) -> Self {
        Self(ctx.skb.skb)
    }

    #[inline(always)]
    pub fn len(self) -> u32 {
        field!(self, len)
    }

    #[inline(always)]
    pub fn ether_type(self) -> u16 {
        u16::from_be(field!(self, protocol) as u16)
    }

    #[inline(always)]
    pub fn device(self) -> IfIndex {
        IfIndex { index: field!(self, ifindex) }
    }

    /// Whether the node sent the packet, and is not forwarding it.
    #[inline(always)]
    pub fn is_from_node(self) -> bool {
        field!(self, ingress_ifindex) == 0
    }

    /// Whether the frame is addressed to this very device.
    #[inline(always)]
    pub fn is_for_device(self) -> bool {
        field!(self, pkt_type) == 0
    }

    /// A tag with VLAN zero only carries a priority.
    #[inline(always)]
    pub fn is_in_vlan(self) -> bool {
        field!(self, vlan_present) != 0 && field!(self, vlan_tci) & 0xfff != 0
    }

    /// The payload size of each segment, if this is an offloaded aggregate.
    #[inline(always)]
    pub fn segment_size(self) -> Option<u32> {
        Some(field!(self, gso_size)).filter(|&size| size != 0)
    }

    /// Tells the next hook, to which the packet is being redirected, to leave it alone.
    #[inline(always)]
    pub fn mark_translated(self) {
        self.set_tc_index(field!(self, tc_index) | TRANSLATED);
    }

    #[inline(always)]
    pub fn is_marked_translated(self) -> bool {
        field!(self, tc_index) & TRANSLATED != 0
    }

    #[inline(always)]
    pub fn unmark(self) {
        self.set_tc_index(field!(self, tc_index) & !TRANSLATED);
    }

    #[inline(always)]
    fn set_tc_index(self, index: u32) {
        // SAFETY: the context is valid, and TC programs may write this field.
        unsafe { (&raw mut (*self.0).tc_index).write_volatile(index) }
    }

    #[inline(always)]
    pub fn load<T: Pod>(self, offset: u32) -> Option<T> {
        let mut value = MaybeUninit::<T>::uninit();
        let (to, len) = (value.as_mut_ptr().cast(), size_of::<T>() as u32);
        // SAFETY: on success the helper has filled all of `value`, and any bytes are a `T`.
        unsafe {
            (helpers::bpf_skb_load_bytes(self.0.cast(), offset, to, len) == 0)
                .then(|| value.assume_init())
        }
    }

    /// Fills the start of `buffer` with `len` bytes of the packet.
    #[inline(always)]
    pub fn load_prefix<T: Pod>(self, offset: u32, len: u32, buffer: &mut T) -> Option<()> {
        // In this form even Linux 6.1's verifier sees that the length is in range.
        const { assert!(size_of::<T>().is_power_of_two()) };
        let last = core::hint::black_box(u64::from(len.checked_sub(1)?));
        let len = (last & (size_of::<T>() as u64 - 1)) + 1;
        let to = ptr::from_mut(buffer).cast();
        // SAFETY: `len` is at most the buffer's size, and any bytes are a `T`.
        (unsafe { helpers::bpf_skb_load_bytes(self.0.cast(), offset, to, len as u32) } == 0)
            .then_some(())
    }

    /// Reads a value that the agent wrote into a packet of its own making.
    #[inline(always)]
    pub fn load_order<T: CheckedBitPattern>(self, offset: u32, value: &mut T) -> Option<()> {
        let (to, len) = (ptr::from_mut(value).cast(), size_of::<T>() as u32);
        // SAFETY: only the agent can run this program, and it passes valid values.
        (unsafe { helpers::bpf_skb_load_bytes(self.0.cast(), offset, to, len) } == 0).then_some(())
    }

    /// Writes bytes whose change a checksum field of the packet cancels.
    #[inline(always)]
    pub fn store<T: NoUninit>(self, offset: u32, value: &T) -> Result<(), DropReason> {
        self.store_with(offset, value, 0)
    }

    /// Writes bytes, and corrects the sum of the packet that the network card reported.
    #[inline(always)]
    pub fn store_summed<T: NoUninit>(self, offset: u32, value: &T) -> Result<(), DropReason> {
        self.store_with(offset, value, BPF_F_RECOMPUTE_CSUM)
    }

    #[inline(always)]
    fn store_with<T: NoUninit>(self, offset: u32, value: &T, flags: u32) -> Result<(), DropReason> {
        let (from, len) = (ptr::from_ref(value).cast(), size_of::<T>() as u32);
        // SAFETY: the helper reads `len` bytes of `value`, and checks the packet's bounds.
        written(unsafe { helpers::bpf_skb_store_bytes(self.0, offset, from, len, flags.into()) })
    }

    #[inline(always)]
    pub fn adjust_ip_checksum(self, offset: u32, change: Sum) -> Result<(), DropReason> {
        // SAFETY: the helper checks the packet's bounds.
        written(unsafe {
            helpers::bpf_l3_csum_replace(self.0, offset, 0, change.fold32().into(), 0)
        })
    }

    /// Accounts for changed addresses in a transport checksum, offloaded or not.
    #[inline(always)]
    pub fn adjust_for_addresses(
        self,
        at: u32,
        change: Sum,
        kind: Checksum,
    ) -> Result<(), DropReason> {
        self.adjust(at, change, kind, BPF_F_PSEUDO_HDR)
    }

    /// Accounts for changed transport bytes. An offloaded checksum will see them by itself.
    #[inline(always)]
    pub fn adjust_for_payload(
        self,
        at: u32,
        change: Sum,
        kind: Checksum,
    ) -> Result<(), DropReason> {
        self.adjust(at, change, kind, 0)
    }

    #[inline(always)]
    fn adjust(self, at: u32, change: Sum, kind: Checksum, flags: u32) -> Result<(), DropReason> {
        let flags = flags | if kind == Checksum::Optional { BPF_F_MARK_MANGLED_0 } else { 0 };
        let change = change.fold32().into();
        // SAFETY: the helper checks the packet's bounds.
        written(unsafe { helpers::bpf_l4_csum_replace(self.0, at, 0, change, flags.into()) })
    }

    #[inline(always)]
    pub fn truncate(self, len: u32) -> Result<(), DropReason> {
        // SAFETY: the helper checks the length.
        written(unsafe { helpers::bpf_skb_change_tail(self.0, len, 0) })
    }

    /// Opens a gap between the link header and the IP header.
    #[inline(always)]
    pub fn insert_before_ip(self, len: u32) -> Result<(), DropReason> {
        // SAFETY: the helper checks the length.
        written(unsafe { helpers::bpf_skb_adjust_room(self.0, len as i32, BPF_ADJ_ROOM_MAC, 0) })
    }

    #[inline(always)]
    pub fn prepend(self, len: u32) -> Result<(), DropReason> {
        // SAFETY: the helper checks the length.
        written(unsafe { helpers::bpf_skb_change_head(self.0, len, 0) })
    }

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
