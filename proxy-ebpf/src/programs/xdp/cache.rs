//! The cache in front of the flow table. `proxy_common::features::flow_cache` says when it holds.

use proxy_common::{
    base::{net::Seconds, platform::Shared},
    choose::Tables,
    features::flow_cache::{CacheKey, Destination},
    flow::{FlowKind, Signal, table::Translation},
};

use crate::{
    features::dsr,
    flow,
    kernel::{Clock, Kernel, Lookup, global},
    maps::{XDP_BACKENDS, XDP_FLOWS},
    marks,
    parse::Packet,
};

/// A packet's way through the cache.
#[repr(C)]
pub struct Cache {
    key: CacheKey,
    destination: Destination,
    /// Whether `key` is this packet's.
    has_key: bool,
}

impl Cache {
    /// Whether the packet can do without its flow's record. If so, `flow` says where it goes.
    pub fn recall(&mut self, packet: &Packet, clock: &mut Clock, flow: &mut Translation) -> bool {
        self.has_key = dsr::is_on()
            && CacheKey::suits(&packet.segment)
            && Kernel.may_have_frontend(packet.key.dst_port);
        self.has_key && recall_flow(self, packet, clock.now().seconds, flow)
    }

    /// For an encapsulated flow whose record has just noted the packet.
    pub fn remember(&mut self, flow: &Translation) {
        if self.has_key {
            remember_flow(self, flow);
        }
    }

    /// A SYN may begin another connection with the same tuple, and even with the same numbers.
    pub fn forget_if_reopened(packet: &Packet, flow: &Translation) {
        if packet.segment.signal == Signal::Syn && flow.kind == FlowKind::Encapsulated {
            forget_flow(packet);
        }
    }

    fn find(&mut self) -> Option<()> {
        let entry = XDP_FLOWS.find(&self.key.bucket())?.read(|it| it.candidate(&self.key))?;
        let slot = XDP_BACKENDS.find(&entry.destination.index.into())?;
        slot.read(|it| self.destination = *it);
        // What is checked must be the copy, and not the slot once more.
        slot.fence();
        entry.leads_to(&self.key, &self.destination).then_some(())
    }

    fn add(&self) -> Option<()> {
        let slot = XDP_BACKENDS.find(&self.destination.slot().index.into())?;
        // The slot is read first, so that the processors can share its cache line.
        if !slot.read(|it| it.is(&self.destination)) {
            slot.write(|it| *it = self.destination);
        }
        XDP_FLOWS.find(&self.key.bucket())?.write(|it| it.add(&self.key, &self.destination));
        Some(())
    }
}

global! {
    fn recall_flow(cache: &mut Cache, packet: &Packet, now: u32, flow: &mut Translation) -> bool {
        cache.key = key_of(packet, Seconds::new(now));
        let is_found = cache.find().is_some();
        if is_found {
            let Destination { backend, node } = &cache.destination;
            flow.to = packet.key;
            (flow.to.dst, flow.to.dst_port) = (backend.addr, backend.port);
            (flow.kind, flow.backend_node) = (FlowKind::Encapsulated, *node);
        }
        is_found
    }
}

global! {
    fn remember_flow(cache: &mut Cache, flow: &Translation) {
        let Destination { backend, node } = &mut cache.destination;
        (backend.addr, backend.port, *node) = (flow.to.dst, flow.to.dst_port, flow.backend_node);
        cache.add();
    }
}

global! {
    fn forget_flow(packet: &Packet) {
        let key = key_of(packet, Seconds::default());
        if let Some(bucket) = XDP_FLOWS.find(&key.bucket()) {
            bucket.write(|it| it.remove(&key));
        }
    }
}

fn key_of(packet: &Packet, now: Seconds) -> CacheKey {
    CacheKey::new(&packet.key, &packet.segment, flow::epoch(), now, marks::secret())
}
