//! The programs' events. They flow only while a listener renews its lease, so one that is killed
//! leaves nothing to clean up. A new listener displaces the old, which may have lost its terminal.

use std::{
    io,
    os::fd::AsFd,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use aya::maps::{MapData, RingBuf};
use bytemuck::checked::try_pod_read_unaligned;
use nix::poll::{PollFd, PollFlags, poll};
use proxy_common::{
    base::net::Seconds,
    event::{Counters, Event},
};

use super::Reader;
use crate::bpf::{
    clock::kernel_time,
    map::{self, Map},
    pins::Pins,
};

const LEASE: Seconds = Seconds::new(5);
const RENEWAL: Duration = Duration::from_secs(1);
const LONGEST_WAIT_MS: u16 = 1000;
const BATCH: usize = 1024;

pub struct Listener {
    ring: RingBuf<MapData>,
    counters: Map<u32, Counters>,
    lost_before: u64,
    /// Dropping this sender ends the renewals.
    _listening: mpsc::Sender<()>,
    claim: Claim,
}

/// Stands for one listener.
#[derive(Clone)]
struct Claim {
    pins: Pins,
    token: String,
}

impl Claim {
    fn holds(&self) -> bool {
        self.pins.listener().as_ref() == Some(&self.token)
    }
}

impl Reader {
    pub(crate) fn listen(&self) -> Result<Listener> {
        let claim = Claim { pins: self.pins.clone(), token: fastrand::u64(..).to_string() };
        self.pins.set_listener(&claim.token).context("cannot take the event ring")?;
        let mut ring = self.pins.ring(&map::EVENTS)?;
        // The events in the ring were for an earlier listener.
        while ring.next().is_some() {}
        let counters = self.pins.map(&map::COUNTERS)?;
        let lost_before = counters.total()?.events_lost;

        let until = self.pins.map(&map::TRACE_UNTIL)?;
        let renew = move || until.write(&Seconds::new(kernel_time()?.seconds + LEASE.seconds));
        renew().context("cannot switch the events on")?;
        // A thread renews the lease, so that what a blocked listener misses is counted as lost.
        let (listening, ended) = mpsc::channel();
        let own = claim.clone();
        thread::Builder::new().spawn(move || {
            while ended.recv_timeout(RENEWAL) == Err(RecvTimeoutError::Timeout) && own.holds() {
                renew()?;
            }
            io::Result::Ok(())
        })?;
        Ok(Listener { ring, counters, lost_before, _listening: listening, claim })
    }
}

impl Listener {
    /// Waits a moment for the next events, and may return none.
    pub fn receive(&mut self) -> Result<Vec<Event>> {
        match poll(&mut [PollFd::new(self.ring.as_fd(), PollFlags::POLLIN)], LONGEST_WAIT_MS) {
            Ok(_) | Err(nix::Error::EINTR) => {}
            Err(error) => return Err(error).context("cannot wait for events"),
        }
        ensure!(self.claim.holds(), "a newer trace has taken over on this node");
        let mut events = Vec::new();
        while events.len() < BATCH
            && let Some(bytes) = self.ring.next()
        {
            events.extend(try_pod_read_unaligned::<Event>(&bytes).ok());
        }
        Ok(events)
    }

    /// How many events have found the ring full since the last call.
    pub fn take_lost(&mut self) -> Result<u64> {
        let lost = self.counters.total()?.events_lost;
        Ok(lost.saturating_sub(std::mem::replace(&mut self.lost_before, lost)))
    }
}
