//! The Services that an earlier agent wrote, and that no plan has named yet.
//!
//! These Services are served unchanged until the whole cluster is known. A set's id depends on its
//! Service's id, so they share no row with a planned Service.

use std::collections::HashSet;

use proxy_common::service::{ServiceId, SetId};

use super::store::{Kind, MapError, RawMaps, Row, Store};

#[derive(Default)]
pub struct Inherited(HashSet<ServiceId>);

impl Inherited {
    pub fn find(store: &Store<impl RawMaps>) -> Result<Self, MapError> {
        let mut services = HashSet::new();
        store.scan(Kind::Frontends, |row| {
            if let Row::Frontend(_, frontend) = row {
                services.insert(frontend.service);
            }
        })?;
        Ok(Self(services))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, service: &ServiceId) -> bool {
        self.0.contains(service)
    }

    pub fn remove(&mut self, service: &ServiceId) {
        self.0.remove(service);
    }

    /// Returns a test for the rows that the inherited Services need.
    pub fn rows<M: RawMaps>(
        &self,
        store: &Store<M>,
    ) -> Result<impl Fn(&Row) -> bool + use<'_, M>, MapError> {
        let mut sets = HashSet::new();
        for kind in [Kind::Frontends, Kind::Shards].into_iter().filter(|_| !self.is_empty()) {
            store.scan(kind, |row| match row {
                Row::Frontend(_, it) if self.contains(&it.service) => {
                    sets.extend([it.cluster.set, it.local.set, it.source_ranges]);
                }
                Row::Shards(set, directory) if sets.contains(&set) => {
                    sets.extend(directory.sets.map(|id| SetId { id }))
                }
                _ => {}
            })?;
        }
        Ok(move |row: &Row| match row {
            Row::Frontend(_, frontend) => self.contains(&frontend.service),
            Row::Endpoint(key, _) => self.contains(&key.service),
            Row::Service(service, _) => self.contains(service),
            Row::Shards(set, _) => sets.contains(set),
            Row::Backend(key, _) | Row::Maglev(key, _) => sets.contains(&key.set),
            Row::SourceRange(key) => {
                sets.contains(&SetId { id: u64::from_ne_bytes(key.range.set) })
            }
        })
    }
}
