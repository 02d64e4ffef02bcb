//! A step in the life of a TCP socket, at the cgroup's `sock_ops` hook.

use core::ffi::c_void;

use aya_ebpf::{
    bindings::{
        BPF_SOCK_OPS_ACTIVE_ESTABLISHED_CB, BPF_SOCK_OPS_STATE_CB, BPF_SOCK_OPS_STATE_CB_FLAG,
        BPF_SOCK_OPS_TIMEOUT_INIT, BPF_TCP_SYN_SENT, bpf_sock_ops,
    },
    btf_maps::SkStorage,
    helpers::generated as helpers,
};
use proxy_common::{
    base::net::{Addr, Family, Peer, Port},
    features::socket::{SocketCookie, SocketState},
    flow::Seq,
};

use super::{
    Handle,
    socket::{field, storage},
};

#[derive(Clone, Copy)]
pub struct SocketEvent(*mut bpf_sock_ops);

pub enum Stage {
    /// `Connecting` and `Connected` are of a client's socket, and have its SYN's sequence number.
    Connecting(Seq),
    Connected(Seq),
    /// Only after [`SocketEvent::announce_states`].
    Entering(SocketState),
}

impl SocketEvent {
    /// # Safety
    /// Before it is used, `context` must be that of a `sock_ops` hook.
    pub unsafe fn new(context: *mut c_void) -> Self {
        Self(context.cast())
    }

    pub fn stage(self) -> Option<Stage> {
        match field!(self.0, op) {
            // Unlike the hook for connecting, this comes once the sequence numbers are set. It comes
            // for listeners and for retransmissions too.
            BPF_SOCK_OPS_TIMEOUT_INIT if field!(self.0, state) == BPF_TCP_SYN_SENT => {
                let number = field!(self.0, snd_una);
                (number == field!(self.0, snd_nxt)).then_some(Stage::Connecting(Seq { number }))
            }
            BPF_SOCK_OPS_ACTIVE_ESTABLISHED_CB => {
                let (next, count) = (field!(self.0, snd_una), field!(self.0, bytes_acked));
                Some(Stage::Connected(Seq { number: next.wrapping_sub(count as u32) }))
            }
            BPF_SOCK_OPS_STATE_CB => Some(Stage::Entering(SocketState {
                number: field!(self.0, __bindgen_anon_1.args[1]),
            })),
            _ => None,
        }
    }

    /// Asks to be called at each change of the socket's state. Returns whether it will be.
    pub fn announce_states(self) -> bool {
        // Other programs have flags here too.
        let flags = field!(self.0, bpf_sock_ops_cb_flags) | BPF_SOCK_OPS_STATE_CB_FLAG;
        // SAFETY: the context is valid while the program runs.
        unsafe { helpers::bpf_sock_ops_cb_flags_set(self.0, flags as i32) as i32 == 0 }
    }

    pub fn cookie(self) -> SocketCookie {
        // SAFETY: the context is valid while the program runs.
        SocketCookie { cookie: unsafe { helpers::bpf_get_socket_cookie(self.0.cast()) } }
    }

    pub fn local(self, family: Family) -> Peer {
        // Both families' addresses are read, or the compiler would share one load between them,
        // which the verifier refuses.
        let v4 = Addr::from_v4_word(field!(self.0, local_ip4));
        let v6 = Addr::from_words([
            field!(self.0, local_ip6[0]),
            field!(self.0, local_ip6[1]),
            field!(self.0, local_ip6[2]),
            field!(self.0, local_ip6[3]),
        ]);
        let addr = if family == Family::V4 { v4 } else { v6 };
        Peer::new(addr, Port::new(field!(self.0, local_port) as u16))
    }

    pub fn remote(self, family: Family) -> Peer {
        let v4 = Addr::from_v4_word(field!(self.0, remote_ip4));
        let v6 = Addr::from_words([
            field!(self.0, remote_ip6[0]),
            field!(self.0, remote_ip6[1]),
            field!(self.0, remote_ip6[2]),
            field!(self.0, remote_ip6[3]),
        ]);
        let addr = if family == Family::V4 { v4 } else { v6 };
        Peer::new(addr, Port::new(u32::from_be(field!(self.0, remote_port)) as u16))
    }

    pub fn priority(self) -> u32 {
        let sock = field!(self.0, __bindgen_anon_2.sk);
        if sock.is_null() { 0 } else { field!(sock, priority) }
    }

    pub fn stored<T>(self, map: &SkStorage<T>) -> Option<Handle<T>> {
        let sock = field!(self.0, __bindgen_anon_2.sk);
        if sock.is_null() { None } else { storage(sock, map, 0) }
    }
}
