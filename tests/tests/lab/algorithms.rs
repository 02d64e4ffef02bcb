//! How connections spread over backends.

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, SocketAddr},
};

use tests::{
    Connection, Echo, Endpoint, Family, Host, Lab, Outcome, PATIENCE,
    Protocol::{Tcp, Udp},
    Proxy,
};

use crate::commands::assert_row;

const BACKENDS: usize = 5;
const FLOWS: usize = 500;

fn shares(backends: impl IntoIterator<Item = String>) -> Vec<usize> {
    let mut shares = BTreeMap::<_, usize>::new();
    backends.into_iter().for_each(|backend| *shares.entry(backend).or_default() += 1);
    shares.into_values().collect()
}

/// Six standard deviations: chance fails this less than once in a hundred million runs.
#[track_caller]
fn assert_even(shares: &[usize]) {
    let even = shares.iter().all(|share| share.abs_diff(FLOWS / BACKENDS) < 56);
    assert!(shares.len() == BACKENDS && even, "{shares:?}");
}

/// The backend of a flow from each of a fixed run of source ports.
fn backends_by_port(client: &Host, to: SocketAddr) -> Vec<String> {
    let ask = |port| client.connect_from(port, Udp, to).ping().unwrap().backend;
    (40000..).take(FLOWS).map(ask).collect()
}

#[test]
fn each_algorithm_spreads_evenly_and_maglev_agrees_across_nodes() {
    let lab = Lab::builder().proxy(Proxy::agent().flag("--algorithm=round-robin")).start();
    let [a, b] = lab.two_nodes();
    let (client, server) = (a.pod("client"), b.pod("server"));
    let ports = (9000..).take(BACKENDS);
    let _echoes: Vec<_> = ports
        .clone()
        .map(|port| Echo::start_on(&server, &port.to_string(), &[Tcp, Udp], port))
        .collect();
    let endpoints: Vec<Endpoint> = ports.map(|port| server.endpoint().port(port)).collect();
    let service = |name: &str, endpoints: &[Endpoint]| {
        lab.service(name).with_node_port().endpoints(endpoints.to_vec())
    };
    let by_flag = service("by-flag", &endpoints);
    let random = service("random", &endpoints).algorithm("random");
    let maglev = service("maglev", &endpoints).algorithm("maglev");
    let smaller = service("smaller", &endpoints[1..]).algorithm("maglev");
    lab.apply_all([&by_flag, &random, &maglev, &smaller]);
    lab.settle();

    for (host, family) in [(&*client, Family::V4), (lab.outside(), Family::V6)] {
        let ask = |to| (0..FLOWS).map(move |_| host.ask(Tcp, to).backend).collect::<Vec<_>>();
        let in_turn = ask(by_flag.cluster_ip(family));
        assert!(in_turn.windows(BACKENDS).all(|round| shares(round.to_vec()) == [1; BACKENDS]));
        let by_chance = ask(random.cluster_ip(family));
        assert!(by_chance.windows(2).any(|pair| pair[0] == pair[1]));
        assert_even(&shares(by_chance));
        assert_even(&shares(ask(maglev.cluster_ip(family))));
    }

    for family in Family::BOTH {
        let through = |service: &tests::Service, node: &Host| {
            backends_by_port(lab.outside(), service.node_port(node.ip(family)))
        };
        let chosen = through(&maglev, a);
        assert_eq!(chosen, through(&maglev, b));
        let after = through(&smaller, a);
        let moved =
            chosen.iter().zip(&after).filter(|(old, new)| *old != "9000" && old != new).count();
        assert!(moved <= FLOWS / 50, "{moved} flows of the remaining backends moved");
    }
}

#[test]
fn source_hash_keeps_each_address_on_one_backend_on_every_node_and_path() {
    let lab = Lab::builder().no_proxy().start();
    let [a, b] = lab.two_nodes();
    a.start(&Proxy::agent().flag("--proxy-mode=ipvs").flag("--ipvs-scheduler=sh"));
    b.start(&Proxy::own_table().flag("--algorithm=source-hash"));
    let server = b.pod("server");
    let ports = (9000..).take(BACKENDS);
    let _echoes = Vec::from_iter(
        ports.clone().map(|port| Echo::start_on(&server, &port.to_string(), &[Tcp, Udp], port)),
    );
    let endpoints = Vec::from_iter(ports.map(|port| server.endpoint().port(port)));
    let [web, smaller] = [("web", 0), ("smaller", 1)].map(|(name, first)| {
        lab.service(name).with_node_port().endpoints(endpoints[first..].to_vec())
    });
    lab.apply_all([&web, &smaller]);
    lab.settle();

    let pods = [a.pod("client"), b.pod("client")];
    for (host, family) in
        [&*pods[0], &pods[1], a, b].into_iter().flat_map(|it| Family::BOTH.map(|f| (it, f)))
    {
        let to = web.cluster_ip(family);
        let mut bound = host.connect_from(40000, Tcp, to);
        let streams = (0..8).map(|_| host.ask(Tcp, to)).chain(bound.ping());
        let datagrams = (0..8)
            .flat_map(|_| [host.probe(Udp, to, PATIENCE), host.probe_unconnected(to, PATIENCE)]);
        let datagrams = datagrams.map(|it| match it {
            Outcome::Answered(answer) => answer.backend,
            other => panic!("{other:?}"),
        });
        assert_eq!(
            (shares(streams.map(|it| it.backend)), shares(datagrams)),
            (vec![9], vec![16]),
            "{} to {to}",
            host.name()
        );
    }
    let from_pod = format!("explain web --from {}", pods[0].ip(Family::V4));
    assert_row(&a.inspect(&from_pod), "Path: socket");

    lab.outside().configure("route add local 198.18.32.0/23 dev lo");
    let way_back = format!("route add 198.18.32.0/23 via {}", lab.outside().ip(Family::V4));
    lab.nodes().iter().for_each(|node| node.configure(&way_back));
    let through = |service: &tests::Service, node: &Host| {
        Vec::from_iter((0..FLOWS as u32).map(|number| {
            let source = Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 32, 1).to_bits() + number);
            let socket = lab.outside().socket(Tcp, Family::V4);
            socket.bind(&SocketAddr::from((source, 0)).into()).unwrap();
            let to = service.node_port(node.ip(Family::V4));
            Connection::open(socket, to, PATIENCE).unwrap().ping().unwrap().backend
        }))
    };
    let chosen = through(&web, a);
    assert_even(&shares(chosen.clone()));
    assert_eq!(chosen, through(&web, b));
    let after = through(&smaller, a);
    assert!(chosen.iter().zip(&after).all(|(old, new)| old == "9000" || old == new));
}
