//! Keeps a flow's conntrack entry as it would be without a lease.

use proxy_common::{
    base::net::Seconds,
    features::{
        conntrack::{Entry, TcpState},
        offload::{Change, EntryChange},
    },
    flow::FlowKey,
};

use crate::{
    kernel::{Skb, conntrack::Query, global},
    maps::{ENTRY_CHANGES, scratch},
    parse::Packet,
};

#[repr(C)]
struct Lookup {
    query: Query,
    entry: Entry,
}

scratch!(LOOKUP, "entry_lookup", Lookup);

/// Asks the agent to change an entry. A request that finds the ring full is made again by a later
/// packet.
pub(super) fn request(tuple: &FlowKey, change: Change) {
    if let Some(mut slot) = ENTRY_CHANGES.reserve(0) {
        slot.write(EntryChange { tuple: *tuple, change, _pad: [0; 7] });
        slot.submit(0);
    }
}

global! {
    /// Whether conntrack still makes `to` of a packet. After a flush another flow may have its tuple.
    pub(super) fn still_translates(skb: Skb, packet: &Packet, to: &FlowKey) -> bool {
        LOOKUP.with(|Lookup { query, entry }| {
            query.set_tuple(&packet.key);
            let answers =
                |tuple: &FlowKey| tuple.goes((&to.dst, to.dst_port), (&to.src, to.src_port));
            query.read(skb, entry).is_some()
                && if entry.is_reply { answers(&entry.original) } else { answers(&entry.reply) }
        })
    }
}

global! {
    /// Expires the entry of a connection that was reset, for a SYN that comes before the agent has
    /// closed it.
    pub(super) fn expire_for_new_syn(skb: Skb, syn: &Packet) {
        LOOKUP.with(|Lookup { query, entry }| {
            query.set_tuple(&syn.key);
            query.renew(skb, entry, |entry| {
                (entry.state == TcpState::ESTABLISHED && entry.is_liberal())
                    .then_some(Seconds::new(0))
            });
        });
    }
}
