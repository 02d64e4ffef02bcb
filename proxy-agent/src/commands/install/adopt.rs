//! Chooses each setting: from the command line, an earlier installation, kube-proxy or a default.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use clap::builder::NonEmptyStringValueParser;
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{ConfigMap, Container, LocalObjectReference, PodSpec},
};
use kube::ResourceExt;

use super::{
    api::Api,
    kube_proxy::{Adopted, KubeProxy, parse, proxy_variables},
    objects::{
        CONFIG_ANNOTATION, CONFIG_KEY, IMAGE, KUBE_SYSTEM, MASTER_FLAG, NAME, READER_FLAG,
        ServerUrl, Settings, kubeconfig_path,
    },
    placement::{Scope, pod_of},
    pods::{Privilege, proxy_of, tolerate_all, words_of},
    tell,
};
use crate::config::{Config, arguments};

const DEFAULTS: &str = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration";

/// What the command line says.
#[derive(Debug, Default, clap::Args)]
pub struct Choices {
    /// The agent's image [default: the installed one, or else this version's]
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    pub image: Option<String>,

    /// Where nodes reach the API server without a Service [default: the installed address, or
    /// else kube-proxy's, or else the kubeconfig's]
    #[arg(long, value_name = "URL")]
    pub api_server: Option<ServerUrl>,

    /// A KubeProxyConfiguration for the agents [default: the installed one, or else kube-proxy's
    /// settings]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,

    /// A Secret in kube-system with which nodes pull the image [default: the installed ones, or else
    /// kube-proxy's]
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    pub image_pull_secret: Vec<String>,

    /// Run the agent with only the capabilities that it needs, and a read-only root [default: as
    /// installed, or else false]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true")]
    pub hardened: Option<bool>,

    /// Add the read-only role kube-ebpf-proxy-reader, and its listener on each node [default: as
    /// installed, or else false]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true")]
    pub reader: Option<bool>,
}

impl Choices {
    pub fn are_empty(&self) -> bool {
        self.image.is_none()
            && self.api_server.is_none()
            && self.config.is_none()
            && self.image_pull_secret.is_empty()
            && self.hardened.or(self.reader).is_none()
    }
}

/// `None` if there are no names.
pub fn pull_secrets(names: &[String]) -> Option<Vec<LocalObjectReference>> {
    let secrets =
        Vec::from_iter(names.iter().map(|name| LocalObjectReference { name: name.clone() }));
    (!secrets.is_empty()).then_some(secrets)
}

/// What the cluster holds already.
#[derive(Default)]
pub struct Existing {
    pub daemon_set: Option<DaemonSet>,
    pub config_map: Option<ConfigMap>,
    pub kube_proxy: Option<Adopted>,
    /// Where the installer reached the API server.
    pub url: String,
}

/// Only the chart can choose another namespace.
fn is_helms(set: &DaemonSet) -> bool {
    set.annotations().contains_key("meta.helm.sh/release-name")
        || set.namespace().is_some_and(|it| it != KUBE_SYSTEM)
}

impl Existing {
    pub async fn read(api: &Api, kube_proxy: &KubeProxy) -> Result<Self> {
        Ok(Self {
            daemon_set: api.local().get(NAME).await?,
            config_map: api.local().get(NAME).await?,
            kube_proxy: match kube_proxy.pod() {
                Some(pod) => Some(Adopted::read(api, pod).await?),
                None => None,
            },
            url: api.url.clone(),
        })
    }

    /// The settings to install. Their scope is the installed one, or else no node.
    pub fn settings(&self, choices: &Choices) -> Result<Settings> {
        ensure!(
            !self.daemon_set.as_ref().is_some_and(is_helms),
            "Helm has installed the agent, so change it with `helm upgrade`"
        );
        let installed = self.container();
        let adopted = self.kube_proxy.as_ref().map(Adopted::settings).transpose();
        let server = adopted.iter().flatten().find_map(|(_, server)| server.clone());
        let kube_proxy = self.kube_proxy.as_ref().and_then(|it| it.container().ok());
        let image = choices.image.clone().or(installed.and_then(|it| it.image.clone()));
        let kube_proxys_pod = self.kube_proxy.as_ref().map(|it| &it.pod);
        let secrets_of = |pod: Option<&PodSpec>| pod?.image_pull_secrets.clone();
        // A static pod's tolerations say nothing of other nodes.
        let tolerating = self.pod().or(kube_proxys_pod.filter(|pod| pod.node_name.is_none()));
        let privilege =
            choices.hardened.map(|it| if it { Privilege::Hardened } else { Privilege::Full });
        let had_reader =
            installed.into_iter().flat_map(words_of).any(|it| it.starts_with(READER_FLAG));
        Ok(Settings {
            pull_secrets: pull_secrets(&choices.image_pull_secret)
                .or(secrets_of(self.pod()))
                .or(secrets_of(kube_proxys_pod)),
            tolerations: tolerating
                .map_or(Some(vec![tolerate_all()]), |pod| pod.tolerations.clone()),
            privilege: privilege.or(installed.map(Privilege::of)).unwrap_or(Privilege::Full),
            has_reader: choices.reader.unwrap_or(had_reader),
            mounted_config: self.config_in_map().filter(|_| self.may_mount_config()).cloned(),
            image: image.unwrap_or(IMAGE.into()),
            config: self.config(choices, adopted.map(|it| it.map(|(text, _)| text)))?,
            api_server: choices.api_server.clone().map_or_else(|| self.api_server(server), Ok)?,
            variables: installed.or(kube_proxy).map(proxy_variables).unwrap_or_default(),
            scope: self.daemon_set.as_ref().map_or(Scope::NOWHERE, Scope::of),
        })
    }

