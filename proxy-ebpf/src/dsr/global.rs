//! Wrapping and unwrapping as global functions, which the verifier checks once.

use aya_ebpf::bindings::__sk_buff;
use proxy_common::{base::drop::DropReason, flow::table::Translation, node::nat::Path};

use super::wrap::Dispatch;
use crate::{
    kernel::{Scratch, Skb, Verdict},
    maps::scratch,
    parse::Packet,
    report,
};

#[repr(C)]
struct Locals {
    dispatch: Dispatch,
    outcome: Result<Verdict, DropReason>,
}

scratch!(LOCALS, "dispatch", Locals);

pub struct Sent {
    pub outcome: Result<Verdict, DropReason>,
    /// After [`DropReason::TooBig`], the size that would fit.
    pub room: u32,
}

/// Wraps a packet, and sends it to the backend's node.
pub fn send(skb: Skb, packet: &Packet, flow: &Translation) -> Sent {
    wrap_packet(skb.context(), packet, flow);
    let Some(mut locals) = Scratch::take(&LOCALS) else {
        return Sent { outcome: Err(DropReason::Changing), room: 0 };
    };
    let Locals { dispatch, outcome } = locals.get();
    Sent { outcome: *outcome, room: dispatch.room(packet.family) }
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn wrap_packet(
    context: *mut __sk_buff,
    packet: *const Packet,
    flow: *const Translation,
) -> u32 {
    // SAFETY: `send` passes a TC hook's context, and references.
    let (skb, arguments) =
        unsafe { (Skb::new(context.cast()), packet.as_ref().zip(flow.as_ref())) };
    if let Some(((packet, flow), mut locals)) = arguments.zip(Scratch::take(&LOCALS)) {
        let Locals { dispatch, outcome } = locals.get();
        *outcome = dispatch.send(skb, packet, flow);
    }
    0
}

/// Unwraps a packet if a peer has wrapped it. On [`Verdict::Pass`] it goes on to the other stages.
pub fn unwrap(skb: Skb, packet: &mut Packet) -> Verdict {
    match unwrap_packet(skb.context(), packet) {
        it if it == Verdict::Pass as i32 => Verdict::Pass,
        it if it == Verdict::Redirect as i32 => Verdict::Redirect,
        _ => Verdict::Drop,
    }
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn unwrap_packet(context: *mut __sk_buff, packet: *mut Packet) -> i32 {
    // SAFETY: `unwrap` passes a TC hook's context, and a reference.
    let (skb, packet) = unsafe { (Skb::new(context.cast()), packet.as_mut()) };
    let Some(packet) = packet else { return Verdict::Pass as i32 };
    super::unwrap::open(skb, packet).unwrap_or_else(|reason| {
        report::dropped(&packet.key, Default::default(), Path::Packet, reason);
        Verdict::Drop
    }) as i32
}
