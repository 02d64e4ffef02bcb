//! Only a datagram's first fragment has its ports, so they are kept for the others.

use proxy_common::{
    base::net::Family,
    flow::{FlowKey, FragmentKey, FragmentPorts, Signal},
};

use super::{Content, Packet};
use crate::{kernel::Lookup, maps::FRAGMENTS};

impl Packet {
    pub fn fragment_key(&self) -> FragmentKey {
        let ipv4_protocol = if self.family == Family::V4 { self.ip_protocol } else { 0 };
        let FlowKey { src, dst, .. } = self.key;
        FragmentKey { src, dst, id: self.fragment_id, ipv4_protocol, _pad: [0; 3] }
    }

    #[inline(never)]
    pub fn remember_ports(&self) {
        let FlowKey { src_port, dst_port, protocol, .. } = self.key;
        // The map makes room by itself, so this fails only under contention, and loses a datagram.
        let _ = FRAGMENTS.insert(
            self.fragment_key(),
            FragmentPorts { src_port, dst_port, protocol, _pad: 0 },
            0,
        );
    }

    #[inline(never)]
    pub fn recall_ports(&mut self) -> Option<()> {
        self.content = Content::EarlyFragment;
        let first = FRAGMENTS.copy_of(&self.fragment_key())?;
        (self.key.src_port, self.key.dst_port) = (first.src_port, first.dst_port);
        (self.key.protocol, self.content) = (first.protocol, Content::Transport);
        self.segment.signal = Signal::None;
        Some(())
    }
}
