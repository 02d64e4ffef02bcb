//! Wall time and processor time.

use std::{
    io,
    time::{Duration, Instant},
};

use nix::{
    sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity},
    time::ClockId,
    unistd::Pid,
};

const THIS_THREAD: Pid = Pid::from_raw(0);

/// Microseconds for each operation.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub wall: f64,
    pub processor: f64,
}

/// The kernel carries a packet on its sender's time, so the two ends' clocks count the whole path.
pub struct Stopwatch {
    server: Option<ClockId>,
    began: Instant,
    used: Duration,
}

impl Stopwatch {
    /// For this thread, and the server's process if it has one.
    pub fn start(server: Option<Pid>) -> io::Result<Self> {
        let server = server.map(ClockId::pid_cpu_clock_id).transpose()?;
        Ok(Self { server, used: used(server)?, began: Instant::now() })
    }

    pub fn stop(self, operations: f64) -> io::Result<Sample> {
        let (wall, processor) = (self.began.elapsed(), used(self.server)? - self.used);
        let each = |time: Duration| time.as_secs_f64() * 1e6 / operations;
        Ok(Sample { wall: each(wall), processor: each(processor) })
    }
}

fn used(server: Option<ClockId>) -> io::Result<Duration> {
    let clocks = [ClockId::CLOCK_THREAD_CPUTIME_ID].into_iter().chain(server);
    clocks.map(|clock| Ok(Duration::from(clock.now()?))).sum()
}

/// Keeps this thread and the programs that it starts on one processor, so that no sample waits for
/// another to wake up.
pub struct Pinned {
    before: CpuSet,
}

impl Pinned {
    pub fn to_this_processor() -> io::Result<Self> {
        let (before, mut only) = (sched_getaffinity(THIS_THREAD)?, CpuSet::new());
        only.set(sched_getcpu()?)?;
        sched_setaffinity(THIS_THREAD, &only)?;
        Ok(Self { before })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        sched_setaffinity(THIS_THREAD, &self.before).expect("restoring the affinity");
    }
}
