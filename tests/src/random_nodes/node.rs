//! What sets one node apart from the lab's usual one.

use ipnet::IpNet;

use super::{
    rule::{Chain, MARK},
    stage::{Client, Stage},
};
use crate::{Family, Host, addresses::LAN};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Feature {
    Chain(Chain),
    ChainInPod(Chain),
    /// Marked packets reach the other node by the second uplink.
    RouteByMark,
    /// The client pod has a macvlan on the nodes' network.
    SecondDevice,
    Accounting,
}

/// When a feature is there, as seen by the long flows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    Always,
    Comes,
    Goes,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RandomNode {
    pub family: Family,
    pub features: Vec<(Feature, Presence)>,
}

impl Feature {
    /// Where to run commands, those that add it, and those that remove it.
    pub fn commands<'a>(
        &self,
        place: usize,
        stage: &'a Stage,
        family: Family,
    ) -> (&'a Host, [String; 2]) {
        let (node, pod) = (stage.client(Client::Node), stage.client(Client::Pod));
        let name = format!("random{place}");
        let ip = if family == Family::V4 { "ip -4" } else { "ip -6" };
        match self {
            Self::Chain(chain) => (node, chain.commands(&name, stage, family)),
            Self::ChainInPod(chain) => (pod, chain.commands(&name, stage, family)),
            Self::RouteByMark => {
                let other = &stage.lab.nodes()[1];
                let (pods, via) = (other.pod_range().get(family), other.outer_ips().get(family));
                let commands = |verb| {
                    format!(
                        "{ip} route {verb} {pods} via {via} table 100\n\
                         {ip} rule {verb} fwmark {MARK}/{MARK} table 100\n"
                    )
                };
                (node, ["add", "delete"].map(commands))
            }
            Self::SecondDevice => {
                let address =
                    IpNet::new_assert(LAN.nth(77).get(family), LAN.get(family).prefix_len());
                let add =
                    format!("ip link set second up\n{ip} address add {address} dev second\n",);
                (
                    pod,
                    [
                        add,
                        format!(
                            "{ip} address delete {address} dev second\nip link set second down\n"
                        ),
                    ],
                )
            }
            Self::Accounting => {
                let set = |to| format!("echo {to} >/proc/sys/net/netfilter/nf_conntrack_acct\n");
                (node, [1, 0].map(set))
            }
        }
    }

    fn chain_mut(&mut self) -> Option<&mut Chain> {
        match self {
            Self::Chain(chain) | Self::ChainInPod(chain) => Some(chain),
            _ => None,
        }
    }
}

impl RandomNode {
    /// Every node that is one step simpler.
    pub fn simplifications(&self) -> Vec<Self> {
        let mut simpler = Vec::new();
        for place in 0..self.features.len() {
            let mut without = self.clone();
            let (mut feature, presence) = without.features.remove(place);
            simpler.push(without);
            let mut with = |feature: &Feature, presence| {
                let mut node = self.clone();
                node.features[place] = (feature.clone(), presence);
                simpler.push(node);
            };
            if presence != Presence::Always {
                with(&feature, Presence::Always);
            }
            let rules = feature.chain_mut().map_or(0, |chain| chain.rules.len());
            for rule in (0..rules).filter(|_| rules > 1) {
                let mut shorter = feature.clone();
                shorter.chain_mut().map(|chain| chain.rules.remove(rule));
                with(&shorter, presence);
            }
        }
        simpler
    }

    /// The commands that make it.
    pub fn describe(&self, stage: &Stage) -> String {
        let describe = |(place, (feature, presence)): (_, &(Feature, Presence))| {
            let (host, [add, _]) = feature.commands(place, stage, self.family);
            let when = match presence {
                Presence::Always => "",
                Presence::Comes => ", under open flows",
                Presence::Goes => ", and removed under open flows",
            };
            format!("# on {}{when}\n{add}", host.name())
        };
        self.features.iter().enumerate().map(describe).collect()
    }
}
