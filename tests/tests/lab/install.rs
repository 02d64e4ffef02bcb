//! The image and the installer, on a node with a real kubelet.

use std::{net::Ipv4Addr, process::Command, thread};

use anyhow::ensure;
use serde_json::{Value, json};
use tests::{
    BUSYBOX_IMAGE, Echo, Family, HEALTH_PORT, Lab, METRICS_PORT, Node, Outcome, Protocol, RealNode,
    SILENCE, Service,
    addresses::{POD_RANGE, SERVICE_RANGE},
    agent_binary, eventually, kubernetes_binary,
    load::Load,
    succeed, wait_until, xtask_binary,
};

const IMAGE: &str = concat!("kube-ebpf-proxy:", env!("CARGO_PKG_VERSION"));
const OURS: &str = "app.kubernetes.io/name=kube-ebpf-proxy";
const NO_HOST_BPFFS: &str = "restarts will not be seamless";

#[test]
fn install_restart_uninstall_and_swap_the_image() {
    let lab = Lab::builder().nodes(1).api_server().no_proxy().start();
    let node = &lab.nodes()[0];
    // While it has no proxy, the node would redirect the client outside to the router for good.
    node.sysctls(&[("ipv4/conf/all/send_redirects", "0"), ("ipv4/conf/eth0/send_redirects", "0")]);
    let backend = node.pod("echo");
    let echo = lab.service("echo").with_node_port().endpoints([backend.endpoint()]);
    lab.apply(&echo);

    let real = thread::scope(|scope| {
        scope.spawn(|| {
            let mut pack = Command::new(xtask_binary());
            pack.args(["image", "--binary"]).arg(agent_binary());
            succeed(pack.arg("--output").arg(node.path("/run/image.tar"))).unwrap();
        });
        // This also verifies that privileged pods are confined to the node's cgroup.
        RealNode::start(&lab, node)
    });
    real.import_image("/run/image.tar");
    let kube_proxy = apply_kubeadms_addon_but_its_daemon_set(&lab, &real);
    real.apply(&workload().to_string());
    let client = real.ready_pod("app=client", None);
    let cluster = Cluster { lab: &lab, node, real, client, echo };

    cluster.assert_unserved();
    let agent = cluster.install();
    cluster.assert_served();
    cluster.restart_under_load(&agent);
    cluster.uninstall();
    cluster.assert_unserved();
    cluster.swap_image(kube_proxy);
    cluster.assert_served();
}

struct Cluster<'a> {
    lab: &'a Lab,
    node: &'a Node,
    real: RealNode<'a>,
    client: Value,
    echo: Service,
}

