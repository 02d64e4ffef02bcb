//! Our one table, `inet kube-ebpf-proxy`: constant rules that translate by the programs' tags.

mod chains;
mod clearing;
mod rule;
mod sets;

use std::{
    collections::BTreeMap,
    io,
    net::{Ipv4Addr, UdpSocket},
};

pub use chains::Masquerading;
use clearing::{clearing, ours};
use libc::{NFPROTO_INET, NLM_F_APPEND, NLM_F_CREATE};
use nix::sys::socket::{setsockopt, sockopt::Priority};
use proxy_common::base::net::Peer;
use sets::Set;
pub use sets::{Fact, Key, SPREAD_MASK};

use crate::host::{
    netlink::{self, Subscription, nested, number, text},
    nftables::*,
};

/// Changes of elements, for one transaction. Its deletions come before its additions.
#[derive(Default)]
pub struct Changes {
    /// The encoded elements, by whether they are added and by set. Each list fits into one message.
    lists: BTreeMap<(bool, Set), Vec<Vec<u8>>>,
    pub count: usize,
}

impl Changes {
    pub fn add(&mut self, key: &Key, backend: Option<Peer>) {
        self.push((true, key.set()), &key.encode(backend));
    }

    /// The transaction fails if the element is missing.
    pub fn delete(&mut self, key: &Key) {
        self.push((false, key.set()), &key.encode(None));
    }

    fn push(&mut self, place: (bool, Set), element: &[u8]) {
        const MOST_BYTES: usize = 1 << 15;
        let lists = self.lists.entry(place).or_default();
        match lists.last_mut().filter(|list| list.len() + element.len() <= MOST_BYTES) {
            Some(list) => list.extend(element),
            None => lists.push(element.into()),
        }
        self.count += 1;
    }

    fn append_to(self, messages: &mut Vec<u8>) {
        for ((is_added, set), lists) in self.lists {
            let (kind, flags) = match is_added {
                true => (libc::NFT_MSG_NEWSETELEM, NLM_F_CREATE),
                false => (libc::NFT_MSG_DELSETELEM, 0),
            };
            for list in lists {
                messages.extend(message(
                    kind,
                    flags,
                    &[text(SET_NAME, &set.name()), nested(ELEMENT_LIST, &[list])],
                ));
            }
        }
    }
}

/// The table, as the one agent of a node keeps it.
pub struct Table {
    notices: Subscription,
    /// The kernel's description of the table and its rules, as they were written.
    written: Option<Vec<Vec<u8>>>,
}

impl Table {
    pub fn open() -> io::Result<Self> {
        Ok(Self { notices: notices()?, written: None })
    }

    /// Replaces whatever is there in one step.
    pub fn write(&mut self, masquerading: Masquerading, mut elements: Changes) -> io::Result<()> {
        self.written = None;
        elements.add(&Key::Alive, None);
        self.notices.drain(|_, _| {});
        let (mut batch, clearing) = (marker(libc::NFNL_MSG_BATCH_BEGIN), clearing(&elements)?);
        let opening = batch.len()..batch.len() + clearing.len();
        batch.extend([clearing, creation(masquerading)].concat());
        elements.append_to(&mut batch);
        batch.extend(marker(libc::NFNL_MSG_BATCH_END));
        if let Err(error) = with_sender(|sender| sender.send(&batch)) {
            // Someone may have given one of the kept sets another type.
            tracing::debug!("the nftables table must be deleted for its rewrite: {error}");
            batch.splice(opening, removal());
            with_sender(|sender| sender.send(&batch))?;
        }
        self.written = Some(describe()?);
        Ok(())
    }

    pub fn change(&mut self, changes: Changes) -> io::Result<()> {
        transact(true, |messages| changes.append_to(messages))
    }

    /// Whether nobody else has touched the table since [`Self::write`].
    pub fn is_intact(&mut self) -> io::Result<bool> {
        let mut is_touched = false;
        self.notices.drain(|_, body| {
            is_touched |= attributes(body).text(TABLE).is_some_and(|it| it == OUR_TABLE)
        });
        // Notices can be lost, so the rules are compared too. The elements are too many for that.
        if is_touched || self.written != Some(describe()?) {
            self.written = None;
        }
        Ok(self.written.is_some())
    }
}

/// The backend of an element, if there is one.
pub fn backend_of(key: &Key) -> Option<Peer> {
    let query = [
        text(TABLE, OUR_TABLE),
        text(SET_NAME, &key.set().name()),
        nested(ELEMENT_LIST, &[key.encode(None)]),
    ];
    let found = netlink::get(
        libc::NETLINK_NETFILTER,
        kind(libc::NFT_MSG_GETSETELEM),
        &body(NFPROTO_INET, &query),
    );
    sets::decode_backend(
        attributes(&found.ok()?)
            .nested(ELEMENT_LIST)
            .nested(1)
            .nested(ELEMENT_DATA)
            .bytes(VALUE)?,
    )
}

