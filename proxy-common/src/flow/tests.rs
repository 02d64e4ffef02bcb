use super::{
    Signal::{Ack, Fin, Reset, Syn, SynAck},
    *,
};
use crate::{
    base::net::{Protocol, Seconds},
    node::Timeouts,
};

const CLIENT: Step = Step::Dnat;
const BACKEND: Step = Step::ReverseDnat;

/// Who sends what, its sequence number, what follows it, and its acknowledgement.
type Sent = (Step, Signal, u32, u32, u32);

/// The client's SYN takes sequence number 100 and the backend's 500.
const HANDSHAKE: [Sent; 3] =
    [(CLIENT, Syn, 100, 101, 0), (BACKEND, SynAck, 500, 501, 101), (CLIENT, Ack, 101, 101, 501)];
const CLIENT_CLOSES: [Sent; 3] =
    [(CLIENT, Fin, 101, 102, 501), (BACKEND, Fin, 501, 502, 102), (CLIENT, Ack, 102, 102, 502)];

fn segment((_, signal, seq, next, ack): Sent) -> Segment {
    let [seq, next, ack] = [seq, next, ack].map(|number| Seq { number });
    Segment { seq, ack, next, signal, _pad: [0; 3] }
}

/// Tracks more packets, and checks for each that `track_usual` agrees with `track`.
fn continued(mut flow: Flow, packets: &[Sent]) -> Flow {
    for &sent in packets {
        let (before, mut short) = (flow, flow);
        flow.track(sent.0, &segment(sent), Seconds::new(1));
        let is_usual = short.track_usual(sent.0, &segment(sent), Seconds::new(1));
        assert_eq!(short, if is_usual { flow } else { before }, "{sent:?}");
    }
    flow
}

fn after(packets: &[Sent]) -> Flow {
    continued(Flow::default(), packets)
}

fn after_handshake(packets: &[Sent]) -> Flow {
    continued(after(&HANDSHAKE), packets)
}

fn timeout(flow: Flow) -> u32 {
    flow.timeout(&Timeouts::DEFAULT, Pressure::Low).seconds
}

#[test]
fn only_a_whole_handshake_establishes() {
    assert_eq!(after(&HANDSHAKE[..2]).phase(), Phase::Opening);
    assert_eq!(after(&[HANDSHAKE[0], HANDSHAKE[2]]).phase(), Phase::Opening);
    assert_eq!(after(&HANDSHAKE).phase(), Phase::Established);
    for blind in [500, 502, 1 << 30] {
        let flow = continued(after(&HANDSHAKE[..2]), &[(CLIENT, Ack, 101, 101, blind)]);
        assert_eq!(flow.phase(), Phase::Opening, "{blind}");
    }
    let refused = |ack| after(&[HANDSHAKE[0], (BACKEND, Reset, 0, 0, ack)]).phase();
    assert_eq!([101, 7].map(refused), [Phase::Closed, Phase::Opening]);
}

#[test]
fn fast_open_establishes_though_the_clients_first_ack_is_lost() {
    let flow = after(&[
        (CLIENT, Syn, 100, 201, 0),
        (BACKEND, SynAck, 500, 501, 201),
        (BACKEND, Fin, 501, 902, 201),
        (BACKEND, SynAck, 500, 501, 201),
        (CLIENT, Ack, 201, 201, 902),
    ]);
    assert_eq!(flow.phase(), Phase::HalfClosed);
}

#[test]
fn a_syn_ends_only_a_flow_that_is_over_or_a_first_attempt() {
    let syn_effect = |flow: Flow, seq| {
        flow.syn_effect(&segment((CLIENT, Syn, seq, seq + 1, 0)), Seconds::new(1))
    };
    // A SYN that comes again without its data is a repeat.
    let opening = after(&[(CLIENT, Syn, 100, 601, 0)]);
    assert_eq!(syn_effect(opening, 100), SynEffect::StaysIfServed);
    assert_eq!(syn_effect(opening, 600), SynEffect::Ends);
    assert_eq!(syn_effect(after(&HANDSHAKE), 600), SynEffect::Stays);
    assert_eq!(syn_effect(after_handshake(&CLIENT_CLOSES[..1]), 600), SynEffect::StaysIfServed);
    assert_eq!(syn_effect(after_handshake(&CLIENT_CLOSES), 100), SynEffect::Ends);
}

