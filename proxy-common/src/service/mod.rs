//! Services in the maps: frontends, backend sets, endpoints and affinity.

mod cursor;
pub mod maglev;
mod ports;
pub mod shards;
mod weight;

pub use cursor::{Cursor, Turn};
pub use ports::PortSet;
pub use weight::Weight;

use crate::{
    base::{
        drop::DropReason,
        hash::mix,
        net::{Addr, Peer, Port, Protocol, Seconds},
    },
    choice, layout,
};

layout! {
    /// One port of one Service in one family: a digest of those, so it is the same on every start.
    pub struct ServiceId [8] {
        pub id: u64,
    }
}

layout! {
    /// A digest of a set's content. A changed set is a new set, which a frontend switches to
    /// with one write. Zero means no set.
    pub struct SetId [8] {
        pub id: u64,
    }
}

layout! {
    /// Where clients connect. A NodePort has the unspecified address of its family.
    pub struct FrontendKey [24] {
        pub addr: Addr,
        pub port: Port,
        pub protocol: Protocol,
        pub _pad: [u8; 5],
    }
}

impl FrontendKey {
    pub fn new(addr: Addr, port: Port, protocol: Protocol) -> Self {
        Self { addr, port, protocol, _pad: [0; 5] }
    }
}

choice! {
    /// In order of precedence, for when two Services claim one address and port.
    pub enum FrontendKind {
        ClusterIp,
        NodePort,
        LoadBalancer,
        ExternalIp,
    }
}

choice! {
    /// The internal traffic policy of a ClusterIP, or the external one of any other frontend.
    pub enum TrafficPolicy {
        Cluster,
        Local,
    }
}

choice! {
    pub enum Algorithm {
        Random,
        RoundRobin,
        Maglev,
        LeastConnections,
        /// Maglev over the client's address, without its port.
        SourceHash,
    }
}

impl Algorithm {
    /// Whether every node gives a flow the same backend.
    pub fn is_hashed(self) -> bool {
        matches!(self, Self::Maglev | Self::SourceHash)
    }
}

layout! {
    pub struct BackendSet [16] {
        pub set: SetId,
        pub count: u32,
        /// The length of the set's Maglev table, or zero if it has none.
        pub maglev_size: u32,
    }
}

layout! {
    pub struct Frontend [56] {
        pub service: ServiceId,
        pub cluster: BackendSet,
        /// Filled only under the `Local` policy.
        pub local: BackendSet,
        /// The sources that may connect. Without a set, all may.
        pub source_ranges: SetId,
        /// How long ClientIP affinity lasts, or zero without it.
        pub affinity: Seconds,
        pub kind: FrontendKind,
        pub policy: TrafficPolicy,
        pub algorithm: Algorithm,
        /// Whether no socket may be translated, by an annotation or because of the port.
        pub packet_path_only: bool,
    }
}

choice! {
    /// Where a connection comes from, as kube-proxy tells clients apart.
    pub enum Client {
        Outside,
        Pod,
        Node,
    }
}

/// How a frontend treats a new connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Treatment {
    /// Which of the frontend's two backend sets applies.
    pub policy: TrafficPolicy,
    /// Whether the backend sees the node's address. A hairpin always does, whatever this says.
    pub masquerade: bool,
}

impl Frontend {
    /// Chooses the backend set and the masquerading as kube-proxy does. Without `detects_pods`,
    /// every pod counts as [`Client::Outside`].
    pub fn treatment(&self, client: Client, detects_pods: bool, masquerade_all: bool) -> Treatment {
        let (policy, masquerade) = match (self.kind, self.policy, client) {
            (FrontendKind::ClusterIp, policy, client) => {
                (policy, masquerade_all || (detects_pods && client != Client::Pod))
            }
            (_, TrafficPolicy::Local, Client::Outside) => (TrafficPolicy::Local, false),
            // Clients inside the cluster never meet the external load balancer that would have
            // steered them to a node with endpoints, so every endpoint serves them.
            (_, TrafficPolicy::Local, Client::Pod) => (TrafficPolicy::Cluster, false),
            _ => (TrafficPolicy::Cluster, true),
        };
        Treatment { policy, masquerade }
    }

    pub fn backends(&self, policy: TrafficPolicy) -> &BackendSet {
        match policy {
            TrafficPolicy::Cluster => &self.cluster,
            TrafficPolicy::Local => &self.local,
        }
    }

    pub fn has_sets_of(&self, other: &Self) -> bool {
        self.cluster.set == other.cluster.set
            && self.local.set == other.local.set
            && self.source_ranges == other.source_ranges
    }

    /// Whether a client may connect at all. It is refused only if no node has a usable endpoint.
    pub fn admit(&self, is_in_source_ranges: impl FnOnce() -> bool) -> Result<(), DropReason> {
        if self.cluster.count | self.local.count == 0 {
            return Err(DropReason::NoEndpoints);
        }
        if self.source_ranges.id != 0 && !is_in_source_ranges() {
            return Err(DropReason::SourceNotAllowed);
        }
        Ok(())
    }

    pub fn has_affinity(&self) -> bool {
        self.affinity.seconds != 0
    }

    /// Whether all flows from one address must get one backend.
    pub fn keeps_clients(&self) -> bool {
        self.has_affinity() || self.algorithm == Algorithm::SourceHash
    }

    pub fn remembers(&self, affinity: &Affinity, now: Seconds) -> bool {
        now.since(affinity.last_used) <= self.affinity
    }
}

