//! Reads, writes and resizes a packet at a TC hook.
//!
//! Writes go through helpers. A program that writes directly has the kernel unshare every packet
//! first, also those that it leaves alone.

use core::{mem::MaybeUninit, ptr};

use aya_ebpf::{
    bindings::{
        BPF_F_ADJ_ROOM_ENCAP_L3_IPV4, BPF_F_ADJ_ROOM_ENCAP_L3_IPV6, BPF_F_ADJ_ROOM_ENCAP_L4_UDP,
        BPF_F_ADJ_ROOM_FIXED_GSO, BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR, BPF_F_RECOMPUTE_CSUM,
        bpf_adj_room_mode::{BPF_ADJ_ROOM_MAC, BPF_ADJ_ROOM_NET},
    },
    helpers::generated as helpers,
};
use bytemuck::{CheckedBitPattern, Pod};
use proxy_common::base::{checksum::Sum, drop::DropReason, net::Family};

use proxy_common::{base::net::IfIndex, flow::FlowKey};

use super::{Skb, field, written};
use crate::kernel::{Checksum, Frame, RouteQuery, Routing};

impl Frame for Skb {
    #[inline(never)]
    fn route(self, query: &mut RouteQuery, key: &FlowKey, from: IfIndex, size: u16) -> Routing {
        // SAFETY: this is a TC hook's context.
        unsafe { query.ask(self.0.cast(), key, from, size) }
    }

    fn len(self) -> u32 {
        field!(self, len)
    }

    fn peek<T: Pod>(self, offset: u32) -> Option<T> {
        let start = field!(self, data) as usize + offset as usize;
        let fits = start + size_of::<T>() <= field!(self, data_end) as usize;
        // SAFETY: the bytes lie in the packet, and any are a `T`. BPF loads need no alignment on
        // the supported processors; `read_unaligned` would go byte by byte.
        fits.then(|| unsafe { (start as *const T).read() })
    }

    fn load<T: Pod>(self, offset: u32) -> Option<T> {
        let mut value = MaybeUninit::<T>::uninit();
        let (to, len) = (value.as_mut_ptr().cast(), size_of::<T>() as u32);
        // SAFETY: on success the helper has filled all of `value`, and any bytes are a `T`.
        unsafe {
            (helpers::bpf_skb_load_bytes(self.0.cast(), offset, to, len) == 0)
                .then(|| value.assume_init())
        }
    }

    fn store<T: Pod>(self, offset: u32, value: &T) -> Result<(), DropReason> {
        self.store_with(offset, value, 0)
    }

    fn store_summed<T: Pod>(self, offset: u32, value: &T) -> Result<(), DropReason> {
        self.store_with(offset, value, BPF_F_RECOMPUTE_CSUM)
    }

    fn adjust_checksum(self, offset: u32, change: Sum, kind: Checksum) -> Result<(), DropReason> {
        let change = change.fold32().into();
        let (flags, is_optional) = match kind {
            Checksum::PseudoHeader { is_optional } => (BPF_F_PSEUDO_HDR, is_optional),
            Checksum::Transport { is_optional } => (0, is_optional),
            Checksum::Ip => {
                // SAFETY: the helper checks the packet's bounds.
                return written(unsafe {
                    helpers::bpf_l3_csum_replace(self.0, offset, 0, change, 0)
                });
            }
        };
        let flags = flags | if is_optional { BPF_F_MARK_MANGLED_0 } else { 0 };
        // SAFETY: the helper checks the packet's bounds.
        written(unsafe { helpers::bpf_l4_csum_replace(self.0, offset, 0, change, flags.into()) })
    }

    fn make_room(self, len: u32, family: Family) -> Result<(), DropReason> {
        let ip = match family {
            Family::V4 => BPF_F_ADJ_ROOM_ENCAP_L3_IPV4,
            Family::V6 => BPF_F_ADJ_ROOM_ENCAP_L3_IPV6,
        };
        // These flags tell the device how to cut a GSO packet into segments.
        let flags = ip | BPF_F_ADJ_ROOM_ENCAP_L4_UDP | BPF_F_ADJ_ROOM_FIXED_GSO;
        self.adjust_room(len as i32, BPF_ADJ_ROOM_MAC, flags)
    }
}

