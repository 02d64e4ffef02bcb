//! Compares the programs' counts with the connections that exist.
//!
//! A connection can end without a packet: it times out, its client vanishes, or conntrack is flushed.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use proxy_common::{features::least_connections::Load, flow::Connection, service::EndpointKey};

use crate::{
    bpf::{map, pins::Pins},
    features::backend_table::Rows,
    model::Weight,
    reader::Reader,
};

type Records = HashMap<Connection, EndpointKey>;

pub struct Audit {
    /// How far each backend's count is below the number of its records.
    errors: Rows<i64>,
    counted: Records,
    open: Records,
}

impl Audit {
    pub fn take(pins: &Pins) -> Result<Self> {
        let loads = || {
            let mut loads = Rows::new();
            pins.map(&map::LOADS)?.scan(|key, load| _ = loads.insert(key, load))?;
            anyhow::Ok(loads)
        };
        let (before, mut counted, mut records) = (loads()?, Records::new(), Rows::new());
        pins.map(&map::COUNTED)?.scan(|connection, key| _ = counted.insert(connection, key))?;
        let after = loads()?;
        counted.values().for_each(|key| *records.entry(*key).or_default() += 1);
        let errors = Rows::from_iter(after.iter().map(|(key, after)| {
            let records = records.get(key).copied().unwrap_or_default();
            (*key, before.get(key).map_or(0, |before| error([before, after], records)))
        }));

        let services = HashSet::<_>::from_iter(after.keys().map(|key| key.service));
        let mut open = Records::new();
        Reader::of(pins).live_connections(
            |service| services.contains(&service),
            |it| open.extend(it.is_open.then_some((it.as_sent, it.endpoint))),
        )?;
        Ok(Self { errors, counted, open })
    }

    pub fn is_empty(&self) -> bool {
        self.errors.is_empty() && self.counted.is_empty()
    }

    /// Makes the maps true, and forgets the backends that are not `wanted`.
    ///
    /// Returns the connections that are open but not counted. Most of them have only just begun, so
    /// one is added only if it was `uncounted` the last time too.
    pub fn correct(
        self,
        pins: &Pins,
        wanted: &Rows<Weight>,
        uncounted: &HashSet<Connection>,
    ) -> Result<HashSet<Connection>> {
        let Self { mut errors, counted, mut open } = self;
        let (loads, records) = (pins.map(&map::LOADS)?, pins.map(&map::COUNTED)?);
        open.retain(|_, key| wanted.contains_key(key));
        for (connection, key) in counted {
            if open.get(&connection) == Some(&key) {
                open.remove(&connection);
            } else if records.get(&connection)? == Some(key) {
                records.delete(&connection)?;
                *errors.entry(key).or_default() -= 1;
            }
        }
        for (connection, key) in open.iter().filter(|(it, _)| uncounted.contains(it)) {
            if records.get(connection)?.is_none() && records.put(connection, key).is_ok() {
                *errors.entry(*key).or_default() += 1;
            }
        }
        for (key, error) in errors {
            if !wanted.contains_key(&key) {
                loads.delete(&key)?;
            } else if let Some(load) = loads.get(&key)?.filter(|_| error != 0) {
                // What the programs count in this instant is lost, and is the next audit's error.
                loads
                    .put(&key, &Load { opened: load.opened.wrapping_add_signed(error), ..load })?;
            }
        }
        Ok(open.into_keys().collect())
    }
}

/// By how much a backend's count must rise to agree with its `records`, which were read between two
/// readings of its load. Connections that began or ended meanwhile may or may not be among them.
fn error([before, after]: [&Load; 2], records: i64) -> i64 {
    let least = before.opened.wrapping_sub(after.closed) as i64;
    let most = after.opened.wrapping_sub(before.closed) as i64;
    records.saturating_sub(records.min(most).max(least))
}

#[cfg(test)]
#[test]
fn only_what_the_traffic_cannot_explain_is_an_error() {
    let load = |opened, closed| Load { opened, closed, ..Load::default() };
    let (before, after) = (load(100, 90), load(105, 93));
    assert_eq!([4, 7, 15, 17].map(|records| error([&before, &after], records)), [-3, 0, 0, 2]);
    assert_eq!(error([&load(0, 2); 2], 1), 3);
}
