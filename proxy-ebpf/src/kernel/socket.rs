//! A socket call at a cgroup hook.

use core::{ffi::c_void, ptr};

use aya_ebpf::{
    bindings::{BPF_SK_STORAGE_GET_F_CREATE, bpf_sock, bpf_sock_addr, bpf_sock_tuple},
    btf_maps::SkStorage,
    helpers::generated as helpers,
};
use proxy_common::{
    base::{
        net::{Addr, Family, Peer, Port, Protocol},
        symbol::Symbol,
    },
    features::socket::SocketCookie,
    node::NetnsCookie,
};

use super::{Argument, Handle, Netns, global::argument, memory::Address, symbol::constant};

pub(super) const CURRENT_NETNS: u64 = u64::MAX;

#[repr(i32)]
pub enum Permission {
    Deny = 0,
    Allow = 1,
}

#[derive(Clone, Copy)]
pub struct Socket {
    ctx: *mut bpf_sock_addr,
    /// The family of the call's address. An IPv6 call may carry a mapped IPv4 address.
    family: Family,
}

/// Reads a field of a kernel structure. Volatile, because the verifier refuses the pointer
/// arithmetic and the wider loads that the compiler would otherwise use.
macro_rules! field {
    ($pointer:expr, $($field:tt)+) => {{
        let pointer = $pointer;
        // SAFETY: the context and its socket are valid while the program runs.
        unsafe { (&raw const (*pointer).$($field)+).read_volatile() }
    }};
}
pub(super) use field;

impl Socket {
    /// # Safety
    /// `context` must be that of a socket call of this family.
    pub unsafe fn new(context: *mut c_void, family: Family) -> Self {
        Self { ctx: context.cast(), family }
    }

    fn sock(self) -> *mut bpf_sock {
        field!(self.ctx, __bindgen_anon_1.sk)
    }

    pub fn protocol(self) -> Option<Protocol> {
        match field!(self.ctx, protocol) {
            6 => Some(Protocol::Tcp),
            17 => Some(Protocol::Udp),
            _ => None,
        }
    }

    /// The address that the call passes or returns.
    pub fn address(self) -> Peer {
        let addr = match self.family {
            Family::V4 => Addr::from_v4_word(field!(self.ctx, user_ip4)),
            Family::V6 => Addr::from_words([
                field!(self.ctx, user_ip6[0]),
                field!(self.ctx, user_ip6[1]),
                field!(self.ctx, user_ip6[2]),
                field!(self.ctx, user_ip6[3]),
            ]),
        };
        Peer::new(addr, Port::new(u16::from_be(field!(self.ctx, user_port) as u16)))
    }

    pub fn set_address(self, peer: &Peer) {
        let [a, b, c, d] = peer.addr.words();
        // SAFETY: the context is valid, and these hooks may write the address of their family.
        unsafe {
            match self.family {
                Family::V4 => (&raw mut (*self.ctx).user_ip4).write_volatile(d),
                Family::V6 => {
                    (&raw mut (*self.ctx).user_ip6[0]).write_volatile(a);
                    (&raw mut (*self.ctx).user_ip6[1]).write_volatile(b);
                    (&raw mut (*self.ctx).user_ip6[2]).write_volatile(c);
                    (&raw mut (*self.ctx).user_ip6[3]).write_volatile(d);
                }
            }
            (&raw mut (*self.ctx).user_port).write_volatile(peer.port.number.to_be().into());
        }
    }

    /// Whether the socket is tied to an address or a device. An IPv6 socket that has an address
    /// has a placeholder in its IPv4 field.
    pub fn is_bound(self) -> bool {
        field!(self.sock(), src_ip4) | field!(self.sock(), bound_dev_if) != 0
    }

    /// The address that the socket is bound to, if any, for a call to `family`.
    pub fn source(self, family: Family) -> Addr {
        // Both families' addresses are read, or the compiler would share one load between them,
        // which the verifier refuses.
        let sock = self.sock();
        let v4 = Addr::from_v4_word(field!(sock, src_ip4));
        let v6 = Addr::from_words([
            field!(sock, src_ip6[0]),
            field!(sock, src_ip6[1]),
            field!(sock, src_ip6[2]),
            field!(sock, src_ip6[3]),
        ]);
        if family == Family::V4 { v4 } else { v6 }
    }

    /// Gives a socket that connects its source address. One that has a port already keeps its own.
    #[inline(never)]
    pub fn bind(self, addr: &Addr) {
        let [a, b, c, d] = addr.words();
        // `struct sockaddr_in` and `struct sockaddr_in6`, whose first word is the family and the port.
        let (mut address, len) = match self.family {
            Family::V4 => ([2, d, 0, 0, 0, 0, 0], 16),
            Family::V6 => ([10, 0, a, b, c, d, 0], 28),
        };
        // SAFETY: the helper reads `len` bytes of the address.
        unsafe { helpers::bpf_bind(self.ctx, address.as_mut_ptr().cast(), len) };
    }

    /// Gives one IPv4 datagram its source address. Only the hook for IPv4 sees those.
    pub fn send_from(self, addr: &Addr) {
        if self.family == Family::V4 {
            // SAFETY: the context is valid, and the hook for sending may write this field.
            unsafe { (&raw mut (*self.ctx).msg_src_ip4).write_volatile(addr.words()[3]) }
        }
    }

    pub fn priority(self) -> u32 {
        field!(self.sock(), priority)
    }

