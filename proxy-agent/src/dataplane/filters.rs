//! How the dataplane follows netfilter's rules and the IPsec policies.

use anyhow::Result;
use proxy_common::node::nat::Engine;

use super::Dataplane;
use crate::host::Inventory;

impl Dataplane {
    /// Follows a change of netfilter's rules or of the IPsec policies.
    pub fn follow_filters(&mut self, inventory: &Inventory) -> Result<()> {
        let attached = self.nat.review(self.hooks.programs()).and_then(|must_attach| {
            if must_attach { self.hooks.attach_all(inventory) } else { Ok(()) }
        });
        // Neither failure may hold up the other's work.
        let peers = self.node_maps.write_ipsec_peers();
        let has_ipsec = peers.as_ref().map_or(true, |&any| any);
        let nat = self.nat.settings(&self.options, inventory, has_ipsec);
        self.nat_settings.update(|old| *old = nat)?;
        attached.and(peers.map(drop))
    }

    /// Whether [`Self::follow_filters`] has work of which the kernel sends no notice.
    pub fn has_new_filters(&self) -> bool {
        self.nat.has_news()
    }

    /// Ends a change of engine if it can. Fails for as long as the firewall sees Service traffic
    /// otherwise than it would with kube-proxy, and the operator has not chosen that.
    pub fn check_engine(&mut self) -> Result<()> {
        if self.nat_settings.value.engine == Engine::Bpf {
            self.nat.finish_draining()?;
        }
        self.nat.verdict()
    }

    /// False while new rules could still change it.
    pub fn has_settled_engine(&self) -> bool {
        !self.nat.awaits_rules()
    }

    pub fn engine(&self) -> Engine {
        self.nat.engine()
    }
}
