//! How the node's devices hang together: which of them are its edge, and which the stack routes by.

use proxy_common::base::net::IfIndex;

use super::{Device, Framing, Inventory, Link};

const OPEN_VSWITCH: &str = "openvswitch";

impl Inventory {
    /// Whether packets enter or leave the node by a device. A packet crosses one edge device on its
    /// way in and one on its way out, however many others lie between.
    ///
    /// A switch's ports count, and not the node's own device on it, because the ports see switched
    /// replies too. A bond counts instead of its slaves. A VLAN device counts beside its parent,
    /// whose programs ignore tagged frames.
    pub fn is_edge(&self, device: &Device) -> bool {
        let is_inside = match &*device.kind {
            "bridge" | "ifb" | "vrf" | OPEN_VSWITCH => true,
            "macvlan" | "macvtap" | "ipvlan" | "ipvtap" => device.link != Link::InOtherNamespace,
            "veth" => self.other_end(device).is_some_and(|other| {
                self.switch_of(device).is_some() || self.switch_of(other).is_some()
            }),
            _ => false,
        };
        device.framing != Framing::Other && !device.is_slave && !is_inside
    }

    /// The node's own devices on the switch that `port` belongs to, those with an address first.
    pub fn gateways_of(&self, port: &Device) -> Vec<(IfIndex, &Device)> {
        let Some((index, switch)) = self.switch_of(port) else { return Vec::new() };
        let is_bridge = switch.kind != OPEN_VSWITCH;
        if is_bridge && switch.has_source_address() {
            return vec![(index, switch)];
        }
        let is_gateway = |device: &Device| {
            let is_internal_port = !is_bridge && device.kind == OPEN_VSWITCH;
            let is_plugged_in = self.other_end(device).is_some_and(|it| it.master == Some(index));
            device.has_source_address() && (is_internal_port || is_plugged_in)
        };
        let devices = self.devices.iter().map(|(&index, device)| (index, device));
        devices
            .filter(|(_, it)| is_gateway(it))
            .chain(is_bridge.then_some((index, switch)))
            .collect()
    }

    /// Whether the node reaches a switch through a veth.
    pub fn has_veth_gateway(&self) -> bool {
        self.devices.values().any(|it| self.is_veth_gateway(it))
    }

    /// Whether a device is the node's own end of a veth into a switch.
    pub fn is_veth_gateway(&self, device: &Device) -> bool {
        self.other_end(device).is_some_and(|other| self.switch_of(other).is_some())
            && self.switch_of(device).is_none()
    }

    pub fn has_switch(&self) -> bool {
        self.devices.values().any(|device| self.switch_of(device).is_some())
    }

    pub fn has_open_vswitch(&self) -> bool {
        self.devices.values().any(|device| device.kind == OPEN_VSWITCH)
    }

    fn switch_of(&self, port: &Device) -> Option<(IfIndex, &Device)> {
        let (&index, master) = self.devices.get_key_value(&port.master?)?;
        matches!(&*master.kind, "bridge" | OPEN_VSWITCH).then_some((index, master))
    }

    /// The peer of a veth that has both ends in this namespace.
    fn other_end(&self, device: &Device) -> Option<&Device> {
        let Link::Here(index) = device.link else { return None };
        self.devices.get(&index).filter(|_| device.kind == "veth")
    }
}
