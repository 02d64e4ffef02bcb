//! The netfilter rules that each shape's CNI brings.

use super::{Shape, vpc};
use crate::{
    Family, Host,
    addresses::{LAN, POD_RANGE, node_pod_range},
};

/// What the names `iptables` and `ip6tables` stand for on a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Iptables {
    Legacy,
    /// iptables-nft takes minutes to load kube-proxy's rules for a large cluster.
    Nft,
}

impl Iptables {
    pub(super) fn select_on(self, node: &Host) {
        let back_end = if self == Self::Legacy { "legacy" } else { "nft" };
        for tool in ["iptables", "ip6tables"] {
            for suffix in ["", "-save", "-restore"] {
                let script = format!("#!/bin/sh\nexec {tool}-{back_end}{suffix} \"$@\"\n");
                node.write(&format!("/run/bin/{tool}{suffix}"), script);
            }
        }
        node.sh("chmod +x /run/bin/*");
    }
}

/// A stateful forward chain with a few rules on ports, as a NetworkPolicy's would have.
const FORWARD: &str = "*filter
:CNI-FORWARD -
-A FORWARD -j CNI-FORWARD
-A CNI-FORWARD -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
-A CNI-FORWARD -m conntrack --ctstate INVALID -j DROP
-A CNI-FORWARD -p tcp --dport 23 -j DROP
-A CNI-FORWARD -p tcp --dport 25 -j DROP
-A CNI-FORWARD -p tcp --dport 135 -j DROP
-A CNI-FORWARD -p udp --dport 137 -j DROP
-A CNI-FORWARD -p udp --dport 161 -j DROP
COMMIT
";

pub(super) fn install(node: &Host, shape: Shape, number: u8) {
    let script = |family, tool| {
        let rules = [FORWARD, &masquerade(shape, number, family), &before_routing(shape, family)];
        format!("{tool}-restore --noflush <<END\n{}END\n", rules.concat())
    };
    node.sh(&(script(Family::V4, "iptables") + &script(Family::V6, "ip6tables")));
}

fn masquerade(shape: Shape, node: u8, family: Family) -> String {
    let (all, own) = (POD_RANGE.get(family), node_pod_range(node).get(family));
    let multicast = if family == Family::V4 { "224.0.0.0/4" } else { "ff00::/8" };
    let leaving =
        [format!("-s {all} -d {all} -j RETURN"), format!("-s {all} ! -d {multicast} -j MASQ")];
    let rules = match shape {
        Shape::Vpc => {
            let own = vpc::pod_range(node).get(family);
            vec![format!("-s {own} ! -d {} -j MASQ", LAN.get(family))]
        }
        // Flannel also masquerades what enters the pods' range for another node.
        Shape::Bridge | Shape::Overlay => {
            let entering =
                [format!("! -s {all} -d {own} -j RETURN"), format!("! -s {all} -d {all} -j MASQ")];
            [leaving, entering].concat()
        }
        Shape::Calico if family == Family::V4 => {
            let by_other_address = "-o tunl0 -m addrtype ! --src-type LOCAL --limit-iface-out";
            [&leaving[..], &[format!("{by_other_address} -m addrtype --src-type LOCAL -j MASQ")]]
                .concat()
        }
        _ => leaving.into(),
    };
    let rule = |rule: &String| {
        format!("-A CNI-MASQUERADE {}\n", rule.replace("-j MASQ", "-j MASQUERADE --random-fully"))
    };
    let rules: String = rules.iter().map(rule).collect();
    format!("*nat\n:CNI-MASQUERADE -\n-A POSTROUTING -j CNI-MASQUERADE\n{rules}COMMIT\n")
}

fn before_routing(shape: Shape, family: Family) -> String {
    match shape {
        Shape::Calico if family == Family::V4 => {
            "*raw\n-A PREROUTING -i veth+ -m rpfilter --invert --validmark -j DROP\nCOMMIT\n".into()
        }
        // The replies of a NodePort's pod must leave by the first card, as the requests came.
        Shape::Vpc => "*mangle
-A PREROUTING -i eth0 -m addrtype --dst-type LOCAL --limit-iface-in -j CONNMARK --set-xmark 0x80/0x80
-A PREROUTING -i veth+ -j CONNMARK --restore-mark --nfmask 0x80 --ctmask 0x80
COMMIT\n"
            .into(),
        _ => String::new(),
    }
}
