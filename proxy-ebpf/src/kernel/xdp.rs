//! A frame in the driver.

use core::ffi::c_void;

use aya_ebpf::{bindings::xdp_md, helpers::generated as helpers};
use bytemuck::Pod;
use proxy_common::{
    base::{
        checksum::Sum,
        drop::DropReason,
        net::{Family, IfIndex},
    },
    flow::FlowKey,
};

use super::{Argument, Checksum, Frame, RouteQuery, Routing, global::argument, socket::field};

#[repr(i32)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Drop = 1,
    /// On to the TC programs.
    Pass = 2,
    /// Back out of the same device.
    Transmit = 3,
    Redirect = 4,
}

/// An XDP context. Only its first buffer counts as the frame.
#[derive(Clone, Copy)]
pub struct Xdp(*mut xdp_md);

argument!([] Xdp => *mut xdp_md, |it| it.0, |it| Some(Self(it)));

impl Xdp {
    /// # Safety
    /// Before it is used, `context` must be that of an XDP hook.
    pub unsafe fn new(context: *mut c_void) -> Self {
        Self(context.cast())
    }

    pub fn device(self) -> IfIndex {
        IfIndex { index: field!(self.0, ingress_ifindex) }
    }

    pub fn send_out_of(self, device: IfIndex) -> Action {
        if device == self.device() {
            return Action::Transmit;
        }
        // SAFETY: the helper takes no pointers, and fails only for unknown flags.
        unsafe { helpers::bpf_redirect(device.index, 0) };
        Action::Redirect
    }

    fn place<T>(self, offset: u32) -> Option<*mut T> {
        // The mask gives the verifier a bound. Only plain headers are read, and they lie below it.
        let start = field!(self.0, data) as usize + (offset & 0xff) as usize;
        // Linux 6.1 learns nothing from a check of one byte. No header ends with such a field.
        (start + size_of::<T>().max(2) <= field!(self.0, data_end) as usize)
            .then_some(start as *mut T)
    }
}

impl Frame for Xdp {
    const IS_IN_DRIVER: bool = true;

    fn route(self, query: &mut RouteQuery, key: &FlowKey, from: IfIndex, size: u16) -> Routing {
        // SAFETY: this is an XDP hook's context.
        unsafe { query.ask(self.0.cast(), key, from, size) }
    }

    fn len(self) -> u32 {
        (field!(self.0, data_end) as usize - field!(self.0, data) as usize) as u32
    }

    fn peek<T: Pod>(self, offset: u32) -> Option<T> {
        // SAFETY: the bytes lie in the frame, and any are a `T`. BPF needs no alignment.
        self.place::<T>(offset).map(|place| unsafe { place.read() })
    }

    fn load<T: Pod>(self, offset: u32) -> Option<T> {
        self.peek(offset)
    }

    fn store<T: Pod>(self, offset: u32, value: &T) -> Result<(), DropReason> {
        let place = self.place::<T>(offset).ok_or(DropReason::RewriteFailed)?;
        // SAFETY: the bytes lie in the frame, which is this program's alone.
        unsafe { place.write(*value) };
        Ok(())
    }

    fn store_summed<T: Pod>(self, offset: u32, value: &T) -> Result<(), DropReason> {
        self.store(offset, value)
    }

    fn adjust_checksum(self, offset: u32, change: Sum, kind: Checksum) -> Result<(), DropReason> {
        let old: u16 = self.peek(offset).ok_or(DropReason::RewriteFailed)?;
        let new = u16::from_ne_bytes(change.applied_to(old.to_ne_bytes()));
        let is_optional = matches!(
            kind,
            Checksum::PseudoHeader { is_optional: true }
                | Checksum::Transport { is_optional: true }
        );
        self.store(offset, &if new == 0 && is_optional { u16::MAX } else { new })
    }

    fn make_room(self, len: u32, _: Family) -> Result<(), DropReason> {
        // SAFETY: the helper checks the headroom.
        let result = unsafe { helpers::bpf_xdp_adjust_head(self.0, -(len as i32)) };
        (result as i32 == 0).then_some(()).ok_or(DropReason::RewriteFailed)
    }
}
