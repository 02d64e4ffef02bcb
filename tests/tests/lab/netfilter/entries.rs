//! A Service's entry is like any other of conntrack's.

use std::io::ErrorKind;

use tests::{
    Connection, Daemon, ECHO_PORT, Family, Host, Lab, Node, PATIENCE,
    Protocol::{self, Tcp, Udp},
    Proxy,
    addresses::LOAD_BALANCER_RANGE,
    held::{Held, assert_unchanged},
    wait_until,
};

use super::{
    dials::{assert_served, assert_silent, begin, udp_socket},
    rules::{Rules, chain, entries},
    scene::Scene,
};
use crate::{neighbours::cluster_ips, shortcuts::wait_until_off};

with_proxies! {
    conntrack_treats_services_as_any_flow: kube_proxy, agent;
}

fn conntrack_treats_services_as_any_flow(proxy: Proxy) {
    Scene::open(Lab::builder().proxy(proxy)).run(cases![
        entries_are_made_in_the_zone_that_a_rule_sets,
        the_tftp_helper_admits_the_data,
        a_monitor_hears_of_each_new_entry,
        accounting_counts_every_packet,
        a_drop_by_label_holds,
        a_connection_with_one_eligible_backend_outlasts_a_flush,
        // Last, because the route stays.
        a_connection_is_reset_when_its_load_balancer_moves_to_another_node,
    ]);
}

#[test]
fn only_a_handshake_with_a_backend_that_has_left_loses_its_entry() {
    let scene = Scene::open(Lab::builder());
    let (service, _backends) = scene.with_backends("leaving", 1);
    let (service, stranger) = (scene.add(service), scene.shop.remote.ips().v4);
    let (to, diverted) = (service.cluster_ip(Family::V4), scene.pod().ips().v4);
    let _rules = Rules::load(
        scene.node(),
        &[
            chain(
                "nat hook prerouting priority -110",
                &format!("ip saddr {diverted} tcp dport {} dnat ip to {stranger}:9", to.port()),
            ),
            chain("filter hook prerouting priority raw", "tcp sport { 9, 9000 } drop"),
        ],
    );
    wait_until_off(scene.node(), "socket_path", "neighbour");
    let _sockets = [scene.pod(), scene.node()].map(|client| begin(client, Tcp, to));
    let entry = |port: u16| {
        let found =
            entries(scene.node(), Family::V4, &format!("-p tcp --reply-port-src {port} -o id"));
        found.first().and_then(|it| it.split_once("id=")).map(|(_, id)| id.to_owned())
    };
    wait_until("both to have an entry", || entry(9).and(entry(9000)).is_some());
    let before = entry(9);

    scene.add(service.endpoints([scene.shop.remote.endpoint()]));
    wait_until("the backend's entry to go", || entry(9000).is_none());
    assert_eq!(entry(9), before);
}

/// A TCP and a UDP flow from each client to each ClusterIP, after one exchange.
fn open_flows(scene: &Scene) -> Vec<(Protocol, Connection)> {
    let mut flows = Vec::new();
    for (to, _) in scene.cluster_ips() {
        for (client, protocol) in scene.clients().into_iter().flat_map(|it| [(it, Tcp), (it, Udp)])
        {
            let context = format!("{protocol} from {} to {to}", client.name());
            let mut connection = client.connect(protocol, to).expect(&context);
            connection.ping().expect(&context);
            flows.push((protocol, connection));
        }
    }
    flows
}

/// The client's side of a flow, as `conntrack` prints it.
fn original_tuple(connection: &Connection) -> String {
    let socket = connection.socket();
    let [from, to] = [socket.local_addr(), socket.peer_addr()].map(|it| it.unwrap().as_socket());
    let (from, to) = (from.unwrap(), to.unwrap());
    format!("src={} dst={} sport={} dport={} ", from.ip(), to.ip(), from.port(), to.port())
}

#[track_caller]
fn assert_entries(node: &Host, flows: &[(Protocol, Connection)], is_right: impl Fn(&str) -> bool) {
    let all = Family::BOTH.map(|family| entries(node, family, "")).concat();
    for (protocol, connection) in flows {
        let (name, tuple) = (protocol.to_string().to_lowercase(), original_tuple(connection));
        let own =
            Vec::from_iter(all.iter().filter(|it| it.starts_with(&name) && it.contains(&tuple)));
        assert!(matches!(own[..], [only] if is_right(only)), "{name} {tuple}has {own:#?}");
    }
}

fn entries_are_made_in_the_zone_that_a_rule_sets(scene: &Scene) {
    // The proxy's own connection to the API server stays in its zone.
    let rule =
        format!("ip saddr != {0} ip daddr != {0} ct zone set 5", scene.lab.router().ips().v4);
    let chains = ["prerouting", "output"].map(|hook| {
        let rules = format!("{rule}\nmeta nfproto ipv6 ct zone set 5");
        chain(&format!("filter hook {hook} priority raw"), &rules)
    });
    let _rules = Rules::load(scene.node(), &chains);
    assert_served(&scene.clients(), &scene.node_ports());
    assert_entries(scene.node(), &open_flows(scene), |entry| entry.contains(" zone=5 "));
}

