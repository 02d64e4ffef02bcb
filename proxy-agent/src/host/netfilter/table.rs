//! Our one table. It never changes, and no rule in it has a verdict.
//!
//! ```text
//! table inet kube-ebpf-proxy {
//!     chain keep-nat { type nat hook prerouting priority dstnat; ct state new }
//!     chain one-way { type filter hook ingress device lo priority raw; ether saddr 02:6b:65:70:00:00 notrack }
//! }
//! ```
//!
//! The first chain keeps the kernel applying conntrack's translations, which it does only while a
//! NAT chain exists and some rule uses conntrack. The second is for [`UNTRACKED_MAC`]. It is on
//! the loopback device alone, because a chain in prerouting would slow every packet.

use std::io;

use libc::{NFPROTO_INET, NLM_F_APPEND, NLM_F_CREATE};
use proxy_common::node::nat::UNTRACKED_MAC;

use super::nftables::*;
use crate::host::netlink::{self, Attributes, attribute, nested, number, text};

pub const NAME: &str = "kube-ebpf-proxy";

const REGISTER: u32 = libc::NFT_REG_1 as u32;

struct Chain {
    name: &'static str,
    kind: &'static str,
    /// The attributes of its hook.
    hook: Vec<Vec<u8>>,
    /// The expressions of its one rule.
    rule: Vec<Vec<u8>>,
}

fn chains() -> [Chain; 2] {
    const NEW: u32 = 1 << 3;
    let value = |kind, bytes: &[u8]| nested(kind, &[attribute(VALUE, bytes)]);
    let load = |name, key: i32| expression(name, &[number(1, REGISTER), number(2, key as u32)]);
    let compare = |operator: i32, bytes: &[u8]| {
        expression("cmp", &[number(1, REGISTER), number(2, operator as u32), value(3, bytes)])
    };
    let (registers, zero) = ([number(1, REGISTER), number(2, REGISTER)].concat(), [0; 4]);
    let only_new = [registers, number(3, 4), value(4, &NEW.to_ne_bytes()), value(5, &zero)];
    let hook = |hook: i32, priority: i32| {
        vec![number(HOOK_NUMBER, hook as u32), number(2, priority as u32)]
    };
    let link_header = number(2, libc::NFT_PAYLOAD_LL_HEADER as u32);
    let source_mac = [number(1, REGISTER), link_header, number(3, 6), number(4, 6)];
    [
        Chain {
            name: "keep-nat",
            kind: "nat",
            hook: hook(libc::NF_INET_PRE_ROUTING, libc::NF_IP_PRI_NAT_DST),
            rule: vec![
                load("ct", libc::NFT_CT_STATE),
                expression("bitwise", &only_new),
                compare(libc::NFT_CMP_NEQ, &zero),
            ],
        },
        Chain {
            name: "one-way",
            kind: "filter",
            hook: [hook(INET_INGRESS, libc::NF_IP_PRI_RAW), vec![text(3, "lo")]].concat(),
            rule: vec![
                expression("payload", &source_mac),
                compare(libc::NFT_CMP_EQ, &UNTRACKED_MAC),
                expression("notrack", &[]),
            ],
        },
    ]
}

fn expression(name: &str, data: &[Vec<u8>]) -> Vec<u8> {
    nested(1, &[text(EXPRESSION_NAME, name), nested(EXPRESSION_DATA, data)])
}

/// Whether it is there at all, and if so whether it is dormant.
fn flags() -> io::Result<Option<u32>> {
    const FLAGS: u16 = 2;
    let tables = dump(libc::NFT_MSG_GETTABLE, NFPROTO_INET, &[])?;
    let mut tables = tables.iter().map(|body| attributes(body));
    Ok(tables
        .find(|it| it.text(TABLE).is_some_and(|it| it == NAME))
        .and_then(|it| it.number(FLAGS)))
}

pub fn exists() -> io::Result<bool> {
    Ok(flags()?.is_some())
}

/// Adds the table, or replaces a damaged one in one step. Returns whether it had to.
pub fn ensure() -> io::Result<bool> {
    let is_whole = flags()? == Some(0) && has_its_rules()? && chains().iter().all(accepts);
    if !is_whole {
        transact(&[removal(), creation()].concat(), true)?;
    }
    Ok(!is_whole)
}

fn has_its_rules() -> io::Result<bool> {
    let names = |expressions: &[u8]| {
        Vec::from_iter(
            Attributes(expressions).all().map(|(_, it)| Attributes(it).text(EXPRESSION_NAME)),
        )
    };
    let rules = dump(libc::NFT_MSG_GETRULE, NFPROTO_INET, &[text(TABLE, NAME)])?;
    let found = rules.iter().map(|body| attributes(body));
    let found = found.map(|rule| (rule.text(RULE_CHAIN), names(rule.nested(RULE_EXPRESSIONS).0)));
    Ok(found.eq(chains().map(|chain| (Some(chain.name.into()), names(&chain.rule.concat())))))
}

fn accepts(chain: &Chain) -> bool {
    let query = body(NFPROTO_INET, &[text(TABLE, NAME), text(CHAIN_NAME, chain.name)]);
    let found = netlink::get(libc::NETLINK_NETFILTER, kind(libc::NFT_MSG_GETCHAIN), &query);
    found.is_ok_and(|body| attributes(&body).number(CHAIN_POLICY) == Some(libc::NF_ACCEPT as u32))
}

/// Has the kernel check the table, and load the modules that it needs. No rule changes.
pub fn try_out() -> io::Result<()> {
    transact(&[removal(), creation()].concat(), false)
}

pub fn remove() -> io::Result<()> {
    transact(&removal(), true)
}

fn message(message: i32, flags: i32, attributes: &[Vec<u8>]) -> Vec<u8> {
    let attributes = [text(TABLE, NAME), attributes.concat()];
    netlink::message(kind(message), flags, &body(NFPROTO_INET, &attributes))
}

/// Only a table that exists can be deleted.
fn removal() -> Vec<u8> {
    [message(libc::NFT_MSG_NEWTABLE, NLM_F_CREATE, &[]), message(libc::NFT_MSG_DELTABLE, 0, &[])]
        .concat()
}

fn creation() -> Vec<u8> {
    let mut messages = message(libc::NFT_MSG_NEWTABLE, NLM_F_CREATE, &[]);
    for Chain { name, kind, hook, rule } in chains() {
        let chain = [text(CHAIN_NAME, name), nested(CHAIN_HOOK, &hook), text(CHAIN_TYPE, kind)];
        messages.extend(message(libc::NFT_MSG_NEWCHAIN, NLM_F_CREATE, &chain));
        let rule = [text(RULE_CHAIN, name), nested(RULE_EXPRESSIONS, &rule)];
        messages.extend(message(libc::NFT_MSG_NEWRULE, NLM_F_CREATE | NLM_F_APPEND, &rule));
    }
    messages
}

/// The kernel undoes a batch that has no end.
fn transact(messages: &[u8], commits: bool) -> io::Result<()> {
    let [high, low] = (libc::NFNL_SUBSYS_NFTABLES as u16).to_be_bytes();
    let mark = |kind: i32| netlink::message(kind as u16, 0, &[0, 0, high, low]);
    let end = if commits { mark(libc::NFNL_MSG_BATCH_END) } else { Vec::new() };
    netlink::batch(
        libc::NETLINK_NETFILTER,
        &[&mark(libc::NFNL_MSG_BATCH_BEGIN), messages, &end].concat(),
    )
}
