//! The one lab that all tests take turns on, and the way into its nodes' programs.

use std::{
    fs::{self, File},
    net::{IpAddr, SocketAddr},
    ops::Deref,
    os::fd::AsFd,
    sync::{
        LazyLock, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU16, Ordering},
    },
};

use aya::programs::{ProgramFd, ProgramInfo};
use nix::sched::{CloneFlags, setns};
use tests::{
    Dual, ECHO_PORT, Endpoint, Family, Lab, Node, Protocol, Proxy, Service,
    addresses::{LAN, POD_RANGE, SECOND_LAN},
    eventually,
};

use crate::{
    test_run::{self, Context, Verdict},
    wire::{self, Packet},
};

pub const PROGRAMS: &str = "/sys/fs/bpf/kube-ebpf-proxy/programs";
pub const PROTOCOLS: [Protocol; 3] = [Protocol::Tcp, Protocol::Udp, Protocol::Sctp];
/// How many source ports the tuned node has.
pub const FEW_PORTS: u16 = 3;
pub const ETHERNET: usize = 14;

/// Never dropped: a lab's hosts end with the process.
pub static LAB: LazyLock<Lab> = LazyLock::new(start);

pub static SERVICES: LazyLock<Services> = LazyLock::new(|| {
    let service = |name, number, backends| {
        let endpoints = (0..backends).map(|place| Endpoint::new(backend_ips(place)));
        Service::new(name, number, &PROTOCOLS).exposed().endpoints(endpoints)
    };
    let algorithm = "kube-ebpf-proxy.io/algorithm";
    let on_plain_node = |place| Endpoint::new(backend_ips(place)).on("node-a");
    Services {
        web: service("web", 10, 1),
        twin: service("twin", 11, 1),
        empty: service("empty", 12, 0),
        pods_only: service("pods-only", 13, 1).source_ranges(POD_RANGE.both()),
        alternating: service("alternating", 14, 2).annotation(algorithm, "round-robin"),
        hashed: service("hashed", 15, 8).annotation(algorithm, "maglev"),
        scarce: service("scarce", 16, 1).target_port(9090),
        waiting: service("waiting", 17, 1).target_port(9091),
        passing: service("passing", 18, 1).target_port(9092),
        direct: (service("direct", 19, 0).endpoints([Endpoint::new(backend_ips(0)).on("node-a")]))
            .target_port(9093)
            .direct_return(),
        spread: (service("spread", 20, 0).endpoints((0..8).map(on_plain_node)))
            .annotation(algorithm, "maglev")
            .direct_return(),
    }
});

pub struct Services {
    pub web: Service,
    /// With the same backend as `web`.
    pub twin: Service,
    pub empty: Service,
    pub pods_only: Service,
    /// Two backends in turn, so that every new choice shows.
    pub alternating: Service,
    pub hashed: Service,
    /// With a backend of its own, whose source ports can be used up.
    pub scarce: Service,
    /// With a backend of its own, for ports in the backend's TIME-WAIT.
    pub waiting: Service,
    /// With a backend of its own, for flows through XDP.
    pub passing: Service,
    /// Uses direct return: the tuned node encapsulates its packets for the plain node.
    pub direct: Service,
    /// As `direct`, with several backends under Maglev.
    pub spread: Service,
}

fn start() -> Lab {
    let lab = Lab::builder().bare().no_proxy().start();
    let Services { web, twin, empty, pods_only, alternating, hashed, scarce, waiting, .. } =
        &*SERVICES;
    lab.apply_all([web, twin, empty, pods_only, alternating, hashed, scarce, waiting]);
    lab.apply_all([&SERVICES.passing, &SERVICES.direct, &SERVICES.spread]);
    let plain = Proxy::agent().flag(format!("--nodeport-addresses={LAN},127.0.0.0/8"));
    let tuned = (plain.clone().flag("--fast-path").flag("--bpf-log").flag("--xdp-devices=eth0"))
        .flag(format!("--snat-port-range=10000-{}", 9999 + FEW_PORTS));
    for (node, proxy) in lab.nodes().iter().zip([plain, tuned]) {
        let Dual { v4, v6 } = tunnel_ips();
        // Either kind has no Ethernet header, and few kernels lack both.
        node.sh(&format!(
            "ip tuntap add tunnel mode tun || ip link add tunnel type wireguard
             ip link set tunnel up
             ip address add {v4} dev tunnel
             ip address add {v6} dev tunnel nodad"
        ));
        // The agents start one by one, since under emulation the verifier takes much of the start
        // timeout.
        node.start(&proxy);
    }
    lab
}

