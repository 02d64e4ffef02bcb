//! Holds `explain` against real traffic.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
};

use serde::Deserialize;
use tests::{
    ECHO_PORT, Family, Lab, Node, Outcome, PATIENCE, Protocol, SILENCE, Shape,
    addresses::POD_RANGE,
    concurrently,
    scenarios::{Cast, Client, Dial, Expected, Row, Setting, Table, Transport},
};

use super::{assert_fields, assert_row, failure, json};

/// Chance alone never hides one of a few backends for this long.
const MOST_TRIES: usize = 200;
const THREADS: usize = 128;

#[derive(Debug, Deserialize)]
struct Said {
    verdict: String,
    backends: Vec<Backend>,
}

#[derive(Debug, Deserialize)]
struct Backend {
    address: SocketAddr,
    eligible: bool,
    source: Option<IpAddr>,
}

#[test]
fn explain_foretells_the_whole_scenario_table() {
    check_table(Shape::Routed, &Setting::ALL);
}

#[test]
fn explain_foretells_the_default_rows_on_an_overlay() {
    check_table(Shape::Overlay, &[Setting::Default]);
}

fn check_table(shape: Shape, settings: &[Setting]) {
    let lab = Lab::builder().shape(shape).start();
    let (table, mut failures) = (Table::new(&lab), Vec::new());
    for &setting in settings {
        table.switch_to(setting);
        table.cast.use_fresh_ports();
        let rows: Vec<_> = table.rows.iter().filter(|row| row.setting == setting).collect();
        // Once affinity holds a backend, `explain` must name that very one.
        for row in rows.iter().filter(|row| matches!(row.expected, Expected::Sticky(..))) {
            table.cast.probe(&row.dial, PATIENCE);
        }
        let results = concurrently(THREADS, ask(&table.cast, rows), |(row, said)| {
            let problem = verify(&table.cast, row, &said).err()?;
            Some(format!("{row:?}\n    {problem}, but it said {said:?}"))
        });
        failures.extend(results.into_iter().flatten());
    }
    let (count, shown) = (failures.len(), failures[..failures.len().min(20)].join("\n"));
    assert!(count == 0, "{count} of {} rows failed:\n{shown}", table.rows.len());
}

/// Asks about all the addresses of one client at once.
fn ask<'a>(cast: &Cast, rows: Vec<&'a Row>) -> Vec<(&'a Row, Said)> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for row in rows {
        groups.entry(flags(cast, &row.dial)).or_default().push(row);
    }
    let answers = groups.into_iter().flat_map(|(flags, rows)| {
        let addresses: Vec<_> = rows.iter().map(|row| row.dial.to.to_string()).collect();
        let command = format!("explain -o json {flags} {}", addresses.join(" "));
        let text = cast.lab.nodes()[0].inspect(&command);
        let said = serde_json::Deserializer::from_str(&text).into_iter().map(Result::unwrap);
        let said: Vec<Said> = said.collect();
        assert_eq!(said.len(), rows.len());
        rows.into_iter().zip(said)
    });
    answers.collect()
}

fn flags(cast: &Cast, dial: &Dial) -> String {
    let mut flags = format!("--protocol {}", dial.transport.protocol());
    if dial.transport == Transport::UnconnectedUdp {
        flags += " --unconnected";
    }
    let sender = match dial.client {
        // Its node's CNI has masqueraded it on the way here.
        Client::RemotePod if cast.lab.has_rules() => Client::RemoteNode,
        client => client,
    };
    if sender != Client::Node {
        flags += &format!(" --from {}", cast.host(sender).ip(Family::of(dial.to.ip())));
    }
    flags
}

fn verify(cast: &Cast, row: &Row, said: &Said) -> Result<(), String> {
    let (verdict, outcome, timeout) = match row.expected {
        Expected::Spread(..) | Expected::Sticky(..) => return verify_backends(cast, row, said),
        Expected::Refused => ("Refused", Outcome::Refused, PATIENCE / 4),
        Expected::Dropped => ("Dropped", Outcome::Dropped, SILENCE),
        Expected::Closed => ("Untouched", Outcome::Refused, PATIENCE / 4),
        Expected::Unrouted => ("Untouched", Outcome::Dropped, SILENCE),
    };
    let got = cast.probe(&row.dial, timeout);
    let agrees = said.verdict == verdict && !said.backends.iter().any(|it| it.eligible);
    if got == outcome && agrees { Ok(()) } else { Err(format!("got {got:?}")) }
}

