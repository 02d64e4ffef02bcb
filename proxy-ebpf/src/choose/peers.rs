//! The other ends of tunnels: the nodes of direct return, and IPsec's peers.

use proxy_common::{
    base::net::Addr,
    features::dsr::{Attendance, Peers},
    service::EndpointKey,
};

use crate::{
    kernel::{Kernel, Lookup, Single, longest_match},
    maps::{DSR, HOMES, IPSEC_PEERS, NAT, PEERS},
};

pub fn wants_direct_return() -> bool {
    DSR.value().is_some_and(|settings| settings.view().is_on)
}

/// Whether a policy may apply to packets for this address.
pub fn is_ipsec_peer(addr: &Addr) -> bool {
    NAT.value().is_some_and(|nat| nat.view().has_ipsec) && has_ipsec_policy(addr)
}

#[inline(never)]
pub fn has_ipsec_policy(addr: &Addr) -> bool {
    longest_match(&IPSEC_PEERS, addr.words()).is_some_and(|it| *it.view())
}

impl Peers for Kernel {
    fn home(self, backend: &EndpointKey) -> Option<Addr> {
        HOMES.copy_of(backend)
    }

    fn attendance(self, node: &Addr) -> Option<Attendance> {
        Some(PEERS.find(node)?.view().attendance)
    }

    fn is_ipsec_peer(self, addr: &Addr) -> bool {
        is_ipsec_peer(addr)
    }
}
