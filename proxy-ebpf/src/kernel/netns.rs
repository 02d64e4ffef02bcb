//! A network namespace from the inside: its netfilter hooks and its devices.

use proxy_common::base::{
    net::{Addr, Family, IfIndex},
    symbol::Symbol,
};

use super::{global, memory::Address, symbol::constant};

/// The kernel's `struct net`. Where that cannot be read, it has no hook and no device.
#[derive(Clone, Copy)]
pub struct Netns(pub(super) Address);

/// A pod's `eth0`.
#[derive(Clone, Copy)]
pub struct PodDevice(Address);

impl Netns {
    /// How many netfilter hooks the namespace's own packets meet.
    #[inline(never)]
    pub fn hooks(self, family: Family) -> u8 {
        const PREROUTING_INPUT_OUTPUT_POSTROUTING: [usize; 4] = [0, 1, 3, 4];
        let [v4, v6] = [constant(Symbol::HooksV4), constant(Symbol::HooksV6)];
        let lists = self.0.add(if family == Family::V4 { v4 } else { v6 });
        PREROUTING_INPUT_OUTPUT_POSTROUTING.iter().fold(0, |sum: u8, hook| {
            let list = lists.add(hook * size_of::<usize>()).follow();
            // Reading through a null takes a page fault.
            sum.wrapping_add(if list.is_null() { 0 } else { list.get(Symbol::HookCount).0 as u8 })
        })
    }

    /// The first device that is up beside the loopback device, and whether it is the only one.
    pub fn device(self) -> Option<(PodDevice, bool)> {
        let mut first = 0;
        let count = count_devices(self.0.0 as u64, &mut first);
        (first != 0).then_some((PodDevice(Address(first as usize)), count == 1))
    }
}

global! {
    fn count_devices(netns: u64, first: &mut u64) -> u32 {
        /// Each tunnel's module adds a device to every namespace, which stays down.
        const MOST: usize = 16;
        const UP: usize = 0x1;
        let head = Address(netns as usize).member(Symbol::Devices);
        // The loopback device comes first.
        let (mut next, mut count) = (head.follow(), 0);
        for _ in 0..MOST {
            next = next.follow();
            if next == head {
                return count;
            }
            let device = next.container(Symbol::DeviceInList);
            if device.get(Symbol::DeviceFlags).0 & UP != 0 {
                if count != 0 {
                    break;
                }
                (*first, count) = (device.0 as u64, 1);
            }
        }
        u32::MAX
    }
}

impl PodDevice {
    /// Whether a `netdev` chain is on the device.
    pub fn has_rules(self) -> bool {
        !self.0.get(Symbol::DeviceHooks).is_null()
    }

    /// Reads the device's first address, which has the widest scope.
    #[inline(never)]
    pub fn read_address(self, family: Family, address: &mut Addr) {
        if family == Family::V4 {
            let first = self.0.get(Symbol::DeviceV4).get(Symbol::AddressesV4);
            *address = Addr::from_v4_word(first.get(Symbol::AddressV4).0 as u32);
        } else {
            let first = self.0.get(Symbol::DeviceV6).get(Symbol::AddressesV6);
            let start = first.container(Symbol::AddressInListV6).member(Symbol::AddressV6);
            *address = bytemuck::cast([start.follow().0 as u64, start.add(8).follow().0 as u64]);
        }
    }

    /// The other end of a veth or a netkit pair, whose drivers begin their data with it.
    pub fn peer(self) -> IfIndex {
        IfIndex { index: self.0.get(Symbol::DevicePrivate).get(Symbol::DeviceIndex).0 as u32 }
    }
}
