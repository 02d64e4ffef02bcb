//! Locking a flow, and taking it out of the table.

use core::ops::ControlFlow;

use super::{FlowTable, InsertError, Record};
use crate::{
    base::{drop::DropReason, platform::Shared},
    flow::{Flow, FlowKey, Masquerade, Owner, Phase, Pressure, Token, Tuple, TupleHash},
};

/// A flow whose token this processor has locked.
#[must_use = "unlock or remove it"]
#[derive(Clone, Copy)]
pub(super) struct Locked<R>(pub(super) R);

impl<R: Record> Locked<R> {
    pub(super) fn try_lock(record: R, token: Token) -> Option<Self> {
        record.swap_token(token, token.locked()).then_some(Self(record))
    }

    /// Spins while another processor has the lock: no program sleeps, so that is soon over. Only a
    /// caller that holds no lock may wait. `None` if the flow is gone, or the wait too long.
    #[inline(never)]
    pub(super) fn wait_for(table: impl FlowTable<Record = R>, owner: Owner) -> Option<Self> {
        const SPINS: u32 = 1 << 14;
        if let Some(flow) = Self::try_lock(table.record(owner.flow)?, owner.token) {
            return Some(flow);
        }
        let mut is_locked = false;
        table.repeat(SPINS, |_| {
            // The record is looked up every time, because a resize moves the record.
            let Some(record) = table.record(owner.flow) else { return ControlFlow::Break(()) };
            is_locked = record.swap_token(owner.token, owner.token.locked());
            let is_busy = !is_locked && record.read(Flow::owner) == owner;
            if is_busy { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        table.record(owner.flow).filter(|_| is_locked).map(Self)
    }

    pub(super) fn unlock(self) {
        let token = self.0.read(|flow| flow.token);
        self.0.swap_token(token, token.unlocked());
    }

    /// The original tuple goes last. Until then no successor opens, and finds its port taken.
    #[inline(never)]
    pub(super) fn remove(self, table: impl FlowTable) {
        if self.is_masqueraded() {
            self.unlink(table, Tuple::MasqueradedReply);
        }
        self.unlink(table, Tuple::Reply);
        self.unlink(table, Tuple::Original);
        let (id, token) = self.0.read(|flow| (flow.id, flow.token));
        self.0.swap_token(token, Token::RETIRED);
        table.delete_record(id);
        table.free_id(id);
    }

    fn is_masqueraded(self) -> bool {
        self.0.read(|flow| flow.masquerade == Masquerade::Bound)
    }

    /// Writes a tuple, and says whether the flow has it. It may have lost or never won it.
    fn owns(self, table: impl FlowTable, which: Tuple, tuple: &mut FlowKey) -> bool {
        self.0.read(|flow| flow.tuple(which, tuple));
        table.owner(tuple).is_some_and(|owner| owner == self.0.read(Flow::owner))
    }

    fn unlink(self, table: impl FlowTable, which: Tuple) {
        let mut tuple = FlowKey::default();
        if self.owns(table, which, &mut tuple) {
            table.delete_tuple(&tuple);
            let hash = TupleHash::of(&tuple);
            table.add_to_cell(hash, hash.share(self.0.read(|flow| flow.id)).wrapping_neg());
        }
    }

    /// Moves the flow to the new maps of a resize, and unlocks it.
    pub(super) fn relocate(self, table: impl FlowTable<Record = R>) -> Result<(), InsertError> {
        let id = self.0.read(|flow| flow.id);
        let outcome = (self.move_tuple(table, Tuple::Original))
            .and_then(|()| self.move_tuple(table, Tuple::Reply))
            .and_then(|()| self.move_tuple(table, Tuple::MasqueradedReply))
            .and_then(|()| table.move_record(id));
        if let Some(record) = table.record(id) {
            Self(record).unlock();
        }
        outcome
    }

    #[inline(never)]
    fn move_tuple(self, table: impl FlowTable, which: Tuple) -> Result<(), InsertError> {
        let mut tuple = FlowKey::default();
        if self.owns(table, which, &mut tuple) { table.move_tuple(&tuple) } else { Ok(()) }
    }
}

pub(super) fn exists(table: impl FlowTable, owner: Owner) -> bool {
    table.record(owner.flow).is_some_and(|record| record.read(Flow::owner) == owner)
}

/// Retires a flow if it `is_over`, before and after it is locked: a packet may have come between.
pub(super) fn retire_if<T: FlowTable>(
    table: T,
    owner: Owner,
    is_over: impl Fn(T::Record) -> bool,
) -> bool {
    let record = table.record(owner.flow).filter(|&record| is_over(record));
    let Some(flow) = record.and_then(|record| Locked::try_lock(record, owner.token)) else {
        return false;
    };
    let is_over = is_over(flow.0);
    if is_over {
        flow.remove(table)
    } else {
        flow.unlock()
    }
    is_over
}

#[inline(never)]
pub(super) fn has_expired(table: impl FlowTable, record: impl Record, pressure: Pressure) -> bool {
    let (now, timeouts) = (table.now(), table.timeouts());
    record.read(|flow| flow.has_expired(&timeouts, pressure, now))
}

/// Frees a flow's original tuple for a successor. Returns whether it was this processor that did.
#[inline(never)]
pub fn supersede(table: impl FlowTable, owner: Owner) -> Result<bool, DropReason> {
    let Some(flow) = Locked::wait_for(table, owner) else {
        return if exists(table, owner) { Err(DropReason::Changing) } else { Ok(false) };
    };
    // A port of ours stays reserved while the backend remembers it. The client's own need not.
    let lingers = flow.0.read(|flow| {
        flow.phase() == Phase::Closed
            && flow.leaves_time_wait()
            && flow.translated.src_port != flow.original.src_port
    });
    if lingers {
        flow.unlink(table, Tuple::Original);
        flow.unlock();
    } else {
        flow.remove(table);
    }
    Ok(true)
}
