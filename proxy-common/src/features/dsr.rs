//! Direct server return.
//!
//! The first node encapsulates a client's packet, unchanged, in a UDP datagram for the backend's
//! node. That node decapsulates and translates it, and answers the client from the frontend's
//! address.
//!
//! ```text
//! IP, from node to node | UDP | EncapHeader | the backend's address | the client's IP packet
//! ```

use bytemuck::{Pod, Zeroable};

use crate::{
    base::net::{Addr, Family, IfIndex, Port, Protocol},
    choice,
    choose::{Choice, Tables, Target},
    layout,
    node::NodeSettings,
    service::{Client, EndpointKey, FrontendKind, TrafficPolicy},
};

/// The UDP port of encapsulated packets, and of the agents' keepalives.
pub const PORT: Port = Port::new(10267);

/// How many bytes encapsulation adds to a packet.
pub fn overhead(family: Family) -> u32 {
    let (ip, udp, address) = if family == Family::V4 { (20, 8, 4) } else { (40, 8, 16) };
    ip + udp + size_of::<EncapHeader>() as u32 + address
}

/// A secret key between two nodes. Their addresses prove nothing: a CNI masquerades pods behind
/// them.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct EncapKey {
    pub words: [u32; 2],
}

// Compared by words: a derived comparison calls `memcmp`, a byte loop in BPF.
impl PartialEq for EncapKey {
    fn eq(&self, other: &Self) -> bool {
        (self.words[0] ^ other.words[0]) | (self.words[1] ^ other.words[1]) == 0
    }
}

/// What a datagram on [`PORT`] is. A later format takes other numbers.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct MessageType([u8; 2]);

impl MessageType {
    pub const PACKET: Self = Self([0, 1]);
    /// A keepalive and both kinds of reply have a nonce behind their header, which authenticates
    /// the reply.
    pub const KEEPALIVE: Self = Self([0, 2]);
    /// An agent's reply, with the key that the keepalive's sender is to use.
    pub const KEEPALIVE_REPLY: Self = Self([0, 3]);
    /// The programs' reply while no agent runs.
    pub const ECHO: Self = Self([0, 4]);
    /// Follows an agent's reply, with the same nonce and then the backends that its node has ejected.
    pub const EJECTED: Self = Self([0, 5]);

    pub fn octets(self) -> [u8; 2] {
        self.0
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct EncapHeader {
    pub encap_key: EncapKey,
    pub message_type: MessageType,
    /// The backend's port, in network byte order.
    pub port: [u8; 2],
}

choice! {
    /// How another node answers our keepalives.
    pub enum PeerState {
        Down,
        /// The node's programs still serve their flows, but learn of no new backend.
        NoAgent,
        Up,
    }
}

/// Another node of the cluster, at one of its addresses.
#[repr(C)]
#[derive(
    Clone, Copy, Debug, Default, PartialEq, bytemuck::NoUninit, bytemuck::CheckedBitPattern,
)]
pub struct PeerNode {
    /// The key that this peer's packets must carry.
    pub inbound_key: EncapKey,
    /// The key that our packets to this peer must carry.
    pub outbound_key: EncapKey,
    pub peer_state: PeerState,
    pub _pad: [u8; 7],
}

layout! {
    pub struct DsrSettings [40] {
        /// The addresses by which the other nodes know this one.
        pub source_v4: Addr,
        pub source_v6: Addr,
        /// Whether any Service wants direct return.
        pub is_on: bool,
        pub _pad: [u8; 7],
    }
}

/// The maps that direct return adds to a choice.
pub trait Peers: Tables {
    /// The address of a backend's node, if its Service wants direct return. It may be unspecified.
    fn backend_node(self, backend: &EndpointKey) -> Option<Addr>;
    fn peer_state(self, node: &Addr) -> Option<PeerState>;
    fn is_ipsec_peer(self, addr: &Addr) -> bool;
}

/// Whether a new flow gets direct return, and why not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DsrPath {
    /// The backend is on this node, and keeps the client's address.
    Here,
    Encapsulated,
    /// The flow would be encapsulated, but the backend's node has no agent at this moment.
    NoAgent,
    // Flows of the remaining variants are masqueraded, as are those of `NoAgent`.
    /// A pod could be taken for a client outside, and would not get the answers.
    NoPodTest,
    Sctp,
    /// The client is a node. After decapsulation it could see its own address as the source, and
    /// would drop the packet.
    FromNode,
    UnknownNode,
    NodeDown,
    /// Encapsulation would bypass an IPsec policy.
    Ipsec,
}

impl DsrPath {
    /// `None` if direct return is not for this flow. Writes the address of the backend's node.
    pub fn of(
        tables: impl Peers,
        target: &Target,
        (Choice { client: from, backend, .. }, client, entry): (&Choice, Client, IfIndex),
        settings: &NodeSettings,
        backend_node: &mut Addr,
    ) -> Option<Self> {
        let frontend = &target.frontend;
        let is_external = frontend.kind != FrontendKind::ClusterIp && client == Client::Outside;
        (is_external && frontend.policy == TrafficPolicy::Cluster).then_some(())?;
        let key = EndpointKey { service: frontend.service, backend: *backend };
        *backend_node = tables.backend_node(&key)?;
        let is_from_afar =
            || settings.is_plain_host && tables.device(entry, |it| it.leads_to_pods) == Some(false);
        Some(if target.key.protocol == Protocol::Sctp {
            Self::Sctp
        } else if !settings.pod_test(from.addr.family()).exists() && !is_from_afar() {
            Self::NoPodTest
        } else if tables.peer_state(&from.addr).is_some() {
            Self::FromNode
        } else if tables.is_ipsec_peer(&from.addr) {
            Self::Ipsec
        } else if tables.endpoint(&key).is_some_and(|state| state.local) {
            Self::Here
        } else if tables.is_ipsec_peer(backend_node) || tables.is_ipsec_peer(&backend.addr) {
            Self::Ipsec
        } else {
            match tables.peer_state(backend_node) {
                None => Self::UnknownNode,
                Some(PeerState::Down) => Self::NodeDown,
                Some(PeerState::NoAgent) => Self::NoAgent,
                Some(PeerState::Up) => Self::Encapsulated,
            }
        })
    }
}
