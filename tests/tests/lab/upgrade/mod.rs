//! Upgrades from the real builds of earlier releases. No connection may notice one.

mod cluster;

use std::{
    collections::BTreeSet,
    env,
    path::PathBuf,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use serde_json::Value;
use tests::{
    Builder, Family, Lab, Node, Protocol, Proxy, Shape, agent_binary,
    faults::{inspect::PIN_DIR, refusal},
    held::{Held, assert_unchanged},
};

use self::cluster::Cluster;
use crate::{
    anchor::{contained, contained_build},
    shortcuts::entries::tcp_sysctls,
};

/// The layout of the agent under test.
const LAYOUT: u32 = 3;

/// Up to here, the earlier agent can take over again.
const LOADED: KillPoint = KillPoint { name: "upgrade-loaded", layout: 2 };
const SWITCHED: KillPoint = KillPoint { name: "upgrade-switched", layout: 2 };
const SOCKETS_ATTACHED: KillPoint = KillPoint { name: "upgrade-sockets-attached", layout: 3 };
const TABLE_WRITTEN: KillPoint = KillPoint { name: "upgrade-table-written", layout: 3 };
const KILL_POINTS: [KillPoint; 8] = [
    LOADED,
    SOCKETS_ATTACHED,
    TABLE_WRITTEN,
    KillPoint { name: "upgrade-attached", layout: 2 },
    SWITCHED,
    KillPoint { name: "upgrade-importing", layout: 2 },
    KillPoint { name: "upgrade-imported", layout: 2 },
    KillPoint { name: "attach-egress-done", layout: 3 },
];

#[derive(Clone, Copy, PartialEq)]
struct KillPoint {
    name: &'static str,
    /// The agent passes the point on its way to this layout.
    layout: u32,
}

#[test]
fn no_connection_changes_and_going_back_takes_a_cleanup() {
    upgrade_from(releases(), Lab::builder().shape(Shape::Overlay), &Proxy::agent(), |upgrade| {
        upgrade.under_load(&[]);
        upgrade.go_back();
    });
}

#[test]
fn no_connection_changes_if_the_new_agent_is_killed_midway() {
    upgrade_from(releases(), Lab::builder(), &Proxy::agent(), |upgrade| {
        if upgrade.old_layout == 2 {
            upgrade.assert_both_engines_take_flows();
        }
        upgrade.under_load(&KILL_POINTS);
    });
}

/// On a node without rules, since the first release took flows past a CNI's masquerade. Such a node
/// gets no nftables table.
#[test]
fn no_connection_changes_on_the_fast_path() {
    let proxy = Proxy::agent().flag("--fast-path");
    let points: Vec<_> = KILL_POINTS
        .into_iter()
        .filter(|it| ![SOCKETS_ATTACHED, TABLE_WRITTEN].contains(it))
        .collect();
    upgrade_from(releases(), Lab::builder().bare(), &proxy, |upgrade| upgrade.under_load(&points));
}

/// The latest release set both for the whole node, and its offloaded connections depend on them.
#[test]
fn the_upgrade_and_the_cleanup_put_back_two_sysctls_and_break_no_connection() {
    upgrade_from(releases().drain(..1), Lab::builder(), &Proxy::agent(), |upgrade| {
        let (lab, node) = (upgrade.lab, upgrade.cluster.node());
        let server = node.pod("bulk");
        let service = lab.service("bulk").with_node_port().endpoints([server.endpoint()]);
        lab.apply(&service);
        for is_cleanup in [true, false] {
            upgrade.start(&upgrade.old);
            let mut connection = lab
                .outside()
                .connect(Protocol::Tcp, service.node_port(node.ip(Family::V4)))
                .unwrap();
            let mut transfer =
                || (0..200).for_each(|_| drop(connection.exchange(&[7; 30_000]).unwrap()));
            transfer();
            assert_eq!(tcp_sysctls(node), "11");
            if is_cleanup {
                node.stop();
                node.inspect("--cleanup");
            } else {
                upgrade.start(&upgrade.new);
            }
            assert_eq!(tcp_sysctls(node), "00");
            transfer();
        }
    });
}

/// Only the first release served such a node behind a firewall.
#[test]
fn no_connection_changes_on_a_node_without_btf() {
    upgrade_from(releases().pop(), Lab::builder(), &Proxy::agent(), |upgrade| {
        let node = upgrade.cluster.node();
        node.sh("mount -t tmpfs no-btf /sys/kernel/btf");
        upgrade.run(&[], || ());
        assert_eq!(json(node, agent_binary(), "status")["engine"], "conntrack");
    });
}

/// An upgrade has the programs tag packets before the table that translates them is written.
#[test]
fn a_restart_is_no_upgrade() {
    let lab = tests::Lab::builder().nodes(1).start();
    // This panics if the agent reaches the point, and dies there.
    lab.nodes()[0].start(&Proxy::agent().env("LAB_KILL_AT", "upgrade-sockets-attached"));
}

/// The new maps end with the agent's container, until an attached program holds them.
#[test]
fn an_upgrade_without_lasting_pins_survives_a_kill_before_its_first_program() {
    let lab = Lab::builder().nodes(1).no_proxy().start();
    let node = &lab.nodes()[0];
    let (client, server) = (node.pod("client"), node.pod("server"));
    let web = lab.service("web").endpoints([server.endpoint()]).affinity(600);
    lab.apply(&web);
    node.start(&contained_build(node, &releases()[0], Proxy::own_table()));
    let mut held = Vec::from_iter(Held::each_transport(&client, web.cluster_ip(Family::V4)));
    node.kill();

    let agent = contained(node, Proxy::own_table());
    node.run_until_killed_at(&agent, "anchor-recorded", || {});
    node.start(&agent);
    let from = client.ip(Family::V4);
    let explained = node.inspect(&format!("explain {} --from {from}", web.cluster_ip(Family::V4)));
    assert!(explained.contains("the backend that affinity holds"), "{explained}");
    assert_unchanged(&mut held, "after the upgrade");
}

/// The longest way, with one kill and no background load, for slow virtual machines.
#[test]
fn no_connection_changes_on_every_kernel() {
    upgrade_from(releases().pop(), Lab::builder(), &Proxy::agent(), |upgrade| {
        upgrade.run(&[SWITCHED], || ());
    });
}

#[test]
#[ignore = "tests the generator, and takes minutes: pass `-- --ignored`"]
fn random_nodes_find_the_faults_of_layout_2() {
    let agent = releases().into_iter().nth_back(1).expect("the second release");
    crate::random_nodes::assert_finds(10, Proxy::agent().binary(agent));
}

mod vm_only {
    use super::*;

    #[test]
    #[ignore = "the short form for other kernels: run `cargo xtask vm`"]
    fn no_connection_of_the_latest_release_changes() {
        upgrade_from(releases().drain(..1), Lab::builder(), &Proxy::agent(), |upgrade| {
            upgrade.run(&[TABLE_WRITTEN], || ());
        });
    }
}

/// Their agents, from the latest to the first.
fn releases() -> Vec<PathBuf> {
    let agents = env::var_os("LAB_EARLIER_AGENTS")
        .expect("LAB_EARLIER_AGENTS is not set; run `cargo xtask test upgrade::`");
    env::split_paths(&agents).collect()
}

fn upgrade_from(
    agents: impl IntoIterator<Item = PathBuf>,
    lab: Builder,
    proxy: &Proxy,
    test: impl Fn(&Upgrade),
) {
    // Idle UDP flows must last as long as the test.
    let new = proxy.clone().flag("--conntrack-udp-timeout=1h");
    let new = new.flag("--conntrack-udp-timeout-stream=1h");
    for old_binary in agents {
        println!("upgrading from {}", old_binary.display());
        let lab = lab.clone().no_proxy().start();
        let (cluster, old) = (Cluster::new(&lab), new.clone().binary(&old_binary));
        cluster.node().start(&old);
        lab.settle();
        let old_layout = layout(cluster.node());
        if old_layout == 2 {
            // That release takes a pod for one without programs, unless an agent has run since the
            // pod's first call.
            drop(cluster.connect());
            let heartbeat = format!("bpftool -j map dump pinned {PIN_DIR}/*/heartbeat*");
            for _ in 0..2 {
                let before = cluster.node().sh(&heartbeat);
                tests::wait_until("a heartbeat", || cluster.node().sh(&heartbeat) != before);
            }
        }
        test(&Upgrade { lab: &lab, cluster, old, old_binary, old_layout, new: new.clone() });
    }
}

struct Upgrade<'a> {
    lab: &'a Lab,
    cluster: Cluster<'a>,
    old: Proxy,
    old_binary: PathBuf,
    old_layout: u32,
    new: Proxy,
}

