//! Tells a Service's owner, by an Event, of what it asks for and does not get.

use std::{
    collections::{BTreeSet, HashMap},
    time::{Duration, Instant},
};

use tracing::warn;

use super::interface::{Context, Feature, Trigger};
use crate::{events::Reason, model::ObjectName, options::Switch, plan::ServicePlan};

/// How many of the cluster's nodes send an Event, on average. The API server keeps only the first.
const SENDERS: usize = 10;
/// The API server forgets an Event after an hour.
const REPEAT: Duration = Duration::from_mins(20);

const INVALID: &str = "InvalidAnnotation";
const NOT_ALLOWED: &str = "AnnotationNotAllowed";

/// An Event's reason and note.
type Warning = (&'static str, String);

#[derive(Default)]
pub struct ServiceEvents {
    known: HashMap<ObjectName, BTreeSet<Warning>>,
    unsent: Vec<(ObjectName, Warning)>,
    repeated: Option<Instant>,
}

impl Feature for ServiceEvents {
    fn amend(&mut self, name: &ObjectName, plan: Option<&mut ServicePlan>, context: &mut Context) {
        let known = self.known.remove(name).unwrap_or_default();
        let warnings = warnings(name, plan.as_deref(), context);
        for warning @ (reason, note) in warnings.difference(&known) {
            // The source has logged the invalid ones.
            if *reason != INVALID {
                warn!("Service {name}: {note}");
            }
            self.unsent.push((name.clone(), warning.clone()));
        }
        if !warnings.is_empty() {
            self.known.insert(name.clone(), warnings);
        }
    }

    fn update(&mut self, _: Trigger, Context { shared, cluster, .. }: &mut Context) {
        if self.repeated.get_or_insert_with(Instant::now).elapsed() > REPEAT {
            self.repeated = None;
            let known = self.known.iter();
            self.unsent.extend(
                known.flat_map(|(name, all)| all.iter().map(|it| (name.clone(), it.clone()))),
            );
        }
        let nodes = if self.unsent.is_empty() { 0 } else { cluster.count_nodes() };
        let is_sender = |_: &_| fastrand::usize(..nodes.max(1)) < SENDERS;
        for (name, (reason, note)) in self.unsent.drain(..).filter(is_sender) {
            let uid = cluster.service(&name).and_then(|it| it.uid.as_deref());
            let reason = Reason { kind: "Warning", name: reason, action: "Serve" };
            tokio::spawn(shared.events.once_on_service((&name, uid), reason, &note));
        }
    }
}

fn warnings(
    name: &ObjectName,
    plan: Option<&ServicePlan>,
    Context { shared, cluster, .. }: &Context,
) -> BTreeSet<Warning> {
    let Some(service) = cluster.service(name) else { return BTreeSet::new() };
    let config = &shared.config;
    let refusals = plan.iter().flat_map(|plan| &plan.refusals).map(|refusal| refusal.words());
    let disallowed = [
        (
            service.check.is_some() && config.manifests.is_none(),
            "ignoring its health-check: in a cluster, use a readinessProbe",
        ),
        (
            service.ejects == Some(true) && config.dataplane.count_handshakes == Switch::Off,
            "ignoring its eject-failing-backends: the agents run with --count-handshakes=off",
        ),
    ];
    let disallowed = disallowed.into_iter().filter(|it| it.0).map(|(_, note)| (NOT_ALLOWED, note));
    let of_slices = cluster.slices(name).iter().flat_map(|slice| &slice.flaws);
    let invalid = (service.flaws.iter().map(|flaw| format!("skipping the annotation {flaw}")))
        .chain(of_slices.map(|flaw| format!("skipping an EndpointSlice's annotation {flaw}")));
    // The number is bounded, so that no tenant can have the nodes flood the API server.
    let invalid = BTreeSet::from_iter(invalid).into_iter().take(8).map(|note| (INVALID, note));
    refusals.chain(disallowed).map(|(reason, note)| (reason, note.into())).chain(invalid).collect()
}
