//! The large steps of recording, as global functions.
//!
//! The verifier checks a global function once, and any other again for each path that leads to it.
//! Their arguments are numbers, or pointers that may be null. They can only return a number, so
//! they leave their results in the scratch.

use aya_ebpf::bindings::__sk_buff;
use proxy_common::{
    base::{
        drop::DropReason,
        net::{Protocol, Seconds},
    },
    choose::Passage,
    flow::{
        Flow, Segment, Signal, Step,
        table::{SourcePort, Translation},
    },
};

use super::{
    Record,
    conntrack::{ATTEMPTS, Attempt},
    open::Opening,
    reconsider,
};
use crate::{choose::wants_direct_return, kernel::Skb, parse::Packet};

/// Notes a packet in its flow's state.
pub fn observe(record: Record, translation: &Translation, segment: &Segment, now: Seconds) {
    translation.update(record, |flow| note(flow, translation.step == Step::Dnat, segment, now));
}

pub fn note(flow: &mut Flow, is_request: bool, segment: &Segment, now: Seconds) {
    if !flow.track_usual(if is_request { Step::Dnat } else { Step::ReverseDnat }, segment, now) {
        track_flow(flow, segment, is_request.into(), now.seconds);
    }
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn track_flow(
    flow: *mut Flow,
    segment: *const Segment,
    is_request: u32,
    now: u32,
) -> i32 {
    // SAFETY: `note` passes references.
    if let (Some(flow), Some(segment)) = unsafe { (flow.as_mut(), segment.as_ref()) } {
        let step = if is_request != 0 { Step::Dnat } else { Step::ReverseDnat };
        flow.track(step, segment, Seconds::new(now));
    }
    0
}

/// Ends the flow that was found if the packet should open another. Returns what becomes of the
/// client's port then, or `None` if the flow stays.
pub fn supersede(packet: &Packet, found: &Translation) -> Result<Option<SourcePort>, DropReason> {
    supersede_flow(packet, found);
    Opening::take().map_or(Ok(None), |mut opening| opening.get().superseded)
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn supersede_flow(packet: *const Packet, found: *const Translation) -> i32 {
    // SAFETY: `supersede` passes references.
    let arguments = unsafe { packet.as_ref().zip(found.as_ref()) };
    if let Some(((packet, found), mut opening)) = arguments.zip(Opening::take()) {
        let opening = opening.get();
        opening.superseded = reconsider(packet, found, &mut opening.target);
    }
    0
}

/// Declares a global function that does one step of opening a flow. It must use every argument,
/// or the compiler passes none, and the verifier refuses the call.
macro_rules! step {
    (fn $name:ident($opening:ident, $skb:ident $(, $number:ident: u32)?; $($by:ident: $pointer:ty => $get:ident)?) $body:block) => {
        #[inline(never)]
        #[unsafe(no_mangle)]
        extern "C" fn $name(context: *mut __sk_buff $(, $by: $pointer)? $(, $number: u32)?) -> u32 {
            // SAFETY: the function's one caller passes a TC hook's context, and a reference.
            let ($skb, $($by)?) = unsafe { (Skb::new(context.cast()), $($by.$get())?) };
            $(let Some($by) = $by else { return 0 };)?
            let Some(mut scratch) = Opening::take() else { return 0 };
            let $opening = scratch.get();
            $body
        }
    };
}

fn result<T>(read: impl FnOnce(&Opening) -> Result<T, DropReason>) -> Result<T, DropReason> {
    read(Opening::take().ok_or(DropReason::Changing)?.get())
}

/// Whether conntrack has the flow of a packet for the frontend that was found.
pub fn is_held(skb: Skb, packet: &Packet) -> bool {
    find_in_conntrack(skb.context(), packet) != 0
}

step!(fn find_in_conntrack(opening, skb; packet: *const Packet => as_ref) {
    opening.hand_off.is_held(skb, packet, &opening.target).into()
});

pub fn treat_as_query(skb: Skb, answer: &Packet) {
    shorten_in_conntrack(skb.context(), answer);
}

step!(fn shorten_in_conntrack(opening, skb; answer: *const Packet => as_ref) {
    opening.hand_off.treat_as_query(skb, answer);
    0
});

/// Chooses a backend of that frontend, and who is to record the flow.
pub fn draft(skb: Skb, packet: &Packet) -> Result<Passage, DropReason> {
    choose_backend(packet);
    result(|opening| opening.outcome)?;
    if wants_direct_return() && plan_direct_return(skb.context(), false.into()) != 0 {
        return Ok(Passage::DirectReturn);
    }
    plan_crossing(skb.context());
    result(|opening| opening.drafted)
}

/// The same for a packet in mid-stream. Returns false unless it is to be wrapped.
pub fn draft_resumed(skb: Skb, packet: &Packet) -> bool {
    find_resumable(skb.context(), packet) != 0 && {
        choose_backend(packet);
        result(|opening| opening.outcome).is_ok()
            && plan_direct_return(skb.context(), true.into()) != 0
    }
}

step!(fn find_resumable(opening, skb; packet: *const Packet => as_ref) {
    opening.find_resumable(skb, packet).is_some().into()
});

step!(fn plan_direct_return(opening, skb, is_resumed: u32;) {
    opening.plan_direct(skb, is_resumed != 0).is_some().into()
});

pub fn draft_unwrapped(skb: Skb, packet: &Packet) -> bool {
    accept_unwrapped(skb.context(), packet) != 0
}

step!(fn accept_unwrapped(opening, skb; packet: *const Packet => as_ref) {
    opening.draft_unwrapped(skb, packet).is_some().into()
});

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn choose_backend(packet: *const Packet) -> u32 {
    // SAFETY: `draft` passes a reference.
    if let Some((packet, mut opening)) = unsafe { packet.as_ref() }.zip(Opening::take()) {
        opening.get().outcome = opening.get().choose(packet);
    }
    0
}

step!(fn plan_crossing(opening, skb;) {
    opening.drafted = opening.plan(skb);
    0
});

/// Adds the draft to our table.
pub fn add(skb: Skb, port: SourcePort) -> Result<(), DropReason> {
    add_flow(skb.context(), (port == SourcePort::Kept).into());
    result(|opening| opening.outcome)
}

step!(fn add_flow(opening, skb, keeps_port: u32;) {
    let port = if keeps_port != 0 { SourcePort::Kept } else { SourcePort::Replaced };
    opening.outcome = opening.add(skb, port);
    0
});

/// Gives the draft to conntrack, unless another processor is quicker with the same flow.
pub fn hand_off(skb: Skb, packet: &Packet) -> Result<(), DropReason> {
    hand_off_flow(skb.context(), packet);
    result(|opening| opening.outcome)
}

step!(fn hand_off_flow(opening, skb; packet: *const Packet => as_ref) {
    let mut outcomes = (0..ATTEMPTS).filter_map(|attempt| {
        insert_in_conntrack(skb.context(), packet, attempt);
        match result(|opening| Ok(opening.attempted)) {
            Ok(Attempt::Inserted) => Some(Ok(())),
            Ok(Attempt::PortTaken) => is_held(skb, packet).then_some(Ok(())),
            Ok(Attempt::Failed(reason)) | Err(reason) => Some(Err(reason)),
        }
    });
    opening.outcome = outcomes.next().unwrap_or(Err(DropReason::SourcePortsExhausted));
    0
});

step!(fn insert_in_conntrack(opening, skb, attempt: u32; packet: *const Packet => as_ref) {
    opening.attempted = opening.hand_off(skb, packet, attempt);
    0
});

pub fn await_answer(packet: &Packet) {
    if packet.key.protocol == Protocol::Tcp && packet.segment.signal == Signal::Syn {
        file_syn(packet);
    }
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn file_syn(syn: *const Packet) -> u32 {
    // SAFETY: `await_answer` passes a reference.
    if let Some((syn, mut opening)) = unsafe { syn.as_ref() }.zip(Opening::take()) {
        opening.get().await_answer(syn);
    }
    0
}

/// Gives a flow its SNAT, as its first packet is about to leave.
pub fn masquerade(skb: Skb, translation: &mut Translation) -> Result<(), DropReason> {
    masquerade_flow(skb.context(), translation);
    result(|opening| opening.outcome)
}

step!(fn masquerade_flow(opening, skb; translation: *mut Translation => as_mut) {
    opening.outcome = opening.masquerade(skb, translation);
    0
});
