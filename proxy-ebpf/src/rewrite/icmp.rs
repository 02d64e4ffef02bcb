//! ICMP errors about translated packets. They follow a flow, and never change its state.

use core::mem::offset_of;

use proxy_common::{
    base::{
        checksum::Sum,
        drop::DropReason,
        net::{Family, Protocol},
    },
    flow::FlowKey,
};

use super::{addresses, port_change};
use crate::{
    kernel::Frame,
    parse::{
        Content, Packet, Quote,
        wire::{self, Icmp, Ports},
    },
};

/// Translates the error and its quote. `to` is what an answer to the quote would become.
#[inline(never)]
pub fn icmp_error(
    frame: impl Frame,
    packet: &Packet,
    Quote { packet: quote, .. }: &Quote,
    to: &FlowKey,
) -> Result<(), DropReason> {
    if packet.content == Content::IcmpRedirect {
        return Err(DropReason::IcmpRedirect);
    }
    // Only in IPv6 do addresses count: the IPv4 header's checksum cancels the inner ones, and
    // ICMP's has no pseudo-header for the outer ones.
    let counted = |change| if packet.family == Family::V6 { change } else { Sum::default() };

    let mut new = to.answer();
    let inner = addresses(frame, quote, &new)?;
    let ports = port_change(Ports::of(&quote.key), Ports::of(&new));
    frame.store_summed(quote.transport, &Ports::of(&new))?;
    let mut change = counted(inner) + ports;

    let at = quote.transport + wire::checksum_offset(quote.key.protocol);
    if quote.key.protocol != Protocol::Sctp
        && at + 2 <= packet.end
        && let Some(old @ 1..) = frame.load::<u16>(at)
    {
        frame.store_summed(at, &(inner + ports).applied_to(old.to_ne_bytes()))?;
        change = change - (inner + ports);
    }

    // Where the flow hides an address, the error must not show a router behind it either.
    new.src = if to.src == quote.key.dst { packet.key.src } else { to.src };
    new.dst = to.dst;
    change = change + counted(addresses(frame, packet, &new)?);

    let at = packet.transport + offset_of!(Icmp, checksum) as u32;
    frame.store_summed(at, &change.applied_to(frame.load(at).ok_or(DropReason::Malformed)?))
}
