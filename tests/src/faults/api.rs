//! The API server fails.

use super::{Outage, Scene, inspect::metric};
use crate::{eventually, load::Running};

/// The cluster changes during the outage: once under a running agent, and once under one that starts.
pub fn outage(scene: &Scene, load: &Running, outage: Outage) {
    let complaint = match outage {
        Outage::Silent => return silent_cut(scene, load, || {}),
        Outage::Slow | Outage::Gone => None,
        Outage::Down => Some("the connection to the API server failed"),
        Outage::Throttled => Some("the API server answered 429"),
        Outage::Unauthorized => Some("the API server answered 401"),
    };
    let (node, relay) = (scene.node(), scene.relay());
    for restarts in [false, true] {
        relay.set(Some(outage));
        if restarts {
            scene.kill();
        }
        scene.change_cluster();
        if restarts {
            node.spawn(&scene.proxy);
        }
        match complaint {
            Some(complaint) => {
                let status = wait_for_complaint(scene, complaint);
                assert_eq!(status, if restarts { 503 } else { 200 }, "the status of /readyz");
                assert_last_state_is_served(scene, load);
                assert!(metric(node, r#"kube_ebpf_proxy_problems{work="watch"}"#) > 0);
            }
            // Such a server still gets the change across.
            None => scene.wait_until_maps_equal_cluster(),
        }
        recover(scene);
    }
}

/// The agent needs about a minute to notice. `meanwhile` must not restart it or change the cluster.
pub fn silent_cut(scene: &Scene, load: &Running, meanwhile: impl FnOnce()) {
    scene.relay().set(Some(Outage::Silent));
    meanwhile();
    scene.change_cluster();
    wait_for_complaint(scene, "the API server has stopped answering");
    scene.kill();
    scene.node().spawn(&scene.proxy);
    wait_for_complaint(scene, r#""waitingFor":["the list of Services"#);
    assert_last_state_is_served(scene, load);
    recover(scene);
}

/// Returns the status of `/readyz`.
fn wait_for_complaint(scene: &Scene, complaint: &str) -> u16 {
    eventually(&format!("the health report to say {complaint:?}"), || {
        let response = scene.node().health("/readyz")?;
        anyhow::ensure!(response.body.contains(complaint), "it says {}", response.body);
        Ok(response.status)
    })
}

fn assert_last_state_is_served(scene: &Scene, load: &Running) {
    load.wait_for_traffic();
    assert_eq!(scene.compare_maps(scene.recorded_maps()[1]), Ok(()), "during the outage");
}

fn recover(scene: &Scene) {
    scene.relay().set(None);
    scene.wait_until_maps_equal_cluster();
    wait_until_healthy(scene);
}

pub fn wait_until_healthy(scene: &Scene) {
    eventually("the health report to name no problem", || {
        let response = scene.node().health("/readyz")?;
        let healthy = response.status == 200 && !response.body.contains("problems");
        anyhow::ensure!(healthy, "it says {}", response.body);
        Ok(())
    });
}
