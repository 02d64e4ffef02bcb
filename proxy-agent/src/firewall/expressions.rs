//! Reads a rule of nf_tables, which is a row of expressions: one loads a field into a register, and
//! those after it mask and compare that. The numbers are those of the kernel's `nf_tables.h`.

use std::{
    collections::{HashMap, HashSet, hash_map::Entry},
    io,
    ops::Range,
};

use libc::*;
use proxy_common::{base::net::Family, node::LOOPBACK};

use super::{
    rule::{Condition, Effect, Field, Input, Ranges, Rule, Test, Verdict, state},
    ruleset::{Chain, family_of},
};
use crate::host::{
    netlink::{Attributes, text},
    nftables::*,
};

/// A set's family, table and name.
type SetName = (i32, String, String);

pub(super) struct Sets {
    /// The elements of the sets that were read so far. Many rules may share a set.
    elements: HashMap<SetName, Vec<Vec<u8>>>,
    /// The sets whose elements have a limit or a quota.
    stateful: HashSet<SetName>,
}

impl Sets {
    pub fn read() -> io::Result<Self> {
        const EXPRESSION: u16 = 17;
        const EXPRESSIONS: u16 = 18;
        let stateful = |body: &Vec<u8>| {
            let set = attributes(body);
            let has_state = set.bytes(EXPRESSIONS).is_some()
                || set.nested(EXPRESSION).text(EXPRESSION_NAME).is_some_and(|it| it != "counter");
            Some((i32::from(*body.first()?), set.text(TABLE)?, set.text(2)?)).filter(|_| has_state)
        };
        let stateful =
            dump(NFT_MSG_GETSET, NFPROTO_UNSPEC, &[])?.iter().filter_map(stateful).collect();
        Ok(Self { elements: HashMap::new(), stateful })
    }

    fn elements(&mut self, name: &SetName) -> io::Result<impl Iterator<Item = Attributes<'_>>> {
        let filter = [text(TABLE, &name.1), text(2, &name.2)];
        let bodies = match self.elements.entry(name.clone()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(dump(NFT_MSG_GETSETELEM, name.0, &filter)?),
        };
        let elements = bodies.iter().flat_map(|body| attributes(body).nested(3).all());
        Ok(elements.map(|(_, element)| Attributes(element)))
    }
}

/// A constant verdict map on a known field gives one rule for each element.
pub(super) fn rules(chain: &Chain, rule: Attributes, sets: &mut Sets) -> io::Result<Vec<Rule>> {
    let handle = rule.get(RULE_HANDLE).map_or(0, u64::from_be_bytes);
    let mut reader = Reader {
        chain,
        sets,
        rule: Rule { handle, ..Rule::default() },
        family: Family::ALL.into_iter().find(|&it| number_of(it) == family_of(chain)),
        is_tcp: false,
        register: None,
        loopbacks: Vec::new(),
        branches: Vec::new(),
    };
    for (_, expression) in rule.nested(RULE_EXPRESSIONS).all() {
        let name = Attributes(expression).text(EXPRESSION_NAME).unwrap_or_default();
        reader.take(&name, Attributes(expression).nested(EXPRESSION_DATA))?;
    }
    Ok(if reader.branches.is_empty() { vec![reader.rule] } else { reader.branches })
}

struct Reader<'a> {
    chain: &'a Chain,
    sets: &'a mut Sets,
    rule: Rule,
    /// What the rule has tested for so far, and so how headers are laid out.
    family: Option<Family>,
    is_tcp: bool,
    register: Option<Loaded>,
    /// The registers that may hold an address in 127.0.0.0/8.
    loopbacks: Vec<u32>,
    branches: Vec<Rule>,
}

