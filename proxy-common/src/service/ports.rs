//! The ports that frontends have, so that most other traffic costs no lookup in a hash map.

use crate::base::net::Port;

/// A bit for each port. A bit may outlast its frontend, and is set before one is written.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct PortSet {
    words: [u64; 1024],
}

impl PortSet {
    pub fn contains(&self, port: Port) -> bool {
        // Linux 6.1's verifier knows no bounds of a port whose bytes were swapped.
        let word = core::hint::black_box(usize::from(port.number / 64)) % self.words.len();
        self.words[word] >> (port.number % 64) & 1 != 0
    }

    /// Returns whether the port is new.
    pub fn insert(&mut self, port: Port) -> bool {
        let is_new = !self.contains(port);
        self.words[usize::from(port.number / 64)] |= 1 << (port.number % 64);
        is_new
    }
}
