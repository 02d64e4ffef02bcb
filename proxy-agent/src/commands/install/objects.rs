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

use super::{
    placement::{self, Scope},
    pods::{Mounted, Privilege},
};

pub const NAME: &str = "kube-ebpf-proxy";
pub const KUBE_SYSTEM: &str = "kube-system";
pub const IMAGE: &str = concat!("kube-ebpf-proxy:", env!("CARGO_PKG_VERSION"));
pub const NAME_LABEL: &str = "app.kubernetes.io/name";

/// The paths are kubeadm's, so that its configuration file needs no change.
const CONFIG_FOLDER: &str = "/var/lib/kube-proxy";
pub const CONFIG_KEY: &str = "config.conf";
/// Each pod carries its configuration, so a bad one reaches only the first that is replaced.
pub const CONFIG_ANNOTATION: &str = "kube-ebpf-proxy.io/config";
const KUBECONFIG_KEY: &str = "kubeconfig.conf";

pub const MASTER_FLAG: &str = "--master=";
pub const AGENT: &str = "/usr/local/bin/proxy-agent";
/// The readiness probe has its own port, because kube-proxy holds the health port while it runs.
const READYZ_PORT: u16 = 10266;
pub const READER_FLAG: &str = "--reader-bind-address=";
pub const READER_PORT: u16 = 10268;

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
    /// An IPv6 address has no brackets here.
    pub fn host(&self) -> &str {
        self.0.host().unwrap_or_default().trim_matches(['[', ']'])
    }

    pub fn is_loopback(&self) -> bool {
        let host = self.host();
        host == "localhost" || host == "::1" || host.starts_with("127.")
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
    pub pull_secrets: Option<Vec<LocalObjectReference>>,
    pub tolerations: Option<Vec<Toleration>>,
    pub privilege: Privilege,
    /// Whether there is a read-only role, and its listener.
    pub has_reader: bool,
    /// The text that running pods still read from the ConfigMap. A change would restart all at once.
    pub mounted_config: Option<String>,
}

/// What a container's environment has, beside the node's name.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Variables {
    pub listed: Vec<EnvVar>,
    pub sources: Option<Vec<EnvFromSource>>,
}

pub fn labels() -> Option<BTreeMap<String, String>> {
    one(NAME_LABEL, NAME)
}

pub fn one(key: &str, value: &str) -> Option<BTreeMap<String, String>> {
    Some([(key.into(), value.into())].into())
}

pub fn texts(texts: &[&str]) -> Vec<String> {
    texts.iter().map(|&text| text.into()).collect()
}

pub fn global() -> ObjectMeta {
    ObjectMeta { name: Some(NAME.into()), labels: labels(), ..ObjectMeta::default() }
}

pub fn local() -> ObjectMeta {
    ObjectMeta { namespace: Some(KUBE_SYSTEM.into()), ..global() }
}

pub fn service_account() -> ServiceAccount {
    ServiceAccount { metadata: local(), ..ServiceAccount::default() }
}

pub fn rule(group: &str, resources: &[&str], verbs: &[&str]) -> PolicyRule {
    PolicyRule {
        api_groups: Some(texts(&[group])),
        resources: Some(texts(resources)),
        verbs: texts(verbs),
        ..PolicyRule::default()
    }
}

pub fn cluster_role_binding() -> ClusterRoleBinding {
    let account = Subject {
        kind: "ServiceAccount".into(),
        name: NAME.into(),
        namespace: Some(KUBE_SYSTEM.into()),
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
    pub fn cluster_role(&self) -> ClusterRole {
        let mut rules = vec![
            rule("", &["nodes", "services"], &["list", "watch"]),
            rule("discovery.k8s.io", &["endpointslices"], &["list", "watch"]),
            rule("events.k8s.io", &["events"], &["create"]),
        ];
        rules.extend(
            self.has_reader.then(|| rule("authentication.k8s.io", &["tokenreviews"], &["create"])),
        );
        ClusterRole { metadata: global(), rules: Some(rules), aggregation_rule: None }
    }

    pub fn config_map(&self) -> ConfigMap {
        let mut files = BTreeMap::from([(KUBECONFIG_KEY.into(), KUBECONFIG.into())]);
        files.extend(self.mounted_config.clone().map(|text| (CONFIG_KEY.into(), text)));
        ConfigMap { metadata: local(), data: Some(files), ..ConfigMap::default() }
    }

    pub fn daemon_set(&self) -> DaemonSet {
        let annotations = one(CONFIG_ANNOTATION, &self.config);
        let template = PodTemplateSpec {
            metadata: Some(ObjectMeta { labels: labels(), annotations, ..ObjectMeta::default() }),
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
            command: Some(
                [
                    AGENT.into(),
                    format!("--config={CONFIG_FOLDER}/{CONFIG_KEY}"),
                    "--hostname-override=$(NODE_NAME)".into(),
                    format!("{MASTER_FLAG}{}", self.api_server),
                    format!("--readyz-bind-address=127.0.0.1:{READYZ_PORT}"),
                ]
                .into_iter()
                .chain(self.has_reader.then(|| format!("{READER_FLAG}[::]:{READER_PORT}")))
                .collect(),
            ),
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
        let config = Mounted::new("config", CONFIG_FOLDER, config_volume()).read_only();
        PodSpec {
            service_account_name: Some(NAME.into()),
            node_selector: one("kubernetes.io/os", "linux"),
            affinity: Some(placement::affinity(Some(self.scope.for_agent()))),
            image_pull_secrets: self.pull_secrets.clone(),
            tolerations: self.tolerations.clone(),
            ..self.privilege.agent_pod(container, [config])
        }
    }
}

fn config_volume() -> Volume {
    let item = KeyToPath { key: KUBECONFIG_KEY.into(), path: KUBECONFIG_KEY.into(), mode: None };
    let kubeconfig =
        ConfigMapProjection { name: NAME.into(), items: Some(vec![item]), optional: None };
    let field_path = format!("metadata.annotations['{CONFIG_ANNOTATION}']");
    let config = DownwardAPIVolumeFile {
        path: CONFIG_KEY.into(),
        field_ref: Some(ObjectFieldSelector { field_path, api_version: None }),
        ..DownwardAPIVolumeFile::default()
    };
    let config = DownwardAPIProjection { items: Some(vec![config]) };
    let sources = vec![
        VolumeProjection { config_map: Some(kubeconfig), ..VolumeProjection::default() },
        VolumeProjection { downward_api: Some(config), ..VolumeProjection::default() },
    ];
    let projected = ProjectedVolumeSource { sources: Some(sources), default_mode: None };
    Volume { projected: Some(projected), ..Volume::default() }
}
