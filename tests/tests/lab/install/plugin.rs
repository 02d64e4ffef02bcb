//! `kubectl ebpf-proxy`, and the troubleshooting guide's way to a dead backend.

use serde_json::Value;
use tests::{Family, wait_until};

use super::Cluster;
use crate::{
    backends::BlackHole,
    commands::assert_row,
    manual::{TROUBLESHOOTING, script},
};

impl Cluster<'_> {
    /// Both nodes run the agent, and the first has the pod `client`.
    pub fn find_a_dead_backend_by_names(&self) {
        let [a, _] = self.lab.two_nodes();
        let (client, dead) =
            (self.real.ready_pod(a, "run=client"), self.pods[1].ips().at(Family::V4, 8080));
        let (ip, port) = (self.web.cluster_ip(Family::V4).ip(), 80);
        let burst = format!(
            "for i in $(seq 24); do (timeout 5 nc {ip} {port} </dev/null | grep -q web || echo failed) & done; wait"
        );
        let failures = || self.real.exec(&client, &burst).unwrap().matches("failed").count();
        let hole = BlackHole::new(&self.pods[1]);
        wait_until("the symptom", || failures() >= 3);

        assert_row(&self.follow(TROUBLESHOOTING, "ebpf-proxy status"), "node-b running");
        assert_row(&self.follow(TROUBLESHOOTING, "pod/client\n"), "Verdict: Forwarded");
        assert_row(&self.follow(TROUBLESHOOTING, "ebpf-proxy check"), "kernel Pass");
        assert_row(
            &self.follow(TROUBLESHOOTING, "backends --failing"),
            &format!("node-a default/web:tcp {dead} Failing"),
        );
        let explanation = self.follow(TROUBLESHOOTING, "--probe");
        assert_row(&explanation, "On node node-a:");
        assert_row(
            &explanation,
            &format!("From: {}, Pod", client["status"]["podIP"].as_str().unwrap()),
        );
        assert_row(&explanation, &format!("{dead} timed out <none> dead: others answer"));

        self.follow(TROUBLESHOOTING, "eject-failing-backends");
        wait_until("the symptom to go", || failures() == 0);
        assert_row(&self.run("kubectl describe svc/web"), "BackendEjected");
        let status: Value =
            serde_json::from_str(&self.run("kubectl ebpf-proxy status -o json")).unwrap();
        let ejected = [0, 1].map(|node| &status["items"][node]["status"]["backends"]["ejected"]);
        assert_eq!(ejected, [1, 0]);
        drop(hole);
        self.run("kubectl annotate svc/web kube-ebpf-proxy.io/eject-failing-backends-");

        let trace = script(TROUBLESHOOTING, "ebpf-proxy trace").trim_end();
        let trace = format!(
            "{trace} &
             while kill -0 $! 2>/dev/null; do kubectl exec client -- timeout 1 nc {ip} {port} </dev/null >/dev/null 2>&1 || true; done"
        );
        assert_row(&self.run(&trace), "socket default/web:tcp");
        assert_row(&self.run("kubectl ebpf-proxy services svc/web --node node-b"), "ClusterIP");
        self.assert_refused("kubectl ebpf-proxy flows svc/web", "give --node NAME");
        self.assert_refused("kubectl ebpf-proxy explain svc/web --from pod/none", "not found");
    }
}
