//! Empties our table for a rewrite, but for its interval sets.
//!
//! The kernel shows a new interval set's elements only at the end of a commit, when the new rules
//! have been in force for a while. Meanwhile those would refuse the node's flows to NodePorts.

use std::{collections::HashSet, io};

use libc::NFPROTO_INET;

use super::{Changes, message, removal, sets::Set};
use crate::host::{
    netlink::{Attributes, nested, text},
    nftables::*,
};

/// The messages that delete everything but the interval sets, and their elements among `wanted`.
pub fn clearing(wanted: &Changes) -> io::Result<Vec<u8>> {
    let is_awake = |table: &Vec<u8>| attributes(table).number(TABLE_FLAGS) == Some(0);
    if !ours(libc::NFT_MSG_GETTABLE)?.iter().any(is_awake) {
        return Ok(removal());
    }
    let mut messages = message(libc::NFT_MSG_DELRULE, 0, &[]);
    for body in ours(libc::NFT_MSG_GETSET)? {
        let name = attributes(&body).text(SET_NAME).unwrap_or_default();
        let flags = attributes(&body).number(SET_FLAGS).unwrap_or_default();
        if let Some(set) = Set::all().find(|it| it.has_intervals() && it.name() == name) {
            unwanted(set, wanted)?.append_to(&mut messages);
        } else if flags & libc::NFT_SET_ANONYMOUS as u32 == 0 {
            messages.extend(message(libc::NFT_MSG_DELSET, 0, &[text(SET_NAME, &name)]));
        }
    }
    for body in ours(libc::NFT_MSG_GETCHAIN)? {
        let name = attributes(&body).text(CHAIN_NAME).unwrap_or_default();
        messages.extend(message(libc::NFT_MSG_DELCHAIN, 0, &[text(CHAIN_NAME, &name)]));
    }
    Ok(messages)
}

/// The deletions of a set's elements that are not among `wanted`.
fn unwanted(set: Set, wanted: &Changes) -> io::Result<Changes> {
    let lists = wanted.lists.get(&(true, set)).into_iter().flatten();
    let wanted = HashSet::<_>::from_iter(lists.flat_map(|list| intervals(Attributes(list))));
    let filter = [text(TABLE, OUR_TABLE), text(SET_NAME, &set.name())];
    let mut deletions = Changes::default();
    for body in dump(libc::NFT_MSG_GETSETELEM, NFPROTO_INET, &filter)? {
        for interval in intervals(attributes(&body).nested(ELEMENT_LIST)) {
            if !wanted.contains(&interval) {
                deletions.push((false, set), &interval);
            }
        }
    }
    Ok(deletions)
}

/// Each element of a list, with nothing but its bounds.
fn intervals(list: Attributes<'_>) -> impl Iterator<Item = Vec<u8>> {
    list.all().map(|(_, element)| {
        nested(
            1,
            &[ELEMENT_KEY, ELEMENT_KEY_END]
                .map(|it| nested(it, &[Attributes(element).nested(it).0.into()])),
        )
    })
}

/// The objects of a kind that belong to our table.
pub fn ours(message: i32) -> io::Result<Vec<Vec<u8>>> {
    let mut bodies = dump(message, NFPROTO_INET, &[])?;
    bodies.retain(|body| attributes(body).text(TABLE).is_some_and(|it| it == OUR_TABLE));
    Ok(bodies)
}
