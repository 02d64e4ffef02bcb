//! Follows a flow's first packet through netfilter.
//!
//! Ingress notes its choice as *pending*. If egress sees the packet on its way to that backend, the
//! firewall has let it pass, and only then does the choice count. The flow is *recent* from then
//! on, which tells its next datagram, or its SYN sent again, from the first of another flow.

use crate::{
    base::{
        hash::mix,
        net::{Peer, Seconds},
    },
    choose::Claims,
    features::{socket::SocketCookie, tag::Tag},
    flow::{FlowKey, Seq},
    layout,
};

pub const PENDING_SLOTS: u32 = 4096;
const RECENT_BUCKETS: u32 = 8192;

layout! {
    /// Stands for a flow's tuple, and for the sequence number of its SYN.
    pub struct FlowDigest [8] {
        pub digest: u64,
    }
}

impl FlowDigest {
    /// The digest is seeded with a secret, so that no client can aim at another's slot.
    pub fn new(key: &FlowKey, syn: Seq, secret: u64) -> Self {
        let ports = u64::from(key.src_port.number) << 16 | u64::from(key.dst_port.number);
        let rest = (u64::from(syn.number) << 32 | ports).wrapping_add(key.protocol as u64);
        Self { digest: mix(mix(key.src.fold() ^ secret) ^ mix(key.dst.fold() ^ mix(rest))) }
    }

    /// For a socket of the node, whose packets have lost their frontend by the time egress sees them.
    pub fn of_socket(socket: SocketCookie, frontend: &Peer, secret: u64) -> Self {
        let own = mix(socket.cookie ^ secret);
        let whole = mix(own ^ frontend.addr.fold() ^ u64::from(frontend.port.number) << 48);
        Self { digest: whole << 32 | own & 0xffff_ffff }
    }

    pub fn has_socket_of(self, other: Self) -> bool {
        self.digest as u32 == other.digest as u32
    }

    pub fn slot(self) -> u32 {
        self.digest as u32 % PENDING_SLOTS
    }

    pub fn bucket(self) -> u32 {
        (self.digest >> 16) as u32 % RECENT_BUCKETS
    }

    /// As good as a random number, and the same for a first packet that is sent again.
    pub fn entropy(self) -> u32 {
        (self.digest >> 32) as u32
    }
}

layout! {
    /// The choice for a packet that is on its way through netfilter.
    pub struct Pending [104] {
        pub key: FlowKey,
        pub backend: Peer,
        pub claims: Claims,
        pub flow: FlowDigest,
        pub tag: Tag,
        pub masquerade: bool,
        /// True until the choice is committed.
        pub is_waiting: bool,
        pub _pad: [u8; 2],
    }
}

layout! {
    pub struct RecentFlow [8] {
        pub fingerprint: u32,
        pub last_seen: Seconds,
    }
}

/// One cache line.
#[repr(C)]
#[derive(Default)]
pub struct RecentFlows {
    pub flows: [RecentFlow; 8],
}

impl RecentFlows {
    /// Whether the flow was seen within `timeout`. If so, it is seen now.
    pub fn renew(&mut self, flow: FlowDigest, now: Seconds, timeout: Seconds) -> bool {
        let is_it = |it: &&mut RecentFlow| it.fingerprint == flow.entropy();
        let Some(known) = self.flows.iter_mut().find(is_it) else { return false };
        let is_recent = now.since(known.last_seen) < timeout;
        if is_recent && known.last_seen != now {
            known.last_seen = now;
        }
        is_recent
    }

    /// Whether every place has a flow that was seen within `timeout`, so that others may be missing.
    pub fn is_full(&self, now: Seconds, timeout: Seconds) -> bool {
        self.flows.iter().all(|it| it.fingerprint != 0 && now.since(it.last_seen) < timeout)
    }

    /// Takes the flow's earlier slot, or else that of the flow that has been silent longest.
    pub fn add(&mut self, flow: FlowDigest, now: Seconds) {
        // A minimum by arithmetic, since the verifier would follow each outcome of a branch.
        let mut best = 1u64 << 41;
        for (place, known) in self.flows.iter().enumerate() {
            let differs = (u64::from(known.fingerprint ^ flow.entropy()) + 0xffff_ffff) >> 32;
            let rank = differs << 40 | u64::from(known.last_seen.seconds) << 3 | place as u64;
            let gain = rank.wrapping_sub(best);
            best = best.wrapping_add(gain & (gain as i64 >> 48) as u64);
        }
        self.flows[best as usize % 8] = RecentFlow { fingerprint: flow.entropy(), last_seen: now };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_flow_stays_recent_while_others_come_and_go() {
        let flow = |number: u64| FlowDigest { digest: number << 32 };
        let (mut recent, timeout) = (RecentFlows::default(), Seconds::new(30));
        recent.add(flow(1), Seconds::new(100));
        for second in 101..200 {
            let now = Seconds::new(second);
            assert!(recent.renew(flow(1), now, timeout));
            assert!(!recent.renew(flow(second.into()), now, timeout));
            recent.add(flow(second.into()), now);
            assert!(recent.renew(flow(second.into()), now, timeout));
        }
        assert!(recent.is_full(Seconds::new(200), timeout));
        assert!(!recent.is_full(Seconds::new(225), timeout));
        assert!(!recent.renew(flow(1), Seconds::new(229), timeout));
        recent.add(flow(1), Seconds::new(229));
        assert!(recent.renew(flow(1), Seconds::new(230), timeout));
        assert_eq!(recent.flows.iter().filter(|it| it.fingerprint == 1).count(), 1);
    }
}
