//! The agent: it follows the cluster and keeps the kernel's maps equal to it.
//!
//! Data flows one way: `source` → `cluster` → `plan` → `dataplane`.

mod checks;
mod cli;
mod cluster;
mod config;
mod dataplane;
mod document;
mod dsr;
mod duration;
mod ejection;
mod errand;
#[cfg(test)]
mod fuzz;
mod host;
mod http;
mod inspect;
mod install;
mod kill_point;
mod kubeconfig;
mod logging;
mod metrics;
mod model;
mod pacing;
mod plan;
mod plugin;
mod printable;
mod probe;
mod problems;
#[cfg(target_env = "gnu")]
mod resolver;
mod run;
mod source;

pub use cli::main;
