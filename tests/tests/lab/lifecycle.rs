//! How the agent starts, follows its Node and ends.

use std::net::TcpListener;

use serde_json::{Value, json};
use tests::{
    Family, HEALTH_PORT, Lab, METRICS_PORT, Node, Protocol, Proxy, Service, agent_binary,
    eventually, load::Load, wait_until,
};

use crate::http::{self, assert_alike, local};

fn wait_for_log(node: &Node, part: &str) {
    wait_until(&format!("the log to say \"{part}\""), || node.log().contains(part));
}

fn occupy(node: &Node, port: u16) -> TcpListener {
    node.in_netns(|| TcpListener::bind(("0.0.0.0", port))).unwrap()
}

/// Runs a proxy that must end by itself. Returns its exit code and its log.
fn run(node: &Node, proxy: &Proxy) -> (Option<i32>, String) {
    node.spawn(proxy);
    (node.with_daemon(|daemon| daemon.wait()).code(), node.log())
}

/// One test, because an API server is costly.
#[test]
fn beside_kube_proxy_the_agent_answers_alike_and_follows_its_node() {
    let lab = Lab::builder().api_server().no_proxy().start();
    let [a, b] = lab.two_nodes();
    let [agent, kube_proxy] = [Proxy::agent(), Proxy::oracle()]
        .map(|proxy| proxy.flag("--iptables-min-sync-period=300ms"));
    b.spawn(&kube_proxy);
    a.start(&agent);
    b.wait_until_ready();
    http::answers_are_kube_proxys(&lab);

    let (client, server) = (a.pod("client"), b.pod("server"));
    let web = lab.service("web").with_node_port().endpoints([server.endpoint()]);
    lab.apply(&web);
    lab.settle();
    let load = Load::default().service(&web, a, &[&client, a, lab.outside()], &["server"]);
    load.during(|_| an_ineligible_node_fails_only_healthz(&lab)).assert_nothing_lost();
    b.stop();
    node_cidr_mode_follows_the_pod_range(&lab, &web);
    failures_to_listen_become_events(&lab);
}

fn an_ineligible_node_fails_only_healthz(lab: &Lab) {
    let nodes @ [agent, _] = lab.two_nodes();
    let change = |edit: &dyn Fn(&mut Value), healthz| {
        for mut object in nodes.map(Node::object) {
            edit(&mut object);
            lab.apply_object(&object);
        }
        assert_alike(nodes, |_| local(HEALTH_PORT), "/healthz", healthz);
        assert_alike(nodes, |_| local(HEALTH_PORT), "/livez", 200);
        assert_eq!(agent.health("/readyz").unwrap().status, 200);
    };
    let taint = |key| json!([{ "key": key, "effect": "NoSchedule" }]);
    change(&|node| node["spec"]["taints"] = taint("ToBeDeletedByClusterAutoscaler"), 503);
    change(&|node| node["spec"]["taints"] = taint("other"), 200);

    // A finalizer holds the Nodes between the request to delete them and their end.
    change(&|node| node["metadata"]["finalizers"] = json!(["example.com/hold"]), 200);
    nodes.iter().for_each(|node| lab.delete_object(&node.object()));
    assert_alike(nodes, |_| local(HEALTH_PORT), "/healthz", 503);
    let release = json!({ "metadata": { "finalizers": null } });
    let path = format!("/api/v1/nodes/{}", agent.name());
    lab.api_server().request("PATCH", &path, Some(&release)).unwrap();
    wait_for_log(agent, "Node was deleted");
    let statuses = ["/healthz", "/livez", "/readyz"].map(|path| agent.health(path).unwrap().status);
    assert_eq!(statuses, [503, 200, 200]);
}

