//! What becomes of flows and of affinity when the cluster changes.
//!
//! Each behaviour is a test of the agent, and all of them together are one test of kube-proxy, and
//! one of the agent's own table.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
    thread,
    time::Duration,
};

use tests::{
    Connection, Family, Host, Lab, Outcome, PATIENCE, Pod,
    Protocol::{self, Tcp, Udp},
    Proxy, SILENCE, Service, concurrently, eventually, wait_until,
};

macro_rules! behaviours {
    ($($name:ident),* $(,)?) => {
        mod agent {
            $(#[test]
            fn $name() {
                super::$name(&super::Scene::new(&tests::Lab::builder().start()));
            })*
        }

        fn behaves_alike(proxy: Proxy) {
            let lab = Lab::builder().proxy(proxy).start();
            let scene = Scene::new(&lab);
            $($name(&scene);)*
        }
    };
}

#[test]
fn kube_proxy_behaves_alike() {
    behaves_alike(Proxy::oracle());
}

#[test]
fn our_own_table_behaves_alike() {
    behaves_alike(Proxy::own_table());
}

behaviours![
    tcp_keeps_its_backend_through_any_change,
    udp_leaves_a_backend_that_is_gone,
    udp_stays_with_a_terminating_backend_until_it_is_gone,
    udp_older_than_its_service_gets_through,
    large_datagrams_arrive_whole,
    mapped_addresses_act_as_ipv4,
    affinity_spans_frontends_and_follows_endpoints,
    affinity_expires,
    hints_follow_the_zone_of_the_node,
];

/// A client on `node-a`, and a backend on each node.
pub struct Scene<'a> {
    lab: &'a Lab,
    client: Pod,
    local: Pod,
    remote: Pod,
}

impl<'a> Scene<'a> {
    pub fn new(lab: &'a Lab) -> Self {
        let [a, b] = lab.two_nodes();
        Self { lab, client: a.pod("client"), local: a.pod("local"), remote: b.pod("remote") }
    }

    fn service(&self, name: &str, backends: &[&Pod]) -> Service {
        self.lab.service(name).exposed().endpoints(backends.iter().map(|pod| pod.endpoint()))
    }

    fn apply(&self, service: &Service) {
        self.lab.apply(service);
        self.lab.settle();
    }

    /// From a pod, the node and outside, to a ClusterIP and a node port, in both families.
    fn routes(&self, service: &Service) -> Vec<(&Host, SocketAddr)> {
        let node = &self.lab.nodes()[0];
        let frontends =
            Family::BOTH.map(|f| [service.cluster_ip(f), service.node_port(node.ip(f))]);
        let clients: [&Host; 3] = [&self.client, node, self.lab.outside()];
        let routes = |client| frontends.into_iter().flatten().map(move |to| (client, to));
        clients.into_iter().flat_map(routes).collect()
    }

    fn connect_all(&self, protocol: Protocol, service: &Service) -> Vec<Flow> {
        let connect = |(client, to): (&Host, SocketAddr)| {
            let name = format!("{protocol} from {} to {to}", client.name());
            let connection = client.connect(protocol, to);
            let connection = connection.unwrap_or_else(|error| panic!("{name}: {error}"));
            let node = &self.lab.nodes()[0];
            let may_learn_mtu = to.is_ipv6() && client.name() == node.name() && !node.owns(to.ip());
            Flow { connection, name, may_learn_mtu }
        };
        self.routes(service).into_iter().map(connect).collect()
    }
}

struct Flow {
    name: String,
    connection: Connection,
    /// A documented difference: the node's connected IPv6 sockets size their datagrams for the
    /// route to the frontend, and are told once if the backend's is narrower.
    may_learn_mtu: bool,
}

impl Flow {
    #[track_caller]
    fn assert_answered_by(&mut self, backend: &str) {
        let answer = self.connection.ping().map_err(|error| error.to_string());
        assert_eq!(answer.map(|answer| answer.backend), Ok(backend.into()), "{}", self.name);
    }

