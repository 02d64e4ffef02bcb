//! The annotations that the proxy reads. A bad one is reported, and counts as absent.

use std::{
    collections::BTreeMap,
    fmt,
    net::IpAddr,
    ops::RangeInclusive,
    time::{Duration, SystemTime},
};

use http::uri::{Authority, PathAndQuery};
use ipnet::IpNet;
use jiff::Timestamp;
use proxy_common::{
    base::net::{Protocol, Seconds},
    service::Algorithm,
};
use serde::{
    Deserialize, Deserializer,
    de::{IgnoredAny, MapAccess, Visitor},
};
use serde_json::Value;
use simple_dns::Name;

use super::{Flaw, address, choose, port};
use crate::{
    model::{Check, CheckRequest, Forwarding, Kind, ServicePort, Weight},
    util::duration::GoDuration,
};

const FIELD: &str = "metadata.annotations.";
const PREFIX: &str = "kube-ebpf-proxy.io/";
const TRIGGER_TIME: &str = "endpoints.kubernetes.io/last-change-trigger-time";

const ALGORITHM: &str = "algorithm";
const FORWARDING: &str = "forwarding";
const NODE_PORT_RANGES: &str = "nodeport-source-ranges";
const SOCKET_LB: &str = "socket-lb";
const EJECT: &str = "eject-failing-backends";
const CHECK: &str = "health-check";
const CHECK_PATH: &str = "health-check-path";
const CHECK_PORT: &str = "health-check-port";
const CHECK_INTERVAL: &str = "health-check-interval";
const CHECK_HOST: &str = "health-check-host";
const RESET: &str = "reset-dead-connections";
const SLOW_START: &str = "slow-start";
const WEIGHTS: &str = "weights";
const WEIGHT: &str = "weight";

const OF_SERVICES: [&str; 13] = [
    ALGORITHM,
    FORWARDING,
    NODE_PORT_RANGES,
    SOCKET_LB,
    EJECT,
    CHECK,
    CHECK_PATH,
    CHECK_PORT,
    CHECK_INTERVAL,
    CHECK_HOST,
    RESET,
    SLOW_START,
    WEIGHTS,
];

const DEFAULT_INTERVAL: Duration = Duration::from_secs(2);
const INTERVALS: RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_hours(1);
const SLOW_STARTS: RangeInclusive<Duration> = Duration::ZERO..=Duration::from_hours(1);

pub const ALGORITHMS: [(&str, Algorithm); 5] = [
    ("random", Algorithm::Random),
    ("round-robin", Algorithm::RoundRobin),
    ("maglev", Algorithm::Maglev),
    ("least-connections", Algorithm::LeastConnections),
    ("source-hash", Algorithm::SourceHash),
];

#[derive(Clone, Copy, PartialEq, Eq)]
enum CheckKind {
    Tcp,
    Http,
    Https,
    Dns,
}

const CHECK_KINDS: [(&str, CheckKind); 4] = [
    ("tcp", CheckKind::Tcp),
    ("http", CheckKind::Http),
    ("https", CheckKind::Https),
    ("dns", CheckKind::Dns),
];

pub fn algorithm_name(algorithm: Algorithm) -> &'static str {
    ALGORITHMS.iter().find(|(_, each)| *each == algorithm).map_or("", |it| it.0)
}

#[derive(Default)]
pub struct Annotations {
    /// Our annotations, without their prefix, and with trimmed values.
    ours: BTreeMap<String, String>,
    trigger_time: Option<Timestamp>,
}

impl Annotations {
    pub fn trigger_time(&self) -> Option<SystemTime> {
        self.trigger_time.map(Into::into)
    }

    pub fn algorithm(&self, skipped: &mut Vec<Flaw>) -> Option<Algorithm> {
        self.read(ALGORITHM, skipped, |text| one_of(text, &ALGORITHMS))
    }

    pub fn forwarding(&self, skipped: &mut Vec<Flaw>) -> Option<Forwarding> {
        let choices = [("snat", Forwarding::Snat), ("dsr", Forwarding::Dsr)];
        self.read(FORWARDING, skipped, |text| one_of(text, &choices))
    }

