//! The table's maps on the host, for processors that are coroutines.
//!
//! Each access to a map or to a record lets the other processor run. As in the kernel, the memory of
//! a deleted record goes to the very next one.

extern crate std;

use core::{cell::RefCell, ops::ControlFlow};
use std::{
    boxed::Box,
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    vec::Vec,
};

use corosensei::{Coroutine, Yielder};

use super::*;
use crate::{
    base::{hash::mix, net::Seconds},
    flow::{Masquerade, Tuple},
    node::Timeouts,
};

/// A map, and the one that a resize is emptying.
pub struct Resizable<K, V> {
    pub current: BTreeMap<K, V>,
    pub previous: BTreeMap<K, V>,
}

impl<K, V> Default for Resizable<K, V> {
    fn default() -> Self {
        Self { current: BTreeMap::new(), previous: BTreeMap::new() }
    }
}

impl<K: Ord + Copy, V: Copy> Resizable<K, V> {
    fn all(&self) -> BTreeMap<K, V> {
        self.current.iter().chain(&self.previous).map(|(key, value)| (*key, *value)).collect()
    }

    fn get(&self, key: &K) -> Option<V> {
        self.previous.get(key).or(self.current.get(key)).copied()
    }

    fn insert(&mut self, key: K, value: V, capacity: u32) -> Result<(), InsertError> {
        if self.get(&key).is_some() {
            return Err(InsertError::Exists);
        }
        if self.current.len() >= capacity as usize {
            return Err(InsertError::Full);
        }
        self.current.insert(key, value);
        Ok(())
    }

    fn remove(&mut self, key: &K) -> V {
        self.previous.remove(key).or(self.current.remove(key)).expect("it was deleted twice")
    }
}

#[derive(Default)]
pub struct Machine {
    pub settings: FlowSettings,
    pub preferred_ports: PortRange,
    pub now: Seconds,
    /// Ports that sockets of the node have.
    pub sockets: BTreeSet<u16>,
    pub seed: u64,
    pub table_stats: TableStats,
    /// The values are indices into `memory`.
    pub records: Resizable<FlowId, usize>,
    pub tuples: Resizable<FlowKey, Owner>,
    pub memory: Vec<Flow>,
    pub freed: Vec<usize>,
    pub cells: BTreeMap<usize, u64>,
    pub ids: BTreeSet<FlowId>,
}

impl Machine {
    pub fn random(&mut self) -> u32 {
        self.seed = self.seed.wrapping_add(0x9e37_79b9_7f4a_7c15);
        mix(self.seed) as u32
    }

    pub fn flows(&self) -> Vec<Flow> {
        self.records.all().values().map(|&place| self.memory[place]).collect()
    }

    pub fn begin_resize(&mut self) {
        self.records.previous.append(&mut self.records.current);
        self.tuples.previous.append(&mut self.tuples.current);
        self.settings.resize.number += 1;
    }

    /// Checks the table's invariants. No processor may be at work meanwhile.
    pub fn assert_consistent(&self) {
        let (mut tuples, mut cells) = (self.tuples.all(), self.cells.clone());
        for flow in self.flows() {
            assert!(flow.token.is_at_rest(), "{flow:?} is still locked");
            for which in [Tuple::Original, Tuple::Reply, Tuple::MasqueradedReply] {
                let mut tuple = FlowKey::default();
                flow.tuple(which, &mut tuple);
                let has_it = tuples.get(&tuple) == Some(&flow.owner());
                let should = match which {
                    // A flow that only keeps its port reserved has given up its original tuple.
                    Tuple::Original => has_it || !flow.leaves_time_wait(),
                    Tuple::Reply => true,
                    Tuple::MasqueradedReply => flow.masquerade == Masquerade::Bound,
                };
                assert_eq!(has_it, should, "the {which:?} tuple of {flow:?}");
                if has_it {
                    tuples.remove(&tuple);
                    let hash = TupleHash::of(&tuple);
                    let cell = cells.entry(hash.index()).or_default();
                    *cell = cell.wrapping_sub(hash.share(flow.id));
                }
            }
        }
        assert_eq!(tuples, BTreeMap::new(), "tuples without a flow");
        assert!(cells.values().all(|&cell| cell == 0), "the filter is wrong");
        assert!(self.ids.iter().eq(self.records.all().keys()), "the ids are wrong");
    }
}

pub type Program = Box<dyn FnOnce(Cpu)>;

/// Runs programs side by side, in an order that the machine's seed decides.
pub fn race(machine: &Rc<RefCell<Machine>>, programs: impl IntoIterator<Item = Program>) {
    let start = |program: Program| {
        let machine = machine.clone();
        Coroutine::<(), (), ()>::new(move |others, ()| {
            program(Cpu { machine: &machine, others: Some(others) });
        })
    };
    let mut running: Vec<_> = programs.into_iter().map(start).collect();
    while !running.is_empty() {
        let [which, scale, length] = [(); 3].map(|()| machine.borrow_mut().random() as usize);
        let which = which % running.len();
        // Some faults need a switch at every step, and others one processor to stall for long.
        for _ in 0..=length % (1 << (scale % 8)) {
            if running[which].resume(()).as_return().is_some() {
                running.remove(which);
                break;
            }
        }
    }
    machine.borrow().assert_consistent();
}

#[derive(Clone, Copy)]
pub struct Cpu<'a> {
    machine: &'a RefCell<Machine>,
    others: Option<&'a Yielder<(), ()>>,
}