    /// Datagrams may be lost on the way there, but the socket must report no error.
    fn wait_for(&mut self, backend: &str) {
        self.connection.socket().set_read_timeout(Some(SILENCE)).unwrap();
        wait_until(&format!("{} to reach {backend}", self.name), || {
            match Outcome::from(self.connection.ping()) {
                Outcome::Answered(answer) => answer.backend == backend,
                Outcome::Dropped => false,
                error => panic!("{}: {error:?}", self.name),
            }
        });
    }
}

pub fn tcp_keeps_its_backend_through_any_change(scene: &Scene) {
    for (first, second) in [(&scene.local, &scene.remote), (&scene.remote, &scene.local)] {
        let service = scene.service(&format!("kept-{}", first.name()), &[first]);
        scene.apply(&service);
        let mut flows = scene.connect_all(Tcp, &service);
        let mut check = || flows.iter_mut().for_each(|flow| flow.assert_answered_by(first.name()));
        check();

        scene.apply(&service.clone().endpoints([second.endpoint()]));
        assert_eq!(scene.client.ask(Tcp, service.cluster_ip(Family::V4)).backend, second.name());
        check();

        scene.apply(&service.clone().endpoints([]));
        check();

        scene.lab.delete(&service);
        scene.lab.settle();
        check();

        let node = &scene.lab.nodes()[0];
        node.kill();
        check();
        node.start(&node.proxy().unwrap());
        check();
    }
}

pub fn udp_leaves_a_backend_that_is_gone(scene: &Scene) {
    let service = scene.service("moved", &[&scene.local]);
    scene.apply(&service);
    let mut flows = scene.connect_all(Udp, &service);
    flows.iter_mut().for_each(|flow| flow.assert_answered_by("local"));
    for next in [&scene.remote, &scene.local] {
        scene.apply(&service.clone().endpoints([next.endpoint()]));
        flows.iter_mut().for_each(|flow| flow.wait_for(next.name()));
    }
}

fn udp_stays_with_a_terminating_backend_until_it_is_gone(scene: &Scene) {
    let service = scene.service("draining", &[&scene.remote]);
    scene.apply(&service);
    let mut flows = scene.connect_all(Udp, &service);
    flows.iter_mut().for_each(|flow| flow.assert_answered_by("remote"));
    let leaving = scene.remote.endpoint().terminating();
    scene.apply(&service.clone().endpoints([scene.local.endpoint(), leaving]));
    flows.iter_mut().for_each(|flow| flow.assert_answered_by("remote"));
    // This changes no frontend and no set of backends.
    scene.apply(&service.endpoints([scene.local.endpoint()]));
    flows.iter_mut().for_each(|flow| flow.wait_for("local"));
}

fn udp_older_than_its_service_gets_through(scene: &Scene) {
    let service = scene.service("late", &[&scene.remote]);
    let mut flows = scene.connect_all(Udp, &service);
    // A closed node port refuses.
    flows.retain(|flow| flow.name.ends_with(":80"));
    for flow in &flows {
        flow.connection.socket().send(b"ping").unwrap();
    }
    scene.apply(&service);
    flows.iter_mut().for_each(|flow| flow.wait_for("remote"));
}

pub fn large_datagrams_arrive_whole(scene: &Scene) {
    for backend in [&scene.local, &scene.remote] {
        let service = scene.service(&format!("large-{}", backend.name()), &[backend]);
        scene.apply(&service);
        concurrently(usize::MAX, scene.connect_all(Udp, &service), |mut flow| {
            for size in [2000, 4000] {
                let payload: Vec<_> = (0..=250).cycle().take(size).collect();
                let mut answer = flow.connection.exchange(&payload);
                if flow.may_learn_mtu && size == 2000 && is_too_big(&answer) {
                    answer = flow.connection.exchange(&payload);
                }
                assert!(answer.is_ok(), "{}, {size} bytes: {answer:?}", flow.name);
            }
        });
    }
}

