//! The health maps: the programs' handshake counts and alarms, and the agent's ejections.

use std::{collections::BTreeSet, io, net::SocketAddr};

use anyhow::Result;
use aya::maps::{MapData, RingBuf};
use bytemuck::checked::try_pod_read_unaligned;
use proxy_common::{
    base::net::Seconds,
    features::handshake::{Cause, Ejection, Tally},
    service::{EndpointKey, Label, ServiceId},
};
use tokio::io::unix::AsyncFd;
use tracing::warn;

use crate::{
    bpf::{
        clock::kernel_time,
        map::{self, Map},
        pins::Pins,
        sys,
    },
    model::ObjectName,
};

pub struct HealthMaps {
    pins: Pins,
    tallies: Map<EndpointKey, Tally>,
    ejections: Map<EndpointKey, Ejection>,
}

/// Names the backends that have failed a handshake, each at most once a second.
pub struct Alarms(AsyncFd<RingBuf<MapData>>);

impl HealthMaps {
    pub fn open(pins: &Pins) -> Result<Self> {
        let (tallies, ejections) = (pins.map(&map::TALLIES)?, pins.map(&map::EJECTIONS)?);
        Ok(Self { pins: pins.clone(), tallies, ejections })
    }

    pub fn alarms(&self) -> Result<Alarms> {
        Ok(Alarms(sys::watch(self.pins.ring(&map::ALARMS)?)?))
    }

    pub fn tally(&self, key: &EndpointKey) -> io::Result<Tally> {
        Ok(self.tallies.get(key)?.unwrap_or_default())
    }

    pub fn name_of(&self, service: ServiceId) -> Result<Option<ObjectName>> {
        let text = |label: Label| String::from_utf8_lossy(label.as_bytes()).into();
        let label = self.pins.map(&map::SERVICES)?.get(&service)?;
        Ok(label.map(|it| ObjectName { namespace: text(it.namespace), name: text(it.name) }))
    }

    /// Ends a streak of failures, once the backend has answered the agent itself.
    pub fn reset_streak(&self, key: &EndpointKey) -> io::Result<()> {
        let Some(mut tally) = self.tallies.get(key)? else { return Ok(()) };
        tally.end_streak();
        self.tallies.put(key, &tally)
    }

    /// The time, by the clock that the maps use.
    pub fn now(&self) -> Seconds {
        kernel_time().unwrap_or_default()
    }

    /// The ejections with a `wanted` cause, each with its Service's name.
    pub fn ejections(
        &self,
        wanted: impl Fn(Cause) -> bool,
    ) -> Result<Vec<(ObjectName, EndpointKey, Ejection)>> {
        let (mut all, mut named) = (Vec::new(), Vec::new());
        self.ejections.scan(|key, ejection| all.push((key, ejection)))?;
        for (key, ejection) in all.into_iter().filter(|(_, it)| wanted(it.cause)) {
            named.extend(self.name_of(key.service)?.map(|name| (name, key, ejection)));
        }
        Ok(named)
    }

    /// A failure only warns, because the plan and not this record keeps the backend out.
    pub fn record(&self, key: &EndpointKey, ejection: &Ejection) {
        if let Err(error) = self.ejections.put(key, ejection) {
            let backend = SocketAddr::from(key.backend);
            warn!(
                "commands will not show that {backend} is out, and a restart forgets it: {error}"
            );
        }
    }

    pub fn erase(&self, key: &EndpointKey) {
        if let Err(error) = self.ejections.delete(key) {
            warn!(
                "commands will still show that {} is out: {error}",
                SocketAddr::from(key.backend)
            );
        }
    }

    /// Forgets the backends that have left their Service.
    pub(super) fn prune(&self) -> Result<()> {
        let (endpoints, mut keys) = (self.pins.map(&map::ENDPOINTS)?, Vec::new());
        self.tallies.scan(|key, _| keys.push(key))?;
        self.ejections.scan(|key, _| keys.push(key))?;
        for key in keys {
            if endpoints.get(&key)?.is_none() {
                self.tallies.delete(&key)?;
                self.ejections.delete(&key)?;
            }
        }
        Ok(())
    }
}

impl Alarms {
    /// Nothing is lost if the future is dropped.
    pub async fn next(&mut self) -> io::Result<BTreeSet<EndpointKey>> {
        loop {
            let (mut ready, mut keys) = (self.0.readable_mut().await?, BTreeSet::new());
            while let Some(bytes) = ready.get_inner_mut().next() {
                keys.extend(try_pod_read_unaligned::<EndpointKey>(&bytes).ok());
            }
            ready.clear_ready();
            if !keys.is_empty() {
                return Ok(keys);
            }
        }
    }
}
