//! A TCP connection through a node, played from both ends.

use std::net::SocketAddr;

use tests::Protocol;

use crate::{
    rig::Port,
    wire::{ACK, FIN, Packet},
};

pub struct Connection<'a> {
    port: &'a Port,
    /// The SYN, as the client sent it and as the backend got it.
    pub request: Packet,
    pub served: Packet,
}

impl<'a> Connection<'a> {
    /// Afterwards the client's next sequence number is 101, and the backend's 501.
    #[track_caller]
    pub fn open(port: &'a Port, client: SocketAddr, frontend: SocketAddr) -> Self {
        let request = Packet::new(Protocol::Tcp, client, frontend);
        let connection = Self { port, served: port.exchange(&request), request };
        connection.client_sends(ACK, 101, 501);
        connection
    }

    #[track_caller]
    pub fn client_sends(&self, flags: u8, seq: u32, ack: u32) {
        let arrived = self.port.forward(&self.request.segment(flags, seq, ack));
        assert_eq!(arrived.ends(), self.served.ends());
    }

    #[track_caller]
    pub fn backend_sends(&self, flags: u8, seq: u32, ack: u32) {
        let arrived = self.port.forward(&self.served.answer().segment(flags, seq, ack));
        assert_eq!(arrived.ends(), self.request.answer().ends());
    }

    #[track_caller]
    pub fn assert_carries_on(&self) {
        self.client_sends(ACK, 101, 501);
        self.backend_sends(ACK, 501, 101);
    }

    #[track_caller]
    pub fn close(&self) {
        self.client_sends(FIN | ACK, 101, 501);
        self.backend_sends(FIN | ACK, 501, 102);
        self.client_sends(ACK, 102, 502);
    }
}