impl Cluster<'_> {
    fn agent(&self, arguments: &[&str]) -> anyhow::Result<String> {
        succeed(self.real.as_admin(agent_binary()).args(arguments))
    }

    fn get(&self, path: &str) -> Value {
        serde_json::from_str(&self.lab.api_server().request("GET", path, None).unwrap()).unwrap()
    }

    /// Returns the agent's pod.
    fn install(&self) -> Value {
        let manifest = self.agent(&["install", "--print-manifest"]).unwrap();
        assert_spares_the_machine(&parse(&manifest));

        // As when kube-proxy still runs.
        let taken = [HEALTH_PORT, METRICS_PORT].map(|port| {
            Echo::start(self.node, "other", Protocol::Tcp, (Ipv4Addr::UNSPECIFIED, port).into())
        });
        self.agent(&["install", "--image", IMAGE]).unwrap();
        let pod = self.real.ready_pod(OURS, None);
        drop(taken);
        wait_until("the agent to take the health port over", || {
            self.node.health("/healthz").is_ok_and(|response| response.status == 200)
        });

        let config = |name| {
            self.get(&format!("/api/v1/namespaces/kube-system/configmaps/{name}"))["data"]
                ["config.conf"]
                .take()
        };
        assert_eq!(config("kube-ebpf-proxy"), config("kube-proxy"));
        self.agent(&["install"]).unwrap();
        let set = self.get("/apis/apps/v1/namespaces/kube-system/daemonsets/kube-ebpf-proxy");
        assert_eq!(set["metadata"]["generation"], 1, "installing again changed the DaemonSet");

        wait_until("the agent's Event", || {
            let events = self.get("/api/v1/events?fieldSelector=reportingComponent=kube-proxy");
            events["items"][0]["reason"] == "Starting"
        });
        let log = self.real.log(&pod).unwrap();
        assert!(!log.contains("forbidden") && !log.contains(NO_HOST_BPFFS), "{log}");
        pod
    }

    fn assert_served(&self) {
        let api_server = SERVICE_RANGE.nth(1).v4;
        for (url, answer) in
            [(web_url(), "hello"), (format!("https://{api_server}/version"), "gitVersion")]
        {
            eventually(&format!("a pod to reach {url}"), || {
                let body = self.real.exec(&self.client, &format!("timeout 10 wget -qO- {url}"))?;
                ensure!(body.contains(answer), "it answered {body}");
                Ok(())
            });
        }
        for family in Family::BOTH {
            self.lab.outside().wait_for_answer(Protocol::Udp, self.echo.cluster_ip(family));
        }
    }

    fn assert_unserved(&self) {
        for client in [self.node, self.lab.outside()] {
            let outcome = client.probe(Protocol::Tcp, self.echo.cluster_ip(Family::V4), SILENCE);
            assert_eq!(outcome, Outcome::Dropped, "from {}", client.name());
        }
    }

    fn restart_under_load(&self, agent: &Value) {
        let requests = format!(
            "for i in $(seq 2000); do
                 timeout 60 wget -qO- {} 2>&1 || echo lost
                 [ -e /stop ] && exit
                 touch /begun; usleep 100000
             done; echo ended early",
            web_url()
        );
        let in_client = |script| self.real.exec(&self.client, script);
        let clients = [self.node, self.lab.outside()];
        let load = Load::default().rate(40).service(&self.echo, self.node, &clients, &["echo"]);
        let answers = thread::scope(|scope| {
            let answers = scope.spawn(|| in_client(&requests));
            eventually("the pod's requests to begin", || in_client("test -e /begun"));
            let report = load.during(|_| {
                let restart =
                    ["--namespace=kube-system", "rollout", "restart", "ds/kube-ebpf-proxy"];
                self.real.kubectl(&restart).unwrap();
                self.real.ready_pod(OURS, Some(agent));
            });
            in_client("touch /stop").unwrap();
            report.assert_nothing_lost();
            answers.join().unwrap().unwrap()
        });
        assert!(
            answers.lines().count() > 1 && answers.lines().all(|it| it == "hello"),
            "{answers}"
        );
    }

    fn uninstall(&self) {
        let links = self.node.sh("for link in /sys/fs/bpf/kube-ebpf-proxy/links/*; do
                 bpftool link show pinned $link | sed -n '1s/:.*//p'
             done");
        assert!(links.lines().count() >= 8, "{links}");
        let labels = json!({ "kubernetes.io/os": "linux" });
        let metadata = json!({ "name": "node-down", "labels": labels });
        let down = json!({ "apiVersion": "v1", "kind": "Node", "metadata": metadata });
        self.lab.apply_object(&down);

        let error = self.agent(&["uninstall"]).unwrap_err().to_string();
        assert!(error.contains("cleaned node node-a\n"), "{error}");
        assert!(error.contains("node-down: the node is not ready"), "{error}");

        assert!(!self.node.path("/sys/fs/bpf/kube-ebpf-proxy").exists());
        for id in links.lines() {
            wait_until("a link to be freed", || {
                succeed(self.node.command("bpftool").args(["link", "show", "id", id])).is_err()
            });
        }
        assert!(!self.node.sh("bpftool cgroup show /sys/fs/cgroup; bpftool net").contains("kep_"));
        let sysctls = "cd /proc/sys/net/ipv4/conf/lo; cat accept_local route_localnet";
        assert_eq!(self.node.sh(sysctls), self.lab.outside().sh(sysctls));

        self.lab.delete_object(&down);
        self.agent(&["uninstall"]).unwrap();
        let kinds = "serviceaccounts,clusterroles,clusterrolebindings,configmaps,daemonsets";
        let left = self.real.kubectl(&["get", kinds, "--all-namespaces", "--output=name"]).unwrap();
        assert!(!left.contains("kube-ebpf-proxy"), "{left}");
        assert_eq!(self.real.pods("app.kubernetes.io/name").unwrap(), [] as [Value; 0]);
    }

    fn swap_image(&self, mut kube_proxy: Value) {
        kube_proxy["spec"]["template"]["spec"]["containers"][0]["image"] = IMAGE.into();
        self.real.apply(&kube_proxy.to_string());
        let pod = self.real.ready_pod("k8s-app=kube-proxy", None);
        wait_until("the agent in kubeadm's DaemonSet to be ready", || {
            self.node.health("/readyz").is_ok_and(|response| response.status == 200)
        });
        let log = self.real.log(&pod).unwrap();
        assert!(log.contains(NO_HOST_BPFFS), "{log}");
    }
}

