//! The node's network devices and addresses.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::IpAddr,
};

use bytemuck::{Pod, Zeroable};
use ipnet::IpNet;
use proxy_common::{base::net::IfIndex, node::Mac};

use super::{
    netlink::{self, Attributes},
    route,
};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Inventory {
    pub devices: BTreeMap<IfIndex, Device>,
    /// What routes make local beyond the devices' addresses, as `ip route add local` does.
    pub local_ranges: BTreeSet<IpNet>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Device {
    pub name: String,
    /// As `ip link add … type` names it. Empty for hardware.
    pub kind: String,
    pub framing: Framing,
    pub mac: Mac,
    pub mtu: u32,
    /// The device that this one is a port of.
    pub master: Option<IfIndex>,
    /// Whether the device's master, such as a bond, shows all of its traffic again.
    pub is_slave: bool,
    pub link: Link,
    pub addresses: Vec<Address>,
    /// The id of the device's XDP program. The kernel announces no change of it.
    pub xdp_program: Option<u32>,
    /// Changes if the device may have left and come back, which takes its programs off, or has got
    /// someone else's TC filter.
    pub generation: u64,
}

/// The other end of a veth, or the device that one such as a macvlan sits on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Link {
    #[default]
    None,
    Here(IfIndex),
    InOtherNamespace,
}

impl Device {
    /// Whether the device is a veth whose other end is in another network namespace.
    pub fn has_peer(&self) -> bool {
        self.kind == "veth" && self.link == Link::InOtherNamespace
    }

    pub fn has_second_subnet(&self) -> bool {
        let sources = self.addresses.iter().filter(|address| address.is_source);
        [true, false].into_iter().any(|is_ipv4| {
            let mut subnets =
                sources.clone().filter(|it| it.ip.is_ipv4() == is_ipv4).map(|it| it.subnet);
            subnets.next().is_some_and(|first| subnets.any(|other| other != first))
        })
    }

    pub fn has_source_address(&self) -> bool {
        self.addresses.iter().any(|address| address.is_source)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Framing {
    #[default]
    Ethernet,
    /// No link header, as on tun, WireGuard and IPIP devices.
    Ip,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub ip: IpAddr,
    /// The range of the address's neighbours. On a point-to-point link, it is the other end.
    pub subnet: IpNet,
    /// Whether the kernel would choose it as a source: global, primary and confirmed.
    pub is_source: bool,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct LinkHeader {
    family: u16,
    hardware: u16,
    index: u32,
    flags: u32,
    change: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct AddressHeader {
    family: u8,
    prefix_len: u8,
    flags: u8,
    scope: u8,
    index: u32,
}

impl Inventory {
    /// The addresses from which the node can send.
    pub fn source_addresses(&self) -> impl Iterator<Item = IpAddr> {
        let addresses = self.devices.values().flat_map(|device| &device.addresses);
        addresses.filter(|address| address.is_source).map(|address| address.ip)
    }

    pub fn read() -> io::Result<Self> {
        let links = dump::<LinkHeader>(libc::RTM_GETLINK)?;
        let devices = links.iter().filter_map(|body| device(body)).collect();
        let mut inventory = Self { devices, local_ranges: route::local_ranges()? };
        inventory.read_addresses()?;
        Ok(inventory)
    }

    /// Reads all addresses again, because their order matters and a notification does not tell it.
    pub(super) fn read_addresses(&mut self) -> io::Result<()> {
        let bodies = dump::<AddressHeader>(libc::RTM_GETADDR)?;
        self.devices.values_mut().for_each(|device| device.addresses.clear());
        for (index, address) in bodies.iter().filter_map(|body| address(body)) {
            self.devices.entry(index).and_modify(|device| device.addresses.push(address));
        }
        Ok(())
    }

    pub fn is_local(&self, ip: IpAddr) -> bool {
        self.addresses().any(|own| own == ip) || self.local_ranges.iter().any(|it| it.contains(&ip))
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.devices.values().flat_map(|device| &device.addresses).map(|address| address.ip)
    }
}

fn dump<H: Pod>(kind: u16) -> io::Result<Vec<Vec<u8>>> {
    netlink::dump(libc::NETLINK_ROUTE, kind, bytemuck::bytes_of(&H::zeroed()))
}

pub(super) fn device(body: &[u8]) -> Option<(IfIndex, Device)> {
    const ARPHRD_RAWIP: u16 = 519;
    const ARPHRD_IP6GRE: u16 = 823;
    const IFLA_XDP_PROG_ID: u16 = 4;
    // A bridge reports on its ports in a family of its own, and deletes one that merely leaves it.
    let (header, attributes) =
        netlink::split::<LinkHeader>(body).filter(|(it, _)| it.family == 0)?;
    let attributes = Attributes(attributes);
    let info = attributes.nested(libc::IFLA_LINKINFO);
    let kind = info.text(libc::IFLA_INFO_KIND).unwrap_or_default();
    let slave_kind = info.text(libc::IFLA_INFO_SLAVE_KIND).unwrap_or_default();
    let device = Device {
        name: attributes.text(libc::IFLA_IFNAME)?,
        framing: match header.hardware {
            libc::ARPHRD_ETHER | libc::ARPHRD_LOOPBACK => Framing::Ethernet,
            libc::ARPHRD_NONE
            | libc::ARPHRD_PPP
            | libc::ARPHRD_TUNNEL
            | libc::ARPHRD_TUNNEL6
            | libc::ARPHRD_SIT
            | libc::ARPHRD_IPGRE
            | ARPHRD_IP6GRE
            | ARPHRD_RAWIP => Framing::Ip,
            _ => Framing::Other,
        },
        mac: Mac { octets: attributes.get(libc::IFLA_ADDRESS).unwrap_or_default() },
        mtu: attributes.get(libc::IFLA_MTU)?,
        master: attributes.get(libc::IFLA_MASTER).map(|index| IfIndex { index }),
        is_slave: slave_kind == "team"
            || (header.flags & libc::IFF_SLAVE as u32 != 0 && slave_kind != "vrf"),
        link: match attributes.get(libc::IFLA_LINK) {
            _ if attributes.bytes(libc::IFLA_LINK_NETNSID).is_some() => Link::InOtherNamespace,
            Some(index) => Link::Here(IfIndex { index }),
            None => Link::None,
        },
        kind,
        addresses: Vec::new(),
        xdp_program: attributes.nested(libc::IFLA_XDP).get(IFLA_XDP_PROG_ID),
        generation: 0,
    };
    Some((IfIndex { index: header.index }, device))
}

fn address(body: &[u8]) -> Option<(IfIndex, Address)> {
    const UNFIT: u32 = libc::IFA_F_SECONDARY | libc::IFA_F_TENTATIVE | libc::IFA_F_DEPRECATED;
    let (header, attributes) = netlink::split::<AddressHeader>(body)
        .filter(|(it, _)| matches!(it.family.into(), libc::AF_INET | libc::AF_INET6))?;
    let attributes = Attributes(attributes);
    // On a point-to-point link, `IFA_ADDRESS` is the other end's.
    let neighbour = attributes.address(libc::IFA_ADDRESS);
    let ip = attributes.address(libc::IFA_LOCAL).or(neighbour)?;
    let subnet = IpNet::new(neighbour.unwrap_or(ip), header.prefix_len).ok()?.trunc();
    let is_source = header.scope == libc::RT_SCOPE_UNIVERSE && u32::from(header.flags) & UNFIT == 0;
    Some((IfIndex { index: header.index }, Address { ip, subnet, is_source }))
}