#[test]
fn a_second_connection_on_a_flow_that_stays_is_tracked() {
    const NEW: u32 = 1 << 30;
    let anew = |packets: [Sent; 3]| {
        packets
            .map(|(from, signal, seq, next, ack)| (from, signal, seq + NEW, next + NEW, ack + NEW))
    };
    let half_closed = [(BACKEND, Fin, 501, 502, 101), (CLIENT, Ack, 101, 101, 502)];
    for first in [&[][..], &half_closed, &CLIENT_CLOSES[..1]] {
        let second = continued(after_handshake(first), &anew(HANDSHAKE));
        assert_eq!((second.phase(), timeout(second)), (Phase::Established, 86400), "{first:?}");
        assert_eq!(continued(second, &anew(CLIENT_CLOSES)).phase(), Phase::Closed, "{first:?}");
    }
    // Late copies of the first handshake take nothing back.
    let flow = after_handshake(&[(CLIENT, Ack, 101, 901, 501), (BACKEND, Ack, 501, 901, 901)]);
    assert_eq!(continued(flow, &HANDSHAKE[..2]).request.next, flow.request.next);
}

#[test]
fn the_client_may_take_either_of_two_syn_cookies() {
    let answers = [HANDSHAKE[0], HANDSHAKE[1], (BACKEND, SynAck, 1 << 30, (1 << 30) + 1, 101)];
    for next in [501, (1 << 30) + 1] {
        let flow = continued(after(&answers), &[(CLIENT, Ack, 101, 101, next)]);
        assert_eq!(flow.phase(), Phase::Established, "{next}");
        assert_eq!(continued(flow, &[(BACKEND, Reset, next, next, 0)]).phase(), Phase::Closed);
    }
}

#[test]
fn a_fin_counts_once_it_is_acknowledged() {
    let phases = [1, 2, 3].map(|count| after_handshake(&CLIENT_CLOSES[..count]).phase());
    assert_eq!(phases, [Phase::Established, Phase::HalfClosed, Phase::Closed]);
}

#[test]
fn a_flow_outlasts_the_time_wait_of_a_backend_that_closed_first() {
    let first = [
        (BACKEND, Fin, 501, 502, 101),
        (CLIENT, Fin, 101, 102, 502),
        (BACKEND, Ack, 502, 502, 102),
    ];
    let at_once = [CLIENT_CLOSES[0], first[0], CLIENT_CLOSES[2], first[2]];
    let ended = [&CLIENT_CLOSES[..], &first, &at_once].map(after_handshake);
    assert_eq!(ended.map(timeout), [10, 65, 65]);
}

#[test]
fn a_reset_closes_behind_any_amount_of_unacknowledged_data() {
    assert_eq!(after_handshake(&[(BACKEND, Reset, 501, 501, 0)]).phase(), Phase::Closed);
    const END: u32 = 101 + (2 << 20);
    let upload =
        after_handshake(&[(CLIENT, Ack, END - 1000, END, 501), (CLIENT, Ack, 101, 1101, 501)]);
    for seq in [101, 1 << 20, END] {
        assert_eq!(continued(upload, &[(CLIENT, Reset, seq, seq, 0)]).phase(), Phase::Closed);
    }
}

