//! Expands the cases into rows, and checks a proxy against them.

use std::{
    collections::BTreeSet,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use super::{
    cases,
    cast::{Cast, Client, Dial, Frontend, LOCAL, NODE_A, NODE_B, Seen, Transport, added_ips},
    report,
};
use crate::{Answer, Family, Lab, Outcome, PATIENCE, Proxy, SILENCE, Service, Shape, concurrently};

/// Enough for a backend that should not answer to show, given that every rule has several rows.
const FEWEST_TRIES: usize = 6;
/// Chance alone hides one of four backends for this long once in 10^25 rows.
const MOST_TRIES: usize = 200;
/// Few enough that a backend's socket buffer holds a datagram from each.
const THREADS: usize = 128;

/// The flags of `node-a`'s proxy, beyond the lab's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setting {
    Default,
    MasqueradeAll,
    /// No `--cluster-cidr`, so that pods count as outside.
    NoDetector,
    NodeCidr,
    /// By bridge or by name prefix, whichever suits the network.
    DetectByInterface,
    PrimaryNodePorts,
    /// Node ports on the added IPv4 address only, and on any IPv6 address.
    NodePortRange,
    NoLocalhostNodePorts,
}

impl Setting {
    pub const ALL: [Self; 8] = [
        Self::Default,
        Self::MasqueradeAll,
        Self::NoDetector,
        Self::NodeCidr,
        Self::DetectByInterface,
        Self::PrimaryNodePorts,
        Self::NodePortRange,
        Self::NoLocalhostNodePorts,
    ];

    pub fn applied_to(self, proxy: Proxy, shape: Shape) -> Proxy {
        match self {
            Self::Default => proxy,
            Self::MasqueradeAll => proxy.flag("--masquerade-all"),
            Self::NoDetector => proxy.without("--cluster-cidr"),
            Self::NodeCidr => proxy.flag("--detect-local-mode=NodeCIDR"),
            Self::DetectByInterface if shape.is_bridged() => proxy
                .flag("--detect-local-mode=BridgeInterface")
                .flag("--pod-bridge-interface=cni0"),
            Self::DetectByInterface => proxy
                .flag("--detect-local-mode=InterfaceNamePrefix")
                .flag("--pod-interface-name-prefix=veth"),
            Self::PrimaryNodePorts => proxy.flag("--nodeport-addresses=primary"),
            Self::NodePortRange => {
                proxy.flag(format!("--nodeport-addresses={}/32", added_ips().v4))
            }
            Self::NoLocalhostNodePorts => proxy.flag("--iptables-localhost-nodeports=false"),
        }
    }
}

/// The address that kube-proxy shows to a backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Client,
    /// One of `node-a`'s. On the agent's socket path it may be the client's instead.
    Masqueraded,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expected {
    /// Each of these backends answers some connections, and no other does.
    Spread(&'static [&'static str], Source),
    /// One of these backends answers every connection.
    Sticky(&'static [&'static str], Source),
    Refused,
    Dropped,
    /// The proxy leaves the packets alone, and they meet a closed port of the node.
    Closed,
    /// The proxy leaves the packets alone, and they vanish at the router.
    Unrouted,
}

#[derive(Clone, Debug)]
pub struct Row {
    pub setting: Setting,
    /// The name of the Service, which describes its shape.
    pub service: String,
    pub dial: Dial,
    pub expected: Expected,
}

/// The scenario table, with its pods and Services set up in a lab.
pub struct Table<'a> {
    pub cast: Cast<'a>,
    pub services: Vec<Service>,
    pub rows: Vec<Row>,
    proxy: Proxy,
}

impl<'a> Table<'a> {
    /// The lab has two nodes, and their proxies run.
    pub fn new(lab: &'a Lab) -> Self {
        let cast = Cast::new(lab);
        let (mut services, mut rows) = (Vec::new(), Vec::new());
        for case in cases::all(&cast) {
            for (setting, route, family, expected) in case.rules {
                rows.extend(cast.transports().into_iter().map(|transport| Row {
                    setting,
                    service: case.service.name.clone(),
                    dial: cast.dial(&case.service, route, transport, family),
                    expected,
                }));
            }
            services.push(case.service);
        }
        lab.apply_all(&services);
        lab.settle();
        // Addresses reach a proxy by another way than objects do.
        let plain = &services[0];
        for family in Family::BOTH {
            let dial = (Client::Outside, Frontend::AddedNodePort);
            let dial = cast.dial(plain, dial, Transport::Tcp, family);
            lab.outside().wait_for_answer(dial.transport.protocol(), dial.to);
        }
        let proxy = lab.nodes()[0].proxy().expect("the table needs a lab with proxies");
        Self { cast, services, rows, proxy }
    }

    /// Restarts `node-a`'s proxy with the flags of `setting`.
    pub fn switch_to(&self, setting: Setting) {
        let (lab, node) = (self.cast.lab, &self.cast.lab.nodes()[0]);
        let proxy = setting.applied_to(self.proxy.clone(), lab.shape());
        if node.proxy().as_ref() != Some(&proxy) {
            node.stop();
            node.start(&proxy);
        }
    }

    /// Tries the rows of `settings`, and panics with all that fail.
    #[track_caller]
    pub fn check(&self, settings: &[Setting]) {
        self.check_rows(|row| settings.contains(&row.setting));
    }

