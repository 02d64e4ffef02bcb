//! Takes a flow's packets past the stack, once that has shown what it does to them.

mod entry;
mod forward;
mod grant;
mod witness;

pub use grant::judge_witness;
use proxy_common::{
    base::platform::Shared,
    features::offload::{Cell, Place, Side, Stage, Way},
    node::{LOOPBACK, shortcuts::Generation},
};
pub use witness::note_witness;

use crate::{
    kernel::{Buffer, Clock, Frame, Lookup, Single, Skb, Verdict},
    maps::{CELLS, SETTINGS, SHORTCUTS},
    parse::Packet,
};

pub enum Arrival {
    Stack,
    /// If it is still on its way to the stack after the other stages, call [`note_witness`].
    Witness,
    Forwarded(Verdict),
}

/// Forwards a frame at ingress if it has a lease. Most others cost no call.
pub fn arrive(skb: Skb, packet: &Packet, clock: &mut Clock) -> Arrival {
    let is_on = Buffer::is_readable() && SETTINGS.value().is_some_and(|it| it.view().offload.is_on);
    if !is_on || !packet.is_plain || skb.device() == LOOPBACK {
        return Arrival::Stack;
    }
    let (now, place) = (clock.moment(), Place::of(&packet.key));
    let Some(cell) = CELLS.find(&place.cell()) else { return Arrival::Stack };
    let before = cell.read(|cell| *cell);
    let (way, after) = before.admit(place, packet.segment.signal, now);
    if after != before {
        cell.write(|cell| *cell = after);
    }
    match way {
        Way::Stack => Arrival::Stack,
        Way::Witness => Arrival::Witness,
        Way::Reopen => {
            entry::make_way(skb, packet);
            Arrival::Stack
        }
        Way::Lease => match forward::forward_leased(skb, packet, clock, place.hash) {
            Verdict::Pass => {
                // Later packets must not overtake this one.
                cell.write(|cell| *cell = Cell::new(place, Stage::Approved));
                Arrival::Witness
            }
            verdict => Arrival::Forwarded(verdict),
        },
    }
}

fn generation() -> Generation {
    SHORTCUTS.value().map_or(Generation::default(), |shortcuts| shortcuts.view().generation)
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
