//! Nodes that run real pods: containerd and a kubelet on each, with a scheduler and the controllers.

mod image;

use std::{ffi::OsStr, fs, os::unix::fs::MetadataExt, process::Command};

use anyhow::{Result, ensure};
pub use image::pack_tools;
use serde_json::{Value, json};

use crate::{ApiServer, Daemon, Host, Lab, Node, concurrently, eventually, kubernetes_binary};

/// On the nodes from the start. By default it waits for `SIGTERM`.
pub const BUSYBOX_IMAGE: &str = "docker.io/lab/busybox:1";
/// On each node.
pub const STATIC_PODS: &str = "/run/node/manifests";

pub(crate) const KUBECONFIG: &str = "/run/admin.conf";
const CONTROLLERS: &str = "daemonset,deployment,replicaset,job,endpoint,endpointslice,garbagecollector,\
    nodelifecycle,serviceaccount,root-ca-cert-publisher";
/// The places before this one in the node's range are left to [`Node::pod`].
const FIRST_POD: u32 = 100;

/// Its pods have IPv4 addresses only, and end with their nodes.
pub struct RealCluster<'a> {
    daemons: Vec<Daemon>,
    lab: &'a Lab,
}

impl<'a> RealCluster<'a> {
    /// Returns once a pod has run on each node. The lab needs an API server.
    ///
    /// A privileged pod can write the machine's `/proc/sys`, so the configuration of a proxy in one
    /// must set `conntrack.maxPerCore` and `oomScoreAdj` to 0.
    pub fn start(lab: &'a Lab) -> Self {
        let admin = ApiServer::kubeconfig(lab.api_server().address(), ApiServer::ADMIN_TOKEN);
        lab.router().write(KUBECONFIG, &admin);
        let kubeconfig = &format!("--kubeconfig={KUBECONFIG}");
        let alone = [kubeconfig, "--leader-elect=false", "--secure-port=0"];
        let controllers = [
            &format!("--controllers={CONTROLLERS}"),
            "--root-ca-file=/run/certificates/apiserver.crt",
            "--node-monitor-period=1s",
        ];
        let daemons = vec![
            spawn(lab.router(), "kube-scheduler", &alone),
            spawn(lab.router(), "kube-controller-manager", &[alone, controllers].concat()),
        ];
        let mut real = Self { daemons, lab };
        let of_nodes = concurrently(usize::MAX, lab.nodes(), |node| {
            node.write(KUBECONFIG, &admin);
            node.sh(include_str!("prepare.sh"));
            node.write("/run/node/containerd.toml", include_str!("containerd.toml"));
            node.write("/run/node/kubelet.yaml", include_str!("kubelet.yaml"));
            node.write("/run/node/cni/lab.conflist", pod_network(node).to_string());
            let containerd = spawn(node, "containerd", &["--config=/run/node/containerd.toml"]);
            image::pack_busybox(node, "/run/node/busybox.tar");
            import(node, "/run/node/busybox.tar");
            let address = &format!("--node-ip={}", node.ips());
            let kubelet =
                spawn(node, "kubelet", &[kubeconfig, address, "--config=/run/node/kubelet.yaml"]);
            real.check_confinement(node);
            [containerd, kubelet]
        });
        real.daemons.extend(of_nodes.into_iter().flatten());
        real
    }

    /// Loads an archive of the machine's into every node, and gives its image more names.
    pub fn import_image(&self, archive: &str, name: &str, aliases: &[&str]) {
        concurrently(usize::MAX, self.lab.nodes(), |node| {
            import(node, archive);
            ctr(node, &[&["tag", name], aliases].concat()).unwrap();
        });
    }

    pub fn as_admin(&self, program: impl AsRef<OsStr>) -> Command {
        as_admin(self.lab, program)
    }

    pub fn kubectl(&self, arguments: &[&str]) -> Result<String> {
        succeed(self.as_admin(kubernetes_binary("kubectl")).args(arguments))
    }

    /// Applies objects in YAML or JSON.
    #[track_caller]
    pub fn apply(&self, manifest: &str) {
        self.lab.router().write("/run/manifest", manifest);
        self.kubectl(&["apply", "--validate=false", "--filename=/run/manifest"]).unwrap();
    }

    /// The pods of all namespaces that are on a node and match a label selector.
    pub fn pods(&self, node: &Node, selector: &str) -> Result<Vec<Value>> {
        let node = node.name();
        let path =
            format!("/api/v1/pods?fieldSelector=spec.nodeName={node}&labelSelector={selector}");
        let mut list: Value =
            serde_json::from_str(&self.lab.api_server().request("GET", &path, None)?)?;
        Ok(serde_json::from_value(list["items"].take())?)
    }

