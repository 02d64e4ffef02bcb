extern crate std;

use core::{
    cell::{Cell, RefCell},
    net::IpAddr,
    ops::ControlFlow,
};
use std::{collections::BTreeMap, vec::Vec};

use super::*;
use crate::{
    base::{
        drop::DropReason,
        net::{Family, Port, Protocol, Seconds},
    },
    node::{
        LOOPBACK, NodeSettings, PodTest,
        nat::{Engine, NatSettings},
    },
    service::{Algorithm, BackendSet, Client, FrontendKind, TrafficPolicy, Treatment},
};

const PORT: Port = Port::new(80);
const NODE: u8 = 1;
const CLUSTER_IP: u8 = 10;
const CLIENT: u8 = 100;
const LOCAL_POD: u8 = 21;
const UPLINK: IfIndex = IfIndex { index: 7 };
/// A device whose second subnet has the addresses from 128 on.
const TWO_SUBNETS: IfIndex = IfIndex { index: 8 };

fn addr(last: u8) -> Addr {
    IpAddr::from([192, 0, 2, last]).into()
}

#[derive(Default)]
struct Maps {
    addresses: BTreeMap<Addr, LocalAddress>,
    frontends: RefCell<BTreeMap<Addr, Frontend>>,
    /// What the agent switches the frontends to, as the next backend is being looked up.
    next_frontends: Cell<Option<BTreeMap<Addr, Frontend>>>,
    /// The backends of set 1. It is the only set.
    backends: Vec<u8>,
    offer: Cell<Option<Affinity>>,
    affinity: Cell<Option<Affinity>>,
    now: Cell<Seconds>,
    turn: Cell<u64>,
    is_observed: bool,
}

impl Tables for &Maps {
    fn address(self, key: &Addr) -> Option<LocalAddress> {
        self.addresses.get(key).copied()
    }

    fn local_range(self, _: &Addr) -> Option<LocalAddress> {
        None
    }

    fn device<R>(self, device: IfIndex, read: impl FnOnce(&Device) -> R) -> Option<R> {
        let source_v4 = addr(200 + device.index as u8);
        Some(read(&Device { source_v4, ethernet: true, ..Device::default() }))
    }

    fn address_beside(self, device: IfIndex, neighbour: &Addr) -> Option<Addr> {
        (device == TWO_SUBNETS && neighbour.octets[15] >= 128).then(|| addr(129))
    }

    fn frontend(self, key: &FrontendKey) -> Option<Frontend> {
        self.frontends.borrow().get(&key.addr).copied().filter(|_| key.port == PORT)
    }

    fn backend(self, key: &SlotKey) -> Option<Peer> {
        self.next_frontends.take().map(|next| self.frontends.replace(next));
        let backend = self.backends.get(key.slot as usize).filter(|_| key.set.id == 1)?;
        Some(Peer::new(addr(*backend), PORT))
    }

    fn shards<R>(self, _: &SetId, _: impl FnOnce(&ShardDirectory) -> R) -> Option<R> {
        None
    }

    fn maglev<R>(self, _: &SlotKey, _: impl FnOnce(&MaglevChunk) -> R) -> Option<R> {
        None
    }

    fn endpoint(self, key: &EndpointKey) -> Option<EndpointState> {
        let is_member = self.backends.iter().any(|&it| addr(it) == key.backend.addr);
        let local = key.backend.addr == addr(LOCAL_POD);
        is_member.then_some(EndpointState {
            in_cluster_set: true,
            local,
            ..EndpointState::default()
        })
    }

    fn is_in_source_ranges(self, range: &SourceRange) -> bool {
        range.source == addr(CLIENT).octets
    }

    fn affinity(self, _: &AffinityKey) -> Option<Affinity> {
        self.affinity.get()
    }

    fn allows(self, _: Shortcut) -> bool {
        !self.is_observed
    }
}

impl Platform for &Maps {
    fn now(self) -> Seconds {
        self.now.get()
    }

    fn random(self) -> u32 {
        0
    }