#[test]
fn a_flow_whose_peer_has_vanished_lasts_minutes_and_an_idle_one_a_day() {
    let data = (CLIENT, Ack, 101, 201, 501);
    for (packets, seconds) in [
        (&[][..], 86400),
        (&[data], 300),
        (&[(BACKEND, Ack, 501, 601, 101)], 300),
        (&CLIENT_CLOSES[..1], 120),
        (&[(BACKEND, Fin, 501, 502, 101), (CLIENT, Fin, 101, 102, 502)], 120),
        (&[data, (BACKEND, Ack, 501, 501, 201)], 86400),
        // A retransmission of what has been acknowledged, and forged data that the backend disowns.
        (&[data, (BACKEND, Ack, 501, 501, 201), data], 86400),
        (&[(CLIENT, Ack, 9000, 9100, 501), (BACKEND, Ack, 501, 501, 101)], 86400),
    ] {
        assert_eq!(timeout(after_handshake(packets)), seconds, "{packets:?}");
    }
}

#[test]
fn forged_endings_close_nothing() {
    const FAR: u32 = 1 << 30;
    for forged in [
        &[(CLIENT, Reset, 102, 102, 0)][..],
        &[(CLIENT, Reset, 100, 100, 0)],
        &[(CLIENT, Ack, FAR, FAR, 7), (CLIENT, Reset, FAR, FAR, 0)],
        &[(CLIENT, Fin, 9000, 9001, 501), (BACKEND, Fin, 7000, 7001, 101)],
        &[(CLIENT, Fin, 9000, 9001, 7001), (BACKEND, Fin, 7000, 7001, 9001)],
        &[(CLIENT, Fin, FAR, FAR + 1, 501), (BACKEND, Fin, FAR, FAR + 1, FAR + 1)],
        &[(BACKEND, Ack, 7000, 7000, 9000), (CLIENT, Reset, 9000, 9000, 0)],
        &[(BACKEND, SynAck, 7000, 7001, 101), (BACKEND, Reset, 7001, 7001, 0)],
        &[(CLIENT, Syn, 9000, 9001, 0)],
        &[(CLIENT, Reset, 101, 101, 0), (CLIENT, Ack, 101, 111, 501)],
    ] {
        let twice = continued(after_handshake(forged), forged);
        assert_eq!(twice.phase(), Phase::Established, "{forged:?}");
    }
}

#[test]
fn tracking_recovers_from_data_that_it_missed_and_wraps_around() {
    let start = u32::MAX - 5;
    let at = |offset: u32| start.wrapping_add(offset);
    let flow = after(&[
        (CLIENT, Syn, start, at(1), 0),
        (BACKEND, SynAck, 500, 501, at(1)),
        // The first fragment of a segment of 3,000 bytes.
        (CLIENT, Ack, at(1), at(1001), 501),
        (BACKEND, Ack, 501, 601, at(3001)),
        (CLIENT, Reset, at(3001), at(3001), 0),
    ]);
    assert_eq!(flow.phase(), Phase::Closed);
}

#[test]
fn a_challenge_ack_is_a_collision_unless_the_tuple_was_ours() {
    let challenged = |tuple_state| {
        let packets =
            [HANDSHAKE[0], (BACKEND, Ack, 7000, 7000, 9000), (CLIENT, Reset, 9000, 9000, 0)];
        continued(Flow { tuple_state, ..Flow::default() }, &packets)
    };
    assert_eq!(challenged(TupleState::New).tuple_state, TupleState::Collided);
    let reused = continued(challenged(TupleState::Reused), &HANDSHAKE);
    assert_eq!((reused.tuple_state, reused.phase()), (TupleState::Reused, Phase::Established));
}

fn of_protocol(protocol: Protocol) -> Flow {
    Flow { original: FlowKey { protocol, ..FlowKey::default() }, ..Flow::default() }
}

#[test]
fn an_sctp_abort_needs_the_tag_of_the_association() {
    let phase_after_abort = |tag| {
        let packets =
            [(BACKEND, Ack, 2), (CLIENT, Ack, 1), (CLIENT, Ack, tag), (CLIENT, Reset, tag)];
        let packets = packets.map(|(step, signal, tag)| (step, signal, tag, tag, tag));
        continued(of_protocol(Protocol::Sctp), &packets).phase()
    };
    assert_eq!(
        [1, 2, 7].map(phase_after_abort),
        [Phase::Closed, Phase::Closed, Phase::Established]
    );
}

