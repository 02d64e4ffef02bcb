//! The offload. The scenario table and the neighbours' tests have it on too.

mod nonlinear;
mod obstacles;
mod policy;
mod returning;

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    thread,
    time::{Duration, Instant},
};

use nix::{
    sched::{CpuSet, sched_getcpu, sched_setaffinity},
    unistd::Pid,
};
use tests::{
    Builder, Connection, ECHO_PORT, Echo, Family, Host, Lab, Node, Pod,
    Protocol::{self, Tcp, Udp},
    Proxy, Service, Shape,
    held::Held,
    offload::{self, use_until_offloaded},
    wait_until,
};

use crate::commands::json;

/// One node with a client, and a backend behind every kind of frontend.
struct Scene {
    web: Service,
    client: Pod,
    server: Pod,
    lab: Lab,
}

impl Scene {
    fn new(lab: Builder) -> Self {
        let lab = lab.nodes(1).start();
        let (client, server) = (lab.nodes()[0].pod("client"), lab.nodes()[0].pod("server"));
        let web = lab.service("web").with_node_port().endpoints([server.endpoint()]);
        lab.apply(&web);
        lab.settle();
        Self { web, client, server, lab }
    }

    fn node(&self) -> &Node {
        &self.lab.nodes()[0]
    }

    /// From the pod to the ClusterIP, and from outside to the node port, in both families.
    fn routes(&self) -> Vec<(&Host, SocketAddr)> {
        let both = |family| {
            let node_port = self.web.node_port(self.node().ip(family));
            [(&*self.client, self.web.cluster_ip(family)), (self.lab.outside(), node_port)]
        };
        Family::BOTH.map(both).concat()
    }

    fn hold(&self) -> Vec<Held<'_>> {
        self.routes()
            .into_iter()
            .flat_map(|(client, to)| Held::each_transport(client, to))
            .collect()
    }

    /// Uses a connection until its packets skip the stack. No other may be in use.
    fn offloaded(&self, client: &Host, protocol: Protocol, to: SocketAddr) -> Connection {
        let mut connection = client.connect(protocol, to).unwrap();
        let before = offload::packets(self.node());
        wait_until(&format!("{protocol} to {to} to be offloaded"), || {
            talk(&mut connection, 20);
            offload::packets(self.node()) > before + 10
        });
        talk(&mut connection, 2);
        connection
    }

    fn wait_for_leases_to_end(&self) {
        wait_until("the leases to end", || json(self.node(), "status")["offload"]["flows"] == 0);
    }

    /// Counts the packets that pass netfilter's forward hook from now on.
    fn count_forwarded(&self) -> impl Fn() -> u64 {
        self.node().sh("nft 'table inet tally { chain each { type filter hook forward priority -10; counter; }; }'");
        || number_after("packets", &self.node().sh("nft list table inet tally"))
    }
}

pub fn talk(connection: &mut Connection, rounds: u32) {
    (0..rounds).for_each(|_| drop(connection.ping().unwrap()));
}

#[track_caller]
fn number_after(word: &str, text: &str) -> u64 {
    let mut words = text.split_whitespace().skip_while(|it| *it != word);
    words.nth(1).and_then(|it| it.parse().ok()).unwrap_or_else(|| panic!("no {word} in {text}"))
}

/// The backend drops what has any other hop limit than the stack would give it.
fn netfilter_sees_a_few_packets_each_second(lab: Builder) {
    const ROUNDS: u64 = 100;
    let scene = Scene::new(lab);
    let (outside, hops) = (scene.lab.outside().ips(), u8::from(!scene.lab.shape().is_bridged()));
    for (header, field, family) in [("ip", "ttl", Family::V4), ("ip6", "hoplimit", Family::V6)] {
        let (pod, outside) = (scene.client.ip(family), outside.get(family));
        scene.server.sh(&format!(
            "nft 'table inet hops {{ chain of_{header} {{ type filter hook input priority 0;
                 {header} saddr {pod} tcp dport {ECHO_PORT} {header} {field} != {} drop;
                 {header} saddr != {pod} th dport {ECHO_PORT} {header} {field} != 63 drop;
                 {header} saddr {outside} drop; }}; }}'",
            64 - hops
        ));
    }
    let forwarded = scene.count_forwarded();
    for mut held in scene.hold() {
        use_until_offloaded(scene.node(), [&mut held]);
        let (began, before) = (Instant::now(), forwarded());
        (0..ROUNDS).for_each(|_| held.check().unwrap());
        // Each direction is sampled once in a lease time, and again for a packet that is larger.
        let (seen, most) = (forwarded() - before, 8 * (began.elapsed().as_secs() + 2));
        assert!(seen <= most, "netfilter saw {seen} packets of {held}");
    }
}

