//! The project's performance targets, as ratios within one run.

use std::ops::RangeInclusive;

use serde::Serialize;

use crate::{
    edge::Load,
    figures::{Figure, Figures, Measure},
    scene::{
        Contender::{
            self, Agent, AgentXdp, AgentXdpDsr, AgentXdpDsrMaglev, Iptables, Nftables, NoProxy,
        },
        Part, Scene,
    },
    traffic::Route::{ClusterIp, ClusterIpRemote, NoService, NodePort, NodePortRemote},
    workload::Workload::{ConnectionFin, Dns, DnsUnconnected, SlowFlows, Stream, UdpRoundTrip},
};

/// What a figure is divided by.
#[derive(Clone, Copy)]
pub enum Base {
    NoProxy,
    /// The better mode of kube-proxy.
    Best,
    BestRss,
    NoCounting,
    /// The agent with its default settings.
    Defaults,
    Ipvs,
    BareXdp,
    /// The contender's own figure in the smallest cluster.
    Smallest,
    /// The contender's own figure in a cluster of a tenth the size.
    Tenth,
}

/// The numbers of Services at which a target holds.
type Sizes = RangeInclusive<u32>;
const ANY: Sizes = 0..=u32::MAX;
const SMALL: Sizes = 0..=10;
const LARGE: Sizes = 10_000..=u32::MAX;

/// For the agent with its default settings, on nodes with a CNI's rules.
const TARGETS: &[(Sizes, Measure, Base, f64)] = &[
    (ANY, Measure::round_trip(ClusterIp), Base::NoProxy, 0.80),
    (ANY, Measure::traffic(ClusterIp, Stream), Base::NoProxy, 0.88),
    (ANY, Measure::traffic(ClusterIp, UdpRoundTrip), Base::NoProxy, 0.97),
    (ANY, Measure::connection(ClusterIp), Base::Best, 1.0),
    (ANY, Measure::connection(ClusterIpRemote), Base::Best, 1.0),
    (ANY, Measure::traffic(ClusterIp, ConnectionFin), Base::Best, 1.0),
    (ANY, Measure::traffic(ClusterIpRemote, ConnectionFin), Base::Best, 1.0),
    (ANY, Measure::round_trip(NodePort), Base::NoProxy, 0.85),
    (ANY, Measure::traffic(NodePort, Stream), Base::NoProxy, 0.93),
    (ANY, Measure::connection(NodePort), Base::Best, 1.02),
    (ANY, Measure::connection(NodePortRemote), Base::Best, 1.02),
    (ANY, Measure::traffic(ClusterIp, Dns), Base::Best, 1.04),
    (ANY, Measure::traffic(ClusterIpRemote, Dns), Base::Best, 1.04),
    (ANY, Measure::traffic(NodePort, Dns), Base::Best, 1.04),
    (ANY, Measure::traffic(ClusterIp, DnsUnconnected), Base::Best, 1.05),
    (ANY, Measure::traffic(ClusterIpRemote, DnsUnconnected), Base::Best, 1.05),
    (ANY, Measure::traffic(ClusterIp, SlowFlows), Base::Best, 1.05),
    (ANY, Measure::connection(NoService), Base::Best, 1.02),
    (ANY, Measure::round_trip(NoService), Base::Best, 1.02),
    (ANY, Measure::traffic(NoService, UdpRoundTrip), Base::Best, 1.02),
    (ANY, Measure::traffic(NoService, Stream), Base::Best, 1.02),
    (ANY, Measure::connection(ClusterIp), Base::NoCounting, 1.01),
    (ANY, Measure::connection(NodePort), Base::NoCounting, 1.01),
    (LARGE, Measure::Start, Base::Best, 0.3),
    (LARGE, Measure::Change, Base::Best, 0.015),
    (LARGE, Measure::Change, Base::Smallest, 1.0),
    (LARGE, Measure::PeakRss, Base::Best, 0.15),
    (LARGE, Measure::RssAndMaps, Base::BestRss, 0.4),
    (SMALL, Measure::RssAndMaps, Base::BestRss, 0.8),
    (ANY, Measure::Start, Base::Tenth, 11.0),
    (ANY, Measure::RssAndMaps, Base::Tenth, 11.0),
    (ANY, Measure::connection(ClusterIp), Base::Tenth, 1.0),
    (ANY, Measure::connection(NodePort), Base::Tenth, 1.0),
    (ANY, Measure::Packet { load: Load::ManyFlows }, Base::Best, 0.7),
    (ANY, Measure::Packet { load: Load::ManySyns }, Base::Best, 1.05),
    (ANY, Measure::Idle, Base::Best, 1.0),
    (ANY, Measure::ApiBytes, Base::Best, 1.2),
    (ANY, Measure::ApiWatches, Base::Best, 1.2),
];

/// For XDP, in time: three times the best mode's packets, and 0.22 of the bare forwarder's.
const XDP_TARGETS: &[(Sizes, Measure, Base, f64)] = &[
    (ANY, Measure::Packet { load: Load::OneFlow }, Base::Best, 1.0 / 3.0),
    (ANY, Measure::Packet { load: Load::ManyFlows }, Base::Best, 1.0 / 3.0),
    (ANY, Measure::Packet { load: Load::ManyFlows }, Base::BareXdp, 1.0 / 0.22),
];

/// In a flood XDP records no flow, and relies on Maglev.
const DSR_TARGETS: &[(Sizes, Measure, Base, f64)] =
    &[(ANY, Measure::Packet { load: Load::ManySyns }, Base::BareXdp, 1.0 / 0.12)];

