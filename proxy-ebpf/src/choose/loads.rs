//! The choice by least connections.

use proxy_common::{
    base::platform::Shared,
    features::least_connections::{self, Load},
    service::{BackendSet, EndpointKey, ServiceId, SlotKey},
};

use crate::{
    kernel::{Lookup, global},
    maps::{BACKENDS, LOADS, SHARDS},
};

global! {
    pub fn least_loaded(service: u64, backends: &BackendSet, entropy: u32) -> u32 {
        let cost = |slot| cost_of_slot(service, backends, slot);
        least_connections::least_loaded(backends.count, entropy, cost)
    }
}

global! {
    fn cost_of_slot(service: u64, backends: &BackendSet, slot: u32) -> u32 {
        // `backend_at` makes copies, for which the stack has no room at this depth.
        let mut key = SlotKey::new(backends.set, slot);
        let backend = BACKENDS.find(&key).or_else(|| {
            key = SHARDS.find(&key.set)?.view().locate(slot);
            BACKENDS.find(&key)
        });
        let Some(backend) = backend else { return Load::MAX_COST };
        let key = EndpointKey { service: ServiceId { id: service }, backend: *backend.view() };
        LOADS.find(&key).map_or(0, |load| load.read(Load::cost))
    }
}
