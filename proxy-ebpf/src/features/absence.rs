//! A node without its agent: new pods get no packet programs, and kube-proxy may have come back.

use proxy_common::{
    base::platform::{Platform, Shared},
    features::absence::AGENT_PRIORITY,
    node::{NodeSettings, nat::Engine},
};

use crate::{
    kernel::{Clock, Kernel, Lookup, Netns, Single, Skb, Socket, global},
    maps::{DEVICES, HEARTBEAT, SETTINGS, SUCCESSOR},
};

/// Whether a socket's pod has come after the agent went, so that only its socket can be served.
/// With the conntrack engine, our nftables rules serve such a pod.
#[inline(never)]
pub fn lacks_packet_programs(socket: Socket) -> bool {
    let has_own_table = SETTINGS.value().is_some_and(|it| it.view().nat.engine == Engine::Bpf);
    let may_translate =
        |it: &NodeSettings| it.translate_pod_sockets && socket.netns() != it.node_netns;
    let lacks_programs =
        |netns: Netns| netns.device().is_some_and(|(it, _)| DEVICES.find(&it.peer()).is_none());
    has_own_table
        && HEARTBEAT.value().is_some_and(|it| it.view().has_stopped(Kernel.now()))
        && SETTINGS.value().is_some_and(|it| may_translate(&it.view().node))
        && socket.namespace().is_some_and(lacks_programs)
}

/// Whether kube-proxy was in charge of new flows when a packet program last looked.
#[inline(never)]
pub fn has_successor() -> bool {
    let values = SUCCESSOR.value().zip(HEARTBEAT.value());
    values.is_some_and(|(successor, heartbeat)| successor.view().is_in_charge(heartbeat.view()))
}

/// [`has_successor`], after another look if one is due. While an agent runs this makes no call.
pub fn finds_successor(skb: Skb, clock: &mut Clock) -> bool {
    HEARTBEAT.value().is_some_and(|it| it.view().has_stopped(clock.now()))
        && look_for_successor(skb)
}

global! {
    fn look_for_successor(skb: Skb) -> bool {
        let Some((successor, heartbeat)) = SUCCESSOR.value().zip(HEARTBEAT.value()) else {
            return false;
        };
        let (heartbeat, now) = (heartbeat.view(), Kernel.now());
        if successor.view().looked_at != now {
            let priority = skb.listener_priority(&heartbeat.health);
            let is_listening = priority.is_some_and(|priority| priority != AGENT_PRIORITY);
            successor.write(|successor| successor.note(heartbeat.beat, is_listening, now));
        }
        successor.view().is_in_charge(heartbeat)
    }
}