    /// Only the bad ranges are left out, since a typing error must not open a port to all.
    pub fn node_port_ranges(&self, skipped: &mut Vec<Flaw>) -> Option<Box<[IpNet]>> {
        let texts = self.ours.get(NODE_PORT_RANGES)?.split(',').flat_map(str::split_whitespace);
        texts.clone().next()?;
        let mut report =
            |cause| skipped.push(flaw(NODE_PORT_RANGES, format!("{cause}, so it admits nobody")));
        let range = |text| address::cidr(text).map_err(&mut report).ok();
        Some(texts.filter_map(range).collect())
    }

    pub fn socket_lb(&self, skipped: &mut Vec<Flaw>) -> bool {
        self.read(SOCKET_LB, skipped, switch).unwrap_or(true)
    }

    pub fn ejects(&self, skipped: &mut Vec<Flaw>) -> Option<bool> {
        self.read(EJECT, skipped, switch)
    }

    pub fn resets(&self, skipped: &mut Vec<Flaw>) -> Option<bool> {
        self.read(RESET, skipped, switch)
    }

    pub fn slow_start(&self, skipped: &mut Vec<Flaw>) -> Option<Seconds> {
        let time = self.read(SLOW_START, skipped, |text| duration(text, SLOW_STARTS))?;
        (!time.is_zero()).then(|| Seconds::new(time.as_secs_f32().ceil() as u32))
    }

    pub fn weight(&self, skipped: &mut Vec<Flaw>) -> Weight {
        self.read(WEIGHT, skipped, weight).unwrap_or_default()
    }

    pub fn weights(&self, skipped: &mut Vec<Flaw>) -> Box<[(IpAddr, Weight)]> {
        self.read(WEIGHTS, skipped, weights).unwrap_or_default()
    }

    /// A bad port, path or host leaves no check, since checking something else could fail every
    /// backend.
    pub fn check(&self, ports: &[ServicePort], skipped: &mut Vec<Flaw>) -> Option<Check> {
        use CheckKind::*;
        let interval = self.read(CHECK_INTERVAL, skipped, |text| duration(text, INTERVALS));
        let flaws = skipped.len();
        let kind = self.read(CHECK, skipped, |text| one_of(text, &CHECK_KINDS));
        let (path, host) =
            (self.read(CHECK_PATH, skipped, path), self.read(CHECK_HOST, skipped, host));
        let port = self.read(CHECK_PORT, skipped, |text| {
            port(text.parse().ok()).ok_or(format!("{text:?} is not a port from 1 to 65535"))
        });
        let lacks = |protocol| port.is_none() && ports.iter().all(|it| it.protocol != protocol);
        let is_name = |it: &Authority| it.port().is_none() && Name::new(it.host()).is_ok();
        let (name, cause) = match kind {
            _ if skipped.len() > flaws => return None,
            None if !self.ours.keys().any(|name| name.starts_with(CHECK)) => return None,
            None => (CHECK, "missing: set it to tcp, http, https or dns"),
            Some(Tcp | Dns) if path.is_some() => (CHECK_PATH, "only an http check has a path"),
            Some(Tcp) if host.is_some() => (CHECK_HOST, "a tcp check has no host"),
            Some(Dns) if !host.iter().all(is_name) => {
                (CHECK_HOST, "a dns check needs a name like example.org")
            }
            Some(Dns) if lacks(Protocol::Udp) => {
                (CHECK_PORT, "missing, and the Service has no UDP port to check")
            }
            Some(Tcp | Http | Https) if lacks(Protocol::Tcp) => {
                (CHECK_PORT, "missing, and the Service has no TCP port to check")
            }
            Some(kind) => {
                let path = path.unwrap_or(PathAndQuery::from_static("/"));
                let request = match kind {
                    Tcp => CheckRequest::Handshake,
                    Http | Https => CheckRequest::Http { path, host, uses_tls: kind == Https },
                    Dns => CheckRequest::Dns(host.map(|it| it.to_string())),
                };
                return Some(Check {
                    request,
                    port,
                    interval: interval.unwrap_or(DEFAULT_INTERVAL),
                });
            }
        };
        skipped.push(flaw(name, cause));
        None
    }

