//! Whether a backend that has failed a client is dead.
//!
//! A failure alone proves nothing: the client may be spoofed, or blocked by a NetworkPolicy. So the
//! node probes the backend itself. A policy may block the node too, so the node also probes the
//! Service's other backends, the siblings.

use std::{net::SocketAddr, time::Duration};

use futures::future::{join_all, try_join};
use proxy_common::{
    base::net::Seconds,
    features::handshake::{Cause, Outcome, Tally},
};
use tokio::time::sleep;

use crate::host::probe::Method;

/// How many siblings are probed, and how long the target has to answer before they are.
const SIBLINGS: usize = 2;
const HEAD_START: Duration = Duration::from_millis(200);

/// For UDP that no probe can ask: how many flows in a row the target must leave unanswered, for how
/// long it must have answered none, and for how long a sibling must have answered all of its own.
const SILENT_STREAK: u32 = 8;
const SILENCE: Seconds = Seconds::new(3);
const CLEAN_RECORD: Seconds = Seconds::new(5);

pub struct Probe {
    pub method: Method,
    pub target: SocketAddr,
    /// A local target needs no siblings, since no NetworkPolicy keeps a node from its own pods.
    pub is_local: bool,
    /// Other backends on other nodes.
    pub remote_siblings: Vec<SocketAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProbeResult {
    Alive,
    /// The target fails, although the node can reach the Service's backends.
    Dead(Cause),
    /// The target fails, but a policy may block the node from all backends. `is_blocked` says that
    /// the siblings fail too.
    Unproven {
        cause: Cause,
        is_blocked: bool,
    },
    /// The node could not try.
    Unknown,
}

impl Probe {
    pub async fn run(mut self) -> ProbeResult {
        fastrand::shuffle(&mut self.remote_siblings);
        self.remote_siblings.truncate(if self.is_local { 0 } else { SIBLINGS });
        let target = async {
            match self.method.probe(self.target).await {
                Ok(Outcome::Answered) => Err(ProbeResult::Alive),
                Ok(Outcome::Refused) => Ok(Cause::Refused),
                Ok(_) => Ok(Cause::Unanswered),
                Err(_) => Err(ProbeResult::Unknown),
            }
        };
        let siblings = async {
            sleep(HEAD_START).await;
            let outcomes = join_all(self.remote_siblings.iter().map(|&it| self.method.probe(it)));
            Ok(outcomes.await.iter().any(|outcome| matches!(outcome, Ok(Outcome::Answered))))
        };
        match try_join(target, siblings).await {
            Err(result) => result,
            Ok((cause, has_way)) if has_way || self.is_local => ProbeResult::Dead(cause),
            Ok((cause, _)) => {
                ProbeResult::Unproven { cause, is_blocked: !self.remote_siblings.is_empty() }
            }
        }
    }
}

impl ProbeResult {
    /// The result for a backend that the node may not probe, which only clients' failures can eject.
    pub fn by_clients(tally: &Tally) -> Self {
        let cause =
            if tally.refused > tally.timed_out { Cause::Refused } else { Cause::Unanswered };
        Self::Unproven { cause, is_blocked: true }
    }

    /// Why to eject the target, given its counts from before and after the probe, and its siblings'
    /// counts.
    pub fn verdict(
        self,
        [before, after]: [&Tally; 2],
        mut siblings: impl Iterator<Item = Tally>,
    ) -> Option<Cause> {
        if after.streak == 0 || after.answered != before.answered {
            return None;
        }
        match self {
            Self::Dead(cause) => Some(cause),
            // A policy or a flood of forged datagrams makes flows fail on every backend, and one-way
            // traffic is answered by none.
            Self::Unproven { cause, .. } if after.is_udp => {
                let confirms = |it: Tally| {
                    it.streak == 0
                        && (after.has_second_client || it.client_digest == after.client_digest)
                        && after.last_failure.since(it.last_answer) < CLEAN_RECORD
                        && after.last_failure.since(it.last_failure) > CLEAN_RECORD
                };
                let is_silent = after.streak >= SILENT_STREAK
                    && after.last_failure.since(after.last_answer) >= SILENCE;
                (is_silent && siblings.any(confirms)).then_some(cause)
            }
            // An unproven failure needs evidence from clients: two that cannot be spoofed, or one
            // that a sibling serves.
            Self::Unproven { cause, is_blocked } if after.streak >= Tally::FAILING_STREAK => {
                let mut sound = siblings.filter(|it| it.streak == 0 && it.answered > 0);
                let confirms = |it: Tally| {
                    after.has_second_client
                        || (!is_blocked && it.client_digest == after.client_digest)
                };
                sound.any(confirms).then_some(cause)
            }
            _ => None,
        }
    }
}