/// The nodes' addresses on the device `tunnel`. They serve no node ports.
pub fn tunnel_ips() -> Dual<IpAddr> {
    SECOND_LAN.nth(1)
}

/// The backends are on a node that does not exist, so they lie behind the default route.
pub fn backend_ips(place: u32) -> Dual<IpAddr> {
    POD_RANGE.nth(0xf000 + place)
}

/// The backend of `web`.
pub fn backend(family: Family) -> SocketAddr {
    backend_ips(0).at(family, ECHO_PORT)
}

/// A client in the pod range, with a port that no other has had.
pub fn pod(family: Family) -> SocketAddr {
    POD_RANGE.nth(0xe000).at(family, fresh_port())
}

pub fn outsider(family: Family) -> SocketAddr {
    LAN.nth(100).at(family, fresh_port())
}

pub fn fresh_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(40000);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

pub fn families_and_protocols() -> impl Iterator<Item = (Family, Protocol)> {
    Family::BOTH.into_iter().flat_map(|family| PROTOCOLS.map(|protocol| (family, protocol)))
}

/// Where a packet meets a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    Arriving,
    /// At egress, having arrived before.
    Forwarded,
    /// At egress, from the node itself.
    Sent,
}

/// One device of a node.
pub struct Port {
    pub node: &'static Node,
    netns: File,
    ingress: ProgramFd,
    egress: ProgramFd,
    index: u32,
    /// Empty on a device without Ethernet headers.
    mac: Vec<u8>,
    flags: u32,
    /// Makes each packet a GSO packet, with segments of this size.
    pub segment_size: u32,
}

/// Holds the lab for one test, so that the counters are its own. It derefs to `plain`.
pub struct Rig {
    /// `eth0` of a node with the default options.
    plain: Port,
    /// `eth0` of a node with `--fast-path`, `--bpf-log`, XDP and [`FEW_PORTS`].
    pub tuned: Port,
    _turn: MutexGuard<'static, ()>,
}

impl Rig {
    pub fn take() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let [plain, tuned] = LAB.two_nodes().map(|node| Port::new(node, "eth0", ""));
        Self { plain, tuned, _turn }
    }

    pub fn with_flags(mut self, flags: u32) -> Self {
        (self.plain.flags, self.tuned.flags) = (flags, flags);
        self
    }

    /// The device without Ethernet headers.
    pub fn tunnel(&self) -> Port {
        Port::new(self.node, "tunnel", "_ip")
    }
}

impl Deref for Rig {
    type Target = Port;

    fn deref(&self) -> &Port {
        &self.plain
    }
}

impl Port {
    fn new(node: &'static Node, device: &str, suffix: &str) -> Self {
        let program = |hook| {
            let path = node.path(&format!("{PROGRAMS}/kep_{hook}{suffix}"));
            eventually("a program to be pinned", || ProgramInfo::from_pin(&path)?.fd())
        };
        let read = |file| {
            fs::read_to_string(node.path(&format!("/sys/class/net/{device}/{file}"))).unwrap()
        };
        let octet = |text| u8::from_str_radix(text, 16).unwrap();
        Self {
            node,
            netns: File::open(format!("/proc/{}/ns/net", node.pid())).unwrap(),
            ingress: program("ingress"),
            egress: program("egress"),
            index: read("ifindex").trim().parse().unwrap(),
            mac: read("address").trim().split_terminator(':').map(octet).collect(),
            flags: 0,
            segment_size: 0,
        }
    }

    pub fn node_port(&self, service: &Service, family: Family) -> SocketAddr {
        service.node_port(self.node.ip(family))
    }

    /// A frame from a neighbour to this device.
    pub fn frame(&self, ether_type: u16, content: &[u8]) -> Vec<u8> {
        [&self.mac[..], &[2, 0, 0, 0, 0, 9], &ether_type.to_be_bytes(), content].concat()
    }

    pub fn frame_ip(&self, packet: &[u8]) -> Vec<u8> {
        self.frame(if wire::is_v6(packet) { 0x86dd } else { 0x0800 }, packet)
    }

