//! What a TC hook's context leaves out of a packet and its device.

use proxy_common::{
    base::symbol::Symbol,
    features::conntrack::{Status, Tracking},
    flow::Hook,
    node::shortcuts::GenCursor,
};

use super::Skb;
use crate::kernel::{
    Netns,
    memory::Address,
    symbol::{constant, has_conntrack},
};

/// The kernel's `struct sk_buff`. Two are equal if they are the same packet, and not a copy.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Buffer(Address);

/// The kernel's `struct net_device`.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct NetDevice(Address);

/// A depth in the processor's call stack.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Depth(Address);

impl Skb {
    pub fn buffer(self) -> Buffer {
        Buffer(Address::of(self.0))
    }

    /// Whether netfilter has translated the packet.
    #[inline(never)]
    pub fn has_nat(self) -> bool {
        let status = || Status(self.buffer().conntrack().get(Symbol::Status).0 as u32);
        Buffer::is_readable() && has_conntrack() && status().has(Status::NAT)
    }
}

impl Buffer {
    pub fn is_readable() -> bool {
        constant(Symbol::ReadsPackets) != 0
    }

    pub fn device(self) -> NetDevice {
        NetDevice(self.0.get(Symbol::PacketDevice))
    }

    /// Whether the packet has arrived with more than its bytes, as from IPsec or with a tunnel's
    /// header.
    pub fn has_metadata(self) -> bool {
        !self.route().is_null() || self.0.get(Symbol::PacketExtensions).0 as u8 != 0
    }

    /// Whether the packet's route tells a tunnel where to send it.
    pub fn needs_route(self) -> bool {
        const METADATA: usize = 0x80;
        let route = self.route();
        !route.is_null()
            && (!route.get(Symbol::RouteTunnel).is_null()
                || route.get(Symbol::RouteFlags).0 & METADATA != 0)
    }

    pub fn tracking(self) -> Tracking {
        Tracking::of(self.0.get(Symbol::PacketConntrack).0)
    }

    /// Whether conntrack has an entry for the packet.
    pub fn is_tracked(self) -> bool {
        !self.conntrack().is_null()
    }

    /// The low bits of the pointer are flags.
    fn conntrack(self) -> Address {
        Address(self.0.get(Symbol::PacketConntrack).0 & !7)
    }

    fn route(self) -> Address {
        Address(self.0.get(Symbol::PacketRoute).0 & !1)
    }
}

impl NetDevice {
    /// Whether the program that asks is the only one on a hook, with no filter beside it.
    #[inline(never)]
    pub fn has_only_us(self, hook: Hook) -> bool {
        let of_hook = |ingress, egress| match hook {
            Hook::Ingress => self.0.get(ingress),
            Hook::Egress => self.0.get(egress),
        };
        let (programs, qdisc) = if constant(Symbol::HasTcx) != 0 {
            let hook = of_hook(Symbol::TcxIngress, Symbol::TcxEgress);
            let [first, second] = [Symbol::FirstProgram, Symbol::SecondProgram];
            let whole = hook.get(Symbol::TcxBundle).container(Symbol::TcxBundleInEntry);
            let programs =
                u32::from(!hook.get(first).is_null()) + u32::from(!hook.get(second).is_null());
            (programs, whole.get(Symbol::TcxQdisc))
        } else {
            (0, of_hook(Symbol::ClsactIngress, Symbol::ClsactEgress))
        };
        if qdisc.is_null() {
            return programs == 1;
        }
        // BPF filters of one priority share a classifier, whose data begins with their list.
        let classifier = qdisc.get(Symbol::Classifiers);
        let list = classifier.get(Symbol::ClassifierData);
        programs == 0
            && classifier.get(Symbol::NextClassifier).is_null()
            && list.get(Symbol::ListNext) == list.get(Symbol::ListPrevious)
    }

    pub fn namespace(self) -> Netns {
        Netns(self.0.get(Symbol::DeviceNetns))
    }

    pub fn nftables_cursor(self) -> Option<GenCursor> {
        let bit = || self.0.get(Symbol::RulesNetns).get(Symbol::RulesCursor).0 as u8;
        (constant(Symbol::ReadsNftables) != 0).then(|| GenCursor { bit: bit() })
    }

    /// Whether someone has turned off an offload, so that the stack must finish checksums or segment.
    pub fn needs_finished_packets(self) -> bool {
        /// `NETIF_F_SG`, the three for checksums, and those for segmenting TCP and tunnels.
        const OFFLOADS: usize = 0xf | 0x7_ffff << 16;
        self.0.get(Symbol::PossibleFeatures).0 & !self.0.get(Symbol::Features).0 & OFFLOADS != 0
    }

    /// Whether the device has a queueing discipline. The root of several queues takes no packet
    /// itself.
    pub fn has_queue(self) -> bool {
        let first = self.0.get(Symbol::TransmitQueues).get(Symbol::QueueQdisc);
        self.0.get(Symbol::RootQdisc).get(Symbol::QdiscHandle).0 as u32 != 0
            || !first.get(Symbol::QdiscEnqueue).is_null()
    }
}

impl Depth {
    pub fn here() -> Self {
        let local = 0u8;
        Self(Address::of(&raw const local))
    }

    /// Whether this can be a call from `earlier`. A packet that a process hands back to the kernel
    /// goes on from that process's stack.
    pub fn follows(self, earlier: Self) -> bool {
        earlier.0.0.abs_diff(self.0.0) < 8192
    }
}
