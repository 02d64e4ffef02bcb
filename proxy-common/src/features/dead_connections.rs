//! Resets a TCP connection whose backend has left its Service and no longer answers.
//!
//! The agent lists the connections of such backends. The programs watch those for a segment that is
//! sent again and again, while nothing comes from the backend.

use crate::{
    base::net::{Addr, Peer, Seconds},
    flow::{Segment, Seq},
    layout,
    service::ServiceId,
};

/// TCP doubles its pauses, so a retransmission comes before twice this time has passed.
const PATIENCE: Seconds = Seconds::new(4);

layout! {
    /// A connection whose backend has left.
    pub struct Orphan [56] {
        pub backend: Peer,
        /// The node to which the connection is encapsulated, or else unspecified.
        pub backend_node: Addr,
        pub service: ServiceId,
        /// The client's last segment with data, and since when it has had no answer.
        pub seq: Seq,
        pub since: Seconds,
    }
}

impl Orphan {
    /// Notes a segment of the client, and returns whether the connection is dead. `heard` is the
    /// time of the backend's last packet to anyone.
    pub fn is_dead_at(&mut self, segment: &Segment, heard: Seconds, now: Seconds) -> bool {
        if segment.next == segment.seq {
            return false;
        }
        if self.seq != segment.seq || self.since <= heard {
            (self.seq, self.since) = (segment.seq, now);
        }
        now.since(self.since) >= PATIENCE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_data_that_is_repeated_to_a_silent_backend_ends_a_connection() {
        let mut orphan = Orphan::default();
        for (seq, length, heard, now, is_dead) in [
            (0, 5, 0, 100, false),
            // A keepalive, and then new data after a pause.
            (4, 0, 0, 200, false),
            (5, 5, 0, 300, false),
            (5, 5, 0, 303, false),
            // The backend answers a probe that has data, as those of Windows do.
            (5, 1, 303, 310, false),
            (5, 1, 310, 330, false),
            (5, 9, 310, 334, true),
        ] {
            let (seq, next) = (Seq { number: seq }, Seq { number: seq + length });
            let segment = Segment { seq, next, ..Segment::default() };
            let (heard, now) = (Seconds::new(heard), Seconds::new(now));
            assert_eq!(orphan.is_dead_at(&segment, heard, now), is_dead, "at {now:?}");
        }
    }
}
