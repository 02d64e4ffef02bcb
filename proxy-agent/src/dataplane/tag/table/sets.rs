//! The sets and maps of our table, and their elements.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use proxy_common::{
    base::net::{Family, Peer, Port},
    features::tag::{BackendNumber, Tag},
    service::FrontendKey,
};

use crate::host::{
    netlink::{attribute, nested, number, text},
    nftables::{ELEMENT_DATA, ELEMENT_KEY, ELEMENT_KEY_END, SET_FLAGS, SET_NAME},
};

/// The bits of a source port that spread the node's untagged flows. TCP's lowest is not random.
pub const SPREAD_MASK: u16 = 0x1e;

/// What a set says of a frontend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Fact {
    /// The backend that each number stands for.
    Backends,
    /// The frontend exists. The facts below are read only for the node's own or untagged flows.
    Frontends,
    /// The backend of a flow without a tag.
    Fallback,
    /// Another backend than the fallback, for some source ports.
    Spread,
    /// The frontend has no endpoints.
    Refused,
    /// The frontend has source ranges.
    Guarded,
    Sources,
    Unmasqueraded,
    /// The frontend is an external IP or a load balancer's address.
    External,
    /// The frontend's `externalTrafficPolicy` is `Local`.
    Local,
}

/// How packets name a frontend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Scope {
    pub family: Family,
    /// A NodePort is matched by its port alone.
    pub is_node_port: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Set {
    Of(Fact, Scope),
    NodePortAddresses(Family),
    /// The TCP ports of all backends.
    BackendPorts,
    /// The ports of the invalid segments that have just come from a backend for the node.
    Strays,
    /// This set has an element for as long as an agent runs.
    Alive,
    /// This set has an element once the programs have left a flow to a kube-proxy that has come back.
    Successor,
    /// This set has an element while a returning kube-proxy may still be writing its first rules.
    Handover,
}

/// A part of a set's key.
#[derive(Clone, Copy)]
pub enum Field {
    Source(Family),
    Destination(Family),
    Protocol,
    /// The protocol from the IP header, for a set of ranges. nft 1.0.6 could not load `Protocol`
    /// into such a set.
    NextHeader(Family),
    Port,
    SourcePort(u16),
    Priority(u32),
    Direction,
    InputDevice,
}

impl Field {
    pub fn size(self) -> u32 {
        match self {
            Self::Source(Family::V6) | Self::Destination(Family::V6) => 16,
            Self::Source(_) | Self::Destination(_) | Self::Priority(_) | Self::InputDevice => 4,
            Self::Port | Self::SourcePort(_) => 2,
            Self::Protocol | Self::NextHeader(_) | Self::Direction => 1,
        }
    }

    /// The number of the field's type in `nft`, which the kernel only stores.
    fn data_type(self) -> u32 {
        match self {
            Self::Source(family) | Self::Destination(family) => 7 + family as u32,
            Self::Protocol | Self::NextHeader(_) => 12,
            Self::Port | Self::SourcePort(_) => 13,
            Self::InputDevice => 20,
            Self::Priority(_) => 23,
            Self::Direction => 27,
        }
    }
}

impl Scope {
    /// An address comes before a NodePort, as in the programs.
    pub fn all() -> impl Iterator<Item = Self> + Clone {
        let of_kind = |is_node_port| Family::ALL.map(|family| Self { family, is_node_port });
        [false, true].into_iter().flat_map(of_kind)
    }

    pub fn of(frontend: &FrontendKey) -> Self {
        Self { family: frontend.addr.family(), is_node_port: frontend.addr.is_unspecified() }
    }

    pub fn name(self, what: &str) -> String {
        format!(
            "{}{what}-{}",
            if self.is_node_port { "node-port-" } else { "" },
            suffix(self.family)
        )
    }
}

fn suffix(family: Family) -> &'static str {
    if family == Family::V4 { "v4" } else { "v6" }
}

