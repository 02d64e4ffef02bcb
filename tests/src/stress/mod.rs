//! Heavy but ordinary loads, each put on the agent and on kube-proxy.

mod backend;
mod patterns;
mod shelf;
mod stage;
mod tally;

pub use self::{
    patterns::Pattern,
    stage::{Stage, flood, sink},
    tally::Tally,
};
use crate::{Proxy, Shape};

#[derive(Clone, Copy, Debug)]
pub struct Stress {
    pub pattern: Pattern,
    /// How many connections or queries.
    pub count: u32,
    /// How many begin in a second.
    pub rate: u32,
    /// Narrows the agent's source ports to this many, so that a small load can use them up.
    pub ports: Option<u16>,
}

impl Stress {
    pub fn on_agent(self, shape: Shape, agent: Proxy) -> Tally {
        let narrowed = |ports| format!("--snat-port-range=10000-{}", 10000 + ports - 1);
        self.on(shape, self.ports.map(narrowed).into_iter().fold(agent, Proxy::flag))
    }

    pub fn on_kube_proxy(self, shape: Shape) -> Tally {
        self.on(shape, Proxy::oracle())
    }

    fn on(self, shape: Shape, proxy: Proxy) -> Tally {
        self.pattern.run(&Stage::new(shape, &proxy), self.count, self.rate)
    }
}
