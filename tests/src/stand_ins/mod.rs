//! Many nodes without machines. The API server and the DaemonSets' controller are real, and threads
//! stand in for the scheduler and the kubelets.

mod kubelet;

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    hash::{BuildHasher, RandomState},
    io::{BufRead, BufReader},
    process::Command,
    sync::{
        Mutex, MutexGuard,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc,
    },
    thread,
};

pub use kubelet::{Machine, PULL_SECRET};
use serde_json::{Value, json};

use crate::{
    ApiServer, Lab, eventually,
    kubelet::{KUBECONFIG, as_admin, spawn},
};

const WORKERS: usize = 8;

pub struct StandIns<'a> {
    lab: &'a Lab,
    machines: Mutex<BTreeMap<String, Machine>>,
    /// A node's pods always go to the same worker, and so stay in order.
    queues: Vec<mpsc::Sender<Option<Value>>>,
    hasher: RandomState,
    is_over: AtomicBool,
}

impl<'a> StandIns<'a> {
    /// Runs `work` while the stand-ins do. The lab needs an API server.
    pub fn run(lab: &'a Lab, work: impl FnOnce(&Self)) {
        let admin = ApiServer::kubeconfig(lab.api_server().address(), ApiServer::ADMIN_TOKEN);
        lab.router().write(KUBECONFIG, admin);
        let flags = [
            &format!("--kubeconfig={KUBECONFIG}"),
            "--leader-elect=false",
            "--secure-port=0",
            "--controllers=daemonset,serviceaccount",
            "--kube-api-qps=500",
            "--kube-api-burst=500",
        ];
        let _controllers = spawn(lab.router(), "kube-controller-manager", &flags);
        eventually("the default ServiceAccount", || {
            lab.api_server().request(
                "GET",
                "/api/v1/namespaces/kube-system/serviceaccounts/default",
                None,
            )
        });
        let (queues, inboxes): (Vec<_>, Vec<_>) = (0..WORKERS).map(|_| mpsc::channel()).unzip();
        let (machines, hasher, is_over) = Default::default();
        let this = &Self { lab, machines, queues, hasher, is_over };
        thread::scope(|scope| {
            let _end_even_on_panic = End(this);
            scope.spawn(|| lab.router().in_netns(|| this.watch_pods()));
            for inbox in inboxes {
                scope.spawn(move || {
                    inbox.iter().map_while(|pod| pod).for_each(|pod| this.take(&pod))
                });
            }
            work(this);
        });
    }

    pub fn as_admin(&self, program: impl AsRef<OsStr>) -> Command {
        as_admin(self.lab, program)
    }

    pub fn machines(&self) -> MutexGuard<'_, BTreeMap<String, Machine>> {
        self.machines.lock().unwrap()
    }

    /// `readiness` is the status of the Node's condition.
    pub fn add(&self, name: &str, mut labels: Value, readiness: &str) {
        self.machines().entry(name.into()).or_default().is_up = readiness != "Unknown";
        (labels["kubernetes.io/os"], labels["kubernetes.io/hostname"]) =
            ("linux".into(), name.into());
        let node = json!({ "metadata": { "name": name, "labels": labels }, "status": kubelet::node_status(readiness) });
        self.request("POST", "/api/v1/nodes", Some(&node)).unwrap();
    }

    pub fn set_readiness(&self, name: &str, readiness: &str) {
        self.machines().get_mut(name).unwrap().is_up = readiness != "Unknown";
        let patch = json!({ "status": kubelet::node_status(readiness) });
        self.request("PATCH", &format!("/api/v1/nodes/{name}/status"), Some(&patch)).unwrap();
        let pods =
            self.request("GET", &format!("/api/v1/pods?fieldSelector=spec.nodeName={name}"), None);
        pods.unwrap()["items"].as_array().unwrap().iter().for_each(|pod| self.enqueue(pod.clone()));
    }

    /// Its pods go too, as they would by the pods' garbage collector.
    pub fn remove(&self, name: &str) {
        self.machines().remove(name);
        self.request("DELETE", &format!("/api/v1/nodes/{name}"), None).unwrap();
        let pods =
            format!("kube-system/pods?gracePeriodSeconds=0&fieldSelector=spec.nodeName={name}");
        self.request("DELETE", &format!("/api/v1/namespaces/{pods}"), None).unwrap();
    }

    pub fn request(&self, method: &str, path: &str, body: Option<&Value>) -> anyhow::Result<Value> {
        Ok(serde_json::from_str(&self.lab.api_server().request(method, path, body)?)?)
    }

    fn watch_pods(&self) {
        let (server, mut version) = (self.lab.api_server(), "0".to_owned());
        while !self.is_over.load(Relaxed) {
            let query = format!("watch&timeoutSeconds=1&resourceVersion={version}");
            let request =
                server.client().get(format!("https://{}/api/v1/pods?{query}", server.address()));
            let answer = request
                .header("Authorization", format!("Bearer {}", ApiServer::ADMIN_TOKEN))
                .call();
            for line in BufReader::new(answer.unwrap().into_body().into_reader()).lines() {
                let mut event: Value = serde_json::from_str(&line.unwrap()).unwrap();
                let mut pod = event["object"].take();
                // After an error, the watch begins again with all pods.
                version = pod["metadata"]["resourceVersion"].as_str().unwrap_or("0").into();
                pod["isGone"] = (event["type"] == "DELETED").into();
                self.enqueue(pod);
            }
        }
    }

    fn enqueue(&self, pod: Value) {
        let worker = self.hasher.hash_one(kubelet::node_of(&pod)) as usize % WORKERS;
        let _ = self.queues[worker].send(Some(pod));
    }

    /// A request fails if its pod has changed or gone meanwhile, and another event then follows.
    fn take(&self, pod: &Value) {
        let mut machines = self.machines();
        let requests =
            machines.get_mut(kubelet::node_of(pod)).and_then(|machine| machine.take(pod));
        drop(machines);
        if let Some((method, path, body)) = requests.filter(|_| !self.is_over.load(Relaxed)) {
            let _ = self.lab.api_server().request(method, &path, Some(&body));
        }
    }
}

struct End<'a>(&'a StandIns<'a>);

impl Drop for End<'_> {
    fn drop(&mut self) {
        self.0.is_over.store(true, Relaxed);
        self.0.queues.iter().for_each(|queue| _ = queue.send(None));
    }
}
