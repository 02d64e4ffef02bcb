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

impl SocketCookie {
    /// Cookies come in a row, and so do their slots.
    pub fn slot(self) -> u32 {
        self.cookie as u32 % 8192
    }
}

layout! {
    /// A translated TCP socket, in its slot or else in the list of those that have none.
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

impl Connected {
    /// Whether the socket has sent a SYN, and has not closed since.
    pub fn is_live(&self) -> bool {
        ![SocketState::default(), SocketState::CALLING, SocketState::CLOSE].contains(&self.state)
    }

    /// A call that fails before its SYN has no event that would free its slot. The wait is long,
    /// because TCP Fast Open holds the SYN back until there is data.
    pub fn is_abandoned(&self, now: Seconds) -> bool {
        self.state == SocketState::CALLING && now.since(self.created) > Seconds::new(3600)
    }
}

impl SocketState {
    /// Our own state, from `connect` until the SYN.
    pub const CALLING: Self = Self { number: u32::MAX };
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
