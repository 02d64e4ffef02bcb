//! Packets a second on one core, from outside to a remote backend.
//!
//! The router's end of a node's cable sends the frames, and gets them back.

mod load;
mod programs;

use std::{
    fs,
    net::{SocketAddr, SocketAddrV4},
    os::fd::AsRawFd,
};

use anyhow::{Context, Result, bail};
use aya::maps::{Array, MapData};
pub use load::Load;
use nix::{
    ifaddrs::getifaddrs,
    sys::socket::{MsgFlags, sendto},
};
use programs::{Frame, Generator};
use socket2::{Domain, Type};
use tests::{
    Cables, Echo, Family, Host, Lab, Node, Pod, Protocol::Udp, Proxy, bpf::Kind, wait_until,
};

use crate::{
    Options,
    figures::{Figures, Measure},
    scene::{Contender, Scene},
    stopwatch::Pinned,
};

/// Enough for 100,000 masqueraded flows to find source ports with ease.
const BACKENDS: u16 = 16;
const OUTER_HEADER: i32 = 44;
/// Two of a driver's batches.
const FRAMES_IN_FLIGHT: usize = 128;
/// A round here takes as long as a hundred of other traffic.
const MOST_ROUNDS: u32 = 11;
/// Each needs empty tables.
const MOST_ROUNDS_OF_NEW_FLOWS: u32 = 5;
const PIN: &str = "/sys/fs/bpf/bench";

struct Edge<'a> {
    contender: Contender,
    lab: &'a Lab,
    node: &'a Node,
    /// The router's end of its cable.
    port: String,
    frontend: SocketAddrV4,
}

pub fn measure(scene: Scene, options: &Options, figures: &mut Figures) -> Result<()> {
    let contenders = scene.contenders(options);
    let lab = Lab::builder().api_server().no_proxy().cables(Cables::VethForXdp);
    let lab = lab.nodes(contenders.len() as u8 + 1).start();
    let backend_node = &lab.nodes()[contenders.len()];
    let (backend, ports) = (backend_node.pod("backend"), (9000..).take(BACKENDS.into()));
    let _echoes =
        Vec::from_iter(ports.clone().map(|port| Echo::start_on(&backend, "backend", &[Udp], port)));
    let web = lab
        .service("web")
        .exposed()
        .only(Family::V4)
        .endpoints(ports.map(|it| backend.endpoint().port(it)));
    lab.apply(&web);
    backend_node.start(&Proxy::agent().flag("--forwarding=dsr"));
    let SocketAddr::V4(frontend) = web.load_balancer(Family::V4) else { bail!("no IPv4 address") };
    let edges = contenders.iter().zip(lab.nodes()).map(|(&contender, node)| {
        let port = format!("{}-eth0", node.name());
        Edge { contender, lab: &lab, node, port, frontend }.prepare(options)
    });
    let mut edges = edges.collect::<Result<Vec<_>>>()?;

    let _pinned = Pinned::to_this_processor()?;
    for load in Load::ALL {
        eprintln!("  measuring {load}");
        let (frames, is_new) = (load.frames(frontend)?, load == Load::ManySyns);
        for round in
            0..options.rounds.min(if is_new { MOST_ROUNDS_OF_NEW_FLOWS } else { MOST_ROUNDS })
        {
            for edge in &edges {
                if is_new {
                    edge.forget_flows();
                } else if round == 0 && load.is_established() && edge.node.proxy().is_some() {
                    edge.establish(&frames, &backend)?;
                    backend_node.sh("conntrack -F");
                }
                let sample = edge.sample(&frames, load).with_context(|| edge.describe())?;
                figures.add(scene, Measure::Packet { load }, edge.contender, sample);
            }
            edges.rotate_left(1);
        }
    }
    Ok(())
}

