//! The writer against maps that fail at will, and check after every write what a reader would see.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    io,
    net::SocketAddr,
};

use bytemuck::{bytes_of, checked::pod_read_unaligned};
use proptest::{prelude::*, test_runner::RngSeed};
use proxy_common::{
    base::net::{Family, Peer, Protocol},
    service::{
        Algorithm, BackendSet, EndpointKey, EndpointState, FrontendKind, MAGLEV_CHUNK, MaglevChunk,
        SlotKey, TrafficPolicy,
        maglev::{best_ranked, is_ranked},
        shards::{MAX_FLAT_SET, ShardDirectory},
    },
};

use super::{state::READS_PER_RECONCILIATION, *};
use crate::{
    bpf::map::Layout,
    plan::{EndpointPlan, FrontendPlan, PortPlan},
};

#[derive(Default)]
struct Maps {
    rows: [BTreeMap<Vec<u8>, Vec<u8>>; Kind::ALL.len()],
    /// Whether each coming write fails.
    failures: VecDeque<bool>,
    limit: Option<(Kind, usize)>,
    writes: usize,
}

impl Maps {
    fn sizes(kind: Kind) -> (usize, usize) {
        [(24, 56), (8, 768), (16, 24), (16, 512), (32, 6), (8, 192), (28, 1)][kind as usize]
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
        // Only a frontend's write or a deletion can break a set.
        if kind == Kind::Frontends || value.is_none() {
            self.assert_sets_are_whole();
        }
        Ok(())
    }

    fn frontends(&self) -> impl Iterator<Item = Frontend> {
        self.rows[Kind::Frontends as usize].values().map(|value| pod_read_unaligned(value))
    }

    fn get<V: Layout>(&self, kind: Kind, key: impl Layout) -> Option<V> {
        self.rows[kind as usize].get(bytes_of(&key)).map(|value| pod_read_unaligned(value))
    }

    /// The backends of a set, by slot.
    fn backends(&self, set: BackendSet) -> Vec<Peer> {
        let directory = self.get::<ShardDirectory>(Kind::Shards, set.set);
        let key =
            |slot| directory.as_ref().map_or(SlotKey::new(set.set, slot), |it| it.locate(slot));
        let backend = |slot| self.get(Kind::Backends, key(slot)).expect("a whole set");
        (0..set.count).map(backend).collect()
    }

    fn chunk(&self, set: BackendSet, index: u32) -> MaglevChunk {
        self.get(Kind::Maglev, SlotKey::new(set.set, index)).expect("a whole Maglev table")
    }

    fn assert_sets_are_whole(&self) {
        for frontend in self.frontends() {
            for set in [frontend.cluster, frontend.local] {
                self.backends(set);
                let has_rankings = frontend.algorithm == Algorithm::Maglev && is_ranked(set.count);
                let chunks = set.maglev_size.div_ceil(MAGLEV_CHUNK as u32).max(has_rankings.into());
                (0..chunks).for_each(|index| _ = self.chunk(set, index));
            }
        }
    }

    fn endpoints(&self) -> Vec<SocketAddr> {
        let keys = self.rows[Kind::Endpoints as usize].keys();
        keys.map(|key| pod_read_unaligned::<EndpointKey>(key).backend.into()).collect()
    }

    fn contains(&self, other: &Self) -> bool {
        let mut maps = self.rows.iter().zip(&other.rows);
        maps.all(|(ours, theirs)| theirs.iter().all(|(key, value)| ours.get(key) == Some(value)))
    }
}

impl RawMaps for Maps {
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
        weight: Default::default(),
        address: SocketAddr::from(([10, 1, service, bit], 8080)),
        state: EndpointState {
            in_cluster_set: true,
            in_local_set: external && bit == 0,
            ..Default::default()
        },
    });
    let port = PortPlan {
        socket_lb: true,
        backend_nodes: Box::default(),
        name: "".into(),
        protocol: Protocol::Tcp,
        family: Family::V4,
        algorithm,
        affinity: None,
        frontends: frontends.into(),
        endpoints: endpoints.collect(),
    };
    ServicePlan { ports: [port].into(), health_check: None, refusals: [].into() }
}

