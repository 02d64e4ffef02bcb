//! The chains of nf_tables, which also holds those of iptables-nft.

use std::{
    collections::{HashMap, hash_map::Entry},
    io,
    ops::{Range, RangeInclusive},
};

use proxy_common::{base::net::Family, node::LOOPBACK};

use super::{
    ruleset::{
        BOTH_ENDS, Base, Chain, Condition, Effect, Field, Hook, NftFamily, Rule, Tool, Verdict,
    },
    table,
};
use crate::host::netlink::{self, Attributes, text};

/// The family, a version and a generation.
type Header = [u8; 4];

// The attributes of the kernel's `nf_tables.h`, without their prefixes.
pub(super) const TABLE: u16 = 1;
pub(super) const CHAIN_NAME: u16 = 3;
pub(super) const CHAIN_HOOK: u16 = 4;
pub(super) const CHAIN_POLICY: u16 = 5;
pub(super) const CHAIN_TYPE: u16 = 7;
pub(super) const HOOK_NUMBER: u16 = 1;
const HOOK_PRIORITY: u16 = 2;
pub(super) const RULE_CHAIN: u16 = 2;
const RULE_HANDLE: u16 = 3;
pub(super) const RULE_EXPRESSIONS: u16 = 4;
pub(super) const EXPRESSION_NAME: u16 = 1;
pub(super) const EXPRESSION_DATA: u16 = 2;
pub(super) const VALUE: u16 = 1;

pub(super) const INET_INGRESS: i32 = 5;

pub(super) fn kind(message: i32) -> u16 {
    (libc::NFNL_SUBSYS_NFTABLES << 8 | message) as u16
}

pub(super) fn body(family: i32, attributes: &[Vec<u8>]) -> Vec<u8> {
    [vec![family as u8, 0, 0, 0], attributes.concat()].concat()
}

/// What has gone meanwhile is empty, and so is everything in a kernel without nf_tables.
pub(super) fn dump(message: i32, family: i32, filter: &[Vec<u8>]) -> io::Result<Vec<Vec<u8>>> {
    match netlink::dump(libc::NETLINK_NETFILTER, kind(message), &body(family, filter)) {
        Err(error)
            if netlink::is_unsupported(&error) || error.kind() == io::ErrorKind::NotFound =>
        {
            Ok(Vec::new())
        }
        bodies => bodies,
    }
}

pub(super) fn attributes(body: &[u8]) -> Attributes<'_> {
    Attributes(body.get(size_of::<Header>()..).unwrap_or_default())
}

/// Without their rules.
pub fn chains() -> io::Result<Vec<Chain>> {
    let bodies = dump(libc::NFT_MSG_GETCHAIN, libc::NFPROTO_UNSPEC, &[])?;
    Ok(bodies.iter().filter_map(|body| chain(body)).filter(|it| it.table != table::NAME).collect())
}

fn chain(body: &[u8]) -> Option<Chain> {
    let (family, attributes) = (i32::from(*body.first()?), attributes(body));
    let (table, name) = (attributes.text(TABLE)?, attributes.text(CHAIN_NAME)?);
    let hook = attributes.nested(CHAIN_HOOK).number(HOOK_NUMBER);
    let hook = match (family, hook.map(|hook| hook as i32)) {
        (libc::NFPROTO_NETDEV, Some(libc::NF_NETDEV_INGRESS))
        | (libc::NFPROTO_BRIDGE, Some(libc::NF_BR_PRE_ROUTING | libc::NF_BR_LOCAL_IN))
        | (_, Some(INET_INGRESS)) => Some(Hook::Ingress),
        (libc::NFPROTO_NETDEV | libc::NFPROTO_BRIDGE, Some(_)) => Some(Hook::Egress),
        (_, hook) => hook.and_then(|hook| Hook::ALL.get(hook as usize).copied()),
    };
    let base = hook.map(|hook| Base {
        hook,
        priority: attributes.nested(CHAIN_HOOK).number(HOOK_PRIORITY).unwrap_or_default() as i32,
        is_nat: attributes.text(CHAIN_TYPE).is_some_and(|kind| kind == "nat"),
        drops_by_policy: attributes.number(CHAIN_POLICY) == Some(libc::NF_DROP as u32),
    });
    // Only the names tell a chain of iptables-nft from a native one.
    let is_iptables = matches!(&*table, "filter" | "nat" | "mangle" | "raw" | "security")
        && (base.is_none() || name == name.to_uppercase());
    let iptables = |program, family| Tool::Iptables { program, family };
    let tool = match family {
        libc::NFPROTO_IPV4 if is_iptables => iptables("iptables-nft", Family::V4),
        libc::NFPROTO_IPV6 if is_iptables => iptables("ip6tables-nft", Family::V6),
        libc::NFPROTO_ARP => return None,
        _ => Tool::Nft { family: NftFamily(family) },
    };
    Some(Chain { tool, table, name, base, rules: Vec::new() })
}