impl Skb {
    fn store_with<T: Pod>(self, offset: u32, value: &T, flags: u32) -> Result<(), DropReason> {
        let (from, len) = (ptr::from_ref(value).cast(), size_of::<T>() as u32);
        // SAFETY: the helper reads `len` bytes of `value`, and checks the packet's bounds.
        written(unsafe { helpers::bpf_skb_store_bytes(self.0, offset, from, len, flags.into()) })
    }

    /// Fills the start of `buffer` with `len` bytes of the packet.
    pub fn load_prefix<T: Pod>(self, offset: u32, len: u32, buffer: &mut T) -> Option<()> {
        let (to, len) = (ptr::from_mut(buffer).cast(), within::<T>(len)?);
        // SAFETY: `len` is at most the buffer's size, and any bytes are a `T`.
        (unsafe { helpers::bpf_skb_load_bytes(self.0.cast(), offset, to, len) } == 0).then_some(())
    }

    /// As [`Frame::store_summed`], for the first `len` bytes of `buffer`.
    pub fn store_prefix<T: Pod>(self, offset: u32, len: u32, buffer: &T) -> Result<(), DropReason> {
        let (from, flags) = (ptr::from_ref(buffer).cast(), BPF_F_RECOMPUTE_CSUM.into());
        let len = within::<T>(len).ok_or(DropReason::RewriteFailed)?;
        // SAFETY: `len` is at most the buffer's size, and the helper checks the packet's bounds.
        written(unsafe { helpers::bpf_skb_store_bytes(self.0, offset, from, len, flags) })
    }

    /// Reads a value that the agent wrote into a packet of its own making.
    pub fn load_from_agent<T: CheckedBitPattern>(self, offset: u32, value: &mut T) -> Option<()> {
        let (to, len) = (ptr::from_mut(value).cast(), size_of::<T>() as u32);
        // SAFETY: only the agent can run this program, and it passes valid values.
        (unsafe { helpers::bpf_skb_load_bytes(self.0.cast(), offset, to, len) } == 0).then_some(())
    }

    /// Moves the first `len` bytes to where [`Frame::peek`] reaches them.
    pub fn pull(self, len: u32) -> Result<(), DropReason> {
        // SAFETY: the helper checks the length.
        written(unsafe { helpers::bpf_skb_pull_data(self.0, len) })
    }

    pub fn truncate(self, len: u32) -> Result<(), DropReason> {
        // SAFETY: the helper checks the length.
        written(unsafe { helpers::bpf_skb_change_tail(self.0, len, 0) })
    }

    /// Opens a gap between the link header and the IP header.
    pub fn insert_before_ip(self, len: u32) -> Result<(), DropReason> {
        self.adjust_room(len as i32, BPF_ADJ_ROOM_MAC, 0)
    }

    /// Removes the bytes that follow the link header.
    pub fn remove_outer(self, len: u32) -> Result<(), DropReason> {
        self.adjust_room(-(len as i32), BPF_ADJ_ROOM_MAC, BPF_F_ADJ_ROOM_FIXED_GSO)
    }

    /// Removes the bytes that follow an IP header without options.
    pub fn remove_after_ip(self, len: u32) -> Result<(), DropReason> {
        self.adjust_room(-(len as i32), BPF_ADJ_ROOM_NET, 0)
    }

    fn adjust_room(self, change: i32, place: u32, flags: u32) -> Result<(), DropReason> {
        // SAFETY: the helper checks the length.
        written(unsafe { helpers::bpf_skb_adjust_room(self.0, change, place, flags.into()) })
    }

    pub fn prepend(self, len: u32) -> Result<(), DropReason> {
        // SAFETY: the helper checks the length.
        written(unsafe { helpers::bpf_skb_change_head(self.0, len, 0) })
    }
}

/// `len`, if it is from one to the size of a `T`. In this form even Linux 6.1's verifier sees that.
fn within<T>(len: u32) -> Option<u32> {
    let last = core::hint::black_box(u64::from(len.checked_sub(1)?));
    (last < size_of::<T>() as u64).then(|| last as u32 + 1)
}
