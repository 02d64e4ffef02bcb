//! Choosing a source port, so that no two flows expect the same answers.

use core::ops::ControlFlow;

use super::{FlowTable, InsertError, Locked, Record};
use crate::{
    base::{drop::DropReason, platform::Shared},
    choice,
    flow::{Flow, FlowKey, Hint, Hook, Owner, Phase, Pressure, Step, Tuple, TupleHash, TupleState},
};

/// What a search for a port needs beside the table.
pub trait Node: Copy {
    /// Whether a socket of the node would take a packet with this tuple.
    fn has_socket_for(self, tuple: &FlowKey) -> bool;
    fn count_allocation(self);
    fn count_collision(self);
}

choice! {
    /// What becomes of the source port that a flow comes with.
    pub enum SourcePort {
        /// The port is the client's, and is kept unless another flow has the tuple.
        Kept,
        /// The port is one of ours, and as good as any other.
        Allocated,
        Replaced,
    }
}

/// Which flows give up a tuple that another wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Eviction {
    /// Flows that have expired, or have closed and left no TIME-WAIT behind.
    Normal,
    /// Any flow that has closed. The same client is back, and the backend accepts its SYN.
    SameClient,
    /// Any flow that has closed, or has expired by the short timeouts of high pressure.
    UnderPressure,
}

/// The search tries the preferred ports, then the spare ones, and then takes what it can get. With
/// nine ports in ten held by live flows, one search in a million fails.
const PREFERRED_ATTEMPTS: u32 = 16;
const MODEST_ATTEMPTS: u32 = 48;
const ATTEMPTS: u32 = 160;

/// The locals of a search. The caller lends them, because a BPF program's stack is small.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Search {
    /// The reply tuple with the port that is being tried.
    tuple: FlowKey,
    which: Tuple,
    port: SourcePort,
    /// Why the search has ended without a port.
    failure: Option<DropReason>,
}

impl Search {
    /// Sets the source port behind one of a flow's reply tuples, and inserts that tuple.
    pub(super) fn run(
        &mut self,
        table: impl FlowTable,
        node: impl Node,
        flow: Locked<impl Record>,
        (which, port): (Tuple, SourcePort),
    ) -> Result<(), DropReason> {
        (self.which, self.port) = (which, port);
        self.failure = Some(DropReason::SourcePortsExhausted);
        table.repeat(ATTEMPTS, |attempt| self.attempt(table, node, flow, attempt));
        self.failure.map_or(Ok(()), Err)
    }

    fn attempt(
        &mut self,
        table: impl FlowTable,
        node: impl Node,
        flow: Locked<impl Record>,
        attempt: u32,
    ) -> ControlFlow<()> {
        let eviction = self.propose(table, flow, attempt);
        match self.claim(table, node, flow, eviction) {
            Err(InsertError::Exists) => {
                node.count_collision();
                return ControlFlow::Continue(());
            }
            Ok(()) if eviction != Eviction::SameClient => {
                node.count_allocation();
                self.failure = None;
            }
            outcome => self.failure = outcome.err().map(Into::into),
        }
        ControlFlow::Break(())
    }

    /// Gives the flow the port to try.
    #[inline(never)]
    fn propose(
        &mut self,
        table: impl FlowTable,
        flow: Locked<impl Record>,
        attempt: u32,
    ) -> Eviction {
        if attempt > 0 || self.port == SourcePort::Replaced {
            let range = match attempt {
                ..PREFERRED_ATTEMPTS => table.preferred_ports(),
                _ => table.settings().spare_ports,
            };
            let port = range.pick(table.random());
            flow.0.write(|flow| {
                flow.tuple_state = TupleState::New;
                match self.which {
                    Tuple::MasqueradedReply => flow.snat.port = port,
                    _ => flow.translated.src_port = port,
                }
            });
        }
        flow.0.read(|flow| flow.tuple(self.which, &mut self.tuple));
        match attempt {
            0 if self.port == SourcePort::Kept => Eviction::SameClient,
            ..MODEST_ATTEMPTS => Eviction::Normal,
            _ => Eviction::UnderPressure,
        }
    }

