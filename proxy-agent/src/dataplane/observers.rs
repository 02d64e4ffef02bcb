//! Which flows our own table may take beside conntrack, because none of the node's rules could tell.

use anyhow::{Context, Result};

use crate::host::netfilter::{self, Ruleset, Shortcut};

#[derive(Default)]
pub struct Observers {
    pub allow_switched_flows: bool,
    pub allow_localhost_flows: bool,
    /// Why packets lose their tags, if they do.
    pub problem: Option<String>,
    /// Of legacy iptables when the rules were read.
    fingerprint: Option<u64>,
}

impl Observers {
    /// Legacy iptables announces no change, so ask often.
    pub fn has_news(&self) -> bool {
        netfilter::legacy_fingerprint().ok() != self.fingerprint
    }

    /// Takes note of the rules without a look at them, and so allows nothing.
    pub fn skip(&mut self) {
        *self = Self { fingerprint: netfilter::legacy_fingerprint().ok(), ..Self::default() };
    }

    pub fn read(&mut self) -> Result<()> {
        self.skip();
        let rules = Ruleset::read().context("cannot read netfilter's rules")?;
        self.allow_switched_flows = rules.observer_of(Shortcut::SwitchedFlow).is_none();
        self.allow_localhost_flows = rules.observer_of(Shortcut::LocalhostFlow).is_none();
        self.problem = rules.overwrites_priority().map(|chain| {
            format!(
                "{chain} sets the priority of packets before they are translated, and so keeps them \
                 from their Services; move that rule to a forward or postrouting chain"
            )
        });
        Ok(())
    }
}
