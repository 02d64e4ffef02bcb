//! The kernel's routes: how it reaches an address, and which addresses it takes for its own.

use std::{collections::BTreeSet, io, net::IpAddr, ops::ControlFlow};

use bytemuck::{Pod, Zeroable, bytes_of};
use ipnet::IpNet;
use proxy_common::base::net::{Family, IfIndex};

use super::netlink::{self, Attributes, attribute};

/// `struct rtmsg`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Header {
    family: u8,
    prefix_len: u8,
    source_len: u8,
    tos: u8,
    table: u8,
    protocol: u8,
    scope: u8,
    kind: u8,
    flags: u32,
}

const RTA_VIA: u16 = 18;

#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub device: IfIndex,
    /// The source address that an unbound socket of the node gets.
    pub source: Option<IpAddr>,
    /// Unspecified if the gateway is of the other family.
    pub gateway: Option<IpAddr>,
}

impl Route {
    /// `None` if the address is unreachable.
    pub fn to(ip: IpAddr) -> Option<Self> {
        let (family, octets) = match ip {
            IpAddr::V4(ip) => (libc::AF_INET, ip.octets().to_vec()),
            IpAddr::V6(ip) => (libc::AF_INET6, ip.octets().to_vec()),
        };
        let header =
            Header { family: family as u8, prefix_len: 8 * octets.len() as u8, ..Header::zeroed() };
        let query = [bytes_of(&header), &attribute(libc::RTA_DST, &octets)].concat();
        let body = netlink::get(libc::NETLINK_ROUTE, libc::RTM_GETROUTE, &query).ok()?;
        let attributes = Attributes(netlink::split::<Header>(&body)?.1);
        let foreign_gateway = attributes.bytes(RTA_VIA).map(|_| Family::of(ip).unspecified());
        Some(Self {
            device: IfIndex { index: attributes.get(libc::RTA_OIF)? },
            source: attributes.address(libc::RTA_PREFSRC),
            gateway: attributes.address(libc::RTA_GATEWAY).or(foreign_gateway),
        })
    }
}

pub(super) fn local_ranges() -> io::Result<BTreeSet<IpNet>> {
    let mut ranges = BTreeSet::new();
    netlink::scan(libc::NETLINK_ROUTE, libc::RTM_GETROUTE, bytes_of(&Header::zeroed()), |body| {
        ranges.extend(local_range(body));
        ControlFlow::Continue(())
    })?;
    Ok(ranges)
}

/// What a route makes local, unless the kernel has added it for one address of a device.
pub(super) fn local_range(body: &[u8]) -> Option<IpNet> {
    let (header, attributes) = netlink::split::<Header>(body)?;
    let range =
        IpNet::new(Attributes(attributes).address(libc::RTA_DST)?, header.prefix_len).ok()?;
    let is_address =
        header.protocol == libc::RTPROT_KERNEL && range.prefix_len() == range.max_prefix_len();
    let is_local = (header.table, header.kind) == (libc::RT_TABLE_LOCAL, libc::RTN_LOCAL);
    (is_local && !is_address && !range.addr().is_loopback()).then_some(range)
}
