//! A feature's look at all connections, which takes too long for the sync loop's own thread.

use std::{
    future,
    time::{Duration, Instant},
};

use anyhow::Result;
use tokio::{
    task::{JoinHandle, spawn_blocking},
    time::sleep_until,
};

/// A scan is followed by a pause this many times as long as it took.
const REST: u32 = 4;

pub struct Scan<T> {
    due: Option<Instant>,
    earliest: Instant,
    running: Option<(Instant, JoinHandle<Result<T>>)>,
    found: Option<Result<T>>,
}

impl<T> Default for Scan<T> {
    fn default() -> Self {
        Self { due: None, earliest: Instant::now(), running: None, found: None }
    }
}

impl<T: Send + 'static> Scan<T> {
    /// Asks for a scan that begins from now on, and within this time if the pause allows.
    pub fn request(&mut self, within: Duration) {
        let due = Instant::now() + within;
        self.due = Some(self.due.map_or(due, |earlier| earlier.min(due)));
    }

    /// Resolves when a scan is due or has ended. Nothing is lost if the future is dropped.
    pub async fn wait(&mut self) -> Result<()> {
        match (&mut self.running, self.due) {
            (Some((began, task)), _) => {
                self.found = Some(task.await?);
                self.earliest = Instant::now() + began.elapsed() * REST;
                self.running = None;
            }
            (None, Some(due)) => sleep_until(due.max(self.earliest).into()).await,
            (None, None) => future::pending().await,
        }
        Ok(())
    }

    /// After [`Self::wait`], returns what a scan has found, or else starts the work that `prepare` gives.
    pub fn advance<W>(&mut self, prepare: impl FnOnce() -> W) -> Option<Result<T>>
    where
        W: FnOnce() -> Result<T> + Send + 'static,
    {
        self.found.take().or_else(|| {
            (self.due, self.running) = (None, Some((Instant::now(), spawn_blocking(prepare()))));
            None
        })
    }
}
