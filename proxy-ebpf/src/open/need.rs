//! Whether a packet without a flow is for a frontend, and what it needs if it is not.

use proxy_common::{
    base::{net::Protocol, platform::Platform},
    choose::Tables,
    flow::{
        FlowKind, Hook,
        table::{self as flows, SourcePort},
    },
    node::{
        Device, LOOPBACK, Mac, NodeSettings,
        nat::{Engine, NatSettings},
        shortcuts::Shortcut,
    },
    service::Client,
    settings::Settings,
};

use super::{OPENING, Opening, table};
use crate::{
    choose::is_local,
    flow,
    kernel::{Frame, Kernel, Lookup, Single, Skb, global},
    maps::{DEVICES, MACS, SETTINGS},
    parse::{Content, Fragment, Packet},
};

/// A packet that our table does not know.
pub(super) struct UnknownPacket<'a> {
    pub skb: Skb,
    pub hook: Hook,
    pub packet: &'a Packet,
    pub settings: &'a NodeSettings,
    pub nat: &'a NatSettings,
}

impl UnknownPacket<'_> {
    /// Whether the packet is to get a backend. If so, [`OPENING`] has its frontend and its client.
    pub fn find_frontend(&self) -> bool {
        // Netfilter takes up a flow in mid-stream, and our table does not.
        let is_tagged = self.hook == Hook::Ingress && self.nat.engine == Engine::Conntrack;
        let may_need_backend = match is_tagged {
            true => self.packet.fragment != Fragment::Later,
            false => self.packet.may_open_flow(),
        };
        may_need_backend
            && Kernel.may_have_frontend(self.packet.key.dst_port)
            && self.is_first_hook()
            && OPENING.with(|opening| self.look_up(opening))
    }

    fn is_first_hook(&self) -> bool {
        let (Self { skb, nat, .. }, source) = (self, &self.packet.key.src);
        match (self.hook, nat.engine) {
            // The loopback device's egress has seen a packet before its ingress does.
            (Hook::Ingress, _) => skb.device() != LOOPBACK,
            (Hook::Egress, Engine::Bpf) => {
                skb.is_from_node() || (nat.has_veth_gateway && is_local(source))
            }
            (Hook::Egress, Engine::Conntrack) => {
                source.is_loopback() && Kernel.allows(Shortcut::LocalhostFlow)
            }
        }
    }

    pub fn look_up(&self, opening: &mut Opening) -> bool {
        let (Self { skb, settings, nat, .. }, key) = (self, &self.packet.key);
        let (Opening { misses, target, .. }, view) = (&mut *opening, (settings.epoch, nat.engine));
        if !misses.find(target, (&key.dst, key.dst_port), key.protocol, view) {
            return false;
        }
        opening.new_flow.client = Client::Node;
        self.hook == Hook::Egress || note_arrival(*skb, self.packet, opening).is_some()
    }

    /// Gives a first packet that is not for a Service a null binding, if it needs one. Returns
    /// whether it has. A full table must not stop such traffic.
    pub fn reserve_reply_tuple(&self, port: SourcePort) -> bool {
        let Self { skb, packet, nat, .. } = self;
        let may_clash =
            flow::has_any() || (self.hook == Hook::Egress && nat.masquerades_in_table());
        may_clash
            && packet.may_open_flow()
            && packet.content == Content::Transport
            && skb.device() != LOOPBACK
            && self.needs_null_binding(port).is_some_and(|port| {
                draft_null_binding(packet);
                table::add_flow(*skb, packet, port == SourcePort::Kept).is_ok()
            })
    }

    /// A packet needs a null binding if a flow owns its reply tuple. Netfilter's masquerade and
    /// host sockets pick ports with no regard for our table, so it also needs one if a flow could
    /// take that tuple later, or if its replies could look like requests for a frontend.
    fn needs_null_binding(&self, port: SourcePort) -> Option<SourcePort> {
        let (Self { settings, nat, .. }, key) = (self, &self.packet.key);
        let is_from_frontend = || {
            let (source, view) = ((&key.src, key.src_port), (settings.epoch, nat.engine));
            key.protocol == Protocol::Udp
                && Kernel.may_have_frontend(key.src_port)
                && OPENING.with(|it| it.misses.find(&mut it.target, source, key.protocol, view))
        };
        let may_lose_answers = if flows::loses_answers(Kernel, key) {
            true
        } else if self.hook == Hook::Ingress {
            false
        } else if flows::meets_fast_flow(Kernel, key) {
            // The packet cannot keep its port, although no flow has its reply tuple.
            return Some(SourcePort::Replaced);
        } else if !nat.masquerades_in_table() {
            false
        } else if is_from_frontend() {
            // Conntrack tells the replies from a client's requests, and this packet may itself be a
            // reply.
            !nat.consults_conntrack
        } else {
            settings.snat_ports.contains(key.src_port) && is_local(&key.src)
        };
        may_lose_answers.then_some(port)
    }
}

global! {
    fn draft_null_binding(packet: &Packet) {
        OPENING.with(|it| it.draft.reset(&packet.key, FlowKind::NullBinding, Kernel.now()));
    }
}

/// Notes the kind of client. Fails if the node would not translate the packet.
#[inline(never)]
fn note_arrival(skb: Skb, packet: &Packet, opening: &mut Opening) -> Option<()> {
    let (settings, device) = (SETTINGS.value()?, DEVICES.find(&skb.device())?);
    let (Settings { node, nat, .. }, device) = (settings.view(), device.view());
    opening.new_flow.client = node.pod_test(packet.family).client(packet.key.src, device);
    opening.is_for_node = is_for_node(skb, device);
    let is_filtered = nat.engine == Engine::Conntrack
        && device.routed != skb.device()
        && nat.filters_switched(packet.family);
    (!packet.key.dst.is_loopback() && (opening.is_for_node || is_filtered)).then_some(())
}

/// A switch's port, or a device that macvlans share, also sees frames for other hosts.
fn is_for_node(skb: Skb, device: &Device) -> bool {
    let is_ours = |octets| MACS.find(&Mac { octets }).is_some();
    !device.ethernet || skb.is_for_device() || skb.load(0).is_some_and(is_ours)
}
