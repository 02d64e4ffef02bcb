//! The rules of our table. None depends on a Service.

use libc::{
    NF_INET_LOCAL_OUT, NF_INET_POST_ROUTING, NF_INET_PRE_ROUTING, NF_IP_PRI_NAT_DST,
    NF_IP_PRI_NAT_SRC, NF_IP_PRI_RAW,
};
use proxy_common::{
    base::net::{Family, PortRange, Protocol},
    features::{
        conntrack::Status,
        tag::{Tag, Verdict},
    },
    node::{LOOPBACK, nat::UNTRACKED_MAC},
};

use super::{
    rule::{
        Meta, Rule,
        Test::{self, Is, IsNot},
    },
    sets::{Fact, Field, Scope, Set},
};
use crate::{
    firewall::state::{INVALID, NEW},
    host::nftables::INET_INGRESS,
};

/// The `skb->priority` of the datagram by which the agent renews [`Set::Alive`]. No tag has this value.
pub const HEARTBEAT: u32 = Tag::MAGIC | Tag::VERDICT_MASK | Tag::NUMBER_MASK;

/// TCP's flags.
const SYN: u8 = 0x02;
const RST: u8 = 0x04;
const FIN_SYN_RST: u8 = 0x07;

/// What the operator decides about the rules.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Masquerading {
    /// The bit of a packet's mark that asks for masquerading, as kube-proxy's `masqueradeBit` does.
    pub bit: u8,
    pub ports: Option<PortRange>,
    /// `masqueradeAll`.
    pub all: bool,
}

pub struct Chain {
    pub name: String,
    pub base: Option<Base>,
    pub rules: Vec<Rule>,
}

pub struct Base {
    pub kind: &'static str,
    pub hook: i32,
    pub priority: i32,
}

fn chain(name: &str, rules: impl IntoIterator<Item = Rule>) -> Chain {
    Chain { name: name.into(), base: None, rules: rules.into_iter().collect() }
}

impl Chain {
    fn at(self, kind: &'static str, hook: i32, priority: i32) -> Self {
        Self { base: Some(Base { kind, hook, priority }), ..self }
    }
}

fn rule() -> Rule {
    Rule::default()
}

fn tagged(test: Test) -> Rule {
    rule().meta(Meta::Priority, Tag::MAGIC_MASK, test, Tag::MAGIC)
}

fn deferred() -> Rule {
    rule().meta(Meta::Priority, Tag::MAGIC_MASK, Is, Tag::DEFERRED)
}

/// Leaves a packet untranslated once kube-proxy has taken over. Its iptables mode refuses a
/// connection that way, and our stale elements must not serve it instead.
fn superseded() -> Rule {
    rule().member(Is, Set::Successor).member(IsNot, Set::Handover).accept()
}

fn has_verdict(verdict: Verdict) -> Rule {
    rule().meta(
        Meta::Priority,
        Tag::MAGIC_MASK | Tag::VERDICT_MASK,
        Is,
        Tag::MAGIC | verdict.bits(),
    )
}

pub fn chains(masquerading: Masquerading) -> Vec<Chain> {
    let mark = 1 << masquerading.bit;
    let mut chains = forwarded(mark);
    chains.extend(left_over(masquerading.all.then_some(mark)));
    chains.extend(invalid());
    chains.extend(from_node(mark));
    chains.extend(leaving(mark, masquerading.ports));
    chains
}

/// The kernel translates by conntrack's entries only while a NAT chain exists, and some rule uses
/// conntrack.
pub fn keep_nat() -> Chain {
    let uses_conntrack = rule().conntrack(libc::NFT_CT_STATE, NEW);
    chain("keep-nat", [uses_conntrack]).at("nat", NF_INET_PRE_ROUTING, NF_IP_PRI_NAT_DST)
}

/// Just before other NAT chains, so that kube-proxy's leftover rules never win.
const FIRST: i32 = NF_IP_PRI_NAT_DST - 1;

/// After other NAT chains, so that a kube-proxy that has come back wins.
const LAST: i32 = NF_IP_PRI_NAT_DST + 10;

/// Sends the packets that `entries` match to `target`, and drops those that it has no backend for.
///
/// A lookup can miss while a transaction takes effect, so a miss counts only in a second base chain.
fn twice(name: &str, hook: i32, entries: &[Rule], target: &str) -> [Chain; 3] {
    let enter = |target: &str| Vec::from_iter(entries.iter().map(|it| it.clone().goto(target)));
    let drops = Scope::all().map(|scope| is_for(Fact::Frontends, scope).drop());
    let last_resort = format!("{target}-or-drop");
    [
        chain(name, enter(target)).at("nat", hook, FIRST - 1),
        chain(&format!("{name}-again"), enter(&last_resort)).at("nat", hook, FIRST),
        chain(&last_resort, [rule().jump(target)].into_iter().chain(drops)),
    ]
}