    /// Waits until the selector matches one pod of a node, which is ready.
    #[track_caller]
    pub fn ready_pod(&self, node: &Node, selector: &str) -> Value {
        eventually(&format!("a ready pod with {selector}"), || {
            let mut pods = self.pods(node, selector)?;
            ensure!(pods.len() == 1, "there are {}", pods.len());
            let pod = pods.remove(0);
            let mut conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
            let ready = conditions.any(|it| it["type"] == "Ready" && it["status"] == "True");
            ensure!(ready, "{}\n{:?}", pod["status"], self.log(&pod));
            Ok(pod)
        })
    }

    pub fn log(&self, pod: &Value) -> Result<String> {
        let (namespace, name) = name_of(pod);
        let path = format!("/api/v1/namespaces/{namespace}/pods/{name}/log");
        self.lab.api_server().request("GET", &path, None)
    }

    /// Runs a script in a pod, and returns what it printed.
    pub fn exec(&self, pod: &Value, script: &str) -> Result<String> {
        let (namespace, name) = name_of(pod);
        self.kubectl(&["exec", "--namespace", namespace, name, "--", "sh", "-c", script])
    }

    /// An agent in a privileged pod attaches to the cgroup2 mount that it finds. Whether that comes
    /// from the runtime or from a host path, it must be the node's and not the machine's.
    fn check_confinement(&self, node: &Node) {
        let script = "awk '$3 ~ /^cgroup/ { print $2 }' /proc/mounts | xargs stat -c '%n %i'";
        let spec = json!({
            "nodeName": node.name(),
            "hostNetwork": true,
            "restartPolicy": "Never",
            "volumes": [{ "name": "cgroup", "hostPath": { "path": "/sys/fs/cgroup" } }],
            "containers": [{
                "name": "check",
                "image": BUSYBOX_IMAGE,
                "command": ["sh", "-c", script],
                "securityContext": { "privileged": true },
                "volumeMounts": [{ "name": "cgroup", "mountPath": "/host-path" }],
            }],
        });
        let pod = json!({ "metadata": { "name": node.name(), "labels": { "app": "check" } }, "spec": spec });
        eventually("the default ServiceAccount", || {
            self.lab.api_server().request("POST", "/api/v1/namespaces/default/pods", Some(&pod))
        });
        let log = eventually("the first pod to run", || {
            let pod = self.pods(node, "app=check")?.pop().unwrap_or_default();
            ensure!(pod["status"]["phase"] == "Succeeded", "its status is {}", pod["status"]);
            self.log(&pod)
        });
        let inode = fs::metadata(node.cgroup()).expect("finding the node's cgroup").ino();
        let mut mounts: Vec<_> = log.lines().collect();
        mounts.sort_unstable();
        let expected = ["/host-path", "/sys/fs/cgroup"].map(|path| format!("{path} {inode}"));
        assert_eq!(mounts, expected, "a privileged pod sees a cgroup that is not its node's");
    }
}

/// A command on the router, with the administrator's `KUBECONFIG` and no HTTP proxy.
pub(crate) fn as_admin(lab: &Lab, program: impl AsRef<OsStr>) -> Command {
    let mut command = lab.router().command(program);
    without_proxy(&mut command).env("KUBECONFIG", KUBECONFIG).env("HOME", "/run");
    command
}

fn import(node: &Node, archive: &str) {
    eventually("containerd to import an image", || ctr(node, &["import", archive]));
}

fn ctr(node: &Node, arguments: &[&str]) -> Result<String> {
    succeed(
        node.command(kubernetes_binary("ctr"))
            .args(["--namespace=k8s.io", "images"])
            .args(arguments),
    )
}

fn name_of(pod: &Value) -> (&str, &str) {
    let field = |name| pod["metadata"][name].as_str().expect("a pod from the API server");
    (field("namespace"), field("name"))
}

fn pod_network(node: &Node) -> Value {
    let range = node.pod_range();
    let ipam = json!({
        "type": "host-local",
        "ranges": [[{ "subnet": range.v4, "rangeStart": range.nth(FIRST_POD).v4 }]],
        "routes": [{ "dst": "0.0.0.0/0" }],
    });
    json!({ "cniVersion": "0.4.0", "name": "lab", "plugins": [{ "type": "ptp", "ipam": ipam }] })
}

pub(crate) fn spawn(host: &Host, program: &str, arguments: &[&str]) -> Daemon {
    let path = kubernetes_binary(program);
    // containerd looks for its shim on the PATH.
    let script = r#"PATH=${0%/*}:$PATH exec "$0" "$@""#;
    let mut command = host.command("sh");
    without_proxy(&mut command).args(["-c", script]).arg(path).args(arguments);
    Daemon::spawn(program, &mut command).terse()
}

fn without_proxy(command: &mut Command) -> &mut Command {
    for name in ["http_proxy", "https_proxy", "no_proxy"] {
        command.env_remove(name).env_remove(name.to_uppercase());
    }
    command
}

/// Runs a command, and returns what it printed. A failure carries its complaints.
pub fn succeed(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}