/// Only a client within the Node's range keeps its address on the way to a ClusterIP.
fn node_cidr_mode_follows_the_pod_range(lab: &Lab, web: &Service) {
    let [node, other] = lab.two_nodes();
    let client = node.pod("ranged");
    let create = |spec: Value| {
        let mut object = node.object();
        object["spec"] = spec;
        lab.apply_object(&object);
    };
    let ranges = |of: &Node| of.object()["spec"].take();
    let wait_for_masquerade = |expected: bool| {
        for family in Family::BOTH {
            wait_until("the pod range to take effect", || {
                let source = client.ask(Protocol::Udp, web.cluster_ip(family)).source;
                node.owns(source.ip()) == expected
            });
        }
    };

    create(json!({}));
    node.spawn(&Proxy::agent().flag("--detect-local-mode=NodeCIDR"));
    let waiting = json!({ "ready": false, "waitingFor": ["the Node's podCIDRs"] });
    eventually("the agent to wait for nothing but the range", || {
        let answer = node.health("/readyz")?;
        anyhow::ensure!(answer.status == 503, "{answer:?}");
        anyhow::ensure!(serde_json::from_str::<Value>(&answer.body)? == waiting, "{answer:?}");
        Ok(())
    });
    assert_eq!(node.health("/livez").unwrap().status, 200);
    // Only the new agent can serve this one.
    let late = lab.service("late").endpoints([other.endpoint()]);
    lab.apply(&late);
    create(ranges(node));
    node.wait_until_ready();
    wait_for_masquerade(false);
    client.wait_for_answer(Protocol::Udp, late.cluster_ip(Family::V4));

    // A range can change only with a new Node.
    for (owner, is_masqueraded) in [(other, true), (node, false)] {
        lab.delete_object(&node.object());
        create(json!({}));
        create(ranges(owner));
        wait_for_masquerade(is_masqueraded);
    }
    assert!(node.proxy_is_running());
}

fn failures_to_listen_become_events(lab: &Lab) {
    let [node, kube_proxys] = lab.two_nodes();
    let event = |reason: &str, name: &str| {
        eventually(&format!("the Event {reason} of {name}"), || {
            let list = lab.api_server().request("GET", "/apis/events.k8s.io/v1/events", None)?;
            let list: Value = serde_json::from_str(&list)?;
            let wanted = |it: &&Value| it["reason"] == reason && it["regarding"]["name"] == name;
            let found = list["items"].as_array().and_then(|items| items.iter().find(wanted));
            found.cloned().ok_or_else(|| anyhow::anyhow!("{list}"))
        })
    };
    let [ours, theirs] = [node, kube_proxys].map(|node| {
        let event = event("Starting", node.name());
        let fields = ["type", "action", "regarding", "reportingController", "reportingInstance"];
        fields.map(|field| event[field].to_string().replace(node.name(), "node"))
    });
    assert_eq!(ours, theirs);

    let blocked = lab.service("blocked").exposed().external_local().endpoints([node.endpoint()]);
    let holder = occupy(node, blocked.health_check_port());
    lab.apply(&blocked);
    assert_eq!(event("FailedToStartServiceHealthcheck", "blocked")["type"], "Warning");
    drop(holder);
    let check = local(blocked.health_check_port());
    assert_eq!(eventually("another try", || node.http_get(check, "/")).status, 200);

    node.stop();
    for (port, reason) in [
        (HEALTH_PORT, "FailedToStartProxierHealthcheck"),
        (METRICS_PORT, "FailedToStartMetricServer"),
    ] {
        let _holder = occupy(node, port);
        let agent = Proxy::agent().flag("--bind-address-hard-fail").without("--cluster-cidr");
        let (code, log) = run(node, &agent);
        assert!(log.contains("clusterCIDR is not set"), "{log}");
        assert!(code == Some(1) && log.contains("unset bindAddressHardFail"), "{code:?}: {log}");
        assert_eq!(event(reason, node.name())["type"], "Warning");
    }
}

