//! Traffic that runs in the background while a test disturbs the lab.
//!
//! ```no_run
//! # let lab = tests::Lab::builder().start();
//! # let node = &lab.nodes()[0];
//! # let (client, web) = (node.pod("client"), lab.service("web").with_node_port());
//! use tests::load::Load;
//!
//! let load = Load::default().service(&web, node, &[&client, node, lab.outside()], &["server"]);
//! load.during(|_| node.kill()).assert_nothing_lost();
//! ```

mod client;
pub(crate) mod pulse;
mod report;

use std::{
    net::SocketAddr,
    sync::{
        Mutex, RwLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

pub use self::report::{Loss, Report, Traffic};
use self::{
    client::{Client, OnPort},
    pulse::Pulse,
    report::Excuse,
};
use crate::{Family, Host, Node, Service, ServiceType, wait_until};

#[derive(Clone)]
struct Route<'a> {
    client: &'a Host,
    to: SocketAddr,
    backends: Vec<String>,
}

/// Every route carries each kind of [`Traffic`], so its frontend must serve TCP and UDP.
#[derive(Clone)]
pub struct Load<'a> {
    routes: Vec<Route<'a>>,
    traffic: Vec<Traffic>,
    rate: u32,
}

impl Default for Load<'_> {
    fn default() -> Self {
        Self { routes: Vec::new(), traffic: Traffic::ALL.into(), rate: 100 }
    }
}

impl<'a> Load<'a> {
    /// Adds traffic from a client to a frontend. Only the named backends may answer it.
    pub fn route(mut self, client: &'a Host, to: SocketAddr, backends: &[&str]) -> Self {
        let backends = backends.iter().map(|&name| name.into()).collect();
        self.routes.push(Route { client, to, backends });
        self
    }

    /// Adds routes to the Service's ClusterIPs, and to its node ports on `node` if it has any.
    /// A pod, a node and the client outside take the socket path and the packet path between them.
    pub fn service(
        mut self,
        service: &Service,
        node: &Node,
        clients: &[&'a Host],
        backends: &[&str],
    ) -> Self {
        let frontends = |&family: &Family| {
            let has_node_port = service.kind != ServiceType::ClusterIp;
            let node_port = has_node_port.then(|| service.node_port(node.outer_ips().get(family)));
            node_port.into_iter().chain([service.cluster_ip(family)])
        };
        for to in service.families.iter().flat_map(frontends) {
            self = clients.iter().fold(self, |load, client| load.route(client, to, backends));
        }
        self
    }

    /// Leaves out the other kinds of traffic.
    pub fn only(self, traffic: &[Traffic]) -> Self {
        Self { traffic: traffic.into(), ..self }
    }

    /// New TCP connections a second, over all routes. The other kinds share as many exchanges.
    pub fn rate(self, rate: u32) -> Self {
        Self { rate, ..self }
    }

    /// Runs `work` under this load. Each route carries every kind before it begins and after it ends.
    pub fn during(&self, work: impl FnOnce(&Running)) -> Report {
        assert!(!self.routes.is_empty(), "a load needs a route");
        let running = Running {
            began: Instant::now(),
            report: Mutex::default(),
            rounds: self.routes.iter().map(|_| AtomicU64::new(0)).collect(),
            new_flows: RwLock::default(),
            pulse: Pulse::new(),
            stopped: AtomicBool::new(false),
        };
        thread::scope(|scope| {
            let running = &running;
            let _stop_even_on_panic = Stop(running);
            running.pulse.start(self.routes[0].client, scope, &running.stopped);
            for (route, rounds) in self.routes.iter().zip(&running.rounds) {
                scope.spawn(move || self.drive(route, rounds, running));
            }
            running.wait_for_rounds(1);
            work(running);
            running.wait_for_traffic();
        });
        running.report()
    }

    fn drive(&self, route: &Route, rounds: &AtomicU64, running: &Running) {
        /// How much of a delay is made up for afterwards.
        const BACKLOG: Duration = Duration::from_secs(2);
        let interval = Duration::from_secs(self.routes.len() as u64) / self.rate;
        let (each_step, in_turn): (Vec<_>, Vec<_>) =
            self.traffic.iter().partition(|&&traffic| traffic == Traffic::NewTcp);
        yield_to_others();
        let mut client = Client::new(route);
        let mut due = Instant::now() + interval.mul_f64(fastrand::f64());
        while !running.stopped.load(Relaxed) {
            for step in 0..in_turn.len().max(1) {
                thread::sleep(due.saturating_duration_since(Instant::now()));
                for &traffic in each_step.iter().chain(in_turn.get(step)) {
                    let opens_flow = matches!(traffic, Traffic::NewTcp | Traffic::NewUdp);
                    let Ok(_permit) = opens_flow.then(|| running.new_flows.try_read()).transpose()
                    else {
                        continue;
                    };
                    running.exchange(&mut client, route, traffic);
                }
                due = (due + interval).max(Instant::now() - BACKLOG);
            }
            rounds.fetch_add(1, Relaxed);
        }
    }
}

/// On a busy machine the load's many threads would otherwise starve the agent's one.
#[allow(unsafe_code)]
fn yield_to_others() {
    // SAFETY: it touches no memory. On Linux it concerns only the calling thread.
    unsafe { libc::nice(10) };
}

/// A load that is under way.
pub struct Running {
    began: Instant,
    report: Mutex<Report>,
    /// For each route, how often it has been through all kinds of traffic.
    rounds: Vec<AtomicU64>,
    /// Held for reading by each exchange that opens a flow.
    new_flows: RwLock<()>,
    pulse: Pulse,
    stopped: AtomicBool,
}

impl Running {
    /// What has been made and lost so far.
    pub fn report(&self) -> Report {
        self.report.lock().unwrap().clone()
    }

