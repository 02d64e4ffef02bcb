//! The rules of nftables and of legacy iptables in one form, and what they do to a first packet.

use std::{collections::HashMap, iter, mem};

use proxy_common::{
    base::net::{Family, Port},
    features::conntrack::Status,
};

use super::rule::{Condition, Effect, Field, Rule, Verdict, state, tcp};
use crate::{host::nftables::number_of, util::printable::Printable};

/// Every chain but ours. kube-proxy's chains for Services, and those that no packet reaches, may
/// lack their rules.
pub struct Ruleset {
    pub chains: Vec<Chain>,
    /// Each chain's place in `chains`, by tool, table and name.
    places: HashMap<(Tool, String, String), usize>,
}

pub struct Chain {
    pub tool: Tool,
    pub table: String,
    pub name: String,
    pub(super) base: Option<Base>,
    pub(super) rules: Vec<Rule>,
}

/// The program that manages a chain.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Tool {
    Iptables { program: &'static str, family: Family },
    Nft { family: NftFamily },
}

/// One of the kernel's `NFPROTO_` numbers.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct NftFamily(pub(super) i32);

/// What attaches a chain to the packets' way.
#[derive(Clone, Copy)]
pub(super) struct Base {
    pub hook: Hook,
    pub priority: i32,
    pub is_nat: bool,
    pub drops_by_policy: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Hook {
    /// The hooks of devices and bridges between TC ingress and IP's prerouting.
    Ingress,
    Prerouting,
    Input,
    Forward,
    Output,
    Postrouting,
    /// The hooks of bridges and devices on the way out, before TC egress.
    Egress,
}

impl Hook {
    /// The hooks of IP, in the kernel's order.
    pub(super) const ALL: [Self; 5] =
        [Self::Prerouting, Self::Input, Self::Forward, Self::Output, Self::Postrouting];
}

/// The first packet of a connection, from any client.
#[derive(Clone, Copy)]
pub enum Packet {
    /// A packet for any backend, by any protocol.
    Service { has_dnat_status: bool },
    /// A packet that the programs send through the stack again. Conntrack does not see it.
    FromLoopback,
    /// A packet for this port of the node itself.
    Tcp(Port),
}

/// A rule, or else a base chain's policy.
#[derive(Clone, Copy)]
pub struct Position<'a> {
    pub chain: &'a Chain,
    pub(super) rule: Option<usize>,
}

#[derive(Clone, Copy)]
enum Outcome<'a> {
    Accepted,
    Denied(Position<'a>),
    Returned,
}

pub(super) fn family_of(chain: &Chain) -> i32 {
    match chain.tool {
        Tool::Nft { family } => family.0,
        Tool::Iptables { family, .. } => number_of(family),
    }
}

impl Ruleset {
    pub(super) fn new(chains: Vec<Chain>) -> Self {
        let key = |chain: &Chain| (chain.tool, chain.table.clone(), chain.name.clone());
        Self { places: chains.iter().map(key).zip(0..).collect(), chains }
    }

