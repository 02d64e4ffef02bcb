//! Flags that one TC hook leaves on a packet for the next. They live in `tc_index`, which a pod can
//! set too. So ingress trusts them only on the loopback device, or beside the node's secret, with
//! which no packet leaves the node.

use proxy_common::node::LOOPBACK;

use crate::{
    kernel::{Single, Skb},
    maps::SETTINGS,
};

const TRANSLATED: u32 = 0x8000;
const SAMPLE: u32 = 0x4000;
const EARLY_FRAGMENT: u32 = 0x3000;
const TAIL: u32 = 0x2000;
const PENDING: u32 = 0x1000;
/// The slot of a sample, an early fragment or a pending choice.
const SLOT: u32 = 0xfff;

#[derive(Clone, Copy)]
pub struct Marks(u32);

impl Marks {
    /// Takes the marks off a packet that arrives.
    pub fn take_at_ingress(skb: Skb) -> Self {
        let is_ours = || skb.device() == LOOPBACK || skb.control_word() == secret();
        let is_forged = skb.tc_index() != 0 && !is_ours();
        if is_forged {
            skb.set_tc_index(0);
        }
        Self::take(skb)
    }

    /// Takes the marks off a packet that has passed an ingress hook, or is the node's own.
    pub fn take(skb: Skb) -> Self {
        let marks = skb.tc_index();
        if marks != 0 {
            // From the loopback device the stack may forward it, to one more hook.
            skb.set_tc_index(if skb.device() == LOOPBACK { marks & TRANSLATED } else { 0 });
            skb.set_control_word(0);
        }
        Self(marks)
    }

    /// Reads the marks, and leaves them for egress.
    pub fn of(skb: Skb) -> Self {
        Self(skb.tc_index())
    }

    pub fn is_translated(self) -> bool {
        self.0 & TRANSLATED != 0
    }

    pub fn is_tail(self) -> bool {
        self.0 == TAIL
    }

    pub fn sample(self) -> Option<u32> {
        self.slot_of(SAMPLE)
    }

    pub fn early_fragment(self) -> Option<u32> {
        self.slot_of(EARLY_FRAGMENT)
    }

    pub fn pending(self) -> Option<u32> {
        self.slot_of(PENDING)
    }

    fn slot_of(self, kind: u32) -> Option<u32> {
        (self.0 & !SLOT == kind).then_some(self.0 & SLOT)
    }
}

pub fn secret() -> u64 {
    SETTINGS.value().map_or(0, |it| it.view().nat.secret)
}

/// Tells the egress hook, to which the packet is being redirected, to leave it alone.
pub fn set_translated(skb: Skb) {
    skb.set_tc_index(TRANSLATED);
}

/// Tells an ingress hook, to which the packet is being redirected, to leave it alone.
pub fn set_translated_for_ingress(skb: Skb) {
    set_translated(skb);
    skb.set_control_word(secret());
}

/// Tells the ingress hook, to which a copy is being sent, that only the tail is to go on.
pub fn set_tail(skb: Skb) {
    skb.set_tc_index(TAIL);
    skb.set_control_word(secret());
}

/// Tells the ingress hook, to which a clone is being sent, to put a kept fragment in its place.
pub fn set_early_fragment(skb: Skb, slot: u32) {
    skb.set_tc_index(EARLY_FRAGMENT | slot & SLOT);
    skb.set_control_word(secret());
}

pub fn set_sample(skb: Skb, slot: u32) {
    skb.set_tc_index(SAMPLE | slot & SLOT);
}

pub fn set_pending(skb: Skb, slot: u32) {
    skb.set_tc_index(PENDING | slot & SLOT);
}
