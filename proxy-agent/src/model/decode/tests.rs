use std::sync::Arc;

use serde_json::{Value, value::to_raw_value};

use super::*;
use crate::model::fixtures::{kind_of, node, object, service, slice};

/// Decodes from text, as the API source does.
fn decoded(json: &Value) -> Decoded {
    decode(kind_of(json), &*to_raw_value(json).unwrap())
}

#[test]
fn addresses_read_as_kubernetes_reads_them() {
    for (text, expected) in [
        ("10.0.0.011", Some("10.0.0.11")),
        ("0010.000.0.08", Some("10.0.0.8")),
        ("::ffff:10.0.0.011", Some("10.0.0.11")),
        ("FD00:0::01", Some("fd00::1")),
        ("10.0.0.256", None),
        ("10.0.0", None),
        ("10.0.0.+1", None),
        ("10.0.0.1:80", None),
        ("fe80::1%eth0", None),
        ("", None),
    ] {
        assert_eq!(address::ip(text).ok(), expected.map(|ip| ip.parse().unwrap()), "{text}");
    }
    for (text, expected) in [
        (" 010.1.2.3/08 ", Some("10.0.0.0/8")),
        ("::ffff:10.1.2.3/120", Some("10.1.2.0/24")),
        ("fd00::1/64", Some("fd00::/64")),
        ("10.0.0.0/33", None),
        ("10.0.0.0", None),
    ] {
        assert_eq!(address::cidr(text).ok(), expected.map(|net| net.parse().unwrap()), "{text}");
    }
}

#[test]
fn objects_that_are_not_for_a_proxy_are_ignored() {
    for json in [
        service("a", "spec: {clusterIP: None}"),
        service("a", "spec: {clusterIP: ''}"),
        service("a", "spec: {type: ExternalName}"),
        service("a", "metadata: {labels: {service.kubernetes.io/service-proxy-name: ''}}"),
        slice("a", "a", "metadata: {labels: {service.kubernetes.io/headless: ''}}"),
        slice("a", "a", "metadata: {labels: null}"),
        slice("a", "a", "addressType: FQDN"),
    ] {
        assert!(matches!(decoded(&json).object, Ok(None)), "{json}");
    }
}

#[test]
fn a_bad_object_keeps_its_name_and_names_its_field() {
    for (patch, field) in [
        ("ports: [{port: eighty}]", "spec.ports[0].port"),
        ("ports: [{port: 65536}]", "spec.ports[0].port"),
        ("ports: [{port: 0}]", "spec.ports[0].port"),
        ("ports: [{port: 80, protocol: QUIC}]", "spec.ports[0].protocol"),
        ("ports: [{port: 80}, {port: 81}]", "spec.ports[1].name"),
        ("clusterIP: 10.96.0", "spec.clusterIP"),
        ("clusterIP: 0.0.0.0", "spec.clusterIP"),
        ("clusterIPs: [10.96.0.1, 10.96.0.2]", "spec.clusterIPs"),
        ("externalTrafficPolicy: local", "spec.externalTrafficPolicy"),
        ("loadBalancerSourceRanges: ['fd00::/8', 10.0.0.0/80]", "spec.loadBalancerSourceRanges[1]"),
        (
            "sessionAffinity: ClientIP, sessionAffinityConfig: {clientIP: {timeoutSeconds: 86401}}",
            "spec.sessionAffinityConfig.clientIP.timeoutSeconds",
        ),
    ] {
        let patch = format!("metadata: {{resourceVersion: '7'}}, spec: {{{patch}}}");
        let Decoded { id, resource_version, object, .. } = decoded(&service("a", &patch));
        assert_eq!(id.unwrap().to_string(), "Service default/a");
        assert_eq!(resource_version.as_deref(), Some("7"));
        assert_eq!(object.unwrap_err().field, field, "{patch}");
    }
}

