//! Links, which attach programs.

use std::{
    io,
    os::fd::{BorrowedFd, OwnedFd},
};

pub use aya_obj::generated::bpf_attach_type as AttachType;
use aya_obj::generated::{BPF_F_BEFORE, XDP_FLAGS_DRV_MODE, bpf_attr, bpf_cmd::*, bpf_link_info};

use super::{bpf, bpf_fd, info, raw, zeroed};

/// Where a link attaches its program.
#[derive(Clone, Copy)]
pub enum Target<'a> {
    Cgroup(BorrowedFd<'a>),
    /// The program goes ahead of the device's other programs, which might end the chain.
    Device(u32),
}

pub fn create_link(program: BorrowedFd, target: Target, hook: AttachType) -> io::Result<OwnedFd> {
    let mut attr = zeroed::<bpf_attr>();
    attr.link_create.__bindgen_anon_1.prog_fd = raw(program);
    attr.link_create.attach_type = hook as u32;
    (attr.link_create.__bindgen_anon_2.target_fd, attr.link_create.flags) = match target {
        Target::Cgroup(fd) => (raw(fd), 0),
        // Only native XDP is used, because generic XDP would be slower than TC.
        Target::Device(index) if hook == AttachType::BPF_XDP => (index, XDP_FLAGS_DRV_MODE),
        Target::Device(index) => (index, BPF_F_BEFORE),
    };
    // SAFETY: there are no pointers.
    unsafe { bpf_fd(BPF_LINK_CREATE, &mut attr) }
}

/// Replaces a link's program atomically.
pub fn update_link(link: BorrowedFd, program: BorrowedFd) -> io::Result<()> {
    let mut attr = zeroed::<bpf_attr>();
    attr.link_update.link_fd = raw(link);
    attr.link_update.__bindgen_anon_1.new_prog_fd = raw(program);
    // SAFETY: there are no pointers.
    unsafe { bpf(BPF_LINK_UPDATE, &mut attr) }.map(drop)
}

/// Detaches at once. Merely closing a link detaches it some time later.
pub fn detach_link(link: BorrowedFd) -> io::Result<()> {
    let mut attr = zeroed::<bpf_attr>();
    attr.link_detach.link_fd = raw(link);
    // SAFETY: there are no pointers.
    unsafe { bpf(BPF_LINK_DETACH, &mut attr) }.map(drop)
}

pub struct LinkInfo {
    pub program_id: u32,
    /// The cgroup's id or the device's index. Zero once the link is detached.
    pub target: u64,
}

pub fn link_info(link: BorrowedFd) -> io::Result<LinkInfo> {
    const CGROUP_LINK: u32 = 3;
    let info: bpf_link_info = info(link)?;
    let details = info.__bindgen_anon_1;
    // SAFETY: both members are integers, and the kernel has filled or zeroed the whole union.
    let target = unsafe {
        if info.type_ == CGROUP_LINK {
            details.cgroup.cgroup_id
        } else {
            // An XDP link has its device index at the same offset.
            details.tcx.ifindex.into()
        }
    };
    Ok(LinkInfo { program_id: info.prog_id, target })
}
