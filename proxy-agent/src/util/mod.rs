//! What any program needs. Nothing here knows of Kubernetes or the kernel.

pub mod crypto;
pub mod digest;
pub mod document;
pub mod duration;
#[cfg(test)]
pub mod fuzz;
pub mod kill_point;
pub mod logging;
pub mod pacing;
pub mod printable;
#[cfg(target_env = "gnu")]
pub mod resolver;
