//! The state machine: what a connection's packets say about it.
//!
//! Anyone can forge a packet, so a TCP segment counts only if its numbers fit what both ends have
//! sent. One that does not is still translated: validating it is its receiver's job.

use super::{Flow, FlowKind, Step, TupleState};
use crate::{
    base::net::{Protocol, Seconds},
    choice, layout,
};

layout! {
    /// A TCP sequence number, or an SCTP verification tag, in host byte order.
    pub struct Seq [4] {
        pub number: u32,
    }
}

/// How far a reordered segment may lag behind: one GSO packet.
const REORDERING: u32 = 1 << 16;
/// How much data may have been lost on its way here, or have gone unseen.
const UNSEEN: u32 = 1 << 26;

impl Seq {
    fn plus(self, count: u32) -> Self {
        Self { number: self.number.wrapping_add(count) }
    }

    pub fn minus(self, count: u32) -> Self {
        Self { number: self.number.wrapping_sub(count) }
    }

    /// Whether the number lies from `first` to `last`, both included.
    fn is_within(self, first: Self, last: Self) -> bool {
        self.number.wrapping_sub(first.number) <= last.number.wrapping_sub(first.number)
    }

    fn is_after(self, other: Self) -> bool {
        self.number.wrapping_sub(other.number) as i32 > 0
    }

    fn advance_to(&mut self, other: Self) {
        if other.is_after(*self) {
            *self = other;
        }
    }
}

choice! {
    /// What a packet means for its flow. SCTP chunks map to the nearest TCP flags.
    pub enum Signal {
        /// Nothing: a later fragment, or TCP without flags.
        None,
        Datagram,
        Syn,
        SynAck,
        Ack,
        Fin,
        Reset,
    }
}

layout! {
    pub struct Segment [16] {
        pub seq: Seq,
        pub ack: Seq,
        /// The sequence number that follows the segment.
        pub next: Seq,
        pub signal: Signal,
        pub _pad: [u8; 3],
    }
}

layout! {
    /// The sequence numbers that a SYN and its data take. Zeros stand for no SYN.
    pub struct Syn [8] {
        pub seq: Seq,
        pub next: Seq,
    }
}

impl Syn {
    fn is_acknowledged_by(self, ack: Seq) -> bool {
        self.seq != self.next && ack.is_within(self.seq.plus(1), self.next)
    }
}

choice! {
    /// How far one end has come in the handshake.
    pub enum Progress {
        Silent,
        SynSent,
        Open,
    }
}

choice! {
    /// Whether one end has sent a FIN.
    pub enum Close {
        None,
        /// The end sent its FIN before it had acknowledged the other's, so it will go through
        /// TIME-WAIT.
        Active,
        Passive,
    }
}

layout! {
    /// What one end of a connection has sent.
    pub struct Half [24] {
        pub last_seen: Seconds,
        /// The sequence number after the last byte that this end sent. For SCTP, the tag of its
        /// packets.
        pub next: Seq,
        /// What this end has acknowledged. Until it does, the sequence number of the peer's SYN.
        pub ack: Seq,
        /// The sequence number of this end's SYN, or once it has closed, the one after its FIN.
        pub mark: Seq,
        pub progress: Progress,
        pub close: Close,
        pub has_reset: bool,
        /// Whether nothing has come back since this end last sent data or a FIN.
        pub awaits_answer: bool,
        /// Whether `next` may be too low, because an earlier layout did not keep it.
        pub is_loose: bool,
        pub _pad: [u8; 3],
    }
}

impl Half {
    /// Whether this end's FIN is acknowledged.
    pub(super) fn has_finished(&self, peer: &Self) -> bool {
        self.close != Close::None && self.mark == peer.ack
    }

    /// Whether this end is retransmitting to a peer that says nothing.
    pub(super) fn is_unacknowledged(&self, peer: &Self) -> bool {
        self.awaits_answer && self.next != peer.ack
    }

    /// Whether `ack` answers this end's SYN, with or without the data that came in it.
    fn is_syn_acknowledged_by(&self, ack: Seq) -> bool {
        self.progress != Progress::Silent && ack.is_within(self.mark.plus(1), self.sent(false))
    }

    /// How far this end may have sent. We miss the tail of a fragmented segment, and now and then
    /// an update that two processors make at once, so an end that `is_trusted` may know better.
    fn sent(&self, is_trusted: bool) -> Seq {
        self.next.plus(if is_trusted || self.is_loose { UNSEEN } else { 0 })
    }

    fn restart(&mut self, syn: Syn, ack: Seq) {
        let (last_seen, progress) = (self.last_seen, Progress::Open);
        *self = Self { last_seen, progress, mark: syn.seq, next: syn.next, ack, ..Self::default() };
    }

