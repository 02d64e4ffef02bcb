//! The packets of direct return. `proxy_common::features::dsr` has their format.

mod flows;
mod fragments;
mod unwrap;
mod wrap;

pub use flows::{amend_draft, draft_unwrapped, has_backend, has_home, is_on, is_resumable};
pub use fragments::keep_tail;
pub use unwrap::{is_wrapped, limit_segments, unwrap_packet};
pub use wrap::{Envelope, send_wrapped};
