//! How the dataplane follows netfilter's rules and the IPsec policies, and keeps its own table there.

use std::{net::IpAddr, ops::ControlFlow};

use anyhow::{Context, Result, bail};
use ipnet::IpNet;
use proxy_common::{
    base::{
        net::{Addr, Peer, Protocol, Seconds},
        symbol::Feature,
    },
    catalog::{Affinity, AffinityKey},
    choose::Target,
    flow::FlowKind,
    node::{LOOPBACK, LocalAddress, nat::Engine},
    service::EndpointKey,
};

use super::{
    Dataplane,
    tag::{
        NodeFacts, PATIENCE, Served, Setup, Translations,
        table::{self, Masquerading},
    },
    upgrade,
};
use crate::{
    bpf::{clock::kernel_time, map},
    host::{Inventory, conntrack, nftables::OUR_TABLE},
    reader::Reader,
    util::kill_point,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wakeup {
    /// Elements of removed backends are due for deletion, or UDP flows have lost their conntrack
    /// entries.
    Announce,
    FollowFilters,
}

impl Dataplane {
    /// Follows a change of netfilter's rules or of the IPsec policies.
    pub fn follow_filters(&mut self, inventory: &Inventory) -> Result<()> {
        let must_attach = self.nat.review(self.hooks.programs())?;
        // A failure to read the IPsec policies is returned last, so that it holds up no other work.
        let peers = self.node_maps.write_ipsec_peers();
        let has_ipsec = peers.as_ref().map_or(true, |&any| any);
        if self.engine() == Engine::Conntrack && self.hooks.must_tag_sockets_first() {
            self.hooks.shut_out_earlier_release()?;
            // The earlier release's programs do not read these settings. Sockets get tags before
            // the table is written, because without tags its rules know no affinity.
            self.write_nat_settings(inventory, has_ipsec)?;
            self.hooks.attach_sockets(Engine::Conntrack)?;
            kill_point::reached("upgrade-sockets-attached");
        }
        let table = self.keep_table();
        // The engine changes only once the nftables table is there to translate tagged packets.
        if table.is_ok() || self.settings.value.nat.engine == self.engine() {
            self.write_nat_settings(inventory, has_ipsec)?;
        }
        let attached = if must_attach { self.attach_all(inventory) } else { Ok(()) };
        table.and(attached).and(peers.map(drop))?;
        self.flush_elements()
    }

    pub(super) fn write_nat_settings(
        &mut self,
        inventory: &Inventory,
        has_ipsec: bool,
    ) -> Result<()> {
        let old = self.settings.value.nat;
        let mut new = self.nat.settings(&self.options, inventory, (has_ipsec, &old));
        if new.secret == 0 {
            new.secret = getrandom::u64()?;
        }
        self.settings.update(|it| it.nat = new)?;
        if new.engine != old.engine {
            // The engines differ on what is a frontend. A new epoch makes the programs forget their
            // cached misses.
            self.settings.update(|it| it.node.epoch = it.node.epoch.next())?;
        }
        Ok(())
    }

    pub(super) fn translations(&mut self) -> &mut Translations {
        &mut self.services.maps_mut().translations
    }

    /// Deletes conntrack's unanswered handshakes with a TCP endpoint, once the plans are applied.
    pub fn end_handshakes(&mut self, endpoint: EndpointKey) {
        if self.translations().is_in_use() {
            self.translations().cleaner.note_ejection(endpoint);
        }
    }

    /// Writes our nftables table if it is wanted, and is not in the kernel as it should be.
    pub(super) fn keep_table(&mut self) -> Result<()> {
        if !self.nat.needs_table() {
            self.translations().close();
            return Ok(());
        }
        if self.hooks.awaits_maps() && table::exists()? {
            // The earlier programs still use their own maps, so the table must keep their elements.
            return Ok(());
        }
        let addresses = self.node_port_addresses()?;
        self.translations().set_node_port_addresses(addresses);
        let device = self.pins.map(&map::DEVICES)?.get(&LOOPBACK)?.unwrap_or_default();
        let seed = device.source_v4.fold() ^ device.source_v6.fold();
        let node = NodeFacts::new(&self.settings.value.node, self.hooks.tags_sockets(), seed);
        let setup = Setup {
            masquerading: Masquerading {
                bit: self.masquerade_bit,
                ports: self.options.snat_port_range,
                all: self.settings.value.node.masquerade_all,
            },
            node: Some(node).filter(|_| self.engine() == Engine::Conntrack),
        };
        let translations = self.translations();
        let (is_first, is_same) = (!translations.is_in_use(), translations.has_setup(&setup));
        let is_intact =
            translations.is_intact().context("cannot read the agent's nftables table")?;
        if is_same && is_intact && !translations.is_stale() {
            return Ok(());
        }
        if setup.node.is_some()
            && !is_same
            && let Err(error) = self.add_entries_for_node_flows()
        {
            tracing::warn!(
                "cannot give conntrack the node's own UDP flows, so some may change their \
                 backend: {error:#}"
            );
        }
        if is_first && setup.node.is_some() {
            self.adopt_affinity().context("cannot read conntrack's entries for their affinity")?;
        }
        let affinity = self.pins.map(&map::AFFINITY)?;
        let bound = |served: &Served| {
            let client = *device.source(served.key.addr.family());
            Some(
                affinity
                    .get(&AffinityKey { service: served.frontend.service, client })
                    .ok()??
                    .backend,
            )
        };
        self.services.maps_mut().write_translations(setup, bound)?;
        if is_same && !is_intact {
            tracing::warn!(
                "the nftables table inet {} was removed or changed; it is back",
                OUR_TABLE
            );
        }
        if self.hooks.must_tag_sockets_first() {
            kill_point::reached("upgrade-table-written");
        }
        Ok(())
    }

    /// Records affinity for the clients that our nftables rules have served without the programs,
    /// so that they keep their backends.
    fn adopt_affinity(&self) -> Result<()> {
        let mut is_needed = false;
        self.pins.map(&map::FRONTENDS)?.scan(|_, frontend| is_needed |= frontend.has_affinity())?;
        if !is_needed {
            return Ok(());
        }
        let (tables, affinity) = (Reader::of(&self.pins).tables()?, self.pins.map(&map::AFFINITY)?);
        let (mut target, last_used) = (Target::default(), kernel_time()?);
        Ok(conntrack::scan(|entry| {
            let Peer { addr, port, .. } = entry.frontend.into();
            if target.find(&tables, &addr, port, entry.protocol, Engine::Conntrack).is_ok()
                && target.frontend.has_affinity()
            {
                let key = AffinityKey {
                    service: target.frontend.service,
                    client: entry.client.ip().into(),
                };
                // A failure costs the client its affinity, not its connection.
                let _ = affinity.put_if_absent(
                    &key,
                    &Affinity { backend: entry.backend.into(), last_used, _pad: 0 },
                );
            }
            ControlFlow::Continue(())
        })?)
    }

    /// Reads the NodePort addresses from the maps, so that they are right even while the Node is
    /// unknown.
    fn node_port_addresses(&self) -> Result<Vec<IpNet>> {
        let mut ranges = Vec::new();
        self.pins.map(&map::ADDRESSES)?.scan(|addr: Addr, local: LocalAddress| {
            let range = match IpAddr::from(addr) {
                // Each pod's veth brings a link-local address, which no client can name without its
                // device.
                IpAddr::V6(ip) if ip.is_unicast_link_local() => None,
                ip @ IpAddr::V4(_) if ip.is_loopback() => {
                    IpNet::new(ip, 8).ok().map(|it| it.trunc())
                }
                ip => Some(ip.into()),
            };
            ranges.extend(range.filter(|_| local.serves_node_ports));
        })?;
        self.pins.map(&map::LOCAL_RANGES)?.scan(|key, local| {
            let range = map::range(key.addr, 128u32.saturating_sub(key.prefix_len));
            ranges.extend(range.filter(|_| local.serves_node_ports));
        })?;
        Ok(ranges)
    }

    /// Gives conntrack an entry for each of the node's UDP flows in our own table, which translates
    /// them after netfilter. Without one, our nftables rules would take the next datagram for a new
    /// flow, and choose another backend.
    fn add_entries_for_node_flows(&self) -> Result<()> {
        let mut flows = upgrade::inherited_node_flows(&self.pins)?;
        if self.flows.occupancy()?.used != 0 {
            self.flows.scan(|flow| {
                flows.extend((flow.kind == FlowKind::FromNode).then_some(flow.original))
            })?;
        }
        let timeout = self.settings.value.node.timeouts.udp_stream;
        let add = |key| conntrack::add_untranslated(key, timeout);
        Ok(flows.iter().filter(|key| key.protocol == Protocol::Udp).try_for_each(add)?)
    }

    /// Resolves when there is work that no input announces. Nothing is lost if the future is dropped.
    pub async fn wakeup(&mut self) -> Wakeup {
        tokio::select! {
            () = self.services.maps().translations.due() => Wakeup::Announce,
            Ok(()) = self.rules.changed() => Wakeup::FollowFilters,
        }
    }

    /// Sends the queued nftables elements, and writes the whole table anew if that fails.
    pub(super) fn flush_elements(&mut self) -> Result<()> {
        self.translations().send();
        let written = if self.translations().is_stale() { self.keep_table() } else { Ok(()) };
        let has_helpers =
            self.engine() == Engine::Conntrack && self.symbols().lack(Feature::Conntrack).is_none();
        if self.translations().maintain(has_helpers).udp {
            let until = Seconds::new(kernel_time()?.seconds + 2 + PATIENCE.as_secs() as u32);
            self.settings.update(|it| it.nat.has_stale_entries_until = until)?;
        }
        written
    }

    /// Whether [`Self::follow_filters`] has work of which the kernel sends no notice.
    pub fn has_new_filters(&mut self) -> bool {
        self.rules.borrow_and_update().has_changed() || self.services.maps().translations.is_stale()
    }

    /// Removes the nftables table after a change of engine, once conntrack has no flow that needs it.
    pub fn finish_draining(&mut self) -> Result<()> {
        if self.settings.value.nat.engine == Engine::Bpf {
            self.nat.finish_draining()?;
        }
        self.keep_table()
    }

    /// Fails while the firewall keeps Service traffic from being translated, or sees it differently
    /// than with kube-proxy, unless the operator has chosen that.
    pub fn check_engine(&self) -> Result<()> {
        if let Some(problem) =
            self.rules.borrow().as_ref().filter(|_| self.engine() == Engine::Conntrack)
        {
            bail!("{problem}");
        }
        self.nat.verdict()
    }

    pub fn engine(&self) -> Engine {
        self.nat.engine()
    }
}
