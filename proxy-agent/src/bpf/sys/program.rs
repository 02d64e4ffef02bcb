//! Loading programs, and the type information that they refer to.

use std::{
    ffi::CStr,
    io, iter,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
};

use aya_obj::{
    Function,
    generated::{
        BPF_F_XDP_HAS_FRAGS, bpf_attach_type, bpf_attr, bpf_btf_info, bpf_cmd::*, bpf_insn,
        bpf_prog_info, bpf_prog_type,
    },
};

use super::{bpf, bpf_fd, info, open_id, raw, zeroed};

/// A program that is ready for the verifier.
pub struct Image<'a> {
    pub name: &'a str,
    pub license: &'a CStr,
    pub kind: bpf_prog_type,
    pub hook: Option<bpf_attach_type>,
    pub instructions: &'a [bpf_insn],
    /// The object's loaded BTF, and the function whose records describe the instructions.
    pub types: Option<(BorrowedFd<'a>, &'a Function)>,
    /// A call to a module's function names the module's BTF by its place here, counted from one.
    pub modules: &'a [OwnedFd],
}

pub struct Rejection {
    pub error: io::Error,
    /// The end of the verifier's log.
    pub log: String,
}

pub fn load_program(image: &Image) -> Result<OwnedFd, Rejection> {
    const LOG_SIZE: usize = 1 << 24;
    let error = match submit(image, &mut []) {
        Ok(program) => return Ok(program),
        Err(error) => error,
    };
    // Writing the log slows the verifier, so only a second attempt asks for it.
    let mut log = vec![0; LOG_SIZE];
    submit(image, &mut log).map_err(|_| {
        let log = CStr::from_bytes_until_nul(&log).unwrap_or_default();
        Rejection { error, log: log.to_string_lossy().into_owned() }
    })
}

fn submit(image: &Image, log: &mut [u8]) -> io::Result<OwnedFd> {
    let modules = Vec::from_iter(iter::once(0).chain(image.modules.iter().map(AsRawFd::as_raw_fd)));
    let mut load = zeroed::<aya_obj::generated::bpf_attr__bindgen_ty_4>();
    iter::zip(&mut load.prog_name[..15], image.name.bytes()).for_each(|(to, it)| *to = it as _);
    (load.prog_type, load.license) = (image.kind as u32, image.license.as_ptr() as u64);
    if image.kind == bpf_prog_type::BPF_PROG_TYPE_XDP {
        // Without this flag, a driver refuses the program at an MTU that needs several buffers.
        load.prog_flags = BPF_F_XDP_HAS_FRAGS;
    }
    load.expected_attach_type = image.hook.map_or(0, |hook| hook as u32);
    (load.insns, load.insn_cnt) =
        (image.instructions.as_ptr() as u64, image.instructions.len() as u32);
    load.fd_array = modules.as_ptr() as u64;
    let (functions, lines);
    if let Some((
        btf,
        Function { func_info, line_info, func_info_rec_size, line_info_rec_size, .. },
    )) = image.types
    {
        (functions, lines) = (func_info.func_info_bytes(), line_info.line_info_bytes());
        load.prog_btf_fd = raw(btf);
        (load.func_info, load.func_info_cnt) = (functions.as_ptr() as u64, func_info.len() as u32);
        (load.line_info, load.line_info_cnt) = (lines.as_ptr() as u64, line_info.len() as u32);
        load.func_info_rec_size = *func_info_rec_size as u32;
        load.line_info_rec_size = *line_info_rec_size as u32;
    }
    if !log.is_empty() {
        (load.log_level, load.log_buf, load.log_size) =
            (1, log.as_mut_ptr() as u64, log.len() as u32);
    }
    let mut attr = zeroed::<bpf_attr>();
    attr.__bindgen_anon_3 = load;
    // SAFETY: each pointer is to a live buffer of the stated length, and only `log` is written.
    unsafe { bpf_fd(BPF_PROG_LOAD, &mut attr) }
}

pub fn program_id(program: BorrowedFd) -> io::Result<u32> {
    Ok(info::<bpf_prog_info>(program)?.id)
}

pub fn load_btf(bytes: &[u8]) -> io::Result<OwnedFd> {
    let mut attr = zeroed::<bpf_attr>();
    attr.__bindgen_anon_7.btf = bytes.as_ptr() as u64;
    attr.__bindgen_anon_7.btf_size = bytes.len() as u32;
    // SAFETY: the kernel only reads `bytes`.
    unsafe { bpf_fd(BPF_BTF_LOAD, &mut attr) }
}

/// The kernel's own copy of a module's BTF.
pub fn module_btf(module: &str) -> io::Result<OwnedFd> {
    let mut id = 0;
    loop {
        let mut attr = zeroed::<bpf_attr>();
        attr.__bindgen_anon_6.__bindgen_anon_1.start_id = id;
        // SAFETY: there are no pointers, and the command writes this member.
        id = unsafe { bpf(BPF_BTF_GET_NEXT_ID, &mut attr).map(|_| attr.__bindgen_anon_6.next_id) }?;
        // Another process may have dropped its own BTF since.
        let Ok(btf) = open_id(BPF_BTF_GET_FD_BY_ID, id) else { continue };
        let (mut name, mut facts) = ([0u8; 64], zeroed::<bpf_btf_info>());
        (facts.name, facts.name_len) = (name.as_mut_ptr() as u64, name.len() as u32);
        let mut attr = zeroed::<bpf_attr>();
        attr.info.bpf_fd = raw(btf.as_fd());
        (attr.info.info, attr.info.info_len) = (&raw mut facts as u64, size_of_val(&facts) as u32);
        // SAFETY: the kernel writes `facts` and `name`, each within its length.
        unsafe { bpf(BPF_OBJ_GET_INFO_BY_FD, &mut attr) }?;
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default();
        if facts.kernel_btf != 0 && name.to_bytes() == module.as_bytes() {
            return Ok(btf);
        }
    }
}
