//! What a node's firewall, CNI and sidecars see of Services. Where a case can, it runs against
//! kube-proxy too, which must give the same result.

/// Makes a module of tests from each case: one for each proxy that it names.
macro_rules! cases {
    ($($case:ident: $($proxy:ident),+;)*) => {$(
        mod $case {
            $(#[test]
            fn $proxy() {
                super::$case(crate::neighbours::$proxy());
            })+
        }
    )*};
}

mod addresses;
mod firewalls;
mod pods;
mod policy_programs;
mod switches;
mod tunnels;
mod vpc;

use std::net::SocketAddr;

use tests::{
    Family, Host, Lab, Outcome, Pod,
    Protocol::{Tcp, Udp},
    Proxy, SILENCE, Service, concurrently,
};

fn kube_proxy() -> Proxy {
    Proxy::oracle()
}

fn agent() -> Proxy {
    Proxy::agent()
}

fn own_table() -> Proxy {
    Proxy::own_table()
}

fn fast_path() -> Proxy {
    Proxy::agent().flag("--fast-path")
}

/// A Service with every kind of frontend for each kind of backend, named as that answers.
pub struct Shop {
    pub services: Vec<Service>,
    pub client: Pod,
    pub local: Pod,
    pub remote: Pod,
}

impl Shop {
    pub fn open(lab: &Lab) -> Self {
        let [a, b] = lab.two_nodes();
        let (client, local, remote) = (a.pod("client"), a.pod("local"), b.pod("remote"));
        let service = |name, endpoint| lab.service(name).exposed().endpoints([endpoint]);
        let services = vec![
            service("local", local.endpoint()).external_local(),
            service("remote", remote.endpoint()),
            service("node-a", a.endpoint()),
        ];
        lab.apply_all(&services);
        lab.settle();
        Self { services, client, local, remote }
    }

    /// Each Service's frontend of one kind in both families, with the backend that it leads to.
    pub fn targets(&self, frontend: impl Fn(&Service, Family) -> SocketAddr) -> Vec<Target> {
        let both = |service| Family::BOTH.map(|family| target(service, frontend(service, family)));
        self.services.iter().flat_map(both).collect()
    }

    pub fn node_ports(&self, lab: &Lab) -> Vec<Target> {
        self.targets(|service, family| service.node_port(lab.nodes()[0].ip(family)))
    }
}

pub type Target = (SocketAddr, String);

pub fn target(service: &Service, to: SocketAddr) -> Target {
    (to, service.name.clone())
}

pub fn cluster_ips(service: &Service) -> [Target; 2] {
    Family::BOTH.map(|family| target(service, service.cluster_ip(family)))
}

/// By TCP, connected UDP and unconnected UDP. Connections last long enough to be offloaded.
#[track_caller]
pub fn assert_served(client: &Host, targets: &[Target]) {
    for (to, backend) in targets {
        let context = format!("from {} to {to} for {backend}", client.name());
        for protocol in [Tcp, Udp] {
            let mut connection = client.connect(protocol, *to).expect(&context);
            for size in [1, 1000, if protocol == Tcp { 30_000 } else { 1 }].repeat(16) {
                let answer = connection.exchange(&vec![7; size]);
                let answer = answer.unwrap_or_else(|error| panic!("{protocol} {context}: {error}"));
                assert_eq!(answer.backend, *backend, "{protocol} {context}");
            }
        }
        let outcome = client.probe_unconnected(*to, tests::PATIENCE);
        let is_right = matches!(&outcome, Outcome::Answered(answer) if answer.backend == *backend);
        assert!(is_right, "unconnected UDP {context}: {outcome:?}");
    }
}

/// Nothing comes back, or with `may_refuse` at most an error.
#[track_caller]
pub fn assert_closed(client: &Host, targets: &[Target], may_refuse: bool) {
    let dials = targets.iter().flat_map(|(to, _)| [(Tcp, *to), (Udp, *to)]);
    let probe = |(protocol, to)| (protocol, to, client.probe(protocol, to, SILENCE));
    for (protocol, to, outcome) in concurrently(usize::MAX, dials, probe) {
        let is_closed =
            outcome == Outcome::Dropped || (may_refuse && !matches!(outcome, Outcome::Answered(_)));
        assert!(is_closed, "{protocol} from {} to {to}: {outcome:?}", client.name());
    }
}
