//! What becomes of TCP's handshakes with each backend, and of the first datagrams of UDP flows.
//!
//! A SYN is recorded under its sequence number, which no NAT changes. So whichever hook first sees
//! the answer can find it, on any path. A datagram stands in for a SYN, with a digest of its source
//! for a number.

use crate::{
    base::{
        hash::mix,
        net::{Peer, Seconds},
    },
    choice,
    flow::Seq,
    layout,
    node::nat::{Engine, Path},
    service::ServiceId,
};

/// Long enough for the answer to a SYN's first retransmission.
pub const SYN_TIMEOUT: Micros = Micros { micros: 1_500_000 };

pub const BUCKETS: u32 = 1024;
pub const SLOTS: usize = 8;
/// Datagrams take only this many slots of a bucket, so that one-way traffic leaves room for SYNs.
pub const DATAGRAM_SLOTS: usize = 4;

layout! {
    /// A span of time, or a reading of the monotonic clock that wraps.
    pub struct Micros [4] {
        pub micros: u32,
    }
}

impl Micros {
    pub fn from_nanoseconds(nanoseconds: u64) -> Self {
        Self { micros: (nanoseconds / 1000) as u32 }
    }
}

choice! {
    pub enum Outcome {
        /// A backend has been chosen, and that is all that is known.
        Unknown,
        Answered,
        Refused,
        TimedOut,
    }
}

impl Outcome {
    pub fn is_failure(self) -> bool {
        matches!(self, Self::Refused | Self::TimedOut)
    }
}

layout! {
    /// Says what one slot of a [`Bucket`] holds: a SYN's sequence number, and when it was sent.
    /// Whoever swaps it for [`Self::CONCLUDING`] counts the outcome.
    pub struct Syn [8] {
        pub word: u64,
    }
}

impl Syn {
    pub const NONE: Self = Self { word: 0 };
    pub const CONCLUDING: Self = Self { word: 2 };

    pub fn new(seq: Seq, sent: Micros) -> Self {
        Self { word: u64::from(seq.number) << 32 | u64::from(sent.micros) | 1 }
    }

    pub fn is_waiting(self) -> bool {
        self.word & 1 == 1
    }

    pub fn seq(self) -> Seq {
        Seq { number: (self.word >> 32) as u32 }
    }

    /// Zero if another processor has sent it since `now` was read.
    pub fn age(self, now: Micros) -> Micros {
        Micros { micros: (now.micros.wrapping_sub(self.word as u32) as i32).max(0) as u32 }
    }
}

/// A SYN's bucket goes by the upper bits of its sequence number, so that an answer which also
/// acknowledges the SYN's data nearly always finds it.
pub fn bucket_of(seq: Seq) -> u32 {
    seq.number >> (u32::BITS - BUCKETS.ilog2())
}

layout! {
    pub struct Handshake [88] {
        pub client: Peer,
        pub frontend: Peer,
        pub backend: Peer,
        pub service: ServiceId,
        /// The last sequence number of the SYN, which under TCP Fast Open has data.
        pub last: Seq,
        pub path: Path,
        /// `engine` and `masquerade` are set only on the packet path.
        pub engine: Engine,
        pub masquerade: bool,
        pub is_udp: bool,
    }
}

impl Handshake {
    /// A digest of the source that the backend sees, and that a NetworkPolicy matches.
    pub fn client_digest(&self) -> ClientDigest {
        ClientDigest {
            digest: if self.masquerade { 1 } else { mix(self.client.addr.fold()) as u32 | 2 },
        }
    }
}

/// Every answer on the node reads its bucket. So the slots' [`Handshake`]s are in another array,
/// and all buckets fit a processor's cache.
#[repr(C)]
pub struct Bucket {
    pub syns: [Syn; SLOTS],
}

layout! {
    pub struct Counting [2] {
        pub is_on: bool,
        /// Whether a SYN may be waiting. While none is, the timer skips its scan.
        pub is_busy: bool,
    }
}

/// The state of the timer that gives up on SYNs.
#[repr(C)]
pub struct Expiry {
    pub passes: u64,
}

layout! {
    /// Tells clients apart. Zero is nobody.
    pub struct ClientDigest [4] {
        pub digest: u32,
    }
}

