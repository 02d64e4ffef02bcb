//! Which sockets the socket path translates, and that they cannot tell.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr, TcpListener, UdpSocket},
    os::fd::AsRawFd,
};

use nix::{
    ifaddrs::getifaddrs,
    sys::socket::{MsgFlags, sendto},
};
use socket2::{Domain, SockRef, Socket, Type};
use tests::{
    Answer, Connection, ECHO_PORT, Family, Host, Lab, Outcome, PATIENCE,
    Protocol::{Tcp, Udp},
    Proxy, SILENCE,
    faults::inspect::PIN_DIR,
    wait_until,
};

use crate::commands::items;

/// Whether the kernel connected the socket to something other than `to`, which it must still name.
pub fn is_translated_at_connect(client: &Host, to: SocketAddr) -> bool {
    let connection = client.connect(Tcp, to).unwrap();
    assert_eq!(connection.socket().peer_addr().unwrap().as_socket(), Some(to));
    let port = connection.socket().local_addr().unwrap().as_socket().unwrap().port();
    let listed = client.sh(&format!("ss -Htn state established sport = :{port}"));
    assert_ne!(listed, "");
    listed.contains(&format!(":{ECHO_PORT}"))
}

#[test]
fn socket_lb_chooses_who_is_translated_at_connect() {
    let lab = Lab::builder().nodes(1).no_proxy().start();
    let node = &lab.nodes()[0];
    let (client, server) = (node.pod("client"), node.pod("server"));
    let web = lab.service("web").endpoints([server.endpoint()]);
    // A kernel client of NFS would go on dialling the backend that a connect hook gave it.
    let mut nfs = lab.service("nfs").endpoints([server.endpoint()]);
    nfs.ports.iter_mut().for_each(|port| port.port = 2049);
    lab.apply_all([&web, &nfs]);

    let mut earlier = Vec::new();
    for (mode, expected) in [
        ("auto", [true, false]),
        ("all", [true, true]),
        ("host", [false, true]),
        ("off", [false, false]),
    ] {
        node.start(&Proxy::agent().flag(format!("--socket-lb={mode}")));
        for family in Family::BOTH {
            let clients: [&Host; 2] = [&client, node];
            let to = web.cluster_ip(family);
            assert_eq!(clients.map(|host| is_translated_at_connect(host, to)), expected, "{mode}");
            assert!(!is_translated_at_connect(node, nfs.cluster_ip(family)));
            earlier.push((client.connect(Tcp, to).unwrap(), to));
        }
    }
    for (connection, to) in earlier {
        assert_eq!(connection.socket().peer_addr().unwrap().as_socket(), Some(to));
    }
}

fn slot_of(socket: &Socket) -> String {
    let [low, high, ..] = (socket.cookie().unwrap() % 8192).to_le_bytes();
    format!("pinned {PIN_DIR}/internal/slot_owners key {low} {high} 0 0")
}

/// Gives the socket's slot to the socket with cookie 1.
pub fn take_slot(node: &Host, socket: &Socket) {
    node.sh(&format!("bpftool map update {} value 1 0 0 0 0 0 0 0", slot_of(socket)));
}

#[test]
fn a_socket_is_listed_and_named_with_or_without_its_slot() {
    let lab = Lab::builder().nodes(1).proxy(Proxy::agent().flag("--count-handshakes=off")).start();
    let node = &lab.nodes()[0];
    let (client, server) = (node.pod("client"), node.pod("server"));
    let web = lab.service("web").endpoints([server.endpoint()]);
    lab.apply(&web);
    lab.settle();
    let listed = || items(node, "flows").iter().filter(|flow| flow["path"] == "socket").count();

    for (family, is_taken) in Family::BOTH.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let (socket, to) = (client.socket(Tcp, family), web.cluster_ip(family));
        let lookup = format!("bpftool -j map lookup {}", slot_of(&socket));
        let owner = || {
            let entry = node.sh(&lookup);
            let entry: serde_json::Value = serde_json::from_str(&entry).unwrap();
            entry["formatted"]["value"]["cookie"].as_u64().unwrap()
        };
        if is_taken {
            take_slot(node, &socket);
        }

        socket.connect(&to.into()).unwrap();
        assert_eq!(socket.peer_addr().unwrap().as_socket(), Some(to));
        let expected = if is_taken { 1 } else { socket.cookie().unwrap() };
        assert_eq!((owner(), listed()), (expected, 1));
        drop(socket);
        wait_until("the socket to leave the list", || listed() == 0);
        assert_eq!(owner(), u64::from(is_taken));
    }
}

