//! One rule of nftables or of iptables: what it goes by, and what it does.

use std::ops::RangeInclusive;

#[derive(Clone, Default)]
pub(super) struct Rule {
    /// Only the rules of nftables have handles.
    pub handle: u64,
    /// The steps run in order, and a condition that fails ends the rule.
    pub steps: Vec<Step>,
    pub verdict: Verdict,
}

#[derive(Clone)]
pub(super) enum Step {
    If(Condition),
    Do(Effect),
}

#[derive(Clone)]
pub(super) enum Condition {
    Test(Test),
    FromLoopback,
    /// The destination is in 169.254.0.0/16, where no frontend and no backend is.
    ToLinkLocal,
    /// Only the condition's input is known.
    On(Input),
}

/// Whether a field's masked value is in one of the ranges, or with `is_negated` in none.
#[derive(Clone)]
pub(super) struct Test {
    pub field: Field,
    pub mask: u32,
    pub ranges: Ranges,
    pub is_negated: bool,
}

pub(super) type Ranges = Vec<RangeInclusive<u32>>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Field {
    Protocol,
    DestinationPort,
    /// The kind of route to the destination, such as `RTN_LOCAL`.
    DestinationType,
    TcpFlags,
    /// The bits of [`state`].
    State,
    Status,
}

/// Conntrack's states as nftables numbers them, and the two that iptables adds.
pub mod state {
    pub const INVALID: u32 = 1;
    pub const ESTABLISHED: u32 = 1 << 1;
    pub const RELATED: u32 = 1 << 2;
    pub const NEW: u32 = 1 << 3;
    pub const UNTRACKED: u32 = 1 << 6;
    pub const DNAT: u32 = 1 << 7;
    pub const SNAT: u32 = 1 << 9;
}

pub(super) mod tcp {
    pub const SYN: u32 = 0x02;
    pub const ACK: u32 = 0x10;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Input {
    /// What all packets of a flow share, translated or not: a device, a label, a hop limit.
    Flow,
    /// An address or a port, or the route to that.
    Source,
    Destination,
    BothEnds,
    Mark,
    /// Conntrack's tuples, or whether it translates them.
    Nat,
    /// What differs among the packets of a flow: payload, length, rate, time.
    Packet,
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// The rule keeps conntrack running, and does nothing more.
    UsesConntrack,
    /// The rule changes a mark, a label, or a field that the offload compares.
    Marks,
    /// The rule logs or copies the packet, or counts it in a named object or a set.
    Records,
    /// The rule hands the packet to a process.
    Queues,
    Translates,
    /// A DNAT to 127.0.0.0/8.
    TranslatesToLoopback,
    SetsHelper,
    /// A packet in another zone than its flow's first misses that one's NAT.
    SetsZone,
    Untracks,
    /// The rule writes `skb->priority`.
    SetsPriority,
    Unknown,
}

#[derive(Clone, Default, PartialEq, Eq)]
pub(super) enum Verdict {
    #[default]
    Continue,
    Accept,
    /// A drop or a reject.
    Deny,
    Return,
    Jump(String),
    Goto(String),
    /// A verdict map, with the chains that its elements name.
    Map(Vec<String>),
}

impl Rule {
    pub fn require(&mut self, condition: Condition) {
        self.steps.push(Step::If(condition));
    }

    pub fn read(&mut self, input: Input) {
        self.require(Condition::On(input));
    }

    pub fn add(&mut self, effect: Effect) {
        self.steps.push(Step::Do(effect));
    }

    pub fn conditions(&self) -> impl Iterator<Item = &Condition> {
        self.steps.iter().filter_map(|step| if let Step::If(it) = step { Some(it) } else { None })
    }

    pub fn has(&self, effect: Effect) -> bool {
        self.steps.iter().any(|step| matches!(step, Step::Do(own) if *own == effect))
    }
}

impl Condition {
    pub fn within(field: Field, ranges: Ranges, is_negated: bool) -> Self {
        Self::Test(Test { field, mask: u32::MAX, ranges, is_negated })
    }
}

impl Test {
    pub fn holds(&self, value: u32) -> bool {
        self.ranges.iter().any(|range| range.contains(&(value & self.mask))) != self.is_negated
    }
}

impl Input {
    /// `None` for neither.
    pub fn of_ends(source: bool, destination: bool) -> Option<Self> {
        match (source, destination) {
            (true, true) => Some(Self::BothEnds),
            (true, false) => Some(Self::Source),
            (false, true) => Some(Self::Destination),
            (false, false) => None,
        }
    }
}

impl Verdict {
    /// The chains that the verdict may enter.
    pub fn targets(&self) -> &[String] {
        match self {
            Self::Jump(name) | Self::Goto(name) => std::slice::from_ref(name),
            Self::Map(names) => names,
            _ => &[],
        }
    }
}
