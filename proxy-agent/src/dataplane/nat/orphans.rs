//! Ends the UDP flows that conntrack holds for frontends that have gone.
//!
//! The programs check a flow's backend whenever a datagram comes for its frontend. Once that has
//! gone too, they no longer know the flow from anyone else's.

use std::{collections::HashSet, io, ops::ControlFlow, sync::mpsc, thread};

use proxy_common::{
    base::net::{Addr, Peer, Protocol},
    service::FrontendKey,
};

use crate::host::{Inventory, netfilter::conntrack};

/// A large table takes a while to read, so the work has a thread of its own.
pub struct Orphans(mpsc::Sender<Vec<FrontendKey>>);

impl Orphans {
    pub fn start() -> io::Result<Self> {
        let (sender, batches) = mpsc::channel::<Vec<_>>();
        thread::Builder::new().name("orphans".into()).spawn(move || {
            while let Ok(first) = batches.recv() {
                let gone = first.into_iter().chain(batches.try_iter().flatten()).collect();
                if let Err(error) = end_flows(&gone) {
                    tracing::warn!("cannot end conntrack's UDP flows to deleted Services: {error}");
                }
            }
        })?;
        Ok(Self(sender))
    }

    pub fn end(&self, mut frontends: Vec<FrontendKey>) {
        frontends.retain(|frontend| frontend.protocol == Protocol::Udp);
        if !frontends.is_empty() {
            // The thread ends only with this value.
            let _ = self.0.send(frontends);
        }
    }
}

fn end_flows(gone: &HashSet<FrontendKey>) -> io::Result<()> {
    let mut suspects = Vec::new();
    conntrack::scan(|entry| {
        let Peer { addr, port, .. } = entry.frontend.into();
        let [exact, node_port] = [addr, Addr::unspecified(addr.family())]
            .map(|addr| gone.contains(&FrontendKey::new(addr, port, entry.protocol)));
        suspects.extend((exact || node_port).then_some((entry, exact)));
        ControlFlow::Continue(())
    })?;
    if suspects.iter().any(|(_, exact)| !exact) {
        let node = Inventory::read()?;
        suspects.retain(|(entry, exact)| *exact || node.is_local(entry.frontend.ip()));
    }
    suspects.iter().try_for_each(|(entry, _)| entry.delete())
}
