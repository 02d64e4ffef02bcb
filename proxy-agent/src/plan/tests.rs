use proxy_common::base::net::{Port, Seconds};
use serde_json::{Value, json};

use super::*;
use crate::model::{
    Object,
    fixtures::{object, service, slice},
};

const LOCAL: &str = "spec: {internalTrafficPolicy: Local}";
const DUAL_STACK: &str = "spec: {clusterIPs: [10.96.0.1, 'fd00::1']}";

/// Plans the example Service with `patch`, in the zone `z`.
fn plan_with(patch: &str, slices: &[Value], policy: &Policy) -> Option<ServicePlan> {
    let Object::Service(service) = object(&service("web", patch)).1 else { unreachable!() };
    let slices = slices.iter().map(|json| match object(json).1 {
        Object::EndpointSlice(slice) => slice,
        _ => unreachable!(),
    });
    plan(&service, &slices.collect::<Vec<_>>(), &[], Some("z"), policy)
}

fn planned(patch: &str, slices: &[Value]) -> ServicePlan {
    plan_with(patch, slices, &Policy::example()).unwrap()
}

/// One slice for each endpoint. `"2 here draining zone=z"` is 10.0.0.2 with those properties.
fn slices(endpoints: &[&str]) -> Vec<Value> {
    let one = |words: &&str| {
        let mut endpoint = json!({"nodeName": "elsewhere"});
        for word in words.split(' ') {
            match word.split_once('=').unwrap_or((word, "")) {
                ("here", _) => endpoint["nodeName"] = "here".into(),
                ("unready", _) => endpoint["conditions"] = json!({"ready": false}),
                ("draining", _) => {
                    endpoint["conditions"] = json!({"ready": false, "terminating": true});
                }
                ("stopped", _) => endpoint["conditions"]["serving"] = false.into(),
                ("zone", zone) => endpoint["hints"]["forZones"] = json!([{"name": zone}]),
                ("node", node) => endpoint["hints"]["forNodes"] = json!([{"name": node}]),
                (host, _) => endpoint["addresses"] = json!([format!("10.0.0.{host}"), "10.9.9.9"]),
            }
        }
        slice("s", "web", &format!("endpoints: [{endpoint}]"))
    };
    endpoints.iter().map(one).collect()
}

/// The last digits of the addresses in a set.
fn members(plan: &ServicePlan, set: TrafficPolicy) -> String {
    let members = plan.ports[0].endpoints.iter().filter(|endpoint| endpoint.state.is_in(set));
    members.map(|endpoint| endpoint.address.ip().to_string().replace("10.0.0.", "")).collect()
}

fn frontends(plan: &ServicePlan) -> Vec<String> {
    let describe = |FrontendPlan { kind, address, policy, source_ranges }: &FrontendPlan| {
        format!("{kind:?} {address} {policy:?} {source_ranges:?}").replace(" []", "")
    };
    plan.ports.iter().flat_map(|port| &port.frontends).map(describe).collect()
}

#[test]
fn conditions_and_hints_choose_the_sets() {
    for (rule, endpoints, cluster, local) in [
        ("no endpoints", &[][..], "", ""),
        ("absent conditions mean ready", &["2 here", "1"], "12", "2"),
        ("ready beats the rest", &["1 here", "2 here unready", "3 here draining"], "1", "1"),
        ("draining is the last resort", &["1 draining", "2 unready"], "1", ""),
        ("a stopped one never serves", &["1 here draining stopped"], "", ""),
        ("the local set drains by itself", &["1", "2 here draining"], "1", "2"),
        ("zone hints", &["1 zone=z", "2 here zone=y"], "1", "2"),
        ("partial zone hints", &["1 zone=z", "2"], "12", ""),
        ("no hint for this zone", &["1 zone=x", "2 zone=y"], "12", ""),
        ("only ready ones need hints", &["1 zone=z", "2 zone=y", "3 unready"], "1", ""),
        ("only ready ones' hints count", &["1 unready zone=z", "2 zone=y"], "2", ""),
        ("draining ignores hints", &["1 draining zone=z", "2 draining zone=y"], "12", ""),
        ("node hints first", &["1 node=here zone=y", "2 node=b zone=z"], "1", ""),
        ("partial node hints", &["1 node=here zone=y", "2 zone=z"], "2", ""),
        ("no hint for this node", &["1 node=a zone=y", "2 node=b zone=z"], "2", ""),
        ("duplicates merge", &["1", "1"], "1", ""),
        ("a local copy wins", &["1", "1 here unready", "2"], "2", ""),
        (
            "unless it is terminating, and another is ready",
            &["1", "1 here draining", "2"],
            "12",
            "",
        ),
        ("then a ready copy", &["1 unready", "1", "2"], "12", ""),
    ] {
        let mut slices = slices(endpoints);
        let plan = planned(LOCAL, &slices);
        assert_eq!(members(&plan, TrafficPolicy::Cluster), cluster, "{rule}");
        assert_eq!(members(&plan, TrafficPolicy::Local), local, "{rule}");
        slices.reverse();
        assert_eq!(planned(LOCAL, &slices), plan, "{rule}");
    }
}

