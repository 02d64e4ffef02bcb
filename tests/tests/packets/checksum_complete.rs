//! Packets that a network card has summed. If that sum goes stale, the stack logs a fault.
//!
//! These tests need Linux 6.12, and fail with "Invalid argument" before. A stale sum fails them
//! with "Bad message".

use tests::Protocol;

use crate::{
    rig::{Rig, SERVICES, families_and_protocols, pod},
    test_run::CHECKSUM_COMPLETE,
    translation::{check_fragments, check_icmp_errors, requests},
    wire::Packet,
};

#[test]
fn the_sum_of_the_packet_follows_every_rewrite() {
    let rig = Rig::take().with_flags(CHECKSUM_COMPLETE);
    for (family, protocol) in families_and_protocols() {
        for has_checksum in [true, protocol == Protocol::Tcp] {
            for request in requests(&rig, family, protocol) {
                let request = Packet { has_checksum, ..request };
                check_icmp_errors(&rig, &request);
                if protocol != Protocol::Sctp {
                    check_fragments(&rig, request);
                }
            }
        }
        rig.tuned.exchange(&Packet::new(protocol, pod(family), SERVICES.web.cluster_ip(family)));
    }
}
