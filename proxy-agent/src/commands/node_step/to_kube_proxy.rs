//! The node step before the agent leaves a node to kube-proxy.

use std::{collections::BTreeSet, net::IpAddr, path::Path, time::Duration};

use anyhow::{Result, ensure};
use proxy_common::{base::net::Family, service::FrontendKind};

use super::retry_until;
use crate::{
    firewall::{
        Chain, Ruleset,
        findings::{KUBE_PROXY_DEVICE, KUBE_PROXY_TABLE},
    },
    host::Inventory,
    reader::Reader,
};

/// The agent has the health port, so only kube-proxy's rules can tell that it is ready.
pub fn await_rules(pin_dir: &Path, patience: Duration) -> Result<()> {
    let reader = match Reader::find(pin_dir) {
        Ok(reader) => reader,
        // Going back must also work if the agent never started.
        Err(error) => {
            tracing::warn!("not waiting, since no agent serves this node: {error:#}");
            return Ok(());
        }
    };
    retry_until(patience, || {
        let (rules, node, endpoints) =
            (Ruleset::read()?, Inventory::read()?, reader.endpoints(|_| true)?);
        let families = BTreeSet::from_iter(node.source_addresses().map(Family::of));
        let ipvs = node.devices.values().filter(|device| device.name == KUBE_PROXY_DEVICE);
        let in_ipvs = BTreeSet::from_iter(ipvs.flat_map(|it| &it.addresses).map(|it| it.ip));
        // The iptables and nftables modes write a whole family in one transaction, so one chain is
        // enough.
        let in_rules = Vec::from_iter(families.iter().filter(|&&family| {
            rules.chains.iter().any(|chain| is_of_a_service(chain) && chain.tool.serves(family))
        }));
        for (key, frontend) in reader.frontends()? {
            let (ip, family) = (IpAddr::from(key.addr), key.addr.family());
            let is_ready =
                endpoints.get(&frontend.service).is_some_and(|all| all.iter().any(|it| it.1.ready));
            let is_due =
                frontend.kind == FrontendKind::ClusterIp && is_ready && families.contains(&family);
            ensure!(
                !is_due || in_rules.contains(&&family) || in_ipvs.contains(&ip),
                "kube-proxy has no rule for {ip}; see its log"
            );
        }
        Ok(())
    })
}

fn is_of_a_service(chain: &Chain) -> bool {
    chain.name.starts_with("KUBE-SVC-")
        || (chain.table == KUBE_PROXY_TABLE
            && chain.name.starts_with("service-")
            && chain.name.contains('/'))
}
