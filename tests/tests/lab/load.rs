//! The load that other tests rely on must notice a loss.

use tests::{
    Lab,
    load::{Load, Traffic},
};

#[test]
fn the_load_counts_wrong_backends_and_refusals() {
    let lab = Lab::builder().nodes(1).start();
    let node = &lab.nodes()[0];
    let (client, server) = (node.pod("client"), node.pod("server"));
    let web = lab.service("web").with_node_port().endpoints([server.endpoint()]);
    let apply = |service| {
        lab.apply(service);
        lab.settle();
    };
    let load =
        |backend| Load::default().service(&web, node, &[&client, node, lab.outside()], &[backend]);
    apply(&web);

    let report = load("server").during(|_| {});
    report.assert_nothing_lost();
    assert!(Traffic::ALL.iter().all(|&traffic| report.answered(traffic) > 0), "{report}");

    let report = load("another").during(|_| {});
    assert!(Traffic::ALL.iter().all(|&traffic| report.answered(traffic) == 0), "{report}");
    assert!(report.losses.iter().all(|loss| loss.cause == "server answered"), "{report}");

    let empty = web.clone().endpoints([]);
    let report =
        load("server").only(&[Traffic::NewTcp, Traffic::LongTcp]).during(|_| apply(&empty));
    assert!(!report.losses.is_empty(), "{report}");
    assert!(report.losses.iter().all(|loss| loss.traffic == Traffic::NewTcp), "{report}");
}
