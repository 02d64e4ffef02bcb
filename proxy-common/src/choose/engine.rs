//! Which NAT engine translates a flow of the packet path.

use super::{Choice, Route, Source, Tables, Target};
use crate::{
    base::net::{Addr, Family, Protocol},
    choice,
    node::{
        LOOPBACK, NodeSettings,
        nat::{Engine, NatSettings},
        shortcuts::Shortcut,
    },
    service::{Client, EndpointKey},
};

choice! {
    /// The engine of a new flow. Every variant but `Conntrack` is a reason to use our own table.
    pub enum EngineChoice {
        /// The node's engine is `bpf`.
        Configured,
        Conntrack,
        /// The flow's packets are redirected past the stack.
        FastPath,
        /// The flow bypasses the stack, and XDP forwards its packets after the first.
        Xdp,
        /// The flow uses direct server return, so its two directions take different paths.
        DirectReturn,
        /// The flow leaves by the switch that it came by, and netfilter would not carry it both
        /// ways.
        Switched,
        /// The flow's source is a loopback address, which the stack routes nowhere else.
        Localhost,
    }
}

impl EngineChoice {
    pub fn engine(self) -> Engine {
        if self == Self::Conntrack { Engine::Conntrack } else { Engine::Bpf }
    }
}

/// A new flow, once it has its backend.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct NewFlow {
    pub choice: Choice,
    pub route: Route,
    pub client: Client,
    pub source: Source,
}

impl NewFlow {
    /// Chooses the flow's engine, and the source address that its backend sees.
    pub fn choose_engine(
        &mut self,
        tables: impl Tables,
        target: &Target,
        frontend: &Addr,
        (settings, nat): (&NodeSettings, &NatSettings),
    ) -> EngineChoice {
        let client = (self.client, target.treatment(self.client, settings));
        self.source = Source::of(tables, &self.choice, frontend, &self.route, client);
        let engine_choice = self.engine_choice(tables, target, settings, nat);
        if engine_choice == EngineChoice::Conntrack && self.source == Source::Unreachable {
            // The CNI's rules come after netfilter's DNAT, and masquerade the flow if it needs
            // that.
            self.source = Source::Kept;
        } else if engine_choice == EngineChoice::Conntrack && self.is_answered_by_switch(nat) {
            self.source = Source::Switched;
        }
        engine_choice
    }

    fn engine_choice(
        &self,
        tables: impl Tables,
        target: &Target,
        settings: &NodeSettings,
        nat: &NatSettings,
    ) -> EngineChoice {
        let is_node = self.client == Client::Node;
        if nat.engine == Engine::Conntrack && target.is_assigned_to_node(tables) {
            EngineChoice::Conntrack
        } else if !is_node && self.route.has_xdp && self.suits_xdp(tables, target) {
            EngineChoice::Xdp
        } else if !is_node && nat.fast_path && self.suits_fast_path(tables, target, settings) {
            EngineChoice::FastPath
        } else if nat.engine == Engine::Bpf {
            EngineChoice::Configured
        } else if is_node && self.choice.client.addr.is_loopback() {
            EngineChoice::Localhost
        } else if !is_node
            && self.netfilter_would_lose(tables, target, nat)
            && tables.allows(Shortcut::SwitchedFlow)
        {
            EngineChoice::Switched
        } else {
            EngineChoice::Conntrack
        }
    }

    fn suits_fast_path(
        &self,
        tables: impl Tables,
        target: &Target,
        settings: &NodeSettings,
    ) -> bool {
        self.route.exit != LOOPBACK
            && (self.source.is_masqueraded() || self.keeps_source(tables, target, settings))
    }

    /// Whether the flow only passes through, from outside to a backend elsewhere.
    fn suits_xdp(&self, tables: impl Tables, target: &Target) -> bool {
        self.client == Client::Outside
            && self.source == Source::Policy
            && target.key.protocol != Protocol::Sctp
            && !self.has_local_backend(tables, target)
    }

    /// Whether no CNI has a reason to masquerade the flow: it stays on the node, or among the pods.
    fn keeps_source(&self, tables: impl Tables, target: &Target, settings: &NodeSettings) -> bool {
        let Choice { client, backend, .. } = &self.choice;
        let pods = settings.pod_test(backend.addr.family());
        (pods.covers(client.addr) && pods.covers(backend.addr))
            || self.has_local_backend(tables, target)
            // Pods may have addresses of the nodes' own network, as in a cloud's VPC.
            || (are_in_one_network(&client.addr, &backend.addr)
                && tables.address_beside(self.route.exit, &client.addr).is_some())
    }

    /// Whether the backend's answers may be switched to the client, and never reach the stack.
    pub fn is_answered_by_switch(&self, nat: &NatSettings) -> bool {
        self.client != Client::Node
            && self.hairpins_on_switch()
            && !nat.filters_switched(self.choice.backend.addr.family())
            && !self.source.is_masqueraded()
    }

    fn hairpins_on_switch(&self) -> bool {
        self.route.is_switched && self.route.exit == self.route.entry
    }

    fn netfilter_would_lose(
        &self,
        tables: impl Tables,
        target: &Target,
        nat: &NatSettings,
    ) -> bool {
        let Choice { client, backend, .. } = &self.choice;
        // `br_netfilter` switches what it has translated, and never back out of the same port.
        let may_turn_on_port = || {
            client.addr == backend.addr
                || (self.client != Client::Pod && !self.has_local_backend(tables, target))
        };
        self.is_answered_by_switch(nat)
            || (self.hairpins_on_switch()
                && nat.filters_switched(backend.addr.family())
                && may_turn_on_port())
    }

    #[inline(never)]
    fn has_local_backend(&self, tables: impl Tables, target: &Target) -> bool {
        let key = EndpointKey { service: target.frontend.service, backend: self.choice.backend };
        tables.endpoint(&key).is_some_and(|state| state.local)
    }
}

/// Whether two addresses share a /16, or a /48: the most that a cloud gives a network in one piece.
fn are_in_one_network(a: &Addr, b: &Addr) -> bool {
    let ([a0, a1, _, a3], [b0, b1, _, b3]) = (a.words(), b.words());
    match a.family() {
        Family::V4 => u32::from_be(a3 ^ b3) >> 16 == 0,
        Family::V6 => a0 == b0 && u32::from_be(a1 ^ b1) >> 16 == 0,
    }
}
