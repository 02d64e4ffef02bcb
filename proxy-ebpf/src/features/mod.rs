//! One module for each feature.

/// What changes while no agent runs.
pub mod absence;
/// Resets the connections of a backend that has vanished.
pub mod dead_connections;
/// Direct server return: encapsulated for the backend's node, which answers the client itself.
pub mod dsr;
/// Repeats a fragment that came before the one with the ports.
pub mod early_fragments;
/// Bypasses netfilter for flows of our own table.
pub mod fast_path;
/// Follows each SYN to its outcome.
pub mod handshake;
/// Counts open connections, for least connections.
pub mod least_connections;
/// Bypasses the stack for a flow that the stack has already accepted and forwarded.
pub mod offload;
/// Tells netfilter which backend a flow is to have.
pub mod tag;
/// Follows each UDP flow to its first answer.
pub mod udp_answers;
