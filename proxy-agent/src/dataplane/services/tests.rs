//! The writer against maps that fail at will, and check after every write what a reader would see.

use std::{collections::VecDeque, net::SocketAddr};

use bytemuck::checked::pod_read_unaligned;
use proptest::{prelude::*, test_runner::RngSeed};
use proxy_common::{
    net::{Family, Protocol},
    service::{Algorithm, EndpointState, FrontendKind, MAGLEV_CHUNK, SlotKey, TrafficPolicy},
};

use super::*;
use crate::plan::{EndpointPlan, FrontendPlan, PortPlan};

#[derive(Default)]
struct Maps {
    rows: [Rows; Kind::ALL.len()],
    /// Whether each coming write fails.
    failures: VecDeque<bool>,
    limit: Option<(Kind, usize)>,
    writes: usize,
}

impl Maps {
    fn sizes(kind: Kind) -> (usize, usize) {
        [(16, 24), (16, 512), (32, 6), (8, 192), (28, 1), (24, 56)][kind as usize]
    }

    fn write(&mut self, kind: Kind, key: &[u8], value: Option<&[u8]>) -> io::Result<()> {
        let rows = &mut self.rows[kind as usize];
        if self.failures.pop_front() == Some(true) {
            return Err(io::Error::from_raw_os_error(libc::ENOMEM));
        }
        match value {
            Some(_) if self.limit == Some((kind, rows.len())) && !rows.contains_key(key) => {
                return Err(io::Error::from_raw_os_error(libc::E2BIG));
            }
            Some(value) => rows.insert(key.to_vec(), value.to_vec()),
            None => rows.remove(key),
        };
        self.writes += 1;
        self.assert_sets_are_whole();
        Ok(())
    }

    fn frontends(&self) -> impl Iterator<Item = Frontend> {
        self.rows[Kind::Frontends as usize].values().map(|value| pod_read_unaligned(value))
    }

    fn assert_sets_are_whole(&self) {
        for set in self.frontends().flat_map(|frontend| [frontend.cluster, frontend.local]) {
            let chunks = set.maglev_size.div_ceil(MAGLEV_CHUNK as u32);
            for (kind, count) in [(Kind::Backends, set.count), (Kind::Maglev, chunks)] {
                let has = |slot| {
                    self.rows[kind as usize].contains_key(bytes_of(&SlotKey::new(set.set, slot)))
                };
                assert!((0..count).all(has), "a frontend refers to half a set in {kind:?}");
            }
        }
    }
}

impl Store for Maps {
    fn put(&mut self, kind: Kind, keys: &[u8], values: &[u8]) -> io::Result<()> {
        let (key_size, value_size) = Self::sizes(kind);
        let mut rows = keys.chunks(key_size).zip(values.chunks(value_size));
        rows.try_for_each(|(key, value)| self.write(kind, key, Some(value)))
    }

    fn delete(&mut self, kind: Kind, keys: &[u8]) -> io::Result<()> {
        keys.chunks(Self::sizes(kind).0).try_for_each(|key| self.write(kind, key, None))
    }

    fn scan(&self, kind: Kind, mut visit: impl FnMut(&[u8], &[u8])) -> io::Result<()> {
        self.rows[kind as usize].iter().for_each(|(key, value)| visit(key, value));
        Ok(())
    }
}

fn name(service: u8) -> ObjectName {
    ObjectName { namespace: "shop".into(), name: format!("s{service}").into() }
}

/// Each bit of `members` is an endpoint. All Services with an `external` address share it.
fn plan(service: u8, members: u8, external: bool, algorithm: Algorithm) -> ServicePlan {
    let frontend = |kind, host, policy, ranges: &[&str]| FrontendPlan {
        kind,
        address: SocketAddr::from(([10, 96, 0, host], 80)),
        policy,
        source_ranges: ranges.iter().map(|range| range.parse().unwrap()).collect(),
    };
    let mut frontends =
        vec![frontend(FrontendKind::ClusterIp, service, TrafficPolicy::Cluster, &[])];
    if external {
        frontends.push(frontend(
            FrontendKind::LoadBalancer,
            200,
            TrafficPolicy::Local,
            &["192.0.2.0/24"],
        ));
    }
    let endpoints = (0..8).filter(|bit| members >> bit & 1 == 1).map(|bit| EndpointPlan {
        address: SocketAddr::from(([10, 1, service, bit], 8080)),
        state: EndpointState {
            in_cluster_set: true,
            in_local_set: external && bit == 0,
            ..Default::default()
        },
    });
    let port = PortPlan {
        name: "".into(),
        protocol: Protocol::Tcp,
        family: Family::V4,
        algorithm,
        affinity: None,
        frontends: frontends.into(),
        endpoints: endpoints.collect(),
    };
    ServicePlan { ports: [port].into(), health_check: None }
}

fn simple(service: u8, members: u8) -> (u8, ServicePlan) {
    (service, plan(service, members, false, Algorithm::Random))
}

fn start(maps: Maps, cluster: impl IntoIterator<Item = (u8, ServicePlan)>) -> Services<Maps> {
    let mut services = Services::adopt(maps).unwrap();
    cluster.into_iter().for_each(|(service, plan)| services.apply(name(service), Some(plan)));
    services
}

