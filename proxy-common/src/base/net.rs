//! Addresses, ports and time, as the maps store them.

use core::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use crate::{choice, layout};

/// An IPv6 address, or an IPv4 address in its mapped form (`::ffff:a.b.c.d`).
///
/// One type for both families gives one set of maps and one code path.
#[repr(C, align(8))]
#[derive(Clone, Copy, Default, Eq, PartialOrd, Ord, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Addr {
    pub octets: [u8; 16],
}

const MAPPED: u32 = u32::from_ne_bytes([0, 0, 0xff, 0xff]);

impl Addr {
    /// Takes four words in network byte order.
    pub fn from_words(words: [u32; 4]) -> Self {
        bytemuck::cast(words)
    }

    /// Takes an IPv4 address in network byte order.
    pub fn from_v4_word(word: u32) -> Self {
        Self::from_words([0, 0, MAPPED, word])
    }

    /// Four words in network byte order. An IPv4 address is the last.
    pub fn words(self) -> [u32; 4] {
        bytemuck::cast(self)
    }

    /// Both halves in one word, for hashing.
    pub fn fold(self) -> u64 {
        let [high, low]: [u64; 2] = bytemuck::cast(self);
        high.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(23) ^ low
    }

    pub fn unspecified(family: Family) -> Self {
        Self::from_words([0, 0, if family == Family::V4 { MAPPED } else { 0 }, 0])
    }

    pub fn loopback(family: Family) -> Self {
        match family {
            Family::V4 => Self::from_v4_word(u32::from_ne_bytes(Ipv4Addr::LOCALHOST.octets())),
            Family::V6 => Self { octets: Ipv6Addr::LOCALHOST.octets() },
        }
    }

    pub fn family(self) -> Family {
        let [a, b, c, _] = self.words();
        if a | b | (c ^ MAPPED) == 0 { Family::V4 } else { Family::V6 }
    }

    pub fn is_unspecified(self) -> bool {
        let [a, b, c, d] = self.words();
        a | b | d == 0 && (c == 0 || c == MAPPED)
    }

    pub fn is_loopback(self) -> bool {
        match self.family() {
            Family::V4 => self.octets[12] == 127,
            Family::V6 => self == Self::loopback(Family::V6),
        }
    }
}

// Compared by words: a derived comparison calls `memcmp`, a byte loop in BPF.
impl PartialEq for Addr {
    fn eq(&self, other: &Self) -> bool {
        let [a, b]: [u64; 2] = bytemuck::cast(*self);
        let [c, d]: [u64; 2] = bytemuck::cast(*other);
        (a ^ c) | (b ^ d) == 0
    }
}

impl core::hash::Hash for Addr {
    fn hash<H: core::hash::Hasher>(&self, state: &mut H) {
        state.write(&self.octets);
    }
}

impl From<IpAddr> for Addr {
    fn from(ip: IpAddr) -> Self {
        let octets = match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        };
        Self { octets }
    }
}

impl From<Addr> for IpAddr {
    fn from(addr: Addr) -> Self {
        Ipv6Addr::from(addr.octets).to_canonical()
    }
}

impl fmt::Debug for Addr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&IpAddr::from(*self), f)
    }
}

choice! {
    pub enum Family {
        V4,
        V6,
    }
}

impl Family {
    pub fn of(ip: IpAddr) -> Self {
        if ip.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    pub fn ether_type(self) -> u16 {
        if self == Self::V4 { 0x0800 } else { 0x86dd }
    }

    pub fn of_ether_type(number: u16) -> Option<Self> {
        Self::ALL.into_iter().find(|family| family.ether_type() == number)
    }

    pub fn unspecified(self) -> IpAddr {
        match self {
            Self::V4 => Ipv4Addr::UNSPECIFIED.into(),
            Self::V6 => Ipv6Addr::UNSPECIFIED.into(),
        }
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::V4 => "IPv4",
            Self::V6 => "IPv6",
        })
    }
}

