//! Keeps background work that may come again and again to a share of a processor.

use std::{thread, time::Duration};

use nix::time::{ClockId, clock_gettime};

/// Does the work, and then sleeps `factor` times as long as it has kept this thread busy.
pub fn paced(factor: u32, work: impl FnOnce()) {
    let busy =
        || clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map_or(Duration::ZERO, Duration::from);
    let began = busy();
    work();
    thread::sleep(busy().saturating_sub(began) * factor);
}
