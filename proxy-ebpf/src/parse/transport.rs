//! TCP, UDP, SCTP and ICMP.

use proxy_common::{
    base::net::Family,
    flow::{Segment, Seq, Signal},
};

use super::{
    Content, Fragment, Packet,
    wire::{self, Be32, Icmp, Sctp, Tcp, Udp, size},
};
use crate::kernel::Frame;

impl Packet {
    /// Whether a transport header lies within the IP packet, and not in its frame's padding.
    pub(super) fn holds<T>(&self) -> bool {
        self.transport + size::<T>() <= self.end
    }

    pub(super) fn header<T: bytemuck::Pod>(&self, frame: impl Frame) -> Option<T> {
        if self.holds::<T>() { frame.load(self.transport) } else { None }
    }

    pub(super) fn read_tcp(&mut self, tcp: &Tcp) {
        tcp.ports.write_to(&mut self.key);
        self.has_checksum = true;
        self.payload = self.transport + u32::from(tcp.data_offset >> 4) * 4;
        let payload = self.end.saturating_sub(self.payload);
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

    pub(super) fn read_udp(&mut self, udp: &Udp) {
        udp.ports.write_to(&mut self.key);
        self.has_checksum = u16::from_ne_bytes(udp.checksum) != 0;
        (self.payload, self.segment.signal) = (self.transport + size::<Udp>(), Signal::Datagram);
    }

    #[inline(never)]
    pub(super) fn parse_sctp(&mut self, frame: impl Frame) -> Option<()> {
        let sctp: Sctp = self.header(frame)?;
        sctp.ports.write_to(&mut self.key);
        self.payload = self.transport + size::<Sctp>();
        self.has_checksum = u32::from_ne_bytes(sctp.crc) != 0;
        let (signal, tag) = match sctp.chunk_type {
            Sctp::INIT => (Signal::Syn, frame.load::<Be32>(self.transport + size::<Sctp>())?.seq()),
            // A backend answers even a spoofed INIT, so only a later chunk opens the association.
            Sctp::INIT_ACK => (Signal::None, sctp.tag.seq()),
            Sctp::ABORT | Sctp::SHUTDOWN_COMPLETE => (Signal::Reset, sctp.tag.seq()),
            _ => (Signal::Ack, sctp.tag.seq()),
        };
        self.segment = Segment { seq: tag, ack: tag, next: tag, signal, _pad: [0; 3] };
        Some(())
    }

    #[inline(never)]
    pub(super) fn parse_icmp(&mut self, frame: impl Frame) -> Option<()> {
        let icmp: Icmp = self.header(frame).filter(|_| self.fragment == Fragment::Whole)?;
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
}
