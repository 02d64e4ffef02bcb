//! One module for each feature.

/// What changes while no agent runs.
pub mod absence;
/// Direct server return: encapsulated for the backend's node, which answers the client itself.
pub mod dsr;
/// Past netfilter, for every flow of our own table.
pub mod fast_path;
/// From a SYN to its outcome.
pub mod handshake;
/// Past the stack, for a flow that it has judged.
pub mod offload;
/// Tells netfilter which backend a flow is to have.
pub mod tag;
