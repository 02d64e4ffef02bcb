//! Rules, and how iptables and nft spell them.

use std::{fmt::Write, net::IpAddr};

use super::stage::{Backend, Client, Stage};
use crate::{Family, Protocol};

/// The mark by which [`super::node::Feature::RouteByMark`] routes.
pub const MARK: &str = "0x100";
/// The port of the listeners that no Service names.
pub const DECOY_PORT: u16 = 9001;
/// What [`Match::Payload`] looks for.
pub const PAYLOAD: &str = "evil";
/// [`Match::Long`] takes packets of this many bytes or more.
pub const LONG: usize = 800;
/// [`Match::Rate`] takes a flow's packets after this many, which is more than the offload waits for.
pub const BURST: u32 = 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tool {
    IptablesLegacy,
    IptablesNft,
    Nft(TableFamily),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TableFamily {
    Ip,
    Inet,
    Bridge,
    Netdev,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Table {
    Raw,
    Mangle,
    Nat,
    Filter,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    Ingress(Device),
    Egress(Device),
    Prerouting,
    Input,
    Forward,
    Output,
    Postrouting,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    /// The node's end of the client pod's veth.
    Pod,
    Uplink,
    /// Towards the client outside.
    SecondUplink,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Match {
    ToClusterIp(Backend),
    ToNodePort(Backend),
    ToServicePort,
    ToBackend(Backend),
    FromBackend(Backend),
    FromClient(Client),
    InputDevice(Device),
    OutputDevice(Device),
    Mark,
    Long,
    Payload,
    /// For UDP, whose packets can be counted.
    Rate,
    State(&'static str),
    Status(&'static str),
    ConnectionMark,
    Label,
    Zone,
    OriginallyTo(Backend),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Accept,
    Drop,
    Reject,
    Mark,
    ConnectionMark,
    Label,
    Zone,
    Untrack,
    Dnat,
    Redirect,
    Snat,
    Masquerade,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    pub protocol: Protocol,
    /// Each with whether it is negated.
    pub matches: Vec<(Match, bool)>,
    pub action: Action,
}

/// A base chain of nftables, or a chain that a built-in one of iptables jumps to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chain {
    pub tool: Tool,
    pub table: Table,
    pub hook: Hook,
    /// Before kube-proxy's and the CNI's rules, or after them.
    pub is_first: bool,
    pub rules: Vec<Rule>,
}

fn word(it: impl std::fmt::Debug) -> String {
    format!("{it:?}").to_lowercase()
}

impl Chain {
    /// The commands that add it under a name, and those that remove it.
    pub fn commands(&self, name: &str, stage: &Stage, family: Family) -> [String; 2] {
        let words = Words { stage, family, name };
        match self.tool {
            Tool::Nft(table_family) => self.for_nft(table_family, &words),
            Tool::IptablesLegacy => self.for_iptables("legacy", &words),
            Tool::IptablesNft => self.for_iptables("nft", &words),
        }
    }

    fn for_iptables(&self, back_end: &str, words: &Words) -> [String; 2] {
        let version = if words.family == Family::V6 { "6" } else { "" };
        let tool = format!("ip{version}tables-{back_end} -w -t {}", word(self.table));
        let (name, built_in) = (words.name, word(self.hook).to_uppercase());
        let mut add = format!("{tool} -N {name}\n");
        for rule in &self.rules {
            writeln!(add, "{tool} -A {name} {}", words.iptables(rule)).unwrap();
        }
        let place = if self.is_first { "-I" } else { "-A" };
        writeln!(add, "{tool} {place} {built_in} -j {name}").unwrap();
        [add, format!("{tool} -D {built_in} -j {name}\n{tool} -F {name}\n{tool} -X {name}\n")]
    }

    fn for_nft(&self, family: TableFamily, words: &Words) -> [String; 2] {
        let kind = match (self.table, self.hook, family) {
            (Table::Nat, ..) => "nat",
            (Table::Mangle, Hook::Output, TableFamily::Ip | TableFamily::Inet) => "route",
            _ => "filter",
        };
        let hook = match self.hook {
            Hook::Ingress(it) => format!("ingress device {}", words.stage.device(it)),
            Hook::Egress(it) => format!("egress device {}", words.stage.device(it)),
            hook => word(hook),
        };
        let usual = match (self.table, self.hook) {
            (Table::Raw, _) => -300,
            (Table::Mangle, _) => -150,
            (Table::Nat, Hook::Postrouting) => 100,
            (Table::Nat, _) => -100,
            (Table::Filter, _) => 0,
        };
        // Netfilter leaves the order of equal priorities undefined.
        let priority = usual + if self.is_first { -5 } else { 5 };
        let family = if family == TableFamily::Ip { words.ip().into() } else { word(family) };
        let rules: String = self.rules.iter().map(|it| format!(" {};", words.nft(it))).collect();
        let (table, head) = (format!("table {family} {}", words.name), format!("type {kind} hook"));
        [
            format!(
                "nft '{table} {{ chain c {{ {head} {hook} priority {priority};{rules} }}; }}'\n"
            ),
            format!("nft delete {table}\n"),
        ]
    }
}

struct Words<'a> {
    stage: &'a Stage,
    family: Family,
    name: &'a str,
}

impl Words<'_> {
    fn ip(&self) -> &'static str {
        if self.family == Family::V4 { "ip" } else { "ip6" }
    }

    fn cluster_ip(&self, backend: Backend) -> IpAddr {
        self.stage.service(backend).cluster_ip(self.family).ip()
    }

    fn node_port(&self, backend: Backend) -> u16 {
        self.stage.service(backend).node_port(self.outer_ip()).port()
    }

    fn service_port(&self) -> u16 {
        self.stage.service(Backend::Local).cluster_ip(self.family).port()
    }

    fn backend(&self, backend: Backend) -> IpAddr {
        self.stage.backend(backend).ip(self.family)
    }

    fn client(&self, client: Client) -> IpAddr {
        self.stage.client(client).ip(self.family)
    }

    fn outer_ip(&self) -> IpAddr {
        self.stage.node().outer_ips().get(self.family)
    }

    fn decoy(&self) -> String {
        self.stage.backend(Backend::Remote).ips().at(self.family, DECOY_PORT).to_string()
    }

    fn nft(&self, rule: &Rule) -> String {
        let (ip, protocol) = (self.ip(), word(rule.protocol));
        let matches = rule.matches.iter().map(|&(it, is_negated)| {
            let is = if is_negated { "!=" } else { "==" };
            match it {
                Match::ToClusterIp(it) => format!("{ip} daddr {is} {}", self.cluster_ip(it)),
                Match::ToNodePort(it) => format!("{protocol} dport {is} {}", self.node_port(it)),
                Match::ToServicePort => format!("{protocol} dport {is} {}", self.service_port()),
                Match::ToBackend(it) => format!("{ip} daddr {is} {}", self.backend(it)),
                Match::FromBackend(it) => format!("{ip} saddr {is} {}", self.backend(it)),
                Match::FromClient(it) => format!("{ip} saddr {is} {}", self.client(it)),
                Match::InputDevice(it) => format!("iifname {is} {}", self.stage.device(it)),
                Match::OutputDevice(it) => format!("oifname {is} {}", self.stage.device(it)),
                Match::Mark => format!("meta mark & {MARK} {is} {MARK}"),
                Match::Long => format!("meta length >= {LONG}"),
                Match::Payload => {
                    let bytes: String = PAYLOAD.bytes().map(|it| format!("{it:02x}")).collect();
                    format!("@ih,0,32 0x{bytes}")
                }
                Match::Rate => format!(
                    "meter flows {{ udp sport . udp dport limit rate over 1/hour burst {BURST} packets }}"
                ),
                Match::State(it) => format!("ct state {} {it}", if is_negated { "!" } else { "" }),
                Match::Status(it) => format!("ct status {} {it}", if is_negated { "!" } else { "" }),
                Match::ConnectionMark => format!("ct mark & 1 {is} 1"),
                Match::Label => "ct label 1".into(),
                Match::Zone => format!("ct zone {is} 7"),
                Match::OriginallyTo(it) => {
                    format!("ct original {ip} daddr {is} {}", self.cluster_ip(it))
                }
            }
        });
        let action = match rule.action {
            Action::Accept | Action::Drop | Action::Reject | Action::Masquerade => {
                word(rule.action)
            }
            Action::Mark => format!("meta mark set meta mark | {MARK}"),
            Action::ConnectionMark => "ct mark set ct mark | 1".into(),
            Action::Label => "ct label set 1".into(),
            Action::Zone => "ct zone set 7".into(),
            Action::Untrack => "notrack".into(),
            Action::Dnat => format!("dnat {ip} to {}", self.decoy()),
            Action::Redirect => format!("redirect to :{DECOY_PORT}"),
            Action::Snat => format!("snat {ip} to {}", self.outer_ip()),
        };
        format!("meta l4proto {protocol} {} {action}", Vec::from_iter(matches).join(" "))
    }

    fn iptables(&self, rule: &Rule) -> String {
        let protocol = word(rule.protocol);
        let matches = rule.matches.iter().map(|&(it, is_negated)| {
            let not = if is_negated { "! " } else { "" };
            let port = |port| format!("-m {protocol} {not}--dport {port}");
            match it {
                Match::ToClusterIp(it) => format!("{not}-d {}", self.cluster_ip(it)),
                Match::ToNodePort(it) => port(self.node_port(it)),
                Match::ToServicePort => port(self.service_port()),
                Match::ToBackend(it) => format!("{not}-d {}", self.backend(it)),
                Match::FromBackend(it) => format!("{not}-s {}", self.backend(it)),
                Match::FromClient(it) => format!("{not}-s {}", self.client(it)),
                Match::InputDevice(it) => format!("{not}-i {}", self.stage.device(it)),
                Match::OutputDevice(it) => format!("{not}-o {}", self.stage.device(it)),
                Match::Mark => format!("-m mark {not}--mark {MARK}/{MARK}"),
                Match::Long => format!("-m length --length {LONG}:"),
                Match::Payload => format!("-m string --algo bm --string {PAYLOAD}"),
                Match::Rate => format!(
                    "-m hashlimit --hashlimit-name {} --hashlimit-mode srcport,dstport \
                     --hashlimit-above 1/hour --hashlimit-burst {BURST}",
                    self.name
                ),
                Match::State(it) | Match::Status(it) => format!("-m conntrack {not}--ctstate {it}"),
                Match::ConnectionMark => format!("-m connmark {not}--mark 1/1"),
                Match::OriginallyTo(it) => {
                    format!("-m conntrack {not}--ctorigdst {}", self.cluster_ip(it))
                }
                Match::Label | Match::Zone => unreachable!("only nft is given {it:?}"),
            }
        });
        let target = match rule.action {
            Action::Accept | Action::Drop | Action::Reject | Action::Masquerade => {
                word(rule.action).to_uppercase()
            }
            Action::Mark => format!("MARK --or-mark {MARK}"),
            Action::ConnectionMark => "CONNMARK --or-mark 1".into(),
            Action::Zone => "CT --zone 7".into(),
            Action::Untrack => "CT --notrack".into(),
            Action::Dnat => format!("DNAT --to-destination {}", self.decoy()),
            Action::Redirect => format!("REDIRECT --to-ports {DECOY_PORT}"),
            Action::Snat => format!("SNAT --to-source {}", self.outer_ip()),
            Action::Label => unreachable!("only nft sets labels"),
        };
        format!("-p {protocol} {} -j {target}", Vec::from_iter(matches).join(" "))
    }
}
