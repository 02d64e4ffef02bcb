//! The agent: it follows the cluster and keeps the kernel's maps equal to it.
//!
//! Data flows one way: [`source`] → [`cluster`] → [`plan`] → [`dataplane`].

pub mod cluster;
pub mod dataplane;
pub mod document;
pub mod host;
pub mod model;
pub mod plan;
pub mod source;
