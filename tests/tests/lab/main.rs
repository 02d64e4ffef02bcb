//! The integration tests, in one binary to save link time. They need root.

mod algorithms;
mod bpftool;
mod cni;
mod coexistence;
mod commands;
mod core;
mod deploy;
mod devices;
mod fast_path;
mod faults;
mod firewall;
mod flows;
mod footprint;
mod generated;
mod http;
mod install;
mod isolation;
mod lifecycle;
mod load;
mod manual;
mod migration;
mod monitoring;
mod sockets;
mod table;
mod tuples;
mod vm_only;
