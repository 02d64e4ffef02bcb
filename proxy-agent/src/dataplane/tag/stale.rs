//! Deletes the conntrack entries that would keep a flow from its Service.
//!
//! Such entries belong to UDP flows whose backend or frontend has gone, to connections whose SYN is
//! still being sent to such a backend or an ejected one, and to flows that began before anything
//! translated them.

use std::{
    collections::{HashMap, HashSet},
    io, mem,
    net::SocketAddr,
    ops::ControlFlow,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use proxy_common::{
    base::net::{Addr, Family, Peer, Protocol},
    choose::{Target, is_frontend, local_address},
    flow::{FlowKey, Hook},
    node::nat::Engine,
    service::{EndpointKey, FrontendKey, ServiceId},
};
use tokio::sync::Notify;

use crate::{
    bpf::{map, pins::Pins},
    host::conntrack::{self, Entry},
    reader::{PinnedTables, Reader},
    util::pacing::paced,
};

/// How long the programs get to end a UDP entry themselves, which loses no answer.
pub const PATIENCE: Duration = Duration::from_secs(1);

/// The deleted UDP entries, by family.
static DELETED: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];

/// How many UDP entries this process has deleted.
pub fn deleted_entries(family: Family) -> u64 {
    DELETED[family as usize].load(Ordering::Relaxed)
}

/// Which entries may be stale.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct StaleKinds {
    pub udp: bool,
    pub unanswered: bool,
}

#[derive(Default)]
struct Request {
    stale_kinds: StaleKinds,
    /// Once a frontend has left the maps, only this list shows that its entries were ours.
    deleted_frontends: HashSet<FrontendKey>,
    /// An unanswered handshake is stale only with one of these backends. Any other unknown
    /// destination comes from someone else's DNAT rule.
    departed_backends: HashSet<Peer>,
    /// These keep all their flows but the unanswered handshakes.
    ejected: HashSet<EndpointKey>,
    has_helpers: bool,
}

/// The stale entries that are left to the programs, by client and backend, and until when.
type Deferred = HashMap<(SocketAddr, SocketAddr), Instant>;

impl Request {
    fn add(&mut self, stale_kinds: StaleKinds) {
        self.stale_kinds.udp |= stale_kinds.udp;
        self.stale_kinds.unanswered |= stale_kinds.unanswered;
    }

    fn merge(&mut self, other: Self) {
        self.add(other.stale_kinds);
        self.deleted_frontends.extend(other.deleted_frontends);
        self.departed_backends.extend(other.departed_backends);
        self.ejected.extend(other.ejected);
    }
}

/// Deletes stale entries on a thread of its own, since a large conntrack table takes a while to read.
pub struct Cleaner {
    next: Request,
    /// How many frontends each UDP port of a Service has.
    udp_services: HashMap<ServiceId, u32>,
    requests: mpsc::Sender<Request>,
    deleted: Arc<Notify>,
}

impl Cleaner {
    pub fn start(pins: Pins) -> io::Result<Self> {
        /// The pause after a scan keeps frequent changes to a fifth of a processor.
        const PAUSE_FACTOR: u32 = 4;
        let ((requests, queue), deleted) = (mpsc::channel::<Request>(), Arc::new(Notify::new()));
        let notify = deleted.clone();
        thread::Builder::new().name("conntrack".into()).spawn(move || {
            let (mut deferred, mut failed) = (Deferred::new(), None);
            while let Some(request) = next_request(&queue, &deferred, failed.take()) {
                paced(PAUSE_FACTOR, || match clean(&pins, &request, &mut deferred) {
                    Ok(0) => {}
                    Ok(_) => notify.notify_one(),
                    Err(error) => {
                        tracing::warn!(
                            "cannot delete stale conntrack entries, and will try again: {error:#}"
                        );
                        failed = Some(request);
                    }
                });
            }
        })?;
        Ok(Self { next: Request::default(), udp_services: HashMap::new(), requests, deleted })
    }

    /// Call it before every frontend is noted anew.
    pub(super) fn forget_frontends(&mut self) {
        self.udp_services.clear();
    }

    /// Notes the Service that a frontend belonged to, and the one that it belongs to now.
    pub(super) fn note_frontend(&mut self, key: &FrontendKey, [old, new]: [Option<ServiceId>; 2]) {
        if old == new {
            return;
        }
        let udp = key.protocol == Protocol::Udp;
        self.note_stale(StaleKinds { udp, unanswered: !udp && new.is_some() });
        if !udp {
            return;
        }
        match new {
            Some(new) => *self.udp_services.entry(new).or_default() += 1,
            None => _ = self.next.deleted_frontends.insert(*key),
        }
        if let Some(old) = old
            && *self.udp_services.entry(old).and_modify(|count| *count -= 1).or_default() == 0
        {
            self.udp_services.remove(&old);
        }
    }

    /// Notes an endpoint whose flows must end.
    pub fn note_departure(&mut self, endpoint: &EndpointKey) {
        let udp = self.udp_services.contains_key(&endpoint.service);
        self.note_stale(StaleKinds { udp, unanswered: !udp });
        self.next.departed_backends.extend((!udp).then_some(endpoint.backend));
    }

    /// Notes a TCP endpoint that does not answer. A failed handshake's entry would lead the next
    /// connection from the same port to it.
    pub fn note_ejection(&mut self, endpoint: EndpointKey) {
        self.note_stale(StaleKinds { unanswered: true, ..StaleKinds::default() });
        self.next.ejected.insert(endpoint);
    }

    pub(super) fn note_stale(&mut self, stale_kinds: StaleKinds) {
        self.next.add(stale_kinds);
    }

