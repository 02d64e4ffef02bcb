//! The NAT engine of the packet path, and the facts about the node that it depends on.

use crate::{
    base::net::{Family, Seconds},
    choice, layout,
};

choice! {
    /// Whether a connection is translated once in its socket, or packet by packet.
    pub enum Path {
        Socket,
        Packet,
    }
}

choice! {
    /// Who remembers a flow's translation, and applies it to the flow's packets.
    pub enum Engine {
        /// Our own flow table.
        Bpf,
        /// Netfilter's conntrack. Our programs only choose the backend, and tag the packet.
        Conntrack,
    }
}

layout! {
    pub struct NatSettings [24] {
        /// A random number that proves that a packet's marks are ours, and seeds the digests of
        /// flows.
        pub secret: u64,
        /// The engine of new flows, unless one needs ours.
        pub engine: Engine,
        /// Whether conntrack may hold flows of ours, as it does for a while after a change of engine.
        pub consults_conntrack: bool,
        pub fast_path: bool,
        /// Whether any address is in `ipsec_peers`.
        pub has_ipsec: bool,
        /// Whether netfilter sees the frames that pass between two ports of a switch.
        pub filters_switched_v4: bool,
        pub filters_switched_v6: bool,
        /// Whether the node reaches a switch through a veth, after which its packets look forwarded.
        pub has_veth_gateway: bool,
        /// Whether any device has several subnets in one family, so that its masquerade has a choice.
        pub has_second_subnet: bool,
        /// Whether any device may be in `xdp_devices`.
        pub has_xdp: bool,
        /// Whether the node has a bridge, or Open vSwitch.
        pub has_switch: bool,
        pub _pad: [u8; 2],
        /// Until this time, conntrack may have UDP entries for backends that have gone.
        pub has_stale_entries_until: Seconds,
    }
}

impl NatSettings {
    /// Whether our table may masquerade a new flow, and so must know which source ports are taken.
    pub fn masquerades_in_table(&self) -> bool {
        self.engine == Engine::Bpf
            || self.fast_path
            || self.has_xdp
            || (self.has_switch && (self.filters_switched_v4 || self.filters_switched_v6))
    }

    pub fn filters_switched(&self, family: Family) -> bool {
        match family {
            Family::V4 => self.filters_switched_v4,
            Family::V6 => self.filters_switched_v6,
        }
    }
}

/// The source address of frames that the programs send through the stack in one direction only.
/// Conntrack would find half a connection invalid, so the agent's table exempts them.
pub const UNTRACKED_MAC: [u8; 6] = *b"\x02kep\0\0";
