//! The node's network settings.

use std::fs;

/// A number below `/proc/sys/net`.
pub fn read(name: &str) -> Option<u32> {
    fs::read_to_string(format!("/proc/sys/net/{name}")).ok()?.trim().parse().ok()
}
