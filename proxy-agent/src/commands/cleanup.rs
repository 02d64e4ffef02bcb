//! `--cleanup`.

use anyhow::{Context, Result, ensure};

use crate::{
    bpf::{anchor, attach, heartbeat, preflight},
    dataplane::{loopback, nat, upgrade},
    features::offload,
    firewall::{Ruleset, findings},
    host::{Inventory, nftables::OUR_TABLE},
    options::Options,
};

/// Removes everything that any agent attached, pinned or changed, of whatever layout. Only the
/// nftables table stays while connections need it. `is_liberal` is `conntrack.tcpBeLiberal`.
pub fn run(options: &Options, is_liberal: bool) -> Result<()> {
    preflight::privileges()?;
    let pins = anchor::find_pins(&options.pins.pin_dir)?;
    let lock = pins.exist().then(|| pins.lock()).transpose()?;
    ensure!(
        !pins.is_anchored() || !heartbeat::is_beating(&pins)?,
        "a proxy-agent serves this node from a container of its own; stop it first"
    );
    // Filters outlive their pins, as when the BPF file system was a container's own.
    let inventory = Inventory::read().context("cannot list the devices")?;
    attach::detach_all(&pins, &inventory).context("cannot detach the programs")?;
    if lock.is_some() {
        let settings = upgrade::inherited_settings(&pins)?.offload;
        upgrade::sysctls::note(&pins, &settings)?;
        upgrade::sysctls::restore(&pins, &settings, is_liberal)?;
        offload::restore_timeouts(&settings)?;
        loopback::restore(&pins).context("cannot restore the loopback device's sysctls")?;
        pins.remove_all().with_context(|| format!("cannot remove {}", pins.root().display()))?;
    }
    if nat::cleanup().context("cannot remove the agent's nftables table")? {
        tracing::info!(
            "only the nftables table inet {} is left, because connections would lose their \
             translation without it; run --cleanup again once they have ended, or once kube-proxy runs",
            OUR_TABLE
        );
    } else {
        tracing::info!("nothing of the agent is left in the kernel");
    }
    // If kube-proxy's DaemonSet runs our image, `kube-proxy --cleanup` runs this command instead.
    if Ruleset::read().is_ok_and(|rules| findings::leftovers(&rules.chains, &inventory).is_some()) {
        tracing::warn!("kube-proxy's rules stay on this node; only its own --cleanup removes them");
    }
    Ok(())
}
