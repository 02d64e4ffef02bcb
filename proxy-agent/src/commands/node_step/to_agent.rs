//! The node steps before and after kube-proxy's rules are removed.

use std::{fs, io, ops::ControlFlow, path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use proxy_common::{base::net::Protocol, choose::is_frontend, node::nat::Engine};
use tracing::warn;

use super::retry_until;
use crate::{
    dataplane::tag::table,
    firewall::{
        Ruleset,
        findings::{self, KUBE_PROXY_DEVICE},
    },
    host::{Inventory, conntrack},
    reader::Reader,
};

pub fn prepare(pin_dir: &Path, patience: Duration, ends_ipvs_connections: bool) -> Result<()> {
    // The agent is checked here, because kube-proxy's DaemonSet with our image has no readiness probe.
    retry_until(patience, || {
        let reader = Reader::find(pin_dir)?;
        ensure!(reader.presence()?.is_running, "no agent runs");
        let status = reader.stats()?.status;
        ensure!(status.synced_at != 0 && status.services_waiting == 0, "the agent lacks Services");
        Ok(())
    })?;
    // The kernel translates kube-proxy's connections only while some NAT chain is left. An agent
    // that does not need the table removes it at its next start, once they have ended.
    if conntrack::has_live_entry(|_| true).context("cannot list conntrack's entries")?
        && !table::exists().context("cannot read the agent's nftables table")?
    {
        table::retire().context("cannot write the agent's nftables table")?;
    }
    match retry_until(patience, ipvs_is_idle) {
        Err(error) if ends_ipvs_connections => warn!("ending them: {error:#}"),
        outcome => outcome.context(
            "IPVS's connections would break; drain the node, or pass --end-ipvs-connections",
        )?,
    }
    Ok(())
}

fn ipvs_is_idle() -> Result<()> {
    if !Inventory::read()?.devices.values().any(|device| device.name == KUBE_PROXY_DEVICE) {
        return Ok(());
    }
    let connections = match fs::read_to_string("/proc/net/ip_vs_conn") {
        Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
        listing => listing.context("cannot list IPVS's connections")?,
    };
    let is_open =
        |line: &&str| [" ESTABLISHED ", " CLOSE_WAIT "].iter().any(|it| line.contains(it));
    let open = connections.lines().filter(is_open).count();
    ensure!(open == 0, "IPVS still carries connections: {open}");
    Ok(())
}

pub fn finish(pin_dir: &Path) -> Result<()> {
    let (rules, node) = (Ruleset::read()?, Inventory::read()?);
    let leftovers = findings::leftovers(&rules.chains, &node).map(|finding| finding.problem);
    ensure!(leftovers.is_none(), "{}", leftovers.unwrap_or_default());

    let reader = Reader::find(pin_dir)?;
    if reader.stats()?.engine == Engine::Bpf { take_node_flows(&reader, &node) } else { Ok(()) }
}

/// Deletes the conntrack entries of the node's UDP flows. Netfilter translates those before our own
/// table sees them, so they would never leave their backend.
fn take_node_flows(reader: &Reader, node: &Inventory) -> Result<()> {
    let (tables, mut flows) = (reader.tables()?, Vec::new());
    conntrack::scan(|entry| {
        let is_nodes_own = entry.protocol == Protocol::Udp && node.is_local(entry.client.ip());
        if is_nodes_own && is_frontend(&tables, &entry.frontend.into(), Protocol::Udp) {
            flows.push(entry);
        }
        ControlFlow::Continue(())
    })
    .and_then(|()| flows.iter().try_for_each(conntrack::Entry::delete))
    .context("cannot take the node's UDP flows from conntrack")?;
    tables.check()
}
