//! The steps by hand of docs/migration.md, against kube-proxy in each mode.

use std::{os::unix::fs::symlink, time::Duration};

use nix::sys::signal::Signal;
use tests::{
    Connection, Daemon, Family, Host, KubeProxyMode, Lab, METRICS_PORT, Node, Protocol, Proxy,
    SILENCE, Service, agent_binary, concurrently, kubernetes_binary,
    load::{Load, Loss, Traffic},
    wait_until,
};

use crate::{
    firewall::LEFTOVERS,
    http,
    manual::{MIGRATION, script},
    netfilter::rules::entries,
};

/// A node with both proxies. The lab knows only of the agent, and kube-proxy runs beside it.
struct Migrant<'a> {
    node: &'a Node,
    kube_proxy: Proxy,
    daemon: Option<Daemon>,
}

impl<'a> Migrant<'a> {
    fn new(node: &'a Node, mode: KubeProxyMode) -> Self {
        symlink(kubernetes_binary("kube-proxy"), node.path("/run/bin/kube-proxy")).unwrap();
        symlink(agent_binary(), node.path("/run/bin/proxy-agent")).unwrap();
        // An idle flow then lasts as a busy one does.
        node.sysctls(&[
            ("netfilter/nf_conntrack_udp_timeout", "3600"),
            ("netfilter/nf_conntrack_udp_timeout_stream", "3600"),
        ]);
        // The level at which it logs the end of a sync.
        let verbosity = if mode == KubeProxyMode::Ipvs { "--v=4" } else { "--v=2" };
        Self { node, kube_proxy: Proxy::kube_proxy(mode).flag(verbosity), daemon: None }
    }

    fn start_kube_proxy(&mut self) {
        self.daemon = None;
        let mut command = self.node.proxy_command(&self.kube_proxy);
        let daemon = self.daemon.insert(Daemon::spawn("kube-proxy", &mut command));
        wait_until("kube-proxy to sync both families", || {
            daemon.assert_running();
            let log = daemon.log();
            Family::BOTH
                .iter()
                .all(|family| log.contains(&format!("ProxyRules complete\" ipFamily=\"{family}\"")))
        });
    }

    fn start_agent(&self, agent: &Proxy) {
        self.node.spawn(agent);
        wait_until("the agent to serve, and to see kube-proxy", || {
            let log = self.node.log();
            ["ready: serving", "cannot listen", LEFTOVERS].iter().all(|part| log.contains(part))
        });
    }

    fn stop_kube_proxy(&mut self) {
        self.daemon.take().unwrap().end(Signal::SIGTERM);
        self.node.wait_until_ready();
    }

    fn remove_rules(&self) {
        self.node.sh(script(MIGRATION, "kube-proxy --cleanup"));
        let rules = self.node.sh("iptables-save; ip6tables-save; nft list tables");
        let mut left = rules
            .lines()
            .filter(|line| !line.contains("KUBE-FIREWALL") && !line.contains("kube-ebpf-proxy"));
        assert!(!left.any(|line| line.to_lowercase().contains("kube")), "{rules}");
    }

    fn remove_agent(&self) {
        self.node.sh(script(MIGRATION, "await-rules"));
        assert!(self.node.stop().success());
        let said =
            self.node.sh(&format!("exec 2>&1\n{}", script(MIGRATION, "proxy-agent --cleanup")));
        assert!(said.contains("kube-proxy's rules stay on this node"), "{said}");
    }

    fn wait_for_ports(&self, mode: &str, balancer: &Service) {
        let health_check = self.node.ips().at(Family::V4, balancer.health_check_port());
        for (address, path, part) in [
            (http::local(METRICS_PORT), "/proxyMode", mode),
            (health_check, "/", "\"localEndpoints\": 1"),
        ] {
            wait_until(&format!("the {mode} proxy to take {address}"), || {
                let answer = self.node.http_get(address, path);
                answer.is_ok_and(|answer| answer.body.contains(part))
            });
        }
    }
}

