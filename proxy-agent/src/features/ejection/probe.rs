//! Whether a backend that has failed a client is dead.
//!
//! A failure alone proves nothing: the client may be forged, or barred by a NetworkPolicy. So the
//! node tries the backend itself. A policy may bar the node too, so it also tries the siblings.

use std::{net::SocketAddr, time::Duration};

use futures::future::{join_all, try_join};
use proxy_common::features::handshake::{Cause, Outcome, Tally};
use tokio::time::sleep;

use crate::host::probe;

/// How many siblings are tried, and how long the suspect has to make that needless.
const SIBLINGS: usize = 2;
const HEAD_START: Duration = Duration::from_millis(200);

pub struct Probe {
    pub target: SocketAddr,
    /// No NetworkPolicy keeps a node from its own pods.
    pub is_local: bool,
    /// Other backends on other nodes.
    pub remote_siblings: Vec<SocketAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProbeResult {
    Alive,
    /// It fails a node that can reach the Service's backends.
    Dead(Cause),
    /// It fails a node that may be barred from them all. `is_barred` if siblings fail it too.
    Unproven {
        cause: Cause,
        is_barred: bool,
    },
    /// The node could not try.
    Unknown,
}

impl Probe {
    pub async fn run(mut self) -> ProbeResult {
        fastrand::shuffle(&mut self.remote_siblings);
        self.remote_siblings.truncate(if self.is_local { 0 } else { SIBLINGS });
        let target = async {
            match probe::handshake(self.target).await {
                Ok(Outcome::Answered) => Err(ProbeResult::Alive),
                Ok(Outcome::Refused) => Ok(Cause::Refused),
                Ok(_) => Ok(Cause::Unanswered),
                Err(_) => Err(ProbeResult::Unknown),
            }
        };
        let siblings = async {
            sleep(HEAD_START).await;
            let outcomes = join_all(self.remote_siblings.iter().map(|&it| probe::handshake(it)));
            Ok(outcomes.await.iter().any(|outcome| matches!(outcome, Ok(Outcome::Answered))))
        };
        match try_join(target, siblings).await {
            Err(result) => result,
            Ok((cause, has_way)) if has_way || self.is_local => ProbeResult::Dead(cause),
            Ok((cause, _)) => {
                ProbeResult::Unproven { cause, is_barred: !self.remote_siblings.is_empty() }
            }
        }
    }
}

impl ProbeResult {
    /// For a backend that the node may not dial.
    pub fn by_clients(tally: &Tally) -> Self {
        let cause =
            if tally.refused > tally.timed_out { Cause::Refused } else { Cause::Unanswered };
        Self::Unproven { cause, is_barred: true }
    }

    /// Why to eject the suspect, given its tallies from before and after the trial, and its siblings'.
    pub fn verdict(
        self,
        [before, after]: [&Tally; 2],
        siblings: impl Iterator<Item = Tally>,
    ) -> Option<Cause> {
        if after.streak == 0 || after.answered != before.answered {
            return None;
        }
        match self {
            Self::Dead(cause) => Some(cause),
            // Then it takes clients: two that cannot be forged, or one that a sibling serves.
            Self::Unproven { cause, is_barred } if after.streak >= Tally::FAILING_STREAK => {
                let mut sound = siblings.filter(|it| it.streak == 0 && it.answered > 0);
                let confirms = |it: Tally| {
                    after.has_second_client
                        || (!is_barred && it.client_digest == after.client_digest)
                };
                sound.any(confirms).then_some(cause)
            }
            _ => None,
        }
    }
}
