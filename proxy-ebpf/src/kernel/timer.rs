//! A timer that goes on for as long as its map is pinned, whatever becomes of the agent.

use core::{ffi::c_void, time::Duration};

use aya_ebpf::{
    btf_maps::Array,
    helpers::generated::{bpf_timer_init, bpf_timer_set_callback, bpf_timer_start},
};
use proxy_common::base::platform::Shared;

use super::{Single, map::raw};

/// The kernel finds a timer by this name in the map's type information.
#[repr(C)]
struct bpf_timer {
    opaque: [u64; 2],
}

#[repr(C)]
pub struct Timer<T> {
    timer: bpf_timer,
    state: T,
}

/// What a timer does. It runs in a soft interrupt, and never twice at once.
pub trait Tick {
    /// Returns how long to wait before the next tick.
    fn tick(&mut self) -> Duration;
}

impl<T: Tick> Timer<T> {
    /// Starts the timer in `map`, or takes it over from an earlier program.
    pub fn start(map: &Array<Self, 1>) -> Option<()> {
        const CLOCK_MONOTONIC: u64 = 1;
        let timer = map.value()?.write(|it| raw(&it.timer).cast());
        // SAFETY: the timer lies in this map, and `fire` has the signature that the kernel calls.
        let result = unsafe {
            // This fails if the timer exists already, and if there is none, so do the others.
            bpf_timer_init(timer, raw(map), CLOCK_MONOTONIC);
            bpf_timer_set_callback(timer, Self::fire as *mut c_void) | bpf_timer_start(timer, 0, 0)
        };
        (result as i32 == 0).then_some(())
    }

    extern "C" fn fire(_map: *mut c_void, _key: *mut c_void, this: &mut Self) -> i32 {
        let pause = this.state.tick();
        let nanoseconds = pause.as_secs() * 1_000_000_000 + u64::from(pause.subsec_nanos());
        // SAFETY: the timer lies in a map.
        unsafe { bpf_timer_start(raw(&this.timer).cast(), nanoseconds, 0) };
        0
    }
}
