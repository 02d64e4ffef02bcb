//! A packet at a TC hook.

mod bytes;
mod route;

use aya_ebpf::{bindings::__sk_buff, programs::TcContext};
pub use bytes::Checksum;
use proxy_common::{event::DropReason, net::IfIndex};
pub use route::{RouteQuery, Routing};

#[repr(i32)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// On to the next TC program, and then the stack.
    Pass = -1,
    Drop = 2,
    Redirect = 7,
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
use field;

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
}
