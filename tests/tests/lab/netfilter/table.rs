//! The agent's own table: what it holds, and how it is repaired.

use tests::{
    Daemon, Endpoint, Family, Host, Lab,
    Protocol::Udp,
    SILENCE, Service, eventually,
    held::{Held, assert_unchanged},
    wait_until,
};

use super::{
    dials::{assert_each, assert_served},
    own_sockets::wait_for_recovery,
    rules::entries,
    scene::{Scene, answering_as},
};
use crate::neighbours::{cluster_ips, target};

const TABLE: &str = "inet kube-ebpf-proxy";

#[test]
fn the_table_is_repaired() {
    Scene::open(Lab::builder()).run(cases![
        a_flushed_or_changed_table_is_repaired,
        a_deleted_rule_is_repaired,
        a_deleted_element_is_repaired,
        a_rewrite_keeps_the_interval_sets_and_corrects_them,
        a_udp_flow_that_began_without_the_table_recovers,
    ]);
}

#[test]
fn a_saved_ruleset_loads_and_misleads_nobody() {
    Scene::open(Lab::builder()).run(cases![
        the_listed_ruleset_loads_and_serves,
        an_old_ruleset_never_leads_to_the_backend_of_another_service,
    ]);
}

#[test]
fn services_change_only_elements() {
    Scene::open(Lab::builder())
        .run(cases![no_rule_depends_on_a_service, an_endpoint_change_touches_few_elements,]);
}

/// What `nft` lists of the table.
#[derive(Debug, Default, PartialEq)]
struct Listing {
    /// All lines but the elements, in order.
    rules: Vec<String>,
    /// Each with the name of its set or map, sorted.
    elements: Vec<(String, String)>,
}

impl Listing {
    /// Empty if there is no table.
    fn of(node: &Host) -> Self {
        let text = node.sh(&format!("nft --stateless list table {TABLE} || true"));
        let (mut listing, mut lines, mut set) = (Self::default(), text.lines().map(str::trim), "");
        while let Some(line) = lines.next() {
            let Some(first) = line.strip_prefix("elements = {") else {
                if let ["set" | "map", name, "{"] = line.split(' ').collect::<Vec<_>>()[..] {
                    set = name;
                }
                listing.rules.push(line.into());
                continue;
            };
            let mut all = first.to_owned();
            while !all.ends_with('}') {
                all += lines.next().unwrap();
            }
            let elements = all.trim_end_matches('}').split(',');
            listing.elements.extend(elements.map(|it| (set.into(), it.trim().into())));
        }
        listing.elements.sort();
        listing
    }

    /// Once the elements of backends that have gone have had their time. The lab's marker goes last.
    fn settled(node: &Host) -> Self {
        eventually("the last outdated element to go", || {
            let listing = Self::of(node);
            let is_markers = |(set, it): &&(String, String)| {
                set.starts_with("backends-") && it.contains(" . udp . 50")
            };
            (listing.elements.iter().filter(is_markers).count() == 2)
                .then_some(listing)
                .ok_or("it is there")
        })
    }

    fn lines(&self) -> Vec<String> {
        let elements = self.elements.iter().map(|(set, element)| format!("{set}: {element}"));
        self.rules.iter().cloned().chain(elements).collect()
    }

    #[track_caller]
    fn wait_until_back(&self, node: &Host) {
        eventually("the table to be repaired", || {
            let (then, now) = (self.lines(), Self::of(node).lines());
            let differs = |line: &&String| then.contains(line) != now.contains(line);
            let difference: Vec<_> = then.iter().chain(&now).filter(differs).collect();
            (then == now).then_some(()).ok_or_else(|| format!("it differs in {difference:#?}"))
        });
    }
}

#[track_caller]
fn assert_repaired(scene: &Scene, commands: &str) {
    let before = Listing::settled(scene.node());
    assert!(!before.elements.is_empty(), "the table has no elements: {before:#?}");
    scene.node().write("/run/damage.nft", commands);
    scene.node().sh("nft -f /run/damage.nft");
    before.wait_until_back(scene.node());
    assert_all_served(scene);
}

#[track_caller]
fn assert_all_served(scene: &Scene) {
    assert_served(&scene.clients(), &[scene.cluster_ips(), scene.node_ports()].concat());
}

