//! The timeouts of the flow table.

use crate::{base::net::Seconds, layout};

layout! {
    /// How long an idle flow is kept. These follow kube-proxy's conntrack settings.
    pub struct Timeouts [16] {
        pub established: Seconds,
        pub half_closed: Seconds,
        pub udp: Seconds,
        pub udp_stream: Seconds,
    }
}

impl Timeouts {
    pub const DEFAULT: Self = Self {
        established: Seconds::new(24 * 3600),
        half_closed: Seconds::new(3600),
        udp: Seconds::new(30),
        udp_stream: Seconds::new(120),
    };

    /// Takes the default for each timeout that is zero.
    pub fn or_default(self) -> Self {
        let or = |chosen: Seconds, default| if chosen.seconds == 0 { default } else { chosen };
        Self {
            established: or(self.established, Self::DEFAULT.established),
            half_closed: or(self.half_closed, Self::DEFAULT.half_closed),
            udp: or(self.udp, Self::DEFAULT.udp),
            udp_stream: or(self.udp_stream, Self::DEFAULT.udp_stream),
        }
    }
}
