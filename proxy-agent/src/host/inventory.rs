//! The node's network devices and addresses.

use std::{
    collections::BTreeMap, convert::Infallible, io, net::IpAddr, os::fd::AsRawFd, time::Duration,
};

use bytemuck::{Pod, Zeroable};
use nix::sys::socket::{MsgFlags, NetlinkAddr, bind, recv};
use proxy_common::{net::IfIndex, node::Mac};
use tokio::{net::UdpSocket, sync::watch};

use super::netlink::{self, Attributes};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Inventory {
    pub devices: BTreeMap<IfIndex, Device>,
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
    /// Whether its master, such as a bond, shows all of its traffic again.
    pub is_slave: bool,
    /// Whether its other end is in another network namespace.
    pub has_peer: bool,
    pub addresses: Vec<Address>,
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
    pub fn read() -> io::Result<Self> {
        let links = dump::<LinkHeader>(libc::RTM_GETLINK)?;
        let mut devices: BTreeMap<_, _> = links.iter().filter_map(|body| device(body)).collect();
        for (index, address) in
            dump::<AddressHeader>(libc::RTM_GETADDR)?.iter().filter_map(|body| address(body))
        {
            devices.entry(index).and_modify(|device| device.addresses.push(address));
        }
        Ok(Self { devices })
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.devices.values().flat_map(|device| &device.addresses).map(|address| address.ip)
    }
}

fn dump<H: Pod>(kind: u16) -> io::Result<Vec<Vec<u8>>> {
    netlink::dump(libc::NETLINK_ROUTE, kind, bytemuck::bytes_of(&H::zeroed()))
}

fn device(body: &[u8]) -> Option<(IfIndex, Device)> {
    const ARPHRD_RAWIP: u16 = 519;
    const ARPHRD_IP6GRE: u16 = 823;
    let (header, attributes) = netlink::split::<LinkHeader>(body)?;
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
        has_peer: kind == "veth" && attributes.bytes(libc::IFLA_LINK_NETNSID).is_some(),
        kind,
        addresses: Vec::new(),
    };
    Some((IfIndex { index: header.index }, device))
}

fn address(body: &[u8]) -> Option<(IfIndex, Address)> {
    const UNFIT: u32 = libc::IFA_F_SECONDARY | libc::IFA_F_TENTATIVE | libc::IFA_F_DEPRECATED;
    let (header, attributes) = netlink::split::<AddressHeader>(body)?;
    let attributes = Attributes(attributes);
    // On a point-to-point link, `IFA_ADDRESS` is the other end's.
    let bytes = attributes.bytes(libc::IFA_LOCAL).or(attributes.bytes(libc::IFA_ADDRESS))?;
    let ip = match header.family.into() {
        libc::AF_INET => IpAddr::from(<[u8; 4]>::try_from(bytes).ok()?),
        libc::AF_INET6 => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?),
        _ => return None,
    };
    let is_source = header.scope == libc::RT_SCOPE_UNIVERSE && u32::from(header.flags) & UNFIT == 0;
    Some((IfIndex { index: header.index }, Address { ip, is_source }))
}

/// Publishes the inventory now and after every change, for ever.
pub async fn watch(inventory: watch::Sender<Option<Inventory>>) {
    const RETRY: Duration = Duration::from_secs(1);
    loop {
        let Err(error) = follow(&inventory).await;
        tracing::warn!("cannot read the node's devices and addresses; trying again: {error}");
        tokio::time::sleep(RETRY).await;
    }
}

/// A notification is only a cue to read everything again, so a lost one loses nothing.
async fn follow(inventory: &watch::Sender<Option<Inventory>>) -> io::Result<Infallible> {
    let socket = netlink::socket(libc::NETLINK_ROUTE)?;
    socket.set_nonblocking(true)?;
    let groups = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
    bind(socket.as_raw_fd(), &NetlinkAddr::new(0, groups as u32))?;
    // Tokio has no netlink socket, but its datagram socket waits on any kind.
    let socket = UdpSocket::from_std(socket.into())?;
    loop {
        let latest = tokio::task::spawn_blocking(Inventory::read).await??;
        // Published even if equal: a device may have left and come back without its programs.
        inventory.send_replace(Some(latest));
        // The only error is that notifications were lost, which is as good a cue.
        let _ = socket.recv(&mut [0]).await;
        while let Ok(_) | Err(nix::Error::ENOBUFS) =
            recv(socket.as_raw_fd(), &mut [0], MsgFlags::empty())
        {}
    }
}
