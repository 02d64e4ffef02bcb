//! Sends a packet on where the stack would not: past it, anew through it, or back as a refusal.

mod exit;
mod ipsec;
mod neighbours;
mod node;
mod refuse;

pub use exit::Exit;
pub use ipsec::{needs_policy, through_stack};
pub use node::{to_backend, to_stack_at};
use proxy_common::{
    base::{drop::DropReason, net::IfIndex},
    node::Mac,
};
pub use refuse::{Refusals, is_offloaded, refuse, refuse_size, send_back};

use crate::{
    kernel::{Frame, Lookup, Skb, Verdict},
    maps::DEVICES,
    marks,
    parse::{
        Packet,
        wire::{Ethernet, size},
    },
};

/// Has a switch bring a reply to the node, so that conntrack sees both directions of its flow.
#[inline(never)]
pub fn to_gateway(skb: Skb, gateway: IfIndex) -> Result<Verdict, DropReason> {
    if let Some(port) =
        DEVICES.find(&skb.device()).filter(|it| it.view().routed == gateway && it.view().ethernet)
    {
        let mac = port.view().mac;
        skb.store(0, &mac.octets)?;
    }
    Ok(Verdict::Pass)
}

/// Makes a translated packet arrive on a device.
fn receive_on(skb: Skb, packet: &Packet, index: IfIndex) -> Result<Verdict, DropReason> {
    // If the device has gone, the packet's own is the best that is left.
    let Some(device) = DEVICES.find(&index) else { return Ok(Verdict::Pass) };
    if device.view().ethernet {
        address_frame(skb, packet, device.view().mac, Mac::default())?;
    }
    marks::set_translated_for_ingress(skb);
    skb.receive_on(index)
}

/// Writes the Ethernet header, adding one if the packet came without.
fn address_frame(skb: Skb, packet: &Packet, dst: Mac, src: Mac) -> Result<(), DropReason> {
    if !packet.has_link_header() {
        skb.prepend(size::<Ethernet>())?;
    }
    skb.store(0, &Ethernet::new(dst.octets, src.octets, packet.family))
}
