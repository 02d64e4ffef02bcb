//! What on the node gets in the way of Services, and what to do about it. Nothing is changed.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt, fs, io,
    net::IpAddr,
};

use proxy_common::{
    base::net::{Family, Port},
    node::nat::Engine,
};
use serde::{Deserialize, Serialize};

use super::{Chain, Effect, Hook, Packet, Ruleset, Tool};
use crate::{
    host::{Device, Framing, Inventory, cni, ipsec},
    util::printable::Printable,
};

/// Every mode of kube-proxy that uses iptables has some of these chains. Others that start with
/// `KUBE-` are kubelet's or a CNI's, or cannot be reached without these.
const KUBE_PROXY_CHAINS: [&str; 6] = [
    "KUBE-SERVICES",
    "KUBE-EXTERNAL-SERVICES",
    "KUBE-NODEPORTS",
    "KUBE-FORWARD",
    "KUBE-PROXY-FIREWALL",
    "KUBE-PROXY-CANARY",
];
/// Other software may jump to this chain, and nothing but kube-proxy creates it.
const MARK_FOR_MASQUERADE: &str = "KUBE-MARK-MASQ";
/// How the names of kube-proxy's remaining chains start, in its iptables and IPVS modes.
const KUBE_PROXY_PREFIXES: [&str; 10] = [
    MARK_FOR_MASQUERADE,
    "KUBE-POSTROUTING",
    "KUBE-SVC-",
    "KUBE-SVL-",
    "KUBE-SEP-",
    "KUBE-EXT-",
    "KUBE-FW-",
    "KUBE-XLB-",
    "KUBE-NODE-PORT",
    "KUBE-LOAD-BALANCER",
];
pub const KUBE_PROXY_TABLE: &str = "kube-proxy";
pub const KUBE_PROXY_DEVICE: &str = "kube-ipvs0";

const LASTING: &str = "and add the same to whatever manages the chain";

/// The kind of a finding, for programs that read `check`'s report.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::VariantArray,
)]
pub enum Code {
    OverwrittenTag,
    ForwardingOff,
    UnservedDevice,
    ClosedToServices,
    ClosedToHealthChecks,
    BypassedChain,
    OneWayIpsec,
    ClosedToIpsec,
    UnusedHelper,
    UntrackedServices,
    NeedsKubeProxyChain,
    NeedsRouteLocalnet,
    KubeProxyRules,
    UnreadableRules,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Finding {
    pub code: Code,
    pub problem: String,
    pub remedy: String,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}; {}", self.problem, self.remedy)
    }
}

/// How the node serves its Services, as far as a firewall is concerned.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Serving {
    pub engine: Engine,
    pub fast_path: bool,
    /// `None` if the cluster is not known.
    pub health_check_ports: Option<BTreeSet<Port>>,
    /// A Service with direct return, if there is one.
    pub direct: Option<String>,
}

pub fn firewall(serving: &Serving, inventory: &Inventory) -> Vec<Finding> {
    let rules = match Ruleset::read() {
        Ok(rules) => rules,
        Err(error) => return vec![unreadable(&error)],
    };
    let mut findings = closed_to_services(&rules, serving.engine);
    findings.extend(closed_to_health_checks(&rules, serving.health_check_ports.as_ref()));
    findings.extend(bypassed(&rules, serving));
    findings.extend(bypassed_by_direct_return(&rules, serving));
    findings.extend(closed_to_ipsec(&rules, serving.engine));
    findings.extend(unserved_rules(&rules, serving));
    findings.extend(overwritten_tag(&rules).filter(|_| serving.engine == Engine::Conntrack));
    findings.extend(portmap_needs_kube_proxy());
    findings.extend(jumps_to_kube_proxy(&rules.chains));
    let leftovers = leftovers(&rules.chains, inventory);
    // While kube-proxy's rules are here, it may have set `route_localnet` itself, which a reboot undoes.
    if leftovers.is_some() || !routes_localnet(inventory) {
        findings.extend(need_route_localnet(&rules));
    }
    findings.extend(leftovers);
    findings
}