#[test]
fn node_hints_can_be_switched_off() {
    let policy = Policy { node_hints: false, ..Policy::example() };
    let plan = plan_with("", &slices(&["1 node=here zone=y", "2 node=b zone=z"]), &policy);
    assert_eq!(members(&plan.unwrap(), TrafficPolicy::Cluster), "2");
}

#[test]
fn the_local_set_exists_only_for_a_local_frontend() {
    for (patch, local) in [
        ("", ""),
        ("spec: {externalTrafficPolicy: Local}", ""),
        ("spec: {externalTrafficPolicy: Local, externalIPs: [1.1.1.1]}", "1"),
    ] {
        assert_eq!(members(&planned(patch, &slices(&["1 here"])), TrafficPolicy::Local), local);
    }
}

#[test]
fn ports_match_by_name_protocol_and_family() {
    let with = |ports: &str| {
        slice("s", "web", &format!("ports: [{ports}], endpoints: [{{addresses: [10.0.0.1]}}]"))
    };
    let plan = planned(
        "spec: {clusterIPs: [10.96.0.1, 'fd00::1'],
                ports: [{port: 80, targetPort: 9}, {name: dns, port: 53, protocol: UDP}]}",
        &[
            with("{name: '', port: 1}, {name: dns, port: 2, protocol: UDP}"),
            with("{name: '', port: 3}, {name: dns, port: 4}, {name: other, port: 5}"),
            with("{port: 6}, {name: '', port: 0}, {name: dns, protocol: UDP}"),
            slice("s", "web", "addressType: IPv6, endpoints: [{addresses: ['fd00::2']}]"),
        ],
    );
    let describe = |port: &PortPlan| {
        let backends: Vec<_> = port.endpoints.iter().map(|endpoint| endpoint.address).collect();
        format!("{} {} {backends:?}", port.protocol, port.frontends[0].address)
    };
    assert_eq!(
        plan.ports.iter().map(describe).collect::<Vec<_>>(),
        [
            "TCP 10.96.0.1:80 [10.0.0.1:1, 10.0.0.1:3]",
            "UDP 10.96.0.1:53 [10.0.0.1:2]",
            "TCP [fd00::1]:80 [[fd00::2]:8080]",
            "UDP [fd00::1]:53 []",
        ]
    );
}

#[test]
fn each_frontend_has_its_own_policy_and_ranges() {
    let patch = "
        spec: {externalTrafficPolicy: Local, ports: [{port: 80, nodePort: 30080}],
               externalIPs: [2.2.2.2, 1.1.1.1, 'fd00::5'], loadBalancerSourceRanges: [' 7.0.0.0/8']},
        status: {loadBalancer: {ingress: [{ip: 1.1.1.1}, {ip: 1.1.1.2, ipMode: VIP},
                                          {ip: 1.1.1.3, ipMode: Proxy}, {hostname: lb}]}}";
    assert_eq!(
        frontends(&planned(patch, &[])),
        [
            "ClusterIp 10.96.0.1:80 Cluster",
            "NodePort 0.0.0.0:30080 Local",
            "LoadBalancer 1.1.1.1:80 Local [7.0.0.0/8]",
            "LoadBalancer 1.1.1.2:80 Local [7.0.0.0/8]",
            "ExternalIp 2.2.2.2:80 Local",
        ]
    );
    assert_eq!(
        frontends(&planned("spec: {internalTrafficPolicy: Local, externalIPs: [2.2.2.2]}", &[])),
        ["ClusterIp 10.96.0.1:80 Local", "ExternalIp 2.2.2.2:80 Cluster"]
    );
}

