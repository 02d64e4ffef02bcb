//! The agent's listeners, beside kube-proxy's and under bad clients.

use std::{
    collections::BTreeSet,
    io::{Read, Write},
    net::{Ipv4Addr, SocketAddr, TcpStream},
};

use serde_json::Value;
use tests::{
    Family, HEALTH_PORT, Host, Lab, METRICS_PORT, Node, PATIENCE, Protocol, Proxy, Response,
    eventually, wait_until,
};

pub fn local(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

/// All of a response that does not depend on the time or on the node's name.
fn essence(node: &Node, Response { status, head, body }: Response) -> (u16, Vec<String>, String) {
    let varies = |line: &&str| line.starts_with("Date:") || line.starts_with("Content-Length:");
    let mut headers: Vec<_> =
        head.lines().skip(1).filter(|line| !varies(line)).map(String::from).collect();
    headers.sort();
    let is_time = |part: &str| part.starts_with("20") && part.contains('T') && part.contains(':');
    let parts: Vec<_> = body.split('"').map(|it| if is_time(it) { "time" } else { it }).collect();
    (status, headers, parts.join("\"").replace(node.name(), "node"))
}

/// Waits until both nodes give the same answer, with this status.
pub fn assert_alike(nodes: [&Node; 2], to: impl Fn(&Node) -> SocketAddr, path: &str, status: u16) {
    eventually(&format!("both proxies to answer {path} alike"), || {
        let [ours, theirs] = nodes.map(|it| anyhow::Ok(essence(it, it.http_get(to(it), path)?)));
        let (ours, theirs) = (ours?, theirs?);
        anyhow::ensure!(ours == theirs && ours.0 == status, "\n{ours:?}\n{theirs:?}");
        Ok(())
    });
}

/// The first node runs the agent and the second kube-proxy, with the same flags.
pub fn answers_are_kube_proxys(lab: &Lab) {
    let nodes @ [agent, _] = lab.two_nodes();
    let pods = nodes.map(|node| [node.pod("first"), node.pod("second")]);
    let endpoints = || pods.as_flattened().iter().map(|pod| pod.endpoint());
    let balancer = |name| lab.service(name).exposed().external_local();
    let ready = balancer("ready").endpoints(endpoints());
    let leaving = balancer("leaving").endpoints(endpoints().map(|it| it.terminating()));
    lab.apply_all([&ready, &leaving]);
    lab.settle();

    for family in Family::BOTH {
        for (port, path, status) in [
            (HEALTH_PORT, "/healthz", 200),
            (HEALTH_PORT, "/livez", 200),
            (HEALTH_PORT, "/other", 404),
            (ready.health_check_port(), "/any/path", 200),
            (leaving.health_check_port(), "/", 503),
        ] {
            assert_alike(nodes, |node| node.ips().at(family, port), path, status);
        }
    }
    assert_alike(nodes, |_| local(METRICS_PORT), "/healthz", 200);

    let get = |path| nodes.map(|it| essence(it, it.http_get(local(METRICS_PORT), path).unwrap()));
    let [ours, (status, headers, _)] = get("/proxyMode");
    assert_eq!(ours, (status, headers, "ebpf".into()));
    let [ours, theirs] = get("/configz").map(|(status, headers, body)| {
        (status, headers, serde_json::from_str::<Value>(&body).unwrap())
    });
    // This kube-proxy is older than 1.36, whose fields begin in lower case.
    let mut ours = ours;
    let fields = ours.2["kubeproxy.config.k8s.io"].as_object_mut().unwrap();
    assert!(
        fields["kind"] == "KubeProxyConfiguration" && fields["iptables"]["syncPeriod"].is_string()
    );
    fields.retain(|name, _| name.starts_with(char::is_uppercase));
    assert_eq!(ours, theirs);

    let [ours, theirs] = nodes.map(series);
    let is_absent =
        |name: &&String| name.contains("iptables") || name.contains("reconciler_deleted_entries");
    let missing: Vec<_> = theirs.difference(&ours).filter(|name| !is_absent(name)).collect();
    assert!(theirs.len() > 100 && missing.is_empty(), "{missing:#?} of {}", theirs.len());

    lab.delete(&ready);
    wait_until("the health-check port to close", || {
        agent.http_get(local(ready.health_check_port()), "/").is_err()
    });
    lab.delete(&leaving);
}

/// Each of kube-proxy's own series, with its labels in order and its bucket as a number.
fn series(node: &Node) -> BTreeSet<String> {
    let label = |label: &str| match label.strip_prefix("le=") {
        Some(bound) => format!("le={:.6}", bound.trim_matches('"').parse::<f64>().unwrap()),
        None => label.into(),
    };
    let name = |line: &str| {
        let parts = line.split(' ').next().unwrap().split(['{', ',', '}']);
        format!("{:?}", parts.filter(|it| !it.is_empty()).map(label).collect::<BTreeSet<_>>())
    };
    node.metrics().unwrap().lines().filter(|it| it.starts_with("kubeproxy_")).map(name).collect()
}

fn dial(client: &Host, to: SocketAddr) -> TcpStream {
    let socket = client.socket(Protocol::Tcp, Family::of(to.ip()));
    socket.connect_timeout(&to.into(), PATIENCE).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.into()
}

#[test]
fn slow_and_oversized_requests_do_not_starve_the_listeners() {
    /// More than twice what a listener holds.
    const DAWDLERS: usize = 300;
    let lab = Lab::builder().nodes(1).proxy(Proxy::agent()).start();
    let node = &lab.nodes()[0];
    let web = lab.service("web").exposed().external_local().endpoints([node.endpoint()]);
    lab.apply(&web);
    eventually("the health-check port", || node.http_get(local(web.health_check_port()), "/"));

    for port in [HEALTH_PORT, METRICS_PORT, web.health_check_port()] {
        let send = |request: &[u8]| {
            let mut stream = dial(node, local(port));
            // The agent may hang up before the end.
            let _ = stream.write_all(request);
            stream
        };
        let slow: Vec<_> = (0..DAWDLERS).map(|_| send(b"GET /healthz HTTP/1.1\r\nHo")).collect();
        assert_eq!(node.http_get(local(port), "/healthz").unwrap().status, 200);
        // Had the probe waited for the others to time out, the last would be closed as well.
        let mut last = &slow[DAWDLERS - 1];
        last.write_all(b"st: node\r\n\r\n").unwrap();
        assert!(reply(last).starts_with("HTTP/1.1 200"));
        assert_eq!(reply(&slow[0]), "");

        let oversized = format!("GET /healthz HTTP/1.1\r\nLong: {}\r\n\r\n", "x".repeat(1 << 20));
        let refusal = reply(&send(oversized.as_bytes()));
        assert!(refusal.is_empty() || refusal.starts_with("HTTP/1.1 431"), "{refusal}");
        assert_eq!(node.http_get(local(port), "/healthz").unwrap().status, 200);
    }
}

/// What arrives until the agent closes or resets the connection.
fn reply(mut stream: &TcpStream) -> String {
    let mut bytes = Vec::new();
    if let Err(error) = stream.read_to_end(&mut bytes) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
    String::from_utf8_lossy(&bytes).into_owned()
}
