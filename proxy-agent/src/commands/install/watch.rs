//! Current copies of pods and nodes. Polling for each node would list a large cluster again and again.

use std::{
    collections::{BTreeMap, HashMap},
    mem,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{
    ResourceExt,
    runtime::{
        WatchStreamExt,
        watcher::{Config, Event, watcher},
    },
};

use super::{
    api::{Api, Object, Objects, linux_with},
    objects::KUBE_SYSTEM,
};
use crate::util::printable::Printable;

/// Objects by the name of their node, and then by their own.
type Index<K> = HashMap<String, BTreeMap<String, Arc<K>>>;

/// It follows the API server until the process ends.
struct Watched<K>(Arc<Mutex<Index<K>>>);

impl<K: Object + Send + Sync + 'static> Watched<K> {
    /// Returns after the first list. `place` names an object's node, and may drop what is not needed.
    async fn start(
        objects: Objects<'_, K>,
        labels: &str,
        place: fn(&mut K) -> Option<String>,
    ) -> Result<Self> {
        let mut events =
            watcher(objects.api, Config::default().labels(labels)).default_backoff().boxed();
        let (this, mut listed) = (Self(Arc::default()), Index::new());
        let shared = Self(this.0.clone());
        let mut take = move |event| match event {
            Event::Init => listed.clear(),
            Event::InitApply(object) => insert(&mut listed, object, place),
            Event::InitDone => *shared.index() = mem::take(&mut listed),
            Event::Apply(object) => insert(&mut shared.index(), object, place),
            Event::Delete(mut object) => {
                let node = place(&mut object).unwrap_or_default();
                shared.index().entry(node).or_default().remove(&object.name_any());
            }
        };
        loop {
            let event = events
                .try_next()
                .await
                .map_err(|error| anyhow::anyhow!("{}", Printable(&error.to_string())));
            let event = event.with_context(|| format!("cannot list {}", K::plural(&())))?;
            let is_listed = matches!(event, Some(Event::InitDone) | None);
            event.into_iter().for_each(&mut take);
            if is_listed {
                break;
            }
        }
        // After a failure the watcher tries again, and meanwhile every wait runs towards its timeout.
        tokio::spawn(async move {
            while let Some(event) = events.next().await {
                event.into_iter().for_each(&mut take);
            }
        });
        Ok(this)
    }

    fn index(&self) -> MutexGuard<'_, Index<K>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn on(&self, node: &str) -> Vec<Arc<K>> {
        self.index().get(node).into_iter().flat_map(BTreeMap::values).cloned().collect()
    }
}

fn insert<K: Object>(index: &mut Index<K>, mut object: K, place: fn(&mut K) -> Option<String>) {
    object.meta_mut().managed_fields = None;
    if let Some(node) = place(&mut object) {
        index.entry(node).or_default().insert(object.name_any(), object.into());
    }
}

pub struct Pods(Vec<Watched<Pod>>);

impl Pods {
    pub async fn of_agent(api: &Api) -> Result<Self> {
        Ok(Self(vec![Self::watch(api.local()).await?]))
    }

    pub async fn of_both_proxies(api: &Api) -> Result<Self> {
        let mut this = Self::of_agent(api).await?;
        if api.namespace != KUBE_SYSTEM {
            this.0.push(Self::watch(api.system()).await?);
        }
        Ok(this)
    }

    async fn watch(pods: Objects<'_, Pod>) -> Result<Watched<Pod>> {
        Watched::start(pods, "", |pod| pod.spec.as_ref()?.node_name.clone()).await
    }

    pub fn on(&self, node: &str) -> impl Iterator<Item = Arc<Pod>> {
        self.0.iter().flat_map(move |pods| pods.on(node))
    }

    pub fn find(&self, node: &str, is_wanted: impl Fn(&Pod) -> bool) -> Option<Arc<Pod>> {
        self.on(node).find(|pod| is_wanted(pod))
    }
}

pub struct Nodes(Watched<Node>);

impl Nodes {
    pub async fn watch(api: &Api) -> Result<Self> {
        let place = |node: &mut Node| {
            node.status.iter_mut().for_each(|status| status.images = None);
            node.metadata.name.clone()
        };
        Ok(Self(Watched::start(api.global(), &linux_with(""), place).await?))
    }

    pub fn get(&self, name: &str) -> Option<Arc<Node>> {
        self.0.on(name).pop()
    }

    /// Sorted by name.
    pub fn all(&self) -> Vec<Arc<Node>> {
        let mut all = Vec::from_iter(self.0.index().values().flat_map(BTreeMap::values).cloned());
        all.sort_by_cached_key(|node| node.name_any());
        all
    }
}
