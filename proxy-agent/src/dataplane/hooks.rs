//! The programs on their hooks: first taken over from an earlier agent, and then kept in order.

use anyhow::Result;
use proxy_common::{base::net::IfIndex, node::nat::Engine};

use super::upgrade;
use crate::{
    bpf::{
        anchor,
        attach::{self, UnservedDevices},
        heartbeat::HeartbeatWriter,
        pins::Pins,
        programs::{Programs, Symbols},
    },
    host::Inventory,
    options::Options,
};

pub struct Hooks {
    pins: Pins,
    programs: Programs,
    sockets: attach::Sockets,
    devices: attach::Devices,
    owner: Owner,
    heartbeat_writer: HeartbeatWriter,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Owner {
    /// A derived map has a new version. The earlier programs stay attached until the new one is filled.
    EarlierUntilFilled,
    /// Whatever is attached is an earlier agent's.
    Earlier,
    Us,
}

impl Hooks {
    /// Finds the hooks, but attaches nothing.
    pub fn prepare(
        options: &Options,
        pins: &Pins,
        mut programs: Programs,
        heartbeat_writer: HeartbeatWriter,
    ) -> Result<Self> {
        let awaits_maps = upgrade::awaits_derived_maps(pins);
        Ok(Self {
            sockets: attach::Sockets::prepare(options)?,
            devices: attach::Devices::prepare(pins, &mut programs)?,
            owner: if awaits_maps { Owner::EarlierUntilFilled } else { Owner::Earlier },
            pins: pins.clone(),
            programs,
            heartbeat_writer,
        })
    }

    pub fn are_ours(&self) -> bool {
        self.owner == Owner::Us
    }

    pub fn programs(&mut self) -> &mut Programs {
        &mut self.programs
    }

    pub fn symbols(&self) -> &Symbols {
        self.programs.symbols()
    }

    pub fn refused(&self) -> impl Iterator<Item = IfIndex> {
        self.devices.refused()
    }

    pub fn awaits_maps(&self) -> bool {
        self.owner == Owner::EarlierUntilFilled
    }

    pub fn note_maps_filled(&mut self) {
        self.owner = Owner::Earlier;
    }

    /// Whether an earlier release's programs, which know no tags, are to be replaced.
    pub fn must_tag_sockets_first(&self) -> bool {
        self.owner == Owner::Earlier && upgrade::is_from_release_without_tags(&self.pins)
    }

    pub fn shut_out_earlier_release(&mut self) -> Result<()> {
        upgrade::load(&self.pins, &mut self.programs)?;
        Ok(self.pins.raise_layout()?)
    }

    pub fn tags_sockets(&self) -> bool {
        self.sockets.has_cgroup()
    }

    pub fn attach_sockets(&mut self, engine: Engine) -> Result<()> {
        anchor::record(&self.pins)?;
        self.sockets.attach(&self.pins, &mut self.programs, engine)
    }

    /// Looks only at the devices that are new, changed or gone.
    pub fn attach_changed(&mut self, inventory: &Inventory, engine: Engine) -> Result<()> {
        if !self.are_ours() {
            return self.attach_all(inventory, engine);
        }
        let attached = self.devices.attach_changed(inventory, &self.pins, &mut self.programs);
        self.programs.publish(&self.pins)?;
        anchor::record(&self.pins)?;
        attached
    }

    /// Compares every hook with what should be on it, and repairs what differs.
    pub fn attach_all(&mut self, inventory: &Inventory, engine: Engine) -> Result<()> {
        let Self { pins, programs, sockets, devices, owner, heartbeat_writer } = self;
        // The anchor's list is written first, so that no program is attached without it. It is
        // written again below, for the undo notes that attaching adds.
        anchor::record(pins)?;
        match owner {
            Owner::EarlierUntilFilled => return Ok(()),
            Owner::Earlier => upgrade::migrate(pins, programs, |programs| {
                tolerate_refusals(devices.attach_all(inventory, pins, programs))?.or(Ok(()))
            })?,
            Owner::Us => {}
        }
        let refusals = tolerate_refusals(devices.attach_all(inventory, pins, programs))?;
        sockets.attach(pins, programs, engine)?;
        if *owner == Owner::Earlier {
            upgrade::finish(pins)?;
            *owner = Owner::Us;
        }
        programs.publish(pins)?;
        anchor::record(pins)?;
        heartbeat_writer.start(pins)?;
        refusals
    }
}

/// A device that refuses the programs holds up nothing else. The inner result names such devices.
fn tolerate_refusals(outcome: Result<()>) -> Result<Result<()>> {
    match outcome {
        Err(error) if !error.is::<UnservedDevices>() => Err(error),
        outcome => Ok(outcome),
    }
}
