//! Repeats a fragment that has overtaken its datagram's first, for a flow of our own table.
//!
//! Without ports nobody can tell whose it is. So it goes on as it is, and a copy is kept. A program
//! cannot make a packet, so the first fragment is cloned, and the clone takes the copy's bytes.

use core::{hint::black_box, ops::ControlFlow};

use proxy_common::{
    base::platform::{Platform, Shared},
    features::early_fragments::{EarlyFragment, FILLED, SLOTS},
    flow::Token,
};

use crate::{
    kernel::{Handle, Kernel, Single, Skb, global},
    maps::EARLY_FRAGMENTS,
    marks::{self, Marks},
    parse::Packet,
};

global! {
    /// Keeps a copy of a fragment. Returns whether another processor has seen the first meanwhile.
    pub fn keep_fragment(skb: Skb, packet: &mut Packet) -> bool {
        let len = packet.end.wrapping_sub(packet.network);
        let Some(all) = EARLY_FRAGMENTS.value() else { return false };
        with_slot(all.field(|it| &it.count).fetch_add(1) as u32, |it| {
            (it.datagram, it.device) = (packet.fragment_key(), skb.device());
            (it.len, it.kept_at) = (len, Kernel.now());
            skb.load_prefix(packet.network, len, &mut it.packet).is_some()
        });
        packet.recall_ports().is_some()
    }
}

global! {
    /// Has the fragments that came before this first one arrive again.
    pub fn repeat_fragments(skb: Skb, first: &Packet) {
        let (datagram, now) = (first.fragment_key(), Kernel.now());
        Kernel.repeat(SLOTS, |number| {
            let is_its = |it: &EarlyFragment| it.awaits(&datagram, skb.device(), now);
            if slot(number).is_some_and(|it| it.read(is_its)) {
                marks::set_early_fragment(skb, number);
                let _ = skb.repeat_arrival();
                Marks::take(skb);
            }
            ControlFlow::Continue(())
        });
    }
}

global! {
    /// Turns a marked clone into the fragment in its slot. Returns whether it has.
    pub fn restore_fragment(skb: Skb, network: u32, number: u32) -> bool {
        let mut is_restored = false;
        with_slot(number, |it| {
            is_restored = it.token == FILLED.locked()
                && it.device == skb.device()
                && skb.truncate(network.wrapping_add(it.len)).is_ok()
                && skb.store_prefix(network, it.len, &it.packet).is_ok();
            false
        });
        is_restored
    }
}

fn slot(number: u32) -> Option<Handle<EarlyFragment>> {
    Some(EARLY_FRAGMENTS.value()?.field(|it| &it.slots[(black_box(number) % SLOTS) as usize]))
}

/// Lends a slot, unless another processor has it. `work` returns whether it is filled afterwards.
fn with_slot(number: u32, work: impl FnOnce(&mut EarlyFragment) -> bool) -> Option<()> {
    let slot = slot(number)?;
    let before = slot.read(|it| it.token).unlocked();
    let lock = slot.field(|it| &it.token);
    lock.swap(before, before.locked()).then_some(())?;
    let after = if slot.write(work) { FILLED } else { Token::RETIRED };
    lock.swap(before.locked(), after).then_some(())
}
