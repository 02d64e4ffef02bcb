//! One connection, and what becomes of its packets.
//!
//! A client at 192.0.2.9:4000 connects to the NodePort 192.0.2.1:30080:
//!
//! | Field | Request |
//! |---|---|
//! | `original`, on the client's wire | 192.0.2.9:4000 → 192.0.2.1:30080 |
//! | `translated`, for routing and netfilter | 192.0.2.9:21000 → 10.1.1.7:8080 |
//! | From `snat`, on the backend's wire | 192.0.2.1:21000 → 10.1.1.7:8080 |

use super::{FlowKey, Half, Hook, Syn};
use crate::{
    base::net::{Addr, IfIndex, Peer, Seconds},
    choice, layout,
    node::Epoch,
    service::ServiceId,
};

layout! {
    /// A record's key. It is free for another flow as soon as this one is retired.
    pub struct FlowId [4] {
        pub id: u32,
    }
}

layout! {
    /// Tells a flow from earlier ones with its id or its memory, and is its lock.
    ///
    /// The lowest bit is set while one processor opens, extends, moves or retires the flow. Packets
    /// go on using it meanwhile. All bits are zero once it is retired.
    pub struct Token [4] {
        pub token: u32,
    }
}

impl Token {
    pub const RETIRED: Self = Self { token: 0 };

    /// Unlocked, and never [`Self::RETIRED`].
    pub fn new(random: u32) -> Self {
        Self { token: random & !1 | 2 }
    }

    pub fn locked(self) -> Self {
        Self { token: self.token | 1 }
    }

    pub fn unlocked(self) -> Self {
        Self { token: self.token & !1 }
    }

    /// Neither locked nor retired.
    pub fn is_at_rest(self) -> bool {
        self.token & 3 == 2
    }
}

layout! {
    /// The flow that a tuple belongs to.
    pub struct Owner [8] {
        pub flow: FlowId,
        /// Unlocked.
        pub token: Token,
    }
}

choice! {
    pub enum FlowKind {
        /// The flow arrived for a frontend. Ingress does the DNAT, and egress any SNAT.
        Forwarded,
        /// The node itself sent the flow to a frontend. Egress does both, and routes it anew.
        FromNode,
        /// The flow is not for a Service. It reserves its reply tuple, as conntrack's null binding
        /// does, and gets another source port if a flow has that tuple already.
        NullBinding,
        /// The flow's requests are encapsulated for the backend's node, and its replies never come
        /// here.
        Encapsulated,
        /// As `Forwarded` without SNAT, and its requests may also arrive encapsulated.
        Direct,
    }
}

choice! {
    /// SNAT at egress, where routing has chosen the device and so the address.
    pub enum Masquerade {
        Never,
        /// No packet has reached egress yet.
        Pending,
        Bound,
    }
}

choice! {
    /// What is known of the tuple that the backend sees.
    pub enum TupleState {
        /// No flow had the tuple. A connection that is none of ours may.
        New,
        /// The tuple was taken from an ended flow, so the backend may still have it in TIME-WAIT.
        Reused,
        /// The backend answered from a connection that is none of ours.
        Collided,
    }
}

layout! {
    pub struct Flow [192] {
        /// The client's packets as they arrive, and the hook at which they do.
        pub original: FlowKey,
        /// The client's packets after the DNAT at that hook.
        pub translated: FlowKey,
        /// The requests' source after egress, once `masquerade` is bound. An `Encapsulated` flow
        /// has the address of the backend's node here.
        pub snat: Peer,
        pub service: ServiceId,
        pub request: Half,
        pub reply: Half,
        pub id: FlowId,
        pub token: Token,
        pub created: Seconds,
        /// When the backend and the source address were last known to be good.
        pub epoch: Epoch,
        /// Where replies must meet the stack: the device by which a `FromNode` flow first tried to
        /// leave, or the node's own on a switch that would take them past it. For a `Direct` flow,
        /// the device that leads to the client. Otherwise zero.
        pub origin: IfIndex,
        pub kind: FlowKind,
        pub masquerade: Masquerade,
        pub tuple_state: TupleState,
        /// Whether the flow is redirected past the host's stack. That never changes, because
        /// conntrack could make no sense of half a connection.
        pub fast: bool,
        /// A SYN that disagrees with the tracked handshake.
        pub other_syn: Syn,
    }
}

