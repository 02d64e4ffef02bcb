//! Answers a client's retransmission with a reset, once its backend has gone and is silent.

use proxy_common::{
    base::{
        drop::DropReason,
        net::Protocol,
        platform::{Platform, Shared},
    },
    flow::{Connection, Hook, Signal},
    node::nat::Path,
};

use crate::{
    choose::find_way_back,
    deliver::{self, Refusals},
    features::dsr,
    kernel::{Kernel, Lookup, RouteQuery, Single, Skb, Verdict, global},
    maps::{DEPARTED, ORPHANS, SETTINGS},
    parse::{Content, Packet},
    report,
};

/// Whether this is TCP, and any connection has lost its backend.
pub fn may_concern(packet: &Packet) -> bool {
    packet.key.protocol == Protocol::Tcp
        && SETTINGS.value().is_some_and(|it| it.view().switches.has_orphans)
}

global! {
    /// Notes a packet of either end, and returns whether its connection is dead.
    pub fn is_dead_connection(packet: &Packet) -> bool {
        let (key, now) = (&packet.key, Kernel.now());
        if let Some(heard) = DEPARTED.find(&key.source()) {
            heard.write(|heard| *heard = now);
        }
        let is_data = packet.content == Content::Transport
            && matches!(packet.segment.signal, Signal::Ack | Signal::Fin);
        let Some(orphan) = ORPHANS.find(&Connection::of(key)).filter(|_| is_data) else {
            return false;
        };
        let Some(heard) = DEPARTED.copy_of(&orphan.view().backend) else { return false };
        // Under direct return only the backend's node sees the answers, so it decides while it can.
        orphan.write(|it| it.is_dead_at(&packet.segment, heard, now))
            && !dsr::is_node_up(&orphan.view().backend_node)
    }
}

/// Returns a verdict for a packet that has become its own reset. A forwarded packet is looked at as
/// it arrives, and the node's own as it leaves.
pub fn reset(skb: Skb, packet: &Packet, refusals: &mut Refusals) -> Option<Verdict> {
    let is_due = may_concern(packet) && (packet.key.hook == Hook::Ingress || skb.is_from_node());
    (is_due && is_dead_connection(packet)).then(|| reset_connection(skb, packet, refusals))
}

global! {
    fn reset_connection(skb: Skb, packet: &Packet, refusals: &mut Refusals) -> Verdict {
        report_reset(packet);
        let verdict = deliver::refuse(skb, packet, refusals);
        let is_direct = packet.was_decapsulated && verdict == Verdict::Redirect;
        if is_direct { route_to_client(skb, packet).unwrap_or(verdict) } else { verdict }
    }
}

/// The first node would drop a reset that has its own address for a source.
#[inline(never)]
fn route_to_client(skb: Skb, packet: &Packet) -> Option<Verdict> {
    packet.has_link_header().then_some(())?;
    skb.route_out_of(find_way_back(skb, &packet.key, &mut RouteQuery::default())?).ok()
}

#[inline(never)]
fn report_reset(packet: &Packet) {
    let service = ORPHANS.find(&Connection::of(&packet.key)).map(|it| it.view().service);
    let (service, reason) = (service.unwrap_or_default(), DropReason::BackendGone);
    report::dropped(&packet.key, service, Path::Packet, reason);
}
