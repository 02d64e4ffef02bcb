//! `--probe`: what the backends say to a real connection from this node.

use std::time::Instant;

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use proxy_common::{base::net::Protocol, features::handshake::Outcome};
use tokio::runtime;

use super::answer::{Answer, Probe};
use crate::{host::probe, reader::BackendHealth};

const AT_ONCE: usize = 128;

pub fn backends(answer: &mut Answer, protocol: Protocol) -> Result<()> {
    let Some(method) = probe::Method::of(protocol, answer.to.port()) else {
        answer.warnings.push("only TCP and DNS can be probed".into());
        return Ok(());
    };
    let candidates = answer.backends.iter_mut();
    let mut probed =
        Vec::from_iter(candidates.filter(|it| it.backend.eligible || it.backend.ejected.is_some()));
    let attempts =
        stream::iter(probed.iter().map(|it| it.backend.address)).map(|address| async move {
            let began = Instant::now();
            let outcome = method.probe(address).await;
            outcome
                .map(|it| (it, began.elapsed()))
                .with_context(|| format!("cannot probe {address}"))
        });
    let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
    let results: Vec<_> = runtime.block_on(attempts.buffered(AT_ONCE).try_collect())?;

    let some_answer = results.iter().any(|&(outcome, _)| outcome == Outcome::Answered);
    for (candidate, (outcome, waited)) in probed.iter_mut().zip(results) {
        candidate.probe = Some(Probe {
            outcome: outcome.name(),
            microseconds: (outcome != Outcome::TimedOut).then_some(waited.as_micros() as u64),
            message: message(outcome, &candidate.health, some_answer),
        });
    }
    Ok(())
}

/// A NetworkPolicy may admit a client and not its node, and always admits a node to its own pods.
/// So a failed probe counts only as far as real clients bear it out.
fn message(outcome: Outcome, health: &BackendHealth, some_answer: bool) -> &'static str {
    let serves_clients = health.tally.answered > 0 && health.tally.streak == 0;
    match outcome {
        Outcome::Answered => "it is alive",
        _ if serves_clients && !health.is_bad() => {
            "cannot tell: it answered its last client, so a NetworkPolicy or firewall may keep only \
             the node out"
        }
        Outcome::Refused if some_answer => {
            "its host is up, but unlike on the others nothing listens there"
        }
        Outcome::Refused => {
            "wrong port: its host is up, but nothing listens there; check the targetPort"
        }
        _ if !health.is_bad() => {
            "cannot tell: it is dead, or a NetworkPolicy or firewall keeps the node out; let the \
             client try, and see `backends`"
        }
        _ if some_answer => "dead: others answer, so look at its pod, its node and the route there",
        _ => "dead, or a NetworkPolicy or firewall keeps this node's clients from all backends",
    }
}
