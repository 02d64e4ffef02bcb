//! Safe wrappers for the kernel's helpers, contexts and maps: all of this crate's `unsafe` but the
//! entry points'.

pub mod conntrack;
mod fib;
mod frame;
mod global;
mod map;
mod memory;
mod netns;
mod scratch;
mod shared;
mod skb;
mod socket;
mod socket_event;
mod symbol;
mod timer;
mod xdp;

use core::{ffi::c_void, ops::ControlFlow, ptr};

use aya_ebpf::helpers::{
    bpf_csum_diff, bpf_get_prandom_u32, bpf_jiffies64, bpf_ktime_get_coarse_ns, bpf_ktime_get_ns,
    bpf_loop,
};
pub use fib::{RouteQuery, Routing};
pub use frame::{Both, Checksum, Frame};
pub(crate) use global::global;
pub use global::{Argument, Code, FAILURE};
pub use map::{
    ALIGNED, Hash, Lookup, LruShape, LruTable, Single, Table, TableShape, Update, longest_match,
};
pub use netns::Netns;
use proxy_common::{
    base::{checksum::Sum, net::Seconds, platform::Platform},
    features::{handshake::Micros, offload::Moment},
};
pub use scratch::{Guarded, Scratch};
pub use shared::Handle;
pub use skb::{Buffer, Depth, NetDevice, Skb, Verdict};
pub use socket::{Permission, Socket, SocketContext};
pub use socket_event::{SocketEvent, Stage};
pub use symbol::has_conntrack;
pub use timer::{Tick, Timer};
pub use xdp::{Action, Xdp};

/// Where the code of `proxy_common` runs. The modules above give it their maps.
#[derive(Clone, Copy)]
pub struct Kernel;

impl Platform for Kernel {
    fn now(self) -> Seconds {
        seconds(nanoseconds())
    }

    fn random(self) -> u32 {
        // SAFETY: the helper takes no arguments.
        unsafe { bpf_get_prandom_u32() }
    }

    fn repeat(self, times: u32, body: impl FnMut(u32) -> ControlFlow<()>) {
        repeat(times, body);
    }
}

/// Reads the precise clock. The coarse clock, used elsewhere, is cheaper but as old as the kernel's
/// last tick.
pub fn precise_time() -> (Micros, Seconds) {
    // SAFETY: the helper takes no arguments.
    let now = unsafe { bpf_ktime_get_ns() };
    (Micros::from_nanoseconds(now), seconds(now))
}

fn nanoseconds() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { bpf_ktime_get_coarse_ns() }
}

fn seconds(nanoseconds: u64) -> Seconds {
    Seconds::new((nanoseconds / 1_000_000_000) as u32)
}

fn repeat<F: FnMut(u32) -> ControlFlow<()>>(times: u32, mut body: F) {
    extern "C" fn turn<F: FnMut(u32) -> ControlFlow<()>>(index: u64, body: *mut F) -> u64 {
        // SAFETY: `repeat` passes its own closure, and does not touch it until the loop ends.
        let body = unsafe { &mut *body };
        // The verifier wants to see that the result is 0 or 1.
        core::hint::black_box(u64::from(body(index as u32).is_break())) & 1
    }
    // SAFETY: `turn` has the signature that the helper calls, for this closure's type.
    unsafe { bpf_loop(times, turn::<F> as *mut c_void, ptr::from_mut(&mut body).cast(), 0) };
}

/// Asks for the time only once in a kernel tick. Reading the ticks is a plain load.
#[repr(C)]
pub struct Clock {
    tick: u64,
    time: Seconds,
    moment: Moment,
}

impl Clock {
    pub fn now(&mut self) -> Seconds {
        self.advance();
        self.time
    }

    pub fn moment(&mut self) -> Moment {
        self.advance();
        self.moment
    }

    /// A number that changes every few milliseconds.
    pub fn tick(&mut self) -> u64 {
        self.advance();
        self.tick
    }

    fn advance(&mut self) {
        // SAFETY: the helper takes no arguments.
        let tick = unsafe { bpf_jiffies64() };
        if self.tick != tick {
            let now = nanoseconds();
            (self.tick, self.time, self.moment) =
                (tick, seconds(now), Moment::from_nanoseconds(now));
        }
    }
}

/// Sums words through a helper, which unlike an unrolled loop takes no stack.
pub fn sum<const N: usize>(words: &[u32; N]) -> Sum {
    let (to, len) = (words.as_ptr().cast_mut(), size_of_val(words) as u32);
    // SAFETY: the helper only reads `len` bytes at `to`.
    Sum::of_words(&[unsafe { bpf_csum_diff(ptr::null_mut(), 0, to, len, 0) } as u32])
}
