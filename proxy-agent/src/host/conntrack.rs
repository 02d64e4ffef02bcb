//! The entries of netfilter's conntrack.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    ops::ControlFlow,
};

use proxy_common::{
    base::{
        drop::DropReason,
        net::{Family, Protocol, Seconds},
    },
    features::conntrack::{Status, TcpFlags, TcpState},
    flow::{FlowKey, Phase},
    node::Occupancy,
};

use super::{
    netlink::{self, Attributes, attribute, nested, number},
    nftables::{attributes, number_of},
    sysctl,
};

const UPDATE: u16 = (libc::NFNL_SUBSYS_CTNETLINK << 8) as u16;
const GET: u16 = (libc::NFNL_SUBSYS_CTNETLINK << 8 | 1) as u16;
const DELETE: u16 = (libc::NFNL_SUBSYS_CTNETLINK << 8 | 2) as u16;
const GET_STATISTICS: u16 = (libc::NFNL_SUBSYS_CTNETLINK << 8 | 4) as u16;

// The attributes of the kernel's `nfnetlink_conntrack.h`.
const ORIGINAL: u16 = 1;
const REPLY: u16 = 2;
const STATUS: u16 = 3;
const PROTOCOL_INFO: u16 = 4;
const TIMEOUT: u16 = 7;
const ID: u16 = 12;
const ZONE: u16 = 18;
const FILTER: u16 = 25;
const STATUS_MASK: u16 = 26;
const TCP_FLAGS: [u16; 2] = [4, 5];

pub struct Entry {
    pub protocol: Protocol,
    pub client: SocketAddr,
    pub frontend: SocketAddr,
    pub backend: SocketAddr,
    /// The client as the backend sees it.
    pub source: SocketAddr,
    pub has_zone: bool,
    status: Status,
    tcp: Option<TcpState>,
    /// The flags that either direction has.
    tcp_flags: TcpFlags,
    expires_in: Seconds,
    /// The start of a netlink message about this entry.
    key: Vec<u8>,
}

/// Visits the entries that translate a destination.
pub fn scan(visit: impl FnMut(Entry) -> ControlFlow<()>) -> io::Result<()> {
    scan_with(Status::DNAT, visit)
}

fn scan_with(status: Status, visit: impl FnMut(Entry) -> ControlFlow<()>) -> io::Result<()> {
    scan_filtered(&[vec![0; 4], number(STATUS, status.0), number(STATUS_MASK, status.0)], visit)
}

pub fn scan_unanswered(visit: impl FnMut(Entry) -> ControlFlow<()>) -> io::Result<()> {
    scan_filtered(
        &[vec![0; 4], number(STATUS, 0), number(STATUS_MASK, Status::SEEN_REPLY.0)],
        visit,
    )
}

pub fn scan_udp(mut visit: impl FnMut(Entry) -> ControlFlow<()>) -> io::Result<()> {
    const BY_PROTOCOL: u32 = 1 << 3;
    let udp = nested(ORIGINAL, &[nested(2, &[attribute(1, &[Protocol::Udp as u8])])]);
    let filter = nested(FILTER, &[attribute(1, &BY_PROTOCOL.to_ne_bytes())]);
    Family::ALL.into_iter().try_for_each(|family| {
        scan_filtered(&[header(family), udp.clone(), filter.clone()], &mut visit)
    })
}

fn scan_filtered(
    query: &[Vec<u8>],
    mut visit: impl FnMut(Entry) -> ControlFlow<()>,
) -> io::Result<()> {
    netlink::scan(libc::NETLINK_NETFILTER, GET, &query.concat(), |body| {
        Entry::decode(body).map_or(ControlFlow::Continue(()), &mut visit)
    })
}

fn header(family: Family) -> Vec<u8> {
    vec![number_of(family) as u8, 0, 0, 0]
}

fn tuple(kind: u16, key: &FlowKey) -> Vec<u8> {
    let ends = [key.source(), key.destination()].map(SocketAddr::from);
    let address = |side: u16| match ends[usize::from(side)].ip() {
        IpAddr::V4(ip) => attribute(1 + side, &ip.octets()),
        IpAddr::V6(ip) => attribute(3 + side, &ip.octets()),
    };
    let port = |side: u16| attribute(2 + side, &ends[usize::from(side)].port().to_be_bytes());
    let transport = [attribute(1, &[key.protocol as u8]), port(0), port(1)];
    nested(kind, &[nested(1, &[address(0), address(1)]), nested(2, &transport)])
}

/// The start of a message about the entry that has this tuple, in either direction.
fn key_of(key: &FlowKey) -> Vec<u8> {
    [header(key.dst.family()), tuple(ORIGINAL, key)].concat()
}

