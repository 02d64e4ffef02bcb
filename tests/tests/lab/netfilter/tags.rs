//! The tag in a packet's priority comes only from our programs, and ends in netfilter.

use std::{
    collections::BTreeSet,
    os::fd::{AsFd, AsRawFd},
    sync::atomic::{AtomicU32, Ordering},
};

use aya::maps::{HashMap, Map, MapData};
use ipnet::IpNet;
use tests::{
    Connection, ECHO_PORT, Family, Host, Lab, Outcome, PATIENCE,
    Protocol::Udp,
    SILENCE, Shape,
    bpf::{Instruction, Kind, Program, call, exit_with, op, set},
    concurrently,
};

use super::{
    dials::{assert_refused, assert_served, begin, ping, protocols_and_families},
    rules::{Rules, chain, in_both},
    scene::Scene,
};
use crate::neighbours::cluster_ips;

#[test]
fn tags_are_neither_forged_nor_seen_with_routed_pods() {
    Scene::open(Lab::builder()).run(cases![
        neither_a_pod_nor_the_wire_can_forge_a_tag,
        no_tag_reaches_a_filter_or_a_queueing_discipline,
        the_device_sees_the_priority_of_the_nodes_socket,
        the_mark_is_cleared_when_another_snat_wins,
    ]);
}

#[test]
fn tags_are_neither_forged_nor_seen_on_a_bridge() {
    Scene::open(Lab::builder().shape(Shape::Bridge)).run(cases![
        neither_a_pod_nor_the_wire_can_forge_a_tag,
        no_tag_reaches_a_filter_or_a_queueing_discipline,
        // Last, because the bridge stays unfiltered.
        no_tag_crosses_a_bridge_without_netfilter,
    ]);
}

/// Offsets in `struct __sk_buff`.
const MARK: i16 = 8;
const PRIORITY: i16 = 32;
const TC_INDEX: i16 = 44;
/// `TC_ACT_UNSPEC`: the next filter decides.
const GO_ON: i32 = -1;
/// The kernel's own priorities end here.
const HIGHEST_PRIORITY: u32 = 15;

fn load(field: i16) -> Instruction {
    op(0x61, 2, 1, field, 0)
}

fn store(base: u8, offset: i16) -> Instruction {
    op(0x63, base, 2, offset, 0)
}

fn new_pin() -> String {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    format!("/sys/fs/bpf/neighbour-{}", COUNT.fetch_add(1, Ordering::Relaxed))
}