/// What a hook does to a packet of a flow.
#[repr(u8)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Step {
    /// A request goes from `original` to `translated`.
    #[default]
    Dnat,
    /// A request at egress gets the source `snat`.
    Snat,
    /// A reply at ingress gets its destination back.
    ReverseSnat,
    /// A reply becomes the answer to `original`.
    ReverseDnat,
    /// Nothing: a request at egress, of a flow without SNAT.
    PassRequest,
    /// Nothing: a reply at ingress, of a flow without SNAT.
    PassReply,
}

impl Step {
    pub fn rewrites(self) -> bool {
        self != Self::PassRequest && self != Self::PassReply
    }
}

impl Flow {
    /// Resets this to a flow that translates nothing. It works in place, because a BPF program's
    /// stack has no room for a copy.
    pub fn reset(&mut self, original: &FlowKey, kind: FlowKind, now: Seconds) {
        // The search for a free id starts from the last one.
        let id = self.id;
        *self = Self::default();
        self.id = id;
        self.original = *original;
        self.translated = *original;
        (self.kind, self.created) = (kind, now);
        (self.request.last_seen, self.reply.last_seen) = (now, now);
    }

    pub fn owner(&self) -> Owner {
        Owner { flow: self.id, token: self.token.unlocked() }
    }

    /// The client as the backend sees it.
    pub fn source_at_backend(&self) -> Peer {
        if self.masquerade == Masquerade::Bound { self.snat } else { self.translated.source() }
    }

    /// The node's address that stands in for the client's, if one does.
    pub fn snat_address(&self) -> Option<&Addr> {
        if self.masquerade == Masquerade::Bound {
            return Some(&self.snat.addr);
        }
        (self.translated.src != self.original.src).then_some(&self.translated.src)
    }

    /// The step that applies to a packet, if it is this flow's.
    pub fn step_for(&self, packet: &FlowKey) -> Option<Step> {
        let Self { original, translated, snat, .. } = self;
        let (client, backend) =
            ((&translated.src, translated.src_port), (&translated.dst, translated.dst_port));
        let is_first_hook = packet.hook == original.hook;
        // Only a forwarded flow crosses both hooks in both directions.
        let is_forwarded = original.hook == Hook::Ingress;
        if packet.protocol != original.protocol {
            None
        } else if !is_first_hook {
            if packet.goes(backend, client) {
                Some(Step::ReverseDnat)
            } else {
                (is_forwarded && packet.goes(client, backend)).then(|| self.request_at_egress())
            }
        } else if packet
            .goes((&original.src, original.src_port), (&original.dst, original.dst_port))
        {
            Some(Step::Dnat)
        } else if self.masquerade == Masquerade::Bound {
            packet.goes(backend, (&snat.addr, snat.port)).then_some(Step::ReverseSnat)
        } else {
            (is_forwarded && packet.goes(backend, client)).then_some(Step::PassReply)
        }
    }

    /// The one step that takes a forwarded packet to where `step` and the egress hook would. `None`
    /// while that hook has yet to bind the SNAT.
    pub fn step_through_egress(&self, step: Step) -> Option<Step> {
        match (step, self.masquerade) {
            (Step::Dnat, Masquerade::Never) => Some(Step::Dnat),
            (Step::Dnat, Masquerade::Pending) => None,
            (Step::Dnat, Masquerade::Bound) => Some(Step::Snat),
            _ => Some(Step::ReverseDnat),
        }
    }

    fn request_at_egress(&self) -> Step {
        if self.masquerade == Masquerade::Never { Step::PassRequest } else { Step::Snat }
    }

    /// Writes the addresses and ports that a packet has after `step`.
    pub fn apply(&self, step: Step, to: &mut FlowKey) {
        match step {
            Step::Dnat | Step::Snat | Step::PassRequest => *to = self.translated,
            Step::ReverseSnat | Step::PassReply => to.set_to_answer(&self.translated),
            Step::ReverseDnat => to.set_to_answer(&self.original),
        }
        if step == Step::Snat {
            (to.src, to.src_port) = (self.snat.addr, self.snat.port);
        }
    }

    /// Writes one of the tuples by which the flow is found.
    pub fn tuple(&self, which: Tuple, key: &mut FlowKey) {
        match which {
            Tuple::Original => *key = self.original,
            Tuple::Reply | Tuple::MasqueradedReply => key.set_to_answer(&self.translated),
        }
        if which == Tuple::MasqueradedReply {
            (key.dst, key.dst_port, key.hook) = (self.snat.addr, self.snat.port, Hook::Ingress);
        }
    }
}

/// The tuples that a flow owns. A request at egress is found as the reverse of `Reply`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Tuple {
    #[default]
    Original,
    /// The answer to `translated`.
    Reply,
    /// The answer to a masqueraded request.
    MasqueradedReply,
}
