//! Tracked flows.
//!
//! A flow is two map entries, one for each direction: "a packet with this key becomes that". Each
//! direction writes only to its own entry, and [`Phase::of`] reads both to judge the whole.

use crate::{
    choice, layout,
    net::{Addr, IfIndex, Peer, Port, Protocol, Seconds},
    node::Epoch,
    service::ServiceId,
};

choice! {
    pub enum Hook {
        /// Before routing and netfilter.
        Ingress,
        /// After them.
        Egress,
    }
}

layout! {
    /// A packet's addresses and ports, and the hook at which it is seen.
    pub struct FlowKey [40] {
        pub src: Addr,
        pub dst: Addr,
        pub src_port: Port,
        pub dst_port: Port,
        pub protocol: Protocol,
        pub hook: Hook,
        pub _pad: u16,
    }
}

impl FlowKey {
    #[inline(always)]
    pub fn source(&self) -> Peer {
        Peer::new(self.src, self.src_port)
    }

    #[inline(always)]
    pub fn destination(&self) -> Peer {
        Peer::new(self.dst, self.dst_port)
    }

    /// The key of this packet's answer, which crosses the other hook.
    #[inline(always)]
    pub fn answer(&self) -> Self {
        let mut answer = Self::default();
        answer.set_to_answer(self);
        answer
    }

    /// As [`Self::answer`], without a copy on a BPF program's small stack.
    #[inline(always)]
    pub fn set_to_answer(&mut self, packet: &Self) {
        self.src = packet.dst;
        self.dst = packet.src;
        (self.src_port, self.dst_port) = (packet.dst_port, packet.src_port);
        self.hook = if packet.hook == Hook::Ingress { Hook::Egress } else { Hook::Ingress };
        (self.protocol, self._pad) = (packet.protocol, 0);
    }
}

choice! {
    pub enum FlowKind {
        /// Arrived for a frontend. Ingress gives it the backend's address.
        Service,
        /// The second leg of a `Service` flow. Egress gives it the node's address.
        Masquerade,
        /// Sent to a frontend by the node itself. Egress changes both addresses and routes anew.
        FromNode,
        /// Not for a Service, but tracked so that its answers cannot be taken for another flow's.
        Guard,
    }
}

choice! {
    pub enum Direction {
        Request,
        Reply,
    }
}

choice! {
    /// How far one direction has come.
    pub enum Progress {
        Silent,
        Opening,
        Open,
        /// The backend answered from a connection that it already had with this tuple.
        Clashed,
    }
}

choice! {
    /// How one direction claims to have ended. [`Phase::of`] decides whether to believe it.
    pub enum Ending {
        None,
        Fin,
        Reset,
    }
}

layout! {
    /// A TCP sequence number, or an SCTP verification tag, in host byte order.
    pub struct Seq [4] {
        pub number: u32,
    }
}

impl Seq {
    /// Within two offloaded aggregates, which is as much as a receiver leaves unacknowledged.
    #[inline(always)]
    fn closely_follows(self, earlier: Self) -> bool {
        self.number.wrapping_sub(earlier.number) <= 1 << 17
    }
}

layout! {
    /// Ties the two entries of a flow together. Whoever swaps it for zero may delete them.
    pub struct Token [4] {
        pub token: u32,
    }
}

layout! {
    /// One direction of a flow.
    pub struct Flow [88] {
        /// What packets become. The other direction's key is `to.answer()`.
        pub to: FlowKey,
        pub service: ServiceId,
        pub token: Token,
        pub created: Seconds,
        pub last_seen: Seconds,
        /// When the backend was last known to be serving.
        pub epoch: Epoch,
        /// The device by which a `FromNode` flow first tried to leave.
        pub origin: IfIndex,
        /// What this direction last acknowledged. While it is opening, its SYN's sequence number.
        pub ack: Seq,
        /// What follows the last segment that it sent.
        pub next: Seq,
        /// Where its `ending` stands.
        pub end: Seq,
        pub kind: FlowKind,
        pub direction: Direction,
        pub progress: Progress,
        pub ending: Ending,
        /// Whether a `Service` flow gets a `Masquerade` leg.
        pub masquerade: bool,
        /// Whether it is redirected past the host's stack.
        pub fast: bool,
        pub _pad: u16,
    }
}

choice! {
    /// What a packet means for its flow. SCTP chunks map to the nearest TCP flags.
    pub enum Signal {
        /// Nothing: a later fragment, or TCP without flags.
        None,
        Datagram,
        Syn,
        SynAck,
        Ack,
        Fin,
        Reset,
    }
}

