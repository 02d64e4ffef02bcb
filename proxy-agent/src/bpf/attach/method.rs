//! How programs are attached on this node.

use std::io;

use super::{link, unlinked};
use crate::bpf::{
    pins::Pins,
    programs::Loaded,
    sys::{self, AttachType, Target},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Method {
    Link,
    /// The hook holds the program, because pins would end with the agent's container.
    Unlinked,
}

impl Method {
    pub fn of(pins: &Pins) -> Self {
        if pins.is_anchored() { Self::Unlinked } else { Self::Link }
    }

    /// Returns `None` before Linux 6.6, where a device takes programs only as `clsact` filters.
    pub fn for_devices(pins: &Pins, program: &Loaded) -> Option<Self> {
        // No device has the index 0. A kernel with TCX reports the missing device, and one without
        // TCX rejects the hook.
        let probe = sys::create_link(program.fd(), Target::Device(0), AttachType::BPF_TCX_INGRESS);
        let lacks_tcx = probe.is_err_and(|error| error.raw_os_error() == Some(libc::EINVAL));
        (!lacks_tcx).then(|| Self::of(pins))
    }

    /// Returns whether the hook changed. `name` is the name of the link's pin.
    pub fn attach(
        self,
        (pins, name): (&Pins, &str),
        program: &Loaded,
        target: (Target, u64),
        hook: AttachType,
    ) -> io::Result<bool> {
        match self {
            Self::Link => link::ensure(pins, name, program, target, hook),
            Self::Unlinked => unlinked::ensure(program, target.0, hook),
        }
    }

    pub fn detach(
        self,
        (pins, name): (&Pins, &str),
        target: Target,
        hook: AttachType,
    ) -> io::Result<()> {
        link::remove(pins, name)?;
        if self == Self::Unlinked { unlinked::remove(target, hook) } else { Ok(()) }
    }
}
