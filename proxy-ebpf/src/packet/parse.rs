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
    /// Whether it is whole TCP or UDP right behind the IP header, and [`Skb::peek`] reaches both.
    pub is_plain: bool,
}

impl Packet {
    /// Returns false for anything that cannot belong to a flow.
    #[inline(always)]
    pub fn parse(&mut self, skb: Skb, network: u32, family: Family) -> bool {
        (self.network, self.family, self.content) = (network, family, Content::Transport);
        self.is_plain = self.parse_plain(skb, network, family).is_some();
        self.is_plain || self.parse_any(skb).is_some()
    }

    /// Parses what an ICMP error quotes, of which only eight transport bytes are certain.
    #[inline(always)]
    pub fn parse_quote(&mut self, skb: Skb, network: u32, family: Family) -> Option<()> {
        (self.network, self.family) = (network, family);
        self.parse_ip(skb)?;
        self.key.protocol = self.protocol().filter(|_| self.fragment != Fragment::Later)?;
        skb.load::<Ports>(self.transport)?.write_to(&mut self.key);
        Some(())
    }

    #[inline(always)]
    pub fn is_icmp(&self) -> bool {
        self.content == Content::IcmpError || self.content == Content::IcmpRedirect
    }

    /// Nearly every packet is plain, and this way makes no call.
    #[inline(always)]
    fn parse_plain(&mut self, skb: Skb, network: u32, family: Family) -> Option<()> {
        match family {
            Family::V4 => self.read_ipv4(skb, &skb.peek(network)?)?,
            Family::V6 => self.read_ipv6(skb, &skb.peek(network)?)?,
        }
        let transport = network + wire::ip_header_len(family);
        if self.transport != transport || self.fragment != Fragment::Whole {
            return None;
        }
        self.key.protocol = self.protocol()?;
        match self.key.protocol {
            Protocol::Tcp if self.holds::<Tcp>() => self.read_tcp(&skb.peek(transport)?),
            Protocol::Udp if self.holds::<Udp>() => self.read_udp(&skb.peek(transport)?),
            _ => return None,
        }
        Some(())
    }

    #[inline(never)]
    fn parse_any(&mut self, skb: Skb) -> Option<()> {
        self.parse_ip(skb)?;
        if self.content == Content::Opaque {
            return Some(());
        }
        if self.fragment == Fragment::Later {
            return self.recall_ports();
        }
        let Some(protocol) = self.protocol() else { return self.parse_icmp(skb) };
        self.key.protocol = protocol;
        let parsed = match protocol {
            Protocol::Tcp => self.header(skb).map(|tcp| self.read_tcp(&tcp)),
            Protocol::Udp => self.header(skb).map(|udp| self.read_udp(&udp)),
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
    fn parse_ip(&mut self, skb: Skb) -> Option<()> {
        if self.family == Family::V4 {
            return self.read_ipv4(skb, &skb.load(self.network)?);
        }
        self.read_ipv6(skb, &skb.load(self.network)?)?;
        if self.protocol().is_some() { Some(()) } else { self.skip_extensions(skb) }
    }

    #[inline(always)]
    fn read_ipv4(&mut self, skb: Skb, ip: &Ipv4) -> Option<()> {
        if !(0x45..=0x4f).contains(&ip.version_and_length) {
            return None;
        }
        (self.key.src, self.key.dst) = (Addr::from_v4_word(ip.src), Addr::from_v4_word(ip.dst));
        self.transport = self.network + u32::from(ip.version_and_length & 0xf) * 4;
        self.end = end_of(skb, self.network, ip.total_length.get());
        (self.ip_protocol, self.hop_limit) = (ip.protocol, ip.ttl);
        self.fragment = Fragment::of(ip.fragment.get() & 0x1fff, ip.fragment.get() & 0x2000);
        self.fragment_id = ip.id.get().into();
        Some(())
    }

    #[inline(always)]
    fn read_ipv6(&mut self, skb: Skb, ip: &Ipv6) -> Option<()> {
        (self.key.src, self.key.dst) = (Addr::from_words(ip.src), Addr::from_words(ip.dst));
        // On the wire, a mapped address would pose as an IPv4 one.
        let mapped = self.key.src.family() == Family::V4 || self.key.dst.family() == Family::V4;
        if mapped || ip.version_and_label.get() >> 28 != 6 {
            return None;
        }
        self.transport = self.network + size::<Ipv6>();
        self.end = end_of(skb, self.transport, ip.payload_length.get());
        (self.ip_protocol, self.hop_limit) = (ip.next_header, ip.hop_limit);
        self.fragment = Fragment::Whole;
        Some(())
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

    /// Whether a transport header lies within the IP packet, and not in its frame's padding.
    #[inline(always)]
    fn holds<T>(&self) -> bool {
        self.transport + size::<T>() <= self.end
    }

    #[inline(always)]
    fn header<T: bytemuck::Pod>(&self, skb: Skb) -> Option<T> {
        if self.holds::<T>() { skb.load(self.transport) } else { None }
    }

    #[inline(always)]
    fn read_tcp(&mut self, tcp: &Tcp) {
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
    }

    #[inline(always)]
    fn read_udp(&mut self, udp: &Udp) {
        udp.ports.write_to(&mut self.key);
        self.has_checksum = u16::from_ne_bytes(udp.checksum) != 0;
        self.segment.signal = Signal::Datagram;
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
