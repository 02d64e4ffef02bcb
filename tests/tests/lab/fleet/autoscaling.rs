//! `migrate` while nodes join, leave, are down, are full, or are virtual.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Duration,
};

use serde_json::json;

use super::{Fleet, Has, KUBE_PROXY};

const MIGRATE: &str = "proxy-agent migrate --parallel 50";

impl Fleet<'_> {
    /// Runs `work` while nodes join, at first not ready, and as many leave, at first silent.
    fn while_scaling<T>(&self, pool: &str, leavers: &[String], work: impl FnOnce() -> T) -> T {
        struct Stop<'a>(&'a AtomicBool);
        impl Drop for Stop<'_> {
            fn drop(&mut self) {
                self.0.store(true, Relaxed);
            }
        }
        let is_over = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                for number in (0..300).take_while(|_| !is_over.load(Relaxed)) {
                    let (joiner, leaver) = (format!("{pool}-{number}"), leavers.get(number));
                    self.nodes.add(&joiner, json!({}), "False");
                    leaver.inspect(|name| self.nodes.set_readiness(name, "Unknown"));
                    // The pace of the autoscaler.
                    thread::sleep(Duration::from_millis(700));
                    self.nodes.set_readiness(&joiner, "True");
                    leaver.inspect(|name| self.nodes.remove(name));
                }
            });
            let _stop = Stop(&is_over);
            work()
        })
    }

    fn migrate_while_scaling(&self, size: usize) {
        self.nodes.add("virtual", json!({ "compute": "virtual" }), "True");
        self.nodes.set_readiness("node-0", "Unknown");
        self.nodes.machines().get_mut("node-1").unwrap().is_full = true;
        let said = self.assert_refused(
            "proxy-agent migrate --dry-run -l 'kubernetes.io/hostname in (node-1,node-2,virtual)'",
            "node-1: it has no room",
        );
        assert!(said.contains("Nodes to move: 1;") && !said.contains("virtual"), "{said}");
        assert!(!self.succeed("kubectl get all,sa,cm -A").contains("kube-ebpf-proxy"));

        let leavers = Vec::from_iter((2..size).step_by(5).map(|number| format!("node-{number}")));
        let said = self.while_scaling("new", &leavers, || {
            self.assert_refused(MIGRATE, "are left as they are")
        });
        let (_, left) = said.split_once("are left as they are").unwrap();
        assert!(
            left.contains("node-0: the node is not ready")
                && left.contains("node-1: it has no room"),
            "{left}"
        );
        assert!(!left.contains("new-") && !said.contains("virtual"), "{said}");
        let expected = |left| {
            move |name: &str| match name {
                "virtual" => Has::Neither,
                "node-0" | "node-1" => left,
                _ => Has::Agent,
            }
        };
        self.nodes.set_readiness("node-0", "True");
        self.wait_for(expected(Has::KubeProxy));
        assert_eq!(self.nodes.machines()["node-1"].evictions, 0);

        self.newcomer_gets("late", Has::Agent);
        let said = self.succeed(&format!("{MIGRATE} --allow-evictions"));
        assert!(said.contains("node-0: done") && said.contains("node-1: done"), "{said}");
        self.wait_for(expected(Has::Agent));
        assert!(!self.nodes.machines()["late"].has_run_kube_proxy);
        self.nodes.machines().get_mut("node-1").unwrap().is_full = false;
    }

    fn wait_for_all(&self, proxy: Has) {
        self.wait_for(|name| if name == "virtual" { Has::Neither } else { proxy });
    }
}

#[test]
fn a_migration_converges_whatever_has_undone_it_and_goes_back() {
    Fleet::run(15, |fleet| {
        fleet.migrate_while_scaling(15);

        // An upgrade by kubeadm restores kube-proxy's DaemonSet.
        let spec = json!({ "template": { "spec": { "affinity": Fleet::kube_proxys_affinity() } } });
        fleet.nodes.request("PATCH", KUBE_PROXY, Some(&json!({ "spec": spec }))).unwrap();
        fleet.wait_for_all(Has::Both);
        fleet.succeed(MIGRATE);
        fleet.wait_for_all(Has::Agent);

        fleet.nodes.machines().get_mut("node-3").unwrap().has_rules = true;
        assert!(fleet.succeed(MIGRATE).contains("node-3: done"));
        fleet.wait_for_all(Has::Agent);

        fleet.while_scaling("later", &["node-4".into()], || {
            fleet.succeed(&format!("{MIGRATE} --back"))
        });
        fleet.wait_for_all(Has::KubeProxy);
        fleet.newcomer_gets("last", Has::KubeProxy);
        assert!(!fleet.succeed("proxy-agent uninstall").contains("virtual"));
    });
}

#[test]
fn a_run_after_kube_proxy_has_been_deleted_leaves_each_node_its_agent() {
    Fleet::run(1, |fleet| {
        fleet.succeed(MIGRATE);
        fleet.nodes.request("DELETE", KUBE_PROXY, None).unwrap();
        fleet.newcomer_gets("unlabelled", Has::Agent);
        fleet.succeed("proxy-agent migrate");
        let label = "kubectl get node unlabelled --label-columns kube-ebpf-proxy.io/proxy";
        assert!(fleet.succeed(label).trim_end().ends_with("ebpf"));
        fleet.wait_for(|_| Has::Agent);
    });
}

#[test]
fn slow_a_thousand_nodes_move_while_they_come_and_go() {
    Fleet::run(1000, |fleet| fleet.migrate_while_scaling(1000));
}

#[test]
fn nodes_that_go_down_as_they_move_stop_the_migration() {
    Fleet::run(6, |fleet| {
        fleet.nodes.machines().values_mut().for_each(|machine| machine.is_broken_by_agent = true);
        fleet.assert_refused(
            MIGRATE,
            "stopped being ready while they moved: node-0, node-1, node-2",
        );
        assert_eq!(fleet.nodes.machines().values().filter(|it| it.has_programs).count(), 3);
    });
}