#[derive(Clone, Copy)]
struct Loaded {
    input: Input,
    meaning: Meaning,
    mask: u32,
    is_used: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Meaning {
    Field(Field),
    InputDevice,
    /// The address family, by netfilter's numbers or by Ethernet's.
    Family,
    DestinationV4,
    Other,
}

impl Reader<'_> {
    fn take(&mut self, name: &str, data: Attributes) -> io::Result<()> {
        if name == "ct" {
            self.rule.add(Effect::UsesConntrack);
        }
        if let Some((input, meaning)) = self.load(name, data) {
            // A key that concatenates several fields has the meaning of none of them.
            let meaning = if self.use_register() { Meaning::Other } else { meaning };
            let is_state = meaning == Meaning::Field(Field::State);
            let mask = if is_state { !(state::DNAT | state::SNAT) } else { u32::MAX };
            self.register = Some(Loaded { input, meaning, mask, is_used: false });
            return Ok(());
        }
        match name {
            "bitwise" | "byteorder" => {
                self.register = self.register.map(|it| it.changed(name, data))
            }
            "cmp" | "range" => self.compare(name, data),
            "lookup" => self.look_up(data)?,
            _ => {
                self.use_register();
                self.act(name, data);
            }
        }
        Ok(())
    }

    /// Notes that the rule reads the register's field, if nothing has compared it. Returns whether
    /// that was so.
    fn use_register(&mut self) -> bool {
        let unused = self.register.take().filter(|it| !it.is_used);
        unused.map(|it| self.rule.read(it.input)).is_some()
    }

    /// `None` for an expression that fills no register from the packet.
    fn load(&self, name: &str, data: Attributes) -> Option<(Input, Meaning)> {
        use {Input::*, Meaning::Other};
        const ADDRESS_TYPE: u32 = 3;
        const OF_DESTINATION: u32 = 2;
        // The attributes hold a key, a header with an offset and a length, or a result with flags.
        let [key, offset, length] = [2, 3, 4].map(|kind| data.number(kind).unwrap_or_default());
        let has_target = data.bytes(1).is_some();
        Some(match name {
            "meta" if has_target => meta(key as i32),
            "ct" if has_target => conntrack(key as i32),
            "payload" if has_target => {
                self.payload(key as i32, offset..offset.saturating_add(length))
            }
            "fib" if (key, offset) == (ADDRESS_TYPE, OF_DESTINATION) => {
                (Destination, Meaning::Field(Field::DestinationType))
            }
            "fib" => (if offset & OF_DESTINATION != 0 { Destination } else { Source }, Other),
            "exthdr" if has_target => (Packet, Other),
            "numgen" => (Packet, Other),
            "hash" => (BothEnds, Other),
            "rt" | "xfrm" => (Flow, Other),
            _ => return None,
        })
    }

    fn payload(&self, header: i32, bytes: Range<u32>) -> (Input, Meaning) {
        use {Input::*, Meaning::Other};
        let is_in = |field: Range<u32>| field.start <= bytes.start && bytes.end <= field.end;
        let ends = |start: u32, size: u32| match () {
            _ if is_in(start..start + size) => Some(Source),
            _ if is_in(start + size..start + 2 * size) => Some(Destination),
            _ => is_in(start..start + 2 * size).then_some(BothEnds),
        };
        match (header, self.family, (bytes.start, bytes.end)) {
            (NFT_PAYLOAD_LL_HEADER, _, (12, 14)) => (Flow, Meaning::Family),
            (NFT_PAYLOAD_LL_HEADER, ..) if is_in(0..18) => (Flow, Other),
            (NFT_PAYLOAD_NETWORK_HEADER, Some(Family::V4), (9, 10))
            | (NFT_PAYLOAD_NETWORK_HEADER, Some(Family::V6), (6, 7)) => {
                (Flow, Meaning::Field(Field::Protocol))
            }
            (NFT_PAYLOAD_NETWORK_HEADER, Some(Family::V4), (16, 18..=20)) => {
                (Destination, Meaning::DestinationV4)
            }
            (NFT_PAYLOAD_NETWORK_HEADER, Some(family), _) => {
                let (hops, start, size) =
                    if family == Family::V4 { (8, 12, 4) } else { (6, 8, 16) };
                let varies = is_in(0..hops).then_some(Packet);
                (
                    is_in(hops..hops + 2)
                        .then_some(Flow)
                        .or(varies)
                        .or(ends(start, size))
                        .unwrap_or(Unknown),
                    Other,
                )
            }
            (NFT_PAYLOAD_TRANSPORT_HEADER, _, (2, 4)) => {
                (Destination, Meaning::Field(Field::DestinationPort))
            }
            (NFT_PAYLOAD_TRANSPORT_HEADER, _, (13, 14)) if self.is_tcp => {
                (Packet, Meaning::Field(Field::TcpFlags))
            }
            (NFT_PAYLOAD_TRANSPORT_HEADER, _, (..4, _)) => (ends(0, 2).unwrap_or(Unknown), Other),
            // Header 3 is the payload behind the transport header.
            (NFT_PAYLOAD_TRANSPORT_HEADER | 3, ..) => (Packet, Other),
            _ => (Unknown, Other),
        }
    }