pub(super) fn number_of(family: Family) -> i32 {
    if family == Family::V4 { libc::NFPROTO_IPV4 } else { libc::NFPROTO_IPV6 }
}

fn family_of(chain: &Chain) -> i32 {
    match chain.tool {
        Tool::Nft { family } => family.0,
        Tool::Iptables { family, .. } => number_of(family),
    }
}

/// Reads the chains that packets can reach, but for kube-proxy's translations: it may have left a
/// hundred thousand rules there.
pub fn read_rules(chains: &mut [Chain]) -> io::Result<()> {
    let key = |chain: &Chain, name: &str| (family_of(chain), chain.table.clone(), name.to_owned());
    let mut unread: HashMap<_, _> = chains.iter().map(|it| key(it, &it.name)).zip(0..).collect();
    let starts = chains.iter().zip(0..).filter_map(|(it, place)| Some((place, it.tool, it.base?)));
    let (mut pending, mut sets) = (Vec::from_iter(starts), Sets::default());
    while let Some((place, tool, base)) = pending.pop() {
        let chain: &mut Chain = &mut chains[place];
        // A chain belongs to the tool of its base chain, whatever its own name suggests.
        chain.tool = tool;
        let filter = [text(TABLE, &chain.table), text(RULE_CHAIN, &chain.name)];
        for body in dump(libc::NFT_MSG_GETRULE, family_of(chain), &filter)? {
            let rule = rule(chain, attributes(&body), &mut sets)?;
            chain.rules.push(rule);
        }
        let is_for_dnat = base.is_nat && base.hook != Hook::Postrouting;
        let is_skipped =
            |name: &str| is_for_dnat && (chain.table == "kube-proxy" || name == "KUBE-SERVICES");
        let targets = chain.targets().filter(|name| !is_skipped(name));
        let places = targets.filter_map(|name| unread.remove(&key(chain, name)));
        pending.extend(places.map(|place| (place, tool, base)));
    }
    Ok(())
}

/// The dumps of the sets read so far, by family, table and name. Many rules may share a set.
#[derive(Default)]
struct Sets(HashMap<(i32, String, String), Vec<Vec<u8>>>);

impl Sets {
    /// Those of the set that a `lookup` expression names.
    fn elements<'a>(
        &'a mut self,
        chain: &Chain,
        lookup: Attributes,
    ) -> io::Result<impl Iterator<Item = Attributes<'a>> + use<'a>> {
        let (family, name) = (family_of(chain), lookup.text(1).unwrap_or_default());
        let filter = [text(TABLE, &chain.table), text(2, &name)];
        let bodies = match self.0.entry((family, chain.table.clone(), name)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(dump(libc::NFT_MSG_GETSETELEM, family, &filter)?),
        };
        let elements = bodies.iter().flat_map(|body| attributes(body).nested(3).all());
        Ok(elements.map(|(_, element)| Attributes(element)))
    }
}

