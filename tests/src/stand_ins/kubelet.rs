//! What the pods of a migration would do to a machine.

use std::collections::BTreeSet;

use serde_json::{Value, json};

/// No image can be pulled without it.
pub const PULL_SECRET: &str = "registry";

#[derive(Clone, Debug, Default)]
pub struct Machine {
    pub(super) is_up: bool,
    /// It admits only critical pods.
    pub is_full: bool,
    /// It goes down as soon as an agent starts.
    pub is_broken_by_agent: bool,
    /// The pods that run, by their UIDs.
    pub agents: BTreeSet<String>,
    pub kube_proxies: BTreeSet<String>,
    /// What each proxy leaves in the kernel.
    pub has_programs: bool,
    pub has_rules: bool,
    pub has_run_kube_proxy: bool,
    pub evictions: u32,
    /// The steps that took the last working proxy away.
    pub outages: Vec<&'static str>,
    started: BTreeSet<String>,
}

/// The node of a pod, or that for which its DaemonSet has made it.
pub(super) fn node_of(pod: &Value) -> &str {
    let wanted = "/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution\
                  /nodeSelectorTerms/0/matchFields/0/values/0";
    pod["spec"]["nodeName"]
        .as_str()
        .or(pod.pointer(wanted).and_then(Value::as_str))
        .unwrap_or_default()
}

pub(super) fn node_status(readiness: &str) -> Value {
    json!({ "conditions": [{ "type": "Ready", "status": readiness }] })
}

impl Machine {
    /// Follows a change of a pod, and returns the request by which a scheduler or kubelet would answer.
    pub(super) fn take(&mut self, pod: &Value) -> Option<(&'static str, String, Value)> {
        let text = |field: &str| pod["metadata"][field].as_str().unwrap_or_default();
        let (uid, path) = (
            text("uid"),
            format!("/api/v1/namespaces/{}/pods/{}", text("namespace"), text("name")),
        );
        if pod["isGone"] == true || pod["metadata"]["deletionTimestamp"].is_string() {
            self.agents.remove(uid);
            self.kube_proxies.remove(uid);
            let is_due = self.is_up && pod["isGone"] != true;
            return is_due.then(|| ("DELETE", path, json!({ "gracePeriodSeconds": 0 })));
        }
        if pod["spec"]["nodeName"].is_null() {
            let binding =
                json!({ "metadata": { "name": text("name") }, "target": { "name": node_of(pod) } });
            return Some(("POST", format!("{path}/binding"), binding));
        }
        if !self.is_up || !self.started.insert(uid.into()) {
            return None;
        }
        let status = self.start(pod, uid);
        if self.is_broken_by_agent && self.has_programs {
            self.is_up = false;
            let path = format!("/api/v1/nodes/{}/status", node_of(pod));
            return Some(("PATCH", path, json!({ "status": node_status("Unknown") })));
        }
        Some(("PATCH", format!("{path}/status"), json!({ "status": status })))
    }

    /// Returns the pod's status.
    fn start(&mut self, pod: &Value, uid: &str) -> Value {
        let spec = &pod["spec"];
        if !spec["imagePullSecrets"].to_string().contains(PULL_SECRET) {
            return json!({ "message": "cannot pull the image" });
        }
        let owner = pod["metadata"]["ownerReferences"][0]["name"].as_str();
        match (self.is_full && owner != Some("kube-proxy"), spec["priorityClassName"].is_string()) {
            (true, false) => {
                return json!({ "phase": "Failed", "reason": "OutOfpods", "message": "it is full" });
            }
            (true, true) => self.evictions += 1,
            (false, _) => {}
        }
        match owner {
            Some("kube-proxy") => {
                (self.has_rules, self.has_run_kube_proxy) = (true, true);
                self.kube_proxies.insert(uid.into());
            }
            Some(_) => {
                self.has_programs = true;
                self.agents.insert(uid.into());
            }
            None => return self.run(&spec["containers"][0]),
        }
        json!({ "phase": "Running", "conditions": [{ "type": "Ready", "status": "True" }] })
    }

    fn run(&mut self, container: &Value) -> Value {
        let words = container["command"].as_array().unwrap().iter().filter_map(Value::as_str);
        let words = Vec::from_iter(words.filter(|word| !word.starts_with("--timeout")));
        let mut message = String::new();
        let succeeds = match words[..] {
            ["kube-proxy", "--cleanup"] => {
                self.outages.extend((!self.has_programs).then_some("removing the rules"));
                self.has_rules = !self.kube_proxies.is_empty();
                true
            }
            [_, "--cleanup"] => {
                self.outages.extend((!self.has_rules).then_some("removing the programs"));
                self.has_programs = !self.agents.is_empty();
                !self.has_programs
            }
            [_, "errand", "audit"] => {
                let rules = json!({ "check": "firewall", "result": "Warn", "code": "KubeProxyRules", "message": "" });
                message = Value::from_iter(self.has_rules.then_some(rules)).to_string();
                true
            }
            [_, "errand", "prepare"] => self.has_programs,
            [_, "errand", "finish"] => !self.has_rules,
            [_, "errand", "await-rules"] => self.has_rules,
            [_, "errand", "probe", _] => self.has_programs || self.has_rules,
            _ => panic!("no stand-in knows {words:?}"),
        };
        let state =
            json!({ "terminated": { "exitCode": u8::from(!succeeds), "message": message } });
        let container = json!({ "name": container["name"], "state": state });
        json!({ "phase": if succeeds { "Succeeded" } else { "Failed" }, "containerStatuses": [container] })
    }
}