    fn compare(&mut self, name: &str, data: Attributes) {
        let Some(loaded) = &mut self.register else { return self.rule.read(Input::Flow) };
        loaded.is_used = true;
        let Loaded { input, meaning, mask, .. } = *loaded;
        let is_equality = name == "cmp" && data.number(2) == Some(NFT_CMP_EQ as u32);
        let constant = data.nested(3).bytes(VALUE).filter(|_| is_equality).unwrap_or_default();
        let condition = match meaning {
            Meaning::Field(field) => {
                self.is_tcp |= field == Field::Protocol && constant == [IPPROTO_TCP as u8];
                let test = |(ranges, is_negated)| {
                    Condition::Test(Test { field, mask, ranges, is_negated })
                };
                comparison(name, data, field).map(test)
            }
            Meaning::Family => {
                let has = |family, ether_type| {
                    constant == [number_of(family) as u8] || constant == ether_type
                };
                let families = [(Family::V4, [8, 0]), (Family::V6, [0x86, 0xdd])];
                self.family = families
                    .into_iter()
                    .find(|&(it, kind)| has(it, kind))
                    .map(|it| it.0)
                    .or(self.family);
                None
            }
            Meaning::InputDevice => {
                let is_loopback =
                    constant == LOOPBACK.index.to_ne_bytes() || constant.starts_with(b"lo\0");
                is_loopback.then_some(Condition::FromLoopback)
            }
            Meaning::DestinationV4 => {
                constant.starts_with(&[169, 254]).then_some(Condition::ToLinkLocal)
            }
            Meaning::Other => None,
        };
        self.rule.require(condition.unwrap_or(Condition::On(input)));
    }

    fn look_up(&mut self, data: Attributes) -> io::Result<()> {
        let set =
            (family_of(self.chain), self.chain.table.clone(), data.text(1).unwrap_or_default());
        // Only the ports of a named set are read: the analysis must hold whatever it contains.
        let known = self.register.and_then(|it| match it.meaning {
            Meaning::Field(field) if set.2.starts_with("__") || field == Field::DestinationPort => {
                Some((field, it.mask))
            }
            _ => None,
        });
        self.sets.stateful.contains(&set).then(|| self.rule.read(Input::Packet));
        match (data.number(3).map(|it| it as i32), known) {
            (None, Some((field, mask))) => {
                let (ranges, is_negated) = (
                    members(self.sets.elements(&set)?, field),
                    data.number(5).is_some_and(|it| it != 0),
                );
                self.rule.require(Condition::Test(Test { field, mask, ranges, is_negated }));
                self.register = None;
            }
            // Only a map on the state is expanded. Other fields can have intervals, whose ends have
            // no verdict.
            (Some(NFT_REG_VERDICT), Some((field @ Field::State, mask))) => {
                for element in self.sets.elements(&set)? {
                    let mut branch =
                        Rule { verdict: verdict(element.nested(2).nested(2)), ..self.rule.clone() };
                    branch.require(match value(field, element.nested(1)) {
                        Some(key) => Condition::Test(Test {
                            field,
                            mask,
                            ranges: vec![key..=key],
                            is_negated: false,
                        }),
                        None => Condition::On(Input::Flow),
                    });
                    self.branches.push(branch);
                }
            }
            (target, _) => {
                self.use_register();
                self.rule.read(Input::Flow);
                if target == Some(NFT_REG_VERDICT) {
                    let targets =
                        self.sets.elements(&set)?.filter_map(|it| it.nested(2).nested(2).text(2));
                    self.rule.verdict = Verdict::Map(targets.collect());
                } else if let Some(register) = target
                    && self.sets.elements(&set)?.any(holds_loopback)
                {
                    self.loopbacks.push(register as u32);
                }
            }
        }
        Ok(())
    }

