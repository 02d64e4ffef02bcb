//! The image, the installer, the chart and `migrate`, on two nodes with real kubelets.

mod helm;
mod installer;
mod migrate;
mod plugin;
mod reader;

use std::{env, process::Command, thread, time::Instant};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;
use tests::{
    Builder, Family, Lab, METRICS_PORT, Node, Pod, Protocol, RealCluster, Service, agent_binary,
    eventually, kubernetes_binary, load::Load, pack_tools, succeed, wait_until, xtask_binary,
};

use crate::{
    http,
    manual::{self, MIGRATION, add_programs},
};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The names in the manual.
const IMAGE: &str = concat!("registry.example/kube-ebpf-proxy:", env!("CARGO_PKG_VERSION"));
const KUBE_PROXY_IMAGE: &str = "registry.example/kube-proxy:v1.34.3";
const TOOLS_IMAGE: &str = "registry.example/tools:1";

const OURS: &str = "app.kubernetes.io/name=kube-ebpf-proxy";
const NODE_STEPS: &str = "app.kubernetes.io/name=kube-ebpf-proxy-errand";

fn lab() -> Builder {
    Lab::builder().api_server().no_proxy()
}

struct Cluster<'a> {
    lab: &'a Lab,
    real: RealCluster<'a>,
    /// One on each node. They are the clients too.
    pods: [Pod; 2],
    web: Service,
    /// Where the administrator has unpacked the tarball. Every host sees it.
    folder: TempDir,
}

impl<'a> Cluster<'a> {
    fn start(lab: &'a Lab) -> Self {
        let pods = lab.two_nodes().map(|node| node.pod("web"));
        let web = lab.service("web").with_node_port().endpoints(pods.each_ref().map(Pod::endpoint));
        lab.apply(&web);

        let folder = tempfile::tempdir().unwrap();
        let place = folder.path().display().to_string();
        let tarball =
            format!("{place}/kube-ebpf-proxy-{VERSION}-{}-linux.tar.gz", env::consts::ARCH);
        let tools = format!("{place}/tools.tar");
        let real = thread::scope(|scope| {
            scope.spawn(|| {
                let mut pack = Command::new(xtask_binary());
                succeed(pack.args(["dist", "--output", &tarball, "--binary"]).arg(agent_binary()))
                    .unwrap();
                pack_tools(&tools, KUBE_PROXY_IMAGE);
            });
            // This also verifies that privileged pods are confined to their node's cgroup.
            RealCluster::start(lab)
        });
        real.import_image(&tools, KUBE_PROXY_IMAGE, &[TOOLS_IMAGE]);

        let desk = lab.router();
        add_programs(desk, &["kubectl", "helm"]);
        let unpack = manual::script(MIGRATION, "tar -xzf");
        desk.sh(&format!("cd '{place}'\n{unpack}"));
        let import = manual::script(MIGRATION, "images import");
        // The lab has no registry, so each node gives the image the name that it would have there.
        let tag =
            format!("ctr -n k8s.io images tag docker.io/library/kube-ebpf-proxy:{VERSION} {IMAGE}");
        for node in lab.nodes() {
            add_programs(node, &["ctr"]);
            node.sh(&format!("cd '{place}'\n{import}{tag}"));
        }
        Self { lab, real, pods, web, folder }
    }

    /// A script as the administrator runs it: in the tarball's folder, with the guide's variables.
    fn in_folder(&self, script: &str) -> String {
        let variables = manual::script(MIGRATION, "export PATH");
        format!("cd '{}'\n{variables}{script}", self.folder.path().display())
    }

    /// A shell on the administrator's machine.
    fn shell(&self, script: &str) -> Command {
        let mut shell = self.real.as_admin("sh");
        shell.args(["-ec", &self.in_folder(script)]);
        shell
    }

    /// Returns all that it printed.
    fn attempt(&self, script: &str) -> Result<String> {
        let began = Instant::now();
        // Helm and kubectl would wait for longer than a test should.
        let output = self
            .real
            .as_admin("timeout")
            .args(["240", "sh", "-ec", &self.in_folder(&format!("exec 2>&1\n{script}"))])
            .output()?;
        let printed = String::from_utf8(output.stdout)?;
        eprintln!("$ {script} # {:.1?}\n{printed}", began.elapsed());
        ensure!(output.status.success(), "{printed}");
        Ok(printed)
    }

    #[track_caller]
    fn run(&self, script: &str) -> String {
        self.attempt(script).expect(script)
    }

    #[track_caller]
    fn follow(&self, page: &'static str, part: &str) -> String {
        self.run(manual::script(page, part))
    }

    #[track_caller]
    fn assert_refused(&self, script: &str, part: &str) {
        let said = self.attempt(script).expect_err(script).to_string();
        assert!(said.contains(part), "{said}");
    }