    fn pod(&self) -> Option<&PodSpec> {
        pod_of(self.daemon_set.as_ref()?)
    }

    fn container(&self) -> Option<&Container> {
        proxy_of(self.pod()?)
    }

    fn config_in_pod(&self) -> Option<&String> {
        let template = &self.daemon_set.as_ref()?.spec.as_ref()?.template;
        template.metadata.as_ref()?.annotations.as_ref()?.get(CONFIG_ANNOTATION)
    }

    /// Earlier releases kept the settings here.
    fn config_in_map(&self) -> Option<&String> {
        self.config_map.as_ref()?.data.as_ref()?.get(CONFIG_KEY)
    }

    /// Whether a pod of such a release may still run.
    fn may_mount_config(&self) -> bool {
        let Some(set) = &self.daemon_set else { return false };
        let is_rolled_out = set.status.as_ref().is_some_and(|it| {
            it.observed_generation == set.metadata.generation
                && it.updated_number_scheduled.unwrap_or(0) == it.current_number_scheduled
        });
        self.config_in_pod().is_none() || !is_rolled_out
    }

    fn api_server(&self, kube_proxys: Option<String>) -> Result<ServerUrl> {
        let mut command = self.container().into_iter().flat_map(words_of);
        let (origin, url) =
            match (command.find_map(|word| word.strip_prefix(MASTER_FLAG)), kube_proxys) {
                (Some(url), _) => ("the installed DaemonSet", url.to_owned()),
                (None, Some(url)) => ("kube-proxy's pod", url),
                (None, None) => {
                    // A loopback address is usually a tunnel, or a port that is published for the
                    // administrator alone.
                    ensure!(
                        !self.url.parse().is_ok_and(|url: ServerUrl| url.is_loopback()),
                        "nodes may not reach the API server at {}; pass --api-server",
                        self.url
                    );
                    ("the kubeconfig", self.url.clone())
                }
            };
        let url =
            url.parse().map_err(|cause| anyhow!("in {origin}, {cause}; pass --api-server"))?;
        tell(&format!("using the API server {url}, from {origin}"));
        Ok(url)
    }

    fn config(&self, choices: &Choices, kube_proxys: Result<Option<String>>) -> Result<String> {
        if let Some(path) = &choices.config {
            // The file is checked here, so that a bad one reaches no node.
            let config = Config::load(&arguments::flags(&["--config", &path.to_string_lossy()])?)?;
            return with_our_kubeconfig(config.file_text());
        }
        if let Some(installed) = self.config_in_pod().or(self.config_in_map()) {
            tell("keeping the installed settings");
            return Ok(installed.clone());
        }
        let adopted = kube_proxys.and_then(|text| {
            match text {
                Some(_) => tell("adopting kube-proxy's settings"),
                None => tell(
                    "found no pod of kube-proxy, so using default settings, which lack clusterCIDR",
                ),
            }
            with_our_kubeconfig(text.as_deref().unwrap_or(DEFAULTS))
        });
        adopted.context(
            "cannot adopt kube-proxy's settings; write them in a file, and pass it with --config",
        )
    }
}

/// A file that names our kubeconfig already, as kubeadm's does, stays as it was written.
fn with_our_kubeconfig(text: &str) -> Result<String> {
    let mut config = parse(text)?;
    ensure!(config["kind"] == "KubeProxyConfiguration", "it is not a KubeProxyConfiguration");
    let connection = &mut config["clientConnection"];
    ensure!(connection.is_object() || connection.is_null(), "clientConnection has no fields");
    if connection["kubeconfig"] == kubeconfig_path() {
        return Ok(text.into());
    }
    connection["kubeconfig"] = kubeconfig_path().into();
    Ok(serde_saphyr::to_string(&config)?)
}
