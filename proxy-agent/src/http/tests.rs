use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use axum::Router;
use proxy_common::base::net::{Family, Port};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::mpsc,
    time,
};

use super::*;
use crate::{
    dataplane::Outcome,
    metrics::Metrics,
    model::ObjectName,
    options::{NodePolicy, NodePortAddresses},
    plan::HealthCheckPlan,
    problems::{Problems, Work},
};

const PATIENCE: Duration = Duration::from_secs(20);

struct Answer {
    status: u16,
    head: String,
    body: String,
}

impl Answer {
    fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }
}

async fn try_get(address: SocketAddr, path: &str) -> Option<Answer> {
    let mut stream = TcpStream::connect(address).await.ok()?;
    stream.write_all(format!("GET {path} HTTP/1.1\r\nHost: x\r\n\r\n").as_bytes()).await.ok()?;
    let mut text = String::new();
    time::timeout(PATIENCE, stream.read_to_string(&mut text)).await.unwrap().ok()?;
    let (head, body) = text.split_once("\r\n\r\n")?;
    Some(Answer { status: head[9..12].parse().unwrap(), head: head.into(), body: body.into() })
}

async fn get(address: SocketAddr, path: &str) -> Answer {
    try_get(address, path).await.unwrap()
}

async fn wait_until_listening(address: SocketAddr, listening: bool) {
    let wait = async {
        while try_get(address, "/").await.is_some() != listening {
            time::sleep(Duration::from_millis(10)).await;
        }
    };
    time::timeout(PATIENCE, wait).await.unwrap();
}

fn start(routes: Router) -> SocketAddr {
    let listener = bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(serve(listener, routes));
    address
}

/// With no sync period, queued work is overdue at once.
fn impatient_agent(problems: &Problems) -> (Health, Arc<Metrics>, SocketAddr) {
    let health = Health::new(vec![Family::V4], Duration::ZERO, problems.clone());
    let metrics = Arc::new(Metrics::new(&[Family::V4], "/nonexistent".as_ref(), problems.clone()));
    let address = start(health_routes(health.clone(), metrics.clone()));
    (health, metrics, address)
}

#[tokio::test]
async fn probes_follow_the_life_of_the_agent() {
    let problems = Problems::default();
    let (health, _, address) = impatient_agent(&problems);
    let statuses = async || {
        let status = async |path| get(address, path).await.status;
        [status("/livez").await, status("/healthz").await, status("/readyz").await]
    };
    health.set_waiting_for(vec!["the first sync"]);
    health.queued();
    assert_eq!(statuses().await, [200, 503, 503]);
    assert_eq!(get(address, "/healthz").await.json()["lastUpdated"], "0001-01-01T00:00:00Z");
    let waiting = json!({"ready": false, "waitingFor": ["the first sync"]});
    assert_eq!(get(address, "/readyz").await.json(), waiting);

    health.set_node_eligible(true);
    health.updated();
    assert_eq!(statuses().await, [200, 200, 503]);
    health.set_waiting_for(Vec::new());
    problems.set(Work::Services, Some("refused".into()));
    assert_eq!(statuses().await, [200, 200, 200]);
    let body = get(address, "/healthz").await.json();
    assert_eq!(body["problems"], json!({"writing Services": "refused"}));
    assert_eq!([&body["nodeEligible"], &body["status"]["IPv4"]["healthy"]], [true, true]);
    assert_eq!(get(address, "/livez").await.json().get("nodeEligible"), None);

    health.queued();
    assert_eq!(statuses().await, [503, 503, 200]);
    health.updated();
    assert_eq!(statuses().await, [200, 200, 200]);
}

#[tokio::test]
async fn the_readiness_port_has_one_path() {
    let health = Health::new(vec![Family::V4], Duration::ZERO, Problems::default());
    let address = start(readiness_routes(health.clone()));
    assert_eq!(get(address, "/readyz").await.status, 503);
    health.updated();
    for (path, status) in [("/readyz", 200), ("/healthz", 404), ("/livez", 404)] {
        assert_eq!(get(address, path).await.status, status, "{path}");
    }
}

