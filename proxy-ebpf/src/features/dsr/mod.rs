//! The packets of direct return. `proxy_common::features::dsr` has their format.

mod decap;
mod encap;
mod flows;
mod fragments;

pub use decap::{decap_packet, is_encapsulated, limit_segments};
pub use encap::{OuterHeader, send_encapsulated};
pub use flows::{amend_draft, draft_decapsulated, has_backend, is_node_up, is_on, is_resumable};
pub use fragments::keep_tail;
