//! Handshakes and UDP flows, and the backends that fail them.

use std::{cmp::Reverse, collections::HashMap, fmt, net::SocketAddr, path::PathBuf};

use anyhow::Result;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric},
    metrics::{
        MetricType::{Counter, Gauge},
        counter::ConstCounter,
        gauge::ConstGauge,
    },
};
use proxy_common::{event::Counters, features::handshake::Outcome, service::EndpointKey};

use super::{Labels, encode_counters, service_labels};
use crate::reader::{BackendHealth, Reader};

/// How many backends each metric names. The totals count all.
const MAX_NAMED: usize = 100;

#[derive(Debug)]
pub struct Backends(pub PathBuf);

/// Some backends: how many they are, and the labels of the worst.
type Group = (usize, Vec<Labels<4>>);

type UdpFlows = Vec<(Labels<5>, u64)>;

impl Backends {
    fn read(&self) -> Result<(Counters, [Group; 2], UdpFlows)> {
        let reader = Reader::open(&self.0)?;
        let health = reader.backend_health()?;
        let bad = reader.bad_among(&health)?;
        let group = |test: fn(&BackendHealth) -> bool| -> Result<Group> {
            let (members, mut named) = (bad.iter().filter(|(_, it)| test(it)), Vec::new());
            for (key, _) in members.clone().take(MAX_NAMED) {
                named.extend(labels(&reader, key)?);
            }
            // A TCP and a UDP port can have one name.
            named.sort_unstable();
            named.dedup();
            Ok((members.count(), named))
        };
        let groups = [group(|it| it.is_failing)?, group(|it| it.ejection.is_some())?];
        Ok((reader.counters()?, groups, udp_flows(&reader, &health)?))
    }
}

fn labels(reader: &Reader, key: &EndpointKey) -> Result<Option<Labels<4>>> {
    let backend = ("backend", SocketAddr::from(key.backend).to_string());
    let labels = reader.label(key.service)?.as_ref().map(service_labels);
    Ok(labels.map(|[namespace, name, port]| [namespace, name, port, backend]))
}

/// The UDP flows of the backends that have left the most unanswered, by their outcome.
fn udp_flows(reader: &Reader, health: &HashMap<EndpointKey, BackendHealth>) -> Result<UdpFlows> {
    let tallies = health.iter().map(|(key, health)| (*key, health.tally));
    let (mut tallies, mut flows) =
        (Vec::from_iter(tallies.filter(|(_, it)| it.is_udp)), Vec::new());
    tallies.sort_unstable_by_key(|(key, it)| (Reverse((it.timed_out, it.answered)), *key));
    for (key, tally) in tallies.iter().take(MAX_NAMED) {
        let Some(labels) = labels(reader, key)? else { continue };
        for (outcome, count) in [("answered", tally.answered), ("unanswered", tally.timed_out)] {
            let [namespace, name, port, backend] = labels.clone();
            flows.push(([namespace, name, port, backend, ("outcome", outcome.into())], count));
        }
    }
    Ok(flows)
}

impl Collector for Backends {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let Ok((counters, groups, flows)) = self.read() else { return Ok(()) };
        let help = "TCP handshakes with backends, by their outcome.";
        let outcomes =
            Outcome::ALL.map(|it| ([("outcome", it.name())], counters.handshakes[it as usize]));
        encode_counters(&mut encoder, "handshakes", help, outcomes)?;
        let help = "The time that the answered handshakes have taken together.";
        ConstCounter::new(counters.handshake_micros as f64 / 1e6)
            .encode(encoder.encode_descriptor("handshake_seconds", help, None, Counter)?)?;

        let help = "UDP flows to a backend, by whether it has answered their first datagram.";
        encode_counters(&mut encoder, "backend_udp_flows", help, flows)?;

        for (state, (count, named)) in ["failing", "ejected"].into_iter().zip(groups) {
            let (name, help) = (format!("backends_{state}"), format!("Backends that are {state}."));
            ConstGauge::new(count as u32)
                .encode(encoder.encode_descriptor(&name, &help, None, Gauge)?)?;
            let name = format!("backend_{state}");
            let help = format!("One for each {state} backend, up to {MAX_NAMED} of them.");
            let mut gauges = encoder.encode_descriptor(&name, &help, None, Gauge)?;
            named.iter().try_for_each(|it| ConstGauge::new(1).encode(gauges.encode_family(it)?))?;
        }
        Ok(())
    }
}
