//! How each backend has answered this node, and which are ejected.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
};

use anyhow::Result;
use proxy_common::{
    features::handshake::{Ejection, Tally},
    service::EndpointKey,
};

use super::Reader;
use crate::bpf::{clock::kernel_time, map};

#[derive(Clone, Copy, Debug, Default)]
pub struct BackendHealth {
    pub tally: Tally,
    pub is_failing: bool,
    pub ejection: Option<Ejection>,
}

impl BackendHealth {
    pub fn is_bad(&self) -> bool {
        self.is_failing || self.ejection.is_some()
    }
}

impl Reader {
    pub(crate) fn counts_handshakes(&self) -> Result<bool> {
        Ok(self.pins.map(&map::COUNTING)?.read()?.is_on)
    }

    pub(crate) fn ejections(&self) -> Result<HashMap<EndpointKey, Ejection>> {
        let mut ejections = HashMap::new();
        self.pins.map(&map::EJECTIONS)?.scan(|key, it| _ = ejections.insert(key, it))?;
        Ok(ejections)
    }

    /// The health of the backends that have had a handshake or are ejected.
    pub(crate) fn backend_health(&self) -> Result<HashMap<EndpointKey, BackendHealth>> {
        let (mut backend_health, now) = (HashMap::new(), kernel_time()?);
        let mut tallies = Vec::new();
        self.pins.map(&map::TALLIES)?.scan(|key, tally| tallies.push((key, tally)))?;
        // Silence is no failure in a UDP Service of which no backend answers.
        let answering = tallies.iter().filter(|(_, tally)| tally.usually_answers());
        let answering = HashSet::<_>::from_iter(answering.map(|(key, _)| key.service));
        for (key, tally) in tallies {
            let is_failing =
                tally.is_failing(now) && (!tally.is_udp || answering.contains(&key.service));
            backend_health.insert(key, BackendHealth { tally, is_failing, ejection: None });
        }
        for (key, ejection) in self.ejections()? {
            backend_health.entry(key).or_default().ejection = Some(ejection);
        }
        Ok(backend_health)
    }

    /// The failing and the ejected backends, those with the most failures in a row first.
    pub(crate) fn bad_among(
        &self,
        all: &HashMap<EndpointKey, BackendHealth>,
    ) -> Result<Vec<(EndpointKey, BackendHealth)>> {
        let (endpoints, mut bad) = (self.pins.map(&map::ENDPOINTS)?, Vec::new());
        for (&key, &health) in all {
            if health.is_bad() && endpoints.get(&key)?.is_some() {
                bad.push((key, health));
            }
        }
        bad.sort_unstable_by_key(|(key, health)| (Reverse(health.tally.streak), *key));
        Ok(bad)
    }
}
