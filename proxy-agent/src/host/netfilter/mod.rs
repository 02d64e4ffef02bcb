//! What in the node's firewall gets in the way of Services. Nothing is changed, and no program run.

mod legacy;
mod nftables;

use std::{collections::BTreeSet, fmt, fs, io};

use proxy_common::net::Family;

use super::Inventory;
use crate::printable::Printable;

/// Every mode that uses iptables has some of these. Other chains that start with `KUBE-` are
/// kubelet's or a CNI's, or cannot be reached without these.
const KUBE_PROXY_CHAINS: [&str; 6] = [
    "KUBE-SERVICES",
    "KUBE-EXTERNAL-SERVICES",
    "KUBE-NODEPORTS",
    "KUBE-FORWARD",
    "KUBE-PROXY-FIREWALL",
    "KUBE-PROXY-CANARY",
];
const KUBE_PROXY_TABLE: &str = "kube-proxy";
const KUBE_PROXY_DEVICE: &str = "kube-ipvs0";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    pub problem: String,
    pub remedy: String,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}; {}", self.problem, self.remedy)
    }
}

struct Chain {
    /// The program that manages it.
    tool: Tool,
    table: String,
    name: String,
    drops_forwarded: bool,
}

#[derive(Clone, Copy)]
enum Tool {
    Iptables { program: &'static str },
    Nft { family: &'static str },
}

/// Forward chains that drop by default, and what kube-proxy has left. It needs `CAP_NET_ADMIN`.
pub fn findings() -> Vec<Finding> {
    let (mut chains, mut unread) = (Vec::new(), Vec::new());
    for (what, read) in [
        ("nftables", nftables::chains()),
        ("legacy iptables", legacy::chains(Family::V4)),
        ("legacy ip6tables", legacy::chains(Family::V6)),
    ] {
        match read {
            Ok(read) => chains.extend(read),
            Err(error) => unread.push(unreadable(what, &error)),
        }
    }
    let has_ipvs = Inventory::read()
        .is_ok_and(|host| host.devices.values().any(|device| device.name == KUBE_PROXY_DEVICE));
    let drops = chains.iter().filter(|chain| chain.drops_forwarded).map(dropping);
    drops.chain(leftovers(&chains, has_ipvs)).chain(unread).collect()
}

/// Says so if the node does not forward a family.
pub fn forwarding_off(family: Family) -> Option<Finding> {
    let sysctl = match family {
        Family::V4 => "net.ipv4.ip_forward",
        Family::V6 => "net.ipv6.conf.all.forwarding",
    };
    let value = fs::read_to_string(format!("/proc/sys/{}", sysctl.replace('.', "/"))).ok()?;
    (value.trim() == "0").then(|| Finding {
        problem: format!("{family} forwarding is off, so Service traffic cannot cross this node"),
        remedy: format!("run `sysctl -w {sysctl}=1`, and set it in /etc/sysctl.d"),
    })
}

fn dropping(chain: &Chain) -> Finding {
    let (table, name) = (Printable(&chain.table), Printable(&chain.name));
    let command = match chain.tool {
        Tool::Iptables { program } => format!("{program} -t {table} -P {name} ACCEPT"),
        Tool::Nft { family } => format!("nft chain {family} {table} {name} '{{ policy accept; }}'"),
    };
    Finding {
        problem: format!(
            "the chain {name} in {} drops the forwarded Service traffic that no rule accepts, \
             and kube-proxy's accept rules go with kube-proxy",
            chain.place()
        ),
        remedy: format!(
            "run `{command}`, or have the chain accept traffic from and to pods and other endpoints"
        ),
    }
}

fn leftovers(chains: &[Chain], has_ipvs: bool) -> Option<Finding> {
    let kube_proxys = chains.iter().filter(|chain| chain.is_kube_proxys());
    let mut places: BTreeSet<_> = kube_proxys.map(Chain::place).collect();
    places.extend(has_ipvs.then(|| format!("the device {KUBE_PROXY_DEVICE}")));
    (!places.is_empty()).then(|| Finding {
        problem: format!(
            "kube-proxy's rules are on this node, and go stale once it stops: {}",
            Vec::from_iter(places).join(", ")
        ),
        remedy: "stop kube-proxy and run `kube-proxy --cleanup` from its own image, or reboot; \
                 docs/migration.md shows how to keep established connections"
            .into(),
    })
}

fn unreadable(what: &str, error: &io::Error) -> Finding {
    Finding {
        problem: format!("cannot read the rules of {what}: {error}"),
        remedy: "run as root, with CAP_NET_ADMIN".into(),
    }
}

impl Chain {
    fn is_kube_proxys(&self) -> bool {
        match self.tool {
            Tool::Iptables { .. } => KUBE_PROXY_CHAINS.contains(&&*self.name),
            Tool::Nft { .. } => self.table == KUBE_PROXY_TABLE,
        }
    }

    fn place(&self) -> String {
        let table = Printable(&self.table);
        match self.tool {
            Tool::Iptables { program } => format!("{program} table {table}"),
            Tool::Nft { family } => format!("nft table {family} {table}"),
        }
    }
}