fn a_flushed_or_changed_table_is_repaired(scene: &Scene) {
    let targets = scene.node_ports().into_iter();
    let mut held =
        Vec::from_iter(targets.flat_map(|(to, _)| Held::each_transport(scene.outside(), to)));
    for damage in [
        "flush ruleset".to_owned(),
        format!("flush table {TABLE}"),
        format!("add table {TABLE} {{ flags dormant; }}"),
        format!("add chain {TABLE} one-way {{ policy drop; }}"),
        format!("add rule {TABLE} one-way drop"),
    ] {
        assert_repaired(scene, &damage);
        assert_unchanged(&mut held, &damage);
    }
}

/// The last rule of each chain in turn. A repair may change the handles.
fn a_deleted_rule_is_repaired(scene: &Scene) {
    let rules = Listing::of(scene.node()).rules;
    let chains: Vec<_> =
        rules.iter().filter_map(|it| it.strip_prefix("chain ")?.strip_suffix(" {")).collect();
    assert!(!chains.is_empty(), "the table has no chains");
    for chain in chains {
        let listed = scene.node().sh(&format!("nft --handle list chain {TABLE} {chain}"));
        let handle = listed.rsplit("# handle ").next().unwrap().lines().next().unwrap();
        assert_repaired(scene, &format!("delete rule {TABLE} {chain} handle {handle}"));
    }
}

/// One of each set and map in turn.
fn a_deleted_element_is_repaired(scene: &Scene) {
    let mut elements = Listing::of(scene.node()).elements;
    elements.dedup_by_key(|(set, _)| set.clone());
    assert!(!elements.is_empty(), "the table has no elements");
    for (set, element) in elements {
        let key = element.split(" : ").next().unwrap();
        assert_repaired(scene, &format!("delete element {TABLE} {set} {{ {key} }}"));
    }
}

/// A new interval set would be empty for the first moments of the new rules.
fn a_rewrite_keeps_the_interval_sets_and_corrects_them(scene: &Scene) {
    const SET: &str = "node-port-addresses-v4";
    let handles = || {
        let listing = scene.node().sh(&format!("nft --handle list table {TABLE}"));
        let is_kept = |line: &&str| {
            line.contains("set ") && line.contains("sources-v")
                || line.contains(&format!("set {SET}"))
        };
        Vec::from_iter(listing.lines().filter(is_kept).map(String::from))
    };
    let before = handles();
    assert_eq!(before.len(), 5, "{before:?}");
    for damage in [
        format!("add element {TABLE} {SET} {{ 192.0.2.0/24 . 0-65535, 203.0.113.9 . 80 }}"),
        format!("flush set {TABLE} {SET}"),
        format!("table {TABLE} {{ chain other {{ tcp dport {{ 1, 2 }} drop; }}; }}"),
    ] {
        assert_repaired(scene, &damage);
        assert_eq!(handles(), before, "after {damage}");
    }
    let retyped = format!("add set {TABLE} {SET} {{ type ipv4_addr; }}");
    assert_repaired(scene, &format!("flush table {TABLE}; delete set {TABLE} {SET}; {retyped}"));
}

fn a_udp_flow_that_began_without_the_table_recovers(scene: &Scene) {
    let node = scene.node();
    let targets = [cluster_ips(scene.remote()), scene.node_ports_of(scene.remote())].concat();
    let mut flows = node.while_stopped(|| {
        node.sh("nft flush ruleset; conntrack -F");
        let dials = targets.iter().flat_map(|(to, _)| scene.clients().map(|client| (client, *to)));
        let flows: Vec<_> = dials.map(|(client, to)| client.connect(Udp, to).unwrap()).collect();
        flows.iter().for_each(|flow| _ = flow.socket().send(b"ping").unwrap());
        wait_until("an entry for each flow", || {
            let count = |&(to, _): &(std::net::SocketAddr, _)| {
                let filters = format!("-p udp -d {} --dport {}", to.ip(), to.port());
                entries(node, Family::of(to.ip()), &filters).len()
            };
            targets.iter().map(count).sum::<usize>() == flows.len()
        });
        flows
    });
    flows.iter_mut().for_each(|flow| assert_eq!(wait_for_recovery(flow), "remote"));
}

const SAVE: &str = "{ echo flush ruleset; nft list ruleset; } >/run/saved.nft";
const LOAD: &str = "nft -f /run/saved.nft";