/// The programs pass their choice of a backend to netfilter in the packet's priority.
pub fn overwritten_tag(rules: &Ruleset) -> Option<Finding> {
    rules.overwrites_priority().map(|chain| Finding {
        code: Code::OverwrittenTag,
        problem: format!(
            "{chain} sets the priority of packets before the DNAT, so those for a Service lose the \
             tag that names their backend"
        ),
        remedy: "move that rule to a forward or postrouting chain".into(),
    })
}

/// A node has no reason to forward a family in which it has no address.
pub fn unforwarded(addresses: impl Iterator<Item = IpAddr>) -> Vec<Finding> {
    BTreeSet::from_iter(addresses.map(Family::of)).into_iter().filter_map(forwarding_off).collect()
}

fn forwarding_off(family: Family) -> Option<Finding> {
    let sysctl = match family {
        Family::V4 => "net.ipv4.ip_forward",
        Family::V6 => "net.ipv6.conf.all.forwarding",
    };
    let value = fs::read_to_string(format!("/proc/sys/{}", sysctl.replace('.', "/"))).ok()?;
    (value.trim() == "0").then(|| Finding {
        code: Code::ForwardingOff,
        problem: format!("{family} forwarding is off, so Service traffic cannot cross this node"),
        remedy: format!("run `sysctl -w {sysctl}=1`, and set it in /etc/sysctl.d"),
    })
}

/// Devices that have an address, and cannot have the programs.
pub fn unserved_devices(inventory: &Inventory) -> Vec<Finding> {
    let devices = inventory.devices.values();
    let unserved = devices.filter(|it| it.framing == Framing::Other && it.has_source_address());
    let finding = |device: &Device| Finding {
        code: Code::UnservedDevice,
        problem: format!(
            "the device {} has neither Ethernet nor plain IP framing, so what arrives by it gets \
             only the fallback's backends, or with --nat=bpf no Service",
            Printable(&device.name)
        ),
        remedy: "route Service traffic by another device, or keep kube-proxy on this node".into(),
    };
    unserved.map(finding).collect()
}

fn closed_to_services(rules: &Ruleset, engine: Engine) -> Vec<Finding> {
    let packet = Packet::Service { has_dnat_status: engine == Engine::Conntrack };
    let findings = rules.denials(Hook::Forward, packet).map(|denial| Finding { code: Code::ClosedToServices,
        problem: format!(
            "{} drops the forwarded Service traffic that no rule accepts by its addresses, ports or \
             devices",
            denial.chain
        ),
        remedy: match engine {
            Engine::Conntrack => {
                let command = denial.remedy("-m conntrack --ctstate DNAT", "ct status dnat");
                format!("run `{command}`, {LASTING}")
            }
            Engine::Bpf => "use --nat=conntrack, under which a rule can tell Service traffic from \
                            the rest, or have the chain accept traffic from and to every endpoint"
                .into(),
        },
    });
    findings.collect()
}

fn closed_to_health_checks(rules: &Ruleset, ports: Option<&BTreeSet<Port>>) -> Vec<Finding> {
    /// Stands for any port of the usual range.
    const SAMPLE: Port = Port::new(32767);
    let findings = |port: Port, what: &str, name: &str| {
        let findings = rules.denials(Hook::Input, Packet::Tcp(port)).map(|denial| {
            let command = denial.remedy(&format!("-p tcp --dport {name}"), &format!("tcp dport {name}"));
            Finding { code: Code::ClosedToHealthChecks,
                problem: format!(
                    "{} drops a load balancer's health checks on {what}, unless a rule accepts them \
                     by their source or device",
                    denial.chain
                ),
                remedy: format!("run `{command}`, {LASTING}"),
            }
        });
        findings.collect::<Vec<_>>()
    };
    let Some(ports) = ports else {
        return findings(SAMPLE, "each healthCheckNodePort that has no rule of its own", "PORT");
    };
    let of_port = |&port: &Port| findings(port, &format!("port {port}"), &port.to_string());
    ports.iter().flat_map(of_port).collect()
}

