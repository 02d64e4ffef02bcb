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
        if !is_on {
            // The recorded sockets are deleted, because no program will see them close.
            let (connected, mut cookies) = (pins.map(&map::CONNECTED)?, Vec::new());
            connected.scan(|cookie, _| cookies.push(cookie))?;
            cookies.iter().try_for_each(|cookie| connected.delete(cookie))?;
        }
        Ok(Self(HealthMaps::open(pins)?))
    }
}

impl Feature for HandshakeCounting {
    fn repair(&mut self) -> Result<()> {
        self.0.prune()
    }
}
