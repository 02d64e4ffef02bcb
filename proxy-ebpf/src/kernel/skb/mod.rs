//! A packet at a TC hook.

mod frame;
mod inside;
mod route;

use core::ffi::c_void;

use aya_ebpf::{
    bindings::__sk_buff, btf_maps::ProgramArray, helpers::bpf_get_socket_cookie,
    programs::TcContext,
};
pub use inside::{Buffer, Depth, NetDevice};
use proxy_common::{
    base::{
        drop::DropReason,
        net::{Family, IfIndex},
    },
    features::socket::SocketCookie,
};

use super::{Argument, Code, global::argument};

/// A TC verdict. It must be as narrow as an error: otherwise a `Result` has undefined bytes, and
/// the verifier refuses to let them be moved.
#[repr(i8)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// On to the next TC program, and then the stack.
    Pass = -1,
    Drop = 2,
    Redirect = 7,
}

impl Code for Verdict {
    fn encode(self) -> u32 {
        self as u32 & 0x7f
    }

    fn decode(code: u32) -> Self {
        [Self::Drop, Self::Redirect]
            .into_iter()
            .find(|it| it.encode() == code)
            .unwrap_or(Self::Pass)
    }
}

#[derive(Clone, Copy)]
pub struct Skb(*mut __sk_buff);

argument!([] Skb => *mut __sk_buff, |it| it.0, |it| Some(Self(it)));

/// Reads a field of the context. Volatile, because the verifier refuses the pointer arithmetic
/// that the compiler would otherwise share between fields.
macro_rules! field {
    ($skb:expr, $field:ident) => {
        // SAFETY: the context is valid while the program runs.
        unsafe { (&raw const (*$skb.0).$field).read_volatile() }
    };
}
use field;

fn written(result: i64) -> Result<(), DropReason> {
    if result == 0 { Ok(()) } else { Err(DropReason::RewriteFailed) }
}

impl Skb {
    /// # Safety
    /// Before it is used, `context` must be that of a TC hook.
    pub unsafe fn new(context: *mut c_void) -> Self {
        Self(context.cast())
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

    /// The socket that sent the packet. Zero if there is none.
    pub fn socket(self) -> SocketCookie {
        // SAFETY: the context is valid while the program runs.
        SocketCookie { cookie: unsafe { bpf_get_socket_cookie(self.0.cast()) } }
    }

    /// Whether the frame is addressed to this very device.
    pub fn is_for_device(self) -> bool {
        field!(self, pkt_type) == 0
    }

    /// The payload size of each segment, if this is a GSO packet.
    pub fn segment_size(self) -> Option<u32> {
        Some(field!(self, gso_size)).filter(|&size| size != 0)
    }

    /// Sixteen bits that nothing uses outside the queueing layer. They survive a veth.
    pub fn tc_index(self) -> u32 {
        field!(self, tc_index)
    }

    /// The last two words of the control block, which TC programs may use as they like.
    pub fn control_word(self) -> u64 {
        // SAFETY: the context is valid while the program runs.
        let word = |at: usize| unsafe { (&raw const (*self.0).cb[at]).read_volatile() };
        u64::from(word(3)) << 32 | u64::from(word(4))
    }

    pub fn set_control_word(self, word: u64) {
        // SAFETY: the context is valid, and TC programs may write these fields.
        unsafe {
            (&raw mut (*self.0).cb[3]).write_volatile((word >> 32) as u32);
            (&raw mut (*self.0).cb[4]).write_volatile(word as u32);
        }
    }

    /// Whether the packet has a firewall mark or a VLAN tag, of which its bytes tell nothing.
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

    pub fn set_tc_index(self, index: u32) {
        // SAFETY: the context is valid, and TC programs may write this field.
        unsafe { (&raw mut (*self.0).tc_index).write_volatile(index) }
    }
}