    fn act(&mut self, name: &str, data: Attributes) {
        use Effect::*;
        const HELPER: u32 = 3;
        let (rule, key) = (&mut self.rule, data.number(2).map(|key| key as i32));
        let is_to_loopback = data.number(1) == Some(NFT_NAT_DNAT as u32)
            && data.number(3).is_some_and(|it| self.loopbacks.contains(&it));
        let (extension, info) = (data.text(1).unwrap_or_default(), data.nested(3).0);
        let effects: &[_] = match (name, key) {
            ("counter", _) => &[],
            ("match", _) => return rule.add_match(&extension, info),
            ("target", revision) => {
                return rule.set_target(&extension, revision.unwrap_or(0) as u8, info);
            }
            ("immediate", _) if data.number(1) == Some(NFT_REG_VERDICT as u32) => {
                return rule.verdict = verdict(data.nested(2).nested(2));
            }
            ("immediate", _) => {
                return self.loopbacks.extend(data.number(1).filter(|_| holds_loopback(data)));
            }
            ("reject", _) => return rule.verdict = Verdict::Deny,
            ("limit" | "quota" | "connlimit", _) => return rule.read(Input::Packet),
            ("meta", Some(NFT_META_PRIORITY)) => &[SetsPriority],
            ("ct", Some(NFT_CT_ZONE)) => &[SetsZone],
            ("meta", Some(NFT_META_MARK | NFT_META_SECMARK)) | ("ct" | "exthdr", _) => &[Marks],
            ("objref", _) if data.number(1) == Some(HELPER) => &[UsesConntrack, SetsHelper],
            ("meta", Some(NFT_META_NFTRACE)) | ("log" | "dup" | "dynset" | "objref", _) => {
                &[Records]
            }
            ("queue", _) => &[Queues],
            ("nat", _) if is_to_loopback => &[UsesConntrack, TranslatesToLoopback],
            ("nat" | "masq" | "redir", _) => &[UsesConntrack, Translates],
            ("notrack", _) => &[Untracks],
            _ => &[Unknown],
        };
        effects.iter().for_each(|&effect| rule.add(effect));
    }
}

impl Loaded {
    /// A mask keeps a field's meaning, and any other arithmetic does not.
    fn changed(self, expression: &str, data: Attributes) -> Self {
        let is_mask = expression == "bitwise"
            && data.nested(5).bytes(VALUE).is_some_and(|xor| xor.iter().all(|&byte| byte == 0));
        let mask = match self.meaning {
            Meaning::Field(field) if is_mask => value(field, data.nested(4)),
            _ => None,
        };
        match mask {
            Some(mask) => Self { mask: self.mask & mask, ..self },
            None => Self { meaning: Meaning::Other, ..self },
        }
    }
}

fn meta(key: i32) -> (Input, Meaning) {
    const SECPATH: i32 = 25;
    const BRIDGE_PROTOCOL: i32 = 29;
    const TIME: i32 = 30;
    const HOUR: i32 = 32;
    match key {
        NFT_META_L4PROTO => (Input::Flow, Meaning::Field(Field::Protocol)),
        NFT_META_NFPROTO | NFT_META_PROTOCOL => (Input::Flow, Meaning::Family),
        NFT_META_IIF | NFT_META_IIFNAME => (Input::Flow, Meaning::InputDevice),
        NFT_META_MARK => (Input::Mark, Meaning::Other),
        // The priority holds our tag.
        NFT_META_PRIORITY => (Input::Nat, Meaning::Other),
        NFT_META_LEN | NFT_META_CPU | NFT_META_PRANDOM => (Input::Packet, Meaning::Other),
        NFT_META_OIF..=NFT_META_CGROUP | SECPATH..=BRIDGE_PROTOCOL => (Input::Flow, Meaning::Other),
        TIME..=HOUR => (Input::Packet, Meaning::Other),
        _ => (Input::Unknown, Meaning::Other),
    }
}

