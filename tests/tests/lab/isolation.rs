//! The lab itself: its networks carry traffic, and it leaves nothing behind.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use tests::{Daemon, ECHO_PORT, Family, Lab, Shape, concurrently};

#[test]
fn the_four_basic_shapes_join_pods_without_a_proxy() {
    concurrently(4, [Shape::Routed, Shape::Unnumbered, Shape::Bridge, Shape::Overlay], |shape| {
        let lab = Lab::builder().no_proxy().shape(shape).strict_rp_filter().offloads_off().start();
        let [a, b] = lab.two_nodes();
        let (client, server) = (a.pod("client"), b.pod("server"));
        for family in Family::BOTH {
            for &protocol in lab.protocols() {
                let answer = client.ask(protocol, server.ips().at(family, ECHO_PORT));
                assert_eq!((&*answer.backend, answer.source.ip()), ("server", client.ip(family)));

                let seen = client.ask(protocol, lab.outside().ips().at(family, ECHO_PORT)).source;
                assert!(a.owns(seen.ip()), "{shape:?}: {seen}");
            }
        }
    });
}

#[test]
fn a_node_sees_only_its_own_cgroup_and_leaves_nothing_behind() {
    let lab = Lab::builder().no_proxy().nodes(1).start();
    let node = &lab.nodes()[0];
    let inode = |path: &Path| fs::metadata(path).unwrap().ino();
    assert_eq!(inode(&node.path("/sys/fs/cgroup")), inode(node.cgroup()));
    assert_eq!(node.sh("grep -c cgroup /proc/mounts"), "1\n");

    let mut daemon = Daemon::spawn("sleep", node.command("sleep").arg("1000"));
    let process = format!("/proc/{}", daemon.pid().unwrap());
    let cgroups =
        [node.cgroup(), lab.router().cgroup(), lab.outside().cgroup()].map(Path::to_owned);
    drop(lab);
    assert!(!Path::new(&process).exists());
    assert!(!cgroups.iter().any(|cgroup| cgroup.exists()), "{cgroups:?}");
}
