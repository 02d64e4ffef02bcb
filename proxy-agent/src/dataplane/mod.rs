//! The kernel side: programs, maps and attachments.

mod options;

pub use options::{NodePolicy, NodePortAddresses, Options, PinDir, PodDetector, SocketLb};
