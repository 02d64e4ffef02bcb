//! The flow table, which every processor changes at once.
//!
//! Records are stored by id, and an index leads from each of a flow's tuples to its record.
//!
//! 1. A tuple belongs to whoever inserts it first. A flow's original tuple is inserted last, so a
//!    flow that a packet finds can also translate the answer.
//! 2. Only the processor that has locked a flow's [`Token`] inserts or deletes its entries.
//! 3. A record is there before its tuples and after them, and the filter covers a tuple likewise.
//! 4. Packets take no lock. They copy what they need, and then check that the token is the same.

mod find;
#[cfg(test)]
mod model;
mod open;
mod ports;
mod retire;
mod sweep;
#[cfg(test)]
mod tests;

pub use self::{find::*, open::*, ports::*, retire::*, sweep::*};
use super::{Flow, FlowId, FlowKey, Owner, Token, TupleHash};
use crate::{
    base::{
        drop::DropReason,
        net::PortRange,
        platform::{Platform, Shared},
    },
    layout,
    node::Timeouts,
};

layout! {
    /// What the agent decides about the table.
    pub struct FlowSettings [16] {
        /// Ids lie below this power of two. It is at least twice `capacity`, and never shrinks.
        pub ids: u32,
        /// How many records fit. The index has room for twice as many tuples.
        pub capacity: u32,
        /// Where source ports come from when the preferred ones are taken.
        pub spare_ports: PortRange,
        pub resize: Resize,
    }
}

layout! {
    /// Counts resizes. The agent raises its number to start one, and the collector follows when it
    /// has moved every flow.
    pub struct Resize [4] {
        pub number: u32,
    }
}

layout! {
    /// What the table holds.
    pub struct TableStats [32] {
        pub flows: u64,
        pub tuples: u64,
        /// Rises as flows are opened. Two processors at once may count as one.
        pub opened: u64,
        pub resize: Resize,
        pub _pad: u32,
    }
}

const PAGE_WORDS: usize = 256;

/// One bit for each id that is in use. A hash map cannot be walked in slices, and this can.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct IdPage {
    pub words: [u64; PAGE_WORDS],
}

impl IdPage {
    pub const IDS: u32 = PAGE_WORDS as u32 * u64::BITS;

    /// The page, the word in it, and the bit in that.
    pub fn place(flow: FlowId) -> (u32, usize, u64) {
        let word = (flow.id / u64::BITS) as usize % PAGE_WORDS;
        (flow.id / Self::IDS, word, 1 << (flow.id % u64::BITS))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InsertError {
    Exists,
    Full,
    NoMemory,
}

impl From<InsertError> for DropReason {
    fn from(error: InsertError) -> Self {
        match error {
            InsertError::Exists => Self::Changing,
            InsertError::Full => Self::FlowTableFull,
            InsertError::NoMemory => Self::OutOfMemory,
        }
    }
}

pub trait Record: Shared<Flow> {
    /// An atomic compare-and-swap.
    fn swap_token(self, expected: Token, new: Token) -> bool;
}

/// The maps of the table. Each operation is atomic, and no insertion replaces an entry.
pub trait FlowTable: Platform {
    type Record: Record;

    fn settings(self) -> FlowSettings;
    fn timeouts(self) -> Timeouts;
    fn preferred_ports(self) -> PortRange;

    fn record(self, flow: FlowId) -> Option<Self::Record>;
    fn insert_record(self, flow: &Flow) -> Result<(), InsertError>;
    fn delete_record(self, flow: FlowId);

    fn owner(self, tuple: &FlowKey) -> Option<Owner>;
    fn insert_tuple(self, tuple: &FlowKey, owner: Owner) -> Result<(), InsertError>;
    fn delete_tuple(self, tuple: &FlowKey);
    /// Whether a flow of an earlier layout has this tuple, and has yet to be imported.
    fn is_inherited(self, tuple: &FlowKey) -> bool;

    /// During a resize, `move_record` and `move_tuple` move an entry from the old map to the new.
    fn move_record(self, flow: FlowId) -> Result<(), InsertError>;
    fn move_tuple(self, tuple: &FlowKey) -> Result<(), InsertError>;

    fn cell(self, hash: TupleHash) -> u64;
    /// Adds to a cell of the filter, with wrapping arithmetic.
    fn add_to_cell(self, hash: TupleHash, amount: u64);

    /// Returns whether the id was free.
    fn take_id(self, flow: FlowId) -> bool;
    fn free_id(self, flow: FlowId);
    /// The word of [`IdPage`] that holds this id.
    fn ids_around(self, flow: FlowId) -> u64;
}
