//! Builds a rule from the expressions of the kernel's `nf_tables.h`, in the order that `nft` lists.

use proxy_common::base::net::{Family, PortRange, Protocol};

use super::sets::{Field, Set};
use crate::host::{
    netlink::{attribute, nested, number, text},
    nftables::{EXPRESSION_DATA, EXPRESSION_NAME, VALUE, number_of},
};

/// The first of the registers of four bytes.
const REGISTER: u32 = libc::NFT_REG32_00 as u32;

#[derive(Clone, Copy)]
pub enum Meta {
    Priority = libc::NFT_META_PRIORITY as isize,
    InputDevice = libc::NFT_META_IIF as isize,
    OutputDevice = libc::NFT_META_OIF as isize,
    Mark = libc::NFT_META_MARK as isize,
    Family = libc::NFT_META_NFPROTO as isize,
    Protocol = libc::NFT_META_L4PROTO as isize,
}

#[derive(Clone, Copy)]
pub enum Test {
    Is = libc::NFT_CMP_EQ as isize,
    IsNot = libc::NFT_CMP_NEQ as isize,
}

#[derive(Clone, Default)]
pub struct Rule {
    pub expressions: Vec<Vec<u8>>,
    /// The family that the rule has tested for.
    family: Option<Family>,
}

fn value(kind: u16, bytes: &[u8]) -> Vec<u8> {
    nested(kind, &[attribute(VALUE, bytes)])
}

impl Rule {
    fn add(mut self, name: &str, data: &[Vec<u8>]) -> Self {
        self.expressions
            .push(nested(1, &[text(EXPRESSION_NAME, name), nested(EXPRESSION_DATA, data)]));
        self
    }

    fn load_meta(self, register: u32, key: Meta) -> Self {
        self.add("meta", &[number(1, register), number(2, key as u32)])
    }

    fn load_payload(self, register: u32, header: i32, offset: u32, length: u32) -> Self {
        let data = [(1, register), (2, header as u32), (3, offset), (4, length)];
        self.add("payload", &data.map(|(kind, it)| number(kind, it)))
    }

    fn load_conntrack(self, register: u32, key: i32) -> Self {
        self.add("ct", &[number(1, register), number(2, key as u32)])
    }

    fn and_xor(self, register: u32, and: &[u8], xor: &[u8]) -> Self {
        let length = number(3, and.len() as u32);
        self.add(
            "bitwise",
            &[number(1, register), number(2, register), length, value(4, and), value(5, xor)],
        )
    }

    fn and(self, register: u32, mask: &[u8]) -> Self {
        self.and_xor(register, mask, &vec![0; mask.len()])
    }

    fn compare(self, test: Test, bytes: &[u8]) -> Self {
        self.add("cmp", &[number(1, REGISTER), number(2, test as u32), value(3, bytes)])
    }

    fn load(self, register: u32, field: Field) -> Self {
        use libc::{NFT_PAYLOAD_NETWORK_HEADER as IP, NFT_PAYLOAD_TRANSPORT_HEADER as TRANSPORT};
        match field {
            Field::Source(Family::V4) => self.load_payload(register, IP, 12, 4),
            Field::Destination(Family::V4) => self.load_payload(register, IP, 16, 4),
            Field::NextHeader(Family::V4) => self.load_payload(register, IP, 9, 1),
            Field::Source(Family::V6) => self.load_payload(register, IP, 8, 16),
            Field::Destination(Family::V6) => self.load_payload(register, IP, 24, 16),
            Field::NextHeader(Family::V6) => self.load_payload(register, IP, 6, 1),
            Field::Protocol => self.load_meta(register, Meta::Protocol),
            Field::Port => self.load_payload(register, TRANSPORT, 2, 2),
            Field::SourcePort(u16::MAX) => self.load_payload(register, TRANSPORT, 0, 2),
            Field::SourcePort(mask) => {
                self.load_payload(register, TRANSPORT, 0, 2).and(register, &mask.to_be_bytes())
            }
            Field::Priority(mask) => {
                self.load_meta(register, Meta::Priority).and(register, &mask.to_ne_bytes())
            }
            Field::InputDevice => self.load_meta(register, Meta::InputDevice),
            Field::Direction => self.load_conntrack(register, libc::NFT_CT_DIRECTION),
        }
    }

    fn load_key(self, set: Set) -> Self {
        set.family().into_iter().fold(self, Self::family).load_all(&set.key())
    }

    /// A key's fields lie in a row of registers.
    fn load_all(mut self, fields: &[Field]) -> Self {
        let mut register = REGISTER;
        for &field in fields {
            self = self.load(register, field);
            register += field.size().div_ceil(4);
        }
        self
    }

    pub fn family(self, family: Family) -> Self {
        if self.family == Some(family) {
            return self;
        }
        let rule = Self { family: Some(family), ..self };
        rule.load_meta(REGISTER, Meta::Family).compare(Test::Is, &[number_of(family) as u8])
    }

    pub fn protocol(self, protocol: Protocol) -> Self {
        self.load(REGISTER, Field::Protocol).compare(Test::Is, &[protocol as u8])
    }

    pub fn meta(self, key: Meta, mask: u32, test: Test, value: u32) -> Self {
        let loaded = self.load_meta(REGISTER, key);
        let masked =
            if mask == u32::MAX { loaded } else { loaded.and(REGISTER, &mask.to_ne_bytes()) };
        masked.compare(test, &value.to_ne_bytes())
    }

    pub fn source_mac(self, mac: &[u8; 6]) -> Self {
        self.load_payload(REGISTER, libc::NFT_PAYLOAD_LL_HEADER, 6, 6).compare(Test::Is, mac)
    }

