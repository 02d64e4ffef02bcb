//! The destinations for which the kernel has an IPsec policy.

use std::{collections::BTreeMap, io, net::IpAddr};

use bytemuck::{Pod, Zeroable};
use ipnet::IpNet;

use super::netlink::{self, Attributes};

/// `struct xfrm_userpolicy_info`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Header {
    destination: [u8; 16],
    source: [u8; 16],
    ports: [u16; 4],
    family: u16,
    destination_len: u8,
    source_len: u8,
    protocol: u32,
    device: u32,
    user: u32,
    lifetimes: [u64; 12],
    priority: u32,
    index: u32,
    direction: u8,
    blocks: u8,
    rest: [u8; 6],
}

struct Policy {
    destination: IpNet,
    /// False for a policy that exempts its traffic.
    protects: bool,
    /// Whether the policy applies to all traffic to its destination.
    is_general: bool,
    /// The lowest wins.
    priority: u32,
}

/// For each range, whether a policy may protect or block what is sent there. The longest prefix
/// counts. Policies that an interface or a mark selects are left out: routes lead to those.
pub fn peers() -> io::Result<BTreeMap<IpNet, bool>> {
    const GET_POLICY: u16 = 0x15;
    let bodies = match netlink::dump(libc::NETLINK_XFRM, GET_POLICY, &[]) {
        Err(error) if netlink::is_unsupported(&error) => Vec::new(),
        bodies => bodies?,
    };
    let policies = bodies.iter().filter_map(|body| outbound_policy(body));
    let (protecting, exempting): (Vec<_>, Vec<_>) = policies.partition(|it| it.protects);
    let prevails = |exemption: &&Policy| {
        let range = &exemption.destination;
        exemption.is_general
            && protecting.iter().all(|other| {
                exemption.priority < other.priority || !other.destination.contains(range)
            })
    };
    let policies = protecting.iter().chain(exempting.iter().filter(prevails));
    Ok(policies.map(|policy| (policy.destination, policy.protects)).collect())
}

fn outbound_policy(body: &[u8]) -> Option<Policy> {
    const OUT: u8 = 1;
    const TEMPLATE: u16 = 5;
    const MARK: u16 = 21;
    const INTERFACE: u16 = 31;
    let (header, attributes) = netlink::split::<Header>(body)?;
    let has = |kind| Attributes(attributes).bytes(kind).is_some();
    if header.direction != OUT || has(MARK) || has(INTERFACE) {
        return None;
    }
    let destination = match header.family.into() {
        libc::AF_INET => IpAddr::from(*header.destination.first_chunk::<4>()?),
        _ => IpAddr::from(header.destination),
    };
    Some(Policy {
        destination: IpNet::new(destination, header.destination_len).ok()?.trunc(),
        protects: has(TEMPLATE) || header.blocks != 0,
        is_general: header.source_len == 0 && header.protocol | header.device == 0,
        priority: header.priority,
    })
}
