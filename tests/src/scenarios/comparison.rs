//! Puts the same random Services into two labs, and compares what their clients see.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    ops::{Range, RangeInclusive},
    time::Duration,
};

use super::{Cast, Client, Dial, Frontend, cast::Seen, generator::Generator, report};
use crate::{Endpoint, Lab, Outcome, SILENCE, Service, concurrently};

/// The first state of a seed, and then its changes.
const ROUNDS: u32 = 4;
/// Seeds share their waits.
const SEEDS_AT_ONCE: usize = 20;
const THREADS: usize = 128;
const WRITERS: usize = 8;

/// How long to listen for an answer, and how long if silence is what differs.
const TIMEOUTS: [Duration; 2] = [Duration::from_millis(300), SILENCE.saturating_mul(6)];
/// How many connections to make. The last is enough to find every backend.
const TRIES: RangeInclusive<usize> = 5..=200;

/// All that many connections of one kind came to.
#[derive(Debug, Default)]
struct Sample {
    /// The sources that each backend saw.
    answers: BTreeMap<String, BTreeSet<IpAddr>>,
    failures: BTreeSet<String>,
}

impl Sample {
    fn extend(&mut self, cast: &Cast, dial: &Dial, timeout: Duration) {
        if !self.failures.is_empty() {
            return;
        }
        match cast.probe(dial, timeout) {
            Outcome::Answered(answer) => {
                self.answers.entry(answer.backend).or_default().insert(answer.source.ip());
            }
            failure => drop(self.failures.insert(format!("{failure:?}"))),
        }
    }

    fn forget_timeout(&mut self) {
        self.failures.remove(&format!("{:?}", Outcome::Dropped));
    }

    fn is_only(&self, failure: &Outcome) -> bool {
        self.answers.is_empty() && self.failures.contains(&format!("{failure:?}"))
    }

    /// A backend must see the source that the oracle shows it, or one that is `excused`. Under
    /// affinity the two choose their backends by chance, so only those that both chose are compared.
    fn agrees_with(&self, oracle: &Self, affinity: bool, excused: impl Fn(IpAddr) -> bool) -> bool {
        let same_source = |(backend, ours): (_, &BTreeSet<_>)| {
            let allowed = |theirs| ours.difference(theirs).copied().all(&excused);
            oracle.answers.get(backend).is_none_or(allowed)
        };
        self.failures == oracle.failures
            && (affinity || self.answers.keys().eq(oracle.answers.keys()))
            && self.answers.iter().all(same_source)
    }
}

pub struct Comparison<'a> {
    subject: Cast<'a>,
    oracle: Cast<'a>,
}

impl<'a> Comparison<'a> {
    /// The labs are new, and differ only in their proxies and their source of objects.
    pub fn new(subject: &'a Lab, oracle: &'a Lab) -> Self {
        Self { subject: Cast::new(subject), oracle: Cast::new(oracle) }
    }

    /// Panics with every difference that the seeds show. Returns the number of comparisons.
    #[track_caller]
    pub fn check(&self, seeds: Range<u64>) -> usize {
        let (mut compared, mut differences) = (0, Vec::new());
        let seeds: Vec<_> = seeds.collect();
        for seeds in seeds.chunks(SEEDS_AT_ONCE) {
            let mut generators: Vec<_> =
                seeds.iter().map(|&seed| Generator::new(seed, &self.oracle)).collect();
            for round in 0..ROUNDS {
                self.in_both(|cast| {
                    let services = generators.iter().flat_map(|one| &one.services);
                    concurrently(WRITERS, services, |(service, exists)| {
                        if *exists { cast.lab.apply(service) } else { cast.lab.delete(service) }
                    });
                    cast.use_fresh_ports();
                    cast.lab.settle();
                });
                let dials: Vec<_> = generators.iter_mut().flat_map(Generator::dials).collect();
                compared += dials.len();
                let found = concurrently(THREADS, dials, |(service, dial)| {
                    let problem = self.compare(&service, &dial)?;
                    let subject = format!("{}, round {round}: {}", service.name, dial.route());
                    Some((
                        subject,
                        dial.variant(),
                        format!("{problem}\n    {}", describe(&service)),
                    ))
                });
                differences.extend(found.into_iter().flatten());
                generators.iter_mut().for_each(Generator::change);
            }
            let services = || generators.iter().flat_map(|one| &one.services);
            self.in_both(|cast| {
                drop(concurrently(WRITERS, services(), |(one, _)| cast.lab.delete(one)))
            });
        }
        report(&format!("{} of {compared} outcomes differ", differences.len()), differences);
        compared
    }

    fn in_both(&self, work: impl Fn(&Cast) + Sync) {
        concurrently(2, [&self.subject, &self.oracle], work);
    }

    /// The difference, if there is one. Of what was seen, only a timeout is ever tried again.
    fn compare(&self, service: &Service, dial: &Dial) -> Option<String> {
        let (mut ours, mut theirs) = (Sample::default(), Sample::default());
        let on_socket_path = self.subject.takes_socket_path(service, dial);
        let needs_no_masquerade =
            |source| on_socket_path && self.subject.whose(source, dial.client) == Seen::Client;
        for timeout in TIMEOUTS {
            ours.forget_timeout();
            theirs.forget_timeout();
            for tries in 1..=*TRIES.end() {
                ours.extend(&self.subject, dial, timeout);
                theirs.extend(&self.oracle, dial, timeout);
                let has_affinity = service.affinity_seconds.is_some();
                let agree = ours.agrees_with(&theirs, has_affinity, needs_no_masquerade);
                let excused = ours.is_only(&Outcome::Refused)
                    && theirs.is_only(&Outcome::Dropped)
                    && kube_proxy_may_fail_to_refuse(service, dial);
                if excused || (TRIES.contains(&tries) && agree) {
                    return None;
                }
            }
        }
        Some(format!("got {ours:?}\n    not {theirs:?}"))
    }
}

/// The two cases in which kube-proxy leaves a node's own connection hanging.
fn kube_proxy_may_fail_to_refuse(service: &Service, dial: &Dial) -> bool {
    let usable = |one: &Endpoint| one.ready || (one.serving && one.terminating);
    match (dial.client, dial.frontend) {
        (Client::Node | Client::RemoteNode, Frontend::ExternalIp | Frontend::LoadBalancer) => {
            !service.endpoints.iter().any(usable)
        }
        // kube-proxy serves no node port on ::1, yet drops there when the node has no endpoint.
        (_, Frontend::Localhost) => dial.to.is_ipv6() && service.external_local,
        _ => false,
    }
}

/// What sets a Service apart, on one line.
fn describe(service: &Service) -> String {
    let flags = [
        (service.internal_local, "internal Local"),
        (service.external_local, "external Local"),
        (service.has_external_ips, "external IPs"),
        (service.proxied_ingress, "ipMode Proxy"),
        (service.affinity_seconds.is_some(), "affinity"),
        (!service.labels.is_empty(), "for another proxy"),
    ];
    let flags: Vec<_> = flags.into_iter().filter_map(|(set, name)| set.then_some(name)).collect();
    let Service { kind, families, source_ranges, endpoints, .. } = service;
    let endpoints: Vec<_> = endpoints.iter().map(ToString::to_string).collect();
    format!("{kind:?} {families:?} {flags:?}, ranges {source_ranges:?}, endpoints {endpoints:?}")
}
