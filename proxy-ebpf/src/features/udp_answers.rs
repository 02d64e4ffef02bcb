//! Follows the first datagram of each UDP flow to its answer, as if it were a SYN.

use proxy_common::{
    base::{
        hash::mix,
        net::{Addr, Peer, Port, Protocol},
    },
    features::{
        handshake::{DATAGRAM_SLOTS, Handshake},
        socket::SocketCookie,
    },
    flow::{FlowKey, Seq},
    node::nat::Path,
    service::ServiceId,
};

use super::handshake;
use crate::kernel::global;

/// The number under which a datagram waits for an answer to this address.
pub fn number_of(addr: &Addr, port: Port) -> Seq {
    Seq { number: mix(addr.fold() ^ u64::from(port.number) << 16) as u32 }
}

/// The number of a translated socket's datagram, whose source is not known yet.
pub fn number_of_socket(socket: SocketCookie) -> Seq {
    Seq { number: mix(socket.cookie) as u32 }
}

pub fn expect(number: Seq, request: &FlowKey, service: ServiceId, backend: &Peer) {
    if request.protocol == Protocol::Udp {
        expect_datagram(number.number, request, service.id, backend);
    }
}

global! {
    fn expect_datagram(number: u32, request: &FlowKey, service: u64, backend: &Peer) {
        let last = Seq { number };
        handshake::begin_in::<DATAGRAM_SLOTS>(last, |it: &mut Handshake| {
            (it.client.addr, it.frontend.addr, it.backend) = (request.src, request.dst, *backend);
            (it.service, it.last) = (ServiceId { id: service }, last);
            (it.path, it.masquerade, it.is_udp) = (Path::Packet, false, true);
        });
    }
}

/// For a datagram that has turned out to belong to an older flow, with another backend.
pub fn forget(request: &FlowKey) {
    if request.protocol == Protocol::Udp {
        handshake::forget(&request.dst, number_of(&request.src, request.src_port));
    }
}

/// Concludes the flow that a packet answers, if there is one.
pub fn observe(key: &FlowKey) {
    if key.protocol == Protocol::Udp {
        answered(number_of(&key.dst, key.dst_port), &key.src);
    }
}

pub fn answered(number: Seq, from: &Addr) {
    if handshake::may_await_datagram(number) {
        handshake::answered(from, number);
    }
}