fn on_each(migrants: &mut [Migrant; 2], step: impl Fn(&mut Migrant) + Sync) {
    concurrently(2, migrants, step);
}

fn connections(client: &Host, protocol: Protocol, service: &Service) -> [Connection; 2] {
    Family::BOTH.map(|family| {
        let mut connection = client.connect(protocol, service.cluster_ip(family)).unwrap();
        connection.ping().unwrap();
        connection
    })
}

#[test]
fn nodes_leave_kube_proxy_and_go_back_without_a_broken_connection() {
    migrate(&Proxy::agent());
}

#[test]
fn with_our_own_table_going_back_costs_what_the_guide_says() {
    migrate(&Proxy::own_table());
}

/// The nodes have no other rules, which would keep netfilter's NAT running by themselves.
fn migrate(agent: &Proxy) {
    let has_own_table = *agent == Proxy::own_table();
    let lab = Lab::builder().bare().api_server().no_proxy().start();
    let [a, b] = lab.two_nodes();
    let clients = [a.pod("client-a"), b.pod("client-b")];
    let servers = [a.pod("server-a"), b.pod("server-b")];
    let endpoints = servers.each_ref().map(|server| server.endpoint());
    let web = lab.service("web").with_node_port().endpoints(endpoints.clone());
    let local = lab.service("local").exposed().external_local().endpoints(endpoints.clone());
    let moving = lab.service("moving").endpoints([endpoints[0].clone()]);
    lab.apply_all([&web, &local, &moving]);
    let backends = ["server-a", "server-b"];
    let mut load = Load::default();
    for (node, client) in [a, b].into_iter().zip(&clients) {
        load = load.service(&web, node, &[client, node, lab.outside()], &backends);
    }
    for family in Family::BOTH {
        load = load.route(lab.outside(), local.load_balancer(family), &["server-a"]);
    }

    let mut migrants =
        [Migrant::new(a, KubeProxyMode::Iptables), Migrant::new(b, KubeProxyMode::Nftables)];
    on_each(&mut migrants, |migrant| migrant.start_kube_proxy());
    a.sh(script(MIGRATION, "await-rules"));
    let old_tcp = connections(&clients[1], Protocol::Tcp, &web);
    let mut old_udp = [a, b].map(|node| connections(node, Protocol::Udp, &moving));

    let way_in = load.during(|load| {
        on_each(&mut migrants, |migrant| migrant.start_agent(agent));
        load.wait_for_traffic();
        on_each(&mut migrants, |migrant| migrant.stop_kube_proxy());
        load.wait_for_traffic();
        on_each(&mut migrants, |migrant| migrant.remove_rules());
    });
    way_in.assert_nothing_lost();
    migrants.iter().for_each(|migrant| migrant.wait_for_ports("ebpf", &local));

    let moving = moving.endpoints([endpoints[1].clone()]);
    lab.apply(&moving);
    lab.settle();
    for (node, flows) in [a, b].into_iter().zip(&mut old_udp) {
        let mut backends = || flows.each_mut().map(|flow| flow.ping().unwrap().backend);
        if has_own_table {
            assert_eq!(backends(), ["server-a"; 2], "the guide's last step is not needed");
        }
        node.sh(script(MIGRATION, "errand finish"));
        // An entry that is deleted between a request and its answer loses the answer.
        wait_until("the flows' entries to be deleted", || {
            Family::BOTH.into_iter().all(|family| {
                let filters = format!("-p udp -d {}", moving.cluster_ip(family).ip());
                let old = format!("src={} ", servers[0].ip(family));
                !entries(node, family, &filters).iter().any(|entry| entry.contains(&old))
            })
        });
        assert_eq!(backends(), ["server-b"; 2]);
    }
    if has_own_table {
        old_connections_depend_on_the_kept_table(b, old_tcp);
    }

    let mut removed = Duration::ZERO;
    let way_back = load.during(|load| {
        on_each(&mut migrants, |migrant| migrant.start_kube_proxy());
        load.wait_for_traffic();
        load.report().assert_nothing_lost();
        on_each(&mut migrants, |migrant| migrant.remove_agent());
        removed = load.elapsed();
    });
    let took_packet_path = |loss: &Loss| {
        let is_cluster_ip = loss.to == web.cluster_ip(Family::of(loss.to.ip()));
        loss.client == "outside" || (loss.client.starts_with("client") && !is_cluster_ip)
    };
    for loss in &way_back.losses {
        let is_stated_cost = match loss.traffic {
            _ if !has_own_table => {
                loss.traffic != Traffic::LongTcp && !took_packet_path(loss) && loss.at < removed
            }
            Traffic::LongTcp => took_packet_path(loss),
            _ => loss.at < removed,
        };
        assert!(is_stated_cost, "lost {loss}, with the agent gone at {removed:?}:\n{way_back}");
    }
    let restart = load.during(|_| on_each(&mut migrants, |migrant| migrant.start_kube_proxy()));
    restart.assert_nothing_lost();
    migrants[0].wait_for_ports("iptables", &local);
    migrants[1].wait_for_ports("nftables", &local);
}

