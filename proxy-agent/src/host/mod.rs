//! The node's own network, as the kernel reports it.

mod inventory;
pub mod netfilter;
pub(crate) mod netlink;
mod route;

pub use inventory::{Address, Device, Framing, Inventory, watch};
pub(crate) use route::Route;
