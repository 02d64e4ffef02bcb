//! The node in the maps: settings, devices and addresses.

pub mod nat;
pub mod shortcuts;
mod timeouts;

pub use timeouts::Timeouts;

use crate::{
    base::net::{Addr, Family, IfIndex, Port, PortRange},
    layout,
    service::{Client, Frontend, FrontendKind},
};

pub const MESH_PORTS: usize = 4;

/// Every network namespace numbers its loopback device 1.
pub const LOOPBACK: IfIndex = IfIndex { index: 1 };

layout! {
    /// Raised after every change to the maps. A UDP flow checks its backend again when it sees a
    /// new one, so its other packets cost no extra lookup.
    pub struct Epoch [4] {
        pub number: u32,
    }
}

impl Epoch {
    pub fn next(self) -> Self {
        Self { number: self.number.wrapping_add(1) }
    }
}

layout! {
    /// The kernel's name for a network namespace.
    pub struct NetnsCookie [8] {
        pub cookie: u64,
    }
}

layout! {
    /// How pods are told from outside clients in one family.
    pub struct PodTest [40] {
        pub network: Addr,
        pub mask: Addr,
        pub by_source: bool,
        /// Whether pods are recognised by [`Device::leads_to_pods`].
        pub by_device: bool,
        pub _pad: [u16; 3],
    }
}

impl PodTest {
    pub fn exists(&self) -> bool {
        self.by_source | self.by_device
    }

    pub fn covers(&self, source: Addr) -> bool {
        let [a, b]: [u64; 2] = bytemuck::cast(source);
        let [mask_a, mask_b]: [u64; 2] = bytemuck::cast(self.mask);
        self.by_source && bytemuck::cast::<_, Addr>([a & mask_a, b & mask_b]) == self.network
    }

    /// The kind of client whose packet arrives by `device`.
    pub fn client(&self, source: Addr, device: &Device) -> Client {
        let is_pod = self.covers(source) || (self.by_device && device.leads_to_pods);
        if is_pod { Client::Pod } else { Client::Outside }
    }
}

layout! {
    pub struct NodeSettings [128] {
        pub pods_v4: PodTest,
        pub pods_v6: PodTest,
        pub node_netns: NetnsCookie,
        pub epoch: Epoch,
        pub timeouts: Timeouts,
        pub snat_ports: PortRange,
        /// Unused slots hold zero.
        pub mesh_ports: [Port; MESH_PORTS],
        pub translate_node_sockets: bool,
        pub translate_pod_sockets: bool,
        pub masquerade_all: bool,
        pub count_connections: bool,
        /// Whether Services come from files, so that the only pods are the host's own containers.
        pub is_plain_host: bool,
        pub _pad: [u8; 3],
    }
}

impl NodeSettings {
    pub fn pod_test(&self, family: Family) -> &PodTest {
        match family {
            Family::V4 => &self.pods_v4,
            Family::V6 => &self.pods_v6,
        }
    }
}

layout! {
    pub struct Mac [6] {
        pub octets: [u8; 6],
    }
}

layout! {
    pub struct Device [72] {
        /// The sources of masqueraded flows that leave by this device.
        pub source_v4: Addr,
        pub source_v6: Addr,
        /// Padded with zeros. Only tools read it.
        pub name: [u8; 16],
        /// The device that routes name: for a switch's port the node's own on that switch, as a
        /// bridge is, and otherwise this one.
        pub routed: IfIndex,
        pub mtu: u32,
        /// The address of `routed`.
        pub mac: Mac,
        pub ethernet: bool,
        pub leads_to_pods: bool,
        /// Whether this is a veth whose other end is in another namespace.
        pub has_peer: bool,
        pub _pad: [u8; 7],
    }
}

impl Device {
    pub fn source(&self, family: Family) -> &Addr {
        match family {
            Family::V4 => &self.source_v4,
            Family::V6 => &self.source_v6,
        }
    }
}

layout! {
    /// A device that has the XDP program, with copies of `routed` and `mac` from its [`Device`].
    pub struct XdpDevice [12] {
        pub routed: IfIndex,
        pub mac: Mac,
        pub _pad: u16,
    }
}

layout! {
    /// One of the node's own addresses. 127.0.0.1 stands for all of 127.0.0.0/8.
    pub struct LocalAddress [2] {
        pub serves_node_ports: bool,
        /// A ClusterIP that is assigned to the node, as by a DNS cache, is not translated.
        pub overrides_cluster_ip: bool,
    }
}

impl LocalAddress {
    /// The key under which `addr` is found if it is the node's.
    pub fn key(addr: &Addr) -> Addr {
        let loopback = addr.family() == Family::V4 && addr.is_loopback();
        if loopback { Addr::loopback(Family::V4) } else { *addr }
    }

    /// Whether a frontend at this address is left untranslated.
    pub fn hides(&self, frontend: &Frontend) -> bool {
        self.overrides_cluster_ip && frontend.kind == FrontendKind::ClusterIp
    }
}

layout! {
    /// A range of addresses in a trie.
    pub struct RangeKey [20] {
        pub prefix_len: u32,
        pub addr: [u8; 16],
    }
}

impl RangeKey {
    /// The prefix length counts within the address's own family.
    pub fn new(addr: Addr, prefix_len: u8) -> Self {
        let mapped = if addr.family() == Family::V4 { 96 } else { 0 };
        Self { prefix_len: mapped + u32::from(prefix_len), addr: addr.octets }
    }

    pub fn of(addr: Addr) -> Self {
        Self { prefix_len: 128, addr: addr.octets }
    }
}

layout! {
    /// A range of addresses on one device.
    pub struct SubnetKey [24] {
        pub prefix_len: u32,
        pub device: IfIndex,
        pub addr: [u8; 16],
    }
}

impl SubnetKey {
    pub fn new(device: IfIndex, range: RangeKey) -> Self {
        Self { prefix_len: u32::BITS + range.prefix_len, device, addr: range.addr }
    }
}

layout! {
    pub struct Occupancy [8] {
        pub used: u32,
        pub limit: u32,
    }
}

layout! {
    /// What the agent last knew. Only tools read it.
    pub struct Status [56] {
        /// Seconds since 1970, or zero before the first sync.
        pub synced_at: u64,
        pub frontends: Occupancy,
        pub backends: Occupancy,
        pub endpoints: Occupancy,
        pub services: Occupancy,
        /// In tuples, of which a flow has two, and one that is masqueraded at egress three.
        pub flows: Occupancy,
        /// Services whose latest state is not in the maps, for lack of room or after an error.
        pub services_waiting: u32,
        pub _pad: u32,
    }
}