fn conntrack(key: i32) -> (Input, Meaning) {
    let input = match key {
        NFT_CT_STATE => return (Input::Flow, Meaning::Field(Field::State)),
        NFT_CT_STATUS => return (Input::Nat, Meaning::Field(Field::Status)),
        NFT_CT_DIRECTION | NFT_CT_MARK | NFT_CT_SECMARK | NFT_CT_HELPER | NFT_CT_L3PROTOCOL
        | NFT_CT_PROTOCOL | NFT_CT_LABELS | NFT_CT_ZONE => Input::Flow,
        NFT_CT_SRC
        | NFT_CT_DST
        | NFT_CT_PROTO_SRC
        | NFT_CT_PROTO_DST
        | NFT_CT_SRC_IP..=NFT_CT_DST_IP6 => Input::Nat,
        NFT_CT_EXPIRATION | NFT_CT_PKTS | NFT_CT_BYTES | NFT_CT_AVGPKT => Input::Packet,
        _ => Input::Unknown,
    };
    (input, Meaning::Other)
}

/// Whether the value is an IPv4 loopback address, alone or with a port.
fn holds_loopback(holder: Attributes) -> bool {
    holder.nested(2).bytes(VALUE).is_some_and(|it| matches!(it.len(), 4 | 8) && it[0] == 127)
}

fn value(field: Field, data: Attributes) -> Option<u32> {
    match field {
        Field::Protocol | Field::TcpFlags => data.get::<u8>(VALUE).map(u32::from),
        Field::DestinationPort => data.get(VALUE).map(u16::from_be_bytes).map(u32::from),
        Field::State | Field::Status | Field::DestinationType => data.get(VALUE),
    }
}

/// The values that an expression names, and whether it holds for all others instead.
fn comparison(expression: &str, data: Attributes, field: Field) -> Option<(Ranges, bool)> {
    let [first, last] = [3, 4].map(|kind| value(field, data.nested(kind)));
    Some(match (expression, data.number(2)? as i32, first?) {
        ("range", operator, first) => (vec![first..=last?], operator != 0),
        (_, NFT_CMP_EQ, it) => (vec![it..=it], false),
        (_, NFT_CMP_NEQ, it) => (vec![it..=it], true),
        (_, NFT_CMP_LTE, it) => (vec![0..=it], false),
        (_, NFT_CMP_GT, it) => (vec![0..=it], true),
        (_, NFT_CMP_GTE, it) => (vec![it..=u32::MAX], false),
        (_, NFT_CMP_LT, it) => (vec![it..=u32::MAX], true),
        _ => return None,
    })
}

fn members<'a>(elements: impl Iterator<Item = Attributes<'a>>, field: Field) -> Ranges {
    let mut bounds = Vec::new();
    for element in elements {
        let is_start = element.number(3).is_none_or(|flags| flags == 0);
        bounds.extend(value(field, element.nested(1)).map(|value| (value, is_start)));
    }
    ranges(bounds)
}

/// An interval is stored as its first value, and the one past its last with a flag. That is left out
/// where the next interval begins there, or the values end.
fn ranges(mut bounds: Vec<(u32, bool)>) -> Ranges {
    bounds.sort_unstable();
    let has_intervals = bounds.iter().any(|(_, is_start)| !is_start);
    let range = |(place, &(first, is_start)): (usize, &(u32, bool))| {
        let last = bounds.get(place + 1).map_or(u32::MAX, |(next, _)| next.saturating_sub(1));
        is_start.then_some(first..=if has_intervals { last } else { first })
    };
    bounds.iter().enumerate().filter_map(range).collect()
}

fn verdict(data: Attributes) -> Verdict {
    match (data.number(1).map(|code| code as i32), data.text(2)) {
        (Some(NF_ACCEPT), _) => Verdict::Accept,
        (Some(NF_DROP), _) => Verdict::Deny,
        (Some(NFT_RETURN), _) => Verdict::Return,
        (Some(NFT_JUMP), Some(chain)) => Verdict::Jump(chain),
        (Some(NFT_GOTO), Some(chain)) => Verdict::Goto(chain),
        _ => Verdict::Continue,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interval_without_an_end_lasts_until_the_next_or_for_good() {
        assert_eq!(ranges(vec![(80, true), (22, true)]), [22..=22, 80..=80]);
        let bounds = vec![(0, false), (22, true), (23, false), (100, true), (30_000, true)];
        assert_eq!(ranges(bounds), [22..=22, 100..=29_999, 30_000..=u32::MAX]);
    }
}