layout! {
    /// A position in a backend set, or a chunk of its Maglev table.
    pub struct SlotKey [16] {
        pub set: SetId,
        pub slot: u32,
        pub _pad: u32,
    }
}

impl SlotKey {
    pub fn new(set: SetId, slot: u32) -> Self {
        Self { set, slot, _pad: 0 }
    }
}

pub const MAGLEV_CHUNK: usize = 256;

/// A stretch of a Maglev table, whose entries are slots of the backend set.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
pub struct MaglevChunk {
    pub slots: [u16; MAGLEV_CHUNK],
}

/// Where a client's flow falls in a Maglev table. It ignores the destination, which for a
/// NodePort differs from node to node.
pub fn flow_hash(client: &Addr, port: Port) -> u32 {
    let [high, low]: [u64; 2] = bytemuck::cast(*client);
    let mixed = mix(mix(u64::from_be(high) ^ u64::from(port.number)) ^ u64::from_be(low));
    (mixed >> 32) as u32
}

layout! {
    pub struct EndpointKey [32] {
        pub service: ServiceId,
        pub backend: Peer,
    }
}

layout! {
    /// An endpoint's conditions, and the backend sets that they put it in.
    pub struct EndpointState [6] {
        pub ready: bool,
        pub serving: bool,
        pub terminating: bool,
        pub local: bool,
        pub in_cluster_set: bool,
        pub in_local_set: bool,
    }
}

impl EndpointState {
    pub fn is_in(&self, policy: TrafficPolicy) -> bool {
        match policy {
            TrafficPolicy::Cluster => self.in_cluster_set,
            TrafficPolicy::Local => self.in_local_set,
        }
    }

    /// Whether a UDP flow may stay. An endpoint that takes new flows keeps its old ones.
    pub fn keeps_flows(&self) -> bool {
        self.serving || self.in_cluster_set || self.in_local_set
    }
}

layout! {
    pub struct AffinityKey [24] {
        pub service: ServiceId,
        pub client: Addr,
    }
}

layout! {
    pub struct Affinity [32] {
        pub backend: Peer,
        pub last_used: Seconds,
        pub _pad: u32,
    }
}

layout! {
    /// An affinity whose first packet has yet to pass the firewall. The client's other first
    /// packets follow it meanwhile.
    pub struct OfferedAffinity [56] {
        pub key: AffinityKey,
        pub affinity: Affinity,
    }
}

impl OfferedAffinity {
    pub const LIFETIME: Seconds = Seconds::new(1);

    pub fn slot(key: &AffinityKey) -> u32 {
        mix(key.service.id ^ key.client.fold()) as u32 % 1024
    }
}

/// What the longest-prefix trie of source ranges matches: a set, then an address. Plain bytes,
/// because a trie's key is packed.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, bytemuck::Pod, bytemuck::Zeroable)]
pub struct SourceRange {
    pub set: [u8; 8],
    pub source: [u8; 16],
}

impl SourceRange {
    /// The prefix length of a single address.
    pub const BITS: u32 = 8 * size_of::<Self>() as u32;

    pub fn new(set: SetId, source: Addr) -> Self {
        Self { set: set.id.to_ne_bytes(), source: source.octets }
    }
}

/// A key of the trie of source ranges.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, bytemuck::Pod, bytemuck::Zeroable)]
pub struct SourceRangeKey {
    pub prefix_len: u32,
    pub range: SourceRange,
}

/// A DNS label, padded with zeros.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Label {
    pub text: [u8; 64],
}

impl Label {
    /// Keeps the first 64 bytes: more than Kubernetes allows in a name.
    pub fn new(name: &str) -> Self {
        let mut text = [0; 64];
        text.iter_mut().zip(name.bytes()).for_each(|(to, from)| *to = from);
        Self { text }
    }

    pub fn as_bytes(&self) -> &[u8] {
        self.text.split(|&byte| byte == 0).next().unwrap_or_default()
    }
}

/// What a [`ServiceId`] stands for. Only tools read it.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
pub struct ServiceLabel {
    pub namespace: Label,
    pub name: Label,
    pub port_name: Label,
}

#[cfg(test)]
mod tests {
    use super::{Client::*, FrontendKind::*, TrafficPolicy::*, *};

    #[test]
    fn frontends_treat_clients_as_kube_proxy_does() {
        for (kind, policy, client, set, masquerade) in [
            (ClusterIp, Cluster, Pod, Cluster, false),
            (ClusterIp, Local, Pod, Local, false),
            (ClusterIp, Local, Node, Local, true),
            (ClusterIp, Cluster, Outside, Cluster, true),
            (NodePort, Cluster, Pod, Cluster, true),
            (NodePort, Local, Outside, Local, false),
            (LoadBalancer, Local, Pod, Cluster, false),
            (ExternalIp, Local, Node, Cluster, true),
        ] {
            let frontend = Frontend { kind, policy, ..Default::default() };
            let expected = Treatment { policy: set, masquerade };
            assert_eq!(frontend.treatment(client, true, false), expected, "{kind:?} {client:?}");
        }
    }

    #[test]
    fn only_cluster_ips_follow_the_detector_and_masquerade_all() {
        let cluster_ip = Frontend::default();
        assert!(!cluster_ip.treatment(Outside, false, false).masquerade);
        assert!(cluster_ip.treatment(Pod, true, true).masquerade);
        let node_port = Frontend { kind: NodePort, policy: Local, ..cluster_ip };
        assert!(!node_port.treatment(Outside, true, true).masquerade);
    }
}
