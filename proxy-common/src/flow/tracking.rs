//! What the packets of one direction say about their connection.

use super::Flow;
use crate::{
    choice, layout,
    net::{Protocol, Seconds},
};

choice! {
    /// How far one direction has come.
    pub enum Progress {
        Silent,
        Opening,
        Open,
        /// The backend answered from a connection that it already had with this tuple.
        Clashed,
    }
}

choice! {
    /// How one direction claims to have ended. [`Phase::of`] decides whether to believe it.
    pub enum Ending {
        None,
        Fin,
        Reset,
    }
}

layout! {
    /// A TCP sequence number, or an SCTP verification tag, in host byte order.
    pub struct Seq [4] {
        pub number: u32,
    }
}

impl Seq {
    /// Within two offloaded aggregates, which is as much as a receiver leaves unacknowledged.
    #[inline(always)]
    fn closely_follows(self, earlier: Self) -> bool {
        self.number.wrapping_sub(earlier.number) <= 1 << 17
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
        pub next: Seq,
        pub signal: Signal,
        pub _pad: [u8; 3],
    }
}

impl Flow {
    /// Notes a packet in this direction.
    #[inline(always)]
    pub fn observe(&mut self, segment: &Segment, now: Seconds) {
        self.last_seen = now;
        match segment.signal {
            Signal::None => {}
            Signal::Datagram => self.progress = Progress::Open,
            Signal::Syn => {
                if self.progress == Progress::Silent {
                    (self.progress, self.ack) = (Progress::Opening, segment.seq);
                }
            }
            Signal::Reset => (self.ending, self.end) = (Ending::Reset, segment.seq),
            Signal::SynAck | Signal::Ack | Signal::Fin => {
                // An SCTP tag never changes, so a later one is a forger's.
                if self.to.protocol != Protocol::Sctp || self.progress != Progress::Open {
                    (self.ack, self.next) = (segment.ack, segment.next);
                }
                self.progress = Progress::Open;
                if segment.signal == Signal::Fin {
                    (self.ending, self.end) = (Ending::Fin, segment.next);
                } else if segment.signal == Signal::Ack && self.ending == Ending::Reset {
                    // It talks on, so the reset was not its own.
                    self.ending = Ending::None;
                }
            }
        }
    }

    /// Whether `segment` repeats the SYN that opened this direction.
    #[inline(always)]
    pub fn is_repeated_by(&self, segment: &Segment) -> bool {
        self.progress == Progress::Opening && self.ack == segment.seq
    }

    /// Whether `segment` acknowledges what this direction has sent, as only its receiver could.
    #[inline(always)]
    pub fn is_acknowledged_by(&self, segment: &Segment) -> bool {
        self.progress == Progress::Open && self.next.closely_follows(segment.ack)
    }

    /// Whether this direction's ending, acknowledged or not, lies where the other end expects it.
    #[inline(always)]
    pub fn has_plausibly_ended(&self, other: &Self) -> bool {
        self.ending != Ending::None
            && match self.to.protocol {
                Protocol::Sctp => self.end == self.next || self.end == other.ack,
                _ => self.end.closely_follows(other.ack),
            }
    }

    /// Whether this direction's reset stands at what the other end acknowledged, or right behind
    /// data that it has yet to.
    #[inline(always)]
    pub(super) fn has_reset(&self, other: &Self) -> bool {
        self.ending == Ending::Reset
            && self.has_plausibly_ended(other)
            && (self.end == other.ack || self.end == self.next)
    }

    #[inline(always)]
    pub(super) fn has_finished(&self, other: &Self) -> bool {
        self.ending == Ending::Fin && self.end == other.ack
    }
}
