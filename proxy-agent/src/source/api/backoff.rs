//! Pauses between attempts, which grow and differ from node to node.

use std::time::Duration;

const FIRST: Duration = Duration::from_millis(200);
const LONGEST: Duration = Duration::from_secs(10);

pub struct Backoff {
    next: Duration,
}

impl Default for Backoff {
    fn default() -> Self {
        Self { next: FIRST }
    }
}

impl Backoff {
    pub fn pause(&mut self) -> Duration {
        let pause = jittered(self.next);
        self.next = LONGEST.min(self.next * 2);
        pause
    }
}

/// From one to one and a half times `duration`.
pub fn jittered(duration: Duration) -> Duration {
    duration.mul_f64(1.0 + fastrand::f64() / 2.0)
}
