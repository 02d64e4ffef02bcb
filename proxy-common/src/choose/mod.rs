//! What becomes of a new connection: its frontend, its path, its backend, its source address and
//! its NAT engine.
//!
//! The kernel programs run this on their maps, and `explain` runs it on the same maps from outside.

mod backend;
mod engine;
mod frontend;
mod path;
mod source;
#[cfg(test)]
mod tests;

pub use self::{backend::*, engine::*, frontend::*, path::*, source::*};
use crate::{
    base::{
        net::{Addr, IfIndex, Peer, Port},
        platform::Platform,
    },
    node::{Device, LocalAddress, shortcuts::Shortcut},
    service::{
        Affinity, AffinityKey, BackendSet, EndpointKey, EndpointState, Frontend, FrontendKey,
        MaglevChunk, ServiceId, SetId, SlotKey, SourceRange, Turn, shards::ShardDirectory,
    },
};

/// The maps that a choice reads. Each answer is a copy, since the agent may change them at any time.
pub trait Tables: Copy {
    /// Looks up one of the node's addresses, by its [`LocalAddress::key`].
    fn address(self, key: &Addr) -> Option<LocalAddress>;
    /// Looks up an address that a route makes local, though no device has it.
    fn local_range(self, addr: &Addr) -> Option<LocalAddress>;
    fn device<R>(self, device: IfIndex, read: impl FnOnce(&Device) -> R) -> Option<R>;
    /// The node's own address on a device, in the subnet that holds `neighbour`.
    fn address_beside(self, device: IfIndex, neighbour: &Addr) -> Option<Addr>;
    /// False only if no frontend has this port.
    fn may_have_frontend(self, _: Port) -> bool {
        true
    }
    fn frontend(self, key: &FrontendKey) -> Option<Frontend>;
    fn backend(self, key: &SlotKey) -> Option<Peer>;
    /// Shard directories and Maglev chunks are read in place: a copy would not fit the BPF stack.
    fn shards<R>(self, set: &SetId, read: impl FnOnce(&ShardDirectory) -> R) -> Option<R>;
    fn maglev<R>(self, chunk: &SlotKey, read: impl FnOnce(&MaglevChunk) -> R) -> Option<R>;
    fn endpoint(self, key: &EndpointKey) -> Option<EndpointState>;
    fn is_in_source_ranges(self, source: &SourceRange) -> bool;
    fn affinity(self, key: &AffinityKey) -> Option<Affinity>;
    /// Whether the shortcut's permit holds at this moment.
    fn allows(self, shortcut: Shortcut) -> bool;
}

/// What only a real connection does to the maps.
pub trait Balancer: Tables + Platform {
    /// Advances a Service's round-robin position.
    fn next_turn(self, service: ServiceId) -> Turn;
    fn return_turn(self, service: ServiceId);
    /// [`crate::service::Cursor::offer`] of the Service's cursor.
    fn offer_turn(self, service: ServiceId, client: &Addr) -> Turn;
    fn use_up_turn(self, service: ServiceId, turn: Turn);
    /// The slot that a small Maglev set gives a flow: [`crate::service::maglev::best_ranked`] of
    /// its rankings.
    fn best_ranked(self, set: SetId, flow_hash: u32) -> Option<u32>;
    /// [`crate::features::least_connections::least_loaded`] of a set.
    fn least_loaded(self, service: ServiceId, backends: &BackendSet, entropy: u32) -> u32;
    fn set_affinity(self, key: &AffinityKey, backend: &Peer);
    fn offer_affinity(self, key: &AffinityKey, backend: &Peer);
    fn offered_affinity(self, key: &AffinityKey) -> Option<Affinity>;
}

/// What is known of `addr`, if it is one of the node's.
pub fn local_address(tables: impl Tables, addr: &Addr) -> Option<LocalAddress> {
    tables.address(&LocalAddress::key(addr)).or_else(|| tables.local_range(addr))
}
