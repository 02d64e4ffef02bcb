//! Connection tracking and NAT.
//!
//! A connection is one [`Flow`] record, with its DNAT, its SNAT and the state of both directions.
//! The [`table`] finds it by any of its tuples.

mod expiry;
mod filter;
mod key;
mod record;
pub mod table;
#[cfg(test)]
mod tests;
mod tracking;
pub mod v1;

pub use self::{expiry::*, filter::*, key::*, record::*, tracking::*};
