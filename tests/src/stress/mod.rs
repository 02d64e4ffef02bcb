//! Heavy but ordinary loads, each put on the agent and on kube-proxy.

mod backend;
mod clients;
mod patterns;
mod shelf;
mod stage;
mod tally;

pub use self::{
    patterns::Pattern,
    stage::{Stage, flood, sink},
    tally::{Tally, exceeds_beyond_chance},
};
use crate::{Proxy, Shape};

#[derive(Clone, Copy, Debug)]
pub struct Stress {
    pub pattern: Pattern,
    /// How many connections or queries.
    pub count: u32,
    /// How many begin in a second.
    pub rate: u32,
    /// Narrows the source ports of the agent's own table to this many, so that a small load can use
    /// them up. Netfilter keeps a port for as long as its entry, and so always gets all.
    pub ports: Option<u16>,
}

impl Stress {
    pub fn on_conntrack(self, shape: Shape) -> Tally {
        self.on(shape, Proxy::agent())
    }

    pub fn on_own_table(self, shape: Shape) -> Tally {
        let narrowed = |ports| format!("--snat-port-range=10000-{}", 10000 + ports - 1);
        self.on(shape, self.ports.map(narrowed).into_iter().fold(Proxy::own_table(), Proxy::flag))
    }

    pub fn on_kube_proxy(self, shape: Shape) -> Tally {
        self.on(shape, Proxy::oracle())
    }

    fn on(self, shape: Shape, proxy: Proxy) -> Tally {
        self.pattern.run(&Stage::new(shape, &proxy), self.count, self.rate)
    }
}
