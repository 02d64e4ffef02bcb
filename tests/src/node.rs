//! Nodes, their proxies and their pods.

use std::{
    io,
    net::{IpAddr, Ipv4Addr},
    ops::Deref,
    os::unix::process::ExitStatusExt,
    process::{Command, ExitStatus},
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicU32, Ordering},
    },
};

use ipnet::IpNet;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::{
    Daemon, Dual, ECHO_PORT, Echo, Endpoint, Family, Host, Protocol, Proxy, Response, agent_binary,
    network::Network,
    wait::{self, PATIENCE},
};

pub const HEALTH_PORT: u16 = 10256;
pub const METRICS_PORT: u16 = 10249;

/// `node-a`, `node-b` and so on, in `zone-a`, `zone-b` and so on.
pub struct Node {
    running: Mutex<Option<(Proxy, Daemon)>>,
    _echoes: Vec<Echo>,
    _daemons: Vec<Daemon>,
    pub(crate) host: Arc<Host>,
    number: u8,
    network: Network,
    api_server: bool,
    next_pod: AtomicU32,
    /// Pods whose devices the proxy may not have found yet.
    pub(crate) new_pods: Mutex<Vec<Weak<Host>>>,
}

impl Node {
    pub(crate) fn new(network: &Network, router: &Host, number: u8, api_server: bool) -> Self {
        let (host, daemons) = network.node(router, &format!("node-{}", letter(number)), number);
        Self {
            running: Mutex::default(),
            _echoes: Echo::start_all(&host, &network.protocols),
            _daemons: daemons,
            host: host.into(),
            number,
            network: network.clone(),
            api_server,
            next_pod: 2.into(),
            new_pods: Mutex::default(),
        }
    }

    pub fn zone(&self) -> String {
        format!("zone-{}", letter(self.number))
    }

    pub fn pod_range(&self) -> Dual<IpNet> {
        self.network.pod_range(self.number)
    }

    /// Where the client outside reaches this node: `eth1` if there are two uplinks, else `eth0`.
    pub fn outer_ips(&self) -> Dual<IpAddr> {
        self.network.outer_ips(self.number)
    }

    /// Whether `ip` is on one of the node's devices.
    pub fn owns(&self, ip: IpAddr) -> bool {
        let pods = self.pod_range();
        let own = [self.ips(), self.outer_ips(), pods.nth(0), pods.nth(1)];
        own.iter().any(|ips| ips.both().contains(&ip))
    }

    /// The node as a backend, like a pod with `hostNetwork`.
    pub fn endpoint(&self) -> Endpoint {
        Endpoint::new(self.ips()).on(self.name())
    }

