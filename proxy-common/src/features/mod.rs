//! One module for each feature: its map layouts, and its decisions.

pub mod absence;
pub mod anchor;
pub mod conntrack;
pub mod dead_connections;
pub mod dsr;
pub mod early_fragments;
pub mod flow_cache;
pub mod handshake;
pub mod least_connections;
pub mod offload;
pub mod pod_names;
pub mod socket;
pub mod tag;