const LEAST_CONNECTIONS_TARGETS: &[(Sizes, Measure, Base, f64)] = &[
    (ANY, Measure::connection(ClusterIp), Base::Defaults, 1.03),
    (ANY, Measure::connection(NodePort), Base::Defaults, 1.03),
    (ANY, Measure::Response, Base::Defaults, 0.5),
    (ANY, Measure::Response, Base::Ipvs, 1.1),
];

#[derive(Serialize)]
pub struct Verdict {
    pub scene: Scene,
    pub measure: Measure,
    pub contender: Contender,
    pub relative_to: &'static str,
    pub value: f64,
    pub limit: f64,
    /// `None` in a cluster of another size than the target is set for.
    pub met: Option<bool>,
}

pub fn verdicts(figures: &Figures) -> Vec<Verdict> {
    let mut scenes = figures.scenes();
    let without_targets = [Part::Vxlan, Part::Bare, Part::Endpoints, Part::Limits];
    scenes.retain(|scene| !without_targets.contains(&scene.part));
    let mut verdicts = Vec::new();
    let all = [
        (Agent, TARGETS),
        (Contender::AgentLeastConnections, LEAST_CONNECTIONS_TARGETS),
        (AgentXdp, XDP_TARGETS),
        (AgentXdpDsr, XDP_TARGETS),
        (AgentXdpDsrMaglev, DSR_TARGETS),
    ];
    let all = all.into_iter().flat_map(|(who, targets)| targets.iter().map(move |it| (who, it)));
    for (contender, &(ref sizes, measure, base, limit)) in all {
        verdicts.extend(scenes.iter().filter_map(|&scene| {
            let (relative_to, value) = base.ratio(figures, figures.get(scene, measure, contender)?);
            let value = value?;
            let met = sizes.contains(&scene.services).then_some(value <= limit);
            Some(Verdict { scene, measure, contender, relative_to, value, limit, met })
        }));
    }
    verdicts
}

impl Base {
    pub fn ratio(self, figures: &Figures, own: &Figure) -> (&'static str, Option<f64>) {
        let &Figure { scene, measure, contender, .. } = own;
        let to = |measure, who| Some(own.ratio_to(figures.get(scene, measure, who)?));
        let to_best = |measure| Some(to(measure, Iptables)?.max(to(measure, Nftables)?));
        // Two scenes run minutes apart. No proxy, measured in both, cancels the machine's drift.
        let to_scene = |scene| {
            let other = figures.get(scene, measure, contender)?;
            Some(match (to(measure, NoProxy), figures.get(scene, measure, NoProxy)) {
                (Some(ratio), Some(no_proxy)) => ratio / other.ratio_to(no_proxy),
                _ => own.median() / other.median(),
            })
        };
        match self {
            Self::NoProxy => ("no proxy", to(measure, NoProxy)),
            Self::Best => ("best", to_best(measure)),
            Self::BestRss => ("best's RSS", to_best(Measure::PeakRss)),
            Self::NoCounting => ("no counting", to(measure, Contender::AgentNoCounting)),
            Self::Defaults => ("the defaults", to(measure, Agent)),
            Self::Ipvs => ("IPVS", to(measure, Contender::Ipvs)),
            Self::BareXdp => ("bare XDP", to(measure, Contender::BareXdp)),
            Self::Smallest => {
                let is_smaller = |other: &Scene| other.services < scene.services;
                let mut scenes = figures.scenes().into_iter().filter(is_smaller);
                let smallest = scenes.find(|other| [other.part, scene.part] == [Part::Compare; 2]);
                ("the smallest size", smallest.and_then(to_scene))
            }
            Self::Tenth => {
                ("a tenth the size", to_scene(Scene { services: scene.services / 10, ..scene }))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outcomes(
        samples: &[(u32, Measure, Contender, f64)],
    ) -> Vec<(&'static str, f64, Option<bool>)> {
        let mut figures = Figures::default();
        for &(services, measure, contender, sample) in samples {
            let scene = Scene { part: Part::Compare, services, endpoints: 5 };
            figures.add(scene, measure, contender, sample);
        }
        verdicts(&figures).iter().map(|one| (one.relative_to, one.value, one.met)).collect()
    }

    #[test]
    fn the_better_mode_is_the_one_to_beat_at_the_stated_size() {
        let starts = |size| {
            let times = [(Iptables, 8.0), (Nftables, 100.0), (Agent, 4.0)];
            outcomes(&times.map(|(contender, time)| (size, Measure::Start, contender, time)))
        };
        assert_eq!(starts(10_000), [("best", 0.5, Some(false))]);
        assert_eq!(starts(10), [("best", 0.5, None)]);
    }

    #[test]
    fn traffic_is_compared_within_each_round() {
        let rounds = [(10.0, 20.0), (30.0, 60.0), (40.0, 30.0)];
        let measure = Measure::round_trip(ClusterIp);
        let samples =
            rounds.map(|(bare, own)| [(10, measure, NoProxy, bare), (10, measure, Agent, own)]);
        assert_eq!(outcomes(samples.as_flattened()), [("no proxy", 2.0, Some(false))]);
    }

    #[test]
    fn a_slower_machine_is_not_taken_for_growth() {
        let times =
            [(10, NoProxy, 10.0), (10, Agent, 20.0), (100, NoProxy, 20.0), (100, Agent, 40.0)];
        let samples =
            times.map(|(size, who, time)| (size, Measure::connection(NodePort), who, time));
        assert_eq!(outcomes(&samples), [("a tenth the size", 1.0, Some(true))]);
    }
}
