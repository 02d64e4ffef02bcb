//! How connections spread over backends.

use std::{collections::BTreeMap, net::SocketAddr};

use tests::{
    Echo, Endpoint, Family, Host, Lab,
    Protocol::{Tcp, Udp},
    Proxy,
};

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
