//! From bytes to one description of a packet.

use proxy_common::{
    flow::{FlowKey, FragmentKey, FragmentPorts, Segment, Seq, Signal},
    net::{Addr, Family, Protocol},
};

use super::wire::{self, Be32, Extension, Icmp, Ipv4, Ipv6, Ports, Sctp, Tcp, Udp, size};
use crate::{
    kernel::{Lookup, Skb},
    maps::FRAGMENTS,
};

#[repr(u8)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Content {
    Transport,
    /// It has ports, but not the rest of its header.
    Truncated,
    /// It has more extension headers than IPv6 allows, and they hide its ports.
    Opaque,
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
    /// The offsets of the IP header, of what it carries, and of its end.
    pub network: u32,
    pub transport: u32,
    pub end: u32,
    fragment_id: u32,
    pub family: Family,
    pub content: Content,
    pub fragment: Fragment,
    ip_protocol: u8,
    pub hop_limit: u8,
    /// False for UDP without one, and for SCTP whose CRC the device has yet to fill in.
    pub has_checksum: bool,
}

impl Packet {
    /// Returns false for anything that cannot belong to a flow.
    #[inline(always)]
    pub fn parse(&mut self, skb: Skb, network: u32, family: Family) -> bool {
        self.parse_whole(skb, network, family).is_some()
    }

    /// Parses what an ICMP error quotes, of which only eight transport bytes are certain.
    #[inline(always)]
    pub fn parse_quote(&mut self, skb: Skb, network: u32, family: Family) -> Option<()> {
        self.parse_ip(skb, network, family)?;
        self.key.protocol = self.protocol().filter(|_| self.fragment != Fragment::Later)?;
        skb.load::<Ports>(self.transport)?.write_to(&mut self.key);
        Some(())
    }

    #[inline(always)]
    pub fn is_icmp(&self) -> bool {
        self.content == Content::IcmpError || self.content == Content::IcmpRedirect
    }

    #[inline(always)]
    fn parse_whole(&mut self, skb: Skb, network: u32, family: Family) -> Option<()> {
        self.content = Content::Transport;
        self.parse_ip(skb, network, family)?;
        if self.content == Content::Opaque {
            return Some(());
        }
        if self.fragment == Fragment::Later {
            return self.recall_ports();
        }
        let Some(protocol) = self.protocol() else { return self.parse_icmp(skb) };
        self.key.protocol = protocol;
        let parsed = match protocol {
            Protocol::Tcp => self.parse_tcp(skb),
            Protocol::Udp => self.parse_udp(skb),
            Protocol::Sctp => self.parse_sctp(skb),
        };
        if parsed.is_none() {
            // It counts as opening a flow, so that it cannot slip past a frontend's source ranges.
            skb.load::<Ports>(self.transport)?.write_to(&mut self.key);
            (self.content, self.segment.signal) = (Content::Truncated, Signal::Syn);
        } else if self.fragment == Fragment::First {
            self.remember_ports();
        }
        Some(())
    }

    #[inline(always)]
    fn protocol(&self) -> Option<Protocol> {
        bytemuck::checked::try_cast(self.ip_protocol).ok()
    }

    #[inline(always)]
    fn parse_ip(&mut self, skb: Skb, network: u32, family: Family) -> Option<()> {
        (self.network, self.family) = (network, family);
        match family {
            Family::V4 => self.parse_ipv4(skb, network),
            Family::V6 => self.parse_ipv6(skb, network),
        }
    }

    #[inline(always)]
    fn parse_ipv4(&mut self, skb: Skb, network: u32) -> Option<()> {
        let ip: Ipv4 = skb.load(network)?;
        if !(0x45..=0x4f).contains(&ip.version_and_length) {
            return None;
        }
        (self.key.src, self.key.dst) = (Addr::from_v4_word(ip.src), Addr::from_v4_word(ip.dst));
        self.transport = network + u32::from(ip.version_and_length & 0xf) * 4;
        self.end = end_of(skb, network, ip.total_length.get());
        (self.ip_protocol, self.hop_limit) = (ip.protocol, ip.ttl);
        self.fragment = Fragment::of(ip.fragment.get() & 0x1fff, ip.fragment.get() & 0x2000);
        self.fragment_id = ip.id.get().into();
        Some(())
    }

    #[inline(always)]
    fn parse_ipv6(&mut self, skb: Skb, network: u32) -> Option<()> {
        let ip: Ipv6 = skb.load(network)?;
        (self.key.src, self.key.dst) = (Addr::from_words(ip.src), Addr::from_words(ip.dst));
        // On the wire, a mapped address would pose as an IPv4 one.
        let mapped = self.key.src.family() == Family::V4 || self.key.dst.family() == Family::V4;
        if mapped || ip.version_and_label.get() >> 28 != 6 {
            return None;
        }
        self.transport = network + size::<Ipv6>();
        self.end = end_of(skb, self.transport, ip.payload_length.get());
        (self.ip_protocol, self.hop_limit) = (ip.next_header, ip.hop_limit);
        self.fragment = Fragment::Whole;
        if self.protocol().is_some() { Some(()) } else { self.skip_extensions(skb) }
    }

