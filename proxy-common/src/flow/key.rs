//! What a packet is looked up by.

use crate::{
    base::net::{Addr, Peer, Port, Protocol},
    choice, layout,
};

choice! {
    pub enum Hook {
        /// Before routing and netfilter.
        Ingress,
        /// After them.
        Egress,
    }
}

impl Hook {
    pub fn other(self) -> Self {
        if self == Self::Ingress { Self::Egress } else { Self::Ingress }
    }
}

layout! {
    /// A tuple: a packet's addresses and ports, and the hook at which it is seen.
    pub struct FlowKey [40] {
        pub src: Addr,
        pub dst: Addr,
        pub src_port: Port,
        pub dst_port: Port,
        pub protocol: Protocol,
        pub hook: Hook,
        pub _pad: u16,
    }
}

impl FlowKey {
    pub fn source(&self) -> Peer {
        Peer::new(self.src, self.src_port)
    }

    pub fn destination(&self) -> Peer {
        Peer::new(self.dst, self.dst_port)
    }

    /// The key of this packet's answer, which crosses the other hook.
    pub fn answer(&self) -> Self {
        let mut answer = Self::default();
        answer.set_to_answer(self);
        answer
    }

    /// As [`Self::answer`], without a copy on a BPF program's small stack.
    pub fn set_to_answer(&mut self, packet: &Self) {
        self.src = packet.dst;
        self.dst = packet.src;
        (self.src_port, self.dst_port) = (packet.dst_port, packet.src_port);
        (self.protocol, self.hook, self._pad) = (packet.protocol, packet.hook.other(), 0);
    }

    /// Whether the packet goes from one address and port to another.
    pub fn goes(&self, src: (&Addr, Port), dst: (&Addr, Port)) -> bool {
        self.src_port == src.1 && self.dst_port == dst.1 && self.src == *src.0 && self.dst == *dst.0
    }
}

layout! {
    /// A TCP connection's two ends, as they are in the client's packets.
    pub struct Connection [48] {
        pub client: Peer,
        pub server: Peer,
    }
}

impl Connection {
    pub fn of(request: &FlowKey) -> Self {
        Self { client: request.source(), server: request.destination() }
    }
}

layout! {
    /// A fragmented datagram.
    pub struct FragmentKey [40] {
        pub src: Addr,
        pub dst: Addr,
        pub id: u32,
        /// Zero in IPv6, where the id alone tells datagrams apart.
        pub ipv4_protocol: u8,
        pub _pad: [u8; 3],
    }
}

impl FragmentKey {
    pub fn is(&self, other: &Self) -> bool {
        (self.id, self.ipv4_protocol) == (other.id, other.ipv4_protocol)
            && self.src == other.src
            && self.dst == other.dst
    }
}

layout! {
    /// What only the first fragment carries.
    pub struct FragmentPorts [6] {
        pub src_port: Port,
        pub dst_port: Port,
        pub protocol: Protocol,
        pub _pad: u8,
    }
}