#[test]
fn a_bad_part_is_reported_and_loses_no_other() {
    let good_endpoint = "{addresses: [10.0.0.1]}";
    let endpoints = |rest: &str| slice("a", "a", &format!("endpoints: [{good_endpoint}, {rest}]"));
    let spec = |fields: &str| service("a", &format!("spec: {{{fields}}}"));
    let mut cases = vec![
        (spec("clusterIPs: [10.96.0.1, 'fd00:::1']"), spec(""), "spec.clusterIPs[1]"),
        (
            spec("externalIPs: [224.0.0.1, 1.1.1.1]"),
            spec("externalIPs: [1.1.1.1]"),
            "spec.externalIPs[0]",
        ),
        (
            spec("loadBalancerSourceRanges: [1.0.0.0/8, x]"),
            spec("loadBalancerSourceRanges: [1.0.0.0/8]"),
            "spec.loadBalancerSourceRanges[1]",
        ),
        (
            service("a", "status: {loadBalancer: {ingress: [{ip: '::'}]}}"),
            spec(""),
            "status.loadBalancer.ingress[0]",
        ),
        (
            service("a", "metadata: {annotations: {kube-ebpf-proxy.io/algorithm: best}}"),
            spec(""),
            "metadata.annotations.kube-ebpf-proxy.io/algorithm",
        ),
        (
            slice("a", "a", "ports: [{name: b, port: 70000}, {name: '', port: 8080}]"),
            slice("a", "a", ""),
            "ports[0]",
        ),
    ];
    for bad in ["[0.0.0.0]", "[127.0.0.1]", "[224.0.0.1]", "['fd00::1']", "[x]", "[]", "[7]", "7"] {
        cases.push((endpoints(&format!("{{addresses: {bad}}}")), endpoints(""), "endpoints[1]"));
    }
    let key = |name| format!("metadata.annotations.kube-ebpf-proxy.io/{name}");
    let annotations = [
        ("slow-start: 30", key("slow-start")),
        ("slow-start: 2h", key("slow-start")),
        ("reset-dead-connections: maybe", key("reset-dead-connections")),
        ("weights: 10.0.0.1=-1", key("weights")),
        ("health-check: dns", key("health-check-port")),
        (
            "health-check: https, kube-ebpf-proxy.io/health-check-host: a b",
            key("health-check-host"),
        ),
        ("health-check: tcp, kube-ebpf-proxy.io/health-check-host: a", key("health-check-host")),
    ];
    cases.extend(annotations.iter().map(|(text, field)| {
        let patch = format!("metadata: {{annotations: {{kube-ebpf-proxy.io/{text}}}}}");
        (service("a", &patch), spec(""), &**field)
    }));
    for (flawed, clean, field) in cases {
        let Decoded { object: kept, skipped, .. } = decoded(&flawed);
        let mut kept = kept.unwrap();
        if let Some(Object::Service(service)) = &mut kept {
            let flaws = std::mem::take(&mut Arc::get_mut(service).unwrap().flaws);
            assert_eq!(flaws.len(), usize::from(field.contains("annotations")), "{flawed}");
        }
        assert_eq!(kept, Some(object(&clean).1), "{flawed}");
        assert_eq!(skipped.iter().map(|flaw| &flaw.field).collect::<Vec<_>>(), [field]);
    }
}

#[test]
fn null_lists_are_empty() {
    let nulls = decoded(&slice("a", "a", "endpoints: null, ports: null")).object.unwrap();
    assert_eq!(nulls, Some(object(&slice("a", "a", "endpoints: [], ports: []")).1));
}

#[test]
fn a_node_has_addresses_ranges_a_zone_and_eligibility() {
    let addresses = "status: {addresses: [
        {type: Hostname, address: here}, {type: ExternalIP, address: 1.1.1.1},
        {type: ExternalIP, address: 'fd00::9'}, {type: InternalIP, address: 10.0.0.1},
        {type: InternalIP, address: 10.0.0.2}]}";
    for (patch, expected) in [
        (addresses, "[10.0.0.1, fd00::9] [] None true"),
        ("spec: {podCIDR: 10.1.0.0/24}", "[] [10.1.0.0/24] None true"),
        ("spec: {podCIDRs: ['fd00::/64', 10.1.0.0/24]}", "[] [fd00::/64, 10.1.0.0/24] None true"),
        ("metadata: {labels: {topology.kubernetes.io/zone: z}}", "[] [] Some(\"z\") true"),
        ("metadata: {deletionTimestamp: null}, spec: {taints: [{key: x}]}", "[] [] None true"),
        ("metadata: {deletionTimestamp: '2020-01-01T00:00:00Z'}", "[] [] None false"),
        ("spec: {taints: [{key: ToBeDeletedByClusterAutoscaler}]}", "[] [] None false"),
    ] {
        let Ok(Some(Object::Node(it))) = decoded(&node(patch)).object else { panic!("{patch}") };
        let found = format!("{:?} {:?} {:?} {}", it.ips, it.pod_cidrs, it.zone, it.eligible);
        assert_eq!(found, expected);
    }
}
