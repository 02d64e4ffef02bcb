//! Whether the kernel holds the whole of the largest cluster, under the agent's default limits.

use anyhow::{Result, ensure};

use crate::{
    figures::{Figures, Measure},
    kernel,
    scene::{Contender, Part},
    stage::Stage,
};

/// Call it with every proxy up to date.
pub fn measure(stage: &Stage, figures: &mut Figures) -> Result<()> {
    if stage.scene.part != Part::Limits {
        return Ok(());
    }
    for site in stage.sites.iter().filter(|site| site.contender != Contender::NoProxy) {
        let (held, all) = (kernel::entries(stage.node(site), "endpoints")?, stage.endpoints());
        ensure!(held == all, "{} holds {held} of {all} endpoints", site.contender.name());
        figures.add(stage.scene, Measure::Endpoints, site.contender, held as f64);
    }
    Ok(())
}