    /// Reports the annotations with our prefix that mean nothing on this kind of object.
    pub fn report_strays(&self, kind: Kind, skipped: &mut Vec<Flaw>) {
        let known: &[&str] = if kind == Kind::Service { &OF_SERVICES } else { &[WEIGHT] };
        for name in self.ours.keys().filter(|name| !known.contains(&name.as_str())) {
            let cause = match known.iter().find(|it| strsim::levenshtein(it, name) <= 2) {
                Some(meant) => format!("unknown: did you mean {meant}?"),
                None => format!("unknown: {kind}s take {}", known.join(", ")),
            };
            skipped.push(flaw(name, cause));
        }
    }

    fn read<T>(
        &self,
        name: &str,
        skipped: &mut Vec<Flaw>,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Option<T> {
        parse(self.ours.get(name)?).map_err(|cause| skipped.push(flaw(name, cause))).ok()
    }
}

/// The texts of the first few flaws that are about annotations.
pub fn flaws(skipped: &[Flaw]) -> Box<[String]> {
    let texts = skipped.iter().map(Flaw::to_string);
    texts.filter_map(|text| Some(text.strip_prefix(FIELD)?.to_owned())).take(4).collect()
}

fn flaw(name: &str, cause: impl fmt::Display) -> Flaw {
    Flaw::new(format!("{FIELD}{PREFIX}{name}"), cause)
}

fn one_of<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    choose(&Some(text.to_lowercase()), choices)
}

/// YAML reads a bare `off` as false.
fn switch(text: &str) -> Result<bool, String> {
    one_of(text, &[("on", true), ("off", false), ("true", true), ("false", false)])
}

fn weight(text: &str) -> Result<Weight, String> {
    let weight = text.parse().ok().and_then(Weight::new);
    weight.ok_or_else(|| format!("{text:?} is not a whole number from 0 to {}", Weight::MAX))
}

fn weights(text: &str) -> Result<Box<[(IpAddr, Weight)]>, String> {
    let mut weights = BTreeMap::new();
    for pair in text.split([',', '\n']).map(str::trim).filter(|pair| !pair.is_empty()) {
        let (ip, number) = (pair.split_once('='))
            .ok_or_else(|| format!("{pair:?} is not like 10.0.0.1=3; put commas between those"))?;
        let ip = address::unicast(ip.trim())?;
        if weights.insert(ip, weight(number.trim())?).is_some() {
            return Err(format!("{ip} has two weights"));
        }
    }
    Ok(weights.into_iter().collect())
}

fn path(text: &str) -> Result<PathAndQuery, String> {
    let path = text.parse().ok().filter(|_| text.starts_with('/'));
    path.ok_or_else(|| format!("{text:?} is not a path like /healthz"))
}

fn host(text: &str) -> Result<Authority, String> {
    let host = text.parse().ok().filter(|_| !text.contains('@'));
    host.ok_or_else(|| format!("{text:?} is not a host like www.example.org"))
}

fn duration(text: &str, range: RangeInclusive<Duration>) -> Result<Duration, String> {
    let GoDuration(duration) = text.parse().map_err(|remedy| format!("{text:?}: {remedy}"))?;
    let (least, most) = (GoDuration(*range.start()), GoDuration(*range.end()));
    let duration = Some(duration).filter(|it| range.contains(it));
    duration.ok_or_else(|| format!("{text:?} is not from {least} to {most}"))
}

impl<'de> Deserialize<'de> for Annotations {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        json.deserialize_map(Self::default())
    }
}

/// Skips the values of other programs' annotations, which can be large.
impl<'de> Visitor<'de> for Annotations {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(key) = map.next_key::<String>()? {
            if key != TRIGGER_TIME && !key.starts_with(PREFIX) {
                map.next_value::<IgnoredAny>()?;
                continue;
            }
            // A manifest may leave the quotes off a number or a switch.
            let text = match map.next_value()? {
                Value::String(text) => text.trim().into(),
                Value::Null => String::new(),
                value => value.to_string(),
            };
            match key.strip_prefix(PREFIX) {
                Some(_) if text.is_empty() => {}
                Some(name) => _ = self.ours.insert(name.into(), text),
                None => self.trigger_time = text.parse().ok(),
            }
        }
        Ok(self)
    }
}