fn old_connections_depend_on_the_kept_table(node: &Node, mut old: [Connection; 2]) {
    old.iter_mut().for_each(|connection| drop(connection.ping().unwrap()));
    node.sh("nft delete table inet kube-ebpf-proxy");
    concurrently(2, old, |mut connection| {
        connection.socket().set_read_timeout(Some(SILENCE)).unwrap();
        connection.ping().expect_err("the guide's table is not needed");
    });
}

mod vm_only {
    use super::*;

    #[test]
    #[ignore = "needs IPVS, and an API server under emulation: run `cargo xtask vm ipvs`"]
    fn slow_ipvs_keeps_its_connections_until_they_end() {
        let lab = Lab::builder().nodes(1).api_server().no_proxy().start();
        let node = &lab.nodes()[0];
        let (client, server) = (node.pod("client"), node.pod("server"));
        let web = lab.service("web").with_node_port().endpoints([server.endpoint()]);
        lab.apply(&web);
        node.sh("modprobe --all ip_vs ip_vs_rr ip_set dummy");
        let mut migrant = Migrant::new(node, KubeProxyMode::Ipvs);
        migrant.start_kube_proxy();
        let clients: [&Host; 3] = [&client, node, lab.outside()];
        let mut old = clients.map(|client| connections(client, Protocol::Tcp, &web));
        let load = Load::default().rate(10).only(&[Traffic::NewTcp]).service(
            &web,
            node,
            &clients,
            &["server"],
        );

        let way_in = load.during(|load| {
            migrant.start_agent(&Proxy::agent());
            migrant.stop_kube_proxy();
            let refusal = node.cli().args(["errand", "--timeout=1s", "prepare"]).output().unwrap();
            let said = String::from_utf8(refusal.stderr).unwrap();
            assert!(!refusal.status.success() && said.contains("IPVS still carries"), "{said}");
            old.as_flattened_mut()
                .iter_mut()
                .for_each(|connection| drop(connection.ping().unwrap()));
            let mut new = clients.map(|client| connections(client, Protocol::Tcp, &web));
            drop(old);
            migrant.remove_rules();
            node.sh(script(MIGRATION, "errand finish"));
            load.wait_for_traffic();
            new.as_flattened_mut()
                .iter_mut()
                .for_each(|connection| drop(connection.ping().unwrap()));
        });
        way_in.assert_nothing_lost();

        migrant.start_kube_proxy();
        migrant.remove_agent();
        clients.into_iter().for_each(|client| drop(connections(client, Protocol::Tcp, &web)));
    }
}
