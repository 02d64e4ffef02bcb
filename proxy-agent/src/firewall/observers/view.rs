//! How a flow's packets look to one chain, with a shortcut and without it.

use libc::{NF_IP_PRI_NAT_DST, NF_IP_PRI_NAT_SRC};
use proxy_common::{features::conntrack::Status, node::shortcuts::Shortcut};

use crate::firewall::{
    rule::{Condition, Effect, Field, Input, Test, state::*, tcp},
    ruleset::{Base, Hook, NftFamily, Tool},
};

/// Whether a condition holds. Of several in a row, the last in this order decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Truth {
    Yes,
    /// The condition holds for some flows, and the shortcut does not change which.
    Maybe,
    /// The shortcut may change whether the condition holds.
    Differs,
    No,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct View {
    shortcut: Shortcut,
    side: Side,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Side {
    /// The chain sees one packet of the flow in a second.
    Sampled,
    /// The chain sees the backend in place of the frontend, as a request's destination.
    BeforeDnat,
    /// The chain sees the same addresses with and without the shortcut.
    Translated,
    /// The chain sees the backend in place of the frontend, as an answer's source.
    AfterSnat,
    /// The chain sees the packets only with the shortcut or only without it, or on another route.
    OneSided,
}

impl View {
    /// `None` for a chain that the shortcut's flows meet the same either way, or not at all.
    ///
    /// The kernel runs all NAT chains at `dstnat` or `srcnat`, and chains of equal priority in any order.
    pub fn of(
        shortcut: Shortcut,
        tool: Tool,
        Base { hook, priority, is_nat, .. }: Base,
    ) -> Option<Self> {
        let is_bridge = tool == Tool::Nft { family: NftFamily(libc::NFPROTO_BRIDGE) };
        let side = match (shortcut, hook) {
            (Shortcut::LocalhostFlow, Hook::Output) => Side::OneSided,
            (Shortcut::LocalhostFlow, Hook::Postrouting) if is_nat => Side::Translated,
            (Shortcut::LocalhostFlow, Hook::Forward) => return None,
            (Shortcut::LocalhostFlow, _) => Side::OneSided,
            (_, Hook::Input | Hook::Output) => return None,
            _ if shortcut.is_offload() => (!is_nat).then_some(Side::Sampled)?,
            _ if is_bridge => Side::OneSided,
            // After our DNAT netfilter skips the other NAT chains.
            (_, Hook::Prerouting) if is_nat => Side::OneSided,
            (_, Hook::Ingress) => Side::BeforeDnat,
            (_, Hook::Prerouting) if priority <= NF_IP_PRI_NAT_DST => Side::BeforeDnat,
            (_, Hook::Postrouting) if !is_nat && priority >= NF_IP_PRI_NAT_SRC => Side::AfterSnat,
            (_, Hook::Egress) => Side::AfterSnat,
            _ => Side::Translated,
        };
        Some(Self { shortcut, side })
    }

    pub fn is_one_sided(self) -> bool {
        self.side == Side::OneSided
    }

    /// Whether an effect makes its rule an observer, even if it applies to the same flows either way.
    pub fn is_observed_by(self, effect: Effect) -> bool {
        match (effect, self.side) {
            (Effect::Unknown, _) | (_, Side::OneSided) => true,
            // Queueing needs no analysis, because the sampled packet shows whether its flow is queued.
            (_, Side::Sampled) => effect == Effect::Records,
            (_, Side::Translated) => false,
            (Effect::Marks | Effect::SetsPriority, _) => false,
            _ => true,
        }
    }

    pub fn truth_of(self, condition: &Condition) -> Truth {
        let truth = match condition {
            Condition::Test(test) => self.test(test),
            Condition::ToLinkLocal if self.side != Side::Sampled => Truth::No,
            Condition::ToLinkLocal | Condition::FromLoopback => Truth::Maybe,
            Condition::On(input) => self.read(*input),
        };
        if self.is_one_sided() && truth == Truth::Differs { Truth::Maybe } else { truth }
    }

    fn read(self, input: Input) -> Truth {
        let differs = match (input, self.side) {
            (Input::Unknown, _) => true,
            (_, Side::Sampled) => input == Input::Packet,
            (Input::Nat, _) => true,
            // Without the shortcut, masqueraded packets get a mark. The socket path takes no flow
            // that would be masqueraded.
            (Input::Mark, _) => self.shortcut != Shortcut::Socket,
            (Input::Destination | Input::BothEnds, Side::BeforeDnat) => true,
            (Input::Source | Input::BothEnds, Side::AfterSnat) => true,
            _ => false,
        };
        if differs { Truth::Differs } else { Truth::Maybe }
    }

    fn test(self, test: &Test) -> Truth {
        let values = match test.field {
            Field::DestinationPort => return self.read(Input::Destination),
            Field::Status if test.mask & Status::NAT.0 != 0 => return self.read(Input::Nat),
            Field::Status => return Truth::Maybe,
            Field::Protocol => same(self.protocols()),
            Field::DestinationType => self.destination_types(),
            Field::TcpFlags => self.tcp_flags(),
            Field::State => self.states(),
        };
        let outcomes = Vec::from_iter(values.iter().map(|values| values.map(|it| test.holds(it))));
        match () {
            _ if outcomes.iter().any(|[plain, short]| plain != short) => Truth::Differs,
            _ if outcomes.iter().all(|[holds, _]| *holds) => Truth::Yes,
            _ if outcomes.iter().any(|[holds, _]| *holds) => Truth::Maybe,
            _ => Truth::No,
        }
    }

    fn protocols(self) -> impl Iterator<Item = u32> {
        use libc::{IPPROTO_SCTP as SCTP, IPPROTO_TCP as TCP, IPPROTO_UDP as UDP};
        let protocols: &[_] = match self.shortcut {
            Shortcut::Socket => &[TCP],
            Shortcut::OffloadUnanswered => &[UDP],
            Shortcut::Offload | Shortcut::OffloadUntracked => &[TCP, UDP],
            Shortcut::SwitchedFlow | Shortcut::LocalhostFlow => &[TCP, UDP, SCTP],
        };
        protocols.iter().map(|&it| it as u32)
    }

    /// On the socket path neither the frontend nor the backend is an address of the node.
    fn destination_types(self) -> Values {
        let [local, other] = [libc::RTN_LOCAL, libc::RTN_UNICAST].map(u32::from);
        match (self.shortcut, self.side) {
            (Shortcut::Socket, Side::OneSided) => same([other]),
            (Shortcut::SwitchedFlow, Side::BeforeDnat) => vec![[local, other], [other; 2]],
            _ => same([local, other]),
        }
    }

    /// A lease carries every segment that has ACK, and none of SYN, FIN and RST.
    fn tcp_flags(self) -> Values {
        const PSH_URG_ECE_CWR: u32 = 0xe8;
        let leased = (0..0x100).filter(|flags| flags & !PSH_URG_ECE_CWR == tcp::ACK);
        match self.side {
            Side::Sampled => leased.map(|flags| [flags, tcp::ACK]).collect(),
            _ => same(0..0x100),
        }
    }

    fn states(self) -> Values {
        let with_any_nat = |states: &[u32]| {
            same(states.iter().flat_map(|state| [0, DNAT, SNAT, DNAT | SNAT].map(|it| state | it)))
        };
        let without = |nats: &[[u32; 2]]| {
            let pairs = |state: u32| nats.iter().map(move |nat| nat.map(|it| it | state));
            [NEW, ESTABLISHED].into_iter().flat_map(pairs).chain([[INVALID; 2]]).collect()
        };
        match self.shortcut {
            Shortcut::Offload => with_any_nat(&[ESTABLISHED]),
            Shortcut::OffloadUnanswered => with_any_nat(&[NEW, RELATED]),
            Shortcut::OffloadUntracked => same([UNTRACKED, INVALID]),
            Shortcut::Socket => without(&[[DNAT, 0], [DNAT | SNAT, SNAT]]),
            Shortcut::SwitchedFlow | Shortcut::LocalhostFlow => {
                without(&[[DNAT, 0], [DNAT | SNAT, 0]])
            }
        }
    }
}

/// Pairs of what a field may hold without the shortcut, and what the chain sees with it.
type Values = Vec<[u32; 2]>;

fn same(values: impl IntoIterator<Item = u32>) -> Values {
    values.into_iter().map(|it| [it; 2]).collect()
}
