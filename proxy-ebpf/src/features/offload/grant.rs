//! Compares a sample with what the stack has made of it, and grants a lease.

use proxy_common::{
    base::{
        net::{Family, Protocol, Seconds},
        platform::Shared,
    },
    choose::Tables,
    features::{
        conntrack::{Entry, Status, TcpState, Tracking},
        offload::{Cell, Change, DeclineReason, FlowHash, Lease, Moment, SampleResult, Stage},
    },
    flow::{FlowKey, Hook, Signal, Token, table::Translation},
    node::shortcuts::Shortcut,
};

use super::{
    cell, entry, generation,
    sample::{Sample, tracker_of, with_sample},
    side_of,
};
use crate::{
    choose::{is_ipsec_peer, service_at},
    flow,
    kernel::{Depth, Kernel, Lookup, Single, Skb, conntrack::Query, global},
    maps::{CELLS, DEVICES, LEASES, SETTINGS, SHORTCUTS, scratch},
    parse::Packet,
    report,
};

/// The locals of checking a sample.
#[repr(C)]
pub struct Grant {
    draft: Lease,
    flow_hash: FlowHash,
    now: Moment,
    result: SampleResult,
    /// Whether conntrack, if it has the flow, can do without its packets.
    conntrack_allows: bool,
    /// What the agent must do to the entry first.
    change: Option<Change>,
    /// The cell's stage if the lease is granted.
    stage: Stage,
    answer: FlowKey,
    entry: Entry,
    query: Query,
}

scratch!(GRANT, "grant", Grant);

global! {
    /// Grants a lease for a sample that is about to leave, or says when to ask again.
    pub fn check_sample(
        skb: Skb,
        packet: &Packet,
        flow: Option<&Translation>,
        slot: u32,
        now: u32
    ) {
        with_sample(skb, slot, |sample| {
            if !GRANT.with(|grant| grant.begin(sample, packet, flow, Moment { units: now })) {
                return confirm_reset(skb, packet);
            }
            consult_conntrack(skb, packet);
            if find_endpoint() {
                examine_sample(skb, packet, sample, flow);
            }
            GRANT.borrow(Grant::conclude);
        });
    }
}

global! {
    fn confirm_reset(skb: Skb, packet: &Packet) {
        GRANT.borrow(|grant| grant.confirm_reset(skb, packet));
    }
}

global! {
    fn consult_conntrack(skb: Skb, packet: &Packet) {
        GRANT.borrow(|grant| grant.consult_conntrack(skb, packet));
    }
}

#[inline(never)]
fn find_endpoint() -> bool {
    GRANT.with(|grant| grant.find_endpoint().is_some())
}

global! {
    fn examine_sample(skb: Skb, packet: &Packet, sample: &Sample, flow: Option<&Translation>) {
        GRANT.borrow(|grant| grant.examine(skb, sample, packet, flow));
    }
}

impl Grant {
    /// Returns false for a packet that may end its connection.
    fn begin(
        &mut self,
        sample: &Sample,
        packet: &Packet,
        flow: Option<&Translation>,
        now: Moment,
    ) -> bool {
        let draft = &mut self.draft;
        draft.key = sample.key;
        match flow {
            Some(flow) if flow.step.rewrites() => draft.to = flow.to,
            _ => draft.to = packet.key,
        }
        (self.flow_hash, draft.reverse) =
            (FlowHash::of(&draft.key), FlowHash::of_answer(&draft.to));
        (self.now, self.result.protocol, self.result.is_eligible) =
            (now, packet.key.protocol, false);
        let goes_on = matches!(packet.segment.signal, Signal::Ack | Signal::Datagram);
        if !goes_on {
            // Conntrack must see the answer too.
            self.change_reverse(Cell::revoked);
        } else if let Some(earlier) =
            LEASES.find(&self.flow_hash.lease()).filter(|it| it.read(|it| it.is_for(&sample.key)))
        {
            // A reset is checked against these numbers, even after the flow gets no more leases.
            earlier.write(|it| {
                (it.queued, it.acknowledged) = (packet.segment.next, packet.segment.ack)
            });
        }
        goes_on
    }