/// Packets that the programs have tagged as they arrived.
fn forwarded(mark: u32) -> Vec<Chain> {
    let verdicts = [
        has_verdict(Verdict::Drop).drop(),
        has_verdict(Verdict::Refuse).goto("refuse"),
        has_verdict(Verdict::Masquerade).set_meta(Meta::Mark, !mark, mark),
    ];
    let translate = |scope| rule().dnat_by(Set::Of(Fact::Backends, scope), scope.family);
    // SCTP ignores the ICMP error, so the programs or the node's own stack abort it.
    let sctp = Family::ALL.map(|family| rule().protocol(Protocol::Sctp).dnat_to_itself(family));
    let [mut first, second, last_resort] =
        twice("prerouting", NF_INET_PRE_ROUTING, &[tagged(Is)], "tagged");
    first.rules.extend([
        deferred().member(IsNot, Set::Successor).update(Set::Handover),
        deferred().update(Set::Successor),
    ]);
    vec![
        first,
        second,
        last_resort,
        chain("tagged", verdicts.into_iter().chain(Scope::all().map(translate))),
        chain(
            "refuse",
            sctp.into_iter()
                .chain([rule().protocol(Protocol::Tcp).reject_with_reset(), rule().reject()]),
        ),
        // Conntrack must skip what the programs send through the stack in one direction only. The
        // chain is on the loopback device alone, because one in prerouting would slow every packet.
        chain("one-way", [rule().source_mac(&UNTRACKED_MAC).notrack()]).at(
            "filter",
            INET_INGRESS,
            NF_IP_PRI_RAW,
        ),
    ]
}

/// Packets that the programs have left to kube-proxy, and those of a pod that has no programs yet.
fn left_over(mark: Option<u32>) -> Vec<Chain> {
    // Every new flow that is not for a Service comes here, and is to cost few lookups.
    let entries =
        [deferred()].into_iter().chain(Scope::all().map(|it| is_for(Fact::Frontends, it)));
    let entries = entries.map(|entry| entry.goto("left-over"));
    let first = [
        superseded(),
        deferred().set_meta(Meta::Priority, !Tag::MAGIC_MASK, Tag::MAGIC).goto("tagged-or-drop"),
        // A segment without SYN may belong to a flow of the agent's own table.
        rule().tcp_without(SYN).accept(),
        rule().in_loopback_range(Field::Destination(Family::V4)).accept(),
    ];
    let scopes = Scope::all().filter(|scope| !scope.is_node_port);
    let dispatch = |scope| {
        let is_frontend = rule().member(Is, Set::Of(Fact::Frontends, scope));
        is_frontend.member(IsNot, Set::Of(Fact::External, scope)).goto(&scope.name("untagged"))
    };
    let serve = |scope: Scope| {
        let refuse = rule().member(Is, Set::Of(Fact::Refused, scope)).goto("refuse");
        let masquerade = mark.map(|mark| rule().set_meta(Meta::Mark, !mark, mark));
        chain(
            &scope.name("untagged"),
            [refuse].into_iter().chain(masquerade).chain(fall_back(scope)).chain([rule().drop()]),
        )
    };
    // For any other frontend the client is treated as the node is, unless it must keep its address.
    let local = Scope::all().map(|scope| is_for(Fact::Local, scope).drop());
    let rules = first.into_iter().chain(scopes.clone().map(dispatch));
    let rules = rules.chain(local).chain([rule().goto("node-or-drop")]);
    let base = chain("prerouting-last", entries).at("nat", NF_INET_PRE_ROUTING, LAST);
    scopes.map(serve).chain([chain("left-over", rules), base]).collect()
}

/// Matches a packet for a frontend of which the fact holds.
fn is_for(fact: Fact, scope: Scope) -> Rule {
    let addresses = scope.is_node_port.then_some(Set::NodePortAddresses(scope.family));
    let sets = [Set::Of(fact, scope)].into_iter().chain(addresses);
    sets.fold(rule(), |rule, set| rule.member(Is, set))
}

fn fall_back(scope: Scope) -> [Rule; 2] {
    [Fact::Spread, Fact::Fallback].map(|it| rule().dnat_by(Set::Of(it, scope), scope.family))
}

/// Conntrack leaves a segment beyond its window untranslated, and the reset that this draws would end
/// the connection. kube-proxy drops every invalid packet, which breaks asymmetric routes too.
fn invalid() -> [Chain; 2] {
    let entry = rule().conntrack(libc::NFT_CT_STATE, INVALID).tcp_without(FIN_SYN_RST);
    let rules = [
        tagged(Is).drop(),
        rule().member(IsNot, Set::BackendPorts).accept(),
        rule().local_destination(IsNot).drop(),
        // The segment may be for one of the node's own sockets. If it is not, `untag` drops the
        // node's reset.
        rule().update(Set::Strays),
    ];
    [
        chain("out-of-window", [entry.goto("invalid")]).at("filter", NF_INET_PRE_ROUTING, FIRST),
        chain("invalid", rules),
    ]
}

