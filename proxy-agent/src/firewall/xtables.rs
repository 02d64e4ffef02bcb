//! The matches and targets of iptables, which both of its back ends store in the same form.

use std::net::Ipv4Addr;

use super::rule::{Condition, Effect, Field, Input, Rule, Test, Verdict, state};
use crate::host::netlink::split;

impl Rule {
    pub(super) fn add_match(&mut self, name: &str, data: &[u8]) {
        if matches!(name, "conntrack" | "state" | "connmark" | "connlabel") {
            self.add(Effect::UsesConntrack);
        }
        let is_understood = match name {
            "comment" => Some(()),
            "conntrack" => self.match_conntrack(data),
            "state" => split(data).map(|(states, _)| self.require(has_state(states, false))),
            "addrtype" => self.match_address_type(data),
            "tcp" => self.match_tcp(data),
            "udp" => split::<[u16; 5]>(data).map(|([ports @ .., inverted], _)| {
                self.match_ports(ports, inverted.to_ne_bytes()[0])
            }),
            "multiport" => self.match_multiport(data),
            "set" => self.match_set(data),
            "recent" | "nfacct" => return self.add(Effect::Records),
            _ => inputs(name).map(|inputs| inputs.iter().for_each(|&it| self.read(it))),
        };
        is_understood.unwrap_or_else(|| self.read(Input::Unknown));
    }

    pub(super) fn set_target(&mut self, name: &str, revision: u8, data: &[u8]) {
        use Effect::*;
        let effects: &[_] = match name {
            // A verdict or a jump has no name.
            "" => &[],
            "REJECT" => return self.verdict = Verdict::Deny,
            "DNAT" if is_to_loopback(revision, data) => &[UsesConntrack, TranslatesToLoopback],
            "MASQUERADE" | "SNAT" | "DNAT" | "REDIRECT" | "NETMAP" => &[UsesConntrack, Translates],
            "CONNMARK" | "CONNSECMARK" => &[UsesConntrack, Marks],
            "MARK" | "SECMARK" | "TCPMSS" | "TTL" | "HL" | "DSCP" => &[Marks],
            "LOG" | "NFLOG" | "TRACE" | "TEE" | "SET" => &[Records],
            "NFQUEUE" => &[Queues],
            "CLASSIFY" => &[SetsPriority],
            "NOTRACK" => &[Untracks],
            // `struct xt_ct_target_info`: flags, a zone, two masks of events and a helper's name.
            "CT" => match split::<[u16; 7]>(data) {
                Some(([flags, ..], _)) if flags & 0b11 != 0 => &[Untracks],
                Some(([0, 0, .., 0], _)) => &[UsesConntrack, Marks],
                Some(([.., 0], _)) => &[UsesConntrack, SetsZone],
                _ => &[UsesConntrack, SetsHelper],
            },
            _ => &[Unknown],
        };
        effects.iter().for_each(|&effect| self.add(effect));
    }

    /// `struct xt_conntrack_mtinfo3`.
    fn match_conntrack(&mut self, data: &[u8]) -> Option<()> {
        const FLAGS_AT: usize = 146;
        const STATE: u16 = 0x1;
        let ([asked, inverted, states], _) = split::<[u16; 3]>(data.get(FLAGS_AT..)?)?;
        if asked & STATE != 0 {
            let bits = [
                (0xf, states & 0xf),
                (0x40, state::SNAT as u16),
                (0x80, state::DNAT as u16),
                (0x100, state::UNTRACKED as u16),
            ];
            let mask =
                bits.iter().filter(|(own, _)| states & own != 0).fold(0, |all, (_, it)| all | it);
            self.require(has_state(mask.into(), inverted & STATE != 0));
        }
        // The flags ask for the entry's addresses and ports; its time left; its protocol, status
        // and direction.
        for (bits, input) in [(0x0f3c, Input::Nat), (0x0080, Input::Packet), (0x1042, Input::Flow)]
        {
            (asked & bits != 0).then(|| self.read(input));
        }
        Some(())
    }

    /// `struct xt_addrtype_info_v1`.
    fn match_address_type(&mut self, data: &[u8]) -> Option<()> {
        const INVERTED: u16 = 0x2;
        const ON_DEVICE: u16 = 0xc;
        let ([source, destination, flags, _], _) = split::<[u16; 4]>(data)?;
        let types = (0..16).filter(|bit| destination >> bit & 1 != 0).map(|it| it..=it).collect();
        let is_negated = flags & INVERTED != 0;
        match (destination, flags & ON_DEVICE != 0) {
            (0, _) => {}
            (_, true) if is_negated => self.read(Input::Destination),
            _ => self.require(Condition::within(Field::DestinationType, types, is_negated)),
        }
        (flags & ON_DEVICE != 0).then(|| self.read(Input::Flow));
        (source != 0).then(|| self.read(Input::Source));
        Some(())
    }

