//! Follows the node's devices and addresses, with work in proportion to their changes.

use std::{convert::Infallible, future, io, os::fd::AsRawFd, time::Duration};

use futures::future::join_all;
use nix::sys::socket::{MsgFlags, recv};
use proxy_common::base::net::IfIndex;
use tokio::{sync::watch::Sender, task::spawn_blocking, time::sleep};

use super::{
    Device, FILTER_HANDLE, Inventory, Link, inventory,
    netlink::{self, Subscription},
    nftables, route,
};

/// What the notifications so far do not tell, and must be read.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stale {
    Nothing,
    Addresses,
    /// The addresses, and the local ranges.
    Routes,
    Everything,
}

#[derive(Default)]
struct Watcher {
    inventory: Inventory,
    generation: u64,
}

/// Publishes the inventory now and after every change, for ever.
pub async fn watch(published: Sender<Option<Inventory>>) {
    const RETRY: Duration = Duration::from_secs(1);
    let mut watcher = Watcher::default();
    loop {
        let Err(error) = watcher.follow(&published).await;
        tracing::warn!("cannot read the node's devices and addresses; trying again: {error}");
        sleep(RETRY).await;
    }
}

/// Signals each change of the IPsec policies, and of nftables by anyone else, for ever.
pub async fn watch_filters(changed: Sender<()>) {
    const POLICIES: u32 = 1 << 3;
    /// A large rule set sends a notification for each of its rules.
    const PAUSE: Duration = Duration::from_millis(50);
    let follow = async |subscription: io::Result<Subscription>| {
        // A kernel without the protocol has nothing to change.
        let Ok(socket) = subscription.and_then(Subscription::into_async) else { return };
        loop {
            // The content does not matter, and an error for lost notifications means a change too.
            let _ = socket.recv(&mut [0]).await;
            while recv(socket.as_raw_fd(), &mut [0], MsgFlags::empty()).is_ok() {}
            changed.send_replace(());
            sleep(PAUSE).await;
        }
    };
    join_all(
        [nftables::notices(), Subscription::open(libc::NETLINK_XFRM, POLICIES, None)].map(follow),
    )
    .await;
    future::pending().await
}

impl Watcher {
    async fn follow(&mut self, published: &Sender<Option<Inventory>>) -> io::Result<Infallible> {
        let groups = libc::RTMGRP_LINK
            | libc::RTMGRP_TC
            | (libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR)
            | (libc::RTMGRP_IPV4_ROUTE | libc::RTMGRP_IPV6_ROUTE);
        let socket = Subscription::open(libc::NETLINK_ROUTE, groups as u32, None)?.into_async()?;
        let (mut buffer, mut stale) = (vec![0; 1 << 16], Stale::Everything);
        loop {
            self.read(stale).await?;
            published.send_if_modified(|published| {
                let is_news = published.as_ref() != Some(&self.inventory);
                if is_news {
                    *published = Some(self.inventory.clone());
                }
                is_news
            });
            // The only error is that notifications were lost. Those that the queue still holds
            // are older than the lost ones, so it is emptied before everything is read.
            stale = match socket.recv(&mut buffer).await {
                Ok(length) => self.take_in(&buffer[..length]),
                Err(_) => Stale::Everything,
            };
            loop {
                let more = match recv(socket.as_raw_fd(), &mut buffer, MsgFlags::empty()) {
                    Ok(length) => self.take_in(&buffer[..length]),
                    Err(nix::Error::ENOBUFS) => Stale::Everything,
                    Err(_) => break,
                };
                stale = stale.max(more);
            }
        }
    }

    fn take_in(&mut self, datagram: &[u8]) -> Stale {
        let Some((kind, body)) = netlink::notification(datagram) else { return Stale::Everything };
        match kind {
            libc::RTM_NEWLINK | libc::RTM_DELLINK => self.take_in_link(kind, body),
            libc::RTM_NEWADDR | libc::RTM_DELADDR => Stale::Addresses,
            libc::RTM_NEWROUTE | libc::RTM_DELROUTE if route::local_range(body).is_some() => {
                Stale::Routes
            }
            libc::RTM_NEWTFILTER => self.take_in_filter(body),
            _ => Stale::Nothing,
        }
    }

    /// Someone else's TC filter may now come before ours.
    fn take_in_filter(&mut self, body: &[u8]) -> Stale {
        let header = netlink::split::<[u32; 3]>(body).filter(|([.., it], _)| *it != FILTER_HANDLE);
        let index = header.map(|([_, index, _], _)| IfIndex { index });
        if let Some(device) = index.and_then(|index| self.inventory.devices.get_mut(&index)) {
            self.generation += 1;
            device.generation = self.generation;
        }
        Stale::Nothing
    }

    fn take_in_link(&mut self, kind: u16, body: &[u8]) -> Stale {
        let Some((index, device)) = inventory::device(body) else { return Stale::Nothing };
        let known = self.inventory.devices.remove(&index);
        if kind == libc::RTM_DELLINK {
            // If a veth has moved into a pod, the kernel does not announce the change of its peer
            // at once.
            for device in self.inventory.devices.values_mut() {
                if device.link == Link::Here(index) {
                    device.link = Link::InOtherNamespace;
                }
            }
            // IPv4 does not announce the routes that go with a device.
            if !self.inventory.local_ranges.is_empty() {
                return Stale::Routes;
            }
        } else {
            self.generation += 1;
            let (addresses, generation) =
                known.map_or((Vec::new(), self.generation), |it| (it.addresses, it.generation));
            self.inventory.devices.insert(index, Device { addresses, generation, ..device });
        }
        Stale::Nothing
    }

    async fn read(&mut self, stale: Stale) -> io::Result<()> {
        match stale {
            Stale::Nothing => {}
            Stale::Addresses | Stale::Routes => {
                let mut inventory = std::mem::take(&mut self.inventory);
                let read = move || {
                    if stale == Stale::Routes {
                        inventory.local_ranges = route::local_ranges()?;
                    }
                    inventory.read_addresses().map(|()| inventory)
                };
                self.inventory = spawn_blocking(read).await??;
            }
            Stale::Everything => {
                self.inventory = spawn_blocking(Inventory::read).await??;
                self.generation += 1;
                self.inventory.devices.values_mut().for_each(|it| it.generation = self.generation);
            }
        }
        Ok(())
    }
}