/// Gives a UDP flow an entry that translates nothing, unless it has one.
pub fn add_untranslated(key: &FlowKey, timeout: Seconds) -> io::Result<()> {
    let body = [
        key_of(key),
        tuple(REPLY, &key.answer()),
        number(TIMEOUT, timeout.seconds),
        number(STATUS, Status::CONFIRMED.0 | Status::SEEN_REPLY.0),
    ];
    let flags = libc::NLM_F_CREATE | libc::NLM_F_EXCL;
    match netlink::request(libc::NETLINK_NETFILTER, UPDATE, flags, &body.concat()) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        result => result,
    }
}

/// How many first packets conntrack has dropped, of any kind of traffic.
pub fn drops() -> io::Result<[(DropReason, u64); 2]> {
    const INSERT_FAILED: u16 = 9;
    const DROPPED: u16 = 10;
    let processors = netlink::dump(libc::NETLINK_NETFILTER, GET_STATISTICS, &[0; 4])?;
    let total = |kind| {
        processors.iter().filter_map(|it| attributes(it).number(kind)).map(u64::from).sum::<u64>()
    };
    // A packet for which NAT has found no free tuple is in both counters.
    let (all, clashes) = (total(DROPPED), total(INSERT_FAILED));
    Ok([
        (DropReason::ConntrackFull, all.saturating_sub(clashes)),
        (DropReason::SourcePortsExhausted, clashes),
    ])
}