fn simple(service: u8, members: u8) -> (u8, ServicePlan) {
    (service, plan(service, members, false, Algorithm::Random))
}

/// A Service whose endpoints have these ports.
fn large(ports: impl IntoIterator<Item = u16>, algorithm: Algorithm) -> (u8, ServicePlan) {
    let mut plan = plan(1, 1, false, algorithm);
    let state = plan.ports[0].endpoints[0].state;
    let endpoint = |port| EndpointPlan {
        address: SocketAddr::from(([10, 1, 1, 1], port)),
        state,
        weight: Default::default(),
    };
    plan.ports[0].endpoints = ports.into_iter().map(endpoint).collect();
    (1, plan)
}

fn start(maps: Maps, cluster: impl IntoIterator<Item = (u8, ServicePlan)>) -> Services<Maps> {
    let mut services = Services::adopt(maps).unwrap();
    cluster.into_iter().for_each(|(service, plan)| _ = services.apply(&name(service), Some(plan)));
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
    Reconcile {
        prune: bool,
    },
    /// The new agent never hears of the Service, which is deleted or in a broken file.
    Restart(u8),
}

fn step() -> impl Strategy<Value = Step> {
    let algorithm = prop_oneof![9 => Just(Algorithm::Random), 1 => Just(Algorithm::Maglev)];
    prop_oneof![
        8 => (0..3u8, 0..8u8, any::<bool>(), algorithm).prop_map(|(a, b, c, d)| Step::Set(a, b, c, d)),
        2 => (0..3u8).prop_map(Step::Delete),
        4 => any::<bool>().prop_map(|prune| Step::Reconcile { prune }),
        2 => (0..6u8).prop_map(Step::Restart),
    ]
}

