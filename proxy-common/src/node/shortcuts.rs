//! Which parts of netfilter the programs may bypass, because no rule on the node depends on them.

use crate::{base::net::Family, choice, layout};

choice! {
    /// A way of serving a flow that spares it some of netfilter's work.
    pub enum Shortcut {
        /// The offload, for flows that conntrack has seen answered.
        Offload,
        /// The offload, for UDP flows without an answer.
        OffloadUnanswered,
        /// The offload, for flows that conntrack leaves alone.
        OffloadUntracked,
        /// The socket path, for pods.
        #[strum(serialize = "socket_path")]
        Socket,
        /// Our own table, for flows that netfilter would lose on a switch.
        #[strum(serialize = "switched_flows")]
        SwitchedFlow,
        /// Our own table, for sockets that are bound to a loopback address.
        #[strum(serialize = "localhost_flows")]
        LocalhostFlow,
    }
}

impl Shortcut {
    pub fn is_offload(self) -> bool {
        self <= Self::OffloadUntracked
    }
}

choice! {
    pub enum Permit {
        Withheld,
        /// Permitted by an analysis of the rules, which holds only while an agent follows their
        /// changes.
        Granted,
        /// Permitted by the operator's flag.
        Forced,
    }
}

impl Permit {
    pub fn holds(self, is_agent_running: impl FnOnce() -> bool) -> bool {
        self == Self::Forced || (self == Self::Granted && is_agent_running())
    }
}

layout! {
    /// Counts the changes of the node's rules. It wraps around.
    pub struct Generation [1] {
        pub number: u8,
    }
}

layout! {
    /// The kernel's `gencursor`, a bit that each transaction of nftables flips.
    pub struct GenCursor [1] {
        pub bit: u8,
    }
}

impl GenCursor {
    /// A namespace starts with generation 1 and cursor 0.
    pub fn of_nftables_generation(id: u32) -> Self {
        Self { bit: u8::from(id.is_multiple_of(2)) }
    }
}

layout! {
    pub struct Shortcuts [13] {
        pub offload: Permit,
        pub offload_unanswered: Permit,
        pub offload_untracked: Permit,
        pub socket_path: Permit,
        pub switched_flows: Permit,
        pub localhost_flows: Permit,
        /// A lease ends with the generation in which it was granted.
        pub generation: Generation,
        /// After the last transaction that the agent has heard of.
        pub cursor: GenCursor,
        /// False from a change of the rules until they have been analysed.
        pub is_current: bool,
        /// Whether a rule keeps conntrack running.
        pub tracks_v4: bool,
        pub tracks_v6: bool,
        /// By family: how many netfilter hooks a namespace has before anyone adds a rule.
        pub initial_hooks: [u8; 2],
    }
}

impl Shortcuts {
    pub fn permit(mut self, shortcut: Shortcut) -> Permit {
        *self.permit_mut(shortcut)
    }

    pub fn permit_mut(&mut self, shortcut: Shortcut) -> &mut Permit {
        match shortcut {
            Shortcut::Offload => &mut self.offload,
            Shortcut::OffloadUnanswered => &mut self.offload_unanswered,
            Shortcut::OffloadUntracked => &mut self.offload_untracked,
            Shortcut::Socket => &mut self.socket_path,
            Shortcut::SwitchedFlow => &mut self.switched_flows,
            Shortcut::LocalhostFlow => &mut self.localhost_flows,
        }
    }

    pub fn tracks(&self, family: Family) -> bool {
        if family == Family::V4 { self.tracks_v4 } else { self.tracks_v6 }
    }
}

/// What keeps a shortcut off, in words and padded with zeros. Only tools read it.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Observer {
    pub text: [u8; 256],
}
