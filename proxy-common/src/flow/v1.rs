//! Version 1 of the flow table, and how its flows become today's.
//!
//! Version 1 has an entry for each direction: "a packet with this key becomes that". A masqueraded
//! connection is two such pairs, one for the DNAT and one for the SNAT.

use super::{
    Close, Flow, FlowKey, FlowKind, Half, Hook, Masquerade, Progress, Seq, Token, TupleState,
};
use crate::{
    base::net::{IfIndex, Protocol, Seconds},
    choice, layout,
    node::Epoch,
    service::ServiceId,
};

/// The importer takes keys as a packet, whose first bytes the kernel takes for an Ethernet header.
pub const BATCH_HEADER: u32 = 16;

choice! {
    pub enum Kind {
        Service,
        Masquerade,
        FromNode,
        Guard,
    }
}

choice! {
    pub enum Direction {
        Request,
        Reply,
    }
}

choice! {
    pub enum State {
        Silent,
        Opening,
        Open,
        Clashed,
    }
}

choice! {
    /// How one direction claims to have ended, whether or not it has.
    pub enum Ending {
        None,
        Fin,
        Reset,
    }
}

layout! {
    pub struct Entry [88] {
        /// What packets become. The other direction's key is `to.answer()`.
        pub to: FlowKey,
        pub service: ServiceId,
        /// Both entries of a pair have the same token. Whoever swaps it for zero may delete them.
        pub token: Token,
        pub created: Seconds,
        pub last_seen: Seconds,
        pub epoch: Epoch,
        pub origin: IfIndex,
        /// What this direction last acknowledged. While it is opening, its SYN's sequence number.
        pub ack: Seq,
        /// The sequence number after this direction's last segment, even if that was a
        /// retransmission.
        pub next: Seq,
        /// The sequence number of `ending`.
        pub end: Seq,
        pub kind: Kind,
        pub direction: Direction,
        pub state: State,
        pub ending: Ending,
        pub masquerade: bool,
        pub fast: bool,
        pub _pad: u16,
    }
}

impl Entry {
    pub fn is_first(&self) -> bool {
        self.direction == Direction::Request && self.kind != Kind::Masquerade
    }

    /// Turns this entry's key into that of the next entry on the way to its connection's first: the
    /// request of the DNAT. Returns false if this is that entry.
    pub fn lead_to_first(&self, key: &mut FlowKey) -> bool {
        if self.direction == Direction::Reply {
            key.set_to_answer(&self.to);
        } else if self.kind == Kind::Masquerade {
            (key.src, key.dst) = (key.dst, key.src);
            (key.src_port, key.dst_port) = (key.dst_port, key.src_port);
        } else {
            return false;
        }
        true
    }

    /// Writes the key of the SNAT's request, for a connection's first entry.
    pub fn masquerade_key(&self, key: &mut FlowKey) {
        *key = self.to;
        key.hook = Hook::Egress;
    }

    #[inline(never)]
    fn convert(&self, peer: &Self, half: &mut Half) {
        let is_tcp = self.to.protocol == Protocol::Tcp;
        let (is_open, is_peer_open) = (self.state == State::Open, peer.state == State::Open);
        let after = |seq: Seq, count: u32| Seq { number: seq.number.wrapping_add(count) };
        (half.last_seen, half.ack, half.next) = (self.last_seen, self.ack, self.next);
        // Version 1 kept the last segment's end and not the highest, and no SYN's end at all.
        half.is_loose = is_tcp;
        if is_open {
            (half.progress, half.mark) = (Progress::Open, after(self.next, u32::MAX));
        } else if self.state == State::Opening {
            (half.progress, half.mark) = (Progress::SynSent, self.ack);
            (half.next, half.ack) = (after(self.ack, 1), after(peer.next, u32::MAX));
        }
        if is_tcp && is_peer_open && peer.ack.number.wrapping_sub(half.next.number) as i32 > 0 {
            half.next = peer.ack;
        }
        match self.ending {
            // Who closed first is not known, and keeping a port a little longer is harmless.
            Ending::Fin => (half.close, half.mark) = (Close::Active, self.end),
            Ending::Reset => {
                half.has_reset = self.state == State::Silent
                    || self.end == self.next
                    || (is_peer_open && self.end == peer.ack);
            }
            Ending::None => {}
        }
        // If nothing has come back for this long, nothing will.
        half.awaits_answer = is_tcp && self.last_seen.since(peer.last_seen) > Seconds::new(10);
    }
}

impl Flow {
    /// Fills in the flow from a DNAT pair, whose request has the key `self.original`.
    pub fn import(&mut self, request: &Entry, reply: &Entry) {
        self.translated = request.to;
        (self.service, self.created) = (request.service, request.created);
        (self.epoch, self.origin, self.fast) = (request.epoch, request.origin, request.fast);
        self.kind = match request.kind {
            Kind::Service => FlowKind::Forwarded,
            Kind::FromNode => FlowKind::FromNode,
            Kind::Masquerade | Kind::Guard => FlowKind::NullBinding,
        };
        if request.kind == Kind::Service && request.masquerade {
            self.masquerade = Masquerade::Pending;
        }
        if request.state == State::Clashed {
            self.tuple_state = TupleState::Collided;
        }
        request.convert(reply, &mut self.request);
        reply.convert(request, &mut self.reply);
    }

    /// Takes the SNAT from the request of its pair.
    pub fn import_masquerade(&mut self, request: &Entry) {
        (self.snat.addr, self.snat.port) = (request.to.src, request.to.src_port);
        self.masquerade = Masquerade::Bound;
        if request.state == State::Clashed {
            self.tuple_state = TupleState::Collided;
        }
    }
}
