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
use proxy_common::net::Family;
use tracing::debug;

use super::Labels;
use crate::dataplane::{Reader, Stats};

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
            ("flows_opened", "Flows that the packet path has opened.", counters.flows_opened),
            ("source_ports_allocated", "Source ports given to flows.", counters.ports_allocated),
            ("source_port_collisions", "Source ports found taken.", counters.port_collisions),
            ("trace_events_lost", "Events that a trace was too slow for.", counters.events_lost),
        ] {
            ConstCounter::new(count)
                .encode(encoder.encode_descriptor(name, help, None, Counter)?)?;
        }

        let help = "Services whose latest state is not in the maps.";
        ConstGauge::new(self.status.services_waiting).encode(encoder.encode_descriptor(
            "services_waiting",
            help,
            None,
            Gauge,
        )?)?;

        let help = "Packets dropped and connections refused.";
        let mut drops = encoder.encode_descriptor("drops", help, None, Counter)?;
        for (reason, count) in self.drops() {
            ConstCounter::new(count).encode(drops.encode_family(&[("reason", reason.name())])?)?;
        }

        let maps = self.occupancy();
        for (name, help, values) in [
            ("map_entries", "Entries in a map.", maps.map(|(map, it)| (map, it.used))),
            (
                "map_max_entries",
                "Entries that fit in a map.",
                maps.map(|(map, it)| (map, it.limit)),
            ),
        ] {
            let mut gauges = encoder.encode_descriptor(name, help, None, Gauge)?;
            for (map, value) in values {
                ConstGauge::new(value).encode(gauges.encode_family(&[("map", map)])?)?;
            }
        }

        let help = "New connections to a Service port, under --count-connections.";
        let mut ports = encoder.encode_descriptor("service_connections", help, None, Counter)?;
        for (labels, count) in connections(self) {
            ConstCounter::new(count).encode(ports.encode_family(&labels)?)?;
        }
        Ok(())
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
        let mut families = encoder.encode_descriptor(name, help, None, Counter)?;
        self.1.iter().try_for_each(|&family| {
            let labels = [("ip_family", family.to_string())];
            ConstCounter::new(stale[family as usize]).encode(families.encode_family(&labels)?)
        })
    }
}

/// Adds up a port's two families, whose labels are the same.
fn connections(stats: &Stats) -> BTreeMap<Labels<3>, u64> {
    let mut sums = BTreeMap::new();
    for (service, count) in &stats.connections {
        // Prometheus gives `namespace` and `service` to the scraped pod.
        let labels = [
            ("service_namespace", service.namespace),
            ("service_name", service.name),
            ("port_name", service.port_name),
        ];
        let labels =
            labels.map(|(key, text)| (key, String::from_utf8_lossy(text.as_bytes()).into()));
        *sums.entry(labels).or_default() += count;
    }
    sums
}