    fn get(&self, path: &str) -> Value {
        serde_json::from_str(&self.lab.api_server().request("GET", path, None).unwrap()).unwrap()
    }

    fn daemon_set(&self, name: &str) -> Value {
        self.get(&format!("/apis/apps/v1/namespaces/kube-system/daemonsets/{name}"))
    }

    fn load(&self) -> Load<'_> {
        let nodes = self.lab.nodes().iter().zip(&self.pods);
        nodes.fold(Load::default().rate(40), |load, (node, pod)| {
            load.service(&self.web, node, &[pod, node, self.lab.outside()], &["web"])
        })
    }

    /// Waits until a proxy has the node's ports, and serves its pod.
    #[track_caller]
    fn wait_for_proxy(&self, node: &Node, mode: &str) {
        eventually(&format!("the {mode} proxy on {}", node.name()), || {
            let answer = node.http_get(http::local(METRICS_PORT), "/proxyMode")?;
            ensure!(answer.body == mode, "it is {}", answer.body);
            Ok(())
        });
        for family in Family::BOTH {
            self.lab.outside().wait_for_answer(Protocol::Udp, self.web.node_port(node.ip(family)));
        }
    }

    #[track_caller]
    fn assert_no_pod(&self, selector: &str) {
        for node in self.lab.nodes() {
            assert_eq!(self.real.pods(node, selector).unwrap(), [] as [Value; 0]);
        }
    }

    #[track_caller]
    fn assert_nothing_is_installed(&self) {
        self.lab.nodes().iter().for_each(assert_clean);
        let kinds = "sa,svc,validatingadmissionpolicies,roles,rolebindings,clusterroles,clusterrolebindings,configmaps,ds,jobs,pods";
        wait_until("our objects to go", || {
            !self
                .real
                .kubectl(&["get", kinds, "--all-namespaces", "--output=name"])
                .unwrap()
                .contains("kube-ebpf-proxy")
        });
    }
}

impl Drop for Cluster<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            let _ = self.attempt(
                "kubectl get pods -A -o wide
                 for pod in $(kubectl -n kube-system get pods -o name); do
                     echo $pod; kubectl -n kube-system logs --tail=12 $pod || true
                 done",
            );
        }
    }
}

#[track_caller]
fn assert_clean(node: &Node) {
    let state = "find /sys/fs/bpf -name 'kube*'; bpftool cgroup show /sys/fs/cgroup; cat /proc/sys/net/ipv4/conf/lo/accept_local";
    assert_eq!(node.sh(state), "0\n", "on {}", node.name());
}

fn has_rules_of_kube_proxy(node: &Node) -> bool {
    let rules = node.sh("iptables-save; ip6tables-save; nft list tables");
    rules.contains("KUBE-SERVICES") || rules.contains(" kube-proxy")
}

/// The size of the conntrack table is the machine's, and a privileged pod could change it.
fn assert_spares_the_machine(objects: &[Value]) {
    let in_pod = "/spec/template/metadata/annotations/kube-ebpf-proxy.io~1config";
    let text = objects
        .iter()
        .find_map(|it| it.pointer("/data/config.conf").or(it.pointer(in_pod))?.as_str());
    let config = &parse(text.expect("a configuration"))[0];
    assert!(config["conntrack"]["maxPerCore"] == 0 && config["oomScoreAdj"] == 0, "{config}");
}

fn parse(yaml: &str) -> Vec<Value> {
    serde_saphyr::from_str_multiple_with_options(yaml, Default::default()).unwrap()
}

fn list(items: Vec<Value>) -> String {
    json!({ "apiVersion": "v1", "kind": "List", "items": items }).to_string()
}

#[test]
fn nodes_move_one_by_one_again_after_an_upgrade_and_back() {
    let lab = lab().start();
    let cluster = Cluster::start(&lab);
    cluster.start_kubeadms_kube_proxy();
    cluster.migrate_and_go_back();
}

#[test]
fn slow_the_image_is_swapped_and_swapped_back() {
    let lab = lab().start();
    let cluster = Cluster::start(&lab);
    cluster.start_kubeadms_kube_proxy();
    cluster.swap_the_image_and_back();
}

#[test]
fn the_installer_installs_hardens_and_uninstalls_and_a_reader_finds_a_dead_backend() {
    let lab = lab().start();
    let cluster = Cluster::start(&lab);
    cluster.install_beside_a_static_pod();
    cluster.harden_and_add_a_reader();
    cluster.find_a_dead_backend_by_names();
    cluster.assert_the_reader_can_only_read();
    cluster.a_wrong_setting_stops_at_the_first_node();
    cluster.uninstall();
}

#[test]
fn slow_the_chart_installs_upgrades_and_uninstalls() {
    let lab = lab().start();
    let cluster = Cluster::start(&lab);
    cluster.use_the_chart();
    cluster.use_the_chart_hardened_in_another_namespace();
}