impl Set {
    pub fn all() -> impl Iterator<Item = Self> {
        use Fact::*;
        let facts = [
            Backends,
            Frontends,
            Fallback,
            Spread,
            Refused,
            Guarded,
            Sources,
            Unmasqueraded,
            External,
            Local,
        ];
        let sets = facts.into_iter().flat_map(|fact| Scope::all().map(move |scope| (fact, scope)));
        (sets.filter(|(fact, scope)| {
            !(matches!(fact, Unmasqueraded | External) && scope.is_node_port)
        }))
        .map(|(fact, scope)| Self::Of(fact, scope))
        .chain(Family::ALL.map(Self::NodePortAddresses))
        .chain([
            Self::BackendPorts,
            Self::Strays,
            Self::Alive,
            Self::Successor,
            Self::Handover,
        ])
    }

    pub fn name(self) -> String {
        match self {
            Self::Of(fact, scope) => scope.name(&format!("{fact:?}").to_lowercase()),
            Self::NodePortAddresses(family) => format!("node-port-addresses-{}", suffix(family)),
            Self::BackendPorts => "backend-ports".into(),
            Self::Strays | Self::Alive | Self::Successor | Self::Handover => {
                format!("{self:?}").to_lowercase()
            }
        }
    }

    pub fn has_intervals(self) -> bool {
        matches!(self, Self::Of(Fact::Sources, _) | Self::NodePortAddresses(_))
    }

    pub fn family(self) -> Option<Family> {
        match self {
            Self::Of(_, Scope { family, .. }) | Self::NodePortAddresses(family) => Some(family),
            _ => None,
        }
    }

    /// A masked field comes first, or `nft` could not read its own listing.
    pub fn key(self) -> Vec<Field> {
        let (fact, Scope { family, is_node_port }) = match self {
            Self::Of(fact, scope) => (fact, scope),
            Self::NodePortAddresses(family) => {
                return vec![Field::Destination(family), Field::Port];
            }
            Self::BackendPorts => return vec![Field::SourcePort(u16::MAX)],
            Self::Strays => return vec![Field::SourcePort(u16::MAX), Field::Port],
            // These sets are flags, so their key is a field that is the same in every packet that
            // reads them.
            Self::Alive => return vec![Field::InputDevice],
            Self::Successor | Self::Handover => return vec![Field::Direction],
        };
        let (first, protocol) = match fact {
            Fact::Backends => (Some(Field::Priority(Tag::NUMBER_MASK)), Field::Protocol),
            Fact::Spread => (Some(Field::SourcePort(SPREAD_MASK)), Field::Protocol),
            Fact::Sources => (Some(Field::Source(family)), Field::NextHeader(family)),
            _ => (None, Field::Protocol),
        };
        let address = (!is_node_port).then_some(Field::Destination(family));
        first.into_iter().chain(address).chain([protocol, Field::Port]).collect()
    }

    /// The netlink attributes that create the set.
    pub(super) fn definition(self, id: u32) -> Vec<Vec<u8>> {
        const CONCATENATED: i32 = 0x80;
        let expiring = |seconds: u64| {
            let flags = libc::NFT_SET_TIMEOUT | libc::NFT_SET_EVAL;
            (flags, attribute(11, &(seconds * 1000).to_be_bytes()))
        };
        let describe = |[type_kind, length_kind]: [u16; 2], fields: &[Field]| {
            let length = match fields {
                [only] => only.size(),
                _ => fields.iter().map(|it| it.size().next_multiple_of(4)).sum(),
            };
            let data_type = fields.iter().fold(0, |all, it| all << 6 | it.data_type());
            [number(type_kind, data_type), number(length_kind, length)].concat()
        };
        let key = self.key();
        let (flags, details) = match self {
            Self::Of(Fact::Backends | Fact::Fallback | Fact::Spread, scope) => (
                libc::NFT_SET_MAP,
                describe([6, 7], &[Field::Destination(scope.family), Field::Port]),
            ),
            _ if self.has_intervals() => {
                let lengths =
                    Vec::from_iter(key.iter().map(|it| nested(1, &[number(1, it.size())])));
                (libc::NFT_SET_INTERVAL | CONCATENATED, nested(9, &[nested(2, &lengths)]))
            }
            Self::Strays => expiring(1),
            Self::Alive => expiring(8),
            Self::Successor => expiring(24 * 3600),
            Self::Handover => expiring(300),
            _ => (0, Vec::new()),
        };
        vec![
            text(SET_NAME, &self.name()),
            number(SET_FLAGS, flags as u32),
            describe([4, 5], &key),
            number(10, id),
            details,
        ]
    }
}

