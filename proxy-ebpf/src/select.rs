//! From a destination to a frontend, and from a frontend to a backend.

use aya_ebpf::{bindings::BPF_NOEXIST, btf_maps::lpm_trie::Key};
use proxy_common::{
    event::DropReason,
    net::{Addr, Peer, Port, Protocol},
    node::{LocalAddress, Settings},
    service::{
        Affinity, AffinityKey, Algorithm, Client, EndpointKey, EndpointState, Frontend,
        FrontendKey, MAGLEV_CHUNK, ServiceId, SlotKey, SourceRange, TrafficPolicy, flow_hash,
    },
};

use crate::{
    kernel::{self, Lookup},
    maps::{ADDRESSES, AFFINITY, BACKENDS, CURSORS, ENDPOINTS, FRONTENDS, MAGLEV, SOURCE_RANGES},
};

/// One choice of a backend, filled in step by step.
#[repr(C)]
#[derive(Default)]
pub struct Selection {
    key: FrontendKey,
    pub frontend: Frontend,
    pub client: Peer,
    pub backend: Peer,
    pub masquerade: bool,
}

#[inline(always)]
pub fn local_address<'a>(addr: &Addr) -> Option<&'a LocalAddress> {
    ADDRESSES.find(&LocalAddress::key(addr)).map(|address| &*address)
}

#[inline(always)]
pub fn endpoint<'a>(service: ServiceId, backend: &Peer) -> Option<&'a EndpointState> {
    ENDPOINTS.find(&EndpointKey { service, backend: *backend }).map(|state| &*state)
}

impl Selection {
    /// Looks for the frontend at an address.
    #[inline(never)]
    pub fn find(&mut self, addr: &Addr, port: Port, protocol: Protocol) -> bool {
        if addr.is_unspecified() {
            return false;
        }
        self.key = FrontendKey::new(*addr, port, protocol);
        let local = local_address(addr);
        if let Some(frontend) = FRONTENDS.find(&self.key) {
            self.frontend = *frontend;
            if !local.is_some_and(|local| local.hides(&self.frontend)) {
                return true;
            }
        }
        if !local.is_some_and(|local| local.serves_node_ports) {
            return false;
        }
        self.key.addr = Addr::unspecified(addr.family());
        FRONTENDS.find(&self.key).map(|frontend| self.frontend = *frontend).is_some()
    }

    /// Whether a flow through the frontend that was found may stay with its backend.
    #[inline(always)]
    pub fn still_serves(&self, service: ServiceId, backend: &Peer) -> bool {
        self.frontend.service == service
            && endpoint(service, backend).is_some_and(EndpointState::keeps_flows)
    }

    /// Chooses a backend of the frontend that was found, for `self.client`.
    #[inline(always)]
    pub fn choose(&mut self, client: Client, settings: &Settings) -> Result<(), DropReason> {
        const ATTEMPTS: u32 = 3;
        // The agent deletes a set right after it switches the frontend away from it. So a choice
        // is good if the frontend still names the same sets afterwards.
        for _ in 0..ATTEMPTS {
            let result = self.attempt(client, settings);
            if self.is_current() {
                return result;
            }
        }
        Err(DropReason::Changing)
    }

    /// Takes the latest frontend if it has changed.
    #[inline(never)]
    fn is_current(&mut self) -> bool {
        let Some(latest) = FRONTENDS.find(&self.key) else { return false };
        let current = latest.has_sets_of(&self.frontend);
        if !current {
            self.frontend = *latest;
        }
        current
    }

    #[inline(never)]
    fn attempt(&mut self, client: Client, settings: &Settings) -> Result<(), DropReason> {
        self.frontend.admit(|| self.is_in_source_ranges())?;
        let detects_pods = settings.pod_test(self.key.addr.family()).exists();
        let treatment = self.frontend.treatment(client, detects_pods, settings.masquerade_all);
        self.masquerade = treatment.masquerade;
        let sticky = self.frontend.affinity.seconds != 0;
        if !(sticky && self.recall(treatment.policy)) {
            self.pick(treatment.policy)?;
            if sticky {
                self.remember();
            }
        }
        // A backend that reaches itself would answer itself, past the reverse translation.
        self.masquerade |= self.backend.addr == self.client.addr;
        Ok(())
    }

    #[inline(never)]
    fn is_in_source_ranges(&self) -> bool {
        let range = SourceRange::new(self.frontend.source_ranges, self.client.addr);
        SOURCE_RANGES.get(&Key::new(SourceRange::BITS, range)).is_some()
    }

    #[inline(never)]
    fn pick(&mut self, policy: TrafficPolicy) -> Result<(), DropReason> {
        let backends = *self.frontend.backends(policy);
        if backends.count == 0 {
            return Err(DropReason::NoLocalEndpoints);
        }
        let slot = if backends.maglev_size != 0 {
            let index = flow_hash(&self.client) % backends.maglev_size;
            let chunk = MAGLEV.find(&SlotKey::new(backends.set, index / MAGLEV_CHUNK as u32));
            chunk.ok_or(DropReason::Changing)?.slots[index as usize % MAGLEV_CHUNK].into()
        } else if self.frontend.algorithm == Algorithm::RoundRobin {
            (next_turn(self.frontend.service) % u64::from(backends.count)) as u32
        } else {
            kernel::random() % backends.count
        };
        self.backend =
            *BACKENDS.find(&SlotKey::new(backends.set, slot)).ok_or(DropReason::Changing)?;
        Ok(())
    }

    #[inline(always)]
    fn affinity_key(&self) -> AffinityKey {
        AffinityKey { service: self.frontend.service, client: self.client.addr }
    }

    /// Takes the client's last backend, if that is recent and still in the set that applies.
    #[inline(never)]
    fn recall(&mut self, policy: TrafficPolicy) -> bool {
        let Some(affinity) = AFFINITY.find(&self.affinity_key()) else { return false };
        let now = kernel::now();
        self.backend = affinity.backend;
        let holds = self.frontend.remembers(affinity, now)
            && endpoint(self.frontend.service, &self.backend).is_some_and(|it| it.is_in(policy));
        if holds {
            affinity.last_used = now;
        }
        holds
    }

    #[inline(never)]
    fn remember(&self) {
        let affinity = Affinity { backend: self.backend, last_used: kernel::now(), _pad: 0 };
        // A failure costs the client its affinity, not its connection.
        let _ = AFFINITY.insert(self.affinity_key(), affinity, 0);
    }
}

#[inline(always)]
fn next_turn(service: ServiceId) -> u64 {
    if let Some(cursor) = CURSORS.find(&service) {
        return kernel::increment(cursor);
    }
    // A random start keeps all nodes from beginning with the same backend.
    let turn = u64::from(kernel::random());
    let _ = CURSORS.insert(service, turn + 1, BPF_NOEXIST.into());
    turn
}
