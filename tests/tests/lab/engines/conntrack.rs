//! Flows that conntrack holds.

use std::{
    net::{IpAddr, UdpSocket},
    sync::Barrier,
    thread,
};

use etherparse::PacketBuilder;
use socket2::{Domain, Type};
use tests::{
    Answer, Connection, ECHO_PORT, Family, Host, Lab, Node, Outcome, PATIENCE,
    Protocol::{Tcp, Udp},
    Proxy, SILENCE, eventually,
    flows::drops,
    held::assert_unchanged,
    wait_until,
};

use super::{has_table, hold, json};
use crate::{
    firewall::warnings,
    neighbours::{Shop, assert_served},
};

fn clean_up(node: &Node) -> String {
    let output = node.proxy_command(&Proxy::agent().flag("--cleanup")).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn connections_survive_the_cleanup_which_leaves_the_table_only_while_they_need_it() {
    for lab in [Lab::builder().bare(), Lab::builder()] {
        let lab = lab.proxy(Proxy::agent().flag("--nat=conntrack")).start();
        let (shop, node) = (Shop::open(&lab), &lab.nodes()[0]);
        let mut held = hold(&lab, &shop);
        node.stop();
        let message = clean_up(node);
        assert_unchanged(&mut held, "after the cleanup");
        // The CNI's masquerade keeps netfilter's NAT running as well as our table does.
        assert_eq!(has_table(node), !lab.has_rules());
        assert_eq!(message.contains("run --cleanup again"), !lab.has_rules(), "{message}");
        node.sh("conntrack -F");
        clean_up(node);
        assert!(!has_table(node));
    }
}

/// A veth does its receiver's work on the sender's processor, so two threads race in earnest.
#[test]
fn two_processors_that_open_one_flow_lose_no_packet() {
    const FLOWS: u16 = 3000;
    let lab = Lab::builder().start();
    let [a, b] = lab.two_nodes();
    let pods = [a.pod("local"), b.pod("remote")];
    let web = lab.service("web").with_node_port().endpoints(pods.iter().map(|pod| pod.endpoint()));
    lab.apply(&web);
    lab.settle();
    for family in Family::BOTH {
        let to = web.node_port(a.ip(family));
        (0..20).for_each(|_| drop(lab.outside().wait_for_answer(Udp, to)));
        for ports in (20_000..20_000 + FLOWS).collect::<Vec<_>>().chunks(50) {
            let open = |&port| UdpSocket::from(lab.outside().bound_socket(Udp, family, port));
            let (sockets, start) = (Vec::from_iter(ports.iter().map(open)), Barrier::new(2));
            let send = || {
                start.wait();
                sockets.iter().for_each(|socket| _ = socket.send_to(b"ping", to).unwrap());
            };
            thread::scope(|scope| [scope.spawn(send), scope.spawn(send)].map(drop));
            for socket in &sockets {
                socket.set_read_timeout(Some(PATIENCE)).unwrap();
                let [first, second] = [(); 2].map(|()| {
                    let mut reply = [0; 512];
                    let length = socket.recv(&mut reply).expect("a datagram was lost");
                    Answer::parse(&reply[..length]).unwrap().0.backend
                });
                assert_eq!(first, second);
            }
        }
    }
}

#[test]
fn a_client_may_use_its_port_again_at_once() {
    let lab = &Lab::builder().start();
    let shop = Shop::open(lab);
    for (to, backend) in shop.node_ports(lab) {
        for _ in 0..20 {
            // A process that another test forks holds the last socket for a moment.
            let socket = eventually("the port to be free", || {
                let socket = lab.outside().socket(Tcp, Family::of(to.ip()));
                let own = lab.outside().ips().at(Family::of(to.ip()), 4000);
                socket.bind(&own.into()).map(|()| socket)
            });
            let mut connection = Connection::open(socket, to, PATIENCE).unwrap();
            assert_eq!(connection.ping().unwrap().backend, backend);
            connection.socket().set_linger(Some(std::time::Duration::ZERO)).unwrap();
        }
    }
}

#[test]
fn a_range_of_source_ports_holds() {
    let lab = Lab::builder().proxy(Proxy::agent().flag("--snat-port-range=20000-20099")).start();
    let shop = Shop::open(&lab);
    for (to, _) in &shop.node_ports(&lab)[2..4] {
        for _ in 0..40 {
            let mut connection = lab.outside().connect(Tcp, *to).unwrap();
            assert!((20000..=20099).contains(&connection.ping().unwrap().source.port()));
            connection.socket().set_linger(Some(std::time::Duration::ZERO)).unwrap();
        }
    }
}

#[test]
fn a_dns_lookup_is_kept_no_longer_than_with_kube_proxy() {
    let lab = Lab::builder().nodes(1).start();
    let node = &lab.nodes()[0];
    let (client, server) = (node.pod("client"), node.pod("server"));
    let mut dns = lab.service("dns").endpoints([server.endpoint()]);
    dns.ports.iter_mut().for_each(|port| port.port = 53);
    lab.apply(&dns);
    lab.settle();
    for to in Family::BOTH.map(|family| dns.cluster_ip(family)) {
        let mut lookup = client.connect(Udp, to).unwrap();
        (0..2).for_each(|_| drop(lookup.ping().unwrap()));
        let family = Family::of(to.ip()).to_string().to_lowercase();
        let entry = node.sh(&format!("conntrack -L -f {family} -p udp --dport 53"));
        let seconds: u32 = entry.split_whitespace().nth(2).unwrap().parse().unwrap();
        assert!((1..=30).contains(&seconds), "{entry}");
    }
}

/// If it left untranslated, the client's reset would end the connection. No other rule drops it.
#[test]
fn a_segment_beyond_the_window_never_leaves_untranslated() {
    let lab = Lab::builder().bare().proxy(Proxy::agent().flag("--nat=conntrack")).start();
    let shop = Shop::open(&lab);
    let mut connection = lab.outside().connect(Tcp, shop.node_ports(&lab)[0].0).unwrap();
    let untranslated = format!("ip saddr {}", shop.local.ip(Family::V4));
    assert_eq!(
        count_after_strays(
            &mut connection,
            [&shop.local; 2],
            (lab.outside(), "prerouting", &untranslated)
        ),
        0
    );
}

#[test]
fn a_segment_beyond_the_window_draws_no_reset_from_the_node_and_reaches_its_own_sockets() {
    let lab = Lab::builder().bare().proxy(Proxy::agent().flag("--nat=conntrack")).start();
    let (shop, node) = (Shop::open(&lab), &lab.nodes()[0]);
    let to = shop.services[1].node_port(node.ip(Family::V4));
    let mut masqueraded = lab.outside().connect(Tcp, to).unwrap();
    // The backend's own node would drop them.
    let ends = [lab.outside(), &shop.remote];
    let resets = (&*lab.nodes()[1], "prerouting", "tcp flags & rst != 0");
    assert_eq!(count_after_strays(&mut masqueraded, ends, resets), 0);

    let mut direct = node.connect(Tcp, shop.remote.ips().at(Family::V4, ECHO_PORT)).unwrap();
    assert!(count_after_strays(&mut direct, ends, (node, "input", "ct state invalid")) > 0);
}

/// Sends segments beyond the window in a backend's name. Returns how many packets a host then gets that match.
fn count_after_strays(
    connection: &mut Connection,
    [sender, backend]: [&Host; 2],
    (host, hook, rule): (&Host, &str, &str),
) -> u32 {
    let client = connection.ping().unwrap().source;
    host.sh(&format!(
        "nft 'table ip watch {{ chain in {{ type filter hook {hook} priority -150; {rule} counter; }}; }}'"
    ));
    let (IpAddr::V4(from), IpAddr::V4(at)) = (backend.ip(Family::V4), client.ip()) else {
        unreachable!()
    };
    let raw = sender.raw_socket(Domain::IPV4, Type::RAW, libc::IPPROTO_RAW.into()).unwrap();
    // Wherever the window is, these lie both ahead of it and behind it.
    for quarter in 0..4 {
        let segment = PacketBuilder::ipv4(from.octets(), at.octets(), 64);
        let segment = segment.tcp(ECHO_PORT, client.port(), quarter << 30, 4242).ack(quarter << 30);
        let mut bytes = Vec::new();
        segment.write(&mut bytes, b"stray").unwrap();
        raw.send_to(&bytes, &client.into()).unwrap();
    }
    connection.ping().unwrap();
    let rules = host.sh("nft list table ip watch");
    rules.split_whitespace().skip_while(|&word| word != "packets").nth(1).unwrap().parse().unwrap()
}

/// The limit is the machine's, so the test fills the node's share with entries that never yield.
#[test]
fn a_full_table_is_counted_and_named() {
    let lab = Lab::builder().start();
    let (shop, node) = (Shop::open(&lab), &lab.nodes()[0]);
    let mut held = hold(&lab, &shop);
    held.retain(|connection| connection.to_string().starts_with("TCP"));
    let limit = json(node, "status")["conntrack"]["maxEntries"].as_u64().unwrap();
    let entry = |number: u64| {
        let (host, port) = (1 + number / 60_000, 1 + number % 60_000);
        format!(
            "-I -s 198.18.2.{host} -d 198.18.3.1 -p udp --sport {port} --dport 9 -t 600 -u SEEN_REPLY,ASSURED\n"
        )
    };
    node.write("/run/entries", (0..limit + 100).map(entry).collect::<String>());
    node.sh("conntrack -R /run/entries >/dev/null 2>&1 || true");
    let (to, _) = shop.node_ports(&lab)[0];
    // The first few take the places of entries that are not assured yet.
    let mut last_places = Vec::new();
    wait_until("a drop for the full table", || {
        let socket = lab.outside().socket(Tcp, Family::V4);
        let connected = socket.connect_timeout(&to.into(), SILENCE / 5);
        last_places.push(socket);
        connected.is_err() && drops(node, "conntrack_full") > 0
    });
    assert_eq!(lab.outside().probe(Udp, to, SILENCE), Outcome::Dropped);
    warnings(node, "conntrack's table is full", 1);
    assert_unchanged(&mut held, "with a full table");

    node.sh("conntrack -F");
    assert_served(lab.outside(), &shop.node_ports(&lab));
}
