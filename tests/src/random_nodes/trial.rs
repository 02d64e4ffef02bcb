//! Gives a stage a random node's features, sends every kind of flow, and notes what happens.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::atomic::{AtomicU16, Ordering},
    time::Duration,
};

use super::{
    flow::{Dial, Flow, Kind},
    node::{Feature, Presence, RandomNode},
    stage::{Client, Stage},
};
use crate::{Family, concurrently};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    /// Who answered and what source it saw, before the node changed.
    Before(Dial),
    After(Dial),
    /// How many datagrams reached a server.
    Arrivals(Dial),
    Conntrack(Dial),
    /// Whether packets with these addresses left by a device.
    Wire(String),
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Before(dial) => write!(f, "the first answers to {dial}"),
            Self::After(dial) => write!(f, "the last answers to {dial}"),
            Self::Arrivals(dial) => write!(f, "the arrivals of {dial}"),
            Self::Conntrack(dial) => write!(f, "the entries of {dial}"),
            Self::Wire(packets) => write!(f, "on the wire, {packets}"),
        }
    }
}

#[derive(Default)]
pub struct Observations {
    pub facts: BTreeMap<Subject, String>,
    /// The dials whose sockets were connected straight to their backends.
    pub socket_path: BTreeSet<Dial>,
    /// Under kube-proxy: the dials whose clients sent a segment that conntrack found invalid.
    pub invalid: BTreeSet<Dial>,
}

pub fn run(stage: &Stage, node: &RandomNode, timeout: Duration) -> Observations {
    use Presence::*;
    let change = |add: &[Presence], remove: &[Presence]| {
        let mut has_changed = false;
        for (place, (feature, presence)) in node.features.iter().enumerate() {
            let (host, commands) = feature.commands(place, stage, node.family);
            for (script, _) in
                commands.iter().zip([add, remove]).filter(|it| it.1.contains(presence))
            {
                host.sh(script);
                has_changed = true;
            }
        }
        has_changed
    };
    let has_accounting = node.features.iter().any(|(it, _)| *it == Feature::Accounting);
    let dials = Dial::all().into_iter().zip(fresh_ports()..);
    let open = |(dial, port)| Flow::open(stage, dial, node.family, port, timeout);
    let (long, short): (Vec<_>, Vec<_>) = dials.partition(|(it, _)| it.is_long);
    let mut seen = Observations::default();

    watch_wire(stage, node.family);
    let invalid_ports = watch_invalid(stage);
    change(&[Always, Goes], &[]);
    stage.wait_for_analysis(has_accounting);
    let mut flows = concurrently(usize::MAX, long, |dial| {
        let mut flow = open(dial);
        flow.warm_up();
        flow
    });
    seen.facts.extend(flows.iter_mut().map(|it| (Subject::Before(it.dial), it.take_events())));

    if change(&[Comes], &[Goes]) {
        stage.wait_for_analysis(has_accounting);
    }
    let all = flows.into_iter().map(Ok).chain(short.into_iter().map(Err));
    let mut flows = concurrently(usize::MAX, all, |flow| {
        let mut flow = flow.unwrap_or_else(open);
        flow.provoke();
        flow
    });
    let entries = stage.node().sh("conntrack -L");
    let arrivals = std::mem::take(&mut *stage.arrivals.lock().unwrap());
    let invalid_ports = invalid_ports();
    for flow in &mut flows {
        seen.invalid.extend(invalid_ports.contains(&flow.port).then_some(flow.dial));
        seen.facts.insert(Subject::After(flow.dial), flow.take_events());
        let entries = entries_of(flow, &entries);
        let dialled = format!(" dst={} ", flow.to.ip());
        let may_be_translated = (flow.dial.client, flow.dial.kind) == (Client::Pod, Kind::Tcp);
        if may_be_translated && !entries.is_empty() && !entries.contains(&dialled) {
            seen.socket_path.insert(flow.dial);
        }
        seen.facts.insert(Subject::Conntrack(flow.dial), entries);
        seen.facts.extend(
            arrivals.get(&flow.port).map(|it| (Subject::Arrivals(flow.dial), it.to_string())),
        );
    }
    seen.facts.extend(read_wire(stage).map(|packets| (Subject::Wire(packets), "seen".into())));

    change(&[], &[Always, Comes]);
    drop(flows);
    stage.lab.nodes().iter().for_each(|it| drop(it.sh("conntrack -F")));
    seen
}

/// Below the NodePorts. No two flows in a long while share a port, so none meets another's state.
fn fresh_ports() -> u16 {
    static TURN: AtomicU16 = AtomicU16::new(0);
    10_000 + TURN.fetch_add(1, Ordering::Relaxed) % 97 * 200
}

/// Without what chance or the clock decides: timeouts, masqueraded ports and TCP's packet counts.
fn entries_of(flow: &Flow, listing: &str) -> String {
    let own_port = format!("sport={}", flow.port);
    let protocol = if flow.dial.kind == Kind::Tcp { "tcp" } else { "udp" };
    let describe = |line: &str| {
        let words = Vec::from_iter(line.split_whitespace());
        let port = words.iter().find(|it| it.starts_with("sport="))?;
        let kept = ["src=", "dst=", "mark=", "zone=", "[UNREPLIED]"];
        let is_kept = |word: &&str| {
            kept.iter().any(|it| word.starts_with(it))
                || (protocol == "udp" && word.starts_with("packets="))
        };
        (words[0] == protocol && *port == own_port)
            .then(|| Vec::from_iter(words.iter().copied().filter(is_kept)).join(" "))
    };
    Vec::from_iter(BTreeSet::from_iter(listing.lines().filter_map(describe))).join("; ")
}

/// The result reads the source ports of the invalid segments since. The agent's node gets no rule.
fn watch_invalid(stage: &Stage) -> impl FnOnce() -> BTreeSet<u16> {
    let node = Some(stage.node()).filter(|it| it.proxy().is_some_and(|proxy| !proxy.is_agent()));
    node.map(|it| {
        it.sh("nft 'table inet strays { set ports { type inet_service; flags dynamic; }; chain c {
            type filter hook prerouting priority -199
            ct state invalid add @ports { tcp sport }
        }; }'")
    });
    move || {
        let listing =
            node.map(|it| it.sh("nft list set inet strays ports; nft delete table inet strays"));
        listing.iter().flat_map(|it| it.split([' ', ','])).flat_map(str::parse).collect()
    }
}

/// On the router, since a rule on the node would change what the agent does. Of TCP only the SYNs
/// count, because the backends still resend for earlier nodes.
fn watch_wire(stage: &Stage, family: Family) {
    let ip = if family == Family::V4 { "ip" } else { "ip6" };
    let key = format!("iifname . {ip} saddr . {ip} daddr . meta l4proto");
    let note = format!("iifname \"node-a-*\" add @seen {{ {key} }}");
    stage.lab.router().sh(&format!(
        "nft 'table bridge wire {{ set seen {{ typeof {key}; flags dynamic; }}; chain c {{
            type filter hook prerouting priority 0
            meta l4proto udp {note}
            tcp flags == syn tcp dport != 6443 {note}
        }}; }}'"
    ));
}

fn read_wire(stage: &Stage) -> impl Iterator<Item = String> {
    let listing =
        stage.lab.router().sh("nft list set bridge wire seen; nft delete table bridge wire");
    let elements =
        listing.split([',', '{', '}']).map(str::trim).filter(|it| it.starts_with("\"node-a"));
    Vec::from_iter(elements.map(String::from)).into_iter()
}
