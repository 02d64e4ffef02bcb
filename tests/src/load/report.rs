//! What a load made and lost.

use std::{collections::BTreeMap, fmt, net::SocketAddr, time::Duration};

use super::client::STALL;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Traffic {
    /// A connection that is opened, used once and closed.
    NewTcp,
    /// One connection that lasts as long as the load.
    LongTcp,
    /// A connected socket that is used once.
    NewUdp,
    /// One connected socket that lasts as long as the load.
    LongUdp,
    /// One socket that names the frontend in each datagram.
    UnconnectedUdp,
}

impl Traffic {
    pub const ALL: [Self; 5] =
        [Self::NewTcp, Self::LongTcp, Self::NewUdp, Self::LongUdp, Self::UnconnectedUdp];
}

impl fmt::Display for Traffic {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::NewTcp => "new TCP",
            Self::LongTcp => "long-lived TCP",
            Self::NewUdp => "new UDP",
            Self::LongUdp => "long-lived UDP",
            Self::UnconnectedUdp => "unconnected UDP",
        })
    }
}

/// A reset, a refusal, an answer from the wrong backend or none at all, or a stall of a second
/// that a dropped packet caused.
#[derive(Clone, Debug)]
pub struct Loss {
    /// When the exchange began, since the start of the load.
    pub at: Duration,
    pub traffic: Traffic,
    pub client: String,
    pub to: SocketAddr,
    /// The client's, if the exchange failed on a connected socket.
    pub port: Option<u16>,
    pub cause: String,
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { at, traffic, client, to, cause, .. } = self;
        write!(f, "at {at:.2?}, {traffic} from {client} to {to}: {cause}")
    }
}

/// Why a resent segment is no loss.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Excuse {
    /// A processor stood still, so TCP's timers ran out on packets that were only queued.
    ProcessorPaused,
    /// After a challenge ACK the SYN is resent within milliseconds, with kube-proxy too.
    ChallengeAck,
}

#[derive(Clone, Copy, Debug, Default)]
struct Counts {
    answered: u64,
    syns_resent: u64,
    stalls: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Report {
    counts: BTreeMap<Traffic, Counts>,
    /// The longest wait for an answer that came.
    pub slowest: Duration,
    pub losses: Vec<Loss>,
    excuses: BTreeMap<Excuse, u64>,
}

impl Report {
    pub(super) fn count_answer(&mut self, traffic: Traffic, took: Duration, syns_resent: u32) {
        let counts = self.counts.entry(traffic).or_default();
        counts.answered += 1;
        counts.syns_resent += u64::from(syns_resent);
        counts.stalls += u64::from(took >= STALL);
        self.slowest = self.slowest.max(took);
    }

    pub(super) fn excuse(&mut self, excuse: Excuse) {
        *self.excuses.entry(excuse).or_default() += 1;
    }

    /// For each kind of excuse. One pause can hold up an exchange on every route.
    fn most_excuses(&self) -> u64 {
        30 + self.counts.values().map(|counts| counts.answered).sum::<u64>() / 100
    }

    fn counts(&self, traffic: Traffic) -> Counts {
        self.counts.get(&traffic).copied().unwrap_or_default()
    }

    /// How many exchanges of a kind got the right answer.
    pub fn answered(&self, traffic: Traffic) -> u64 {
        self.counts(traffic).answered
    }

    pub fn syns_resent(&self) -> u64 {
        self.counts.values().map(|counts| counts.syns_resent).sum()
    }

    /// Answers that took a second or more, for whatever reason.
    pub fn stalls(&self) -> u64 {
        self.counts.values().map(|counts| counts.stalls).sum()
    }

    /// Prints the report, too.
    #[track_caller]
    pub fn assert_nothing_lost(&self) {
        if let Some(first) = self.losses.first() {
            panic!("traffic was lost, first {first}\n{self}");
        }
        let is_within_cap = self.excuses.values().all(|&count| count <= self.most_excuses());
        assert!(is_within_cap, "too many resent segments were excused:\n{self}");
        println!("{self}");
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        const LOSSES_SHOWN: usize = 30;
        writeln!(f, "traffic            answered  SYNs resent  stalls    lost")?;
        for traffic in Traffic::ALL {
            let Counts { answered, syns_resent, stalls } = self.counts(traffic);
            let lost = self.losses.iter().filter(|loss| loss.traffic == traffic).count();
            writeln!(f, "{traffic:<16} {answered:>10} {syns_resent:>12} {stalls:>7} {lost:>7}")?;
        }
        writeln!(f, "excused, of at most {} each: {:?}", self.most_excuses(), self.excuses)?;
        write!(f, "the slowest answer took {:.2?}", self.slowest)?;
        self.losses.iter().take(LOSSES_SHOWN).try_for_each(|loss| write!(f, "\nlost {loss}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[should_panic(expected = "{ProcessorPaused: 31}")]
    fn excuses_are_capped() {
        let mut report = Report::default();
        for _ in 0..=report.most_excuses() {
            report.assert_nothing_lost();
            report.excuse(Excuse::ProcessorPaused);
        }
        report.assert_nothing_lost();
    }
}
