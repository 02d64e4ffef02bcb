//! Tells the programs whether to offload, and what they need to know for it.

mod entries;
mod hosted;
pub mod sysctls;

use std::io;

use anyhow::{Context, Result};
use hosted::Hosted;
use proxy_common::{
    base::{net::Seconds, symbol::Feature},
    features::offload::OffloadSettings,
};

use super::{Copied, Dataplane};
use crate::{
    bpf::{
        map,
        pins::Pins,
        programs::{Programs, Symbols},
    },
    host::{Inventory, conntrack},
    options::OffloadMode,
};

pub struct Offload {
    pub hosted: Hosted,
    settings: Copied<OffloadSettings>,
    /// The last that was logged.
    hindrance: Option<String>,
}

impl Offload {
    pub fn open(pins: &Pins, programs: &Programs) -> Result<Self> {
        sysctls::note(pins)?;
        entries::start(pins)?;
        let settings = Copied::adopt(pins.map(&map::OFFLOAD)?)?;
        Ok(Self { hosted: Hosted::open(pins, programs)?, settings, hindrance: None })
    }

    fn switch_on(&mut self) -> io::Result<()> {
        let timeout = |name| Seconds::new(conntrack::setting(name).unwrap_or(0));
        self.settings.update(|settings| {
            *settings = OffloadSettings {
                established: timeout("tcp_timeout_established"),
                close_wait: timeout("tcp_timeout_close_wait"),
                unacknowledged: timeout("tcp_timeout_unacknowledged"),
                is_on: true,
                tolerates_gaps: true,
                _pad: [0; 2],
            }
        })
    }

    /// The other settings go last, so that a successor finishes what a crash has left.
    fn switch_off(&mut self) -> Result<()> {
        self.settings.update(|settings| settings.is_on = false)?;
        hand_back(&self.settings.value)?;
        Ok(self.settings.update(|settings| *settings = OffloadSettings::default())?)
    }
}

impl Dataplane {
    /// Call it after conntrack has been tuned, and now and then. `is_liberal` is `conntrack.tcpBeLiberal`.
    pub fn tend_offload(&mut self, inventory: &Inventory, is_liberal: bool) -> Result<()> {
        if self.hooks.are_ours() {
            sysctls::restore(&self.pins, &self.offload.settings.value, is_liberal)?;
        }
        if self.options.offload == OffloadMode::Off {
            return self.offload.switch_off();
        }
        let found = hindrance(self.hooks.programs().symbols(), inventory);
        if let Some(warning) = found.as_ref().filter(|_| found != self.offload.hindrance) {
            tracing::warn!("{warning}");
        }
        self.offload.hindrance = found;
        match self.offload.hindrance {
            Some(_) => self.offload.switch_off(),
            None => Ok(self.offload.switch_on()?),
        }
    }
}

/// Why this node offloads nothing.
pub fn hindrance(symbols: &Symbols, inventory: &Inventory) -> Option<String> {
    let hooks = symbols.lack(Feature::Clsact).and(symbols.lack(Feature::Tcx));
    let cause = match symbols.lack(Feature::Packets).or(hooks) {
        Some(lack) => format!("the programs cannot see enough of this kernel ({lack})"),
        None if inventory.has_open_vswitch() => "Open vSwitch may need every packet".into(),
        None => return None,
    };
    Some(format!("no flow is offloaded, because {cause}; --offload=off ends this warning"))
}

/// For when no program corrects the timeouts of conntrack's entries any more.
pub fn hand_back(settings: &OffloadSettings) -> Result<()> {
    if !settings.tolerates_gaps {
        return Ok(());
    }
    conntrack::forget_gaps(false, |state| settings.timeout(state, false))
        .context("cannot give conntrack's entries of offloaded connections their full timeout")
}
