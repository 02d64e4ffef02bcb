//! The chains of nf_tables, which also holds those of iptables-nft.

use std::io;

use super::{Chain, Tool};
use crate::host::netlink::{self, Attributes};

/// The family, a version and a generation. All zero asks for every family.
type Header = [u8; 4];

const GET_CHAINS: u16 = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_GETCHAIN) as u16;
const NFTA_CHAIN_TABLE: u16 = 1;
const NFTA_CHAIN_NAME: u16 = 3;
const NFTA_CHAIN_HOOK: u16 = 4;
const NFTA_CHAIN_POLICY: u16 = 5;
const NFTA_HOOK_HOOKNUM: u16 = 1;

pub fn chains() -> io::Result<Vec<Chain>> {
    match netlink::dump(libc::NETLINK_NETFILTER, GET_CHAINS, &Header::default()) {
        Ok(bodies) => Ok(bodies.iter().filter_map(|body| chain(body)).collect()),
        // The kernel has no nfnetlink, or no nf_tables.
        Err(error)
            if matches!(error.raw_os_error(), Some(libc::EPROTONOSUPPORT | libc::EINVAL)) =>
        {
            Ok(Vec::new())
        }
        Err(error) => Err(error),
    }
}

fn chain(body: &[u8]) -> Option<Chain> {
    let ([family, ..], attributes) = netlink::split::<Header>(body)?;
    let attributes = Attributes(attributes);
    let (table, name) = (attributes.text(NFTA_CHAIN_TABLE)?, attributes.text(NFTA_CHAIN_NAME)?);
    let hook = attributes.nested(NFTA_CHAIN_HOOK).get(NFTA_HOOK_HOOKNUM).map(i32::from_be_bytes);
    let policy = attributes.get(NFTA_CHAIN_POLICY).map(i32::from_be_bytes);
    // Only the names tell a chain of iptables-nft from a native one.
    let is_iptables = matches!(&*table, "filter" | "nat" | "mangle" | "security")
        && (name == "FORWARD" || hook.is_none());
    let tool = match family.into() {
        libc::NFPROTO_IPV4 if is_iptables => Tool::Iptables { program: "iptables-nft" },
        libc::NFPROTO_IPV6 if is_iptables => Tool::Iptables { program: "ip6tables-nft" },
        libc::NFPROTO_IPV4 => Tool::Nft { family: "ip" },
        libc::NFPROTO_IPV6 => Tool::Nft { family: "ip6" },
        libc::NFPROTO_INET => Tool::Nft { family: "inet" },
        _ => return None,
    };
    let drops_forwarded = hook == Some(libc::NF_INET_FORWARD) && policy == Some(libc::NF_DROP);
    Some(Chain { tool, table, name, drops_forwarded })
}
