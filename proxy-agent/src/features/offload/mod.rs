//! Tells the programs whether to offload, and what they need to know for it.

mod entries;
mod hosted;

use anyhow::{Context as _, Result};
use hosted::Hosted;
use proxy_common::{
    base::{
        net::Seconds,
        symbol::Feature::{Clsact, Packets, Tcx},
    },
    features::offload::OffloadSettings,
};

use super::interface::{Context, Feature, Trigger};
use crate::{
    bpf::{
        pins::Pins,
        programs::{Programs, Symbols},
    },
    config::Config,
    dataplane::{Dataplane, upgrade::sysctls},
    host::{Inventory, conntrack},
    model::ObjectName,
    options::OffloadMode,
    plan::ServicePlan,
    problems::Work,
};

pub struct Offload {
    hosted: Hosted,
    /// The last warning that was logged.
    why_off: Option<String>,
}

impl Feature for Offload {
    fn update(&mut self, trigger: Trigger, Context { shared, dataplane, .. }: &mut Context) {
        if trigger == Trigger::Rules {
            shared.problems.report(Work::Offload, self.configure(&shared.config, dataplane));
        }
    }

    fn amend(&mut self, name: &ObjectName, plan: Option<&mut ServicePlan>, _: &mut Context) {
        if let Err(error) = self.hosted.apply(name, plan.as_deref()) {
            tracing::warn!(
                "cannot list the local endpoints of {name}, and will try again: {error}"
            );
        }
    }

    fn repair(&mut self) -> Result<()> {
        Ok(self.hosted.repair()?)
    }
}

impl Offload {
    pub fn start(pins: &Pins, programs: &Programs) -> Result<Self> {
        entries::start(pins)?;
        Ok(Self { hosted: Hosted::open(pins, programs)?, why_off: None })
    }

    fn configure(&mut self, config: &Config, dataplane: &mut Dataplane) -> Result<()> {
        if dataplane.has_taken_over() {
            let settings = dataplane.settings.value.offload;
            sysctls::restore(dataplane.pins(), &settings, config.conntrack.tcp_be_liberal)?;
        }
        if config.dataplane.offload == OffloadMode::Off {
            return switch_off(dataplane);
        }
        let found = dataplane.inventory().and_then(|it| why_off(dataplane.symbols(), it));
        if let Some(warning) = found.as_ref().filter(|_| found != self.why_off) {
            tracing::warn!("{warning}");
        }
        self.why_off = found;
        if self.why_off.is_some() { switch_off(dataplane) } else { switch_on(dataplane) }
    }
}

fn switch_on(dataplane: &mut Dataplane) -> Result<()> {
    let timeout = |name| Seconds::new(conntrack::setting(name).unwrap_or(0));
    let offload = OffloadSettings {
        established: timeout("tcp_timeout_established"),
        close_wait: timeout("tcp_timeout_close_wait"),
        unacknowledged: timeout("tcp_timeout_unacknowledged"),
        is_on: true,
        tolerates_gaps: true,
        _pad: [0; 2],
    };
    Ok(dataplane.settings.update(|it| it.offload = offload)?)
}

/// The timeouts are cleared last, so that the next agent finishes what a crash has left.
fn switch_off(Dataplane { settings, .. }: &mut Dataplane) -> Result<()> {
    settings.update(|it| it.offload.is_on = false)?;
    restore_timeouts(&settings.value.offload)?;
    Ok(settings.update(|it| it.offload = OffloadSettings::default())?)
}

/// Why this node offloads nothing.
pub fn why_off(symbols: &Symbols, inventory: &Inventory) -> Option<String> {
    let hooks = symbols.lack(Clsact).and(symbols.lack(Tcx));
    let cause = match symbols.lack(Packets).or(hooks) {
        Some(lack) => format!("the programs cannot see enough of this kernel ({lack})"),
        None if inventory.has_open_vswitch() => "Open vSwitch may need every packet".into(),
        None => return None,
    };
    Some(format!("no flow is offloaded, because {cause}; --offload=off ends this warning"))
}

/// Gives conntrack's entries their full timeouts, once no program corrects them any more.
pub fn restore_timeouts(settings: &OffloadSettings) -> Result<()> {
    if !settings.tolerates_gaps {
        return Ok(());
    }
    conntrack::relax_tcp_tracking(false, |state| settings.timeout(state, false))
        .context("cannot give conntrack's entries of offloaded connections their full timeout")
}