choice! {
    /// A transport protocol that a Service can have, by its IP protocol number.
    pub enum Protocol {
        Tcp = 6,
        Udp = 17,
        Sctp = 132,
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
            Self::Sctp => "SCTP",
        })
    }
}

/// A transport port in host byte order, so that `bpftool` prints the familiar number.
#[repr(C)]
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    bytemuck::Pod,
    bytemuck::Zeroable,
)]
pub struct Port {
    pub number: u16,
}

impl Port {
    pub const fn new(number: u16) -> Self {
        Self { number }
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.number.fmt(f)
    }
}

layout! {
    pub struct PortRange [4] {
        pub first: Port,
        pub last: Port,
    }
}

impl PortRange {
    pub fn contains(self, port: Port) -> bool {
        self.first.number <= port.number && port.number <= self.last.number
    }

    /// The port that `random` selects.
    pub fn pick(self, random: u32) -> Port {
        let size = u32::from(self.last.number.wrapping_sub(self.first.number)) + 1;
        Port::new(self.first.number.wrapping_add((random % size) as u16))
    }
}

layout! {
    /// An address and a port.
    pub struct Peer [24] {
        pub addr: Addr,
        pub port: Port,
        pub _pad: [u16; 3],
    }
}

impl Peer {
    pub fn new(addr: Addr, port: Port) -> Self {
        Self { addr, port, _pad: [0; 3] }
    }

    /// Equality with one branch, from which the verifier learns nothing that would split its paths.
    pub fn is(&self, other: &Self) -> bool {
        let [a, b, _]: [u64; 3] = bytemuck::cast(*self);
        let [c, d, _]: [u64; 3] = bytemuck::cast(*other);
        core::hint::black_box((a ^ c) | (b ^ d) | u64::from(self.port.number ^ other.port.number))
            == 0
    }
}

impl From<SocketAddr> for Peer {
    fn from(address: SocketAddr) -> Self {
        Self::new(address.ip().into(), Port::new(address.port()))
    }
}

impl From<Peer> for SocketAddr {
    fn from(peer: Peer) -> Self {
        Self::new(peer.addr.into(), peer.port.number)
    }
}

layout! {
    /// A network device's index in its namespace.
    pub struct IfIndex [4] {
        pub index: u32,
    }
}

layout! {
    /// Whole seconds: a duration, or a reading of the monotonic clock.
    pub struct Seconds [4] {
        pub seconds: u32,
    }
}

impl Seconds {
    pub const fn new(seconds: u32) -> Self {
        Self { seconds }
    }

    /// Zero if `earlier` is in fact later, as it can be when another CPU wrote it.
    pub fn since(self, earlier: Self) -> Self {
        Self::new(self.seconds.saturating_sub(earlier.seconds))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn addr(text: &str) -> Addr {
        text.parse::<IpAddr>().unwrap().into()
    }

    #[test]
    fn addresses_know_their_family_and_scope() {
        for (text, family, unspecified, loopback) in [
            ("10.0.0.1", Family::V4, false, false),
            ("0.0.0.0", Family::V4, true, false),
            ("127.1.2.3", Family::V4, false, true),
            ("::", Family::V6, true, false),
            ("::1", Family::V6, false, true),
            ("fd00::7f00:1", Family::V6, false, false),
        ] {
            let addr = addr(text);
            let facts = (addr.family(), addr.is_unspecified(), addr.is_loopback());
            assert_eq!(facts, (family, unspecified, loopback), "{text}");
            assert_eq!(IpAddr::from(addr), text.parse::<IpAddr>().unwrap());
        }
    }

    #[test]
    fn a_port_range_picks_only_its_own_ports() {
        let range = PortRange { first: Port::new(65533), last: Port::new(65535) };
        let picked = [0, 1, 2, 3, u32::MAX].map(|random| range.pick(random).number);
        assert_eq!(picked, [65533, 65534, 65535, 65533, 65533]);
    }
}
