//! The programs count how each backend answers TCP's handshakes.

mod maps;

use anyhow::Result;
pub use maps::{Alarms, HealthMaps};
use proxy_common::features::handshake::Counting;

use super::interface::Feature;
use crate::{
    bpf::{map, pins::Pins},
    config::Config,
    options::Switch,
};

pub struct HandshakeCounting(HealthMaps);

impl HandshakeCounting {
    pub fn start(config: &Config, pins: &Pins) -> Result<Self> {
        let is_on = config.dataplane.count_handshakes == Switch::On;
        pins.map(&map::COUNTING)?.write(&Counting { is_on, is_busy: true })?;
        Ok(Self(HealthMaps::open(pins)?))
    }
}

impl Feature for HandshakeCounting {
    fn repair(&mut self) -> Result<()> {
        self.0.prune()
    }
}