    fn claim(
        &self,
        table: impl FlowTable,
        node: impl Node,
        flow: Locked<impl Record>,
        eviction: Eviction,
    ) -> Result<(), InsertError> {
        let tuple = &self.tuple;
        // An SNAT that keeps the DNAT's port keeps its tuple state: both came from the same flow.
        if vacate(table, tuple, eviction).ok_or(InsertError::Exists)? == TupleState::Reused {
            flow.0.write(|flow| flow.tuple_state = TupleState::Reused);
        }
        // Only a reply that ingress translates is addressed to the node, as a socket's are.
        if eviction != Eviction::SameClient
            && tuple.hook == Hook::Ingress
            && node.has_socket_for(tuple)
        {
            return Err(InsertError::Exists);
        }
        flow.link_as(table, tuple)
    }
}

/// Frees a tuple if it can. Returns whether a flow had it, or `None` if one still does.
fn vacate(table: impl FlowTable, tuple: &FlowKey, eviction: Eviction) -> Option<TupleState> {
    // The earlier layout first: an import inserts here before it deletes there.
    if table.is_inherited(tuple) {
        return None;
    }
    match holder(table, tuple) {
        None => Some(TupleState::New),
        Some(holder) => evict(table, holder, eviction).then_some(TupleState::Reused),
    }
}

/// Whether a flow would take the answers to a packet that belongs to none. If that flow is over, it
/// is evicted instead.
pub fn loses_answers(table: impl FlowTable, packet: &FlowKey) -> bool {
    may_have_holder(table, packet) && is_answer_held(table, packet)
}

#[inline(never)]
fn is_answer_held(table: impl FlowTable, packet: &FlowKey) -> bool {
    let answer = packet.answer();
    let Some(holder) = table.owner(&answer) else { return false };
    // If the answer is a flow's original tuple, this packet is itself a reply of that flow.
    let is_reply = |flow: &Flow| flow.step_for(&answer) != Some(Step::Dnat);
    table.record(holder.flow).is_some_and(|record| record.read(is_reply))
        && !evict(table, holder, Eviction::SameClient)
}

/// Whether a flow of the fast path would take the answers to a packet that is about to leave.
pub fn meets_fast_flow(table: impl FlowTable, packet: &FlowKey) -> bool {
    may_have_holder(table, packet) && is_answer_fast(table, packet)
}

#[inline(never)]
fn is_answer_fast(table: impl FlowTable, packet: &FlowKey) -> bool {
    let mut answer = packet.answer();
    answer.hook = Hook::Egress;
    let record = table.owner(&answer).and_then(|holder| table.record(holder.flow));
    record.is_some_and(|record| record.read(|flow| flow.fast))
}

fn may_have_holder(table: impl FlowTable, tuple: &FlowKey) -> bool {
    let hash = TupleHash::of(tuple);
    hash.hint(table.cell(hash)) != Hint::NoFlow
}

fn holder(table: impl FlowTable, tuple: &FlowKey) -> Option<Owner> {
    if may_have_holder(table, tuple) { table.owner(tuple) } else { None }
}

/// Retires a flow that is over, without waiting for the collector. Returns whether it did.
fn evict(table: impl FlowTable, holder: Owner, eviction: Eviction) -> bool {
    super::retire_if(table, holder, |record| is_evictable(table, record, eviction))
}

fn is_evictable(table: impl FlowTable, record: impl Record, eviction: Eviction) -> bool {
    let pressure = if eviction == Eviction::UnderPressure { Pressure::High } else { Pressure::Low };
    record.read(|flow| {
        flow.phase() == Phase::Closed && (eviction != Eviction::Normal || !flow.leaves_time_wait())
    }) || super::has_expired(table, record, pressure)
}
