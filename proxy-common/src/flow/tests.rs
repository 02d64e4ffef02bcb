use super::{Direction::*, Signal::*, *};
use crate::net::Protocol;

type Step = (Direction, Signal, u32, u32, u32);

/// The client's SYN takes sequence number 100 and the server's 500.
const HANDSHAKE: [Step; 3] =
    [(Request, Syn, 100, 101, 0), (Reply, SynAck, 500, 501, 101), (Request, Ack, 101, 101, 501)];

fn phase<'a>(steps: impl IntoIterator<Item = &'a Step>) -> Phase {
    let mut halves = [Flow::default(); 2];
    for &(direction, signal, seq, next, ack) in steps {
        let [seq, next, ack] = [seq, next, ack].map(|number| Seq { number });
        let segment = Segment { seq, ack, next, signal, _pad: [0; 3] };
        halves[direction as usize].observe(&segment, Seconds::new(1));
    }
    Phase::of(&halves[0], &halves[1])
}

fn after_handshake(steps: &[Step]) -> Phase {
    phase(HANDSHAKE.iter().chain(steps))
}

#[test]
fn only_a_whole_handshake_establishes() {
    assert_eq!(phase(&HANDSHAKE[..2]), Phase::Opening);
    assert_eq!(phase([&HANDSHAKE[0], &HANDSHAKE[2]]), Phase::Opening);
    assert_eq!(phase(&HANDSHAKE), Phase::Established);
    assert_eq!(phase(&[HANDSHAKE[0], (Reply, Reset, 0, 0, 101)]), Phase::Closed);
}

#[test]
fn a_syn_that_comes_again_without_its_data_is_a_repeat() {
    let syn = |seq, next| {
        let [seq, next] = [seq, next].map(|number| Seq { number });
        Segment { seq, next, signal: Syn, ..Segment::default() }
    };
    let mut request = Flow::default();
    request.observe(&syn(100, 601), Seconds::new(1));
    assert!(request.is_repeated_by(&syn(100, 101)));
    assert!(!request.is_repeated_by(&syn(600, 601)));
}

#[test]
fn a_fin_counts_once_it_is_acknowledged() {
    let close =
        [(Request, Fin, 101, 102, 501), (Reply, Fin, 501, 502, 102), (Request, Ack, 102, 102, 502)];
    assert_eq!(after_handshake(&close[..1]), Phase::Established);
    assert_eq!(after_handshake(&close[..2]), Phase::HalfClosed);
    assert_eq!(after_handshake(&close), Phase::Closed);
}

#[test]
fn a_genuine_reset_closes_even_behind_unacknowledged_data() {
    assert_eq!(after_handshake(&[(Reply, Reset, 501, 501, 0)]), Phase::Closed);
    let abort = [(Request, Ack, 101, 901, 501), (Request, Reset, 901, 901, 501)];
    assert_eq!(after_handshake(&abort), Phase::Closed);
}

#[test]
fn forged_endings_close_nothing() {
    for forged in [
        &[(Request, Reset, 102, 102, 0)][..],
        &[(Request, Reset, 100, 100, 0)],
        &[(Request, Ack, 1 << 30, 1 << 30, 7), (Request, Reset, 1 << 30, 1 << 30, 0)],
        &[(Request, Fin, 9000, 9001, 501), (Reply, Fin, 7000, 7001, 101)],
        &[(Request, Syn, 9000, 9001, 0)],
        &[(Request, Reset, 101, 101, 0), (Request, Ack, 101, 111, 501)],
    ] {
        assert_eq!(after_handshake(forged), Phase::Established, "{forged:?}");
    }
}

#[test]
fn a_blind_ack_does_not_complete_a_handshake() {
    let ack = |number| Segment { ack: Seq { number }, signal: Ack, ..Segment::default() };
    let mut reply = Flow::default();
    assert!(!reply.is_acknowledged_by(&ack(0)));
    reply.observe(&Segment { next: Seq { number: 501 }, ..ack(101) }, Seconds::new(1));
    assert_eq!(
        [501, 502, 1 << 30].map(|it| reply.is_acknowledged_by(&ack(it))),
        [true, false, false]
    );
}

#[test]
fn an_sctp_abort_needs_the_tag_of_the_association() {
    let phase_after_abort = |number| {
        let tagged = |signal, number| {
            let tag = Seq { number };
            Segment { seq: tag, ack: tag, next: tag, signal, _pad: [0; 3] }
        };
        let to = FlowKey { protocol: Protocol::Sctp, ..FlowKey::default() };
        let [mut request, mut reply] = [Flow { to, ..Flow::default() }; 2];
        reply.observe(&tagged(Ack, 2), Seconds::new(1));
        for segment in [tagged(Ack, 1), tagged(Ack, number), tagged(Reset, number)] {
            request.observe(&segment, Seconds::new(1));
        }
        Phase::of(&request, &reply)
    };
    assert_eq!(
        [1, 2, 7].map(phase_after_abort),
        [Phase::Closed, Phase::Closed, Phase::Established]
    );
}

#[test]
fn a_crowded_table_keeps_established_flows_as_long() {
    for protocol in [Protocol::Tcp, Protocol::Udp, Protocol::Sctp] {
        let timeout = |phase: Phase, crowded| phase.timeout(protocol, &Timeouts::DEFAULT, crowded);
        assert_eq!(timeout(Phase::Established, true), timeout(Phase::Established, false));
        assert!(timeout(Phase::Opening, true) < timeout(Phase::Opening, false));
    }
}