/// With the agent stopped, so that no repair hides a rule that `nft` has read differently.
fn the_listed_ruleset_loads_and_serves(scene: &Scene) {
    let (node, before) = (scene.node(), Listing::settled(scene.node()));
    node.stop();
    node.sh(&format!("{SAVE}; {LOAD}"));
    assert_eq!(Listing::of(node), before);
    assert_all_served(scene);
    node.start(&super::agent());
    // Without the flush, loading appends each rule a second time.
    assert_repaired(scene, &node.sh("nft list ruleset"));
}

fn an_old_ruleset_never_leads_to_the_backend_of_another_service(scene: &Scene) {
    let (lab, node, shop) = (&scene.lab, scene.node(), &scene.shop);
    let (deleted, _echoes) = scene.with_backends("deleted", 8);
    let changed = lab.service("changed").exposed().endpoints([shop.local.endpoint()]);
    lab.apply(&deleted);
    let changed = scene.add(changed);
    node.sh(SAVE);

    lab.delete(&deleted);
    lab.settle();
    let remote = [shop.remote.endpoint()];
    let changed = changed.endpoints(remote.clone());
    let added = lab.service("added").exposed().endpoints(remote.clone());
    let successor = Service { name: "successor".into(), ..deleted }.endpoints(remote);
    let services = [changed, added, successor];
    lab.apply_all(&services);
    lab.settle();
    let frontends = |service: &Service| {
        let service = answering_as("remote", service.clone());
        let balancers = Family::BOTH.map(|family| target(&service, service.load_balancer(family)));
        [cluster_ips(&service), scene.node_ports_of(&service), balancers].concat()
    };
    let [changed, added, successor] = services.each_ref().map(frontends);
    let targets = [&changed[..], &added, &successor].concat();
    let assert_not_misled = || {
        assert_each(&scene.clients(), &targets, SILENCE, "kept from other Services", |dial| {
            let is_among = |targets: &[_]| targets.contains(&(dial.to, "remote".to_owned()));
            // The node's own flows fall back on the frontend's elements. There only the address tells
            // the successor from the Service that had it.
            let may_fall_back = dial.client.name() == node.name();
            dial.answer().is_none_or(|answer| match answer.backend.as_str() {
                "remote" => true,
                "local" => is_among(&changed),
                _ => may_fall_back && is_among(&successor),
            })
        });
    };
    let current = Listing::settled(node);
    node.sh(LOAD);
    assert_not_misled();
    current.wait_until_back(node);
    assert_served(&scene.clients(), &targets);

    node.stop();
    node.sh(LOAD);
    assert_ne!(Listing::of(node), current, "the saved ruleset is not stale");
    assert_not_misled();
    node.start(&super::agent());
    assert_served(&scene.clients(), &targets);
}

fn no_rule_depends_on_a_service(scene: &Scene) {
    let (lab, before) = (&scene.lab, Listing::of(scene.node()));
    let service = |name| lab.service(name).exposed().endpoints([scene.shop.remote.endpoint()]);
    lab.apply_all(&[
        service("sticky").affinity(60),
        service("restricted").source_ranges(tests::addresses::LAN.both()),
        service("elsewhere").internal_local().external_local(),
        service("hashed").algorithm("maglev").only(Family::V6),
        service("empty").endpoints([]),
    ]);
    lab.settle();
    let after = Listing::of(scene.node());
    assert_eq!(after.rules, before.rules);
    assert!(after.elements.len() > before.elements.len(), "the Services have no elements");
}

fn an_endpoint_change_touches_few_elements(scene: &Scene) {
    let (node, pods) = (scene.node(), scene.lab.nodes()[1].pod_range());
    let endpoint = |place| Endpoint::new(pods.nth(place));
    let mut large = scene.add(scene.lab.service("large").endpoints((100..300).map(endpoint)));
    let monitor = Daemon::spawn("nft", node.command("nft").arg("monitor"));
    let catch_up = |name: &str| {
        wait_until("the monitor to catch up", || {
            node.sh(&format!("nft add table inet {name}; nft delete table inet {name}"));
            monitor.log().contains(name)
        });
    };
    catch_up("before");
    large.endpoints[0] = endpoint(300);
    scene.add(large);
    catch_up("after");
    let log = monitor.log();
    let changes: Vec<_> = log.lines().filter(|line| line.contains(TABLE)).collect();
    assert!(changes.iter().all(|line| line.contains(" element ")), "{changes:#?}");
    assert!(log.contains(&pods.nth(300).v4.to_string()), "the new endpoint has no element: {log}");
    // The Service has 800 pairs of frontend and backend. Settling changes a few elements too.
    assert!(changes.len() <= 64, "{changes:#?}");
}
