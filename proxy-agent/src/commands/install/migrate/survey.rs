//! Looks at each node, and finds what is to be done there.

use std::{sync::Arc, time::Duration};

use anyhow::{Error, Result, anyhow, ensure};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use super::{
    audit::Audit,
    cluster::Cluster,
    state::{AFTER_SWAP, Step, TO_AGENT},
};
use crate::commands::install::{
    api::retry_until,
    node_pods::{NodePods, Rejected},
    status::{is_joining, is_node_ready},
};

/// Many audits can run at once, because an audit changes nothing.
const AT_ONCE: usize = 50;
const LOOK_AGAIN: Duration = Duration::from_millis(200);

pub enum Finding {
    Done,
    Due(&'static [Step]),
    /// The audit speaks against the node.
    Unfit(Error),
    /// The node cannot be moved now, which holds up no other.
    Left(Error),
    Gone,
}

pub struct Survey<'a> {
    pub cluster: &'a Cluster<'a>,
    pub node_pods: &'a NodePods<'a>,
    pub waits_for_joining_nodes: bool,
}

impl Survey<'_> {
    pub async fn run(&self, nodes: Vec<Arc<Node>>) -> Vec<(String, Finding)> {
        let look = async |node: Arc<Node>| (node.name_any(), self.look_at(node).await);
        stream::iter(nodes).map(&look).buffered(AT_ONCE).collect().await
    }

    async fn look_at(&self, node: Arc<Node>) -> Finding {
        let (cluster, name) = (self.cluster, node.name_any());
        let state = cluster.state(&node);
        let known = match (cluster.is_swapped, cluster.options.back) {
            (true, _) => Some(AFTER_SWAP),
            (false, true) => Some(state.way_back()),
            // The rules of a node that is away cannot be seen, and a reboot removes them.
            _ if !is_node_ready(&node) && state.seems_moved(false) && !state.is_in_doubt => {
                Some(&[][..])
            }
            _ => None,
        };
        if known == Some(&[]) {
            return Finding::Done;
        }
        if self.waits_for_joining_nodes {
            // If it stays away, the race below says so.
            let _ = retry_until(self.node_pods.patience, async || {
                ensure!(cluster.nodes.get(&name).is_none_or(|node| !is_joining(&node)));
                Ok(())
            })
            .await;
        }
        let judge = async {
            match known {
                Some(steps) => Ok(Finding::Due(steps)),
                None => self.audit(&name).await,
            }
        };
        match unless_lost(cluster, &name, judge).await {
            Ok(Ok(finding)) | Err(finding) => finding,
            Ok(Err(error)) if error.is::<Rejected>() => Finding::Left(
                error.context("it has no room for the audit; free some, or pass --allow-evictions"),
            ),
            Ok(Err(error)) => Finding::Unfit(error),
        }
    }

    async fn audit(&self, name: &str) -> Result<Finding> {
        let Cluster { options, nodes, .. } = self.cluster;
        let audit = Audit::read(&self.node_pods.audit(name, options.allow_evictions).await?)?;
        let Some(state) = nodes.get(name).map(|node| self.cluster.state(&node)) else {
            return Ok(Finding::Gone);
        };
        if state.seems_moved(true) && !audit.has_rules_of_kube_proxy {
            return Ok(Finding::Done);
        }
        if !state.is_past_audit() {
            audit.print(name)?;
            audit.verdict(options.accept_warnings)?;
        }
        Ok(Finding::Due(TO_AGENT))
    }
}

/// Gives `work` up as soon as its node is gone or not ready. A failure then says nothing of the work.
pub async fn unless_lost<T>(
    cluster: &Cluster<'_>,
    node: &str,
    work: impl Future<Output = Result<T>>,
) -> Result<Result<T>, Finding> {
    let loss = || match cluster.nodes.get(node) {
        None => Err(Finding::Gone),
        Some(node) if !is_node_ready(&node) => Err(Finding::Left(anyhow!("the node is not ready"))),
        Some(_) => Ok(()),
    };
    let watch = async {
        loop {
            loss()?;
            tokio::time::sleep(LOOK_AGAIN).await;
        }
    };
    tokio::select! {
        biased;
        lost = watch => lost,
        outcome = work => {
            if outcome.is_err() {
                // The API server may have told of the node's end before our copy does.
                tokio::time::sleep(5 * LOOK_AGAIN).await;
                loss()?;
            }
            Ok(outcome)
        }
    }
}
