//! Safe wrappers for the kernel's helpers, contexts and maps: all of this crate's `unsafe`.
//!
//! The verifier proves every memory access before a program runs. What it cannot prove is that a
//! map value stays still: another CPU may write it, or delete it and reuse its memory for another
//! entry of that map. Callers that care check again after reading.

mod map;
mod skb;
mod socket;

use core::{arch::asm, ffi::c_void, ops::ControlFlow, ptr};

use aya_ebpf::helpers::{
    bpf_csum_diff, bpf_get_prandom_u32, bpf_jiffies64, bpf_ktime_get_coarse_ns, bpf_loop,
};
pub use map::{InsertError, Lookup, ON_DEMAND, Single, Table, TableShape, Tracked};
use proxy_common::{checksum::Sum, flow::Token, net::Seconds};
pub use skb::{Checksum, RouteQuery, Routing, Skb, Verdict};
pub use socket::{Permission, Socket};

#[inline(always)]
pub fn now() -> Seconds {
    // SAFETY: the helper takes no arguments.
    Seconds::new((unsafe { bpf_ktime_get_coarse_ns() } / 1_000_000_000) as u32)
}

/// Calls [`now`] only once in a kernel tick. Reading the ticks is a plain load.
#[repr(C)]
pub struct Clock {
    tick: u64,
    time: Seconds,
}

impl Clock {
    #[inline(always)]
    pub fn now(&mut self) -> Seconds {
        // SAFETY: the helper takes no arguments.
        let tick = unsafe { bpf_jiffies64() };
        if self.tick != tick {
            (self.tick, self.time) = (tick, now());
        }
        self.time
    }
}

#[inline(always)]
pub fn random() -> u32 {
    // SAFETY: the helper takes no arguments.
    unsafe { bpf_get_prandom_u32() }
}

/// Unlike an unrolled loop, this takes no stack.
#[inline(always)]
pub fn sum<const N: usize>(words: &[u32; N]) -> Sum {
    let (to, len) = (words.as_ptr().cast_mut(), size_of_val(words) as u32);
    // SAFETY: the helper only reads `len` bytes at `to`.
    Sum::of_words(&[unsafe { bpf_csum_diff(ptr::null_mut(), 0, to, len, 0) } as u32])
}

/// Runs `body` up to `times` times. The verifier checks it once instead of once for each turn.
#[inline(always)]
pub fn repeat<F: FnMut(u32) -> ControlFlow<()>>(times: u32, mut body: F) {
    extern "C" fn turn<F: FnMut(u32) -> ControlFlow<()>>(index: u64, body: *mut F) -> u64 {
        // SAFETY: `repeat` passes its own closure, and does not touch it until the loop ends.
        let body = unsafe { &mut *body };
        // The verifier wants to see that the result is 0 or 1.
        core::hint::black_box(u64::from(body(index as u32).is_break())) & 1
    }
    // SAFETY: `turn` has the signature that the helper calls, for this closure's type.
    unsafe { bpf_loop(times, turn::<F> as *mut c_void, ptr::from_mut(&mut body).cast(), 0) };
}

/// Adds one atomically, and returns the value before.
#[inline(always)]
pub fn increment(counter: &mut u64) -> u64 {
    let mut value = 1;
    // SAFETY: the reference is valid and aligned. `core` has no atomics that write for BPF.
    unsafe {
        asm!("{v} = atomic_fetch_add((u64 *)({p} + 0), {v})", v = inout(reg) value, p = in(reg) counter);
    }
    value
}

/// Atomically swaps `token` for zero if it still is `expected`. Only one caller can succeed.
#[inline(always)]
pub fn take_token(token: &mut Token, expected: Token) -> bool {
    let mut found = expected.token;
    // SAFETY: the reference is valid and aligned.
    unsafe {
        asm!("w0 = cmpxchg32_32(r1 + 0, w0, w2)", inout("w0") found, in("r1") token, in("w2") 0);
    }
    found == expected.token
}
