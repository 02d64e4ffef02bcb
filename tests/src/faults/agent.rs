//! The agent is replaced, or must not start.

use super::{
    Scene,
    inspect::{PIN_DIR, capacity, filters, links},
};
use crate::{Daemon, Node, Proxy, load::Running, wait_until};

/// The flag changes the code that the kernel runs.
pub fn change_programs(scene: &Scene, load: &Running) {
    upgrade_and_roll_back(scene, load, |proxy| proxy.flag("--fast-path"));
}

/// Replaces the scene's agent with what `upgrade` makes of it, and then goes back.
fn upgrade_and_roll_back(scene: &Scene, load: &Running, upgrade: impl FnOnce(Proxy) -> Proxy) {
    for proxy in [&upgrade(scene.proxy.clone()), &scene.proxy] {
        assert_programs_swapped(scene.node(), || {
            scene.kill();
            scene.change_cluster();
            scene.restart(proxy);
        });
        scene.wait_until_change_is_served();
        load.wait_for_traffic();
    }
    scene.wait_until_maps_equal_cluster();
}

/// Every link and `clsact` filter must outlast `restart`, with a new program in place of its old.
pub fn assert_programs_swapped(node: &Node, restart: impl FnOnce()) {
    let (old_links, old_filters) = (links(node), filters(node));
    restart();
    let (new_links, new_filters) = (links(node), filters(node));
    for old in old_links {
        let new = new_links.iter().find(|new| new.id == old.id);
        let swapped = new.is_some_and(|new| new.prog_id != old.prog_id);
        assert!(swapped, "{old:?} should have got a new program in place: {new_links:?}");
    }
    for (hook, old) in old_filters {
        let swapped = new_filters.get(&hook).is_some_and(|new| new.len() == 1 && *new != old);
        assert!(swapped, "{hook:?} should have one program in place of {old:?}: {new_filters:?}");
    }
}

pub fn change_map_sizes(scene: &Scene, load: &Running) {
    let usual = capacity(scene.node(), "flows") / 2;
    let smaller = scene.pick(200_000..400_000).into();
    let limited = scene.proxy.clone().flag("--max-frontends=50000").flag("--max-endpoints=50000");
    for (proxy, flows) in [(&limited, smaller), (&scene.proxy, usual)] {
        resize_flow_table(scene, proxy, flows);
        load.wait_for_traffic();
    }
}

pub fn resize_flow_table(scene: &Scene, proxy: &Proxy, flows: u64) {
    scene.restart(&proxy.clone().flag(format!("--max-flows={flows}")));
    wait_until("the flow table's new size", || capacity(scene.node(), "flows") == 2 * flows);
}

pub fn unknown_layout(scene: &Scene, load: &Running) {
    let node = scene.node();
    let set_layout =
        |version: &str| node.sh(&format!("cd {PIN_DIR}; rm layout; ln -s {version} layout"));
    scene.kill();
    let (known, attached) = (node.sh(&format!("readlink {PIN_DIR}/layout")), links(node));
    set_layout("9999");
    scene.change_cluster();
    let error = refusal(node, &scene.proxy);
    assert!(error.contains(r#"have layout "9999""#) && error.contains("--cleanup"), "{error}");
    load.wait_for_traffic();
    assert_eq!(links(node), attached);
    assert_eq!(scene.compare_maps(scene.recorded_maps()[1]), Ok(()));
    set_layout(known.trim());
    scene.restart(&scene.proxy);
}

pub fn second_agent(scene: &Scene) {
    let attached = links(scene.node());
    for proxy in [scene.proxy.clone(), scene.proxy.clone().flag("--cleanup")] {
        let error = refusal(scene.node(), &proxy);
        assert!(error.contains(&format!("another proxy-agent is using {PIN_DIR}")), "{error}");
    }
    assert_eq!(links(scene.node()), attached);
}

/// Runs an agent that must fail without a panic, and returns its last line.
pub fn refusal(node: &Node, proxy: &Proxy) -> String {
    let mut agent = Daemon::spawn("the agent that must fail", &mut node.proxy_command(proxy));
    assert_eq!(agent.wait().code(), Some(1));
    agent.log().lines().last().unwrap_or_default().into()
}
