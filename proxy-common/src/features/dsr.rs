//! Direct server return.
//!
//! The first node wraps a client's packet, unchanged, in a datagram for the backend's node. That
//! unwraps and translates it, and sends the answers to the client from the frontend's address.
//!
//! ```text
//! IP, from node to node | UDP | Label | the backend's address | the client's IP packet
//! ```

use bytemuck::{Pod, Zeroable};

use crate::{
    base::net::{Addr, Family, Port, Protocol},
    choice,
    choose::{Choice, Tables, Target},
    layout,
    node::NodeSettings,
    service::{Client, EndpointKey, FrontendKind, TrafficPolicy},
};

/// The UDP port of wrapped packets, and of the agents' greetings.
pub const PORT: Port = Port::new(10267);

/// How much longer wrapping makes a packet.
pub fn overhead(family: Family) -> u32 {
    let (ip, udp, address) = if family == Family::V4 { (20, 8, 4) } else { (40, 8, 16) };
    ip + udp + size_of::<Label>() as u32 + address
}

/// A secret between two nodes. Their addresses prove nothing: a CNI masquerades pods behind them.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Pass {
    pub words: [u32; 2],
}

// By words: a derived comparison calls `memcmp`, a byte loop in BPF.
impl PartialEq for Pass {
    fn eq(&self, other: &Self) -> bool {
        (self.words[0] ^ other.words[0]) | (self.words[1] ^ other.words[1]) == 0
    }
}

/// What a datagram on [`PORT`] is. A later format takes other numbers.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Purpose([u8; 2]);

impl Purpose {
    pub const PACKET: Self = Self([0, 1]);
    /// These three have the greeter's own pass behind their label, which vouches for an answer.
    pub const GREETING: Self = Self([0, 2]);
    /// An agent's answer, with the pass to present.
    pub const WELCOME: Self = Self([0, 3]);
    /// The programs' answer while no agent runs.
    pub const ECHO: Self = Self([0, 4]);

    pub fn octets(self) -> [u8; 2] {
        self.0
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Label {
    pub pass: Pass,
    pub purpose: Purpose,
    /// The backend's, in network byte order.
    pub port: [u8; 2],
}

choice! {
    /// How another node answers our greetings.
    pub enum Attendance {
        Silent,
        /// Its programs may go on with their flows, but know no new backend.
        Unattended,
        Attended,
    }
}

/// Another node of the cluster, at one of its addresses.
#[repr(C)]
#[derive(
    Clone, Copy, Debug, Default, PartialEq, bytemuck::NoUninit, bytemuck::CheckedBitPattern,
)]
pub struct PeerNode {
    /// What its packets must bear.
    pub granted: Pass,
    /// What ours must.
    pub presented: Pass,
    pub attendance: Attendance,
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
    fn home(self, backend: &EndpointKey) -> Option<Addr>;
    fn attendance(self, node: &Addr) -> Option<Attendance>;
    fn is_ipsec_peer(self, addr: &Addr) -> bool;
}

/// What direct return makes of a new flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// The backend is on this node, and keeps the client's address.
    Here,
    Wrapped,
    /// It would be wrapped, but the backend's node has no agent at this moment.
    Unattended,
    // The others are masqueraded too.
    /// A pod could be taken for a client outside, and would not get the answers.
    NoPodTest,
    Sctp,
    /// A node drops packets from its own address, as its own would be after unwrapping.
    FromNode,
    NoHome,
    Silent,
    /// Wrapping would take the packets past a policy.
    Ipsec,
}

impl Way {
    /// `None` if direct return is not for this flow. Writes the address of the backend's node.
    pub fn of(
        tables: impl Peers,
        target: &Target,
        (Choice { client: from, backend, .. }, client): (&Choice, Client),
        settings: &NodeSettings,
        home: &mut Addr,
    ) -> Option<Self> {
        let frontend = &target.frontend;
        let is_external = frontend.kind != FrontendKind::ClusterIp && client == Client::Outside;
        (is_external && frontend.policy == TrafficPolicy::Cluster).then_some(())?;
        let key = EndpointKey { service: frontend.service, backend: *backend };
        *home = tables.home(&key)?;
        Some(if target.key.protocol == Protocol::Sctp {
            Self::Sctp
        } else if !settings.pod_test(from.addr.family()).exists() {
            Self::NoPodTest
        } else if tables.attendance(&from.addr).is_some() {
            Self::FromNode
        } else if tables.is_ipsec_peer(&from.addr) {
            Self::Ipsec
        } else if tables.endpoint(&key).is_some_and(|state| state.local) {
            Self::Here
        } else if tables.is_ipsec_peer(home) || tables.is_ipsec_peer(&backend.addr) {
            Self::Ipsec
        } else {
            match tables.attendance(home) {
                None => Self::NoHome,
                Some(Attendance::Silent) => Self::Silent,
                Some(Attendance::Unattended) => Self::Unattended,
                Some(Attendance::Attended) => Self::Wrapped,
            }
        })
    }
}
