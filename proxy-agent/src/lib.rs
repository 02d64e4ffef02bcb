//! The agent: it follows the cluster and keeps the kernel's maps equal to it.
//!
//! Data flows one way: [`source`] → [`cluster`] → [`plan`] → [`dataplane`].

pub mod cli;
pub mod cluster;
pub mod config;
pub mod dataplane;
pub mod document;
#[cfg(test)]
mod fuzz;
pub mod host;
pub mod http;
mod inspect;
mod install;
mod logging;
pub mod metrics;
pub mod model;
pub mod plan;
pub mod run;
pub mod source;
