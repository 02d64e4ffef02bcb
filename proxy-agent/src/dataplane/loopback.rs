//! The two sysctls that the dataplane needs.
//!
//! Both concern only the loopback device, on which nothing from outside arrives. The packet path
//! hands it the node's own translated packets, which the stack would otherwise take for martians.

use std::{fs, io, path::PathBuf};

use crate::{bpf::pins::Pins, host::sysctl};

const SYSCTLS: [&str; 2] = ["accept_local", "route_localnet"];

fn path(name: &str) -> PathBuf {
    sysctl::path(&format!("ipv4/conf/lo/{name}"))
}

pub fn prepare(pins: &Pins) -> io::Result<()> {
    for name in SYSCTLS {
        let before = fs::read_to_string(path(name))?;
        if before.trim() != "1" {
            pins.note_undo(name, before.trim())?;
            fs::write(path(name), "1")?;
        }
    }
    Ok(())
}

pub fn restore(pins: &Pins) -> io::Result<()> {
    SYSCTLS.into_iter().try_for_each(|name| {
        pins.undo_note(name).map_or(Ok(()), |before| fs::write(path(name), before))
    })
}
