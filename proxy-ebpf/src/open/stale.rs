//! Ends the conntrack entry of a UDP flow whose backend has gone, as its next request arrives.
//!
//! The agent deletes such entries too, but cannot tell whether an answer is still on its way. So
//! where the programs can reach conntrack, it gives them a moment.

use proxy_common::{
    base::{
        net::{Protocol, Seconds},
        platform::Platform,
    },
    features::conntrack::Status,
    node::nat::NatSettings,
};

use super::{OPENING, Opening};
use crate::{
    kernel::{Kernel, Skb, global, has_conntrack},
    parse::Packet,
    report,
};

pub(super) fn may_have_entry(packet: &Packet, nat: &NatSettings) -> bool {
    has_conntrack()
        && packet.key.protocol == Protocol::Udp
        && Kernel.now() <= nat.has_stale_entries_until
}

global! {
    pub(super) fn end_entry(skb: Skb, packet: &Packet) {
        OPENING.with(|Opening { target, query, entry, .. }| {
            query.set_tuple(&packet.key);
            let is_stale = query.read(skb, entry).is_some()
                && !entry.is_reply
                && entry.status.has(Status::DNAT)
                && !target.still_serves(Kernel, target.frontend.service, entry.reply.source());
            if is_stale {
                query.set_timeout(skb, Seconds::new(0));
                report::stale(packet.family);
            }
        });
    }
}
