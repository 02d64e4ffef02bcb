//! The node's own network, as the kernel reports it.

mod inventory;
pub mod netfilter;
pub mod netlink;
mod route;

pub use inventory::{Address, Device, Framing, Inventory, watch};
pub use route::Route;
