//! The node's own network, as the kernel reports it.

pub mod cni;
pub mod conntrack;
mod inventory;
pub mod ipsec;
pub mod netlink;
pub mod nftables;
pub mod probe;
mod route;
pub mod sysctl;
mod topology;
mod watch;

#[cfg(test)]
pub use inventory::Address;
pub use inventory::{Device, Framing, Inventory, Link};
pub use netlink::Subscription;
pub use route::Route;
pub use watch::{watch, watch_filters};

/// Tells our TC filters from those of others: "kep" in ASCII.
pub const FILTER_HANDLE: u32 = 0x006b_6570;
