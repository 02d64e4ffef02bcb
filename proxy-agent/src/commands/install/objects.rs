//! The objects of an installation. The chart and the manifest in `deploy/` say the same.

use std::{collections::BTreeMap, fmt, str::FromStr};

use http::Uri;
use k8s_openapi::{
    api::{
        apps::v1::{DaemonSet, DaemonSetSpec},
        core::v1::*,
        rbac::v1::{ClusterRole, ClusterRoleBinding, PolicyRule, RoleRef, Subject},
    },
    apimachinery::pkg::{
        api::resource::Quantity,
        apis::meta::v1::{LabelSelector, ObjectMeta},
        util::intstr::IntOrString,
    },
};

use super::placement::{self, Scope};

pub const NAME: &str = "kube-ebpf-proxy";
pub const NAMESPACE: &str = "kube-system";
pub const IMAGE: &str = concat!("kube-ebpf-proxy:", env!("CARGO_PKG_VERSION"));
pub const NAME_LABEL: &str = "app.kubernetes.io/name";

/// The paths are kubeadm's, so that its configuration file needs no change.
const CONFIG_FOLDER: &str = "/var/lib/kube-proxy";
pub const CONFIG_KEY: &str = "config.conf";
pub const KUBECONFIG_KEY: &str = "kubeconfig.conf";

pub const MASTER_FLAG: &str = "--master=";
pub const AGENT: &str = "/usr/local/bin/proxy-agent";
/// The readiness probe has its own port, because kube-proxy holds the health port while it runs.
const READYZ_PORT: u16 = 10266;

/// The kubeconfig names the token's file, so the agent follows rotation. `--master` adds the address.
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
    pub variables: Variables,
    pub scope: Scope,
}

/// What a container's environment has, beside the node's name.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Variables {
    pub listed: Vec<EnvVar>,
    pub sources: Option<Vec<EnvFromSource>>,
}

fn labels() -> Option<BTreeMap<String, String>> {
    one(NAME_LABEL, NAME)
}

pub fn one(key: &str, value: &str) -> Option<BTreeMap<String, String>> {
    Some([(key.into(), value.into())].into())
}

pub fn texts(texts: &[&str]) -> Vec<String> {
    texts.iter().map(|&text| text.into()).collect()
}

fn global() -> ObjectMeta {
    ObjectMeta { name: Some(NAME.into()), labels: labels(), ..ObjectMeta::default() }
}

fn local() -> ObjectMeta {
    ObjectMeta { namespace: Some(NAMESPACE.into()), ..global() }
}

pub fn service_account() -> ServiceAccount {
    ServiceAccount { metadata: local(), ..ServiceAccount::default() }
}

pub fn cluster_role() -> ClusterRole {
    let rule = |group, resources: &[&str], verbs: &[&str]| PolicyRule {
        api_groups: Some(texts(&[group])),
        resources: Some(texts(resources)),
        verbs: texts(verbs),
        ..PolicyRule::default()
    };
    let rules = vec![
        rule("", &["nodes", "services"], &["list", "watch"]),
        rule("discovery.k8s.io", &["endpointslices"], &["list", "watch"]),
        rule("events.k8s.io", &["events"], &["create"]),
    ];
    ClusterRole { metadata: global(), rules: Some(rules), aggregation_rule: None }
}

pub fn cluster_role_binding() -> ClusterRoleBinding {
    let account = Subject {
        kind: "ServiceAccount".into(),
        name: NAME.into(),
        namespace: Some(NAMESPACE.into()),
        api_group: None,
    };
    let role_ref = RoleRef {
        api_group: "rbac.authorization.k8s.io".into(),
        kind: "ClusterRole".into(),
        name: NAME.into(),
    };
    ClusterRoleBinding { metadata: global(), role_ref, subjects: Some(vec![account]) }
}

impl Settings {
    pub fn config_map(&self) -> ConfigMap {
        let files =
            [(CONFIG_KEY.into(), self.config.clone()), (KUBECONFIG_KEY.into(), KUBECONFIG.into())];
        ConfigMap { metadata: local(), data: Some(files.into()), ..ConfigMap::default() }
    }

    pub fn daemon_set(&self) -> DaemonSet {
        let template = PodTemplateSpec {
            metadata: Some(ObjectMeta { labels: labels(), ..ObjectMeta::default() }),
            spec: Some(self.agent_pod()),
        };
        let selector = LabelSelector { match_labels: labels(), match_expressions: None };
        let spec = DaemonSetSpec { selector, template, ..DaemonSetSpec::default() };
        DaemonSet { metadata: local(), spec: Some(spec), status: None }
    }

