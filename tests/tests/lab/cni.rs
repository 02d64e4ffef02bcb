//! Pods that the reference CNI plugins connect, with the plugins' own masquerade rules.

use std::{
    io::Write,
    process::{Command, Stdio},
};

use serde_json::{Value, json};
use tests::{
    Family, Lab, Node, Pod,
    Protocol::{Tcp, Udp},
    Proxy,
};

const PLUGINS: &str = "/usr/lib/cni";

/// Replaces the lab's own link to a pod with one that the plugin makes, for the same addresses.
fn connect(node: &Node, pod: &Pod, plugin: &Value) {
    node.configure(&format!("link delete {}", pod.device()));
    let range = node.pod_range();
    let address = |family| {
        let with_prefix = format!("{}/{}", pod.ip(family), range.get(family).prefix_len());
        json!({ "address": with_prefix, "gateway": range.nth(1).get(family) })
    };
    let mut config = plugin.clone();
    (config["cniVersion"], config["name"]) = ("0.4.0".into(), "lab".into());
    config["ipam"] = json!({
        "type": "static",
        "addresses": Family::BOTH.map(address),
        "routes": [{ "dst": "0.0.0.0/0" }, { "dst": "::/0" }],
    });
    // In the node's network but the test's own processes, where the pod's namespace has a path.
    let output = node.in_netns(|| {
        let mut child = Command::new(format!("{PLUGINS}/{}", plugin["type"].as_str().unwrap()))
            .envs([("CNI_COMMAND", "ADD"), ("CNI_IFNAME", "eth0"), ("CNI_PATH", PLUGINS)])
            .env("CNI_CONTAINERID", pod.name())
            .env("CNI_NETNS", format!("/proc/{}/ns/net", pod.pid()))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .expect("the CNI plugins are missing; run `cargo xtask setup`");
        child.stdin.take().unwrap().write_all(config.to_string().as_bytes()).unwrap();
        child.wait_with_output().unwrap()
    });
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
}

#[test]
fn pods_of_the_bridge_and_ptp_plugins_are_served() {
    let lab = Lab::builder().proxy(Proxy::agent().flag("--socket-lb=off")).start();
    let plugins = [
        json!({ "type": "bridge", "isGateway": true, "ipMasq": true, "hairpinMode": true }),
        json!({ "type": "ptp", "ipMasq": true }),
    ];
    let mut pods = Vec::new();
    for (node, plugin) in lab.nodes().iter().zip(&plugins) {
        let made = ["one", "two"].map(|name| node.pod(&format!("{}-{name}", node.name())));
        made.iter().for_each(|pod| connect(node, pod, plugin));
        pods.extend(made);
    }
    let service = |pod: &Pod| lab.service(pod.name()).with_node_port().endpoints([pod.endpoint()]);
    let services = [service(&pods[0]), service(&pods[2])];
    lab.apply_all(&services);
    lab.settle();

    let [a, b] = lab.two_nodes();
    for client in pods.iter().map(|pod| &**pod).chain([a, b, lab.outside()]) {
        for (service, family) in services.iter().flat_map(|it| Family::BOTH.map(|f| (it, f))) {
            for to in [service.cluster_ip(family), service.node_port(a.ip(family))] {
                for protocol in [Udp, Tcp] {
                    assert_eq!(client.wait_for_answer(protocol, to).backend, service.name);
                }
            }
        }
    }
}
