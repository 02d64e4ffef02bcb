//! Addresses as Kubernetes reads them: leading zeros in IPv4 are decimal, and an IPv4-mapped
//! address is IPv4.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;

pub fn ip(text: &str) -> Result<IpAddr, String> {
    let ip = text.parse().ok().or_else(|| match text.rsplit_once(':') {
        Some((head, tail)) => format!("{head}:{}", padded_ipv4(tail)?).parse().ok(),
        None => padded_ipv4(text).map(IpAddr::V4),
    });
    ip.map(|ip| ip.to_canonical()).ok_or_else(|| format!("{text:?} is not an IP address"))
}

/// An address that names one host.
pub fn unicast(text: &str) -> Result<IpAddr, String> {
    let ip = ip(text)?;
    if ip.is_unspecified() || ip.is_multicast() || ip == Ipv4Addr::BROADCAST {
        return Err(format!("{ip} is not a unicast address"));
    }
    Ok(ip)
}

pub fn cidr(text: &str) -> Result<IpNet, String> {
    let parse = || {
        let (address, length) = text.trim().split_once('/')?;
        let ip = ip(address).ok()?;
        let mapped_bits = if ip.is_ipv4() && address.contains(':') { 96 } else { 0 };
        Some(IpNet::new(ip, decimal(length)?.checked_sub(mapped_bits)?).ok()?.trunc())
    };
    parse().ok_or_else(|| format!("{text:?} is not a range such as 192.0.2.0/24"))
}

fn padded_ipv4(text: &str) -> Option<Ipv4Addr> {
    let octets: Vec<u8> = text.split('.').map(decimal).collect::<Option<_>>()?;
    <[u8; 4]>::try_from(octets).ok().map(Ipv4Addr::from)
}

fn decimal(text: &str) -> Option<u8> {
    text.parse().ok().filter(|_| !text.starts_with('+'))
}