    fn repeat(self, times: u32, body: impl FnMut(u32) -> ControlFlow<()>) {
        let _ = (0..times).try_for_each(body);
    }
}

impl Balancer for &Maps {
    fn least_loaded(self, _: ServiceId, backends: &BackendSet, entropy: u32) -> u32 {
        crate::features::least_connections::least_loaded(backends.count, entropy, |_| 0)
    }

    fn next_turn(self, _: ServiceId) -> Turn {
        Turn { number: self.turn.replace(self.turn.get() + 1) }
    }

    fn return_turn(self, _: ServiceId) {
        self.turn.set(self.turn.get() - 1);
    }

    fn offer_turn(self, _: ServiceId, _: &Addr) -> Turn {
        Turn { number: self.turn.get() }
    }

    fn use_up_turn(self, _: ServiceId, turn: Turn) {
        self.turn.set(turn.number + 1);
    }

    fn offer_affinity(self, _: &AffinityKey, backend: &Peer) {
        self.offer.set(Some(Affinity { backend: *backend, last_used: self.now(), _pad: 0 }));
    }

    fn offered_affinity(self, _: &AffinityKey) -> Option<Affinity> {
        self.offer.get()
    }

    fn best_ranked(self, _: SetId, _: u32) -> Option<u32> {
        None
    }

    fn set_affinity(self, _: &AffinityKey, backend: &Peer) {
        self.affinity.set(Some(Affinity { backend: *backend, last_used: self.now(), _pad: 0 }));
    }
}

fn frontend(set: u64, count: u32) -> Frontend {
    let cluster = BackendSet { set: SetId { id: set }, count, maglev_size: 0 };
    Frontend { cluster, algorithm: Algorithm::RoundRobin, ..Frontend::default() }
}

fn serving(frontend: Frontend) -> Maps {
    let frontends = RefCell::new([(addr(CLUSTER_IP), frontend)].into());
    Maps { frontends, backends: [20, 21, 22].into(), ..Maps::default() }
}

/// The last byte of the backend's address.
fn connect(maps: &Maps, client: u8) -> Result<u8, DropReason> {
    let (mut target, mut choice) = (Target::default(), Choice::default());
    target.find(maps, &addr(CLUSTER_IP), PORT, Protocol::Tcp, Engine::Bpf).unwrap();
    choice.client.addr = addr(client);
    target.choose(maps, &mut choice, Client::Pod, &NodeSettings::default())?;
    Ok(choice.backend.addr.octets[15])
}

#[test]
fn an_exact_frontend_comes_before_a_node_port_unless_the_node_has_its_cluster_ip() {
    use NoFrontend::*;
    let of_kind = |kind| Frontend { kind, ..Frontend::default() };
    let local = |serves_node_ports| LocalAddress { serves_node_ports, overrides_cluster_ip: true };
    let frontends = [
        (Addr::unspecified(Family::V4), of_kind(FrontendKind::NodePort)),
        (addr(2), of_kind(FrontendKind::ExternalIp)),
        (addr(4), of_kind(FrontendKind::ClusterIp)),
        (addr(5), of_kind(FrontendKind::ClusterIp)),
    ];
    let addresses =
        [(1, true), (2, true), (3, false), (4, false)].map(|(ip, it)| (addr(ip), local(it)));
    let maps = Maps {
        addresses: addresses.into(),
        frontends: RefCell::new(frontends.into()),
        ..Maps::default()
    };
    for (to, port, expected) in [
        (addr(1), 80, Ok(FrontendKind::NodePort)),
        (addr(1), 81, Err(NoNodePort)),
        (addr(2), 80, Ok(FrontendKind::ExternalIp)),
        (addr(3), 80, Err(ExcludedAddress)),
        (addr(4), 80, Err(AssignedToNode)),
        (addr(5), 80, Ok(FrontendKind::ClusterIp)),
        (addr(6), 80, Err(ForeignAddress)),
        (Addr::unspecified(Family::V4), 80, Err(ForeignAddress)),
    ] {
        let mut target = Target::default();
        let found = target.find(&maps, &to, Port::new(port), Protocol::Tcp, Engine::Bpf);
        assert_eq!(found.map(|()| target.frontend.kind), expected, "{to:?} port {port}");
    }
}