#[test]
fn the_agent_waits_for_its_ports_and_ends_cleanly_while_traffic_goes_on() {
    const FILE: &str = "/run/config/config.conf";
    const CONFIG: &str = "apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
conntrack: {maxPerCore: 0}
oomScoreAdj: 0
logging: {format: json}
";
    let lab = Lab::builder().nodes(1).no_proxy().start();
    let node = &lab.nodes()[0];
    let (client, server) = (node.pod("client"), node.pod("server"));
    let web = lab.service("web").with_node_port().endpoints([server.endpoint()]);
    lab.apply(&web);
    // As the kubelet updates a ConfigMap's volume.
    let publish = |version: &str, more: &str| {
        node.write(&format!("/run/config/{version}/config.conf"), format!("{CONFIG}{more}"));
        node.sh(&format!("cd /run/config; ln -s {version} ..next; mv -T ..next ..data"));
    };
    publish("..first", "");
    node.sh(&format!("ln -s ..data/config.conf {FILE}"));

    let agent = Proxy::agent().flag(format!("--config={FILE}"));
    let holders = [HEALTH_PORT, METRICS_PORT].map(|port| occupy(node, port));
    node.spawn(&agent);
    wait_for_log(node, "will keep trying");
    wait_for_log(node, "ready: serving");
    let load = Load::default().service(&web, node, &[&client, node, lab.outside()], &["server"]);
    let report = load.during(|load| {
        drop(holders);
        node.wait_until_ready();
        eventually("the metrics port", || node.metrics());

        publish("..invalid", "mode: \"user\\nspace\"\n");
        wait_for_log(node, "keeping the old configuration");
        assert!(node.proxy_is_running());
        publish("..second", "mode: nftables\n");
        assert!(node.with_daemon(|daemon| daemon.wait()).success());
        assert_json_log(node, "exiting on a changed configuration file");
        load.wait_for_traffic();

        node.start(&agent);
        let configz = eventually("/configz", || node.http_get(local(METRICS_PORT), "/configz"));
        assert!(configz.body.contains(r#""Mode":"nftables""#), "{configz:?}");
        assert!(node.stop().success());
        assert_json_log(node, "exiting on SIGTERM");
    });
    report.assert_nothing_lost();
}

fn assert_json_log(node: &Node, message: &str) {
    let log = node.log();
    for line in log.lines() {
        let record: Value = serde_json::from_str(line).expect(line);
        let fields = ["timestamp", "level", "message", "target"];
        assert!(fields.iter().all(|&field| record[field].is_string()), "{line}");
    }
    assert!(log.contains(&format!(r#""message":"{message}"#)), "{log}");
}

#[test]
fn init_only_and_an_unsupported_family_end_the_agent() {
    let lab = Lab::builder().nodes(1).no_proxy().start();
    let node = &lab.nodes()[0];

    let init = Proxy::agent().flag("--init-only").flag("--conntrack-tcp-timeout-established=20m");
    let (code, log) = run(node, &init);
    assert_eq!(code, Some(0), "{log}");
    assert_eq!(
        node.sh("cat /proc/sys/net/netfilter/nf_conntrack_tcp_timeout_established"),
        "1200\n"
    );

    // A kernel without IPv6 shows in /proc/net.
    let script = format!(
        "#!/bin/sh\nexec unshare --mount sh -ec \
         'mount -n -t tmpfs net /proc/$$/net; exec \"$0\" \"$@\"' '{}' \"$@\"\n",
        agent_binary().display()
    );
    node.write("/run/bin/agent-without-ipv6", script);
    node.sh("chmod +x /run/bin/agent-without-ipv6");
    let without_ipv6 = Proxy::agent().binary("/run/bin/agent-without-ipv6");
    let refuses = |proxy: &Proxy| {
        let (code, log) = run(node, proxy);
        assert!(code == Some(1) && log.contains("this kernel has no IPv6"), "{code:?}: {log}");
    };
    refuses(&without_ipv6.clone().flag(format!("--bind-address={}", node.ip(Family::V6))));
    assert_eq!(node.sh("find /sys/fs/bpf -name 'kube*'"), "");

    let mut object = node.object();
    object["status"]["addresses"].as_array_mut().unwrap().reverse();
    lab.apply_object(&object);
    refuses(&without_ipv6);
}