    /// Matches if an IPv4 address is in 127.0.0.0/8.
    pub fn in_loopback_range(self, address: Field) -> Self {
        let network =
            self.family(Family::V4).load(REGISTER, address).and(REGISTER, &[0xff, 0, 0, 0]);
        network.compare(Test::Is, &[127, 0, 0, 0])
    }

    /// Whether exactly `set` of the TCP flags in `mask` are set.
    pub fn tcp_flags(self, mask: u8, set: u8) -> Self {
        let header = libc::NFT_PAYLOAD_TRANSPORT_HEADER;
        let flags = self.protocol(Protocol::Tcp).load_payload(REGISTER, header, 13, 1);
        flags.and(REGISTER, &[mask]).compare(Test::Is, &[set])
    }

    pub fn tcp_without(self, unwanted: u8) -> Self {
        self.tcp_flags(unwanted, 0)
    }

    /// Whether the packet is for one of the node's addresses.
    pub fn local_destination(self, test: Test) -> Self {
        const ADDRESS_TYPE: u32 = 3;
        const OF_DESTINATION: u32 = 1 << 1;
        let lookup = [number(1, REGISTER), number(2, ADDRESS_TYPE), number(3, OF_DESTINATION)];
        self.add("fib", &lookup).compare(test, &u32::from(libc::RTN_LOCAL).to_ne_bytes())
    }

    /// Whether one of these bits is set in `ct state` or `ct status`.
    pub fn conntrack(self, key: i32, bits: u32) -> Self {
        self.load_conntrack(REGISTER, key)
            .and(REGISTER, &bits.to_ne_bytes())
            .compare(Test::IsNot, &[0; 4])
    }

    pub fn member(self, test: Test, set: Set) -> Self {
        self.load_key(set).look_up(test, set)
    }

    /// Matches if `fields` are in a set whose key has other fields of the same types.
    pub fn fields_in(self, fields: &[Field], set: Set) -> Self {
        self.load_all(fields).look_up(Test::Is, set)
    }

    fn look_up(self, test: Test, set: Set) -> Self {
        let flags = number(5, matches!(test, Test::IsNot).into());
        self.add("lookup", &[text(1, &set.name()), number(2, REGISTER), flags])
    }

    /// Adds the packet's key to a set, or renews its timeout.
    pub fn update(self, set: Set) -> Self {
        let operation = number(3, libc::NFT_DYNSET_OP_UPDATE as u32);
        self.load_key(set).add("dynset", &[text(1, &set.name()), operation, number(4, REGISTER)])
    }

    pub fn set_meta(self, key: Meta, and: u32, xor: u32) -> Self {
        let changed =
            self.load_meta(REGISTER, key).and_xor(REGISTER, &and.to_ne_bytes(), &xor.to_ne_bytes());
        changed.add("meta", &[number(2, key as u32), number(3, REGISTER)])
    }

    /// The rule ends here if the map lacks the packet's key.
    pub fn dnat_by(self, map: Set, family: Family) -> Self {
        let lookup = [text(1, &map.name()), number(2, REGISTER), number(3, REGISTER)];
        let port = REGISTER + Field::Destination(family).size() / 4;
        self.load_key(map).add("lookup", &lookup).dnat(family, Some(port))
    }

    /// Changes nothing, and keeps every later NAT chain from the packet.
    pub fn dnat_to_itself(self, family: Family) -> Self {
        self.family(family).load(REGISTER, Field::Destination(family)).dnat(family, None)
    }

    fn dnat(self, family: Family, port: Option<u32>) -> Self {
        let data = [(1, libc::NFT_NAT_DNAT as u32), (2, number_of(family) as u32), (3, REGISTER)];
        let data = data.into_iter().chain(port.map(|register| (5, register)));
        self.add("nat", &Vec::from_iter(data.map(|(kind, it)| number(kind, it))))
    }

    pub fn masquerade(mut self, ports: Option<PortRange>) -> Self {
        const FULLY_RANDOM: u32 = 1 << 4;
        const HAS_PORTS: u32 = 1 << 1;
        let mut data = vec![number(1, FULLY_RANDOM | ports.map_or(0, |_| HAS_PORTS))];
        for (place, port) in (0..).zip(ports.into_iter().flat_map(|it| [it.first, it.last])) {
            let register = REGISTER + u32::from(place);
            self =
                self.add("immediate", &[number(1, register), value(2, &port.number.to_be_bytes())]);
            data.push(number(2 + place, register));
        }
        self.add("masq", &data)
    }

    pub fn reject_with_reset(self) -> Self {
        self.add("reject", &[number(1, libc::NFT_REJECT_TCP_RST as u32), attribute(2, &[0])])
    }

    pub fn reject(self) -> Self {
        let code = attribute(2, &[libc::NFT_REJECT_ICMPX_PORT_UNREACH as u8]);
        self.add("reject", &[number(1, libc::NFT_REJECT_ICMPX_UNREACH as u32), code])
    }

    pub fn notrack(self) -> Self {
        self.add("notrack", &[])
    }

    pub fn accept(self) -> Self {
        self.verdict(libc::NF_ACCEPT, None)
    }

    pub fn drop(self) -> Self {
        self.verdict(libc::NF_DROP, None)
    }

    pub fn jump(self, chain: &str) -> Self {
        self.verdict(libc::NFT_JUMP, Some(chain))
    }

    pub fn goto(self, chain: &str) -> Self {
        self.verdict(libc::NFT_GOTO, Some(chain))
    }

    fn verdict(self, code: i32, chain: Option<&str>) -> Self {
        let verdict = [number(1, code as u32), chain.map(|it| text(2, it)).unwrap_or_default()];
        let data = nested(2, &[nested(2, &verdict)]);
        self.add("immediate", &[number(1, libc::NFT_REG_VERDICT as u32), data])
    }
}
