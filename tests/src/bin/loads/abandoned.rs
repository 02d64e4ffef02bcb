//! Whether the flows of connections whose backend has vanished expire within minutes.

use std::{
    thread,
    time::{Duration, Instant},
};

use tests::{Connection, ECHO_PORT, Protocol::Tcp, Proxy, Shape, flows, held::Held, stress::Stage};

use crate::verdict;

const CONNECTIONS: usize = 100;
/// For the client's last retransmission, and then the collector's next pass.
const GRACE: Duration = Duration::from_secs(50);

pub struct Group {
    unacknowledged: &'static str,
    timeout: Duration,
    ports: Vec<u16>,
    /// When its last flow was found gone.
    gone_after: Option<Duration>,
}

pub fn measure(shape: Shape) -> [Group; 2] {
    let stage = Stage::new(shape, &Proxy::own_table());
    let (lab, node) = (&stage.lab, stage.node());
    let doomed = lab.nodes()[1].pod("doomed");
    let vanishing = lab.service("vanishing").with_node_port().endpoints([doomed.endpoint()]);
    lab.apply_all([&vanishing, &stage.service.clone().target_port(ECHO_PORT)]);
    lab.settle();
    // The clients give up within seconds, and not after a quarter of an hour.
    lab.outside().sysctls(&[("ipv4/tcp_retries2", "3"), ("ipv4/tcp_orphan_retries", "3")]);

    let to = vanishing.node_port(stage.node_port().ip());
    let connect = |_| lab.outside().connect(Tcp, to).expect("connecting");
    let [closing, sending] = [(); 2].map(|()| (0..CONNECTIONS).map(connect).collect::<Vec<_>>());
    let mut groups = [Group::new("a FIN", 120, &closing), Group::new("data", 300, &sending)];
    let mut idle = Held::connected(lab.outside(), Tcp, stage.node_port());
    doomed.sh("iptables-legacy -w -A INPUT -j DROP");
    drop(closing);
    for connection in &sending {
        connection.socket().send(b"anyone there?").expect("sending");
    }

    let began = Instant::now();
    while groups.iter().any(|it| it.gone_after.is_none() && began.elapsed() < it.timeout + GRACE) {
        thread::sleep(Duration::from_secs(2));
        let flows = flows::of(node, Tcp);
        for group in &mut groups {
            if !flows.iter().any(|flow| group.ports.contains(&flow.client.port())) {
                group.gone_after.get_or_insert(began.elapsed());
            }
        }
    }
    idle.check().expect("a connection that was only idle must outlast them");
    groups
}

impl Group {
    fn new(unacknowledged: &'static str, seconds: u64, connections: &[Connection]) -> Self {
        let port = |it: &Connection| Some(it.socket().local_addr().ok()?.as_socket()?.port());
        let ports = connections.iter().map(|it| port(it).expect("a client's port")).collect();
        Self { unacknowledged, timeout: Duration::from_secs(seconds), ports, gone_after: None }
    }
}

pub fn report(groups: &[Group]) -> bool {
    println!();
    let report = |Group { unacknowledged, timeout, gone_after, .. }: &Group| {
        // The kernel's clock counts whole seconds.
        let expected = *timeout - Duration::from_secs(1)..=*timeout + GRACE;
        let met = gone_after.is_some_and(|after| expected.contains(&after));
        let fate = gone_after.map_or("stay".into(), |after| format!("are gone after {after:.0?}"));
        println!(
            "abandoned flows with {unacknowledged} unacknowledged {fate}, \
             for a timeout of {timeout:?}  {}",
            verdict(met)
        );
        met
    };
    groups.iter().map(report).filter(|met| !met).count() == 0
}
