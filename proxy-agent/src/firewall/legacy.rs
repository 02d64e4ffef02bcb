//! The chains of legacy iptables, which hands out each table as one block of rules.

#![allow(unsafe_code)]

use std::{
    collections::HashMap,
    ffi::CStr,
    fs,
    hash::Hasher,
    io::{self, ErrorKind},
    iter,
    os::fd::AsRawFd,
};

use bytemuck::{Pod, Zeroable};
use proxy_common::base::net::Family;
use socket2::{Domain, Socket, Type};

use super::{
    rule::{Condition, Field, Input, Rule, Verdict},
    ruleset::{Base, Chain, Hook, Tool},
};
use crate::host::netlink::split;

const INVERTED_PROTOCOL: u8 = 0x40;
const GET_INFO: i32 = 64;
const GET_ENTRIES: i32 = 65;
// A standard target is a negative verdict, or the offset to jump to.
const DROP: i32 = -libc::NF_DROP - 1;
const ACCEPT: i32 = -libc::NF_ACCEPT - 1;

/// How the families differ.
struct Dialect {
    tool: Tool,
    table_names: &'static str,
    domain: Domain,
    level: i32,
    /// Where a rule holds the offsets of its target and of the next rule.
    offsets_at: usize,
    /// Where a rule holds its protocol. Its addresses and devices come before that.
    protocol_at: usize,
    /// The byte and the bit that make a jump a goto. The next byte says what is inverted.
    goto: (usize, u8),
    /// The bit in the goto's byte that matches IPv4's later fragments, or IPv6's traffic class.
    other_match: u8,
    matches_at: usize,
}

const IPV4: Dialect = Dialect {
    tool: Tool::Iptables { program: "iptables-legacy", family: Family::V4 },
    table_names: "/proc/net/ip_tables_names",
    domain: Domain::IPV4,
    level: libc::SOL_IP,
    offsets_at: 88,
    protocol_at: 80,
    goto: (82, 2),
    other_match: 1,
    matches_at: 112,
};
const IPV6: Dialect = Dialect {
    tool: Tool::Iptables { program: "ip6tables-legacy", family: Family::V6 },
    table_names: "/proc/net/ip6_tables_names",
    domain: Domain::IPV6,
    level: libc::SOL_IPV6,
    offsets_at: 140,
    protocol_at: 128,
    goto: (131, 4),
    other_match: 2,
    matches_at: 168,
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
struct ExtensionHeader {
    size: u16,
    name: [u8; 29],
    revision: u8,
}

/// One rule of a table's block.
struct Entry<'a> {
    offset: usize,
    /// The rule without its target.
    head: &'a [u8],
    /// Empty for a verdict or a jump.
    target: String,
    revision: u8,
    data: &'a [u8],
}

fn dialect(family: Family) -> Dialect {
    if family == Family::V4 { IPV4 } else { IPV6 }
}

/// Asking for a table that is not listed would create it, and slow every packet.
pub fn tables(family: Family) -> io::Result<Vec<String>> {
    match fs::read_to_string(dialect(family).table_names) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        names => Ok(names?.lines().map(String::from).collect()),
    }
}

/// Reads the chains, and hashes the same rules as [`hash`] would.
pub fn chains(family: Family, hasher: &mut impl Hasher) -> io::Result<Vec<Chain>> {
    let dialect = dialect(family);
    let mut chains = Vec::new();
    for table in &tables(family)? {
        let (info, block) = dialect.read(table, hasher)?;
        let entries = Vec::from_iter(dialect.entries(&block));
        chains.extend(dialect.cut_into_chains(table, &info, &entries));
    }
    Ok(chains)
}

/// Hashes all rules, without their counters.
pub fn hash(family: Family, hasher: &mut impl Hasher) -> io::Result<()> {
    tables(family)?.iter().try_for_each(|table| dialect(family).read(table, hasher).map(drop))
}

/// The priority at which the kernel registers a table.
fn priority(table: &str, hook: Hook) -> i32 {
    match (table, hook) {
        ("raw", _) => libc::NF_IP_PRI_RAW,
        ("mangle", _) => libc::NF_IP_PRI_MANGLE,
        ("nat", Hook::Prerouting | Hook::Output) => libc::NF_IP_PRI_NAT_DST,
        ("nat", _) => libc::NF_IP_PRI_NAT_SRC,
        ("security", _) => libc::NF_IP_PRI_SECURITY,
        _ => libc::NF_IP_PRI_FILTER,
    }
}

impl Dialect {
    fn read(&self, table: &str, hasher: &mut impl Hasher) -> io::Result<(Info, Vec<u8>)> {
        const COUNTERS: usize = size_of::<[u64; 2]>();
        let socket = Socket::new(self.domain, Type::DGRAM, None)?;
        let attempt = || -> io::Result<_> {
            let info = self.info(&socket, table)?;
            Ok((info, self.block(&socket, &info)?))
        };
        // A table that changes size between the two calls is refused.
        let (mut attempts, changed) = (iter::repeat_with(attempt).take(20), ErrorKind::WouldBlock);
        let settled = attempts.find(|read| !read.as_ref().is_err_and(|it| it.kind() == changed));
        let (info, block) = settled.ok_or(changed)??;
        hasher.write(bytemuck::bytes_of(&info));
        for Entry { head, target, data, .. } in self.entries(&block) {
            let (fixed, matches) = head.split_at(self.matches_at);
            for part in [&fixed[..fixed.len() - COUNTERS], matches, target.as_bytes(), data] {
                hasher.write(part);
            }
        }
        Ok((info, block))
    }

