//! What is stored with a translated socket.

use crate::{
    base::net::{Peer, Seconds},
    flow::Phase,
    layout,
    node::Epoch,
    service::ServiceId,
};

layout! {
    /// A frontend that a socket addresses, and the backend that it really talks to.
    pub struct Binding [64] {
        pub frontend: Peer,
        pub backend: Peer,
        pub service: ServiceId,
        pub epoch: Epoch,
        pub in_use: bool,
        pub _pad: [u8; 3],
    }
}

/// The bindings of an unconnected UDP socket.
#[repr(C)]
pub struct UdpBindings {
    pub bindings: [Binding; 4],
    /// Set for good once translating in the socket could confuse the senders of answers.
    pub uses_packet_path: bool,
    pub _pad: [u8; 7],
}

const _: () = assert!(size_of::<UdpBindings>() == 264);

layout! {
    /// The kernel's name for a socket.
    pub struct SocketCookie [8] {
        pub cookie: u64,
    }
}

layout! {
    /// A translated TCP socket, for the `flows` command. Tools cannot iterate over socket storage.
    pub struct Connected [88] {
        pub client: Peer,
        pub frontend: Peer,
        pub backend: Peer,
        pub service: ServiceId,
        pub created: Seconds,
        pub state: SocketState,
    }
}

layout! {
    /// A TCP state, as the kernel's `tcp_states.h` numbers it.
    pub struct SocketState [4] {
        pub number: u32,
    }
}

impl SocketState {
    pub const SYN_SENT: Self = Self { number: 2 };
    pub const CLOSE: Self = Self { number: 7 };

    pub fn phase(self) -> Phase {
        match self.number {
            1 => Phase::Established,
            2 | 3 => Phase::Opening,
            4 | 5 | 8 => Phase::HalfClosed,
            _ => Phase::Closed,
        }
    }
}