    /// Each chain at a hook that denies the packet, unless a rule admits its particular client.
    pub fn denials(&self, hook: Hook, packet: Packet) -> impl Iterator<Item = Position<'_>> {
        let mut outcomes = vec![None; self.chains.len()];
        self.filters_at(hook).filter_map(move |(place, base)| {
            match self.walk(place, packet, &mut outcomes) {
                Outcome::Denied(denial) => Some(denial),
                Outcome::Returned if base.drops_by_policy => {
                    Some(Position { chain: &self.chains[place], rule: None })
                }
                _ => None,
            }
        })
    }

    /// A chain that may treat a Service's packets differently if they come translated, and without
    /// conntrack's DNAT status.
    pub fn chain_that_relies_on_nat(&self) -> Option<&Chain> {
        let judges = self.judge(|base| {
            !base.is_nat && matches!(base.hook, Hook::Ingress | Hook::Prerouting | Hook::Forward)
        });
        let closed =
            || self.denials(Hook::Input, Packet::Service { has_dnat_status: false }).next();
        judges.or_else(|| Some(closed()?.chain))
    }

    /// The chains that send arriving packets to a loopback address, which the kernel drops unless
    /// `route_localnet` is set.
    pub fn chains_that_need_route_localnet(&self) -> impl Iterator<Item = &Chain> {
        self.reachable(|base| base.is_nat && base.hook == Hook::Prerouting)
            .filter(|chain| chain.tool.serves(Family::V4))
            .filter(|chain| chain.has(Effect::TranslatesToLoopback))
    }

    /// A chain that sets `skb->priority` after TC ingress has put a tag there, and before our NAT
    /// chain reads it.
    pub fn overwrites_priority(&self) -> Option<&Chain> {
        let is_ahead = |base: Base| match base.hook {
            Hook::Ingress => true,
            // Our chains are just before `dstnat`, which orders them only among the NAT chains.
            Hook::Prerouting => base.priority < libc::NF_IP_PRI_NAT_DST + i32::from(!base.is_nat),
            _ => false,
        };
        self.reachable(is_ahead).find(|chain| chain.has(Effect::SetsPriority))
    }

    pub fn keeps_conntrack_running(&self, family: Family) -> bool {
        self.chains
            .iter()
            .any(|chain| chain.tool.serves(family) && chain.has(Effect::UsesConntrack))
    }

    /// The kernel translates by conntrack's entries only while a NAT chain exists, and some rule
    /// uses conntrack.
    pub fn keeps_nat_running(&self, family: Family) -> bool {
        self.bases().any(|(place, base)| base.is_nat && self.chains[place].tool.serves(family))
            && self.keeps_conntrack_running(family)
    }

    /// The base chains, by their places in `chains`.
    pub(super) fn bases(&self) -> impl Iterator<Item = (usize, Base)> {
        self.chains.iter().enumerate().filter_map(|(place, chain)| Some((place, chain.base?)))
    }

    fn filters_at(&self, hook: Hook) -> impl Iterator<Item = (usize, Base)> {
        self.bases().filter(move |(_, base)| base.hook == hook && !base.is_nat)
    }

    /// The first wanted base chain that has a rule, or drops by policy.
    fn judge(&self, is_wanted: impl Fn(Base) -> bool) -> Option<&Chain> {
        self.chains.iter().find(|chain| {
            chain.base.is_some_and(|base| {
                is_wanted(base) && (base.drops_by_policy || !chain.rules.is_empty())
            })
        })
    }

    /// Some base chains and every chain that they lead to, each once.
    pub(super) fn reachable(
        &self,
        is_start: impl Fn(Base) -> bool,
    ) -> impl Iterator<Item = &Chain> {
        let starts = self.bases().filter(|(_, base)| is_start(*base));
        let mut pending = Vec::from_iter(starts.map(|(place, _)| place));
        let mut is_seen = vec![false; self.chains.len()];
        iter::from_fn(move || {
            let chain = &self.chains[pending.pop()?];
            let places = chain.targets().filter_map(|name| self.place_of(chain, name));
            pending.extend(places.filter(|&place| !mem::replace(&mut is_seen[place], true)));
            Some(chain)
        })
    }

    pub(super) fn place_of(&self, from: &Chain, name: &str) -> Option<usize> {
        self.places.get(&(from.tool, from.table.clone(), name.to_owned())).copied()
    }

    /// Legacy iptables nests chains to any depth, so this keeps its own stack. `outcomes` holds
    /// those of the chains walked so far, so that none is walked twice.
    fn walk<'a>(
        &'a self,
        start: usize,
        packet: Packet,
        outcomes: &mut [Option<Outcome<'a>>],
    ) -> Outcome<'a> {
        // Each chain that is being walked, with the number of its next rule.
        let mut stack = vec![(start, 0)];
        while let Some((place, number)) = stack.pop() {
            let chain = &self.chains[place];
            // Rules that change while they are read can seem to loop. This entry ends such a loop.
            outcomes[place] = Some(Outcome::Returned);
            let Some(rule) = chain.rules.get(number) else { continue };
            let outcome = match &rule.verdict {
                _ if !rule.conditions().all(|it| holds_for(it, packet)) => None,
                Verdict::Continue | Verdict::Map(_) => None,
                Verdict::Accept => Some(Outcome::Accepted),
                Verdict::Deny => Some(Outcome::Denied(Position { chain, rule: Some(number) })),
                Verdict::Return => Some(Outcome::Returned),
                Verdict::Jump(name) | Verdict::Goto(name) => {
                    let target = self.place_of(chain, name);
                    if let Some(target) = target.filter(|&it| outcomes[it].is_none()) {
                        stack.extend([(place, number), (target, 0)]);
                        continue;
                    }
                    match target.and_then(|it| outcomes[it]).unwrap_or(Outcome::Returned) {
                        Outcome::Returned if matches!(rule.verdict, Verdict::Jump(_)) => None,
                        outcome => Some(outcome),
                    }
                }
            };
            match outcome {
                Some(_) => outcomes[place] = outcome,
                None => stack.push((place, number + 1)),
            }
        }
        outcomes[start].unwrap_or(Outcome::Returned)
    }
}