#[test]
fn a_range_around_the_node_admits_the_load_balancer_and_other_families_stay_open() {
    let patch = "
        spec: {clusterIPs: [10.96.0.1, 'fd00::1'], loadBalancerSourceRanges: [192.0.2.0/24]},
        status: {loadBalancer: {ingress: [{ip: 1.1.1.1}, {ip: 'fd00::2'}]}}";
    let frontends = frontends(&planned(patch, &[]));
    assert_eq!(frontends[1], "LoadBalancer 1.1.1.1:80 Cluster [1.1.1.1/32, 192.0.2.0/24]");
    assert_eq!(frontends[3], "LoadBalancer [fd00::2]:80 Cluster");
}

#[test]
fn a_node_port_admits_what_both_the_flag_and_the_annotation_do() {
    const NOBODY: [&str; 2] = ["[0.0.0.0/32]", "[::/128]"];
    for (flag, annotation, expected) in [
        ("", " , ", ["[]", "[]"]),
        ("10.0.0.0/8", "", ["[10.0.0.0/8]", NOBODY[1]]),
        ("", "10.1.0.0/16,\tfd00::/8 ,", ["[10.1.0.0/16]", "[fd00::/8]"]),
        ("10.0.0.0/8 fd00::/16", "10.1.0.0/16, ::/0", ["[10.1.0.0/16]", "[fd00::/16]"]),
        ("10.0.0.0/8", "11.0.0.0/8", NOBODY),
        ("", "10.0.0.0/33", NOBODY),
    ] {
        let node_port_ranges = flag.split_whitespace().map(|it| it.parse().unwrap()).collect();
        let patch = format!(
            "metadata: {{annotations: {{kube-ebpf-proxy.io/nodeport-source-ranges: {annotation:?}}}}},
             spec: {{clusterIPs: [10.96.0.1, 'fd00::1'], ports: [{{port: 80, nodePort: 30080}}]}}"
        );
        let plan = plan_with(&patch, &[], &Policy { node_port_ranges, ..Policy::example() });
        let all = plan.iter().flat_map(|plan| &plan.ports).flat_map(|port| &port.frontends);
        let ranges = Vec::from_iter(all.map(|it| format!("{:?}", it.source_ranges)));
        assert_eq!(ranges, ["[]", expected[0], "[]", expected[1]], "{flag:?} and {annotation:?}");
    }
}

#[test]
fn the_policy_leaves_out_families_and_addresses() {
    let only_v6 = Policy { families: vec![Family::V6], ..Policy::example() };
    let plan = plan_with(DUAL_STACK, &[], &only_v6).unwrap();
    assert_eq!(frontends(&plan), ["ClusterIp [fd00::1]:80 Cluster"]);
    assert_eq!(plan_with("", &[], &only_v6), None);

    let no_v4 = Policy { excluded: vec!["0.0.0.0/0".parse().unwrap()], ..Policy::example() };
    let plan = plan_with("spec: {ports: [{port: 80, nodePort: 30080}]}", &[], &no_v4).unwrap();
    assert_eq!(frontends(&plan), ["NodePort 0.0.0.0:30080 Cluster"]);
    assert_eq!(plan_with("", &[], &no_v4), None);
}

#[test]
fn affinity_has_its_timeout() {
    let timeout = "sessionAffinityConfig: {clientIP: {timeoutSeconds: 5}}";
    for (spec, seconds) in [
        (format!("sessionAffinity: None, {timeout}"), None),
        (format!("sessionAffinity: ClientIP, {timeout}"), Some(5)),
        ("sessionAffinity: ClientIP".into(), Some(10800)),
    ] {
        let plan = planned(&format!("spec: {{{spec}}}"), &[]);
        assert_eq!(plan.ports[0].affinity, seconds.map(Seconds::new), "{spec}");
    }
}