    /// Tries the chosen rows, and panics with all that fail.
    #[track_caller]
    pub fn check_rows(&self, chosen: impl Fn(&Row) -> bool) {
        let rows: Vec<_> = self.rows.iter().filter(|row| chosen(row)).collect();
        assert!(!rows.is_empty(), "no row was chosen");
        // Once the run has failed, further rows need not wait long to fail too.
        let failed = AtomicBool::new(false);
        let try_row = |row: &Row| {
            let patience = || if failed.load(Ordering::Relaxed) { SILENCE } else { PATIENCE / 4 };
            let problem = self.try_row(row, patience).err()?;
            failed.store(true, Ordering::Relaxed);
            let subject = format!("{}, {:?}: {}", row.service, row.setting, row.dial.route());
            Some((subject, row.dial.variant(), format!("expected {:?}; {problem}", row.expected)))
        };
        let mut failures = Vec::new();
        for setting in Setting::ALL {
            let (silent, others): (Vec<&Row>, Vec<&Row>) = (rows.iter().copied())
                .filter(|row| row.setting == setting)
                .partition(|row| matches!(row.expected, Expected::Dropped | Expected::Unrouted));
            if silent.is_empty() && others.is_empty() {
                continue;
            }
            self.switch_to(setting);
            self.cast.use_fresh_ports();
            // A client's first connections would race for its affinity.
            let sticky = others.iter().filter(|row| matches!(row.expected, Expected::Sticky(..)));
            sticky.for_each(|row| drop(self.cast.probe(&row.dial, SILENCE / 10)));
            let pools = [(4 * THREADS, silent), (THREADS, others)];
            let results = concurrently(2, pools, |(size, rows)| concurrently(size, rows, try_row));
            failures.extend(results.into_iter().flatten().flatten());
        }
        report(&format!("{} of {} rows failed", failures.len(), rows.len()), failures);
    }

    fn try_row(&self, row: &Row, patience: impl Fn() -> Duration) -> Result<(), String> {
        let expect = |outcome, timeout| match self.cast.probe(&row.dial, timeout) {
            got if got == outcome => Ok(()),
            Outcome::Answered(answer) => Err(format!("{} answered", answer.backend)),
            got => Err(format!("got {got:?}")),
        };
        let (backends, source, wanted) = match row.expected {
            Expected::Refused | Expected::Closed => return expect(Outcome::Refused, patience()),
            Expected::Dropped | Expected::Unrouted => return expect(Outcome::Dropped, SILENCE),
            Expected::Spread(backends, source) => (backends, source, backends.len()),
            Expected::Sticky(backends, source) => (backends, source, 1),
        };
        let mut answered = BTreeSet::new();
        for tries in 1..=MOST_TRIES {
            let answer = match self.cast.probe(&row.dial, patience()) {
                Outcome::Answered(answer) if backends.contains(&&*answer.backend) => answer,
                Outcome::Answered(answer) => return Err(format!("{} answered", answer.backend)),
                got if answered.is_empty() => return Err(format!("got {got:?}")),
                got => return Err(format!("got {got:?} after some answers")),
            };
            self.check_source(row, source, &answer)?;
            answered.insert(answer.backend);
            if tries >= FEWEST_TRIES && answered.len() >= wanted {
                break;
            }
        }
        if answered.len() == wanted { Ok(()) } else { Err(format!("{answered:?} answered")) }
    }

    fn returns_directly(&self, Row { setting, dial, .. }: &Row) -> bool {
        self.proxy.has_flag("--forwarding=dsr")
            && dial.client == Client::Outside
            && dial.frontend != Frontend::ClusterIp
            && dial.transport != Transport::Sctp
            && *setting != Setting::NoDetector
    }

    fn check_source(&self, row: &Row, source: Source, answer: &Answer) -> Result<(), String> {
        let (client, backend) = (row.dial.client, answer.backend.as_str());
        let seen = self.cast.whose(answer.source.ip(), client);
        let by_cni = self.cast.lab.has_rules();
        let expected = match (client, backend, source) {
            (Client::Node, ..) => Seen::Client,
            // Hairpin.
            (Client::Backend, LOCAL, _) => Seen::NodeA,
            // What leaves the pod range is masqueraded by the CNI.
            (Client::Pod, NODE_B, _) if by_cni => Seen::NodeA,
            (Client::RemotePod, _, Source::Client) if by_cni => Seen::NodeB,
            // A packet for the node itself never comes to source translation.
            (_, NODE_A, _) | (_, _, Source::Client) => Seen::Client,
            _ if self.returns_directly(row) => Seen::Client,
            (_, _, Source::Masqueraded) => Seen::NodeA,
        };
        let service = self.services.iter().find(|service| service.name == row.service);
        let service = service.expect("every row has a Service");
        if seen == Seen::Client && self.cast.takes_socket_path(service, &row.dial) {
            return Ok(());
        }
        // The node's own masquerade shows only in which of its addresses the backend sees.
        if client == Client::Node && source == Source::Masqueraded && backend != NODE_A {
            let ip = answer.source.ip();
            let wanted = self.cast.masquerade_source(backend, Family::of(ip));
            if ip != wanted {
                return Err(format!("{backend} saw {ip}, not {wanted}"));
            }
        }
        if seen == expected {
            return Ok(());
        }
        Err(format!("{backend} saw the address of {seen:?}, not of {expected:?}"))
    }
}
