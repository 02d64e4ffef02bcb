//! Restores the two sysctls that the release of layout 2 set for the whole node.
//!
//! That release kept no record of their values, so they get the kernel's default.

use std::fs;

use anyhow::{Context, Result};
use proxy_common::features::offload::OffloadSettings;

use crate::{
    bpf::pins::Pins,
    dataplane::tag::table,
    host::{conntrack, sysctl},
};

const BE_LIBERAL: &str = "nf_conntrack_tcp_be_liberal";
const IGNORE_INVALID_RST: &str = "nf_conntrack_tcp_ignore_invalid_rst";

/// Notes which sysctls the release of layout 2 has set, while its pins still show that.
pub fn note(pins: &Pins, offload: &OffloadSettings) -> Result<()> {
    if pins.check_layout().ok() != Some(2) {
        return Ok(());
    }
    if offload.is_on {
        pins.note_undo(IGNORE_INVALID_RST, "0")?;
    }
    if offload.is_on || table::exists()? {
        pins.note_undo(BE_LIBERAL, "0")?;
    }
    Ok(())
}

/// Call it once the programs of layout 2 are gone. Each open connection's entry first gets the
/// flags that replace the sysctls.
pub fn restore(pins: &Pins, settings: &OffloadSettings, keeps_liberal: bool) -> Result<()> {
    let noted = [IGNORE_INVALID_RST, BE_LIBERAL].map(|name| Some((name, pins.undo_note(name)?)));
    if noted.iter().any(Option::is_some) {
        conntrack::relax_tcp_tracking(true, |state| settings.timeout(state, false))
            .context("cannot make the entries of open connections liberal")?;
    }
    for (name, value) in noted.into_iter().flatten() {
        let path = sysctl::path("netfilter").join(name);
        if !(name == BE_LIBERAL && keeps_liberal)
            && fs::read_to_string(&path).is_ok_and(|it| it.trim() != value)
        {
            fs::write(&path, &value)
                .with_context(|| format!("cannot set {name} back to {value}"))?;
            tracing::info!("set {name} back to {value}");
        }
        pins.forget_undo(name)?;
    }
    Ok(())
}
