//! Begins attempts at a steady rate, and counts how they fare.

use std::{
    collections::BTreeMap,
    io, panic,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use crate::{Host, concurrently, load::pulse::Pulse};

/// How long an attempt waited for its first answer.
pub struct Wait {
    pub took: Duration,
    /// Whether the client had to send a segment again.
    pub resent: bool,
}

#[derive(Debug, Default)]
pub struct Tally {
    /// Fewer than were asked for, if the load gave up.
    pub tried: u32,
    /// Answered after a second or more.
    pub slow: u32,
    /// Those of the slow that resent a segment while the machine ran, and so lost a packet.
    pub stalled: u32,
    /// By their cause.
    pub failures: BTreeMap<String, u32>,
}

impl Tally {
    pub(super) fn of(
        node: &Host,
        count: u32,
        rate: u32,
        attempt: impl Fn() -> io::Result<Wait> + Sync,
    ) -> Self {
        /// No more datagrams are under way than a backend's socket can hold.
        const THREADS: usize = 200;
        /// Each failure may take a whole timeout.
        const GIVE_UP_AT: u32 = 400;
        let (tally, pace) = (Mutex::new(Self::default()), Pace::new(rate));
        let (pulse, ended) = (Pulse::new(), AtomicBool::new(false));
        let take_turn = |_| {
            if tally.lock().unwrap().failed() < GIVE_UP_AT {
                pace.wait_for_turn();
                let began = Instant::now();
                let result = attempt();
                tally.lock().unwrap().count(result, || pulse.paused_since(began));
            }
        };
        thread::scope(|scope| {
            pulse.start(node, scope, &ended);
            // A panic comes back from the thread, so that the pulse ends in any case.
            let outcome = scope.spawn(|| concurrently(THREADS, 0..count, take_turn)).join();
            ended.store(true, Relaxed);
            outcome.unwrap_or_else(|cause| panic::resume_unwind(cause));
        });
        tally.into_inner().unwrap()
    }

    pub fn failed(&self) -> u32 {
        self.failures.values().sum()
    }

    pub(super) fn fail(&mut self, cause: String) {
        *self.failures.entry(cause).or_default() += 1;
    }

    fn count(&mut self, result: io::Result<Wait>, machine_paused: impl FnOnce() -> bool) {
        self.tried += 1;
        match result {
            Ok(Wait { took, resent }) if took >= Duration::from_secs(1) => {
                self.slow += 1;
                self.stalled += u32::from(resent && !machine_paused());
            }
            Ok(_) => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                self.fail("no answer".into())
            }
            Err(error) => self.fail(error.to_string()),
        }
    }
}

struct Pace {
    interval: Duration,
    due: Mutex<Instant>,
}

impl Pace {
    fn new(rate: u32) -> Self {
        Self { interval: Duration::from_secs(1) / rate, due: Instant::now().into() }
    }

    fn wait_for_turn(&self) {
        /// How much of a delay is made up for. More would be a burst, and so another load.
        const BACKLOG: Duration = Duration::from_millis(200);
        let mut due = self.due.lock().unwrap();
        *due = (*due + self.interval).max(Instant::now() - BACKLOG);
        let turn = *due;
        drop(due);
        thread::sleep(turn.saturating_duration_since(Instant::now()));
    }
}
