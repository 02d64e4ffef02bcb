//! kube-proxy's settings, from its pod's command, volumes and variables.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Context, Result, anyhow};
use k8s_openapi::api::core::v1::{
    ConfigMap, Container, KeyToPath, PodSpec, ServiceAccount, Volume,
};
use kube::config::Kubeconfig;
use serde_json::Value;
use serde_saphyr::DuplicateKeyPolicy;

use super::command;
use crate::{
    commands::install::{
        api::Api,
        objects::{ServerUrl, Variables},
        pods::proxy_of,
    },
    config::{Config, arguments},
    kubeconfig::{self, PROXY_VARIABLES},
    util::printable::Printable,
};

/// A pod of kube-proxy, with the ConfigMaps that it mounts.
pub struct Adopted {
    pub pod: PodSpec,
    pub config_maps: BTreeMap<String, ConfigMap>,
}

impl Adopted {
    pub async fn read(api: &Api, pod: &PodSpec) -> Result<Self> {
        let mut config_maps = BTreeMap::new();
        for (name, _) in pod.volumes.iter().flatten().flat_map(sources) {
            config_maps.extend(api.system().get(name).await?.map(|found| (name.to_owned(), found)));
        }
        let mut pod = pod.clone();
        // Admission gives a pod without pull secrets those of its ServiceAccount.
        if let Some(name) =
            pod.service_account_name.as_ref().filter(|_| pod.image_pull_secrets.is_none())
        {
            let account = api.system::<ServiceAccount>().get(name).await?;
            pod.image_pull_secrets = account.and_then(|it| it.image_pull_secrets);
        }
        Ok(Self { pod, config_maps })
    }

    pub fn container(&self) -> Result<&Container> {
        proxy_of(&self.pod).context("kube-proxy's pod has no container")
    }

    /// The text of a `KubeProxyConfiguration`, and the API server's address if the pod has one.
    pub fn settings(&self) -> Result<(String, Option<String>)> {
        let words = command::flags(self.container()?);
        let flags = arguments::flags(&Vec::from_iter(words.iter().map(String::as_str))).map_err(
            |error| anyhow!("{}", Printable(error.to_string().lines().next().unwrap_or_default())),
        )?;
        let text = match flags.config() {
            Some(path) => self
                .file(path)
                .map(String::from)
                .with_context(|| format!("it reads {path:?}, which is in no ConfigMap"))?,
            None => serde_saphyr::to_string(&Config::load(&flags)?.for_any_node())?,
        };
        // A loopback address in one node's static pod is ignored, since other nodes may have no API
        // server of their own.
        let is_for_all = |url: &String| {
            self.pod.node_name.is_none() || !url.parse().is_ok_and(|it: ServerUrl| it.is_loopback())
        };
        let master = flags.master().cloned().filter(is_for_all);
        let server = master
            .or_else(|| self.server_in_kubeconfig(&text))
            .or_else(|| self.server_in_variables());
        Ok((text, server))
    }

    fn server_in_kubeconfig(&self, config: &str) -> Option<String> {
        let config = parse(config).ok()?;
        let text = self.file(config["clientConnection"]["kubeconfig"].as_str()?.as_ref())?;
        kubeconfig::cluster(&Kubeconfig::from_yaml(text).ok()?).ok()?.server.clone()
    }

    fn server_in_variables(&self) -> Option<String> {
        let variables = self.container().ok()?.env.as_ref()?;
        let value = |name| variables.iter().find(|it| it.name == name)?.value.as_deref();
        let (host, port) = (value("KUBERNETES_SERVICE_HOST")?, value("KUBERNETES_SERVICE_PORT"));
        let host = if host.contains(':') { format!("[{host}]") } else { host.into() };
        Some(format!("https://{host}:{}", port.unwrap_or("443")))
    }

    /// A file that the container has from a ConfigMap.
    fn file(&self, path: &Path) -> Option<&str> {
        let mounts = self.container().ok()?.volume_mounts.iter().flatten();
        let holders =
            mounts.filter_map(|mount| Some((mount, path.strip_prefix(&mount.mount_path).ok()?)));
        let (mount, rest) = holders.min_by_key(|(_, rest)| rest.components().count())?;
        let inside = Path::new(mount.sub_path.as_deref().unwrap_or_default()).join(rest);
        let volume = self.pod.volumes.iter().flatten().find(|volume| volume.name == mount.name)?;
        sources(volume).find_map(|(name, items)| {
            let files = self.config_maps.get(name)?.data.as_ref()?;
            let key = match items {
                Some(items) => &items.iter().find(|item| inside == Path::new(&item.path))?.key,
                None => files.keys().find(|key| inside == Path::new(key))?,
            };
            files.get(key).map(String::as_str)
        })
    }
}

/// The ConfigMaps of a volume, each with the names that it gives its keys.
fn sources(volume: &Volume) -> impl Iterator<Item = (&str, Option<&Vec<KeyToPath>>)> {
    let parts =
        volume.projected.iter().flat_map(|it| &it.sources).flatten().flat_map(|it| &it.config_map);
    let whole = volume.config_map.iter().map(|it| (&*it.name, it.items.as_ref()));
    whole.chain(parts.map(|it| (&*it.name, it.items.as_ref())))
}

/// The variables that choose an HTTP proxy, and the `envFrom` sources that may hold more.
pub fn proxy_variables(container: &Container) -> Variables {
    let listed = container.env.iter().flatten().filter(|it| PROXY_VARIABLES.contains(&&*it.name));
    Variables { listed: listed.cloned().collect(), sources: container.env_from.clone() }
}

/// Parses a configuration as leniently as kube-proxy does.
pub fn parse(text: &str) -> Result<Value> {
    let options = serde_saphyr::options! { duplicate_keys: DuplicateKeyPolicy::LastWins };
    let documents: Vec<Value> = serde_saphyr::from_str_multiple_with_options(text, options)
        .map_err(|error| anyhow!("{}", Printable(&error.to_string())))?;
    Ok(documents.into_iter().next().unwrap_or_default())
}
