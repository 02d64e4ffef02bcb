//! `cargo xtask demo`: the agent serves `examples/web.yaml` on a node made of namespaces.

use std::{
    collections::BTreeMap,
    net::{Ipv6Addr, SocketAddr},
};

use serde::Deserialize;
use serde_json::Value;
use tests::{Family, Host, Lab, Node, Protocol, Proxy, wait_until};

const EXAMPLE: &str = include_str!("../../../examples/web.yaml");
/// Where the node has its copy of the example.
const MANIFEST: &str = "/run/web.yaml";
const CLUSTER_IP: &str = "198.18.128.10:80";
const NODE_PORT: u16 = 30080;
const REQUESTS: usize = 90;

fn main() {
    heading("One node with four pods, and a client outside. The machine's network is untouched");
    let lab = Lab::builder().nodes(1).no_proxy().start();
    let node = &lab.nodes()[0];
    let backends = ["web-1", "web-2", "web-3"].map(|name| node.pod(name));
    let client = node.pod("client");
    for host in backends.iter().map(|pod| &**pod).chain([&*client, &**node, lab.outside()]) {
        println!("  {:8} {}", host.name(), host.ip(Family::V4));
    }

    heading("The node runs `proxy-agent --manifests examples/web.yaml`");
    node.write(MANIFEST, EXAMPLE);
    node.start(&Proxy::agent().flag(format!("--manifests={MANIFEST}")));

    let cluster_ip: SocketAddr = CLUSTER_IP.parse().expect("a valid address");
    let node_port = SocketAddr::new(node.ip(Family::V4), NODE_PORT);
    heading(&format!("A pod connects to the ClusterIP, {cluster_ip}"));
    show(&spread(&client, cluster_ip));
    heading(&format!("The client outside connects to the NodePort, {node_port}"));
    show(&spread(lab.outside(), node_port));

    let leaving = &backends[2];
    heading(&format!("{} is removed from the file, and the pod connects again", leaving.name()));
    let address = leaving.ip(Family::V4).to_string();
    let kept: Vec<_> = EXAMPLE.lines().filter(|line| !line.contains(&address)).collect();
    node.write(MANIFEST, kept.join("\n"));
    wait_until("the agent to follow", || !spread(&client, cluster_ip).contains_key(leaving.name()));
    show(&spread(&client, cluster_ip));

    inspect(node, "services");
    inspect(node, &format!("explain {node_port} --from {}", lab.outside().ip(Family::V4)));
    for map in ["frontends", "backends"] {
        dump(node, map);
    }
    heading("Done. The namespaces end with this program");
}

fn heading(text: &str) {
    println!("\n{text}");
}

/// How many new connections each backend answered.
fn spread(client: &Host, frontend: SocketAddr) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    for _ in 0..REQUESTS {
        *counts.entry(client.ask(Protocol::Tcp, frontend).backend).or_default() += 1;
    }
    counts
}

fn show(counts: &BTreeMap<String, usize>) {
    for (backend, &count) in counts {
        println!("  {backend:8} {count:3} {}", "#".repeat(count));
    }
}

fn inspect(node: &Node, arguments: &str) {
    heading(&format!("`proxy-agent {arguments}`"));
    node.inspect(arguments).lines().for_each(|line| println!("  {line}"));
}

fn dump(node: &Node, map: &str) {
    let command = format!("bpftool map dump pinned /sys/fs/bpf/kube-ebpf-proxy/maps/{map}");
    heading(&format!("`{command}`, in short"));
    let entries: Vec<Value> = serde_json::from_str(&node.sh(&command)).expect("bpftool's JSON");
    for entry in entries {
        println!("  {}\n    -> {}", brief(&entry["key"]), brief(&entry["value"]));
    }
}

/// One line, with addresses as people write them and without padding.
fn brief(value: &Value) -> String {
    if let Ok(octets) = <[u8; 16]>::deserialize(value) {
        return Ipv6Addr::from(octets).to_canonical().to_string();
    }
    let Value::Object(fields) = value else { return value.to_string().replace('"', "") };
    match fields.iter().filter(|(name, _)| !name.starts_with('_')).collect::<Vec<_>>()[..] {
        [(_, only)] => brief(only),
        ref fields => {
            let field = |(name, value): &(&String, &Value)| format!("{name}={}", brief(value));
            format!("({})", fields.iter().map(field).collect::<Vec<_>>().join(" "))
        }
    }
}
