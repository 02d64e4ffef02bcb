//! `migrate` and the image swap, from kubeadm's own DaemonSet.

use nix::sys::signal::Signal;
use tests::{
    Daemon, Family, Protocol,
    addresses::POD_RANGE,
    faults::inspect::PIN_DIR,
    load::{Report, Traffic},
    wait_until,
};

use super::{
    Cluster, IMAGE, KUBE_PROXY_IMAGE, NODE_STEPS, OURS, assert_clean, assert_spares_the_machine,
    has_rules_of_kube_proxy, kubernetes_binary, list, parse, succeed,
};
use crate::manual::MIGRATION;

const ADD_ON: &str = "/run/kube-proxy.json";

/// The guide allows the node's own connected UDP to lose an answer as it chooses again.
fn assert_costs_no_more_than_stated(mut report: Report) {
    let is_stated = |it: &mut tests::load::Loss| {
        matches!(it.traffic, Traffic::LongUdp | Traffic::UnconnectedUdp)
            && it.client.starts_with("node-")
    };
    let stated = report.losses.extract_if(.., is_stated).count();
    assert!(
        stated <= 16,
        "{stated} datagrams were lost, which is more than one on each such socket"
    );
    report.assert_nothing_lost();
}

impl Cluster<'_> {
    pub fn start_kubeadms_kube_proxy(&self) {
        let config = format!(
            "
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {{advertiseAddress: {}}}
nodeRegistration: {{criSocket: 'unix:///run/containerd/containerd.sock'}}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v1.34.3
imageRepository: registry.example
networking: {{podSubnet: '{}'}}
---
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
clusterCIDR: '{POD_RANGE}'
mode: iptables
conntrack: {{maxPerCore: 0}}
oomScoreAdj: 0
",
            self.lab.api_server().address().ip(),
            POD_RANGE.v4,
        );
        self.lab.router().write("/run/kubeadm.yaml", config);
        let mut kubeadm = self.real.as_admin(kubernetes_binary("kubeadm"));
        kubeadm.args(["init", "phase", "addon", "kube-proxy", "--print-manifest"]);
        kubeadm.args(["--config=/run/kubeadm.yaml", "--kubeconfig=/run/admin.conf"]);
        let manifest = succeed(&mut kubeadm).unwrap();
        assert!(
            manifest.contains(KUBE_PROXY_IMAGE) && manifest.contains(&POD_RANGE.to_string()),
            "{manifest}"
        );
        let objects = parse(&manifest);
        assert_spares_the_machine(&objects);
        self.lab.router().write(ADD_ON, list(objects));
        self.run(&format!("kubectl apply --validate=false --filename={ADD_ON}"));
        self.lab.nodes().iter().for_each(|node| self.wait_for_proxy(node, "iptables"));
    }

    pub fn migrate_and_go_back(&self) {
        let [a, b] = self.lab.two_nodes();
        let original = self.daemon_set("kube-proxy")["spec"].take();
        self.audit_stops_it_before_any_change();

        let way_in = self.load().during(|load| {
            self.interrupt_it();
            self.follow(MIGRATION, "hostname=node-a");
            self.wait_for_proxy(a, "ebpf");
            self.wait_for_proxy(b, "iptables");
            assert_eq!([a, b].map(has_rules_of_kube_proxy), [false, true]);
            assert_clean(b);
            load.wait_for_traffic();

            let said = self.follow(MIGRATION, "--label-columns");
            assert!(!said.contains("node-a: ") && said.matches(" ebpf\n").count() == 2, "{said}");
            self.wait_for_proxy(b, "ebpf");
            assert!(!has_rules_of_kube_proxy(b));
        });
        assert_costs_no_more_than_stated(way_in);
        self.assert_no_pod("k8s-app=kube-proxy");
        self.assert_no_pod(NODE_STEPS);
        self.migrate_again_after_kubeadm_has_restored_kube_proxy();
        self.assert_refused("proxy-agent uninstall", "would have no proxy at all");

        self.run("kubectl -n kube-system get cm kube-proxy -o yaml | sed 's/mode: iptables/mode: nftables/' | kubectl replace -f -");
        let way_back =
            self.load().only(&[Traffic::LongTcp]).during(|_| _ = self.follow(MIGRATION, "--back"));
        way_back.assert_nothing_lost();
        [a, b].into_iter().for_each(|node| self.wait_for_proxy(node, "nftables"));
        [a, b].into_iter().for_each(assert_clean);
        self.assert_no_pod(OURS);
        assert_eq!(self.daemon_set("kube-proxy")["spec"], original);
    }

    fn audit_stops_it_before_any_change(&self) {
        let [_, b] = self.lab.two_nodes();
        let plan = self.follow(MIGRATION, "--dry-run");
        assert!(
            plan.contains("node-b: the audit finds nothing")
                && plan.contains("node-b: start the agent, stop"),
            "{plan}"
        );
        b.sh("iptables -P FORWARD DROP");
        self.assert_refused(
            &format!("proxy-agent migrate --image {IMAGE}"),
            "node-b: some Service traffic would suffer",
        );
        b.sh("iptables -P FORWARD ACCEPT");
        let portmap = r#"{"type": "portmap", "externalSetMarkChain": "KUBE-MARK-MASQ"}"#;
        b.sh(&format!("echo '{portmap}' >/etc/cni/net.d/portmap.conf"));
        self.assert_refused(
            &format!("proxy-agent migrate --image {IMAGE}"),
            "node-b: some Service traffic would suffer",
        );
        b.sh("rm /etc/cni/net.d/portmap.conf");
        self.assert_refused(
            "proxy-agent migrate --selector pool=none",
            "no Linux node has the labels",
        );
        self.assert_nothing_is_installed();
    }

    fn interrupt_it(&self) {
        let script =
            format!("exec proxy-agent migrate --image {IMAGE} -l kubernetes.io/hostname=node-a");
        let mut migrate = Daemon::spawn("migrate", &mut self.shell(&script));
        wait_until("the rules to be next", || {
            migrate.assert_running();
            migrate.log().contains("node-a: remove kube-proxy's rules")
        });
        assert_eq!(migrate.end(Signal::SIGINT).code(), Some(1));
        assert!(migrate.log().contains("interrupted"), "{}", migrate.log());
        self.assert_no_pod(NODE_STEPS);
    }

    fn migrate_again_after_kubeadm_has_restored_kube_proxy(&self) {
        let nodes = self.lab.two_nodes();
        // kubeadm updates the whole objects, as `replace` does.
        self.run(&format!("kubectl replace --validate=false --filename={ADD_ON}"));
        for node in nodes {
            wait_until("the agent to name the rules", || {
                node.health("/livez")
                    .is_ok_and(|it| it.body.contains("kube-proxy's rules are on this node"))
            });
        }
        self.run("proxy-agent migrate");
        assert_eq!(nodes.map(has_rules_of_kube_proxy), [false, false]);
        self.assert_no_pod("k8s-app=kube-proxy");
    }

    pub fn swap_the_image_and_back(&self) {
        let nodes @ [a, _] = self.lab.two_nodes();
        let way_in = self.load().during(|_| _ = self.follow(MIGRATION, "kube-proxy=$IMAGE"));
        assert_costs_no_more_than_stated(way_in);
        for node in nodes {
            self.wait_for_proxy(node, "ebpf");
            assert!(!has_rules_of_kube_proxy(node) && !node.path(PIN_DIR).exists());
        }

        let restart = self.load().during(|_| {
            self.run("kubectl -n kube-system rollout restart ds/kube-proxy; kubectl -n kube-system rollout status ds/kube-proxy");
            for node in nodes {
                let pod = self.real.ready_pod(node, "k8s-app=kube-proxy");
                wait_until("the successor to serve", || self.real.log(&pod).is_ok_and(|log| log.contains("ready: serving")));
                assert!(self.real.log(&pod).unwrap().contains("found the earlier agent's maps"));
            }
        });
        restart.assert_nothing_lost();

        // Before the last command, which removes the stale programs.
        let script = crate::manual::script(MIGRATION, "kube-proxy=registry.example/kube-proxy");
        let (swap, cleanup) = script.trim_end().rsplit_once('\n').unwrap();
        self.run(swap);
        let late = a.pod("late");
        self.lab.apply(&self.web.clone().endpoints([late.endpoint()]));
        wait_until("kube-proxy to be in charge", || {
            self.pods[0].ask(Protocol::Tcp, self.web.cluster_ip(Family::V4)).backend == "late"
        });
        self.run(cleanup);
        self.assert_nothing_is_installed();
    }
}
