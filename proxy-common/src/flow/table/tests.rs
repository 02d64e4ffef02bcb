extern crate std;

use core::{cell::RefCell, net::IpAddr};
use std::{boxed::Box, collections::BTreeSet, rc::Rc, vec::Vec};

use super::{
    model::{Cpu, Machine, Program, race},
    *,
};
use crate::{
    base::net::{Addr, Port, Seconds},
    flow::{Close, FlowKind, Half, Hook, Masquerade, Progress, Step, TupleState},
};

const SEEDS: u64 = 1500;

fn addr(last: u8) -> Addr {
    IpAddr::from([192, 0, 2, last]).into()
}

fn ports(first: u16, last: u16) -> PortRange {
    PortRange { first: Port::new(first), last: Port::new(last) }
}

/// A machine with few ids, so that they are soon reused.
fn machine(seed: u64, range: PortRange) -> Rc<RefCell<Machine>> {
    let settings = FlowSettings { ids: 64, capacity: 32, spare_ports: range, ..Default::default() };
    let now = Seconds::new(100);
    Rc::new(RefCell::new(Machine {
        settings,
        preferred_ports: range,
        seed,
        now,
        ..Machine::default()
    }))
}

const NODE: u8 = 1;
const BACKEND: u8 = 2;

/// A client's packet for a NodePort.
fn request(client: u8) -> FlowKey {
    let (src_port, dst_port) = (Port::new(40000), Port::new(30080));
    FlowKey { src: addr(100 + client), dst: addr(NODE), src_port, dst_port, ..FlowKey::default() }
}

/// Finds a packet's flow, and checks that it is not another client's.
fn find<'a>(cpu: Cpu<'a>, client: u8, packet: &FlowKey) -> Option<(Translation, model::Place<'a>)> {
    let mut found = Translation::default();
    let record = found.find(cpu, packet)?;
    let inner = match found.step {
        Step::Snat => packet.src,
        Step::Dnat => found.to.src,
        _ => found.to.dst,
    };
    assert!(found.step == Step::ReverseSnat || inner == request(client).src, "{found:?}");
    Some((found, record))
}

/// Takes a request through both hooks, and returns it as the backend gets it.
fn forward(cpu: Cpu, client: u8) -> Result<FlowKey, DropReason> {
    let (original, mut search) = (request(client), Search::default());
    if find(cpu, client, &original).is_none() {
        let mut draft = Flow::default();
        draft.reset(&original, FlowKind::Forwarded, cpu.now());
        (draft.translated.dst, draft.translated.dst_port) = (addr(BACKEND), Port::new(8080));
        draft.masquerade = Masquerade::Pending;
        open(cpu, cpu, &mut draft, SourcePort::Replaced, &mut search)?;
    }
    let (routed, _) = find(cpu, client, &original).ok_or(DropReason::Changing)?;
    let routed = FlowKey { hook: Hook::Egress, ..routed.to };
    let (mut sent, _) = find(cpu, client, &routed).ok_or(DropReason::Changing)?;
    if !sent.is_complete {
        sent.to.src = addr(NODE);
        masquerade(cpu, cpu, &mut sent, &mut search)?;
    }
    assert_eq!(sent.to.src, addr(NODE));
    Ok(FlowKey { hook: Hook::Egress, ..sent.to })
}

/// Takes the backend's answer back through both hooks.
fn assert_answered(cpu: Cpu, client: u8, sent: &FlowKey) {
    let (routed, _) = find(cpu, client, &sent.answer()).expect("no flow at ingress");
    let routed = FlowKey { hook: Hook::Egress, ..routed.to };
    let (delivered, _) = find(cpu, client, &routed).expect("no flow at egress");
    assert_eq!(delivered.to, request(client).answer());
}

fn change(cpu: Cpu, client: u8, change: impl FnOnce(&mut Flow)) {
    if let Some((found, record)) = find(cpu, client, &request(client)) {
        found.update(record, change);
    }
}

fn establish(flow: &mut Flow) {
    (flow.request.progress, flow.reply.progress) = (Progress::Open, Progress::Open);
}

/// Both FINs are acknowledged. Like a real connection, it closes only once.
fn close(backend: Close) -> impl FnOnce(&mut Flow) {
    move |flow| {
        let half = Half { progress: Progress::Open, close: Close::Passive, ..flow.request };
        if flow.reply.close == Close::None {
            (flow.request, flow.reply) = (half, Half { close: backend, ..half });
        }
    }
}

fn succeed(cpu: Cpu, client: u8) {
    if let Some((found, _)) = find(cpu, client, &request(client)) {
        supersede(cpu, found.owner).expect("no lock is held for long");
    }
}

/// Runs the collector's timer until a pass, if one is due, has ended.
fn collect(cpu: Cpu, sweep: &mut Sweep) {
    sweep.run(cpu, cpu);
    while sweep.is_in_pass {
        sweep.run(cpu, cpu);
    }
}

