//! The connections of both paths, and the backends' weights.

use std::collections::HashMap;

use anyhow::Result;
use proxy_common::{
    base::net::Addr,
    flow::{Connection, Phase},
    service::{EndpointKey, ServiceId, Weight},
};

use super::Reader;
use crate::bpf::map;

pub struct LiveConnection {
    /// False once one end has closed.
    pub is_open: bool,
    pub endpoint: EndpointKey,
    /// The node to which the connection is encapsulated.
    pub backend_node: Option<Addr>,
    /// The connection in the client's packets, and after their translation.
    pub as_sent: Connection,
    pub to_backend: Connection,
}

/// What decides each backend's share of new connections.
pub struct Shares {
    weights: HashMap<EndpointKey, Weight>,
    open: Option<HashMap<EndpointKey, u32>>,
}

impl Shares {
    pub fn weight(&self, key: &EndpointKey) -> Weight {
        self.weights.get(key).copied().unwrap_or_default()
    }

    pub fn open(&self, key: &EndpointKey) -> Option<u32> {
        Some(self.open.as_ref()?.get(key).copied().unwrap_or_default())
    }
}

impl Reader {
    pub(crate) fn live_connections(
        &self,
        wanted: impl Fn(ServiceId) -> bool,
        mut visit: impl FnMut(LiveConnection),
    ) -> Result<()> {
        let mut visit = |service, phase: Phase, ends: [_; 4], backend_node| {
            let [client, server, source, backend] = ends;
            if phase != Phase::Closed {
                visit(LiveConnection {
                    is_open: phase.is_open(),
                    endpoint: EndpointKey { service, backend },
                    backend_node,
                    as_sent: Connection { client, server },
                    to_backend: Connection { client: source, server: backend },
                });
            }
        };
        for it in self.sockets()?.into_iter().filter(|it| wanted(it.service)) {
            let ends = [it.client, it.backend, it.client, it.backend];
            visit(it.service, it.state.phase(), ends, None);
        }
        self.flows(&wanted, |it| {
            let ends = [it.client, it.frontend, it.source, it.backend];
            visit(it.service, it.phase, ends, it.backend_node)
        })
    }

    /// The weights, and the open connections of the `counted` Services. Counting reads all of
    /// conntrack, and gives nothing outside the node's network.
    pub(crate) fn shares(&self, counted: Option<impl Fn(ServiceId) -> bool>) -> Result<Shares> {
        let (mut weights, mut open) = (HashMap::new(), HashMap::new());
        self.pins.map(&map::WEIGHTS)?.scan(|key, weight| _ = weights.insert(key, weight))?;
        let Some(counted) = counted.filter(|_| self.ensure_on_node().is_ok()) else {
            return Ok(Shares { weights, open: None });
        };
        self.live_connections(counted, |it| {
            *open.entry(it.endpoint).or_default() += u32::from(it.is_open)
        })?;
        Ok(Shares { weights, open: Some(open) })
    }
}