layout! {
    /// The outcomes of this node's handshakes with one backend of one Service port.
    pub struct Tally [56] {
        pub answered: u64,
        pub refused: u64,
        pub timed_out: u64,
        /// The total latency of the answered handshakes, in microseconds.
        pub waited: u64,
        pub last_answer: Seconds,
        pub last_failure: Seconds,
        /// The failures since the last answer.
        pub streak: u32,
        /// The client of the last handshake.
        pub client_digest: ClientDigest,
        /// The client of the first translated socket that failed in this streak. Unlike a packet, a
        /// socket cannot be forged. For UDP any client counts.
        pub first_socket: ClientDigest,
        /// Whether another client's socket has failed since.
        pub has_second_client: bool,
        pub is_udp: bool,
        pub _pad: [u8; 2],
    }
}

impl Tally {
    /// The streak from which a backend counts as failing, and for how long after its last failure.
    pub const FAILING_STREAK: u32 = 3;
    const MEMORY: Seconds = Seconds::new(300);

    /// Records an outcome in every field but the sums, which take atomic additions. Two processors
    /// may lose an update here.
    pub fn note(&mut self, handshake: &Handshake, outcome: Outcome, now: Seconds) {
        (self.client_digest, self.is_udp) = (handshake.client_digest(), handshake.is_udp);
        if outcome == Outcome::Answered {
            self.last_answer = now;
            return self.end_streak();
        }
        (self.last_failure, self.streak) = (now, self.streak.saturating_add(1));
        if (handshake.path == Path::Socket || self.is_udp)
            && self.first_socket != self.client_digest
        {
            match self.first_socket.digest {
                0 => self.first_socket = self.client_digest,
                _ => self.has_second_client = true,
            }
        }
    }

    pub fn end_streak(&mut self) {
        (self.streak, self.first_socket, self.has_second_client) =
            (0, ClientDigest::default(), false);
    }

    /// Whether the backend answered most flows before its streak. That of one-way traffic never has.
    pub fn usually_answers(&self) -> bool {
        self.answered > self.timed_out.saturating_sub(self.streak.into())
    }

    pub fn is_failing(&self, now: Seconds) -> bool {
        self.streak >= Self::FAILING_STREAK && now.since(self.last_failure) <= Self::MEMORY
    }
}

choice! {
    pub enum Cause {
        Unanswered,
        Refused,
        /// The backend fails its Service's active check.
        Check,
    }
}

layout! {
    /// Why a backend gets none of this node's new connections. The programs never read it: the
    /// agent leaves the backend out of its sets.
    pub struct Ejection [16] {
        pub since: Seconds,
        /// When the backend is tried again.
        pub until: Seconds,
        /// How many ejections in a row the backend has had before this one.
        pub repeats: u32,
        pub cause: Cause,
        pub _pad: [u8; 3],
    }
}

#[cfg(test)]
mod tests {
    use core::net::SocketAddr;

    use super::{Outcome::*, *};

    #[test]
    fn a_syn_ages_across_the_clocks_wrap_and_never_from_the_future() {
        let at = |micros| Micros { micros };
        let syn = Syn::new(Seq { number: 0 }, at(u32::MAX - 10));
        assert!(syn.is_waiting() && !Syn::NONE.is_waiting() && !Syn::CONCLUDING.is_waiting());
        assert_eq!([syn.age(at(9)), syn.age(at(u32::MAX - 500))], [at(20), at(0)]);
    }

    #[test]
    fn only_a_second_clients_socket_confirms_a_streak_and_an_answer_ends_it() {
        let mut tally = Tally::default();
        for (host, path, outcome, streak, has_second_client) in [
            (1, Path::Packet, TimedOut, 1, false),
            (2, Path::Packet, TimedOut, 2, false),
            (3, Path::Socket, Refused, 3, false),
            (3, Path::Socket, TimedOut, 4, false),
            (4, Path::Socket, TimedOut, 5, true),
            (1, Path::Packet, Answered, 0, false),
            (4, Path::Socket, TimedOut, 1, false),
        ] {
            let client = SocketAddr::from(([10, 0, 0, host], 1000 + streak as u16)).into();
            tally.note(&Handshake { client, path, ..Default::default() }, outcome, Seconds::new(9));
            assert_eq!((tally.streak, tally.has_second_client), (streak, has_second_client));
            assert_eq!(tally.is_failing(Seconds::new(10)), streak >= 3);
            assert!(!tally.is_failing(Seconds::new(1000)));
        }
    }
}
