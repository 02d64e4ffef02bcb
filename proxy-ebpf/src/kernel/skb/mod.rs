//! A packet at a TC hook.

mod frame;
mod inside;
mod route;

use core::ffi::c_void;

use aya_ebpf::{bindings::__sk_buff, btf_maps::ProgramArray, programs::TcContext};
pub use inside::{Buffer, Depth, NetDevice};
use proxy_common::base::{
    drop::DropReason,
    net::{Family, IfIndex},
};

/// As narrow as an error, or a `Result` has undefined bytes, which the verifier will not see moved.
#[repr(i8)]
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

/// Bits of `tc_index`, which nothing uses outside the queueing layer.
const TRANSLATED: u32 = 1 << 15;
const HAS_TICKET: u32 = 1 << 14;
const TAIL: u32 = 1 << 13;

/// A small number that a packet carries from ingress to egress.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Ticket(u32);

impl Ticket {
    pub const COUNT: usize = 32;

    pub fn new(number: u32) -> Self {
        Self(number)
    }

    pub fn index(self) -> usize {
        self.0 as usize % Self::COUNT
    }
}

fn written(result: i64) -> Result<(), DropReason> {
    if result == 0 { Ok(()) } else { Err(DropReason::RewriteFailed) }
}

impl Skb {
    /// # Safety
    /// Before it is used, `context` must be that of a TC hook.
    pub unsafe fn new(context: *mut c_void) -> Self {
        Self(context.cast())
    }

    pub fn context(self) -> *mut __sk_buff {
        self.0
    }

    /// `None` for anything but IP, and for a VLAN's frame, which the VLAN's own device will see.
    pub fn family(self) -> Option<Family> {
        // A tag with VLAN zero only carries a priority.
        if field!(self, vlan_present) != 0 && field!(self, vlan_tci) & 0xfff != 0 {
            return None;
        }
        Family::of_ether_type(u16::from_be(field!(self, protocol) as u16))
    }

    /// Goes on in another program, and returns only if the slot is empty.
    pub fn tail_call<const N: usize>(self, programs: &ProgramArray<N>, slot: u32) {
        // SAFETY: nothing that needs dropping is left behind.
        unsafe { programs.tail_call(&TcContext::new(self.0), slot) }
    }

    pub fn device(self) -> IfIndex {
        IfIndex { index: field!(self, ifindex) }
    }

    /// The device that last received the packet.
    pub fn arrival(self) -> IfIndex {
        IfIndex { index: field!(self, ingress_ifindex) }
    }

    /// Whether the node sent the packet, and no device has received it since.
    pub fn is_from_node(self) -> bool {
        self.arrival().index == 0
    }

    /// Whether the frame is addressed to this very device.
    pub fn is_for_device(self) -> bool {
        field!(self, pkt_type) == 0
    }

    /// The payload size of each segment, if this is a GSO packet.
    pub fn segment_size(self) -> Option<u32> {
        Some(field!(self, gso_size)).filter(|&size| size != 0)
    }

    /// Tells the next hook, to which the packet is being redirected, to leave it alone.
    pub fn mark_translated(self) {
        self.set_tc_index(field!(self, tc_index) | TRANSLATED);
    }

    pub fn is_marked_translated(self) -> bool {
        field!(self, tc_index) & TRANSLATED != 0
    }

    pub fn unmark(self) {
        self.set_tc_index(field!(self, tc_index) & !TRANSLATED);
    }

    /// Tells the next hook that only the packet's tail is to go on.
    pub fn mark_tail(self) {
        self.set_tc_index(field!(self, tc_index) | TAIL);
    }

    pub fn take_tail_mark(self) -> bool {
        let index = field!(self, tc_index);
        (index & TAIL != 0).then(|| self.set_tc_index(index & !TAIL)).is_some()
    }

    pub fn set_ticket(self, ticket: Ticket) {
        self.set_tc_index(HAS_TICKET | ticket.index() as u32);
    }

    pub fn take_ticket(self) -> Option<Ticket> {
        let index = field!(self, tc_index);
        (index & HAS_TICKET != 0).then(|| {
            self.set_tc_index(index & TRANSLATED);
            Ticket(index)
        })
    }

    /// Whether it has a firewall mark or a VLAN tag, of which its bytes tell nothing.
    pub fn is_marked(self) -> bool {
        field!(self, mark) | field!(self, vlan_present) != 0
    }

    pub fn priority(self) -> u32 {
        field!(self, priority)
    }

    pub fn set_priority(self, priority: u32) {
        // SAFETY: the context is valid, and TC programs may write this field.
        unsafe { (&raw mut (*self.0).priority).write_volatile(priority) }
    }

    fn set_tc_index(self, index: u32) {
        // SAFETY: the context is valid, and TC programs may write this field.
        unsafe { (&raw mut (*self.0).tc_index).write_volatile(index) }
    }
}
