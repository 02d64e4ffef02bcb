//! All that the running proxy does beside serving Services. [`start`] has the one list of features.

mod active_checks;
mod affinity;
mod backend_table;
mod connection_counts;
pub mod conntrack_tuning;
mod dead_connections;
mod dsr;
mod ejection;
mod firewall_warnings;
mod flow_log;
mod handshake;
mod health_check_ports;
mod interface;
mod least_connections;
pub mod offload;
mod pod_names;
mod scan;
mod service_events;
mod slow_start;
mod weights;
pub mod xdp;

use anyhow::Result;
pub use interface::{Context, Feature, Trigger};

use crate::{cluster::Cluster, dataplane::Dataplane, shared::Shared};

pub type Features = Vec<Box<dyn Feature>>;

/// Each feature adopts what an earlier agent left. The sync loop calls them in this order.
pub fn start(
    shared: &Shared,
    dataplane: &mut Dataplane,
    cluster: &mut Cluster,
) -> Result<Features> {
    let (config, pins) = (&shared.config, &dataplane.pins().clone());
    let (reporter, reports) = ejection::reports();
    Ok(vec![
        Box::new(handshake::HandshakeCounting::start(config, pins)?),
        Box::new(affinity::Affinity::open(pins, dataplane.programs())?),
        Box::new(connection_counts::ConnectionCounts::open(config, pins, dataplane.programs())?),
        Box::new(active_checks::ActiveChecks::adopt(config, pins, cluster)?),
        Box::new(ejection::Ejector::adopt(config, pins, reports)?),
        // Slow start takes a backend that returns from ejection for new, and changes its weight.
        Box::new(slow_start::SlowStart::adopt(dataplane)?),
        Box::new(weights::Weights::open(dataplane)?),
        Box::new(least_connections::LeastConnections::adopt(dataplane)?),
        Box::new(dead_connections::DeadConnections::adopt(dataplane)?),
        Box::new(dsr::DirectReturn::adopt(dataplane, reporter)?),
        Box::new(xdp::Xdp::default()),
        // The tuning comes before the offload, which reads the timeouts that it sets.
        Box::new(conntrack_tuning::ConntrackTuning::default()),
        Box::new(offload::Offload::start(pins, dataplane.programs())?),
        Box::new(health_check_ports::HealthCheckListeners::new(shared)),
        Box::new(firewall_warnings::FirewallWarnings::start(shared.problems.clone())?),
        Box::new(service_events::ServiceEvents::default()),
        Box::new(pod_names::PodNames::open(pins, dataplane.programs())?),
        Box::new(flow_log::FlowLog::default()),
    ])
}
