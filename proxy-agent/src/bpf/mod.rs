//! Loads, pins and attaches the kernel programs, and gives access to their maps.

pub mod anchor;
pub mod attach;
pub mod clock;
pub mod heartbeat;
mod log;
pub mod map;
pub mod mirror;
pub mod pins;
pub mod preflight;
pub mod programs;
pub mod sys;
pub mod table;