layout! {
    pub struct Segment [16] {
        pub seq: Seq,
        pub ack: Seq,
        pub next: Seq,
        pub signal: Signal,
        pub _pad: [u8; 3],
    }
}

impl Flow {
    /// Notes a packet in this direction.
    #[inline(always)]
    pub fn observe(&mut self, segment: &Segment, now: Seconds) {
        self.last_seen = now;
        match segment.signal {
            Signal::None => {}
            Signal::Datagram => self.progress = Progress::Open,
            Signal::Syn => {
                if self.progress == Progress::Silent {
                    (self.progress, self.ack) = (Progress::Opening, segment.seq);
                }
            }
            Signal::Reset => (self.ending, self.end) = (Ending::Reset, segment.seq),
            Signal::SynAck | Signal::Ack | Signal::Fin => {
                // An SCTP tag never changes, so a later one is a forger's.
                if self.to.protocol != Protocol::Sctp || self.progress != Progress::Open {
                    (self.ack, self.next) = (segment.ack, segment.next);
                }
                self.progress = Progress::Open;
                if segment.signal == Signal::Fin {
                    (self.ending, self.end) = (Ending::Fin, segment.next);
                } else if segment.signal == Signal::Ack && self.ending == Ending::Reset {
                    // It talks on, so the reset was not its own.
                    self.ending = Ending::None;
                }
            }
        }
    }

    /// Whether `segment` repeats the SYN that opened this direction.
    #[inline(always)]
    pub fn is_repeated_by(&self, segment: &Segment) -> bool {
        self.progress == Progress::Opening && self.ack == segment.seq
    }

    /// Whether `segment` acknowledges what this direction has sent, as only its receiver could.
    #[inline(always)]
    pub fn is_acknowledged_by(&self, segment: &Segment) -> bool {
        self.progress == Progress::Open && self.next.closely_follows(segment.ack)
    }

    /// Whether this direction's ending, acknowledged or not, lies where the other end expects it.
    #[inline(always)]
    pub fn has_plausibly_ended(&self, other: &Self) -> bool {
        self.ending != Ending::None
            && match self.to.protocol {
                Protocol::Sctp => self.end == self.next || self.end == other.ack,
                _ => self.end.closely_follows(other.ack),
            }
    }

    /// Whether this direction's reset stands at what the other end acknowledged, or right behind
    /// data that it has yet to.
    #[inline(always)]
    fn has_reset(&self, other: &Self) -> bool {
        self.ending == Ending::Reset
            && self.has_plausibly_ended(other)
            && (self.end == other.ack || self.end == self.next)
    }

    #[inline(always)]
    fn has_finished(&self, other: &Self) -> bool {
        self.ending == Ending::Fin && self.end == other.ack
    }
}

layout! {
    /// How long an idle flow is kept. These follow kube-proxy's conntrack settings.
    pub struct Timeouts [16] {
        pub established: Seconds,
        pub half_closed: Seconds,
        pub udp: Seconds,
        pub udp_stream: Seconds,
    }
}

impl Timeouts {
    pub const DEFAULT: Self = Self {
        established: Seconds::new(24 * 3600),
        half_closed: Seconds::new(3600),
        udp: Seconds::new(30),
        udp_stream: Seconds::new(120),
    };

    /// Takes the default for each timeout that is zero.
    pub fn or_default(self) -> Self {
        let or = |chosen: Seconds, default| if chosen.seconds == 0 { default } else { chosen };
        Self {
            established: or(self.established, Self::DEFAULT.established),
            half_closed: or(self.half_closed, Self::DEFAULT.half_closed),
            udp: or(self.udp, Self::DEFAULT.udp),
            udp_stream: or(self.udp_stream, Self::DEFAULT.udp_stream),
        }
    }
}

/// No flow expires sooner than this.
pub const SHORTEST_TIMEOUT: Seconds = Seconds::new(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// The handshake is incomplete, or a UDP flow has had no answer.
    Opening,
    /// A UDP flow that has had an answer, and lasted no more than a moment.
    Answered,
    Established,
    HalfClosed,
    Closed,
}

