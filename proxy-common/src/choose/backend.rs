//! From a frontend to a backend.

use super::{Balancer, Tables, Target};
use crate::{
    base::{
        drop::DropReason,
        net::{Addr, Peer, Seconds},
    },
    node::Settings,
    service::{
        AffinityKey, Algorithm, BackendSet, Client, EndpointKey, MAGLEV_CHUNK, SlotKey,
        SourceRange, TrafficPolicy, Treatment, flow_hash, maglev,
    },
};

/// A client, and the backend that it was given.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Choice {
    pub client: Peer,
    pub backend: Peer,
}

impl Target {
    pub fn treatment(&self, client: Client, settings: &Settings) -> Treatment {
        let detects_pods = settings.pod_test(self.key.addr.family()).exists();
        self.frontend.treatment(client, detects_pods, settings.masquerade_all)
    }

    /// Whether a client may connect, and has a backend to connect to.
    pub fn admit(
        &self,
        tables: impl Tables,
        client: &Addr,
        policy: TrafficPolicy,
    ) -> Result<(), DropReason> {
        self.frontend.admit(|| self.is_in_source_ranges(tables, client))?;
        match self.frontend.backends(policy).count {
            0 => Err(DropReason::NoLocalEndpoints),
            _ => Ok(()),
        }
    }

    #[inline(never)]
    fn is_in_source_ranges(&self, tables: impl Tables, client: &Addr) -> bool {
        tables.is_in_source_ranges(&SourceRange::new(self.frontend.source_ranges, *client))
    }

    /// Gives the client its last backend, if affinity holds and that is in the set that applies.
    #[inline(never)]
    pub fn recall(
        &self,
        tables: impl Tables,
        choice: &mut Choice,
        policy: TrafficPolicy,
        now: Seconds,
    ) -> bool {
        let service = self.frontend.service;
        let last = tables.affinity(&AffinityKey { service, client: choice.client.addr });
        let Some(last) = last.filter(|last| self.frontend.remembers(last, now)) else {
            return false;
        };
        choice.backend = last.backend;
        let state = tables.endpoint(&EndpointKey { service, backend: choice.backend });
        state.is_some_and(|state| state.is_in(policy))
    }

    /// Chooses a backend for `choice.client`.
    pub fn choose(
        &mut self,
        tables: impl Balancer,
        choice: &mut Choice,
        client: Client,
        settings: &Settings,
    ) -> Result<(), DropReason> {
        const ATTEMPTS: u32 = 3;
        // The agent deletes a set right after it switches the frontend away from it. So a choice
        // is good if the frontend still names the same sets afterwards.
        for _ in 0..ATTEMPTS {
            let result = self.attempt(tables, choice, self.treatment(client, settings).policy);
            if self.refresh(tables) {
                return result;
            }
        }
        Err(DropReason::Changing)
    }

    /// Takes back a choice that the packet path will make again, so that no backend is skipped.
    pub fn unchoose(&self, tables: impl Balancer) {
        if self.frontend.algorithm == Algorithm::RoundRobin {
            tables.return_turn(self.frontend.service);
        }
    }

    #[inline(never)]
    fn attempt(
        &self,
        tables: impl Balancer,
        choice: &mut Choice,
        policy: TrafficPolicy,
    ) -> Result<(), DropReason> {
        self.admit(tables, &choice.client.addr, policy)?;
        let is_sticky = self.frontend.has_affinity();
        if !(is_sticky && self.recall(tables, choice, policy, tables.now())) {
            self.pick(tables, choice, self.frontend.backends(policy))?;
        }
        if is_sticky {
            self.remember(tables, choice);
        }
        Ok(())
    }

    #[inline(never)]
    fn remember(&self, tables: impl Balancer, choice: &Choice) {
        let key = AffinityKey { service: self.frontend.service, client: choice.client.addr };
        tables.set_affinity(&key, &choice.backend);
    }

    #[inline(never)]
    fn pick(
        &self,
        tables: impl Balancer,
        choice: &mut Choice,
        backends: &BackendSet,
    ) -> Result<(), DropReason> {
        let (count, algorithm) = (backends.count.max(1), self.frontend.algorithm);
        let slot = if backends.maglev_size != 0 {
            let index = flow_hash(&choice.client) % backends.maglev_size;
            let chunk = SlotKey::new(backends.set, index / MAGLEV_CHUNK as u32);
            tables.maglev(&chunk, |it| it.slots[index as usize % MAGLEV_CHUNK].into())
        } else if algorithm == Algorithm::Maglev && maglev::is_ranked(count) {
            tables.best_ranked(backends.set, flow_hash(&choice.client))
        } else if algorithm == Algorithm::RoundRobin {
            Some((tables.next_turn(self.frontend.service) % u64::from(count)) as u32)
        } else {
            Some(tables.random() % count)
        };
        let slot = slot.ok_or(DropReason::Changing)?;
        choice.backend = backend_at(tables, backends, slot).ok_or(DropReason::Changing)?;
        Ok(())
    }
}

/// The backend in one slot of a set.
pub fn backend_at(tables: impl Tables, backends: &BackendSet, slot: u32) -> Option<Peer> {
    tables.backend(&SlotKey::new(backends.set, slot)).or_else(|| {
        tables.backend(&tables.shards(&backends.set, |directory| directory.locate(slot))?)
    })
}
