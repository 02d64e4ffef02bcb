//! Attaches without a link, for the [`crate::bpf::anchor`].

use std::{io, os::fd::AsFd};

use crate::bpf::{
    programs::Loaded,
    sys::{AttachType, Program, Target},
};

/// Any agent's program on a hook.
pub fn ours(target: Target, hook: AttachType) -> io::Result<Option<Program>> {
    match target.programs(hook) {
        // The kernel has no TCX, or the device has gone.
        Err(error) if matches!(error.raw_os_error(), Some(libc::EINVAL | libc::ENODEV)) => Ok(None),
        programs => Ok(programs?.into_iter().find(|program| program.is_ours())),
    }
}

/// Returns whether the hook changed.
pub fn ensure(program: &Loaded, target: Target, hook: AttachType) -> io::Result<bool> {
    let old = ours(target, hook)?;
    let is_outdated = old.as_ref().is_none_or(|old| old.id != program.id);
    if is_outdated {
        target.attach(hook, program.fd(), old.as_ref().map(|old| old.fd.as_fd()))?;
    }
    Ok(is_outdated)
}

pub fn remove(target: Target, hook: AttachType) -> io::Result<()> {
    ours(target, hook)?.map_or(Ok(()), |program| target.detach(hook, program.fd.as_fd()))
}