/// Every eligible backend must answer, no other may, and each must see the very source foretold.
fn verify_backends(cast: &Cast, row: &Row, said: &Said) -> Result<(), String> {
    let eligible = said.backends.iter().filter(|backend| backend.eligible);
    let foretold: BTreeSet<_> = eligible.map(|backend| (backend.address, backend.source)).collect();
    let wanted = if let Expected::Spread(backends, _) = row.expected { backends.len() } else { 1 };
    let mut seen = BTreeSet::new();
    for _ in 0..MOST_TRIES {
        let answer = match cast.probe(&row.dial, PATIENCE / 4) {
            Outcome::Answered(answer) => answer,
            got => return Err(format!("got {got:?}")),
        };
        let (endpoint, family) = (cast.endpoint(&answer.backend), Family::of(row.dial.to.ip()));
        let backend = endpoint.ips.at(family, endpoint.port.unwrap_or(ECHO_PORT));
        let source = answer.source.ip();
        let before_cni = foretold.iter().find(|&&(address, foretold)| {
            address == backend
                && foretold.is_some_and(|from| cni_masquerades(cast.lab, from, backend.ip()))
                && cast.lab.nodes()[0].owns(source)
        });
        seen.insert(before_cni.copied().unwrap_or((backend, Some(source))));
        if seen.len() == wanted {
            break;
        }
    }
    let agrees = said.verdict == "Forwarded" && seen == foretold;
    if agrees { Ok(()) } else { Err(format!("saw {seen:?}")) }
}

/// The rules of `node-a`, of which `explain` knows nothing.
fn cni_masquerades(lab: &Lab, from: IpAddr, to: IpAddr) -> bool {
    let node = &lab.nodes()[0];
    let leaves_node = !node.owns(to) && !node.pod_range().contains(to);
    let (from_pods, to_pods) = (POD_RANGE.contains(from), POD_RANGE.contains(to));
    leaves_node && from_pods != to_pods && (from_pods || lab.shape().is_bridged())
}

#[test]
fn explain_gives_its_reasons() {
    let lab = Lab::builder().nodes(1).start();
    let node = &lab.nodes()[0];
    let [ready, leaving, unready] = ["ready", "leaving", "unready"].map(|name| node.pod(name));
    let web = lab.service("web").exposed().external_local().endpoints([
        ready.endpoint(),
        leaving.endpoint().terminating(),
        unready.endpoint().unready(),
        tests::Endpoint::new(lab.router().ips()).on("elsewhere"),
    ]);
    let web = web.source_ranges(["192.0.2.0/24".parse().unwrap()]);
    lab.apply(&web);
    lab.settle();
    node.stop();

    let outside = lab.outside().ip(Family::V4);
    let explain = |to| node.inspect(&format!("explain {to} --from {outside}"));
    let text = explain(web.node_port(node.ip(Family::V4)));
    for row in [
        "Service: default/web:tcp",
        "Frontend: NodePort, policy Local",
        "Path: packet",
        "Engine: conntrack",
        "Verdict: Forwarded",
        &format!("{}:8080 Ready local true {outside} conntrack", ready.ip(Family::V4)),
        "Terminating local false <none> <none> 1 0 it is terminating",
        "NotReady local false <none> <none> 1 0 it is not ready",
        "Ready remote false <none> <none> 1 0 the policy is Local",
    ] {
        assert_row(&text, row);
    }
    let to = web.node_port(node.ip(Family::V4));
    let answer = json(node, &format!("explain {to} --from {outside}"));
    assert_fields(
        &answer,
        "to from protocol clientType clientMessage verdict verdictMessage dropReason service \
         frontend path pathMessage offload backends warnings",
    );
    let fields = "address ready serving terminating local eligible ejected weight openConnections \
                  probe source message engine engineMessage";
    assert_fields(&answer["backends"][0], fields);
    assert_eq!([&answer["clientType"], &answer["path"]], ["Outside", "packet"]);

    let text = explain(web.load_balancer(Family::V4));
    assert_row(&text, "Dropped: the client is outside loadBalancerSourceRanges");
    assert_row(&explain(web.node_port(outside)), "not an address of this node");

    let mixed = ["explain", "10.96.0.1:443", "--from", "fd00::1"];
    assert_row(&failure(node.cli().args(mixed)), "different families");
    a_missing_route_is_named(node, web.cluster_ip(Family::V4));
}

fn a_missing_route_is_named(node: &Node, frontend: SocketAddr) {
    let warnings = || json(node, &format!("explain {frontend} -p udp"))["warnings"].to_string();
    assert_eq!(warnings(), "[]");
    node.configure("route delete default");
    assert!(node.connect(Protocol::Udp, frontend).is_err());
    assert_row(&warnings(), "the node has no route");
}
