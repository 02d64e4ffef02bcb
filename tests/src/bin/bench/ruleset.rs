//! The kernel's memory for a proxy's netfilter rules and elements.
//!
//! Nothing reports it, so this is what the whole machine gets back when they are deleted.

use std::{fs, thread::sleep, time::Duration};

use anyhow::{Context, Result};

use crate::{
    control::MEBIBYTE,
    figures::{Figures, Measure},
    kernel,
    scene::Contender,
    stage::Stage,
};

/// With fewer, the figure would be the machine's noise.
const LEAST_SERVICES: u32 = 1000;
/// The lab's own rules are a few of legacy iptables.
const DELETE: &str = "nft flush ruleset
    for tool in iptables-legacy ip6tables-legacy; do $tool -w -t nat -F; $tool -w -t nat -X; done";

/// Call it last: it ends the proxies, and leaves their nodes without Services.
pub fn measure(stage: &Stage, figures: &mut Figures) -> Result<()> {
    if stage.scene.services < LEAST_SERVICES {
        return Ok(());
    }
    eprintln!("  deleting the rules");
    let sites = || stage.sites.iter().filter(|site| site.contender != Contender::NoProxy);
    // A proxy would write its rules again, and flows that expire would count as rules.
    sites().for_each(|site| stage.node(site).kill());
    stage.lab.nodes().iter().for_each(|node| _ = node.sh("conntrack -F"));
    let mut before = steady_bytes()?;
    for site in sites() {
        stage.node(site).sh(DELETE);
        let after = steady_bytes()?;
        let freed = before.saturating_sub(after) as f64 / MEBIBYTE;
        figures.add(stage.scene, Measure::Ruleset, site.contender, freed);
        before = after;
    }
    Ok(())
}

/// The kernel frees in the background. A machine that never comes to rest gives a rough figure.
fn steady_bytes() -> Result<u64> {
    const NOISE: u64 = 128 << 10;
    const READINGS: usize = 20;
    let mut last = kernel_bytes()?;
    for _ in 0..READINGS {
        sleep(Duration::from_secs(1));
        let earlier = last;
        last = kernel_bytes()?;
        if last.abs_diff(earlier) < NOISE {
            break;
        }
    }
    Ok(last)
}

/// Elements and nftables' rules are in slabs. Large hash tables and iptables' rules are not.
fn kernel_bytes() -> Result<u64> {
    let info = fs::read_to_string("/proc/meminfo")?;
    let kibibytes =
        |name| kernel::field(&info, name).with_context(|| format!("/proc/meminfo has no {name}"));
    Ok((kibibytes("SUnreclaim")? + kibibytes("VmallocUsed")?) << 10)
}
