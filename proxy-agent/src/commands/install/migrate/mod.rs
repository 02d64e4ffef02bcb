//! `migrate`: from kube-proxy to the agent, or back.
//!
//! Each run goes by what the nodes have, and each step can be repeated. So a migration can be
//! interrupted or undone anywhere, and the same command brings it to its end.
//!
//! A first round moves the nodes that are there. Then new nodes are made to start with the same
//! proxy, so that a second round, for those that have joined meanwhile, is the last.

mod audit;
mod cluster;
mod options;
mod state;
mod steps;
mod survey;

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    future,
    io::{self, Write},
};

use anyhow::{Context, Error, Result, bail, ensure};
use futures::{StreamExt, stream};
use kube::ResourceExt;

pub use self::options::Migrate;
use self::{
    cluster::Cluster,
    state::Step,
    steps::Steps,
    survey::{Finding, Survey, unless_lost},
};
use super::{block_on, node_pods::NodePods, status::is_node_ready, tell};
use crate::util::printable::Printable;

/// If this many nodes have gone down while they moved, the move itself may be the cause.
const MOST_CASUALTIES: usize = 3;

/// A node's name, and what is left to do there.
type Move = (String, &'static [Step]);

struct Migration<'a> {
    cluster: &'a Cluster<'a>,
    node_pods: &'a NodePods<'a>,
    done: RefCell<BTreeSet<String>>,
    /// The nodes that could not be moved, each with the cause.
    left: RefCell<BTreeMap<String, Error>>,
    /// The nodes that stopped being ready while they moved.
    casualties: RefCell<Vec<String>>,
    /// Until one node has come through, each moves alone.
    has_moved_one: Cell<bool>,
}

impl Migrate {
    pub fn run(self) -> Result<()> {
        block_on(async {
            let api = &self.target.connect().await?;
            if self.target.selector.is_some() {
                self.target.nodes(api).await?;
            }
            let cluster = &Cluster::read(api, &self).await?;
            let node_pods =
                &NodePods::new(api, &cluster.pods, cluster.agent.clone(), self.timeout.0);
            let (done, left, casualties, has_moved_one) = Default::default();
            let migration = Migration { cluster, node_pods, done, left, casualties, has_moved_one };
            node_pods.supervise(migration.run()).await
        })
    }
}

