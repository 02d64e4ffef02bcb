//! The rules of nftables and of legacy iptables in one form, and what they do to a first packet.

use std::{collections::HashMap, io, ops::RangeInclusive};

use proxy_common::{
    base::net::{Family, Port},
    features::conntrack::Status,
};

use super::{legacy, nftables};
use crate::printable::Printable;

/// Every chain but ours. Those that only translate destinations may lack their rules.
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
    pub is_nat: bool,
    pub drops_by_policy: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Hook {
    /// With the hooks of devices and bridges before it, which come after our programs too.
    Prerouting,
    Input,
    Forward,
    Output,
    Postrouting,
}

impl Hook {
    /// In the kernel's order.
    pub(super) const ALL: [Self; 5] =
        [Self::Prerouting, Self::Input, Self::Forward, Self::Output, Self::Postrouting];
}

#[derive(Default)]
pub(super) struct Rule {
    /// Only nftables has these.
    pub handle: u64,
    pub conditions: Vec<Condition>,
    pub effects: Vec<Effect>,
    pub verdict: Verdict,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    /// It keeps conntrack running.
    UsesConntrack,
    SetsZone,
    SetsHelper,
    /// A rule that also names an address or a device is taken to be for something else.
    UntracksByPort,
}

#[derive(Default, PartialEq, Eq)]
pub(super) enum Verdict {
    #[default]
    Continue,
    Accept,
    /// A drop or a reject.
    Deny,
    Return,
    Jump(String),
    Goto(String),
}

pub(super) enum Condition {
    /// Whether the field's masked value is in one of the ranges, or with `is_negated` in none.
    Test {
        field: Field,
        mask: u32,
        ranges: Vec<RangeInclusive<u32>>,
        is_negated: bool,
    },
    FromLoopback,
    /// On an address, a device or anything else that differs among a Service's clients.
    Other,
}

#[derive(Clone, Copy)]
pub(super) enum Field {
    Protocol,
    DestinationPort,
    /// The kind of route to the destination, such as `RTN_LOCAL`.
    DestinationType,
    /// With the bit by which iptables counts DNAT as a state.
    State,
    Status,
}

/// The first packet of a connection, from any client.
#[derive(Clone, Copy)]
pub enum Packet {
    /// For any backend, by any protocol.
    Service { has_dnat_status: bool },
    /// One that the programs send through the stack again. Conntrack does not see it.
    FromLoopback,
    /// For the node itself.
    Tcp(Port),
}

/// Where a packet ends: at a rule, or else at a base chain's policy.
pub struct Denial<'a> {
    pub chain: &'a Chain,
    rule: Option<usize>,
}

enum Outcome<'a> {
    Accepted,
    Denied(Denial<'a>),
    Returned,
}

impl Ruleset {
    pub fn read() -> io::Result<Self> {
        let mut chains = nftables::chains()?;
        nftables::read_rules(&mut chains)?;
        for family in Family::ALL {
            chains.extend(legacy::chains(family)?);
        }
        let key = |chain: &Chain| (chain.tool, chain.table.clone(), chain.name.clone());
        Ok(Self { places: chains.iter().map(key).zip(0..).collect(), chains })
    }