    #[inline(never)]
    fn skip_extensions(&mut self, skb: Skb) -> Option<()> {
        const HOP_BY_HOP: u8 = 0;
        const ROUTING: u8 = 43;
        const FRAGMENT: u8 = 44;
        const DESTINATION: u8 = 60;
        const MOST_HEADERS: u32 = 8;
        for _ in 0..MOST_HEADERS {
            let kind = self.ip_protocol;
            if !matches!(kind, HOP_BY_HOP | ROUTING | FRAGMENT | DESTINATION)
                || self.fragment == Fragment::Later
            {
                return Some(());
            }
            let header: Extension = skb.load(self.transport)?;
            let detail = header.detail.get();
            self.ip_protocol = header.next_header;
            self.transport += size::<Extension>();
            match kind {
                FRAGMENT => {
                    (self.fragment, self.fragment_id) =
                        (Fragment::of(detail >> 3, detail & 1), header.id);
                }
                // With segments left, the destination is a waypoint and not the frontend.
                ROUTING if detail & 0xff != 0 => return None,
                _ => self.transport += u32::from(header.length) * 8,
            }
        }
        self.content = Content::Opaque;
        Some(())
    }

    /// Loads a transport header that lies within the IP packet, not in its frame's padding.
    #[inline(always)]
    fn header<T: bytemuck::Pod>(&self, skb: Skb) -> Option<T> {
        if self.transport + size::<T>() > self.end { None } else { skb.load(self.transport) }
    }

    #[inline(always)]
    fn parse_tcp(&mut self, skb: Skb) -> Option<()> {
        let tcp: Tcp = self.header(skb)?;
        tcp.ports.write_to(&mut self.key);
        self.has_checksum = true;
        let payload = self.end.wrapping_sub(self.transport + u32::from(tcp.data_offset >> 4) * 4);
        let flags = u32::from(tcp.flags);
        let length = payload.wrapping_add(flags & 1).wrapping_add(flags >> 1 & 1);
        self.segment.seq = tcp.seq.seq();
        self.segment.ack = tcp.ack.seq();
        self.segment.next = Seq { number: tcp.seq.get().wrapping_add(length) };
        let has = |flag| tcp.flags & flag != 0;
        self.segment.signal = match () {
            () if has(Tcp::RST) => Signal::Reset,
            () if has(Tcp::SYN) && has(Tcp::ACK) => Signal::SynAck,
            () if has(Tcp::SYN) => Signal::Syn,
            () if !has(Tcp::ACK) => Signal::None,
            () if has(Tcp::FIN) => Signal::Fin,
            () => Signal::Ack,
        };
        Some(())
    }

    #[inline(always)]
    fn parse_udp(&mut self, skb: Skb) -> Option<()> {
        let udp: Udp = self.header(skb)?;
        udp.ports.write_to(&mut self.key);
        self.has_checksum = u16::from_ne_bytes(udp.checksum) != 0;
        self.segment.signal = Signal::Datagram;
        Some(())
    }

    /// The verification tag stands in for sequence numbers: it is what a forger must guess.
    #[inline(never)]
    fn parse_sctp(&mut self, skb: Skb) -> Option<()> {
        let sctp: Sctp = self.header(skb)?;
        sctp.ports.write_to(&mut self.key);
        self.has_checksum = u32::from_ne_bytes(sctp.crc) != 0;
        let (signal, tag) = match sctp.chunk_type {
            Sctp::INIT => (Signal::Syn, skb.load::<Be32>(self.transport + size::<Sctp>())?.seq()),
            // Anyone's INIT gets one. Only the chunk after it shows that the client is real.
            Sctp::INIT_ACK => (Signal::None, sctp.tag.seq()),
            Sctp::ABORT | Sctp::SHUTDOWN_COMPLETE => (Signal::Reset, sctp.tag.seq()),
            _ => (Signal::Ack, sctp.tag.seq()),
        };
        self.segment = Segment { seq: tag, ack: tag, next: tag, signal, _pad: [0; 3] };
        Some(())
    }

    #[inline(never)]
    fn parse_icmp(&mut self, skb: Skb) -> Option<()> {
        let icmp: Icmp = self.header(skb).filter(|_| self.fragment == Fragment::Whole)?;
        self.content = match (self.family, self.ip_protocol, icmp.kind) {
            // Unreachable, too big, time exceeded and parameter problem.
            (Family::V4, wire::ICMP, 3 | 11 | 12) | (Family::V6, wire::ICMPV6, 1..=4) => {
                Content::IcmpError
            }
            (Family::V4, wire::ICMP, 5) => Content::IcmpRedirect,
            _ => return None,
        };
        Some(())
    }

    #[inline(always)]
    fn fragment_key(&self) -> FragmentKey {
        let ipv4_protocol = if self.family == Family::V4 { self.ip_protocol } else { 0 };
        let FlowKey { src, dst, .. } = self.key;
        FragmentKey { src, dst, id: self.fragment_id, ipv4_protocol, _pad: [0; 3] }
    }

    #[inline(never)]
    fn remember_ports(&self) {
        let FlowKey { src_port, dst_port, protocol, .. } = self.key;
        // The map makes room by itself, so this fails only under contention, and loses a datagram.
        let _ = FRAGMENTS.insert(
            self.fragment_key(),
            FragmentPorts { src_port, dst_port, protocol, _pad: 0 },
            0,
        );
    }

    #[inline(never)]
    fn recall_ports(&mut self) -> Option<()> {
        let first = FRAGMENTS.find(&self.fragment_key())?;
        (self.key.src_port, self.key.dst_port) = (first.src_port, first.dst_port);
        self.key.protocol = first.protocol;
        self.segment.signal = Signal::None;
        Some(())
    }
}

impl Fragment {
    #[inline(always)]
    fn of(offset: u16, more_flag: u16) -> Self {
        match (offset, more_flag) {
            (0, 0) => Self::Whole,
            (0, _) => Self::First,
            _ => Self::Later,
        }
    }
}

/// An aggregate of more than 64 KiB has a length of zero.
#[inline(always)]
fn end_of(skb: Skb, start: u32, length: u16) -> u32 {
    if length == 0 { skb.len() } else { start + u32::from(length) }
}
