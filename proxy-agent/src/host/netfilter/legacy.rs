//! The chains of legacy iptables, which hands out each table as one block of rules.

#![allow(unsafe_code)]

use std::{ffi::CStr, fs, io, iter, os::fd::AsRawFd};

use bytemuck::{Pod, Zeroable};
use proxy_common::net::Family;
use socket2::{Domain, Socket, Type};

use super::{Chain, Tool};
use crate::host::netlink::split;

const GET_INFO: i32 = 64;
const GET_ENTRIES: i32 = 65;
const FORWARD: usize = libc::NF_INET_FORWARD as usize;
const VERDICT_DROP: i32 = -libc::NF_DROP - 1;

/// How the families differ.
struct Dialect {
    program: &'static str,
    table_names: &'static str,
    domain: Domain,
    level: i32,
    /// Where a rule holds the offsets of its target and of the next rule.
    offsets_at: usize,
}

const IPV4: Dialect = Dialect {
    program: "iptables-legacy",
    table_names: "/proc/net/ip_tables_names",
    domain: Domain::IPV4,
    level: libc::SOL_IP,
    offsets_at: 88,
};
const IPV6: Dialect = Dialect {
    program: "ip6tables-legacy",
    table_names: "/proc/net/ip6_tables_names",
    domain: Domain::IPV6,
    level: libc::SOL_IPV6,
    offsets_at: 140,
};

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Info {
    table: [u8; 32],
    hooks: u32,
    first_rules: [u32; 5],
    /// For each hook, the offset of the rule that is its policy.
    policies: [u32; 5],
    rules: u32,
    size: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct EntriesHeader {
    table: [u8; 32],
    size: u32,
    padding: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct TargetHeader {
    size: u16,
    name: [u8; 30],
}

pub fn chains(family: Family) -> io::Result<Vec<Chain>> {
    let dialect = if family == Family::V4 { IPV4 } else { IPV6 };
    // Asking for a table that is not listed would create it, and slow every packet.
    let tables = match fs::read_to_string(dialect.table_names) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        tables => tables?,
    };
    let mut chains = Vec::new();
    for table in tables.lines() {
        // A table that changes size between the two calls is refused.
        let mut attempts = iter::repeat_with(|| dialect.chains(table)).take(20);
        let changed = io::ErrorKind::WouldBlock;
        let settled = attempts.find(|read| !read.as_ref().is_err_and(|it| it.kind() == changed));
        chains.extend(settled.ok_or(changed)??);
    }
    Ok(chains)
}

impl Dialect {
    fn chains(&self, table: &str) -> io::Result<Vec<Chain>> {
        let socket = Socket::new(self.domain, Type::DGRAM, None)?;
        let mut info = Info::zeroed();
        iter::zip(&mut info.table, table.bytes()).for_each(|(place, byte)| *place = byte);
        self.get(&socket, GET_INFO, bytemuck::bytes_of_mut(&mut info))?;
        let header = EntriesHeader { table: info.table, size: info.size, padding: 0 };
        let mut reply = bytemuck::bytes_of(&header).to_vec();
        reply.resize(size_of::<EntriesHeader>() + info.size as usize, 0);
        self.get(&socket, GET_ENTRIES, &mut reply)?;

        let chain = |name: &str, drops_forwarded| Chain {
            tool: Tool::Iptables { program: self.program },
            table: table.into(),
            name: name.into(),
            drops_forwarded,
        };
        let forward_policy = (info.hooks & 1 << FORWARD != 0).then_some(info.policies[FORWARD]);
        let targets = self.targets(&reply[size_of::<EntriesHeader>()..]);
        let chains = targets.filter_map(|(offset, target)| {
            let (TargetHeader { name, .. }, data) = split(target)?;
            if forward_policy == Some(offset as u32) {
                return Some(chain("FORWARD", split::<i32>(data)?.0 == VERDICT_DROP));
            }
            // A chain that is not built in starts with a rule that holds its name.
            let name = name.starts_with(b"ERROR\0").then(|| CStr::from_bytes_until_nul(data))?;
            Some(chain(&name.ok()?.to_string_lossy(), false))
        });
        Ok(chains.collect())
    }

    /// Each rule's offset and target.
    fn targets<'a>(&self, rules: &'a [u8]) -> impl Iterator<Item = (usize, &'a [u8])> {
        let mut next = 0;
        iter::from_fn(move || {
            let (offset, rule) = (next, rules.get(next..)?);
            let ([target, length], _) = split::<[u16; 2]>(rule.get(self.offsets_at..)?)?;
            next += usize::from(length.max(1));
            Some((offset, rule.get(target.into()..length.into())?))
        })
    }

    fn get(&self, socket: &Socket, option: i32, buffer: &mut [u8]) -> io::Result<()> {
        let (start, mut length) = (buffer.as_mut_ptr().cast(), buffer.len() as libc::socklen_t);
        // SAFETY: the kernel reads and writes at most `length` bytes, and any bytes are valid.
        let result =
            unsafe { libc::getsockopt(socket.as_raw_fd(), self.level, option, start, &mut length) };
        Ok(nix::Error::result(result).map(drop)?)
    }
}