/// Traffic that the node's chains do not see as they would with kube-proxy.
fn bypassed(rules: &Ruleset, serving: &Serving) -> Option<Finding> {
    let chain = rules.chain_that_relies_on_nat()?;
    let (problem, remedy) = match serving {
        Serving { fast_path: true, .. } => (
            format!("--fast-path takes Service traffic past {chain}, and past every other"),
            "leave the flag out if the rules must apply".to_owned(),
        ),
        Serving { engine: Engine::Bpf, .. } => (
            format!(
                "{chain} sees Service traffic already translated and without conntrack's DNAT \
                 status, so no rule on a NodePort or an external address applies"
            ),
            "use --nat=conntrack if such rules must apply".to_owned(),
        ),
        _ => return None,
    };
    Some(Finding { code: Code::BypassedChain, problem, remedy })
}

/// An annotation is enough to turn direct return on, so the operator may not know of it.
fn bypassed_by_direct_return(rules: &Ruleset, serving: &Serving) -> Option<Finding> {
    let (service, chain) = (serving.direct.as_ref()?, rules.chain_that_relies_on_nat()?);
    Some(Finding {
        code: Code::BypassedChain,
        problem: format!(
            "Services such as {service} have direct return, so no rule of {chain} on their \
             NodePorts or external addresses applies"
        ),
        remedy: "guard those with --nodeport-source-ranges and loadBalancerSourceRanges".to_owned(),
    })
}

/// With the agent's own table, packets that IPsec protects go through the stack again, as if they
/// had arrived on `lo`.
fn closed_to_ipsec(rules: &Ruleset, engine: Engine) -> Vec<Finding> {
    if engine != Engine::Bpf
        || !ipsec::peers().is_ok_and(|peers| peers.values().any(|&protects| protects))
    {
        return Vec::new();
    }
    let stateful = rules.chains.iter().find(|it| it.has(Effect::UsesConntrack));
    let one_way = stateful.map(|chain| Finding {
        code: Code::OneWayIpsec,
        problem: format!("{chain} sees only one direction of Service traffic that IPsec protects"),
        remedy: "use --nat=conntrack".into(),
    });
    let closed = rules.denials(Hook::Forward, Packet::FromLoopback).map(|denial| Finding {
        code: Code::ClosedToIpsec,
        problem: format!(
            "{} drops the node's own Service traffic that IPsec protects",
            denial.chain
        ),
        remedy: format!("run `{}`, {LASTING}", denial.remedy("-i lo", "iif lo")),
    });
    closed.chain(one_way).collect()
}

fn unserved_rules(rules: &Ruleset, &Serving { engine, fast_path, .. }: &Serving) -> Vec<Finding> {
    let first_with = |effect| rules.chains.iter().find(|chain| chain.has(effect));
    let helpers = first_with(Effect::SetsHelper).filter(|_| engine == Engine::Bpf || fast_path);
    let helpers = helpers.map(|chain| Finding {
        code: Code::UnusedHelper,
        problem: format!(
            "{chain} sets a conntrack helper, as for TFTP or FTP, and none applies to a Service's \
             traffic in the agent's own table"
        ),
        remedy: "use --nat=conntrack without --fast-path, or reach such servers by their own \
                 addresses, as through a headless Service"
            .into(),
    });
    let untracked = rules
        .chains
        .iter()
        .find(|it| it.untracks_by_port())
        .filter(|_| engine == Engine::Conntrack);
    let untracked = untracked.map(|chain| Finding {
        code: Code::UntrackedServices,
        problem: format!(
            "{chain} exempts packets from conntrack, and those for a Service stay untranslated"
        ),
        remedy: "keep that rule from matching Service traffic, or use --nat=bpf".into(),
    });
    helpers.into_iter().chain(untracked).collect()
}

fn goes_with_kube_proxy(chain: &str) -> bool {
    KUBE_PROXY_CHAINS.contains(&chain) || KUBE_PROXY_PREFIXES.iter().any(|it| chain.starts_with(it))
}

fn portmap_needs_kube_proxy() -> impl Iterator<Item = Finding> {
    let chains = cni::external_mark_chains().into_iter();
    chains.filter(|(_, chain)| goes_with_kube_proxy(chain)).map(|(file, chain)| Finding { code: Code::NeedsKubeProxyChain,
        problem: format!(
            "portmap in {} jumps to kube-proxy's chain {}, so no pod with a hostPort can start once \
             that is gone",
            Printable(&file.to_string_lossy()),
            Printable(&chain)
        ),
        remedy: "remove externalSetMarkChain from whatever writes that file, so that portmap uses \
                 a chain of its own, and recreate those pods"
            .into(),
    })
}