impl Edge<'_> {
    fn prepare(self, options: &Options) -> Result<Self> {
        let Self { contender, node, lab, .. } = &self;
        // With GRO the veth takes frames as a driver does.
        node.sh("ethtool -K eth0 gro on");
        node.sysctls(&[
            ("ipv4/conf/all/send_redirects", "0"),
            ("ipv4/conf/eth0/send_redirects", "0"),
        ]);
        let bare = match contender {
            Contender::BareXdp => Some((Kind::Xdp, "ip link set eth0 xdpdrv")),
            Contender::BareTc => Some((
                Kind::Tc,
                "tc qdisc add dev eth0 clsact; tc filter add dev eth0 ingress bpf da",
            )),
            _ => None,
        };
        if let Some((kind, attach)) = bare {
            programs::forwarder(kind, mac(lab.router(), "lan0")?).pin(node, PIN);
            node.sh(&format!("{attach} pinned {PIN}"));
        }
        contender.proxy(options).inspect(|proxy| self.start(proxy));
        Ok(self)
    }

    fn start(&self, proxy: &Proxy) {
        self.node.start(proxy);
        if self.contender.encapsulates() {
            let question =
                format!("explain {} --from {}", self.frontend, self.lab.outside().ip(Family::V4));
            wait_until("direct return", || {
                self.node.inspect(&question).contains("its node answers")
            });
        }
    }

    /// With the agent's reasons for any drops.
    fn describe(&self) -> String {
        let status = self.node.proxy().filter(Proxy::is_agent).map(|_| self.node.inspect("status"));
        let drops = status.iter().flat_map(|it| it.lines()).find(|it| it.starts_with("Drops:"));
        format!("{} {}", self.contender.name(), drops.unwrap_or_default())
    }

    fn forget_flows(&self) {
        self.node.sh("conntrack -F");
        if let Some(proxy) = self.node.proxy().filter(Proxy::is_agent) {
            self.node.stop();
            self.node.inspect("--cleanup");
            self.start(&proxy);
        }
    }

    /// A way to put frames on the node's cable.
    fn sender(&self) -> Result<impl Fn(&[Frame]) -> Result<()>> {
        let (router, to) = (self.lab.router(), mac(self.node, "eth0")?);
        let socket = router.raw_socket(Domain::PACKET, Type::RAW, 0.into())?;
        let ports = router.in_netns(|| getifaddrs().map(Vec::from_iter))?.into_iter();
        let mut ports = ports.filter(|it| it.interface_name == self.port);
        let port =
            ports.find_map(|it| it.address?.as_link_addr().copied()).context("no such port")?;
        Ok(move |frames: &[Frame]| {
            for frame in frames {
                sendto(
                    socket.as_raw_fd(),
                    &[&to, &frame[to.len()..]].concat(),
                    &port,
                    MsgFlags::empty(),
                )?;
            }
            Ok(())
        })
    }

    /// Has the real backend answer every flow.
    fn establish(&self, frames: &Array<MapData, Frame>, backend: &Pod) -> Result<()> {
        let answers = || {
            let counters = fs::read_to_string(format!("/proc/{}/net/snmp", backend.pid())).ok()?;
            counters
                .lines()
                .rfind(|it| it.starts_with("Udp: "))?
                .split(' ')
                .nth(4)?
                .parse::<usize>()
                .ok()
        };
        // One exchange lets the node learn its neighbour before the first burst.
        self.node.ask(Udp, self.frontend.into());
        let send = self.sender()?;
        for burst in frames.iter().collect::<Result<Vec<_>, _>>()?.chunks(FRAMES_IN_FLIGHT) {
            let before = answers().context("no count of datagrams")?;
            send(burst)?;
            wait_until("an answer to every flow", || answers() >= Some(before + burst.len()));
        }
        Ok(())
    }

    /// Nanoseconds a packet.
    fn sample(&self, frames: &Array<MapData, Frame>, load: Load) -> Result<f64> {
        let (router, port) = (self.lab.router(), &self.port);
        let wrapping = if self.contender.encapsulates() { OUTER_HEADER } else { 0 };
        let mut generator =
            Generator::new(frames, load.packets(), wrapping, mac(self.node, "eth0")?)?;
        generator.program.pin(router, PIN);
        router.sh(&format!("ip link set {port} xdpdrv pinned {PIN}; rm {PIN}"));
        let outcome =
            self.sender()?(&[frames.get(&0, 0)?; FRAMES_IN_FLIGHT]).and_then(|()| generator.run());
        router.sh(&format!("ip link set {port} xdpdrv off"));
        outcome.map(|(count, time)| time.as_nanos() as f64 / count as f64)
    }
}

fn mac(host: &Host, device: &str) -> Result<[u8; 6]> {
    let text = fs::read_to_string(host.path(&format!("/sys/class/net/{device}/address")))?;
    Ok(u64::from_str_radix(&text.trim().replace(':', ""), 16)?.to_be_bytes()[2..].try_into()?)
}
