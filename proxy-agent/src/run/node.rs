//! What this node contributes: its families, its addresses and its pods' ranges.

use std::{net::IpAddr, path::Path, time::Duration};

use anyhow::{Result, ensure};
use ipnet::IpNet;
use proxy_common::{
    base::net::{Family, Seconds},
    node::Timeouts,
};
use tracing::{info, warn};

use crate::{
    config::{Config, Conntrack},
    model::{Forwarding, Node},
    options::{ForwardingMode, NodePolicy, NodePortAddresses, PodDetector},
    plan::Policy,
};

pub fn supported_families() -> Vec<Family> {
    let has_ipv6 = Path::new("/proc/net/if_inet6").exists();
    Family::ALL.into_iter().filter(|&family| family == Family::V4 || has_ipv6).collect()
}

pub fn check_primary(ip: Option<IpAddr>, families: &[Family]) -> Result<()> {
    let Some(ip) = ip else { return Ok(()) };
    let family = Family::of(ip);
    ensure!(
        families.contains(&family),
        "the node's primary address is {ip}, but this kernel has no {family}: \
         enable it, or set bindAddress to an address of the other family"
    );
    Ok(())
}

pub fn warn_of_undetected_pods(config: &Config) {
    let has_no_range = config.node_policy.pod_detector == PodDetector::default();
    if has_no_range && !config.uses_node_cidrs && config.manifests.is_none() {
        warn!(
            "clusterCIDR is not set, so pods count as clients from outside and cannot reach a \
             load balancer with the Local policy from a node without its endpoints; set \
             clusterCIDR, or another detectLocalMode"
        );
    }
}

/// The best that is known of the Node. A Node that is deleted, or created again and not yet
/// filled in, takes nothing away.
#[derive(Debug, Default)]
pub struct KnownNode {
    facts: Node,
    exists: bool,
    /// With manifests, a node that has no Node is eligible.
    optional: bool,
}

impl KnownNode {
    pub fn new(config: &Config) -> Self {
        Self { optional: config.manifests.is_some(), ..Self::default() }
    }

    /// Returns whether the addresses or the ranges have changed.
    pub fn observe(&mut self, node: Option<&Node>) -> bool {
        if self.exists && node.is_none() {
            warn!("this node's Node was deleted; traffic goes on with its last known settings");
        }
        self.exists = node.is_some();
        let Some(node) = node else { return false };
        self.facts.eligible = node.eligible;
        adopt("addresses", &mut self.facts.ips, &node.ips)
            | adopt("pod ranges", &mut self.facts.pod_cidrs, &node.pod_cidrs)
    }

    pub fn is_eligible(&self) -> bool {
        self.facts.eligible || (self.optional && !self.exists)
    }

    pub fn has_addresses(&self) -> bool {
        !self.facts.ips.is_empty()
    }

    pub fn has_pod_ranges(&self) -> bool {
        !self.facts.pod_cidrs.is_empty()
    }

    /// Fails where kube-proxy would refuse to start, and warns where it would warn.
    pub fn policy(&self, config: &Config, families: &[Family]) -> Result<NodePolicy> {
        let mut policy = config.node_policy.clone();
        policy.node_ips =
            one_of_each_family(config.primary_ip.iter().chain(&self.facts.ips), |ip| *ip);
        policy.flow_timeouts = flow_timeouts(&config.conntrack);
        let primary = policy.node_ips.first().copied();
        check_primary(primary, families)?;
        policy.node_ips.retain(|&ip| families.contains(&Family::of(ip)));
        if config.uses_node_cidrs {
            let ranges = one_of_each_family(self.facts.pod_cidrs.iter(), IpNet::addr);
            policy.pod_detector = PodDetector::Cidrs(ranges);
        }

        let Some(primary) = primary.map(Family::of) else { return Ok(policy) };
        let mismatch = |setting, ranges: &[IpNet]| {
            let fits =
                ranges.is_empty() || ranges.iter().any(|it| Family::of(it.addr()) == primary);
            (!fits).then(|| {
                format!(
                    "{setting} {ranges:?} lacks the node's primary family: add an {primary} range"
                )
            })
        };
        if let PodDetector::Cidrs(ranges) = &policy.pod_detector {
            let setting =
                if config.uses_node_cidrs { "the Node's podCIDRs" } else { "clusterCIDR" };
            if let Some(problem) = mismatch(setting, ranges) {
                ensure!(!config.uses_node_cidrs && families.len() > 1, problem);
                warn!("{problem}");
            }
        }
        if let NodePortAddresses { ranges, primary: false } = &policy.node_port_addresses
            && let Some(problem) = mismatch("nodePortAddresses", ranges)
        {
            warn!("{problem}, or every {primary} address serves NodePorts");
        }
        Ok(policy)
    }
}

fn flow_timeouts(conntrack: &Conntrack) -> Timeouts {
    let seconds = |time: Duration| Seconds::new(time.as_secs().try_into().unwrap_or(u32::MAX));
    Timeouts {
        established: seconds(conntrack.tcp_established),
        half_closed: seconds(conntrack.tcp_close_wait),
        udp: seconds(conntrack.udp),
        udp_stream: seconds(conntrack.udp_stream),
    }
}

