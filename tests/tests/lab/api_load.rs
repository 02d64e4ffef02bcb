//! What the agent asks of a real API server.

use std::time::Duration;

use nix::sys::signal::Signal;
use tests::{Lab, eventually, wait_until};

#[test]
fn watches_last_as_long_as_kube_proxys_and_a_silent_server_is_noticed_all_the_same() {
    let lab = Lab::builder().nodes(1).api_server().start();
    let (node, server) = (&lab.nodes()[0], lab.api_server());
    let watches = || Vec::from_iter(server.proxy_requests().iter().filter_map(|it| it.watch));
    wait_until("a watch of each kind", || watches().len() == 3);
    assert!(watches().iter().all(|&length| length >= Duration::from_secs(300)), "{:?}", watches());

    server.signal(Signal::SIGSTOP);
    eventually("the health report to name the silence", || {
        let report = node.health("/readyz")?.body;
        anyhow::ensure!(report.contains("the API server has stopped answering"), report);
        Ok(())
    });
    server.signal(Signal::SIGCONT);
    lab.settle();
}
