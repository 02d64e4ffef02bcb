//! Does to a packet what its lease says.

use proxy_common::{
    base::{drop::DropReason, net::Protocol, platform::Shared},
    features::offload::{FlowHash, Lease, Side, Stage, Tracker},
    flow::FlowKey,
    node::nat::Path,
    service::ServiceId,
};

use super::{cell, entry, generation, has_unseen_rules, side_of};
use crate::{
    flow,
    kernel::{Clock, Frame, Lookup, Skb, Verdict, global},
    maps::{CELLS, LEASES, scratch},
    marks,
    parse::Packet,
    report, rewrite,
};

/// A copy of what a packet needs of its lease, which another processor may grant anew meanwhile.
#[repr(C)]
pub struct LeaseCopy {
    to: FlowKey,
    reverse: FlowHash,
    service: ServiceId,
    departure: Side,
    trackers: [Tracker; 2],
    priority: u32,
    translates: bool,
    needs_entry: bool,
    has_new_macs: bool,
}

scratch!(LEASE_COPY, "lease_copy", LeaseCopy);

global! {
    /// Returns [`Verdict::Pass`], and changes nothing, if the lease does not cover the packet.
    pub fn forward_leased(skb: Skb, packet: &Packet, clock: &mut Clock, hash: u64) -> Verdict {
        LEASE_COPY.with(|lease_copy| forward(skb, packet, clock, FlowHash { hash }, lease_copy))
    }
}

fn forward(
    skb: Skb,
    packet: &Packet,
    clock: &mut Clock,
    flow_hash: FlowHash,
    lease_copy: &mut LeaseCopy,
) -> Verdict {
    // In this order, because the agent writes the generation before the cursor.
    if has_unseen_rules(skb)
        || lease_copy.copy(skb, packet, clock, flow_hash).is_none()
        || (lease_copy.needs_entry && !entry::still_translates(skb, packet, &lease_copy.to))
        || lease_copy.trackers.iter().any(|it| it.exists() && !flow::follow(packet, it, clock))
    {
        return Verdict::Pass;
    }
    lease_copy.release_reverse(packet);
    let is_direct = may_enter_pod(packet, flow_hash);
    lease_copy.apply(skb, packet, is_direct).unwrap_or_else(|reason| {
        report::dropped(&packet.key, lease_copy.service, Path::Packet, reason);
        Verdict::Drop
    })
}

impl LeaseCopy {
    #[inline(never)]
    fn copy(
        &mut self,
        skb: Skb,
        packet: &Packet,
        clock: &mut Clock,
        flow_hash: FlowHash,
    ) -> Option<()> {
        let (now, arrival) = (clock.moment(), side_of(skb, packet).filter(|_| !skb.is_marked())?);
        let lease = LEASES.find(&flow_hash.lease())?;
        let token = lease.read(|lease| lease.token);
        lease.fence();
        let covers = lease.read(|lease: &Lease| {
            (self.reverse, self.departure) = (lease.reverse, lease.departure);
            self.trackers = [lease.ingress_tracker, lease.egress_tracker];
            self.priority = lease.priority;
            self.has_new_macs = !lease.departure.has_macs_of(&arrival);
            (self.service, self.translates) = (lease.service, lease.translates);
            (self.to, self.needs_entry) = (lease.to, lease.needs_entry);
            lease.is_live(now)
                && lease.is_for(&packet.key)
                && lease.arrival.covers(&arrival)
                && lease.generation == generation()
                && match packet.key.protocol {
                    Protocol::Tcp => lease.reaches(packet.segment.seq),
                    _ => lease.epoch == flow::epoch(),
                }
        });
        lease.fence();
        (covers && token.is_at_rest() && lease.read(|lease| lease.token) == token).then_some(())
    }

    /// Lets the other direction skip its queue, if this packet shows that the queue is empty. For
    /// UDP an answer is the best sign that there is.
    fn release_reverse(&self, packet: &Packet) -> Option<()> {
        let cell = CELLS.find(&self.reverse.cell())?;
        let before = cell.read(|cell| *cell);
        (before.is(Stage::Queued) && before.is_for(self.reverse)).then_some(())?;
        let queued = LEASES.find(&self.reverse.lease())?.read(|lease| lease.queued);
        if packet.key.protocol != Protocol::Tcp || queued == packet.segment.ack {
            cell.write(|cell| *cell = before.at(Stage::Direct));
        }
        Some(())
    }

    fn apply(&self, skb: Skb, packet: &Packet, is_direct: bool) -> Result<Verdict, DropReason> {
        if self.translates {
            rewrite::tcp_or_udp(skb, packet, &self.to)?;
        }
        if self.departure.hop_limit != packet.hop_limit {
            rewrite::count_hop(skb, packet)?;
        }
        if self.has_new_macs {
            skb.store(0, &self.departure.macs)?;
        }
        skb.set_priority(self.priority);
        report::count(|counters| &mut counters.packets_offloaded);
        if is_direct {
            skb.claim_for_device()?;
            skb.receive_on_peer_of(self.departure.device)
        } else {
            marks::set_translated(skb);
            skb.send_out_of(self.departure.device)
        }
    }
}

/// Notes the packet's numbers in its lease, and returns whether it may go straight into a pod.
fn may_enter_pod(packet: &Packet, flow_hash: FlowHash) -> bool {
    let cell = cell(flow_hash);
    if let Some(lease) = LEASES.find(&flow_hash.lease()) {
        lease.write(|it| (it.queued, it.acknowledged) = (packet.segment.next, packet.segment.ack));
    }
    cell.is(Stage::Direct) && cell.is_for(flow_hash)
}
