//! The steps of a migration that run on the node, each in a short-lived pod.

mod audit;
mod probe;
mod to_agent;
mod to_kube_proxy;

use std::{
    net::SocketAddr,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};

use crate::{
    options::{Options, PinDir},
    util::{duration::GoDuration, logging},
};

#[derive(Debug, clap::Args)]
pub struct NodeStep {
    #[command(subcommand)]
    step: Step,

    /// How long to wait for anything
    #[arg(long, default_value = "2m")]
    timeout: GoDuration,

    #[command(flatten)]
    pins: PinDir,
}

#[derive(Debug, clap::Subcommand)]
enum Step {
    #[command(hide = true)]
    Audit(Box<Options>),
    /// See to it that no connection needs kube-proxy's rules
    Prepare {
        /// Go on after the timeout, although IPVS still carries connections
        #[arg(long)]
        end_ipvs_connections: bool,
    },
    /// Check that kube-proxy's rules are gone, and take over the node's UDP flows
    Finish,
    /// Wait until kube-proxy has written its rules
    AwaitRules,
    /// Connect to a Service by either path
    Probe { service: SocketAddr },
}

impl NodeStep {
    pub fn run(self) -> Result<()> {
        logging::start_for_people();
        let (pin_dir, GoDuration(patience)) = (&self.pins.pin_dir, self.timeout);
        match self.step {
            Step::Prepare { end_ipvs_connections } => {
                to_agent::prepare(pin_dir, patience, end_ipvs_connections)
            }
            Step::Audit(options) => audit::run(&options),
            Step::Finish => to_agent::finish(pin_dir),
            Step::AwaitRules => to_kube_proxy::await_rules(pin_dir, patience),
            Step::Probe { service } => probe::run(service, patience),
        }
    }
}

/// Tries until it succeeds, or gives the last failure.
fn retry_until<T>(patience: Duration, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let began = Instant::now();
    loop {
        match attempt() {
            Err(_) if began.elapsed() < patience => thread::sleep(Duration::from_millis(500)),
            outcome => return outcome.with_context(|| format!("after {}", GoDuration(patience))),
        }
    }
}
