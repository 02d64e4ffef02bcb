//! All that parsing and rewriting need of a packet, so that they serve any kind of hook.

use bytemuck::{Pod, Zeroable};
use proxy_common::{
    base::{
        checksum::Sum,
        drop::DropReason,
        net::{Family, IfIndex},
    },
    flow::FlowKey,
};

use super::{RouteQuery, Routing};

/// Which checksum a change concerns, and how. That matters where a device has yet to complete it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Checksum {
    /// The IPv4 header's.
    Ip,
    /// A transport checksum, for changed addresses. In an optional one, UDP's, zero means none.
    PseudoHeader { is_optional: bool },
    /// A transport checksum, for changed transport bytes, which a device would see by itself.
    Transport { is_optional: bool },
}

/// Two headers in a row, to write with one call.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Both<A, B>(A, B);

impl<A, B> Both<A, B> {
    pub fn new(a: A, b: B) -> Self {
        const { assert!(size_of::<Self>() == size_of::<A>() + size_of::<B>()) };
        Self(a, b)
    }
}

// SAFETY: both fields are `Pod`, and `new` makes sure that there is no padding.
unsafe impl<A: Pod, B: Pod> Zeroable for Both<A, B> {}
// SAFETY: as above.
unsafe impl<A: Pod, B: Pod> Pod for Both<A, B> {}

/// A packet's bytes. Offsets count from the start of the link header, and each access is checked.
pub trait Frame: Copy {
    const IS_IN_DRIVER: bool = false;

    fn len(self) -> u32;

    /// Asks the routing table where a packet with this key and size, arriving by `from`, would go.
    fn route(self, query: &mut RouteQuery, key: &FlowKey, from: IfIndex, size: u16) -> Routing;

    /// As [`Self::load`], without a call. It fails where a driver has left the bytes in a page of
    /// their own. The verifier must know a bound of the offset.
    fn peek<T: Pod>(self, offset: u32) -> Option<T>;

    fn load<T: Pod>(self, offset: u32) -> Option<T>;

    /// Writes bytes whose change a checksum field of the packet cancels.
    fn store<T: Pod>(self, offset: u32, value: &T) -> Result<(), DropReason>;

    /// Writes bytes, and corrects the sum of the packet that a network card may have reported.
    fn store_summed<T: Pod>(self, offset: u32, value: &T) -> Result<(), DropReason>;

    fn adjust_checksum(self, offset: u32, change: Sum, kind: Checksum) -> Result<(), DropReason>;

    /// Makes room before the IP header for a UDP tunnel's. The link header must then be written anew.
    fn make_room(self, len: u32, family: Family) -> Result<(), DropReason>;
}
