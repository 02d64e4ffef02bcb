//! The packets of direct return. `proxy_common::dsr` has their format.

mod fragments;
#[allow(unsafe_code, reason = "a global function needs a symbol, and takes pointers")]
mod global;
mod unwrap;
mod wrap;

pub use fragments::keep_tail;
pub use global::{Sent, send, unwrap};
pub use unwrap::{is_wrapped, limit_segments};
pub use wrap::Envelope;
