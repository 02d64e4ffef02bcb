//! Reads and judges the node's netfilter rules, which are other people's.
//!
//! No program is run, and everything here needs `CAP_NET_ADMIN`.

mod expressions;
pub mod findings;
mod legacy;
mod nftables;
mod observers;
mod rule;
mod ruleset;
mod xtables;

use std::{
    fs,
    hash::{DefaultHasher, Hasher},
    io,
};

pub use nftables::Notice;
pub use observers::Watchers;
use proxy_common::base::net::Family;
pub use rule::{Effect, state};
pub use ruleset::{Chain, Hook, Packet, Ruleset, Tool};

use crate::host::{conntrack, sysctl};

/// A number that changes with the rules of legacy iptables, which announces no change.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct LegacyFingerprint(u64);

impl LegacyFingerprint {
    pub fn read() -> io::Result<Self> {
        let mut hasher = DefaultHasher::new();
        Family::ALL.into_iter().try_for_each(|family| legacy::hash(family, &mut hasher))?;
        Ok(Self(hasher.finish()))
    }
}

impl Ruleset {
    pub fn read() -> io::Result<Self> {
        Ok(Self::read_with_fingerprint()?.0)
    }

    /// The fingerprint is of the very rules that were read.
    pub fn read_with_fingerprint() -> io::Result<(Self, LegacyFingerprint)> {
        let (mut chains, mut hasher) = (nftables::chains()?, DefaultHasher::new());
        nftables::read_rules(&mut chains)?;
        for family in Family::ALL {
            chains.extend(legacy::chains(family, &mut hasher)?);
        }
        Ok((Self::new(chains), LegacyFingerprint(hasher.finish())))
    }
}

/// Whether anyone else has a chain on a hook.
pub fn is_in_use() -> io::Result<bool> {
    Ok(has_legacy_tables()? || nftables::chains()?.iter().any(|chain| chain.base.is_some()))
}

fn has_legacy_tables() -> io::Result<bool> {
    Ok(!(legacy::tables(Family::V4)?.is_empty() && legacy::tables(Family::V6)?.is_empty()))
}

impl Watchers {
    pub fn read() -> Self {
        // A line has a socket's protocol, and the groups that it has joined. Conntrack's are the
        // first three.
        let is_monitor = |line: &str| match Vec::from_iter(line.split_whitespace())[..] {
            [_, "12", _, groups, ..] => u32::from_str_radix(groups, 16).is_ok_and(|it| it & 7 != 0),
            _ => false,
        };
        let sockets = fs::read_to_string("/proc/net/netlink").unwrap_or_default();
        Self {
            has_accounting: conntrack::setting("acct") == Some(1),
            has_monitor: sockets.lines().any(is_monitor),
        }
    }
}

/// Whether `br_netfilter` shows IP chains the frames that a bridge switches.
pub fn filters_bridges(family: Family) -> bool {
    let tool = if family == Family::V4 { "iptables" } else { "ip6tables" };
    sysctl::read(&format!("bridge/bridge-nf-call-{tool}")) == Some(1)
}
