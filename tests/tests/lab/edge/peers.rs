//! Direct return among nodes that are very many, or that know less than the first node.

use std::{
    io::{IoSlice, IoSliceMut},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    os::fd::AsRawFd,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Instant,
};

use anyhow::ensure;
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrIn, recvmsg, sendmsg, setsockopt,
    sockopt,
};
use serde_json::{Value, json};
use tests::{
    Connection, Dual, Endpoint, Family, Lab, MANIFESTS, Node, Outcome, PATIENCE,
    Protocol::{Tcp, Udp},
    Proxy, SILENCE, eventually,
    faults::inspect::pinned,
    flows,
    held::{Held, assert_unchanged},
    wait_until,
};

use super::{wait_for_direct_return, wait_for_reason, with_dsr};

const PORT: u16 = 10267;

fn write_manifests(node: &Node, items: Vec<Value>) {
    let list = json!({ "apiVersion": "v1", "kind": "List", "items": items });
    node.write(&format!("{MANIFESTS}/only-here.json"), list.to_string());
}

#[test]
fn a_backend_is_served_before_its_own_node_has_heard_of_it() {
    let lab = Lab::builder().proxy(with_dsr(Proxy::agent())).start();
    let [a, b] = lab.two_nodes();
    let (old, new) = (b.pod("old"), b.pod("new"));
    let settled = lab.service("settled").exposed().endpoints([old.endpoint()]);
    let growing = lab.service("growing").exposed();
    lab.apply_all([&settled, &growing]);
    lab.settle();

    let growing = growing.endpoints([new.endpoint()]);
    let unknown = lab.service("unknown").exposed().endpoints([new.endpoint(), b.endpoint()]);
    let mut slices = growing.objects();
    slices.retain(|it| it["kind"] == "EndpointSlice");
    for (number, slice) in slices.iter_mut().enumerate() {
        slice["metadata"]["name"] = format!("late-{number}").into();
    }
    write_manifests(a, [slices, unknown.objects()].concat());
    for (service, backends) in [(&growing, &["new"][..]), (&unknown, &["new", "node-b"])] {
        wait_for_direct_return(&lab, a, service);
        for (family, protocol) in Family::BOTH.into_iter().flat_map(|it| [(it, Tcp), (it, Udp)]) {
            for &backend in backends {
                wait_until(&format!("{backend} to be chosen"), || {
                    let answer = lab.outside().ask(protocol, service.load_balancer(family));
                    assert_eq!(answer.source.ip(), lab.outside().ip(family));
                    answer.backend == backend
                });
            }
        }
    }
    assert_eq!(flows::drops(b, "misdirected"), 0);
}

#[test]
fn flows_go_on_while_the_backends_agent_waits_for_the_api_server() {
    let proxy = with_dsr(Proxy::agent());
    let lab = Lab::builder().api_server().proxy(proxy.clone()).start();
    let [a, b] = lab.two_nodes();
    let server = b.pod("server");
    let web = lab.service("web").exposed().endpoints([server.endpoint()]);
    lab.apply(&web);
    wait_for_direct_return(&lab, a, &web);
    let mut held =
        Vec::from_iter(Held::each_transport(lab.outside(), web.load_balancer(Family::V4)));

    b.sh("iptables -I OUTPUT -p tcp --dport 6443 -j REJECT");
    b.spawn(&proxy);
    a.sh(&format!("iptables -I INPUT -p udp --sport {PORT} --dport {PORT}"));
    // After five keepalives without an answer, the node would count as down.
    wait_until("the programs to answer seven keepalives", || {
        assert_unchanged(&mut held, "without the API server");
        thread::sleep(SILENCE / 5);
        let rule = a.sh("iptables -xvnL INPUT 1");
        rule.split_whitespace().next().unwrap().parse::<u32>().unwrap() >= 7
    });
    wait_for_reason(&lab, a, &web, "waits for an agent on its node");
}

