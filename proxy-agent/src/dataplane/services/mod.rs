//! Keeps the Service maps equal to the plans.
//!
//! A change writes new backend sets, switches each frontend with one write, and then deletes the
//! old sets. Wherever it stops, every frontend in the kernel refers to whole sets.

mod ledger;
mod maglev;
mod rows;
mod store;
#[cfg(test)]
mod tests;

use std::{
    collections::{HashMap, hash_map::Entry},
    io,
};

use bytemuck::bytes_of;
use ledger::Ledger;
use proxy_common::service::{Frontend, FrontendKey};
use rows::{Rows, ServiceRows};
pub use store::{KernelStore, Kind, Store};

use super::table::is_full;
use crate::{model::ObjectName, plan::ServicePlan};

/// How many entries a reconciliation may read, on average. Larger maps wait for their turn, so an
/// idle agent costs the same at any size.
const READS_PER_RECONCILIATION: u32 = 1 << 15;

pub struct Services<S> {
    ledger: Ledger<S>,
    /// The plans in force.
    applied: HashMap<ObjectName, ServicePlan>,
    /// Newer plans that could not be written yet.
    waiting: HashMap<ObjectName, ServicePlan>,
    /// Who wants each frontend, the owner first.
    claims: HashMap<FrontendKey, Vec<(ObjectName, Frontend)>>,
    /// Whether a frontend was refused for lack of room, which is logged once.
    frontends_overflow: bool,
    /// Whether the maps have been seen to hold exactly the plans.
    settled: bool,
    /// How many entries may be read, saved up since the last comparison.
    allowance: u32,
}

impl<S: Store> Services<S> {
    /// Adopts whatever the store holds. It stays in force until a pruning [`Self::reconcile`].
    pub fn adopt(store: S) -> io::Result<Self> {
        let mut ledger = Ledger::new(store);
        ledger.survey()?;
        let (applied, waiting, claims) = Default::default();
        Ok(Self {
            ledger,
            applied,
            waiting,
            claims,
            frontends_overflow: false,
            settled: false,
            allowance: 0,
        })
    }

    pub fn store(&self) -> &S {
        &self.ledger.store
    }

    pub fn count(&self, kind: Kind) -> u32 {
        self.ledger.count(kind)
    }

    /// How many Services have a plan that is not in force.
    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    /// Puts a plan in force, or removes the Service. On a failure its earlier plan stays.
    pub fn apply(&mut self, name: ObjectName, plan: Option<ServicePlan>) {
        let was_waiting = self.waiting.remove(&name).is_some();
        if self.applied.get(&name) == plan.as_ref() {
            return;
        }
        let (old, new) = (
            ServiceRows::of(&name, self.applied.get(&name)),
            ServiceRows::of(&name, plan.as_ref()),
        );
        if let Err((kind, error)) = self.add_supporting(&old, &new) {
            if !was_waiting {
                report(&name, kind, &error);
            }
            self.waiting.extend(plan.map(|plan| (name, plan)));
            return;
        }
        let switched = self.switch_frontends(&name, &old, &new);
        for kind in Kind::SUPPORTING {
            let (old, new) = (old.supporting(kind), new.supporting(kind));
            changed(new, old).for_each(|(key, value)| self.ledger.forget(kind, key, value));
            changed(old, new).for_each(|(key, value)| self.ledger.expect(kind, key, value));
            // A frontend that failed to switch still needs the old sets.
            if switched && let Err(error) = self.ledger.delete(kind, only_in(old, new)) {
                report(&name, kind, &error);
            }
        }
        match plan {
            Some(plan) => self.applied.insert(name, plan),
            None => self.applied.remove(&name),
        };
    }

    fn add_supporting(
        &mut self,
        old: &ServiceRows,
        new: &ServiceRows,
    ) -> Result<(), (Kind, io::Error)> {
        for (done, kind) in Kind::SUPPORTING.into_iter().enumerate() {
            let Err(error) =
                self.ledger.put(kind, changed(old.supporting(kind), new.supporting(kind)))
            else {
                continue;
            };
            // Half a Service would take room from those that fit. But until the maps are settled,
            // frontends that we do not know of may be using these very sets.
            for &kind in Kind::SUPPORTING[..=done].iter().filter(|_| self.settled) {
                // Whatever is left, the next reconciliation removes.
                let _ =
                    self.ledger.delete(kind, only_in(new.supporting(kind), old.supporting(kind)));
            }
            return Err((kind, error));
        }
        Ok(())
    }

    /// Returns whether the kernel's frontends no longer refer to the `old` sets.
    fn switch_frontends(
        &mut self,
        name: &ObjectName,
        old: &ServiceRows,
        new: &ServiceRows,
    ) -> bool {
        let gone = old.frontends.keys().filter(|key| !new.frontends.contains_key(key));
        let mut switched = true;
        for key in gone.chain(new.frontends.keys()) {
            let before = self.owner(key);
            self.set_claim(key, name, new.frontends.get(key));
            let after = self.owner(key);
            before.inspect(|it| self.ledger.forget(Kind::Frontends, bytes_of(key), bytes_of(it)));
            after.inspect(|it| self.ledger.expect(Kind::Frontends, bytes_of(key), bytes_of(it)));
            if before != after
                && let Err(error) = self.write_frontend(key, after)
            {
                report(name, Kind::Frontends, &error);
                (switched, self.settled) = (false, false);
            }
        }
        switched && self.settled
    }

