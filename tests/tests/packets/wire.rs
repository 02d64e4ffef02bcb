//! Builds IP packets. Every checksum is computed from scratch, and by none of the proxy's code.

use std::net::{IpAddr, SocketAddr};

use etherparse::checksum::Sum16BitWords;
use tests::Protocol;

pub const FIN: u8 = 1;
pub const SYN: u8 = 2;
pub const RST: u8 = 4;
pub const ACK: u8 = 16;

pub const ICMP: u8 = 1;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const ICMPV6: u8 = 58;
pub const SCTP: u8 = 132;

pub const HOP_BY_HOP: u8 = 0;
pub const ROUTING: u8 = 43;
pub const FRAGMENT: u8 = 44;
pub const DESTINATION: u8 = 60;

/// The type and code of an ICMP message, in IPv4 and in IPv6.
pub type IcmpKind = [[u8; 2]; 2];
pub const PORT_UNREACHABLE: IcmpKind = [[3, 3], [1, 4]];
pub const TOO_BIG: IcmpKind = [[3, 4], [2, 0]];
pub const TIME_EXCEEDED: IcmpKind = [[11, 0], [3, 0]];
pub const REDIRECT: IcmpKind = [[5, 1], [137, 0]];
pub const ECHO: IcmpKind = [[8, 0], [128, 0]];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Packet {
    pub protocol: Protocol,
    pub src: SocketAddr,
    pub dst: SocketAddr,
    /// In SCTP, a lone `SYN` stands for an INIT chunk, a lone `RST` for an ABORT, and `seq` for the tag.
    pub flags: u8,
    pub seq: u32,
    pub ack: u32,
    pub payload: Vec<u8>,
    /// Words of IPv4 options, or IPv6 extension headers.
    pub options: usize,
    pub hop_limit: u8,
    pub has_checksum: bool,
}

impl Packet {
    /// The first packet of a flow.
    pub fn new(protocol: Protocol, src: SocketAddr, dst: SocketAddr) -> Self {
        let (flags, seq, ack, payload) = (SYN, 100, 0, Vec::new());
        let (options, hop_limit, has_checksum) = (0, 64, true);
        Self { protocol, src, dst, flags, seq, ack, payload, options, hop_limit, has_checksum }
    }

    pub fn carrying(self, length: usize) -> Self {
        Self { payload: (0..length).map(|place| (place * 7 + 1) as u8).collect(), ..self }
    }

    pub fn segment(&self, flags: u8, seq: u32, ack: u32) -> Self {
        Self { flags, seq, ack, ..self.clone() }
    }

    pub fn between(&self, (src, dst): (SocketAddr, SocketAddr)) -> Self {
        Self { src, dst, ..self.clone() }
    }

    pub fn ends(&self) -> (SocketAddr, SocketAddr) {
        (self.src, self.dst)
    }

    pub fn answer(&self) -> Self {
        self.between((self.dst, self.src)).segment(SYN | ACK, 500, self.seq + 1)
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.in_ip(None, &self.transport())
    }

    /// The length of the IP header, with its options.
    pub fn header_length(&self) -> usize {
        self.in_ip(None, &[]).len()
    }

    /// The packet with only `length` bytes after its IP header, which says so.
    pub fn cut(&self, length: usize) -> Vec<u8> {
        self.in_ip(None, &self.transport()[..length])
    }

    /// The fragment that starts at `offset` and has at most `size` bytes.
    pub fn fragment(&self, id: u16, offset: usize, size: usize) -> Vec<u8> {
        let whole = self.transport();
        let end = whole.len().min(offset + size);
        let fragment = Fragment { id, offset: offset as u16, more: end < whole.len() };
        self.in_ip(Some(fragment), &whole[offset..end])
    }

    /// This packet with the addresses and ports of `bytes`, from which it may differ in no more.
    #[track_caller]
    pub fn recognise(&self, bytes: &[u8]) -> Self {
        let (src, dst) = addresses(bytes);
        let port = |at| word(bytes, self.header_length() + at);
        let found = self.between(((src, port(0)).into(), (dst, port(2)).into()));
        assert_eq!(bytes, found.bytes(), "the bytes or checksums of {found:?}");
        found
    }

    fn number(&self) -> u8 {
        match self.protocol {
            Protocol::Tcp => TCP,
            Protocol::Udp => UDP,
            Protocol::Sctp => SCTP,
        }
    }

    fn in_ip(&self, fragment: Option<Fragment>, content: &[u8]) -> Vec<u8> {
        let Self { options, hop_limit, .. } = *self;
        let (ends, protocol) = ((self.src.ip(), self.dst.ip()), self.number());
        Ip { ends, protocol, options, hop_limit, fragment }.around(content)
    }

    fn transport(&self) -> Vec<u8> {
        let (seq, ack) = (self.seq.to_be_bytes(), self.ack.to_be_bytes());
        let length = |header: usize| ((header + self.payload.len()) as u16).to_be_bytes();
        let rest = match self.protocol {
            Protocol::Tcp => [&seq[..], &ack, &[5 << 4, self.flags], &[0; 6]].concat(),
            Protocol::Udp => [length(8), [0; 2]].concat(),
            Protocol::Sctp if self.flags == RST => [seq, [0; 4], [6, 0, 0, 4]].concat(),
            Protocol::Sctp => {
                let (tag, chunk) = if self.flags == SYN { ([0; 4], 1) } else { (seq, 0) };
                [&tag[..], &[0; 4], &[chunk, 0], &length(8), &seq].concat()
            }
        };
        let ports = [self.src, self.dst].map(|end| end.port().to_be_bytes());
        let mut bytes = [ports.as_flattened(), &rest, &self.payload].concat();
        let pseudo = pseudo_header((self.src.ip(), self.dst.ip()), self.number(), bytes.len());
        let sum = checksum(&[&pseudo, &bytes]);
        let (at, field) = match self.protocol {
            Protocol::Tcp => (16, sum.to_vec()),
            Protocol::Udp => (6, if sum == [0; 2] { vec![0xff; 2] } else { sum.to_vec() }),
            Protocol::Sctp => (8, crc32c(&bytes).to_le_bytes().to_vec()),
        };
        if self.has_checksum {
            bytes[at..][..field.len()].copy_from_slice(&field);
        }
        bytes
    }
}