struct Unconnected(UdpSocket);

impl Unconnected {
    fn new(host: &Host, family: Family) -> Self {
        let socket = UdpSocket::from(host.socket(Udp, family));
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        Self(socket)
    }

    /// Returns the backend that answered, after checking that the answer came from `to`.
    #[track_caller]
    fn ask(&self, to: SocketAddr) -> String {
        self.0.send_to(b"ping", to).unwrap();
        self.answer_from(to)
    }

    #[track_caller]
    fn answer_from(&self, to: SocketAddr) -> String {
        let mut reply = [0; 512];
        let (length, from) = self.0.recv_from(&mut reply).unwrap();
        assert_eq!(from, to);
        Answer::parse(&reply[..length]).unwrap().0.backend
    }
}

#[test]
fn an_unconnected_socket_keeps_one_backend_and_hears_each_sender_by_the_name_it_used() {
    let lab = Lab::builder().nodes(1).proxy(Proxy::agent().flag("--socket-lb=all")).start();
    let node = &lab.nodes()[0];
    let client = node.pod("client");
    let pods = ["p0", "p1", "p2", "p3", "p4", "p5"].map(|name| node.pod(name));
    let single = pods.each_ref().map(|pod| lab.service(pod.name()).endpoints([pod.endpoint()]));
    let alias = lab.service("alias").endpoints([pods[0].endpoint()]);
    let spread = lab.service("spread").endpoints(pods.iter().map(|pod| pod.endpoint()));
    lab.apply_all(single.iter().chain([&alias, &spread]));
    lab.settle();

    for family in Family::BOTH {
        let socket = Unconnected::new(&client, family);
        let chosen: BTreeSet<_> = (0..20).map(|_| socket.ask(spread.cluster_ip(family))).collect();
        assert_eq!(chosen.len(), 1, "{chosen:?}");

        let first = (single[0].cluster_ip(family), "p0");
        let same_backend = vec![first, (alias.cluster_ip(family), "p0")];
        let backend_itself = vec![first, (pods[0].ips().at(family, ECHO_PORT), "p0")];
        let many = single.iter().map(|service| (service.cluster_ip(family), &*service.name));
        for destinations in [same_backend, backend_itself, many.collect()] {
            let socket = Unconnected::new(&client, family);
            for &(to, backend) in destinations.iter().cycle().take(3 * destinations.len()) {
                assert_eq!(socket.ask(to), backend);
            }
        }
    }

    let sockets = Family::BOTH.map(|f| (Unconnected::new(&client, f), alias.cluster_ip(f)));
    for pod in &pods[..2] {
        lab.apply(&alias.clone().endpoints([pod.endpoint()]));
        lab.settle();
        sockets.iter().for_each(|(socket, to)| assert_eq!(socket.ask(*to), pod.name()));
    }
}

#[test]
fn a_connect_older_than_its_service_completes() {
    let lab = Lab::builder().nodes(1).start();
    let node = &lab.nodes()[0];
    let (client, server) = (node.pod("client"), node.pod("server"));
    let web = lab.service("web").endpoints([server.endpoint()]);
    let mut waiting = Vec::new();
    for (host, family) in
        [&*client, node].into_iter().flat_map(|host| Family::BOTH.map(|f| (host, f)))
    {
        let socket = host.socket(Tcp, family);
        socket.set_nonblocking(true).unwrap();
        let started = socket.connect(&web.cluster_ip(family).into());
        assert_eq!(started.unwrap_err().raw_os_error(), Some(libc::EINPROGRESS));
        waiting.push(socket);
    }
    lab.apply(&web);
    wait_until("the retransmitted SYNs to be answered", || {
        waiting.iter().all(|socket| socket.peer_addr().is_ok())
    });
}

