//! The objects of an installation. The chart and the manifest in `deploy/` say the same.

use std::{fmt, str::FromStr};

use http::Uri;
use serde_json::{Value, json};

pub const NAME: &str = "kube-ebpf-proxy";
pub const NAMESPACE: &str = "kube-system";
pub const IMAGE: &str = concat!("kube-ebpf-proxy:", env!("CARGO_PKG_VERSION"));
pub const NAME_LABEL: &str = "app.kubernetes.io/name";
pub const CLEANUP: &str = "kube-ebpf-proxy-cleanup";

/// kubeadm's names, so that its configuration file needs no change.
const CONFIG_FOLDER: &str = "/var/lib/kube-proxy";
pub const CONFIG_KEY: &str = "config.conf";
pub const KUBECONFIG_KEY: &str = "kubeconfig.conf";

pub const MASTER_FLAG: &str = "--master=";
const AGENT: &str = "/usr/local/bin/proxy-agent";
/// The health port will not do for the probe: it is kube-proxy's for as long as that runs.
const READYZ_PORT: u16 = 10266;

/// It names the token's file, so the agent follows rotation. `--master` adds the address.
const KUBECONFIG: &str = "\
apiVersion: v1
kind: Config
current-context: default
contexts:
- name: default
  context: {cluster: default, user: default}
clusters:
- name: default
  cluster:
    certificate-authority: /var/run/secrets/kubernetes.io/serviceaccount/ca.crt
users:
- name: default
  user:
    tokenFile: /var/run/secrets/kubernetes.io/serviceaccount/token
";

pub fn kubeconfig_path() -> String {
    format!("{CONFIG_FOLDER}/{KUBECONFIG_KEY}")
}

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    ServiceAccount,
    ClusterRole,
    ClusterRoleBinding,
    ConfigMap,
    DaemonSet,
}

impl Kind {
    /// Each comes before those that need it.
    pub const ALL: [Self; 5] = [
        Self::ServiceAccount,
        Self::ClusterRole,
        Self::ClusterRoleBinding,
        Self::ConfigMap,
        Self::DaemonSet,
    ];

    fn api_version(self) -> &'static str {
        match self {
            Self::ServiceAccount | Self::ConfigMap => "v1",
            Self::ClusterRole | Self::ClusterRoleBinding => "rbac.authorization.k8s.io/v1",
            Self::DaemonSet => "apps/v1",
        }
    }

    fn namespace(self) -> Option<&'static str> {
        (!matches!(self, Self::ClusterRole | Self::ClusterRoleBinding)).then_some(NAMESPACE)
    }

    pub fn path(self, name: &str) -> String {
        let version = self.api_version();
        let root = if version == "v1" { "api" } else { "apis" };
        let scope = self.namespace().map(|name| format!("namespaces/{name}/")).unwrap_or_default();
        format!("/{root}/{version}/{scope}{}s/{name}", format!("{self:?}").to_lowercase())
    }
}

/// An address of the API server, to which a token may be sent.
#[derive(Clone, Debug)]
pub struct ServerUrl(Uri);

impl ServerUrl {
    pub fn is_loopback(&self) -> bool {
        let host = self.0.host().unwrap_or_default();
        host == "localhost" || host == "[::1]" || host.starts_with("127.")
    }
}

impl FromStr for ServerUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // The kubelet would expand a `$`.
        let url = text.parse::<Uri>().ok().filter(|_| !text.contains(['$', '@']));
        url.filter(|url| url.scheme_str() == Some("https") && url.host() != Some(""))
            .map(Self)
            .ok_or_else(|| format!("{text:?} is not an address like https://HOST:PORT"))
    }
}

impl fmt::Display for ServerUrl {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.0.to_string().trim_end_matches('/'))
    }
}

/// All that differs between installations.
pub struct Settings {
    pub image: String,
    pub api_server: ServerUrl,
    /// The text of a `KubeProxyConfiguration`.
    pub config: String,
    /// Entries of the container's `env`.
    pub proxy_variables: Vec<Value>,
}

