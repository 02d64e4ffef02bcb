//! The debug log.

use aya_log_ebpf::{
    debug,
    macro_support::{Level, level_enabled},
};

use crate::kernel::global;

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

global! {
    pub fn log_served(port: u16, backend_port: u16) {
        debug!((), "port {} goes to a backend's {}", port, backend_port);
    }
}

global! {
    pub fn log_dropped(port: u16, reason: u16) {
        debug!((), "dropped a packet for port {}, reason {}", port, reason);
    }
}
