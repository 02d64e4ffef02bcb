//! The programs' events. They are written only while some listener renews its lease, so one that is
//! killed leaves nothing to clean up.

mod pending;
mod record;

use std::{
    io,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use proxy_common::{
    base::net::Seconds,
    event::{EVENT_SLOTS, Event, EventCount, EventScope, EventSlot},
};

use self::pending::Pending;
pub use self::record::Record;
use super::Reader;
use crate::bpf::{
    clock::kernel_time,
    map::{self, Map},
};

const LEASE: Seconds = Seconds::new(5);
const RENEWAL: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(50);

pub struct Listener {
    slots: Map<u32, EventSlot>,
    counts: Map<u32, u64>,
    scope: EventScope,
    /// The number of the last event that was read or lost.
    position: u64,
    /// Without handshake counting, no choice waits for an outcome.
    pending: Option<Pending>,
    /// Dropping this sender ends the renewals.
    _listening: mpsc::Sender<()>,
}

#[derive(Default)]
pub struct Batch {
    /// One for each connection or drop.
    pub events: Vec<Event>,
    /// How many were overwritten before they could be read.
    pub lost: u64,
}

impl Reader {
    pub(crate) fn listen(&self, scope: EventScope) -> Result<Listener> {
        let (until, counts) =
            (self.pins.map(&map::TRACE_UNTIL)?, self.pins.map(&map::EVENT_COUNTS)?);
        let position = count(&counts, EventCount::Written)?;
        let renew = move || {
            let end = Seconds::new(kernel_time()?.seconds + LEASE.seconds);
            (0..=scope as u32).try_for_each(|covered| until.put(&covered, &end))
        };
        renew().context("cannot switch the events on")?;
        // A thread renews the lease, so that what a blocked listener misses is counted as lost.
        let (listening, ended) = mpsc::channel();
        thread::Builder::new().spawn(move || {
            while ended.recv_timeout(RENEWAL) == Err(RecvTimeoutError::Timeout) {
                renew()?;
            }
            io::Result::Ok(())
        })?;
        let (slots, pending) =
            (self.pins.map(&map::EVENTS)?, self.counts_handshakes()?.then(Pending::default));
        Ok(Listener { slots, counts, scope, position, pending, _listening: listening })
    }

    pub(super) fn events_lost(&self) -> Result<u64> {
        Ok(count(&self.pins.map(&map::EVENT_COUNTS)?, EventCount::Lost)?)
    }
}

fn count(counts: &Map<u32, u64>, which: EventCount) -> io::Result<u64> {
    Ok(counts.get(&(which as u32))?.unwrap_or_default())
}

impl Listener {
    /// Waits a moment, and returns what has happened since the last call.
    pub fn receive(&mut self) -> Result<Batch> {
        thread::sleep(POLL);
        let Batch { mut events, lost } = self.read().context("cannot read the events")?;
        // Another listener may have asked for more than this one has.
        events.retain(|event| self.scope == EventScope::All || event.is_failure());
        if let Some(pending) = &mut self.pending {
            events = pending.sift(events, Instant::now());
        }
        Ok(Batch { events, lost })
    }

    fn read(&mut self) -> io::Result<Batch> {
        let (written, mut copies) = (count(&self.counts, EventCount::Written)?, Vec::new());
        let mut last = self.position.max(written.saturating_sub(EVENT_SLOTS));
        while last < written {
            let (number, index) = (last + 1, ((last + 1) % EVENT_SLOTS) as u32);
            if self.slots.get(&index)?.is_some_and(|slot| slot.number < number) {
                break;
            }
            // The slot is read again, since the first copy may have begun before it was complete.
            copies.extend(self.slots.get(&index)?.filter(|slot| slot.number == number));
            last = number;
        }
        // A copy may be torn if the programs have come round to its slot meanwhile.
        let written = count(&self.counts, EventCount::Written)?;
        copies.retain(|slot| slot.number + EVENT_SLOTS > written);
        let lost = last - std::mem::replace(&mut self.position, last) - copies.len() as u64;
        Ok(Batch { events: copies.into_iter().map(|slot| slot.event).collect(), lost })
    }

    /// Adds to the metric of lost events. Two traces that do so at once may lose an addition.
    pub fn count_lost(&self, lost: u64) -> io::Result<()> {
        let total = count(&self.counts, EventCount::Lost)?.wrapping_add(lost);
        self.counts.put(&(EventCount::Lost as u32), &total)
    }
}