/// Adds a filter behind the agent's, at `ingress`, at `egress`, or in a queueing discipline: `root`.
fn attach(host: &Host, device: &str, place: &str, code: &[Instruction]) {
    let pin = new_pin();
    Program::load(Kind::Tc, &[code, &exit_with(GO_ON)].concat()).pin(host, &pin);
    let (qdisc, parent) =
        if place == "root" { ("root handle 1: htb", "parent 1:") } else { ("clsact", place) };
    host.sh(&format!(
        "tc qdisc show dev {device} | grep -q {} || tc qdisc add dev {device} {qdisc}
         tc filter add dev {device} {parent} prio 60000 bpf direct-action object-pinned {pin}",
        qdisc.rsplit(' ').next().unwrap()
    ));
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Metadata {
    priority: u32,
    mark: u32,
    tc_index: u32,
}

/// A filter that records the metadata of every packet.
struct Recorder {
    place: String,
    seen: HashMap<MapData, [u32; 3], u32>,
}

impl Recorder {
    fn attach(node: &Host, device: &str, place: &str) -> Self {
        const UPDATE: i32 = 2;
        let pin = new_pin();
        node.sh(&format!(
            "bpftool map create {pin} type hash key 12 value 4 entries 1024 name seen"
        ));
        let map = MapData::from_pin(node.path(&pin)).unwrap();
        let fields = [(PRIORITY, -12), (MARK, -8), (TC_INDEX, -4)];
        let mut code = fields.map(|(field, slot)| [load(field), store(10, slot)]).concat();
        code.extend([op(0x18, 1, 1, 0, map.fd().as_fd().as_raw_fd()), op(0, 0, 0, 0, 0)]);
        // The key, and the value too, are at the start of those three slots.
        code.extend([op(0xbf, 2, 10, 0, 0), op(0x07, 2, 0, 0, -12), op(0xbf, 3, 2, 0, 0)]);
        code.extend([set(4, 0), call(UPDATE)]);
        attach(node, device, place, &code);
        Self { place: format!("{device} {place}"), seen: Map::HashMap(map).try_into().unwrap() }
    }

    /// At a device's last egress filter, and in its queueing discipline.
    fn on_the_way_out(node: &Host, device: &str) -> [Self; 2] {
        ["egress", "root"].map(|place| Self::attach(node, device, place))
    }

    #[track_caller]
    fn seen(&self) -> BTreeSet<Metadata> {
        let metadata = |[priority, mark, tc_index]: [u32; 3]| Metadata { priority, mark, tc_index };
        let seen: BTreeSet<_> = self.seen.keys().map(|key| metadata(key.unwrap())).collect();
        assert!(!seen.is_empty(), "no packet passed {}", self.place);
        seen
    }

    #[track_caller]
    fn assert_no_tag(&self) {
        let seen = self.seen();
        let is_plain = seen.iter().all(|packet| packet.priority <= HIGHEST_PRIORITY);
        assert!(is_plain, "at {}: {seen:x?}", self.place);
    }
}

/// From now on a socket's mark becomes the `tc_index` of its packets, which survives a veth.
fn copy_mark_to_tc_index(host: &Host) {
    attach(host, "eth0", "egress", &[load(MARK), store(1, TC_INDEX)]);
}

pub fn a_pod_that_sets_tc_index_keeps_its_services(scene: &Scene) {
    copy_mark_to_tc_index(scene.pod());
    let indexes = (0..16).map(|bit| 1 << bit).chain([0xffff]);
    let dials = indexes.flat_map(|it| protocols_and_families().map(move |dial| (it, dial)));
    let lost = concurrently(usize::MAX, dials, |(index, (protocol, family))| {
        let socket = scene.pod().socket(protocol, family);
        socket.set_mark(index).unwrap();
        match ping(socket, scene.remote().cluster_ip(family), PATIENCE) {
            Outcome::Answered(answer) if answer.backend == "remote" => String::new(),
            other => format!("{family} {protocol} with {index:#x}: {other:?}\n"),
        }
    });
    assert!(lost.concat().is_empty(), "{}", lost.concat());
}

/// Clients send with the very metadata that an admitted client's packets get, and with each verdict.
fn neither_a_pod_nor_the_wire_can_forge_a_tag(scene: &Scene) {
    const VERDICT_SHIFT: u32 = 26;
    let (admitted, backend) = (&scene.shop.local, &scene.shop.remote);
    let service = scene.lab.service("restricted").exposed().endpoints([backend.endpoint()]);
    let service = scene.add(service.source_ranges(admitted.ips().both().map(IpNet::from)));
    let recorder = Recorder::attach(scene.node(), admitted.device(), "ingress");
    for (protocol, family) in protocols_and_families() {
        admitted.ask(protocol, service.load_balancer(family));
    }
    let tags = recorder.seen().into_iter().filter(|packet| packet.priority > HIGHEST_PRIORITY);
    let with_each_verdict = |tag: Metadata| {
        (0..4).map(move |it| Metadata { priority: tag.priority ^ (it << VERDICT_SHIFT), ..tag })
    };
    let tags: Vec<_> = tags.flat_map(with_each_verdict).collect();
    assert!(!tags.is_empty(), "no packet was tagged");

    let clients = [scene.pod(), scene.outside()];
    clients.into_iter().for_each(copy_mark_to_tc_index);
    let forgeries = tags.iter().flat_map(|tag| clients.map(|client| (tag, client)));
    let dials = forgeries.flat_map(|it| protocols_and_families().map(move |dial| (it, dial)));
    concurrently(usize::MAX, dials, |((tag, client), (protocol, family))| {
        let dial = |to, timeout| {
            let socket = client.socket(protocol, family);
            socket.set_priority(tag.priority).unwrap();
            socket.set_mark(tag.tc_index).unwrap();
            ping(socket, to, timeout)
        };
        let context = format!("{family} {protocol} from {} with {tag:x?}", client.name());
        assert_eq!(dial(service.load_balancer(family), SILENCE), Outcome::Dropped, "{context}");
        for to in [admitted.ips().at(family, ECHO_PORT), scene.local().load_balancer(family)] {
            let Outcome::Answered(answer) = dial(to, PATIENCE) else { panic!("{context} to {to}") };
            assert_eq!(answer.backend, "local", "{context} to {to}");
        }
    });
}

fn no_tag_reaches_a_filter_or_a_queueing_discipline(scene: &Scene) {
    let empty = scene.add(scene.lab.service("empty").with_node_port());
    let mut devices = vec!["eth0", "lo", scene.shop.client.device(), scene.shop.local.device()];
    devices.extend(scene.lab.shape().is_bridged().then_some("cni0"));
    let recorders: Vec<_> =
        devices.iter().flat_map(|device| Recorder::on_the_way_out(scene.node(), device)).collect();
    let targets = [scene.cluster_ips(), scene.node_ports()].concat();
    assert_served(&scene.clients(), &targets);
    assert_refused(&scene.clients(), &[cluster_ips(&empty), scene.node_ports_of(&empty)].concat());
    // Packets that conntrack leaves alone meet no nat chain.
    let untracked = "udp dport 80 counter name seen notrack";
    let hooks = ["prerouting", "output"];
    let chains = hooks.map(|hook| chain(&format!("filter hook {hook} priority raw"), untracked));
    let rules = Rules::load(scene.node(), &chains);
    for (to, _) in cluster_ips(scene.remote()) {
        scene.clients().into_iter().for_each(|client| drop(begin(client, Udp, to)));
    }
    rules.wait_until_seen(6);
    recorders.iter().for_each(Recorder::assert_no_tag);
}

/// A pod sends a frontend's packets to another pod's link address, so the node only switches them.
fn no_tag_crosses_a_bridge_without_netfilter(scene: &Scene) {
    let (node, next_hop) = (scene.node(), &scene.shop.local);
    node.sysctls(&[
        ("bridge/bridge-nf-call-iptables", "0"),
        ("bridge/bridge-nf-call-ip6tables", "0"),
    ]);
    let recorders = Recorder::on_the_way_out(node, next_hop.device());
    let count =
        chain("filter hook prerouting priority raw", "udp dport { 80, 8080 } counter name seen");
    let arrivals = Rules::load(next_hop, &[count]);
    for family in Family::BOTH {
        let to = scene.local().cluster_ip(family);
        scene.pod().configure(&format!("route add {} via {}", to.ip(), next_hop.ip(family)));
        begin(scene.pod(), Udp, to);
    }
    arrivals.wait_until_seen(2);
    recorders.iter().for_each(Recorder::assert_no_tag);
}

/// Each socket has a mark of its own, by which the recorders tell its packets.
fn the_device_sees_the_priority_of_the_nodes_socket(scene: &Scene) {
    const MARKED: u32 = 0x10;
    let node = scene.node();
    let recorders = Recorder::on_the_way_out(node, "eth0");
    for (priority, (protocol, family)) in
        (0..=6).flat_map(|it| protocols_and_families().map(move |d| (it, d)))
    {
        let socket = node.socket(protocol, family);
        socket.set_priority(priority).unwrap();
        socket.set_mark(MARKED | priority).unwrap();
        let to = scene.remote().cluster_ip(family);
        let mut connection = Connection::open(socket, to, PATIENCE).unwrap();
        (0..2).for_each(|_| drop(connection.ping().unwrap()));
    }
    // A priority that is set after connecting takes the place of the tag.
    for (protocol, family) in protocols_and_families() {
        let mut connection = node.connect(protocol, scene.remote().cluster_ip(family)).unwrap();
        connection.socket().set_priority(3).unwrap();
        connection.socket().set_mark(MARKED | 3).unwrap();
        assert_eq!(connection.ping().unwrap().backend, "remote");
    }
    for recorder in recorders {
        let marked = recorder.seen().into_iter().filter(|packet| packet.mark & MARKED != 0);
        let pairs = BTreeSet::from_iter(marked.map(|it| (it.mark & 7, it.priority)));
        assert_eq!(pairs, (0..=6).map(|it| (it, it)).collect(), "at {}", recorder.place);
    }
}

/// A tunnel's outer packet inherits the mark, and would be masqueraded for it.
fn the_mark_is_cleared_when_another_snat_wins(scene: &Scene) {
    let node = scene.node();
    let recorder = Recorder::attach(node, "eth0", "egress");
    let rules = in_both(|ip, family| {
        format!("meta mark & 0x4000 != 0 counter name seen snat {ip} to {}", node.ip(family))
    });
    let rules = Rules::load(node, &[chain("nat hook postrouting priority 90", &rules)]);
    assert_served(&scene.clients(), &scene.node_ports_of(scene.remote()));
    assert!(rules.seen() > 0, "no packet had the mark");
    let seen = recorder.seen();
    assert!(seen.iter().all(|packet| packet.mark & 0x4000 == 0), "{seen:x?}");
}