#[test]
fn an_annotation_opts_out_of_the_socket_path_however_it_is_typed() {
    let values = [
        ("'off'", false),
        ("off", false),
        ("'Off'", false),
        ("false", false),
        ("on", true),
        ("''", true),
    ];
    for (value, is_on) in values {
        let patch = format!("metadata: {{annotations: {{kube-ebpf-proxy.io/socket-lb: {value}}}}}");
        let plan = plan_with(&patch, &[], &Policy::example()).unwrap();
        assert_eq!(plan.ports[0].socket_lb, is_on, "{value}");
    }
}

#[test]
fn the_annotation_overrides_the_algorithm() {
    let policy = Policy { algorithm: Algorithm::RoundRobin, ..Policy::example() };
    for (value, algorithm) in [
        ("random", Algorithm::Random),
        ("maglev", Algorithm::Maglev),
        ("best", Algorithm::RoundRobin),
        ("''", Algorithm::RoundRobin),
    ] {
        let patch = format!("metadata: {{annotations: {{kube-ebpf-proxy.io/algorithm: {value}}}}}");
        assert_eq!(plan_with(&patch, &[], &policy).unwrap().ports[0].algorithm, algorithm);
    }
}

#[test]
fn a_health_check_counts_distinct_ready_local_addresses() {
    let mut slices = slices(&["1 here", "1 here", "2 here", "3 here draining", "4"]);
    slices[1]["ports"][0]["port"] = 9090.into();
    let check = |r#type, policy| {
        let patch = format!(
            "spec: {{type: {type}, externalTrafficPolicy: {policy}, healthCheckNodePort: 32000,
                     clusterIPs: [10.96.0.1, 'fd00::1']}}"
        );
        planned(&patch, &slices).health_check
    };
    let local_endpoints = vec![(Family::V4, 2), (Family::V6, 0)];
    let expected = HealthCheckPlan { port: Port::new(32000), local_endpoints };
    assert_eq!(check("LoadBalancer", "Local"), Some(expected));
    assert_eq!(check("LoadBalancer", "Cluster"), None);
    assert_eq!(check("NodePort", "Local"), None);
}

#[test]
fn a_service_gets_direct_return_only_if_the_operator_allows_it() {
    let patch = "metadata: {annotations: {kube-ebpf-proxy.io/forwarding: dsr}}, spec: {externalIPs: [192.0.2.9]}";
    for allows_direct_return in [true, false] {
        let policy = Policy { allows_direct_return, ..Policy::example() };
        let plan = plan_with(patch, &slices(&["1"]), &policy).unwrap();
        assert_eq!(plan.ports[0].backend_nodes.is_empty(), !allows_direct_return);
        assert_eq!(plan.refusals.contains(&Refusal::DirectReturn), !allows_direct_return);
    }
}

#[test]
fn external_addresses_cannot_multiply_a_services_endpoints_without_end() {
    let ips = |net: u8, count: u16| {
        Vec::from_iter((0..count).map(|it| format!("10.{net}.{}.{}", it / 200, 1 + it % 200)))
    };
    let endpoints = Vec::from_iter(ips(1, 1000).iter().map(|ip| json!({ "addresses": [ip] })));
    let slices = [slice("s", "web", &format!("endpoints: {}", json!(endpoints)))];
    for (addresses, served, is_refused) in [(103, 104, false), (500, 104, true)] {
        let plan =
            planned(&format!("spec: {{externalIPs: {}}}", json!(ips(2, addresses))), &slices);
        assert_eq!((frontends(&plan).len(), !plan.refusals.is_empty()), (served, is_refused));
        assert!(frontends(&plan)[0].starts_with("ClusterIp"));
    }
}

#[test]
fn weight_zero_leaves_each_set_that_has_another_member() {
    let drained = "spec: {internalTrafficPolicy: Local}, \
                   metadata: {annotations: {kube-ebpf-proxy.io/weights: 10.0.0.1=0}}";
    for (endpoints, sets) in [
        (&["1 here", "2 here"][..], ["2", "2"]),
        (&["1 here", "2"], ["2", "1"]),
        (&["1 here", "2 here unready"], ["1", "1"]),
        (&["1 zone=z", "2 zone=y"], ["2", ""]),
        (&["1 draining", "2 draining"], ["2", ""]),
    ] {
        let plan = planned(drained, &slices(endpoints));
        assert_eq!(TrafficPolicy::ALL.map(|set| members(&plan, set)), sets, "{endpoints:?}");
    }
}
