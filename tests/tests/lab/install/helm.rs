//! The chart, through Helm itself.

use std::fs;

use serde_json::{Value, json};
use tests::{BUSYBOX_IMAGE, METRICS_PORT, addresses::POD_RANGE, eventually};

use super::{Cluster, IMAGE, OURS, list, parse};
use crate::{
    http,
    manual::{INSTALL, script},
};

const STATUS: &str = "kubectl ebpf-proxy status";

impl Cluster<'_> {
    /// The manual's file, for the lab's addresses.
    fn write_values(&self, mode: &str) {
        let example = INSTALL.split("```yaml\n").nth(1).and_then(|rest| rest.split("```").next());
        let mut values = parse(example.unwrap()).remove(0);
        values["apiServer"] = format!("https://{}", self.lab.api_server().address()).into();
        values["config"] = json!({
            "clusterCIDR": POD_RANGE.to_string(),
            "conntrack": { "maxPerCore": 0 },
            "oomScoreAdj": 0,
            "mode": mode,
        });
        values["monitoring"] = json!({ "asKubeProxy": true });
        fs::write(self.folder.path().join("values.yaml"), values.to_string()).unwrap();
    }

    pub fn agents(&self) -> Vec<Value> {
        self.lab.nodes().iter().flat_map(|node| self.real.pods(node, OURS).unwrap()).collect()
    }

    pub fn use_the_chart(&self) {
        let nodes = self.lab.two_nodes();
        self.write_values("iptables");
        assert!(!self.follow(INSTALL, "helm upgrade").contains("WARNING"));
        for node in nodes {
            self.wait_for_proxy(node, "ebpf");
            self.real.ready_pod(node, "k8s-app=kube-proxy");
            let scrape = node.ips().at(tests::Family::V4, METRICS_PORT);
            assert_eq!(self.lab.router().http_get(scrape, "/metrics").unwrap().status, 200);
        }
        self.assert_refused(&format!("proxy-agent install --image {IMAGE}"), "helm upgrade");

        self.migrate_under_the_chart();

        let upgrades = self.load().during(|_| {
            self.a_bad_configuration_stops_at_the_first_node();
            self.write_values("nftables");
            self.follow(INSTALL, "helm upgrade");
        });
        upgrades.assert_nothing_lost();
        for node in nodes {
            let configz =
                eventually("/configz", || node.http_get(http::local(METRICS_PORT), "/configz"));
            assert!(configz.body.contains(r#""Mode":"nftables""#), "{configz:?}");
        }

        self.assert_refused(script(INSTALL, "helm uninstall"), "kube-ebpf-proxy-pre-delete");
        let hook = self.run("kubectl -n kube-system logs job/kube-ebpf-proxy-pre-delete");
        assert!(hook.contains("node-a would have no proxy at all"), "{hook}");
        self.run("kubectl -n kube-system delete ds/kube-proxy");
        self.follow(INSTALL, "helm uninstall");
        self.assert_nothing_is_installed();
    }

    pub fn use_the_chart_hardened_in_another_namespace(&self) {
        self.run(
            "kubectl label nodes --all kube-ebpf-proxy.io/proxy-
             kubectl create namespace net
             helm install kube-ebpf-proxy deploy/chart --values values.yaml --set namespace=net,hardened=true,reader.enabled=true
             kubectl -n net rollout status ds/kube-ebpf-proxy
             proxy-agent migrate",
        );
        self.lab.nodes().iter().for_each(|node| self.assert_hardened(node));
        self.add_a_reader();
        for said in [self.run(STATUS), self.read(STATUS)] {
            assert_eq!(said.matches(" running ").count(), 2, "{said}");
        }
        self.run(
            "kubectl delete clusterrolebinding network-readers; helm uninstall kube-ebpf-proxy",
        );
        self.assert_nothing_is_installed();
    }

    /// It must leave the DaemonSet to Helm. This kube-proxy writes no rules, and cannot remove any.
    fn migrate_under_the_chart(&self) {
        let labels = json!({ "app": "idle" });
        let pod = json!({ "containers": [{ "name": "kube-proxy", "image": BUSYBOX_IMAGE }] });
        let template = json!({ "metadata": { "labels": labels }, "spec": pod });
        self.real.apply(&list(vec![json!({
            "apiVersion": "apps/v1",
            "kind": "DaemonSet",
            "metadata": { "name": "kube-proxy", "namespace": "kube-system" },
            "spec": { "selector": { "matchLabels": labels }, "template": template },
        })]));
        self.run("proxy-agent migrate --selector kubernetes.io/hostname=node-a");
        assert_eq!(self.daemon_set("kube-ebpf-proxy")["metadata"]["generation"], 1);
    }

    fn a_bad_configuration_stops_at_the_first_node(&self) {
        let before = self.agents();
        self.write_values("userspace");
        self.run("helm upgrade kube-ebpf-proxy deploy/chart --namespace kube-system --values values.yaml");
        self.assert_rollout_stops(&before, "mode cannot be");
    }

    pub fn assert_rollout_stops(&self, before: &[Value], cause: &str) {
        eventually("a pod to fail again", || {
            let mut agents =
                self.agents().into_iter().map(|it| it["status"]["containerStatuses"][0].clone());
            let failed =
                agents.find(|it| it["restartCount"].as_u64() > Some(0)).ok_or("none has")?;
            failed.to_string().contains(cause).then_some(()).ok_or("it names no cause")
        });
        let is_untouched = |pod: &&Value| {
            before.iter().any(|old| {
                old["metadata"]["uid"] == pod["metadata"]["uid"] && old["status"] == pod["status"]
            })
        };
        assert_eq!(self.agents().iter().filter(is_untouched).count(), 1);
        self.assert_refused(
            "kubectl -n kube-system rollout status ds/kube-ebpf-proxy --timeout=1s",
            "1 out of 2",
        );
    }
}
