//! The offload's clock.

use crate::layout;

layout! {
    /// The monotonic clock in units of 2²⁴ ns, about 17 ms. It wraps around.
    pub struct Moment [4] {
        pub units: u32,
    }
}

impl Moment {
    /// 940 ms, which leaves the coarse clock room to lag within a second.
    pub(super) const LEASE_TIME: u32 = 56;
    /// The most time that a lease can have left. It exceeds the lease time, since the processor
    /// that granted the lease may have read the clock a little later.
    pub(super) const MOST_LEFT: u32 = Self::LEASE_TIME + 2;

    pub fn from_nanoseconds(nanoseconds: u64) -> Self {
        Self { units: (nanoseconds >> 24) as u32 }
    }

    pub fn plus_lease_time(self) -> Self {
        Self { units: self.units.wrapping_add(Self::LEASE_TIME) }
    }
}
