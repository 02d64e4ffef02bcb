//! The entries of the Service maps.

use bytemuck::{bytes_of, checked::try_pod_read_unaligned};
use proxy_common::{
    base::net::Peer,
    service::{
        EndpointKey, EndpointState, Frontend, FrontendKey, MaglevChunk, ServiceId, ServiceLabel,
        SetId, SlotKey, shards::ShardDirectory,
    },
};

use crate::bpf::map::{self, Layout, SourceRangeKey};

/// One of the Service maps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Frontends,
    Shards,
    Backends,
    Maglev,
    Endpoints,
    Services,
    SourceRanges,
}

impl Kind {
    /// Each map comes before those that it refers to, which is the order in which it is safe to delete.
    pub const ALL: [Self; 7] = [
        Self::Frontends,
        Self::Shards,
        Self::Backends,
        Self::Maglev,
        Self::Endpoints,
        Self::Services,
        Self::SourceRanges,
    ];

    pub fn name(self) -> &'static str {
        self.map().name
    }

    pub fn map(self) -> &'static map::Spec {
        match self {
            Self::Frontends => &map::FRONTENDS,
            Self::Shards => &map::SHARDS,
            Self::Backends => &map::BACKENDS,
            Self::Maglev => &map::MAGLEV,
            Self::Endpoints => &map::ENDPOINTS,
            Self::Services => &map::SERVICES,
            Self::SourceRanges => &map::SOURCE_RANGES,
        }
    }

    /// What to do when the map is full.
    pub fn remedy(self) -> &'static str {
        match self {
            Self::Frontends | Self::Services => "raise --max-frontends",
            Self::Shards | Self::Backends | Self::Endpoints | Self::Maglev => {
                "raise --max-endpoints"
            }
            Self::SourceRanges => "use fewer loadBalancerSourceRanges",
        }
    }
}

/// A key and its value.
#[derive(Clone)]
pub enum Row {
    Frontend(FrontendKey, Box<Frontend>),
    Shards(SetId, Box<ShardDirectory>),
    Backend(SlotKey, Peer),
    Maglev(SlotKey, Box<MaglevChunk>),
    Endpoint(EndpointKey, EndpointState),
    Service(ServiceId, Box<ServiceLabel>),
    SourceRange(SourceRangeKey),
}

impl Row {
    pub fn kind(&self) -> Kind {
        match self {
            Self::Frontend(..) => Kind::Frontends,
            Self::Shards(..) => Kind::Shards,
            Self::Backend(..) => Kind::Backends,
            Self::Maglev(..) => Kind::Maglev,
            Self::Endpoint(..) => Kind::Endpoints,
            Self::Service(..) => Kind::Services,
            Self::SourceRange(..) => Kind::SourceRanges,
        }
    }

    pub(super) fn encode(&self) -> (&[u8], &[u8]) {
        match self {
            Self::Frontend(key, frontend) => (bytes_of(key), bytes_of(&**frontend)),
            Self::Shards(key, directory) => (bytes_of(key), bytes_of(&**directory)),
            Self::Backend(key, backend) => (bytes_of(key), bytes_of(backend)),
            Self::Maglev(key, chunk) => (bytes_of(key), bytes_of(&**chunk)),
            Self::Endpoint(key, state) => (bytes_of(key), bytes_of(state)),
            Self::Service(key, label) => (bytes_of(key), bytes_of(&**label)),
            Self::SourceRange(key) => (bytes_of(key), bytes_of(&true)),
        }
    }

    /// `None` for an entry that makes no sense, as someone else may have written.
    pub(super) fn decode(kind: Kind, key: &[u8], value: &[u8]) -> Option<Self> {
        fn read<T: Layout>(bytes: &[u8]) -> Option<T> {
            try_pod_read_unaligned(bytes).ok()
        }
        Some(match kind {
            Kind::Frontends => Self::Frontend(read(key)?, Box::new(read(value)?)),
            Kind::Shards => Self::Shards(read(key)?, Box::new(read(value)?)),
            Kind::Backends => Self::Backend(read(key)?, read(value)?),
            Kind::Maglev => Self::Maglev(read(key)?, Box::new(read(value)?)),
            Kind::Endpoints => Self::Endpoint(read(key)?, read(value)?),
            Kind::Services => Self::Service(read(key)?, Box::new(read(value)?)),
            Kind::SourceRanges => Self::SourceRange(read(key)?),
        })
    }
}
