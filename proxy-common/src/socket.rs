//! What is stored with a translated socket.

use crate::{layout, net::Peer, node::Epoch, service::ServiceId};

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
