use core::net::IpAddr;

use super::{cell::*, *};
use crate::{
    base::net::{Port, Protocol},
    features::conntrack::{Entry, TcpFlags},
    flow::{FlowKey, Seq, Signal},
};

/// Enough round trips for a lease.
const LONG: u32 = THRESHOLD as u32 + 12;

/// A flow's two directions, and the stack between the hooks.
struct Model {
    protocol: Protocol,
    places: [FlowHash; 2],
    cells: [Cell; 2],
    now: Moment,
    is_eligible: [bool; 2],
    /// Whether packets get to egress at all.
    is_forwarded: [bool; 2],
    has_gap: bool,
}

impl Model {
    fn open(protocol: Protocol) -> Self {
        let [src, dst] = ["10.0.0.1", "10.0.0.2"].map(|ip| ip.parse::<IpAddr>().unwrap().into());
        let key = FlowKey { src, dst, dst_port: Port::new(80), protocol, ..FlowKey::default() };
        let mut model = Self {
            protocol,
            places: [FlowHash::of(&key), FlowHash::of_answer(&key)],
            cells: Default::default(),
            // The cells' short clock wraps around during each test.
            now: Moment { units: u32::MAX - 100 },
            is_eligible: [true; 2],
            is_forwarded: [true; 2],
            has_gap: false,
        };
        if protocol == Protocol::Tcp {
            assert_eq!(
                [model.send(0, Signal::Syn), model.send(1, Signal::SynAck)],
                [Handling::Stack; 2]
            );
        }
        model
    }

    fn send(&mut self, side: usize, signal: Signal) -> Handling {
        let (flow_hash, other, now) = (self.places[side], 1 - side, self.now);
        let (handling, cell) = self.cells[side].admit(flow_hash, signal, now);
        self.cells[side] = cell;
        self.has_gap |= handling == Handling::Lease && self.protocol == Protocol::Tcp;
        if handling == Handling::Sample && self.is_forwarded[side] {
            let Self { protocol, has_gap, .. } = *self;
            let result = SampleResult { protocol, is_eligible: self.is_eligible[side], has_gap };
            let reverse = Some(self.cells[other]).filter(|it| it.is_for(self.places[other]));
            let lease = Cell::new(flow_hash, Stage::Leased).until(now.plus_lease_time());
            self.cells[side] = cell.after_sample(flow_hash, reverse, result, now).unwrap_or(lease);
            if result.is_eligible {
                self.cells[other] = self.cells[other].start_sampling(self.places[other]);
            }
        }
        handling
    }

    /// How many packets of some round trips go by the stack alone, as samples, and by a lease.
    fn talk(&mut self, rounds: u32) -> [u32; 3] {
        let signal = if self.protocol == Protocol::Tcp { Signal::Ack } else { Signal::Datagram };
        let mut counts = [0; 3];
        (0..2 * rounds).for_each(|turn| counts[self.send(turn as usize % 2, signal) as usize] += 1);
        counts
    }

    fn wait(&mut self, units: u32) {
        self.now.units = self.now.units.wrapping_add(units);
    }
}

#[test]
fn a_short_flow_is_only_counted_and_a_long_one_is_sampled_once_a_lease() {
    assert!(u64::from(Moment::MOST_LEFT) << 24 < 1_000_000_000);
    for protocol in [Protocol::Tcp, Protocol::Udp] {
        let mut flow = Model::open(protocol);
        assert_eq!(flow.talk(THRESHOLD.into()), [2 * u32::from(THRESHOLD), 0, 0]);
        flow.talk(4);
        for _ in 0..5 {
            flow.wait(Moment::LEASE_TIME - 1);
            assert_eq!(flow.talk(100), [0, 0, 200]);
            flow.wait(1);
            assert_eq!(flow.talk(100), [0, 2, 198]);
        }
    }
}

#[test]
fn only_data_and_acks_use_a_lease() {
    for signal in [Signal::Syn, Signal::SynAck, Signal::Fin, Signal::Reset, Signal::None] {
        let mut flow = Model::open(Protocol::Tcp);
        flow.talk(LONG);
        assert_ne!(flow.send(0, signal), Handling::Lease);
    }
}

#[test]
fn tcp_is_leased_in_both_directions_or_in_neither_and_tries_again() {
    for (side, is_forwarded) in [(0, true), (1, true), (0, false), (1, false)] {
        let mut flow = Model::open(Protocol::Tcp);
        (flow.is_eligible[side], flow.is_forwarded[side]) = (false, is_forwarded);
        for _ in 0..10 {
            let [_, samples, leased] = flow.talk(500);
            assert!(leased == 0 && samples <= 3 * u32::from(MAX_SAMPLES), "{samples} {leased}");
            flow.wait(17);
        }
        (flow.is_eligible, flow.is_forwarded) = ([true; 2], [true; 2]);
        for _ in 0..Moment::LEASE_TIME {
            flow.talk(5);
            flow.wait(1);
        }
        flow.talk(5);
        assert_eq!(flow.talk(10), [0, 0, 20]);
    }
}