fn holds_for(condition: &Condition, packet: Packet) -> bool {
    let Condition::Test(test) = condition else {
        return matches!((condition, packet), (Condition::FromLoopback, Packet::FromLoopback));
    };
    test.holds(match (test.field, packet) {
        (Field::Protocol, Packet::Tcp(_)) => libc::IPPROTO_TCP as u32,
        (Field::DestinationPort, Packet::Tcp(port)) => port.number.into(),
        (Field::TcpFlags, Packet::Tcp(_)) => tcp::SYN,
        (Field::Protocol | Field::DestinationPort | Field::TcpFlags, _) => return false,
        (Field::DestinationType, Packet::Tcp(_)) => libc::RTN_LOCAL.into(),
        (Field::DestinationType, _) => libc::RTN_UNICAST.into(),
        (Field::State, Packet::Service { has_dnat_status: true }) => state::NEW | state::DNAT,
        (Field::State, Packet::FromLoopback) => return false,
        (Field::State, _) => state::NEW,
        (Field::Status, Packet::Service { has_dnat_status: true }) => Status::DNAT.0,
        (Field::Status, _) => 0,
    })
}

impl Tool {
    pub fn serves(self, family: Family) -> bool {
        match self {
            Self::Iptables { family: own, .. } => own == family,
            Self::Nft { family: own } => [libc::NFPROTO_INET, number_of(family)].contains(&own.0),
        }
    }
}

fn nft_family(NftFamily(family): NftFamily) -> &'static str {
    match family {
        libc::NFPROTO_IPV4 => "ip",
        libc::NFPROTO_IPV6 => "ip6",
        libc::NFPROTO_NETDEV => "netdev",
        libc::NFPROTO_BRIDGE => "bridge",
        _ => "inet",
    }
}

impl Chain {
    pub fn has(&self, effect: Effect) -> bool {
        self.rules.iter().any(|rule| rule.has(effect))
    }

    /// A rule that also names an address or a device is taken to be for something else.
    pub fn untracks_by_port(&self) -> bool {
        let is_general = |rule: &Rule| rule.conditions().all(|it| matches!(it, Condition::Test(_)));
        self.rules.iter().any(|rule| rule.has(Effect::Untracks) && is_general(rule))
    }

    /// Whether a jump from this NAT chain enters the chains that translate for kube-proxy.
    pub(super) fn leads_to_kube_proxy(&self, target: &str) -> bool {
        self.table == "kube-proxy" || (self.table == "nat" && target == "KUBE-SERVICES")
    }

    pub fn is_base(&self) -> bool {
        self.base.is_some()
    }

    /// The names of the chains that this chain's rules may enter.
    pub fn targets(&self) -> impl Iterator<Item = &str> {
        self.rules.iter().flat_map(|rule| rule.verdict.targets()).map(String::as_str)
    }

    /// The chain's table, as its tool names it.
    pub fn place(&self) -> String {
        let table = Printable(&self.table);
        match self.tool {
            Tool::Iptables { program, .. } => format!("{program} table {table}"),
            Tool::Nft { family } => format!("nft table {} {table}", nft_family(family)),
        }
    }
}

impl std::fmt::Display for Chain {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "the chain {} in {}", Printable(&self.name), self.place())
    }
}

impl std::fmt::Display for Position<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { chain, rule } = *self;
        match (rule, chain.tool) {
            (None, _) => write!(f, "the policy of {chain}"),
            (Some(rule), Tool::Iptables { .. }) => write!(f, "rule {} of {chain}", rule + 1),
            (Some(rule), Tool::Nft { .. }) => {
                write!(f, "the rule with handle {} of {chain}", chain.rules[rule].handle)
            }
        }
    }
}

impl Position<'_> {
    /// The command that accepts some packets right before this denial, so that all other rules
    /// still apply. `iptables` and `nft` are the match for those packets in each syntax.
    pub fn remedy(&self, iptables: &str, nft: &str) -> String {
        let (table, name) = (Printable(&self.chain.table), Printable(&self.chain.name));
        match (self.chain.tool, self.rule) {
            (Tool::Iptables { program, .. }, None) => {
                format!("{program} -t {table} -A {name} {iptables} -j ACCEPT")
            }
            (Tool::Iptables { program, .. }, Some(rule)) => {
                format!("{program} -t {table} -I {name} {} {iptables} -j ACCEPT", rule + 1)
            }
            (Tool::Nft { family }, None) => {
                format!("nft add rule {} {table} {name} {nft} accept", nft_family(family))
            }
            (Tool::Nft { family }, Some(rule)) => {
                let (family, handle) = (nft_family(family), self.chain.rules[rule].handle);
                format!("nft insert rule {family} {table} {name} handle {handle} {nft} accept")
            }
        }
    }
}