    /// `struct xt_tcp`.
    fn match_tcp(&mut self, data: &[u8]) -> Option<()> {
        const FLAGS_INVERTED: u8 = 0x4;
        let (ports, rest) = split::<[u16; 4]>(data)?;
        let ([option, mask, flags, inverted], _) = split::<[u8; 4]>(rest)?;
        self.match_ports(ports, inverted);
        let (ranges, is_negated) =
            (vec![flags.into()..=flags.into()], inverted & FLAGS_INVERTED != 0);
        self.require(Condition::Test(Test {
            field: Field::TcpFlags,
            mask: mask.into(),
            ranges,
            is_negated,
        }));
        (option != 0).then(|| self.read(Input::Packet));
        Some(())
    }

    /// How `struct xt_tcp` and `struct xt_udp` begin.
    fn match_ports(&mut self, [first_source, last_source, first, last]: [u16; 4], inverted: u8) {
        const ANY: (u16, u16, u8) = (0, u16::MAX, 0);
        if (first_source, last_source, inverted & 1) != ANY {
            self.read(Input::Source);
        }
        if (first, last, inverted & 2) != ANY {
            let ranges = vec![first.into()..=last.into()];
            self.require(Condition::within(Field::DestinationPort, ranges, inverted & 2 != 0));
        }
    }

    /// `struct xt_multiport_v1`.
    fn match_multiport(&mut self, data: &[u8]) -> Option<()> {
        let ([side, count], rest) = split::<[u8; 2]>(data)?;
        let (ports, rest) = split::<[u16; 15]>(rest)?;
        let ([starts_range @ .., inverted], _) = split::<[u8; 16]>(rest)?;
        let range = |place: usize| {
            let last = ports.get(place + usize::from(*starts_range.get(place)?))?;
            Some(u32::from(ports[place])..=u32::from(*last))
        };
        let ranges = (0..count.into()).map(range).collect::<Option<_>>()?;
        self.require(match side {
            0 => Condition::On(Input::Source),
            1 => Condition::within(Field::DestinationPort, ranges, inverted != 0),
            _ => Condition::On(Input::BothEnds),
        });
        Some(())
    }

    /// `struct xt_set_info`, and from revision 3 on tests of the element's counters.
    fn match_set(&mut self, data: &[u8]) -> Option<()> {
        let ([_, _, dimensions @ 1..=6, flags], _) = split::<[u8; 4]>(data)? else { return None };
        let is_source = |dimension: u8| flags >> dimension & 1 != 0;
        let ends =
            Input::of_ends((1..=dimensions).any(is_source), !(1..=dimensions).all(is_source));
        self.read(ends?);
        data.get(8..40).is_some_and(|it| it != [0; 32]).then(|| self.read(Input::Packet));
        Some(())
    }
}

fn inputs(name: &str) -> Option<&'static [Input]> {
    Some(match name {
        "connmark" | "connlabel" | "helper" | "physdev" | "devgroup" | "mac" | "pkttype"
        | "policy" | "owner" | "cgroup" | "ttl" | "hl" | "dscp" | "icmp" | "icmp6" => {
            &[Input::Flow]
        }
        "rpfilter" => &[Input::Source],
        "sctp" | "iprange" => &[Input::BothEnds],
        "mark" => &[Input::Mark],
        "ipvs" => &[Input::Nat],
        "length" | "limit" | "quota" | "statistic" | "string" | "time" | "connbytes" | "tcpmss" => {
            &[Input::Packet]
        }
        "hashlimit" | "connlimit" => &[Input::Packet, Input::BothEnds],
        _ => return None,
    })
}

/// `struct nf_nat_range` has flags and then the address. Revision 0 puts a count before them.
fn is_to_loopback(revision: u8, data: &[u8]) -> bool {
    let address = data.get(if revision == 0 { 8 } else { 4 }..).and_then(split::<[u8; 4]>);
    address.is_some_and(|(address, _)| Ipv4Addr::from(address).is_loopback())
}

fn has_state(mask: u32, is_negated: bool) -> Condition {
    Condition::Test(Test { field: Field::State, mask, ranges: vec![1..=u32::MAX], is_negated })
}
