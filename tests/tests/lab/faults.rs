//! Every fault, under a load that must lose nothing.

use std::time::Duration;

use serde_json::Value;
use tests::{
    Proxy,
    faults::{
        Fault::{self, *},
        KillPoint::*,
        Outage, Scene,
        inspect::{PIN_DIR, filters, pinned},
        silent_cut,
        soak::Soak,
        tables_grow,
    },
    load::Running,
};

const SEED: u64 = 1;

fn inject(scene: &Scene, load: &Running, faults: &[Fault]) {
    for fault in faults {
        println!("at {:.2?}: {fault}", load.elapsed());
        fault.inject(scene, load);
    }
}

fn survive(faults: &[Fault]) {
    survive_with(Proxy::agent(), faults);
}

fn survive_with(proxy: Proxy, faults: &[Fault]) {
    let scene = Scene::with_manifests(proxy, SEED);
    scene.under_load(|load| inject(&scene, load, faults));
}

#[test]
fn kills_lose_nothing() {
    survive(
        &[AttachEgressDone, SyncSetsWritten, SyncFrontendSwitched, SyncBeforePrune].map(KillAt),
    );
}

#[test]
fn kills_during_a_resize_lose_nothing() {
    survive_with(Proxy::own_table(), &[ResizePrepared, ResizeSwitched, ResizeMoved].map(KillAt));
}

/// The faults that depend on how programs are attached. This belongs to the quick set, so
/// Linux 6.1 runs it on `clsact`.
#[test]
fn attachments_survive_on_every_kernel() {
    let scene = Scene::with_manifests(Proxy::agent(), SEED);
    let has_links = crate::attachments::has_tcx(scene.node());
    assert_eq!(filters(scene.node()).is_empty(), has_links, "devices need links or filters");
    println!("the packet programs are attached by {}", if has_links { "TCX" } else { "clsact" });
    let faults = [KillAt(AttachEgressDone), Tampering];
    scene.light_load().during(|load| inject(&scene, load, &faults)).assert_nothing_lost();
}

#[test]
fn upgrades_lose_nothing() {
    for proxy in [Proxy::agent(), Proxy::own_table()] {
        survive_with(proxy, &[ChangedPrograms, ChangedMapSizes, UnknownLayout]);
    }
}

#[test]
fn backends_scale_and_service_maps_fill_and_grow() {
    let scene = Scene::with_manifests(Proxy::agent(), SEED);
    scene.under_load(|load| {
        inject(&scene, load, &[Scaling, FullServiceMap]);
        tables_grow(&scene, load);
    });
}

#[test]
fn established_flows_outlast_a_full_table_and_exhausted_ports() {
    survive(&[FullFlowTable, ExhaustedPorts]);
}

#[test]
fn api_outages_lose_nothing() {
    use Outage::*;
    let scene = Scene::with_api_server(Proxy::agent(), SEED);
    scene.under_load(|load| {
        inject(&scene, load, &[Down, Slow, Gone, Throttled, Unauthorized].map(Api))
    });
}

/// The other faults fill the minute that the agent needs to notice the cut.
#[test]
fn the_node_is_kept_in_order_through_a_silent_cut() {
    let scene = Scene::with_api_server(Proxy::agent(), SEED);
    let faults = [DeviceChurn, LostNetlinkEvents, Tampering, SecondAgent];
    scene.under_load(|load| silent_cut(&scene, load, || inject(&scene, load, &faults)));
}

#[test]
fn a_short_soak_loses_nothing() {
    for (seed, proxy) in (SEED..).zip([Proxy::agent(), Proxy::own_table()]) {
        Soak { proxy, length: Duration::from_secs(20), seed, rate: 300 }
            .run()
            .assert_nothing_lost();
    }
}

/// An earlier version of a map is one that is pinned under an earlier number.
#[test]
fn a_new_version_of_a_derived_or_disposable_map_loses_nothing() {
    let scene = Scene::with_manifests(Proxy::agent(), SEED);
    let node = scene.node();
    let ids = || pinned::<Value>(node, "map show", "maps/frontends maps/backends maps/counters");
    let ids = || Vec::from_iter(ids().iter().map(|map| map["id"].clone()));
    scene.under_load(|load| {
        let before = ids();
        node.kill();
        node.sh(&format!(
            "cd {PIN_DIR}/internal; mv counters-v2 counters-v0
             for map in frontends_slots backends_slots; do mv $map $map-v0; done"
        ));
        // The earlier programs serve alone, with every map that has kept its version.
        scene.run_until_killed_at(scene.proxy(), "sync-sets-written", || {});
        load.wait_for_traffic();
        scene.restart(scene.proxy());
        load.wait_for_traffic();
        assert!(ids().iter().all(|id| !before.contains(id)), "{before:?} are still in use");
        assert_eq!(node.sh(&format!("find {PIN_DIR} -name '*-v0'")), "");
        scene.wait_until_maps_equal_cluster();
    });
}
