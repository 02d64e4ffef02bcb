//! How well an algorithm keeps clients away from a slow backend.

use std::time::{Duration, Instant};

use tests::{Echo, Family, Lab, Protocol::Tcp, concurrently};

use crate::{
    Options,
    figures::{Figures, Measure},
    scene::{Contender, Scene},
};

/// Each backend's port, and the milliseconds before its answer. They are long beside a connection's
/// own time, also under emulation.
const BACKENDS: [(u16, u64); 4] = [(9000, 50), (9001, 50), (9002, 50), (9003, 500)];
/// Each client begins its next request as soon as the last one has ended.
const CLIENTS: usize = 16;
const REQUESTS: usize = 400;
const MOST_ROUNDS: u32 = 3;

pub fn measure(scene: Scene, options: &Options, figures: &mut Figures) {
    for contender in scene.contenders(options) {
        let lab = Lab::builder().nodes(1).no_proxy().start();
        let node = &lab.nodes()[0];
        let (client, server) = (node.pod("client"), node.pod("server"));
        let backends = BACKENDS.map(|(port, delay)| (server.ips().at(Family::V4, port), delay));
        let _servers = backends.map(|(address, delay)| {
            Echo::start_slow(&server, "", address, Duration::from_millis(delay))
        });
        let web =
            lab.service("web").endpoints(BACKENDS.map(|(port, _)| server.endpoint().port(port)));
        let to = web.cluster_ip(Family::V4);
        lab.apply(&web);
        if contender == Contender::Ipvs {
            node.configure(&format!("address add {} dev lo", to.ip()));
            node.sh(&format!("modprobe ip_vs_lc; ipvsadm --add-service -t {to} --scheduler lc"));
            // As kube-proxy sets it. The node's firewall would otherwise drop the answers.
            node.sysctls(&[("ipv4/vs/conntrack", "1")]);
            for (backend, _) in backends {
                node.sh(&format!("ipvsadm --add-server -t {to} -r {backend} --masquerading"));
            }
        }
        contender.proxy(options).iter().for_each(|proxy| node.start(proxy));
        lab.settle();
        for _ in 0..options.rounds.min(MOST_ROUNDS) {
            let times = concurrently(CLIENTS, 0..REQUESTS, |_| {
                let began = Instant::now();
                client.ask(Tcp, to);
                began.elapsed()
            });
            let mean = times.iter().sum::<Duration>().as_secs_f64() / REQUESTS as f64;
            figures.add(scene, Measure::Response, contender, mean * 1e3);
        }
    }
}