#[test]
fn a_client_that_gets_no_backend_is_told_why() {
    let guarded = Frontend { source_ranges: SetId { id: 7 }, ..frontend(1, 3) };
    let local = Frontend { policy: TrafficPolicy::Local, ..frontend(1, 3) };
    for (frontend, client, expected) in [
        (guarded, CLIENT, Ok(20)),
        (guarded, 99, Err(DropReason::SourceNotAllowed)),
        (local, CLIENT, Err(DropReason::NoLocalEndpoints)),
        (frontend(0, 0), CLIENT, Err(DropReason::NoEndpoints)),
    ] {
        assert_eq!(connect(&serving(frontend), client), expected);
    }
}

#[test]
fn a_choice_follows_a_frontend_whose_set_is_deleted_under_it() {
    let maps = serving(frontend(2, 5));
    maps.next_frontends.set(Some([(addr(CLUSTER_IP), frontend(1, 1))].into()));
    assert_eq!(connect(&maps, CLIENT), Ok(20));
}

#[test]
fn affinity_holds_while_it_is_renewed_and_its_backend_is_in_the_set() {
    let mut maps = serving(Frontend { affinity: Seconds::new(10), ..frontend(1, 3) });
    let at = |maps: &Maps, second| {
        maps.now.set(Seconds::new(second));
        connect(maps, CLIENT).unwrap()
    };
    assert_eq!([0, 10, 20, 31].map(|second| at(&maps, second)), [20, 20, 20, 21]);
    maps.backends[1] = 23;
    assert_eq!(at(&maps, 32), 22);
}

#[derive(Clone, Copy, Debug, Default)]
struct Socket {
    protocol: Protocol,
    is_unconnected: bool,
    is_bound: bool,
    is_on_node: bool,
    is_multipath: bool,
    has_own_rules: bool,
    has_sidecar: bool,
}

impl Caller for Socket {
    fn protocol(&self) -> Protocol {
        self.protocol
    }

    fn connects(&self) -> bool {
        !self.is_unconnected
    }

    fn is_bound(&self) -> bool {
        self.is_bound
    }

    fn is_on_node(&self) -> bool {
        self.is_on_node
    }

    fn is_multipath(&self) -> bool {
        self.is_multipath
    }

    fn has_own_rules(&self) -> bool {
        self.has_own_rules
    }

    fn has_sidecar(&self) -> bool {
        self.has_sidecar
    }
}

#[test]
fn a_socket_is_translated_only_if_nobody_can_tell() {
    let (pod, plain) = (Socket::default(), Frontend::default());
    let (udp, node) =
        (Socket { protocol: Protocol::Udp, ..pod }, Socket { is_on_node: true, ..pod });
    let external = Frontend { kind: FrontendKind::NodePort, ..plain };
    let host = NodeSettings { translate_node_sockets: true, ..NodeSettings::default() };
    let all = NodeSettings { translate_pod_sockets: true, ..host };
    let masquerading = NodeSettings { masquerade_all: true, ..all };
    for (socket, frontend, settings, expected) in [
        (pod, plain, all, Ok(Client::Pod)),
        (Socket { is_unconnected: true, ..udp }, plain, all, Ok(Client::Pod)),
        (node, external, masquerading, Ok(Client::Node)),
        (udp, plain, all, Err(PacketPath::Protocol)),
        (Socket { protocol: Protocol::Sctp, ..pod }, plain, all, Err(PacketPath::Protocol)),
        (node, Frontend { packet_path_only: true, ..plain }, all, Err(PacketPath::Frontend)),
        (Socket { is_bound: true, ..node }, plain, all, Err(PacketPath::Bound)),
        (pod, plain, host, Err(PacketPath::Disabled)),
        (node, plain, NodeSettings::default(), Err(PacketPath::Disabled)),
        (pod, external, all, Err(PacketPath::ExternalFrontend)),
        (pod, plain, masquerading, Err(PacketPath::MasqueradeAll)),
        (Socket { is_multipath: true, ..node }, plain, all, Err(PacketPath::Multipath)),
        (Socket { has_own_rules: true, ..pod }, plain, all, Err(PacketPath::OwnRules)),
        (Socket { has_own_rules: true, ..node }, plain, all, Ok(Client::Node)),
        (Socket { has_sidecar: true, ..pod }, plain, all, Err(PacketPath::Sidecar)),
    ] {
        let path = socket_path(&socket, &frontend, (&settings, SocketPolicy::Forced));
        assert_eq!(path, expected, "{socket:?}");
    }
    for (socket, socket_policy, expected) in [
        (pod, SocketPolicy::Pods, Ok(Client::Pod)),
        (node, SocketPolicy::OwnTable, Ok(Client::Node)),
        (node, SocketPolicy::Pods, Err(PacketPath::NodeSocket)),
        (pod, SocketPolicy::Withheld, Err(PacketPath::Observed)),
        (Socket { is_unconnected: true, ..udp }, SocketPolicy::OwnTable, Err(PacketPath::Datagram)),
    ] {
        assert_eq!(
            socket_path(&socket, &plain, (&all, socket_policy)),
            expected,
            "{socket_policy:?}"
        );
    }
}