#[test]
fn a_node_of_one_family_lists_only_a_row_of_each_other_node() {
    const PADDING: usize = 200_000;
    let lab = Lab::builder().api_server().no_proxy().start();
    let [a, b] = lab.two_nodes();
    let object = |node: &Node| {
        let mut object = node.object();
        object["status"]["addresses"].as_array_mut().unwrap().truncate(1);
        object
    };
    // Random text stays large under gzip.
    let mut padded = object(b);
    let padding = String::from_iter(std::iter::repeat_with(fastrand::alphanumeric).take(PADDING));
    padded["metadata"]["annotations"] = json!({ "padding": padding });
    [&object(a), &padded].into_iter().for_each(|it| lab.apply_object(it));
    let server = b.pod("server");
    let web = lab.service("web").exposed().only(Family::V4).endpoints([server.endpoint()]);
    lab.apply(&web);

    a.sh("iptables -I INPUT -p tcp --sport 6443");
    lab.start_proxies(&with_dsr(Proxy::agent()));
    let (to, from) = (web.load_balancer(Family::V4), lab.outside().ip(Family::V4));
    let wait_for_source = |source| {
        wait_until(&format!("the backend to see {source}"), || {
            lab.outside().ask(Tcp, to).source.ip() == source
        });
    };
    wait_for_source(from);
    lab.delete_object(&padded);
    wait_for_source(a.ip(Family::V4));
    lab.apply_object(&padded);
    wait_for_source(from);
    let rule = a.sh("iptables -xvnL INPUT 1");
    let bytes: usize = rule.split_whitespace().nth(1).unwrap().parse().unwrap();
    assert!(bytes < PADDING / 2, "the API server has sent {bytes} bytes");
}

#[test]
fn a_deleted_node_keeps_its_backends_connections_and_loses_its_key() {
    let proxy = with_dsr(Proxy::agent()).flag("--iptables-sync-period=1s");
    let lab = Lab::builder().api_server().proxy(proxy.clone()).start();
    let [a, b] = lab.two_nodes();
    let pods = [a.pod("near"), b.pod("far")];
    let [near, far] =
        pods.each_ref().map(|it| lab.service(it.name()).exposed().endpoints([it.endpoint()]));
    lab.apply_all([&near, &far]);
    let delete = || {
        wait_for_direct_return(&lab, a, &far);
        lab.delete_object(&b.object());
        wait_for_reason(&lab, a, &far, "knows no Node");
    };
    let wait_for_peers =
        |count| wait_until(&format!("{count} peers"), || dump(a, "peers").len() == count);
    wait_for_peers(2);
    delete();
    wait_for_peers(0);

    lab.apply_object(&b.object());
    wait_for_direct_return(&lab, a, &far);
    let mut held = [Held::connected(lab.outside(), Tcp, far.load_balancer(Family::V4))];
    let mut inbound = eventually("the other node to encapsulate", || {
        let (to, socket) =
            (near.node_port(b.ip(Family::V4)), lab.outside().socket(Tcp, Family::V4));
        let mut connection = Connection::open(socket, to, SILENCE)?;
        ensure!(connection.ping()?.source.ip() == lab.outside().ip(Family::V4), "masqueraded");
        Ok(connection)
    });
    delete();
    assert_unchanged(&mut held, "without the Node");
    assert_eq!(Outcome::from(inbound.ping()), Outcome::Dropped);
    a.start(&proxy);
    wait_for_peers(1);
    assert_unchanged(&mut held, "after a restart");
}

/// The keys and values of one of the node's maps.
fn dump(node: &Node, map: &str) -> Vec<[Vec<u8>; 2]> {
    let bytes = |list: &Value| {
        let byte = |it: &Value| u8::from_str_radix(&it.as_str().unwrap()[2..], 16).unwrap();
        list.as_array().unwrap().iter().map(byte).collect()
    };
    let rows = pinned::<Vec<Value>>(node, "map dump", &format!("maps/{map}")).concat();
    rows.iter().map(|row| [bytes(&row["key"]), bytes(&row["value"])]).collect()
}

/// The row whose key has this address.
fn row_of(node: &Node, map: &str, ip: IpAddr) -> [Vec<u8>; 2] {
    let octets = match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    };
    dump(node, map).into_iter().find(|[key, _]| key.windows(16).any(|it| it == octets)).unwrap()
}

#[test]
fn keepalives_end_once_a_node_has_neither_backends_nor_flows() {
    let lab =
        Lab::builder().proxy(with_dsr(Proxy::agent()).flag("--iptables-sync-period=1s")).start();
    let [a, b] = lab.two_nodes();
    let (near, far) = (a.pod("near"), b.pod("far"));
    let web = lab.service("web").exposed().endpoints([far.endpoint()]);
    lab.apply(&web);
    wait_for_direct_return(&lab, a, &web);
    let is_down = |family| row_of(a, "peers", b.ip(family))[1][16] == 0;
    wait_until("both addresses to answer", || !Family::BOTH.into_iter().any(is_down));
    let mut held = [Held::connected(lab.outside(), Tcp, web.load_balancer(Family::V4))];

    let mut moved = web.clone();
    moved.endpoints = vec![near.endpoint()];
    lab.apply(&moved);
    wait_until("the address without a flow to be released", || is_down(Family::V6));
    assert!(!is_down(Family::V4));
    assert_unchanged(&mut held, "without its backend");
    lab.apply(&web);
    wait_until("it to answer again", || !is_down(Family::V6));
}

