//! Every fault, under a load that must lose nothing.

use std::{env, time::Duration};

use tests::{
    Proxy, agent_binary,
    faults::{
        Fault::{self, *},
        Outage, Scene, silent_cut,
        soak::Soak,
        tables_grow, upgrade_and_roll_back,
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
    let scene = Scene::with_manifests(Proxy::agent(), SEED);
    scene.under_load(|load| inject(&scene, load, faults));
}

#[test]
fn kills_lose_nothing() {
    survive(&[KillDuringStart, KillDuringSync, KillDuringSync]);
}

#[test]
fn upgrades_lose_nothing() {
    survive(&[ChangedPrograms, ChangedMapSizes, UnknownLayout]);
}

#[test]
#[ignore = "needs an earlier build: cargo xtask test --upgrade-from REV"]
fn an_earlier_revision_upgrades_and_rolls_back() {
    let earlier = env::var_os("LAB_EARLIER_AGENT").expect("LAB_EARLIER_AGENT names no agent");
    let scene = Scene::with_manifests(Proxy::agent().binary(earlier), SEED);
    scene.under_load(|load| upgrade_and_roll_back(&scene, load, |old| old.binary(agent_binary())));
}

#[test]
fn backends_scale_and_service_maps_fill_and_grow() {
    let scene = Scene::with_manifests(Proxy::agent(), SEED);
    scene.under_load(|load| {
        inject(&scene, load, &[Scaling, FullServiceMap]);
        tables_grow(&scene);
    });
}

#[test]
fn established_flows_outlast_a_full_table_and_exhausted_ports() {
    survive(&[FullFlowTable, ExhaustedPorts]);
}

#[test]
fn api_outages_lose_nothing() {
    use Outage::*;
    let scene = Scene::with_api_server(SEED);
    scene.under_load(|load| {
        inject(&scene, load, &[Down, Slow, Gone, Throttled, Unauthorized].map(Api))
    });
}

/// The other faults fill the minute that the agent needs to notice the cut.
#[test]
fn the_node_is_kept_in_order_through_a_silent_cut() {
    let scene = Scene::with_api_server(SEED);
    let faults = [DeviceChurn, LostNetlinkEvents, Tampering, SecondAgent];
    scene.under_load(|load| silent_cut(&scene, load, || inject(&scene, load, &faults)));
}

#[test]
fn a_short_soak_loses_nothing() {
    Soak { length: Duration::from_secs(20), seed: SEED, rate: 300 }.run().assert_nothing_lost();
}