    fn info(&self, socket: &Socket, table: &str) -> io::Result<Info> {
        let mut info = Info::zeroed();
        iter::zip(&mut info.table, table.bytes()).for_each(|(place, byte)| *place = byte);
        self.get(socket, GET_INFO, bytemuck::bytes_of_mut(&mut info))?;
        Ok(info)
    }

    fn block(&self, socket: &Socket, info: &Info) -> io::Result<Vec<u8>> {
        let header = EntriesHeader { table: info.table, size: info.size, padding: 0 };
        let mut reply = bytemuck::bytes_of(&header).to_vec();
        reply.resize(size_of::<EntriesHeader>() + info.size as usize, 0);
        self.get(socket, GET_ENTRIES, &mut reply)?;
        reply.drain(..size_of::<EntriesHeader>());
        Ok(reply)
    }

    /// A built-in chain ends with its policy. Any other starts with an entry that holds its name.
    fn cut_into_chains(&self, table: &str, info: &Info, entries: &[Entry]) -> Vec<Chain> {
        const BUILT_IN: [&str; 5] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];
        let hook_with = |offsets: [u32; 5], entry: &Entry| {
            (0..5)
                .find(|hook| info.hooks & 1 << hook != 0 && offsets[*hook] as usize == entry.offset)
        };
        let heads = entries.windows(2).filter(|pair| pair[0].target == "ERROR");
        let names: HashMap<_, _> = heads.map(|pair| (pair[1].offset, name(pair[0].data))).collect();
        let mut chains = Vec::new();
        for entry in entries.iter().filter(|entry| entry.target != "ERROR") {
            let hook = hook_with(info.first_rules, entry);
            let name = hook.map(|hook| BUILT_IN[hook].into()).or(names.get(&entry.offset).cloned());
            chains.extend(name.map(|name| {
                let base = hook.map(|hook| Hook::ALL[hook]).map(|hook| Base {
                    hook,
                    priority: priority(table, hook),
                    is_nat: table == "nat",
                    drops_by_policy: false,
                });
                Chain { tool: self.tool, table: table.into(), name, base, rules: Vec::new() }
            }));
            let (Some(chain), rule) = (chains.last_mut(), self.rule(entry, &names)) else {
                continue;
            };
            match &mut chain.base {
                Some(base) if hook_with(info.policies, entry).is_some() => {
                    base.drops_by_policy = rule.verdict == Verdict::Deny;
                }
                _ => chain.rules.push(rule),
            }
        }
        chains
    }

    fn rule(
        &self,
        Entry { head, target, revision, data, .. }: &Entry,
        names: &HashMap<usize, String>,
    ) -> Rule {
        let (mut rule, (flags_at, goto)) = (Rule::default(), self.goto);
        // Addresses, and then the names of two devices and their masks.
        let (addresses, devices) = head[..self.protocol_at].split_at(self.protocol_at - 64);
        let is_set = |bytes: &[u8]| bytes.iter().any(|&byte| byte != 0);
        let (inverted, size) = (head[flags_at + 1], addresses.len() / 4);
        if let protocol @ 1.. = u32::from(head[self.protocol_at] | head[self.protocol_at + 1]) {
            let is_negated = inverted & INVERTED_PROTOCOL != 0;
            rule.require(Condition::within(Field::Protocol, vec![protocol..=protocol], is_negated));
        }
        // The source, the destination, and then their masks.
        let [_, destination, source_mask, mask] =
            [0, 1, 2, 3].map(|it| &addresses[it * size..][..size]);
        if size == 4 && inverted == 0 && destination.starts_with(&[169, 254]) && mask[1] == 0xff {
            rule.require(Condition::ToLinkLocal);
        }
        Input::of_ends(is_set(source_mask), is_set(mask)).into_iter().for_each(|it| rule.read(it));
        if devices.starts_with(b"lo\0") && !is_set(&devices[16..32]) && inverted == 0 {
            rule.require(Condition::FromLoopback);
        } else if is_set(devices) || head[flags_at] & self.other_match != 0 {
            rule.read(Input::Flow);
        }
        let mut matches = &head[self.matches_at..];
        while let Some((header, data)) = split::<ExtensionHeader>(matches) {
            rule.add_match(&name(&header.name), data);
            matches = matches.get(usize::from(header.size.max(1))..).unwrap_or_default();
        }
        rule.set_target(target, *revision, data);
        if let Some((code, _)) = split::<i32>(data).filter(|_| target.is_empty()) {
            rule.verdict = match (code, names.get(&(code as usize)).cloned()) {
                (ACCEPT, _) => Verdict::Accept,
                (DROP, _) => Verdict::Deny,
                (..0, _) => Verdict::Return,
                (_, Some(chain)) if head[flags_at] & goto != 0 => Verdict::Goto(chain),
                (_, Some(chain)) => Verdict::Jump(chain),
                (_, None) => Verdict::Continue,
            };
        }
        rule
    }

    fn entries<'a>(&self, block: &'a [u8]) -> impl Iterator<Item = Entry<'a>> {
        let mut next = 0;
        iter::from_fn(move || {
            let (offset, rule) = (next, block.get(next..)?);
            let ([target_at, length], _) = split::<[u16; 2]>(rule.get(self.offsets_at..)?)?;
            next += usize::from(length.max(1));
            let (head, target) = rule.get(..length.into())?.split_at_checked(target_at.into())?;
            let (header, data) = split::<ExtensionHeader>(target)?;
            (head.len() >= self.matches_at).then(|| Entry {
                offset,
                head,
                target: name(&header.name),
                revision: header.revision,
                data,
            })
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

fn name(padded: &[u8]) -> String {
    CStr::from_bytes_until_nul(padded).unwrap_or_default().to_string_lossy().into_owned()
}
