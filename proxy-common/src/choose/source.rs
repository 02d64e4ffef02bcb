//! The source address that a backend sees on the packet path.

use super::{Choice, Tables, local_address};
use crate::{
    base::net::{Addr, Family, IfIndex},
    service::{Client, Treatment},
};

/// How a flow crosses the node. Its devices are those that routes name.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Route {
    /// The gateway, or else the backend itself.
    pub next_hop: Addr,
    /// Where the flow arrived, or where the node's own first tried to leave.
    pub entry: IfIndex,
    /// Towards the backend: the loopback device for the node itself, and `entry` if nothing tells.
    pub exit: IfIndex,
    /// Whether the flow arrived by a port of a switch.
    pub is_switched: bool,
    /// Whether the flow arrived by a device that has the XDP program.
    pub has_xdp: bool,
}

impl Route {
    /// The address that netfilter's masquerade would choose: the exit's own beside the next hop.
    #[inline(never)]
    pub fn masquerade_address(&self, tables: impl Tables, backend: &Addr) -> Option<Addr> {
        let family = backend.family();
        // IPv6 chooses by the destination, and its gateways are link-local.
        let neighbour = if family == Family::V4 { &self.next_hop } else { backend };
        tables
            .address_beside(self.exit, neighbour)
            .or_else(|| tables.device(self.exit, |device| *device.source(family)))
    }

    /// Whether the backend is beyond a gateway or a tunnel, on a device other than `entry`.
    fn leaves_by_other_device(&self, tables: impl Tables, backend: &Addr) -> bool {
        self.exit != self.entry
            && (self.next_hop != *backend
                || tables.device(self.exit, |device| device.ethernet) == Some(false))
    }
}

/// Whether the client's address is kept, and why.
#[repr(u8)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Source {
    #[default]
    Kept,
    /// Kept although the policy asks for SNAT: the packets never leave the node.
    BackendOnNode,
    /// Masqueraded, so that replies come back through this node.
    Policy,
    /// Masqueraded: a backend that reaches itself would answer itself, past the reverse translation.
    Hairpin,
    /// Masqueraded: routing gave the node's socket a source that suits only the frontend. The CNI
    /// would mend that on the way into its tunnel, but its rules have run before we translate.
    Unreachable,
    /// Masqueraded: a switch would take the answers to the client, past netfilter.
    Switched,
}

impl Source {
    pub fn of(
        tables: impl Tables,
        Choice { client: from, backend: to, .. }: &Choice,
        frontend: &Addr,
        route: &Route,
        (client, treatment): (Client, Treatment),
    ) -> Self {
        let (from, to) = (&from.addr, &to.addr);
        let source = if treatment.masquerade {
            Self::Policy
        } else if from == to {
            Self::Hairpin
        } else if client == Client::Node
            && (from == frontend || from.is_loopback() || route.leaves_by_other_device(tables, to))
        {
            Self::Unreachable
        } else {
            return Self::Kept;
        };
        let stays = client != Client::Node && local_address(tables, to).is_some();
        if stays { Self::BackendOnNode } else { source }
    }

    /// For a flow that netfilter forwards, whose route does not matter. Netfilter masquerades
    /// nothing that stays on the node.
    pub fn of_forwarded(choice: &Choice, treatment: Treatment) -> Self {
        match treatment.masquerade {
            true => Self::Policy,
            false if choice.client.addr == choice.backend.addr => Self::Hairpin,
            false => Self::Kept,
        }
    }

    pub fn is_masqueraded(self) -> bool {
        self != Self::Kept && self != Self::BackendOnNode
    }
}