/// A rule is a row of expressions: one loads a field, and those after it mask and compare that.
fn rule(chain: &Chain, attributes: Attributes, sets: &mut Sets) -> io::Result<Rule> {
    let handle = attributes.get(RULE_HANDLE).map_or(0, u64::from_be_bytes);
    let (mut rule, mut field, mut mask) = (Rule { handle, ..Rule::default() }, None, u32::MAX);
    let mut names_device = false;
    // The registers that may hold an address in 127.0.0.0/8.
    let mut loopbacks = Vec::new();
    for (_, expression) in attributes.nested(RULE_EXPRESSIONS).all() {
        let name = Attributes(expression).text(EXPRESSION_NAME).unwrap_or_default();
        let data = Attributes(expression).nested(EXPRESSION_DATA);
        rule.effects.extend(effects(&name, data));
        rule.effects.extend(reads(chain, &name, data));
        loopbacks.extend(loopback_register(chain, &name, data, sets)?);
        let is_device =
            std::mem::replace(&mut names_device, name == "meta" && is_input_device(data));
        match &*name {
            "cmp" if is_device && is_loopback(data) => {
                rule.conditions.push(Condition::FromLoopback)
            }
            "meta" | "payload" | "ct" | "fib" => {
                (field, mask) = (load(chain, &name, data), u32::MAX)
            }
            "bitwise" => mask = field.and_then(|it| value(it, data.nested(4))).unwrap_or(u32::MAX),
            "lookup" if data.number(3) == Some(libc::NFT_REG_VERDICT as u32) => {
                let elements = sets.elements(chain, data)?;
                let targets = elements.filter_map(|it| it.nested(2).nested(2).text(2));
                rule.verdict = Verdict::Map(targets.collect());
            }
            "cmp" | "range" | "lookup" => {
                let test =
                    field.map(|field| comparison(chain, &name, data, field, sets)).transpose()?;
                rule.conditions.push(match field.zip(test.flatten()) {
                    Some((field, (ranges, is_negated))) => {
                        Condition::Test { field, mask, ranges, is_negated }
                    }
                    None => Condition::Other,
                });
            }
            "match" | "target" => {
                let (extension, info) = (data.text(1).unwrap_or_default(), data.nested(3).0);
                match &*name {
                    "match" => rule.add_match(&extension, info),
                    _ => rule.set_target(&extension, data.number(2).unwrap_or(0) as u8, info),
                }
            }
            "nat" if is_dnat(data) && data.number(3).is_some_and(|it| loopbacks.contains(&it)) => {
                rule.effects.push(Effect::TranslatesToLoopback)
            }
            "immediate" => rule.verdict = verdict(data.nested(2).nested(2)),
            "notrack" => rule.untrack(),
            "reject" => rule.verdict = Verdict::Deny,
            "limit" | "quota" | "connlimit" | "dynset" => rule.conditions.push(Condition::Other),
            "counter" | "log" => {}
            _ => field = None,
        }
    }
    Ok(rule)
}

fn is_dnat(nat: Attributes) -> bool {
    nat.number(1) == Some(libc::NFT_NAT_DNAT as u32)
}

/// The register that a constant or a map fills, if that may be with an address in 127.0.0.0/8.
fn loopback_register(
    chain: &Chain,
    expression: &str,
    data: Attributes,
    sets: &mut Sets,
) -> io::Result<Option<u32>> {
    // An IPv4 address alone, or with a port.
    let is_loopback = |holder: Attributes| {
        holder.nested(2).bytes(VALUE).is_some_and(|it| matches!(it.len(), 4 | 8) && it[0] == 127)
    };
    Ok(match (expression, data.number(3)) {
        ("immediate", _) if is_loopback(data) => data.number(1),
        ("lookup", Some(register)) => {
            sets.elements(chain, data)?.any(is_loopback).then_some(register)
        }
        _ => None,
    })
}

fn is_input_device(meta: Attributes) -> bool {
    matches!(
        meta.number(2).map(|key| key as i32),
        Some(libc::NFT_META_IIF | libc::NFT_META_IIFNAME)
    )
}

/// By its index, or by its name.
fn is_loopback(comparison: Attributes) -> bool {
    let value = comparison.nested(3).bytes(VALUE).unwrap_or_default();
    comparison.number(2) == Some(libc::NFT_CMP_EQ as u32)
        && (value == LOOPBACK.index.to_ne_bytes() || value.starts_with(b"lo\0"))
}

