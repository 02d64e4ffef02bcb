use std::collections::BTreeMap;

use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};
use serde_json::Value;

use super::*;
use crate::model::fixtures::{kind_of, name, node, object, service, slice};

fn updated(json: &Value) -> Event {
    let (name, object) = object(json);
    Event::Updated(name, object)
}

fn id(json: &Value) -> ObjectId {
    ObjectId { kind: kind_of(json), name: object(json).0 }
}

fn listed<'a>(objects: impl IntoIterator<Item = &'a Value>) -> Cluster {
    let mut cluster = Cluster::default();
    let events = objects.into_iter().map(updated).chain(Kind::ALL.map(Event::ListFinished));
    events.for_each(|event| cluster.apply(event));
    cluster
}

fn marked(cluster: &mut Cluster, events: impl IntoIterator<Item = Event>) -> String {
    events.into_iter().for_each(|event| cluster.apply(event));
    let mut names: Vec<_> = cluster.take_changes().services.into_iter().map(|it| it.name).collect();
    names.sort();
    names.concat()
}

fn zone(zone: &str) -> Value {
    node(&format!("metadata: {{labels: {{topology.kubernetes.io/zone: {zone}}}}}"))
}

#[test]
fn only_what_matters_marks_a_service() {
    let endpoints = |a, b| format!("endpoints: [{{addresses: [{a}]}}, {{addresses: [{b}]}}]");
    let both = endpoints("10.0.0.1", "10.0.0.2");
    for (update, expected) in [
        (service("a", "metadata: {labels: {x: z}}, spec: {selector: {x: z}}"), ""),
        (service("a", "spec: {sessionAffinity: ClientIP}"), "a"),
        (slice("s", "a", &endpoints("10.0.0.2", "10.0.0.1")), ""),
        (slice("s", "a", &endpoints("10.0.0.1", "10.0.0.3")), "a"),
        (slice("s", "b", &both), "ab"),
        (node("spec: {podCIDR: 10.0.0.0/24}"), ""),
        (zone("z"), "ab"),
    ] {
        let mut cluster = listed(&[service("a", ""), service("b", ""), slice("s", "a", &both)]);
        assert_eq!(marked(&mut cluster, []), "ab");
        assert_eq!(marked(&mut cluster, [updated(&update)]), expected, "{update}");
    }
}

#[test]
fn the_zone_outlasts_a_deleted_node_but_not_a_removed_label() {
    let hinted = "endpoints: [{addresses: [10.0.0.1], hints: {forZones: [{name: x}]}},
                              {addresses: [10.0.0.2], hints: {forZones: [{name: z}]}}]";
    let mut cluster = listed(&[service("a", ""), slice("s", "a", hinted), zone("x")]);
    cluster.take_changes();
    for (event, changed, chosen) in [
        (Event::Deleted(id(&node(""))), "", [true, false]),
        (updated(&node("")), "", [true, false]),
        (updated(&node("spec: {podCIDR: 10.0.0.0/24}")), "", [true, false]),
        (updated(&zone("z")), "a", [false, true]),
        (updated(&node("")), "a", [true, true]),
    ] {
        assert_eq!(marked(&mut cluster, [event.clone()]), changed, "{event:?}");
        let plan = cluster.plan(&name("a"), &Policy::example()).unwrap();
        let in_set = plan.ports[0].endpoints.iter().map(|it| it.state.in_cluster_set);
        assert_eq!(Vec::from_iter(in_set), chosen, "{event:?}");
    }
}

#[test]
fn changes_are_counted_and_timed() {
    let version = |port, year| {
        let time =
            format!("endpoints.kubernetes.io/last-change-trigger-time: {year}-01-01T00:00:00Z");
        let patch =
            format!("metadata: {{annotations: {{{time}}}}}, ports: [{{name: a, port: {port}}}]");
        slice("s", "a", &patch)
    };
    // Before the start; new; the same time again; no change but the time.
    let versions = [version(1, 1970), version(2, 3000), version(3, 3000), version(3, 3001)];
    let changes = listed(versions.iter().chain([&service("a", "")])).take_changes();
    assert_eq!((changes.service_changes, changes.endpoint_changes), (1, 3));
    let time: jiff::Timestamp = "3000-01-01T00:00:00Z".parse().unwrap();
    assert_eq!(changes.trigger_times, [SystemTime::from(time)]);
}