    /// Starts a scan for what was noted. Call it once the maps and the nftables table have the changes.
    pub(super) fn look(&mut self, has_helpers: bool) -> StaleKinds {
        let stale_kinds = self.next.stale_kinds;
        if stale_kinds != StaleKinds::default() {
            // Sending cannot fail, since the thread runs until this value is dropped.
            let _ = self.requests.send(Request { has_helpers, ..mem::take(&mut self.next) });
        }
        stale_kinds
    }

    pub(super) async fn has_deleted(&self) {
        self.deleted.notified().await;
    }
}

/// Merges all queued requests. Without any, it returns a new one once all deferred entries are due,
/// or to retry a failed one.
fn next_request(
    queue: &mpsc::Receiver<Request>,
    deferred: &Deferred,
    failed: Option<Request>,
) -> Option<Request> {
    const RETRY: Duration = Duration::from_secs(5);
    let due = deferred.values().max().map(|it| it.saturating_duration_since(Instant::now()));
    let mut request = match due.or(failed.as_ref().map(|_| RETRY)).map(|it| queue.recv_timeout(it))
    {
        None => queue.recv().ok()?,
        Some(Err(mpsc::RecvTimeoutError::Disconnected)) => return None,
        Some(next) => next.unwrap_or(Request { has_helpers: true, ..Request::default() }),
    };
    request.stale_kinds.udp |= due.is_some();
    failed.into_iter().chain(queue.try_iter()).for_each(|more| request.merge(more));
    Some(request)
}

fn clean(pins: &Pins, request: &Request, deferred: &mut Deferred) -> Result<usize> {
    let (mut entries, earlier, now) = (Vec::new(), mem::take(deferred), Instant::now());
    let test = StaleTest {
        tables: Reader::of(pins).tables()?,
        engine: pins.map(&map::SETTINGS)?.read()?.nat.engine,
        pins,
        request,
    };
    let mut visit = |entry| {
        entries.extend(Some(entry).filter(|entry| test.is_stale(entry)));
        ControlFlow::Continue(())
    };
    request.stale_kinds.udp.then(|| conntrack::scan_udp(&mut visit)).transpose()?;
    request.stale_kinds.unanswered.then(|| conntrack::scan_unanswered(&mut visit)).transpose()?;
    test.tables.check()?;
    entries.retain(|entry| {
        let ends = (entry.client, entry.backend);
        let until = earlier.get(&ends).copied().unwrap_or(now + PATIENCE);
        let is_deferred = until > now && test.meets_programs_first(entry);
        deferred.extend(is_deferred.then_some((ends, until)));
        !is_deferred
    });
    for entry in &entries {
        entry.delete()?;
        let counter = &DELETED[Family::of(entry.frontend.ip()) as usize];
        counter.fetch_add((entry.protocol == Protocol::Udp).into(), Ordering::Relaxed);
    }
    Ok(entries.len())
}

struct StaleTest<'a> {
    tables: PinnedTables,
    engine: Engine,
    pins: &'a Pins,
    request: &'a Request,
}

impl StaleTest<'_> {
    fn is_stale(&self, entry: &Entry) -> bool {
        let (Peer { addr, port, .. }, mut target) = (entry.frontend.into(), Target::default());
        let is_translated = entry.backend != entry.frontend;
        if target.find(&self.tables, &addr, port, entry.protocol, Engine::Conntrack).is_err() {
            let was_at = |addr| {
                self.request.deleted_frontends.contains(&FrontendKey::new(
                    addr,
                    port,
                    entry.protocol,
                ))
            };
            let was_node_port = || {
                was_at(Addr::unspecified(addr.family()))
                    && local_address(&self.tables, &addr).is_some()
            };
            return is_translated && (was_at(addr) || was_node_port());
        }
        let (service, backend) = (target.frontend.service, entry.backend.into());
        if self.request.ejected.contains(&EndpointKey { service, backend }) {
            return true;
        }
        let serves = |backend| target.still_serves(&self.tables, service, backend);
        !serves(backend)
            && if is_translated {
                entry.protocol == Protocol::Udp || self.request.departed_backends.contains(&backend)
            } else {
                self.engine == Engine::Conntrack && !self.is_in_table(entry, serves)
            }
    }

    /// Whether the programs will see the entry's next request before conntrack does, and end it.
    fn meets_programs_first(&self, entry: &Entry) -> bool {
        self.request.has_helpers
            && entry.protocol == Protocol::Udp
            && entry.backend != entry.frontend
            && !entry.has_zone
            && is_frontend(&self.tables, &entry.frontend.into(), entry.protocol)
            && local_address(&self.tables, &entry.client.ip().into()).is_none()
    }

    /// Whether the entry belongs to a flow of the node that our own table translates, after netfilter.
    fn is_in_table(&self, entry: &Entry, serves: impl Fn(Peer) -> bool) -> bool {
        let (Peer { addr: src, port: src_port, .. }, Peer { addr: dst, port: dst_port, .. }) =
            (entry.client.into(), entry.frontend.into());
        let key = FlowKey {
            src,
            dst,
            src_port,
            dst_port,
            protocol: entry.protocol,
            hook: Hook::Egress,
            _pad: 0,
        };
        let backend = || {
            let Some(owner) = self.pins.map(&map::TUPLES)?.get(&key)? else { return Ok(None) };
            anyhow::Ok(
                self.pins.map(&map::FLOWS)?.get(&owner.flow)?.map(|it| it.translated.destination()),
            )
        };
        // The flows of layout 1 cannot be read until they are imported.
        local_address(&self.tables, &src).is_some()
            && (self.pins.has_earlier_version(&map::FLOWS)
                || backend().map_or(true, |it| it.is_some_and(serves)))
    }
}
