//! The lab's address plan. All of it lies in 198.18.0.0/15 and fd00::/8.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

pub const POD_RANGE: Dual<IpNet> = ranges([19, 0], 16, [0x19, 0], 32);
pub const SERVICE_RANGE: Dual<IpNet> = ranges([18, 128], 17, [0x18, 0x128], 112);
pub const EXTERNAL_IP_RANGE: Dual<IpNet> = ranges([18, 64], 19, [0x18, 0x64], 112);
pub const LOAD_BALANCER_RANGE: Dual<IpNet> = ranges([18, 96], 19, [0x18, 0x96], 112);
/// The network of the nodes' `eth0`.
pub const LAN: Dual<IpNet> = ranges([18, 0], 24, [0x18, 0], 64);
/// The network of the nodes' `eth1`, in a lab with two uplinks.
pub const SECOND_LAN: Dual<IpNet> = ranges([18, 1], 24, [0x18, 1], 64);

/// The pod addresses of a node. Nodes count from one.
pub(crate) fn node_pod_range(node: u8) -> Dual<IpNet> {
    assert!(node < 16, "the pod range has room for 15 nodes");
    ranges([19, node * 16], 20, [0x19, node.into()], 64)
}

const fn ranges(v4: [u8; 2], v4_bits: u8, v6: [u16; 2], v6_bits: u8) -> Dual<IpNet> {
    let v6 = Ipv6Addr::new(0xfd00, v6[0], v6[1], 0, 0, 0, 0, 0);
    Dual {
        v4: IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::new(198, v4[0], v4[1], 0), v4_bits)),
        v6: IpNet::V6(Ipv6Net::new_assert(v6, v6_bits)),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(ip: IpAddr) -> Self {
        if ip.is_ipv4() { Self::V4 } else { Self::V6 }
    }
}

/// As Kubernetes spells it.
impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::V4 => "IPv4",
            Self::V6 => "IPv6",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Protocol {
    Tcp,
    Udp,
    Sctp,
}

/// As Kubernetes spells it.
impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
            Self::Sctp => "SCTP",
        })
    }
}

/// One value for each family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dual<T> {
    pub v4: T,
    pub v6: T,
}

impl<T> Dual<T> {
    pub fn get(self, family: Family) -> T {
        match family {
            Family::V4 => self.v4,
            Family::V6 => self.v6,
        }
    }

    pub fn both(self) -> [T; 2] {
        [self.v4, self.v6]
    }

    pub fn map<U>(self, f: impl Fn(T) -> U) -> Dual<U> {
        Dual { v4: f(self.v4), v6: f(self.v6) }
    }
}

/// Joined by a comma, as flags take them.
impl<T: fmt::Display> fmt::Display for Dual<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{},{}", self.v4, self.v6)
    }
}

impl Dual<IpAddr> {
    pub fn at(self, family: Family, port: u16) -> SocketAddr {
        SocketAddr::new(self.get(family), port)
    }
}

impl Dual<IpNet> {
    /// The addresses at an offset into the ranges.
    pub fn nth(self, offset: u32) -> Dual<IpAddr> {
        self.map(|range| {
            let ip = match range.network() {
                IpAddr::V4(first) => Ipv4Addr::from_bits(first.to_bits() + offset).into(),
                IpAddr::V6(first) => {
                    Ipv6Addr::from_bits(first.to_bits() + u128::from(offset)).into()
                }
            };
            assert!(range.contains(&ip), "{range} has no address number {offset}");
            ip
        })
    }

    /// Like [`Self::nth`], with the prefix length that an interface takes.
    pub fn interface(self, offset: u32) -> Dual<IpNet> {
        let ips = self.nth(offset);
        self.map(|range| IpNet::new_assert(ips.get(Family::of(range.addr())), range.prefix_len()))
    }

    pub fn contains(self, ip: IpAddr) -> bool {
        self.get(Family::of(ip)).contains(&ip)
    }
}
