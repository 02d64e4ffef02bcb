//! How long an operator waits for the commands that read the maps.

use std::time::Instant;

use serde::Serialize;
use tests::Family;

use crate::{
    figures::{Figures, Measure},
    scene::{Contender, Part},
    stage::{PORT, Stage},
};

const RUNS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Command {
    Status,
    Services,
    Flows,
    Explain,
}

impl Command {
    const ALL: [Self; 4] = [Self::Status, Self::Services, Self::Flows, Self::Explain];

    pub fn name(self) -> &'static str {
        match self {
            Self::Status => "status",
            Self::Services => "services",
            Self::Flows => "flows",
            Self::Explain => "explain",
        }
    }
}

/// Call it right after the traffic, whose last flows are then still in the table.
pub fn measure(stage: &Stage, figures: &mut Figures) {
    if !matches!(stage.scene.part, Part::Compare | Part::Manifests) {
        return;
    }
    for site in stage.sites.iter().filter(|site| site.contender == Contender::Agent) {
        for command in Command::ALL.repeat(RUNS) {
            let line = match command {
                Command::Explain => {
                    format!("explain {}", stage.changing(PORT).cluster_ip(Family::V4))
                }
                _ => command.name().into(),
            };
            let began = Instant::now();
            stage.node(site).inspect(&line);
            let time = began.elapsed().as_secs_f64() * 1e3;
            figures.add(stage.scene, Measure::Command { command }, site.contender, time);
        }
    }
}
