//! The flows that are offloaded at this moment.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use nix::time::{ClockId, clock_gettime};
use proxy_common::{
    base::net::{Peer, Protocol},
    features::offload::{Lease, Moment, OffloadSettings},
    service::ServiceId,
};

use super::Reader;
use crate::bpf::map;

/// A flow with a lease in at least one direction.
#[derive(Clone, Copy, Debug)]
pub struct OffloadedFlow {
    pub service: ServiceId,
    pub protocol: Protocol,
    pub client: Peer,
    /// Where the client's packets go as they arrive: to the backend, if they are translated already.
    pub destination: Peer,
    pub backend: Peer,
    /// The client as the backend sees it.
    pub source: Peer,
}

impl OffloadedFlow {
    fn of(lease: &Lease) -> Self {
        let (comes, goes) = match lease.is_request {
            true => (lease.key, lease.to),
            false => (lease.to.answer(), lease.key.answer()),
        };
        Self {
            service: lease.service,
            protocol: comes.protocol,
            client: comes.source(),
            destination: comes.destination(),
            backend: goes.destination(),
            source: goes.source(),
        }
    }
}

impl Reader {
    pub(crate) fn offload(&self) -> Result<OffloadSettings> {
        Ok(self.pins.map(&map::SETTINGS)?.read()?.offload)
    }

    /// The offloaded flows, by protocol, client and destination.
    pub(crate) fn offloaded(&self) -> Result<BTreeMap<(Protocol, Peer, Peer), OffloadedFlow>> {
        let mut flows = BTreeMap::new();
        if !self.offload()?.is_on {
            return Ok(flows);
        }
        let time = Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC_COARSE)?);
        let began = Moment::from_nanoseconds(time.as_nanos() as u64);
        self.pins.map(&map::LEASES)?.scan(|_, lease| {
            // The scan takes time, in which leases are renewed.
            if lease.is_live(began) || lease.is_live(began.plus_lease_time()) {
                let flow = OffloadedFlow::of(&lease);
                flows.insert((flow.protocol, flow.client, flow.destination), flow);
            }
        })?;
        Ok(flows)
    }
}
