//! From a packet to its flow.

use super::FlowTable;
use crate::{
    base::{
        drop::DropReason,
        net::{Addr, IfIndex},
        platform::Shared,
    },
    flow::{
        Flow, FlowKey, FlowKind, Hint, Hook, Masquerade, Owner, Step, Token, TupleHash, TupleState,
    },
};

/// What a flow makes of one packet. It is a copy, and stays good whatever becomes of the flow.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Translation {
    /// The new addresses and ports.
    pub to: FlowKey,
    /// The backend's node, if the flow is encapsulated.
    pub backend_node: Addr,
    pub owner: Owner,
    pub origin: IfIndex,
    pub kind: FlowKind,
    pub tuple_state: TupleState,
    pub fast: bool,
    pub step: Step,
    pub is_masqueraded: bool,
    /// False for an SNAT that has yet to be bound.
    pub is_complete: bool,
}

impl Translation {
    /// Finds the flow of a packet, and copies its translation. For most packets this makes no
    /// BPF-to-BPF call.
    pub fn find<T: FlowTable>(&mut self, table: T, packet: &FlowKey) -> Option<T::Record> {
        let hash = TupleHash::of(packet);
        let hinted = match hash.hint(table.cell(hash)) {
            Hint::NoFlow => return None,
            Hint::Only(flow) => table.record(flow).map(|record| (flow, record)),
            Hint::Several => None,
        };
        // A locked flow may be one that loses the race to open, so only the index can confirm it.
        let record = match hinted.map(|(flow, it)| (flow, it, it.read(|flow| flow.token))) {
            Some((flow, record, token)) if token.is_at_rest() => {
                self.owner = Owner { flow, token };
                record
            }
            _ => self.look_up(table, packet)?,
        };
        self.take(record, |flow| flow.step_for(packet)).then_some(record)
    }

    /// As [`Self::find`] but not inlined, for rare packets.
    #[inline(never)]
    pub fn find_cold<T: FlowTable>(&mut self, table: T, packet: &FlowKey) -> Option<T::Record> {
        self.find(table, packet)
    }

    #[inline(never)]
    fn look_up<T: FlowTable>(&mut self, table: T, packet: &FlowKey) -> Option<T::Record> {
        self.owner = table.owner(packet).or_else(|| self.owner_in_transit(table, packet))?;
        table.record(self.owner.flow)
    }

    /// Between its hooks a forwarded packet has its flow's reply tuple, or the reverse of that.
    fn owner_in_transit(&mut self, table: impl FlowTable, packet: &FlowKey) -> Option<Owner> {
        match packet.hook {
            Hook::Ingress => self.to = *packet,
            Hook::Egress => self.to.set_to_answer(packet),
        }
        self.to.hook = Hook::Egress;
        table.owner(&self.to)
    }

    /// Takes a step of the flow that was found. Returns false if there is none, or the flow is gone.
    pub(super) fn take(
        &mut self,
        record: impl Shared<Flow>,
        step: impl FnOnce(&Flow) -> Option<Step>,
    ) -> bool {
        record.fence();
        let copied = record.read(|flow| {
            self.step = step(flow)?;
            self.is_complete = self.step != Step::Snat || flow.masquerade == Masquerade::Bound;
            flow.apply(self.step, &mut self.to);
            (self.origin, self.kind) = (flow.origin, flow.kind);
            (self.tuple_state, self.fast) = (flow.tuple_state, flow.fast);
            self.is_masqueraded = flow.masquerade != Masquerade::Never;
            if flow.kind == FlowKind::Encapsulated {
                self.backend_node = flow.snat.addr;
            }
            Some(())
        });
        record.fence();
        copied.is_some() && self.is_for(record.read(|flow| flow.token))
    }

    /// Adds what the egress hook would do, for a packet that is to skip it. Returns false, and
    /// changes nothing, if that hook has yet to bind the SNAT.
    pub fn take_egress_step(&mut self, record: impl Shared<Flow>) -> Result<bool, DropReason> {
        let Some(step) = record.read(|flow| flow.step_through_egress(self.step)) else {
            return Ok(false);
        };
        if self.take(record, |_| Some(step)) { Ok(true) } else { Err(DropReason::Changing) }
    }

    pub fn is_fast_request_at_egress(&self) -> bool {
        self.fast && matches!(self.step, Step::PassRequest | Step::Snat)
    }

    fn is_for(&self, token: Token) -> bool {
        token.unlocked() == self.owner.token
    }

    /// Changes the flow that was found, unless its memory has gone to another.
    pub fn update(&self, record: impl Shared<Flow>, change: impl FnOnce(&mut Flow)) {
        record.write(|flow| {
            if self.is_for(flow.token) {
                change(flow);
            }
        });
    }
}