    /// The Node object, to change and pass to [`crate::Lab::apply_object`].
    pub fn object(&self) -> Value {
        let address = |ip| json!({ "type": "InternalIP", "address": ip });
        json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {
                "name": self.name(),
                "labels": { "topology.kubernetes.io/zone": self.zone() },
            },
            "spec": { "podCIDR": self.pod_range().v4, "podCIDRs": self.pod_range().both() },
            "status": { "addresses": self.ips().both().map(address) },
        })
    }

    /// Starts a pod that runs an [`Echo`] under its name.
    pub fn pod(&self, name: &str) -> Pod {
        let place = self.next_pod.fetch_add(1, Ordering::Relaxed);
        let device = format!("veth{place}");
        let host = Arc::new(self.network.pod(self, self.number, name, place, &device));
        let echoes = Echo::start_all(&host, &self.network.protocols);
        for family in Family::BOTH {
            self.wait_for_answer(Protocol::Udp, host.ips().at(family, ECHO_PORT));
        }
        self.new_pods.lock().unwrap().push(Arc::downgrade(&host));
        Pod { _echoes: echoes, host, node: self.host.clone(), device }
    }

    /// The command that [`Self::spawn`] runs.
    pub fn proxy_command(&self, proxy: &Proxy) -> Command {
        let mut command = self.command(proxy.program());
        command.args(proxy.arguments(self.name(), self.api_server)).envs(proxy.env.clone());
        command
    }

    /// The agent with no arguments yet, for its subcommands. The default `--pin-dir` is the node's.
    pub fn cli(&self) -> Command {
        self.command(agent_binary())
    }

    /// Runs a subcommand that must succeed, such as `services -o json`, and returns what it printed.
    #[track_caller]
    pub fn inspect(&self, arguments: &str) -> String {
        let output = self.cli().args(arguments.split_whitespace()).output().expect("starting sh");
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "on {}, `{arguments}` failed:\n{errors}", self.name());
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    /// Starts a proxy, after killing the one that runs.
    pub fn spawn(&self, proxy: &Proxy) {
        let mut running = self.running.lock().unwrap();
        *running = None;
        let name = format!("the proxy of {}", self.name());
        *running = Some((proxy.clone(), Daemon::spawn(&name, &mut self.proxy_command(proxy))));
    }

    /// Like [`Self::spawn`], and waits for the first sync.
    pub fn start(&self, proxy: &Proxy) {
        self.spawn(proxy);
        self.wait_until_ready();
    }

    /// Like [`Self::spawn`], for an agent that must die at a named point once `provoke` has run.
    pub fn run_until_killed_at(&self, proxy: &Proxy, point: &str, provoke: impl FnOnce()) {
        self.spawn(&proxy.clone().env("LAB_KILL_AT", point));
        provoke();
        let status = self.with_daemon(Daemon::wait);
        assert_eq!(status.signal(), Some(Signal::SIGKILL as i32), "the agent ended with {status}");
        let last_words = format!("LAB_KILL_AT kills the agent at {point}");
        assert!(self.log().contains(&last_words), "the agent did not die at {point}");
    }

    pub fn wait_until_ready(&self) {
        let is_agent = self.proxy().is_some_and(|proxy| proxy.is_agent());
        // In an emulated guest, the verifier takes over half a minute for each agent.
        wait::within(3 * PATIENCE, &format!("the proxy of {} to be ready", self.name()), || {
            self.with_daemon(Daemon::status).inspect(|status| {
                panic!("the proxy of {} ended with {status}", self.name());
            });
            if is_agent {
                let response = self.health("/readyz")?;
                anyhow::ensure!(response.status == 200, "{}", response.body);
            } else {
                // kube-proxy is healthy before its first sync, and syncs each family by itself.
                let synced = |line: &&str| {
                    line.starts_with("kubeproxy_sync_proxy_rules_last_timestamp_seconds{")
                        && !line.ends_with(" 0")
                };
                anyhow::ensure!(self.metrics()?.lines().filter(synced).count() == 2, "not synced");
            }
            Ok(())
        });
    }

    /// Ends the proxy with `SIGTERM`.
    pub fn stop(&self) -> ExitStatus {
        self.with_daemon(|daemon| daemon.end(Signal::SIGTERM))
    }

    /// Ends the proxy with `SIGKILL`.
    pub fn kill(&self) {
        self.with_daemon(|daemon| daemon.end(Signal::SIGKILL));
    }

    /// The proxy that was started last.
    pub fn proxy(&self) -> Option<Proxy> {
        self.running.lock().unwrap().as_ref().map(|(proxy, _)| proxy.clone())
    }

    pub fn proxy_is_running(&self) -> bool {
        self.running.lock().unwrap().as_mut().is_some_and(|(_, daemon)| daemon.status().is_none())
    }

    /// The log of the proxy that was started last.
    pub fn log(&self) -> String {
        self.with_daemon(|daemon| daemon.log())
    }

    /// Gives access to the proxy's process, for its id or for other signals.
    pub fn with_daemon<T>(&self, work: impl FnOnce(&mut Daemon) -> T) -> T {
        let result = self.running.lock().unwrap().as_mut().map(|(_, daemon)| work(daemon));
        result.unwrap_or_else(|| panic!("no proxy was started on {}", self.name()))
    }

    /// Runs `work` while the proxy gets no time on any processor.
    pub fn while_stopped<T>(&self, work: impl FnOnce() -> T) -> T {
        self.with_daemon(|proxy| proxy.signal(Signal::SIGSTOP));
        let result = work();
        self.with_daemon(|proxy| proxy.signal(Signal::SIGCONT));
        result
    }

    /// Asks the proxy's health port.
    pub fn health(&self, path: &str) -> io::Result<Response> {
        self.http_get((Ipv4Addr::LOCALHOST, HEALTH_PORT).into(), path)
    }

    pub fn metrics(&self) -> io::Result<String> {
        Ok(self.http_get((Ipv4Addr::LOCALHOST, METRICS_PORT).into(), "/metrics")?.body)
    }
}

impl Deref for Node {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

/// Dropping a pod removes it from its node.
pub struct Pod {
    _echoes: Vec<Echo>,
    host: Arc<Host>,
    node: Arc<Host>,
    device: String,
}

impl Pod {
    pub fn endpoint(&self) -> Endpoint {
        Endpoint { pod: Some(self.name().into()), ..Endpoint::new(self.ips()).on(self.node.name()) }
    }

    /// The node's end of the pod's `eth0`.
    pub fn device(&self) -> &str {
        &self.device
    }
}

impl Deref for Pod {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl Drop for Pod {
    fn drop(&mut self) {
        // An open socket would keep the namespace, and so the device. A test may have removed it.
        let _ = self.node.command("ip").args(["link", "delete", &self.device]).output();
    }
}

fn letter(node: u8) -> char {
    char::from(b'a' + node - 1)
}