fn effects(expression: &str, data: Attributes) -> Vec<Effect> {
    const HELPER: u32 = 3;
    match expression {
        "objref" if data.number(1) == Some(HELPER) => vec![Effect::SetsHelper],
        "ct" | "nat" | "masq" | "redir" => vec![Effect::UsesConntrack],
        _ => Vec::new(),
    }
}

/// What an expression goes by or changes, as far as NAT makes a difference to that.
fn reads(chain: &Chain, expression: &str, data: Attributes) -> &'static [Effect] {
    use libc::*;
    const BY_MARK: u32 = 1 << 2;
    let (key, has) = (data.number(2).map(|key| key as i32), |kind| data.bytes(kind).is_some());
    match (expression, key) {
        // With a register to read, `meta` and `payload` write to the packet.
        ("meta", Some(NFT_META_PRIORITY)) if has(3) => &[Effect::SetsPriority],
        ("meta", Some(NFT_META_LEN | NFT_META_PROTOCOL | NFT_META_NFPROTO | NFT_META_L4PROTO))
        | ("meta", Some(NFT_META_IIF | NFT_META_IIFNAME | NFT_META_IIFTYPE | NFT_META_IIFGROUP))
        | ("meta", Some(NFT_META_OIF | NFT_META_OIFNAME | NFT_META_OIFTYPE | NFT_META_OIFGROUP))
            if !has(3) =>
        {
            &[]
        }
        ("payload", Some(header)) if !has(5) => {
            let [offset, length] = [3, 4].map(|kind| data.number(kind).unwrap_or_default());
            ends_within(family_of(chain), header, offset..offset.saturating_add(length))
        }
        ("ct", Some(NFT_CT_STATE | NFT_CT_DIRECTION | NFT_CT_MARK)) => &[],
        ("fib", _) if data.number(3).is_some_and(|flags| flags & BY_MARK == 0) => BOTH_ENDS,
        // The error quotes the packet.
        ("reject", _) => BOTH_ENDS,
        ("nat", _) if !is_dnat(data) => &[],
        ("cmp" | "range" | "lookup" | "bitwise" | "byteorder" | "immediate", _) => &[],
        ("counter" | "limit" | "masq", _) => &[],
        // The extensions of iptables add their own effects.
        ("match" | "target", _) => &[],
        _ => &[Effect::Other],
    }
}

/// The ends of a flow on which some bytes of a header depend.
fn ends_within(family: i32, header: i32, bytes: Range<u32>) -> &'static [Effect] {
    let is_in = |field: Range<u32>| field.start <= bytes.start && bytes.end <= field.end;
    let by_layout = |neither, source, destination| match () {
        _ if is_in(neither) => &[][..],
        _ if is_in(source) => &[Effect::ReadsSource],
        _ if is_in(destination) => &[Effect::ReadsDestination],
        _ => BOTH_ENDS,
    };
    let (v4, v6) = (by_layout(0..10, 12..16, 16..20), by_layout(0..8, 8..24, 24..40));
    match (header, family) {
        (libc::NFT_PAYLOAD_NETWORK_HEADER, libc::NFPROTO_IPV4) => v4,
        (libc::NFT_PAYLOAD_NETWORK_HEADER, libc::NFPROTO_IPV6) => v6,
        // In a table for both families, the bytes may be those of either.
        (libc::NFT_PAYLOAD_NETWORK_HEADER, _) if v4.is_empty() || v4 == v6 => v6,
        // Byte 13 holds TCP's flags.
        (libc::NFT_PAYLOAD_TRANSPORT_HEADER, _) => by_layout(13..14, 0..2, 2..4),
        _ => BOTH_ENDS,
    }
}