impl Migration<'_> {
    async fn run(&self) -> Result<()> {
        let (cluster, options) = (self.cluster, self.cluster.options);
        // Every node is audited before anything changes, so that a cause which could be known does
        // not leave the cluster half moved.
        let (moves, unfit) = self.survey(false).await;
        if options.dry_run {
            self.print_plan(&moves)?;
        }
        ensure!(
            unfit.is_empty(),
            "nothing was changed; fix these nodes, or leave them out with --selector:{}",
            listing(&unfit)
        );
        if options.dry_run {
            return self.ensure_none_is_left();
        }
        if moves.is_empty() && self.done.borrow().is_empty() {
            self.ensure_none_is_left()?;
        }
        cluster.prepare().await?;
        self.move_all(moves).await?;
        if self.done.borrow().is_empty() {
            self.ensure_none_is_left()?;
        }
        let conclusion = cluster.conclude().await?;

        let (moves, unfit) = self.survey(true).await;
        self.left.borrow_mut().extend(unfit);
        self.move_all(moves).await?;
        let proxy = if options.back { "kube-proxy" } else { "the agent" };
        tell(&format!("nodes that {proxy} serves: {}", self.done.borrow().len()));
        self.ensure_none_is_left().and(conclusion)
    }

    /// Looks at the chosen nodes that are not done. Returns the moves, and the nodes that are unfit.
    async fn survey(&self, waits_for_joining_nodes: bool) -> (Vec<Move>, BTreeMap<String, Error>) {
        let Self { cluster, node_pods, .. } = self;
        let mut nodes = cluster.chosen();
        nodes.retain(|node| !self.done.borrow().contains(&node.name_any()));
        self.left.borrow_mut().clear();
        let (mut moves, mut unfit) = (Vec::new(), BTreeMap::new());
        for (node, finding) in
            (Survey { cluster, node_pods, waits_for_joining_nodes }).run(nodes).await
        {
            match finding {
                Finding::Done => _ = self.done.borrow_mut().insert(node),
                Finding::Due(steps) => moves.push((node, steps)),
                Finding::Unfit(cause) => _ = unfit.insert(node, cause),
                Finding::Left(cause) => _ = self.left.borrow_mut().insert(node, cause),
                Finding::Gone => {}
            }
        }
        (moves, unfit)
    }

    /// After a failure no further move begins, and those under way run to their end.
    async fn move_all(&self, moves: Vec<Move>) -> Result<()> {
        let (total, count, failures) = (moves.len(), Cell::new(0), RefCell::new(Vec::new()));
        let attempt = async |(node, steps): Move| match self.move_one(&node, steps).await {
            Ok(outcome) => {
                count.update(|count| count + 1);
                tell(&format!("{node}: {outcome} ({} of {total})", count.get()));
            }
            Err(error) => failures.borrow_mut().push(error),
        };
        let mut moves = moves.into_iter().take_while(|_| failures.borrow().is_empty());
        while !self.has_moved_one.get()
            && let Some(first) = moves.next()
        {
            attempt(first).await;
        }
        let parallel = self.cluster.options.parallel.get();
        stream::iter(moves).map(&attempt).buffer_unordered(parallel).for_each(future::ready).await;

        let mut failures = failures.take().into_iter();
        let Some(first) = failures.next() else { return Ok(()) };
        failures.for_each(|other| tell(&format!("{other:#}")));
        tell(
            "stopping. Fix the cause and run the same command, or undo this node with --back and --selector",
        );
        Err(first)
    }

    /// Returns what has become of the node.
    async fn move_one(&self, node: &str, steps: &[Step]) -> Result<&'static str> {
        let (Self { cluster, node_pods, .. }, has_begun) = (self, Cell::new(false));
        let work = async {
            has_begun.set(true);
            for &step in steps {
                tell(&format!("{node}: {step}"));
                let taken = Steps { cluster, node_pods }.take(step, node).await;
                taken.with_context(|| format!("{}: cannot {step}", Printable(node)))?;
            }
            Ok(())
        };
        match unless_lost(cluster, node, work).await {
            Ok(outcome) => {
                outcome?;
                self.done.borrow_mut().insert(node.into());
                self.has_moved_one.set(true);
                Ok("done")
            }
            Err(Finding::Left(cause)) => {
                self.left.borrow_mut().insert(node.into(), cause);
                if has_begun.get() {
                    self.note_casualty(node)?;
                }
                Ok("not ready")
            }
            Err(_) => Ok("gone"),
        }
    }

    fn note_casualty(&self, node: &str) -> Result<()> {
        let mut casualties = self.casualties.borrow_mut();
        casualties.push(node.into());
        casualties
            .retain(|name| self.cluster.nodes.get(name).is_some_and(|node| !is_node_ready(&node)));
        ensure!(
            casualties.len() < MOST_CASUALTIES,
            "these nodes stopped being ready while they moved: {}",
            Printable(&casualties.join(", "))
        );
        Ok(())
    }

    fn ensure_none_is_left(&self) -> Result<()> {
        let mut left = self.left.borrow_mut();
        left.retain(|name, _| self.cluster.nodes.get(name).is_some());
        if !left.is_empty() {
            bail!(
                "these nodes are left as they are; run this again once they can move:{}",
                listing(&left)
            );
        }
        Ok(())
    }

    fn print_plan(&self, moves: &[Move]) -> io::Result<()> {
        let out = &mut io::stdout().lock();
        writeln!(out, "Plan:")?;
        self.cluster
            .preparations()
            .iter()
            .try_for_each(|line| writeln!(out, "  {}", Printable(line)))?;
        for (node, steps) in moves {
            let steps = Vec::from_iter(steps.iter().map(Step::to_string)).join(", ");
            writeln!(out, "  {}: {steps}", Printable(node))?;
        }
        let parallel = self.cluster.options.parallel;
        writeln!(out, "Nodes to move: {}; the first alone, then {parallel} at a time", moves.len())
    }
}

fn listing(causes: &BTreeMap<String, Error>) -> String {
    causes.iter().map(|(node, cause)| format!("\n  {}: {cause:#}", Printable(node))).collect()
}
