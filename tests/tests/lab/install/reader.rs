//! The hardened pod, and the read-only role.

use std::fs;

use anyhow::Result;
use serde_json::json;
use tests::{ApiServer, Node, eventually, wait_until};

use super::{Cluster, OURS, installer::ROLLOUT};
use crate::manual::{INSTALL, script};

const AS_READER: &str = "export KUBECONFIG=/run/reader.conf";
const PROXY: &str =
    "/api/v1/namespaces/kube-system/services/https:kube-ebpf-proxy-reader:reader/proxy/run";

impl Cluster<'_> {
    pub fn harden_and_add_a_reader(&self) {
        // The hardened agent must be able to set this again.
        let [_, b] = self.lab.two_nodes();
        b.sysctls(&[("ipv4/conf/lo/accept_local", "0")]);
        let change = self.load().during(|_| {
            self.run(&format!(
                "{}{}{ROLLOUT}",
                script(INSTALL, "--hardened"),
                script(INSTALL, "install --reader")
            ));
        });
        change.assert_nothing_lost();
        self.lab.nodes().iter().for_each(|node| self.assert_hardened(node));
        self.add_a_reader();
    }

    pub fn assert_hardened(&self, node: &Node) {
        let status = node
            .sh("cat /proc/$(pgrep -o proxy-agent)/status /proc/sys/net/ipv4/conf/lo/accept_local");
        // Only CAP_NET_ADMIN and CAP_SYS_ADMIN.
        assert!(
            status.contains("CapBnd:\t0000000000201000") && status.ends_with("\n1\n"),
            "{status}"
        );
        assert!(status.contains("Seccomp:\t2"), "{status}");
        let root = node.sh("awk '$2 == \"/\" { print $4 }' /proc/$(pgrep -o proxy-agent)/mounts");
        assert!(root.starts_with("ro,"), "{root}");
        let log = self.real.log(&self.real.ready_pod(node, OURS)).unwrap();
        let signs = ["not permitted", "denied", "Read-only", "ERROR"];
        assert!(!signs.iter().any(|sign| log.contains(sign)), "{log}");
    }

    /// Makes a user who has nothing but the role.
    pub fn add_a_reader(&self) {
        let token =
            self.run("kubectl create serviceaccount dev >/dev/null; kubectl create token dev");
        let kubeconfig = ApiServer::kubeconfig(self.lab.api_server().address(), token.trim());
        self.lab.router().write("/run/reader.conf", kubeconfig);
        assert!(
            self.try_to_read("kubectl ebpf-proxy status")
                .unwrap_err()
                .to_string()
                .contains("forbidden")
        );
        self.run(
            &script(INSTALL, "clusterrolebinding")
                .replace("--group=network", "--serviceaccount=default:dev"),
        );
        eventually("the role to take hold", || self.try_to_read("kubectl ebpf-proxy status"));
    }

    fn try_to_read(&self, script: &str) -> Result<String> {
        self.attempt(&format!("{AS_READER}\n{script}"))
    }

    #[track_caller]
    pub fn read(&self, script: &str) -> String {
        self.try_to_read(script).expect(script)
    }

    pub fn assert_the_reader_can_only_read(&self) {
        let node = &self.lab.nodes()[0];
        let pod = self.real.ready_pod(node, OURS)["metadata"]["name"].as_str().unwrap().to_owned();
        let get = |path: &str| format!("kubectl get --raw /api/v1/{path}");
        for forbidden in [
            format!("kubectl -n kube-system exec {pod} -- proxy-agent status"),
            format!("kubectl -n kube-system port-forward {pod} 10249"),
            format!("kubectl -n kube-system delete pod {pod}"),
            get(&format!("namespaces/kube-system/pods/{pod}:10256/proxy/livez")),
            get("nodes/node-a/proxy/pods"),
            format!("echo | kubectl create --raw {} -f -", PROXY.replace(":reader/", ":10250/")),
            "kubectl -n kube-system create token kube-ebpf-proxy".into(),
            "kubectl -n kube-system get secrets".into(),
            "kubectl annotate svc/web a=b".into(),
        ] {
            self.assert_refused(&format!("{AS_READER}; {forbidden}"), "forbidden");
        }

        let token = |arguments: &str| {
            self.run(&format!("kubectl create token {arguments}")).trim().to_owned()
        };
        let (account, audience) =
            ("-n kube-system kube-ebpf-proxy-reader", "--audience=kube-ebpf-proxy.io/reader");
        let ask = |token: &str, words: &[&str]| {
            let request = json!({ "token": token, "node": "node-a", "words": words });
            fs::write(self.folder.path().join("request.json"), request.to_string()).unwrap();
            self.try_to_read(&format!("kubectl create --raw {PROXY} --filename=request.json"))
        };
        for wrong in ["", "made-up", &token(account), &token(&format!("dev {audience}"))] {
            let said = ask(wrong, &["status"]).unwrap_err().to_string();
            assert!(said.contains("logged in") && !said.contains("kep_"), "{said}");
        }
        let right = token(&format!("{account} {audience}"));
        assert!(ask(&right, &["status"]).unwrap().contains("kep_ingress"));
        for words in [&["--cleanup"][..], &["errand", "finish"], &["status", "--pin-dir=/tmp"]] {
            assert!(ask(&right, words).unwrap().contains(r#""succeeded":false"#), "{words:?}");
        }
        wait_until("the traces that were cut off to end", || {
            node.sh("pgrep -c -f '[r]ead-only --' || true") == "0\n"
        });
        self.run("kubectl delete clusterrolebinding network-readers");
    }
}
