//! Random firewalls and routes on a node: where kube-proxy's two modes agree, the agent must.

mod flow;
mod generator;
mod node;
mod rule;
mod stage;
mod trial;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt, io,
    time::Duration,
};

use self::{
    flow::Way,
    node::{Presence, RandomNode},
    stage::Stage,
    trial::{Observations, Subject},
};
use crate::{Family, KubeProxyMode, Outcome, Proxy, SILENCE, Shape, concurrently};

/// How long to listen for an answer at first. After a timeout, a difference is measured with [`SILENCE`].
const QUICK: Duration = Duration::from_millis(250);
const DIFFERENCES_SHOWN: usize = 6;

/// The agent beside both modes of kube-proxy, each in a lab of its own.
pub struct Comparison {
    shape: Shape,
    /// The agent's is the last.
    stages: Vec<Stage>,
    /// What differs without any rule, and so tells nothing about one.
    known: BTreeSet<Subject>,
    /// Whether an exchange of the latest trial has timed out. Only such a trial is repeated.
    has_timeout: bool,
    pub tally: Tally,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub agreed: usize,
    /// Observations on which kube-proxy's modes differ.
    pub undecided: usize,
    /// Observations of a socket that was translated before a rule came.
    pub older_than_the_rule: usize,
    /// Observations of a connection to a NodePort that kube-proxy resets, and the agent leaves silent.
    pub spared_a_reset: usize,
    /// Trials whose differences went away with a longer timeout.
    pub too_slow: usize,
}

/// A node on which the agent differs, and from which nothing can be taken away.
pub struct Finding {
    pub commands: String,
    differences: BTreeMap<Subject, String>,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "{}{} differences:", self.commands, self.differences.len())?;
        let mut shown = self.differences.iter().take(DIFFERENCES_SHOWN);
        shown.try_for_each(|(subject, difference)| writeln!(f, "{subject}\n{difference}"))
    }
}

impl Comparison {
    pub fn new(agent: Proxy, shape: Shape) -> Self {
        let nftables =
            Proxy::kube_proxy(KubeProxyMode::Nftables).flag("--nodeport-addresses=0.0.0.0/0,::/0");
        let stages =
            concurrently(3, [Proxy::oracle(), nftables, agent], |it| Stage::new(it, shape));
        Self { shape, stages, known: BTreeSet::new(), has_timeout: false, tally: Tally::default() }
    }

    /// Compares the lab's usual node. Later checks leave out what differs here.
    pub fn check_without_rules(&mut self) -> Vec<Finding> {
        let plain = |family| self.find(RandomNode { family, features: Vec::new() });
        let findings = Vec::from_iter(Family::BOTH.into_iter().filter_map(plain));
        self.known.extend(findings.iter().flat_map(|it| it.differences.keys().cloned()));
        findings
    }

    pub fn check(&mut self, seed: u64) -> Option<Finding> {
        self.find(generator::generate(seed, self.shape))
    }

    fn find(&mut self, node: RandomNode) -> Option<Finding> {
        let first = self.differences(&node, QUICK)?;
        let has_timeout = self.has_timeout;
        let confirmed = if has_timeout { self.differences(&node, SILENCE) } else { Some(first) };
        self.tally.too_slow += usize::from(confirmed.is_none());
        let (differences, mut simplest) = (confirmed?, node.clone());
        while let Some(simpler) =
            simplest.simplifications().into_iter().find(|it| self.differences(it, QUICK).is_some())
        {
            simplest = simpler;
        }
        let reduced = self.differences(&simplest, SILENCE).map(|it| (simplest, it));
        let (node, differences) = reduced.unwrap_or((node, differences));
        Some(Finding { commands: node.describe(&self.stages[0]), differences })
    }

    fn differences(
        &mut self,
        node: &RandomNode,
        timeout: Duration,
    ) -> Option<BTreeMap<Subject, String>> {
        let all = concurrently(3, &self.stages, |stage| trial::run(stage, node, timeout));
        let [iptables, nftables, agent] = &all[..] else { unreachable!("there are three stages") };
        self.has_timeout =
            all.iter().flat_map(|it| it.facts.values()).any(|it| it.contains("Dropped"));
        let mut differences = BTreeMap::new();
        for subject in BTreeSet::from_iter(all.iter().flat_map(|it| it.facts.keys())) {
            let [first, second, ours] =
                [iptables, nftables, agent].map(|it| fact(it, subject, agent));
            if first != second {
                self.tally.undecided += 1;
            } else if first == ours {
                self.tally.agreed += 1;
            } else if is_older_than_a_rule(subject, node, agent) {
                self.tally.older_than_the_rule += 1;
            } else if is_spared_a_reset(subject, iptables, &first, &ours) {
                self.tally.spared_a_reset += 1;
            } else if !self.known.contains(subject) {
                differences.insert(subject.clone(), format!("    got {ours}\n    not {first}"));
            }
        }
        Some(differences).filter(|it| !it.is_empty())
    }
}

/// On the socket path conntrack never sees the frontend, which is the point of it.
fn fact(of: &Observations, subject: &Subject, agent: &Observations) -> String {
    let fact = of.facts.get(subject).filter(|it| !it.is_empty()).map_or("nothing", String::as_str);
    match subject {
        Subject::Conntrack(dial) if agent.socket_path.contains(dial) => {
            let without_frontend = |entry: &str| {
                let mut words = Vec::from_iter(entry.split(' '));
                words.iter().position(|it| it.starts_with("dst=")).map(|first| words.remove(first));
                words.join(" ")
            };
            Vec::from_iter(fact.split("; ").map(without_frontend)).join("; ")
        }
        _ => fact.into(),
    }
}

/// The documented limit: a socket that is connected to its backend stays so.
fn is_older_than_a_rule(subject: &Subject, node: &RandomNode, agent: &Observations) -> bool {
    let (Subject::After(dial) | Subject::Conntrack(dial)) = subject else { return false };
    dial.is_long
        && agent.socket_path.contains(dial)
        && node.features.iter().any(|(_, presence)| *presence != Presence::Always)
}

/// The documented difference: an invalid segment for a NodePort is dropped, and draws no reset.
fn is_spared_a_reset(subject: &Subject, oracle: &Observations, theirs: &str, ours: &str) -> bool {
    let (Subject::Before(dial) | Subject::After(dial)) = subject else { return false };
    let reset = Outcome::from(Err(io::Error::from_raw_os_error(libc::ECONNRESET)));
    dial.way == Way::NodePort
        && oracle.invalid.contains(dial)
        && theirs.replace(&format!("{reset:?}"), &format!("{:?}", Outcome::Dropped)) == ours
}
