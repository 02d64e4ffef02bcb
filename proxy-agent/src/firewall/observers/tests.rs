use proxy_common::node::shortcuts::Shortcut::{self, *};

use super::Watchers;
use crate::firewall::{
    Ruleset,
    rule::{
        Condition,
        Effect::{self, *},
        Field, Input, Rule, Step, Test,
        Verdict::{self, *},
        state, tcp,
    },
    ruleset::{
        Base, Chain,
        Hook::{self, *},
        NftFamily, Packet, Tool,
    },
};

fn filter(hook: Hook, priority: i32) -> Base {
    Base { hook, priority, is_nat: false, drops_by_policy: false }
}

fn nat(hook: Hook, priority: i32) -> Base {
    Base { is_nat: true, ..filter(hook, priority) }
}

fn chain(name: impl ToString, base: Option<Base>, rules: Vec<Rule>) -> Chain {
    let tool = Tool::Nft { family: NftFamily(libc::NFPROTO_INET) };
    Chain { tool, table: "wall".into(), name: name.to_string(), base, rules }
}

fn rule(steps: &[Step], verdict: Verdict) -> Rule {
    Rule { verdict, steps: steps.into(), ..Rule::default() }
}

fn on(input: Input) -> Step {
    Step::If(Condition::On(input))
}

fn has(field: Field, bits: u32) -> Step {
    Step::If(Condition::Test(Test { field, mask: bits, ranges: vec![0..=0], is_negated: true }))
}

fn is(field: Field, value: impl TryInto<u32>) -> Step {
    let value = value.try_into().ok().unwrap();
    Step::If(Condition::within(field, vec![value..=value], false))
}

fn does(effect: Effect) -> Step {
    Step::Do(effect)
}

/// A base chain that jumps to the rules.
fn behind(base: Base, rules: Vec<Rule>) -> Ruleset {
    Ruleset::new(vec![
        chain("base", Some(base), vec![rule(&[], Jump("inner".into()))]),
        chain("inner", None, rules),
        chain("empty", None, vec![]),
        chain("unreachable", None, vec![rule(&[does(Unknown), does(SetsPriority)], Deny)]),
    ])
}

fn observed(rules: &Ruleset, watchers: Watchers) -> Vec<Shortcut> {
    let shortcuts = [Offload, OffloadUnanswered, Socket, SwitchedFlow].into_iter();
    shortcuts.filter(|&it| rules.observer_of(it, watchers).is_some()).collect()
}

const NONE: &[Shortcut] = &[];
const OFFLOAD: &[Shortcut] = &[Offload, OffloadUnanswered];
const NAT: &[Shortcut] = &[Socket, SwitchedFlow];
const ALL: &[Shortcut] = &[Offload, OffloadUnanswered, Socket, SwitchedFlow];

#[test]
fn a_rule_tells_by_what_differs_at_its_hook() {
    use Input::{Destination, Flow, Mark, Nat, Source};
    let (raw, forward) = (filter(Prerouting, -300), filter(Forward, 0));
    let to_node = is(Field::DestinationType, libc::RTN_LOCAL);
    let cases = [
        (filter(Ingress, 0), vec![on(Destination)], Deny, NAT),
        (filter(Ingress, 0), vec![on(Input::Packet)], Deny, OFFLOAD),
        (raw, vec![on(Source), on(Flow)], Deny, NONE),
        (raw, vec![on(Destination)], Continue, NONE),
        (raw, vec![on(Destination), does(Marks)], Continue, NAT),
        (raw, vec![on(Destination), is(Field::Protocol, libc::IPPROTO_ICMP)], Deny, NONE),
        (raw, vec![is(Field::Protocol, libc::IPPROTO_UDP), on(Destination)], Deny, &[SwitchedFlow]),
        (raw, vec![Step::If(Condition::ToLinkLocal), does(Untracks)], Continue, NONE),
        (raw, vec![on(Source), does(Untracks)], Continue, NAT),
        (raw, vec![on(Source), does(SetsZone)], Continue, NAT),
        (raw, vec![does(Records)], Continue, ALL),
        (filter(Prerouting, -100), vec![on(Destination)], Deny, NAT),
        (filter(Prerouting, -99), vec![on(Destination)], Deny, NONE),
        (nat(Prerouting, -100), vec![on(Source), does(Translates)], Continue, NAT),
        (nat(Prerouting, -100), vec![to_node, does(Translates)], Continue, &[SwitchedFlow]),
        (
            nat(Postrouting, 100),
            vec![on(Source), on(Input::Packet), does(Translates)],
            Continue,
            NONE,
        ),
        (forward, vec![on(Source), on(Destination), does(Queues)], Continue, NONE),
        (forward, vec![on(Mark)], Deny, &[SwitchedFlow]),
        (forward, vec![on(Nat)], Accept, NAT),
        (forward, vec![has(Field::State, state::DNAT)], Accept, NAT),
        (forward, vec![has(Field::State, state::DNAT)], Jump("empty".into()), NONE),
        (forward, vec![has(Field::Status, 1 << 5)], Accept, NAT),
        (
            forward,
            vec![has(Field::State, state::NEW), does(Records)],
            Continue,
            &[OffloadUnanswered],
        ),
        (forward, vec![does(Records), has(Field::State, state::INVALID)], Deny, OFFLOAD),
        (forward, vec![has(Field::TcpFlags, tcp::SYN), on(Input::Packet)], Deny, NONE),
        (forward, vec![has(Field::TcpFlags, 0x08)], Deny, OFFLOAD),
        (forward, vec![on(Input::Unknown)], Return, ALL),
        (forward, vec![does(Unknown)], Continue, ALL),
        (filter(Input, 0), vec![does(Unknown)], Continue, NONE),
        (filter(Postrouting, 95), vec![on(Source)], Deny, NONE),
        (filter(Postrouting, 200), vec![on(Source)], Deny, NAT),
        (filter(Egress, 0), vec![on(Source)], Deny, NAT),
    ];
    for (number, (base, steps, verdict, expected)) in cases.into_iter().enumerate() {
        let rules = behind(base, vec![rule(&steps, verdict)]);
        assert_eq!(observed(&rules, Watchers::default()), expected, "case {number}");
    }
}

