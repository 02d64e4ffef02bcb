//! A Service's owner hears of its annotations' faults.

use std::collections::BTreeSet;

use serde_json::Value;
use tests::{Endpoint, Lab, eventually};

fn events(lab: &Lab) -> Vec<Value> {
    let path = "/apis/events.k8s.io/v1/events";
    let mut list: Value =
        serde_json::from_str(&lab.api_server().request("GET", path, None).unwrap()).unwrap();
    let all: Vec<Value> = serde_json::from_value(list["items"].take()).unwrap();
    all.into_iter()
        .filter(|it| {
            it["regarding"]["kind"] == "Service" && it["reportingController"] == "kube-proxy"
        })
        .collect()
}

#[test]
fn each_fault_is_one_event_and_in_a_large_cluster_few_nodes_send_it() {
    let lab = Lab::builder().api_server().start();
    let flawed = |name: &str, key: &str, value| {
        lab.service(name).annotation(&format!("kube-ebpf-proxy.io/{key}"), value)
    };
    let typo = flawed("typo", "nodeport-source-range", "192.0.2.0/24");
    lab.apply_all([
        &typo,
        &flawed("bad", "algorithm", "\x1b[2J"),
        &flawed("checked", "health-check", "tcp"),
    ]);
    let wait_for = |count| {
        eventually("the Events", || {
            Some(events(&lab)).filter(|it| it.len() >= count).ok_or("too few")
        })
    };
    wait_for(3);
    lab.apply(&typo.annotation("kube-ebpf-proxy.io/socket-lb", "maybe"));
    lab.settle();
    let told = wait_for(4);
    let line = |it: &Value| format!("{} {} {}", it["regarding"]["name"], it["reason"], it["note"]);
    let lines = Vec::from_iter(BTreeSet::from_iter(told.iter().map(line)));
    assert!(told.len() == 4 && !lines.concat().contains("\\u001b"), "{lines:#?}");
    for (line, (start, part)) in lines.iter().zip([
        (r#""bad" "InvalidAnnotation""#, "is not one of random"),
        (r#""checked" "AnnotationNotAllowed""#, "readinessProbe"),
        (r#""typo" "InvalidAnnotation""#, "did you mean nodeport-source-ranges?"),
        (r#""typo" "InvalidAnnotation""#, "socket-lb"),
    ]) {
        assert!(line.starts_with(start) && line.contains(part), "{line}");
    }

    // Among 1,000 nodes, each of our two sends one Event in a hundred.
    let range = lab.nodes()[0].pod_range();
    lab.apply(
        &lab.service("wide")
            .endpoints((0..1000).map(|n| Endpoint::new(range.nth(1000 + n)).on(&format!("n{n}")))),
    );
    lab.settle();
    (0..40).for_each(|number| lab.apply(&flawed(&format!("s{number}"), "algorithm", "best")));
    lab.settle();
    assert!(lab.nodes().iter().all(|node| node.log().contains("Service default/s39: skipping")));
    assert!(events(&lab).len() < 4 + 12);
}
