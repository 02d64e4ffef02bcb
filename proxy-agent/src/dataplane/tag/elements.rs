//! From one frontend to its elements in our nftables table.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;
use proxy_common::{
    base::{
        hash::mix,
        net::{Peer, Port, Protocol},
    },
    features::tag::BackendNumber,
    node::NodeSettings,
    service::{Client, Frontend, FrontendKey, FrontendKind, TrafficPolicy},
};

use super::table::{Fact, Key, SPREAD_MASK};

/// What the elements depend on, beside their frontend.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeFacts {
    /// Whether pods are detected, by family.
    detects_pods: [bool; 2],
    masquerade_all: bool,
    /// Whether the node's TCP sockets get tags.
    tags_sockets: bool,
    /// Keeps all nodes from falling back on the same backends.
    seed: u64,
}

impl NodeFacts {
    pub fn new(settings: &NodeSettings, tags_sockets: bool, seed: u64) -> Self {
        let detects_pods = [settings.pods_v4.exists(), settings.pods_v6.exists()];
        Self { detects_pods, masquerade_all: settings.masquerade_all, tags_sockets, seed }
    }
}

/// A frontend, with the contents of the sets that it names.
#[derive(Default)]
pub struct Served {
    pub key: FrontendKey,
    pub frontend: Frontend,
    /// A backend appears once for each of its slots.
    pub cluster: Vec<Peer>,
    pub local: Vec<Peer>,
    pub source_ranges: Vec<IpNet>,
}

#[derive(Default)]
pub struct Elements {
    pub all: BTreeMap<Key, Option<Peer>>,
    /// The backends that could not have their preferred number.
    pub renumbered: BTreeMap<Peer, BackendNumber>,
}

impl Served {
    /// Whether the node's flows without a tag must keep to one backend.
    pub fn is_sticky(&self) -> bool {
        self.frontend.keeps_clients()
    }

    fn is_rarely_tagged(&self, node: &NodeFacts) -> bool {
        self.key.protocol != Protocol::Tcp || !node.tags_sockets
    }

    pub fn tcp_ports(&self) -> BTreeSet<Port> {
        let backends = self.cluster.iter().chain(&self.local);
        backends.filter(|_| self.key.protocol == Protocol::Tcp).map(|it| it.port).collect()
    }

    pub fn has(&self, backend: &Peer) -> bool {
        self.cluster.contains(backend) || self.local.contains(backend)
    }

    /// The slots that serve the node itself, in an order of the node's own.
    pub fn node_slots(&self, node: &NodeFacts) -> Vec<Peer> {
        let policy = self.frontend.treatment(Client::Node, true, false).policy;
        let slots = if policy == TrafficPolicy::Local { &self.local } else { &self.cluster };
        let mut copies = BTreeMap::<Peer, u64>::new();
        let mut ranked = Vec::from_iter(slots.iter().map(|&backend| {
            let copy = copies.entry(backend).and_modify(|it| *it += 1).or_default();
            (
                mix(mix(node.seed ^ backend.addr.fold())
                    ^ u64::from(backend.port.number)
                    ^ *copy << 16),
                backend,
            )
        }));
        ranked.sort_unstable();
        ranked.into_iter().map(|(_, backend)| backend).collect()
    }

    /// `held` is the backend to which affinity binds the node, if it does.
    pub fn elements(&self, node: &NodeFacts, held: Option<Peer>) -> Elements {
        let (Self { key, frontend, .. }, mut elements) = (self, Elements::default());
        self.number_backends(&mut elements);
        let detects_pods = node.detects_pods[key.addr.family() as usize];
        let treatment = frontend.treatment(Client::Node, detects_pods, node.masquerade_all);
        let facts = [
            (Fact::Frontends, true),
            (Fact::Refused, self.cluster.is_empty() && self.local.is_empty()),
            (Fact::Guarded, frontend.source_ranges.id != 0),
            (Fact::Unmasqueraded, !treatment.masquerade),
            (
                Fact::External,
                matches!(frontend.kind, FrontendKind::LoadBalancer | FrontendKind::ExternalIp),
            ),
            (
                Fact::Local,
                frontend.kind != FrontendKind::ClusterIp && frontend.policy == TrafficPolicy::Local,
            ),
        ];
        let facts =
            facts.into_iter().filter(|(_, holds)| *holds).map(|(fact, _)| Key::Plain(*key, fact));
        // The kernel takes no ranges that overlap.
        let sources =
            IpNet::aggregate(&self.source_ranges).into_iter().map(|it| Key::Source(*key, it));
        elements.all.extend(facts.chain(sources).map(|key| (key, None)));

        let slots = self.node_slots(node);
        let Some(&first) = slots.first() else { return elements };
        let fallback = held.filter(|held| slots.contains(held)).unwrap_or(first);
        elements.all.insert(Key::Plain(*key, Fact::Fallback), Some(fallback));
        if self.is_rarely_tagged(node) && !self.is_sticky() {
            let draws = (0..=SPREAD_MASK).filter(|bits| bits & !SPREAD_MASK == 0);
            let others =
                draws.zip(slots.iter().cycle()).filter(|(_, backend)| **backend != fallback);
            elements
                .all
                .extend(others.map(|(bits, &backend)| (Key::Spread(*key, bits), Some(backend))));
        }
        elements
    }