    /// Finds out whether the conntrack entry allows a lease, and makes up for what it has missed in
    /// earlier ones.
    fn consult_conntrack(&mut self, skb: Skb, packet: &Packet) -> Option<()> {
        let is_tracked = skb.buffer().is_tracked();
        (self.conntrack_allows, self.result.has_gap, self.change) = (!is_tracked, false, None);
        let settings = SETTINGS.value().filter(|_| is_tracked)?;
        let is_reverse_leased = self.reverse().is_some_and(|it| it.is_leased(self.now));
        let (settings, segment) = (&settings.view().offload, &packet.segment);
        let is_tcp = packet.key.protocol == Protocol::Tcp;
        // The packet has been through netfilter's NAT, so only its answer's tuple is the entry's.
        self.answer.set_to_answer(&packet.key);
        self.query.set_tuple(&self.answer);
        self.query.renew(skb, &mut self.entry, |entry| {
            let needs_all =
                entry.status.has(Status::HELPER) || entry.status.has(Status::SEQ_ADJUST);
            self.conntrack_allows = !needs_all && (entry.state == TcpState::ESTABLISHED || !is_tcp);
            self.change = Change::needed_by(entry, segment.seq).filter(|_| is_tcp);
            // A lease in the other direction hides the ACK.
            let awaits_ack = segment.seq != segment.next && !is_reverse_leased;
            let timeout = settings.timeout(entry.state, awaits_ack);
            let timeout = timeout.filter(|_| is_tcp && entry.is_liberal() && !needs_all)?;
            self.result.has_gap = entry.last_followed != [segment.next, segment.ack];
            (self.result.has_gap || is_reverse_leased).then_some(timeout)
        })
    }

    /// Closes the entry on a valid reset. After missed segments conntrack accepts no reset, and
    /// would keep the entry open.
    fn confirm_reset(&mut self, skb: Skb, packet: &Packet) -> Option<()> {
        const CLOSE: Seconds = Seconds::new(10);
        (packet.segment.signal == Signal::Reset && skb.buffer().is_tracked()).then_some(())?;
        self.answer.set_to_answer(&self.draft.to);
        // As in conntrack, a reset is valid if the other end expects it, or if it follows the last
        // data.
        let is_expected =
            |it: &Lease| it.is_for(&self.answer) && it.acknowledged == packet.segment.seq;
        let is_next = |it: &Lease| it.is_for(&self.draft.key) && it.queued == packet.segment.seq;
        let is_valid =
            LEASES.find(&self.draft.reverse.lease()).is_some_and(|it| it.read(is_expected))
                || LEASES.find(&self.flow_hash.lease()).is_some_and(|it| it.read(is_next));
        self.answer.set_to_answer(&packet.key);
        self.query.set_tuple(&self.answer);
        self.entry.state = TcpState::default();
        let is_doubted = |entry: &Entry| entry.state == TcpState::ESTABLISHED && entry.is_liberal();
        self.query.renew(skb, &mut self.entry, |it| (is_valid && is_doubted(it)).then_some(CLOSE));
        is_doubted(&self.entry).then_some(())?;
        if is_valid {
            entry::request(&self.answer, Change::Close);
        }
        for flow_hash in [self.flow_hash, self.draft.reverse] {
            CELLS.find(&flow_hash.cell())?.write(|cell| *cell = cell.reset(flow_hash, self.now));
        }
        Some(())
    }

    /// Drafts a lease, and finds what stands in its way.
    fn examine(&mut self, skb: Skb, sample: &Sample, packet: &Packet, flow: Option<&Translation>) {
        self.result.is_eligible =
            self.draft(skb, sample, packet, flow).map_err(report::declined).is_ok();
    }

    fn find_endpoint(&mut self) -> Option<()> {
        let Lease { key, to, service, is_request, .. } = &mut self.draft;
        let at_destination = service_at(&to.dst, to.dst_port, to.protocol);
        *is_request = at_destination.is_some();
        *service = at_destination.or_else(|| service_at(&key.src, key.src_port, key.protocol))?;
        Some(())
    }

