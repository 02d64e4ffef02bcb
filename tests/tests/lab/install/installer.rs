//! `install` and `uninstall`, and a kube-proxy that is a static pod.

use std::fs;

use serde_json::json;
use tests::{
    BUSYBOX_IMAGE, Family, Outcome, Protocol, SILENCE, STATIC_PODS,
    addresses::{POD_RANGE, SERVICE_RANGE},
    eventually, wait_until,
};

use super::{
    Cluster, KUBE_PROXY_IMAGE, OURS, assert_clean, assert_spares_the_machine,
    has_rules_of_kube_proxy, parse, succeed,
};
use crate::manual::{INSTALL, TROUBLESHOOTING};

pub const ON_NODE_A: &str = r#"{"spec":{"nodeName":"node-a"}}"#;
const MOVE_A: &str = "proxy-agent migrate --selector kubernetes.io/hostname=node-a";
pub const ROLLOUT: &str = "kubectl -n kube-system rollout status ds/kube-ebpf-proxy";

impl Cluster<'_> {
    pub fn install_beside_a_static_pod(&self) {
        let [a, b] = self.lab.two_nodes();
        let manifest = self.start_static_pod();
        let printed = succeed(&mut self.shell("proxy-agent install --print-manifest")).unwrap();
        assert_spares_the_machine(&parse(&printed));
        assert!(printed.contains(&POD_RANGE.to_string()), "{printed}");

        self.follow(INSTALL, "install --image");
        self.run("proxy-agent install");
        assert_eq!(
            self.daemon_set("kube-ebpf-proxy")["metadata"]["generation"],
            1,
            "installing again changed it"
        );
        self.wait_for_proxy(b, "ebpf");

        self.assert_refused(MOVE_A, "it is a static pod");
        fs::remove_file(a.path(&manifest)).unwrap();
        wait_until("the static pod to go", || {
            self.real.pods(a, "component=kube-proxy").unwrap().is_empty()
        });
        self.run(MOVE_A);
        self.wait_for_proxy(a, "ebpf");
        assert!(!has_rules_of_kube_proxy(a));

        let upgrade = self.load().during(|_| {
            self.follow(INSTALL, "set env");
            self.follow(INSTALL, "k8s-app");
            self.run(ROLLOUT);
        });
        upgrade.assert_nothing_lost();
        let log = self.real.log(&self.real.ready_pod(a, "k8s-app=kube-proxy")).unwrap();
        assert!(!log.contains("forbidden") && !log.contains("clusterCIDR is not set"), "{log}");
        self.assert_a_real_pod_is_served();

        let said = self.follow(TROUBLESHOOTING, "get --raw");
        assert!(said.contains("kep_ingress") && said.contains(r#""healthy":true"#), "{said}");
        assert!(self.follow(TROUBLESHOOTING, "kubectl debug").contains("octets"));
    }

    /// Returns the path of its manifest, on the first node.
    fn start_static_pod(&self) -> String {
        let [node, _] = self.lab.two_nodes();
        let range = format!("--cluster-cidr={POD_RANGE}");
        let container = json!({
            "name": "kube-proxy",
            "image": KUBE_PROXY_IMAGE,
            "command": ["sh", "-c", format!(
                "exec kube-proxy --kubeconfig=/admin.conf {range} --hostname-override={} \
                 --conntrack-max-per-core=0 --oom-score-adj=0 2>&1",
                node.name()
            )],
            "securityContext": { "privileged": true },
            "volumeMounts": [{ "name": "kubeconfig", "mountPath": "/admin.conf" }],
        });
        let volume = json!({ "name": "kubeconfig", "hostPath": { "path": "/run/admin.conf" } });
        let pod = json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": { "name": "kube-proxy", "namespace": "kube-system", "labels": { "component": "kube-proxy" } },
            "spec": { "hostNetwork": true, "containers": [container], "volumes": [volume] },
        });
        let manifest = format!("{STATIC_PODS}/kube-proxy.json");
        node.write(&manifest, pod.to_string());
        self.wait_for_proxy(node, "iptables");
        eventually("its mirror pod", || {
            self.real.pods(node, "component=kube-proxy").unwrap().pop().ok_or("none")
        });
        manifest
    }

    fn assert_a_real_pod_is_served(&self) {
        self.run(&format!("kubectl run client --image={BUSYBOX_IMAGE} --overrides='{ON_NODE_A}'"));
        let client = self.real.ready_pod(&self.lab.nodes()[0], "run=client");
        let script = format!("timeout 10 wget -qO- https://{}/version", SERVICE_RANGE.nth(1).v4);
        assert!(
            eventually("an answer", || self.real.exec(&client, &script)).contains("gitVersion")
        );
        let events =
            self.get("/api/v1/events?fieldSelector=reason=Starting,reportingComponent=kube-proxy");
        assert!(
            events["items"]
                .as_array()
                .unwrap()
                .iter()
                .any(|it| it["involvedObject"]["name"] == "node-b")
        );
    }

    /// The earlier programs go on serving there, and the other node keeps its agent.
    pub fn a_wrong_setting_stops_at_the_first_node(&self) {
        let load = self.load().during(|_| {
            self.follow(INSTALL, "> config.yaml");
            let before = self.agents();
            let wrong = "sed '/^nodePortAddresses/d' config.yaml >wrong.yaml; echo 'nodePortAddresses: [192.0.2.0/24]' >>wrong.yaml";
            self.run(&format!("{wrong}; proxy-agent install --config wrong.yaml"));
            self.assert_rollout_stops(&before, "would close every IPv4 NodePort");
            self.follow(INSTALL, "--config config.yaml");
        });
        load.assert_nothing_lost();
    }

    pub fn uninstall(&self) {
        let [a, b] = self.lab.two_nodes();
        self.follow(INSTALL, "uninstall --selector");
        assert_clean(a);
        assert_eq!(
            a.probe(Protocol::Tcp, self.web.cluster_ip(Family::V4), SILENCE),
            Outcome::Dropped
        );
        self.wait_for_proxy(b, "ebpf");
        self.run(&format!(
            "proxy-agent install --selector kubernetes.io/hostname=node-a; {ROLLOUT}"
        ));
        self.wait_for_proxy(a, "ebpf");

        let metadata = json!({ "name": "node-down", "labels": { "kubernetes.io/os": "linux" } });
        let down = json!({ "apiVersion": "v1", "kind": "Node", "metadata": metadata });
        self.lab.apply_object(&down);
        self.assert_refused("proxy-agent uninstall", "node-down: the node is not ready");
        [a, b].into_iter().for_each(assert_clean);
        self.lab.delete_object(&down);
        self.run("kubectl -n kube-system delete pods --all --force");

        // Its default settings would change the machine, so no node may take its pods.
        self.run("kubectl label nodes --all kube-ebpf-proxy.io/proxy=kube-proxy");
        self.follow(INSTALL, "kubectl apply");
        wait_until("the DaemonSet to be seen", || {
            self.daemon_set("kube-ebpf-proxy")["status"]["observedGeneration"] == 1
        });
        self.assert_no_pod(OURS);
        self.follow(INSTALL, "proxy-agent uninstall\n");
        self.assert_nothing_is_installed();
        assert!(!self.run("kubectl get nodes --show-labels").contains("kube-ebpf-proxy.io"));
    }
}