/// Returns the DaemonSet, whose own image the lab lacks.
fn apply_kubeadms_addon_but_its_daemon_set(lab: &Lab, real: &RealNode) -> Value {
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
networking: {{podSubnet: '{}'}}
---
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
conntrack: {{maxPerCore: 0}}
oomScoreAdj: 0
",
        lab.api_server().address().ip(),
        POD_RANGE.v4,
    );
    lab.router().write("/run/kubeadm.yaml", config);
    let mut kubeadm = real.as_admin(kubernetes_binary("kubeadm"));
    kubeadm.args(["init", "phase", "addon", "kube-proxy", "--print-manifest"]);
    kubeadm.args(["--config=/run/kubeadm.yaml", "--kubeconfig=/run/admin.conf"]);
    let objects = parse(&succeed(&mut kubeadm).unwrap());
    assert_spares_the_machine(&objects);
    let (mut set, others): (Vec<_>, _) =
        objects.into_iter().partition(|it| it["kind"] == "DaemonSet");
    real.apply(&list(others).to_string());
    set.remove(0)
}

/// The size of the conntrack table is the machine's, and a privileged pod could change it.
fn assert_spares_the_machine(objects: &[Value]) {
    let text = objects.iter().find_map(|object| object["data"]["config.conf"].as_str());
    let config = &parse(text.expect("a ConfigMap"))[0];
    assert!(config["conntrack"]["maxPerCore"] == 0 && config["oomScoreAdj"] == 0, "{config}");
}

fn parse(yaml: &str) -> Vec<Value> {
    serde_saphyr::from_str_multiple_with_options(yaml, Default::default()).unwrap()
}

fn list(items: Vec<Value>) -> Value {
    json!({ "apiVersion": "v1", "kind": "List", "items": items })
}

const WEB: u32 = 200;

fn web_url() -> String {
    format!("http://{}/", SERVICE_RANGE.nth(WEB).v4)
}

fn workload() -> Value {
    let deployment = |name: &str, script: &str| {
        let labels = json!({ "app": name });
        let container =
            json!({ "name": name, "image": BUSYBOX_IMAGE, "command": ["sh", "-c", script] });
        let template =
            json!({ "metadata": { "labels": labels }, "spec": { "containers": [container] } });
        json!({
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": { "name": name },
            "spec": { "selector": { "matchLabels": labels }, "template": template },
        })
    };
    let service = json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": { "name": "web" },
        "spec": {
            "clusterIP": SERVICE_RANGE.nth(WEB).v4,
            "selector": { "app": "web" },
            "ports": [{ "port": 80, "targetPort": 8080 }],
        },
    });
    let web = deployment("web", "echo hello >index.html; exec httpd -f -p 8080");
    list(vec![deployment("client", "exec sleep 86400"), web, service])
}
