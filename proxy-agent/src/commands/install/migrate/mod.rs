//! `migrate`: from kube-proxy to the agent, or back.
//!
//! The progress is kept in the nodes' labels, and each step can be repeated. So a migration can be
//! interrupted anywhere, and the same command resumes it.

mod audit;
mod cluster;
mod steps;

use std::{
    cell::Cell,
    io::{self, Write},
    num::NonZeroUsize,
};

use anyhow::{Context, Result, ensure};
use clap::builder::NonEmptyStringValueParser;
use futures::{StreamExt, future::join_all, stream};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use self::{cluster::Cluster, steps::Step};
use super::{
    Target, adopt::Choices, block_on, node_pods::NodePods, placement::Stage, status, tell,
};
use crate::util::{duration::GoDuration, printable::Printable};

/// Many audits can run at once, because an audit changes nothing.
const AUDITS_AT_ONCE: usize = 20;

#[derive(Debug, clap::Args)]
pub struct Migrate {
    #[command(flatten)]
    target: Target,

    #[command(flatten)]
    choices: Choices,

    /// Give the nodes back to kube-proxy
    #[arg(long)]
    back: bool,

    /// Print the audit and the plan, and change nothing
    #[arg(long)]
    dry_run: bool,

    /// How many nodes move at once, after the first has moved alone
    #[arg(long, value_name = "N", default_value = "3")]
    parallel: NonZeroUsize,

    /// Go on although the audit warns of a firewall, forwarding or a device
    #[arg(long)]
    accept_warnings: bool,

    /// Break the connections that IPVS still carries after the timeout, instead of stopping
    #[arg(long)]
    end_ipvs_connections: bool,

    /// The image that removes kube-proxy's rules [default: the one that wrote them]
    #[arg(long, value_name = "IMAGE", value_parser = NonEmptyStringValueParser::new())]
    kube_proxy_image: Option<String>,

    /// Stop at a node that has made no progress for this long
    #[arg(long, value_name = "DURATION", default_value = "2m")]
    timeout: GoDuration,
}

/// A node, and what is left to do there.
struct Move<'a> {
    node: &'a Node,
    steps: &'static [Step],
}

/// What all nodes' moves share.
struct Migration<'a> {
    options: &'a Migrate,
    cluster: &'a Cluster<'a>,
    node_pods: NodePods<'a>,
}

impl Migrate {
    /// The stage of a node that has moved.
    fn goal(&self) -> Stage {
        if self.back { Stage::KubeProxy } else { Stage::Ebpf }
    }

    pub fn run(self) -> Result<()> {
        block_on(async {
            let api = &self.target.connect()?;
            let nodes = self.target.nodes(api).await?;
            let cluster = &Cluster::read(api, &self).await?;
            let node_pods = NodePods::new(api, cluster.agent.clone(), self.timeout.0);
            let migration = Migration { options: &self, cluster, node_pods };
            migration.node_pods.supervise(migration.run(&nodes)).await
        })
    }
}

impl Migration<'_> {
    async fn run(&self, nodes: &[Node]) -> Result<()> {
        let Self { options, cluster, .. } = self;
        let moves = nodes.iter().map(|node| Move { node, steps: self.steps_for(node) });
        let moves = Vec::from_iter(moves.filter(|it| !it.steps.is_empty()));
        let audit = self.audit_all(&moves).await;
        if options.dry_run {
            self.print_plan(&moves)?;
            return audit;
        }
        audit?;
        cluster.prepare().await?;
        let (first, rest) = moves.split_at(moves.len().min(1));
        let done = Cell::new(0);
        // A batch always runs to its end, so that a failure leaves no other node halfway.
        for batch in [first].into_iter().chain(rest.chunks(options.parallel.get())) {
            let outcomes = join_all(batch.iter().map(async |it| {
                self.apply(it).await?;
                done.set(done.get() + 1);
                tell(&format!("{}: done ({} of {})", it.node.name_any(), done.get(), moves.len()));
                anyhow::Ok(())
            }));
            let mut failures = outcomes.await.into_iter().filter_map(Result::err);
            if let Some(first) = failures.next() {
                failures.for_each(|other| tell(&format!("{other:#}")));
                tell(
                    "stopping. Fix the cause and run the same command, or undo this node with --back and --selector",
                );
                return Err(first);
            }
        }
        cluster.conclude().await?;
        let proxy = if options.back { "kube-proxy" } else { "the agent" };
        tell(&format!("{proxy} serves the chosen nodes: {}", nodes.len()));
        Ok(())
    }

    async fn apply(&self, Move { node, steps }: &Move<'_>) -> Result<()> {
        let name = node.name_any();
        for step in *steps {
            tell(&format!("{name}: {step}"));
            self.take(*step, &name)
                .await
                .with_context(|| format!("{}: cannot {step}", Printable(&name)))?;
        }
        Ok(())
    }

    /// Audits every node before anything changes, so that a cause which could be known does not
    /// leave the cluster half moved.
    async fn audit_all(&self, moves: &[Move<'_>]) -> Result<()> {
        let verdict = async |Move { node, steps }: &Move<'_>| {
            let name = node.name_any();
            let outcome = match status::is_node_ready(node) {
                true if steps.contains(&Step::StartAgent) => self.audit(&name).await,
                true => Ok(()),
                false => Err(anyhow::anyhow!("the node is not ready")),
            };
            outcome
                .err()
                .map(|error| format!("\n  {}: {error:#}", Printable(&name)))
                .unwrap_or_default()
        };
        let unfit: String =
            stream::iter(moves).map(verdict).buffered(AUDITS_AT_ONCE).collect().await;
        ensure!(
            unfit.is_empty(),
            "nothing was changed; fix these nodes, or leave them out with --selector:{unfit}"
        );
        Ok(())
    }

    fn print_plan(&self, moves: &[Move]) -> io::Result<()> {
        let out = &mut io::stdout().lock();
        writeln!(out, "Plan:")?;
        self.cluster
            .preparations()
            .iter()
            .try_for_each(|line| writeln!(out, "  {}", Printable(line)))?;
        for Move { node, steps } in moves {
            let steps = Vec::from_iter(steps.iter().map(Step::to_string)).join(", ");
            writeln!(out, "  {}: {steps}", Printable(&node.name_any()))?;
        }
        writeln!(
            out,
            "Nodes to move: {}; the first alone, then {} at a time",
            moves.len(),
            self.options.parallel
        )
    }
}