/// The server sends the data from a new port, which only the helper relates to the request.
fn the_tftp_helper_admits_the_data(scene: &Scene) {
    let pod = &scene.shop.local;
    let mut tftp = scene.lab.service("tftp").exposed().target_port(69).endpoints([pod.endpoint()]);
    tftp.ports.iter_mut().for_each(|port| port.port = 69);
    let tftp = scene.add(tftp);
    let helper = "ct helper tftp { type \"tftp\" protocol udp; l3proto inet; }\n".into();
    let assign = chain("filter hook prerouting priority -150", "udp dport 69 ct helper set tftp");
    let _rules = Rules::load(scene.node(), &[helper, assign]);
    for family in Family::BOTH {
        let server = udp_socket(pod, family, 69, PATIENCE);
        for (host, to) in
            [(scene.pod(), tftp.cluster_ip(family)), (scene.outside(), tftp.load_balancer(family))]
        {
            let client = udp_socket(host, family, 0, PATIENCE);
            client.send_to(b"\0\x01file\0octet\0", to).unwrap();
            let (_, source) = server.recv_from(&mut [0; 32]).expect("the request");
            udp_socket(pod, family, 0, PATIENCE).send_to(b"\0\x03\0\x01data", source).unwrap();
            let (_, sender) = client.recv_from(&mut [0; 32]).expect("the data");
            assert_eq!(sender.ip(), to.ip());
        }
    }
}

/// The kernel announces neither a monitor nor a sysctl, so the agent takes a moment.
fn wait_until_noticed(node: &Node, observer: &str) {
    if node.proxy().is_some_and(|proxy| proxy.is_agent()) {
        wait_until_off(node, "socket_path", observer);
    }
}

fn a_monitor_hears_of_each_new_entry(scene: &Scene) {
    let node = scene.node();
    let monitor = Daemon::spawn("conntrack", node.command("conntrack").args(["-E", "-e", "NEW"]));
    wait_until("the monitor to listen", || {
        scene.pod().ask(Udp, node.ips().at(Family::V4, ECHO_PORT));
        monitor.log().contains("[NEW]")
    });
    wait_until_noticed(node, "listens to conntrack's events");
    let flows = open_flows(scene);
    // Events come in order, so this one follows all the others.
    let mut last = scene.pod().connect(Udp, node.ips().at(Family::V4, ECHO_PORT)).unwrap();
    last.ping().unwrap();
    wait_until("the last event", || monitor.log().contains(&original_tuple(&last)));
    let (events, tuples) = (monitor.log(), flows.iter().map(|(_, it)| original_tuple(it)));
    let missing: Vec<_> = tuples.filter(|tuple| !events.contains(tuple)).collect();
    assert!(missing.is_empty(), "no events for {missing:#?}");
}

fn accounting_counts_every_packet(scene: &Scene) {
    scene.node().sysctls(&[("netfilter/nf_conntrack_acct", "1")]);
    wait_until_noticed(scene.node(), "nf_conntrack_acct");
    let mut flows = open_flows(scene);
    assert_entries(scene.node(), &flows, |entry| entry.matches(" packets=").count() == 2);
    flows.retain(|(protocol, _)| *protocol == Udp);
    flows.iter_mut().for_each(|(_, flow)| (1..5).for_each(|_| drop(flow.ping().unwrap())));
    assert_entries(scene.node(), &flows, |entry| entry.matches(" packets=5 ").count() == 2);
}

fn a_drop_by_label_holds(scene: &Scene) {
    let label = "ct state new meta l4proto { tcp, udp } th dport 30000-32767 ct label set 7";
    let chains = [
        chain("filter hook prerouting priority -150", label),
        chain("filter hook forward priority 0", "ct label 7 drop"),
        chain("filter hook input priority 0", "ct label 7 drop"),
    ];
    let _rules = Rules::load(scene.node(), &chains);
    assert_silent(&[scene.pod(), scene.outside()], &scene.node_ports());
    assert_served(&[scene.pod(), scene.outside()], &scene.cluster_ips());
}

/// A masqueraded connection would get another source port, so these have none.
fn a_connection_with_one_eligible_backend_outlasts_a_flush(scene: &Scene) {
    let from_pod = [scene.local(), scene.remote()].map(cluster_ips).concat();
    let from_pod = from_pod.into_iter().map(|(to, _)| (scene.pod(), to));
    let from_outside = scene.node_ports_of(scene.local()).map(|(to, _)| (scene.outside(), to));
    let hold = |(client, to)| Held::each_transport(client, to);
    let mut held: Vec<_> = from_pod.chain(from_outside).flat_map(hold).collect();
    scene.node().sh("conntrack -F");
    assert_unchanged(&mut held, "after the flush");
}

/// The other node takes the connection up with another source, which the backend resets.
fn a_connection_is_reset_when_its_load_balancer_moves_to_another_node(scene: &Scene) {
    let (outside, other) = (scene.outside(), &scene.lab.nodes()[1]);
    let service = scene.remote();
    for family in Family::BOTH {
        let to = service.load_balancer(family);
        let mut connection = outside.connect(Tcp, to).unwrap();
        connection.ping().unwrap();
        let range = LOAD_BALANCER_RANGE.get(family);
        outside.configure(&format!("route replace {range} via {}", other.ip(family)));
        let error = connection.ping().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionReset, "{to}: {error}");
        assert_eq!(outside.ask(Tcp, to).backend, service.name);
    }
}
