//! Gives `proxy_common`'s choice its maps.

mod endpoints;
mod ipsec;
mod loads;
mod misses;
mod route;

use core::hint::black_box;

use aya_ebpf::{bindings::BPF_NOEXIST, btf_maps::lpm_trie::Key};
pub use endpoints::{note_chosen, service_at};
pub use ipsec::{has_ipsec_policy, is_ipsec_peer};
pub use misses::Misses;
use proxy_common::{
    base::{
        net::Port,
        platform::{Platform, Shared},
    },
    catalog::*,
    choose::{Balancer, Tables},
    node::shortcuts::Shortcut,
    service::{BackendSet, Turn, maglev},
};
pub use route::{find_entry, find_exit, find_route, find_way_back, is_on_node};

use crate::{
    kernel::{FAILURE, Handle, Kernel, Lookup, Single, global, longest_match},
    maps::{
        ADDRESSES, AFFINITY, BACKENDS, CURSORS, DEVICES, ENDPOINTS, FRONTEND_PORTS, FRONTENDS,
        HEARTBEAT, LOCAL_RANGES, MAGLEV, OFFERS, SHARDS, SHORTCUTS, SOURCE_RANGES, SUBNETS,
    },
};

pub fn is_local(addr: &Addr) -> bool {
    proxy_common::choose::local_address(Kernel, addr).is_some()
}

pub fn is_agent_running() -> bool {
    HEARTBEAT.value().is_some_and(|heartbeat| heartbeat.view().is_running(Kernel.now()))
}

impl Tables for Kernel {
    fn address(self, key: &Addr) -> Option<LocalAddress> {
        ADDRESSES.copy_of(key)
    }

    fn local_range(self, addr: &Addr) -> Option<LocalAddress> {
        Some(*longest_match(&LOCAL_RANGES, addr.words())?.view())
    }

    fn device<R>(self, device: IfIndex, read: impl FnOnce(&Device) -> R) -> Option<R> {
        Some(DEVICES.find(&device)?.read(read))
    }

    fn address_beside(self, device: IfIndex, neighbour: &Addr) -> Option<Addr> {
        let [a, b, c, d] = neighbour.words();
        Some(*longest_match(&SUBNETS, [device.index, a, b, c, d])?.view())
    }

    fn may_have_frontend(self, port: Port) -> bool {
        FRONTEND_PORTS.value().is_none_or(|ports| ports.view().contains(port))
    }

    fn frontend(self, key: &FrontendKey) -> Option<Frontend> {
        // Linux 6.1 takes no map key from a global function's argument, so it is copied.
        FRONTENDS.copy_of(&black_box(*key))
    }

    fn backend(self, key: &SlotKey) -> Option<Peer> {
        BACKENDS.copy_of(key)
    }

    fn shards<R>(self, set: &SetId, read: impl FnOnce(&ShardDirectory) -> R) -> Option<R> {
        Some(SHARDS.find(set)?.read(read))
    }

    fn maglev<R>(self, chunk: &SlotKey, read: impl FnOnce(&MaglevChunk) -> R) -> Option<R> {
        Some(MAGLEV.find(chunk)?.read(read))
    }

    fn endpoint(self, key: &EndpointKey) -> Option<EndpointState> {
        ENDPOINTS.copy_of(key)
    }

    fn is_in_source_ranges(self, source: &SourceRange) -> bool {
        SOURCE_RANGES.get(&Key::new(SourceRange::BITS, *source)).is_some()
    }

    fn affinity(self, key: &AffinityKey) -> Option<Affinity> {
        AFFINITY.current()?.copy_of(key)
    }

    fn allows(self, shortcut: Shortcut) -> bool {
        SHORTCUTS.value().is_some_and(|it| it.view().permit(shortcut).holds(is_agent_running))
    }
}

impl Balancer for Kernel {
    fn next_turn(self, service: ServiceId) -> Turn {
        let Some(cursor) = cursor(service) else { return Turn::default() };
        // Clients that were dropped at the last turn say nothing about the next backend.
        cursor.write(|it| (it.client, it.failures) = (0, 0));
        Turn { number: cursor.field(|it| &it.turn.number).fetch_add(1) }
    }

    fn return_turn(self, service: ServiceId) {
        CURSORS.find(&service).map(|it| it.field(|it| &it.turn.number).fetch_add(u64::MAX));
    }

    fn offer_turn(self, service: ServiceId, client: &Addr) -> Turn {
        cursor(service).map(|it| it.write(|it| it.offer(client))).unwrap_or_default()
    }

    fn use_up_turn(self, service: ServiceId, turn: Turn) {
        if let Some(cursor) = CURSORS.find(&service) {
            cursor.write(|it| it.use_up(turn));
        }
    }

    fn best_ranked(self, set: SetId, flow_hash: u32) -> Option<u32> {
        Some(best_ranked(set.id, flow_hash)).filter(|&slot| slot != FAILURE)
    }

    fn least_loaded(self, service: ServiceId, backends: &BackendSet, entropy: u32) -> u32 {
        loads::least_loaded(service.id, backends, entropy)
    }

    fn set_affinity(self, key: &AffinityKey, backend: &Peer) {
        let last_used = self.now();
        let Some(clients) = AFFINITY.current() else { return };
        match clients.find(key).filter(|it| it.read(|last| last.backend.is(backend))) {
            Some(affinity) => affinity.write(|affinity| affinity.last_used = last_used),
            // A failure costs the client its affinity, not its connection.
            None => _ = clients.insert(key, Affinity { backend: *backend, last_used, _pad: 0 }, 0),
        }
    }

    fn offer_affinity(self, key: &AffinityKey, backend: &Peer) {
        if let Some(offer) = OFFERS.find(&OfferedAffinity::slot(key)) {
            offer.write(|it| {
                (it.key, it.affinity.backend) = (*key, *backend);
                it.affinity.last_used = self.now();
            });
        }
    }

    fn offered_affinity(self, key: &AffinityKey) -> Option<Affinity> {
        OFFERS.find(&OfferedAffinity::slot(key))?.read(|it| {
            (it.key.service == key.service && it.key.client == key.client).then_some(it.affinity)
        })
    }
}

#[inline(never)]
fn cursor(service: ServiceId) -> Option<Handle<Cursor>> {
    CURSORS.find(&service).or_else(|| {
        // A random start keeps all nodes from beginning with the same backend.
        let first = Cursor { turn: Turn { number: Kernel.random().into() }, ..Cursor::default() };
        let _ = CURSORS.insert(service, first, BPF_NOEXIST.into());
        CURSORS.find(&service)
    })
}

global! {
    /// Global, so that the verifier goes through its loop only once. It fails if the set has gone.
    fn best_ranked(set: u64, flow_hash: u32) -> u32 {
        let rankings = SlotKey::new(SetId { id: set }, 0);
        Kernel.maglev(&rankings, |it| maglev::best_ranked(it, flow_hash)).unwrap_or(FAILURE)
    }
}