    pub fn agent_pod(&self) -> PodSpec {
        let field = ObjectFieldSelector { field_path: "spec.nodeName".into(), api_version: None };
        let node_name = EnvVar {
            name: "NODE_NAME".into(),
            value_from: Some(EnvVarSource { field_ref: Some(field), ..EnvVarSource::default() }),
            value: None,
        };
        let readyz = HTTPGetAction {
            host: Some("127.0.0.1".into()),
            port: IntOrString::Int(READYZ_PORT.into()),
            path: Some("/readyz".into()),
            ..HTTPGetAction::default()
        };
        let requests = [("cpu", "50m"), ("memory", "128Mi")]
            .map(|(name, it)| (name.into(), Quantity(it.into())));
        let container = Container {
            image: Some(self.image.clone()),
            command: Some(vec![
                AGENT.into(),
                format!("--config={CONFIG_FOLDER}/{CONFIG_KEY}"),
                "--hostname-override=$(NODE_NAME)".into(),
                format!("{MASTER_FLAG}{}", self.api_server),
                format!("--readyz-bind-address=127.0.0.1:{READYZ_PORT}"),
            ]),
            env: Some([&[node_name], &self.variables.listed[..]].concat()),
            env_from: self.variables.sources.clone(),
            readiness_probe: Some(Probe {
                http_get: Some(readyz),
                period_seconds: Some(2),
                timeout_seconds: Some(5),
                ..Probe::default()
            }),
            resources: Some(ResourceRequirements {
                requests: Some(requests.into()),
                ..ResourceRequirements::default()
            }),
            ..Container::default()
        };
        let source =
            ConfigMapVolumeSource { name: NAME.into(), ..ConfigMapVolumeSource::default() };
        let config = Mounted::new(
            "config",
            CONFIG_FOLDER,
            Volume { config_map: Some(source), ..Volume::default() },
        );
        PodSpec {
            service_account_name: Some(NAME.into()),
            node_selector: one("kubernetes.io/os", "linux"),
            affinity: Some(placement::affinity(Some(self.scope.for_agent()))),
            ..privileged_pod(
                container,
                Mounted::for_agent().into_iter().chain([config.read_only()]),
            )
        }
    }
}

/// A volume, and its place in the container.
pub struct Mounted(Volume, VolumeMount);

impl Mounted {
    fn new(name: &str, path: &str, source: Volume) -> Self {
        let mount =
            VolumeMount { name: name.into(), mount_path: path.into(), ..VolumeMount::default() };
        Self(Volume { name: name.into(), ..source }, mount)
    }

    pub fn from_host(name: &str, path: &str, kind: Option<&str>) -> Self {
        let source = HostPathVolumeSource { path: path.into(), type_: kind.map(Into::into) };
        Self::new(name, path, Volume { host_path: Some(source), ..Volume::default() })
    }

    pub fn read_only(mut self) -> Self {
        self.1.read_only = Some(true);
        self
    }

    pub fn for_agent() -> [Self; 2] {
        let mut bpffs = Self::from_host("bpffs", "/sys/fs/bpf", Some("Directory"));
        // If the node has no BPF file system, the one that the agent mounts must outlive the pod.
        bpffs.1.mount_propagation = Some("Bidirectional".into());
        // The node's own cgroups are mounted, since the runtime may give the container a cgroup
        // namespace.
        [bpffs, Self::from_host("cgroup", "/sys/fs/cgroup", Some("Directory")).read_only()]
    }
}

/// A pod that any node takes.
pub fn critical_pod(container: Container) -> PodSpec {
    let container = Container {
        name: "proxy-agent".into(),
        termination_message_policy: Some("FallbackToLogsOnError".into()),
        ..container
    };
    PodSpec {
        containers: vec![container],
        priority_class_name: Some("system-node-critical".into()),
        tolerations: Some(vec![Toleration {
            operator: Some("Exists".into()),
            ..Toleration::default()
        }]),
        ..PodSpec::default()
    }
}

pub fn privileged_pod(container: Container, volumes: impl IntoIterator<Item = Mounted>) -> PodSpec {
    let (sources, mounts) =
        volumes.into_iter().map(|Mounted(source, mount)| (source, mount)).unzip();
    let container = Container {
        security_context: Some(SecurityContext {
            privileged: Some(true),
            ..SecurityContext::default()
        }),
        volume_mounts: Some(mounts),
        ..container
    };
    PodSpec { host_network: Some(true), volumes: Some(sources), ..critical_pod(container) }
}

/// The container of either proxy.
pub fn proxy_of(pod: &PodSpec) -> Option<&Container> {
    let named = pod.containers.iter().find(|it| ["proxy-agent", "kube-proxy"].contains(&&*it.name));
    named.or(pod.containers.first())
}

pub fn image_of(pod: &PodSpec) -> Option<&str> {
    proxy_of(pod)?.image.as_deref()
}

pub fn words_of(container: &Container) -> impl Iterator<Item = &str> {
    container.command.iter().chain(&container.args).flatten().map(String::as_str)
}
