//! A node without its agent: new pods get no packet programs, and kube-proxy may have come back.

use proxy_common::{
    base::platform::{Platform, Shared},
    features::absence::AGENT_PRIORITY,
};

use crate::{
    kernel::{Kernel, Lookup, Single, Skb, Socket, global},
    maps::{FIRST_CALLS, HEARTBEAT, SETTINGS, SUCCESSOR},
};

/// Whether a socket's pod may have come after the agent went, so that only its socket can be served.
#[inline(never)]
pub fn is_stranded(socket: Socket) -> bool {
    let Some((heartbeat, settings)) = HEARTBEAT.value().zip(SETTINGS.value()) else { return false };
    let (heartbeat, netns) = (heartbeat.view(), socket.netns());
    if netns == settings.view().node_netns || !settings.view().translate_pod_sockets {
        return false;
    }
    let first_call = FIRST_CALLS.copy_of(&netns).unwrap_or_else(|| {
        let beat = heartbeat.beat;
        let _ = FIRST_CALLS.insert(netns, beat, 0);
        beat
    });
    heartbeat.has_missed(first_call, Kernel.now())
}

/// Whether kube-proxy was in charge of new flows when a packet program last looked.
#[inline(never)]
pub fn has_successor() -> bool {
    let values = SUCCESSOR.value().zip(HEARTBEAT.value());
    values.is_some_and(|(successor, heartbeat)| successor.view().is_in_charge(heartbeat.view()))
}

global! {
    /// [`has_successor`], after another look if one is due.
    pub fn finds_successor(skb: Skb) -> bool {
        let Some((successor, heartbeat)) = SUCCESSOR.value().zip(HEARTBEAT.value()) else {
            return false;
        };
        let (heartbeat, now) = (heartbeat.view(), Kernel.now());
        if !heartbeat.has_stopped(now) {
            return false;
        }
        if successor.view().looked_at != now {
            let priority = skb.listener_priority(&heartbeat.health);
            let is_listening = priority.is_some_and(|priority| priority != AGENT_PRIORITY);
            successor.write(|successor| successor.note(heartbeat.beat, is_listening, now));
        }
        successor.view().is_in_charge(heartbeat)
    }
}
