//! Chooses the NAT engine, and sets up what the conntrack engine needs.

use std::io;

use anyhow::{Context, Result, bail};
use proxy_common::{
    base::{net::Family, symbol::Feature},
    node::nat::{Engine, NatSettings},
};
use tracing::info;

use super::tag::table;
use crate::{
    bpf::programs::{Programs, Symbols},
    firewall::{self, Ruleset},
    host::{Device, Inventory, conntrack},
    options::{NatMode, Options},
};

#[derive(Clone, Debug, PartialEq, Eq)]
enum State {
    Bpf,
    /// New flows go to our table, and conntrack keeps those that it has.
    Draining,
    /// Under `auto` the engine never changes back, since rules that are flushed tend to return.
    Conntrack,
    /// Conntrack is wanted, and the kernel cannot do it, for this reason.
    Unable(String),
}

pub struct Nat {
    mode: NatMode,
    state: State,
}

impl Nat {
    /// Finds the engine that the node calls for. This may load modules, and changes nothing else.
    pub fn assess(mode: NatMode) -> Result<(Self, Symbols)> {
        let mut nat = Self { mode, state: State::Bpf };
        let symbols = if nat.wants_conntrack()? { nat.try_conntrack() } else { Symbols::resolve() };
        Ok((nat, symbols))
    }

    /// Takes over from an earlier agent, whose flows conntrack may hold.
    pub fn start(&mut self, earlier: &NatSettings) -> Result<()> {
        if self.state == State::Bpf && (earlier.consults_conntrack || table::exists()?) {
            self.state = State::Draining;
        }
        info!("new flows of the packet path go to the NAT engine {}", self.engine().name());
        Ok(())
    }

    pub fn engine(&self) -> Engine {
        if self.state == State::Conntrack { Engine::Conntrack } else { Engine::Bpf }
    }

    pub fn needs_table(&self) -> bool {
        matches!(self.state, State::Conntrack | State::Draining)
    }

    /// Decides again if rules have appeared. Returns whether the programs must be attached anew.
    pub fn review(&mut self, programs: &mut Programs) -> Result<bool> {
        if !(self.awaits_rules() && self.wants_conntrack()?) {
            return Ok(false);
        }
        let symbols = self.try_conntrack();
        info!("the node has netfilter chains now; the NAT engine is {}", self.engine().name());
        if programs.symbols().lack(Feature::Conntrack).is_some() {
            programs.relink(symbols);
        }
        Ok(true)
    }

    /// Removes the table once conntrack has nothing left to translate. Call it only after the
    /// programs have stopped tagging.
    pub fn finish_draining(&mut self) -> Result<()> {
        if self.state == State::Draining
            && !conntrack::has_live_entry(|_| true).context(CANNOT_LIST)?
        {
            table::remove().context(super::tag::CANNOT_WRITE)?;
            self.state = State::Bpf;
        }
        Ok(())
    }

    /// Fails if conntrack is wanted and unavailable, and our own table could surprise the operator.
    pub fn verdict(&self) -> Result<()> {
        let State::Unable(cause) = &self.state else { return Ok(()) };
        let consequence = if self.mode == NatMode::Conntrack {
            "--nat=conntrack asks for it".to_owned()
        } else {
            let rules = Ruleset::read().context("cannot read netfilter's rules")?;
            let Some(chain) = rules.chain_that_relies_on_nat() else { return Ok(()) };
            format!(
                "without it {chain} sees Service traffic already translated, so a NodePort that it \
                 closes may be open"
            )
        };
        bail!(
            "netfilter cannot translate for the agent ({cause}), and {consequence}; use a kernel \
             with nf_tables and nf_nat, or accept the difference with --nat=bpf"
        )
    }

    pub fn settings(
        &self,
        options: &Options,
        inventory: &Inventory,
        (has_ipsec, earlier): (bool, &NatSettings),
    ) -> NatSettings {
        let filters = |family| firewall::filters_bridges(family) && !inventory.has_open_vswitch();
        NatSettings {
            engine: self.engine(),
            consults_conntrack: self.needs_table(),
            fast_path: options.fast_path,
            has_ipsec,
            filters_switched_v4: filters(Family::V4),
            filters_switched_v6: filters(Family::V6),
            has_veth_gateway: inventory.has_veth_gateway(),
            has_second_subnet: inventory.devices.values().any(Device::has_second_subnet),
            has_xdp: options.has_xdp(),
            has_switch: inventory.has_switch(),
            ..*earlier
        }
    }

    fn awaits_rules(&self) -> bool {
        self.mode == NatMode::Auto && matches!(self.state, State::Bpf | State::Draining)
    }

    fn wants_conntrack(&self) -> Result<bool> {
        Ok(match self.mode {
            NatMode::Auto => firewall::is_in_use().context("cannot list netfilter's chains")?,
            mode => mode == NatMode::Conntrack,
        })
    }

    fn try_conntrack(&mut self) -> Symbols {
        // The table comes first, because it loads the modules whose symbols the offload uses.
        self.state = match table::try_out() {
            Ok(()) => State::Conntrack,
            Err(error) => State::Unable(format!("the kernel refuses our nftables table: {error}")),
        };
        Symbols::resolve()
    }
}

const CANNOT_LIST: &str = "cannot list conntrack's entries; the kernel needs CONFIG_NF_CT_NETLINK";

/// Removes the nftables table, unless connections would lose their translation. Returns whether it
/// stays.
pub fn cleanup() -> io::Result<bool> {
    if !table::exists()? {
        return Ok(false);
    }
    let others = Ruleset::read()?;
    let depends = Family::ALL.map(|family| !others.keeps_nat_running(family));
    let stays =
        depends.contains(&true) && conntrack::has_live_entry(|family| depends[family as usize])?;
    if stays { table::retire() } else { table::remove() }?;
    Ok(stays)
}
