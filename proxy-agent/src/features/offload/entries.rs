//! Makes the changes to single conntrack entries that the programs ask for.

use std::{collections::HashSet, os::fd::AsFd, thread, time::Duration};

use anyhow::Result;
use bytemuck::{bytes_of, checked::try_pod_read_unaligned};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use proxy_common::features::{
    conntrack::TcpFlags,
    offload::{Change, EntryChange},
};

use crate::{
    bpf::{map, pins::Pins},
    host::conntrack,
};

/// The delay before an entry is closed. A client that reconnects right after a reset has its new
/// entry by then. That entry is not liberal yet, which tells it from the old one.
const REDIAL: Duration = Duration::from_millis(20);

pub fn start(pins: &Pins) -> Result<()> {
    let mut ring = pins.ring(&map::ENTRY_CHANGES)?;
    thread::Builder::new().name("entries".into()).spawn(move || {
        loop {
            // An interruption only finds the ring empty.
            let _ = poll(&mut [PollFd::new(ring.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
            let mut requests = Vec::new();
            while let Some(bytes) = ring.next() {
                requests.extend(try_pod_read_unaligned::<EntryChange>(&bytes).ok());
            }
            // Requests repeat, since each packet asks until the change is made. The two directions
            // alternate, so copies are not adjacent.
            let mut seen = HashSet::new();
            requests.retain(|it| seen.insert(bytes_of(it).to_vec()));
            let (closes, others): (Vec<_>, Vec<_>) =
                requests.into_iter().partition(|it| it.change == Change::Close);
            if !closes.is_empty() {
                thread::sleep(REDIAL);
            }
            // Closing comes first, or a late request for the old entry would make the new one
            // liberal too.
            closes.iter().chain(&others).for_each(apply);
        }
    })?;
    Ok(())
}

/// After a failure the flow stays with the stack, or its entry expires within seconds.
fn apply(EntryChange { tuple, change, .. }: &EntryChange) {
    let outcome = match change {
        Change::BeLiberal => conntrack::make_liberal(tuple, &[]),
        Change::ForgetAcks => conntrack::make_liberal(tuple, &[TcpFlags::MAXACK_SET]),
        Change::Close => conntrack::close(tuple),
    };
    if let Err(error) = outcome {
        tracing::debug!("cannot change a conntrack entry for the offload: {error}");
    }
}
