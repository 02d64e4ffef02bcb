//! The packets of direct return. `proxy_common::features::dsr` has their format.

mod fragments;
mod unwrap;
mod wrap;

pub use fragments::keep_tail;
pub use unwrap::{is_wrapped, limit_segments, unwrap_packet};
pub use wrap::{Envelope, room, wrap_packet};
