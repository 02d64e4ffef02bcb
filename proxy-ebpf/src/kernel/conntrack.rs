//! Entries of netfilter's conntrack, through the kernel's functions for programs.

use core::{ffi::c_void, ptr};

use aya_ebpf::bindings::__sk_buff;
use proxy_common::{
    base::{
        net::{Addr, Family, Peer, Port, Protocol, Seconds},
        symbol::Symbol,
    },
    features::conntrack::{Entry, SegmentKind, Status, TcpState},
    flow::{FlowKey, Seq},
};

use super::{
    Skb,
    symbol::{constant, kfunc},
};

pub fn is_available() -> bool {
    constant(Symbol::HasConntrack) != 0
}

/// The arguments of the kernel's functions, which would not fit the stack.
#[repr(C)]
pub struct Query {
    /// `struct bpf_sock_tuple`.
    tuple: [u32; 9],
    options: Options,
    /// `union nf_inet_addr`.
    address: [u32; 4],
    family: Family,
}

/// `struct bpf_ct_opts`, as Linux 6.1 has it.
#[repr(C)]
struct Options {
    netns: i32,
    error: i32,
    protocol: Protocol,
    direction: u8,
    reserved: [u8; 2],
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Refusal {
    /// Another entry has one of its two tuples.
    Exists,
    Full,
}

/// Calls one of the two functions that take a tuple.
macro_rules! with_tuple {
    ($symbol:ident, $query:expr, $skb:expr) => {{
        let Query { tuple, options, family, .. } = $query;
        // SAFETY: the function reads the tuple and writes the options, each within its length.
        let mut call = |length| unsafe {
            kfunc!($symbol(
                $skb.context() => *mut __sk_buff,
                tuple.as_mut_ptr() => *mut u32,
                length => u32,
                options => *mut Options,
                size_of::<Options>() as u32 => u32
            ) -> *mut c_void)
        };
        call(if *family == Family::V4 { 12 } else { 36 })
    }};
}

impl Query {
    /// Asks about packets with these addresses and ports.
    #[inline(never)]
    pub fn aim(&mut self, key: &FlowKey) {
        const CURRENT_NETNS: i32 = -1;
        let ports = bytemuck::cast([key.src_port, key.dst_port].map(|port| port.number.to_be()));
        let ([a, b, c, d], [e, f, g, h]) = (key.src.words(), key.dst.words());
        self.family = key.dst.family();
        match self.family {
            Family::V4 => self.tuple[..3].copy_from_slice(&[d, h, ports]),
            Family::V6 => self.tuple = [a, b, c, d, e, f, g, h, ports],
        }
        let (netns, protocol) = (CURRENT_NETNS, key.protocol);
        self.options = Options { netns, error: 0, protocol, direction: 0, reserved: [0; 2] };
    }

    /// Copies the tuple's entry, if it has one, and expires it unless `keeps` says otherwise.
    /// Returns whether it has stayed.
    pub fn examine(
        &mut self,
        skb: Skb,
        entry: &mut Entry,
        keeps: impl FnOnce(&Entry) -> bool,
    ) -> Option<bool> {
        let connection = Connection(ptr::NonNull::new(with_tuple!(Lookup, self, skb))?);
        entry.responder.addr = connection.address(Symbol::ReplySource, self.family);
        entry.responder.port = connection.port(Symbol::ReplySourcePort);
        entry.initiator.addr = connection.address(Symbol::ReplyDestination, self.family);
        entry.initiator.port = connection.port(Symbol::ReplyDestinationPort);
        connection.read_state(entry);
        entry.is_reply = self.options.direction != 0;
        let stays = keeps(entry);
        if !stays {
            connection.set_timeout(Seconds::default());
        }
        Some(stays)
    }

    /// Copies the state of the tuple's entry, and gives it the timeout that `left` returns, if any.
    pub fn renew(
        &mut self,
        skb: Skb,
        entry: &mut Entry,
        left: impl FnOnce(&Entry) -> Option<Seconds>,
    ) -> Option<()> {
        let connection = Connection(ptr::NonNull::new(with_tuple!(Lookup, self, skb))?);
        connection.read_state(entry);
        let seq = |member| Seq { number: connection.read(member, 0) };
        entry.last_followed = [seq(Symbol::TcpLastEnd), seq(Symbol::TcpLastAck)];
        left(entry).map(|left| connection.set_timeout(left))
    }

    /// Has the tuple's entry expire in `left`, unless a packet renews it.
    pub fn set_timeout(&mut self, skb: Skb, left: Seconds) {
        if let Some(connection) = ptr::NonNull::new(with_tuple!(Lookup, self, skb)).map(Connection)
        {
            connection.set_timeout(left);
        }
    }

    /// Adds an entry that sends the tuple's packets to `backend`, from `source`. If that has port
    /// zero, the kernel keeps the client's unless another entry's replies have it.
    pub fn insert(&mut self, skb: Skb, backend: &Peer, source: &Peer) -> Result<(), Refusal> {
        const SOURCE: u32 = 0;
        const DESTINATION: u32 = 1;
        let draft = with_tuple!(Allocate, self, skb);
        if draft.is_null() {
            return Err(Refusal::Full);
        }
        for (to, part) in [(backend, DESTINATION), (source, SOURCE)] {
            self.address = match self.family {
                Family::V4 => [to.addr.words()[3], 0, 0, 0],
                Family::V6 => to.addr.words(),
            };
            // SAFETY: the entry is not inserted yet, and the function only reads the address.
            unsafe {
                kfunc!(SetNat(
                    draft => *mut c_void,
                    self.address.as_mut_ptr() => *mut u32,
                    to.port.number.into() => i32,
                    part => u32
                ) -> i32)
            };
        }
        // SAFETY: the function takes over the draft, and frees it if it fails.
        let inserted = unsafe { kfunc!(Insert(draft => *mut c_void) -> *mut c_void) };
        ptr::NonNull::new(inserted).map(Connection).map(drop).ok_or(Refusal::Exists)
    }
}

/// A reference to a `struct nf_conn`.
struct Connection(ptr::NonNull<c_void>);

impl Connection {
    fn read<T>(&self, member: Symbol, index: usize) -> T {
        // SAFETY: the verifier checks the offset and the width against the kernel's own type.
        unsafe { self.0.byte_add(constant(member)).cast::<T>().add(index).read_volatile() }
    }

    fn read_state(&self, entry: &mut Entry) {
        entry.status = Status(self.read::<usize>(Symbol::Status, 0) as u32);
        entry.state = TcpState(self.read(Symbol::TcpState, 0));
        entry.last_kind = SegmentKind(self.read(Symbol::TcpLastKind, 0));
    }

    fn set_timeout(&self, left: Seconds) {
        let milliseconds = left.seconds.saturating_mul(1000);
        // SAFETY: the value holds a reference to the entry.
        unsafe {
            kfunc!(ChangeTimeout(self.0.as_ptr() => *mut c_void, milliseconds => u32) -> i32)
        };
    }

    fn port(&self, member: Symbol) -> Port {
        Port::new(u16::from_be(self.read(member, 0)))
    }

    fn address(&self, member: Symbol, family: Family) -> Addr {
        let word = |index| self.read(member, index);
        match family {
            Family::V4 => Addr::from_v4_word(word(0)),
            Family::V6 => Addr::from_words([word(0), word(1), word(2), word(3)]),
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // SAFETY: this gives up the one reference that the value holds.
        unsafe { kfunc!(Release(self.0.as_ptr() => *mut c_void) -> ()) }
    }
}
