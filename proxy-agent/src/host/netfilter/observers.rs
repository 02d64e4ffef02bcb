//! Whether a rule could tell that the agent's own table translated a flow, and not netfilter.
//!
//! The own table changes a destination at TC ingress and a source at TC egress. So between
//! netfilter's DNAT and its SNAT, a chain sees the same addresses and ports either way.

use libc::{NF_IP_PRI_NAT_DST, NF_IP_PRI_NAT_SRC};

use super::ruleset::{Base, Chain, Effect, Hook, Ruleset};

/// Flows that the own table can carry on a node that has netfilter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortcut {
    /// A forwarded flow that arrives by a bridge port.
    SwitchedFlow,
    /// The node's own flow to a NodePort on 127.0.0.1, which is translated after netfilter.
    LocalhostFlow,
}

impl Ruleset {
    /// A chain that might treat such a flow differently in the own table.
    pub fn observer_of(&self, shortcut: Shortcut) -> Option<&Chain> {
        use Effect::{Other, ReadsDestination, ReadsSource, SetsPriority};
        match shortcut {
            Shortcut::SwitchedFlow => {
                let is_on_the_way = |base: Base| !matches!(base.hook, Hook::Input | Hook::Output);
                // After our DNAT netfilter skips the other NAT chains, and after the own table's not.
                self.judge(|base| base.is_nat && base.hook == Hook::Prerouting)
                    .or_else(|| self.judge(|base| base.drops_by_policy && base.is_before_dnat()))
                    .or_else(|| {
                        self.first_with(&[ReadsDestination, SetsPriority], Base::is_before_dnat)
                    })
                    .or_else(|| self.first_with(&[ReadsSource], Base::is_after_snat))
                    .or_else(|| self.first_with(&[Other], is_on_the_way))
            }
            Shortcut::LocalhostFlow => {
                let is_postrouting = |base: Base| base.hook == Hook::Postrouting;
                self.judge(|base| base.hook == Hook::Output)
                    .or_else(|| self.judge(|base| is_postrouting(base) && !base.is_nat))
                    .or_else(|| self.first_with(&[Other], is_postrouting))
            }
        }
    }

    /// A chain that sets `skb->priority` after TC ingress has put a tag there, and before our NAT
    /// chain reads it.
    pub fn overwrites_priority(&self) -> Option<&Chain> {
        self.first_with(&[Effect::SetsPriority], |base| match base.hook {
            Hook::Ingress => true,
            // Our chain is at `dstnat - 1`, which orders it only among the NAT chains.
            Hook::Prerouting if base.is_nat => base.priority < NF_IP_PRI_NAT_DST,
            Hook::Prerouting => base.is_before_dnat(),
            _ => false,
        })
    }

    /// Searches some base chains, and those that they lead to.
    fn first_with(&self, effects: &[Effect], is_start: impl Fn(Base) -> bool) -> Option<&Chain> {
        self.reachable(is_start).find(|chain| effects.iter().any(|&effect| chain.has(effect)))
    }
}

/// The kernel runs all NAT chains at `dstnat` or `srcnat`, and chains of equal priority in any
/// order. `br_netfilter` runs IP's hooks from among a bridge's, so a bridge may be on either side.
impl Base {
    fn is_before_dnat(self) -> bool {
        match self.hook {
            Hook::Ingress | Hook::Egress => true,
            Hook::Prerouting => self.priority <= NF_IP_PRI_NAT_DST,
            _ => false,
        }
    }

