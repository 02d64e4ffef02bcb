//! Which backend and which source port a flow gets, and when it gives them up.

use std::collections::BTreeSet;

use tests::{Family, Protocol, addresses::LAN};

use crate::{
    connection::Connection,
    rig::{FEW_PORTS, Hook, Rig, SERVICES, backend, families_and_protocols, outsider, pod},
    test_run::Verdict,
    wire::{ACK, FIN, Packet, RST, SYN, addresses},
};

#[test]
fn a_syn_on_a_closed_flow_chooses_again() {
    let rig = Rig::take();
    let endings: [fn(&Connection); 3] =
        [|it| it.close(), |it| it.client_sends(RST, 101, 0), |it| it.backend_sends(RST, 501, 0)];
    for family in Family::BOTH {
        for client in [pod(family), outsider(family)] {
            let frontend = SERVICES.alternating.cluster_ip(family);
            let mut old = Connection::open(&rig, client, frontend);
            for end in endings {
                end(&old);
                let new = Connection::open(&rig, client, frontend);
                assert_ne!(new.served.dst, old.served.dst);
                old = new;
            }
        }
    }
}

#[test]
fn a_retransmission_keeps_its_backend_and_a_new_attempt_does_not() {
    let rig = Rig::take();
    for (family, protocol) in families_and_protocols() {
        let first =
            Packet::new(protocol, outsider(family), SERVICES.alternating.cluster_ip(family));
        let served = rig.forward(&first);
        assert_eq!(rig.forward(&first), served);
        if protocol != Protocol::Udp {
            assert_ne!(rig.forward(&first.segment(SYN, 9000, 0)).dst, served.dst);
        }
    }
}

/// Both requests come from one client port, and reach one backend.
#[track_caller]
fn assert_told_apart(rig: &Rig, requests: [Packet; 2]) {
    let served = requests.each_ref().map(|request| rig.forward(request));
    assert_eq!(served[0].dst, served[1].dst);
    assert_ne!(served[0].src, served[1].src);
    for (request, served) in requests.iter().zip(served) {
        assert_eq!(rig.forward(&served.answer()), request.answer());
    }
}

#[test]
fn two_frontends_with_one_backend_get_distinct_replies() {
    let rig = Rig::take();
    for (family, protocol) in families_and_protocols() {
        for client in [pod(family), outsider(family)] {
            let frontends = [&SERVICES.web, &SERVICES.twin].map(|it| it.cluster_ip(family));
            assert_told_apart(&rig, frontends.map(|to| Packet::new(protocol, client, to)));
        }
    }
}

#[test]
fn a_direct_connection_moves_aside_if_a_flow_claims_its_tuple() {
    let rig = Rig::take();
    for (family, protocol) in families_and_protocols() {
        let (client, targets) = (pod(family), [SERVICES.web.cluster_ip(family), backend(family)]);
        assert_told_apart(&rig, targets.map(|to| Packet::new(protocol, client, to)));
    }
}

#[test]
fn a_flow_moves_aside_if_the_backend_has_a_connection_with_its_tuple() {
    let rig = Rig::take();
    for family in Family::BOTH {
        let client = pod(family);
        let direct = Connection::open(&rig, client, backend(family));
        let syn = Packet::new(Protocol::Tcp, client, SERVICES.web.cluster_ip(family));
        assert_eq!(rig.forward(&syn).ends(), direct.served.ends());

        // The backend challenges the SYN. The client's reset would end the direct connection.
        let challenge = rig.forward(&direct.served.answer().segment(ACK, 501, 101));
        assert_eq!(challenge.ends(), syn.answer().ends());
        rig.counting(&[("tuple_in_use", 1)], || {
            rig.expect(Verdict::Drop, Hook::Arriving, &syn.segment(RST, 101, 0).bytes())
        });
        direct.assert_carries_on();

        let retry = Connection::open(&rig, client, syn.dst);
        assert_ne!(retry.served.src, client);
        direct.assert_carries_on();
        retry.assert_carries_on();
    }
}

#[test]
fn source_ports_run_out_and_are_reused_right_after_a_close() {
    let rig = Rig::take();
    let node = &rig.tuned;
    for family in Family::BOTH {
        let frontend = node.node_port(&SERVICES.scarce, family);
        let open = |_| Connection::open(node, outsider(family), frontend);
        let held: Vec<_> = (0..FEW_PORTS).map(open).collect();
        let ports: BTreeSet<_> = held.iter().map(|it| it.served.src.port()).collect();
        assert_eq!(ports, (10000..10000 + FEW_PORTS).collect());

        let late = Packet::new(Protocol::Tcp, outsider(family), frontend);
        let other_client = Packet { src: LAN.nth(101).at(family, 5000), ..late.clone() };
        node.counting(&[("source_ports_exhausted", 2)], || {
            // The DNAT's ports run out for one client's address, and the SNAT's for all.
            node.expect(Verdict::Drop, Hook::Arriving, &late.bytes());
            let routed = node.expect(Verdict::Redirect, Hook::Arriving, &other_client.bytes());
            node.expect(Verdict::Drop, Hook::Forwarded, &routed);
        });
        held.iter().for_each(Connection::assert_carries_on);

        held[0].close();
        assert_eq!(node.exchange(&late).src, held[0].served.src);
        held[1..].iter().for_each(Connection::assert_carries_on);
    }
}

#[test]
fn a_reset_passes_to_a_backend_that_has_a_reused_port_in_time_wait() {
    let rig = Rig::take();
    let (node, family) = (&rig.tuned, Family::V4);
    let frontend = node.node_port(&SERVICES.waiting, family);
    for _ in 0..FEW_PORTS {
        let open = Connection::open(node, outsider(family), frontend);
        open.backend_sends(FIN | ACK, 501, 101);
        open.client_sends(FIN | ACK, 101, 502);
        open.backend_sends(ACK, 502, 102);
    }
    let syn = Packet::new(Protocol::Tcp, outsider(family), frontend).segment(SYN, 50, 0);
    let served = node.forward(&syn);
    assert_eq!(node.forward(&served.answer().segment(ACK, 502, 102)).ends(), syn.answer().ends());
    assert_eq!(node.forward(&syn.segment(RST, 102, 0)).ends(), served.ends());
    assert_eq!(node.exchange(&syn), served);
}

#[test]
fn maglev_gives_a_client_one_backend_at_any_node_and_address() {
    let rig = Rig::take();
    for family in Family::BOTH {
        let mut used = BTreeSet::new();
        for client in (150..174).map(|place| LAN.nth(place).at(family, 5000)) {
            let mut chosen = BTreeSet::new();
            for node in [&*rig, &rig.tuned] {
                let service = &SERVICES.hashed;
                for frontend in [node.node_port(service, family), service.load_balancer(family)] {
                    let syn = Packet::new(Protocol::Tcp, client, frontend);
                    chosen.insert(addresses(&node.run(Hook::Arriving, &syn.bytes()).1).1);
                }
            }
            assert_eq!(chosen.len(), 1, "{client} got {chosen:?}");
            used.append(&mut chosen);
        }
        let is_backend = |ip| SERVICES.hashed.endpoints.iter().any(|it| it.ips.get(family) == ip);
        assert!(used.len() >= 4 && used.iter().copied().all(is_backend), "{used:?}");
    }
}
