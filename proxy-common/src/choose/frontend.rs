//! From a destination to a frontend.

use super::{Tables, local_address};
use crate::{
    base::net::{Addr, Peer, Port, Protocol},
    node::nat::Engine,
    service::{EndpointKey, Frontend, FrontendKey, ServiceId},
};

/// A frontend, and the key under which it was found.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Target {
    pub key: FrontendKey,
    pub frontend: Frontend,
}

/// Why a destination is no frontend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoFrontend {
    /// No Service has this address, and it is not the node's.
    ForeignAddress,
    /// The address is a ClusterIP that is assigned to the node, which serves it itself.
    AssignedToNode,
    /// The address is the node's, but serves no NodePorts.
    ExcludedAddress,
    /// The address is the node's, and the port is no NodePort.
    NoNodePort,
}

impl Target {
    /// Loads the frontend at an address: one for that very address, or else a NodePort.
    ///
    /// A ClusterIP that is assigned to the node, as by a DNS cache, is a frontend only for
    /// conntrack. The cache's own rules then say which packets stay untranslated.
    #[inline(never)]
    pub fn find(
        &mut self,
        tables: impl Tables,
        addr: &Addr,
        port: Port,
        protocol: Protocol,
        engine: Engine,
    ) -> Result<(), NoFrontend> {
        if addr.is_unspecified() {
            return Err(NoFrontend::ForeignAddress);
        }
        self.key = FrontendKey::new(*addr, port, protocol);
        let is_exact = self.load(tables);
        if is_exact && engine == Engine::Conntrack {
            return Ok(());
        }
        let Some(local) = local_address(tables, addr) else {
            return if is_exact { Ok(()) } else { Err(NoFrontend::ForeignAddress) };
        };
        if is_exact && !local.hides(&self.frontend) {
            return Ok(());
        }
        self.key.addr = Addr::unspecified(addr.family());
        match local.serves_node_ports {
            true if self.load(tables) => Ok(()),
            _ if is_exact => Err(NoFrontend::AssignedToNode),
            true => Err(NoFrontend::NoNodePort),
            false => Err(NoFrontend::ExcludedAddress),
        }
    }

    /// Whether only conntrack may translate this frontend, because the node has its address.
    #[inline(never)]
    pub fn is_assigned_to_node(&self, tables: impl Tables) -> bool {
        tables.address(&self.key.addr).is_some_and(|local| local.hides(&self.frontend))
    }

    fn load(&mut self, tables: impl Tables) -> bool {
        tables.frontend(&self.key).map(|frontend| self.frontend = frontend).is_some()
    }

    /// Whether the frontend still names the same sets. If not, this takes the new ones.
    #[inline(never)]
    pub(super) fn refresh(&mut self, tables: impl Tables) -> bool {
        let Some(latest) = tables.frontend(&self.key) else { return false };
        latest.has_sets_of(&self.frontend) || {
            self.load(tables);
            false
        }
    }

    /// Whether a flow through this frontend may stay with its backend.
    pub fn still_serves(&self, tables: impl Tables, service: ServiceId, backend: Peer) -> bool {
        self.frontend.service == service
            && tables.endpoint(&EndpointKey { service, backend }).is_some_and(|it| it.keeps_flows())
    }
}

/// Whether the packet path would balance a connection that a socket makes straight to `backend`.
#[inline(never)]
pub fn is_frontend(tables: impl Tables, backend: &Peer, protocol: Protocol) -> bool {
    // This repeats the logic of `Target::find`, which would need too much of the BPF stack.
    let exists = |addr| tables.frontend(&FrontendKey::new(addr, backend.port, protocol)).is_some();
    let serves_node_ports =
        || local_address(tables, &backend.addr).is_some_and(|it| it.serves_node_ports);
    tables.may_have_frontend(backend.port)
        && !backend.addr.is_unspecified()
        && (exists(backend.addr)
            || (serves_node_ports() && exists(Addr::unspecified(backend.addr.family()))))
}
