//! kube-proxy's HTTP surface: health, metrics and Services' health-check ports.

mod health;
mod node_ports;
mod routes;
mod server;

pub use health::Health;
pub use node_ports::HealthCheckPorts;
pub use routes::{health_routes, metrics_routes, readiness_routes};
pub use server::{accept, answer, bind, bind_with_retries, serve};

#[cfg(test)]
mod tests;
