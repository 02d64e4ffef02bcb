//! What the agent knows of its own health, and the bodies that report it.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use jiff::Timestamp;
use proxy_common::base::net::Family;
use serde::Serialize;
use tokio::time::Instant;

use crate::problems::Problems;

/// Written by the run loop, read by every listener.
#[derive(Clone)]
pub struct Health(Arc<Mutex<State>>);

struct State {
    families: Vec<Family>,
    timeout: Duration,
    last_updated: Option<Timestamp>,
    /// When the oldest work that is not yet in the kernel began.
    pending_since: Option<Instant>,
    node_eligible: bool,
    waiting_for: Vec<&'static str>,
    /// Problems appear in the reports, but change no status.
    problems: Problems,
}

/// The body of `/healthz` and `/livez`.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Liveness {
    pub last_updated: Timestamp,
    pub current_time: Timestamp,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_eligible: Option<bool>,
    pub healthy: bool,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    status: BTreeMap<String, FamilyStatus>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    problems: BTreeMap<String, String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct FamilyStatus {
    last_updated: Timestamp,
    healthy: bool,
}

/// The body of `/readyz`.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Readiness {
    pub ready: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    waiting_for: Vec<&'static str>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    problems: BTreeMap<String, String>,
}

/// Go's zero time, the first day of year 1.
const NEVER: Timestamp = Timestamp::constant(-62_135_596_800, 0);

impl Health {
    pub fn new(families: Vec<Family>, sync_period: Duration, problems: Problems) -> Self {
        Self(Arc::new(Mutex::new(State {
            families,
            timeout: sync_period.saturating_mul(2),
            last_updated: None,
            pending_since: None,
            node_eligible: false,
            waiting_for: Vec::new(),
            problems,
        })))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The agent is unhealthy unless [`Self::updated`] follows within two sync periods.
    pub fn queued(&self) {
        self.state().pending_since.get_or_insert_with(Instant::now);
    }

    /// The queued work is done. After the first call the agent is ready, unless it waits for something.
    pub fn updated(&self) {
        let mut state = self.state();
        state.pending_since = None;
        state.last_updated = Some(Timestamp::now());
    }

    pub fn set_node_eligible(&self, eligible: bool) {
        self.state().node_eligible = eligible;
    }

    pub fn set_waiting_for(&self, steps: Vec<&'static str>) {
        self.state().waiting_for = steps;
    }

    pub(super) fn is_healthy(&self) -> bool {
        self.state().is_healthy()
    }

    pub(super) fn liveness(&self) -> Liveness {
        let state = self.state();
        let healthy = state.is_healthy();
        let status = |family: &Family| {
            Some((family.to_string(), FamilyStatus { last_updated: state.last_updated?, healthy }))
        };
        Liveness {
            last_updated: state.last_updated.unwrap_or(NEVER),
            current_time: Timestamp::now(),
            node_eligible: Some(state.node_eligible),
            healthy,
            status: state.families.iter().filter_map(status).collect(),
            problems: state.problems.by_name(),
        }
    }

    pub(super) fn readiness(&self) -> Readiness {
        let state = self.state();
        Readiness {
            ready: state.last_updated.is_some() && state.waiting_for.is_empty(),
            waiting_for: state.waiting_for.clone(),
            problems: state.problems.by_name(),
        }
    }
}

impl State {
    /// A long first sync is no reason for a restart, which would only begin it again.
    fn is_healthy(&self) -> bool {
        self.last_updated.is_none()
            || self.pending_since.is_none_or(|since| since.elapsed() < self.timeout)
    }
}
