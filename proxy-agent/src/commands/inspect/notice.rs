//! What every command says first, if the maps are not being kept up to date.

use jiff::Timestamp;

use super::output::{age, seconds_since};
use crate::reader::Presence;

/// An agent that follows the cluster renews the time in the heartbeat every second.
const FRESH_SECONDS: u64 = 5;

pub fn of(presence: &Presence, now: Timestamp) -> Option<String> {
    let seconds = presence.informed_at.map(|at| seconds_since(at, now));
    let knowledge = match seconds {
        Some(seconds) => format!("What the maps know of the cluster is {} old.", age(seconds)),
        None => "The maps know nothing of the cluster yet.".into(),
    };
    let state = match presence {
        Presence { has_successor: true, .. } => {
            "No agent runs on this node, and the programs leave new flows to the proxy that has the \
             health port; `proxy-agent --cleanup` removes them."
        }
        Presence { is_running: false, .. } => "No agent runs on this node.",
        _ if seconds.is_some_and(|seconds| seconds <= FRESH_SECONDS) => return None,
        _ => "The agent does not hear from the cluster; its /readyz has the cause.",
    };
    Some(format!("{state} {knowledge}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_agent_that_runs_and_follows_the_cluster_goes_unmentioned() {
        let notice = |is_running, now| {
            let presence = Presence {
                is_running,
                informed_at: Some(Timestamp::UNIX_EPOCH),
                has_successor: false,
            };
            of(&presence, Timestamp::from_second(now).unwrap()).unwrap_or_default()
        };
        assert_eq!(notice(true, 1), "");
        assert!(
            notice(true, 180).starts_with("The agent does not hear")
                && notice(true, 180).ends_with("3m old.")
        );
        assert!(
            notice(false, 1).starts_with("No agent runs") && notice(false, 1).ends_with("1s old.")
        );
    }
}
