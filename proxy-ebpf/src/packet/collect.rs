//! Removes expired flows. The agent only hands over their keys: judged here, under the same token
//! as the packet programs use, a flow that has just come back to life is never lost.

use core::ops::ControlFlow;

use proxy_common::{
    flow::{self, CollectOrder, Direction, FlowKey, Phase, SHORTEST_TIMEOUT, Timeouts},
    net::Seconds,
};

use super::{flows, wire::size};
use crate::{
    kernel::{self, Single, Skb, Tracked},
    maps::{FLOW_FILTER, FLOWS, SETTINGS},
};

/// Returns how many flows it kept.
#[inline(always)]
pub fn collect(skb: Skb) -> Option<u32> {
    let mut order = CollectOrder::default();
    skb.load_order(0, &mut order)?;
    let (settings, filter, now) = (SETTINGS.value()?, FLOW_FILTER.value()?, kernel::now());
    // Not in the packet programs' working memory: on older kernels they can interrupt this one.
    let mut key = FlowKey::default();
    let mut kept = 0;
    kernel::repeat(order.count, |index| {
        let offset = size::<CollectOrder>() + index * size::<FlowKey>();
        if skb.load_order(offset, &mut key).is_none() {
            return ControlFlow::Break(());
        }
        if let Some(direction) = judge(&key, &settings.timeouts, order.crowded, now) {
            filter.mark(&key);
            kept += u32::from(direction == Direction::Request);
        }
        ControlFlow::Continue(())
    });
    // During a resize, some flows are in a map that the agent did not go through.
    if order.ends_pass && !FLOWS.is_resizing() {
        filter.end_pass();
    }
    Some(kept)
}

/// Returns the entry's direction if it stays.
#[inline(never)]
fn judge(key: &FlowKey, timeouts: &Timeouts, crowded: bool, now: Seconds) -> Option<Direction> {
    let flow = FLOWS.entry(key)?;
    let (token, direction) = (flow.token, flow.direction);
    // This also spares a young entry that is only waiting for its other half.
    if now.since(flow.last_seen) < SHORTEST_TIMEOUT {
        return Some(direction);
    }
    let expired = flows::partner(flow).is_none_or(|partner| {
        let timeout = Phase::of(flow, partner).timeout(key.protocol, timeouts, crowded);
        direction == Direction::Request && flow::idle(flow, partner, now) >= timeout
    });
    if expired && flows::retire(key, flow, token) { None } else { Some(direction) }
}
