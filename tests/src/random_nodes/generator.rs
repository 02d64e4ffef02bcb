//! Makes a node from a seed. It knows which rules the tools accept, and nothing of the agent.

use std::mem::discriminant;

use fastrand::Rng;

use super::{
    node::{Feature, Presence, RandomNode},
    rule::{Action, Chain, Device, Hook, Match, Rule, Table, TableFamily, Tool},
    stage::{Backend, Client},
};
use crate::{Family, Protocol, Shape};

const DEVICES: [Device; 3] = [Device::Pod, Device::Uplink, Device::SecondUplink];

pub fn generate(seed: u64, shape: Shape) -> RandomNode {
    Generator { rng: Rng::with_seed(seed), shape }.node()
}

struct Generator {
    rng: Rng,
    shape: Shape,
}

impl Generator {
    fn pick<T: Copy>(&mut self, from: &[T]) -> T {
        from[self.rng.usize(..from.len())]
    }

    fn chance(&mut self, percent: u8) -> bool {
        self.rng.u8(..100) < percent
    }

    /// Few chains, because one that keeps a shortcut off hides what the others would show.
    fn node(&mut self) -> RandomNode {
        use Presence::*;
        let mut features = Vec::new();
        for _ in 0..self.rng.u8(1..=3) {
            let chain = match self.chance(10) {
                true => Feature::ChainInPod(self.chain_in_pod()),
                false => Feature::Chain(self.chain_on_node()),
            };
            features.push((chain, self.pick(&[Always, Always, Always, Comes, Goes])));
        }
        let others =
            [(Feature::RouteByMark, 50), (Feature::SecondDevice, 8), (Feature::Accounting, 8)];
        for (feature, percent) in others {
            features.extend(self.chance(percent).then_some((feature, Always)));
        }
        RandomNode { family: self.pick(&Family::BOTH), features }
    }

    fn chain_in_pod(&mut self) -> Chain {
        // A table of legacy iptables would stay in the pod for all later seeds.
        let tool = Tool::Nft(self.pick(&[TableFamily::Ip, TableFamily::Inet]));
        let hook = self.pick(&[Hook::Output, Hook::Output, Hook::Input, Hook::Postrouting]);
        self.chain(tool, Table::Filter, hook)
    }

    fn chain_on_node(&mut self) -> Chain {
        use {Hook::*, Table::*, TableFamily::*};
        let mut tools = vec![Tool::IptablesLegacy, Tool::IptablesLegacy, Tool::IptablesNft];
        tools.extend([Ip, Inet, Inet, Netdev].map(Tool::Nft));
        tools.extend(self.shape.is_bridged().then_some(Tool::Nft(Bridge)));
        let (tool, device) = (self.pick(&tools), self.pick(&DEVICES));
        let table = match tool {
            Tool::Nft(Bridge | Netdev) => Filter,
            _ => self.pick(&[Raw, Mangle, Mangle, Nat, Filter, Filter]),
        };
        let hook = self.pick(&match (tool, table) {
            (Tool::Nft(Netdev), _) => vec![Ingress(device), Egress(device)],
            (Tool::Nft(Bridge), _) | (_, Mangle) => {
                vec![Prerouting, Input, Forward, Output, Postrouting]
            }
            (_, Raw) => vec![Prerouting, Prerouting, Output],
            (_, Nat) => vec![Prerouting, Output, Postrouting],
            (_, Filter) => vec![Input, Forward, Forward, Output],
        });
        self.chain(tool, table, hook)
    }

    fn chain(&mut self, tool: Tool, table: Table, hook: Hook) -> Chain {
        let mut chain = Chain { tool, table, hook, is_first: self.chance(70), rules: Vec::new() };
        for _ in 0..self.rng.u8(1..=3) {
            let rule = self.rule(&chain);
            chain.rules.push(rule);
        }
        chain
    }

    fn rule(&mut self, chain: &Chain) -> Rule {
        let mut protocol = self.pick(&[Protocol::Tcp, Protocol::Udp]);
        let has_rate = chain.rules.iter().flat_map(|it| &it.matches).any(|it| it.0 == Match::Rate);
        let mut matches: Vec<(Match, bool)> = Vec::new();
        for _ in 0..self.rng.u8(1..=2) {
            let choices = self.matches(chain);
            let new = self.pick(&choices);
            if matches.iter().all(|(old, _)| !clash(*old, new)) && !(has_rate && new == Match::Rate)
            {
                matches.push((new, self.chance(15)));
            }
        }
        if matches.iter().any(|it| it.0 == Match::Rate) {
            protocol = Protocol::Udp;
        }
        Rule { protocol, matches, action: self.pick(&actions(chain)) }
    }

    fn matches(&mut self, chain: &Chain) -> Vec<Match> {
        let (backend, client) = (self.pick(&Backend::ALL), self.pick(&Client::ALL));
        let device = self.pick(&DEVICES);
        let mut matches = vec![
            Match::ToClusterIp(backend),
            Match::ToNodePort(backend),
            Match::ToServicePort,
            Match::ToBackend(backend),
            Match::FromBackend(backend),
            Match::FromClient(client),
            Match::Mark,
            Match::Long,
            Match::Payload,
            Match::Rate,
        ];
        if matches!(chain.hook, Hook::Prerouting | Hook::Input | Hook::Forward) {
            matches.push(Match::InputDevice(device));
        }
        if matches!(chain.hook, Hook::Forward | Hook::Output | Hook::Postrouting) {
            matches.push(Match::OutputDevice(device));
        }
        if sees_conntrack(chain) {
            matches.extend([
                Match::State(self.pick(&["new", "established", "invalid", "untracked"])),
                Match::Status(self.pick(&["dnat", "snat"])),
                Match::ConnectionMark,
                Match::OriginallyTo(backend),
            ]);
            if matches!(chain.tool, Tool::Nft(_)) {
                matches.extend([Match::Label, Match::Zone]);
            }
        }
        matches
    }
}

/// Whether a rule cannot have both.
fn clash(one: Match, other: Match) -> bool {
    let field = |it| match it {
        Match::ToClusterIp(it) => Match::ToBackend(it),
        Match::ToNodePort(_) => Match::ToServicePort,
        Match::FromBackend(_) => Match::FromClient(Client::Pod),
        other => other,
    };
    discriminant(&field(one)) == discriminant(&field(other))
}

fn is_below_ip(chain: &Chain) -> bool {
    matches!(chain.tool, Tool::Nft(TableFamily::Bridge | TableFamily::Netdev))
}

fn sees_conntrack(chain: &Chain) -> bool {
    !is_below_ip(chain) && chain.table != Table::Raw
}

fn actions(chain: &Chain) -> Vec<Action> {
    use Action::*;
    let mut actions = match (chain.table, chain.hook) {
        (Table::Nat, Hook::Postrouting) => vec![Snat, Snat, Masquerade],
        (Table::Nat, _) => vec![Dnat, Dnat, Redirect],
        (Table::Raw, _) => vec![Drop, Drop, Untrack, Zone],
        (Table::Mangle, _) => vec![Drop, Drop, Mark, Mark],
        (Table::Filter, Hook::Postrouting) => vec![Drop],
        (Table::Filter, _) if is_below_ip(chain) => vec![Drop, Drop],
        (Table::Filter, _) => vec![Drop, Drop, Drop, Reject],
    };
    actions.extend([Accept, Mark]);
    if sees_conntrack(chain) {
        actions.push(ConnectionMark);
        actions.extend(matches!(chain.tool, Tool::Nft(_)).then_some(Label));
    }
    actions
}
