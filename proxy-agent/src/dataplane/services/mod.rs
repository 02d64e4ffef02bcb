//! Keeps the Service maps equal to the plans.
//!
//! A change writes new backend sets, switches each frontend with one write, and then deletes the
//! old sets. Wherever it stops, every frontend in the kernel refers to whole sets.

mod claims;
mod inherited;
mod maglev;
mod reconcile;
mod rows;
mod sets;
mod state;
mod store;
#[cfg(test)]
mod tests;
mod weights;

use std::collections::{HashMap, HashSet};

use claims::Claims;
use inherited::Inherited;
use proxy_common::service::{Frontend, FrontendKey};
pub use rows::service_id;
use rows::{Diff, ServiceRows};
use state::{Event, State};
pub use store::{KernelMaps, Kind};
use store::{MapError, RawMaps, Row, Store};

use crate::{model::ObjectName, plan::ServicePlan, util::kill_point};

/// What has become of a Service's latest plan. Each reconciliation tries a failed one again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The kernel serves the plan.
    Applied,
    /// The plan's sets could not be written, so the earlier plan stays in force.
    Deferred,
    /// The plan's sets are written, but a frontend is missing or still has its earlier value.
    Incomplete,
}

pub struct Services<M> {
    store: Store<M>,
    state: State,
    /// The plans whose sets are in the maps.
    applied: HashMap<ObjectName, ServicePlan>,
    /// Newer plans that are [`Outcome::Deferred`].
    deferred: HashMap<ObjectName, ServicePlan>,
    /// The applied plans that are [`Outcome::Incomplete`].
    incomplete: HashSet<ObjectName>,
    claims: Claims,
    inherited: Inherited,
}

impl<M: RawMaps> Services<M> {
    /// Adopts whatever the maps hold. A Service there stays in force until a plan replaces it, or
    /// until a pruning [`Self::reconcile`].
    pub fn adopt(maps: M) -> Result<Self, MapError> {
        let mut store = Store::new(maps);
        store.take_snapshot()?;
        let inherited = Inherited::find(&store)?;
        let (applied, deferred, incomplete, claims) = Default::default();
        Ok(Self { store, state: State::Adopted, applied, deferred, incomplete, claims, inherited })
    }

    pub fn maps(&self) -> &M {
        &self.store.maps
    }

    pub fn maps_mut(&mut self) -> &mut M {
        &mut self.store.maps
    }

    pub fn count(&self, kind: Kind) -> u32 {
        self.store.count(kind)
    }

    /// How many Services have a plan that is not [`Outcome::Applied`].
    pub fn waiting(&self) -> usize {
        let only_deferred = self.deferred.keys().filter(|name| !self.incomplete.contains(name));
        self.incomplete.len() + only_deferred.count()
    }

    /// Whether an earlier agent's rows may still steer the traffic of an applied Service.
    /// [`Self::reconcile`] removes them.
    pub fn has_stale_rows(&self) -> bool {
        self.state == State::Adopted
    }

    pub fn outcome(&self, name: &ObjectName) -> Outcome {
        if self.deferred.contains_key(name) {
            Outcome::Deferred
        } else if self.incomplete.contains(name) {
            Outcome::Incomplete
        } else {
            Outcome::Applied
        }
    }

    /// Puts a plan in force, or removes the Service.
    pub fn apply(&mut self, name: &ObjectName, plan: Option<ServicePlan>) -> Outcome {
        let was_deferred = self.deferred.remove(name).is_some();
        if self.applied.get(name) == plan.as_ref() {
            return self.outcome(name);
        }
        let old = ServiceRows::of(name, self.applied.get(name));
        let new = ServiceRows::of(name, plan.as_ref());
        let diff = old.diff(&new);
        if let Err(error) = self.write_sets(&new, &diff) {
            if !was_deferred {
                report(name, &error);
            }
            self.deferred.extend(plan.map(|plan| (name.clone(), plan)));
            return self.outcome(name);
        }
        self.switch_frontends(name, &old, &new);
        self.delete_old_rows(name, &diff);
        match plan {
            Some(plan) => self.applied.insert(name.clone(), plan),
            None => self.applied.remove(name),
        };
        self.outcome(name)
    }

