//! The netlink protocol of nf_tables.

use std::{
    io,
    sync::{Mutex, PoisonError},
};

use proxy_common::{base::net::Family, node::shortcuts::GenCursor};

use super::netlink::{self, Attributes, Batcher, Ignored, Subscription};

/// The family, a version and a generation.
type Header = [u8; 4];

// The attributes of the kernel's `nf_tables.h`, without their prefixes.
pub const TABLE: u16 = 1;
pub const TABLE_FLAGS: u16 = 2;
pub const SET_NAME: u16 = 2;
pub const SET_FLAGS: u16 = 3;
pub const ELEMENT_LIST: u16 = 3;
pub const ELEMENT_KEY: u16 = 1;
pub const ELEMENT_DATA: u16 = 2;
pub const ELEMENT_KEY_END: u16 = 10;
pub const CHAIN_NAME: u16 = 3;
pub const CHAIN_HOOK: u16 = 4;
pub const CHAIN_POLICY: u16 = 5;
pub const CHAIN_TYPE: u16 = 7;
pub const HOOK_NUMBER: u16 = 1;
pub const HOOK_PRIORITY: u16 = 2;
pub const RULE_CHAIN: u16 = 2;
pub const RULE_HANDLE: u16 = 3;
pub const RULE_EXPRESSIONS: u16 = 4;
pub const EXPRESSION_NAME: u16 = 1;
pub const EXPRESSION_DATA: u16 = 2;
pub const VALUE: u16 = 1;

pub const INET_INGRESS: i32 = 5;

pub fn kind(message: i32) -> u16 {
    (libc::NFNL_SUBSYS_NFTABLES << 8 | message) as u16
}

pub fn body(family: i32, attributes: &[Vec<u8>]) -> Vec<u8> {
    [vec![family as u8, 0, 0, 0], attributes.concat()].concat()
}

/// The dump is empty if the object has been deleted meanwhile, or if the kernel lacks nf_tables.
pub fn dump(message: i32, family: i32, filter: &[Vec<u8>]) -> io::Result<Vec<Vec<u8>>> {
    match netlink::dump(libc::NETLINK_NETFILTER, kind(message), &body(family, filter)) {
        Err(error)
            if netlink::is_unsupported(&error) || error.kind() == io::ErrorKind::NotFound =>
        {
            Ok(Vec::new())
        }
        bodies => bodies,
    }
}

pub fn attributes(body: &[u8]) -> Attributes<'_> {
    Attributes(body.get(size_of::<Header>()..).unwrap_or_default())
}

pub fn number_of(family: Family) -> i32 {
    if family == Family::V4 { libc::NFPROTO_IPV4 } else { libc::NFPROTO_IPV6 }
}

/// The agent's own table, in the family `inet`.
pub const OUR_TABLE: &str = "kube-ebpf-proxy";

/// The process changes the table from one socket, so that it can filter out the notices of its own
/// changes.
static SENDER: Mutex<Option<Batcher>> = Mutex::new(None);

pub fn with_sender<T>(work: impl FnOnce(&mut Batcher) -> io::Result<T>) -> io::Result<T> {
    let mut sender = SENDER.lock().unwrap_or_else(PoisonError::into_inner);
    let open = sender.take().map_or_else(|| Batcher::open(libc::NETLINK_NETFILTER), Ok)?;
    work(sender.insert(open))
}

/// Subscribes to everyone else's changes of nftables.
pub fn notices() -> io::Result<Subscription> {
    subscribe(None)
}

/// As [`notices`], with the end of each of our own transactions too.
pub fn notices_and_generations() -> io::Result<Subscription> {
    subscribe(Some(kind(libc::NFT_MSG_NEWGEN)))
}

fn subscribe(except: Option<u16>) -> io::Result<Subscription> {
    const GROUP: u32 = 1 << (libc::NFNLGRP_NFTABLES - 1);
    let sender = with_sender(|it| it.port_id())?;
    Subscription::open(libc::NETLINK_NETFILTER, GROUP, Some(Ignored { sender, except }))
}

/// A kernel without nf_tables has had no transaction.
pub fn cursor() -> io::Result<GenCursor> {
    let request = body(libc::NFPROTO_UNSPEC, &[]);
    match netlink::get(libc::NETLINK_NETFILTER, kind(libc::NFT_MSG_GETGEN), &request) {
        Err(error) if netlink::is_unsupported(&error) => Ok(GenCursor::default()),
        answer => {
            cursor_in(kind(libc::NFT_MSG_NEWGEN), &answer?).ok_or(io::ErrorKind::InvalidData.into())
        }
    }
}

/// The cursor after the transaction that a notice ends.
pub fn cursor_in(message: u16, body: &[u8]) -> Option<GenCursor> {
    const GENERATION_ID: u16 = 1;
    (message == kind(libc::NFT_MSG_NEWGEN)).then_some(())?;
    attributes(body).number(GENERATION_ID).map(GenCursor::of_nftables_generation)
}
