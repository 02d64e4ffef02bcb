//! The packet that an ICMP error is about.

use proxy_common::flow::FlowKey;

use super::{
    Fragment, Packet,
    wire::{Icmp, Ports, size},
};
use crate::kernel::Frame;

#[repr(C)]
pub struct Quote {
    /// The quoted packet has no `segment`, because only eight transport bytes are certain to be
    /// quoted.
    pub packet: Packet,
    /// The tuple that an answer to the quoted packet would have at this hook.
    pub answer: FlowKey,
}

impl Quote {
    #[inline(never)]
    pub fn parse(&mut self, frame: impl Frame, error: &Packet) -> Option<()> {
        let quoted = &mut self.packet;
        (quoted.network, quoted.family) = (error.transport + size::<Icmp>(), error.family);
        quoted.parse_ip(frame)?;
        quoted.key.protocol = quoted.protocol().filter(|_| quoted.fragment != Fragment::Later)?;
        frame.load::<Ports>(quoted.transport)?.write_to(&mut quoted.key);
        self.answer.set_to_answer(&quoted.key);
        self.answer.hook = error.key.hook;
        // A genuine error goes to the sender of what it quotes.
        (quoted.key.src == error.key.dst && quoted.transport + size::<Ports>() <= error.end)
            .then_some(())
    }
}
