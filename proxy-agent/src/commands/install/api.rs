//! The API server, as the administrator.

use std::{fmt::Debug, path::Path, time::Duration};

use anyhow::{Context, Result, anyhow};
use k8s_openapi::{
    NamespaceResourceScope,
    api::{apps::v1::DaemonSet, core::v1::Node, rbac::v1::ClusterRoleBinding},
};
use kube::{
    Client, Resource, ResourceExt,
    api::{DeleteParams, ListParams, Patch, PatchParams, PostParams},
    config::Kubeconfig,
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};

use super::objects::{KUBE_SYSTEM, NAME, ServerUrl};
use crate::{
    kubeconfig, source,
    util::{duration::GoDuration, printable::Printable},
};

const PATIENCE: Duration = Duration::from_secs(70);
const POLL: Duration = Duration::from_millis(100);

pub struct Api {
    client: Client,
    pub url: String,
    /// The agent's. Only the chart can choose another than `kube-system`.
    pub namespace: String,
}

pub trait Object:
    Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Serialize
{
}
impl<K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Serialize> Object for K {}

/// The objects of one kind.
pub struct Objects<'a, K> {
    pub api: kube::Api<K>,
    url: &'a str,
}

impl Api {
    pub async fn connect(path: Option<&Path>) -> Result<Self> {
        let file = path.map_or_else(Kubeconfig::read, Kubeconfig::read_from).map_err(Into::into);
        let config = file.and_then(|file| kubeconfig::settings(&file, None));
        let config = config.context("no cluster: pass --kubeconfig, or set KUBECONFIG")?;
        let url = config.cluster_url.to_string();
        let client =
            kubeconfig::transport::builder(config).context("cannot set up the API client")?;
        let mut api = Self { client: client.build(), url, namespace: KUBE_SYSTEM.into() };
        let binding = api.global::<ClusterRoleBinding>().get(NAME).await?;
        if let Some(bound) = binding.and_then(|it| it.subjects?.into_iter().next()?.namespace)
            && api.within::<DaemonSet>(&bound).get(NAME).await?.is_some()
        {
            api.namespace = bound;
        }
        Ok(api)
    }

    /// Connects with the credentials of the pod that this process runs in.
    pub fn inside(server: &ServerUrl) -> Result<Self> {
        let url = server.to_string();
        let client = source::api::client(None, Some(&url))?;
        Ok(Self { namespace: client.default_namespace().into(), client, url })
    }

    /// The objects in the agent's namespace.
    pub fn local<K: Object<Scope = NamespaceResourceScope>>(&self) -> Objects<'_, K> {
        self.within(&self.namespace)
    }

    /// The objects in kube-proxy's namespace.
    pub fn system<K: Object<Scope = NamespaceResourceScope>>(&self) -> Objects<'_, K> {
        self.within(KUBE_SYSTEM)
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

    pub async fn nodes(&self, labels: &str) -> Result<Vec<Node>> {
        self.global().list(&linux_with(labels), "").await
    }
}

/// Narrows a selector to the nodes that run Linux.
pub fn linux_with(labels: &str) -> String {
    format!("kubernetes.io/os=linux,{labels}").trim_end_matches(',').into()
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

    /// Has admission judge an object, and stores nothing. Returns why it is forbidden, if it is.
    pub async fn try_out(&self, object: &K) -> Result<Option<String>> {
        let attempt = async {
            match self.api.create(&PostParams { dry_run: true, field_manager: None }, object).await
            {
                Err(kube::Error::Api(status)) if status.code == 403 => Ok(Some(status.message)),
                outcome => outcome.map(|_| None),
            }
        };
        self.call("try out", &object.name_any(), attempt).await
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
        self.delete_with(name, DeleteParams::default()).await
    }

    /// Deletes without waiting for a kubelet, which may be gone.
    pub async fn delete_at_once(&self, name: &str) -> Result<bool> {
        self.delete_with(name, DeleteParams::default().grace_period(0)).await
    }

    async fn delete_with(&self, name: &str, options: DeleteParams) -> Result<bool> {
        let deleting = async {
            match self.api.delete(name, &options).await {
                Err(kube::Error::Api(status)) if status.code == 404 => Ok(false),
                outcome => outcome.map(|_| true),
            }
        };
        self.call("delete", name, deleting).await
    }

    /// Deletes all that have these labels, at once.
    pub async fn purge(&self, labels: &str) -> Result<()> {
        let at_once = DeleteParams::default().grace_period(0);
        let filter = ListParams::default().labels(labels);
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
