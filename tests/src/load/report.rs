//! What a load made and lost.

use std::{collections::BTreeMap, fmt, net::SocketAddr, time::Duration};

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

/// A reset, a refusal, an answer from the wrong backend, or none at all.
#[derive(Clone, Debug)]
pub struct Loss {
    /// When the exchange began, since the start of the load.
    pub at: Duration,
    pub traffic: Traffic,
    pub client: String,
    pub to: SocketAddr,
    pub cause: String,
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { at, traffic, client, to, cause } = self;
        write!(f, "at {at:.2?}, {traffic} from {client} to {to}: {cause}")
    }
}

#[derive(Clone, Debug, Default)]
pub struct Report {
    answered: BTreeMap<Traffic, u64>,
    /// The longest wait for an answer that came.
    pub slowest: Duration,
    pub losses: Vec<Loss>,
}

impl Report {
    pub(super) fn count(&mut self, traffic: Traffic, took: Duration, loss: Option<Loss>) {
        if let Some(loss) = loss {
            return self.losses.push(loss);
        }
        *self.answered.entry(traffic).or_default() += 1;
        self.slowest = self.slowest.max(took);
    }

    /// How many exchanges of a kind succeeded.
    pub fn answered(&self, traffic: Traffic) -> u64 {
        self.answered.get(&traffic).copied().unwrap_or(0)
    }

    #[track_caller]
    pub fn assert_nothing_lost(&self) {
        assert!(self.losses.is_empty(), "traffic was lost:\n{self}");
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        const LOSSES_SHOWN: usize = 30;
        writeln!(f, "{:<16} {:>10} {:>6}", "traffic", "answered", "lost")?;
        for traffic in Traffic::ALL {
            let lost = self.losses.iter().filter(|loss| loss.traffic == traffic).count();
            writeln!(f, "{traffic:<16} {:>10} {lost:>6}", self.answered(traffic))?;
        }
        write!(f, "the slowest answer took {:.2?}", self.slowest)?;
        self.losses.iter().take(LOSSES_SHOWN).try_for_each(|loss| write!(f, "\nlost {loss}"))
    }
}
