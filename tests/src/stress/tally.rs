//! Begins attempts at a steady rate, and counts how they fare.

use std::{
    collections::BTreeMap,
    fs, io, panic,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use nix::unistd::{SysconfVar, sysconf};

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
    /// The slow tries that resent a segment while the machine ran, and so lost a packet.
    pub stalled: u32,
    /// By their cause.
    pub failures: BTreeMap<String, u32>,
    pub took: Duration,
    /// Of the whole machine, and so also of the clients and the backend.
    pub processor: Duration,
}

impl Tally {
    pub(super) fn of(
        node: &Host,
        count: u32,
        rate: u32,
        attempt: impl Fn() -> io::Result<Wait> + Sync,
    ) -> Self {
        /// No more datagrams are under way than a backend's socket can hold. By default that is 256
        /// small ones, of which a quarter may have been read and still be charged to it.
        const THREADS: usize = 180;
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
        let (began, busy_before) = (Instant::now(), busy_time());
        thread::scope(|scope| {
            pulse.start(node, scope, &ended);
            // A panic comes back from the thread, so that the pulse ends in any case.
            let outcome = scope.spawn(|| concurrently(THREADS, 0..count, take_turn)).join();
            ended.store(true, Relaxed);
            outcome.unwrap_or_else(|cause| panic::resume_unwind(cause));
        });
        let (took, processor) = (began.elapsed(), busy_time() - busy_before);
        Self { took, processor, ..tally.into_inner().unwrap() }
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

/// Whether a count of rare events is above another by three standard deviations of their difference.
///
/// Netfilter draws source ports at random for the conntrack engine as for kube-proxy, so with equal
/// behaviour each would have the higher count half of the time.
pub fn exceeds_beyond_chance(count: u32, other: u32) -> bool {
    f64::from(count.saturating_sub(other)) > 3.0 * f64::from(count + other).sqrt()
}

/// How long all processors together have worked since the machine started.
fn busy_time() -> Duration {
    /// User, nice, system, interrupts and soft interrupts.
    const COLUMNS: [usize; 5] = [1, 2, 3, 6, 7];
    let stat = fs::read_to_string("/proc/stat").expect("reading /proc/stat");
    let words: Vec<_> = stat.split_whitespace().collect();
    let ticks: u64 = COLUMNS.iter().map(|&at| words[at].parse::<u64>().expect("ticks")).sum();
    let per_second = sysconf(SysconfVar::CLK_TCK).ok().flatten().expect("the length of a tick");
    Duration::from_secs(ticks) / per_second as u32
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
