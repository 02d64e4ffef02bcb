//! Removes expired flows. The agent only nominates them: judged here, under the same token as the
//! packet programs use, a flow that has just come back to life is never lost.

use core::ops::ControlFlow;

use proxy_common::flow::{
    self, CollectOrder, Direction, FlowKey, Phase, SHORTEST_TIMEOUT, Timeouts,
};

use super::{flows, wire::size};
use crate::{
    kernel::{self, Single, Skb, Tracked},
    maps::{FLOWS, SETTINGS},
};

/// Returns how many entries it removed.
#[inline(always)]
pub fn collect(skb: Skb) -> u32 {
    let mut order = CollectOrder::default();
    let (Some(settings), Some(())) = (SETTINGS.value(), skb.load_order(0, &mut order)) else {
        return 0;
    };
    // Not in the packet programs' working memory: on older kernels they can interrupt this one.
    let mut key = FlowKey::default();
    let mut removed = 0;
    kernel::repeat(order.count, |index| {
        let offset = size::<CollectOrder>() + index * size::<FlowKey>();
        if skb.load_order(offset, &mut key).is_none() {
            return ControlFlow::Break(());
        }
        removed += expire(&key, &settings.timeouts, order.crowded);
        ControlFlow::Continue(())
    });
    removed
}

#[inline(never)]
fn expire(key: &FlowKey, timeouts: &Timeouts, crowded: bool) -> u32 {
    let Some(flow) = FLOWS.entry(key) else { return 0 };
    let (token, now) = (flow.token, kernel::now());
    let Some(partner) = flows::partner(flow) else {
        // Half a flow is of no use. A young one, though, is only waiting for its other half.
        if now.since(flow.created) < SHORTEST_TIMEOUT {
            return 0;
        }
        return flows::retire(key, flow, token).into();
    };
    let timeout = Phase::of(flow, partner).timeout(key.protocol, timeouts, crowded);
    let expired = flow.direction == Direction::Request && flow::idle(flow, partner, now) >= timeout;
    2 * u32::from(expired && flows::retire(key, flow, token))
}