    fn number_backends(&self, elements: &mut Elements) {
        let is_only_local = (self.frontend.kind, self.frontend.policy)
            == (FrontendKind::ClusterIp, TrafficPolicy::Local);
        let cluster = self.cluster.iter().filter(|_| !is_only_local);
        let preferred = |backend| BackendNumber::preferred(self.frontend.service, backend);
        let mut displaced = Vec::new();
        for backend in BTreeSet::from_iter(cluster.chain(&self.local)) {
            let owner = elements
                .all
                .entry(Key::Backend(self.key, preferred(backend)))
                .or_insert(Some(*backend));
            displaced.extend((*owner != Some(*backend)).then_some(backend));
        }
        for backend in displaced {
            let mut number = preferred(backend);
            while elements.all.contains_key(&Key::Backend(self.key, number)) {
                number = number.next();
            }
            elements.all.insert(Key::Backend(self.key, number), Some(*backend));
            elements.renumbered.insert(*backend, number);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use proxy_common::base::net::{Addr, Seconds};

    use super::*;

    fn served(protocol: Protocol, backends: std::ops::Range<u32>) -> Served {
        let peer =
            |host: u32| Peer::from(SocketAddr::from(((0x0a00_0000 + host).to_be_bytes(), 8080)));
        let key = FrontendKey::new(Addr::from_v4_word(1), Port::new(80), protocol);
        Served { key, cluster: backends.map(peer).collect(), ..Served::default() }
    }

    fn node() -> NodeFacts {
        NodeFacts { tags_sockets: true, ..NodeFacts::default() }
    }

    #[test]
    fn every_backend_of_a_large_service_has_a_number_of_its_own() {
        let served = served(Protocol::Tcp, 0..20_000);
        let elements = served.elements(&node(), None);
        assert!(!elements.renumbered.is_empty());
        for backend in &served.cluster {
            let preferred = BackendNumber::preferred(served.frontend.service, backend);
            let number = elements.renumbered.get(backend).unwrap_or(&preferred);
            assert_eq!(elements.all[&Key::Backend(served.key, *number)], Some(*backend));
        }
    }

    #[test]
    fn one_more_backend_changes_few_elements() {
        for (protocol, most) in [(Protocol::Tcp, 2), (Protocol::Udp, 17)] {
            for count in [1, 5, 100, 2000] {
                let [old, new] = [count, count + 1]
                    .map(|it| served(protocol, 0..it).elements(&node(), None).all);
                let changed = new.iter().filter(|(key, value)| old.get(key) != Some(value)).count();
                assert!((1..=most).contains(&changed), "{changed} of {count}");
            }
        }
    }

    #[test]
    fn the_nodes_datagrams_are_spread_unless_affinity_holds_them() {
        let fallbacks = |served: &Served, held| {
            let elements = served.elements(&node(), held).all.into_iter();
            BTreeSet::from_iter(
                elements.filter(|(key, _)| !matches!(key, Key::Backend(..))).filter_map(|it| it.1),
            )
        };
        let mut dns = served(Protocol::Udp, 0..5);
        assert_eq!(fallbacks(&dns, None), dns.cluster.iter().copied().collect());
        dns.frontend.affinity = Seconds::new(60);
        for &held in &dns.cluster {
            assert_eq!(fallbacks(&dns, Some(held)), [held].into());
        }
    }
}