/// Whether any connection would break without its translation.
pub fn has_live_entry(is_relevant: impl Fn(Family) -> bool) -> io::Result<bool> {
    let mut found = false;
    scan(|entry| {
        found = entry.phase() != Phase::Closed && is_relevant(Family::of(entry.client.ip()));
        if found { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    })?;
    Ok(found)
}

/// Sets and clears flags on both sides of a TCP entry.
fn flags(set: TcpFlags, cleared: &[TcpFlags]) -> Vec<u8> {
    let mask = cleared.iter().fold(set.0, |all, it| all | it.0);
    nested(PROTOCOL_INFO, &[nested(1, &TCP_FLAGS.map(|side| attribute(side, &[set.0, mask])))])
}

/// Has one TCP entry accept segments beyond its window.
pub fn make_liberal(key: &FlowKey, cleared: &[TcpFlags]) -> io::Result<()> {
    request(&key_of(key), UPDATE, &[flags(TcpFlags::BE_LIBERAL, cleared)])
}

/// Closes the entry of an open connection, if it is liberal. One that is not belongs to a later
/// connection.
pub fn close(key: &FlowKey) -> io::Result<()> {
    let entry = match netlink::get(libc::NETLINK_NETFILTER, GET, &key_of(key)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        body => Entry::decode(&body?),
    };
    let is_open = |it: &Entry| {
        it.tcp == Some(TcpState::ESTABLISHED) && it.tcp_flags.has(TcpFlags::BE_LIBERAL)
    };
    let Some(entry) = entry.filter(is_open) else { return Ok(()) };
    let state = nested(PROTOCOL_INFO, &[nested(1, &[attribute(1, &[TcpState::CLOSE.0])])]);
    request(
        &entry.key,
        UPDATE,
        &[state, number(TIMEOUT, setting("tcp_timeout_close").unwrap_or(10))],
    )
}

/// Lets the entries that may have missed segments do without the programs: the liberal ones, or
/// with `all` every open one. Each then treats all data as acknowledged, accepts any reset, and
/// gets the timeout of its state. An entry that has missed nothing checks resets again from its
/// next segment on.
pub fn relax_tcp_tracking(
    all: bool,
    timeout: impl Fn(TcpState) -> Option<Seconds>,
) -> io::Result<()> {
    let change =
        flags(TcpFlags::BE_LIBERAL, &[TcpFlags::DATA_UNACKNOWLEDGED, TcpFlags::MAXACK_SET]);
    let mut outcome = Ok(());
    scan_with(Status::ASSURED, |entry| {
        let may_have_gap = all || entry.tcp_flags.has(TcpFlags::BE_LIBERAL);
        if let Some(state) = entry.tcp.filter(|state| may_have_gap && !state.has_ended()) {
            let left =
                timeout(state).filter(|_| entry.tcp_flags.has(TcpFlags::DATA_UNACKNOWLEDGED));
            let left = left.map(|it| number(TIMEOUT, it.seconds)).unwrap_or_default();
            outcome = request(&entry.key, UPDATE, &[change.clone(), left]);
        }
        if outcome.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    outcome
}

/// An entry that has gone needs nothing.
fn request(key: &[u8], kind: u16, attributes: &[Vec<u8>]) -> io::Result<()> {
    match netlink::request(libc::NETLINK_NETFILTER, kind, 0, &[key, &attributes.concat()].concat())
    {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

/// One of the `nf_conntrack_*` sysctls.
pub fn setting(name: &str) -> Option<u32> {
    sysctl::read(&format!("netfilter/nf_conntrack_{name}"))
}

/// How full conntrack's table is, counting untranslated entries too.
pub fn occupancy() -> Option<Occupancy> {
    let used = setting("count")?;
    Some(Occupancy { used, limit: setting("max")? })
}

impl Entry {
    fn decode(body: &[u8]) -> Option<Self> {
        let (header, attributes) = netlink::split::<[u8; 4]>(body)?;
        let attributes = Attributes(attributes);
        let (original, reply) = (attributes.nested(ORIGINAL), attributes.nested(REPLY));
        // Each tuple has its addresses, two for either family, and then its protocol and ports.
        let end = |tuple: Attributes, side: u16| {
            let ip = tuple.nested(1).address(1 + side).or(tuple.nested(1).address(3 + side))?;
            Some(SocketAddr::new(ip, u16::from_be_bytes(tuple.nested(2).get(2 + side)?)))
        };
        let tcp = attributes.nested(PROTOCOL_INFO).nested(1);
        let flags = TCP_FLAGS.map(|side| tcp.get::<u8>(side).unwrap_or(0));
        let copy = |kind| attributes.bytes(kind).map(|it| attribute(kind, it)).unwrap_or_default();
        Some(Self {
            protocol: bytemuck::checked::try_cast(original.nested(2).get::<u8>(1)?).ok()?,
            client: end(original, 0)?,
            frontend: end(original, 1)?,
            backend: end(reply, 0)?,
            source: end(reply, 1)?,
            has_zone: attributes.bytes(ZONE).or(original.bytes(3)).is_some(),
            status: Status(attributes.number(STATUS)?),
            tcp: tcp.get(1).map(TcpState),
            tcp_flags: TcpFlags(flags[0] | flags[1]),
            expires_in: Seconds::new(attributes.number(TIMEOUT).unwrap_or(0)),
            key: [header.to_vec(), nested(ORIGINAL, &[original.0.to_vec()]), copy(ZONE), copy(ID)]
                .concat(),
        })
    }

    pub fn phase(&self) -> Phase {
        match self.tcp {
            Some(TcpState::ESTABLISHED) => Phase::Established,
            Some(TcpState::FIN_WAIT | TcpState::CLOSE_WAIT | TcpState::LAST_ACK) => {
                Phase::HalfClosed
            }
            Some(state) if state.has_ended() => Phase::Closed,
            None if self.status.has(Status::ASSURED) => Phase::Established,
            None if self.status.has(Status::SEEN_REPLY) => Phase::Answered,
            _ => Phase::Opening,
        }
    }

    /// A lower bound on the time since the last packet, which conntrack does not record. It is the
    /// elapsed part of the shortest timeout that the entry can have had.
    pub fn idle(&self, timeout: &mut impl FnMut(&'static str) -> Option<u32>) -> Seconds {
        let of_state = match self.tcp {
            None if self.protocol == Protocol::Sctp => "sctp_timeout_established",
            None if self.status.has(Status::ASSURED) => "udp_timeout_stream",
            None => "udp_timeout",
            Some(TcpState::SYN_RECEIVED) => "tcp_timeout_syn_recv",
            Some(TcpState::ESTABLISHED) => "tcp_timeout_established",
            Some(TcpState::FIN_WAIT) => "tcp_timeout_fin_wait",
            Some(TcpState::CLOSE_WAIT) => "tcp_timeout_close_wait",
            Some(TcpState::LAST_ACK) => "tcp_timeout_last_ack",
            Some(TcpState::TIME_WAIT) => "tcp_timeout_time_wait",
            Some(TcpState::CLOSE) => "tcp_timeout_close",
            Some(_) => "tcp_timeout_syn_sent",
        };
        let shorter = match self.protocol {
            Protocol::Tcp => "tcp_timeout_unacknowledged",
            Protocol::Udp => "udp_timeout",
            Protocol::Sctp => "sctp_timeout_closed",
        };
        let passed =
            [of_state, shorter].map(|it| timeout(it)?.checked_sub(self.expires_in.seconds));
        // The kernel rounds what remains down.
        Seconds::new(passed.into_iter().flatten().min().unwrap_or(0).saturating_sub(1))
    }

    pub fn delete(&self) -> io::Result<()> {
        request(&self.key, DELETE, &[])
    }
}

/// Reads each of conntrack's timeouts once, for [`Entry::idle`].
pub fn timeouts() -> impl FnMut(&'static str) -> Option<u32> {
    let mut known = std::collections::HashMap::new();
    move |name| *known.entry(name).or_insert_with(|| setting(name))
}
