//! What a packet is looked up by.

use crate::{
    choice, layout,
    net::{Addr, Peer, Port, Protocol},
};

choice! {
    pub enum Hook {
        /// Before routing and netfilter.
        Ingress,
        /// After them.
        Egress,
    }
}

layout! {
    /// A packet's addresses and ports, and the hook at which it is seen.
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
    #[inline(always)]
    pub fn source(&self) -> Peer {
        Peer::new(self.src, self.src_port)
    }

    #[inline(always)]
    pub fn destination(&self) -> Peer {
        Peer::new(self.dst, self.dst_port)
    }

    /// The key of this packet's answer, which crosses the other hook.
    #[inline(always)]
    pub fn answer(&self) -> Self {
        let mut answer = Self::default();
        answer.set_to_answer(self);
        answer
    }

    /// As [`Self::answer`], without a copy on a BPF program's small stack.
    #[inline(always)]
    pub fn set_to_answer(&mut self, packet: &Self) {
        self.src = packet.dst;
        self.dst = packet.src;
        (self.src_port, self.dst_port) = (packet.dst_port, packet.src_port);
        self.hook = if packet.hook == Hook::Ingress { Hook::Egress } else { Hook::Ingress };
        (self.protocol, self._pad) = (packet.protocol, 0);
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

layout! {
    /// What only the first fragment carries.
    pub struct FragmentPorts [6] {
        pub src_port: Port,
        pub dst_port: Port,
        pub protocol: Protocol,
        pub _pad: u8,
    }
}
