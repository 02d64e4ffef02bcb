//! Tells the operator and the Service's owner of an ejection, and of its end.

use std::net::SocketAddr;

use proxy_common::features::handshake::Cause;
use tracing::{info, warn};

use crate::{cluster::Cluster, events::Reason, model::ObjectName, shared::Shared};

const EJECTED: Reason = Reason { kind: "Warning", name: "BackendEjected", action: "Eject" };
const RESTORED: Reason = Reason { kind: "Normal", name: "BackendRestored", action: "Restore" };

pub struct Decision {
    pub service: ObjectName,
    pub backend: SocketAddr,
    /// `None` if the backend is back.
    pub cause: Option<Cause>,
    /// False for the steps between a backend's failure and its recovery, which get no Event.
    pub sends_event: bool,
}

impl Decision {
    pub fn announce(&self, shared: &Shared, cluster: &Cluster) {
        let Self { service, backend, cause, sends_event } = self;
        let (reason, what) = match cause {
            Some(Cause::Refused) => (EJECTED, "is ejected: it refuses connections"),
            Some(_) => (EJECTED, "is ejected: it does not answer"),
            None if *sends_event => (RESTORED, "is back: it answers again"),
            None => (RESTORED, "is tried again by clients"),
        };
        let note = format!("backend {backend} of Service {service} {what}");
        match cause {
            Some(_) => warn!("{note}"),
            None => info!("{note}"),
        }
        if *sends_event {
            let uid = cluster.service(service).and_then(|it| it.uid.as_deref());
            let note = format!("On node {}, {note}", shared.config.node_name);
            tokio::spawn(shared.events.on_service((service, uid), reason, &note));
        }
    }
}
