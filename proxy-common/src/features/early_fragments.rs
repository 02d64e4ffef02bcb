//! Fragments that arrive before their datagram's first one, which alone has the ports.

use crate::{
    base::net::{IfIndex, Seconds},
    flow::{FragmentKey, Token},
};

/// Enough for the largest datagram in reverse order, at the usual MTU.
pub const SLOTS: u32 = 64;
/// Room for a jumbo frame.
const LARGEST: usize = 9216;
/// A sender soon uses a datagram's id again.
const LIFETIME: Seconds = Seconds::new(2);
pub const FILLED: Token = Token { token: 2 };

#[repr(C)]
pub struct EarlyFragments {
    /// Counts the fragments. Each takes the place of the oldest.
    pub count: u64,
    pub slots: [EarlyFragment; SLOTS as usize],
}

#[repr(C)]
pub struct EarlyFragment {
    pub datagram: FragmentKey,
    /// [`FILLED`] or [`Token::RETIRED`], and locked while `packet` is written or read.
    pub token: Token,
    pub device: IfIndex,
    pub kept_at: Seconds,
    pub len: u32,
    pub packet: [u8; LARGEST],
}

impl EarlyFragment {
    /// Whether this goes with a first fragment that has just arrived. On another device than its
    /// own it would get past the checks of its source.
    pub fn awaits(&self, datagram: &FragmentKey, device: IfIndex, now: Seconds) -> bool {
        (self.token, self.device) == (FILLED, device)
            && now.since(self.kept_at) <= LIFETIME
            && self.datagram.is(datagram)
    }
}