#[tokio::test]
async fn the_metrics_port_has_the_paths_of_kube_proxy() {
    let problems = Problems::default();
    problems.set(Work::Engine, Some("refused".into()));
    let (_, metrics, probes) = impatient_agent(&problems);
    let address = start(metrics_routes(metrics, json!({"a": 1})));
    get(probes, "/healthz").await;
    for (path, status, part) in [
        ("/healthz", 200, "ok"),
        ("/proxyMode", 200, "ebpf"),
        ("/configz", 200, r#"{"a":1}"#),
        ("/metrics", 200, "\nkubeproxy_proxy_healthz_total{code=\"503\"} 1\n"),
        ("/metrics", 200, "\nprocess_resident_memory_bytes "),
        ("/metrics", 200, "\nkube_ebpf_proxy_problems{work=\"nat_engine\"} 1\n"),
        ("/metrics", 200, "\nkube_ebpf_proxy_problems{work=\"watch\"} 0\n"),
        ("/metrics", 200, "\n# TYPE kubeproxy_proxy_healthz_total counter\n"),
        ("/debug/pprof", 404, "not found"),
    ] {
        let answer = get(address, path).await;
        assert!(answer.status == status && answer.body.contains(part), "{path}: {}", answer.body);
    }
}

#[tokio::test]
async fn slow_and_oversized_requests_starve_nobody() {
    let (_, _, address) = impatient_agent(&Problems::default());
    let mut slow = Vec::new();
    for _ in 0..300 {
        let mut stream = TcpStream::connect(address).await.unwrap();
        stream.write_all(b"GET /livez HTTP/1.1\r\nX: ").await.unwrap();
        slow.push(stream);
    }
    let oversized = try_get(address, &format!("/livez?{}", "x".repeat(1 << 20))).await;
    assert!(oversized.is_none_or(|answer| answer.status == 431));
    assert_eq!(get(address, "/livez").await.status, 200);
    let oldest = time::timeout(PATIENCE, slow[0].read(&mut [0])).await.unwrap();
    assert!(!matches!(oldest, Ok(1..)), "the oldest connection is closed");
}

#[tokio::test]
async fn a_health_check_port_follows_its_service_and_the_addresses() {
    // Addresses of this test alone, so that nothing else takes the port in between.
    let [first, second, excluded] =
        [[127, 81, 0, 1], [127, 81, 0, 2], [127, 82, 0, 1]].map(IpAddr::from);
    let squatter = bind((first, 0).into()).unwrap();
    let port = squatter.local_addr().unwrap().port();
    let at = |ip| SocketAddr::new(ip, port);
    let name = ObjectName { namespace: "shop".into(), name: "cart".into() };
    let plan = |count| {
        Some(HealthCheckPlan { port: Port::new(port), local_endpoints: vec![(Family::V4, count)] })
    };
    let policy = NodePolicy {
        node_port_addresses: NodePortAddresses {
            ranges: vec!["127.81.0.0/16".parse().unwrap()],
            primary: false,
        },
        localhost_node_ports: true,
        ..NodePolicy::default()
    };
    let (failed, mut failures) = mpsc::unbounded_channel();
    let health = Health::new(vec![Family::V4], Duration::ZERO, Problems::default());
    let mut ports =
        HealthCheckPorts::new(health.clone(), move |name, _| failed.send(name.clone()).unwrap());

    ports.set_addresses(&policy, [first, excluded].into_iter());
    ports.set_service(&name, plan(2), Outcome::Applied);
    assert_eq!(failures.recv().await.as_ref(), Some(&name));
    drop(squatter);
    wait_until_listening(at(first), true).await;
    assert!(try_get(at(excluded), "/").await.is_none());
    let answer = get(at(first), "/any/path").await;
    let service = json!({"namespace": "shop", "name": "cart"});
    let body = json!({"service": service, "localEndpoints": 2, "serviceProxyHealthy": true});
    assert_eq!((answer.status, answer.json()), (200, body));
    assert!(answer.head.contains("X-Load-Balancing-Endpoint-Weight: 2"), "{}", answer.head);

    for (count, outcome, reported) in
        [(3, Outcome::Deferred, 2), (1, Outcome::Incomplete, 1), (2, Outcome::Incomplete, 1)]
    {
        ports.set_service(&name, plan(count), outcome);
        assert_eq!(get(at(first), "/").await.json()["localEndpoints"], reported);
    }
    ports.set_service(&name, plan(0), Outcome::Applied);
    assert_eq!(get(at(first), "/").await.status, 503);
    ports.set_service(&name, plan(1), Outcome::Applied);
    health.updated();
    health.queued();
    assert_eq!(get(at(first), "/").await.status, 503);

    ports.set_addresses(&policy, [second].into_iter());
    wait_until_listening(at(first), false).await;
    wait_until_listening(at(second), true).await;
    ports.set_service(&name, None, Outcome::Applied);
    wait_until_listening(at(second), false).await;
}