    /// There a reply has the frontend as its source again.
    fn is_after_snat(self) -> bool {
        match self.hook {
            Hook::Egress => true,
            Hook::Postrouting => !self.is_nat && self.priority >= NF_IP_PRI_NAT_SRC,
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{
        super::ruleset::{NftFamily, Packet, Rule, Tool, Verdict},
        Effect::*,
        Hook::*,
        *,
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

    fn rule(verdict: Verdict, effects: &[Effect]) -> Rule {
        Rule { verdict, effects: effects.into(), ..Rule::default() }
    }

    /// A base chain that jumps to one rule.
    fn behind(base: Base, effects: &[Effect]) -> Ruleset {
        Ruleset::new(vec![
            chain("base", Some(base), vec![rule(Verdict::Jump("inner".into()), &[])]),
            chain("inner", None, vec![rule(Verdict::Accept, effects)]),
            chain("unreachable", None, vec![rule(Verdict::Deny, &[Other, SetsPriority])]),
        ])
    }

    fn observes(rules: &Ruleset) -> [bool; 2] {
        [Shortcut::SwitchedFlow, Shortcut::LocalhostFlow].map(|it| rules.observer_of(it).is_some())
    }

    #[test]
    fn a_rule_can_tell_by_what_differs_at_its_hook() {
        let ends = &[ReadsSource, ReadsDestination][..];
        let cases = [
            (filter(Ingress, 0), &[ReadsDestination][..], [true, false]),
            (filter(Ingress, 0), &[ReadsSource], [false, false]),
            (filter(Prerouting, -300), &[ReadsSource, UsesConntrack], [false, false]),
            (filter(Prerouting, -100), &[ReadsDestination], [true, false]),
            (filter(Prerouting, -99), ends, [false, false]),
            (nat(Prerouting, 0), &[], [true, false]),
            (filter(Forward, 0), ends, [false, false]),
            (filter(Forward, 0), &[SetsPriority], [false, false]),
            (filter(Forward, 0), &[Other], [true, false]),
            (filter(Input, 0), &[Other], [false, false]),
            (filter(Output, 0), &[], [false, true]),
            (nat(Output, -100), &[], [false, true]),
            (filter(Postrouting, -150), ends, [false, true]),
            (nat(Postrouting, 100), ends, [false, false]),
            (nat(Postrouting, 100), &[Other], [true, true]),
            (filter(Postrouting, 200), &[ReadsSource], [true, true]),
            (filter(Egress, 0), &[ReadsSource], [true, false]),
        ];
        for (number, (base, effects, expected)) in cases.into_iter().enumerate() {
            assert_eq!(observes(&behind(base, effects)), expected, "case {number}");
        }
    }

    #[test]
    fn an_empty_chain_can_tell_only_by_a_drop_policy() {
        for (base, expected) in [
            (filter(Ingress, 0), [true, false]),
            (filter(Prerouting, -300), [true, false]),
            (nat(Prerouting, -100), [true, false]),
            (filter(Forward, 0), [false, false]),
            (filter(Output, 0), [false, true]),
            (filter(Postrouting, 0), [false, true]),
        ] {
            let alone = |base| observes(&Ruleset::new(vec![chain("base", Some(base), vec![])]));
            assert_eq!(alone(base), [false; 2]);
            assert_eq!(alone(Base { drops_by_policy: true, ..base }), expected);
        }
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
            let rules = behind(base, &[SetsPriority]);
            assert_eq!(rules.overwrites_priority().map(|it| &*it.name), expected);
            assert!(behind(base, &[Other]).overwrites_priority().is_none());
        }
    }

    /// Each chain enters the next twice, so a walk without a memory would never end.
    #[test]
    fn deeply_nested_chains_take_bounded_time_and_stack() {
        const DEPTH: usize = 50_000;
        let jump = |to: usize| rule(Verdict::Jump(to.to_string()), &[]);
        let rules = vec![jump(0), rule(Verdict::Deny, &[])];
        let mut chains = vec![chain("base", Some(filter(Forward, 0)), rules)];
        chains.extend((0..DEPTH).map(|it| chain(it, None, vec![jump(it + 1), jump(it + 1)])));
        chains.push(chain(DEPTH, None, vec![jump(0), rule(Verdict::Continue, &[Other])]));
        let rules = Ruleset::new(chains);
        let denials = rules.denials(Forward, Packet::Service { has_dnat_status: true });
        assert_eq!(Vec::from_iter(denials.map(|it| &*it.chain.name)), ["base"]);
        assert_eq!(rules.observer_of(Shortcut::SwitchedFlow).unwrap().name, DEPTH.to_string());
    }
}