#[test]
fn every_packet_is_sampled_once_conntrack_has_missed_any() {
    for is_eligible in [[false, true], [true, false], [false, false]] {
        let mut flow = Model::open(Protocol::Tcp);
        flow.talk(LONG);
        flow.is_eligible = is_eligible;
        for _ in 0..2 {
            flow.wait(Moment::LEASE_TIME);
            assert_eq!(flow.talk(500)[0], 0);
        }
        flow.wait(Moment::LEASE_TIME);
        assert_eq!(flow.talk(500), [0, 1000, 0]);
    }
}

#[test]
fn no_flow_takes_the_cell_of_a_live_lease() {
    let mut flow = Model::open(Protocol::Tcp);
    flow.talk(LONG);
    let (cell, other_syn) = (flow.cells[0], FlowHash { hash: !flow.places[0].hash });
    assert_eq!(cell.admit(other_syn, Signal::Syn, flow.now), (Handling::Stack, cell));
    assert_eq!(cell.admit(other_syn, Signal::Ack, flow.now), (Handling::Sample, cell));
    assert!(cell.admit(other_syn, Signal::Syn, flow.now.plus_lease_time()).1.is_for(other_syn));
}

#[test]
fn one_of_two_busy_flows_gets_their_cell_and_then_the_other() {
    for (protocol, signal) in [(Protocol::Tcp, Signal::Ack), (Protocol::Udp, Signal::Datagram)] {
        let mut flow = Model::open(protocol);
        let rivals = flow.places.map(|flow_hash| FlowHash { hash: flow_hash.hash ^ 1 << 63 });
        let intrude = |flow: &mut Model| {
            flow.cells =
                [0, 1].map(|side| flow.cells[side].admit(rivals[side], signal, flow.now).1);
        };
        for _ in 0..LONG {
            flow.talk(1);
            flow.wait(1);
            intrude(&mut flow);
        }
        assert_eq!(flow.talk(1), [0, 0, 2]);
        flow.wait(Moment::LEASE_TIME);
        intrude(&mut flow);
        assert!(flow.cells[0].is_for(rivals[0]));
    }
}

#[test]
fn an_entry_keeps_its_long_timeout_unless_data_awaits_its_ack() {
    let [established, close_wait, unacknowledged] = [86400, 60, 300].map(Seconds::new);
    let settings =
        OffloadSettings { established, close_wait, unacknowledged, ..Default::default() };
    assert_eq!(settings.timeout(TcpState::ESTABLISHED, false), Some(established));
    assert_eq!(settings.timeout(TcpState::ESTABLISHED, true), Some(unacknowledged));
    assert_eq!(settings.timeout(TcpState::CLOSE_WAIT, true), Some(close_wait));
    assert_eq!(settings.timeout(TcpState::TIME_WAIT, false), None);
}

#[test]
fn the_directions_of_a_translated_flow_have_two_slots() {
    let [client, frontend, backend] =
        ["10.0.0.1", "10.96.0.1", "10.0.0.2"].map(|ip| ip.parse::<IpAddr>().unwrap().into());
    for src_port in (32768..=u16::MAX).map(Port::new) {
        let to = |dst, port| FlowKey {
            src: client,
            src_port,
            dst,
            dst_port: Port::new(port),
            ..FlowKey::default()
        };
        for port in [80, 443, 30080] {
            let (request, answer) = (to(frontend, port), to(backend, 8080));
            assert_ne!(FlowHash::of(&request).lease(), FlowHash::of_answer(&answer).lease());
        }
    }
}

#[test]
fn a_syn_after_a_reset_ends_the_earlier_entry_once() {
    let mut flow = Model::open(Protocol::Tcp);
    flow.talk(LONG);
    flow.cells[0] = flow.cells[0].reset(flow.places[0], flow.now);
    assert_eq!(flow.send(0, Signal::Ack), Handling::Stack);
    flow.wait(10 * Moment::LEASE_TIME);
    assert_eq!([(); 2].map(|()| flow.send(0, Signal::Syn)), [Handling::Reopen, Handling::Stack]);
}

#[test]
fn no_lease_takes_a_connection_2_gib_past_the_acknowledgement_that_checks_its_resets() {
    let max_ack = Seq { number: u32::MAX - 5 };
    let needs = |flags: u8, ahead: u32| {
        let entry = Entry { tcp_flags: [TcpFlags(flags); 2], max_ack, ..Entry::default() };
        Change::needed_by(&entry, Seq { number: max_ack.number.wrapping_add(ahead) })
    };
    let (liberal, checks) = (TcpFlags::BE_LIBERAL.0, TcpFlags::MAXACK_SET.0);
    assert_eq!(needs(checks, 0), Some(Change::BeLiberal));
    assert_eq!(needs(liberal | checks, LEASE_BYTES - 1), None);
    assert_eq!(needs(liberal | checks, u32::MAX), None);
    assert_eq!(needs(liberal | checks, LEASE_BYTES), Some(Change::ForgetAcks));
    assert_eq!(needs(liberal, LEASE_BYTES), None);

    let lease = Lease { first: max_ack, ..Lease::default() };
    let reaches = |ahead: u32| lease.reaches(Seq { number: max_ack.number.wrapping_add(ahead) });
    assert!(reaches(u32::MAX) && reaches(LEASE_BYTES - 1) && !reaches(LEASE_BYTES));
}
