//! Short identifiers for names and contents.

use sha2::{Digest, Sha256};

/// The hash is cryptographic, so that no tenant can craft a Service that takes another's identifier.
pub fn digest(parts: &[&[u8]]) -> u64 {
    let mut hasher = Sha256::new();
    for part in parts {
        hasher.update((part.len() as u64).to_be_bytes());
        hasher.update(part);
    }
    u64::from_be_bytes(bytemuck::pod_read_unaligned(&hasher.finalize()[..8])).max(1)
}
