//! What the shared code needs from the place where it runs: the kernel, or a test on the host.

use core::ops::ControlFlow;

use crate::base::net::Seconds;

pub trait Platform: Copy {
    /// The monotonic clock.
    fn now(self) -> Seconds;
    fn random(self) -> u32;
    /// Runs `body` up to `times` times. Unlike a `for` loop, the verifier checks it only once.
    fn repeat(self, times: u32, body: impl FnMut(u32) -> ControlFlow<()>);
}

/// A handle to a map's value.
///
/// Between two accesses another processor may change the value, or delete it and reuse its memory
/// for another entry of the same map. So no reference outlives an access.
pub trait Shared<T>: Copy {
    fn read<R>(self, read: impl FnOnce(&T) -> R) -> R;
    fn write<R>(self, write: impl FnOnce(&mut T) -> R) -> R;
    /// A memory barrier. A reader needs one between copying a value and checking its token.
    fn fence(self) {}
}
