//! `--probe`: what the backends say to a real connection from this node.

use std::time::Instant;

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use proxy_common::{base::net::Protocol, features::handshake::Outcome};
use tokio::runtime;

use super::answer::{Answer, Probe};
use crate::host::probe;

const AT_ONCE: usize = 128;

pub fn backends(answer: &mut Answer, protocol: Protocol) -> Result<()> {
    if protocol != Protocol::Tcp {
        answer.warnings.push("only TCP can be probed".into());
        return Ok(());
    }
    let candidates = answer.backends.iter_mut();
    let mut probed =
        Vec::from_iter(candidates.filter(|it| it.backend.eligible || it.backend.ejected.is_some()));
    let attempts =
        stream::iter(probed.iter().map(|it| it.backend.address)).map(|address| async move {
            let began = Instant::now();
            let outcome = probe::handshake(address).await;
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
            message: match (outcome, some_answer) {
                (Outcome::Answered, _) => "it is alive",
                (Outcome::Refused, false) => {
                    "wrong port: its host is up, but nothing listens there; check the targetPort"
                }
                (Outcome::Refused, true) => {
                    "its host is up, but unlike on the others nothing listens there"
                }
                (_, true) => {
                    "dead: others answer, so look at its pod, its node and the route there"
                }
                (_, false) => {
                    "dead, or a NetworkPolicy or firewall keeps this node from all backends"
                }
            },
        });
    }
    Ok(())
}