/// An element's key, and the frontend that it is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Key {
    Backend(FrontendKey, BackendNumber),
    /// The number is the masked source port.
    Spread(FrontendKey, u16),
    Source(FrontendKey, IpNet),
    /// For each fact that takes nothing but the frontend.
    Plain(FrontendKey, Fact),
    NodePortAddresses(IpNet),
    BackendPort(Port),
    Alive,
}

fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

fn port(number: u16) -> Vec<u8> {
    [number.to_be_bytes(), [0; 2]].concat()
}

fn frontend(key: &FrontendKey) -> Vec<u8> {
    let address = if key.addr.is_unspecified() { Vec::new() } else { octets(key.addr.into()) };
    [address, vec![key.protocol as u8, 0, 0, 0], port(key.port.number)].concat()
}

impl Key {
    pub fn set(&self) -> Set {
        match self {
            Self::Backend(key, _) => Set::Of(Fact::Backends, Scope::of(key)),
            Self::Spread(key, _) => Set::Of(Fact::Spread, Scope::of(key)),
            Self::Source(key, _) => Set::Of(Fact::Sources, Scope::of(key)),
            Self::Plain(key, fact) => Set::Of(*fact, Scope::of(key)),
            Self::NodePortAddresses(range) => Set::NodePortAddresses(Family::of(range.addr())),
            Self::BackendPort(_) => Set::BackendPorts,
            Self::Alive => Set::Alive,
        }
    }

    /// One entry of a message's list of elements.
    pub(super) fn encode(&self, backend: Option<Peer>) -> Vec<u8> {
        let part = |kind, fields: &[Vec<u8>]| nested(kind, &[attribute(1, &fields.concat())]);
        let range = |range: &IpNet, first, last| {
            let (start, end) = (octets(range.network()), octets(range.broadcast()));
            [part(ELEMENT_KEY, &[start, first]), part(ELEMENT_KEY_END, &[end, last])].concat()
        };
        let key = match self {
            Self::Backend(key, it) => {
                part(ELEMENT_KEY, &[it.bits().to_ne_bytes().into(), frontend(key)])
            }
            Self::Spread(key, bits) => part(ELEMENT_KEY, &[port(*bits), frontend(key)]),
            Self::Source(key, sources) => range(sources, frontend(key), frontend(key)),
            Self::Plain(key, _) => part(ELEMENT_KEY, &[frontend(key)]),
            Self::NodePortAddresses(addresses) => range(addresses, port(0), port(u16::MAX)),
            Self::BackendPort(port) => part(ELEMENT_KEY, &[port.number.to_be_bytes().into()]),
            Self::Alive => part(ELEMENT_KEY, &[vec![0; 4]]),
        };
        let data = backend
            .map(SocketAddr::from)
            .map(|it| part(ELEMENT_DATA, &[octets(it.ip()), port(it.port())]));
        nested(1, &[key, data.unwrap_or_default()])
    }
}

/// The backend in a map's element.
pub(super) fn decode_backend(data: &[u8]) -> Option<Peer> {
    let (address, [high, low, ..]) = data.split_last_chunk::<4>()?;
    let v4 = <[u8; 4]>::try_from(address).map(IpAddr::from);
    let ip = v4.or_else(|_| <[u8; 16]>::try_from(address).map(IpAddr::from)).ok()?;
    Some(SocketAddr::new(ip, u16::from_be_bytes([*high, *low])).into())
}