#[test]
fn two_processors_that_open_one_flow_lose_no_packet() {
    for seed in 0..SEEDS {
        let (machine, sent) = (machine(seed, ports(1000, 1003)), Rc::new(RefCell::new(Vec::new())));
        let program = |_| -> Program {
            let sent = sent.clone();
            Box::new(move |cpu| {
                let packet = forward(cpu, 0).unwrap_or_else(|why| panic!("seed {seed}: {why:?}"));
                assert_answered(cpu, 0, &packet);
                sent.borrow_mut().push(packet);
            })
        };
        race(&machine, (0..2).map(program));
        assert_eq!(sent.borrow()[0], sent.borrow()[1], "seed {seed}");
        assert_eq!(machine.borrow().flows().len(), 1, "seed {seed}");
    }
}

/// Three clients share three ports, so nearly every new flow takes an old one's port, id or memory.
#[test]
fn two_processors_open_reuse_and_retire_flows_around_a_live_one() {
    const LIVE: u8 = 9;
    let mut opened = 0;
    for seed in 0..SEEDS {
        let machine = machine(seed, ports(1000, 1003));
        let live = forward(Cpu::alone(&machine), LIVE).unwrap();
        change(Cpu::alone(&machine), LIVE, establish);
        let program = |has_timer| -> Program {
            Box::new(move |cpu| {
                let mut sweep = Sweep::default();
                for _ in 0..12 {
                    let client = (cpu.random() % 3) as u8;
                    match cpu.random() % 10 {
                        0 => change(cpu, client, close(Close::Passive)),
                        1 => change(cpu, client, close(Close::Active)),
                        2 => succeed(cpu, client),
                        3 => {
                            assert_eq!(forward(cpu, LIVE), Ok(live), "seed {seed}");
                            assert_answered(cpu, LIVE, &live);
                        }
                        4 | 5 if has_timer => {
                            cpu.step(|machine| machine.now.seconds += 40);
                            collect(cpu, &mut sweep);
                        }
                        6 if has_timer => {
                            cpu.step(Machine::begin_resize);
                            collect(cpu, &mut sweep);
                        }
                        _ => assert_ne!(forward(cpu, client), Ok(live), "seed {seed}"),
                    }
                }
            })
        };
        race(&machine, [false, true].map(program));

        let cpu = Cpu::alone(&machine);
        cpu.step(|machine| machine.now.seconds += 100);
        collect(cpu, &mut Sweep::default());
        assert_answered(cpu, LIVE, &live);
        let machine = machine.borrow();
        machine.assert_consistent();
        assert_eq!(machine.flows().len(), 1, "seed {seed}: the others have expired");
        assert_eq!(machine.table_stats.resize, machine.settings.resize);
        assert!(machine.records.previous.is_empty() && machine.tuples.previous.is_empty());
        opened += machine.table_stats.opened;
    }
    assert!(opened > 5 * SEEDS, "only {opened} flows were opened");
}

#[test]
fn spare_ports_come_after_the_preferred_ones_and_never_a_sockets() {
    let machine = machine(1, ports(1000, 1005));
    let cpu = Cpu::alone(&machine);
    cpu.step(|it| (it.preferred_ports, it.sockets) = (ports(1000, 1001), [1003].into()));
    let mut taken: Vec<_> =
        (0..5).map(|client| forward(cpu, client).unwrap().src_port.number).collect();
    taken[..2].sort();
    taken[2..].sort();
    assert_eq!(taken, [1000, 1001, 1002, 1004, 1005]);
    assert_eq!(forward(cpu, 5), Err(DropReason::SourcePortsExhausted));
}

#[test]
fn a_port_in_the_backends_time_wait_is_the_last_to_be_reused() {
    for seed in 0..50 {
        let machine = machine(seed, ports(1000, 1001));
        let cpu = Cpu::alone(&machine);
        let port = |client| forward(cpu, client).unwrap().src_port;
        let [waiting, free] = [0, 1].map(port);
        change(cpu, 0, close(Close::Active));
        change(cpu, 1, close(Close::Passive));
        // Even the same client's next connection leaves the port reserved.
        succeed(cpu, 0);
        assert_eq!([0, 2].map(port), [free, waiting]);
        let states: BTreeSet<_> =
            machine.borrow().flows().iter().map(|it| it.tuple_state).collect();
        assert_eq!(states, [TupleState::Reused].into());
    }
}

#[test]
fn a_full_table_takes_new_flows_again_without_an_agent() {
    let machine = machine(1, ports(1000, 2000));
    let (cpu, mut sweep) = (Cpu::alone(&machine), Sweep::default());
    let failure = (0..30).find_map(|client| forward(cpu, client).err());
    assert_eq!(failure, Some(DropReason::FlowTableFull));
    change(cpu, 0, establish);
    cpu.step(|machine| (machine.table_stats.tuples, machine.now.seconds) = (64, 102));
    collect(cpu, &mut sweep);
    assert_eq!(machine.borrow().flows().len(), 1);
    assert!(forward(cpu, 30).is_ok());
}

#[test]
fn a_tuple_whose_record_was_deleted_by_hand_is_taken_over() {
    let machine = machine(1, ports(1000, 2000));
    let cpu = Cpu::alone(&machine);
    forward(cpu, 0).unwrap();
    cpu.step(|machine| machine.records.current.clear());
    assert_answered(cpu, 0, &forward(cpu, 0).unwrap());
}