    /// The clock of [`Loss::at`].
    pub fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    /// Runs `work` with only the long-lived sockets in use.
    pub fn without_new_flows(&self, work: impl FnOnce()) {
        let _pause = self.new_flows.write().unwrap();
        work();
    }

    /// Waits until every route has tried each kind of traffic from now on.
    pub fn wait_for_traffic(&self) {
        // The first round to end may have begun earlier.
        self.wait_for_rounds(2);
    }

    fn exchange(&self, client: &mut Client, route: &Route, traffic: Traffic) {
        let began = Instant::now();
        let result = client.exchange(traffic);
        let took = began.elapsed();
        let mut report = self.report.lock().unwrap();
        let port = result.as_ref().err().and_then(|error| error.downcast_ref::<OnPort>());
        let port = port.map(|port| port.0);
        let cause = match result {
            Ok(resent) => {
                report.count_answer(traffic, took, resent.syns);
                if resent.after_challenge {
                    report.excuse(Excuse::ChallengeAck);
                }
                if resent.during_stall == 0 {
                    return;
                } else if self.pulse.paused_since(began) {
                    return report.excuse(Excuse::ProcessorPaused);
                }
                let (all, syns) = (resent.during_stall, resent.syns);
                format!("stalled for {took:.2?}; segments resent: {all}, SYNs among them: {syns}")
            }
            Err(error) => format!("{error:#}"),
        };
        let (at, client) = (began - self.began, route.client.name().into());
        report.losses.push(Loss { at, traffic, client, to: route.to, port, cause });
    }

    fn wait_for_rounds(&self, count: u64) {
        let goals: Vec<_> = self.rounds.iter().map(|done| done.load(Relaxed) + count).collect();
        wait_until("the load to take every route", || {
            self.rounds.iter().zip(&goals).all(|(done, &goal)| done.load(Relaxed) >= goal)
        });
    }
}

struct Stop<'a>(&'a Running);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.stopped.store(true, Relaxed);
        if thread::panicking() {
            eprintln!("---- the load ----\n{}", self.0.report());
        }
    }
}
