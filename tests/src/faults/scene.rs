//! The cluster in which faults happen.

use std::{
    cell::{Cell, RefCell},
    ops::RangeBounds,
    time::{Duration, Instant},
};

use super::{
    crowd::Crowd,
    inspect::{Entries, PIN_DIR, metric, service_maps},
    relay::Relay,
};
use crate::{
    Endpoint, Family, Host, Lab, Node, Pod, Protocol, Proxy, Service, eventually,
    load::{Load, Running},
    wait_until,
};

/// The agent runs on `node-a`. The other node only holds backends.
///
/// The cluster alternates between two states, each with one of two twin Services. The maps of both
/// are recorded before any fault, so that later ones can be compared entry by entry.
pub struct Scene {
    /// How the agent runs between faults.
    pub(super) proxy: Proxy,
    pub(super) random: RefCell<fastrand::Rng>,
    pub(super) start_up: Cell<Duration>,
    kills: Cell<u32>,
    steady: Service,
    sticky: Service,
    pub(super) elastic: Service,
    /// Its backend never answers.
    pub(super) sink: Service,
    /// Not applied between faults.
    pub(super) spares: [Service; 2],
    twins: [(Service, Entries); 2],
    state: Cell<usize>,
    relay: Option<Relay>,
    pub(super) crowd: Crowd,
    client: Pod,
    /// A pod that the load does not use.
    pub(super) bystander: Pod,
    _backends: [Pod; 2],
    pub(super) lab: Lab,
}

impl Scene {
    pub fn with_manifests(proxy: Proxy, seed: u64) -> Self {
        Self::new(Lab::builder().no_proxy().start(), None, proxy, seed)
    }

    pub fn with_api_server(proxy: Proxy, seed: u64) -> Self {
        let lab = Lab::builder().no_proxy().api_server().start();
        let relay = Relay::start(&lab);
        let proxy = proxy.flag(format!("--master=http://{}", relay.address));
        Self::new(lab, Some(relay), proxy, seed)
    }

    fn new(lab: Lab, relay: Option<Relay>, proxy: Proxy, seed: u64) -> Self {
        let [a, b] = lab.two_nodes();
        let (local, remote) = (a.pod("local"), b.pod("remote"));
        let (near, far) = (local.endpoint(), remote.endpoint());
        let service = |name, endpoints: &[&Endpoint]| {
            lab.service(name).endpoints(endpoints.iter().copied().cloned())
        };
        let twin = |name, endpoint| (service(name, &[endpoint]).with_node_port(), Entries::new());
        let crowd = Crowd::start(b, &remote);
        let mut scene = Self {
            proxy: proxy.flag("--iptables-sync-period=1s"),
            random: fastrand::Rng::with_seed(seed).into(),
            start_up: Cell::default(),
            kills: Cell::default(),
            steady: service("steady", &[&near, &far]).with_node_port(),
            sticky: service("sticky", &[&near]).affinity(86400),
            elastic: crowd.behind(lab.service("elastic").with_node_port(), 0..1),
            sink: crate::stress::sink(&lab),
            spares: ["spare-a", "spare-b"].map(|name| lab.service(name)),
            twins: [twin("twin-a", &near), twin("twin-b", &far)],
            state: Cell::default(),
            relay,
            crowd,
            client: a.pod("client"),
            bystander: a.pod("bystander"),
            _backends: [local, remote],
            lab,
        };
        scene.lab.apply_all([&scene.steady, &scene.sticky, &scene.elastic, &scene.sink]);
        scene.restart(&scene.proxy);
        scene.bind_clients();
        scene.lab.apply(&scene.sticky.clone().endpoints([near, far]));
        for _ in 0..2 {
            scene.change_cluster();
            scene.wait_until_change_is_served();
            scene.wait_for_full_sync();
            scene.twins[scene.state.get()].1 = service_maps(scene.node());
        }
        assert!(scene.twins[0].1 != scene.twins[1].1, "the dumps do not tell the twins apart");
        scene
    }

    /// While the Service with affinity has one backend, which from then on must answer alone.
    fn bind_clients(&self) {
        for (client, family) in
            self.clients().into_iter().flat_map(|c| Family::BOTH.map(|f| (c, f)))
        {
            for protocol in [Protocol::Tcp, Protocol::Udp] {
                client.wait_for_answer(protocol, self.sticky.cluster_ip(family));
            }
        }
    }

