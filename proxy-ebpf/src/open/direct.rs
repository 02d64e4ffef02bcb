//! Opens the flows of direct return: at the first node, and at the backend's.

use proxy_common::{
    base::net::Protocol,
    choose::CommitMode,
    flow::{Hook, Signal, table::SourcePort},
    settings::Settings,
};

use super::{OPENING, Opening, dropped, need::UnknownPacket, table};
use crate::{
    features::dsr,
    kernel::{Single, Skb, global},
    maps::SETTINGS,
    parse::Packet,
    report::Dropped,
};

/// Opens a flow for a packet that was decapsulated, or for a connection that another first node has
/// begun. Returns whether it has.
pub(super) fn open(skb: Skb, packet: &Packet, port: SourcePort) -> Result<bool, Dropped> {
    let is_mid_stream = packet.key.protocol == Protocol::Tcp
        && !matches!(packet.segment.signal, Signal::None | Signal::Syn);
    let is_drafted = match packet.was_decapsulated {
        true => (is_mid_stream || packet.may_open_flow()) && draft_decapsulated(skb, packet),
        false => {
            is_mid_stream && choose_resumed(skb, packet) && {
                table::draft_flow(packet);
                plan_direct_return(skb, true)
            }
        }
    };
    if is_drafted {
        let added = table::add_flow(skb, packet, port == SourcePort::Kept);
        added.map_err(|reason| dropped(packet, reason))?;
    }
    Ok(is_drafted)
}

global! {
    fn draft_decapsulated(skb: Skb, packet: &Packet) -> bool {
        OPENING.with(|Opening { target, new_flow, draft, route, .. }| {
            dsr::draft_decapsulated(skb, packet, (target, new_flow), draft, route).is_some()
        })
    }
}

global! {
    fn choose_resumed(skb: Skb, packet: &Packet) -> bool {
        OPENING.with(|it| {
            it.find_resumable(skb, packet).is_some() && it.choose(packet, CommitMode::Final).is_ok()
        })
    }
}

global! {
    /// Makes the draft one of direct return, if that applies.
    pub(super) fn plan_direct_return(skb: Skb, is_resumed: bool) -> bool {
        OPENING.with(|Opening { target, new_flow, draft, .. }| {
            dsr::amend_draft(skb, (target, new_flow), draft, is_resumed).is_some()
        })
    }
}

impl Opening {
    /// Finds the frontend of a packet in mid-stream, if this node chooses for it as any other would.
    fn find_resumable(&mut self, skb: Skb, packet: &Packet) -> Option<()> {
        let settings = SETTINGS.value()?;
        let Settings { node: settings, nat, .. } = settings.view();
        let is_found =
            UnknownPacket { skb, hook: Hook::Ingress, packet, settings, nat }.look_up(self);
        let is_resumable =
            is_found && self.is_for_node && dsr::is_resumable(&self.target, &self.new_flow);
        (is_resumable && !(nat.consults_conntrack && self.is_in_conntrack(skb, packet)))
            .then_some(())
    }
}
