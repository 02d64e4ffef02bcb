//! Direct return at the first node: encapsulation for the backend's node.

use core::ops::Range;

use proxy_common::{
    base::{
        drop::DropReason,
        net::{Family, Port, Protocol},
    },
    features::dsr::{self, EncapHeader, EncapKey, MessageType, PORT},
    flow::{FlowKey, Step, table::Translation},
    node::LOOPBACK,
    service::flow_hash,
};

use super::fragments::{self, HEAD_SIZE};
use crate::{
    deliver::{self, Exit, Refusals},
    flow::{self, Record},
    kernel::{Both, Clock, Frame, Lookup, RouteQuery, Routing, Single, Skb, Verdict, global},
    maps::{PEERS, SETTINGS, scratch},
    marks,
    parse::{
        Content, Packet,
        wire::{self, Ipv4, Ipv6, Ports, Udp, size},
    },
    report::{self, Dropped},
};

/// The addresses, ports and key of the datagram that encapsulates a packet.
#[repr(C)]
pub struct OuterHeader {
    pub key: FlowKey,
    encap_key: EncapKey,
}

impl OuterHeader {
    /// Addresses the header to the backend's node. Fails if the agent has forgotten that node.
    pub fn address(&mut self, flow: &Translation) -> Option<()> {
        let (settings, key) = (SETTINGS.value()?, &mut self.key);
        key.src = if flow.backend_node.family() == Family::V4 {
            settings.view().dsr.source_v4
        } else {
            settings.view().dsr.source_v6
        };
        (key.dst, key.dst_port, key.protocol) = (flow.backend_node, PORT, Protocol::Udp);
        self.encap_key = PEERS.find(&key.dst)?.view().outbound_key;
        // The source port varies by flow, because ECMP and RSS hash it.
        key.src_port = Port::new(0xc000 | flow_hash(&flow.to.src, flow.to.src_port) as u16);
        Some(())
    }

    /// Encapsulates the IP packet in this part of a frame, for the backend in `to`.
    pub fn encapsulate(
        &self,
        frame: impl Frame,
        Range { start: network, end }: Range<u32>,
        packet: &Packet,
        to: &FlowKey,
    ) -> Result<(), DropReason> {
        // ECN is left off, since a mark on the outer header would be lost in decapsulation.
        let (ends, class) = ((&self.key.src, &self.key.dst), packet.traffic_class & !3);
        let payload = |family| end - network + dsr::overhead(family) - wire::ip_header_len(family);
        let header = |family| {
            // The outer UDP header has no checksum, as in other tunnels. The inner packet has its
            // own.
            let length = wire::length_field(payload(family));
            let udp = Udp { ports: Ports::of(&self.key), length, checksum: [0; 2] };
            let port = to.dst_port.number.to_be_bytes();
            Both::new(
                udp,
                EncapHeader { encap_key: self.encap_key, message_type: MessageType::PACKET, port },
            )
        };
        frame.make_room(dsr::overhead(packet.family), packet.family)?;
        report::count(|counters| &mut counters.packets_encapsulated);
        if packet.family == Family::V4 {
            let ip = Ipv4::new(ends, Protocol::Udp as u8, payload(Family::V4), class);
            frame.store_summed(network, &ip)?;
            frame.store_summed(
                network + size::<Ipv4>(),
                &Both::new(header(Family::V4), to.dst.words()[3]),
            )
        } else {
            let ip = Ipv6::new(ends, Protocol::Udp as u8, payload(Family::V6), class);
            frame.store_summed(network, &ip)?;
            frame.store_summed(
                network + size::<Ipv6>(),
                &Both::new(header(Family::V6), to.dst.words()),
            )
        }
    }
}

/// Sends a request, or an ICMP error about a reply, to the backend's node as it is.
pub fn send_encapsulated(
    skb: Skb,
    record: Record,
    translation: &Translation,
    (packet, clock, refusals): (&Packet, &mut Clock, &mut Refusals),
) -> Result<Verdict, Dropped> {
    match packet.content {
        _ if translation.step != Step::Dnat => return Ok(Verdict::Pass),
        Content::Transport => flow::track(packet, record, translation, clock),
        Content::IcmpError => {}
        Content::IcmpRedirect => return Err(flow::dropped(record, DropReason::IcmpRedirect)),
        _ => return Err(flow::dropped(record, DropReason::Malformed)),
    }
    match encap_packet(skb, packet, translation).map_err(|reason| flow::dropped(record, reason)) {
        Err(dropped) if dropped.reason() == DropReason::TooBig => {
            Ok(deliver::refuse_size(skb, packet, refusals, room(packet.family)))
        }
        outcome => outcome,
    }
}

scratch!(LOCALS, "encap_locals", Locals);

global! {
    /// Encapsulates a packet, and sends it to the backend's node.
    fn encap_packet(skb: Skb, packet: &Packet, flow: &Translation) -> Result<Verdict, DropReason> {
        LOCALS.with(|locals| locals.send(skb, packet, flow))
    }
}

/// After [`DropReason::TooBig`], the largest packet that can be encapsulated.
fn room(family: Family) -> u32 {
    LOCALS.borrow(|locals| locals.room(family)).unwrap_or(0)
}

/// The locals of [`encap_packet`].
#[repr(C)]
struct Locals {
    outer: OuterHeader,
    route: RouteQuery,
}

impl Locals {
    fn room(&self, family: Family) -> u32 {
        self.route.mtu().saturating_sub(dsr::overhead(family))
    }

    /// Routes the outer header for an inner packet of `size` bytes.
    fn find_route(&mut self, skb: Skb, family: Family, size: u16) -> Result<Exit, Routing> {
        let size = size.saturating_add(dsr::overhead(family) as u16);
        Exit::find(skb, &mut self.route, &self.outer.key, LOOPBACK, size)
    }

    fn send(
        &mut self,
        skb: Skb,
        packet: &Packet,
        flow: &Translation,
    ) -> Result<Verdict, DropReason> {
        self.outer.address(flow).ok_or(DropReason::Changing)?;
        let (family, mut end) = (packet.family, packet.end);
        let size = packet.size_on_wire(skb.segment_size(), end - packet.network);
        let mut exit = self.find_route(skb, family, size);
        if exit == Err(Routing::TooBig) {
            fragments::split(skb, packet, self.room(family))?;
            end = packet.network + HEAD_SIZE;
            exit = self.find_route(skb, family, HEAD_SIZE as u16);
        }
        let exit = exit.map_err(|_| DropReason::RewriteFailed)?.through_device();
        self.outer.encapsulate(skb, packet.network..end, packet, &flow.to)?;
        marks::set_translated(skb);
        exit.send(skb, packet, &self.route)
    }
}
