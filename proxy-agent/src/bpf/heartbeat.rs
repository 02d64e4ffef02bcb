//! The heartbeat, by which the programs and the commands know that an agent runs.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread,
    time::Duration,
};

use anyhow::Result;
use proxy_common::{
    base::net::Peer,
    features::absence::{Beat, Heartbeat},
};

use super::{
    clock::{kernel_time, unix_time},
    map::{self, Map},
    pins::Pins,
};

const PERIOD: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct HeartbeatWriter(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// `None` until [`HeartbeatWriter::start`].
    map: Option<Map<u32, Heartbeat>>,
    last: Heartbeat,
    is_informed: bool,
}

impl HeartbeatWriter {
    /// `health` is where the agent answers health checks, and so where kube-proxy would.
    pub fn new(health: Option<SocketAddr>) -> Self {
        let reachable = |at: SocketAddr| match at.ip().is_unspecified() {
            true => Peer::from(SocketAddr::from((Ipv4Addr::LOCALHOST, at.port()))),
            false => at.into(),
        };
        let last =
            Heartbeat { health: health.map(reachable).unwrap_or_default(), ..Heartbeat::default() };
        Self(Arc::new(Mutex::new(State { last, ..State::default() })))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Writes the heartbeat from a thread of its own, so that no long sync delays it. Only the
    /// first call has an effect.
    pub fn start(&self, pins: &Pins) -> Result<()> {
        let mut state = self.state();
        if state.map.is_some() || state.last.is_last {
            return Ok(());
        }
        let earlier = state.map.insert(pins.map(&map::HEARTBEAT)?).read()?;
        (state.last.beat, state.last.informed_at) = (earlier.beat, earlier.informed_at);
        state.beat()?;
        let heartbeat_writer = self.clone();
        thread::Builder::new().name("heartbeat".into()).spawn(move || {
            loop {
                thread::sleep(PERIOD);
                let mut state = heartbeat_writer.state();
                if !state.last.is_last
                    && let Err(error) = state.beat()
                {
                    tracing::warn!("cannot write the heartbeat: {error}");
                }
            }
        })?;
        Ok(())
    }

    /// Records whether the agent receives the cluster's changes.
    pub fn set_informed(&self, is_informed: bool) {
        let mut state = self.state();
        if std::mem::replace(&mut state.is_informed, is_informed) != is_informed {
            // If this write fails, the next periodic one logs the error.
            let _ = state.beat();
        }
    }

    pub fn is_informed(&self) -> bool {
        self.state().is_informed
    }

    /// Tells the programs that the agent is exiting, so that they need not wait for a timeout.
    pub fn stop(&self) {
        let mut state = self.state();
        state.last.is_last = true;
        // If this write fails, the programs notice that the heartbeat has stopped.
        let _ = state.beat();
    }
}

impl State {
    fn beat(&mut self) -> io::Result<()> {
        let Some(map) = &self.map else { return Ok(()) };
        self.last.beat = Beat { count: self.last.beat.count.checked_add(1).unwrap_or(1) };
        self.last.at = kernel_time()?;
        if self.is_informed {
            self.last.informed_at = unix_time();
        }
        map.write(&self.last)
    }
}

/// Whether an agent is writing the heartbeat in these maps. The answer takes a few seconds if one
/// has only just died.
pub fn is_beating(pins: &Pins) -> Result<bool> {
    let map = pins.map(&map::HEARTBEAT)?;
    let first = map.read()?.beat;
    loop {
        let heartbeat = map.read()?;
        if !heartbeat.is_running(kernel_time()?) {
            return Ok(false);
        } else if heartbeat.beat != first {
            return Ok(true);
        }
        thread::sleep(PERIOD / 10);
    }
}
