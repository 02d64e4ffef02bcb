//! The frames that come from outside.

use std::{fmt, net::SocketAddrV4};

use anyhow::Result;
use aya::maps::{Array, MapData};
use etherparse::PacketBuilder;
use serde::Serialize;

use super::programs::{FRAME, Frame};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Load {
    OneFlow,
    ManyFlows,
    /// As a client repeats it.
    OneSyn,
    /// Each opens a flow.
    ManySyns,
}

impl Load {
    pub const ALL: [Self; 4] = [Self::OneFlow, Self::ManyFlows, Self::OneSyn, Self::ManySyns];

    pub fn flows(self) -> u32 {
        if matches!(self, Self::OneFlow | Self::OneSyn) { 1 } else { 100_000 }
    }

    pub fn is_established(self) -> bool {
        matches!(self, Self::OneFlow | Self::ManyFlows)
    }

    /// Of one sample.
    pub fn packets(self) -> u32 {
        if self == Self::ManySyns { self.flows() } else { 500_000 }
    }

    /// No host has the clients' addresses.
    pub fn frames(self, to: SocketAddrV4) -> Result<Array<MapData, Frame>> {
        let mut frames = Array::create(self.flows(), 0)?;
        for flow in 0..self.flows() {
            let (client, port) =
                ([198, 18, 2, (1 + flow % 250) as u8], (30_000 + flow / 250) as u16);
            let ip = PacketBuilder::ethernet2([2, 0, 0, 0, 0, 1], [0; 6]).ipv4(
                client,
                to.ip().octets(),
                64,
            );
            let mut frame = [0; FRAME];
            match self.is_established() {
                true => ip.udp(port, to.port()).write(&mut &mut frame[..], &[0; FRAME - 42])?,
                false => {
                    let syn = ip.tcp(port, to.port(), flow.wrapping_mul(0x9e37_79b9), 1000).syn();
                    syn.write(&mut &mut frame[..], &[0; FRAME - 54])?
                }
            }
            frames.set(flow, frame, 0)?;
        }
        Ok(frames)
    }
}

impl fmt::Display for Load {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::OneFlow => "UDP, one flow",
            Self::ManyFlows => "UDP, 100,000 flows",
            Self::OneSyn => "One SYN, repeated",
            Self::ManySyns => "100,000 new SYNs",
        })
    }
}
