//! Notices when a processor cannot keep up with its packets: it stands still, as a virtual one does
//! while its host is busy, or its `ksoftirqd` gets too little time.
//!
//! Packets then wait in its queue while TCP's timers run out, and are resent though none was lost.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr, UdpSocket},
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::{self, Scope},
    time::{Duration, Instant},
};

use nix::{
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    unistd::Pid,
};

use crate::{Family, Host, PATIENCE, Protocol};

const BEAT: Duration = Duration::from_millis(250);
/// Below the second after which a SYN is resent.
const PAUSE: Duration = Duration::from_millis(750);
const HOPS: usize = 4;
/// A round trip in the lab joins the queue for each of up to ten links, and data is resent after
/// 200 ms. This is a quarter of the delay that would cause that.
const SLOW_TRIP: Duration = Duration::from_millis(20);
const THIS_THREAD: Pid = Pid::from_raw(0);

/// A thread on each processor, which times datagrams to itself through that processor's queue.
pub struct Pulse(Vec<(usize, Mutex<Beats>)>);

struct Beats {
    last: Instant,
    last_after_pause: Option<Instant>,
}

impl Beats {
    fn beat(&mut self, now: Instant, trip: Duration) {
        if now - self.last > PAUSE || trip > SLOW_TRIP {
            self.last_after_pause = Some(now);
        }
        self.last = now;
    }

    /// A pause also counts before the beat that ends it.
    fn paused_between(&self, began: Instant, now: Instant) -> bool {
        now - self.last > PAUSE || self.last_after_pause.is_some_and(|end| end > began)
    }
}

impl Pulse {
    pub fn new() -> Self {
        let allowed = sched_getaffinity(THIS_THREAD).expect("listing the processors");
        let processors = (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true));
        let beats = || Beats { last: Instant::now(), last_after_pause: None }.into();
        Self(processors.map(|cpu| (cpu, beats())).collect())
    }

    /// The datagrams stay on the loopback device of `host`.
    pub fn start<'a>(&'a self, host: &Host, scope: &'a Scope<'a, '_>, stopped: &'a AtomicBool) {
        for (cpu, beats) in &self.0 {
            let socket = loop_on(host).expect("opening a socket to itself");
            scope.spawn(move || {
                let mut only = CpuSet::new();
                let pinned = only.set(*cpu).and_then(|()| sched_setaffinity(THIS_THREAD, &only));
                pinned.expect("choosing a processor");
                while !stopped.load(Relaxed) {
                    thread::sleep(BEAT);
                    let began = Instant::now();
                    for _ in 0..HOPS {
                        let hop = socket.send(&[0]).and_then(|_| socket.recv(&mut [0]));
                        hop.expect("sending a datagram over loopback");
                    }
                    beats.lock().unwrap().beat(Instant::now(), began.elapsed());
                }
            });
        }
    }

    pub fn paused_since(&self, began: Instant) -> bool {
        self.0.iter().any(|(_, beats)| beats.lock().unwrap().paused_between(began, Instant::now()))
    }
}

fn loop_on(host: &Host) -> io::Result<UdpSocket> {
    let socket = host.socket(Protocol::Udp, Family::V4);
    socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())?;
    socket.connect(&socket.local_addr()?)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    Ok(socket.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_excuses_only_what_it_overlaps() {
        let start = Instant::now();
        let at = |millis| start + Duration::from_millis(millis);
        let mut beats = Beats { last: start, last_after_pause: None };
        beats.beat(at(300), Duration::ZERO);
        assert!(!beats.paused_between(at(0), at(400)));
        assert!(beats.paused_between(at(0), at(1300)));
        beats.beat(at(1400), Duration::ZERO);
        assert!(beats.paused_between(at(1000), at(1500)));
        assert!(!beats.paused_between(at(1450), at(1500)));
        beats.beat(at(1700), 2 * SLOW_TRIP);
        assert!(beats.paused_between(at(1450), at(1800)));
    }
}
