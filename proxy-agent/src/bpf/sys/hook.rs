//! Programs on a hook without a link. They stay there until someone detaches them.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use aya_obj::generated::{
    BPF_F_ALLOW_MULTI, BPF_F_BEFORE, BPF_F_REPLACE, bpf_attr, bpf_cmd::*, bpf_prog_info,
};

use super::{AttachType, Target, bpf, info, open_id, raw, text, zeroed};

/// A program that is in the kernel already.
pub struct Program {
    pub fd: OwnedFd,
    pub id: u32,
    pub name: String,
}

impl Program {
    pub fn is_ours(&self) -> bool {
        self.name.starts_with("kep_")
    }

    pub fn with_id(id: u32) -> io::Result<Self> {
        let fd = open_id(BPF_PROG_GET_FD_BY_ID, id)?;
        let name = text(&info::<bpf_prog_info>(fd.as_fd())?.name);
        Ok(Self { fd, id, name })
    }

    pub fn map_ids(&self) -> io::Result<Vec<u32>> {
        let mut ids = vec![0u32; info::<bpf_prog_info>(self.fd.as_fd())?.nr_map_ids as usize];
        let (mut facts, mut attr) = (zeroed::<bpf_prog_info>(), zeroed::<bpf_attr>());
        (facts.map_ids, facts.nr_map_ids) = (ids.as_mut_ptr() as u64, ids.len() as u32);
        attr.info.bpf_fd = raw(self.fd.as_fd());
        (attr.info.info, attr.info.info_len) = (&raw mut facts as u64, size_of_val(&facts) as u32);
        // SAFETY: the kernel writes `facts` and `ids`, each within its length.
        unsafe { bpf(BPF_OBJ_GET_INFO_BY_FD, &mut attr) }.map(|_| ids)
    }
}

/// Makes a program keep a map alive, whether or not it uses it.
pub fn bind_map(program: BorrowedFd, map: BorrowedFd) -> io::Result<()> {
    let mut attr = zeroed::<bpf_attr>();
    (attr.prog_bind_map.prog_fd, attr.prog_bind_map.map_fd) = (raw(program), raw(map));
    // SAFETY: there are no pointers.
    unsafe { bpf(BPF_PROG_BIND_MAP, &mut attr) }.map(drop)
}

impl Target<'_> {
    fn number(self) -> u32 {
        match self {
            Self::Cgroup(fd) => raw(fd),
            Self::Device(index) => index,
        }
    }

    /// The programs on a hook, with or without links.
    pub fn programs(self, hook: AttachType) -> io::Result<Vec<Program>> {
        /// The kernel's limit for either kind of hook.
        const MOST: usize = 64;
        let (mut ids, mut attr) = ([0u32; MOST], zeroed::<bpf_attr>());
        attr.query.__bindgen_anon_1.target_fd = self.number();
        attr.query.attach_type = hook as u32;
        attr.query.prog_ids = ids.as_mut_ptr() as u64;
        attr.query.__bindgen_anon_2.count = MOST as u32;
        // SAFETY: the kernel writes at most `count` ids.
        unsafe { bpf(BPF_PROG_QUERY, &mut attr) }?;
        // Another process's program may have been unloaded since the query.
        Ok(ids
            .into_iter()
            .filter(|&id| id != 0)
            .filter_map(|id| Program::with_id(id).ok())
            .collect())
    }

    /// Attaches `program`, atomically in place of `old` if there is one.
    pub fn attach(
        self,
        hook: AttachType,
        program: BorrowedFd,
        old: Option<BorrowedFd>,
    ) -> io::Result<()> {
        let mut attr = self.request(hook, program);
        attr.__bindgen_anon_5.replace_bpf_fd = old.map_or(0, raw);
        attr.__bindgen_anon_5.attach_flags = match (self, old) {
            (Self::Cgroup(_), None) => BPF_F_ALLOW_MULTI,
            (Self::Cgroup(_), Some(_)) => BPF_F_ALLOW_MULTI | BPF_F_REPLACE,
            (Self::Device(_), None) => BPF_F_BEFORE,
            (Self::Device(_), Some(_)) => BPF_F_REPLACE,
        };
        // SAFETY: there are no pointers.
        unsafe { bpf(BPF_PROG_ATTACH, &mut attr) }.map(drop)
    }

    pub fn detach(self, hook: AttachType, program: BorrowedFd) -> io::Result<()> {
        // SAFETY: there are no pointers.
        unsafe { bpf(BPF_PROG_DETACH, &mut self.request(hook, program)) }.map(drop)
    }

    fn request(self, hook: AttachType, program: BorrowedFd) -> bpf_attr {
        let mut attr = zeroed::<bpf_attr>();
        attr.__bindgen_anon_5.__bindgen_anon_1.target_fd = self.number();
        attr.__bindgen_anon_5.attach_bpf_fd = raw(program);
        attr.__bindgen_anon_5.attach_type = hook as u32;
        attr
    }
}
