//! What can go wrong on a node. Each fault checks its guarantee and leaves the scene as it was.

mod agent;
mod api;
mod crowd;
mod host;
pub mod inspect;
mod kills;
mod leaks;
mod limits;
mod relay;
mod scene;
pub mod soak;

use std::fmt;

pub use self::{
    agent::refusal, api::silent_cut, kills::KillPoint, limits::tables_grow, relay::Outage,
    scene::Scene,
};
use crate::load::Running;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    KillAt(KillPoint),
    KillDuringStart,
    KillDuringSync,
    ChangedPrograms,
    ChangedMapSizes,
    UnknownLayout,
    SecondAgent,
    /// Needs a scene with an API server.
    Api(Outage),
    Scaling,
    FullFlowTable,
    ExhaustedPorts,
    FullServiceMap,
    DeviceChurn,
    LostNetlinkEvents,
    Tampering,
}

impl Fault {
    /// Panics if a guarantee is broken. What the load loses is for the caller to judge.
    pub fn inject(self, scene: &Scene, load: &Running) {
        match self {
            Self::KillAt(point) => kills::kill_at(scene, load, point),
            Self::KillDuringStart => kills::at_random_in_start(scene),
            Self::KillDuringSync => kills::at_random_in_sync(scene),
            Self::ChangedPrograms => agent::change_programs(scene, load),
            Self::ChangedMapSizes => agent::change_map_sizes(scene, load),
            Self::UnknownLayout => agent::unknown_layout(scene, load),
            Self::SecondAgent => agent::second_agent(scene),
            Self::Api(outage) => api::outage(scene, load, outage),
            Self::Scaling => limits::scale_backends(scene),
            Self::FullFlowTable => limits::fill_flow_table(scene, load),
            Self::ExhaustedPorts => limits::exhaust_ports(scene, load),
            Self::FullServiceMap => limits::fill_service_map(scene),
            Self::DeviceChurn => host::churn_devices(scene),
            Self::LostNetlinkEvents => host::lose_netlink_events(scene),
            Self::Tampering => host::tamper(scene),
        }
        scene.wait_until_maps_equal_cluster();
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::KillAt(point) => return f.pad(&format!("kill at {point}")),
            Self::KillDuringStart => "kills during start-up",
            Self::KillDuringSync => "kill during a sync",
            Self::ChangedPrograms => "changed programs",
            Self::ChangedMapSizes => "changed map sizes",
            Self::UnknownLayout => "unknown layout",
            Self::SecondAgent => "second agent",
            Self::Api(Outage::Down) => "API server down",
            Self::Api(Outage::Slow) => "API server slow",
            Self::Api(Outage::Silent) => "API server cut off silently",
            Self::Api(Outage::Gone) => "API server answers 410",
            Self::Api(Outage::Throttled) => "API server answers 429",
            Self::Api(Outage::Unauthorized) => "API server answers 401",
            Self::Scaling => "1 to 1,000 backends",
            Self::FullFlowTable => "full flow table",
            Self::ExhaustedPorts => "exhausted source ports",
            Self::FullServiceMap => "Service that does not fit",
            Self::DeviceChurn => "devices that come and go",
            Self::LostNetlinkEvents => "lost netlink events",
            Self::Tampering => "detached programs, changed maps",
        })
    }
}