#[test]
fn only_a_backends_own_node_can_report_its_ejection() {
    let lab = Lab::builder().proxy(with_dsr(Proxy::agent())).start();
    let [a, b] = lab.two_nodes();
    let pods = [b.pod("forged"), a.pod("foreign"), b.pod("reported"), b.pod("spare")];
    let web = lab.service("web").exposed().only(Family::V4).ejects(true);
    let mut web = web.endpoints(pods.iter().map(|it| it.endpoint()));
    web.ports.retain(|port| port.protocol == Tcp);
    lab.apply(&web);
    lab.settle();

    let [_, peer] = row_of(a, "peers", b.ip(Family::V4));
    let socket = b.socket(Udp, Family::V4);
    for (pod, nonce) in pods.iter().zip([&[0; 8], &peer[..8], &peer[..8]]) {
        let [backend, _] = row_of(a, "homes", pod.ip(Family::V4));
        let report = [&[0; 8][..], &[0, 5, 0, 0], nonce, &backend, &[0; 8]].concat();
        socket.send_to(&report, &a.ips().at(Family::V4, PORT).into()).unwrap();
    }
    let ejection = format!("backend {}:", pods[2].ip(Family::V4));
    wait_until("the ejection", || a.log().contains(&ejection));
    assert_eq!(a.log().matches("is ejected").count(), 1, "{}", a.log());
}

/// Replies to a keepalive as the agent at its destination would.
fn reply(socket: &UdpSocket) -> nix::Result<()> {
    let (mut bytes, mut space) = ([0; 20], nix::cmsg_space!(libc::in_pktinfo));
    let (fd, mut buffers) = (socket.as_raw_fd(), [IoSliceMut::new(&mut bytes)]);
    let message = recvmsg::<SockaddrIn>(fd, &mut buffers, Some(&mut space), MsgFlags::empty())?;
    let Some(ControlMessageOwned::Ipv4PacketInfo(to)) = message.cmsgs()?.next() else {
        panic!("a keepalive has no destination")
    };
    let (asker, from) = (message.address, libc::in_pktinfo { ipi_spec_dst: to.ipi_addr, ..to });
    bytes[9] = 3;
    let source = [ControlMessage::Ipv4PacketInfo(&from)];
    sendmsg(fd, &[IoSlice::new(&bytes)], &source, MsgFlags::empty(), asker.as_ref()).map(drop)
}

#[test]
fn every_one_of_5000_nodes_gets_direct_return() {
    const NODES: u32 = 5000;
    let lab = Lab::builder().nodes(1).proxy(with_dsr(Proxy::agent())).start();
    let node = &lab.nodes()[0];
    // The router stands in for all other nodes, with a socket buffer of the usual size.
    lab.router().configure("route add local 198.19.224.0/19 dev lo");
    let socket = lab.router().socket(Udp, Family::V4);
    socket.bind(&SocketAddr::from(([0; 4], PORT)).into()).unwrap();
    let socket = UdpSocket::from(socket);
    socket.set_read_timeout(Some(SILENCE / 5)).unwrap();
    setsockopt(&socket, sockopt::Ipv4PacketInfo, &true).unwrap();

    let nth = |first: [u8; 4], n| IpAddr::from(Ipv4Addr::from(u32::from_be_bytes(first) + n));
    let object = |n| {
        let address = json!({ "type": "InternalIP", "address": nth([198, 19, 224, 1], n) });
        json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": { "name": format!("other-{n}") },
            "status": { "addresses": [address] },
        })
    };
    let endpoint = |n| {
        let ips = Dual { v4: nth([198, 19, 192, 1], n), v6: Ipv6Addr::UNSPECIFIED.into() };
        Endpoint::new(ips).on(&format!("other-{n}"))
    };
    let mut web = lab.service("web").exposed().only(Family::V4).endpoints((0..NODES).map(endpoint));
    web.ports.retain(|port| port.protocol == Tcp);

    let (is_done, began) = (AtomicBool::new(false), Instant::now());
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) && began.elapsed() < 2 * PATIENCE {
                _ = reply(&socket);
            }
        });
        write_manifests(node, (0..NODES).map(object).chain(web.objects()).collect());
        wait_until("every node to have answered", || {
            node.log().matches("takes encapsulated packets").count() == NODES as usize
        });
        is_done.store(true, Ordering::Relaxed);
    });
}
