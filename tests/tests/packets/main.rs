//! Feeds single packets to the programs of running agents, and checks every byte that comes back.
//!
//! The kernel only runs the program: none of these packets reaches a device.

mod bad_input;
mod checksum_complete;
mod connection;
mod edge;
mod flows;
mod fuzz;
mod programs;
mod reordering;
mod rig;
mod test_run;
mod translation;
mod wire;