    fn send_tcp(&mut self, peer: &mut Self, segment: &Segment) {
        peer.awaits_answer = false;
        match segment.signal {
            Signal::Ack | Signal::Fin if self.is_acceptable(peer, segment) => {
                self.accept(peer, segment);
            }
            Signal::Syn if self.progress == Progress::Silent => {
                (self.progress, self.mark, self.next) =
                    (Progress::SynSent, segment.seq, segment.next);
            }
            Signal::SynAck if self.is_new_syn_ack(peer, segment) => {
                (self.progress, self.mark) = (Progress::Open, segment.seq);
                (self.next, self.ack) = (segment.next, segment.ack);
                if peer.progress != Progress::Open {
                    peer.ack = segment.seq;
                }
            }
            Signal::Reset => self.has_reset |= self.is_genuine_reset(peer, segment),
            _ => {}
        }
    }

    /// A backend that sends SYN cookies may answer a repeated SYN with another number.
    fn is_new_syn_ack(&self, peer: &Self, segment: &Segment) -> bool {
        let is_repeat = peer.progress == Progress::Open || peer.ack == segment.seq;
        !(self.progress == Progress::Open && is_repeat) && peer.is_syn_acknowledged_by(segment.ack)
    }

    /// Whether a segment acknowledges only what the peer has sent, and stands where this end could.
    fn is_acceptable(&self, peer: &Self, segment: &Segment) -> bool {
        let (oldest, is_trusted) = match self.progress {
            Progress::Open => (self.ack.minus(REORDERING), segment.seq == self.next),
            // A spoofed flood cannot see the SYN-ACK, and so never gets further.
            Progress::SynSent if peer.progress == Progress::Open => (self.ack.plus(1), false),
            _ => return false,
        };
        segment.ack.is_within(oldest, peer.sent(is_trusted))
            && segment.seq.is_within(peer.ack.minus(REORDERING), self.next.plus(UNSEEN))
    }

    fn accept(&mut self, peer: &mut Self, segment: &Segment) {
        self.progress = Progress::Open;
        self.ack.advance_to(segment.ack);
        self.next.advance_to(segment.next);
        peer.next.advance_to(segment.ack);
        self.awaits_answer |= segment.seq != segment.next;
        // An end that talks on has sent no reset, and no FIN before this data.
        self.has_reset = false;
        if segment.signal == Signal::Fin {
            if self.close == Close::None {
                self.close = if peer.has_finished(self) { Close::Passive } else { Close::Active };
            }
            self.mark = segment.next;
        } else if self.close != Close::None && segment.next.is_after(self.mark) {
            self.close = Close::None;
        }
    }

    /// A real reset answers the SYN, or stands within the data that is outstanding, however much
    /// that is. If its receiver has not got that far, a challenge ACK brings an exact one.
    fn is_genuine_reset(&self, peer: &Self, segment: &Segment) -> bool {
        match self.progress {
            Progress::Silent => peer.is_syn_acknowledged_by(segment.ack),
            Progress::SynSent => segment.seq.is_within(self.mark.plus(1), self.next),
            Progress::Open => segment.seq.is_within(peer.ack, self.next),
        }
    }

    /// The verification tag stands in for sequence numbers: it is what a forger must guess.
    fn send_sctp(&mut self, peer: &Self, segment: &Segment) {
        let tag = segment.seq;
        let is_own = self.progress == Progress::Open && tag == self.next;
        match segment.signal {
            Signal::Syn if self.progress == Progress::Silent => {
                (self.progress, self.mark) = (Progress::SynSent, tag);
            }
            Signal::Ack if is_own || self.progress != Progress::Open => {
                (self.progress, self.next, self.has_reset) = (Progress::Open, tag, false);
            }
            Signal::Reset => {
                let is_reflected = peer.progress == Progress::Open && tag == peer.next;
                let refuses = self.progress == Progress::Silent && tag == peer.mark;
                self.has_reset |= is_own || is_reflected || refuses;
            }
            _ => {}
        }
    }
}

impl Flow {
    /// Notes a packet. Each direction counts at one step only, that of the DNAT.
    pub fn track(&mut self, step: Step, segment: &Segment, now: Seconds) {
        if self.kind == FlowKind::Encapsulated {
            return self.track_one_way(segment, now);
        }
        if step == Step::ReverseDnat && self.is_collision(segment) {
            self.tuple_state = TupleState::Collided;
            return;
        }
        if self.original.protocol == Protocol::Tcp
            && (self.request.progress != Progress::Open
                || matches!(segment.signal, Signal::Syn | Signal::SynAck))
        {
            self.track_other_syn(step, segment);
        }
        let (sender, peer) = match step {
            Step::Dnat => (&mut self.request, &mut self.reply),
            Step::ReverseDnat => (&mut self.reply, &mut self.request),
            _ => return,
        };
        sender.last_seen = now;
        match self.original.protocol {
            Protocol::Tcp => sender.send_tcp(peer, segment),
            Protocol::Udp => sender.progress = Progress::Open,
            Protocol::Sctp => sender.send_sctp(peer, segment),
        }
    }

