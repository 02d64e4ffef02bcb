//! What the sync loop asks of a feature, and what it lends to one.

use std::future;

use anyhow::Result;
use futures::future::BoxFuture;

use crate::{
    cluster::Cluster,
    dataplane::{Dataplane, Outcome},
    metrics::SyncKind,
    model::ObjectName,
    options::NodePolicy,
    plan::{Policy, ServicePlan},
    shared::Shared,
};

/// A feature owns its maps and its state, and implements only the calls that it needs.
pub trait Feature: Send {
    /// Resolves when the feature has work of its own, for which it then gets [`Trigger::Woken`].
    /// Nothing may be lost if the future is dropped. An error ends the agent.
    fn wait(&mut self) -> BoxFuture<'_, Result<()>> {
        Box::pin(future::pending())
    }

    fn update(&mut self, _: Trigger, _: &mut Context) {}

    /// Sees a Service's new plan before it is applied, and may change it. A deleted Service has none.
    fn amend(&mut self, _: &ObjectName, _: Option<&mut ServicePlan>, _: &mut Context) {}

    /// Receives the outcome of a Service's latest plan, and again after each full sync until it is
    /// applied.
    fn note_outcome(&mut self, _: &ObjectName, _: Outcome) {}

    /// Repairs and prunes the feature's maps, in each sync period once all Services are known.
    fn repair(&mut self) -> Result<()> {
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Trigger {
    Woken,
    /// The addresses of this Node or of others have changed.
    Nodes,
    /// The dataplane has been told of the node's devices and addresses.
    Devices,
    /// Netfilter's rules may have changed, or the NAT engine.
    Rules,
    /// The changed Services have been applied, if there were any.
    Synced(SyncKind),
}

pub struct Context<'a> {
    pub shared: &'a Shared,
    pub cluster: &'a mut Cluster,
    pub dataplane: &'a mut Dataplane,
    pub node_policy: &'a NodePolicy,
    pub plan_policy: &'a Policy,
}
