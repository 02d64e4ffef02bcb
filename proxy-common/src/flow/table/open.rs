//! Adding a flow, and giving it its SNAT.

use core::ops::ControlFlow;

use super::{FlowTable, InsertError, Locked, Node, Record, Search, SourcePort, Translation};
use crate::{
    base::{drop::DropReason, platform::Shared},
    flow::{Flow, FlowId, FlowKey, FlowKind, Masquerade, Step, Token, Tuple, TupleHash},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opened {
    New,
    /// Another processor has just opened the same flow, and the packet joins that.
    Joined,
}

/// Adds `draft` with a source port whose answers nothing else expects.
pub fn open<T: FlowTable>(
    table: T,
    node: impl Node,
    draft: &mut Flow,
    port: SourcePort,
    search: &mut Search,
) -> Result<Opened, DropReason> {
    let flow = Locked::insert(table, draft)?;
    let replies = match draft.kind {
        FlowKind::Encapsulated => Ok(()),
        _ => search.run(table, node, flow, (Tuple::Reply, port)),
    };
    publish(table, flow, draft, replies)
}

/// Adds a flow whose replies never come here.
pub fn open_one_way(table: impl FlowTable, draft: &mut Flow) -> Result<Opened, DropReason> {
    publish(table, Locked::insert(table, draft)?, draft, Ok(()))
}

/// Lets packets find a new flow, or removes it if its `replies` have no tuple.
fn publish<T: FlowTable>(
    table: T,
    flow: Locked<T::Record>,
    draft: &Flow,
    replies: Result<(), DropReason>,
) -> Result<Opened, DropReason> {
    let outcome = replies.and_then(|()| match flow.link(table, Tuple::Original) {
        Ok(()) => Ok(Opened::New),
        Err(InsertError::Exists) => Ok(Opened::Joined),
        Err(error) => Err(error.into()),
    });
    if outcome == Ok(Opened::New) {
        flow.unlock();
        return outcome;
    }
    flow.remove(table);
    // A processor that opened the same flow first may have taken the last port, or the last room.
    if table.owner(&draft.original).is_some() { Ok(Opened::Joined) } else { outcome }
}

/// Completes the translation of a flow's first packet at egress. Unless another processor has been
/// quicker, the flow's SNAT gets the address in `translation.to.src`, and a port.
pub fn masquerade(
    table: impl FlowTable,
    node: impl Node,
    translation: &mut Translation,
    search: &mut Search,
) -> Result<(), DropReason> {
    let flow = Locked::wait_for(table, translation.owner).ok_or(DropReason::Changing)?;
    let mut outcome = Ok(());
    if flow.0.read(|flow| flow.masquerade) == Masquerade::Pending {
        flow.0.write(|flow| {
            (flow.snat.addr, flow.snat.port) = (translation.to.src, flow.translated.src_port);
        });
        outcome = search.run(table, node, flow, (Tuple::MasqueradedReply, SourcePort::Allocated));
    }
    if outcome.is_ok() {
        flow.0.write(|flow| flow.masquerade = Masquerade::Bound);
        translation.take(flow.0, |_| Some(Step::Snat));
    }
    flow.unlock();
    outcome
}

/// Adds a flow of an earlier layout, with the tuples that it has.
pub fn adopt<T: FlowTable>(table: T, draft: &mut Flow) -> Result<(), InsertError> {
    let flow = Locked::insert(table, draft)?;
    let mut outcome = flow.link(table, Tuple::Reply);
    if draft.masquerade == Masquerade::Bound {
        outcome = outcome.and_then(|()| flow.link(table, Tuple::MasqueradedReply));
    }
    outcome = outcome.and_then(|()| flow.link(table, Tuple::Original));
    if outcome.is_ok() {
        flow.unlock()
    } else {
        flow.remove(table)
    }
    outcome
}

impl<R: Record> Locked<R> {
    /// Stores a record that no tuple leads to yet.
    fn insert(table: impl FlowTable<Record = R>, draft: &mut Flow) -> Result<Self, InsertError> {
        store(table, draft)?;
        table.record(draft.id).map(Self).ok_or(InsertError::Full)
    }

    #[inline(never)]
    fn link(self, table: impl FlowTable, which: Tuple) -> Result<(), InsertError> {
        let mut tuple = FlowKey::default();
        self.0.read(|flow| flow.tuple(which, &mut tuple));
        self.link_as(table, &tuple)
    }

    #[inline(never)]
    pub(super) fn link_as(self, table: impl FlowTable, tuple: &FlowKey) -> Result<(), InsertError> {
        let (hash, owner) = (TupleHash::of(tuple), self.0.read(Flow::owner));
        let share = hash.share(owner.flow);
        table.add_to_cell(hash, share);
        let mut outcome = table.insert_tuple(tuple, owner);
        if outcome == Err(InsertError::Exists) && delete_if_dangling(table, tuple) {
            outcome = table.insert_tuple(tuple, owner);
        }
        outcome.inspect_err(|_| table.add_to_cell(hash, share.wrapping_neg()))
    }
}

/// A tuple outlasts its record only if someone has changed the maps by hand. Its share of the
/// filter stays: that costs lookups, while taking out one that was never added could hide a flow.
#[inline(never)]
fn delete_if_dangling(table: impl FlowTable, tuple: &FlowKey) -> bool {
    let Some(owner) = table.owner(tuple) else { return true };
    let is_dangling = !super::exists(table, owner) && table.owner(tuple) == Some(owner);
    if is_dangling {
        table.delete_tuple(tuple);
    }
    is_dangling
}

#[inline(never)]
fn store(table: impl FlowTable, draft: &mut Flow) -> Result<(), InsertError> {
    /// At least half of the ids are free.
    const ATTEMPTS: u32 = 64;
    let mut outcome = Err(InsertError::Full);
    table.repeat(ATTEMPTS, |attempt| {
        // Ids in a row share cache lines, in their bitmap and in the kernel's hash map.
        let id = if attempt == 0 { draft.id.id.wrapping_add(1) } else { table.random() };
        draft.id = FlowId { id: id & table.settings().ids.wrapping_sub(1) };
        if !table.take_id(draft.id) {
            return ControlFlow::Continue(());
        }
        draft.token = Token::new(table.random()).locked();
        outcome = table.insert_record(draft).inspect_err(|_| table.free_id(draft.id));
        ControlFlow::Break(())
    });
    outcome
}
