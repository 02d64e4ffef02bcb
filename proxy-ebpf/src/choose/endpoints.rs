//! Finds the Service that an endpoint's address belongs to. Only the node's own endpoints and those
//! that it has chosen are indexed, since an index of all would double the maps.

use proxy_common::{
    base::{
        net::{Addr, Peer, Port, Protocol},
        platform::Shared,
    },
    choose::Tables,
    service::{EndpointKey, FrontendKey, ServiceId},
};

use crate::{
    kernel::{Kernel, Lookup},
    maps::{CHOSEN, HOSTED},
};

#[inline(never)]
pub fn note_chosen(backend: &Peer, protocol: Protocol, service: ServiceId) {
    let key = FrontendKey::new(backend.addr, backend.port, protocol);
    match CHOSEN.find(&key) {
        Some(known) if known.read(|known| *known == service) => {}
        Some(known) => known.write(|known| *known = service),
        None => _ = CHOSEN.insert(key, service, 0),
    }
}

#[inline(never)]
pub fn service_at(addr: &Addr, port: Port, protocol: Protocol) -> Option<ServiceId> {
    let key = FrontendKey::new(*addr, port, protocol);
    let service = HOSTED.copy_of(&key).or_else(|| CHOSEN.copy_of(&key))?;
    Kernel.endpoint(&EndpointKey { service, backend: Peer::new(*addr, port) }).map(|_| service)
}
