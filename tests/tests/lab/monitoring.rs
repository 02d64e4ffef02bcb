//! The dataplane's metrics, and the dashboard and alert rules that use them.

use serde_json::{Value, json};
use tests::{Family, Lab, PATIENCE, Protocol, Proxy, kubernetes_binary, succeed, wait_until};

const DASHBOARD: &str = include_str!("../../../deploy/monitoring/dashboard.json");
const ALERTS: &str = include_str!("../../../deploy/monitoring/alerts.yaml");
const CONNECTIONS: &str = "kube_ebpf_proxy_service_connections_total";

#[test]
fn connections_are_counted_and_every_query_names_real_metrics() {
    let lab = Lab::builder().nodes(1).proxy(Proxy::agent().flag("--count-connections")).start();
    let node = &lab.nodes()[0];
    let (client, server) = (node.pod("client"), node.pod("server"));
    let [web, gone] = ["web", "gone"].map(|name| lab.service(name).endpoints([server.endpoint()]));
    let sick = lab.service("sick").ejects(true);
    let sick = sick.endpoints([1, 2, 8080].map(|port| server.endpoint().port(port)));
    lab.apply_all([&gone, &sick]);
    // The latency of programming appears with the first slice that tells when its cause occurred.
    let now = node.sh("date -u +%FT%T.%NZ");
    for mut object in web.objects() {
        object["metadata"]["annotations"] =
            json!({ "endpoints.kubernetes.io/last-change-trigger-time": now.trim() });
        lab.apply_object(&object);
    }
    lab.settle();

    // Both paths and both families add up, and a flow counts once however much it carries.
    for family in Family::BOTH {
        client.ask(Protocol::Tcp, web.cluster_ip(family));
        lab.outside().ask(Protocol::Tcp, web.cluster_ip(family));
    }
    let mut flow = client.connect(Protocol::Udp, web.cluster_ip(Family::V4)).unwrap();
    (0..3).for_each(|_| drop(flow.ping().unwrap()));
    client.ask(Protocol::Tcp, gone.cluster_ip(Family::V4));
    wait_until("a failing and an ejected backend", || {
        (0..9).for_each(|_| _ = client.probe(Protocol::Tcp, sick.cluster_ip(Family::V4), PATIENCE));
        let page = node.metrics().unwrap();
        page.contains("backend_failing{") && page.contains("backend_ejected{")
    });
    let page = node.metrics().unwrap();
    for (name, port, count) in [("web", "tcp", 4), ("web", "udp", 1), ("gone", "tcp", 1)] {
        let labels =
            format!(r#"service_namespace="default",service_name="{name}",port_name="{port}""#);
        let line = format!("{CONNECTIONS}{{{labels}}} {count}\n");
        assert!(page.contains(&line), "no {line} in:\n{page}");
    }

    let alerts: Value = serde_saphyr::from_str(ALERTS).unwrap();
    for document in [alerts, serde_json::from_str(DASHBOARD).unwrap()] {
        let queries = queries(&document);
        assert!(queries.len() > 5);
        queries.into_iter().for_each(|query| assert_exists(query, &page));
    }

    lab.delete(&gone);
    wait_until("a deleted Service's count to go", || !node.metrics().unwrap().contains("\"gone\""));
    node.start(&Proxy::agent());
    client.ask(Protocol::Tcp, web.cluster_ip(Family::V4));
    wait_until("the counts to go with the flag", || {
        !node.metrics().unwrap().contains(&format!("{CONNECTIONS}{{"))
    });
}

#[test]
fn alerts_fire_for_a_problem_a_missing_agent_and_a_bad_backend() {
    let mut promtool = std::process::Command::new(kubernetes_binary("promtool"));
    succeed(promtool.args([
        "test",
        "rules",
        concat!(env!("CARGO_MANIFEST_DIR"), "/tests/lab/alerts.yaml"),
    ]))
    .unwrap();
}

#[test]
fn the_alert_rules_pass_the_linter() {
    let rules = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/monitoring/alerts.yaml");
    let mut promtool = std::process::Command::new(kubernetes_binary("promtool"));
    succeed(promtool.args(["check", "rules", "--lint-fatal", rules])).unwrap();
}

fn queries(value: &Value) -> Vec<&str> {
    match value {
        Value::Array(items) => items.iter().flat_map(queries).collect(),
        Value::Object(fields) => {
            let own = fields.get("expr").and_then(Value::as_str);
            fields.values().flat_map(queries).chain(own).collect()
        }
        _ => Vec::new(),
    }
}

/// Checks a query's metrics, labels and label values. Of PromQL's own words, only functions have
/// an underscore.
fn assert_exists(query: &str, page: &str) {
    let words = query.split_inclusive(|it: char| !it.is_ascii_alphanumeric() && it != '_');
    let names =
        words.filter(|word| word.contains('_') && !word.starts_with('_') && !word.ends_with('('));
    let mut count = 0;
    for name in names.map(|word| word.trim_end_matches(|it: char| !it.is_ascii_alphanumeric())) {
        let uses = [
            format!("\n{name} "),
            format!("\n{name}{{"),
            format!("{name}=\""),
            format!("\"{name}\""),
        ];
        assert!(
            uses.iter().any(|text| page.contains(text)),
            "{name}, in {query}, is not in:\n{page}"
        );
        count += 1;
    }
    assert!(count > 0, "{query} names no metric");
}