    fn write_sets(&mut self, new: &ServiceRows, diff: &Diff) -> Result<(), MapError> {
        let is_inherited = new.labels.keys().any(|service| self.inherited.contains(service));
        let written = self.store.put(diff.new_rows()).inspect_err(|_| {
            // A half-written Service would take room from those that fit, so its rows are deleted,
            // unless a frontend that differs from its plan may be using them.
            if self.state.is_in_sync() && !is_inherited {
                // Whatever is left, the next reconciliation removes.
                let _ = self.store.delete(&diff.created);
            }
        })?;
        diff.old_rows().for_each(|row| self.store.remove_desired(row));
        diff.new_rows().for_each(|row| self.store.add_desired(row));
        if is_inherited {
            new.labels.keys().for_each(|service| self.inherited.remove(service));
            self.state = self.state.step(Event::TookOver);
        }
        if written > 0 {
            kill_point::reached("sync-sets-written");
        }
        Ok(())
    }

    fn switch_frontends(&mut self, name: &ObjectName, old: &ServiceRows, new: &ServiceRows) {
        let is_first_failure = self.incomplete.is_empty();
        let was_incomplete = self.incomplete.remove(name);
        let gone = old.frontends.keys().filter(|key| !new.frontends.contains_key(key));
        let (mut written, mut failure) = (0, None);
        for key in gone.chain(new.frontends.keys()) {
            let before = self.claims.frontend(key);
            self.claims.set(key, name, new.frontends.get(key));
            let after = self.claims.frontend(key);
            if before == after && !was_incomplete {
                continue;
            }
            before.inspect(|&it| self.store.remove_desired(&frontend_row(key, it)));
            after.inspect(|&it| self.store.add_desired(&frontend_row(key, it)));
            let outcome = match (before, after) {
                (Some(before), None) => self.store.delete([&frontend_row(key, before)]).map(|()| 0),
                _ => self.write_frontend(key),
            };
            match outcome {
                Ok(0) => {}
                Ok(count) => {
                    written += count;
                    kill_point::reached("sync-frontend-switched");
                }
                // A frontend that finds no room is new, and so refers to no earlier set.
                Err(error) if error.is_full() => {
                    failure = failure.or(is_first_failure.then_some(error));
                }
                Err(error) => {
                    self.state = self.state.step(Event::WriteFailed);
                    failure = Some(error);
                }
            }
        }
        failure.inspect(|error| report(name, error));
        if written > 0 {
            kill_point::reached("sync-before-prune");
        }
    }

    /// Writes the frontend of a key's owner, and returns how many rows that took.
    fn write_frontend(&mut self, key: &FrontendKey) -> Result<usize, MapError> {
        let row = self.claims.frontend(key).map(|frontend| frontend_row(key, frontend));
        let written = self.store.put(&row);
        written.inspect_err(|_| self.incomplete.extend(self.claims.owner(key).cloned()))
    }

    fn delete_old_rows(&mut self, name: &ObjectName, diff: &Diff) {
        // Endpoint rows are always deleted. No frontend refers to one, and a stale one would keep
        // UDP flows and clients with affinity at a backend that is gone.
        let is_unused = |row: &&Row| self.state.is_in_sync() || row.kind() == Kind::Endpoints;
        if let Err(error) = self.store.delete(diff.deleted.iter().filter(is_unused)) {
            self.state = self.state.step(Event::WriteFailed);
            report(name, &error);
        }
    }
}

fn frontend_row(key: &FrontendKey, frontend: Frontend) -> Row {
    Row::Frontend(*key, frontend.into())
}

fn report(name: &ObjectName, error: &MapError) {
    tracing::error!("Service {name} is not up to date, because {error}");
}
