//! The samples of a run, and their statistics.

use std::fmt;

use serde::Serialize;

use crate::{
    commands::Command,
    edge::Load,
    scene::{Contender, Scene},
    traffic::Route,
    workload::Workload,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "name", rename_all = "kebab-case")]
pub enum Measure {
    Traffic {
        route: Route,
        workload: Workload,
    },
    /// The processor time of the same samples.
    Processor {
        route: Route,
        workload: Workload,
    },
    Packet {
        load: Load,
    },
    Response,
    Start,
    BareList,
    Change,
    PeakRss,
    RssAndMaps,
    Ruleset,
    Endpoints,
    Idle,
    ApiBytes,
    ApiWatches,
    ApiOtherRequests,
    Command {
        command: Command,
    },
}

impl Measure {
    pub const fn traffic(route: Route, workload: Workload) -> Self {
        Self::Traffic { route, workload }
    }

    pub const fn connection(route: Route) -> Self {
        Self::Traffic { route, workload: Workload::Connection }
    }

    pub const fn round_trip(route: Route) -> Self {
        Self::Traffic { route, workload: Workload::RoundTrip }
    }

    pub fn unit(self) -> &'static str {
        match self {
            Self::Traffic { .. } | Self::Processor { .. } => "µs",
            Self::Packet { .. } => "ns a packet",
            Self::ApiBytes => "KiB",
            Self::ApiWatches | Self::ApiOtherRequests => "an hour",
            Self::Response | Self::Start | Self::BareList | Self::Change | Self::Command { .. } => {
                "ms"
            }
            Self::PeakRss | Self::RssAndMaps | Self::Ruleset => "MiB",
            Self::Endpoints => "entries",
            Self::Idle => "% of a core",
        }
    }
}

impl fmt::Display for Measure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match *self {
            Self::Traffic { route, workload } => {
                return write!(f, "{}, {}", route.name(), workload.name());
            }
            Self::Processor { route, workload } => {
                return write!(f, "{}, processor", Self::Traffic { route, workload });
            }
            Self::Packet { load } => return load.fmt(f),
            Self::ApiBytes => "From the API server at start",
            Self::ApiWatches => "Watches renewed",
            Self::ApiOtherRequests => "Other requests while idle",
            Self::Response => "Mean response time",
            Self::Start => "Start to first answer",
            Self::BareList => "Bare list of the objects",
            Self::Change => "Endpoint change to first answer",
            Self::PeakRss => "Peak RSS",
            Self::RssAndMaps => "Peak RSS and maps",
            Self::Ruleset => "Netfilter's rules and elements",
            Self::Endpoints => "Endpoints in the kernel",
            Self::Idle => "Idle",
            Self::Command { command } => return write!(f, "The command {}", command.name()),
        })
    }
}

pub struct Figure {
    pub scene: Scene,
    pub measure: Measure,
    pub contender: Contender,
    pub samples: Vec<f64>,
}

impl Figure {
    pub fn median(&self) -> f64 {
        quantile(&self.samples, 0.5)
    }

    /// Traffic is compared round by round, which cancels the machine's changes of pace.
    pub fn ratio_to(&self, base: &Self) -> f64 {
        if !matches!(
            self.measure,
            Measure::Traffic { .. } | Measure::Processor { .. } | Measure::Packet { .. }
        ) {
            return self.median() / base.median();
        }
        let rounds = self.samples.iter().zip(&base.samples);
        quantile(&rounds.map(|(own, base)| own / base).collect::<Vec<_>>(), 0.5)
    }

    pub fn quartiles(&self) -> [f64; 2] {
        [0.25, 0.75].map(|share| quantile(&self.samples, share))
    }
}

/// What one of the agent's programs took during one measure.
#[derive(Serialize)]
pub struct ProgramCost {
    pub scene: Scene,
    pub measure: Measure,
    pub program: String,
    pub instructions: u64,
    pub runs: u64,
    /// The mean of a run.
    pub nanoseconds: f64,
}

#[derive(Default)]
pub struct Figures {
    pub all: Vec<Figure>,
    pub programs: Vec<ProgramCost>,
}

impl Figures {
    pub fn add(&mut self, scene: Scene, measure: Measure, contender: Contender, sample: f64) {
        match self.place(scene, measure, contender) {
            Some(place) => self.all[place].samples.push(sample),
            None => self.all.push(Figure { scene, measure, contender, samples: vec![sample] }),
        }
    }

    pub fn get(&self, scene: Scene, measure: Measure, contender: Contender) -> Option<&Figure> {
        Some(&self.all[self.place(scene, measure, contender)?])
    }

    /// In the order of the run.
    pub fn scenes(&self) -> Vec<Scene> {
        distinct(self.all.iter().map(|figure| figure.scene))
    }

    pub fn measures(&self, scene: Scene) -> Vec<Measure> {
        distinct(self.all.iter().filter(|one| one.scene == scene).map(|figure| figure.measure))
    }

    pub fn contenders(&self, scene: Scene) -> Vec<Contender> {
        let mut all =
            distinct(self.all.iter().filter(|one| one.scene == scene).map(|one| one.contender));
        all.sort();
        all
    }

    fn place(&self, scene: Scene, measure: Measure, contender: Contender) -> Option<usize> {
        let key = (scene, measure, contender);
        self.all.iter().position(|one| (one.scene, one.measure, one.contender) == key)
    }
}

fn distinct<T: PartialEq>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut seen = Vec::new();
    for item in items {
        if !seen.contains(&item) {
            seen.push(item);
        }
    }
    seen
}

/// Interpolates between the nearest samples.
fn quantile(samples: &[f64], share: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    let place = share * (sorted.len() - 1) as f64;
    let (below, above) = (sorted[place.floor() as usize], sorted[place.ceil() as usize]);
    below + (above - below) * place.fract()
}

/// Three significant digits, or all before the point.
pub fn rounded(value: f64) -> String {
    let decimals = (2.0 - value.abs().log10().floor()).clamp(0.0, 4.0) as usize;
    format!("{value:.decimals$}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_interpolate() {
        assert_eq!(quantile(&[7.0], 0.25), 7.0);
        assert_eq!(quantile(&[900.0, 1.0, 3.0], 0.5), 3.0);
        assert_eq!(quantile(&[4.0, 2.0, 1.0, 3.0], 0.5), 2.5);
        assert_eq!(quantile(&[4.0, 2.0, 1.0, 3.0], 0.75), 3.25);
    }

    #[test]
    fn rounding_keeps_three_digits() {
        assert_eq!(
            [11734.2, 20.14, 1.049, 0.0123].map(rounded),
            ["11734", "20.1", "1.05", "0.0123"]
        );
    }
}
