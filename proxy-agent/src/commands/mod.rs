//! All that the binary does beside running the proxy.

pub mod cleanup;
pub mod inspect;
pub mod install;
pub mod node_step;
pub mod plugin;