#[test]
fn a_source_is_masqueraded_only_where_replies_would_go_astray() {
    let maps =
        Maps { addresses: [(addr(NODE), LocalAddress::default())].into(), ..Maps::default() };
    let loopback = Addr::loopback(Family::V4);
    for (client, from, backend, masquerade, expected) in [
        (Client::Pod, addr(CLIENT), 20, false, Source::Kept),
        (Client::Outside, addr(CLIENT), 20, true, Source::Policy),
        (Client::Outside, addr(CLIENT), NODE, true, Source::BackendOnNode),
        (Client::Node, addr(NODE), NODE, true, Source::Policy),
        (Client::Pod, addr(20), 20, false, Source::Hairpin),
        (Client::Node, loopback, 20, false, Source::Unreachable),
        (Client::Node, addr(CLUSTER_IP), 20, false, Source::Unreachable),
        (Client::Node, addr(NODE), 20, false, Source::Kept),
    ] {
        let choice = Choice::new(Peer::new(from, PORT), Peer::new(addr(backend), PORT));
        let treatment = Treatment { policy: TrafficPolicy::Cluster, masquerade };
        let route = route(UPLINK, backend);
        assert_eq!(
            Source::of(&maps, &choice, &addr(CLUSTER_IP), &route, (client, treatment)),
            expected
        );
    }
}

fn route(exit: IfIndex, next_hop: u8) -> Route {
    Route { next_hop: addr(next_hop), entry: UPLINK, exit, is_switched: false, has_xdp: false }
}

#[test]
fn the_nodes_own_flow_takes_the_address_of_the_device_that_leads_to_a_remote_backend() {
    let maps = Maps::default();
    let choice = Choice::new(Peer::new(addr(NODE), PORT), Peer::new(addr(20), PORT));
    let kept = (Client::Node, Treatment { policy: TrafficPolicy::Cluster, masquerade: false });
    let source = |route| Source::of(&maps, &choice, &addr(CLUSTER_IP), &route, kept);
    let routes = [route(UPLINK, 2), route(TWO_SUBNETS, 20), route(TWO_SUBNETS, 2)];
    assert_eq!(routes.map(source), [Source::Kept, Source::Kept, Source::Unreachable]);

    let address = |route: Route| route.masquerade_address(&maps, &addr(20));
    let routes = [route(UPLINK, 130), route(TWO_SUBNETS, 2), route(TWO_SUBNETS, 130)];
    assert_eq!(routes.map(address), [207, 208, 129].map(|last| Some(addr(last))));
}