fn settled(maps: Maps, cluster: impl IntoIterator<Item = (u8, ServicePlan)>) -> Services<Maps> {
    let mut services = start(maps, cluster);
    services.reconcile(true).unwrap();
    services
}

#[derive(Clone, Debug)]
enum Step {
    Set(u8, u8, bool, Algorithm),
    Delete(u8),
    Reconcile,
    /// The Service is deleted while the agent is down.
    Restart(u8),
}

fn step() -> impl Strategy<Value = Step> {
    let algorithm = prop_oneof![9 => Just(Algorithm::Random), 1 => Just(Algorithm::Maglev)];
    prop_oneof![
        8 => (0..3u8, 0..8u8, any::<bool>(), algorithm).prop_map(|(a, b, c, d)| Step::Set(a, b, c, d)),
        2 => (0..3u8).prop_map(Step::Delete),
        2 => Just(Step::Reconcile),
        1 => (0..6u8).prop_map(Step::Restart),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_history_ends_in_the_maps_of_a_fresh_start(
        steps in prop::collection::vec(step(), 1..30),
        failures in prop::collection::vec_deque(prop::bool::weighted(0.1), 0..200),
    ) {
        let mut cluster = std::collections::BTreeMap::new();
        let mut services = start(Maps { failures, ..Maps::default() }, []);
        for step in steps {
            match step {
                Step::Set(service, members, external, algorithm) => {
                    cluster.insert(service, plan(service, members, external, algorithm));
                    services.apply(name(service), cluster.get(&service).cloned());
                }
                Step::Delete(service) => {
                    cluster.remove(&service);
                    services.apply(name(service), None);
                }
                Step::Reconcile => _ = services.reconcile(true),
                Step::Restart(deleted) => {
                    cluster.remove(&deleted);
                    services = start(services.ledger.store, cluster.clone());
                }
            }
        }
        services.ledger.store.failures.clear();
        services.reconcile(true).unwrap();
        prop_assert!(services.ledger.is_balanced().unwrap());
        prop_assert!(services.store().rows == settled(Maps::default(), cluster).store().rows);
    }
}

#[test]
fn a_restart_rewrites_nothing_and_prunes_only_when_told() {
    let mut maps = settled(Maps::default(), [simple(1, 7), simple(2, 1)]).ledger.store;
    maps.writes = 0;
    let mut services = start(maps, [simple(1, 7)]);
    services.reconcile(false).unwrap();
    assert_eq!((services.store().writes, services.store().frontends().count()), (0, 2));
    services.reconcile(true).unwrap();
    assert_eq!(services.store().frontends().count(), 1);
}

#[test]
fn entries_changed_by_someone_else_are_repaired() {
    let mut services = settled(Maps::default(), [simple(1, 7)]);
    let right = services.store().rows.clone();
    let rows = &mut services.ledger.store.rows;
    rows[Kind::Backends as usize].values_mut().for_each(|backend| backend.fill(9));
    rows[Kind::Frontends as usize].clear();
    rows[Kind::Services as usize].insert(vec![1; 8], vec![1; 192]);
    services.reconcile(true).unwrap();
    assert!(services.store().rows == right);
}

#[test]
fn maps_larger_than_one_allowance_are_compared_every_other_time() {
    let (service, mut plan) = simple(1, 1);
    let endpoint = |port| EndpointPlan {
        address: SocketAddr::from(([10, 1, 1, 1], port)),
        state: plan.ports[0].endpoints[0].state,
    };
    // Each makes two entries.
    plan.ports[0].endpoints = (1..=READS_PER_RECONCILIATION as u16 / 2).map(endpoint).collect();
    let mut services = settled(Maps::default(), [(service, plan)]);
    services.ledger.store.rows[Kind::Frontends as usize].clear();
    for frontends in [0, 1] {
        services.reconcile(true).unwrap();
        assert_eq!(services.store().frontends().count(), frontends);
    }
}

#[test]
fn a_service_that_does_not_fit_waits_for_room_and_spares_the_others() {
    for limit in [(Kind::Endpoints, 4), (Kind::Frontends, 2)] {
        let mut services = settled(Maps { limit: Some(limit), ..Maps::default() }, []);
        for (service, plan) in [simple(1, 0b11), simple(2, 0b1), simple(3, 0b111)] {
            services.apply(name(service), Some(plan));
        }
        let counts = |services: &Services<Maps>| -> Vec<_> {
            services.store().frontends().map(|frontend| frontend.cluster.count).collect()
        };
        services.reconcile(true).unwrap();
        assert_eq!(counts(&services), [2, 1], "{limit:?}");
        services.apply(name(1), None);
        services.reconcile(true).unwrap();
        assert_eq!(counts(&services), [1, 3], "{limit:?}");
    }
}

#[test]
fn a_contested_address_passes_to_the_next_claimant() {
    let cluster =
        [2, 1].map(|service| (service, plan(service, service | 1, true, Algorithm::Random)));
    let mut services = settled(Maps::default(), cluster);
    let owner =
        |services: &Services<Maps>| services.store().frontends().last().unwrap().cluster.count;
    assert_eq!(owner(&services), 1);
    services.apply(name(1), None);
    assert_eq!(owner(&services), 2);
}
