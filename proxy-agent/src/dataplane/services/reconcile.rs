//! Compares the maps with the plans, and repairs them.

use super::{
    Services,
    inherited::Inherited,
    rows::ServiceRows,
    state::Event,
    store::{Kind, MapError, RawMaps},
};

impl<M: RawMaps> Services<M> {
    /// Repairs the planned Services, and tries failed plans again. With `prune`, it also deletes
    /// the Services that an earlier agent left, which is safe only once every Service is known.
    pub fn reconcile(&mut self, prune: bool) -> Result<(), MapError> {
        self.state = self.state.step(Event::ReconciliationBegan);
        let rows = Kind::ALL.map(|kind| self.count(kind)).iter().sum();
        let prunes = prune && !self.inherited.is_empty();
        if prunes || self.waiting() > 0 || self.state.is_comparison_due(rows) {
            let is_routine = self.state.is_in_sync() && self.waiting() == 0 && !prunes;
            if prune {
                self.inherited = Inherited::default();
            }
            let repairs = self.compare()?;
            if is_routine && repairs > 0 {
                self.store.maps.note_tampering();
                tracing::warn!("repaired {repairs} map entries that differed from the cluster");
            }
        }
        for (name, plan) in self.deferred.clone() {
            self.apply(&name, Some(plan));
        }
        if self.has_stale_rows() {
            self.compare()?;
        }
        Ok(())
    }

    /// Returns how many rows were wrong.
    fn compare(&mut self) -> Result<usize, MapError> {
        let repairs = self.repair();
        let event = if repairs.is_ok() { Event::Compared } else { Event::WriteFailed };
        self.state = self.state.step(event);
        repairs
    }

    fn repair(&mut self) -> Result<usize, MapError> {
        if self.store.is_as_desired()? {
            self.store.drop_snapshot();
            self.incomplete.clear();
            self.inherited = Inherited::default();
            return Ok(0);
        }
        self.store.take_snapshot()?;
        let mut repairs = 0;
        for (name, plan) in &self.applied {
            let everything = ServiceRows::default().diff(&ServiceRows::of(name, Some(plan)));
            repairs += self.store.put(everything.new_rows())?;
        }
        let mut without_room = Vec::new();
        for key in self.claims.keys().collect::<Vec<_>>() {
            match self.write_frontend(&key) {
                Err(error) if error.is_full() => without_room.push(key),
                written => repairs += written?,
            }
        }
        let is_inherited = self.inherited.rows(&self.store)?;
        repairs += self.store.sweep(is_inherited)?;
        // The sweep may have made room for the frontends that found none. All others are right by now.
        self.incomplete.clear();
        for key in without_room {
            repairs += self.write_frontend(&key).unwrap_or(0);
        }
        Ok(repairs)
    }
}