impl<'a> Cpu<'a> {
    pub fn alone(machine: &'a RefCell<Machine>) -> Self {
        Self { machine, others: None }
    }

    /// One atomic step.
    pub fn step<R>(self, step: impl FnOnce(&mut Machine) -> R) -> R {
        if let Some(others) = self.others {
            others.suspend(());
        }
        step(&mut self.machine.borrow_mut())
    }
}

#[derive(Clone, Copy)]
pub struct Place<'a>(Cpu<'a>, usize);

impl Shared<Flow> for Place<'_> {
    fn read<R>(self, read: impl FnOnce(&Flow) -> R) -> R {
        read(&self.0.step(|machine| machine.memory[self.1]))
    }

    fn write<R>(self, write: impl FnOnce(&mut Flow) -> R) -> R {
        self.0.step(|machine| write(&mut machine.memory[self.1]))
    }
}

impl Record for Place<'_> {
    fn swap_token(self, expected: Token, new: Token) -> bool {
        self.write(|flow| (flow.token == expected).then(|| flow.token = new).is_some())
    }
}

impl Shared<TableStats> for Cpu<'_> {
    fn read<R>(self, read: impl FnOnce(&TableStats) -> R) -> R {
        read(&self.step(|machine| machine.table_stats))
    }

    fn write<R>(self, write: impl FnOnce(&mut TableStats) -> R) -> R {
        self.step(|machine| write(&mut machine.table_stats))
    }
}

impl Platform for Cpu<'_> {
    fn now(self) -> Seconds {
        self.machine.borrow().now
    }

    fn random(self) -> u32 {
        self.machine.borrow_mut().random()
    }

    fn repeat(self, times: u32, body: impl FnMut(u32) -> ControlFlow<()>) {
        let _ = (0..times).try_for_each(body);
    }
}

impl Node for Cpu<'_> {
    fn has_socket_for(self, tuple: &FlowKey) -> bool {
        self.step(|machine| machine.sockets.contains(&tuple.dst_port.number))
    }

    fn count_allocation(self) {}

    fn count_collision(self) {}
}

impl<'a> FlowTable for Cpu<'a> {
    type Record = Place<'a>;

    fn settings(self) -> FlowSettings {
        self.machine.borrow().settings
    }

    fn timeouts(self) -> Timeouts {
        Timeouts::DEFAULT
    }

    fn preferred_ports(self) -> PortRange {
        self.machine.borrow().preferred_ports
    }

    fn record(self, flow: FlowId) -> Option<Place<'a>> {
        Some(Place(self, self.step(|machine| machine.records.get(&flow))?))
    }

    fn insert_record(self, flow: &Flow) -> Result<(), InsertError> {
        self.step(|machine| {
            let place = machine.freed.last().copied().unwrap_or(machine.memory.len());
            machine.records.insert(flow.id, place, machine.settings.capacity)?;
            match machine.freed.pop() {
                Some(_) => machine.memory[place] = *flow,
                None => machine.memory.push(*flow),
            }
            machine.table_stats.flows += 1;
            machine.table_stats.opened += 1;
            Ok(())
        })
    }

    fn delete_record(self, flow: FlowId) {
        self.step(|machine| {
            let place = machine.records.remove(&flow);
            machine.freed.push(place);
            machine.table_stats.flows -= 1;
        });
    }

    fn owner(self, tuple: &FlowKey) -> Option<Owner> {
        self.step(|machine| machine.tuples.get(tuple))
    }

    fn insert_tuple(self, tuple: &FlowKey, owner: Owner) -> Result<(), InsertError> {
        self.step(|machine| machine.tuples.insert(*tuple, owner, 2 * machine.settings.capacity))
    }

    fn delete_tuple(self, tuple: &FlowKey) {
        self.step(|machine| machine.tuples.remove(tuple));
    }

    fn is_inherited(self, _: &FlowKey) -> bool {
        false
    }

    fn move_record(self, flow: FlowId) -> Result<(), InsertError> {
        self.step(|machine| {
            if let Some(&old) = machine.records.previous.get(&flow) {
                machine.records.current.insert(flow, machine.memory.len());
                machine.memory.push(machine.memory[old]);
            }
        });
        self.step(|machine| machine.records.previous.remove(&flow));
        Ok(())
    }

    fn move_tuple(self, tuple: &FlowKey) -> Result<(), InsertError> {
        self.step(|Machine { tuples, .. }| {
            tuples.current.extend(tuples.previous.get_key_value(tuple));
        });
        self.step(|machine| machine.tuples.previous.remove(tuple));
        Ok(())
    }

    fn cell(self, hash: TupleHash) -> u64 {
        self.step(|machine| machine.cells.get(&hash.index()).copied().unwrap_or(0))
    }

    fn add_to_cell(self, hash: TupleHash, amount: u64) {
        self.step(|machine| {
            let cell = machine.cells.entry(hash.index()).or_default();
            *cell = cell.wrapping_add(amount);
        });
    }

    fn take_id(self, flow: FlowId) -> bool {
        self.step(|machine| machine.ids.insert(flow))
    }

    fn free_id(self, flow: FlowId) {
        assert!(self.step(|machine| machine.ids.remove(&flow)), "{flow:?} was freed twice");
    }

    fn ids_around(self, flow: FlowId) -> u64 {
        let word = flow..FlowId { id: flow.id + u64::BITS };
        self.step(|machine| machine.ids.range(word).map(|&id| IdPage::place(id).2).sum())
    }
}