pub fn icmp(kind: IcmpKind, ends: (IpAddr, IpAddr), quote: &[u8]) -> Vec<u8> {
    let is_v6 = ends.0.is_ipv6();
    let mut message = [&kind[usize::from(is_v6)][..], &[0; 6], quote].concat();
    let (protocol, pseudo) =
        if is_v6 { (ICMPV6, pseudo_header(ends, ICMPV6, message.len())) } else { (ICMP, vec![]) };
    let sum = checksum(&[&pseudo, &message]);
    message[2..4].copy_from_slice(&sum);
    Ip { ends, protocol, options: 0, hop_limit: 64, fragment: None }.around(&message)
}

#[derive(Clone, Copy)]
struct Fragment {
    id: u16,
    offset: u16,
    more: bool,
}

struct Ip {
    ends: (IpAddr, IpAddr),
    protocol: u8,
    options: usize,
    hop_limit: u8,
    fragment: Option<Fragment>,
}

impl Ip {
    fn around(&self, content: &[u8]) -> Vec<u8> {
        if self.ends.0.is_ipv4() { self.v4(content) } else { self.v6(content) }
    }

    fn v4(&self, content: &[u8]) -> Vec<u8> {
        const DONT_FRAGMENT: u16 = 0x4000;
        const NO_OPERATION: u8 = 1;
        let words = 5 + self.options;
        let (id, fragment) = (self.fragment)
            .map_or((0, DONT_FRAGMENT), |it| (it.id, (it.offset / 8) | (u16::from(it.more) << 13)));
        let fields = [(words * 4 + content.len()) as u16, id, fragment].map(u16::to_be_bytes);
        let mut header = [
            &[0x40 | words as u8, 0],
            fields.as_flattened(),
            &[self.hop_limit, self.protocol, 0, 0],
            &octets(self.ends),
            &[NO_OPERATION; 4].repeat(self.options),
        ]
        .concat();
        let sum = checksum(&[&header]);
        header[10..12].copy_from_slice(&sum);
        [&header, content].concat()
    }

    fn v6(&self, content: &[u8]) -> Vec<u8> {
        let (mut next, mut payload) = (self.protocol, content.to_vec());
        let mut prepend = |kind, rest: &[u8]| {
            payload = [&[next], rest, &payload].concat();
            next = kind;
        };
        if let Some(Fragment { id, offset, more }) = self.fragment {
            let fields = [offset | u16::from(more), 0, id].map(u16::to_be_bytes);
            prepend(FRAGMENT, &[&[0], fields.as_flattened()].concat());
        }
        for place in (0..self.options).rev() {
            // Sixteen bytes: of padding, or of a route with no segments left.
            let kind = *[HOP_BY_HOP, ROUTING].get(place).unwrap_or(&DESTINATION);
            prepend(kind, &[&[1][..], &[0; 14]].concat());
        }
        let [high, low] = (payload.len() as u16).to_be_bytes();
        [&[0x60, 0, 0, 0, high, low, next, self.hop_limit][..], &octets(self.ends), &payload]
            .concat()
    }
}

pub fn is_v6(packet: &[u8]) -> bool {
    packet[0] >> 4 == 6
}

pub fn word(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes([bytes[at], bytes[at + 1]])
}

pub fn addresses(packet: &[u8]) -> (IpAddr, IpAddr) {
    fn ip<const N: usize>(bytes: &[u8]) -> IpAddr
    where
        IpAddr: From<[u8; N]>,
    {
        (*bytes.first_chunk::<N>().unwrap()).into()
    }
    if is_v6(packet) {
        (ip::<16>(&packet[8..]), ip::<16>(&packet[24..]))
    } else {
        (ip::<4>(&packet[12..]), ip::<4>(&packet[16..]))
    }
}

fn octets((src, dst): (IpAddr, IpAddr)) -> Vec<u8> {
    let of = |ip| match ip {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    [of(src), of(dst)].concat()
}

/// Both families' layouts have this sum.
pub fn pseudo_header(ends: (IpAddr, IpAddr), protocol: u8, length: usize) -> Vec<u8> {
    [&octets(ends)[..], &[0, protocol], &(length as u16).to_be_bytes()].concat()
}

/// The Internet checksum. It is zero over bytes that include a right one.
pub fn checksum(parts: &[&[u8]]) -> [u8; 2] {
    Sum16BitWords::new().add_slice(&parts.concat()).ones_complement().to_ne_bytes()
}

pub fn crc32c(bytes: &[u8]) -> u32 {
    let shift = |crc: u32, _| (crc >> 1) ^ ((crc & 1) * 0x82f6_3b78);
    !bytes.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), shift))
}

#[test]
fn the_checksums_give_their_published_examples() {
    assert_eq!(crc32c(b"123456789"), 0xe306_9283);
    assert_eq!(checksum(&[&[0x00, 0x01, 0xf2, 0x03, 0xf4, 0xf5, 0xf6, 0xf7]]), [0x22, 0x0d]);
}