#[test]
fn conntrack_takes_a_flow_unless_it_would_lose_it_and_no_rule_could_tell() {
    use {
        EngineChoice::*,
        FrontendKind::{ClusterIp, NodePort},
        Source::{Kept, Policy},
    };
    let maps = serving(frontend(1, 3));
    let mask = IpAddr::from([255, 255, 255, 224]).into();
    let pods_v4 = PodTest { network: addr(0), mask, by_source: true, ..PodTest::default() };
    let settings = NodeSettings { pods_v4, ..NodeSettings::default() };
    let conntrack = NatSettings { engine: Engine::Conntrack, ..NatSettings::default() };
    let (bpf, fast) = (NatSettings::default(), NatSettings { fast_path: true, ..conntrack });
    let filtered = NatSettings { filters_switched_v4: true, ..conntrack };
    let (away, switched) =
        (route(TWO_SUBNETS, 2), Route { is_switched: true, ..route(UPLINK, 20) });
    let (outside, pod, node) = (
        (Client::Outside, CLIENT, NodePort),
        (Client::Pod, 5, ClusterIp),
        (Client::Node, NODE, ClusterIp),
    );
    for ((client, from, kind), to, route, nat, expected) in [
        (outside, 20, away, conntrack, (Conntrack, Policy)),
        (outside, 20, away, bpf, (Configured, Policy)),
        (outside, 20, away, fast, (FastPath, Policy)),
        (outside, NODE, route(LOOPBACK, NODE), fast, (Conntrack, Policy)),
        (node, 20, away, conntrack, (Conntrack, Policy)),
        (node, 20, switched, fast, (Conntrack, Policy)),
        (pod, 20, away, conntrack, (Conntrack, Kept)),
        (pod, 20, away, fast, (FastPath, Kept)),
        // The CNI may want to masquerade this flow.
        (pod, 90, away, fast, (Conntrack, Kept)),
        (pod, 20, switched, conntrack, (Switched, Kept)),
        (pod, LOCAL_POD, switched, filtered, (Conntrack, Kept)),
        (pod, 20, switched, filtered, (Conntrack, Kept)),
        (outside, 20, switched, filtered, (Switched, Policy)),
        (outside, 20, switched, conntrack, (Conntrack, Policy)),
    ] {
        let key = FrontendKey::new(addr(CLUSTER_IP), PORT, Protocol::Udp);
        let target = Target { key, frontend: Frontend { kind, ..frontend(1, 3) } };
        let choice = Choice::new(Peer::new(addr(from), PORT), Peer::new(addr(to), PORT));
        let mut new_flow = NewFlow { choice, route, client, source: Kept };
        let engine_choice = new_flow.choose_engine(&maps, &target, &key.addr, (&settings, &nat));
        assert_eq!((engine_choice, new_flow.source), expected, "{new_flow:?}");
        if engine_choice == Switched {
            let observed = Maps { is_observed: true, ..serving(frontend(1, 3)) };
            assert_eq!(
                new_flow.choose_engine(&observed, &target, &key.addr, (&settings, &nat)),
                Conntrack
            );
            assert!(new_flow.source.is_masqueraded(), "{new_flow:?}");
        }
    }
}

#[test]
fn a_tentative_choice_counts_only_once_it_is_committed() {
    let maps = serving(Frontend { affinity: Seconds::new(10), ..frontend(1, 3) });
    let mut target = Target::default();
    target.find(&maps, &addr(CLUSTER_IP), PORT, Protocol::Tcp, Engine::Conntrack).unwrap();
    let mut choose = |commit_mode| {
        let mut choice = Choice { commit_mode, ..Choice::default() };
        target.choose(&maps, &mut choice, Client::Pod, &NodeSettings::default()).unwrap();
        (choice.backend, target.claims(&choice))
    };
    choose(CommitMode::None);
    let (backend, claims) = choose(CommitMode::Tentative);
    assert_eq!((maps.turn.get(), maps.affinity.get()), (0, None));

    // Another client moves the cursor on, before this one's second first packet comes.
    maps.turn.set(1);
    assert_eq!(choose(CommitMode::Tentative).0, backend);
    claims.commit(&maps, &addr(CLIENT), &backend);
    assert_eq!(maps.affinity.get().map(|it| it.backend), Some(backend));
}
