//! The offload's steps as global functions, which the verifier checks only once.

use aya_ebpf::bindings::__sk_buff;
use proxy_common::{
    features::offload::{Moment, Place},
    flow::table::Translation,
};

use super::{
    grant::Grant,
    witness::{Witness, Witnesses},
};
use crate::{
    kernel::{Clock, Skb, Ticket, Verdict},
    parse::Packet,
};

/// Declares a global function of a TC hook's packet. Each of its other pointers is an `Option`.
macro_rules! global {
    (fn $name:ident($skb:ident, $packet:ident $(, $by:ident: $pointer:ty => $get:ident)*
        $(; $($number:ident: $width:ty),+)?) $body:block) => {
        #[inline(never)]
        #[unsafe(no_mangle)]
        extern "C" fn $name(
            context: *mut __sk_buff,
            $packet: *const Packet
            $(, $by: $pointer)* $($(, $number: $width)+)?
        ) -> i32 {
            let ($skb, $packet, $($by,)*) =
                // SAFETY: its one caller passes a TC hook's context, and references or nulls.
                unsafe { (Skb::new(context.cast()), $packet.as_ref(), $($by.$get(),)*) };
            let work = || {
                let $packet = $packet?;
                $body
            };
            work().unwrap_or(0)
        }
    };
}

fn pointer<T>(value: Option<&T>) -> *const T {
    value.map_or(core::ptr::null(), core::ptr::from_ref)
}

pub fn forward(skb: Skb, packet: &Packet, clock: &mut Clock, place: Place) -> Verdict {
    match forward_leased(skb.context(), packet, clock, place.hash) {
        verdict if verdict == Verdict::Redirect as i32 => Verdict::Redirect,
        verdict if verdict == Verdict::Drop as i32 => Verdict::Drop,
        _ => Verdict::Pass,
    }
}

global!(fn forward_leased(skb, packet, clock: *mut Clock => as_mut; hash: u64) {
    Some(super::forward::forward(skb, packet, clock?, Place { hash }) as i32)
});

/// Notes a packet that is about to enter the stack, and its flow in our own table.
pub fn witness(skb: Skb, packet: &Packet, flow: Option<&Translation>) {
    note_witness(skb.context(), packet, pointer(flow));
}

global!(fn note_witness(skb, packet, flow: *const Translation => as_ref) {
    Witnesses::take()?.get().note(skb, packet, flow).map(|()| 0)
});

/// Grants a lease for a witness that is about to leave, or says when to ask again.
pub fn judge(skb: Skb, ticket: Ticket, packet: &Packet, flow: Option<&Translation>, now: Moment) {
    judge_witness(skb.context(), packet, pointer(flow), ticket.index() as u32, now.units);
}

global!(fn judge_witness(skb, packet, flow: *const Translation => as_ref; ticket: u32, units: u32) {
    let mut witnesses = Witnesses::take()?;
    let witness = witnesses.get().redeem(skb, Ticket::new(ticket))?;
    if !Grant::take()?.get().begin(witness, packet, flow, Moment { units }) {
        return Some(vouch_for_reset(skb.context(), packet));
    }
    consult_conntrack(skb.context(), packet);
    examine_witness(skb.context(), packet, witness, pointer(flow));
    Grant::take()?.get().conclude().map(|()| 0)
});

global!(fn vouch_for_reset(skb, packet) {
    Grant::take()?.get().vouch_for_reset(skb, packet).map(|()| 0)
});

global!(fn consult_conntrack(skb, packet) {
    Grant::take()?.get().consult_conntrack(skb, packet).map(|()| 0)
});

global!(fn examine_witness(
    skb, packet, witness: *const Witness => as_ref, flow: *const Translation => as_ref
) {
    Grant::take()?.get().examine(skb, witness?, packet, flow);
    Some(0)
});