    fn draft(
        &mut self,
        skb: Skb,
        sample: &Sample,
        packet: &Packet,
        flow: Option<&Translation>,
    ) -> Result<(), DeclineReason> {
        let refuse =
            |is_there: bool, decline_reason| if is_there { Err(decline_reason) } else { Ok(()) };
        let (draft, buffer) = (&mut self.draft, sample.buffer);
        draft.arrival = sample.side;
        (draft.ingress_tracker, draft.egress_tracker) = (sample.tracker, tracker_of(flow));
        draft.departure = side_of(skb, packet).ok_or(DeclineReason::Mangled)?;
        let is_tcp = packet.key.protocol == Protocol::Tcp;
        let is_alike = (sample.end, sample.traffic_class) == (packet.end, packet.traffic_class)
            && (sample.seq == packet.segment.seq || !is_tcp)
            && sample.side.hop_limit.wrapping_sub(packet.hop_limit) <= 1;
        refuse(!sample.device.has_only_us(Hook::Ingress), DeclineReason::Filter)?;
        refuse(!Depth::here().follows(sample.depth), DeclineReason::Queued)?;
        refuse(sample.is_marked || skb.is_marked(), DeclineReason::Marked)?;
        refuse(sample.has_metadata || buffer.needs_route(), DeclineReason::Tunnel)?;
        refuse(
            is_ipsec_peer(&draft.to.dst) || is_ipsec_peer(&draft.key.src),
            DeclineReason::Tunnel,
        )?;
        refuse(!is_alike || !draft.departure.is_unicast(), DeclineReason::Mangled)?;
        let is_switched = sample.side.hop_limit == packet.hop_limit;
        let shortcut = shortcut_for(buffer.tracking(), packet.family, is_switched);
        let shortcut =
            shortcut.filter(|_| self.conntrack_allows).ok_or(DeclineReason::Conntrack)?;
        draft.generation = generation();
        refuse(!Kernel.allows(shortcut), DeclineReason::Observed)?;
        let is_held = |lease: &Lease| lease.is_live(self.now) && !lease.is_for(&draft.key);
        let is_held = LEASES.find(&self.flow_hash.lease()).is_none_or(|lease| lease.read(is_held));
        refuse(
            is_held || cell(self.flow_hash).is_taken(self.flow_hash, self.now),
            DeclineReason::NoRoom,
        )?;

        (draft.until, draft.epoch) = (self.now.plus_lease_time(), flow::epoch());
        (draft.queued, draft.acknowledged) = (packet.segment.next, packet.segment.ack);
        (draft.priority, draft.first) = (skb.priority(), packet.segment.seq);
        // Beside our own table, conntrack has other tuples than the lease.
        draft.needs_entry = shortcut != Shortcut::OffloadUntracked
            && !draft.ingress_tracker.exists()
            && flow.is_none();
        draft.translates = !draft.is_for(&draft.to);
        let (has_peer, exit) = (DEVICES.find(&skb.device()), buffer.device());
        let has_peer = has_peer.is_some_and(|device| device.view().has_peer);
        let may_skip_exit = has_peer
            && !exit.has_queue()
            && !exit.needs_finished_packets()
            && exit.has_only_us(Hook::Egress);
        self.stage = if may_skip_exit { Stage::Queued } else { Stage::Leased };
        Ok(())
    }

    /// Grants the lease if it is due, and otherwise says when to ask again.
    fn conclude(&mut self) -> Option<()> {
        let (flow_hash, now) = (self.flow_hash, self.now);
        let own = CELLS
            .find(&flow_hash.cell())
            .filter(|it| !it.read(|it| it.is_taken(flow_hash, now)))?;
        let next = match (
            cell(flow_hash).after_sample(flow_hash, self.reverse(), self.result, now),
            self.change,
        ) {
            (Some(next), _) => next,
            (None, Some(change)) => {
                entry::request(&self.answer, change);
                cell(flow_hash).waiting(flow_hash, self.result)
            }
            (None, None) => {
                self.publish().map(|()| Cell::new(flow_hash, self.stage).until(self.draft.until))?
            }
        };
        own.write(|own| *own = next);
        if self.result.is_eligible {
            self.change_reverse(Cell::start_sampling);
        }
        Some(())
    }

    #[inline(never)]
    fn publish(&mut self) -> Option<()> {
        let lease = LEASES.find(&self.flow_hash.lease())?;
        let earlier = lease.read(|lease| lease.token).unlocked();
        self.draft.token = earlier.locked();
        lease.field(|lease| &lease.token).swap(earlier, earlier.locked()).then_some(())?;
        lease.write(|lease| *lease = self.draft);
        lease.fence();
        lease.write(|lease| lease.token = Token::new(earlier.token.wrapping_add(4)));
        report::count(|counters| &mut counters.leases_granted);
        Some(())
    }

    fn reverse(&self) -> Option<Cell> {
        Some(cell(self.draft.reverse)).filter(|cell| cell.is_for(self.draft.reverse))
    }

    fn change_reverse(&self, change: impl FnOnce(Cell, FlowHash) -> Cell) {
        let (flow_hash, before) = (self.draft.reverse, cell(self.draft.reverse));
        let after = change(before, flow_hash);
        if let Some(cell) = CELLS.find(&flow_hash.cell()).filter(|_| after != before) {
            cell.write(|cell| *cell = after);
        }
    }
}

/// The shortcut whose permit a packet needs. An invalid packet gets none: it has met other rules
/// than its flow's valid packets will.
#[inline(never)]
fn shortcut_for(tracking: Tracking, family: Family, is_switched: bool) -> Option<Shortcut> {
    let (shortcuts, settings) = SHORTCUTS.value().zip(SETTINGS.value())?;
    let nat = &settings.view().nat;
    let has_met_conntrack = (nat.consults_conntrack || shortcuts.view().tracks(family))
        && (!is_switched || nat.filters_switched(family));
    match tracking {
        Tracking::Answered => Some(Shortcut::Offload),
        Tracking::Unanswered => Some(Shortcut::OffloadUnanswered),
        Tracking::None if has_met_conntrack => None,
        Tracking::None | Tracking::Exempt => Some(Shortcut::OffloadUntracked),
    }
}
