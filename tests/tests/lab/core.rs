//! A quick pass over the whole dataplane, for slow virtual machines with other kernels.

use tests::{
    Lab, Proxy, Shape,
    scenarios::{Row, Setting, Table},
};

use crate::flows::{self, Scene};

/// Between them these Services take every path of the kernel programs.
pub fn is_core(row: &Row) -> bool {
    let services = [
        "plain",
        "host-network",
        "no-endpoints",
        "external-local",
        "external-local-none-here",
        "ranges-admit-outside",
        "affinity-external-local",
    ];
    row.setting == Setting::Default && services.contains(&&*row.service)
}

#[test]
fn services_answer_and_flows_follow_changes() {
    let lab = Lab::builder().start();
    let scene = Scene::new(&lab);
    flows::large_datagrams_arrive_whole(&scene);
    flows::udp_leaves_a_backend_that_is_gone(&scene);
    flows::tcp_keeps_its_backend_through_any_change(&scene);
    Table::new(&lab).check_rows(is_core);
    let log = lab.nodes()[0].log();
    assert!(
        !log.contains("loading the programs again"),
        "the verifier has refused something:\n{log}"
    );
}

#[test]
fn our_own_table_alone_serves_an_overlay() {
    let proxy = Proxy::own_table().flag("--socket-lb=off");
    let lab = Lab::builder().shape(Shape::Overlay).proxy(proxy).start();
    Table::new(&lab).check_rows(is_core);
}
