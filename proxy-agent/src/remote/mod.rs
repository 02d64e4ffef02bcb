//! Runs the reading commands for users who may not `exec`.
//!
//! RBAC can limit the API server's proxy to one port only through a Service, which leads to any
//! agent. That agent passes the request on to the node that it names. The proxy strips the user's
//! credentials, so each request carries a token of a ServiceAccount that has no rights. The
//! read-only role may create such tokens, and each agent has the API server review them.

mod command;
mod listener;
mod review;

pub use listener::Listener;
use serde::{Deserialize, Serialize};

/// The name of the Service, the ServiceAccount and the role.
pub const READER: &str = "kube-ebpf-proxy-reader";
/// A token for this audience is worthless to the API server.
pub const AUDIENCE: &str = "kube-ebpf-proxy.io/reader";
pub const PORT_NAME: &str = "reader";
pub const PATH: &str = "/run";

/// The Service and its port, as the API server's proxy and RBAC name them.
pub fn proxy_name() -> String {
    format!("https:{READER}:{PORT_NAME}")
}

#[derive(Serialize, Deserialize)]
pub struct Request {
    pub token: String,
    pub node: String,
    /// The command and its arguments.
    pub words: Vec<String>,
    /// Keeps a request from going round between agents.
    #[serde(default)]
    pub is_forwarded: bool,
}

/// An answer is one of these on each line.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Frame {
    Out(String),
    Err(String),
    /// A write shows whether anyone still listens.
    KeepAlive,
    End {
        succeeded: bool,
    },
}