/// Whether a Service's ClusterIP leads to the plan's endpoints.
fn serves(maps: &Maps, service: u8, plan: &ServicePlan) -> bool {
    let address = Peer::from(SocketAddr::from(([10, 96, 0, service], 80)));
    let key = FrontendKey::new(address.addr, address.port, Protocol::Tcp);
    maps.get::<Frontend>(Kind::Frontends, key).is_some_and(|frontend| {
        let planned = plan.ports[0].endpoints.iter().map(|endpoint| Peer::from(endpoint.address));
        BTreeSet::from_iter(maps.backends(frontend.cluster)) == planned.collect()
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_history_ends_in_the_maps_of_a_fresh_start(
        steps in prop::collection::vec(step(), 1..30),
        failures in prop::collection::vec_deque(prop::bool::weighted(0.1), 0..200),
    ) {
        let mut cluster = BTreeMap::new();
        // The Services that a restart has hidden, and that nothing has replaced or pruned since.
        let mut hidden = BTreeMap::new();
        let mut services = start(Maps { failures, ..Maps::default() }, []);
        for step in steps {
            match step {
                Step::Set(service, members, external, algorithm) => {
                    cluster.insert(service, plan(service, members, external, algorithm));
                    hidden.remove(&service);
                    services.apply(&name(service), cluster.get(&service).cloned());
                }
                Step::Delete(service) => {
                    cluster.remove(&service);
                    services.apply(&name(service), None);
                }
                Step::Reconcile { prune } => {
                    hidden.retain(|_, _| !prune);
                    let _ = services.reconcile(prune);
                }
                Step::Restart(unknown) => {
                    let is_whole = services.outcome(&name(unknown)) == Outcome::Applied;
                    hidden.extend(cluster.remove_entry(&unknown).filter(|_| is_whole));
                    services = start(services.store.maps, cluster.clone());
                }
            }
            let is_applied = |(it, _): &(&u8, _)| services.outcome(&name(**it)) == Outcome::Applied;
            for (&service, plan) in cluster.iter().filter(is_applied).chain(&hidden) {
                prop_assert!(serves(services.maps(), service, plan), "Service {service}");
            }
        }
        services.store.maps.failures.clear();
        services.reconcile(false).unwrap();
        prop_assert!(services.maps().contains(settled(Maps::default(), cluster.clone()).maps()));
        // Without pruning, too, a planned Service has no rows but those of its plan.
        for (&service, plan) in &cluster {
            let is_its = |peer: &SocketAddr| matches!(peer, SocketAddr::V4(it) if it.ip().octets()[2] == service);
            let planned = plan.ports[0].endpoints.iter().map(|endpoint| endpoint.address);
            prop_assert!(services.maps().endpoints().into_iter().filter(is_its).eq(planned));
            let backends = |maps: &Maps| {
                let values = maps.rows[Kind::Backends as usize].values();
                values.map(|it| pod_read_unaligned::<Peer>(it).into()).filter(is_its).count()
            };
            let alone = settled(Maps::default(), [(service, plan.clone())]);
            prop_assert_eq!(backends(services.maps()), backends(alone.maps()));
        }
        services.reconcile(true).unwrap();
        prop_assert!(services.store.is_as_desired().unwrap());
        prop_assert!(services.maps().rows == settled(Maps::default(), cluster).maps().rows);
    }
}

#[test]
fn a_restart_rewrites_nothing_and_prunes_only_when_told() {
    let mut maps = settled(Maps::default(), [simple(1, 7), simple(2, 1)]).store.maps;
    maps.writes = 0;
    let mut services = start(maps, [simple(1, 7)]);
    services.reconcile(false).unwrap();
    assert_eq!((services.maps().writes, services.maps().frontends().count()), (0, 2));
    services.reconcile(true).unwrap();
    assert_eq!(services.maps().frontends().count(), 1);
}

#[test]
fn entries_changed_by_someone_else_are_repaired() {
    let mut services = settled(Maps::default(), [simple(1, 7)]);
    let right = services.maps().rows.clone();
    let rows = &mut services.store.maps.rows;
    rows[Kind::Backends as usize].values_mut().for_each(|backend| backend.fill(9));
    rows[Kind::Frontends as usize].clear();
    rows[Kind::Services as usize].insert(vec![1; 8], vec![1; 192]);
    services.reconcile(true).unwrap();
    assert!(services.maps().rows == right);
}

#[test]
fn maps_larger_than_one_allowance_are_compared_every_other_time() {
    // Each endpoint makes two entries.
    let service = large(1..=READS_PER_RECONCILIATION as u16 / 2, Algorithm::Random);
    let mut services = settled(Maps::default(), [service]);
    services.store.maps.rows[Kind::Frontends as usize].clear();
    for frontends in [0, 1] {
        services.reconcile(true).unwrap();
        assert_eq!(services.maps().frontends().count(), frontends);
    }
}

#[test]
fn a_service_that_does_not_fit_waits_for_room_and_spares_the_others() {
    for (limit, outcome) in
        [((Kind::Endpoints, 4), Outcome::Deferred), ((Kind::Frontends, 2), Outcome::Incomplete)]
    {
        let mut services = settled(Maps { limit: Some(limit), ..Maps::default() }, []);
        let outcomes = [simple(1, 0b11), simple(2, 0b1), simple(3, 0b111)]
            .map(|(service, plan)| services.apply(&name(service), Some(plan)));
        assert_eq!(outcomes, [Outcome::Applied, Outcome::Applied, outcome]);
        let counts = |services: &Services<Maps>| -> Vec<_> {
            services.maps().frontends().map(|frontend| frontend.cluster.count).collect()
        };
        services.reconcile(true).unwrap();
        assert_eq!(counts(&services), [2, 1], "{limit:?}");
        assert_eq!((services.outcome(&name(3)), services.waiting()), (outcome, 1));
        services.apply(&name(1), None);
        services.reconcile(true).unwrap();
        assert_eq!(counts(&services), [1, 3], "{limit:?}");
        assert_eq!((services.outcome(&name(3)), services.waiting()), (Outcome::Applied, 0));
    }
}

#[test]
fn a_contested_address_passes_to_the_next_claimant() {
    let cluster =
        [2, 1].map(|service| (service, plan(service, service | 1, true, Algorithm::Random)));
    let mut services = settled(Maps::default(), cluster);
    let owner =
        |services: &Services<Maps>| services.maps().frontends().last().unwrap().cluster.count;
    assert_eq!(owner(&services), 1);
    services.apply(&name(1), None);
    assert_eq!(owner(&services), 2);
}

#[test]
fn while_a_service_is_unknown_the_others_lose_their_old_rows() {
    let unknown = large(1..=300, Algorithm::Maglev);
    let maps = settled(Maps::default(), [unknown.clone(), simple(2, 0b111)]).store.maps;
    let is_as_fresh = |services: &Services<Maps>, cluster: [_; 2]| {
        services.maps().rows == settled(Maps::default(), cluster).maps().rows
    };
    // One endpoint goes while the agent is down, and one afterwards.
    let mut services = start(maps, [simple(2, 0b11)]);
    services.reconcile(false).unwrap();
    assert!(is_as_fresh(&services, [unknown.clone(), simple(2, 0b11)]));
    services.apply(&name(2), Some(simple(2, 0b1).1));
    assert!(is_as_fresh(&services, [unknown, simple(2, 0b1)]) && !services.has_stale_rows());

    services.apply(&name(1), Some(simple(1, 0b1).1));
    assert!(services.has_stale_rows());
    services.reconcile(false).unwrap();
    assert!(is_as_fresh(&services, [simple(1, 0b1), simple(2, 0b1)]));
}

#[test]
fn an_endpoint_goes_at_once_even_if_its_frontend_fails_to_switch() {
    let mut services = settled(Maps::default(), [simple(1, 0b11)]);
    services.store.maps.failures = [false, true].into();
    assert_eq!(services.apply(&name(1), Some(simple(1, 0b1).1)), Outcome::Incomplete);
    assert_eq!(services.maps().endpoints(), [SocketAddr::from(([10, 1, 1, 0], 8080))]);
    services.reconcile(true).unwrap();
    assert_eq!(services.outcome(&name(1)), Outcome::Applied);
}

#[test]
fn one_change_among_5000_endpoints_rewrites_one_shard() {
    let mut services = settled(Maps::default(), [large(1..=5000, Algorithm::Random)]);
    services.store.maps.writes = 0;
    let (service, plan) = large(2..=5000, Algorithm::Random);
    services.apply(&name(service), Some(plan.clone()));
    assert!(serves(services.maps(), service, &plan));
    // A shard of about 78 is written and one deleted. The whole set would take 10,000 writes.
    assert!(services.maps().writes < 250, "{} writes", services.maps().writes);
}

#[test]
fn a_set_stays_whole_as_it_is_sharded_and_merged() {
    let (edge, mut services) = (MAX_FLAT_SET as u16, settled(Maps::default(), []));
    for count in [edge, edge + 1, edge + 2, edge] {
        let (service, plan) = large(1..=count, Algorithm::Random);
        services.apply(&name(service), Some(plan.clone()));
        assert!(serves(services.maps(), service, &plan));
        assert_eq!(services.count(Kind::Shards), u32::from(count > edge));
        assert!(services.store.is_as_desired().unwrap());
    }
}

/// The backend for each of the first 16,381 hashes.
fn maglev_choices(count: u16) -> Vec<Peer> {
    let services = settled(Maps::default(), [large(1..=count, Algorithm::Maglev)]);
    let (maps, chunk_size) = (services.maps(), MAGLEV_CHUNK as u32);
    let set = maps.frontends().next().unwrap().cluster;
    let slot = |hash| match set.maglev_size {
        0 => best_ranked(&maps.chunk(set, 0), hash) as usize,
        _ => maps.chunk(set, hash / chunk_size).slots[(hash % chunk_size) as usize].into(),
    };
    let backends = maps.backends(set);
    (0..proxy_common::service::maglev::TABLE_SIZE).map(|hash| backends[slot(hash)]).collect()
}

#[test]
fn few_maglev_flows_move_when_a_set_changes_its_form() {
    for count in [proxy_common::service::maglev::MAX_RANKED_SET, MAX_FLAT_SET].map(|it| it as u16) {
        let (before, after) = (maglev_choices(count), maglev_choices(count + 1));
        let is_moved = |(old, new): &(&Peer, &Peer)| old != new && new.port.number <= count;
        let moved = before.iter().zip(&after).filter(is_moved).count();
        assert!(moved * 100 < before.len() * 3, "from {count} backends: {moved}");
    }
}

#[test]
fn a_small_maglev_set_takes_one_row() {
    let services = settled(Maps::default(), [large(1..=5, Algorithm::Maglev)]);
    assert_eq!(services.count(Kind::Maglev), 1);
}
