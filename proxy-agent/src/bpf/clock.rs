//! The clocks by which the maps record times.

use std::{
    io,
    time::{Duration, SystemTime},
};

use jiff::Timestamp;
use nix::time::{ClockId, clock_gettime};
use proxy_common::{base::net::Seconds, features::handshake::Micros};

/// The clock that the programs read.
pub fn kernel_time() -> io::Result<Seconds> {
    Ok(Seconds::new(clock_gettime(ClockId::CLOCK_MONOTONIC_COARSE)?.tv_sec() as u32))
}

/// When the programs' precise clock read `moment`, which must be within the last hour.
pub fn time_of(moment: Micros) -> io::Result<Timestamp> {
    let now = Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC)?);
    let age = (now.as_micros() as u32).wrapping_sub(moment.micros);
    Timestamp::now().checked_sub(Duration::from_micros(age.into())).map_err(io::Error::other)
}

pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// Reads a [`unix_time`] from the maps, where zero means never.
pub fn timestamp(unix_time: u64) -> Option<Timestamp> {
    Timestamp::from_second(unix_time.try_into().ok().filter(|&second| second != 0)?).ok()
}