/// One finding for each table, since portmap has a chain for each pod.
fn jumps_to_kube_proxy(chains: &[Chain]) -> Vec<Finding> {
    let mut findings = BTreeMap::new();
    for chain in chains.iter().filter(|chain| !goes_with_kube_proxy(&chain.name)) {
        // kube-proxy's own jumps from the built-in chains never lead to `KUBE-MARK-MASQ`.
        let is_borrowed = |target: &&str| match chain.is_base() {
            true => *target == MARK_FOR_MASQUERADE,
            false => goes_with_kube_proxy(target),
        };
        let Some(target) = chain.targets().find(is_borrowed) else { continue };
        findings.entry(chain.place()).or_insert_with(|| Finding {
            code: Code::NeedsKubeProxyChain,
            problem: format!(
                "{chain} jumps to kube-proxy's chain {}, so its owner cannot add that rule once \
                 kube-proxy's are gone",
                Printable(target)
            ),
            remedy: "have the owner mark and masquerade by chains of its own; portmap does so for \
                     pods that start without externalSetMarkChain"
                .into(),
        });
    }
    findings.into_values().collect()
}

/// Whether `route_localnet` is set. `lo` does not count: the agent sets it there, which does
/// nothing for packets from other devices.
fn routes_localnet(inventory: &Inventory) -> bool {
    let devices = inventory.devices.values().map(|it| &*it.name).filter(|&name| name != "lo");
    devices.chain(["all"]).any(|name| {
        let value = fs::read_to_string(format!("/proc/sys/net/ipv4/conf/{name}/route_localnet"));
        value.is_ok_and(|value| value.trim() != "0")
    })
}

fn need_route_localnet(rules: &Ruleset) -> Option<Finding> {
    let mut chains = rules.chains_that_need_route_localnet();
    chains.find(|chain| !goes_with_kube_proxy(&chain.name)).map(|chain| Finding {
        code: Code::NeedsRouteLocalnet,
        problem: format!(
            "{chain} translates arriving packets to 127.0.0.0/8, which takes route_localnet, and \
             the agent does not set that as kube-proxy's iptables mode does"
        ),
        remedy: "translate to another address of the node, or run `sysctl -w \
                 net.ipv4.conf.all.route_localnet=1` and set it in /etc/sysctl.d, with a rule that \
                 drops untranslated packets for 127.0.0.0/8 from other devices than lo"
            .into(),
    })
}

pub fn leftovers(chains: &[Chain], inventory: &Inventory) -> Option<Finding> {
    let is_kube_proxys = |chain: &&Chain| match chain.tool {
        Tool::Iptables { .. } => KUBE_PROXY_CHAINS.contains(&&*chain.name),
        Tool::Nft { .. } => chain.table == KUBE_PROXY_TABLE,
    };
    let mut places: BTreeSet<_> = chains.iter().filter(is_kube_proxys).map(Chain::place).collect();
    let has_ipvs = inventory.devices.values().any(|device| device.name == KUBE_PROXY_DEVICE);
    places.extend(has_ipvs.then(|| format!("the device {KUBE_PROXY_DEVICE}")));
    (!places.is_empty()).then(|| Finding {
        code: Code::KubeProxyRules,
        problem: format!(
            "kube-proxy's rules are on this node, and go stale once it stops: {}",
            Vec::from_iter(places).join(", ")
        ),
        remedy: "`proxy-agent migrate` removes them and keeps established connections; \
                 docs/migration.md has the steps by hand"
            .into(),
    })
}

fn unreadable(error: &io::Error) -> Finding {
    Finding {
        code: Code::UnreadableRules,
        problem: format!("cannot read netfilter's rules: {error}"),
        remedy: "run as root, with CAP_NET_ADMIN".into(),
    }
}

#[cfg(test)]
mod tests {
    use strum::VariantArray;

    use super::*;

    #[test]
    fn the_manual_has_every_code() {
        let manual = include_str!("../../../docs/commands.md");
        Code::VARIANTS
            .iter()
            .for_each(|code| assert!(manual.contains(&format!("`{code:?}`")), "{code:?}"));
    }
}
