//! The API server, as the administrator.

use std::{fmt::Debug, path::Path, time::Duration};

use anyhow::{Context, Result, anyhow};
use k8s_openapi::{
    NamespaceResourceScope,
    api::core::v1::{Node, Pod},
};
use kube::{
    Client, Resource, ResourceExt,
    api::{DeleteParams, ListParams, LogParams, Patch, PatchParams, PostParams},
    config::Kubeconfig,
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};

use super::objects::{NAME, NAMESPACE, ServerUrl};
use crate::{
    kubeconfig, source,
    util::{duration::GoDuration, printable::Printable},
};

const PATIENCE: Duration = Duration::from_secs(70);
const POLL: Duration = Duration::from_millis(500);

pub struct Api {
    client: Client,
    pub url: String,
}

pub trait Object:
    Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Serialize
{
}
impl<K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Serialize> Object for K {}

/// The objects of one kind.
pub struct Objects<'a, K> {
    api: kube::Api<K>,
    url: &'a str,
}

impl Api {
    pub fn connect(path: Option<&Path>) -> Result<Self> {
        let file = path.map_or_else(Kubeconfig::read, Kubeconfig::read_from).map_err(Into::into);
        let config = file.and_then(|file| kubeconfig::settings(&file, None));
        let config = config.context("no cluster: pass --kubeconfig, or set KUBECONFIG")?;
        let url = config.cluster_url.to_string();
        Ok(Self { client: config.try_into().context("cannot set up the API client")?, url })
    }

    /// Connects with the credentials of the pod that this process runs in.
    pub fn inside(server: &ServerUrl) -> Result<Self> {
        let url = server.to_string();
        Ok(Self { client: source::api::client(None, Some(&url))?, url })
    }

    /// The objects in the agent's namespace.
    pub fn local<K: Object<Scope = NamespaceResourceScope>>(&self) -> Objects<'_, K> {
        self.within(NAMESPACE)
    }

    pub fn within<K: Object<Scope = NamespaceResourceScope>>(
        &self,
        namespace: &str,
    ) -> Objects<'_, K> {
        Objects { api: kube::Api::namespaced(self.client.clone(), namespace), url: &self.url }
    }

    pub fn global<K: Object>(&self) -> Objects<'_, K> {
        Objects { api: kube::Api::all(self.client.clone()), url: &self.url }
    }

    /// The Linux nodes that have these labels.
    pub async fn nodes(&self, labels: &str) -> Result<Vec<Node>> {
        let labels = format!("kubernetes.io/os=linux,{labels}");
        self.global().list(labels.trim_end_matches(','), "").await
    }

    pub async fn pods_on(&self, node: &str) -> Result<Vec<Pod>> {
        self.local().list("", &format!("spec.nodeName={node}")).await
    }
}

impl<K: Object> Objects<'_, K> {
    pub async fn get(&self, name: &str) -> Result<Option<K>> {
        self.call("read", name, self.api.get_opt(name)).await
    }

    pub async fn list(&self, labels: &str, fields: &str) -> Result<Vec<K>> {
        let filter = ListParams::default().labels(labels).fields(fields);
        Ok(self.call("list", labels, self.api.list(&filter)).await?.items)
    }

    pub async fn create(&self, object: &K) -> Result<K> {
        self.call("create", &object.name_any(), self.api.create(&PostParams::default(), object))
            .await
    }

    /// Creates or updates. Fields that others added stay.
    pub async fn apply(&self, object: &K) -> Result<()> {
        let (name, as_owner) = (object.name_any(), PatchParams::apply(NAME).force());
        self.call("apply", &name, self.api.patch(&name, &as_owner, &Patch::Apply(object))).await?;
        super::tell(&format!("applied {} {name}", K::kind(&())));
        Ok(())
    }

    /// Applies a JSON merge patch, which also keeps the fields that our types lack.
    pub async fn change(&self, name: &str, patch: Value) -> Result<()> {
        let (options, patch) = (PatchParams::default(), Patch::Merge(patch));
        self.call("change", name, self.api.patch(name, &options, &patch)).await.map(drop)
    }

    /// Returns whether there was something to delete.
    pub async fn delete(&self, name: &str) -> Result<bool> {
        let deleting = async {
            match self.api.delete(name, &DeleteParams::default()).await {
                Err(kube::Error::Api(status)) if status.code == 404 => Ok(false),
                outcome => outcome.map(|_| true),
            }
        };
        self.call("delete", name, deleting).await
    }

    /// Deletes without waiting for a kubelet, which may be gone.
    pub async fn purge(&self, labels: &str, fields: &str) -> Result<()> {
        let at_once = DeleteParams::default().grace_period(0);
        let filter = ListParams::default().labels(labels).fields(fields);
        self.call("delete", labels, self.api.delete_collection(&at_once, &filter)).await.map(drop)
    }

    async fn call<T>(
        &self,
        verb: &str,
        name: &str,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<T> {
        let cause = match timeout(PATIENCE, request).await {
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(kube::Error::Api(status))) => format!("{}: {}", status.code, status.message),
            Ok(Err(error)) => format!("{:#}", anyhow!(error)),
            Err(_) => "no answer".into(),
        };
        let (kind, url) = (K::plural(&()), self.url.trim_end_matches('/'));
        Err(anyhow!("{}", Printable(&format!("cannot {verb} {kind} {name} at {url}: {cause}"))))
    }
}

impl Objects<'_, Pod> {
    pub async fn log(&self, name: &str) -> Result<String> {
        let bounded = LogParams { limit_bytes: Some(1 << 20), ..LogParams::default() };
        self.call("read the log of", name, self.api.logs(name, &bounded)).await
    }
}

/// Repeats `look` until it succeeds, or returns its last failure. A wait thus outlasts a restart of
/// the API server.
pub async fn retry_until<T>(patience: Duration, look: impl AsyncFn() -> Result<T>) -> Result<T> {
    let began = Instant::now();
    loop {
        match look().await {
            Err(_) if began.elapsed() < patience => sleep(POLL).await,
            outcome => return outcome.with_context(|| format!("after {}", GoDuration(patience))),
        }
    }
}
