//! What the running proxy's threads and features share.

use std::sync::Arc;

use proxy_common::base::net::Family;
use tokio::sync::watch;

use crate::{
    bpf::heartbeat::HeartbeatWriter, config::Config, events::Events, http::Health,
    metrics::Metrics, problems::Problems, source::PeerAddresses,
};

pub struct Shared {
    pub config: Arc<Config>,
    pub families: Vec<Family>,
    pub health: Health,
    pub problems: Problems,
    pub heartbeat_writer: HeartbeatWriter,
    pub metrics: Arc<Metrics>,
    pub events: Events,
    /// A value starts the watch of all Nodes, which only direct return needs.
    pub need_of_peers: watch::Sender<Option<PeerAddresses>>,
}
