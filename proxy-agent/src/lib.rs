//! The agent: it follows the cluster and keeps the kernel's maps equal to it.
//!
//! Data flows one way: `source` → `cluster` → `plan` → `dataplane`. Each module uses only those
//! that are declared before it.

mod util;

mod host;

mod kubeconfig;
mod model;
mod options;

mod firewall;

mod bpf;
mod plan;

mod reader;
mod source;

mod dataplane;

mod cluster;
mod problems;

mod config;
mod events;
mod metrics;

mod http;
mod remote;

mod shared;

mod features;

mod commands;
mod run;

mod cli;

pub use cli::main;
