//! The tag: how the programs tell netfilter which backend they have chosen.
//!
//! It travels in a packet's priority, which a veth clears and no wire carries:
//!
//! ```text
//! | magic (4) | verdict (2) | the backend's number (22) | the earlier priority (4) |
//! ```
//!
//! The agent's nftables rules translate by the number and the frontend together. So a number that
//! is out of date can only lead to a backend that this very frontend has had.

mod first_packet;

pub use first_packet::*;

use crate::{
    base::{drop::DropReason, hash::mix, net::Peer},
    layout,
    service::{FrontendKey, ServiceId},
};

layout! {
    /// Tells the backends of one frontend apart.
    pub struct BackendNumber [4] {
        pub number: u32,
    }
}

impl BackendNumber {
    const COUNT: u32 = 1 << 22;

    /// The number that a backend has, unless another of its frontend's has taken that.
    pub fn preferred(service: ServiceId, backend: &Peer) -> Self {
        let hash = mix(mix(service.id ^ backend.addr.fold()) ^ u64::from(backend.port.number));
        Self { number: hash as u32 % Self::COUNT }
    }

    pub fn next(self) -> Self {
        Self { number: (self.number + 1) % Self::COUNT }
    }

    /// The number's bits in a tag, under [`Tag::NUMBER_MASK`].
    pub fn bits(self) -> u32 {
        self.number << 4 & Tag::NUMBER_MASK
    }
}

layout! {
    /// A backend that could not have its preferred number.
    pub struct NumberKey [48] {
        pub frontend: FrontendKey,
        pub backend: Peer,
    }
}

/// What netfilter is to do with a packet that has no conntrack entry yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Translate,
    /// Translate, and masquerade too.
    Masquerade,
    Refuse,
    Drop,
}

impl Verdict {
    /// The verdict's bits in a tag, under [`Tag::VERDICT_MASK`].
    pub fn bits(self) -> u32 {
        (self as u32) << 26
    }
}

layout! {
    pub struct Tag [4] {
        pub priority: u32,
    }
}

impl Tag {
    pub const MAGIC: u32 = 0xb000_0000;
    /// The magic of a tag that counts only if no other NAT chain takes the packet.
    pub const DEFERRED: u32 = 0xa000_0000;
    /// The bits that [`Self::MAGIC`] and [`Self::DEFERRED`] have in common.
    pub const EITHER_MASK: u32 = 0xe000_0000;
    pub const MAGIC_MASK: u32 = 0xf000_0000;
    pub const VERDICT_MASK: u32 = 0x0c00_0000;
    pub const NUMBER_MASK: u32 = 0x03ff_fff0;
    pub const EARLIER_MASK: u32 = 0x0000_000f;

    pub fn backend(number: BackendNumber, masquerade: bool) -> Self {
        let verdict = if masquerade { Verdict::Masquerade } else { Verdict::Translate };
        Self { priority: Self::MAGIC | verdict.bits() | number.bits() }
    }

    pub fn failure(reason: DropReason) -> Self {
        let verdict =
            if reason == DropReason::NoEndpoints { Verdict::Refuse } else { Verdict::Drop };
        Self { priority: Self::MAGIC | verdict.bits() }
    }

    pub fn is_in(priority: u32) -> bool {
        priority & Self::EITHER_MASK == Self::DEFERRED
    }

    pub fn deferred(self) -> Self {
        Self { priority: self.priority & !Self::MAGIC_MASK | Self::DEFERRED }
    }

    /// Whether a priority fits beside a tag. One that names a queueing class does not.
    pub fn can_keep(priority: u32) -> bool {
        Self::remove_from(priority) <= Self::EARLIER_MASK
    }

    pub fn add_to(self, priority: u32) -> u32 {
        self.priority | priority & Self::EARLIER_MASK
    }

    pub fn remove_from(priority: u32) -> u32 {
        if Self::is_in(priority) { priority & Self::EARLIER_MASK } else { priority }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_keeps_a_small_priority_and_leaves_a_class_alone() {
        let last = BackendNumber { number: BackendNumber::COUNT - 1 };
        assert_eq!(last.next().number, 0);
        let tagged = Tag::backend(last, true).add_to(6);
        assert_eq!((tagged, Tag::remove_from(tagged)), (0xb7ff_fff6, 6));
        assert_eq!(Tag::failure(DropReason::NoEndpoints).add_to(tagged), 0xb800_0006);
        assert_eq!(Tag::remove_from(0x1_0010), 0x1_0010);
        assert!(Tag::can_keep(tagged) && !Tag::can_keep(0x1_0010));
    }
}
