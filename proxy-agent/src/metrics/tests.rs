use std::time::{Duration, SystemTime};

use proxy_common::{
    base::{drop::DropReason, net::Protocol},
    node::Occupancy,
    service::{EndpointState, FrontendKind, Label, ServiceLabel, TrafficPolicy},
};

use super::*;
use crate::{
    cluster::Changes,
    model::ObjectName,
    plan::{EndpointPlan, FrontendPlan, PortPlan, ServicePlan},
    problems::Work,
    reader::Stats,
};

fn metrics() -> Metrics {
    Metrics::new(&[Family::V4], Path::new("/nonexistent"), Problems::default())
}

fn assert_lines(page: &str, lines: &[&str]) {
    for line in lines {
        assert!(page.lines().any(|each| each == *line), "no {line} in:\n{page}");
    }
}

/// Metrics after every kind of activity, with the dataplane's taken from `stats`.
async fn busy_page(stats: Stats) -> String {
    let metrics = metrics();
    let trigger_times = vec![SystemTime::now() - Duration::from_secs(1000)];
    let changes = Changes { service_changes: 2, trigger_times, ..Changes::default() };
    let proxy = &metrics.kube_proxy;
    proxy.set_pending(&changes);
    proxy.queued();
    proxy.applied(&changes);
    proxy.set_pending(&Changes { endpoint_changes: 3, ..Changes::default() });
    proxy.synced(SyncKind::Full, Duration::from_millis(3));
    proxy.synced(SyncKind::Partial, Duration::from_millis(1));
    proxy.caught_up();
    proxy.collected_flows(Duration::ZERO);
    proxy.count_probe(Probe::Livez, 200);
    proxy.count_probe(Probe::Healthz, 200);
    metrics
        .registry
        .lock()
        .await
        .sub_registry_with_prefix(PREFIX)
        .register_collector(Box::new(stats));
    metrics.scrape(Format::OpenMetrics).await.unwrap()
}

#[tokio::test]
async fn syncs_are_counted_under_the_names_of_kube_proxy() {
    let lines = [
        r#"kubeproxy_sync_proxy_rules_duration_seconds_count{ip_family="IPv4"} 2"#,
        r#"kubeproxy_sync_full_proxy_rules_duration_seconds_sum{ip_family="IPv4"} 0.003"#,
        r#"kubeproxy_network_programming_duration_seconds_bucket{le="300.0",ip_family="IPv4"} 0"#,
        r#"kubeproxy_network_programming_duration_seconds_count{ip_family="IPv4"} 1"#,
        r#"kubeproxy_proxy_livez_total{code="200"} 1"#,
        "kubeproxy_sync_proxy_rules_service_changes_total 2",
        "kubeproxy_sync_proxy_rules_service_changes_pending 0",
        "kubeproxy_sync_proxy_rules_endpoint_changes_pending 3",
    ];
    assert_lines(&busy_page(Stats::default()).await, &lines);
}

#[tokio::test]
async fn the_dataplane_is_reported_and_names_stay_text() {
    let [namespace, name, port_name] = ["shop", "a\"\nb", ""].map(Label::new);
    let service = ServiceLabel { namespace, name, port_name };
    let mut stats = Stats { connections: vec![(service, 2), (service, 3)], ..Stats::default() };
    stats.counters.drops[DropReason::FlowTableFull as usize] = 7;
    stats.status.flows = Occupancy { used: 4, limit: 8 };
    let lines = [
        r#"kube_ebpf_proxy_drops_total{reason="flow_table_full"} 7"#,
        r#"kube_ebpf_proxy_map_entries{map="flows"} 4"#,
        r#"kube_ebpf_proxy_map_max_entries{map="flows"} 8"#,
        r#"kube_ebpf_proxy_service_connections_total{service_namespace="shop",service_name="a\"\nb",port_name=""} 5"#,
    ];
    assert_lines(&busy_page(stats).await, &lines);
}

#[tokio::test]
async fn the_manual_has_every_metric_and_reason() {
    let manual = include_str!("../../../docs/monitoring.md");
    let page = busy_page(Stats::default()).await;
    for line in page.lines().filter_map(|line| line.strip_prefix("# TYPE ")) {
        let (name, kind) = line.split_once(' ').unwrap();
        let suffix = if kind == "counter" { "_total" } else { "" };
        assert!(manual.contains(&format!("`{name}{suffix}`")), "{name}{suffix}");
    }
    for value in
        DropReason::ALL.map(DropReason::name).iter().chain(<Work as strum::VariantNames>::VARIANTS)
    {
        assert!(manual.contains(&format!("`{value}`")), "{value}");
    }
}

#[tokio::test]
async fn ports_that_lack_a_local_endpoint_are_counted_while_they_do() {
    let plan = |states: &[EndpointState]| {
        let address = "192.0.2.1:80".parse().unwrap();
        let (kind, policy) = (FrontendKind::NodePort, TrafficPolicy::Local);
        let port = PortPlan {
            socket_lb: true,
            backend_nodes: Box::default(),
            name: "".into(),
            protocol: Protocol::Tcp,
            family: Family::V4,
            algorithm: Default::default(),
            affinity: None,
            frontends: [FrontendPlan { kind, address, policy, source_ranges: [].into() }].into(),
            endpoints: states
                .iter()
                .map(|&state| EndpointPlan { address, state, weight: Default::default() })
                .collect(),
        };
        Some(ServicePlan { ports: [port].into(), health_check: None, refusals: [].into() })
    };
    let remote = EndpointState { ready: true, in_cluster_set: true, ..Default::default() };
    let local = EndpointState { local: true, in_local_set: true, ..remote };
    let (metrics, name) = (metrics(), ObjectName { namespace: "a".into(), name: "b".into() });
    for (plan, count) in [
        (plan(&[remote]), 1),
        (plan(&[remote]), 1),
        (plan(&[remote, local]), 0),
        (plan(&[]), 0),
        (plan(&[remote]), 1),
        (None, 0),
    ] {
        metrics.kube_proxy.planned(&name, plan.as_ref());
        let line = |policy, count| {
            let labels = format!(r#"ip_family="IPv4",traffic_policy="{policy}""#);
            format!("kubeproxy_sync_proxy_rules_no_local_endpoints_total{{{labels}}} {count}")
        };
        let page = metrics.scrape(Format::OpenMetrics).await.unwrap();
        assert_lines(&page, &[&line("external", count), &line("internal", 0)]);
    }
}