impl Phase {
    #[inline(always)]
    pub fn of(request: &Flow, reply: &Flow) -> Self {
        if request.progress != Progress::Open || reply.progress != Progress::Open {
            let refused = reply.progress == Progress::Silent && reply.ending == Ending::Reset;
            return if refused { Self::Closed } else { Self::Opening };
        }
        if request.to.protocol == Protocol::Udp {
            let lasted = request.last_seen.max(reply.last_seen).since(request.created);
            return if lasted > SHORTEST_TIMEOUT { Self::Established } else { Self::Answered };
        }
        if request.has_reset(reply) || reply.has_reset(request) {
            return Self::Closed;
        }
        match (request.has_finished(reply), reply.has_finished(request)) {
            (true, true) => Self::Closed,
            (false, false) => Self::Established,
            _ => Self::HalfClosed,
        }
    }

    /// A `crowded` table gives up early on flows that carry nothing, never on established ones.
    #[inline(always)]
    pub fn timeout(self, protocol: Protocol, timeouts: &Timeouts, crowded: bool) -> Seconds {
        match (self, protocol) {
            (Self::Opening | Self::Closed, _) if crowded => SHORTEST_TIMEOUT,
            (Self::Answered, _) if crowded => Seconds::new(10).min(timeouts.udp),
            (Self::Established, Protocol::Udp) => timeouts.udp_stream,
            (_, Protocol::Udp) => timeouts.udp,
            (Self::Established, _) => timeouts.established,
            (Self::HalfClosed, _) => timeouts.half_closed,
            (Self::Closed, _) => Seconds::new(10),
            (Self::Opening | Self::Answered, _) => Seconds::new(60),
        }
    }
}

/// How long a flow has been idle.
#[inline(always)]
pub fn idle(request: &Flow, reply: &Flow, now: Seconds) -> Seconds {
    // Outsiders must not keep a UDP guard alive, and with it a hole in a NodePort.
    let one_way = request.kind == FlowKind::Guard && request.to.protocol == Protocol::Udp;
    now.since(if one_way { request.last_seen } else { request.last_seen.max(reply.last_seen) })
}

/// How many keys one run of the collector takes: they must fit in a page.
pub const COLLECT_BATCH: usize = 80;

layout! {
    /// The collector's input, followed by `count` flow keys. The agent hands it over as a packet.
    pub struct CollectOrder [24] {
        /// The kernel takes these bytes for an Ethernet header.
        pub _ethernet: [u8; 16],
        pub count: u32,
        pub crowded: bool,
        pub _pad: [u8; 3],
    }
}

layout! {
    /// A fragmented datagram.
    pub struct FragmentKey [40] {
        pub src: Addr,
        pub dst: Addr,
        pub id: u32,
        /// Zero in IPv6, where the id alone tells datagrams apart.
        pub ipv4_protocol: u8,
        pub _pad: [u8; 3],
    }
}

layout! {
    /// What only the first fragment carries.
    pub struct FragmentPorts [6] {
        pub src_port: Port,
        pub dst_port: Port,
        pub protocol: Protocol,
        pub _pad: u8,
    }
}

layout! {
    /// A frontend that a socket addresses, and the backend that it really talks to.
    pub struct Binding [64] {
        pub frontend: Peer,
        pub backend: Peer,
        pub service: ServiceId,
        pub epoch: Epoch,
        pub in_use: bool,
        pub _pad: [u8; 3],
    }
}

/// The bindings of an unconnected UDP socket.
#[repr(C)]
pub struct UdpBindings {
    pub bindings: [Binding; 4],
    /// Set for good once translating in the socket could confuse the senders of answers.
    pub uses_packet_path: bool,
    pub _pad: [u8; 7],
}

const _: () = assert!(size_of::<UdpBindings>() == 264);

#[cfg(test)]
mod tests {
    use super::{Direction::*, Signal::*, *};

    type Step = (Direction, Signal, u32, u32, u32);

    /// The client's SYN takes sequence number 100 and the server's 500.
    const HANDSHAKE: [Step; 3] = [
        (Request, Syn, 100, 101, 0),
        (Reply, SynAck, 500, 501, 101),
        (Request, Ack, 101, 101, 501),
    ];

