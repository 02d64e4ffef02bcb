//! Remembers routes until the kernel's next tick, since a lookup costs as much as all the rest.

use proxy_common::{
    base::{
        hash::mix,
        net::{Addr, IfIndex, Port},
    },
    flow::FlowKey,
};

use crate::{
    deliver::Exit,
    kernel::{Frame, Lookup, RouteQuery, Xdp},
    maps::XDP_DEVICES,
};

const SLOTS: usize = 64;

#[repr(C)]
pub struct Hops {
    known: [Hop; SLOTS],
    question: FlowKey,
    query: RouteQuery,
}

/// Where packets between two addresses go.
#[repr(C)]
pub struct Hop {
    src: Addr,
    dst: Addr,
    tick: u64,
    entry: IfIndex,
    pub exit: IfIndex,
    /// The destination and the source of the frame.
    pub macs: [u16; 6],
    /// A device that is shared, or promiscuous, also sees frames for others.
    own_mac: [u16; 3],
    /// The largest packet that is known to fit.
    size: u16,
}

impl Hops {
    /// `None` unless the frame is for this node, and a driver can send it on.
    pub fn find(&mut self, frame: Xdp, key: &FlowKey, size: u16, tick: u64) -> Option<&Hop> {
        let Self { known, question, query } = self;
        let hop = &mut known[mix(key.src.fold().wrapping_mul(3) ^ key.dst.fold()) as usize % SLOTS];
        let is_fresh = hop.tick == tick && hop.entry == frame.device() && hop.size >= size;
        if !(is_fresh && hop.src == key.src && hop.dst == key.dst) {
            // The lookup has no ports, or a flow's ECMP path would depend on which packet asked
            // last.
            *question = *key;
            (question.src_port, question.dst_port) = (Port::new(0), Port::new(0));
            hop.look_up(frame, question, query, size)?;
            hop.tick = tick;
        }
        let ([a, b, c], [x, y, z]): ([u16; 3], _) = (frame.peek(0)?, hop.own_mac);
        ((a ^ x) | (b ^ y) | (c ^ z) == 0).then_some(hop)
    }
}

impl Hop {
    #[inline(never)]
    fn look_up(
        &mut self,
        frame: Xdp,
        key: &FlowKey,
        query: &mut RouteQuery,
        size: u16,
    ) -> Option<()> {
        let entry = XDP_DEVICES.copy_of(&frame.device())?;
        Exit::find(frame, query, key, entry.routed, size)
            .ok()
            .filter(|&it| it != Exit::ToNextHop)?;
        // Many drivers transmit for XDP only while they have a program themselves.
        XDP_DEVICES.find(&query.device)?;
        (self.src, self.dst, self.size) = (key.src, key.dst, size);
        (self.entry, self.exit) = (frame.device(), query.device);
        self.macs = bytemuck::cast([query.dst_mac.octets, query.src_mac.octets]);
        self.own_mac = bytemuck::cast(entry.mac.octets);
        Some(())
    }
}