/// Tells the rules that an agent runs, for the next few seconds, by a datagram that they drop.
///
/// A transaction would do too, but wakes everyone who watches nftables.
pub fn renew_alive() {
    const DISCARD: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 9);
    if let Ok(socket) = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))
        && setsockopt(&socket, Priority, &(chains::HEARTBEAT as i32)).is_ok()
    {
        let _ = socket.send_to(&[], DISCARD);
    }
}

fn describe() -> io::Result<Vec<Vec<u8>>> {
    let mut bodies = ours(libc::NFT_MSG_GETTABLE)?;
    if !bodies.is_empty() {
        bodies.extend(dump(libc::NFT_MSG_GETRULE, NFPROTO_INET, &[text(TABLE, OUR_TABLE)])?);
    }
    // The header is left out, because it has the generation of the whole rule set.
    Ok(bodies.iter().map(|body| attributes(body).0.to_vec()).collect())
}

pub fn exists() -> io::Result<bool> {
    Ok(!describe()?.is_empty())
}

/// Has the kernel check the table, and load the modules that it needs. No rule changes.
pub fn try_out() -> io::Result<()> {
    transact_once(false, [removal(), creation(Masquerading::default())].concat())
}

/// Leaves only what keeps conntrack translating the flows that it has.
pub fn retire() -> io::Result<()> {
    transact_once(true, [removal(), definition(&[], &[chains::keep_nat()])].concat())
}

pub fn remove() -> io::Result<()> {
    transact_once(true, removal())
}

fn message(message: i32, flags: i32, attributes: &[Vec<u8>]) -> Vec<u8> {
    let attributes = [text(TABLE, OUR_TABLE), attributes.concat()];
    netlink::message(kind(message), flags, &body(NFPROTO_INET, &attributes))
}

/// Creates the table and then deletes it, because deleting a missing table fails.
fn removal() -> Vec<u8> {
    [message(libc::NFT_MSG_NEWTABLE, NLM_F_CREATE, &[]), message(libc::NFT_MSG_DELTABLE, 0, &[])]
        .concat()
}

fn creation(masquerading: Masquerading) -> Vec<u8> {
    let mut sets = Vec::from_iter(Set::all());
    // In the order that a rewrite leaves, so that every listing is the same.
    sets.sort_by_key(|set| !set.has_intervals());
    definition(&sets, &chains::chains(masquerading))
}

fn definition(sets: &[Set], chains: &[chains::Chain]) -> Vec<u8> {
    let mut messages = message(libc::NFT_MSG_NEWTABLE, NLM_F_CREATE, &[]);
    for (id, set) in (1..).zip(sets) {
        messages.extend(message(libc::NFT_MSG_NEWSET, NLM_F_CREATE, &set.definition(id)));
    }
    for chain in chains {
        let mut attributes = vec![text(CHAIN_NAME, &chain.name)];
        if let Some(chains::Base { kind, hook, priority }) = chain.base {
            let device = if hook == INET_INGRESS { text(3, "lo") } else { Vec::new() };
            let hook =
                [number(HOOK_NUMBER, hook as u32), number(HOOK_PRIORITY, priority as u32), device];
            attributes.extend([nested(CHAIN_HOOK, &hook), text(CHAIN_TYPE, kind)]);
        }
        messages.extend(message(libc::NFT_MSG_NEWCHAIN, NLM_F_CREATE, &attributes));
    }
    for (chain, rule) in chains.iter().flat_map(|it| it.rules.iter().map(move |rule| (it, rule))) {
        let rule = [text(RULE_CHAIN, &chain.name), nested(RULE_EXPRESSIONS, &rule.expressions)];
        messages.extend(message(libc::NFT_MSG_NEWRULE, NLM_F_CREATE | NLM_F_APPEND, &rule));
    }
    messages
}

fn transact_once(commits: bool, messages: Vec<u8>) -> io::Result<()> {
    transact(commits, |all| all.extend(messages))
}

/// Without `commits` the batch has no end marker, and the kernel checks it and then undoes it.
fn transact(commits: bool, fill: impl FnOnce(&mut Vec<u8>)) -> io::Result<()> {
    let mut messages = marker(libc::NFNL_MSG_BATCH_BEGIN);
    fill(&mut messages);
    if commits {
        messages.extend(marker(libc::NFNL_MSG_BATCH_END));
    }
    with_sender(|sender| sender.send(&messages))
}

/// The message at either end of a batch.
fn marker(kind: i32) -> Vec<u8> {
    let [high, low] = (libc::NFNL_SUBSYS_NFTABLES as u16).to_be_bytes();
    netlink::message(kind as u16, 0, &[0, 0, high, low])
}
