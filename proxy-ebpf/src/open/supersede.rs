//! Ends a flow of our table whose tuple a new connection wants, or whose backend has gone.

use proxy_common::{
    base::{
        drop::DropReason,
        net::Protocol,
        platform::{Platform, Shared},
    },
    choose::Target,
    flow::{
        Flow, FlowKind, Signal, SynEffect, TupleState,
        table::{self as flows, FlowTable, SourcePort, Translation},
    },
    node::nat::Engine,
};

use super::OPENING;
use crate::{
    choose::is_local,
    features::dsr,
    flow::{Record, epoch, has_moved},
    kernel::{Kernel, global},
    parse::Packet,
    report,
};

global! {
    /// Ends the flow that was found if the packet should open another. Returns what becomes of the
    /// client's port then, or `None` if the flow stays.
    pub fn supersede_flow(
        packet: &Packet,
        found: &Translation
    ) -> Result<Option<SourcePort>, DropReason> {
        OPENING.with(|it| reconsider(packet, found, &mut it.target))
    }
}

fn reconsider(
    packet: &Packet,
    found: &Translation,
    target: &mut Target,
) -> Result<Option<SourcePort>, DropReason> {
    let (epoch, now) = (epoch(), Kernel.now());
    if let Some(record) = Kernel.record(found.owner.flow) {
        let syn_effect = match packet.segment.signal {
            _ if has_moved(packet, found) => SynEffect::Ends,
            Signal::Syn => record.read(|flow| flow.syn_effect(&packet.segment, now)),
            _ => SynEffect::StaysIfServed,
        };
        if syn_effect == SynEffect::Stays
            || (syn_effect == SynEffect::StaysIfServed && is_served(record, packet, target))
        {
            found.update(record, |flow| flow.epoch = epoch);
            return Ok(None);
        }
    }
    if flows::supersede(Kernel, found.owner)? && packet.key.protocol == Protocol::Udp {
        report::stale(packet.family);
    }
    Ok(Some(if found.tuple_state == TupleState::Collided {
        SourcePort::Replaced
    } else {
        SourcePort::Kept
    }))
}

/// Whether the flow's backend still serves its frontend, and its SNAT address is still the node's.
#[inline(never)]
fn is_served(record: Record, packet: &Packet, target: &mut Target) -> bool {
    record.read(|flow| {
        let Flow { original, translated, .. } = flow;
        if packet.was_decapsulated {
            return dsr::has_backend(flow);
        }
        flow.kind == FlowKind::NullBinding
            || (target
                .find(Kernel, &original.dst, original.dst_port, original.protocol, Engine::Bpf)
                .is_ok()
                && target.still_serves(Kernel, flow.service, translated.destination())
                && flow.snat_address().is_none_or(is_local)
                && (flow.kind != FlowKind::Encapsulated || dsr::is_node_up(&flow.snat.addr)))
    })
}
