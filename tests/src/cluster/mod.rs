//! The cluster's objects, kept in an API server or in a folder of manifests on every node.

mod api_server;
mod service;

use std::{
    collections::HashMap,
    fs,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::{Arc, Mutex},
};

use serde_json::Value;

pub use self::{
    api_server::ApiServer,
    service::{Endpoint, Service, ServicePort, ServiceType},
};
use crate::Host;

/// The folder on each node that the agent reads in a lab without an API server.
pub const MANIFESTS: &str = "/run/manifests";
/// The proxies' kubeconfig on each node, in a lab with an API server.
pub(crate) const KUBECONFIG: &str = "/run/kubeconfig";

#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    /// The path of the object's collection in the API.
    collection: String,
    name: String,
}

impl Key {
    fn of(object: &Value) -> Self {
        let text = |pointer| object.pointer(pointer).and_then(Value::as_str);
        let required = |pointer| text(pointer).unwrap_or_else(|| panic!("no {pointer}: {object}"));
        let version = required("/apiVersion");
        let root = if version == "v1" { "api" } else { "apis" };
        let scope = text("/metadata/namespace").map(|name| format!("namespaces/{name}/"));
        let (scope, kind) = (scope.unwrap_or_default(), required("/kind").to_lowercase());
        let name = required("/metadata/name").into();
        Self { collection: format!("/{root}/{version}/{scope}{kind}s"), name }
    }

    fn path(&self) -> String {
        format!("{}/{}", self.collection, self.name)
    }

    fn file(&self) -> String {
        format!("{MANIFESTS}/{}.json", self.path()[1..].replace('/', "_"))
    }
}

pub(crate) struct Cluster {
    pub api_server: Option<ApiServer>,
    nodes: Vec<Arc<Host>>,
    /// A hash of each object that exists, so that only changes are written.
    written: Mutex<HashMap<Key, u64>>,
    /// The objects of each Service, by namespace and name.
    owned: Mutex<HashMap<(String, String), Vec<Key>>>,
}

impl Cluster {
    pub fn new(api_server: Option<ApiServer>, nodes: Vec<Arc<Host>>) -> Self {
        for node in &nodes {
            fs::create_dir(node.path(MANIFESTS)).expect("making the folder of manifests");
            if let Some(server) = &api_server {
                let config = ApiServer::kubeconfig(server.address(), ApiServer::PROXY_TOKEN);
                node.write(KUBECONFIG, config);
            }
        }
        api_server.iter().for_each(ApiServer::wait_until_ready);
        Self { api_server, nodes, written: Mutex::default(), owned: Mutex::default() }
    }

    /// Makes `objects` the only ones of a Service.
    pub fn replace(&self, service: &Service, objects: &[Value]) {
        let keys: Vec<_> = objects.iter().map(Key::of).collect();
        let owner = (service.namespace.clone(), service.name.clone());
        let before = self.owned.lock().unwrap().insert(owner, keys.clone()).unwrap_or_default();
        objects.iter().for_each(|object| self.apply(object));
        before.iter().rev().filter(|key| !keys.contains(key)).for_each(|key| self.remove(key));
    }

    pub fn apply(&self, object: &Value) {
        let (key, text) = (Key::of(object), object.to_string());
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(&text);
        let before = self.written.lock().unwrap().insert(key.clone(), hash);
        if before == Some(hash) {
            return;
        }
        let Some(server) = &self.api_server else {
            return self.nodes.iter().for_each(|node| node.write(&key.file(), &text));
        };
        let send = |method, path: &str| {
            server.request(method, path, Some(object)).unwrap_or_else(|error| panic!("{error}"));
        };
        match before {
            None => send("POST", &key.collection),
            Some(_) => send("PUT", &key.path()),
        }
        if object.get("status").is_some() {
            send("PUT", &format!("{}/status", key.path()));
        }
    }

    pub fn delete(&self, object: &Value) {
        self.remove(&Key::of(object));
    }

    fn remove(&self, key: &Key) {
        if self.written.lock().unwrap().remove(key).is_none() {
            return;
        }
        if let Some(server) = &self.api_server {
            server.request("DELETE", &key.path(), None).unwrap_or_else(|error| panic!("{error}"));
        } else {
            for node in &self.nodes {
                fs::remove_file(node.path(&key.file())).expect("removing a manifest");
            }
        }
    }
}