    /// As [`Self::track`], in far less code, for a datagram or the next segment of an established
    /// flow. Returns false, and does nothing, for any other packet.
    pub fn track_usual(&mut self, step: Step, segment: &Segment, now: Seconds) -> bool {
        let (sender, peer) = match step {
            Step::Dnat => (&mut self.request, &mut self.reply),
            _ => (&mut self.reply, &mut self.request),
        };
        let is_next = segment.signal == Signal::Ack
            && self.original.protocol == Protocol::Tcp
            && self.kind != FlowKind::Encapsulated
            && (sender.close, segment.seq) == (Close::None, sender.next);
        let is_usual = (sender.progress, peer.progress) == (Progress::Open, Progress::Open)
            && (is_next || segment.signal == Signal::Datagram);
        if is_usual {
            sender.last_seen = now;
        }
        if is_usual && is_next {
            sender.send_tcp(peer, &Segment { signal: Signal::Ack, ..*segment });
        }
        is_usual
    }

    /// Tracks a flow whose replies bypass this node. Only the client's numbers can be checked, and
    /// the backend is taken to agree with them.
    fn track_one_way(&mut self, segment: &Segment, now: Seconds) {
        let Self { request, reply, .. } = self;
        (request.last_seen, reply.last_seen) = (now, now);
        if request.progress == Progress::Silent {
            (request.progress, request.mark) = (Progress::SynSent, segment.seq);
            request.next = segment.next;
        }
        let fits = segment.seq.is_within(request.next.minus(UNSEEN), request.next.plus(UNSEEN));
        match segment.signal {
            Signal::Datagram => {
                (request.progress, reply.progress) = (Progress::Open, Progress::Open)
            }
            Signal::Ack | Signal::Fin if fits => {
                (request.progress, reply.progress) = (Progress::Open, Progress::Open);
                request.accept(reply, segment);
                reply.ack = request.mark;
            }
            Signal::Reset => request.has_reset |= segment.seq == request.next,
            _ => {}
        }
    }

    /// Keeps a SYN that disagrees with the tracked handshake, and goes over to it if the other end
    /// acknowledges it, as conntrack does.
    fn track_other_syn(&mut self, step: Step, segment: &Segment) {
        let Self { request, reply, other_syn, .. } = self;
        let is_acknowledged = other_syn.is_acknowledged_by(segment.ack);
        match (step, segment.signal, request.progress) {
            // The client has forgotten the connection, and opens another with the same tuple.
            (Step::Dnat, Signal::Syn, Progress::Open) if segment.seq != request.mark => {
                *other_syn = Syn { seq: segment.seq, next: segment.next };
            }
            (Step::ReverseDnat, Signal::SynAck, Progress::Open) if is_acknowledged => {
                request.restart(*other_syn, segment.next);
                reply.restart(Syn { seq: segment.seq, next: segment.next }, segment.ack);
                *other_syn = Syn::default();
            }
            // A second SYN cookie is about to replace the first, which the client may yet take.
            (Step::ReverseDnat, Signal::SynAck, Progress::SynSent)
                if reply.progress == Progress::Open && *other_syn == Syn::default() =>
            {
                *other_syn = Syn { seq: request.ack, next: request.ack.plus(1) };
            }
            (Step::Dnat, Signal::Ack | Signal::Fin, Progress::SynSent)
                if is_acknowledged && other_syn.seq != request.ack =>
            {
                (reply.mark, reply.next, request.ack) =
                    (other_syn.seq, other_syn.next, other_syn.seq);
            }
            _ => {}
        }
    }

    /// Whether the first answer to a SYN comes from a connection that the backend has with someone
    /// else. The client's reset to that challenge ACK would end it, so the flow must move instead.
    /// On a tuple that was ours before, that reset ends only a TIME-WAIT, and the SYN then succeeds.
    fn is_collision(&self, segment: &Segment) -> bool {
        self.reply.progress == Progress::Silent
            && matches!(segment.signal, Signal::Ack | Signal::Fin)
            && self.original.protocol == Protocol::Tcp
            && self.kind != FlowKind::NullBinding
            && self.tuple_state == TupleState::New
    }
}
