//! What every other module builds on.

pub mod checksum;
pub mod drop;
pub mod hash;
pub mod net;
pub mod platform;
pub mod symbol;
