//! The destinations that an IPsec policy may protect.

use proxy_common::base::net::Addr;

use crate::{
    kernel::{Single, longest_match},
    maps::{IPSEC_PEERS, SETTINGS},
};

/// Whether a policy may apply to packets for this address.
pub fn is_ipsec_peer(addr: &Addr) -> bool {
    SETTINGS.value().is_some_and(|it| it.view().nat.has_ipsec) && has_ipsec_policy(addr)
}

#[inline(never)]
pub fn has_ipsec_policy(addr: &Addr) -> bool {
    longest_match(&IPSEC_PEERS, addr.words()).is_some_and(|it| *it.view())
}
