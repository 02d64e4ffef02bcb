//! Routing around a backend that is Ready but dead, and not around one that is well.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use tests::{
    Echo, Family, Host, Lab, Node, Outcome, PATIENCE, Pod, Protocol::Tcp, Proxy, Service,
    concurrently, wait_until,
};

use super::{BlackHole, row, wait_for_state};
use crate::commands::{assert_row, items};

const WAVE: usize = 30;
/// Such a client gives up before its first retransmission.
const IMPATIENCE: Duration = Duration::from_millis(900);

/// The backends that answer a wave of clients, and how many clients fail.
fn wave(client: &Host, to: SocketAddr, timeout: Duration) -> (BTreeSet<String>, usize) {
    let answers = concurrently(WAVE, 0..WAVE, |_| match client.probe(Tcp, to, timeout) {
        Outcome::Answered(answer) => Some(answer.backend),
        _ => None,
    });
    let failures = answers.iter().filter(|it| it.is_none()).count();
    (answers.into_iter().flatten().collect(), failures)
}

fn ejected(node: &Node, service: &Service) -> usize {
    let rows = items(node, &format!("backends default/{}", service.name));
    rows.iter().filter(|it| it["state"] == "Ejected").count()
}

/// A pod's socket is translated, and the client outside gets the proxy's NAT engine.
fn a_dead_backend_is_left_out_and_comes_back(lab: &Lab, proxy: &Proxy, families: [Family; 2]) {
    let [a, b] = lab.two_nodes();
    let (client, pods) = (a.pod("client"), [a.pod("near"), b.pod("far"), b.pod("dead")]);
    let web = lab.service("web").with_node_port().algorithm("round-robin").ejects(true);
    let web = web.endpoints(pods.each_ref().map(Pod::endpoint));
    lab.apply(&web);
    lab.settle();
    let routes: [(&Host, _); 2] =
        [(&client, web.cluster_ip(families[0])), (lab.outside(), web.node_port(a.ip(families[1])))];
    let dead = |to: SocketAddr| pods[2].ips().at(Family::of(to.ip()), 8080);
    let mut established = routes.map(|(host, to)| {
        let mut all = Vec::from_iter((0..3).map(|_| host.connect(Tcp, to).unwrap()));
        all.retain_mut(|it| it.ping().unwrap().backend == "dead");
        all.remove(0)
    });

    let (hole, began) = (BlackHole::new(&pods[2]), Instant::now());
    concurrently(2, routes, |(host, to)| {
        let (_, failures) = wave(host, to, IMPATIENCE);
        assert!((WAVE / 3..WAVE).contains(&failures), "{failures} of {WAVE} failed");
        wait_until("the ejection", || {
            host.probe(Tcp, to, Duration::from_millis(50));
            row(a, &web, dead(to))["state"] == "Ejected"
        });
        eprintln!(
            "{} of {WAVE} from {} failed; ejected in {:.1?}",
            failures,
            host.name(),
            began.elapsed()
        );
    });
    lab.settle();
    assert_row(
        &a.log(),
        &format!("backend {} of Service default/web is ejected", dead(routes[0].1)),
    );
    assert_row(&a.inspect("explain default/web"), "it is ejected: it does not answer");
    assert_row(&a.metrics().unwrap(), "kube_ebpf_proxy_backends_ejected 2");
    for is_restarted in [false, true] {
        if is_restarted {
            a.start(proxy);
        }
        for (host, to) in routes {
            assert_eq!(wave(host, to, PATIENCE), (["far", "near"].map(String::from).into(), 0));
        }
        established.iter_mut().for_each(|it| assert_eq!(it.ping().unwrap().backend, "dead"));
    }

    drop(hole);
    let began = Instant::now();
    for (host, to) in routes {
        wait_until("the backend's return", || host.ask(Tcp, to).backend == "dead");
        wait_for_state(a, &web, dead(to), "Ready");
    }
    eprintln!("back in {:.1?}", began.elapsed());
}

#[test]
fn failures_fall_from_a_third_to_none_beside_conntrack() {
    let lab = Lab::builder().api_server().start();
    a_dead_backend_is_left_out_and_comes_back(&lab, &Proxy::agent(), Family::BOTH);
    for reason in ["BackendEjected", "BackendRestored"] {
        let path = format!("/api/v1/namespaces/default/events?fieldSelector=reason={reason}");
        wait_until(reason, || {
            lab.api_server().request("GET", &path, None).unwrap().contains("of Service default/web")
        });
    }
}

/// Its entry would also catch the next connection from the same port.
#[test]
fn a_handshake_in_conntrack_leaves_the_ejected_backend() {
    let lab = Lab::builder().nodes(1).start();
    let node = &lab.nodes()[0];
    let pods = ["well", "dead"].map(|name| node.pod(name));
    let web = lab.service("web").with_node_port().algorithm("round-robin").ejects(true);
    let web = web.endpoints(pods.each_ref().map(Pod::endpoint));
    lab.apply(&web);
    lab.settle();
    let _hole = BlackHole::new(&pods[1]);
    concurrently(2, Family::BOTH, |family| {
        let answers = wave(lab.outside(), web.node_port(node.ip(family)), PATIENCE);
        assert_eq!(answers, (["well".into()].into(), 0));
    });
}