#[test]
fn a_sidecar_sees_the_cluster_ip_while_its_neighbours_keep_the_socket_path() {
    const CAPTURE_PORT: u16 = 15001;
    const SIDECAR_MARK: u32 = 1337;
    let lab = Lab::builder().nodes(1).start();
    let node = &lab.nodes()[0];
    let [meshed, neighbour, server] = ["meshed", "neighbour", "server"].map(|name| node.pod(name));
    let web = lab.service("web").endpoints([server.endpoint()]);
    lab.apply(&web);
    lab.settle();

    for (family, tool, any) in
        [(Family::V4, "iptables", "0.0.0.0"), (Family::V6, "ip6tables", "::")]
    {
        meshed.sh(&format!(
            "{tool}-legacy -w -t nat -A OUTPUT -p tcp -m mark ! --mark {SIDECAR_MARK} \
             -j REDIRECT --to-ports {CAPTURE_PORT}"
        ));
        let sidecar = meshed.socket(Tcp, family);
        sidecar.set_reuse_address(true).unwrap();
        sidecar.bind(&SocketAddr::new(any.parse().unwrap(), CAPTURE_PORT).into()).unwrap();
        sidecar.listen(1).unwrap();

        let to = web.cluster_ip(family);
        let application = meshed.socket(Tcp, family);
        application.connect_timeout(&to.into(), PATIENCE).unwrap();
        let sidecar = TcpListener::from(sidecar);
        let (captured, _) = sidecar.accept().unwrap();
        let original = match family {
            Family::V4 => SockRef::from(&captured).original_dst_v4(),
            Family::V6 => SockRef::from(&captured).original_dst_v6(),
        };
        assert_eq!(original.unwrap().as_socket(), Some(to));

        let upstream = meshed.socket(Tcp, family);
        upstream.set_mark(SIDECAR_MARK).unwrap();
        let answer = Connection::open(upstream, to, PATIENCE).unwrap().ping().unwrap();
        assert_eq!(answer.backend, "server");
        assert!(is_translated_at_connect(&neighbour, to));
    }
}

/// As Kata, gVisor and KubeVirt send them: no socket hook runs.
#[test]
fn raw_frames_are_served() {
    let lab = Lab::builder().nodes(1).start();
    let node = &lab.nodes()[0];
    let (guest, server) = (node.pod("guest"), node.pod("server"));
    let services = [&server, &guest].map(|pod| lab.service(pod.name()).endpoints([pod.endpoint()]));
    lab.apply_all(&services);
    lab.settle();

    let link = |host: &Host, device: &str| {
        let mut all = host.in_netns(|| getifaddrs().unwrap().collect::<Vec<_>>()).into_iter();
        all.find_map(|it| {
            it.address?.as_link_addr().copied().filter(|_| it.interface_name == device)
        })
        .unwrap()
    };
    let (own, gateway) = (link(&guest, "eth0"), link(node, guest.device()));
    let raw = guest.raw_socket(Domain::PACKET, Type::RAW, 0.into()).unwrap();
    for (service, family) in services.iter().flat_map(|it| Family::BOTH.map(|f| (it, f))) {
        let (receiver, to) = (Unconnected::new(&guest, family), service.cluster_ip(family));
        receiver.0.set_read_timeout(Some(PATIENCE)).unwrap();
        SockRef::from(&receiver.0).bind(&guest.ips().at(family, 0).into()).unwrap();
        let from = receiver.0.local_addr().unwrap();
        let ethernet =
            etherparse::PacketBuilder::ethernet2(own.addr().unwrap(), gateway.addr().unwrap());
        let ip = match (from.ip(), to.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => ethernet.ipv4(from.octets(), to.octets(), 64),
            (IpAddr::V6(from), IpAddr::V6(to)) => ethernet.ipv6(from.octets(), to.octets(), 64),
            _ => unreachable!("both are of one family"),
        };
        let mut frame = Vec::new();
        ip.udp(from.port(), to.port()).write(&mut frame, b"ping").unwrap();
        sendto(raw.as_raw_fd(), &frame, &own, MsgFlags::empty()).unwrap();
        assert_eq!(receiver.answer_from(to), service.name);
    }
}

#[test]
fn the_whole_node_is_served_from_any_cgroup_and_no_other_node_is() {
    let lab = Lab::builder().no_proxy().start();
    let [a, b] = lab.two_nodes();
    let (client, server) = (a.pod("client"), a.pod("server"));
    let web = lab.service("web").endpoints([server.endpoint()]);
    lab.apply(&web);
    let to = web.cluster_ip(Family::V4);

    // Any other mount could be the machine's own root cgroup, which no test may attach to.
    assert_eq!(a.sh("awk '$3 == \"cgroup2\" { print $2 }' /proc/self/mounts"), "/sys/fs/cgroup\n");
    // What an agent sees in a container with a cgroup namespace of its own.
    a.start(&Proxy::agent().without("--cgroup-root"));
    assert!(a.log().contains("name it with --cgroup-root"), "{}", a.log());
    assert!(is_translated_at_connect(&client, to));
    assert_eq!(b.probe(Tcp, to, SILENCE), Outcome::Dropped);

    a.sh("mkdir /sys/fs/cgroup/container");
    a.start(&Proxy::agent().flag("--cgroup-root=/sys/fs/cgroup/container"));
    assert!(!is_translated_at_connect(&client, to) && !is_translated_at_connect(a, to));
}
