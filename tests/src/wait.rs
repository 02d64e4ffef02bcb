//! Waiting for conditions.

use std::{
    fmt::Display,
    panic,
    sync::Mutex,
    thread,
    time::{Duration, Instant},
};

/// The deadline for something that should happen. It suits an emulated, loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// How long to listen before calling a packet dropped.
pub const SILENCE: Duration = Duration::from_millis(1500);

/// Repeats `attempt` until it succeeds. Panics with its last error after [`PATIENCE`].
#[track_caller]
pub fn eventually<T, E: Display>(what: &str, attempt: impl FnMut() -> Result<T, E>) -> T {
    within(PATIENCE, what, attempt)
}

#[track_caller]
pub(crate) fn within<T, E: Display>(
    patience: Duration,
    what: &str,
    mut attempt: impl FnMut() -> Result<T, E>,
) -> T {
    let start = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(error) if start.elapsed() > patience => {
                panic!("waited {patience:?} for {what}: {error}")
            }
            Err(_) => thread::sleep(
                (start.elapsed() / 10).clamp(Duration::from_millis(2), Duration::from_millis(250)),
            ),
        }
    }
}

/// Repeats `condition` until it holds. Panics after [`PATIENCE`].
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    eventually(what, || condition().then_some(()).ok_or("it did not happen"));
}

/// Maps `items` on up to `threads` threads, so that their waits overlap. Keeps the order.
pub fn concurrently<T: Send, U: Send>(
    threads: usize,
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> U + Sync,
) -> Vec<U> {
    let items: Vec<_> = items.into_iter().enumerate().collect();
    let threads = threads.min(items.len());
    let queue = Mutex::new(items.into_iter());
    let worker = || {
        let next = || queue.lock().unwrap().next();
        std::iter::from_fn(next).map(|(place, item)| (place, work(item))).collect::<Vec<_>>()
    };
    let mut results: Vec<_> = thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(worker)).collect();
        workers.into_iter().flat_map(join).collect()
    });
    results.sort_by_key(|(place, _)| *place);
    results.into_iter().map(|(_, result)| result).collect()
}

pub(crate) fn join<T>(thread: thread::ScopedJoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause))
}
