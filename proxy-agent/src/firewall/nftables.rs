//! The chains of nf_tables, which also holds those of iptables-nft.

use std::{collections::HashMap, io};

use proxy_common::base::net::Family;

use super::{
    expressions::{self, Sets},
    ruleset::{Base, Chain, Hook, NftFamily, Tool, family_of},
};
use crate::host::{
    netlink::{Attributes, text},
    nftables::*,
};

/// Lists the chains, without their rules.
pub fn chains() -> io::Result<Vec<Chain>> {
    let bodies = dump(libc::NFT_MSG_GETCHAIN, libc::NFPROTO_UNSPEC, &[])?;
    Ok(bodies.iter().filter_map(|body| chain(body)).filter(|it| it.table != OUR_TABLE).collect())
}

fn chain(body: &[u8]) -> Option<Chain> {
    let (family, attributes) = (i32::from(*body.first()?), attributes(body));
    let (table, name) = (attributes.text(TABLE)?, attributes.text(CHAIN_NAME)?);
    let hook = attributes.nested(CHAIN_HOOK).number(HOOK_NUMBER);
    let hook = match (family, hook.map(|hook| hook as i32)) {
        (libc::NFPROTO_NETDEV, Some(libc::NF_NETDEV_INGRESS))
        | (libc::NFPROTO_BRIDGE, Some(libc::NF_BR_PRE_ROUTING | libc::NF_BR_LOCAL_IN))
        | (_, Some(INET_INGRESS)) => Some(Hook::Ingress),
        (libc::NFPROTO_NETDEV | libc::NFPROTO_BRIDGE, Some(_)) => Some(Hook::Egress),
        (_, hook) => hook.and_then(|hook| Hook::ALL.get(hook as usize).copied()),
    };
    let base = hook.map(|hook| Base {
        hook,
        priority: attributes.nested(CHAIN_HOOK).number(HOOK_PRIORITY).unwrap_or_default() as i32,
        is_nat: attributes.text(CHAIN_TYPE).is_some_and(|kind| kind == "nat"),
        drops_by_policy: attributes.number(CHAIN_POLICY) == Some(libc::NF_DROP as u32),
    });
    // Only the names tell a chain of iptables-nft from a native one.
    let is_iptables = matches!(&*table, "filter" | "nat" | "mangle" | "raw" | "security")
        && (base.is_none() || name == name.to_uppercase());
    let iptables = |program, family| Tool::Iptables { program, family };
    let tool = match family {
        libc::NFPROTO_IPV4 if is_iptables => iptables("iptables-nft", Family::V4),
        libc::NFPROTO_IPV6 if is_iptables => iptables("ip6tables-nft", Family::V6),
        libc::NFPROTO_ARP => return None,
        _ => Tool::Nft { family: NftFamily(family) },
    };
    Some(Chain { tool, table, name, base, rules: Vec::new() })
}

/// Reads the chains that packets can reach, but for kube-proxy's translations: it may have left a
/// hundred thousand rules there.
pub fn read_rules(chains: &mut [Chain]) -> io::Result<()> {
    let key = |chain: &Chain, name: &str| (family_of(chain), chain.table.clone(), name.to_owned());
    let mut unread: HashMap<_, _> = chains.iter().map(|it| key(it, &it.name)).zip(0..).collect();
    let starts = chains.iter().zip(0..).filter_map(|(it, place)| Some((place, it.tool, it.base?)));
    let (mut pending, mut sets) = (Vec::from_iter(starts), Sets::read()?);
    while let Some((place, tool, base)) = pending.pop() {
        let chain: &mut Chain = &mut chains[place];
        // A chain belongs to the tool of its base chain, whatever its own name suggests.
        chain.tool = tool;
        let filter = [text(TABLE, &chain.table), text(RULE_CHAIN, &chain.name)];
        for body in dump(libc::NFT_MSG_GETRULE, family_of(chain), &filter)? {
            let rules = expressions::rules(chain, attributes(&body), &mut sets)?;
            chain.rules.extend(rules);
        }
        let is_for_dnat = base.is_nat && base.hook != Hook::Postrouting;
        let is_skipped = |name: &str| is_for_dnat && chain.leads_to_kube_proxy(name);
        let targets = chain.targets().filter(|name| !is_skipped(name));
        let places = targets.filter_map(|name| unread.remove(&key(chain, name)));
        pending.extend(places.map(|place| (place, tool, base)));
    }
    Ok(())
}

/// What a notice of nf_tables means for an analysis of the rules.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Notice {
    /// The end of a transaction.
    Nothing,
    /// Only a set's elements have changed. The analysis still holds, but a flow's verdict may differ.
    Elements,
    Rules,
}

impl Notice {
    pub fn of(message: u16, body: &[u8]) -> Self {
        let is_verdict =
            |(_, element): (_, &[u8])| Attributes(element).nested(2).bytes(2).is_some();
        match i32::from(message & 0xff) {
            libc::NFT_MSG_NEWGEN => Self::Nothing,
            libc::NFT_MSG_NEWSETELEM if attributes(body).nested(3).all().any(is_verdict) => {
                Self::Rules
            }
            libc::NFT_MSG_NEWSETELEM | libc::NFT_MSG_DELSETELEM => Self::Elements,
            _ => Self::Rules,
        }
    }
}