fn is_too_big<T>(result: &std::io::Result<T>) -> bool {
    result.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::EMSGSIZE))
}

fn mapped_addresses_act_as_ipv4(scene: &Scene) {
    let service = scene.service("mapped", &[&scene.remote]).only(Family::V4);
    scene.apply(&service);
    for (client, to) in scene.routes(&service) {
        let IpAddr::V4(ip) = to.ip() else { continue };
        let to = SocketAddr::from((ip.to_ipv6_mapped(), to.port()));
        for protocol in [Tcp, Udp] {
            assert_eq!(client.ask(protocol, to).backend, "remote");
        }
        let outcome = client.probe_unconnected(to, PATIENCE);
        assert!(matches!(outcome, Outcome::Answered(_)), "{} to {to}: {outcome:?}", client.name());
    }
}

fn affinity_spans_frontends_and_follows_endpoints(scene: &Scene) {
    let pods = [&scene.local, &scene.remote];
    let service = scene.service("sticky", &[]).affinity(3600);
    let backends = |service: &Service| {
        let mut names = BTreeSet::new();
        for (client, to) in scene.routes(service) {
            for protocol in [Tcp, Udp, Tcp, Udp] {
                names.insert(client.ask(protocol, to).backend);
            }
        }
        Vec::from_iter(names)
    };
    for bound in pods {
        // One frontend makes the binding, while there is no other choice.
        scene.apply(&service.clone().endpoints([bound.endpoint()]));
        for (client, to) in scene.routes(&service).into_iter().filter(|(_, to)| to.port() == 80) {
            for protocol in [Tcp, Udp] {
                assert_eq!(client.ask(protocol, to).backend, bound.name());
            }
        }
        scene.apply(&service.clone().endpoints(pods.map(Pod::endpoint)));
        assert_eq!(backends(&service), [bound.name()]);
    }
}

fn affinity_expires(scene: &Scene) {
    let service = scene.service("fickle", &[&scene.local]).affinity(1);
    scene.apply(&service);
    let routes = || scene.routes(&service).into_iter().filter(|(_, to)| to.port() == 80);
    routes().for_each(|(client, to)| assert_eq!(client.ask(Tcp, to).backend, "local"));
    // Three new choices to one, so that an expired binding soon shows.
    let others =
        [scene.remote.endpoint(), scene.client.endpoint(), scene.lab.nodes()[1].endpoint()];
    scene.apply(&service.clone().endpoints(others.into_iter().chain([scene.local.endpoint()])));
    concurrently(usize::MAX, routes(), |(client, to)| {
        wait_until(&format!("the affinity of {} for {to} to expire", client.name()), || {
            // Every connection renews the binding, so only a pause lets it end.
            thread::sleep(Duration::from_millis(2100));
            client.ask(Tcp, to).backend != "local"
        });
    });
}

fn hints_follow_the_zone_of_the_node(scene: &Scene) {
    let [a, b] = scene.lab.two_nodes();
    let hinted =
        [scene.local.endpoint().for_zone(&a.zone()), scene.remote.endpoint().for_zone(&b.zone())];
    let service = scene.lab.service("zoned").endpoints(hinted);
    scene.apply(&service);
    for (zone, backend) in [(b.zone(), "remote"), (a.zone(), "local")] {
        let mut node = a.object();
        node["metadata"]["labels"]["topology.kubernetes.io/zone"] = zone.into();
        scene.lab.apply_object(&node);
        eventually(&format!("only {backend} to answer"), || {
            let ask = |_| scene.client.ask(Tcp, service.cluster_ip(Family::V4)).backend;
            (0..20).map(ask).find(|name| name != backend).map_or(Ok(()), Err)
        });
    }
}