    fn phase<'a>(steps: impl IntoIterator<Item = &'a Step>) -> Phase {
        let mut halves = [Flow::default(); 2];
        for &(direction, signal, seq, next, ack) in steps {
            let [seq, next, ack] = [seq, next, ack].map(|number| Seq { number });
            let segment = Segment { seq, ack, next, signal, _pad: [0; 3] };
            halves[direction as usize].observe(&segment, Seconds::new(1));
        }
        Phase::of(&halves[0], &halves[1])
    }

    fn after_handshake(steps: &[Step]) -> Phase {
        phase(HANDSHAKE.iter().chain(steps))
    }

    #[test]
    fn only_a_whole_handshake_establishes() {
        assert_eq!(phase(&HANDSHAKE[..2]), Phase::Opening);
        assert_eq!(phase([&HANDSHAKE[0], &HANDSHAKE[2]]), Phase::Opening);
        assert_eq!(phase(&HANDSHAKE), Phase::Established);
        assert_eq!(phase(&[HANDSHAKE[0], (Reply, Reset, 0, 0, 101)]), Phase::Closed);
    }

    #[test]
    fn a_syn_that_comes_again_without_its_data_is_a_repeat() {
        let syn = |seq, next| {
            let [seq, next] = [seq, next].map(|number| Seq { number });
            Segment { seq, next, signal: Syn, ..Segment::default() }
        };
        let mut request = Flow::default();
        request.observe(&syn(100, 601), Seconds::new(1));
        assert!(request.is_repeated_by(&syn(100, 101)));
        assert!(!request.is_repeated_by(&syn(600, 601)));
    }

    #[test]
    fn a_fin_counts_once_it_is_acknowledged() {
        let close = [
            (Request, Fin, 101, 102, 501),
            (Reply, Fin, 501, 502, 102),
            (Request, Ack, 102, 102, 502),
        ];
        assert_eq!(after_handshake(&close[..1]), Phase::Established);
        assert_eq!(after_handshake(&close[..2]), Phase::HalfClosed);
        assert_eq!(after_handshake(&close), Phase::Closed);
    }

    #[test]
    fn a_genuine_reset_closes_even_behind_unacknowledged_data() {
        assert_eq!(after_handshake(&[(Reply, Reset, 501, 501, 0)]), Phase::Closed);
        let abort = [(Request, Ack, 101, 901, 501), (Request, Reset, 901, 901, 501)];
        assert_eq!(after_handshake(&abort), Phase::Closed);
    }

    #[test]
    fn forged_endings_close_nothing() {
        for forged in [
            &[(Request, Reset, 102, 102, 0)][..],
            &[(Request, Reset, 100, 100, 0)],
            &[(Request, Ack, 1 << 30, 1 << 30, 7), (Request, Reset, 1 << 30, 1 << 30, 0)],
            &[(Request, Fin, 9000, 9001, 501), (Reply, Fin, 7000, 7001, 101)],
            &[(Request, Syn, 9000, 9001, 0)],
            &[(Request, Reset, 101, 101, 0), (Request, Ack, 101, 111, 501)],
        ] {
            assert_eq!(after_handshake(forged), Phase::Established, "{forged:?}");
        }
    }

    #[test]
    fn a_blind_ack_does_not_complete_a_handshake() {
        let ack = |number| Segment { ack: Seq { number }, signal: Ack, ..Segment::default() };
        let mut reply = Flow::default();
        assert!(!reply.is_acknowledged_by(&ack(0)));
        reply.observe(&Segment { next: Seq { number: 501 }, ..ack(101) }, Seconds::new(1));
        assert_eq!(
            [501, 502, 1 << 30].map(|it| reply.is_acknowledged_by(&ack(it))),
            [true, false, false]
        );
    }

    #[test]
    fn an_sctp_abort_needs_the_tag_of_the_association() {
        let phase_after_abort = |number| {
            let tagged = |signal, number| {
                let tag = Seq { number };
                Segment { seq: tag, ack: tag, next: tag, signal, _pad: [0; 3] }
            };
            let to = FlowKey { protocol: Protocol::Sctp, ..FlowKey::default() };
            let [mut request, mut reply] = [Flow { to, ..Flow::default() }; 2];
            reply.observe(&tagged(Ack, 2), Seconds::new(1));
            for segment in [tagged(Ack, 1), tagged(Ack, number), tagged(Reset, number)] {
                request.observe(&segment, Seconds::new(1));
            }
            Phase::of(&request, &reply)
        };
        assert_eq!(
            [1, 2, 7].map(phase_after_abort),
            [Phase::Closed, Phase::Closed, Phase::Established]
        );
    }

    #[test]
    fn a_crowded_table_keeps_established_flows_as_long() {
        for protocol in [Protocol::Tcp, Protocol::Udp, Protocol::Sctp] {
            let timeout =
                |phase: Phase, crowded| phase.timeout(protocol, &Timeouts::DEFAULT, crowded);
            assert_eq!(timeout(Phase::Established, true), timeout(Phase::Established, false));
            assert!(timeout(Phase::Opening, true) < timeout(Phase::Opening, false));
        }
    }
}
