//! From a frontend to a backend.

use super::{Balancer, Tables, Target};
use crate::{
    base::{
        drop::DropReason,
        net::{Addr, Peer, Port, Seconds},
    },
    layout,
    node::NodeSettings,
    service::{
        AffinityKey, Algorithm, BackendSet, Client, EndpointKey, MAGLEV_CHUNK, OfferedAffinity,
        ServiceId, SlotKey, SourceRange, TrafficPolicy, Treatment, Turn, flow_hash, maglev,
    },
};

/// A client, and the backend that it was given.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Choice {
    pub client: Peer,
    pub backend: Peer,
    /// The turn of round-robin that gave the backend, if `has_turn`.
    pub turn: Turn,
    /// The random number that picks the backend where nothing else does.
    pub entropy: u32,
    pub commit_mode: CommitMode,
    pub has_turn: bool,
}

impl Choice {
    pub fn new(client: Peer, backend: Peer) -> Self {
        Self { client, backend, ..Self::default() }
    }
}

/// What a choice does to affinity and to round-robin.
#[repr(u8)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CommitMode {
    /// The choice updates them at once.
    #[default]
    Final,
    /// The choice updates them once its [`Claims`] are committed.
    Tentative,
    /// The choice updates neither. It is for a later packet of a flow, in case conntrack has lost
    /// the entry.
    None,
}

layout! {
    /// The updates to affinity and round-robin that a tentative choice has yet to make.
    pub struct Claims [24] {
        pub service: ServiceId,
        pub turn: Turn,
        pub has_turn: bool,
        pub has_affinity: bool,
        pub _pad: [u8; 6],
    }
}

impl Claims {
    #[inline(never)]
    pub fn commit(&self, tables: impl Balancer, client: &Addr, backend: &Peer) {
        if self.has_turn {
            tables.use_up_turn(self.service, self.turn);
        }
        if self.has_affinity {
            tables.set_affinity(&AffinityKey { service: self.service, client: *client }, backend);
        }
    }
}

impl Target {
    pub fn treatment(&self, client: Client, settings: &NodeSettings) -> Treatment {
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
        let last = tables.affinity(&self.affinity_key(choice));
        let last = last.filter(|last| self.frontend.remembers(last, now));
        last.is_some_and(|last| self.give(tables, choice, &last.backend, policy))
    }

    /// Gives the client the backend that another of its first packets is on its way to.
    #[inline(never)]
    fn follow_offer(
        &self,
        tables: impl Balancer,
        choice: &mut Choice,
        policy: TrafficPolicy,
    ) -> bool {
        let offer = tables.offered_affinity(&self.affinity_key(choice));
        let offer =
            offer.filter(|it| tables.now().since(it.last_used) <= OfferedAffinity::LIFETIME);
        offer.is_some_and(|offer| self.give(tables, choice, &offer.backend, policy))
    }

    fn affinity_key(&self, choice: &Choice) -> AffinityKey {
        AffinityKey { service: self.frontend.service, client: choice.client.addr }
    }

    /// Puts `backend` into the choice, and returns whether it is in the set that applies.
    fn give(
        &self,
        tables: impl Tables,
        choice: &mut Choice,
        backend: &Peer,
        policy: TrafficPolicy,
    ) -> bool {
        choice.backend = *backend;
        let key = EndpointKey { service: self.frontend.service, backend: choice.backend };
        tables.endpoint(&key).is_some_and(|state| state.is_in(policy))
    }

    pub fn claims(&self, choice: &Choice) -> Claims {
        let is_tentative = choice.commit_mode == CommitMode::Tentative;
        Claims {
            service: self.frontend.service,
            turn: choice.turn,
            has_turn: is_tentative & choice.has_turn,
            has_affinity: is_tentative & self.frontend.has_affinity(),
            _pad: [0; 6],
        }
    }

    /// Chooses a backend for `choice.client`.
    pub fn choose(
        &mut self,
        tables: impl Balancer,
        choice: &mut Choice,
        client: Client,
        settings: &NodeSettings,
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
        choice.has_turn = false;
        let is_bound = is_sticky
            && (self.recall(tables, choice, policy, tables.now())
                || self.follow_offer(tables, choice, policy));
        if !is_bound {
            let backends = self.frontend.backends(policy);
            if self.frontend.algorithm == Algorithm::LeastConnections
                && choice.commit_mode != CommitMode::None
            {
                // From `pick`, this call would be too deep for the BPF stack.
                choice.entropy =
                    tables.least_loaded(self.frontend.service, backends, choice.entropy);
            }
            self.pick(tables, choice, backends)?;
        }
        if is_sticky {
            self.remember(tables, choice, is_bound);
        }
        Ok(())
    }

    #[inline(never)]
    fn remember(&self, tables: impl Balancer, choice: &Choice, is_bound: bool) {
        let key = self.affinity_key(choice);
        match choice.commit_mode {
            CommitMode::Final => tables.set_affinity(&key, &choice.backend),
            CommitMode::Tentative if !is_bound => tables.offer_affinity(&key, &choice.backend),
            _ => {}
        }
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
            let index = self.hash(&choice.client) % backends.maglev_size;
            let chunk = SlotKey::new(backends.set, index / MAGLEV_CHUNK as u32);
            tables.maglev(&chunk, |it| it.slots[index as usize % MAGLEV_CHUNK].into())
        } else if algorithm.is_hashed() && maglev::is_ranked(count) {
            tables.best_ranked(backends.set, self.hash(&choice.client))
        } else if algorithm == Algorithm::RoundRobin && choice.commit_mode != CommitMode::None {
            choice.turn = match choice.commit_mode {
                CommitMode::Final => tables.next_turn(self.frontend.service),
                _ => tables.offer_turn(self.frontend.service, &choice.client.addr),
            };
            choice.has_turn = true;
            Some((choice.turn.number % u64::from(count)) as u32)
        } else {
            Some(choice.entropy % count)
        };
        let slot = slot.ok_or(DropReason::Changing)?;
        choice.backend = backend_at(tables, backends, slot).ok_or(DropReason::Changing)?;
        Ok(())
    }

    fn hash(&self, client: &Peer) -> u32 {
        let has_port = self.frontend.algorithm == Algorithm::Maglev;
        flow_hash(&client.addr, if has_port { client.port } else { Port::new(0) })
    }
}

/// The backend in one slot of a set.
pub fn backend_at(tables: impl Tables, backends: &BackendSet, slot: u32) -> Option<Peer> {
    let key = SlotKey::new(backends.set, slot);
    let in_shard = || tables.backend(&tables.shards(&key.set, |directory| directory.locate(slot))?);
    tables.backend(&key).or_else(in_shard)
}
