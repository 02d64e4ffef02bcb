//! One proxy's lab, with the clients, backends and Services that every seed uses.

use std::{
    collections::HashMap,
    net::{Shutdown, SocketAddr, UdpSocket},
    sync::{Arc, Mutex},
    thread,
};

use serde_json::Value;
use socket2::Socket;

use super::rule::{DECOY_PORT, Device};
use crate::{
    Answer, Echo, Family, Host, Lab, Node, Pod, Protocol, Proxy, Service, Shape, wait_until,
};

pub const BACKEND_PORT: u16 = 9000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Client {
    Pod,
    Node,
    Outside,
}

/// Each is the only one of its Service, so that chance decides nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Backend {
    Local,
    Remote,
    Host,
}

impl Client {
    pub const ALL: [Self; 3] = [Self::Pod, Self::Node, Self::Outside];
}

impl Backend {
    pub const ALL: [Self; 3] = [Self::Local, Self::Remote, Self::Host];
}

/// How many datagrams have reached a server, by the client's port, which ends their payload.
type Arrivals = Arc<Mutex<HashMap<u16, u32>>>;

pub struct Stage {
    services: [Service; 3],
    pub arrivals: Arrivals,
    datagram_servers: Vec<Socket>,
    _stream_servers: Vec<Echo>,
    /// The client, the local backend and the remote one.
    pods: [Pod; 3],
    pub lab: Lab,
}

impl Stage {
    pub fn new(proxy: Proxy, shape: Shape) -> Self {
        let builder = Lab::builder().shape(shape).two_uplinks().no_proxy();
        let lab = if proxy.is_agent() { builder } else { builder.api_server() }.start();
        let [a, b] = lab.two_nodes();
        // Of chains with one priority the newest runs first, and iptables-nft makes each on first use.
        a.sh("for tool in iptables-nft ip6tables-nft; do
                  for hook in PREROUTING INPUT OUTPUT POSTROUTING; do $tool -t nat -A $hook; done
              done");
        lab.start_proxies(&proxy);
        let pods = [a.pod("client"), a.pod("local"), b.pod("remote")];
        let service = |name, endpoint| {
            lab.service(name).with_node_port().target_port(BACKEND_PORT).endpoints([endpoint])
        };
        let services = [
            service("local", pods[1].endpoint()).external_local(),
            service("remote", pods[2].endpoint()),
            service("host", a.endpoint()),
        ];
        lab.apply_all(&services);
        lab.settle();
        a.configure(&format!("link add second link eth0 netns {} type macvlan", pods[0].pid()));
        // Otherwise chance would decide which client hears of a rejection, or is redirected.
        for host in [&**a, b, &pods[0], &pods[1], &pods[2], lab.outside()] {
            host.sysctls(&[
                ("ipv4/icmp_ratemask", "0"),
                ("ipv6/icmp/ratemask", "4"),
                ("ipv4/conf/all/accept_redirects", "0"),
                ("ipv4/conf/eth0/accept_redirects", "0"),
                ("ipv6/conf/eth0/accept_redirects", "0"),
            ]);
        }

        let (arrivals, mut streams, mut datagrams) = (Arrivals::default(), Vec::new(), Vec::new());
        for family in Family::BOTH {
            let backends = [&*pods[1], &pods[2], a].map(|it| (it, it.ip(family), BACKEND_PORT));
            let own = [a.ip(family), a.outer_ips().get(family), a.pod_range().nth(1).get(family)];
            let decoys =
                own.map(|ip| (&**a, ip)).into_iter().chain([(&*pods[2], pods[2].ip(family))]);
            let decoys = decoys.map(|(host, ip)| (host, ip, DECOY_PORT));
            for (host, ip, port) in backends.into_iter().chain(decoys) {
                let (name, address) =
                    (format!("{}:{port}", host.name()), SocketAddr::new(ip, port));
                streams.push(Echo::start(host, &name, Protocol::Tcp, address));
                datagrams.push(count_and_echo(host, name, address, arrivals.clone()));
            }
        }
        Self {
            services,
            arrivals,
            datagram_servers: datagrams,
            _stream_servers: streams,
            pods,
            lab,
        }
    }

    /// The node under test.
    pub fn node(&self) -> &Node {
        &self.lab.nodes()[0]
    }

    pub fn client(&self, client: Client) -> &Host {
        match client {
            Client::Pod => &self.pods[0],
            Client::Node => self.node(),
            Client::Outside => self.lab.outside(),
        }
    }

    pub fn backend(&self, backend: Backend) -> &Host {
        match backend {
            Backend::Local => &self.pods[1],
            Backend::Remote => &self.pods[2],
            Backend::Host => self.node(),
        }
    }

    pub fn service(&self, backend: Backend) -> &Service {
        &self.services[backend as usize]
    }

    pub fn device(&self, device: Device) -> &str {
        match device {
            Device::Pod => self.pods[0].device(),
            Device::Uplink => "eth0",
            Device::SecondUplink => "eth1",
        }
    }

    /// Waits until an agent has analysed the rules, so that it takes every shortcut that it would.
    pub fn wait_for_analysis(&self, has_accounting: bool) {
        let Some(proxy) = self.node().proxy().filter(Proxy::is_agent) else { return };
        if proxy.runs_another_build() {
            return;
        }
        // A change of nftables makes the agent read legacy iptables too, before its next poll.
        self.node().sh("nft 'table ip wake { chain c { }; }; delete table ip wake'");
        wait_until("the agent to analyse the rules", || {
            let status: Value =
                serde_json::from_str(&self.node().inspect("status -o json")).unwrap();
            let shortcuts = status["shortcuts"].as_array().expect("a list");
            let observers =
                Vec::from_iter(shortcuts.iter().filter_map(|it| it["observer"].as_str()));
            let names = |cause| observers.iter().any(|it| it.contains(cause));
            let is_forced = proxy.has_flag("--offload=on");
            !names("being analysed") && (is_forced || names("nf_conntrack_acct") == has_accounting)
        });
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        self.datagram_servers.iter().for_each(|it| _ = it.shutdown(Shutdown::Both));
    }
}

fn count_and_echo(host: &Host, name: String, address: SocketAddr, arrivals: Arrivals) -> Socket {
    const VXLAN_FLAGS: u8 = 0x08;
    let socket = host.socket(Protocol::Udp, Family::of(address.ip()));
    socket.bind(&address.into()).unwrap();
    let served = UdpSocket::from(socket.try_clone().unwrap());
    thread::spawn(move || {
        let mut request = [0; 2048];
        // After a shutdown there is no sender, for which `recv_from` may panic.
        while served.peek(&mut request).is_ok_and(|length| length > 0)
            && let Ok((length @ 2.., source)) = served.recv_from(&mut request)
        {
            // A rule may send the tunnel's own packets here. Their echoes would go round, as often
            // as chance has it.
            if request[0] == VXLAN_FLAGS {
                continue;
            }
            let port = u16::from_be_bytes([request[length - 2], request[length - 1]]);
            *arrivals.lock().unwrap().entry(port).or_default() += 1;
            let line = Answer { backend: name.clone(), source }.line();
            _ = served.send_to(&[&line, &request[..length]].concat(), source);
        }
    });
    socket
}
