//! Passes the kernel programs' debug messages to the agent's log.

use std::{os::fd::AsFd, thread};

use anyhow::{Context, Result};
use aya_log::EbpfLogger;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

struct ToTracing;

impl log::Log for ToTracing {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        tracing::info!("kernel: {}", record.args());
    }

    fn flush(&self) {}
}

/// All programs write to one buffer, which is found by the id of any.
pub fn forward(program: u32) -> Result<()> {
    let mut logger = EbpfLogger::init_from_id_with_logger(program, ToTracing)
        .context("cannot start --bpf-log")?;
    thread::Builder::new().name("bpf-log".into()).spawn(move || {
        while let Ok(_) | Err(nix::Error::EINTR) =
            poll(&mut [PollFd::new(logger.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE)
        {
            logger.flush();
        }
    })?;
    Ok(())
}