impl Upgrade<'_> {
    fn migrates(&self) -> bool {
        self.old_layout != LAYOUT
    }

    /// Otherwise the upgrade would be tested for the flows of only one.
    fn assert_both_engines_take_flows(&self) {
        let _held = self.cluster.connect();
        let flows = json(self.cluster.node(), self.old_binary.clone(), "flows");
        let engines = flows["items"].as_array().unwrap().iter().map(|flow| flow["engine"].as_str());
        let engines = BTreeSet::from_iter(engines.flatten());
        assert!(engines.is_superset(&["bpf", "conntrack"].into()), "only {engines:?} have flows");
    }

    fn under_load(&self, kill_points: &[KillPoint]) {
        let load = self.cluster.load();
        load.during(|load| self.run(kill_points, || load.wait_for_traffic())).assert_nothing_lost();
    }

    /// Kills the new agent at each of the points that lie on its way, and then lets it finish. It
    /// stays in each state until `linger` returns.
    fn run(&self, kill_points: &[KillPoint], linger: impl Fn()) {
        let (cluster, node) = (&self.cluster, self.cluster.node());
        let is_ahead = |point: &&KillPoint| point.layout > self.old_layout || !self.migrates();
        let points: Vec<_> = kill_points.iter().filter(is_ahead).collect();
        // No agent will run between the kills, so every Service is made now.
        let affinity = |name: &str| cluster.add_affinity(name);
        let both = |name| ["before", "after"].map(|when| affinity(&format!("{when}-{name}")));
        let services: Vec<_> = points.iter().map(|point| both(point.name)).collect();
        let [for_idle, for_busy] = ["idle", "busy"].map(affinity);
        self.lab.settle();

        let open = |service| -> Vec<Held> {
            cluster.connect().into_iter().chain(cluster.bind(service)).collect()
        };
        // A packet moves its flow, so each state gets flows that have been idle until then.
        let sleepers: Vec<_> = services.iter().map(|[before, _]| open(before)).collect();
        let mut idle = open(&for_idle);
        let mut woken = Vec::new();
        while_busy(open(&for_busy), || {
            for ((point, sleepers), [_, after]) in points.into_iter().zip(sleepers).zip(&services) {
                self.kill_new_agent_at(point.name);
                woken.extend(sleepers);
                assert_unchanged(&mut woken, &format!("after a kill at {}", point.name));
                woken.extend(open(after));
                idle.extend(cluster.connect());
                linger();
                if *point == LOADED {
                    self.start(&self.old);
                    assert_unchanged(&mut woken, "with the earlier agent back");
                }
            }
            self.start(&self.new);
            assert_eq!(layout(node), LAYOUT);
            linger();
            assert_unchanged(&mut woken, "after the upgrade");
            assert_unchanged(&mut idle, "idle until after the upgrade");
        });
    }

    fn kill_new_agent_at(&self, point: &str) {
        let node = self.cluster.node();
        if self.migrates() {
            node.run_until_killed_at(&self.new, point, || ());
        } else {
            // An upgrade within one layout passes none of the points.
            node.start(&self.new);
            node.kill();
        }
    }

    fn go_back(&self) {
        let node = self.cluster.node();
        let mut held = self.cluster.connect();
        let report = self.cluster.load().during(|_| {
            if self.migrates() {
                node.kill();
                let error = refusal(node, &self.old);
                let names_layout = error.contains(&format!("layout \"{LAYOUT}\""));
                assert!(names_layout && error.contains("--cleanup"), "{error}");
            } else {
                self.start(&self.old);
            }
        });
        report.assert_nothing_lost();
        assert_unchanged(&mut held, "after a start of the earlier agent");
        if self.migrates() {
            let cleanup = node.proxy_command(&self.old.clone().flag("--cleanup")).output().unwrap();
            assert!(cleanup.status.success(), "{cleanup:?}");
            self.start(&self.old);
            assert_unchanged(&mut self.cluster.connect(), "after the cleanup");
        }
    }

    /// Returns once the agent has shown that it follows the cluster.
    fn start(&self, proxy: &Proxy) {
        self.cluster.node().start(proxy);
        self.lab.settle();
    }
}

/// Uses the connections over and over until `work` ends.
fn while_busy(mut held: Vec<Held>, work: impl FnOnce()) {
    const PAUSE: Duration = Duration::from_millis(2);
    let (working, ended) = mpsc::channel::<()>();
    thread::scope(|scope| {
        scope.spawn(move || {
            for next in (0..held.len()).cycle() {
                held[next].check().expect("a busy connection broke");
                if ended.recv_timeout(PAUSE) == Err(RecvTimeoutError::Disconnected) {
                    break;
                }
            }
            assert_unchanged(&mut held, "busy throughout the upgrade");
        });
        let _until_the_end_or_a_panic = working;
        work();
    });
}

fn layout(node: &Node) -> u32 {
    node.sh(&format!("readlink {PIN_DIR}/layout")).trim().parse().unwrap()
}

fn json(node: &Node, agent: PathBuf, command: &str) -> Value {
    serde_json::from_str(&node.sh(&format!("'{}' {command} -o json", agent.display()))).unwrap()
}
