//! Headers as they lie in a packet.

use bytemuck::{Pod, Zeroable};
use proxy_common::{
    base::{
        checksum::Sum,
        net::{Addr, Family, Port, Protocol},
    },
    catalog::Link,
    flow::{FlowKey, Seq},
};

pub const ICMP: u8 = 1;
pub const ICMPV6: u8 = 58;

#[repr(transparent)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Be16(u16);

impl Be16 {
    pub fn new(value: u16) -> Self {
        Self(value.to_be())
    }

    pub fn get(self) -> u16 {
        u16::from_be(self.0)
    }
}

#[repr(transparent)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Be32(u32);

impl Be32 {
    pub fn new(value: u32) -> Self {
        Self(value.to_be())
    }

    pub fn get(self) -> u32 {
        u32::from_be(self.0)
    }

    pub fn seq(self) -> Seq {
        Seq { number: self.get() }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Ethernet {
    pub dst: [u8; 6],
    pub src: [u8; 6],
    pub ether_type: Be16,
}

impl Ethernet {
    pub fn new(dst: [u8; 6], src: [u8; 6], family: Family) -> Self {
        Self { dst, src, ether_type: Be16::new(family.ether_type()) }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Ipv4 {
    pub version_and_length: u8,
    pub tos: u8,
    pub total_length: Be16,
    pub id: Be16,
    pub fragment: Be16,
    pub ttl: u8,
    pub protocol: u8,
    pub checksum: [u8; 2],
    pub src: u32,
    pub dst: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Ipv6 {
    pub version_and_label: Be32,
    pub payload_length: Be16,
    pub next_header: u8,
    pub hop_limit: u8,
    pub src: [u32; 4],
    pub dst: [u32; 4],
}

const HOP_LIMIT: u8 = 64;

impl Ipv4 {
    pub const DONT_FRAGMENT: u16 = 0x4000;
    pub const MORE_FRAGMENTS: u16 = 0x2000;

    pub fn new((src, dst): (&Addr, &Addr), protocol: u8, payload: u32, tos: u8) -> Self {
        Self {
            version_and_length: 0x45,
            tos,
            total_length: length_field(size::<Self>() + payload),
            fragment: Be16::new(Self::DONT_FRAGMENT),
            ttl: HOP_LIMIT,
            protocol,
            src: src.words()[3],
            dst: dst.words()[3],
            ..Self::default()
        }
        .summed()
    }

    pub fn summed(self) -> Self {
        let words: [u32; 5] = bytemuck::cast(Self { checksum: [0; 2], ..self });
        Self { checksum: Sum::of_words(&words).checksum(), ..self }
    }
}

impl Ipv6 {
    pub fn new((src, dst): (&Addr, &Addr), next_header: u8, payload: u32, class: u8) -> Self {
        Self {
            version_and_label: Be32::new(6 << 28 | u32::from(class) << 20),
            payload_length: length_field(payload),
            next_header,
            hop_limit: HOP_LIMIT,
            src: src.words(),
            dst: dst.words(),
        }
    }
}

/// A header's length field. It is zero for a GSO packet that is too long for the field.
pub fn length_field(length: u32) -> Be16 {
    Be16::new(length.try_into().unwrap_or(0))
}

/// The first eight bytes of any IPv6 extension header.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Extension {
    pub next_header: u8,
    pub length: u8,
    /// A fragment's offset and flags, or a routing header's type and segments left.
    pub detail: Be16,
    pub id: u32,
}

/// The start of a TCP, UDP or SCTP header.
#[repr(C, align(4))]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Ports {
    src: Be16,
    dst: Be16,
}

impl Ports {
    pub fn of(key: &FlowKey) -> Self {
        Self { src: Be16::new(key.src_port.number), dst: Be16::new(key.dst_port.number) }
    }

    pub fn write_to(self, key: &mut FlowKey) {
        (key.src_port, key.dst_port) = (Port::new(self.src.get()), Port::new(self.dst.get()));
    }

    pub fn word(self) -> u32 {
        bytemuck::cast(self)
    }
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Tcp {
    pub ports: Ports,
    pub seq: Be32,
    pub ack: Be32,
    pub data_offset: u8,
    pub flags: u8,
    pub window: Be16,
    pub checksum: [u8; 2],
    pub urgent: Be16,
}

impl Tcp {
    pub const FIN: u8 = 0x01;
    pub const SYN: u8 = 0x02;
    pub const RST: u8 = 0x04;
    pub const ACK: u8 = 0x10;
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Udp {
    pub ports: Ports,
    pub length: Be16,
    pub checksum: [u8; 2],
}

/// The common header and the start of the first chunk.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Sctp {
    pub ports: Ports,
    pub tag: Be32,
    pub crc: [u8; 4],
    pub chunk_type: u8,
    pub chunk_flags: u8,
    pub chunk_length: Be16,
}

impl Sctp {
    pub const INIT: u8 = 1;
    pub const INIT_ACK: u8 = 2;
    pub const ABORT: u8 = 6;
    pub const SHUTDOWN_COMPLETE: u8 = 14;
}

#[repr(C, align(4))]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Icmp {
    pub kind: u8,
    pub code: u8,
    pub checksum: [u8; 2],
    pub rest: u32,
}

pub trait IpHeader: Pod {
    /// Takes the addresses of `key`, whose sum differs by `change`.
    fn set_addresses(&mut self, key: &FlowKey, change: Sum);
}

impl IpHeader for Ipv4 {
    fn set_addresses(&mut self, key: &FlowKey, change: Sum) {
        (self.src, self.dst) = (key.src.words()[3], key.dst.words()[3]);
        self.checksum = change.applied_to(self.checksum);
    }
}

impl IpHeader for Ipv6 {
    fn set_addresses(&mut self, key: &FlowKey, _: Sum) {
        (self.src, self.dst) = (key.src.words(), key.dst.words());
    }
}

/// A header with an Internet checksum.
pub trait TransportHeader: Pod {
    const PROTOCOL: Protocol;

    fn ports_and_checksum(&mut self) -> (&mut Ports, &mut [u8; 2]);
}

impl TransportHeader for Tcp {
    const PROTOCOL: Protocol = Protocol::Tcp;

    fn ports_and_checksum(&mut self) -> (&mut Ports, &mut [u8; 2]) {
        (&mut self.ports, &mut self.checksum)
    }
}

impl TransportHeader for Udp {
    const PROTOCOL: Protocol = Protocol::Udp;

    fn ports_and_checksum(&mut self) -> (&mut Ports, &mut [u8; 2]) {
        (&mut self.ports, &mut self.checksum)
    }
}

pub const fn size<T>() -> u32 {
    size_of::<T>() as u32
}

pub fn link_header_len(link: Link) -> u32 {
    if link == Link::Ip { 0 } else { size::<Ethernet>() }
}

/// The length of an IP header without options or extensions.
pub fn ip_header_len(family: Family) -> u32 {
    if family == Family::V4 { size::<Ipv4>() } else { size::<Ipv6>() }
}

/// Where in its header a protocol keeps its checksum.
pub fn checksum_offset(protocol: Protocol) -> u32 {
    (match protocol {
        Protocol::Tcp => core::mem::offset_of!(Tcp, checksum),
        Protocol::Udp => core::mem::offset_of!(Udp, checksum),
        Protocol::Sctp => core::mem::offset_of!(Sctp, crc),
    }) as u32
}

pub const IPV4_CHECKSUM: u32 = core::mem::offset_of!(Ipv4, checksum) as u32;
