//! Whether a large flow table delays changes of endpoints.

use std::{
    thread,
    time::{Duration, Instant},
};

use tests::{
    Family, Lab, Outcome, PATIENCE, Pod, Protocol, Proxy, SILENCE, Service, flows,
    stress::{flood, sink},
};

use crate::verdict;

const FLOWS: usize = 350_000;
/// The slowest of some hundred changes varies by a few times on any machine.
const WORST_RATIO: f64 = 4.0;

/// The nodes have no netfilter rule, because the machine's conntrack table may be too small.
pub fn report() -> bool {
    // In a crowded table the flood would expire early.
    let roomy = Proxy::own_table().flag(format!("--max-flows={}", 2 * FLOWS));
    let lab = Lab::builder().proxy(roomy.flag("--conntrack-udp-timeout=1h")).start();
    let [a, b] = lab.two_nodes();
    let (client, backends) = (a.pod("client"), [b.pod("first"), b.pod("second")]);
    let (web, sink) = (lab.service("web").endpoints([backends[1].endpoint()]), sink(&lab));
    lab.apply_all([&web, &sink]);
    lab.settle();

    let change = |backend: &Pod| change(&lab, &client, &web, backend);
    let empty = slowest(change, &backends);
    flood(&client, &sink, FLOWS);
    let full = slowest(change, &backends);
    let flows = flows::of(a, Protocol::Udp).len();
    let ratio = full.div_duration_f64(empty);
    let met = flows >= FLOWS && ratio <= WORST_RATIO;
    println!(
        "\nthe slowest changes take {full:.1?} with {flows} flows and {empty:.1?} without: \
         {ratio:.1} times as long, of {WORST_RATIO} allowed  {}",
        verdict(met)
    );
    met
}

/// The median of several periods' slowest, where each period holds a pass of the collector.
fn slowest(change: impl Fn(&Pod) -> Duration, backends: &[Pod; 2]) -> Duration {
    const PERIOD: Duration = Duration::from_secs(6);
    const PAUSE: Duration = Duration::from_millis(10);
    let mut slowest = [Duration::ZERO; 5];
    for slowest in &mut slowest {
        let began = Instant::now();
        while began.elapsed() < PERIOD {
            for backend in backends {
                *slowest = change(backend).max(*slowest);
                thread::sleep(PAUSE);
            }
        }
    }
    slowest.sort_unstable();
    slowest[slowest.len() / 2]
}

/// From the write of the endpoint until it answers. Each probe opens a flow, which keeps the
/// collector at its quicker pace.
fn change(lab: &Lab, client: &Pod, service: &Service, backend: &Pod) -> Duration {
    let to = service.cluster_ip(Family::V4);
    let began = Instant::now();
    lab.apply(&service.clone().endpoints([backend.endpoint()]));
    loop {
        match client.probe(Protocol::Udp, to, SILENCE) {
            Outcome::Answered(answer) if answer.backend == backend.name() => {
                return began.elapsed();
            }
            other => assert!(began.elapsed() < PATIENCE, "the change did not show: {other:?}"),
        }
        thread::sleep(Duration::from_millis(2).max(began.elapsed() / 10));
    }
}