#[test]
fn failures_fall_from_a_third_to_none_with_our_own_table() {
    let lab = Lab::builder().proxy(Proxy::own_table()).start();
    a_dead_backend_is_left_out_and_comes_back(&lab, &Proxy::own_table(), [Family::V6, Family::V4]);
}

#[test]
fn a_barred_client_and_forged_syns_eject_nothing() {
    let proxy = Proxy::agent().flag("--eject-failing-backends").flag("--v=4");
    let lab = Lab::builder().proxy(proxy).start();
    let [a, b] = lab.two_nodes();
    let ([barred, allowed], pods) =
        (["barred", "allowed"].map(|it| a.pod(it)), ["one", "two"].map(|it| b.pod(it)));
    let [by_policy, by_forgery, strictly] = ["by-policy", "by-forgery", "strictly"].map(|name| {
        lab.service(name).algorithm("round-robin").endpoints(pods.each_ref().map(Pod::endpoint))
    });
    lab.apply_all([&by_policy, &by_forgery, &strictly]);
    lab.settle();
    let survives = |service: &Service, finding: &str, attack: &dyn Fn(SocketAddr)| {
        // A healthy sibling is what could make the others look dead.
        let to = service.cluster_ip(Family::V4);
        (0..2).for_each(|_| _ = allowed.ask(Tcp, to));
        let verdict = format!("of Service default/{} is found {finding}", service.name);
        wait_until("two probes of each backend", || {
            attack(to);
            a.log().matches(&verdict).count() >= 4
        });
        assert!(!a.log().contains("is ejected"), "{}", service.name);
        assert_eq!(wave(&allowed, to, PATIENCE).0.len(), 2);
    };
    let bar = |rule: &str| pods.each_ref().map(|pod| BlackHole::barring(pod, rule));
    let knock = |to| _ = wave(&barred, to, Duration::from_millis(100));

    let policy = bar(&format!("ip saddr {}", barred.ip(Family::V4)));
    survives(&by_policy, "Alive", &knock);
    drop(policy);

    // As pods they are not masqueraded, so their answers go to the router, which drops them.
    let forged = |host: u8| SocketAddr::new(IpAddr::from([198, 19, 224, host]), 0);
    lab.outside().configure("route add local 198.19.224.0/24 dev lo");
    survives(&by_forgery, "Alive", &|to| {
        for host in 1..=50 {
            let socket = lab.outside().socket(Tcp, Family::V4);
            socket.bind(&forged(host).into()).unwrap();
            socket.connect_timeout(&to.into(), Duration::from_millis(1)).unwrap_err();
        }
    });

    // This policy bars the node too.
    let _policy = bar(&format!("ip saddr != {}", allowed.ip(Family::V4)));
    survives(&strictly, "Unproven", &knock);
}

#[test]
fn half_of_the_backends_and_the_last_of_a_set_stay_and_affinity_moves() {
    let lab = Lab::builder().proxy(Proxy::agent().flag("--eject-failing-backends")).start();
    let [a, b] = lab.two_nodes();
    let (client, near, far) = (a.pod("client"), a.pod("near"), b.pod("far"));
    let service = |name, ports: &[u16]| {
        let endpoints = ports.iter().map(|&port| near.endpoint().port(port));
        lab.service(name).only(Family::V4).algorithm("round-robin").endpoints(endpoints)
    };
    let mostly_dead = service("mostly-dead", &[1, 2, 3, 8080]);
    let lonely = service("lonely", &[1]);
    let opted_out = service("opted-out", &[1, 8080]).ejects(false);
    let mut local = service("local", &[1]).internal_local();
    local.endpoints.push(far.endpoint());
    let sticky = service("sticky", &[9001, 9002]).affinity(600);
    let mut echoes =
        Vec::from([9001, 9002].map(|port| Echo::start_on(&near, &port.to_string(), &[Tcp], port)));
    lab.apply_all([&mostly_dead, &lonely, &opted_out, &local, &sticky]);
    lab.settle();

    let to = sticky.cluster_ip(Family::V4);
    let first = client.ask(Tcp, to).backend;
    drop(echoes.remove(usize::from(first == "9002")));
    assert_ne!(client.wait_for_answer(Tcp, to).backend, first);

    // Probes take turns, so the other Services' have ended when this Service's backend is out.
    for service in [&lonely, &opted_out, &local, &mostly_dead] {
        assert!(wave(&client, service.cluster_ip(Family::V4), PATIENCE).1 > 0);
    }
    wait_until("half to be ejected", || ejected(a, &mostly_dead) == 2);
    lab.settle();
    assert_eq!(wave(&client, mostly_dead.cluster_ip(Family::V4), PATIENCE).1, WAVE / 2);
    assert_eq!([&mostly_dead, &lonely, &opted_out, &local].map(|it| ejected(a, it)), [2, 0, 0, 0]);
    assert_eq!(client.probe(Tcp, local.cluster_ip(Family::V4), PATIENCE), Outcome::Refused);

    lab.apply(&mostly_dead.clone().ejects(false));
    wait_until("the annotation to end the ejections", || ejected(a, &mostly_dead) == 0);
}
