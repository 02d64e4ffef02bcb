//! How the programs know that no agent runs, and what they do differently then.

use crate::{
    base::net::{Peer, Seconds},
    layout,
};

/// The agent's listeners have this `SO_PRIORITY`, which tells them from kube-proxy's.
pub const AGENT_PRIORITY: u32 = 6;

/// Two beats have been missed after this long, on a clock of whole seconds.
const DEAD_INTERVAL: Seconds = Seconds::new(3);
/// kube-proxy listens before it has written its rules.
const HEAD_START: Seconds = Seconds::new(5);

layout! {
    /// A count of heartbeats. Zero comes before the first.
    pub struct Beat [4] {
        pub count: u32,
    }
}

layout! {
    /// An agent writes its heartbeat every second, once it attaches to new devices.
    pub struct Heartbeat [48] {
        /// When an agent last followed the cluster, in seconds since 1970. Only tools read it.
        pub informed_at: u64,
        /// Where kube-proxy would answer health checks. Port zero if nowhere.
        pub health: Peer,
        pub beat: Beat,
        pub at: Seconds,
        /// The agent has said that this beat is its last.
        pub is_last: bool,
        pub _pad: [u8; 7],
    }
}

impl Heartbeat {
    pub fn has_stopped(&self, now: Seconds) -> bool {
        self.is_last || (self.beat.count != 0 && now.since(self.at) >= DEAD_INTERVAL)
    }

    /// Unlike the opposite of [`Self::has_stopped`], this is false before the first beat.
    pub fn is_running(&self, now: Seconds) -> bool {
        self.beat != Beat::default() && !self.has_stopped(now)
    }
}

layout! {
    /// What the packet programs have seen of another proxy, since an agent's last beat.
    pub struct Successor [16] {
        pub after: Beat,
        pub looked_at: Seconds,
        pub first_seen: Seconds,
        pub is_listening: bool,
        pub _pad: [u8; 3],
    }
}

impl Successor {
    pub fn note(&mut self, after: Beat, is_listening: bool, now: Seconds) {
        if !self.is_listening || self.after != after {
            self.first_seen = now;
        }
        (self.after, self.looked_at, self.is_listening) = (after, now, is_listening);
    }

    /// Whether the other proxy is to serve new flows.
    pub fn is_in_charge(&self, heartbeat: &Heartbeat) -> bool {
        self.is_listening
            && self.after == heartbeat.beat
            && self.looked_at.since(self.first_seen) >= HEAD_START
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn heartbeat(count: u32) -> Heartbeat {
        Heartbeat { beat: Beat { count }, at: Seconds::new(100), ..Heartbeat::default() }
    }

    #[test]
    fn an_agent_runs_from_its_first_beat_until_its_last_or_until_two_are_missed() {
        let runs = |heartbeat: Heartbeat, now| heartbeat.is_running(Seconds::new(now));
        assert!(runs(heartbeat(7), 102) && !runs(heartbeat(7), 103));
        assert!(!runs(Heartbeat { is_last: true, ..heartbeat(7) }, 100));
        assert!(!runs(heartbeat(0), 100) && !heartbeat(0).has_stopped(Seconds::new(999)));
    }

    #[test]
    fn a_successor_must_listen_for_a_while_and_lasts_until_the_next_beat() {
        let mut successor = Successor::default();
        for (beat, is_listening, now, is_in_charge) in [
            (1, true, 10, false),
            (1, true, 14, false),
            (1, true, 15, true),
            (1, false, 16, false),
            (1, true, 30, false),
            (1, true, 35, true),
            (2, true, 50, false),
        ] {
            successor.note(Beat { count: beat }, is_listening, Seconds::new(now));
            assert_eq!(successor.is_in_charge(&heartbeat(beat)), is_in_charge, "at {now}");
            assert!(!successor.is_in_charge(&heartbeat(beat + 1)));
        }
    }
}
