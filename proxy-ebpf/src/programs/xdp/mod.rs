//! Forwards in the driver what the packet path would forward past the stack anyway: the packets of
//! encapsulated flows, and of those on the fast path.
//!
//! Whatever needs more is left to TC. Both use one table, so either can take any packet of a flow.

mod cache;
mod hops;
mod open;

use cache::Cache;
use hops::{Hop, Hops};
use proxy_common::{
    base::{drop::DropReason, net::Family},
    catalog::Link,
    features::dsr::overhead,
    flow::{FlowKind, Hook, Step, TupleState, table::Translation},
    node::nat::Path,
};

use crate::{
    choose::is_ipsec_peer,
    features::{
        dead_connections::{self, is_dead_connection},
        dsr::OuterHeader,
        handshake, least_connections, udp_answers,
    },
    flow::{self, Record},
    kernel::{Action, Clock, Frame, Kernel, Xdp},
    maps::scratch,
    parse::{
        Packet,
        wire::{Ethernet, size},
    },
    report, rewrite,
};

/// Only `clock` and `hops` last from one packet to the next.
#[repr(C)]
struct Locals {
    packet: Packet,
    clock: Clock,
    translation: Translation,
    outer: OuterHeader,
    cache: Cache,
    hops: Hops,
}

scratch!(LOCALS, "xdp_locals", Locals);

pub fn handle(frame: Xdp) -> Action {
    LOCALS.borrow(|locals| serve(frame, locals)).flatten().unwrap_or(Action::Pass)
}

/// `None` leaves the frame as it came.
fn serve(frame: Xdp, locals: &mut Locals) -> Option<Action> {
    let Locals { packet, clock, translation, outer, cache, hops } = locals;
    parse(frame, packet)?;
    let is_dead = dead_connections::may_concern(packet) && is_dead_connection(packet);
    (!is_dead && !least_connections::is_end(packet)).then_some(())?;
    let is_cached = cache.recall(packet, clock, translation);
    let record = if is_cached { None } else { translation.find(Kernel, &packet.key) };
    match record {
        Some(record) => {
            Cache::forget_if_reopened(packet, translation);
            is_settled(packet, record, translation)
        }
        None => is_cached || open::choose(frame, packet, translation),
    }
    .then_some(())?;
    let (is_encapsulated, length) =
        (translation.kind == FlowKind::Encapsulated, packet.end - size::<Ethernet>());
    let (key, length) = if is_encapsulated {
        outer.address(translation)?;
        (&outer.key, length + overhead(packet.family))
    } else {
        (translation.take_egress_step(record?) == Ok(true)).then_some(())?;
        (!is_ipsec_peer(&translation.to.dst) && !is_ipsec_peer(&packet.key.src)).then_some(())?;
        (&translation.to, length)
    };
    let hop = hops.find(frame, key, length.try_into().ok()?, clock.tick())?;
    handshake::observe(&packet.key, &packet.segment);
    udp_answers::observe(&translation.to);
    match record {
        Some(record) => {
            flow::track_through(packet, record, translation, clock);
            if is_encapsulated {
                cache.remember(translation);
            }
        }
        None if is_cached => {}
        None => open::record_in_driver(packet, clock.moment().units).then_some(())?,
    }
    let changed = match is_encapsulated {
        true => outer.encapsulate(frame, size::<Ethernet>()..packet.end, packet, &translation.to),
        false => translate(frame, packet, translation),
    };
    Some(changed.and_then(|()| send(frame, hop, packet.family)).unwrap_or_else(|reason| {
        match record {
            Some(record) => flow::dropped(record, reason),
            None => report::dropped(&packet.key, Default::default(), Path::Packet, reason),
        };
        Action::Drop
    }))
}

fn parse(frame: Xdp, packet: &mut Packet) -> Option<()> {
    // A VLAN frame has another EtherType, and so is left to TC.
    let family = Family::of_ether_type(frame.peek::<Ethernet>(0)?.ether_type.get())?;
    let is_plain = packet.parse_if_plain(frame, Hook::Ingress, Link::Ethernet, family);
    // A packet with several buffers ends beyond the first, and so is left to TC.
    (is_plain && packet.end <= frame.len() && packet.hop_limit > 1).then_some(())
}

/// Whether a packet of this flow needs no more than this program does.
fn is_settled(packet: &Packet, record: Record, flow: &Translation) -> bool {
    (flow.fast || (flow.kind == FlowKind::Encapsulated && flow.step == Step::Dnat))
        && flow.tuple_state != TupleState::Collided
        && !flow::may_be_outdated(packet, record, flow)
}

fn translate(frame: Xdp, packet: &Packet, flow: &Translation) -> Result<(), DropReason> {
    rewrite::tcp_or_udp(frame, packet, &flow.to)?;
    rewrite::count_hop(frame, packet)
}

fn send(frame: Xdp, hop: &Hop, family: Family) -> Result<Action, DropReason> {
    frame.store(0, &hop.macs)?;
    frame.store(size::<[u16; 6]>(), &family.ether_type().to_be())?;
    report::count(|counters| &mut counters.packets_in_xdp);
    Ok(frame.send_out_of(hop.exit))
}