    /// Sets `SO_PRIORITY`, which each of the socket's packets inherits. For `connect` only.
    pub fn set_priority(self, priority: u32) {
        const SOL_SOCKET: i32 = 1;
        const SO_PRIORITY: i32 = 12;
        self.set_option(SOL_SOCKET, SO_PRIORITY, priority);
    }

    /// Sets `TCP_MAXSEG`. For `connect` only.
    pub fn limit_segments(self, bytes: u32) {
        const SOL_TCP: i32 = 6;
        const TCP_MAXSEG: i32 = 2;
        self.set_option(SOL_TCP, TCP_MAXSEG, bytes);
    }

    fn set_option(self, level: i32, name: i32, mut value: u32) {
        let value = (&raw mut value).cast();
        // SAFETY: the helper reads four bytes at `value`.
        unsafe { helpers::bpf_setsockopt(self.ctx.cast(), level, name, value, 4) };
    }

    pub fn cookie(self) -> SocketCookie {
        // SAFETY: the context is valid.
        SocketCookie { cookie: unsafe { helpers::bpf_get_socket_cookie(self.ctx.cast()) } }
    }

    pub fn netns(self) -> NetnsCookie {
        // SAFETY: the context is valid.
        NetnsCookie { cookie: unsafe { helpers::bpf_get_netns_cookie(self.ctx.cast()) } }
    }

    /// Whether a TCP socket has a protocol on top of it. Before it connects, only MPTCP's have.
    #[inline(never)]
    pub fn has_upper_layer(self) -> bool {
        self.follow(Symbol::UpperLayer).is_some()
    }

    /// `None` if the kernel does not let programs read its memory.
    pub fn namespace(self) -> Option<Netns> {
        self.follow(Symbol::SocketNetns).map(Netns)
    }

    /// Follows a pointer in the kernel's `struct sock`. `None` if it is null, or the kernel
    /// does not let programs read its memory.
    fn follow(self, member: Symbol) -> Option<Address> {
        let pointer = || Address::of(self.sock()).get(member);
        (constant(Symbol::ReadsSockets) != 0).then(pointer).filter(|it| !it.is_null())
    }

    pub fn context(self) -> SocketContext {
        SocketContext(self.ctx)
    }

    /// What is stored with this socket. It is freed with the socket, and never evicted.
    pub fn stored<T>(self, map: &SkStorage<T>) -> Option<Handle<T>> {
        storage(self.sock(), map, 0)
    }

    /// As [`Self::stored`], but starts with zeros if there is nothing.
    pub fn store<T>(self, map: &SkStorage<T>) -> Option<Handle<T>> {
        storage(self.sock(), map, BPF_SK_STORAGE_GET_F_CREATE)
    }

    pub fn refuse(self) -> Permission {
        const ECONNREFUSED: i32 = 111;
        // SAFETY: the helper takes no pointers.
        unsafe { helpers::bpf_set_retval(-ECONNREFUSED) };
        Permission::Deny
    }
}

/// What a global function gets of a call. It cannot reach the address, since the verifier must know
/// its family.
#[derive(Clone, Copy)]
pub struct SocketContext(*mut bpf_sock_addr);

argument!([] SocketContext => *mut bpf_sock_addr, |it| it.0, |it| Some(Self(it)));

impl SocketContext {
    /// Whether TCP to this address would find a listener in the socket's namespace.
    pub fn can_reach_listener(self, listener: &Peer) -> bool {
        with_tuple(&Peer::new(listener.addr, Port::new(0)), listener, |tuple, len| {
            // SAFETY: `tuple` has `len` bytes.
            unsafe { helpers::bpf_sk_lookup_tcp(self.0.cast(), tuple, len, CURRENT_NETNS, 0) }
        })
    }
}

pub(super) fn storage<T>(sock: *mut bpf_sock, map: &SkStorage<T>, flags: u32) -> Option<Handle<T>> {
    let (map, sock) = (ptr::from_ref(map).cast_mut().cast(), sock.cast());
    // SAFETY: the map's values are `T`s, all valid as zeros, that live as long as the socket.
    unsafe {
        Handle::new(helpers::bpf_sk_storage_get(map, sock, ptr::null_mut(), flags.into()).cast())
    }
}

/// Runs a socket lookup for a packet from `src` to `dst`, and says whether it found one.
pub(super) fn with_tuple(
    src: &Peer,
    dst: &Peer,
    lookup: impl Fn(*mut bpf_sock_tuple, u32) -> *mut bpf_sock,
) -> bool {
    read_found(src, dst, lookup, |_| ()).is_some()
}

/// As [`with_tuple`], and reads from the socket that was found.
pub(super) fn read_found<R>(
    src: &Peer,
    dst: &Peer,
    lookup: impl Fn(*mut bpf_sock_tuple, u32) -> *mut bpf_sock,
    read: impl FnOnce(*mut bpf_sock) -> R,
) -> Option<R> {
    let ports = bytemuck::cast([src.port, dst.port].map(|port| port.number.to_be()));
    let ([a, b, c, d], [e, f, g, h]) = (src.addr.words(), dst.addr.words());
    let (mut tuple, len) = match dst.addr.family() {
        Family::V4 => ([d, h, ports, 0, 0, 0, 0, 0, 0], 12),
        Family::V6 => ([a, b, c, d, e, f, g, h, ports], 36),
    };
    let found = lookup(tuple.as_mut_ptr().cast(), len);
    if found.is_null() {
        return None;
    }
    let value = read(found);
    // SAFETY: the lookup took a reference to this socket.
    unsafe { helpers::bpf_sk_release(found.cast()) };
    Some(value)
}
