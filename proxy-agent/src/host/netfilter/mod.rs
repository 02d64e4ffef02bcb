//! The node's netfilter: other people's rules, conntrack's entries, and our one table.
//!
//! No program is run, and everything here needs `CAP_NET_ADMIN`.

pub mod conntrack;
mod legacy;
mod nftables;
mod observers;
mod ruleset;
pub mod table;
mod xtables;

use std::{
    fs,
    hash::{DefaultHasher, Hasher},
    io,
};

pub use observers::Shortcut;
use proxy_common::base::net::Family;
pub use ruleset::{Chain, Effect, Hook, Packet, Ruleset, Tool};

/// Whether anyone else has a chain on a hook.
pub fn is_in_use() -> io::Result<bool> {
    Ok(has_legacy_tables()? || nftables::chains()?.iter().any(|chain| chain.base.is_some()))
}

/// Cheap enough to ask often, which it takes: legacy iptables announces no change.
pub fn has_legacy_tables() -> io::Result<bool> {
    Ok(!(legacy::tables(Family::V4)?.is_empty() && legacy::tables(Family::V6)?.is_empty()))
}

/// A number that changes with the rules of legacy iptables, and is cheap enough to poll. In a table
/// of thousands of rules it misses an edit that keeps every size, such as a new policy.
pub fn legacy_fingerprint() -> io::Result<u64> {
    let mut hasher = DefaultHasher::new();
    Family::ALL.into_iter().try_for_each(|family| legacy::hash(family, &mut hasher))?;
    Ok(hasher.finish())
}

/// Whether `br_netfilter` shows IP chains the frames that a bridge switches.
pub fn filters_bridges(family: Family) -> bool {
    let tool = if family == Family::V4 { "iptables" } else { "ip6tables" };
    sysctl(&format!("bridge/bridge-nf-call-{tool}")) == Some(1)
}

fn sysctl(name: &str) -> Option<u32> {
    fs::read_to_string(format!("/proc/sys/net/{name}")).ok()?.trim().parse().ok()
}
