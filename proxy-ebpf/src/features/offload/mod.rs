//! Forwards a flow's packets past the stack, once a sample has shown what the stack does to them.

mod entry;
mod forward;
mod grant;
mod sample;

pub use grant::check_sample;
use proxy_common::{
    base::platform::Shared,
    features::offload::{Cell, FlowHash, Handling, Side, Stage},
    node::{
        LOOPBACK,
        shortcuts::{Generation, Permit},
    },
};
pub use sample::take_sample;

use crate::{
    kernel::{Buffer, Clock, Frame, Lookup, Single, Skb, Verdict},
    maps::{CELLS, SETTINGS, SHORTCUTS},
    parse::Packet,
};

pub enum Arrival {
    Stack,
    /// If the packet is still on its way to the stack after the other stages, call [`take_sample`].
    Sample,
    Forwarded(Verdict),
}

/// Forwards a frame at ingress if it has a lease. Most other frames cost no BPF-to-BPF call.
pub fn arrive(skb: Skb, packet: &mut Packet, clock: &mut Clock) -> Arrival {
    let is_on = Buffer::is_readable() && SETTINGS.value().is_some_and(|it| it.view().offload.is_on);
    if !is_on || skb.device() == LOOPBACK || !packet.make_plain(skb) {
        return Arrival::Stack;
    }
    let (now, flow_hash) = (clock.moment(), FlowHash::of(&packet.key));
    let Some(cell) = CELLS.find(&flow_hash.cell()) else { return Arrival::Stack };
    let before = cell.read(|cell| *cell);
    let (handling, after) = before.admit(flow_hash, packet.segment.signal, now);
    if after != before {
        cell.write(|cell| *cell = after);
    }
    match handling {
        Handling::Stack => Arrival::Stack,
        Handling::Sample => Arrival::Sample,
        Handling::Reopen => {
            entry::expire_for_new_syn(skb, packet);
            Arrival::Stack
        }
        Handling::Lease => match forward::forward_leased(skb, packet, clock, flow_hash.hash) {
            Verdict::Pass => {
                // Later packets must not overtake this one.
                cell.write(|cell| *cell = Cell::new(flow_hash, Stage::Approved));
                Arrival::Sample
            }
            verdict => Arrival::Forwarded(verdict),
        },
    }
}

fn generation() -> Generation {
    SHORTCUTS.value().map_or(Generation::default(), |shortcuts| shortcuts.view().generation)
}

/// Whether nftables has changed, and the agent has yet to hear of it. On a busy node, packets can
/// be quicker than the agent.
#[inline(never)]
fn has_unseen_rules(skb: Skb) -> bool {
    let shortcuts = SHORTCUTS.value().filter(|it| it.view().offload != Permit::Forced);
    let cursors = shortcuts.zip(skb.buffer().device().nftables_cursor());
    cursors.is_some_and(|(shortcuts, cursor)| shortcuts.view().cursor != cursor)
}

fn side_of(skb: Skb, packet: &Packet) -> Option<Side> {
    Some(Side {
        device: skb.device(),
        macs: skb.peek(0)?,
        size: packet.size_on_wire(skb.segment_size(), 0),
        hop_limit: packet.hop_limit,
        dscp: packet.traffic_class >> 2,
    })
}

fn cell(flow_hash: FlowHash) -> Cell {
    CELLS.copy_of(&flow_hash.cell()).unwrap_or_default()
}
