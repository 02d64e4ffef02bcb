//! Shows the kernel's IPsec policies the addresses that a packet has on the wire.
//!
//! Netfilter looks them up again after its NAT. We cannot, so such a packet is translated in full
//! and then routed afresh, as if it had arrived on the loopback device.

use proxy_common::{
    base::drop::DropReason,
    flow::{FlowKind, Step, table::Translation},
    node::{LOOPBACK, Mac, nat::UNTRACKED_MAC},
};

use super::address_frame;
use crate::{
    choose::{has_ipsec_policy, is_local},
    kernel::{Single, Skb, Verdict},
    maps::SETTINGS,
    marks,
    parse::Packet,
};

/// Whether a forwarded packet at ingress is for, or from, a peer that knows the flow by addresses
/// other than those that the stack would see.
pub fn needs_policy(packet: &Packet, translation: &Translation) -> bool {
    SETTINGS.value().is_some_and(|it| it.view().nat.has_ipsec)
        && involves_ipsec_peer(packet, translation)
}

#[inline(never)]
fn involves_ipsec_peer(packet: &Packet, translation: &Translation) -> bool {
    let (from, to) = (&packet.key.src, &translation.to.dst);
    let (client, backend) = if translation.step == Step::Dnat { (from, to) } else { (to, from) };
    // The node's own answers have met the policies before they reach a hook.
    translation.kind == FlowKind::Forwarded
        && !is_local(backend)
        && (has_ipsec_policy(client) || (translation.is_masqueraded && has_ipsec_policy(backend)))
}

pub fn through_stack(skb: Skb, packet: &Packet) -> Result<Verdict, DropReason> {
    address_frame(skb, packet, Mac::default(), Mac { octets: UNTRACKED_MAC })?;
    marks::set_translated(skb);
    skb.receive_on(LOOPBACK)
}
