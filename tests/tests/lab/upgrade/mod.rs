//! Upgrades from the real builds of earlier releases. No connection may notice one.

mod cluster;

use std::{
    env,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use tests::{
    Builder, Lab, Node, Proxy, Shape,
    faults::{inspect::PIN_DIR, refusal},
    held::{Held, assert_unchanged},
};

use self::cluster::Cluster;

/// The layout of the agent under test.
const LAYOUT: &str = "2";
/// Up to here, the earlier agent can take over again.
const LOADED: &str = "upgrade-loaded";
const SWITCHED: &str = "upgrade-switched";
const KILL_POINTS: [&str; 5] =
    [LOADED, "upgrade-attached", SWITCHED, "upgrade-importing", "upgrade-imported"];

#[test]
fn no_connection_changes_and_going_back_takes_a_cleanup() {
    for_each_release(Lab::builder().shape(Shape::Overlay), &Proxy::agent(), |upgrade| {
        upgrade.under_load(&[]);
        upgrade.go_back();
    });
}

#[test]
fn no_connection_changes_if_the_new_agent_is_killed_midway() {
    for_each_release(Lab::builder(), &Proxy::agent(), |upgrade| upgrade.under_load(&KILL_POINTS));
}

/// On a node without rules, since the first release took flows past a CNI's masquerade.
#[test]
fn no_connection_changes_on_the_fast_path() {
    let proxy = Proxy::agent().flag("--fast-path");
    for_each_release(Lab::builder().bare(), &proxy, |upgrade| upgrade.under_load(&KILL_POINTS));
}

#[test]
fn a_node_whose_kernel_cannot_hand_flows_over_goes_on_and_names_it() {
    for_each_release(Lab::builder(), &Proxy::agent(), |upgrade| {
        let node = upgrade.cluster.node();
        node.sh("mount -t tmpfs no-btf /sys/kernel/btf");
        upgrade.run(&[], || ());
        let report = node.health("/readyz").unwrap();
        assert!(report.status == 200 && report.body.contains("--nat=bpf"), "{}", report.body);
    });
}

/// One kill and no background load, for slow virtual machines.
#[test]
fn no_connection_changes_on_every_kernel() {
    for_each_release(Lab::builder(), &Proxy::agent(), |upgrade| upgrade.run(&[SWITCHED], || ()));
}

fn for_each_release(lab: Builder, proxy: &Proxy, test: impl Fn(&Upgrade)) {
    let agents = env::var_os("LAB_EARLIER_AGENTS")
        .expect("LAB_EARLIER_AGENTS is not set; run `cargo xtask test upgrade::`");
    // Idle UDP flows must last as long as the test.
    let new = proxy.clone().flag("--conntrack-udp-timeout=1h");
    let new = new.flag("--conntrack-udp-timeout-stream=1h");
    for agent in env::split_paths(&agents) {
        println!("upgrading from {}", agent.display());
        let lab = lab.clone().no_proxy().start();
        let (cluster, old) = (Cluster::new(&lab), new.clone().binary(agent));
        cluster.node().start(&old);
        lab.settle();
        let migrates = layout(cluster.node()) != LAYOUT;
        test(&Upgrade { lab: &lab, cluster, old, new: new.clone(), migrates });
    }
}

struct Upgrade<'a> {
    lab: &'a Lab,
    cluster: Cluster<'a>,
    old: Proxy,
    new: Proxy,
    /// Whether the two agents have different layouts.
    migrates: bool,
}

impl Upgrade<'_> {
    fn under_load(&self, kill_points: &[&str]) {
        let load = self.cluster.load();
        load.during(|load| self.run(kill_points, || load.wait_for_traffic())).assert_nothing_lost();
    }

    /// Kills the new agent at each point in turn, and then lets it finish. It stays in each state
    /// until `linger` returns.
    fn run(&self, kill_points: &[&str], linger: impl Fn()) {
        let (cluster, node) = (&self.cluster, self.cluster.node());
        let open = |name: &str| -> Vec<Held> {
            cluster.connect().into_iter().chain(cluster.bind(name)).collect()
        };
        // A packet moves its flow, so each state gets flows that have been idle until then.
        let sleepers: Vec<_> = kill_points.iter().map(|point| open(point)).collect();
        let mut idle = open("idle");
        let mut woken = Vec::new();
        while_busy(open("busy"), || {
            for (&point, sleepers) in kill_points.iter().zip(sleepers) {
                self.kill_new_agent_at(point);
                woken.extend(sleepers);
                assert_unchanged(&mut woken, &format!("after a kill at {point}"));
                woken.extend(cluster.connect());
                idle.extend(cluster.connect());
                linger();
                if point == LOADED {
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
        if self.migrates {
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
            if self.migrates {
                node.kill();
                let error = refusal(node, &self.old);
                let names_layout = error.contains(&format!("layout {LAYOUT:?}"));
                assert!(names_layout && error.contains("--cleanup"), "{error}");
            } else {
                self.start(&self.old);
            }
        });
        report.assert_nothing_lost();
        assert_unchanged(&mut held, "after a start of the earlier agent");
        if self.migrates {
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

fn layout(node: &Node) -> String {
    node.sh(&format!("readlink {PIN_DIR}/layout")).trim().into()
}
