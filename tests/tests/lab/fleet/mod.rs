//! The logic of `install` and `migrate`, against a real API server with stand-ins for nodes.

mod autoscaling;
mod gitops;
mod refusals;

use std::os::unix::fs::symlink;

use anyhow::{Result, ensure};
use serde_json::json;
use tests::{
    Lab, agent_binary, concurrently, eventually,
    stand_ins::{Machine, PULL_SECRET, StandIns},
};

use crate::manual::add_programs;

const KUBE_PROXY: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets/kube-proxy";

struct Fleet<'a> {
    lab: &'a Lab,
    nodes: &'a StandIns<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Has {
    Agent,
    KubeProxy,
    Both,
    Neither,
    /// What a proxy has left is there without it.
    Leftovers,
}

fn has(machine: &Machine) -> Has {
    let runs = (!machine.agents.is_empty(), !machine.kube_proxies.is_empty());
    match runs {
        _ if runs != (machine.has_programs, machine.has_rules) => Has::Leftovers,
        (true, false) => Has::Agent,
        (false, true) => Has::KubeProxy,
        (true, true) => Has::Both,
        (false, false) => Has::Neither,
    }
}

impl Fleet<'_> {
    /// kube-proxy runs on `size` nodes, and its pull secret is its ServiceAccount's.
    fn run(size: usize, work: impl FnOnce(&Fleet)) {
        let lab = Lab::builder().nodes(0).api_server().no_proxy().start();
        add_programs(lab.router(), &["kubectl", "helm"]);
        symlink(agent_binary(), lab.router().path("/run/bin/proxy-agent")).unwrap();
        StandIns::run(&lab, |nodes| {
            let fleet = Fleet { lab: &lab, nodes };
            concurrently(4, 0..size, |number| {
                nodes.add(&format!("node-{number}"), json!({}), "True")
            });
            fleet.install_kube_proxy();
            fleet.wait_for(|_| Has::KubeProxy);
            work(&fleet);
            let machines = nodes.machines().clone();
            machines.iter().for_each(|(name, it)| assert!(it.outages.is_empty(), "{name}: {it:?}"));
        });
    }

    fn install_kube_proxy(&self) {
        let metadata = json!({ "name": "kube-proxy", "namespace": "kube-system" });
        let secrets = json!([{ "name": PULL_SECRET }]);
        let account = json!({ "apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata, "imagePullSecrets": secrets });
        let command = ["kube-proxy", "--master=https://192.0.2.1:6443"];
        let pod = json!({
            "serviceAccountName": "kube-proxy",
            "tolerations": [{ "operator": "Exists" }],
            "affinity": Self::kube_proxys_affinity(),
            "containers": [{ "name": "kube-proxy", "image": "kube-proxy", "command": command }],
        });
        let labels = json!({ "k8s-app": "kube-proxy" });
        let spec = json!({
            "selector": { "matchLabels": labels },
            "updateStrategy": { "rollingUpdate": { "maxUnavailable": "50%" } },
            "template": { "metadata": { "labels": labels }, "spec": pod },
        });
        self.lab.apply_object(&account);
        self.lab.apply_object(&json!({ "apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": metadata, "spec": spec }));
    }

    fn kube_proxys_affinity() -> serde_json::Value {
        let real = json!({ "key": "compute", "operator": "NotIn", "values": ["virtual"] });
        let terms = json!({ "nodeSelectorTerms": [{ "matchExpressions": [real] }] });
        json!({ "nodeAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": terms } })
    }

    /// Returns all that the administrator's script printed.
    fn attempt(&self, script: &str) -> Result<String> {
        let output =
            self.nodes.as_admin("sh").args(["-ec", &format!("exec 2>&1\n{script}")]).output()?;
        let printed = String::from_utf8(output.stdout)?;
        ensure!(output.status.success(), "{printed}");
        Ok(printed)
    }

    #[track_caller]
    fn succeed(&self, script: &str) -> String {
        self.attempt(script).expect(script)
    }

    #[track_caller]
    fn assert_refused(&self, script: &str, part: &str) -> String {
        let said = self.attempt(script).expect_err(script).to_string();
        assert!(said.contains(part), "{said}");
        said
    }

    /// Waits until each node has what `expected` says of its name.
    #[track_caller]
    fn wait_for(&self, expected: impl Fn(&str) -> Has) {
        eventually("each node to have its proxy", || {
            let machines = self.nodes.machines();
            let other = machines.iter().find(|(name, machine)| has(machine) != expected(name));
            other.map_or(Ok(()), |(name, machine)| Err(format!("{name} has {:?}", has(machine))))
        });
    }

    #[track_caller]
    fn newcomer_gets(&self, name: &str, expected: Has) {
        self.nodes.add(name, json!({}), "True");
        eventually("the new node's proxy", || {
            let pods = self.succeed(&format!(
                "kubectl get pods -A -o name --field-selector=spec.nodeName={name}"
            ));
            let (found, count) = (has(&self.nodes.machines()[name]), pods.lines().count());
            (found == expected && count == 1 + usize::from(found == Has::Both))
                .then_some(())
                .ok_or(format!("it has {found:?}"))
        });
    }
}