    /// Each chain at a hook that denies the packet, unless a rule admits its particular client.
    pub fn denials(&self, hook: Hook, packet: Packet) -> impl Iterator<Item = Denial<'_>> {
        self.filters_at(hook).filter_map(move |(chain, base)| match self.walk(chain, packet) {
            Outcome::Denied(denial) => Some(denial),
            Outcome::Returned if base.drops_by_policy => Some(Denial { chain, rule: None }),
            _ => None,
        })
    }

    /// A chain that may judge a Service's packets otherwise if they come translated, and without
    /// conntrack's DNAT status.
    pub fn chain_that_relies_on_nat(&self) -> Option<&Chain> {
        let mut on_the_way =
            self.filters_at(Hook::Prerouting).chain(self.filters_at(Hook::Forward));
        let judges =
            on_the_way.find(|(chain, base)| base.drops_by_policy || !chain.rules.is_empty());
        let closed =
            || self.denials(Hook::Input, Packet::Service { has_dnat_status: false }).next();
        judges.map(|(chain, _)| chain).or_else(|| Some(closed()?.chain))
    }

    /// The kernel translates by conntrack's entries only while a NAT chain exists, and some rule
    /// uses conntrack.
    pub fn keeps_nat_running(&self, family: Family) -> bool {
        let mut chains = self.chains.iter().filter(|chain| chain.tool.serves(family));
        chains.clone().any(|chain| chain.base.is_some_and(|base| base.is_nat))
            && chains.any(|chain| chain.has(Effect::UsesConntrack))
    }

    fn filters_at(&self, hook: Hook) -> impl Iterator<Item = (&Chain, Base)> {
        let bases = self.chains.iter().filter_map(|chain| Some((chain, chain.base?)));
        bases.filter(move |(_, base)| base.hook == hook && !base.is_nat)
    }

    /// The kernel refuses loops among chains, so this ends.
    fn walk<'a>(&'a self, chain: &'a Chain, packet: Packet) -> Outcome<'a> {
        let enter = |name: &String| {
            let place = self.places.get(&(chain.tool, chain.table.clone(), name.clone()));
            place.map_or(Outcome::Returned, |&place| self.walk(&self.chains[place], packet))
        };
        for (place, rule) in chain.rules.iter().enumerate() {
            match &rule.verdict {
                _ if !rule.conditions.iter().all(|it| it.holds_for(packet)) => {}
                Verdict::Continue => {}
                Verdict::Accept => return Outcome::Accepted,
                Verdict::Deny => return Outcome::Denied(Denial { chain, rule: Some(place) }),
                Verdict::Return => break,
                Verdict::Goto(name) => return enter(name),
                Verdict::Jump(name) => match enter(name) {
                    Outcome::Returned => {}
                    outcome => return outcome,
                },
            }
        }
        Outcome::Returned
    }
}

impl Rule {
    pub(super) fn untrack(&mut self) {
        let is_general = self.conditions.iter().all(|it| matches!(it, Condition::Test { .. }));
        self.effects.extend(is_general.then_some(Effect::UntracksByPort));
    }
}

impl Condition {
    pub(super) fn within(field: Field, ranges: Vec<RangeInclusive<u32>>, is_negated: bool) -> Self {
        Self::Test { field, mask: u32::MAX, ranges, is_negated }
    }

    fn holds_for(&self, packet: Packet) -> bool {
        const NEW: u32 = 1 << 3;
        const DNAT_STATE: u32 = 1 << 7;
        let Self::Test { field, mask, ranges, is_negated } = self else {
            return matches!((self, packet), (Self::FromLoopback, Packet::FromLoopback));
        };
        let value = match (field, packet) {
            (Field::Protocol, Packet::Tcp(_)) => libc::IPPROTO_TCP as u32,
            (Field::DestinationPort, Packet::Tcp(port)) => port.number.into(),
            (Field::Protocol | Field::DestinationPort, _) => return false,
            (Field::DestinationType, Packet::Tcp(_)) => libc::RTN_LOCAL.into(),
            (Field::DestinationType, _) => libc::RTN_UNICAST.into(),
            (Field::State, Packet::Service { has_dnat_status: true }) => NEW | DNAT_STATE,
            (Field::State, Packet::FromLoopback) => return false,
            (Field::State, _) => NEW,
            (Field::Status, Packet::Service { has_dnat_status: true }) => Status::DNAT.0,
            (Field::Status, _) => 0,
        };
        ranges.iter().any(|range| range.contains(&(value & mask))) != *is_negated
    }
}

impl Tool {
    pub fn serves(self, family: Family) -> bool {
        match self {
            Self::Iptables { family: own, .. } => own == family,
            Self::Nft { family: own } => {
                [libc::NFPROTO_INET, nftables::number_of(family)].contains(&own.0)
            }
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
        self.rules.iter().any(|rule| rule.effects.contains(&effect))
    }

    /// Its table, as its tool names that.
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

impl Denial<'_> {
    /// The command that accepts some packets right before this denial, so that every other rule
    /// keeps its say. The packets are named in the words of iptables, and in those of nft.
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