    /// Runs a TC program on a frame, and leaves the thread in the node's network namespace.
    #[track_caller]
    pub fn run_frame(&self, hook: Hook, frame: &[u8]) -> (Verdict, Vec<u8>) {
        setns(&self.netns, CloneFlags::CLONE_NEWNET).expect("entering the node");
        let program = if hook == Hook::Arriving { &self.ingress } else { &self.egress };
        let ingress_ifindex = if hook == Hook::Sent { 0 } else { self.index };
        let context = Context {
            ifindex: self.index,
            ingress_ifindex,
            gso_size: self.segment_size,
            ..Context::default()
        };
        test_run::run(program.as_fd(), &context, self.flags, frame)
            .unwrap_or_else(|error| panic!("{error}, for the frame {hook:?} {frame:02x?}"))
    }

    /// As [`Self::run_frame`], for the XDP program.
    #[track_caller]
    pub fn run_in_driver(&self, frame: &[u8]) -> (Verdict, Vec<u8>) {
        setns(&self.netns, CloneFlags::CLONE_NEWNET).expect("entering the node");
        let program = ProgramInfo::from_pin(self.node.path(&format!("{PROGRAMS}/kep_xdp")));
        test_run::run_xdp(program.and_then(|it| it.fd()).unwrap().as_fd(), self.index, frame)
            .unwrap_or_else(|error| panic!("{error}, for the frame {frame:02x?}"))
    }

    /// Takes and returns an IP packet.
    #[track_caller]
    pub fn run(&self, hook: Hook, packet: &[u8]) -> (Verdict, Vec<u8>) {
        if self.mac.is_empty() {
            return self.run_frame(hook, packet);
        }
        let (verdict, mut frame) = self.run_frame(hook, &self.frame_ip(packet));
        (verdict, frame.split_off(ETHERNET))
    }

    #[track_caller]
    pub fn expect(&self, expected: Verdict, hook: Hook, packet: &[u8]) -> Vec<u8> {
        let (verdict, output) = self.run(hook, packet);
        assert_eq!(verdict, expected, "{hook:?} {packet:02x?}");
        output
    }

    /// Takes a packet in and out again, as the stack would forward it.
    #[track_caller]
    pub fn forward_bytes(&self, packet: &[u8]) -> Vec<u8> {
        let routed = self.expect(Verdict::Pass, Hook::Arriving, packet);
        self.expect(Verdict::Pass, Hook::Forwarded, &routed)
    }

    /// Checks that only addresses and ports change, and that all checksums follow.
    #[track_caller]
    pub fn forward(&self, packet: &Packet) -> Packet {
        let (verdict, mut bytes) = self.run(Hook::Arriving, &packet.bytes());
        let is_fast = self.node.name() == LAB.nodes()[1].name();
        assert_eq!(verdict, if is_fast { Verdict::Redirect } else { Verdict::Pass }, "{packet:?}");
        // Where the fast path skips the egress hook, it has changed the source in its stead.
        if !is_fast || wire::addresses(&bytes).0 == packet.src.ip() {
            bytes = self.expect(Verdict::Pass, Hook::Forwarded, &bytes);
        }
        let hop_limit = packet.hop_limit - u8::from(is_fast);
        packet.between(Packet { hop_limit, ..packet.clone() }.recognise(&bytes).ends())
    }

    /// Forwards a request and its answer, and returns the request as the backend sees it.
    #[track_caller]
    pub fn exchange(&self, request: &Packet) -> Packet {
        let served = self.forward(request);
        assert_eq!(self.forward(&served.answer()), request.answer());
        served
    }

    #[track_caller]
    pub fn assert_untouched(&self, packet: &[u8]) {
        for hook in [Hook::Arriving, Hook::Forwarded] {
            assert_eq!(self.expect(Verdict::Pass, hook, packet), packet, "{hook:?}");
        }
    }

    /// Checks by how much `work` raises the counters whose lines in the metrics have these words.
    #[track_caller]
    pub fn counting<T>(&self, rises: &[(&str, u64)], work: impl FnOnce() -> T) -> T {
        let before = self.node.metrics().unwrap();
        let result = work();
        let after = self.node.metrics().unwrap();
        for &(name, rise) in rises {
            let value = |metrics: &str| -> u64 {
                let line = metrics.lines().find(|it| !it.starts_with('#') && it.contains(name));
                line.expect(name).rsplit(' ').next().unwrap().parse().unwrap()
            };
            assert_eq!(value(&after) - value(&before), rise, "the rise of {name}");
        }
        result
    }
}
