//! The matches and targets of iptables, which both of its back ends store in the same form.

use std::net::Ipv4Addr;

use super::ruleset::{BOTH_ENDS, Condition, Effect, Field, Rule, Verdict};
use crate::host::netlink::split;

impl Rule {
    pub(super) fn add_match(&mut self, name: &str, data: &[u8]) {
        let condition = match name {
            "comment" => return,
            "conntrack" => conntrack(data),
            "state" => split::<u32>(data).map(|(states, _)| has_state(states, false)),
            "addrtype" => address_type(data),
            "tcp" => tcp(data),
            "udp" => udp(data),
            "multiport" => multiport(data),
            _ => None,
        };
        self.effects.extend(reads(name, data, condition.as_ref()));
        self.conditions.push(condition.unwrap_or(Condition::Other));
        if matches!(name, "conntrack" | "state" | "connmark") {
            self.effects.push(Effect::UsesConntrack);
        }
    }

    pub(super) fn set_target(&mut self, name: &str, revision: u8, data: &[u8]) {
        self.effects.extend(match name {
            // A verdict or a jump has no name.
            "" | "MASQUERADE" | "SNAT" => &[][..],
            // The error quotes the packet, and the segment size comes from its routes.
            "REJECT" | "TCPMSS" => BOTH_ENDS,
            "DNAT" if is_to_loopback(revision, data) => {
                &[Effect::TranslatesToLoopback, Effect::Other]
            }
            "CLASSIFY" => &[Effect::SetsPriority],
            _ => &[Effect::Other],
        });
        match name {
            "REJECT" => self.verdict = Verdict::Deny,
            "MASQUERADE" | "SNAT" | "DNAT" | "REDIRECT" => self.effects.push(Effect::UsesConntrack),
            "NOTRACK" => self.untrack(),
            // `struct xt_ct_target_info`: flags, a zone, two masks of events and a helper's name.
            "CT" => {
                const NOTRACK: u16 = 0b11;
                let Some(([flags, .., helper], _)) = split::<[u16; 7]>(data) else { return };
                if flags & NOTRACK != 0 {
                    self.untrack();
                }
                self.effects.extend((helper != 0).then_some(Effect::SetsHelper));
            }
            _ => {}
        }
    }
}

/// What a match goes by, given the condition that it was understood as.
fn reads(name: &str, data: &[u8], condition: Option<&Condition>) -> &'static [Effect] {
    const NAT_STATES: u32 = 0b11 << 6;
    const ANY_PORT: [u16; 2] = [0, u16::MAX];
    let ends = |source, destination| match (source, destination) {
        (true, true) => BOTH_ENDS,
        (true, false) => &[Effect::ReadsSource],
        (false, true) => &[Effect::ReadsDestination],
        (false, false) => &[],
    };
    match (name, condition, split::<[[u16; 2]; 2]>(data).map(|(start, _)| start)) {
        ("conntrack" | "state", Some(Condition::Test { mask, .. }), _)
            if mask & NAT_STATES == 0 =>
        {
            &[]
        }
        ("tcp" | "udp", _, Some([source, destination])) => {
            ends(source != ANY_PORT, destination != ANY_PORT)
        }
        ("addrtype", _, Some([[source, destination], _])) => ends(source != 0, destination != 0),
        ("multiport", Some(_), _) => ends(false, true),
        ("multiport" | "sctp" | "iprange", ..) => BOTH_ENDS,
        ("icmp" | "icmp6" | "connmark" | "length" | "limit", ..) => &[],
        _ => &[Effect::Other],
    }
}

/// `struct nf_nat_range` has flags and then the address. Revision 0 puts a count before them.
fn is_to_loopback(revision: u8, data: &[u8]) -> bool {
    let address = data.get(if revision == 0 { 8 } else { 4 }..).and_then(split::<[u8; 4]>);
    address.is_some_and(|(address, _)| Ipv4Addr::from(address).is_loopback())
}

fn has_state(mask: u32, is_negated: bool) -> Condition {
    Condition::Test { field: Field::State, mask, ranges: vec![1..=u32::MAX], is_negated }
}

/// `struct xt_conntrack_mtinfo3`, if it asks for nothing but a state.
fn conntrack(data: &[u8]) -> Option<Condition> {
    const FLAGS_AT: usize = 146;
    const STATE: u16 = 1;
    const WRITTEN_AS_STATE: u16 = 1 << 13;
    let ([asked, inverted, states], _) = split::<[u16; 3]>(data.get(FLAGS_AT..)?)?;
    (asked & !WRITTEN_AS_STATE == STATE).then(|| has_state(states.into(), inverted != 0))
}

/// `struct xt_addrtype_info_v1`, if it asks only about the destination.
fn address_type(data: &[u8]) -> Option<Condition> {
    const INVERTED: u16 = 2;
    let ([source, destination, flags, _], _) = split::<[u16; 4]>(data)?;
    let types = (0..16).filter(|bit| destination >> bit & 1 != 0).map(|it| it..=it).collect();
    (source | flags & !INVERTED == 0)
        .then(|| Condition::within(Field::DestinationType, types, flags != 0))
}

/// `struct xt_tcp`, if it asks for destination ports and at most for a SYN.
fn tcp(data: &[u8]) -> Option<Condition> {
    const SYN: u8 = 2;
    let ([first_source, last_source, first, last], rest) = split::<[u16; 4]>(data)?;
    let ([option, mask, flags, inverted], _) = split::<[u8; 4]>(rest)?;
    ((first_source, last_source, option, inverted) == (0, u16::MAX, 0, 0) && SYN & mask == flags)
        .then(|| Condition::within(Field::DestinationPort, vec![first.into()..=last.into()], false))
}

/// `struct xt_udp`, for destination ports.
fn udp(data: &[u8]) -> Option<Condition> {
    let ([first_source, last_source, first, last, inverted], _) = split::<[u16; 5]>(data)?;
    ((first_source, last_source, inverted) == (0, u16::MAX, 0))
        .then(|| Condition::within(Field::DestinationPort, vec![first.into()..=last.into()], false))
}

/// `struct xt_multiport_v1`, for destination ports.
fn multiport(data: &[u8]) -> Option<Condition> {
    const DESTINATION: u8 = 1;
    let ([side, count], rest) = split::<[u8; 2]>(data)?;
    let (ports, rest) = split::<[u16; 15]>(rest)?;
    let ([starts_range @ .., inverted], _) = split::<[u8; 16]>(rest)?;
    let range = |place: usize| {
        let last = ports.get(place + usize::from(*starts_range.get(place)?))?;
        Some(u32::from(ports[place])..=u32::from(*last))
    };
    let ranges = (0..count.into()).map(range).collect::<Option<_>>()?;
    (side == DESTINATION).then(|| Condition::within(Field::DestinationPort, ranges, inverted != 0))
}
