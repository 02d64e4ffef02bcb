//! The integration tests, in one binary to save link time. They need root.

mod core;
mod deploy;
mod firewall;
mod flows;
mod generated;
mod http;
mod install;
mod isolation;
mod lifecycle;
mod load;
mod migration;
mod table;
mod vm_only;
