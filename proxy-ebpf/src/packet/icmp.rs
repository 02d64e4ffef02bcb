//! ICMP errors about translated packets. They follow a flow, and never change its state.

use core::mem::offset_of;

use proxy_common::{
    checksum::Sum,
    event::DropReason,
    flow::{Flow, FlowKey, Progress},
    net::{Family, Protocol},
};

use super::{
    Work,
    rewrite::{addresses, port_change},
    wire::{self, Icmp, Ports, size},
};
use crate::{
    kernel::{Skb, Tracked},
    maps::FLOWS,
};

/// An error travels as an answer to the quoted packet would, so that answer's entry applies.
#[inline(never)]
pub fn flow_of_quote<'a>(skb: Skb, work: &mut Work) -> Option<&'a mut Flow> {
    let Work { packet, quote, other, .. } = work;
    quote.parse_quote(skb, packet.transport + size::<Icmp>(), packet.family)?;
    // A genuine error goes to the sender of what it quotes.
    if quote.key.src != packet.key.dst || quote.transport + size::<Ports>() > packet.end {
        return None;
    }
    other.set_to_answer(&quote.key);
    other.hook = packet.key.hook;
    FLOWS.entry(other).filter(|flow| flow.progress != Progress::Clashed)
}

/// Translates the error and its quote. `to` is what an answer to the quote would become.
#[inline(never)]
pub fn rewrite(skb: Skb, work: &mut Work, to: &FlowKey) -> Result<(), DropReason> {
    let Work { packet, quote, other, .. } = work;
    // Only in IPv6 do addresses count: the IPv4 header's checksum cancels the inner ones, and
    // ICMP's has no pseudo-header for the outer ones.
    let counted = |change| if packet.family == Family::V6 { change } else { Sum::default() };

    other.set_to_answer(to);
    let inner = addresses(skb, quote, other)?;
    let ports = port_change(Ports::of(&quote.key), Ports::of(other));
    skb.store_summed(quote.transport, &Ports::of(other))?;
    let mut change = counted(inner) + ports;

    let at = quote.transport + wire::checksum_offset(quote.key.protocol);
    if quote.key.protocol != Protocol::Sctp
        && at + 2 <= packet.end
        && let Some(old @ 1..) = skb.load::<u16>(at)
    {
        skb.store_summed(at, &(inner + ports).applied_to(old.to_ne_bytes()))?;
        change = change - (inner + ports);
    }

    // Where the flow hides an address, the error must not show a router behind it either.
    other.src = if to.src == quote.key.dst { packet.key.src } else { to.src };
    other.dst = to.dst;
    change = change + counted(addresses(skb, packet, other)?);

    let at = packet.transport + offset_of!(Icmp, checksum) as u32;
    skb.store_summed(at, &change.applied_to(skb.load(at).ok_or(DropReason::Malformed)?))
}