pub fn plan_policy(config: &Config, families: &[Family], node: &NodePolicy) -> Policy {
    let mode = config.dataplane.forwarding;
    Policy {
        node_name: config.node_name.as_str().into(),
        node_ips: node.node_ips.clone(),
        families: families.to_vec(),
        algorithm: config.algorithm,
        forwarding: if mode == ForwardingMode::Dsr { Forwarding::Dsr } else { Forwarding::Snat },
        // Whoever writes the manifests operates the host.
        allows_direct_return: mode != ForwardingMode::Snat || config.manifests.is_some(),
        serves_external_ips: config.serves_external_ips,
        node_port_ranges: config.node_port_source_ranges.clone(),
        node_hints: config.prefer_same_traffic_distribution,
        excluded: config.exclude_cidrs.clone(),
    }
}

fn adopt<T: Clone + PartialEq + std::fmt::Debug>(
    what: &str,
    known: &mut Vec<T>,
    new: &[T],
) -> bool {
    let changed = !new.is_empty() && known != new;
    if changed {
        info!("the Node's {what} are {new:?}");
        *known = new.to_vec();
    }
    changed
}

fn one_of_each_family<'a, T: Copy + 'a>(
    items: impl Iterator<Item = &'a T>,
    ip: impl Fn(&T) -> IpAddr,
) -> Vec<T> {
    let mut firsts: Vec<T> = items.copied().collect();
    firsts.dedup_by_key(|item| Family::of(ip(item)));
    firsts.truncate(Family::ALL.len());
    firsts
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::arguments;

    const V4: &[Family] = &[Family::V4];
    const BOTH: &[Family] = &Family::ALL;

    fn config(flags: &[&str]) -> Config {
        Config::load(&arguments::flags(flags).unwrap()).unwrap()
    }

    fn list<T: std::str::FromStr<Err: std::fmt::Debug>>(text: &str) -> Vec<T> {
        text.split_whitespace().map(|item| item.parse().unwrap()).collect()
    }

    fn node(ips: &str, pod_cidrs: &str) -> Node {
        Node { ips: list(ips), pod_cidrs: list(pod_cidrs), zone: None, eligible: true }
    }

    #[test]
    fn addresses_and_families_follow_kube_proxy() {
        for (flag, ips, families, expected) in [
            ("", "10.0.0.1 fd00::1", BOTH, Ok("10.0.0.1 fd00::1")),
            ("", "10.0.0.1 fd00::1", V4, Ok("10.0.0.1")),
            ("", "fd00::1 10.0.0.1", V4, Err("has no IPv6")),
            ("--bind-address=10.0.0.9", "10.0.0.1 fd00::1", BOTH, Ok("10.0.0.9 fd00::1")),
            ("--bind-address=10.0.0.9", "fd00::1 10.0.0.1", V4, Ok("10.0.0.9")),
            ("--cluster-cidr=fd00::/8", "10.0.0.1", BOTH, Ok("10.0.0.1")),
            ("--cluster-cidr=fd00::/8", "10.0.0.1", V4, Err("clusterCIDR [fd00::/8] lacks")),
            ("--detect-local-mode=NodeCIDR", "fd00::1", BOTH, Err("podCIDRs [10.1.0.0/24] lacks")),
        ] {
            let mut known = KnownNode::default();
            known.observe(Some(&node(ips, "10.1.0.0/24")));
            match (known.policy(&config(&[flag]), families), expected) {
                (Ok(policy), Ok(ips)) => assert_eq!(policy.node_ips, list::<IpAddr>(ips)),
                (Err(error), Err(part)) => assert!(error.to_string().contains(part), "{error}"),
                (outcome, _) => panic!("{flag} with {ips}: {outcome:?}"),
            }
        }
    }

    #[test]
    fn pod_ranges_outlast_a_deleted_node_and_follow_its_successor() {
        let config = config(&["--detect-local-mode=NodeCIDR"]);
        let mut known = KnownNode::new(&config);
        assert!(!known.is_eligible() && !known.has_pod_ranges());
        for (seen, changed, ranges) in [
            (Some(node("10.0.0.1", "10.1.0.0/24")), true, "10.1.0.0/24"),
            (None, false, "10.1.0.0/24"),
            (Some(node("", "")), false, "10.1.0.0/24"),
            (Some(node("10.0.0.1", "10.2.0.0/24")), true, "10.2.0.0/24"),
        ] {
            assert_eq!(known.observe(seen.as_ref()), changed);
            let policy = known.policy(&config, BOTH).unwrap();
            assert_eq!(policy.pod_detector, PodDetector::Cidrs(list(ranges)));
            assert!(known.is_eligible());
        }
    }

    #[test]
    fn manifests_need_no_node() {
        let mut known = KnownNode::new(&config(&["--manifests=x"]));
        assert!(known.is_eligible());
        known.observe(Some(&Node { eligible: false, ..Node::default() }));
        assert!(!known.is_eligible());
        known.observe(None);
        assert!(known.is_eligible());
    }
}