    fn clients(&self) -> [&Host; 3] {
        [&self.client, self.node(), self.lab.outside()]
    }

    pub fn node(&self) -> &Node {
        &self.lab.nodes()[0]
    }

    /// How the agent runs between faults.
    pub fn proxy(&self) -> &Proxy {
        &self.proxy
    }

    /// From a pod, the node and outside, to ClusterIPs and node ports, in both families.
    pub fn load(&self) -> Load<'_> {
        let (node, clients) = (self.node(), self.clients());
        Load::default()
            .service(&self.steady, node, &clients, &["local", "remote"])
            .service(&self.sticky, node, &clients, &["local"])
            .service(&self.elastic, node, &clients, &[Crowd::NAME])
    }

    /// To one Service over IPv4, and slow enough for an emulated machine.
    pub fn light_load(&self) -> Load<'_> {
        let (load, service) = (Load::default().rate(6), self.steady.clone().only(Family::V4));
        load.service(&service, self.node(), &self.clients(), &["local", "remote"])
    }

    /// Runs `work` under a load that must lose nothing.
    pub fn under_load(&self, work: impl FnOnce(&Running)) {
        self.load().rate(150).during(work).assert_nothing_lost();
    }

    pub(super) fn relay(&self) -> &Relay {
        self.relay.as_ref().expect("this scene was built without an API server")
    }

    pub(super) fn pick(&self, range: impl RangeBounds<u32>) -> u32 {
        self.random.borrow_mut().u32(range)
    }

    /// How many running agents have had a `SIGKILL`.
    pub(super) fn kills(&self) -> u32 {
        self.kills.get()
    }

    pub(super) fn kill(&self) {
        self.node().with_daemon(|agent| agent.status()).inspect(|status| {
            panic!("the agent ended by itself, with {status}");
        });
        self.node().kill();
        self.kills.update(|kills| kills + 1);
    }

    /// Kills the agent if it runs, and starts one that must die at a named point of its code.
    /// `provoke` runs while that agent starts, and does whatever else leads it there.
    pub fn run_until_killed_at(&self, proxy: &Proxy, point: &str, provoke: impl FnOnce()) {
        let node = self.node();
        if node.proxy_is_running() {
            self.kill();
        }
        node.run_until_killed_at(proxy, point, provoke);
        self.kills.update(|kills| kills + 1);
    }

    /// Kills the agent if it runs, starts one, and waits for its first sync.
    pub fn restart(&self, proxy: &Proxy) {
        if self.node().proxy_is_running() {
            self.kill();
        }
        let began = Instant::now();
        self.node().start(proxy);
        self.start_up.set(began.elapsed());
    }

    pub(super) fn pinned_links(&self) -> String {
        self.node().sh(&format!("ls {PIN_DIR}/links"))
    }

    /// The twin that exists.
    pub(super) fn twin(&self) -> &Service {
        &self.twins[self.state.get()].0
    }

    /// What the maps should hold now, and what they should before and after.
    pub(super) fn recorded_maps(&self) -> [&Entries; 2] {
        [self.state.get(), 1 - self.state.get()].map(|state| &self.twins[state].1)
    }

    /// Deletes one twin and creates the other.
    pub(super) fn change_cluster(&self) {
        self.lab.delete(self.twin());
        self.state.update(|state| 1 - state);
        self.lab.apply(self.twin());
    }

    pub(super) fn wait_until_change_is_served(&self) {
        for family in Family::BOTH {
            self.bystander.wait_for_answer(Protocol::Udp, self.twin().cluster_ip(family));
        }
    }

    pub fn wait_until_maps_equal_cluster(&self) {
        eventually("the maps to equal the cluster", || self.compare_maps(self.recorded_maps()[0]));
    }

    pub(super) fn compare_maps(&self, expected: &Entries) -> Result<(), String> {
        let actual = service_maps(self.node());
        match actual.symmetric_difference(expected).next() {
            None => Ok(()),
            Some(entry) if actual.contains(entry) => Err(format!("there is also {entry}")),
            Some(entry) => Err(format!("there is no {entry}")),
        }
    }

    /// Waits until the agent has made one whole periodic check.
    pub(super) fn wait_for_full_sync(&self) {
        let count =
            || metric(self.node(), "kubeproxy_sync_full_proxy_rules_duration_seconds_count");
        // The first to end may have begun earlier.
        let goal = count() + 2;
        wait_until("a periodic sync", || count() >= goal);
    }
}
