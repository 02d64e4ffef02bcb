//! What the dataplanes cost: each case, for each contender, in interleaved rounds.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use aya::sys::{Stats, enable_stats};
use serde::Serialize;
use tests::Family;

use crate::{
    Options,
    figures::{Figures, Measure, ProgramCost},
    kernel,
    scene::{Contender, Part},
    servers::Server,
    stage::{OTHER_PORT, PORT, Site, Stage},
    stopwatch::Pinned,
    workload::{Path, Workload},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Route {
    ClusterIp,
    NodePort,
    // From a pod to a port of another that no Service names.
    NoService,
    ClusterIpRemote,
    NodePortRemote,
    ClusterIpV6,
    NodePortV6,
    LargeService,
}

impl Route {
    fn is_remote(self) -> bool {
        matches!(self, Self::ClusterIpRemote | Self::NodePortRemote | Self::LargeService)
    }

    fn port(self) -> u16 {
        if self == Self::NoService { OTHER_PORT } else { PORT }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::ClusterIp => "ClusterIP",
            Self::NodePort => "NodePort",
            Self::NoService => "Not a Service",
            Self::ClusterIpRemote => "ClusterIP, remote backend",
            Self::NodePortRemote => "NodePort, remote backend",
            Self::ClusterIpV6 => "ClusterIP, IPv6",
            Self::NodePortV6 => "NodePort, IPv6",
            Self::LargeService => "ClusterIP, the large Service",
        }
    }
}

fn cases(part: Part) -> Vec<(Route, Workload)> {
    use {Route::*, Workload::*};
    let basic = &[Connection, RoundTrip][..];
    let all = &[Connection, ConnectionFin, RoundTrip, UdpRoundTrip, Stream][..];
    let programs = &[HttpKeepAlive, HttpClose, Redis, Dns, DnsUnconnected][..];
    let routes = match part {
        Part::Compare | Part::Bridge | Part::Bare => vec![
            (ClusterIp, all),
            (ClusterIp, programs),
            (NodePort, all),
            (NodePort, programs),
            (NoService, all),
            (ClusterIpRemote, &[Connection, ConnectionFin, RoundTrip, Dns, DnsUnconnected]),
            (NodePortRemote, basic),
            (ClusterIpV6, basic),
            (NodePortV6, basic),
            // Last, since it changes conntrack's timeout.
            (ClusterIp, &[SlowFlows]),
        ],
        Part::Vxlan => {
            vec![(ClusterIpRemote, all), (ClusterIpRemote, programs), (NodePortRemote, all)]
        }
        Part::Edge | Part::Balance => Vec::new(),
        Part::Handshakes | Part::Options => {
            vec![(ClusterIp, &[Connection, Dns][..]), (NodePort, &[Connection])]
        }
        Part::Manifests | Part::Limits => vec![(ClusterIp, basic), (NodePort, basic)],
        Part::Endpoints => vec![(ClusterIpRemote, basic), (LargeService, basic)],
    };
    routes
        .into_iter()
        .flat_map(|(route, loads)| loads.iter().map(move |&load| (route, load)))
        .collect()
}