#[test]
fn an_established_packet_meets_no_rule_behind_the_one_that_accepts_it() {
    let log = rule(&[does(Records)], Deny);
    let accept =
        |more: &[Step]| rule(&[&[has(Field::State, state::ESTABLISHED)], more].concat(), Accept);
    for (rules, expected) in [
        (vec![accept(&[]), log.clone()], &[OffloadUnanswered][..]),
        (vec![accept(&[on(Input::Flow)]), log.clone()], OFFLOAD),
        (vec![log.clone(), accept(&[])], OFFLOAD),
        (vec![rule(&[], Goto("empty".into())), log], NONE),
    ] {
        assert_eq!(observed(&behind(filter(Forward, 0), rules), Watchers::default()), expected);
    }
}

#[test]
fn a_chain_that_sees_a_flow_only_one_way_tells_by_a_drop_policy_too() {
    for (base, shortcut) in [(nat(Prerouting, -100), Socket), (filter(Output, 0), LocalhostFlow)] {
        let observer = |base| {
            let rules = Ruleset::new(vec![chain("base", Some(base), vec![])]);
            rules.observer_of(shortcut, Watchers::default()).map(|it| it.to_string())
        };
        assert_eq!(observer(base), None);
        let named = observer(Base { drops_by_policy: true, ..base });
        assert_eq!(named.unwrap(), "the policy of the chain base in nft table inet wall");
    }
}

#[test]
fn accounting_and_monitors_tell_too() {
    let rules = Ruleset::new(Vec::new());
    assert_eq!(observed(&rules, Watchers { has_accounting: true, has_monitor: false }), ALL);
    assert_eq!(observed(&rules, Watchers { has_accounting: false, has_monitor: true }), NAT);
}

#[test]
fn only_a_chain_ahead_of_ours_overwrites_the_tag() {
    for (base, expected) in [
        (filter(Ingress, 500), Some("inner")),
        (filter(Prerouting, -100), Some("inner")),
        (nat(Prerouting, -101), Some("inner")),
        (nat(Prerouting, -100), None),
        (filter(Prerouting, -99), None),
        (filter(Forward, -150), None),
    ] {
        let rules = behind(base, vec![rule(&[does(SetsPriority)], Continue)]);
        assert_eq!(rules.overwrites_priority().map(|it| &*it.name), expected);
    }
}

/// Each chain enters the next twice, so a walk without a memory would never end.
#[test]
fn deeply_nested_chains_take_bounded_time_and_stack() {
    const DEPTH: usize = 25_000;
    let jump = |to: usize| rule(&[], Jump(to.to_string()));
    let last = rule(&[on(Input::Packet)], Deny);
    let mut chains =
        vec![chain("base", Some(filter(Forward, 0)), vec![jump(0), last, rule(&[], Deny)])];
    chains.extend((0..DEPTH).map(|it| chain(it, None, vec![jump(it + 1), jump(it + 1)])));
    chains.push(chain(DEPTH, None, vec![jump(0)]));
    let rules = Ruleset::new(chains);
    let denials = rules.denials(Forward, Packet::Service { has_dnat_status: true });
    assert_eq!(Vec::from_iter(denials.map(|it| &*it.chain.name)), ["base"]);
    assert_eq!(observed(&rules, Watchers::default()), OFFLOAD);
}
