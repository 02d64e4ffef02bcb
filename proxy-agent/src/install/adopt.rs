//! Chooses each setting: from the command line, an earlier installation, kube-proxy or a default.

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Value, json};
use serde_saphyr::DuplicateKeyPolicy;

use super::{
    api::Api,
    objects::{
        CONFIG_KEY, IMAGE, KUBECONFIG_KEY, Kind, MASTER_FLAG, NAME, NAMESPACE, ServerUrl, Settings,
        kubeconfig_path,
    },
    tell,
};
use crate::printable::Printable;

const KUBE_PROXY: &str = "kube-proxy";
const PROXY_VARIABLES: [&str; 6] =
    ["HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy"];

/// What the cluster holds already. A missing object is `null`.
#[derive(Default)]
pub struct Existing {
    pub daemon_set: Value,
    pub config_map: Value,
    pub kube_proxy_config_map: Value,
    /// Where the installer reached the API server.
    pub url: String,
}

impl Existing {
    pub async fn read(api: &Api) -> Result<Self> {
        Ok(Self {
            daemon_set: api.get(&Kind::DaemonSet.path(NAME)).await?,
            config_map: api.get(&Kind::ConfigMap.path(NAME)).await?,
            kube_proxy_config_map: api.get(&Kind::ConfigMap.path(KUBE_PROXY)).await?,
            url: api.url.clone(),
        })
    }

    pub fn settings(
        &self,
        image: Option<String>,
        api_server: Option<ServerUrl>,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Settings> {
        let installed = self.container()["image"].as_str();
        Ok(Settings {
            image: image.unwrap_or_else(|| installed.unwrap_or(IMAGE).into()),
            api_server: api_server.map_or_else(|| self.api_server(), Ok)?,
            config: self.config()?,
            proxy_variables: self.proxy_variables(variable),
        })
    }

    fn container(&self) -> &Value {
        &self.daemon_set["spec"]["template"]["spec"]["containers"][0]
    }

    fn api_server(&self) -> Result<ServerUrl> {
        let mut command = self.container()["command"].as_array().into_iter().flatten();
        let installed = command.find_map(|word| word.as_str()?.strip_prefix(MASTER_FLAG));
        let (origin, url) = match (installed, self.kube_proxy_server()) {
            (Some(url), _) => ("the installed DaemonSet", url.to_owned()),
            (None, Some(url)) => ("kube-proxy's ConfigMap", url),
            (None, None) => {
                // Usually a tunnel, or a port that is published for the administrator alone.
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

    fn kube_proxy_server(&self) -> Option<String> {
        let files = &self.kube_proxy_config_map["data"];
        let text = files[KUBECONFIG_KEY].as_str().or(files["kubeconfig"].as_str())?;
        let kubeconfig = parse(text).ok()?;
        let named = |list: &str, name: &Value| {
            let list = kubeconfig[list].as_array()?;
            list.iter().find(|entry| entry["name"] == *name).or(list.first())
        };
        let context = named("contexts", &kubeconfig["current-context"]).unwrap_or(&Value::Null);
        let cluster = named("clusters", &context["context"]["cluster"])?;
        Some(cluster["cluster"]["server"].as_str()?.into())
    }

    fn config(&self) -> Result<String> {
        if let Some(installed) = self.config_map["data"][CONFIG_KEY].as_str() {
            tell(&format!("keeping the settings in the ConfigMap {NAME}"));
            return Ok(installed.into());
        }
        let Some(text) = self.kube_proxy_config_map["data"][CONFIG_KEY].as_str() else {
            tell(&format!("using default settings; change them in the ConfigMap {NAME}"));
            return with_our_kubeconfig(
                "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration",
            );
        };
        tell("adopting the settings in kube-proxy's ConfigMap");
        with_our_kubeconfig(text).with_context(|| {
            format!(
                "cannot adopt {CONFIG_KEY}; repair it in the ConfigMap {NAMESPACE}/{KUBE_PROXY}"
            )
        })
    }

    /// The installer's own, as with kubeadm. If it has none, the installed ones stay.
    fn proxy_variables(&self, variable: impl Fn(&str) -> Option<String>) -> Vec<Value> {
        let passed_on = PROXY_VARIABLES.into_iter().filter_map(|name| {
            let value = variable(name).filter(|value| !value.is_empty())?;
            tell(&format!("passing on {name}"));
            // The kubelet expands `$(NAME)`, and reads `$$` as `$`.
            Some(json!({ "name": name, "value": value.replace('$', "$$") }))
        });
        let passed_on: Vec<_> = passed_on.collect();
        if !passed_on.is_empty() {
            return passed_on;
        }
        let installed = self.container()["env"].as_array().into_iter().flatten();
        let is_proxy = |entry: &&Value| PROXY_VARIABLES.iter().any(|name| entry["name"] == *name);
        installed.filter(is_proxy).cloned().collect()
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

/// As lenient as kube-proxy.
fn parse(text: &str) -> Result<Value> {
    let options = serde_saphyr::options! { duplicate_keys: DuplicateKeyPolicy::LastWins };
    let documents: Vec<Value> = serde_saphyr::from_str_multiple_with_options(text, options)
        .map_err(|error| anyhow!("{}", Printable(&error.to_string())))?;
    Ok(documents.into_iter().next().unwrap_or_default())
}
