//! The debug log.
//!
//! These functions are global, so the verifier checks each once, and not on every path that leads
//! to it. Linux 6.1 wants a global function to return a number.

use aya_log_ebpf::{
    debug,
    macro_support::{Level, level_enabled},
};

/// Stands in for `core` inside `debug!`, which hides the size of a record from the compiler and
/// then rounds it up in a loop. Linux 7.3's verifier merges that loop's results, and refuses to
/// reserve a size that is not a constant. Ours are, once the compiler may see them.
mod core {
    pub use ::core::num;

    pub mod hint {
        pub use ::core::convert::identity as black_box;
    }
}

/// A constant to the verifier, which removes the calls when the log is off.
pub fn is_on() -> bool {
    level_enabled(Level::Debug)
}

#[inline(never)]
#[unsafe(no_mangle)]
pub extern "C" fn log_served(port: u16, backend_port: u16) -> i32 {
    debug!((), "port {} goes to a backend's {}", port, backend_port);
    0
}

#[inline(never)]
#[unsafe(no_mangle)]
pub extern "C" fn log_dropped(port: u16, reason: u8) -> i32 {
    debug!((), "dropped a packet for port {}, reason {}", port, reason);
    0
}
