//! The pod behind each backend. Only tools read it.

use crate::{base::net::Addr, layout};

layout! {
    /// Pods on a node's network share an address, so the Service is part of the key.
    pub struct PodKey [24] {
        pub addr: Addr,
        /// A digest of the Service's namespace and name.
        pub service_digest: u64,
    }
}
