//! The IP header, with its options or extensions.

use proxy_common::base::net::{Addr, Family, Port};

use super::{
    Content, Fragment, Packet,
    wire::{Extension, Ipv4, Ipv6, size},
};
use crate::kernel::Frame;

impl Packet {
    pub(super) fn parse_ip(&mut self, frame: impl Frame) -> Option<()> {
        if self.family == Family::V4 {
            return self.read_ipv4(frame, &frame.load(self.network)?);
        }
        self.read_ipv6(frame, &frame.load(self.network)?)?;
        if self.protocol().is_some() { Some(()) } else { self.skip_extensions(frame) }
    }

    pub(super) fn read_ipv4(&mut self, frame: impl Frame, ip: &Ipv4) -> Option<()> {
        if !(0x45..=0x4f).contains(&ip.version_and_length) {
            return None;
        }
        (self.key.src, self.key.dst) = (Addr::from_v4_word(ip.src), Addr::from_v4_word(ip.dst));
        self.transport = self.network + u32::from(ip.version_and_length & 0xf) * 4;
        self.end = end_of(frame, self.network, ip.total_length.get());
        (self.ip_protocol, self.hop_limit, self.traffic_class) = (ip.protocol, ip.ttl, ip.tos);
        self.fragment = Fragment::of(ip.fragment.get() & 0x1fff, ip.fragment.get() & 0x2000);
        self.fragment_id = ip.id.get().into();
        Some(())
    }

    pub(super) fn read_ipv6(&mut self, frame: impl Frame, ip: &Ipv6) -> Option<()> {
        (self.key.src, self.key.dst) = (Addr::from_words(ip.src), Addr::from_words(ip.dst));
        // On the wire, a mapped address would pose as an IPv4 one.
        let mapped = self.key.src.family() == Family::V4 || self.key.dst.family() == Family::V4;
        if mapped || ip.version_and_label.get() >> 28 != 6 {
            return None;
        }
        self.transport = self.network + size::<Ipv6>();
        self.end = end_of(frame, self.transport, ip.payload_length.get());
        (self.ip_protocol, self.hop_limit) = (ip.next_header, ip.hop_limit);
        self.traffic_class = (ip.version_and_label.get() >> 20) as u8;
        self.fragment = Fragment::Whole;
        Some(())
    }

    #[inline(never)]
    fn skip_extensions(&mut self, frame: impl Frame) -> Option<()> {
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
            let header: Extension = frame.load(self.transport)?;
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
        (self.key.src_port, self.key.dst_port) = (Port::default(), Port::default());
        Some(())
    }
}

impl Fragment {
    fn of(offset: u16, more_flag: u16) -> Self {
        match (offset, more_flag) {
            (0, 0) => Self::Whole,
            (0, _) => Self::First,
            _ => Self::Later,
        }
    }
}

/// A GSO packet of more than 64 KiB has a length of zero.
fn end_of(frame: impl Frame, start: u32, length: u16) -> u32 {
    if length == 0 { frame.len() } else { start + u32::from(length) }
}
