//! The dataplane's own metrics, read from the pinned maps at each scrape.

use std::{collections::BTreeMap, fmt, path::PathBuf};

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric},
    metrics::{
        MetricType::{Counter, Gauge},
        counter::ConstCounter,
        gauge::ConstGauge,
    },
};
use proxy_common::{
    base::net::Family,
    node::{Occupancy, nat::Engine},
};
use tracing::debug;

use super::{Labels, encode_counters, service_labels};
use crate::{
    dataplane::deleted_entries,
    reader::{Reader, Stats},
};

#[derive(Debug)]
pub struct PinnedMaps(pub PathBuf);

impl Collector for PinnedMaps {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        match Reader::open(&self.0).and_then(|reader| reader.stats()) {
            Ok(stats) => Collector::encode(&stats, encoder),
            // The other metrics matter all the more while there are no maps.
            Err(error) => {
                debug!("leaving the dataplane's metrics out: {error:#}");
                Ok(())
            }
        }
    }
}

impl Collector for Stats {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let counters = &self.counters;
        for (name, help, count) in [
            (
                "flows_opened",
                "Flows that the packet path has opened.",
                counters.flows_opened.iter().sum(),
            ),
            ("source_ports_allocated", "Source ports given to flows.", counters.ports_allocated),
            ("source_port_collisions", "Source ports found taken.", counters.port_collisions),
            (
                "offloaded_packets",
                "Packets that have skipped the stack.",
                counters.packets_offloaded,
            ),
            (
                "offload_leases",
                "Leases granted, each to one direction of a flow.",
                counters.leases_granted,
            ),
            (
                "wrapped_packets",
                "Packets encapsulated for a backend's node.",
                counters.packets_encapsulated,
            ),
            (
                "unwrapped_packets",
                "Packets decapsulated for a backend here.",
                counters.packets_decapsulated,
            ),
            ("xdp_packets", "Packets forwarded in a driver.", counters.packets_in_xdp),
            ("trace_events_lost", "Events that a trace was too slow for.", counters.events_lost),
        ] {
            ConstCounter::new(count)
                .encode(encoder.encode_descriptor(name, help, None, Counter)?)?;
        }

        let help = "Flows that the packet path has opened, by who records them.";
        let opened =
            Engine::ALL.map(|it| ([("engine", it.name())], counters.flows_opened[it as usize]));
        encode_counters(&mut encoder, "engine_flows_opened", help, opened)?;

        let help = "One for the NAT engine of new flows, and zero for the other.";
        let mut engines = encoder.encode_descriptor("nat_engine", help, None, Gauge)?;
        for engine in Engine::ALL {
            let is_chosen = ConstGauge::new(u32::from(engine == self.engine));
            is_chosen.encode(engines.encode_family(&[("engine", engine.name())])?)?;
        }

        let help =
            "One for a shortcut that is off, with what keeps it so, and zero for one that is on.";
        let mut shortcuts = encoder.encode_descriptor("shortcut_off", help, None, Gauge)?;
        for (shortcut, observer) in &self.observers {
            let labels =
                [("shortcut", shortcut.name()), ("observer", observer.as_deref().unwrap_or(""))];
            ConstGauge::new(u32::from(observer.is_some()))
                .encode(shortcuts.encode_family(&labels)?)?;
        }

        let help = "Services whose latest state is not in the maps.";
        ConstGauge::new(self.status.services_waiting).encode(encoder.encode_descriptor(
            "services_waiting",
            help,
            None,
            Gauge,
        )?)?;

        let help = "Packets dropped and connections refused.";
        let drops = self.drops().map(|(reason, count)| ([("reason", reason.name())], count));
        encode_counters(&mut encoder, "drops", help, drops)?;

        let help = "Times that a flow of an endpoint was left to the stack.";
        let refusals = self.leases_refused().map(|(it, count)| ([("reason", it.name())], count));
        encode_counters(&mut encoder, "offload_refusals", help, refusals)?;

        let conntrack = self.conntrack.map(|occupancy| ("conntrack", occupancy));
        let maps = self.occupancy().into_iter().chain(conntrack);
        for (name, help, value) in [
            ("map_entries", "Entries in a map.", (|it| it.used) as fn(Occupancy) -> u32),
            ("map_max_entries", "Entries that fit in a map.", |it| it.limit),
        ] {
            let mut gauges = encoder.encode_descriptor(name, help, None, Gauge)?;
            for (map, occupancy) in maps.clone() {
                ConstGauge::new(value(occupancy)).encode(gauges.encode_family(&[("map", map)])?)?;
            }
        }

        let help = "New connections to a Service port, under --count-connections.";
        encode_counters(&mut encoder, "service_connections", help, connections(self))
    }
}

/// kube-proxy's count of the UDP flows that it deletes when their backend goes.
#[derive(Debug)]
pub struct StaleFlows(pub PathBuf, pub Vec<Family>);

impl Collector for StaleFlows {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let counters = Reader::open(&self.0).and_then(|reader| reader.counters());
        let stale = counters.unwrap_or_default().stale_flows;
        let name = "conntrack_reconciler_deleted_entries";
        let help = "UDP flows that were ended because their backend had gone.";
        let count = |family| stale[family as usize] + deleted_entries(family);
        let counts = self.1.iter().map(|&it| ([("ip_family", it.to_string())], count(it)));
        encode_counters(&mut encoder, name, help, counts)
    }
}

/// Adds up a port's two families, whose labels are the same.
fn connections(stats: &Stats) -> BTreeMap<Labels<3>, u64> {
    let mut sums = BTreeMap::new();
    for (service, count) in &stats.connections {
        *sums.entry(service_labels(service)).or_default() += count;
    }
    sums
}