#[test]
fn pressure_shortens_no_established_flow() {
    for protocol in [Protocol::Tcp, Protocol::Udp, Protocol::Sctp] {
        let timeouts = |flow: Flow| {
            [Pressure::Low, Pressure::High].map(|it| flow.timeout(&Timeouts::DEFAULT, it))
        };
        let [usual, pressed] = timeouts(of_protocol(protocol));
        assert!(pressed < usual);
        let open = Half { progress: Progress::Open, last_seen: Seconds::new(9), ..Half::default() };
        let [usual, pressed] =
            timeouts(Flow { request: open, reply: open, ..of_protocol(protocol) });
        assert_eq!(pressed, usual);
    }
}

#[test]
fn an_encapsulated_flow_goes_by_the_client_alone_and_yields_to_pressure() {
    let encapsulated = Flow { kind: FlowKind::Encapsulated, ..Flow::default() };
    let [syn, _, ack] = HANDSHAKE;
    for (packets, phase, seconds) in [
        (&[syn][..], Phase::Opening, [60, 2]),
        (&[syn, ack], Phase::Established, [86400, 30]),
        // Another first node has seen the handshake.
        (&[ack], Phase::Established, [86400, 30]),
        (&[syn, (CLIENT, Ack, 1 << 31, 1 << 31, 0)], Phase::Opening, [60, 2]),
        (&[syn, ack, (CLIENT, Reset, 7, 7, 0)], Phase::Established, [86400, 30]),
        (&[syn, ack, (CLIENT, Reset, 101, 101, 0)], Phase::Closed, [10, 2]),
        (&[syn, ack, CLIENT_CLOSES[0]], Phase::HalfClosed, [60, 2]),
    ] {
        let flow = continued(encapsulated, packets);
        let timeouts =
            [Pressure::Low, Pressure::High].map(|it| flow.timeout(&Timeouts::DEFAULT, it));
        assert_eq!((flow.phase(), timeouts.map(|it| it.seconds)), (phase, seconds), "{packets:?}");
    }
}

#[test]
fn a_flow_of_version_1_goes_on_from_any_state_and_still_closes() {
    use v1::{Ending, Entry, State};
    let entry = |state, ack, next| Entry {
        state,
        ack: Seq { number: ack },
        next: Seq { number: next },
        ..Entry::default()
    };
    let imported = |request: Entry, reply: Entry| {
        let mut flow = Flow::default();
        flow.import(&request, &reply);
        flow
    };
    let (syn, open) = (entry(State::Opening, 100, 0), entry(State::Open, 101, 501));
    for (flow, rest) in [
        (imported(syn, Entry::default()), &HANDSHAKE[1..]),
        (imported(syn, open), &HANDSHAKE[2..]),
        (imported(entry(State::Open, 501, 101), open), &[]),
        // Both ends last sent a retransmission.
        (imported(entry(State::Open, 401, 51), entry(State::Open, 41, 451)), &HANDSHAKE[2..]),
    ] {
        let flow = continued(flow, rest);
        assert_eq!((flow.phase(), timeout(flow)), (Phase::Established, 86400));
        assert_eq!(continued(flow, &CLIENT_CLOSES).phase(), Phase::Closed);
    }
    let ended = |ending, end| {
        let request = Entry { ending, end: Seq { number: end }, ..entry(State::Open, 501, 101) };
        imported(request, open).phase()
    };
    assert_eq!(ended(Ending::Fin, 101), Phase::HalfClosed);
    assert_eq!(ended(Ending::Reset, 101), Phase::Closed);
    assert_eq!(ended(Ending::Reset, 9000), Phase::Established);
}