pub fn measure(stage: &Stage, options: &Options, figures: &mut Figures) -> Result<()> {
    eprintln!("  measuring traffic");
    let _pinned = Pinned::to_this_processor()?;
    let mut cases = cases(stage.scene.part);
    cases.retain(|(route, _)| options.routes.is_empty() || options.routes.contains(route));
    cases.retain(|(_, load)| options.workloads.is_empty() || options.workloads.contains(load));
    for (route, workload) in cases {
        let measure = Measure::Traffic { route, workload };
        // The remote backend's node has every contender's flows, which would fill its table.
        stage.lab.nodes().iter().for_each(|node| _ = node.sh("conntrack -F"));
        if workload == Workload::SlowFlows {
            let lasting = [("netfilter/nf_conntrack_udp_timeout", "600")];
            stage.lab.nodes().iter().for_each(|node| node.sysctls(&lasting));
        }
        let backends: Vec<_> = match route.is_remote() {
            true => vec![&stage.remote],
            false => stage.sites.iter().map(|site| &site.backend).collect(),
        };
        if workload == Workload::ConnectionFin {
            // A masquerade may draw a port that the backend has in TIME-WAIT, and the SYN then stalls.
            backends.iter().for_each(|it| it.pod.sysctls(&[("ipv4/tcp_max_tw_buckets", "0")]));
        }
        let servers = backends.iter().map(|it| Server::start(it, workload, route.port()));
        let servers = servers.collect::<Result<Vec<_>>>()?;
        let mut paths: Vec<_> = (stage.sites.iter().zip(servers.iter().cycle()))
            .filter_map(|(site, server)| Some((site, path(stage, site, route, server)?)))
            .collect();
        paths.iter().for_each(|(_, path)| path.warm_up(workload));
        for round in 0..options.rounds as usize {
            for (site, path) in &paths {
                let sample = path.run(workload, round);
                let sample =
                    sample.with_context(|| format!("{}: {measure}", site.contender.name()))?;
                figures.add(stage.scene, measure, site.contender, sample.wall);
                let processor = Measure::Processor { route, workload };
                figures.add(stage.scene, processor, site.contender, sample.processor);
            }
            // The paths take turns, so that none is always first, on cold caches.
            paths.rotate_left(1);
        }
        for (site, path) in paths.iter().filter(|(site, _)| site.contender == Contender::Agent) {
            figures.programs.extend(program_costs(stage, site, path, (route, workload))?);
        }
    }
    Ok(())
}

fn path<'a>(
    stage: &'a Stage,
    site: &'a Site,
    route: Route,
    server: &'a Server,
) -> Option<Path<'a>> {
    use Route::*;
    let family = if matches!(route, ClusterIpV6 | NodePortV6) { Family::V6 } else { Family::V4 };
    let is_node_port = matches!(route, NodePort | NodePortRemote | NodePortV6);
    let backend = if route.is_remote() { &stage.remote } else { &site.backend };
    let services = backend.services.iter();
    let destinations: Vec<SocketAddr> = match (site.contender, route) {
        // Without a proxy, no traffic from outside crosses one node to reach another.
        (Contender::NoProxy, NodePortRemote) => return None,
        (Contender::NoProxy, _) | (_, NoService) => {
            backend.addresses.iter().map(|ips| ips.at(family, route.port())).collect()
        }
        (_, LargeService) => vec![stage.changing(PORT).cluster_ip(family)],
        _ if is_node_port => services.map(|s| s.node_port(stage.node(site).ip(family))).collect(),
        _ => services.map(|service| service.cluster_ip(family)).collect(),
    };
    let client = if is_node_port { stage.lab.outside() } else { &site.client };
    Some(Path { client, destinations, server })
}

/// A pass of its own, since keeping statistics slows every program.
fn program_costs(
    stage: &Stage,
    site: &Site,
    path: &Path,
    (route, workload): (Route, Workload),
) -> Result<Vec<ProgramCost>> {
    let before = kernel::programs(stage.node(site))?;
    let statistics = enable_stats(Stats::RunTime).context("cannot enable BPF statistics")?;
    (0..3).try_for_each(|round| path.run(workload, round).map(drop))?;
    drop(statistics);
    let cost = |after: kernel::Program| {
        let before = before.iter().find(|program| program.id == after.id)?;
        let runs = after.run_cnt - before.run_cnt;
        (runs > 0).then(|| ProgramCost {
            scene: stage.scene,
            measure: Measure::Traffic { route, workload },
            instructions: after.instructions(),
            runs,
            nanoseconds: (after.run_time_ns - before.run_time_ns) as f64 / runs as f64,
            program: after.name,
        })
    };
    Ok(kernel::programs(stage.node(site))?.into_iter().filter_map(cost).collect())
}
