//! The node's own network, as the kernel reports it.

mod inventory;
pub mod netfilter;
pub mod netlink;
mod route;

#[cfg(test)]
pub use inventory::Address;
pub use inventory::{Device, Framing, Inventory, watch};
pub use route::Route;