    fn owner(&self, key: &FrontendKey) -> Option<Frontend> {
        Some(self.claims.get(key)?.first()?.1)
    }

    /// The order of claims is the same on every node, and no external address displaces a ClusterIP.
    fn set_claim(&mut self, key: &FrontendKey, name: &ObjectName, frontend: Option<&Frontend>) {
        let claims = self.claims.entry(*key).or_insert_with(|| Vec::with_capacity(1));
        let rivals = claims.len();
        claims.retain(|(claimant, _)| claimant != name);
        claims.extend(frontend.map(|frontend| (name.clone(), *frontend)));
        claims.sort_by(|a, b| (a.1.kind, &a.0).cmp(&(b.1.kind, &b.0)));
        if let [(owner, _), (loser, _), ..] = &claims[..]
            && claims.len() > rivals
        {
            let (address, port, protocol) = (key.addr, key.port, key.protocol);
            tracing::warn!(
                "Services {owner} and {loser} both claim {address:?} port {port}/{protocol}; the first has it until one changes"
            );
        }
        if let Entry::Occupied(entry) = self.claims.entry(*key)
            && entry.get().is_empty()
        {
            entry.remove();
        }
    }

    /// Returns whether it had to write. A frontend that finds no room refers to nothing, so that
    /// is no error here; each reconciliation tries it again.
    fn write_frontend(
        &mut self,
        key: &FrontendKey,
        frontend: Option<Frontend>,
    ) -> io::Result<usize> {
        let result = match &frontend {
            Some(frontend) => {
                self.ledger.put(Kind::Frontends, [(bytes_of(key), bytes_of(frontend))])
            }
            None => self.ledger.delete(Kind::Frontends, [bytes_of(key)]).map(|()| 1),
        };
        match result {
            Err(error) if is_full(&error) => {
                if !std::mem::replace(&mut self.frontends_overflow, true) {
                    let (address, port, remedy) = (key.addr, key.port, Kind::Frontends.remedy());
                    tracing::error!(
                        "the map frontends is full, so {address:?} port {port} and any later ones are not served; {remedy}"
                    );
                }
                Ok(0)
            }
            result => result,
        }
    }

    /// Compares the maps with the plans, and repairs them. With `prune`, it also deletes entries
    /// that no plan accounts for, which is safe only once every Service is known.
    pub fn reconcile(&mut self, prune: bool) -> io::Result<()> {
        self.allowance = self.allowance.saturating_add(READS_PER_RECONCILIATION);
        let is_in_doubt = !self.settled || self.frontends_overflow || !self.waiting.is_empty();
        if is_in_doubt || self.allowance >= Kind::ALL.map(|kind| self.count(kind)).iter().sum() {
            self.compare(prune)?;
            self.allowance = 0;
        }
        for (name, plan) in self.waiting.clone() {
            self.apply(name, Some(plan));
        }
        Ok(())
    }

    fn compare(&mut self, prune: bool) -> io::Result<()> {
        if self.ledger.is_balanced()? {
            self.ledger.end_survey();
            (self.settled, self.frontends_overflow) = (true, false);
        } else {
            let was_settled = std::mem::take(&mut self.settled);
            let mut repairs = self.rewrite(prune)?;
            if prune && self.frontends_overflow {
                // Pruning may have made room.
                repairs += self.rewrite(prune)?;
            }
            self.settled = prune;
            if was_settled && repairs > 0 && !self.frontends_overflow {
                tracing::warn!("repaired {repairs} map entries that differed from the cluster");
            }
        }
        Ok(())
    }

    /// Returns how many entries were wrong.
    fn rewrite(&mut self, prune: bool) -> io::Result<usize> {
        self.ledger.survey()?;
        let mut repairs = 0;
        for (name, plan) in &self.applied {
            let rows = ServiceRows::of(name, Some(plan));
            for kind in Kind::SUPPORTING {
                match self.ledger.put(kind, changed(&Rows::new(), rows.supporting(kind))) {
                    Ok(written) => repairs += written,
                    Err(error) => return Err(io::Error::other(describe(name, kind, &error))),
                }
            }
        }
        for key in self.claims.keys().copied().collect::<Vec<_>>() {
            repairs += self.write_frontend(&key, self.owner(&key))?;
        }
        Ok(repairs + if prune { self.ledger.sweep()? } else { 0 })
    }
}

/// The rows of `new` that `old` lacks or has another value for.
fn changed<'a>(old: &Rows, new: &'a Rows) -> impl Iterator<Item = (&'a [u8], &'a [u8])> {
    new.iter()
        .filter(|(key, value)| old.get(*key) != Some(value))
        .map(|(key, value)| (&key[..], &value[..]))
}

fn only_in<'a>(rows: &'a Rows, other: &Rows) -> impl Iterator<Item = &'a [u8]> {
    rows.keys().filter(|key| !other.contains_key(*key)).map(Vec::as_slice)
}

fn describe(name: &ObjectName, kind: Kind, error: &io::Error) -> String {
    let map = kind.name();
    if is_full(error) {
        format!("the map {map} is full, so Service {name} is not up to date; {}", kind.remedy())
    } else {
        format!("cannot write Service {name} to the map {map}, and will try again: {error}")
    }
}

fn report(name: &ObjectName, kind: Kind, error: &io::Error) {
    tracing::error!("{}", describe(name, kind, error));
}
