//! From bytes to one description of a packet.

mod fragments;
mod ip;
mod quote;
mod transport;
pub mod wire;

use proxy_common::{
    base::net::{Family, Peer, Protocol},
    catalog::Link,
    flow::{FlowKey, Hook, Segment, Signal},
};
pub use quote::Quote;
use wire::{Ports, Tcp, Udp, size};

use crate::kernel::{Frame, Skb};

#[repr(u8)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Content {
    Transport,
    /// The packet has ports, but not the rest of its header.
    Truncated,
    /// The packet has more extension headers than IPv6 allows, and they hide its ports.
    Opaque,
    /// A later fragment that has come before the first, which has the ports.
    EarlyFragment,
    IcmpError,
    IcmpRedirect,
}

#[repr(u8)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fragment {
    Whole,
    First,
    Later,
}

#[repr(C)]
pub struct Packet {
    /// An ICMP error has only the addresses and the hook.
    pub key: FlowKey,
    pub segment: Segment,
    /// The backend that the first node has chosen, if `was_decapsulated`.
    pub named_backend: Peer,
    /// The offsets of the IP header, of the transport header, of what that carries, and of the end.
    pub network: u32,
    pub transport: u32,
    payload: u32,
    pub end: u32,
    fragment_id: u32,
    pub family: Family,
    pub content: Content,
    pub fragment: Fragment,
    ip_protocol: u8,
    pub hop_limit: u8,
    /// DSCP and ECN.
    pub traffic_class: u8,
    /// False for UDP without one, and for SCTP whose CRC the device has yet to fill in.
    pub has_checksum: bool,
    /// Whether the packet is unfragmented TCP or UDP right behind the IP header, and
    /// [`Frame::peek`] reaches both.
    pub is_plain: bool,
    pub was_decapsulated: bool,
}

impl Packet {
    /// Returns false for anything that cannot belong to a flow, and for [`Content::EarlyFragment`].
    pub fn parse(&mut self, frame: impl Frame, hook: Hook, link: Link, family: Family) -> bool {
        self.parse_if_plain(frame, hook, link, family) || self.parse_any(frame).is_some()
    }

    pub fn parse_if_plain(
        &mut self,
        frame: impl Frame,
        hook: Hook,
        link: Link,
        family: Family,
    ) -> bool {
        let network = wire::link_header_len(link);
        (self.key.hook, self.was_decapsulated) = (hook, false);
        (self.network, self.family, self.content) = (network, family, Content::Transport);
        self.is_plain = self.parse_plain(frame, network, family).is_some();
        self.is_plain
    }

    /// Whether the packet is no fragment, and has neither IP options nor extension headers.
    pub fn is_simple(&self) -> bool {
        self.transport - self.network == wire::ip_header_len(self.family)
            && self.fragment == Fragment::Whole
    }

    /// Makes a packet plain whose driver has left its transport header in a page of its own, as gve
    /// does. Returns whether it is plain.
    pub fn make_plain(&mut self, skb: Skb) -> bool {
        if !self.is_plain && self.content == Content::Transport && self.is_simple() {
            self.is_plain = match self.key.protocol {
                Protocol::Tcp => skb.pull(self.transport + size::<Tcp>()).is_ok(),
                Protocol::Udp => skb.pull(self.transport + size::<Udp>()).is_ok(),
                Protocol::Sctp => false,
            };
        }
        self.is_plain
    }

    pub fn may_open_flow(&self) -> bool {
        matches!(self.segment.signal, Signal::Syn | Signal::Datagram)
    }

    pub fn has_tcp_options(&self) -> bool {
        self.payload > self.transport + size::<Tcp>()
    }

    pub fn is_icmp(&self) -> bool {
        self.content == Content::IcmpError || self.content == Content::IcmpRedirect
    }

    pub fn has_link_header(&self) -> bool {
        self.network != 0
    }

    /// The size that a route's MTU must allow. A GSO packet leaves as segments of `segment_size`
    /// bytes, each with all of its headers and their options.
    pub fn size_on_wire(&self, segment_size: Option<u32>, mtu_so_far: u32) -> u16 {
        let size = match segment_size {
            // All fragments must take one path, or a reassembly on it waits for ever.
            _ if self.fragment != Fragment::Whole => mtu_so_far,
            Some(segment) if !self.is_icmp() => self.payload - self.network + segment,
            _ => self.end - self.network,
        };
        size.min(u16::MAX.into()) as u16
    }

    /// Nearly every packet is plain, and parsing those makes no BPF-to-BPF call.
    fn parse_plain(&mut self, frame: impl Frame, network: u32, family: Family) -> Option<()> {
        match family {
            Family::V4 => self.read_ipv4(frame, &frame.peek(network)?)?,
            Family::V6 => self.read_ipv6(frame, &frame.peek(network)?)?,
        }
        let transport = network + wire::ip_header_len(family);
        if self.transport != transport || self.fragment != Fragment::Whole {
            return None;
        }
        self.key.protocol = self.protocol()?;
        match self.key.protocol {
            Protocol::Tcp if self.holds::<Tcp>() => self.read_tcp(&frame.peek(transport)?),
            Protocol::Udp if self.holds::<Udp>() => self.read_udp(&frame.peek(transport)?),
            _ => return None,
        }
        Some(())
    }

    #[inline(never)]
    fn parse_any(&mut self, frame: impl Frame) -> Option<()> {
        self.parse_ip(frame)?;
        if self.content == Content::Opaque {
            return Some(());
        }
        if self.fragment == Fragment::Later {
            return self.recall_ports();
        }
        let Some(protocol) = self.protocol() else { return self.parse_icmp(frame) };
        self.key.protocol = protocol;
        let parsed = match protocol {
            Protocol::Tcp => self.header(frame).map(|tcp| self.read_tcp(&tcp)),
            Protocol::Udp => self.header(frame).map(|udp| self.read_udp(&udp)),
            Protocol::Sctp => self.parse_sctp(frame),
        };
        if parsed.is_none() {
            // A truncated header counts as opening a flow, so that it cannot slip past a frontend's
            // source ranges.
            frame.load::<Ports>(self.transport)?.write_to(&mut self.key);
            (self.content, self.segment.signal) = (Content::Truncated, Signal::Syn);
        } else if self.fragment == Fragment::First {
            self.remember_ports();
        }
        Some(())
    }

    fn protocol(&self) -> Option<Protocol> {
        bytemuck::checked::try_cast(self.ip_protocol).ok()
    }
}
