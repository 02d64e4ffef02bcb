//! The agent dies in the middle of its work.

use std::{fmt, thread, time::Duration};

use super::{
    Scene,
    agent::{assert_programs_swapped, resize_flow_table},
    crowd::Crowd,
    inspect::capacity,
};
use crate::{Family, Protocol, Service, load::Running, wait_until};

/// The named points of the agent's code that can be reached again and again.
/// [`super::tables_grow`] has the one that cannot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum KillPoint {
    AttachEgressDone,
    SyncSetsWritten,
    SyncFrontendSwitched,
    SyncBeforePrune,
    ResizePrepared,
    ResizeSwitched,
    ResizeMoved,
}

impl KillPoint {
    fn name(self) -> &'static str {
        match self {
            Self::AttachEgressDone => "attach-egress-done",
            Self::SyncSetsWritten => "sync-sets-written",
            Self::SyncFrontendSwitched => "sync-frontend-switched",
            Self::SyncBeforePrune => "sync-before-prune",
            Self::ResizePrepared => "resize-prepared",
            Self::ResizeSwitched => "resize-switched",
            Self::ResizeMoved => "resize-moved",
        }
    }
}

impl fmt::Display for KillPoint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}

/// The load runs on whatever the dead agent has left, before the next one starts.
pub fn kill_at(scene: &Scene, load: &Running, point: KillPoint) {
    use KillPoint::*;
    let kill = match point {
        AttachEgressDone => while_attaching,
        SyncSetsWritten | SyncFrontendSwitched | SyncBeforePrune => while_syncing,
        ResizePrepared | ResizeSwitched | ResizeMoved => while_resizing,
    };
    kill(scene, load, point.name());
}

/// Leaves other code on the egress hooks than on the ingress hooks, and a new pod with only one.
fn while_attaching(scene: &Scene, load: &Running, point: &str) {
    let links = scene.pinned_links();
    scene.kill();
    scene.change_cluster();
    let pod = scene.node().pod("newcomer");
    assert_programs_swapped(scene.node(), || {
        scene.run_until_killed_at(&scene.proxy.clone().flag("--fast-path"), point, || {});
        load.wait_for_traffic();
        scene.restart(&scene.proxy);
    });
    for family in Family::BOTH {
        pod.wait_for_answer(Protocol::Udp, scene.twin().cluster_ip(family));
    }
    drop(pod);
    wait_until("the links of the deleted device to go", || scene.pinned_links() == links);
}

/// The next agent finds half of a change that has been taken back since.
fn while_syncing(scene: &Scene, load: &Running, point: &str) {
    scene.run_until_killed_at(&scene.proxy, point, || {
        scene.node().wait_until_ready();
        scene.lab.apply(&other_backends(scene));
    });
    assert!(scene.compare_maps(scene.recorded_maps()[0]).is_err(), "the sync had not begun");
    load.wait_for_traffic();
    scene.change_cluster();
    scene.lab.apply(&scene.elastic);
    scene.restart(&scene.proxy);
}

/// One move is finished by the next agent. The other is overtaken by one to a third size.
fn while_resizing(scene: &Scene, load: &Running, point: &str) {
    let usual = capacity(scene.node(), "flows") / 2;
    let smaller = scene.pick(200_000..400_000).into();
    for (interrupted, next) in [(smaller, smaller), (usual + 1000, usual)] {
        let proxy = scene.proxy.clone().flag(format!("--max-flows={interrupted}"));
        scene.run_until_killed_at(&proxy, point, || {});
        load.wait_for_traffic();
        resize_flow_table(scene, &scene.proxy, next);
    }
}

/// For the soak, which so also hits the moments that have no name.
pub fn at_random_in_start(scene: &Scene) {
    scene.kill();
    scene.change_cluster();
    // Most of a start is the verifier's. Links and maps are written at the end.
    for percent in [0..80, 80..110] {
        scene.node().spawn(&scene.proxy);
        thread::sleep(scene.start_up.get() * scene.pick(percent) / 100);
        scene.kill();
    }
    scene.restart(&scene.proxy);
}

pub fn at_random_in_sync(scene: &Scene) {
    scene.change_cluster();
    scene.lab.apply(&other_backends(scene));
    thread::sleep(Duration::from_micros(100 << scene.pick(0..10)) * scene.pick(10..20) / 5);
    scene.kill();
    scene.lab.apply(&scene.elastic);
    scene.restart(&scene.proxy);
}

/// Replaces the one backend of a Service under load, with enough for a sync that takes a while.
fn other_backends(scene: &Scene) -> Service {
    scene.crowd.behind(scene.elastic.clone(), 1..Crowd::SIZE)
}
