//! Pauses between attempts, which grow and differ from node to node.

use std::time::Duration;

const FIRST: Duration = Duration::from_millis(200);
/// With the jitter, pauses end at 30 to 60 s, as client-go's do.
const LONGEST: Duration = Duration::from_secs(30);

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
        let pause = self.next.mul_f64(1.0 + fastrand::f64());
        self.next = LONGEST.min(self.next * 2);
        pause
    }
}

/// From one to one and a half times `duration`.
pub fn jittered(duration: Duration) -> Duration {
    duration.mul_f64(1.0 + fastrand::f64() / 2.0)
}

#[cfg(test)]
#[test]
fn pauses_end_where_client_gos_do() {
    let mut backoff = Backoff::default();
    let seconds = Vec::from_iter((0..200).map(|_| backoff.pause().as_secs()));
    assert!(seconds[0] == 0 && seconds[8..].iter().all(|it| (30..60).contains(it)), "{seconds:?}");
    assert!(seconds.iter().any(|&it| it > 50));
}
