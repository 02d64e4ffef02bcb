//! `kubectl ebpf-proxy`, and the troubleshooting guide's way to a dead backend, with the read-only role.

use serde_json::Value;
use tests::{BUSYBOX_IMAGE, Family, wait_until};

use super::{Cluster, installer::ON_NODE_A};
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

        assert_row(&self.read(script(TROUBLESHOOTING, "ebpf-proxy status")), "node-b running");
        assert_row(&self.read(script(TROUBLESHOOTING, "pod/client\n")), "Verdict: Forwarded");
        assert_row(&self.read(script(TROUBLESHOOTING, "ebpf-proxy check")), "kernel Pass");
        assert_row(
            &self.read(script(TROUBLESHOOTING, "backends --failing")),
            &format!("node-a default/web:tcp {dead} Failing"),
        );
        let explanation = self.read(script(TROUBLESHOOTING, "--probe"));
        assert_row(&explanation, "On node node-a:");
        assert_row(
            &explanation,
            &format!("From: {}, Pod", client["status"]["podIP"].as_str().unwrap()),
        );
        assert_row(&explanation, &format!("{dead} timed out <none> dead: others answer"));

        self.follow(TROUBLESHOOTING, "eject-failing-backends");
        wait_until("the symptom to go", || failures() == 0);
        assert_row(&self.run("kubectl describe svc/web"), "BackendEjected");
        // Without a probe's proof an ejection ends after seconds, and clients must fail again.
        wait_until("the client's node alone to eject", || {
            let status: Value =
                serde_json::from_str(&self.run("kubectl ebpf-proxy status -o json")).unwrap();
            let ejected = [0, 1].map(|at| &status["items"][at]["status"]["backends"]["ejected"]);
            assert_eq!(ejected[1], 0);
            ejected[0] == 1 || {
                failures();
                false
            }
        });
        drop(hole);
        self.run("kubectl annotate svc/web kube-ebpf-proxy.io/eject-failing-backends-");

        let while_client_connects = |namespace: &str, trace: &str| {
            self.run(&format!(
                "KUBECONFIG=/run/reader.conf {} &
                 while kill -0 $! 2>/dev/null; do kubectl -n {namespace} exec client -- timeout 1 nc {ip} {port} </dev/null >/dev/null 2>&1 || true; done
                 wait $!",
                trace.trim_end()
            ))
        };
        assert_row(
            &while_client_connects("default", script(TROUBLESHOOTING, "pod/client --count")),
            "socket default/web:tcp",
        );
        assert_row(
            &while_client_connects("default", script(TROUBLESHOOTING, "trace svc/web --count")),
            "node-a ",
        );
        // The namespace is the pod's, and filters no Service.
        self.run(&format!(
            "kubectl -n kube-public run client --image={BUSYBOX_IMAGE} --overrides='{ON_NODE_A}'"
        ));
        self.run("kubectl -n kube-public wait --for=condition=Ready pod/client");
        let trace =
            "kubectl ebpf-proxy -n kube-public trace default/web --from pod/client --count 1";
        assert_row(&while_client_connects("kube-public", trace), "socket default/web:tcp");
        assert_row(
            &self.read("kubectl ebpf-proxy -n shop services default/web --node node-b"),
            "ClusterIP",
        );
        assert_row(
            &self.read("kubectl ebpf-proxy flows svc/web --from pod/client -o json"),
            "items",
        );
        self.run("kubectl ebpf-proxy has-backend svc/web --node node-b");
        self.assert_refused("kubectl ebpf-proxy flows svc/web", "give --node NAME");
        self.assert_refused("kubectl ebpf-proxy explain svc/web --from pod/none", "not found");
    }
}