fn load(chain: &Chain, expression: &str, data: Attributes) -> Option<Field> {
    const ADDRESS_TYPE: i32 = 3;
    const OF_DESTINATION: i32 = 2;
    // A key, a header with an offset and a length, or a result with flags.
    let [key, offset, length] = [2, 3, 4].map(|kind| data.number(kind).map(|it| it as i32));
    match (expression, key?, offset.zip(length)) {
        ("meta", libc::NFT_META_L4PROTO, _) => Some(Field::Protocol),
        ("fib", ADDRESS_TYPE, _) if offset == Some(OF_DESTINATION) => Some(Field::DestinationType),
        ("ct", libc::NFT_CT_STATE, _) => Some(Field::State),
        ("ct", libc::NFT_CT_STATUS, _) => Some(Field::Status),
        ("payload", libc::NFT_PAYLOAD_TRANSPORT_HEADER, Some((2, 2))) => {
            Some(Field::DestinationPort)
        }
        ("payload", libc::NFT_PAYLOAD_NETWORK_HEADER, Some((9, 1))) => {
            (family_of(chain) == libc::NFPROTO_IPV4).then_some(Field::Protocol)
        }
        _ => None,
    }
}

fn value(field: Field, data: Attributes) -> Option<u32> {
    match field {
        Field::Protocol => data.get::<u8>(VALUE).map(u32::from),
        Field::DestinationPort => data.get(VALUE).map(u16::from_be_bytes).map(u32::from),
        Field::State | Field::Status | Field::DestinationType => data.get(VALUE),
    }
}

type Ranges = Vec<RangeInclusive<u32>>;

/// The values that an expression names, and whether it holds for all others instead.
fn comparison(
    chain: &Chain,
    expression: &str,
    data: Attributes,
    field: Field,
    sets: &mut Sets,
) -> io::Result<Option<(Ranges, bool)>> {
    let [first, last] = [3, 4].map(|kind| value(field, data.nested(kind)));
    let operator = data.number(2).map(|it| it as i32);
    Ok(match (expression, operator, first, last) {
        ("cmp", Some(libc::NFT_CMP_EQ), Some(it), _) => Some((vec![it..=it], false)),
        ("cmp", Some(libc::NFT_CMP_NEQ), Some(it), _) => Some((vec![it..=it], true)),
        ("cmp", Some(libc::NFT_CMP_LTE), Some(it), _) => Some((vec![0..=it], false)),
        ("cmp", Some(libc::NFT_CMP_GT), Some(it), _) => Some((vec![0..=it], true)),
        ("cmp", Some(libc::NFT_CMP_GTE), Some(it), _) => Some((vec![it..=u32::MAX], false)),
        ("cmp", Some(libc::NFT_CMP_LT), Some(it), _) => Some((vec![it..=u32::MAX], true)),
        ("range", _, Some(first), Some(last)) => Some((vec![first..=last], operator != Some(0))),
        // With a register to write, it is a map.
        ("lookup", ..) if data.bytes(3).is_none() => {
            let members = members(sets.elements(chain, data)?, field);
            Some((members, data.number(5).is_some_and(|flags| flags != 0)))
        }
        _ => None,
    })
}

/// An interval is stored as its first value, and the one past its last with a flag.
fn members<'a>(elements: impl Iterator<Item = Attributes<'a>>, field: Field) -> Ranges {
    let mut bounds = Vec::new();
    for element in elements {
        let is_start = element.number(3).is_none_or(|flags| flags == 0);
        bounds.extend(value(field, element.nested(1)).map(|value| (value, is_start)));
    }
    bounds.sort_unstable();
    let range = |(place, &(first, is_start)): (usize, &(u32, bool))| {
        let end = bounds.get(place + 1).filter(|(_, is_start)| !is_start);
        is_start.then(|| first..=end.map_or(first, |(end, _)| end - 1))
    };
    bounds.iter().enumerate().filter_map(range).collect()
}

fn verdict(data: Attributes) -> Verdict {
    match (data.number(1).map(|code| code as i32), data.text(2)) {
        (Some(libc::NF_ACCEPT), _) => Verdict::Accept,
        (Some(libc::NF_DROP), _) => Verdict::Deny,
        (Some(libc::NFT_RETURN), _) => Verdict::Return,
        (Some(libc::NFT_JUMP), Some(chain)) => Verdict::Jump(chain),
        (Some(libc::NFT_GOTO), Some(chain)) => Verdict::Goto(chain),
        _ => Verdict::Continue,
    }
}