impl Settings {
    pub fn object(&self, kind: Kind) -> Value {
        let labels = json!({ NAME_LABEL: NAME });
        let mut object = match kind {
            Kind::ServiceAccount => json!({}),
            Kind::ClusterRole => json!({ "rules": [
                rule("", &["nodes", "services"], &["list", "watch"]),
                rule("discovery.k8s.io", &["endpointslices"], &["list", "watch"]),
                rule("events.k8s.io", &["events"], &["create"]),
            ]}),
            Kind::ClusterRoleBinding => json!({
                "roleRef": {
                    "apiGroup": "rbac.authorization.k8s.io",
                    "kind": "ClusterRole",
                    "name": NAME,
                },
                "subjects": [{ "kind": "ServiceAccount", "name": NAME, "namespace": NAMESPACE }],
            }),
            Kind::ConfigMap => {
                json!({ "data": { CONFIG_KEY: self.config, KUBECONFIG_KEY: KUBECONFIG } })
            }
            Kind::DaemonSet => json!({ "spec": {
                "selector": { "matchLabels": labels },
                "template": { "metadata": { "labels": labels }, "spec": self.agent_pod() },
            }}),
        };
        object["apiVersion"] = kind.api_version().into();
        object["kind"] = format!("{kind:?}").into();
        object["metadata"] = json!({ "name": NAME, "labels": labels });
        if let Some(namespace) = kind.namespace() {
            object["metadata"]["namespace"] = namespace.into();
        }
        object
    }

    fn agent_pod(&self) -> Value {
        let volumes = [
            // The node's own, whichever cgroup namespace the runtime gives the container.
            Volume {
                source: host_path("cgroup", "/sys/fs/cgroup"),
                mount: json!({ "name": "cgroup", "mountPath": "/sys/fs/cgroup", "readOnly": true }),
            },
            Volume {
                source: json!({ "name": "config", "configMap": { "name": NAME } }),
                mount: json!({ "name": "config", "mountPath": CONFIG_FOLDER, "readOnly": true }),
            },
        ];
        let node_name = json!({
            "name": "NODE_NAME",
            "valueFrom": { "fieldRef": { "fieldPath": "spec.nodeName" } },
        });
        let container = json!({
            "image": self.image,
            "command": [
                AGENT,
                format!("--config={CONFIG_FOLDER}/{CONFIG_KEY}"),
                "--hostname-override=$(NODE_NAME)",
                format!("{MASTER_FLAG}{}", self.api_server),
                format!("--readyz-bind-address=127.0.0.1:{READYZ_PORT}"),
            ],
            "env": ([&[node_name], &self.proxy_variables[..]].concat()),
            "readinessProbe": {
                "httpGet": { "host": "127.0.0.1", "port": READYZ_PORT, "path": "/readyz" },
                "periodSeconds": 2,
                "timeoutSeconds": 5,
            },
        });
        let mut pod = privileged_pod(container, volumes);
        pod["serviceAccountName"] = NAME.into();
        pod["nodeSelector"] = json!({ "kubernetes.io/os": "linux" });
        pod
    }
}

/// A pod that runs `--cleanup` once. It keeps what `agent`, the spec of the agents' pods or `null`,
/// says about pulling the image, and its variables, which may move the pins.
pub fn cleanup_pod(node: &str, image: &str, agent: &Value) -> Value {
    let container = json!({
        "image": image,
        "imagePullPolicy": agent["containers"][0]["imagePullPolicy"],
        "command": [AGENT, "--cleanup"],
        "env": agent["containers"][0]["env"],
    });
    let mut spec = privileged_pod(container, []);
    spec["imagePullSecrets"] = agent["imagePullSecrets"].clone();
    spec["nodeName"] = node.into();
    spec["restartPolicy"] = "Never".into();
    spec["automountServiceAccountToken"] = false.into();
    let metadata =
        json!({ "generateName": format!("{CLEANUP}-"), "labels": { NAME_LABEL: CLEANUP } });
    json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec })
}

fn rule(group: &str, resources: &[&str], verbs: &[&str]) -> Value {
    json!({ "apiGroups": [group], "resources": resources, "verbs": verbs })
}

struct Volume {
    source: Value,
    mount: Value,
}

fn host_path(name: &str, path: &str) -> Value {
    json!({ "name": name, "hostPath": { "path": path, "type": "Directory" } })
}

fn privileged_pod(mut container: Value, volumes: impl IntoIterator<Item = Volume>) -> Value {
    // If the node has no BPF file system, the one that the agent mounts must outlive the pod.
    let bpffs = Volume {
        source: host_path("bpffs", "/sys/fs/bpf"),
        mount: json!({
            "name": "bpffs",
            "mountPath": "/sys/fs/bpf",
            "mountPropagation": "Bidirectional",
        }),
    };
    let (sources, mounts): (Vec<_>, Vec<_>) =
        [bpffs].into_iter().chain(volumes).map(|volume| (volume.source, volume.mount)).unzip();
    container["name"] = "proxy-agent".into();
    container["securityContext"] = json!({ "privileged": true });
    container["terminationMessagePolicy"] = "FallbackToLogsOnError".into();
    container["volumeMounts"] = mounts.into();
    json!({
        "containers": [container],
        "hostNetwork": true,
        "priorityClassName": "system-node-critical",
        "tolerations": [{ "operator": "Exists" }],
        "volumes": sources,
    })
}