/// The node's own packets, which have a tag only if their socket has connected.
fn from_node(mark: u32) -> Vec<Chain> {
    let heartbeat = rule().meta(Meta::Priority, u32::MAX, Is, HEARTBEAT).update(Set::Alive).drop();
    let first = [tagged(Is), rule().member(Is, Set::Alive)];
    // Without an agent the elements go stale, and a kube-proxy that has come back must win.
    let last = [superseded(), rule().member(IsNot, Set::Alive).goto("node-or-drop")];
    let exempt = [
        // The stack would not route a packet with a loopback source to any backend.
        rule().in_loopback_range(Field::Source(Family::V4)).accept(),
        // A segment without SYN may belong to a flow of the agent's own table.
        tagged(IsNot).tcp_without(SYN).accept(),
    ];
    let dispatch =
        Scope::all().map(|scope| is_for(Fact::Frontends, scope).goto(&scope.name("serve")));
    let chains = [
        // The heartbeat is taken before any other rule can drop it, or exempt it from NAT.
        chain("heartbeat", [heartbeat]).at("filter", NF_INET_LOCAL_OUT, NF_IP_PRI_RAW - 100),
        chain("output-unattended", last).at("nat", NF_INET_LOCAL_OUT, LAST),
        chain("node", exempt.into_iter().chain(dispatch)),
    ];
    let serving = Scope::all().map(|scope| serve_node(scope, mark));
    twice("output", NF_INET_LOCAL_OUT, &first, "node")
        .into_iter()
        .chain(chains)
        .chain(serving)
        .collect()
}

fn serve_node(scope: Scope, mark: u32) -> Chain {
    let set = |fact| Set::Of(fact, scope);
    let is_masqueraded = match scope.is_node_port {
        true => rule(),
        false => rule().member(IsNot, set(Fact::Unmasqueraded)),
    };
    let rules = [
        rule().member(Is, set(Fact::Refused)).goto("refuse"),
        rule().member(Is, set(Fact::Guarded)).member(IsNot, set(Fact::Sources)).drop(),
        is_masqueraded.set_meta(Meta::Mark, !mark, mark),
        tagged(Is).dnat_by(set(Fact::Backends), scope.family),
    ];
    chain(&scope.name("serve"), rules.into_iter().chain(fall_back(scope)))
}

fn leaving(mark: u32, ports: Option<PortRange>) -> Vec<Chain> {
    let protocols =
        [Protocol::Tcp, Protocol::Udp, Protocol::Sctp].into_iter().filter(|_| ports.is_some());
    let masquerade =
        [rule().meta(Meta::Mark, mark, Is, 0).accept(), rule().set_meta(Meta::Mark, !mark, 0)]
            .into_iter()
            .chain(protocols.map(|protocol| rule().protocol(protocol).masquerade(ports)))
            .chain([rule().masquerade(None)]);
    let untag = [
        rule().meta(Meta::Priority, Tag::EITHER_MASK, Is, Tag::DEFERRED).set_meta(
            Meta::Priority,
            Tag::EARLIER_MASK,
            0,
        ),
        // The mark is left if another chain's SNAT has won. It is cleared, or a tunnel's outer
        // packet would be masqueraded.
        (rule().meta(Meta::Mark, mark, IsNot, 0))
            .conntrack(libc::NFT_CT_STATE, NEW)
            .conntrack(libc::NFT_CT_STATUS, Status::DNAT.0)
            .set_meta(Meta::Mark, !mark, 0),
        // The node's answer to a backend's untranslated segment would end the connection. On the
        // loopback device no segment is delayed, so there the connection is broken already.
        (rule().conntrack(libc::NFT_CT_STATE, INVALID).tcp_flags(RST, RST))
            .meta(Meta::InputDevice, u32::MAX, Is, 0)
            .meta(Meta::OutputDevice, u32::MAX, IsNot, LOOPBACK.index)
            .fields_in(&[Field::Port, Field::SourcePort(u16::MAX)], Set::Strays)
            .drop(),
    ];
    vec![
        // Masquerading has the priority of kube-proxy's. The newest chain of a priority runs first,
        // so an appended SNAT loses.
        chain("postrouting", masquerade).at("nat", NF_INET_POST_ROUTING, NF_IP_PRI_NAT_SRC),
        chain("untag", untag).at("filter", NF_INET_POST_ROUTING, NF_IP_PRI_NAT_SRC + 2),
    ]
}