#[test]
fn a_list_prunes_only_once_it_is_complete_and_spares_the_unreadable() {
    let [a, b, c] = ["a", "b", "c"].map(|name| service(name, ""));
    let mut cluster = listed([&a, &b, &c]);
    cluster.take_changes();
    let start = || Event::ListStarted(Kind::Service);
    let lists = [start(), updated(&c), start(), updated(&a), Event::Unreadable(id(&b))];
    assert_eq!(marked(&mut cluster, lists), "");
    assert_eq!(marked(&mut cluster, [Event::ListFinished(Kind::Service)]), "c");
    assert_eq!(cluster.plan(&name("c"), &Policy::example()), None);
}

#[test]
fn a_partial_list_withholds_services_whose_slices_may_be_missing() {
    let mut cluster = Cluster::default();
    let known = [service("a", ""), service("b", ""), slice("s", "b", "")];
    assert_eq!(marked(&mut cluster, known.iter().map(updated).chain([Event::PartlyListed])), "b");
    assert!(cluster.can_apply() && !cluster.is_listed());
    assert_eq!(marked(&mut cluster, Kind::ALL.map(Event::ListFinished)), "a");
    assert!(cluster.is_listed());
}

#[derive(Clone, Debug)]
enum Step {
    /// A change in the cluster, which the watch delivers or misses.
    Change {
        object: Value,
        deleted: bool,
        seen: bool,
    },
    /// A list, which may break off after some objects.
    List(Kind, Option<usize>),
    Sync,
}

fn step() -> impl Strategy<Value = Step> {
    let object = (0..3, 0..3, 0..3, 0..4).prop_map(|(kind, a, b, c)| match kind {
        0 => zone(&format!("z{a}")),
        1 => service(&format!("web{a}"), &format!("spec: {{clusterIP: 10.96.0.{b}}}")),
        _ => {
            let hints = format!("hints: {{forZones: [{{name: z{c}}}]}}");
            let endpoints = format!("endpoints: [{{addresses: [10.0.{b}.{}], {hints}}}]", c / 2);
            slice(&format!("s{c}"), &format!("web{a}"), &endpoints)
        }
    });
    let change = (object, prop::bool::weighted(0.25), prop::bool::weighted(0.8));
    let list = (prop::sample::select(Kind::ALL.to_vec()), prop::option::of(0..3usize));
    prop_oneof![
        6 => change.prop_map(|(object, deleted, seen)| Step::Change { object, deleted, seen }),
        2 => list.prop_map(|(kind, cut)| Step::List(kind, cut)),
        2 => Just(Step::Sync),
    ]
}

/// Keeps `plans` up to date from the marks alone, as the agent does.
fn sync(cluster: &mut Cluster, plans: &mut BTreeMap<ObjectName, ServicePlan>) {
    for name in cluster.take_changes().services {
        match cluster.plan(&name, &Policy::example()) {
            Some(plan) => plans.insert(name, plan),
            None => plans.remove(&name),
        };
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_history_ends_in_the_plans_of_a_fresh_start(steps in prop::collection::vec(step(), 0..50)) {
        let (mut cluster, mut plans) = (Cluster::default(), BTreeMap::new());
        let (mut truth, mut last_node) = (BTreeMap::new(), None);
        let last_lists = Kind::ALL.map(|kind| Step::List(kind, None));
        for step in steps.into_iter().chain(last_lists).chain([Step::Sync]) {
            match step {
                Step::Change { object, deleted, seen } => {
                    let id = id(&object);
                    if seen {
                        cluster.apply(if deleted { Event::Deleted(id.clone()) } else { updated(&object) });
                    }
                    if deleted { truth.remove(&id) } else { truth.insert(id, object) };
                }
                Step::List(kind, cut) => {
                    cluster.apply(Event::ListStarted(kind));
                    let objects = truth.values().filter(|json| kind_of(json) == kind);
                    objects.take(cut.unwrap_or(usize::MAX)).for_each(|json| cluster.apply(updated(json)));
                    if cut.is_none() {
                        cluster.apply(Event::ListFinished(kind));
                    }
                }
                Step::Sync => sync(&mut cluster, &mut plans),
            }
            last_node = cluster.node().cloned().or(last_node);
        }

        let (mut fresh, mut expected) = (listed(truth.values().rev()), BTreeMap::new());
        // The zone of a deleted Node is the one thing that a fresh start cannot know.
        if let (None, Some(node)) = (fresh.node(), last_node) {
            fresh.apply(updated(&zone(&node.zone.unwrap())));
        }
        sync(&mut fresh, &mut expected);
        prop_assert_eq!(plans, expected);
        prop_assert_eq!(cluster.slices_by_service.len(), fresh.slices_by_service.len());
    }
}
