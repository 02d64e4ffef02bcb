//! Entries of netfilter's conntrack, through the kernel's functions for programs.
//!
//! Serving a Service needs none of this. A kernel without these functions has no entry for any
//! tuple.

use core::{ffi::c_void, ptr};

use proxy_common::{
    base::{
        net::{Addr, Family, Port, Protocol, Seconds},
        symbol::Symbol,
    },
    features::conntrack::{Entry, Status, TcpFlags, TcpState},
    flow::{FlowKey, Seq},
};

use super::{
    Argument, Skb, Xdp,
    symbol::{constant, kfunc},
};

/// The arguments of the kernel's functions, which would not fit the stack.
#[repr(C)]
pub struct Query {
    /// `struct bpf_sock_tuple`.
    tuple: [u32; 9],
    options: Options,
    family: Family,
}

/// `struct bpf_ct_opts`, as Linux 6.1 has it.
#[repr(C)]
pub struct Options {
    netns: i32,
    error: i32,
    protocol: Protocol,
    direction: u8,
    reserved: [u8; 2],
}

/// A packet at a hook for which the kernel has a function that looks entries up.
pub trait Tracked: Copy {
    /// `length` is that of one family's tuple.
    fn look_up(self, tuple: &mut [u32; 9], length: u32, options: &mut Options) -> *mut c_void;
}

macro_rules! tracked {
    ($packet:ty, $function:ident) => {
        impl Tracked for $packet {
            fn look_up(self, tuple: &mut [u32; 9], length: u32, options: &mut Options) -> *mut c_void {
                // SAFETY: the function reads the tuple and writes the options, each within its
                // length.
                unsafe {
                    kfunc!($function(
                        self.into_raw() => <$packet as Argument>::Raw,
                        tuple.as_mut_ptr() => *mut u32,
                        length => u32,
                        options => *mut Options,
                        size_of::<Options>() as u32 => u32
                    ) -> *mut c_void)
                }
            }
        }
    };
}

tracked!(Skb, Lookup);
tracked!(Xdp, LookupInDriver);

impl Query {
    /// Sets the tuple that the next lookup asks about.
    #[inline(never)]
    pub fn set_tuple(&mut self, key: &FlowKey) {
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

    fn look_up(&mut self, packet: impl Tracked) -> Option<Connection> {
        let Self { tuple, options, family } = self;
        let mut call = |length| packet.look_up(tuple, length, options);
        ptr::NonNull::new(call(if *family == Family::V4 { 12 } else { 36 })).map(Connection)
    }

    /// Copies the state and the tuples of the tuple's entry, if it has one.
    pub fn read(&mut self, packet: impl Tracked, entry: &mut Entry) -> Option<()> {
        let connection = self.look_up(packet)?;
        connection.read_state(self.options.direction != 0, entry);
        connection.read_tuples(self.family, entry);
        Some(())
    }

    /// Copies the state of the tuple's entry, and gives it the timeout that `left` returns, if any.
    pub fn renew(
        &mut self,
        skb: Skb,
        entry: &mut Entry,
        left: impl FnOnce(&Entry) -> Option<Seconds>,
    ) -> Option<()> {
        let connection = self.look_up(skb)?;
        connection.read_state(self.options.direction != 0, entry);
        let seq = |member| Seq { number: connection.read(member) };
        entry.last_followed = [seq(Symbol::TcpLastEnd), seq(Symbol::TcpLastAck)];
        left(entry).map(|left| connection.set_timeout(left))
    }

    /// Has the tuple's entry expire in `left`, unless a packet renews it.
    pub fn set_timeout(&mut self, skb: Skb, left: Seconds) {
        if let Some(connection) = self.look_up(skb) {
            connection.set_timeout(left);
        }
    }
}

/// A reference to a `struct nf_conn`.
struct Connection(ptr::NonNull<c_void>);

impl Connection {
    fn read<T>(&self, member: Symbol) -> T {
        self.read_at(constant(member))
    }

    fn read_at<T>(&self, offset: usize) -> T {
        // SAFETY: the verifier checks the offset and the width against the kernel's own type.
        unsafe { self.0.byte_add(offset).cast::<T>().read_volatile() }
    }

    fn read_state(&self, is_reply: bool, entry: &mut Entry) {
        use Symbol::{OriginalTcpFlags, OriginalTcpMaxAck, ReplyTcpFlags};
        entry.status = Status(self.read::<usize>(Symbol::Status) as u32);
        (entry.state, entry.is_reply) = (TcpState(self.read(Symbol::TcpState)), is_reply);
        // Both sides are read, since the verifier is slow with an offset that varies.
        let side = |shift: usize| {
            let max_ack = Seq { number: self.read_at(constant(OriginalTcpMaxAck) + shift) };
            (TcpFlags(self.read_at(constant(OriginalTcpFlags) + shift)), max_ack)
        };
        let (original, reply) =
            (side(0), side(constant(ReplyTcpFlags) - constant(OriginalTcpFlags)));
        let (own, other) = if is_reply { (reply, original) } else { (original, reply) };
        (entry.tcp_flags, entry.max_ack) = ([own.0, other.0], own.1);
    }

    fn read_tuples(&self, family: Family, entry: &mut Entry) {
        use Symbol::*;
        let read = |shift: usize, tuple: &mut FlowKey| {
            let address = |start: usize| {
                let word = |index: usize| self.read_at(start + shift + 4 * index);
                match family {
                    Family::V4 => Addr::from_v4_word(word(0)),
                    Family::V6 => Addr::from_words([word(0), word(1), word(2), word(3)]),
                }
            };
            let port = |member| Port::new(u16::from_be(self.read_at(constant(member) + shift)));
            tuple.src = address(constant(OriginalSource));
            tuple.dst = address(constant(OriginalDestination));
            (tuple.src_port, tuple.dst_port) =
                (port(OriginalSourcePort), port(OriginalDestinationPort));
        };
        read(0, &mut entry.original);
        read(constant(ReplySource) - constant(OriginalSource), &mut entry.reply);
    }

    fn set_timeout(&self, left: Seconds) {
        let milliseconds = left.seconds.saturating_mul(1000);
        // SAFETY: the value holds a reference to the entry.
        unsafe {
            kfunc!(ChangeTimeout(self.0.as_ptr() => *mut c_void, milliseconds => u32) -> i32)
        };
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // SAFETY: this gives up the one reference that the value holds.
        unsafe { kfunc!(Release(self.0.as_ptr() => *mut c_void) -> ()) }
    }
}
