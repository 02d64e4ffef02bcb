//! Asks the kernel how it reaches an address.

use std::net::IpAddr;

use proxy_common::net::IfIndex;

use super::netlink::{self, Attributes, attribute};

/// `struct rtmsg`, which starts with the family and the destination's prefix length.
type Header = [u8; 12];

const RTA_VIA: u16 = 18;

#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub device: IfIndex,
    /// The address that an unbound socket of the node gets.
    pub source: Option<IpAddr>,
    pub has_gateway: bool,
}

impl Route {
    /// `None` if the address is unreachable.
    pub fn to(ip: IpAddr) -> Option<Self> {
        let (family, octets) = match ip {
            IpAddr::V4(ip) => (libc::AF_INET, ip.octets().to_vec()),
            IpAddr::V6(ip) => (libc::AF_INET6, ip.octets().to_vec()),
        };
        let mut header = Header::default();
        (header[0], header[1]) = (family as u8, 8 * octets.len() as u8);
        let query = [&header[..], &attribute(libc::RTA_DST, &octets)].concat();
        let body = netlink::get(libc::NETLINK_ROUTE, libc::RTM_GETROUTE, &query).ok()?;
        let attributes = Attributes(netlink::split::<Header>(&body)?.1);
        Some(Self {
            device: IfIndex { index: attributes.get(libc::RTA_OIF)? },
            source: match ip {
                IpAddr::V4(_) => attributes.get::<[u8; 4]>(libc::RTA_PREFSRC).map(IpAddr::from),
                IpAddr::V6(_) => attributes.get::<[u8; 16]>(libc::RTA_PREFSRC).map(IpAddr::from),
            },
            has_gateway: attributes
                .bytes(libc::RTA_GATEWAY)
                .or(attributes.bytes(RTA_VIA))
                .is_some(),
        })
    }
}
