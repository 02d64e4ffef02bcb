//! Whether a packet without a flow needs one.

use proxy_common::{
    base::net::{Port, Protocol},
    choose::Target,
    flow::{Hook, table as flows},
    node::{Device, LOOPBACK, Mac, Settings, nat::NatSettings},
    service::Client,
};

use crate::{
    choose::{Misses, is_local},
    kernel::{Frame, Kernel, Lookup, Skb},
    maps::{DEVICES, MACS},
    parse::{Content, Packet},
};

/// A SYN or a datagram that our table does not know.
pub struct Stranger<'a> {
    pub skb: Skb,
    pub hook: Hook,
    pub packet: &'a Packet,
    pub settings: &'a Settings,
    pub nat: &'a NatSettings,
}

impl Stranger<'_> {
    /// If the packet is for a frontend, which `target` then is, the kind of its client.
    pub fn client_of_frontend(&self, misses: &mut Misses, target: &mut Target) -> Option<Client> {
        let (Self { skb, settings, nat, .. }, key) = (self, &self.packet.key);
        let is_first_sight = match self.hook {
            Hook::Egress => skb.is_from_node() || (nat.has_veth_gateway && is_local(&key.src)),
            // The loopback device's egress has seen a packet before its ingress does.
            Hook::Ingress => skb.device() != LOOPBACK,
        };
        let destination = (&key.dst, key.dst_port);
        if !(is_first_sight && misses.find(target, destination, key.protocol, settings.epoch)) {
            return None;
        }
        match self.hook {
            Hook::Egress => Some(Client::Node),
            Hook::Ingress => arriving_client(*skb, self.packet, settings),
        }
    }

    /// What a packet that is not for a Service needs.
    ///
    /// A flow may own its answers' tuple now. And since netfilter's masquerade and host sockets pick
    /// ports with no regard for us, one may take it later, or they may look like a frontend's client.
    pub fn need(&self, misses: &mut Misses, target: &mut Target) -> Need {
        const DNS: Port = Port::new(53);
        let (Self { skb, packet, settings, nat, .. }, key) = (self, &self.packet.key);
        if packet.content != Content::Transport || skb.device() == LOOPBACK {
            return Need::Nothing;
        }
        let source = (&key.src, key.src_port);
        let may_lose_answers = if flows::loses_answers(Kernel, key) {
            true
        } else if self.hook == Hook::Ingress {
            false
        } else if flows::meets_fast_flow(Kernel, key) {
            return Need::OtherPort;
        } else if key.protocol != Protocol::Udp
            || !misses.find(target, source, key.protocol, settings.epoch)
        {
            settings.snat_ports.contains(key.src_port) && is_local(&key.src)
        } else if super::conntrack::is_consulted(nat) {
            // Conntrack tells its answers from a client's datagrams, and it may be one itself.
            return if key.src_port == DNS { Need::QueryTimeout } else { Need::Nothing };
        } else {
            true
        };
        if may_lose_answers { Need::NullBinding } else { Need::Nothing }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    Nothing,
    NullBinding,
    /// A null binding that cannot keep the source port, although no flow has its reply tuple.
    OtherPort,
    /// It is a DNS answer of a flow that conntrack holds.
    QueryTimeout,
}

#[inline(never)]
fn arriving_client(skb: Skb, packet: &Packet, settings: &Settings) -> Option<Client> {
    let device = DEVICES.find(&skb.device())?;
    (!packet.key.dst.is_loopback() && is_for_node(skb, device.view()))
        .then(|| settings.pod_test(packet.family).client(packet.key.src, device.view()))
}

/// A switch's port, or a device that macvlans share, also sees frames for other hosts.
fn is_for_node(skb: Skb, device: &Device) -> bool {
    let is_ours = |octets| MACS.find(&Mac { octets }).is_some();
    !device.ethernet || skb.is_for_device() || skb.load(0).is_some_and(is_ours)
}