#[test]
fn routed_flows_skip_the_stack_on_every_kernel() {
    netfilter_sees_a_few_packets_each_second(Lab::builder());
}

#[test]
fn bridged_flows_of_our_own_table_skip_the_stack() {
    let lab = Lab::builder().shape(Shape::Bridge).proxy(Proxy::own_table());
    netfilter_sees_a_few_packets_each_second(lab);
}

#[test]
fn other_traffic_and_short_connections_keep_to_the_stack() {
    let scene = Scene::new(Lab::builder());
    let _other_port = Echo::start_on(&scene.server, "other", &[Tcp, Udp], ECHO_PORT + 1);
    for (protocol, family) in [Tcp, Udp].into_iter().flat_map(|it| Family::BOTH.map(|f| (it, f))) {
        for to in [
            scene.server.ips().at(family, ECHO_PORT + 1),
            scene.lab.outside().ips().at(family, ECHO_PORT),
        ] {
            talk(&mut scene.client.connect(protocol, to).unwrap(), 200);
        }
        scene.client.ask(protocol, scene.web.cluster_ip(family));
    }
    assert!(scene.node().metrics().unwrap().contains("\nkube_ebpf_proxy_offload_leases_total 0\n"));
}

#[test]
fn the_commands_and_the_metrics_show_what_is_offloaded() {
    let scene = Scene::new(Lab::builder());
    let (node, routes) = (scene.node(), scene.routes());
    let mut held = [routes[0], routes[1]].map(|(client, to)| Held::connected(client, Tcp, to));
    let _idle = Held::connected(routes[1].0, Tcp, routes[1].1);
    use_until_offloaded(node, &mut held);
    let explain = format!("explain {} --from {}", routes[0].1, scene.client.ip(Family::V4));
    wait_until("both flows to be listed at once", || {
        let (flows, answer) = offload::use_during(&mut held.each_mut(), || {
            (json(node, "flows --service web"), json(node, &explain))
        });
        let flows = flows["items"].as_array().unwrap().iter();
        let mut flows: Vec<_> =
            flows.map(|it| format!("{} {}", it["engine"], it["offloaded"])).collect();
        flows.sort();
        flows == [r#""conntrack" false"#, r#""conntrack" true"#, r#""none" true"#]
            && answer["offload"]["flows"] == 1
    });
    assert!(!node.metrics().unwrap().contains("\nkube_ebpf_proxy_offloaded_packets_total 0\n"));
    assert_eq!(json(node, &format!("explain {}", routes[0].1))["offload"]["possible"], false);

    node.start(&Proxy::agent().flag("--offload=off"));
    let before = offload::packets(node);
    (0..100).for_each(|_| held.iter_mut().for_each(|held| held.check().unwrap()));
    assert_eq!(offload::packets(node), before);
    assert_eq!(json(node, &explain)["offload"]["possible"], false);
}

/// On one processor, only a change of path could let a segment overtake another.
#[test]
fn a_stream_stays_in_order_from_lease_to_lease() {
    const PORT: u16 = ECHO_PORT + 1;
    let scene = Scene::new(Lab::builder());
    scene.lab.apply(&scene.web.clone().endpoints([scene.server.endpoint().port(PORT)]));
    scene.lab.settle();
    let listener = scene.server.bound_socket(Tcp, Family::V4, PORT);
    listener.listen(1).unwrap();
    let (listener, mut processor) = (TcpListener::from(listener), CpuSet::new());
    processor.set(sched_getcpu().unwrap()).unwrap();
    sched_setaffinity(Pid::from_raw(0), &processor).unwrap();
    for (client, to) in scene.routes().into_iter().filter(|(_, to)| to.is_ipv4()) {
        let (socket, before) = (client.socket(Tcp, Family::V4), offload::packets(scene.node()));
        socket.connect(&to.into()).unwrap();
        let (mut stream, began) = (TcpStream::from(socket), Instant::now());
        let mut sink = listener.accept().unwrap().0;
        let reader = thread::spawn(move || while sink.read(&mut [0; 1 << 16]).unwrap() > 0 {});
        while began.elapsed() < Duration::from_secs(3) {
            stream.write_all(&[0; 1 << 18]).unwrap();
        }
        drop(stream);
        reader.join().unwrap();
        assert!(offload::packets(scene.node()) > before);
    }
    assert_eq!(
        number_after("TcpExtTCPOFOQueue", &scene.server.sh("nstat -asz TcpExtTCPOFOQueue")),
        0
    );
}
